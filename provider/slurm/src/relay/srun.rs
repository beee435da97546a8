//! Reaches a job's agent for exec, attach and port-forward, by running the bridge in a job step.

use std::path::Path;

use outrigger_contract::{Connection, Error, Result};
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdout};
use tokio::time::timeout;

use super::slurm_commands::{COMMAND_TIMEOUT, command, spawn};
use crate::protocol::records::AgentStatus;
use crate::protocol::{frames, mode, session};

/// A job step whose standard streams are connected to the job's agent.
pub(super) struct AgentStep {
    srun: Child,
    output: BufReader<ChildStdout>,
}

impl AgentStep {
    pub(super) async fn start(job: u64, program: &Path, status: &AgentStatus) -> Result<Self> {
        let mut srun = command("srun");
        srun.args(["--overlap", "--nodes=1", "--ntasks=1", "--mpi=none", "--quiet", "--chdir=/", "--job-name=exec"]);
        // A step would inherit all GPUs of the job, which in a gang no one compute node has.
        srun.arg("--gres=none");
        srun.arg(format!("--jobid={job}")).args(status.compute_node.iter().map(|name| format!("--nodelist={name}")));
        let mut srun = spawn(srun.arg(program).arg(mode::BRIDGE).arg(&status.scratch))?;
        let mut output =
            BufReader::new(srun.stdout.take().ok_or_else(|| frames::connection_error("srun has no output"))?);
        let cause = match timeout(COMMAND_TIMEOUT, frames::skip_to(session::BRIDGE_GREETING, &mut output)).await {
            Ok(Some(_)) => return Ok(Self { srun, output }),
            Ok(None) => timeout(COMMAND_TIMEOUT, srun.wait_with_output()).await.ok().and_then(std::io::Result::ok),
            Err(_) => None,
        };
        let cause =
            cause.map_or("no answer".into(), |result| String::from_utf8_lossy(&result.stderr).trim().to_owned());
        Err(Error::retry(format!("srun cannot enter Slurm job {job}: {cause}")))
    }

    /// Copies both ways until either side ends.
    pub(super) async fn copy_streams(mut self, node: &mut Box<dyn Connection>) {
        let (mut from_node, mut to_node) = tokio::io::split(node);
        if let Some(mut input) = self.srun.stdin.take() {
            let forward_input = async {
                let _ = frames::copy_flushing(&mut from_node, &mut input).await;
                // A step that has ended may still have output on its way.
                let _ = tokio::io::copy(&mut from_node, &mut tokio::io::sink()).await;
            };
            tokio::select! {
                () = forward_input => {}
                _ = frames::copy_flushing(&mut self.output, &mut to_node) => {}
            }
        }
        let _ = to_node.shutdown().await;
        // The step ends now that its input is closed. Killing srun would leave it running.
        let _ = timeout(COMMAND_TIMEOUT, tokio::io::copy_buf(&mut self.output, &mut tokio::io::sink())).await;
        let _ = timeout(COMMAND_TIMEOUT, self.srun.wait()).await;
    }
}

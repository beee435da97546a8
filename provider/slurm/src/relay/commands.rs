//! Runs Slurm's commands. No shell is involved, and each value is one argument.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use outrigger_contract::{Connection, Error, PodUid, Result};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdout, Command};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::{Batch, Jobs};
use crate::folder::{self, PodFolder};
use crate::queue::{self, Capacity, Job, Submitted};
use crate::{agent, job, mode, quoted, wire};

const PATIENCE: Duration = Duration::from_secs(60);
const MOST_OUTPUT: u64 = 256 << 20;
const MOST_ERRORS: u64 = 4 << 10;
/// Variables of the account's profile that would hide jobs from us, or make one job many.
const DISTURBING: [&str; 9] = [
    "SQUEUE_",
    "SINFO_",
    "SCANCEL_",
    "SACCT_",
    "SBATCH_ARRAY",
    "SBATCH_WAIT",
    "SBATCH_ERROR",
    "SBATCH_CLUSTERS",
    "SLURM_CLUSTERS",
];

/// For the commands that many pods may need at once: login hosts count a user's processes.
static TURNS: Semaphore = Semaphore::const_new(8);

fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        if DISTURBING.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command.env("SLURM_TIME_FORMAT", "%s").kill_on_drop(true);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn spawn(command: &mut Command) -> Result<Child> {
    command.spawn().map_err(|error| {
        let program = command.as_std().get_program().display();
        Error::retry(format!(
            "cannot run {program} on the login host: {error}; it must be on PATH without a login shell"
        ))
    })
}

#[derive(Default)]
struct Ran {
    /// `None` if it was killed, or given up on.
    code: Option<i32>,
    output: String,
    errors: String,
}

async fn run(command: &mut Command, input: &str) -> Result<Ran> {
    let (mut child, mut ran) = (spawn(command)?, Ran::default());
    let (Some(mut stdin), Some(stdout), Some(stderr)) = (child.stdin.take(), child.stdout.take(), child.stderr.take())
    else {
        return Ok(ran);
    };
    let feed = async move {
        // A command may fail before it reads.
        let _ = stdin.write_all(input.as_bytes()).await;
        Ok(())
    };
    let output = async {
        let mut bytes = Vec::new();
        stdout.take(MOST_OUTPUT).read_to_end(&mut bytes).await?;
        ran.output = String::from_utf8_lossy(&bytes).into();
        Ok(())
    };
    let errors = async {
        let mut lines = BufReader::new(stderr).split(b'\n');
        while let Some(line) = lines.next_segment().await? {
            let line = String::from_utf8_lossy(&line);
            if ((ran.errors.len() + line.len()) as u64) < MOST_ERRORS {
                ran.errors.extend([&*line, "\n"]);
            }
            // With a full queue sbatch would go on for minutes. It has no job at this point.
            if line.contains("sleeping and retrying") {
                return Err(std::io::ErrorKind::WouldBlock.into());
            }
        }
        Ok::<_, std::io::Error>(())
    };
    let ended = timeout(PATIENCE, async { tokio::try_join!(feed, output, errors, child.wait()) }).await;
    ran.code = ended.ok().and_then(|ended| ended.ok()?.3.code());
    Ok(ran)
}

async fn output(command: &mut Command) -> Result<String> {
    let Ran { code, output, errors } = run(command, "").await?;
    let cause = if errors.is_empty() { "no answer" } else { errors.trim() };
    let failed = || Error::retry(format!("{} failed: {cause}", command.as_std().get_program().display()));
    (code == Some(0)).then_some(output).ok_or_else(failed)
}

pub(super) async fn squeue() -> Result<Vec<Job>> {
    let options = ["--me", "--all", "--states=all", "--noheader", "--format", queue::JOB_FORMAT];
    Ok(queue::jobs(&output(command("squeue").args(options)).await?))
}

pub(super) async fn sinfo(partitions: Option<String>) -> Result<Capacity> {
    let mut sinfo = command("sinfo");
    sinfo.args(["--Node", "--noheader", "--format", queue::NODE_FORMAT]);
    Ok(queue::capacity(&output(sinfo.args(partitions.map(|names| format!("--partition={names}")))).await?))
}

/// `None` too where the site has no accounting.
pub(super) async fn sacct(uid: &PodUid, id: u64) -> Result<Option<Job>> {
    let _turn = TURNS.acquire().await;
    let mut sacct = command("sacct");
    sacct.args(["--allocations", "--noheader", "--parsable2", "--format=JobName,State"]).arg(format!("--jobs={id}"));
    let Ok(ran) = run(&mut sacct, "").await else { return Ok(None) };
    if ran.code != Some(0) && !ran.errors.contains("disabled") {
        return Err(Error::retry(format!("sacct failed: {}", ran.errors.trim())));
    }
    let name = job::name(uid);
    let state = ran.output.lines().rev().find_map(|line| line.strip_prefix(&name)?.strip_prefix('|'));
    Ok(state.map(|state| Job { id, state: state.into(), name, ..Job::default() }))
}

/// By name: an id may never have been heard, and a controller that has lost its state gives old ids to new jobs.
pub(super) async fn scancel(uid: &PodUid, jobs: Jobs) -> Result<()> {
    let _turn = TURNS.acquire().await;
    let mut scancel = command("scancel");
    scancel.args(["--quiet".into(), format!("--name={}", job::name(uid))]);
    scancel.arg(format!("--user={}", rustix::process::getuid().as_raw()));
    output(scancel.args((jobs == Jobs::Queued).then_some("--state=PENDING"))).await.map(drop)
}

pub(super) async fn sbatch(pod: &PodFolder, batch: &Batch) -> Result<Submitted> {
    let (agent, home) = (quoted(&pod.path(folder::AGENT)), quoted(&pod.0));
    let script = format!("#!/bin/bash\nset -e\n{}\nexec {agent} {} {home}\n", batch.setup, mode::JOB);
    let mut sbatch = command("sbatch");
    sbatch.args(["--parsable", "--no-requeue", "--nodes=1", "--ntasks=1", "--open-mode=append", "--chdir=/"]);
    sbatch.arg(format!("--job-name={}", job::name(&batch.uid))).arg("--output").arg(pod.path(folder::OUTPUT));
    let Ran { code, output, errors } = run(sbatch.args(&batch.options), &script).await?;
    Ok(queue::submitted(code, &output, &errors))
}

/// A step beside a job's agent, whose standard streams lead to it.
pub(super) struct Step {
    srun: Child,
    output: BufReader<ChildStdout>,
}

impl Step {
    pub(super) async fn start(job: u64, program: &Path, scratch: &Path) -> Result<Self> {
        let mut srun = command("srun");
        srun.args(["--overlap", "--nodes=1", "--ntasks=1", "--mpi=none", "--quiet", "--chdir=/", "--job-name=exec"]);
        let mut srun = spawn(srun.arg(format!("--jobid={job}")).arg(program).arg(mode::BRIDGE).arg(scratch))?;
        let mut output = BufReader::new(srun.stdout.take().ok_or_else(|| wire::broken("srun has no output"))?);
        let cause = match timeout(PATIENCE, wire::skip_to(agent::BRIDGE_GREETING, &mut output)).await {
            Ok(Some(_)) => return Ok(Self { srun, output }),
            Ok(None) => timeout(PATIENCE, srun.wait_with_output()).await.ok().and_then(std::io::Result::ok),
            Err(_) => None,
        };
        let cause = cause.map_or("no answer".into(), |ran| String::from_utf8_lossy(&ran.stderr).trim().to_owned());
        Err(Error::retry(format!("srun cannot enter Slurm job {job}: {cause}")))
    }

    /// Copies both ways until either side ends.
    pub(super) async fn join(mut self, node: &mut Box<dyn Connection>) {
        let (mut from_node, mut to_node) = tokio::io::split(node);
        if let Some(mut input) = self.srun.stdin.take() {
            let down = async {
                let _ = wire::pour(&mut from_node, &mut input).await;
                // A step that has ended may still have output on its way.
                let _ = tokio::io::copy(&mut from_node, &mut tokio::io::sink()).await;
            };
            tokio::select! {
                () = down => {}
                _ = wire::pour(&mut self.output, &mut to_node) => {}
            }
        }
        let _ = to_node.shutdown().await;
        // The end of its input ends the step in order. A killed srun would leave it behind.
        let _ = timeout(PATIENCE, tokio::io::copy_buf(&mut self.output, &mut tokio::io::sink())).await;
        let _ = timeout(PATIENCE, self.srun.wait()).await;
    }
}

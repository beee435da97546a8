//! The first process of a gang's job: it starts the members together, and stops them all if one is lost.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::process::Stdio;
use std::time::Duration;

use futures::StreamExt;
use outrigger_contract::{Error, Result};
use rustix::process::Signal;
use tokio::process::Command;
use tokio::time::{Instant, sleep_until, timeout};

use super::{MARKER, Member, ToLauncher, ToMembers, messages, parse_arguments, send};
use crate::agent::{commands, supervisor};
use crate::protocol::gang::member_lost;
use crate::protocol::mode;

const START_TIMEOUT: Duration = Duration::from_secs(15 * 60);
const PREEMPTION_TIMEOUT: Duration = Duration::from_secs(3600);
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Default)]
struct Progress {
    size: usize,
    ready: BTreeMap<usize, Member>,
    ended_with_status: usize,
    is_stopping: bool,
    exit_code: Option<i32>,
}

impl Progress {
    fn handle(&mut self, message: ToLauncher) -> Option<ToMembers> {
        match message {
            ToLauncher::Ready(index, member) => {
                self.ready.insert(index, member);
                let may_start = self.ready.len() == self.size && !self.is_stopping;
                may_start.then(|| ToMembers::Start(self.ready.values().cloned().collect()))
            }
            ToLauncher::Ended { index, has_succeeded, has_status } => {
                self.ended_with_status += usize::from(has_status);
                if has_succeeded { None } else { self.handle(ToLauncher::Failed(index)) }
            }
            ToLauncher::Failed(index) => {
                let name = self.ready.get(&index).map_or("a pod".into(), |member| format!("pod {}", member.pod));
                (!std::mem::replace(&mut self.is_stopping, true)).then(|| ToMembers::Stop(index, member_lost(&name)))
            }
            ToLauncher::StepEnded(code) => {
                self.exit_code = Some(code);
                None
            }
        }
    }
}

/// The arguments of `srun` for a step that runs this program in `mode` on every compute node.
fn step(mode: &str, mpi_ranks: u32, nodes: usize, arguments: &[OsString]) -> Result<Vec<OsString>> {
    let (tasks, mpi) = if mpi_ranks > 0 { (mpi_ranks as usize, "pmix") } else { (1, "none") };
    let sizes = format!("--nodes={nodes} --ntasks={} --ntasks-per-node={tasks} --mpi={mpi}", nodes * tasks);
    // A pod's processes all descend from the first task of its compute node, so that task must have every CPU.
    let fixed = "--distribution=block --cpu-bind=none --overlap --input=all --export=ALL --wait=0 --job-name=pods";
    let options = sizes.split(' ').chain(fixed.split(' ')).map(OsString::from);
    Ok(options.chain([std::env::current_exe()?.into(), mode.into()]).chain(arguments.iter().cloned()).collect())
}

pub(crate) async fn launch(arguments: &[OsString]) -> Result<()> {
    let ((mpi_ranks, pods), mut signals) = (parse_arguments(arguments)?, supervisor::signals()?);
    // In order, so that a second job for the same pods gets none of them.
    for (index, pod) in pods.iter().enumerate() {
        if !supervisor::claim(pod, &mut signals).await? {
            return if index == 0 { Ok(()) } else { Err(Error::rejected("a pod of the gang has been deleted")) };
        }
    }
    // srun answers SIGTERM by killing its tasks at once. As an orphan it is not sent the one that ends the job.
    let script = format!(r#"exec 3<&0; {{ srun "$@" <&3 3<&-; echo '{MARKER}{{"StepEnded":'$?'}}'; }} &"#);
    let mut shell = Command::new("/bin/sh");
    // A supervisor exits with 0 unless it is killed, and then nothing else would end its pod.
    shell.args(["-c", &script, "sh", "--kill-on-bad-exit=1"]).args(step(
        mode::MEMBER,
        mpi_ranks,
        pods.len(),
        arguments,
    )?);
    let mut shell = shell.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let (mut input, output) = shell.stdin.take().zip(shell.stdout.take()).ok_or_else(|| Error::retry("no pipes"))?;
    shell.wait().await?;

    let (mut progress, mut output) = (Progress { size: pods.len(), ..Progress::default() }, messages(output));
    let (start_by, mut is_terminated) = (Instant::now() + START_TIMEOUT, false);
    while progress.exit_code.is_none() {
        let order = tokio::select! {
            message = output.next() => progress.handle(message.unwrap_or(ToLauncher::StepEnded(-1))),
            Some(signal) = signals.next() => {
                is_terminated |= signal == Signal::TERM;
                Some(ToMembers::Signal(signal.as_raw()))
            }
            () = sleep_until(start_by), if progress.ready.len() < progress.size => {
                return Err(Error::retry(format!("only {} compute nodes have answered", progress.ready.len())));
            }
        };
        if let Some(order) = order {
            // If the step has ended, its output says so next.
            let _ = timeout(START_TIMEOUT, send(&mut input, &order)).await;
        }
    }
    // Grace for preemption signals only steps, and before Slurm 24.05 a job that ends within it counts as completed.
    if progress.is_stopping && !is_terminated && commands::is_being_preempted().await {
        let _ = timeout(PREEMPTION_TIMEOUT, supervisor::terminated(&mut signals)).await;
    }
    if let Some(code) = progress.exit_code.filter(|code| *code != 0) {
        // The supervisors may have been killed, as by MPI_Abort.
        let mut srun = Command::new("srun");
        srun.args(step(mode::MEMBER_CLEANUP, 0, pods.len(), arguments)?).stdin(Stdio::null()).stderr(Stdio::null());
        let _ = timeout(CLEANUP_TIMEOUT, srun.kill_on_drop(true).status()).await;
        return Err(Error::retry(format!("srun ended with exit code {code}")));
    }
    if progress.ended_with_status < progress.size { Err(Error::retry("not every pod has a result")) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(pod: &str) -> Member {
        Member { pod: pod.into(), hostname: None, subdomain: None, address: [10, 0, 0, 1].into() }
    }

    fn ended(index: usize, has_succeeded: bool) -> ToLauncher {
        ToLauncher::Ended { index, has_succeeded, has_status: true }
    }

    #[test]
    fn all_start_in_their_order_and_only_the_first_loss_stops_them() {
        let mut progress = Progress { size: 3, ..Progress::default() };
        assert_eq!(progress.handle(ToLauncher::Ready(2, member("c"))), None);
        assert_eq!(progress.handle(ToLauncher::Ready(0, member("a"))), None);
        let start = ToMembers::Start(["a", "b", "c"].map(member).into());
        assert_eq!(progress.handle(ToLauncher::Ready(1, member("b"))), Some(start));
        assert_eq!(progress.handle(ended(0, true)), None);
        assert_eq!(progress.handle(ended(2, false)), Some(ToMembers::Stop(2, member_lost("pod c"))));
        assert_eq!(progress.handle(ended(1, false)), None);
    }

    #[test]
    fn none_starts_if_one_is_lost_before() {
        let mut progress = Progress { size: 2, ..Progress::default() };
        progress.handle(ToLauncher::Ready(0, member("a")));
        assert!(progress.handle(ended(0, false)).is_some());
        assert_eq!(progress.handle(ToLauncher::Ready(1, member("b"))), None);
    }
}

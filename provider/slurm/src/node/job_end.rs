//! How a job's end becomes a pod's: the reason, the message and the last report.

use outrigger_contract::{Cause, ContainerState, Exit, PodReport, Timestamp};

use crate::protocol::gang::MEMBER_LOST;
use crate::protocol::job::{Job, JobEnd, JobState};

pub(super) const CANCELLED: &str = "SlurmCancelled";
pub(super) const JOB_FAILED: &str = "SlurmJobFailed";
const NODE_FAILURE: &str = "SlurmNodeFailure";
const PREEMPTED: &str = "SlurmPreempted";

/// How a job has ended.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum End {
    /// Its script returned or was killed. The agent's status tells how the pod ended.
    Exited,
    /// Slurm ended it, and the pod fails with this cause.
    BySlurm(Cause),
}

/// `None` for a job that may still run.
pub(super) fn of(job: &Job) -> Option<End> {
    let JobState::Ended(end) = job.classify() else { return None };
    let (reason, what) = match end {
        JobEnd::Exited => return Some(End::Exited),
        JobEnd::Timeout => ("SlurmTimeLimit", "reached its time limit: raise activeDeadlineSeconds or the option time"),
        JobEnd::OutOfMemory => ("SlurmOutOfMemory", "ran out of memory: raise the pod's memory limit"),
        JobEnd::NodeFail => (NODE_FAILURE, "lost its compute node"),
        JobEnd::BootFail => ("SlurmBootFailure", "was given a compute node that did not boot"),
        JobEnd::Preempted => (PREEMPTED, "was preempted"),
        JobEnd::Cancelled => (CANCELLED, "was cancelled from outside Kubernetes"),
        JobEnd::Deadline => ("SlurmDeadline", "could not be run before its deadline"),
    };
    Some(End::BySlurm(Cause::new(reason, format!("Slurm job {} {what}", job.id))))
}

pub(super) fn lost(what: String) -> Cause {
    Cause::new("SlurmJobLost", what)
}

pub(super) fn files_lost() -> Cause {
    lost("the pod's folder in workDir no longer tells whether it has run, so it is not run again".into())
}

pub(super) fn unwritable() -> Cause {
    Cause::new(CANCELLED, "the job was cancelled to stop the pod, whose folder in workDir cannot be written")
}

/// Whether the pod is ended for no fault of its own.
pub(super) fn disrupts(cause: &Cause) -> bool {
    [NODE_FAILURE, PREEMPTED, MEMBER_LOST].contains(&&*cause.reason)
}

pub(super) fn failed(id: u64) -> Cause {
    Cause::new(JOB_FAILED, format!("Slurm job {id} ended before its pod"))
}

/// Marks the pod as finished, when its agent has not or when Slurm's reason replaces the agent's.
pub(super) fn finish_report(mut report: PodReport, fault: Option<Cause>, now: Timestamp) -> PodReport {
    for container in &mut report.containers {
        (container.ready, container.started) = (false, false);
        if let ContainerState::Running { since } = container.state {
            let mut exit = Exit::unknown(fault.as_ref().map_or("", |fault| &*fault.message));
            (exit.started_at, exit.finished_at) = (Some(since), Some(now));
            container.state = ContainerState::Terminated(Box::new(exit));
        }
    }
    (report.finished, report.sandbox_ready, report.fault) = (true, false, fault);
    report
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn each_end_has_its_own_reason_and_no_other_state_is_an_end() {
        let end = |state: &str| of(&Job { state: state.into(), ..Job::default() });
        let imposed = ["TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL", "BOOT_FAIL", "PREEMPTED", "CANCELLED by 5", "DEADLINE"];
        let reason = |state| if let Some(End::BySlurm(cause)) = end(state) { cause.reason } else { panic!("{state}") };
        assert_eq!(HashSet::from(imposed.map(reason)).len(), imposed.len());
        assert_eq!([end("COMPLETED"), end("FAILED")], [Some(End::Exited), Some(End::Exited)]);
        let others = "PENDING RUNNING SUSPENDED COMPLETING CONFIGURING RESIZING SIGNALING STAGE_OUT STOPPED REQUEUED \
            REQUEUE_FED REQUEUE_HOLD RESV_DEL_HOLD REVOKED SPECIAL_EXIT SOMETHING_NEW ";
        others.split(' ').for_each(|state| assert_eq!(end(state), None, "{state}"));
    }
}

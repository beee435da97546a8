//! What the node knows of a pod, and what it does next. No I/O and no clock.

use outrigger_contract::{Cause, ContainerState};

use super::job_end::{self, End};
use crate::protocol::job::Job;
use crate::protocol::records::{AgentStatus, Owner, PodRecords};

/// What the node knows of a pod.
#[derive(Default)]
pub(super) struct PodState {
    pub(super) record: PodRecords,
    /// The pod's jobs, if Slurm has been asked since the last submission and since the owner was read.
    pub(super) jobs: Option<Vec<Job>>,
    pub(super) stopping: bool,
    /// `activeDeadlineSeconds` has passed.
    pub(super) overdue: bool,
    /// A job has had the pod, whatever its folder says now.
    pub(super) began: bool,
}

#[derive(Debug, PartialEq)]
pub(super) enum Action {
    Submit,
    Wait,
    /// Keep every job from the pod, and end it with this fault.
    Withdraw(Option<Cause>),
    /// The job that had the pod is over.
    HandleJobEnd(End),
    /// The agent's final report is the pod's.
    UseAgentReport,
}

/// False if Slurm may have killed a container. The job's state must then be checked first.
fn ended_without_slurm(status: &AgentStatus) -> bool {
    let killed = |state: &ContainerState| matches!(state, ContainerState::Terminated(exit) if exit.code > 128);
    let by_engine = status.report.fault.is_some();
    !status.signalled && (by_engine || !status.report.containers.iter().any(|container| killed(&container.state)))
}

impl PodState {
    /// The message of a pod that has no status from its agent yet. `delay` is why the last `sbatch` made no job.
    pub(super) fn waiting_message(&self, delay: Option<&str>) -> String {
        let live = self.jobs.iter().flatten().find(|job| !job.has_ended());
        match (live, delay, self.record.submitted_job()) {
            (Some(job), ..) => job.describe(),
            (_, Some(why), _) => format!("Waiting to submit the Slurm job: {why}"),
            (.., Some(id)) => format!("Slurm job {id} has been submitted"),
            _ => "Waiting to submit the Slurm job".into(),
        }
    }

    /// The pod's fault now that its job is over, or `None` if the agent's report is final.
    pub(super) fn fault_at_job_end(&self, end: End, jobs: &[Job]) -> Option<Cause> {
        let PodRecords { owner: Some(Owner::Job(id)), status, .. } = &self.record else { return None };
        match end {
            End::BySlurm(cause) => Some(cause),
            End::Exited if status.as_ref().is_some_and(|status| status.report.finished && !status.signalled) => None,
            End::Exited if jobs.iter().all(|job| job.id != *id) => {
                Some(job_end::lost(format!("Slurm job {id} ended before its pod, and Slurm no longer knows why")))
            }
            End::Exited => Some(job_end::failed(*id)),
        }
    }

    pub(super) fn next_action(&self) -> Action {
        let final_status = self.record.status.as_ref().filter(|status| status.report.finished);
        match self.record.owner {
            _ if final_status
                .is_some_and(|status| (self.stopping && !status.signalled) || ended_without_slurm(status)) =>
            {
                Action::UseAgentReport
            }
            Some(Owner::Job(id)) => self.with_owner(id),
            _ if self.stopping => Action::Withdraw(None),
            _ if self.overdue => {
                let message = "Pod was active on the node longer than the specified deadline";
                Action::Withdraw(Some(Cause::new("DeadlineExceeded", message)))
            }
            _ if self.began => {
                Action::Withdraw(Some(job_end::lost("the pod's folder in workDir has been lost".into())))
            }
            Some(Owner::Withdrawn) => {
                Action::Withdraw(Some(job_end::lost("the pod's job was withdrawn before it ran".into())))
            }
            None => self.without_owner(),
        }
    }

    fn with_owner(&self, id: u64) -> Action {
        let Some(jobs) = &self.jobs else { return Action::Wait };
        match jobs.iter().find(|job| job.id == id) {
            Some(job) if job.is_queued() => {
                let message = format!("Slurm job {id} was put back in the queue, and a pod never runs twice");
                Action::HandleJobEnd(End::BySlurm(Cause::new("SlurmRequeued", message)))
            }
            Some(job) => job_end::of(job).map_or(Action::Wait, Action::HandleJobEnd),
            None => Action::HandleJobEnd(End::Exited),
        }
    }

    fn without_owner(&self) -> Action {
        match self.jobs.as_deref() {
            _ if self.record.submission.is_none() => Action::Submit,
            None => Action::Wait,
            // sbatch never got through, or the controller has lost the job. If not, only one job becomes the owner.
            Some([]) => Action::Submit,
            Some(jobs) if jobs.iter().any(|job| !job.has_ended()) => Action::Wait,
            Some([.., job]) => Action::Withdraw(Some(match job_end::of(job) {
                Some(End::BySlurm(cause)) => cause,
                _ => job_end::failed(job.id),
            })),
        }
    }
}

#[cfg(test)]
mod tests {
    use outrigger_contract::{ContainerReport, Exit, Timestamp};

    use super::*;
    use crate::protocol::records::Submission;

    /// A pod that has been submitted, whose jobs are numbered from 1.
    fn known(owner: Option<u64>, states: Option<&[&str]>) -> PodState {
        let job = |(state, id): (&&str, u64)| Job { id, state: (*state).into(), ..Job::default() };
        let submission = Some(Submission { at: Timestamp::UNIX_EPOCH, job: None, repeated: false });
        let record = PodRecords { submission, owner: owner.map(Owner::Job), status: None };
        PodState { record, jobs: states.map(|states| states.iter().zip(1..).map(job).collect()), ..PodState::default() }
    }

    fn reason(next_action: Action) -> Box<str> {
        match next_action {
            Action::Withdraw(Some(cause)) | Action::HandleJobEnd(End::BySlurm(cause)) => cause.reason,
            other => format!("{other:?}").into(),
        }
    }

    #[test]
    fn a_submission_is_repeated_only_when_slurm_has_said_that_there_is_no_job() {
        assert_eq!(PodState::default().next_action(), Action::Submit);
        assert_eq!(known(None, None).next_action(), Action::Wait);
        assert_eq!(known(None, Some(&["FAILED", "PENDING"])).next_action(), Action::Wait);
        assert_eq!(known(None, Some(&[])).next_action(), Action::Submit);
    }

    #[test]
    fn a_pod_that_has_run_or_is_stopping_is_never_submitted() {
        assert_eq!(known(Some(1), Some(&[])).next_action(), Action::HandleJobEnd(End::Exited));
        assert_eq!(&*reason(PodState { began: true, ..PodState::default() }.next_action()), "SlurmJobLost");
        assert_eq!(PodState { stopping: true, ..PodState::default() }.next_action(), Action::Withdraw(None));
        assert_eq!(&*reason(PodState { overdue: true, ..known(None, None) }.next_action()), "DeadlineExceeded");
        assert_eq!(&*reason(known(None, Some(&["CANCELLED"])).next_action()), "SlurmCancelled");
    }

    #[test]
    fn only_the_owning_job_can_end_the_pod() {
        assert_eq!(known(Some(2), Some(&["COMPLETED", "RUNNING"])).next_action(), Action::Wait);
        assert_eq!(known(Some(1), Some(&["SOMETHING_NEW"])).next_action(), Action::Wait);
        assert_eq!(&*reason(known(Some(1), Some(&["NODE_FAIL", "RUNNING"])).next_action()), "SlurmNodeFailure");
        assert_eq!(&*reason(known(Some(1), Some(&["PENDING"])).next_action()), "SlurmRequeued");
    }

    #[test]
    fn the_job_state_is_awaited_if_slurm_may_have_caused_the_end() {
        let next_action = |code, signalled, state| {
            let exit = Exit::new(code, Timestamp::UNIX_EPOCH, Timestamp::UNIX_EPOCH);
            let mut status = AgentStatus { signalled, ..AgentStatus::default() };
            status.report.containers.push(ContainerReport::new("main", ContainerState::Terminated(Box::new(exit))));
            status.report.finished = true;
            let mut known = known(Some(1), Some(&[state]));
            known.record.status = Some(status);
            reason(known.next_action())
        };
        assert_eq!(&*next_action(3, false, "RUNNING"), "UseAgentReport");
        assert_eq!(&*next_action(0, true, "COMPLETING"), "Wait");
        assert_eq!(&*next_action(0, true, "TIMEOUT"), "SlurmTimeLimit");
        assert_eq!(&*next_action(137, false, "RUNNING"), "Wait");
        assert_eq!(&*next_action(137, false, "OUT_OF_MEMORY"), "SlurmOutOfMemory");
    }
}

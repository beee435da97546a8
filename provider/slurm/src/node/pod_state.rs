//! What the node knows of a pod, and what it does next. No I/O and no clock.

use outrigger_contract::{Cause, ContainerReport, ContainerState, PodReport};

use super::job_end::{self, End};
use crate::protocol::job::Job;
use crate::protocol::records::{AgentStatus, Owner, PodRecords};

/// How the message of a waiting pod begins before its job is submitted, and after.
pub(super) const NOT_SUBMITTED: &str = "Waiting to submit the Slurm job";
const SUBMITTED: &str = "Slurm job ";

/// Whether `sbatch` has ever been called for a pod.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum History {
    #[default]
    Unsubmitted,
    /// The pod's last status says that it has not, and the node has no record of that time.
    Unrecorded,
    /// It has, or nothing shows that it has not.
    Submitted,
}

impl History {
    /// From the pod's last status in the cluster. `is_covered` says that the node would have recorded a submission.
    pub(super) fn of(prior: &PodReport, is_covered: bool) -> Self {
        let says = |words| {
            prior.containers.iter().any(
                |one| matches!(&one.state, ContainerState::Waiting(Some(cause)) if cause.message.starts_with(words)),
            )
        };
        match is_covered {
            _ if has_begun(prior) || says(SUBMITTED) => Self::Submitted,
            true => Self::Unsubmitted,
            false if says(NOT_SUBMITTED) => Self::Unrecorded,
            false => Self::Submitted,
        }
    }
}

pub(super) fn has_begun(report: &PodReport) -> bool {
    let ran = |one: &ContainerReport| one.last.is_some() || !matches!(one.state, ContainerState::Waiting(_));
    report.containers.iter().any(ran)
}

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
    pub(super) history: History,
    /// The pod is older than this process, so Slurm is asked for its jobs before any is submitted.
    pub(super) is_inherited: bool,
    /// The desired state was missing while a job had the pod, which ends an agent.
    pub(super) lost_desired_state: bool,
    /// The job outlives this pod for as long as another member runs.
    pub(super) is_in_gang: bool,
    /// The node has sent SIGTERM to the pod's job.
    pub(super) is_signalled: bool,
    /// The node has cancelled a job that may have been running the pod.
    pub(super) is_cancelled: bool,
}

#[derive(Debug, PartialEq)]
pub(super) enum Action {
    CreateFolder,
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
            (_, Some(why), _) => format!("{NOT_SUBMITTED}: {why}"),
            (.., Some(id)) => format!("{SUBMITTED}{id} has been submitted"),
            _ => NOT_SUBMITTED.into(),
        }
    }

    /// The pod's fault now that its job is over, or `None` if the agent's report is final.
    pub(super) fn fault_at_job_end(&self, end: End, jobs: &[Job]) -> Option<Cause> {
        let status = self.record.status.as_ref().filter(|status| status.report.finished);
        let is_final = status.is_some_and(|status| self.stopping || !status.signalled);
        let id = self.record.owning_job();
        let job = jobs.iter().find(|job| Some(job.id) == id);
        match (end, id) {
            (End::BySlurm(_), _) if self.is_cancelled => (!is_final).then(job_end::unwritable),
            (End::BySlurm(cause), _) => Some(cause),
            _ if is_final => None,
            (_, None) => Some(job_end::files_lost()),
            // A job succeeds only after it has written the final status.
            _ if self.lost_desired_state || (status.is_none() && job.is_some_and(Job::has_succeeded)) => {
                Some(job_end::files_lost())
            }
            (_, Some(id)) if job.is_none() => {
                Some(job_end::lost(format!("Slurm job {id} ended before its pod, and Slurm no longer knows why")))
            }
            (_, Some(id)) => Some(job_end::failed(id)),
        }
    }

    /// Whether a job has the pod, or may get it.
    pub(super) fn needs_desired_state(&self) -> bool {
        let PodRecords { submission, owner, is_unstarted, has_desired_state, .. } = &self.record;
        match owner {
            Some(owner) => *owner != Owner::Withdrawn,
            None => *is_unstarted || (*has_desired_state && submission.is_some()),
        }
    }

    pub(super) fn next_action(&self) -> Action {
        let final_status = self.record.status.as_ref().filter(|status| status.report.finished);
        match self.record.owner {
            _ if final_status.is_some_and(|status| {
                (self.stopping && (self.is_signalled || !status.signalled)) || ended_without_slurm(status)
            }) =>
            {
                Action::UseAgentReport
            }
            Some(Owner::Job(id)) => self.with_owner(id),
            _ if self.stopping => Action::Withdraw(None),
            _ if self.overdue => {
                let message = "Pod was active on the node longer than the specified deadline";
                Action::Withdraw(Some(Cause::new("DeadlineExceeded", message)))
            }
            _ if self.began => Action::Withdraw(Some(job_end::files_lost())),
            Some(Owner::Withdrawn) => {
                Action::Withdraw(Some(job_end::lost("the pod's job was withdrawn before it ran".into())))
            }
            None => self.without_owner(),
        }
    }

    fn with_owner(&self, id: u64) -> Action {
        let Some(jobs) = &self.jobs else { return Action::Wait };
        let has_ended_unsignalled = self.record.status.as_ref().is_some_and(|it| it.report.finished && !it.signalled);
        match jobs.iter().find(|job| job.id == id) {
            Some(job) if job.is_queued() => {
                let message = format!("Slurm job {id} was put back in the queue, and a pod never runs twice");
                Action::HandleJobEnd(End::BySlurm(Cause::new("SlurmRequeued", message)))
            }
            Some(job) if self.is_in_gang && job.state == "RUNNING" && has_ended_unsignalled => Action::UseAgentReport,
            Some(job) => job_end::of(job).map_or(Action::Wait, Action::HandleJobEnd),
            None => Action::HandleJobEnd(End::Exited),
        }
    }

    fn without_owner(&self) -> Action {
        let PodRecords { submission, is_unstarted, has_desired_state, .. } = &self.record;
        let lost = || Action::Withdraw(Some(job_end::files_lost()));
        match self.jobs.as_deref() {
            _ if self.history != History::Unsubmitted && !is_unstarted && !has_desired_state => lost(),
            None if self.is_inherited || submission.is_some() => Action::Wait,
            // If there is a job after all, only one of the two can delete the file `unstarted`.
            None | Some([]) if *is_unstarted => Action::Submit,
            None | Some([]) if self.history == History::Submitted => lost(),
            None | Some([]) => Action::CreateFolder,
            Some(jobs) if jobs.iter().any(|job| !job.has_ended()) => Action::Wait,
            Some([.., job]) => Action::Withdraw(Some(match job_end::of(job) {
                Some(End::BySlurm(cause)) => cause,
                _ if job.has_succeeded() => job_end::files_lost(),
                _ => job_end::failed(job.id),
            })),
        }
    }
}

#[cfg(test)]
mod tests {
    use outrigger_contract::{Exit, Timestamp};

    use super::*;
    use crate::protocol::records::Submission;

    /// A pod that has been submitted, whose jobs are numbered from 1.
    fn known(owner: Option<u64>, states: Option<&[&str]>) -> PodState {
        let job = |(state, id): (&&str, u64)| Job { id, state: (*state).into(), ..Job::default() };
        let submission = Some(Submission { at: Timestamp::UNIX_EPOCH, job: None, repeated: false, gang: None });
        let record = PodRecords {
            submission,
            owner: owner.map(Owner::Job),
            status: None,
            is_unstarted: owner.is_none(),
            has_desired_state: true,
        };
        let jobs = states.map(|states| states.iter().zip(1..).map(job).collect());
        PodState { record, jobs, history: History::Submitted, ..PodState::default() }
    }

    fn reason(next_action: Action) -> Box<str> {
        match next_action {
            Action::Withdraw(Some(cause)) | Action::HandleJobEnd(End::BySlurm(cause)) => cause.reason,
            other => format!("{other:?}").into(),
        }
    }

    #[test]
    fn a_submission_is_repeated_only_when_slurm_has_said_that_there_is_no_job() {
        assert_eq!(PodState::default().next_action(), Action::CreateFolder);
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
    fn a_job_of_release_0_1_is_followed_and_never_submitted_again() {
        let next_action = |states| {
            let mut known = known(None, Some(states));
            known.record.is_unstarted = false;
            reason(known.next_action())
        };
        assert_eq!([&*next_action(&["PENDING"]), &*next_action(&[])], ["Wait", "SlurmJobLost"]);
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
        let in_gang = |is_in_gang, code, signalled, state| {
            let exit = Exit::new(code, Timestamp::UNIX_EPOCH, Timestamp::UNIX_EPOCH);
            let mut status = AgentStatus { signalled, ..AgentStatus::default() };
            status.report.containers.push(ContainerReport::new("main", ContainerState::Terminated(Box::new(exit))));
            status.report.finished = true;
            let mut known = known(Some(1), Some(&[state]));
            (known.record.status, known.is_in_gang) = (Some(status), is_in_gang);
            reason(known.next_action())
        };
        assert_eq!(
            [&*in_gang(true, 143, false, "RUNNING"), &*in_gang(true, 143, true, "RUNNING")],
            ["UseAgentReport", "Wait"]
        );
        let next_action = |code, signalled, state| in_gang(false, code, signalled, state);
        assert_eq!(&*next_action(3, false, "RUNNING"), "UseAgentReport");
        assert_eq!(&*next_action(0, true, "COMPLETING"), "Wait");
        assert_eq!(&*next_action(0, true, "TIMEOUT"), "SlurmTimeLimit");
        assert_eq!(&*next_action(137, false, "RUNNING"), "Wait");
        assert_eq!(&*next_action(137, false, "OUT_OF_MEMORY"), "SlurmOutOfMemory");
    }
}

//! What to do next for a pod, and how it has ended. No I/O and no clock.

use outrigger_contract::{Cause, ContainerState, Exit, PodReport, Timestamp};

use crate::folder::{Claim, Record, Status};
use crate::queue::{End, Job};

/// What the node knows of a pod.
#[derive(Default)]
pub(super) struct Knowledge {
    pub(super) record: Record,
    /// The pod's jobs, if Slurm has been asked since the last submission and since the claim was seen.
    pub(super) jobs: Option<Vec<Job>>,
    pub(super) stopping: bool,
    /// `activeDeadlineSeconds` has passed.
    pub(super) overdue: bool,
    /// A job has had the pod, whatever its folder says now.
    pub(super) began: bool,
}

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    Submit,
    Wait,
    /// Keep every job from the pod, and end it with this fault.
    Withdraw(Option<Cause>),
    /// The job that had the pod is over.
    Conclude(End),
    /// The agent's last word stands.
    Believe,
}

pub(super) fn lost(what: String) -> Cause {
    Cause::new("SlurmJobLost", what)
}

/// A container that a signal has killed may have been Slurm's victim, so then Slurm is heard first.
fn is_beyond_doubt(status: &Status) -> bool {
    let killed = |state: &ContainerState| matches!(state, ContainerState::Terminated(exit) if exit.code > 128);
    let by_engine = status.report.fault.is_some();
    !status.signalled && (by_engine || !status.report.containers.iter().any(|container| killed(&container.state)))
}

impl Knowledge {
    pub(super) fn step(&self) -> Step {
        let last_word = self.record.status.as_ref().filter(|status| status.report.finished);
        match self.record.claim {
            _ if last_word.is_some_and(|status| (self.stopping && !status.signalled) || is_beyond_doubt(status)) => {
                Step::Believe
            }
            Some(Claim::Job(id)) => self.of_claimant(id),
            _ if self.stopping => Step::Withdraw(None),
            _ if self.overdue => {
                let message = "Pod was active on the node longer than the specified deadline";
                Step::Withdraw(Some(Cause::new("DeadlineExceeded", message)))
            }
            _ if self.began => Step::Withdraw(Some(lost("the pod's folder in workDir has been lost".into()))),
            Some(Claim::Withdrawn) => Step::Withdraw(Some(lost("the pod's job was withdrawn before it ran".into()))),
            None => self.of_unclaimed(),
        }
    }

    fn of_claimant(&self, id: u64) -> Step {
        let Some(jobs) = &self.jobs else { return Step::Wait };
        match jobs.iter().find(|job| job.id == id) {
            Some(job) if job.is_queued() => {
                let message = format!("Slurm job {id} was put back in the queue, and a pod never runs twice");
                Step::Conclude(End::Imposed(Cause::new("SlurmRequeued", message)))
            }
            Some(job) => job.end().map_or(Step::Wait, Step::Conclude),
            None => Step::Conclude(End::ByItself),
        }
    }

    fn of_unclaimed(&self) -> Step {
        match self.jobs.as_deref() {
            _ if self.record.submission.is_none() => Step::Submit,
            None => Step::Wait,
            // sbatch never got through, or the controller has lost the job. If not, the claim stops the second.
            Some([]) => Step::Submit,
            Some(jobs) if jobs.iter().any(|job| job.end().is_none()) => Step::Wait,
            Some([.., job]) => Step::Withdraw(Some(match job.end() {
                Some(End::Imposed(cause)) => cause,
                _ => failed(job.id),
            })),
        }
    }
}

pub(super) const JOB_FAILED: &str = "SlurmJobFailed";

pub(super) fn failed(id: u64) -> Cause {
    Cause::new(JOB_FAILED, format!("Slurm job {id} ended before its pod"))
}

/// Ends a pod whose agent cannot, or is overruled.
pub(super) fn close(mut report: PodReport, fault: Option<Cause>, now: Timestamp) -> PodReport {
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
    use outrigger_contract::ContainerReport;

    use super::*;
    use crate::folder::Submission;

    /// A pod that has been submitted, whose jobs are numbered from 1.
    fn known(claim: Option<u64>, states: Option<&[&str]>) -> Knowledge {
        let job = |(state, id): (&&str, u64)| Job { id, state: (*state).into(), ..Job::default() };
        let submission = Some(Submission { at: Timestamp::UNIX_EPOCH, job: None, repeated: false });
        let record = Record { submission, claim: claim.map(Claim::Job), status: None };
        Knowledge {
            record,
            jobs: states.map(|states| states.iter().zip(1..).map(job).collect()),
            ..Knowledge::default()
        }
    }

    fn reason(step: Step) -> Box<str> {
        match step {
            Step::Withdraw(Some(cause)) | Step::Conclude(End::Imposed(cause)) => cause.reason,
            other => format!("{other:?}").into(),
        }
    }

    #[test]
    fn a_submission_is_repeated_only_when_slurm_has_said_that_there_is_no_job() {
        assert_eq!(Knowledge::default().step(), Step::Submit);
        assert_eq!(known(None, None).step(), Step::Wait);
        assert_eq!(known(None, Some(&["FAILED", "PENDING"])).step(), Step::Wait);
        assert_eq!(known(None, Some(&[])).step(), Step::Submit);
    }

    #[test]
    fn a_pod_that_has_run_or_is_stopping_is_never_submitted() {
        assert_eq!(known(Some(1), Some(&[])).step(), Step::Conclude(End::ByItself));
        assert_eq!(&*reason(Knowledge { began: true, ..Knowledge::default() }.step()), "SlurmJobLost");
        assert_eq!(Knowledge { stopping: true, ..Knowledge::default() }.step(), Step::Withdraw(None));
        assert_eq!(&*reason(Knowledge { overdue: true, ..known(None, None) }.step()), "DeadlineExceeded");
        assert_eq!(&*reason(known(None, Some(&["CANCELLED"])).step()), "SlurmCancelled");
    }

    #[test]
    fn only_the_job_with_the_claim_can_end_the_pod() {
        assert_eq!(known(Some(2), Some(&["COMPLETED", "RUNNING"])).step(), Step::Wait);
        assert_eq!(known(Some(1), Some(&["SOMETHING_NEW"])).step(), Step::Wait);
        assert_eq!(&*reason(known(Some(1), Some(&["NODE_FAIL", "RUNNING"])).step()), "SlurmNodeFailure");
        assert_eq!(&*reason(known(Some(1), Some(&["PENDING"])).step()), "SlurmRequeued");
    }

    #[test]
    fn slurm_is_heard_before_an_end_that_it_may_have_caused() {
        let step = |code, signalled, state| {
            let exit = Exit::new(code, Timestamp::UNIX_EPOCH, Timestamp::UNIX_EPOCH);
            let mut status = Status { signalled, ..Status::default() };
            status.report.containers.push(ContainerReport::new("main", ContainerState::Terminated(Box::new(exit))));
            status.report.finished = true;
            let mut known = known(Some(1), Some(&[state]));
            known.record.status = Some(status);
            reason(known.step())
        };
        assert_eq!(&*step(3, false, "RUNNING"), "Believe");
        assert_eq!(&*step(0, true, "COMPLETING"), "Wait");
        assert_eq!(&*step(0, true, "TIMEOUT"), "SlurmTimeLimit");
        assert_eq!(&*step(137, false, "RUNNING"), "Wait");
        assert_eq!(&*step(137, false, "OUT_OF_MEMORY"), "SlurmOutOfMemory");
    }
}

//! The pod as the cluster is to see it.

use outrigger_contract::{ContainerReport, ContainerState, Exit, PodReport};

use super::Machine;
use super::container::Container;
use super::plan::{RestartPolicy, Role};
use super::sandbox::Phase;

const MESSAGE_BYTES_PER_CONTAINER: usize = 4096;
const MESSAGE_BYTES_PER_POD: usize = 12 * 1024;

/// Cuts a termination message to its share among `containers`.
pub(super) fn limit_message(exit: &mut Exit, containers: usize) {
    let message = &exit.message;
    // As on a kubelet: the end of the file is read, and the start of that is kept.
    let tail = &message[message.ceil_char_boundary(message.len().saturating_sub(MESSAGE_BYTES_PER_CONTAINER))..];
    let kept = &tail[..tail.floor_char_boundary(MESSAGE_BYTES_PER_POD / containers.max(1))];
    if kept.len() < message.len() {
        exit.message = kept.into();
    }
}

impl Machine {
    /// `None` while the pod's end is being completed, so that its last exit and its end arrive together.
    pub(crate) fn report(&self) -> Option<PodReport> {
        let closing = self.ending.as_ref().is_some_and(|ending| {
            ending.silent || self.sandbox.phase == Phase::Destroying || !self.containers.iter().any(Container::is_alive)
        });
        if closing && !self.finished {
            return None;
        }
        let mut report = PodReport::default();
        report.finished = self.finished;
        report.sandbox_ready = self.sandbox.shown && !self.finished;
        if self.sandbox.shown {
            report.ips = self.sandbox.ips.to_vec();
        }
        report.fault = match &self.ending {
            Some(ending) if self.finished => ending.fault.clone(),
            _ => self.sandbox.fault.as_deref().cloned(),
        };
        let of_container = |container: &Container| match &container.success {
            // The API server lets a success be taken back only under `Always`, so a rerun in a new sandbox is not shown.
            Some(success) if self.plan.restart != RestartPolicy::Always && !self.finished => Some((**success).clone()),
            _ => container.report(self.ending.is_some()),
        };
        report.containers = self.containers.iter().filter_map(of_container).collect();
        // A pod that has failed leaves its Services at once, as a deleted one does.
        if self.ending.as_ref().is_some_and(|ending| ending.fault.is_some()) {
            report.containers.iter_mut().for_each(|container| container.ready = false);
        }
        Some(report)
    }
}

impl Container {
    /// `None` if there is nothing to say but that it waits for its first start.
    pub(super) fn report(&self, ending: bool) -> Option<ContainerReport> {
        let run = self.run().filter(|run| !run.in_post_start);
        let waiting = || ContainerState::Waiting(self.trouble.as_deref().cloned());
        let mut attempt = self.latest.as_ref().map_or(0, |latest| latest.number);
        let (state, last) = match (&self.exit, run) {
            (_, Some(run)) => (ContainerState::Running { since: run.since }, &self.exit),
            (_, None) if self.run().is_some() => (waiting(), &self.exit),
            (Some(exit), None) if (ending && !self.is_alive()) || (self.trouble.is_none() && !self.replace) => {
                (ContainerState::Terminated(exit.clone()), &self.earlier_exit)
            }
            (None, None) if self.trouble.is_none() => return None,
            (_, None) => (waiting(), &self.exit),
        };
        if self.run().is_some_and(|run| run.in_post_start) {
            attempt = attempt.saturating_sub(1);
        }
        let mut report = ContainerReport::new(self.plan.name.clone(), state);
        (report.attempt, report.last) = (attempt, last.clone());
        report.failed_pulls = self.failed_pulls.into();
        report.started = run.is_some_and(|run| run.started);
        report.ready = report.started && self.plan.role != Role::Init && run.is_some_and(|run| run.ready);
        if let Some(latest) = &self.latest {
            (report.image, report.image_id) = (Some(latest.image.clone()), latest.image_id.clone());
        }
        Some(report)
    }
}

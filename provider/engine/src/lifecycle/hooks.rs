//! What follows from the result of a postStart or preStop hook.

use std::time::Duration;

use super::container::{Container, StartFailure};
use super::step::Step;
use crate::handlers::HandlerResult;

impl Container {
    pub(super) fn handle_hook_result(&mut self, result: HandlerResult, grace: Duration, step: &mut Step) {
        let Some(running) = self.running_mut() else { return };
        if running.stopping.is_some() {
            if !result.passed() {
                self.warning_event("FailedPreStopHook", "PreStopHook failed", step);
            }
            self.pre_stop_ended();
        } else if result.passed() {
            running.in_post_start = false;
            self.start_probes(step);
        } else {
            // The hook's output may hold secrets, so the kubelet keeps it out of the event.
            self.warning_event("FailedPostStartHook", "PostStartHook failed", step);
            self.start_failure = Some(StartFailure::PostStartHook);
            self.stop("FailedPostStartHook".into(), step.now.tick + grace, step);
        }
    }
}

//! Keeps the pod's desired state in its folder, and stops the pod through Slurm when that cannot be written.

use std::time::Duration;

use outrigger_contract::{Cause, DesiredPod, Event, Result};
use tokio::time::{Instant, timeout};

use super::PodTask;
use crate::node::pod_state::History;
use crate::node::relay_client::no_answer;
use crate::protocol::inputs::InputSnapshot;
use crate::protocol::records::DesiredState;
use crate::protocol::requests::{JobFilter, Request};

/// How soon an input that could not be fetched is asked for again, and a write that failed is repeated.
const RETRY: Duration = Duration::from_secs(5);
/// A stop that the folder takes longer for goes through Slurm.
const STOP_WRITE_TIMEOUT: Duration = Duration::from_secs(15);

/// Whether a change is worth a call of `scancel`. A restart of the node, or one Service, rewrites the state of every pod.
fn is_urgent(old: Option<&DesiredState>, new: &DesiredState) -> bool {
    let differs = |old: &DesiredState| {
        old.manifest != new.manifest || old.inputs.without_services() != new.inputs.without_services()
    };
    new.stop_by.is_some() || old.is_some_and(differs)
}

impl PodTask {
    /// Writes the desired state unless it is the one `sent`, and returns when to try again, if that is needed.
    pub(super) async fn write_desired_state(
        &mut self,
        sent: &mut Option<Box<DesiredState>>,
    ) -> Result<Option<Instant>> {
        let DesiredPod { manifest, start_time, stop, inputs, traceparent, .. } = &self.desired;
        let state = Box::new(DesiredState {
            // A stop must not wait for an API server that is slow to answer.
            inputs: match self.inputs.as_ref().filter(|_| stop.is_some()) {
                Some(last) => last.clone(),
                None => InputSnapshot::fetch(&manifest.parse(), &**inputs).await,
            },
            manifest: manifest.clone(),
            start_time: *start_time,
            stop_by: stop.as_ref().map(|stop| stop.deadline),
            stop_within: None,
            traceparent: sent.as_ref().map_or(traceparent, |sent| &sent.traceparent).clone(),
        });
        let incomplete = self.inputs.insert(state.inputs.clone()).has_failures() | !self.choose_runtime(&state);
        if sent.as_ref() != Some(&state) {
            let mut timed = state.clone();
            timed.stop_within = self.stop_at.map(|at| at.saturating_duration_since(Instant::now()));
            let request = Request::WriteDesiredState(self.folder.clone(), timed);
            let write = self.cluster.relay.call::<Result<()>>(request);
            let written = match self.stop_at {
                Some(_) => timeout(STOP_WRITE_TIMEOUT, write).await.unwrap_or_else(|_| Ok(Err(no_answer())))?,
                None => write.await?,
            };
            if let Err(error) = written {
                // The pod is still followed: it may end, or the disk may be freed.
                if self.write_failure.replace(error.clone()).is_none() {
                    self.reporter.event(Event::warning(Cause::PROVIDER_FAILED, error.to_string()));
                }
                if self.known.record.owning_job().is_some() {
                    self.stop_through_slurm().await?;
                }
                let now = Instant::now();
                return Ok(self.stop_at.filter(|at| *at > now).into_iter().chain([now + RETRY]).min());
            }
            if self.known.record.submission.is_some() && is_urgent(sent.as_deref(), &state) {
                self.cluster.relay.call::<()>(Request::WakeAgent(self.folder.clone())).await?;
            }
            *sent = Some(state);
        }
        (self.known.record.has_desired_state, self.write_failure) = (true, None);
        self.written_stop_at = self.stop_at;
        Ok(incomplete.then(|| Instant::now() + RETRY))
    }

    /// Whether the pod's RuntimeClass stands for a runtime. Until it does, no job is submitted.
    fn choose_runtime(&mut self, state: &DesiredState) -> bool {
        let handler = state.inputs.runtime_handler.as_ref();
        if handler.is_none() || self.known.history == History::Submitted {
            return true;
        }
        let (settings, pod) = (self.cluster.for_jobs.for_handler(handler), state.manifest.parse());
        let failure = settings.as_ref().err().map(|error| format!("Failed to create pod sandbox: {error}"));
        if let Some(message) = failure.as_ref().filter(|_| failure != self.runtime_failure) {
            self.reporter.event(Event::warning(Cause::FAILED_SANDBOX, message.as_str()));
        }
        // Admission went by the node's usual runtime.
        if let Some(Err(refusal)) = settings.ok().zip(pod.spec.as_ref()).map(|(it, spec)| it.support().check(spec)) {
            self.withdrawn = Some(Some(Cause::new(refusal.reason().unwrap_or_default(), refusal.to_string())));
        }
        self.runtime_failure = failure;
        self.runtime_failure.is_none()
    }

    /// For a stop that the folder has not taken: sends the job SIGTERM, and cancels it at the deadline.
    pub(super) async fn stop_through_slurm(&mut self) -> Result<()> {
        let Some(at) = self.stop_at.filter(|at| self.written_stop_at != Some(*at)) else { return Ok(()) };
        let relay = &self.cluster.relay;
        if at <= Instant::now() && !self.known.is_cancelled {
            relay.call::<()>(Request::Scancel(self.job_key.clone(), JobFilter::All)).await?;
            (self.known.is_signalled, self.known.is_cancelled) = (true, true);
        } else if !self.known.is_signalled {
            relay.call::<()>(Request::Scancel(self.job_key.clone(), JobFilter::Queued)).await?;
            relay.call::<()>(Request::SignalJob(self.job_key.clone())).await?;
            self.known.is_signalled = true;
        }
        Ok(())
    }
}

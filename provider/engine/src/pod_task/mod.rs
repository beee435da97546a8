//! The tokio task of one pod. It passes updates, results and the time to the pod's lifecycle, and performs its actions.

mod actions;
mod attempt_history;
mod handle;
mod pending_calls;
mod runtime_calls;
mod slow_calls;
mod stop_deadline;
mod storage;
mod supervision;
mod termination_message;
mod volumes;

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::FutureExt;
use outrigger_contract::k8s::Pod;
use outrigger_contract::{PodReport, Sandbox};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, Sleep};

use self::attempt_history::RecordReader;
use self::handle::Update;
pub(crate) use self::handle::{PodHandle, SharedRuntime};
use self::pending_calls::{CallKind, CallResult, PendingCalls};
pub(crate) use self::slow_calls::Call;
use self::supervision::Origin;
use self::volumes::Digests;
use crate::lifecycle::{CancelGroup, Input, PodLifecycle, Step};
use crate::storage_limits::StorageLimits;
use crate::time::{Now, Tick, wall_clock};

struct PodTask {
    handle: Arc<PodHandle>,
    lifecycle: PodLifecycle,
    epoch: Instant,
    pending_calls: PendingCalls,
    /// Set only while the lifecycle has a deadline.
    timer: Option<Pin<Box<Sleep>>>,
    sandbox: Option<Arc<dyn Sandbox>>,
    /// Hands the sandbox to volumes that were resolved before it was open.
    sandbox_sender: Option<oneshot::Sender<Arc<dyn Sandbox>>>,
    provided: Digests,
    resolv_conf: runtime_calls::ResolvConf,
    /// The parsed manifest. It is ten times the size, so it is kept only while something is being started.
    parsed: Option<Arc<Pod>>,
    /// The pod's last status in the cluster, kept until the first sandbox has been opened.
    prior: Option<Arc<PodReport>>,
    /// How many earlier tasks of this pod have panicked.
    panics: u8,
}

impl PodTask {
    /// Reads the runtime's record and takes the first step. `None` if the pod has already finished.
    async fn begin(handle: &Arc<PodHandle>, origin: &mut Origin) -> Option<Box<Self>> {
        let mut record = RecordReader::new(handle, origin.prior.as_deref());
        let mut attempts = record.attempts().await;
        if let Some(latest) = handle.take_manifest() {
            origin.manifest = latest;
        }
        let pod = origin.manifest.parse();
        let storage_limits = StorageLimits::of(&pod);
        if storage_limits.is_some() && origin.failure.is_none() {
            origin.failure = Box::pin(record.eviction()).await;
        }
        if let Some(attempts) = &mut attempts {
            attempt_history::fill_in_messages(handle, &pod, attempts).await;
        }
        let mut step = Step::at(now(origin.epoch));
        let has_inputs = handle.runtime.needs_inputs();
        let mut task = Box::new(Self {
            handle: handle.clone(),
            lifecycle: PodLifecycle::new(origin.manifest.clone(), &pod, origin.start_time, has_inputs),
            epoch: origin.epoch,
            pending_calls: PendingCalls::default(),
            timer: None,
            sandbox: None,
            sandbox_sender: None,
            provided: Digests::default(),
            resolv_conf: None,
            parsed: Some(pod),
            prior: origin.prior.clone(),
            panics: origin.panics,
        });
        if has_inputs {
            task.await_change(handle.inputs.changes());
        }
        if let Some(limits) = storage_limits.filter(|_| origin.failure.is_none()) {
            let evict =
                |cause: Option<_>| cause.map(Input::OverStorageLimit).map_or(CallResult::Nothing, CallResult::Input);
            task.pending_calls.add(CallKind::Other, storage::until_over_limit(handle.clone(), limits).map(evict));
        }
        task.lifecycle.handle_history(attempts.as_deref(), task.prior.as_deref(), origin.failure.clone(), &mut step);
        if let Some(deadline) = handle.stop_deadline() {
            task.lifecycle.handle_stop(tick_of(deadline, origin.epoch), &mut step);
        }
        task.finish_step(step);
        if let Some(report) = task.report()
            && (report != PodReport::default() || task.prior.is_some() || record.fault_was_shown)
        {
            handle.reporter.report(report);
        }
        (!task.lifecycle.is_finished()).then_some(task)
    }

    fn report(&self) -> Option<PodReport> {
        self.lifecycle.report(self.handle.slow_call().as_deref())
    }

    /// Ready once the pod has finished or the task is shut down. Calls may still be in flight then.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        // Computed again each time, since keeping it would cost every idle pod memory.
        let before = self.report();
        while !self.lifecycle.is_finished() {
            let Some(update) = self.handle.take_update(cx) else { return Poll::Ready(()) };
            let Poll::Ready(step) = self.poll_step(update, cx) else { break };
            self.finish_step(step);
        }
        if !self.pending_calls.any(|kind| {
            matches!(kind, CallKind::Uncancellable | CallKind::Volumes | CallKind::Container(_, CancelGroup::Creation))
        }) {
            self.parsed = None;
        }
        if let Some(report) = self.report().filter(|after| before.as_ref() != Some(after)) {
            self.handle.reporter.report(report);
        }
        if self.lifecycle.is_finished() { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Passes the next thing that has happened to the lifecycle. Updates come first, so nothing starts after a stop.
    fn poll_step(&mut self, update: Update, cx: &mut Context<'_>) -> Poll<Step> {
        let manifest = update.manifest.filter(|manifest| manifest != self.lifecycle.manifest());
        if manifest.is_some() || update.stop.is_some() {
            let mut step = Step::at(now(self.epoch));
            if let Some(deadline) = update.stop {
                self.lifecycle.handle_stop(tick_of(deadline, self.epoch), &mut step);
            }
            if let Some(manifest) = manifest {
                let pod = self.parsed.insert(manifest.parse());
                self.lifecycle.handle_manifest(manifest, pod, &mut step);
            }
            return Poll::Ready(step);
        }
        let input = match (self.pending_calls.poll_next(cx), &mut self.timer) {
            (Poll::Ready(result), _) => self.handle_call_result(result),
            (Poll::Pending, Some(timer)) => {
                ready!(timer.as_mut().poll(cx));
                None
            }
            (Poll::Pending, None) => return Poll::Pending,
        };
        let mut step = Step::at(now(self.epoch));
        if let Some(input) = input {
            self.lifecycle.handle_input(input, &mut step);
        }
        Poll::Ready(step)
    }

    /// Stores the part of a result that belongs to the task, and returns the part for the lifecycle.
    fn handle_call_result(&mut self, result: CallResult) -> Option<Input> {
        match result {
            CallResult::Input(input) => Some(input),
            CallResult::Sandbox(Ok((sandbox, resolv_conf, opened))) => {
                if let Some(volumes) = self.sandbox_sender.take() {
                    // The receiver is gone if the volumes were cancelled.
                    let _ = volumes.send(sandbox.clone());
                }
                (self.sandbox, self.resolv_conf, self.prior) = (Some(sandbox), resolv_conf, None);
                Some(Input::Sandbox(Ok(opened)))
            }
            CallResult::Sandbox(Err(error)) => {
                self.pending_calls.cancel(|kind| kind == CallKind::Volumes);
                Some(Input::Sandbox(Err(error)))
            }
            CallResult::Volumes(provided, digests) => {
                self.provided = digests;
                Some(Input::Volumes(provided))
            }
            CallResult::Changed(changes) => {
                self.await_change(changes);
                Some(Input::InputsChanged)
            }
            CallResult::Nothing => None,
        }
    }

    fn await_change(&mut self, mut changes: watch::Receiver<()>) {
        self.pending_calls.add(CallKind::Other, async move {
            if changes.changed().await.is_ok() { CallResult::Changed(changes) } else { CallResult::Nothing }
        });
    }

    fn finish_step(&mut self, mut step: Step) {
        self.lifecycle.advance(&mut step);
        step.actions.into_iter().for_each(|action| self.perform(action));
        let deadline = step.deadline.and_then(|deadline| self.epoch.checked_add(deadline - Tick::default()));
        match (deadline, &mut self.timer) {
            (Some(deadline), Some(timer)) => timer.as_mut().reset(deadline),
            (deadline, timer) => *timer = deadline.map(|deadline| Box::pin(tokio::time::sleep_until(deadline))),
        }
    }
}

fn now(epoch: Instant) -> Now {
    Now { tick: tick_of(Instant::now(), epoch), wall: wall_clock() }
}

fn tick_of(instant: Instant, epoch: Instant) -> Tick {
    Tick::default() + instant.saturating_duration_since(epoch)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn size_of_future<A, B, F>(_: fn(A, B) -> F) -> usize {
        size_of::<F>()
    }

    /// A node holds tens of thousands of these.
    #[test]
    fn what_every_pod_keeps_stays_small() {
        let sizes = (
            size_of_future(supervision::run),
            size_of::<PodTask>(),
            size_of::<PodHandle>(),
            PodLifecycle::BYTES_PER_CONTAINER,
        );
        assert!(sizes.0 <= 64 && sizes.1 <= 320 && sizes.2 <= 208 && sizes.3 <= 240, "{sizes:?}");
    }
}

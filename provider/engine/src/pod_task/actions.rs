//! Turns the lifecycle's actions into calls.

use std::net::{IpAddr, Ipv4Addr};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::{FutureExt, TryFutureExt};
use outrigger_contract::k8s::Pod;
use outrigger_contract::{AttemptId, Event, Sandbox};
use tokio::sync::oneshot;

use super::pending_calls::{CallKind, CallResult};
use super::{PodTask, runtime_calls, storage, volumes};
use crate::guard::panicked;
use crate::handlers::{HandlerResult, HandlerRunner};
use crate::lifecycle::{Action, Index, Input, Operation, Outcome};
use crate::revisions::Standing;
use crate::storage_limits::EVICTED;

impl PodTask {
    pub(super) fn perform(&mut self, action: Action) {
        match action {
            Action::Event(event) => self.handle.reporter.event(event),
            Action::OpenSandbox { exists } => {
                (self.sandbox, self.provided) = Default::default();
                let manifest = self.lifecycle.manifest().clone();
                let open =
                    runtime_calls::open_sandbox(self.handle.clone(), manifest, self.pod(), self.prior.clone(), exists);
                self.pending_calls.add(CallKind::Uncancellable, open.map(CallResult::Sandbox));
            }
            Action::ProvideVolumes => {
                let (sender, sandbox) = oneshot::channel();
                match &self.sandbox {
                    Some(sandbox) => drop(sender.send(sandbox.clone())),
                    None => self.sandbox_sender = Some(sender),
                }
                let provide =
                    volumes::provide(self.handle.clone(), self.pod(), sandbox, std::mem::take(&mut self.provided));
                self.pending_calls.add(CallKind::Volumes, provide);
            }
            Action::DestroySandbox => {
                self.pending_calls.cancel(|kind| kind != CallKind::Uncancellable);
                let (handle, sandbox) = (self.handle.clone(), self.sandbox.take());
                let eviction = self.lifecycle.failure().filter(|cause| &*cause.reason == EVICTED).cloned();
                self.pending_calls.add(CallKind::Other, async move {
                    let result = runtime_calls::destroy(sandbox).await;
                    // Again, since the disk may have been full the first time.
                    if let Some(cause) = eviction {
                        storage::record_eviction(&handle, &cause).await;
                    }
                    CallResult::Input(Input::Destroyed(result))
                });
            }
            Action::KillSandbox => {
                let (handle, sandbox) = (self.handle.clone(), self.sandbox.clone());
                self.pending_calls.add(CallKind::Other, async move {
                    if let Err(error) = runtime_calls::destroy(sandbox).await {
                        handle.reporter.event(Event::warning("FailedKillPod", format!("error killing pod: {error}")));
                    }
                    CallResult::Nothing
                });
            }
            Action::Resize(sizes) => {
                let (handle, manifest) = (self.handle.clone(), self.lifecycle.manifest().clone());
                let resize = runtime_calls::resize(handle, self.sandbox.clone(), manifest, sizes);
                self.pending_calls.add(CallKind::Other, resize.map(Input::Resized).map(CallResult::Input));
            }
            Action::RecordStanding { revision, watched_for, seen } => {
                self.handle.runtime.revisions.record(revision, watched_for, seen);
            }
            Action::Begin(index, attempt, operation) => self.begin_operation(index, attempt, operation),
            Action::Cancel(index, group) => self.pending_calls.cancel(|kind| kind == CallKind::Container(index, group)),
        }
    }

    fn begin_operation(&mut self, index: Index, attempt: AttemptId, operation: Operation) {
        let call_kind = operation.cancel_group().map_or(CallKind::Other, |group| CallKind::Container(index, group));
        let to_input = move |outcome| CallResult::Input(Input::Container(index, outcome));
        let handle = self.handle.clone();
        match (operation, self.sandbox.clone()) {
            (Operation::Inspect(image), _) => {
                let inspect = runtime_calls::inspect(handle, self.pod(), image);
                self.pending_calls.add(call_kind, inspect.map(Outcome::Inspected).map(to_input));
            }
            (Operation::Pull(image), _) => {
                let pull = runtime_calls::pull(handle, self.pod(), image);
                self.pending_calls.add(call_kind, pull.map(Outcome::Pulled).map(to_input));
            }
            (Operation::Configure { image, volume_images, target }, sandbox) => {
                let (ips, resolv_conf) = (self.addresses().0, self.resolv_conf.clone());
                let configure = runtime_calls::configure(handle, self.pod(), attempt, image, ips, sandbox);
                let configure = configure.map_ok(move |mut spec| {
                    (spec.target, spec.resolv_conf) = (target, resolv_conf.as_deref().cloned().unwrap_or_default());
                    for mount in &mut spec.mounts {
                        mount.image =
                            volume_images.iter().find(|(name, _)| *name == mount.volume).map(|it| it.1.clone());
                    }
                    spec
                });
                self.pending_calls.add(call_kind, configure.map(Outcome::Configured).map(to_input));
            }
            (Operation::Hook(handler), Some(sandbox)) => {
                let runner = self.runner(sandbox, attempt);
                let hook = async move { runner.hook(&handler).await };
                self.pending_calls.add(call_kind, unknown_on_panic(hook).map(Outcome::Hooked).map(to_input));
            }
            (Operation::Probe(kind, handler, timeout), Some(sandbox)) => {
                let runner = self.runner(sandbox, attempt);
                let probe = unknown_on_panic(async move { runner.probe(kind.into(), &handler, timeout).await });
                self.pending_calls.add(call_kind, probe.map(move |result| to_input(Outcome::Probed(kind, result))));
            }
            (Operation::Stopping, _) => {
                let span = tracing::info_span!("container.stop", k8s.container.name = &*attempt.container);
                let span = handle.reporter.trace(span);
                self.pending_calls.add(call_kind, tracing::Instrument::instrument(std::future::pending(), span));
            }
            (Operation::Start(spec, revision), Some(sandbox)) => {
                let standing = revision.map_or(Standing::Stable, |it| handle.runtime.revisions.standing(it));
                let start = runtime_calls::start(handle, sandbox, spec).map(move |it| Outcome::Started(standing, it));
                self.pending_calls.add(CallKind::Uncancellable, start.map(to_input));
            }
            (Operation::Wait { logs_as_message }, Some(sandbox)) => {
                self.pending_calls.add(
                    call_kind,
                    runtime_calls::wait(handle, sandbox, attempt, logs_as_message).map(Outcome::Exited).map(to_input),
                );
            }
            (Operation::Signal(signal), Some(sandbox)) => {
                self.pending_calls.add(
                    call_kind,
                    runtime_calls::signal(handle, sandbox, attempt, signal).map(|()| CallResult::Nothing),
                );
            }
            (operation, None) => {
                tracing::error!(k8s.pod.uid = %handle.uid, ?operation, "an operation was requested with no sandbox open")
            }
        }
    }

    fn pod(&mut self) -> Arc<Pod> {
        self.parsed.get_or_insert_with(|| self.lifecycle.manifest().parse()).clone()
    }

    /// The pod's addresses, and whether they are its own rather than the node's.
    fn addresses(&self) -> (Vec<IpAddr>, bool) {
        let own = self.sandbox.as_ref().map(|sandbox| sandbox.ips()).filter(|ips| !ips.is_empty());
        own.map_or_else(|| (self.handle.inputs.node().ips.clone(), false), |own| (own, true))
    }

    fn runner(&self, sandbox: Arc<dyn Sandbox>, attempt: AttemptId) -> HandlerRunner {
        let (ips, has_own_ip) = self.addresses();
        let ip = ips.first().copied().unwrap_or(Ipv4Addr::LOCALHOST.into());
        HandlerRunner { access: self.handle.clone(), sandbox, uid: self.handle.uid.clone(), attempt, ip, has_own_ip }
    }
}

/// Probes and hooks also run the backend's code as they use its streams and connections.
fn unknown_on_panic(handler: impl Future<Output = HandlerResult>) -> impl Future<Output = HandlerResult> {
    let unknown = |_| HandlerResult::Unknown(panicked("a probe or hook").to_string());
    AssertUnwindSafe(handler).catch_unwind().map(move |result| result.unwrap_or_else(unknown))
}

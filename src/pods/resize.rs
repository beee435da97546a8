//! Admits changes of a pod's resources. The backend gets the new ones only once the node has room for them.

use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use k8s_openapi::api::core::v1::{Container, PodSpec};
use outrigger_contract::resources::Size;
use outrigger_contract::{Cause, Event, Feature, Manifest, PodReport, Reporter};
use serde_json::{Value, json};

use super::managed_pod::{Locked, ManagedPod};
use super::state::PodState;
use super::status::{RESIZE_DEFERRED, RESIZE_INFEASIBLE};
use super::{ManagedNode, Now};

/// A deferred resize is tried whenever a pod frees something, and this often, since the node itself may grow.
const RETRY_PERIOD: Duration = Duration::from_secs(10);

fn containers(spec: &PodSpec) -> impl Iterator<Item = &Container> {
    spec.init_containers.iter().flatten().chain(&spec.containers)
}

fn size(container: &Container) -> Size {
    Size::of(container.resources.as_ref())
}

/// The pod's JSON, with the size that `size_of` gives for each container's name.
fn with_sizes(manifest: &Manifest, size_of: impl Fn(&str) -> Option<Size>) -> Value {
    let mut pod = manifest.to_json();
    for list in ["/spec/initContainers", "/spec/containers"] {
        for container in pod.pointer_mut(list).and_then(Value::as_array_mut).into_iter().flatten() {
            let Some(size) = container["name"].as_str().and_then(&size_of) else { continue };
            let mut resources = serde_json::from_value(container["resources"].take()).unwrap_or_default();
            size.apply_to(&mut resources);
            container["resources"] = json!(resources);
        }
    }
    pod
}

/// The pod with the resources that its status shows, if a resize was still open when the node's last process ended.
pub(super) fn as_reported(desired: &Manifest, report: &PodReport) -> Option<Manifest> {
    let reported = |name: &str| report.containers.iter().find(|container| &*container.name == name)?.size.clone();
    let differs = |container: &Container| reported(&container.name).is_some_and(|had| had != size(container));
    let is_open = !report.finished && desired.parse().spec.iter().flat_map(containers).any(differs);
    is_open.then(|| Manifest::from_json(with_sizes(desired, reported)).ok())?
}

impl ManagedPod {
    /// Passes `take` the manifest that the backend is to have: `desired`, with the old resources if the new ones are
    /// refused. Without `desired`, the last is tried again. `take` says whether the manifest has changed, as this does.
    pub(super) fn allocate(
        self: &Arc<Self>,
        desired: Option<Manifest>,
        take: impl FnOnce(&mut PodState, Manifest) -> bool,
    ) -> bool {
        let (changed, refusal, must_retry) = self.update(|locked| {
            let desired = desired.unwrap_or_else(|| locked.state.desired_manifest().clone());
            let (allocated, refusal) = self.admit_resources(locked, &desired);
            let refusal = locked.state.set_pending_resize(refusal.map(|cause| (desired, cause)), Now::read());
            let must_retry =
                locked.state.is_resize_deferred() && !std::mem::replace(&mut locked.resize_retry_runs, true);
            (take(&mut locked.state, allocated.clone()).then_some(allocated), refusal, must_retry)
        });
        if let Some(Cause { reason, message }) = refusal {
            self.event(Event::warning(&format!("Resize{reason}"), format!("Pod resize {reason}: {message}")));
        }
        if must_retry {
            self.sync.runtime.spawn(retry_while_deferred(Arc::downgrade(self), self.node.clone()));
        }
        changed.inspect(|manifest| self.notify_extensions(&manifest.parse())).is_some()
    }

    fn admit_resources(&self, locked: &mut Locked, desired: &Manifest) -> (Manifest, Option<Cause>) {
        let current = locked.state.manifest().clone();
        if *desired == current || locked.allocated.is_none() {
            return (desired.clone(), None);
        }
        let (old, new) = (current.parse(), desired.parse());
        let (Some(old), Some(new)) = (&old.spec, &new.spec) else { return (desired.clone(), None) };
        if old.resources == new.resources && containers(old).map(size).eq(containers(new).map(size)) {
            return (desired.clone(), None);
        }
        if let Err(refusal) = self.reallocate(old, new, locked.state.has_reached_backend()) {
            let mut pod = with_sizes(desired, |name| containers(old).find(|it| it.name == name).map(size));
            if old.resources != new.resources {
                pod["spec"]["resources"] = json!(old.resources);
            }
            return (Manifest::from_json(pod).unwrap_or(current), Some(refusal));
        }
        locked.allocated = Some(desired.clone());
        locked.state.note_resize_allocated(desired.generation(), Now::read());
        (desired.clone(), None)
    }

    fn reallocate(&self, old: &PodSpec, new: &PodSpec, has_reached_backend: bool) -> Result<(), Cause> {
        if has_reached_backend && !self.sync.support.allows(Feature::Resize) {
            return Err(Cause::new(RESIZE_INFEASIBLE, "this node's backend cannot resize a pod: create it anew"));
        } else if has_reached_backend && old.resources != new.resources {
            return Err(Cause::new(RESIZE_INFEASIBLE, "this node resizes containers, but not the pod's own resources"));
        }
        let node = self.sync.deps.nodes.get(&self.node.name).map(|node| node.snapshot());
        let node = node.ok_or_else(|| Cause::new(RESIZE_DEFERRED, "the pod's Node is not served"))?;
        let mut allocated = self.node.allocated.lock();
        allocated.check_resize(old, new, node.allocatable())?;
        if !*self.sync.has_synced.borrow() {
            return Err(Cause::new(RESIZE_DEFERRED, "the node has restarted, and is still counting its pods"));
        }
        allocated.subtract(old);
        allocated.add(new);
        self.node.freed.notify_waiters();
        Ok(())
    }
}

async fn retry_while_deferred(pod: Weak<ManagedPod>, node: Arc<ManagedNode>) {
    let Some(mut has_synced) = pod.upgrade().map(|pod| pod.sync.has_synced.subscribe()) else { return };
    let _ = has_synced.wait_for(|has_synced| *has_synced).await.map(drop);
    while let Some(pod) = pod.upgrade() {
        let freed = pin!(node.freed.notified());
        pod.allocate(None, PodState::handle_allocated);
        let is_deferred = pod.with_lock(|locked| {
            locked.resize_retry_runs = locked.state.is_resize_deferred();
            locked.resize_retry_runs
        });
        if !is_deferred {
            return;
        }
        drop(pod);
        let _ = tokio::time::timeout(RETRY_PERIOD, freed).await;
    }
}

//! What a node checks before it takes a pod: the scheduler may have been bypassed, or have known less.

mod newer_fields;
mod node_affinity;
mod requests;
mod resource_fit;

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::PodSpec;
use outrigger_contract::{Cause, Event, Reporter};

pub(super) use self::newer_fields::newer_fields_warning;
use self::node_affinity::matches_node;
pub(crate) use self::requests::requested;
pub(super) use self::resource_fit::Allocated;
use super::state::{InBackend, PodState};
use super::update::{PodHistory, PodUpdate};
use super::{ManagedNode, ManagedPod, Now, Synchronizer, resize};
use crate::node::NodeSnapshot;

/// Starts to manage a new pod. One that does not pass is failed, unless the backend has it or it is on its way out.
pub(super) async fn admit(
    sync: &Arc<Synchronizer>,
    node: &Arc<ManagedNode>,
    mut update: PodUpdate,
    history: PodHistory,
    in_backend: InBackend,
) {
    let earlier = history.report.as_ref().and_then(|report| resize::as_reported(&update.manifest, report));
    let desired = earlier.map(|earlier| std::mem::replace(&mut update.manifest, earlier));
    let (object, newer_fields) = (update.manifest.parse(), std::mem::take(&mut update.newer_fields));
    let has_started = history.any_container_started();
    let mut state = PodState::new(update, history, in_backend, Now::read());
    let rejection = match &object.spec {
        Some(spec) if in_backend == InBackend::No && state.occupies_node() && state.stop_by().is_none() => {
            check(sync, node, spec, &newer_fields, has_started).await.err()
        }
        _ => None,
    };
    if let Some(Cause { reason, message }) = &rejection {
        state.reject(Cause::new(reason, format!("Pod was rejected: {message}")));
    }
    let warning = match rejection {
        Some(Cause { reason, message }) => Some(Event::warning(&reason, message)),
        None => newer_fields_warning(&sync.support, &newer_fields).filter(|_| !has_started),
    };
    let pod = ManagedPod::start(sync, node.clone(), state, &object);
    warning.into_iter().for_each(|event| pod.event(event));
    if desired.is_some() {
        pod.allocate(desired, PodState::handle_allocated);
    }
}

/// A pod that has started is checked only for fields that the backend does not support.
async fn check(
    sync: &Synchronizer,
    node: &ManagedNode,
    spec: &PodSpec,
    newer: &[String],
    has_started: bool,
) -> Result<(), Cause> {
    sync.support.check(spec).map_err(|error| Cause::new(error.reason().unwrap_or_default(), error.to_string()))?;
    newer_fields::check(&sync.support, newer)?;
    if has_started {
        return Ok(());
    }
    sync.deps.extensions.iter().try_for_each(|extension| extension.admit(spec))?;
    let fits = |snapshot: &NodeSnapshot| {
        check_placement(spec, &node.name, snapshot.labels())?;
        node.allocated.lock().check(spec, snapshot.allocatable())
    };
    let Some(handle) = sync.deps.nodes.get(&node.name) else { return Ok(()) };
    // The scheduler may have seen a new label or resource before the node's own watch has.
    match fits(&handle.snapshot()) {
        Ok(()) => Ok(()),
        Err(_) => fits(&sync.deps.nodes.fresh_snapshot(&handle).await),
    }
}

/// Rejects a pod that is meant for another node, or another kind of node.
fn check_placement(spec: &PodSpec, node: &str, labels: &BTreeMap<String, String>) -> Result<(), Cause> {
    if spec.os.as_ref().is_some_and(|os| os.name != labels.get("kubernetes.io/os").map_or("linux", String::as_str)) {
        return Err(Cause::new("PodOSNotSupported", "Failed to admit pod as the OS field doesn't match node OS"));
    }
    if !matches_node(spec, node, labels) {
        let message = "Predicate NodeAffinity failed: node(s) didn't match Pod's node affinity/selector";
        return Err(Cause::new("NodeAffinity", message));
    }
    Ok(())
}

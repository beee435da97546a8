//! Pods that share a namespace and a group label start one at a time, and stop in reverse.

mod order;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::SignedDuration;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use outrigger_contract::{Cause, Event, PodUid};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tracing::Span;

use self::order::{MemberStatus, Order, Position, StopDecision};
use crate::pods::{Extension, Now, PodHandle, PodView, sleep_until};
use crate::telemetry::pod_span;

const LABEL: &str = "outrigger/group";
/// Keeps a member's sequence number in its status, so that the order outlasts a restart of the node.
const CONDITION: &str = "outrigger/Grouped";
/// The condition's message is this and the number. Running pods carry it, so it must not change.
const MESSAGE_PREFIX: &str = "place ";
const WAITING: &str = "WaitingForGroup";
/// A pod stops waiting this long before its grace period ends, so that it is asked to stop before it is killed.
const STOP_MARGIN: Duration = Duration::from_secs(2);

/// Node, namespace and label value.
type GroupKey = (Arc<str>, Arc<str>, String);

#[derive(Default)]
pub(crate) struct Groups(Mutex<Registry>);

#[derive(Default)]
struct Registry {
    orders: HashMap<GroupKey, Order>,
    members: HashSet<PodUid>,
    /// Whether the first list of pods is complete. Until then, an earlier member may be yet to come.
    has_synced: bool,
}

/// One pod's part in its group.
struct Membership {
    groups: Arc<Groups>,
    handle: PodHandle,
    position: Position,
    key: Option<GroupKey>,
    wake: Arc<Notify>,
    /// What it waits for, and the span of that wait.
    wait: Option<(String, Span)>,
}

fn key_of(handle: &PodHandle, pod: &Pod) -> Option<GroupKey> {
    // A StatefulSet's controller has an order of its own, and the two could wait for each other.
    let is_ordered_already = pod.owner_references().iter().any(|owner| owner.kind == "StatefulSet");
    let group = pod.labels().get(LABEL).filter(|_| !is_ordered_already)?;
    Some((handle.node().clone(), handle.id().namespace.clone(), group.clone()))
}

fn sequence_number(message: &str) -> Option<u64> {
    message.strip_prefix(MESSAGE_PREFIX)?.parse().ok()
}

impl Extension for Groups {
    fn observe(self: Arc<Self>, handle: &PodHandle, pod: &Pod) {
        if key_of(handle, pod).is_none() || !self.0.lock().members.insert(handle.id().uid.clone()) {
            return;
        }
        let view = handle.view();
        let stored = handle.condition_message(CONDITION).and_then(|message| sequence_number(&message));
        let number = stored.unwrap_or(view.resource_version);
        let position = (pod.creation_timestamp().map(|at| at.0).unwrap_or_default(), number, handle.id().uid.clone());
        let mut membership =
            Membership { groups: self, handle: handle.clone(), position, key: None, wake: Arc::default(), wait: None };
        if !view.report.finished {
            handle.set_overrides(|overrides| {
                overrides.set_condition(CONDITION, format!("{MESSAGE_PREFIX}{number}"));
                overrides.hold_stop = true;
            });
        }
        // At once, so that the next pod finds this one in the group.
        membership.reconcile(&view);
        tokio::spawn(membership.run());
    }

    fn on_synced(self: Arc<Self>) {
        let mut registry = self.0.lock();
        registry.has_synced = true;
        registry.orders.values().for_each(Order::wake_all);
    }

    fn condition_type(&self) -> Option<&'static str> {
        Some(CONDITION)
    }
}

impl Membership {
    async fn run(mut self) {
        let mut changes = self.handle.changes();
        loop {
            let (is_over, again_at) = {
                let view = self.handle.view();
                (view.report.finished, self.reconcile(&view))
            };
            if is_over {
                self.groups.0.lock().members.remove(&self.handle.id().uid);
                return;
            }
            tokio::select! {
                _ = changes.changed() => {}
                () = self.wake.notified() => {}
                () = sleep_until(again_at) => {}
            }
        }
    }

    /// Records the pod's status in its group, and holds or releases its start or stop. Returns when to run again.
    fn reconcile(&mut self, view: &PodView) -> Option<Instant> {
        let (now, key) = (Now::read(), key_of(&self.handle, &view.pod).filter(|_| !view.report.finished));
        let mut registry = self.groups.0.lock();
        if let Some(left) = self.key.take_if(|old| Some(&*old) != key.as_ref())
            && let Some(order) = registry.orders.get_mut(&left)
        {
            order.remove(&self.position);
            if order.is_empty() {
                registry.orders.remove(&left);
            }
        }
        self.key = key.clone();
        let (mut start_after, mut stop_decision, has_synced) =
            (None, StopDecision::Now, registry.has_synced || key.is_none());
        if let Some(key) = key {
            let order = registry.orders.entry(key).or_default();
            let status = MemberStatus { is_ready: view.is_ready(), is_deleted: view.is_deleted };
            order.update(&self.position, &self.handle.id().name, status, &self.wake, now.instant);
            stop_decision = order.stop_decision(&self.position, now.instant);
            if view.has_reached_backend && !status.is_ready && !has_synced {
                order.mark_starting(&self.position);
            } else if !view.has_reached_backend && !view.is_deleted && has_synced {
                start_after = order.try_start(&self.position);
            }
        }
        drop(registry);

        let hold_until = view.stop_by.and_then(|deadline| deadline.checked_sub(STOP_MARGIN));
        // At `activeDeadlineSeconds` the hold ends. The backend then fails the pod without starting it.
        let seconds = view.pod.spec.as_ref().and_then(|spec| spec.active_deadline_seconds);
        let deadline = seconds.and_then(|seconds| view.start_time.checked_add(SignedDuration::from_secs(seconds)).ok());
        // Converted anew each time, since the backend will go by the wall clock when it gets the pod.
        let deadline = deadline.map(|at| now.instant_of(at));
        let (wait, again_at) = match stop_decision {
            _ if !view.is_deleted && (view.has_reached_backend || deadline.is_some_and(|at| at <= now.instant)) => {
                (None, None)
            }
            _ if !has_synced => (Some("Waiting for the other members of its group to be known".to_owned()), None),
            _ if !view.is_deleted => {
                (start_after.map(|name| format!("Waiting until pod {name} is Ready or has ended")), deadline)
            }
            _ if hold_until.is_none_or(|at| at <= now.instant) => (None, None),
            StopDecision::Now => (None, None),
            StopDecision::NotBefore(at) => return hold_until.min(Some(at)),
            StopDecision::After(name) => (Some(format!("Waiting until pod {name} has stopped")), hold_until),
        };
        self.handle.set_overrides(|overrides| {
            overrides.hold_start =
                wait.as_deref().filter(|_| !view.is_deleted).map(|message| Cause::new(WAITING, message));
            overrides.hold_stop &= !view.is_deleted || wait.is_some();
        });
        let wait = wait.filter(|_| has_synced);
        if wait.as_ref() != self.wait.as_ref().map(|(message, _)| message) {
            wait.iter().for_each(|message| self.handle.event(Event::normal(WAITING, message.as_str())));
            self.wait = wait.map(|message| (message, self.handle.start_span(pod_span!("group.wait"))));
        }
        again_at
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_message_that_release_0_1_wrote_is_read() {
        assert_eq!(["place 42", "42", "place x"].map(sequence_number), [Some(42), None, None]);
    }
}

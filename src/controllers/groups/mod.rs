//! Pods that share a namespace and a group label start one at a time, and stop in reverse.

mod order;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use outrigger_contract::{Cause, Event, PodUid};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::Span;

use self::order::{Order, Place, Standing, StopTurn};
use crate::pods::{Extension, PodHandle, PodView, sleep_until};
use crate::telemetry::pod_span;

const LABEL: &str = "outrigger/group";
const WAITING: &str = "WaitingForGroup";
/// A pod stops waiting this long before its grace period ends, so that it is asked to stop before it is killed.
const LAST_CALL: SignedDuration = SignedDuration::from_secs(2);

/// Node, namespace and label value.
type Key = (Arc<str>, Arc<str>, String);

#[derive(Default)]
pub(crate) struct Groups(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    orders: HashMap<Key, Order>,
    followed: HashSet<PodUid>,
    /// Until the first list is complete, an earlier member may be yet to come.
    is_listed: bool,
}

/// One pod's part in its group.
struct Membership {
    groups: Arc<Groups>,
    handle: PodHandle,
    place: Place,
    key: Option<Key>,
    news: Arc<Notify>,
    /// What it waits for, and the span of that wait.
    wait: Option<(String, Span)>,
}

fn key_of(handle: &PodHandle, pod: &Pod) -> Option<Key> {
    // A StatefulSet's controller has an order of its own, and the two could wait for each other.
    let is_ordered_already = pod.owner_references().iter().any(|owner| owner.kind == "StatefulSet");
    let group = pod.labels().get(LABEL).filter(|_| !is_ordered_already)?;
    Some((handle.node().clone(), handle.id().namespace.clone(), group.clone()))
}

impl Extension for Groups {
    fn observe(self: Arc<Self>, handle: &PodHandle, pod: &Pod) {
        if key_of(handle, pod).is_none() || !self.0.lock().followed.insert(handle.id().uid.clone()) {
            return;
        }
        let view = handle.view();
        let number = view.place.unwrap_or(view.version);
        let place = (pod.creation_timestamp().map(|at| at.0).unwrap_or_default(), number, handle.id().uid.clone());
        let mut membership =
            Membership { groups: self, handle: handle.clone(), place, key: None, news: Arc::default(), wait: None };
        if !view.report.finished {
            handle.steer(|steering| (steering.place, steering.hold_stop) = (Some(number), true));
        }
        // At once, so that the next pod finds this one in the group.
        membership.step(&view);
        tokio::spawn(membership.follow());
    }

    fn listed(self: Arc<Self>) {
        let mut inner = self.0.lock();
        inner.is_listed = true;
        inner.orders.values().for_each(Order::tell_all);
    }
}

impl Membership {
    async fn follow(mut self) {
        let mut changes = self.handle.changes();
        loop {
            let (is_over, again_at) = {
                let view = self.handle.view();
                (view.report.finished, self.step(&view))
            };
            if is_over {
                self.groups.0.lock().followed.remove(&self.handle.id().uid);
                return;
            }
            tokio::select! {
                _ = changes.changed() => {}
                () = self.news.notified() => {}
                () = sleep_until(again_at) => {}
            }
        }
    }

    /// Tells the group how the pod stands, and the pod whether it may start or stop. Returns when to look again.
    fn step(&mut self, view: &PodView) -> Option<Timestamp> {
        let (now, key) = (Timestamp::now(), key_of(&self.handle, &view.pod).filter(|_| !view.report.finished));
        let mut inner = self.groups.0.lock();
        if let Some(left) = self.key.take_if(|old| Some(&*old) != key.as_ref())
            && let Some(order) = inner.orders.get_mut(&left)
        {
            order.leave(&self.place);
            if order.is_empty() {
                inner.orders.remove(&left);
            }
        }
        self.key = key.clone();
        let (mut start_after, mut stop_turn, is_listed) = (None, StopTurn::Now, inner.is_listed || key.is_none());
        if let Some(key) = key {
            let order = inner.orders.entry(key).or_default();
            let standing = Standing { is_ready: view.is_ready(), is_deleted: view.is_deleted };
            order.note(&self.place, &self.handle.id().name, standing, &self.news, now);
            stop_turn = order.stop_turn(&self.place, now);
            if view.has_begun && !standing.is_ready && !is_listed {
                order.note_starting(&self.place);
            } else if !view.has_begun && !view.is_deleted && is_listed {
                start_after = order.ask_to_start(&self.place);
            }
        }
        drop(inner);

        let last_call = view.stop_by.and_then(|deadline| deadline.checked_sub(LAST_CALL).ok());
        // The backend enforces the deadline, so it gets the pod then, and starts nothing.
        let seconds = view.pod.spec.as_ref().and_then(|spec| spec.active_deadline_seconds);
        let deadline = seconds.and_then(|seconds| view.start_time.checked_add(SignedDuration::from_secs(seconds)).ok());
        let (wait, again_at) = match stop_turn {
            _ if !view.is_deleted && (view.has_begun || deadline.is_some_and(|at| at <= now)) => (None, None),
            _ if !is_listed => (Some("Waiting for the other members of its group to be known".to_owned()), None),
            _ if !view.is_deleted => {
                (start_after.map(|name| format!("Waiting until pod {name} is Ready or has ended")), deadline)
            }
            _ if last_call.is_none_or(|at| at <= now) => (None, None),
            StopTurn::Now => (None, None),
            StopTurn::NotBefore(at) => return last_call.min(Some(at)),
            StopTurn::After(name) => (Some(format!("Waiting until pod {name} has stopped")), last_call),
        };
        self.handle.steer(|steering| {
            steering.wait = wait.as_deref().filter(|_| !view.is_deleted).map(|message| Cause::new(WAITING, message));
            steering.hold_stop &= !view.is_deleted || wait.is_some();
        });
        let wait = wait.filter(|_| is_listed);
        if wait.as_ref() != self.wait.as_ref().map(|(message, _)| message) {
            wait.iter().for_each(|message| self.handle.event(Event::normal(WAITING, message.as_str())));
            self.wait = wait.map(|message| (message, self.handle.step(pod_span!("group.wait"))));
        }
        again_at
    }
}

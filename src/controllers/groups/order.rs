//! Who waits for whom in one group. No I/O and no clock; a change costs the same however large the group is.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use outrigger_contract::PodUid;
use tokio::sync::Notify;
use tokio::time::Instant;

/// The deletions of pods that are deleted together arrive one by one, the oldest pod's often first. A deleted member
/// waits this long for those of the later members.
const DELETION_WINDOW: Duration = Duration::from_secs(1);

/// Creation time, which has whole seconds only; then the order in which the node first saw the pods.
pub(super) type Position = (Timestamp, u64, PodUid);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct MemberStatus {
    pub(super) is_ready: bool,
    pub(super) is_deleted: bool,
}

struct Member {
    name: Arc<str>,
    status: MemberStatus,
    wake: Arc<Notify>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum StopDecision {
    Now,
    NotBefore(Instant),
    After(Arc<str>),
}

/// The members that have not ended.
#[derive(Default)]
pub(super) struct Order {
    members: BTreeMap<Position, Member>,
    deleted: BTreeSet<Position>,
    /// The members that were allowed to start and have not been Ready yet.
    starting: BTreeSet<Position>,
    /// The last member that this process allowed to start. It blocks all others until it is Ready. A member that was
    /// adopted unready may have been Ready before, so it blocks only the next member and older ones.
    last_started: Option<Position>,
    /// The members that wait for a starting member other than the one just before them, because some pod reached the
    /// node out of order.
    out_of_order: BTreeSet<Position>,
    last_deletion: Option<Instant>,
}

impl Order {
    pub(super) fn update(
        &mut self,
        position: &Position,
        name: &Arc<str>,
        status: MemberStatus,
        wake: &Arc<Notify>,
        now: Instant,
    ) {
        let before = self.members.insert(position.clone(), Member { name: name.clone(), status, wake: wake.clone() });
        if status.is_deleted && self.deleted.insert(position.clone()) {
            self.last_deletion = Some(now);
        }
        if status.is_ready {
            self.finish_starting(position);
        }
        if before.is_none_or(|before| before.status != status) {
            self.wake_neighbours(position);
        }
    }

    pub(super) fn remove(&mut self, position: &Position) {
        self.members.remove(position);
        self.deleted.remove(position);
        self.finish_starting(position);
        self.wake_neighbours(position);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub(super) fn wake_all(&self) {
        self.members.values().for_each(|member| member.wake.notify_one());
    }

    fn wake_neighbours(&self, position: &Position) {
        let next = self.members.range((Excluded(position), Unbounded)).next().map(|(_, member)| member);
        let deleted_before = self.deleted.range(..position).next_back().and_then(|position| self.members.get(position));
        next.into_iter().chain(deleted_before).for_each(|member| member.wake.notify_one());
    }

    fn finish_starting(&mut self, position: &Position) {
        if self.starting.remove(position) {
            let waiting = std::mem::take(&mut self.out_of_order);
            waiting
                .iter()
                .filter_map(|position| self.members.get(position))
                .for_each(|member| member.wake.notify_one());
        }
    }

    /// Records a member that an earlier process has started and that is not Ready.
    pub(super) fn mark_starting(&mut self, position: &Position) {
        self.starting.insert(position.clone());
    }

    /// Lets the member start, or names the one that it waits for.
    pub(super) fn try_start(&mut self, position: &Position) -> Option<Arc<str>> {
        if self.starting.contains(position) {
            return None;
        }
        let before = self.members.range(..position).next_back().map(|(_, member)| member);
        if let Some(before) = before.filter(|before| !before.status.is_ready) {
            return Some(before.name.clone());
        }
        let latest = self.last_started.as_ref().filter(|latest| self.starting.contains(latest));
        match self.starting.range(position..).next().or(latest).and_then(|position| self.members.get(position)) {
            Some(blocker) => {
                self.out_of_order.insert(position.clone());
                Some(blocker.name.clone())
            }
            None => {
                self.mark_starting(position);
                self.last_started = Some(position.clone());
                None
            }
        }
    }

    pub(super) fn stop_decision(&self, position: &Position, now: Instant) -> StopDecision {
        let later = (Excluded(position), Unbounded);
        let window_ends = self.last_deletion.map_or(now, |at| at + DELETION_WINDOW);
        match self.deleted.range(later).next().and_then(|position| self.members.get(position)) {
            Some(member) => StopDecision::After(member.name.clone()),
            None if now < window_ends && self.members.range(later).next().is_some() => {
                StopDecision::NotBefore(window_ends)
            }
            None => StopDecision::Now,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Instant {
        crate::pods::Now::at(second).instant
    }

    fn position(number: u64) -> Position {
        (Timestamp::UNIX_EPOCH, number, PodUid::new("u").unwrap())
    }

    fn update(order: &mut Order, number: u64, is_ready: bool, is_deleted: bool) {
        order.update(
            &position(number),
            &format!("p{number}").into(),
            MemberStatus { is_ready, is_deleted },
            &Arc::default(),
            at(10),
        );
    }

    fn of_three() -> Order {
        let mut order = Order::default();
        (1..=3).for_each(|number| update(&mut order, number, false, false));
        order
    }

    #[test]
    fn each_waits_for_the_nearest_member_before_it_that_has_not_ended() {
        let mut order = of_three();
        let blocker = |order: &mut Order, number| order.try_start(&position(number)).map(|name| name.to_string());
        assert_eq!([1, 2, 3].map(|number| blocker(&mut order, number)), [None, Some("p1".into()), Some("p2".into())]);
        order.remove(&position(2));
        assert_eq!(blocker(&mut order, 3), Some("p1".into()));
        update(&mut order, 1, true, false);
        assert_eq!(blocker(&mut order, 3), None);
    }

    #[test]
    fn an_older_member_that_comes_late_waits_for_the_one_that_is_starting() {
        let mut order = Order::default();
        update(&mut order, 2, false, false);
        assert_eq!(order.try_start(&position(2)), None);
        update(&mut order, 1, false, false);
        assert_eq!([1, 2].map(|number| order.try_start(&position(number))), [Some("p2".into()), None]);
        update(&mut order, 3, false, false);
        update(&mut order, 2, true, false);
        assert_eq!(order.try_start(&position(1)), None);
        assert_eq!(order.try_start(&position(3)), Some("p1".into()), "one at a time");
    }

    #[test]
    fn after_a_restart_an_old_member_that_is_unready_holds_only_the_next() {
        let mut order = of_three();
        order.mark_starting(&position(1));
        update(&mut order, 2, true, false);
        assert_eq!(order.try_start(&position(3)), None);
    }

    #[test]
    fn members_that_are_deleted_together_stop_in_reverse() {
        let mut order = of_three();
        update(&mut order, 1, true, true);
        assert_eq!(order.stop_decision(&position(1), at(10)), StopDecision::NotBefore(at(11)));
        update(&mut order, 3, true, true);
        assert_eq!(order.stop_decision(&position(1), at(12)), StopDecision::After("p3".into()));
        assert_eq!(order.stop_decision(&position(3), at(10)), StopDecision::Now);
        order.remove(&position(3));
        assert_eq!(order.stop_decision(&position(1), at(12)), StopDecision::Now, "p2 stays, and holds nobody");
    }
}

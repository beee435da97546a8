//! Who waits for whom in one group. No I/O and no clock; a change costs the same however large the group is.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use outrigger_contract::PodUid;
use tokio::sync::Notify;

/// Pods that are deleted together arrive one by one, the oldest often first. This is how long it waits for the others.
const GATHER: SignedDuration = SignedDuration::from_secs(1);

/// Creation time, which has whole seconds only; then the order in which the node first saw the pods.
pub(super) type Place = (Timestamp, u64, PodUid);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Standing {
    pub(super) is_ready: bool,
    pub(super) is_deleted: bool,
}

struct Member {
    name: Arc<str>,
    standing: Standing,
    news: Arc<Notify>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum StopTurn {
    Now,
    NotBefore(Timestamp),
    After(Arc<str>),
}

/// The members that have not ended.
#[derive(Default)]
pub(super) struct Order {
    members: BTreeMap<Place, Member>,
    deleted: BTreeSet<Place>,
    /// Those that have been let start and have not been Ready yet.
    starting: BTreeSet<Place>,
    /// The last that this process let start. One that it found unready may have been Ready before, and holds no younger.
    latest: Option<Place>,
    /// Those that wait for a member that is starting out of order: an older one reached the node late.
    late: BTreeSet<Place>,
    last_deletion: Timestamp,
}

impl Order {
    pub(super) fn note(
        &mut self,
        place: &Place,
        name: &Arc<str>,
        standing: Standing,
        news: &Arc<Notify>,
        now: Timestamp,
    ) {
        let before = self.members.insert(place.clone(), Member { name: name.clone(), standing, news: news.clone() });
        if standing.is_deleted && self.deleted.insert(place.clone()) {
            self.last_deletion = now;
        }
        if standing.is_ready {
            self.settle(place);
        }
        if before.is_none_or(|before| before.standing != standing) {
            self.tell_neighbours(place);
        }
    }

    pub(super) fn leave(&mut self, place: &Place) {
        self.members.remove(place);
        self.deleted.remove(place);
        self.settle(place);
        self.tell_neighbours(place);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub(super) fn tell_all(&self) {
        self.members.values().for_each(|member| member.news.notify_one());
    }

    fn tell_neighbours(&self, place: &Place) {
        let next = self.members.range((Excluded(place), Unbounded)).next().map(|(_, member)| member);
        let deleted_before = self.deleted.range(..place).next_back().and_then(|place| self.members.get(place));
        next.into_iter().chain(deleted_before).for_each(|member| member.news.notify_one());
    }

    fn settle(&mut self, place: &Place) {
        if self.starting.remove(place) {
            let late = std::mem::take(&mut self.late);
            late.iter().filter_map(|place| self.members.get(place)).for_each(|member| member.news.notify_one());
        }
    }

    /// Notes a member that an earlier process has started and that is not Ready.
    pub(super) fn note_starting(&mut self, place: &Place) {
        self.starting.insert(place.clone());
    }

    /// Lets the member start, or names the one that it waits for.
    pub(super) fn ask_to_start(&mut self, place: &Place) -> Option<Arc<str>> {
        if self.starting.contains(place) {
            return None;
        }
        let before = self.members.range(..place).next_back().map(|(_, member)| member);
        if let Some(before) = before.filter(|before| !before.standing.is_ready) {
            return Some(before.name.clone());
        }
        let latest = self.latest.as_ref().filter(|latest| self.starting.contains(latest));
        match self.starting.range(place..).next().or(latest).and_then(|place| self.members.get(place)) {
            Some(blocker) => {
                self.late.insert(place.clone());
                Some(blocker.name.clone())
            }
            None => {
                self.note_starting(place);
                self.latest = Some(place.clone());
                None
            }
        }
    }

    pub(super) fn stop_turn(&self, place: &Place, now: Timestamp) -> StopTurn {
        let later = (Excluded(place), Unbounded);
        let gathered_at = self.last_deletion.saturating_add(GATHER).unwrap_or(now);
        match self.deleted.range(later).next().and_then(|place| self.members.get(place)) {
            Some(member) => StopTurn::After(member.name.clone()),
            None if now < gathered_at && self.members.range(later).next().is_some() => StopTurn::NotBefore(gathered_at),
            None => StopTurn::Now,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn place(number: u64) -> Place {
        (at(0), number, PodUid::new("u").unwrap())
    }

    fn note(order: &mut Order, number: u64, is_ready: bool, is_deleted: bool) {
        order.note(
            &place(number),
            &format!("p{number}").into(),
            Standing { is_ready, is_deleted },
            &Arc::default(),
            at(10),
        );
    }

    fn of_three() -> Order {
        let mut order = Order::default();
        (1..=3).for_each(|number| note(&mut order, number, false, false));
        order
    }

    #[test]
    fn each_waits_for_the_nearest_member_before_it_that_has_not_ended() {
        let mut order = of_three();
        let blocker = |order: &mut Order, number| order.ask_to_start(&place(number)).map(|name| name.to_string());
        assert_eq!([1, 2, 3].map(|number| blocker(&mut order, number)), [None, Some("p1".into()), Some("p2".into())]);
        order.leave(&place(2));
        assert_eq!(blocker(&mut order, 3), Some("p1".into()));
        note(&mut order, 1, true, false);
        assert_eq!(blocker(&mut order, 3), None);
    }

    #[test]
    fn an_older_member_that_comes_late_waits_for_the_one_that_is_starting() {
        let mut order = Order::default();
        note(&mut order, 2, false, false);
        assert_eq!(order.ask_to_start(&place(2)), None);
        note(&mut order, 1, false, false);
        assert_eq!([1, 2].map(|number| order.ask_to_start(&place(number))), [Some("p2".into()), None]);
        note(&mut order, 3, false, false);
        note(&mut order, 2, true, false);
        assert_eq!(order.ask_to_start(&place(1)), None);
        assert_eq!(order.ask_to_start(&place(3)), Some("p1".into()), "one at a time");
    }

    #[test]
    fn after_a_restart_an_old_member_that_is_unready_holds_only_the_next() {
        let mut order = of_three();
        order.note_starting(&place(1));
        note(&mut order, 2, true, false);
        assert_eq!(order.ask_to_start(&place(3)), None);
    }

    #[test]
    fn members_that_are_deleted_together_stop_in_reverse() {
        let mut order = of_three();
        note(&mut order, 1, true, true);
        assert_eq!(order.stop_turn(&place(1), at(10)), StopTurn::NotBefore(at(11)));
        note(&mut order, 3, true, true);
        assert_eq!(order.stop_turn(&place(1), at(12)), StopTurn::After("p3".into()));
        assert_eq!(order.stop_turn(&place(3), at(10)), StopTurn::Now);
        order.leave(&place(3));
        assert_eq!(order.stop_turn(&place(1), at(12)), StopTurn::Now, "p2 stays, and holds nobody");
    }
}

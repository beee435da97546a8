//! A kubelet's rules for events: repeats are counted, similar ones combined, and floods dropped.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use jiff::{SignedDuration, Timestamp};
use outrigger_contract::{Event, EventKind, PodUid};

const BURST: i32 = 25;
const REFILL: SignedDuration = SignedDuration::from_mins(5);
/// The tenth differing message of one reason within [`SIMILAR_WINDOW`] starts a combined event.
const MAX_SIMILAR: usize = 10;
const SIMILAR_WINDOW: SignedDuration = SignedDuration::from_mins(10);
const MAX_MESSAGE_BYTES: usize = 16 << 10;
const MAX_SERIES: usize = 64;
const MAX_HISTORIES: usize = 1024;

/// The Event object to create, or to update if `count` is above 1.
#[derive(Debug, PartialEq)]
pub(super) struct Series {
    pub(super) id: i128,
    pub(super) count: i32,
    pub(super) first: Timestamp,
    pub(super) message: String,
}

struct SeriesState {
    reason: u64,
    /// `None` for the combined event.
    message: Option<u64>,
    id: i128,
    count: i32,
    first: Timestamp,
    last: Timestamp,
}

/// The events of one type on one pod.
struct History {
    /// When the token bucket will be full again.
    refilled_at: Timestamp,
    last: Timestamp,
    series: Vec<SeriesState>,
}

#[derive(Default)]
pub(super) struct Correlator {
    histories: HashMap<(PodUid, EventKind), History>,
    hasher: RandomState,
    last_id: i128,
}

impl Correlator {
    /// Counts `event`, and says what to write unless the pod is over its rate limit.
    pub(super) fn correlate(&mut self, pod: &PodUid, event: &Event, now: Timestamp) -> Option<Series> {
        self.evict_oldest();
        let fresh = || History { refilled_at: now, last: now, series: Vec::new() };
        let history = self.histories.entry((pod.clone(), event.kind)).or_insert_with(fresh);
        history.last = now;

        let text = &event.cause.message[..event.cause.message.floor_char_boundary(MAX_MESSAGE_BYTES)];
        let (reason, exact) =
            (self.hasher.hash_one(&event.cause.reason), self.hasher.hash_one((&event.container, text)));
        let is_recent = |seen: &&SeriesState| seen.reason == reason && now.duration_since(seen.last) < SIMILAR_WINDOW;
        let similar: Vec<Option<u64>> = history.series.iter().filter(is_recent).map(|seen| seen.message).collect();
        let combine = !similar.contains(&Some(exact)) && (similar.contains(&None) || similar.len() + 1 >= MAX_SIMILAR);
        let message = (!combine).then_some(exact);

        let known = history.series.iter().position(|seen| (seen.reason, seen.message) == (reason, message));
        let mut seen = known.map(|index| history.series.remove(index)).unwrap_or_else(|| {
            self.last_id = now.as_nanosecond().max(self.last_id + 1);
            SeriesState { reason, message, id: self.last_id, count: 0, first: now, last: now }
        });
        (seen.count, seen.last) = (seen.count.saturating_add(1), now);
        let prefix = if combine { "(combined from similar events): " } else { "" };
        let series = Series { id: seen.id, count: seen.count, first: seen.first, message: format!("{prefix}{text}") };
        if history.series.len() == MAX_SERIES {
            history.series.remove(0);
        }
        history.series.push(seen);

        let refilled_at = history.refilled_at.max(now).checked_add(REFILL).ok()?;
        (refilled_at.duration_since(now) <= REFILL * BURST).then(|| {
            history.refilled_at = refilled_at;
            series
        })
    }

    /// Forgets the half that was used least recently, so that the cost per event stays constant.
    fn evict_oldest(&mut self) {
        if self.histories.len() >= MAX_HISTORIES {
            let mut times: Vec<Timestamp> = self.histories.values().map(|history| history.last).collect();
            let median = *times.select_nth_unstable(MAX_HISTORIES / 2).1;
            self.histories.retain(|_, history| history.last > median);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn correlate(correlator: &mut Correlator, event: Event, second: i64) -> Option<Series> {
        correlator.correlate(&PodUid::new("p").unwrap(), &event, Timestamp::from_second(second).unwrap())
    }

    #[test]
    fn a_repeat_is_counted_on_the_first_event() {
        let mut correlator = Correlator::default();
        let first = correlate(&mut correlator, Event::warning("BackOff", "a"), 1).unwrap();
        let again = correlate(&mut correlator, Event::warning("BackOff", "a"), 9).unwrap();
        let other = correlate(&mut correlator, Event::warning("BackOff", "a").of("side"), 9).unwrap();
        assert_eq!((again.id, again.count, again.first), (first.id, 2, first.first));
        assert!(other.id != first.id && other.count == 1);
    }

    #[test]
    fn the_tenth_differing_message_is_combined() {
        let mut correlator = Correlator::default();
        let mut unhealthy = |n: i64| correlate(&mut correlator, Event::warning("Unhealthy", n.to_string()), n).unwrap();
        let all: Vec<Series> = (1..=11).map(&mut unhealthy).collect();
        assert_eq!(all[8].message, "9");
        assert_eq!(all[9].message, "(combined from similar events): 10");
        assert_eq!((all[10].id, all[10].count), (all[9].id, 2));
        assert_eq!(unhealthy(1000).message, "1000");
    }

    #[test]
    fn a_flood_is_cut_to_one_in_five_minutes_but_still_counted() {
        let mut correlator = Correlator::default();
        let sent = (0..100).filter_map(|_| correlate(&mut correlator, Event::warning("BackOff", "a"), 0)).count();
        assert_eq!(sent, 25);
        assert!(correlate(&mut correlator, Event::normal("Killing", "a"), 0).is_some());
        assert_eq!(correlate(&mut correlator, Event::warning("BackOff", "a"), 300).unwrap().count, 101);
        assert_eq!(correlate(&mut correlator, Event::warning("BackOff", "a"), 301), None);
    }

    #[test]
    fn memory_is_bounded() {
        let mut correlator = Correlator::default();
        for n in 0..5000 {
            let now = Timestamp::from_second(n).unwrap();
            correlator.correlate(&PodUid::new(&n.to_string()).unwrap(), &Event::normal("Started", ""), now);
        }
        assert!(correlator.histories.len() <= MAX_HISTORIES);
    }
}

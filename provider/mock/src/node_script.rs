//! When a node is Ready. That follows from its name and age alone, so a restart of the process changes nothing.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;

use crate::kwok;
use crate::pod_script::read_annotations;
use crate::selector::Selector;
use crate::values::{Delay, Rate, Seed};

const DEFAULT_OUTAGE: Delay = Delay::exactly(Duration::from_secs(60));
const SHORTEST_PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct NodeScript {
    selector: Selector,
    boot_after: Option<Delay>,
    boot_failure_rate: Option<Rate>,
    not_ready_every: Option<Period>,
    not_ready_for: Option<Delay>,
    not_ready_rate: Option<Rate>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
struct Period(Duration);

impl TryFrom<String> for Period {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let period = crate::values::parse_duration(&text).filter(|period| *period >= SHORTEST_PERIOD);
        period.map(Self).ok_or("write one duration from a second to a year, such as 30m")
    }
}

/// What a node's scripts say at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Readiness {
    /// Why it is NotReady, if it is.
    pub not_ready: Option<String>,
    /// When that may change.
    pub until: Option<Timestamp>,
    /// A test has taken over the Node's conditions.
    pub is_status_frozen: bool,
}

impl NodeScript {
    pub(crate) fn lacks_period(&self) -> bool {
        self.not_ready_every.is_none() && (self.not_ready_for.is_some() || self.not_ready_rate.is_some())
    }

    fn overlay(&mut self, over: &Self) {
        self.boot_after = over.boot_after.or(self.boot_after);
        self.boot_failure_rate = over.boot_failure_rate.or(self.boot_failure_rate);
        self.not_ready_every = over.not_ready_every.or(self.not_ready_every);
        self.not_ready_for = over.not_ready_for.or(self.not_ready_for);
        self.not_ready_rate = over.not_ready_rate.or(self.not_ready_rate);
    }

    fn set(&mut self, setting: &str, value: String) -> Result<(), &'static str> {
        match setting {
            "boot-after" => self.boot_after = Some(value.try_into()?),
            "boot-failure-rate" => self.boot_failure_rate = Some(value.try_into()?),
            "not-ready-every" => self.not_ready_every = Some(value.try_into()?),
            "not-ready-for" => self.not_ready_for = Some(value.try_into()?),
            "not-ready-rate" => self.not_ready_rate = Some(value.try_into()?),
            _ => return Err("use boot-after, boot-failure-rate, not-ready-every, not-ready-for or not-ready-rate"),
        }
        Ok(())
    }

    /// Why a node of this age is NotReady, and the age at which to ask again.
    fn at(&self, seed: Seed, age: Duration) -> (Option<&'static str>, Option<Duration>) {
        if self.boot_failure_rate.is_some_and(|rate| rate.hits(seed.with("fail"))) {
            return (Some("the mock node has failed to boot"), None);
        }
        let boot = self.boot_after.unwrap_or_default().choose(seed.with("boot"));
        let Some(uptime) = age.checked_sub(boot) else { return (Some("the mock node is booting"), Some(boot)) };
        let Some(Period(period)) = self.not_ready_every else { return (None, None) };
        let number = u32::try_from(uptime.as_nanos() / period.as_nanos()).unwrap_or(u32::MAX);
        let (seed, begin) = (seed.with(number.to_le_bytes()), boot + period * number);
        let length = self.not_ready_for.unwrap_or(DEFAULT_OUTAGE).choose(seed.with("length")).min(period);
        let from = begin + Delay(Duration::ZERO, period - length).choose(seed.with("from"));
        if age >= from + length || self.not_ready_rate.is_some_and(|rate| !rate.hits(seed)) {
            (None, Some(begin + period))
        } else if age < from {
            (None, Some(from))
        } else {
            (Some("the mock node has a scripted outage"), Some(from + length))
        }
    }
}

/// The scripts of all nodes.
pub struct NodeScripts {
    pub(crate) seed: Seed,
    pub(crate) scripts: Vec<NodeScript>,
}

impl NodeScripts {
    /// A Node with no `creationTimestamp` is about to be created.
    pub fn readiness(&self, node: &ObjectMeta, now: Timestamp) -> Readiness {
        let mut script = NodeScript::default();
        self.scripts.iter().filter(|it| it.selector.matches(node.labels.as_ref())).for_each(|it| script.overlay(it));
        let mistake = read_annotations(node, |setting, value| script.set(setting, value));
        let created = node.creation_timestamp.as_ref().map_or(now, |created| created.0);
        // The API server's clock may be ahead.
        let age = now.duration_since(created).try_into().unwrap_or_default();
        let (cause, until) = script.at(self.seed.with(node.name.as_deref().unwrap_or_default()), age);
        let cause = cause.or(kwok::is_not_ready(node).then_some("the mock node is labelled as not ready"));
        Readiness {
            not_ready: mistake.or(cause.map(Into::into)),
            until: until.and_then(|until| created.checked_add(until).ok()),
            is_status_frozen: kwok::is_unhealthy(node),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn readiness(script: &Value, mut node: Value, now: Timestamp) -> Readiness {
        node["creationTimestamp"] = json!(at(0));
        let scripts = NodeScripts { seed: Seed::default(), scripts: serde_json::from_value(json!([script])).unwrap() };
        scripts.readiness(&serde_json::from_value(node).unwrap(), now)
    }

    #[test]
    fn a_selected_node_boots_and_an_annotation_wins() {
        let script = json!({"selector": "slow", "bootAfter": "30s"});
        let slow = json!({"labels": {"slow": ""}});
        let booting = readiness(&script, slow.clone(), at(29));
        assert_eq!((booting.not_ready.is_some(), booting.until), (true, Some(at(30))));
        assert_eq!(readiness(&script, slow, at(30)), Readiness::default());
        assert_eq!(readiness(&script, json!({}), at(-5)), Readiness::default());
        let own = json!({"labels": {"slow": ""}, "annotations": {"mock.outrigger/boot-after": "1m"}});
        assert_eq!(readiness(&script, own, at(30)).until, Some(at(60)));
    }

    #[test]
    fn each_period_has_one_outage_of_the_given_length() {
        let script = json!({"bootAfter": "1m", "notReadyEvery": "10m", "notReadyFor": "20s"});
        let (mut now, mut outages) = (at(60), Vec::new());
        while now < at(60 + 600 * 50) {
            let Readiness { not_ready, until, .. } = readiness(&script, json!({"name": "n"}), now);
            let until = until.filter(|until| *until > now).unwrap();
            outages.extend(not_ready.map(|_| ((now.as_second() - 60) / 600, until.duration_since(now).as_secs())));
            now = until;
        }
        assert_eq!(outages, Vec::from_iter((0..50).map(|period| (period, 20))));
    }

    #[test]
    fn a_rate_picks_that_share_of_the_nodes() {
        let outages = json!({"notReadyEvery": "1m", "notReadyFor": "1m", "notReadyRate": "10%"});
        for script in [json!({"bootFailureRate": "0.1"}), outages] {
            let nodes = (0..1000).map(|number| readiness(&script, json!({"name": format!("n-{number}")}), at(5)));
            assert!((70..130).contains(&nodes.filter(|node| node.not_ready.is_some()).count()));
        }
    }

    #[test]
    fn a_bad_annotation_is_shown_on_the_node() {
        let node = json!({"annotations": {"mock.outrigger/not-ready-every": "0"}});
        let cause = readiness(&json!({}), node, at(0)).not_ready.unwrap();
        assert!(cause.starts_with("annotation mock.outrigger/not-ready-every: 0 is not valid"), "{cause}");
    }
}

//! Follows the leases and the readiness of a fleet's nodes.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::IgnoredAny;
use tokio::time::Instant;

use crate::api::{self, Api, Change, Condition, Event};
use crate::figures::{Figure, Run};

pub(crate) const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";

/// Runs `work` once the cluster's `nodes` are all Ready, and adds how their heartbeats fared meanwhile.
pub(crate) async fn during(api: &Api, nodes: usize, work: impl Future<Output = Result<Run>>) -> Result<Run> {
    let record = Arc::new(Mutex::new(Record::default()));
    let leases = api.watch(LEASES, |event: Event<IgnoredAny>| {
        if event.change != Change::Deleted {
            record.lock().note_renewal(event.object.metadata.name, Instant::now());
        }
    });
    let conditions = api.watch("/api/v1/nodes", |event: Event<Status>| {
        let is_ready = event.object.status.is_some_and(|status| api::is_ready(&status.conditions));
        record.lock().note_readiness(event.object.metadata.name, is_ready && event.change != Change::Deleted);
    });
    let (leases, conditions) = (leases.await?, conditions.await?);
    let observed = async {
        let has_all = async || {
            let record = record.lock();
            Ok(record.were_ready.len() >= nodes && record.renewed.len() >= nodes)
        };
        api.poll(&format!("fewer than {nodes} nodes are Ready and have a lease"), has_all).await?;
        let mut run = work.await?;
        let record = record.lock();
        ensure!(record.were_ready.len() == nodes, "{} nodes have registered, not {nodes}", record.were_ready.len());
        run.insert(Figure::LeaseGap, record.longest_gap(Instant::now()).as_secs_f64());
        run.insert(Figure::NodesNotReady, record.lapsed.len() as f64);
        Ok(run)
    };
    tokio::select! {
        run = observed => run,
        failure = leases => Err(failure),
        failure = conditions => Err(failure),
    }
}

#[derive(Deserialize)]
pub(crate) struct Status {
    #[serde(default)]
    pub(crate) conditions: Vec<Condition>,
}

#[derive(Default)]
struct Record {
    renewed: HashMap<String, Instant>,
    longest_closed_gap: Duration,
    were_ready: HashSet<String>,
    /// Those that were Ready, and then were not.
    lapsed: HashSet<String>,
}

impl Record {
    fn note_renewal(&mut self, node: String, now: Instant) {
        if let Some(last) = self.renewed.insert(node, now) {
            self.longest_closed_gap = self.longest_closed_gap.max(now - last);
        }
    }

    fn note_readiness(&mut self, node: String, is_ready: bool) {
        if is_ready {
            self.were_ready.insert(node);
        } else if self.were_ready.contains(&node) {
            self.lapsed.insert(node);
        }
    }

    /// A lease that is never renewed again has a gap until `now`.
    fn longest_gap(&self, now: Instant) -> Duration {
        self.renewed.values().map(|&last| now - last).fold(self.longest_closed_gap, Duration::max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_are_per_node_and_a_silent_node_has_one_that_grows() {
        let (mut record, began) = (Record::default(), Instant::now());
        let at = |second| began + Duration::from_secs(second);
        for (node, second) in [("a", 0), ("b", 5), ("a", 13), ("b", 15), ("a", 23)] {
            record.note_renewal(node.into(), at(second));
        }
        assert_eq!(record.longest_gap(at(24)), Duration::from_secs(13));
        assert_eq!(record.longest_gap(at(35)), Duration::from_secs(20));
    }

    #[test]
    fn a_lapse_counts_for_good_but_a_start_is_none() {
        let mut record = Record::default();
        for (node, is_ready) in [("a", false), ("a", true), ("b", true), ("b", false), ("b", true)] {
            record.note_readiness(node.into(), is_ready);
        }
        assert_eq!(record.lapsed, HashSet::from(["b".into()]));
    }
}

//! The controller's cache of nodes and pods, and the decisions that need nothing else.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::runtime::watcher::Event;
use kube::{Resource, ResourceExt};
use outrigger_contract::{PodRef, PodUid};

/// A summary of each watched object that has one, by UID.
pub(super) struct Store<V> {
    current: HashMap<String, V>,
    /// A list in progress. Using half of one would misjudge the share of nodes that are down.
    listed: HashMap<String, V>,
}

impl<V> Default for Store<V> {
    fn default() -> Self {
        Self { current: HashMap::new(), listed: HashMap::new() }
    }
}

impl<V> Store<V> {
    pub(super) fn apply<K: Resource>(&mut self, event: Event<K>, summarize: fn(&K) -> Option<V>) {
        let put = |summaries: &mut HashMap<_, _>, object: K, value| {
            let uid = object.uid().unwrap_or_default();
            match value {
                Some(value) => summaries.insert(uid, value),
                None => summaries.remove(&uid),
            };
        };
        match event {
            Event::Init => self.listed.clear(),
            Event::InitApply(object) => {
                let value = summarize(&object);
                put(&mut self.listed, object, value);
            }
            Event::InitDone => self.current = std::mem::take(&mut self.listed),
            Event::Apply(object) => {
                let value = summarize(&object);
                put(&mut self.current, object, value);
            }
            Event::Delete(object) => put(&mut self.current, object, None),
        }
    }
}

pub(super) struct NodeReadiness {
    name: String,
    /// When its Ready condition last turned False or Unknown, if it is either.
    down_since: Option<Timestamp>,
}

impl NodeReadiness {
    /// None for a node whose Ready condition tells nothing yet.
    pub(super) fn of(node: &Node) -> Option<Self> {
        let ready = node.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == "Ready")?;
        let down_since = if ready.status == "True" { None } else { Some(ready.last_transition_time.as_ref()?.0) };
        Some(Self { name: node.name_any(), down_since })
    }

    /// The start of its outage, if that has lasted `at_least`.
    pub(super) fn down_for(&self, at_least: Duration, now: Timestamp) -> Option<Timestamp> {
        self.down_since
            .filter(|since| Duration::try_from(now.duration_since(*since)).is_ok_and(|down| down >= at_least))
    }
}

/// A pod that has a claim, and that a controller would replace on another node.
#[derive(Debug, PartialEq)]
pub(super) struct Candidate {
    pub(super) pod: PodRef,
    pub(super) node: String,
    pub(super) claims: Vec<String>,
    /// Its conditions are those that the node controller leaves when it records `NodeNotReady`.
    pub(super) marked_not_ready: bool,
    pub(super) traceparent: Option<String>,
}

impl Candidate {
    pub(super) fn of(pod: &Pod) -> Option<Arc<Self>> {
        let (spec, status, name) = (pod.spec.as_ref()?, pod.status.as_ref()?, pod.name_any());
        let controller = pod.owner_references().iter().find(|owner| owner.controller == Some(true))?;
        let is_tied_to_node = matches!(controller.kind.as_str(), "DaemonSet" | "Node");
        let has_ended = matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
        // With no finalizer, a grace period of 0 is what a deletion leaves when its request is cut.
        let waits_for_finalizers =
            pod.metadata.deletion_grace_period_seconds == Some(0) && !pod.finalizers().is_empty();
        let claims = spec.volumes.iter().flatten().filter_map(|volume| match &volume.persistent_volume_claim {
            Some(claim) => Some(claim.claim_name.clone()),
            None => volume.ephemeral.as_ref().map(|_| format!("{name}-{}", volume.name)),
        });
        let claims: Vec<_> = claims.collect();
        if is_tied_to_node || has_ended || waits_for_finalizers || claims.is_empty() {
            return None;
        }
        let condition = |kind| status.conditions.iter().flatten().find(|condition| condition.type_ == kind);
        // A kubelet always gives a reason for Ready being False; the node controller flips the status alone.
        let marked_not_ready = condition("Ready")
            .is_some_and(|ready| ready.status == "False" && ready.reason.is_none())
            && condition("ContainersReady").is_some_and(|containers| containers.status == "True");
        Some(Arc::new(Self {
            pod: PodRef { uid: PodUid::new(&pod.uid()?).ok()?, namespace: pod.namespace()?.into(), name: name.into() },
            node: spec.node_name.clone()?,
            claims,
            marked_not_ready,
            traceparent: pod.annotations().get("traceparent").cloned(),
        }))
    }
}

#[derive(Default)]
pub(super) struct Cache {
    pub(super) nodes: Store<NodeReadiness>,
    pub(super) pods: Store<Arc<Candidate>>,
}

impl Cache {
    /// Many nodes down at once are more likely cut off than dead, with their pods still writing.
    pub(super) fn is_mass_outage(&self, max_percent: u8) -> bool {
        let down = self.nodes.current.values().filter(|node| node.down_since.is_some()).count();
        down > 1 && down * 100 > self.nodes.current.len() * usize::from(max_percent)
    }

    /// The candidates on nodes that have been down for `at_least`.
    pub(super) fn on_dead_nodes(&self, now: Timestamp, at_least: Duration) -> Vec<Arc<Candidate>> {
        let down = self.nodes.current.values().filter(|node| node.down_for(at_least, now).is_some());
        let down: HashSet<_> = down.map(|node| &node.name).collect();
        if down.is_empty() {
            return Vec::new();
        }
        self.pods.current.values().filter(|pod| down.contains(&pod.node)).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    fn node(name: &str, ready: &str) -> Node {
        let condition = json!({"type": "Ready", "status": ready, "lastTransitionTime": Timestamp::UNIX_EPOCH});
        from_value(json!({"metadata": {"name": name, "uid": name}, "status": {"conditions": [condition]}})).unwrap()
    }

    fn pod(change: impl FnOnce(&mut Value)) -> Pod {
        let owner =
            json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "uid": "1", "controller": true});
        let volumes =
            json!([{"name": "a", "persistentVolumeClaim": {"claimName": "data"}}, {"name": "b", "ephemeral": {}}]);
        let conditions = json!([{"type": "Ready", "status": "False"}, {"type": "ContainersReady", "status": "True"}]);
        let mut pod = json!({
            "metadata": {"name": "db-0", "namespace": "default", "uid": "2", "ownerReferences": [owner]},
            "spec": {"nodeName": "n0", "containers": [], "volumes": volumes},
            "status": {"phase": "Running", "conditions": conditions},
        });
        change(&mut pod);
        from_value(pod).unwrap()
    }

    fn cache(readiness: &[&str]) -> Cache {
        let mut cache = Cache::default();
        for (index, ready) in readiness.iter().enumerate() {
            cache.nodes.apply(Event::Apply(node(&format!("n{index}"), ready)), NodeReadiness::of);
        }
        cache.pods.apply(Event::Apply(pod(|_| {})), Candidate::of);
        cache
    }

    #[test]
    fn a_pod_qualifies_once_its_own_node_has_been_down_long_enough() {
        let on_dead_nodes =
            |readiness, second| cache(readiness).on_dead_nodes(Timestamp::from_second(second).unwrap(), MINUTE).len();
        assert_eq!(on_dead_nodes(&["Unknown"], -600), 0);
        assert_eq!(on_dead_nodes(&["Unknown"], 59), 0);
        assert_eq!(on_dead_nodes(&["Unknown"], 60), 1);
        assert_eq!(on_dead_nodes(&["False"], 60), 1);
        assert_eq!(on_dead_nodes(&["True", "Unknown"], 600), 0);
    }

    #[test]
    fn only_pods_with_a_claim_that_would_be_replaced_elsewhere_are_candidates() {
        assert_eq!(Candidate::of(&pod(|_| {})).unwrap().claims, ["data", "db-0-b"]);
        for (path, value) in [
            ("/metadata/ownerReferences", json!([])),
            ("/metadata/ownerReferences/0/controller", json!(false)),
            ("/metadata/ownerReferences/0/kind", json!("DaemonSet")),
            ("/metadata/ownerReferences/0/kind", json!("Node")),
            ("/status/phase", json!("Succeeded")),
            ("/spec/volumes", json!([{"name": "a", "emptyDir": {}}])),
        ] {
            assert_eq!(Candidate::of(&pod(|pod| *pod.pointer_mut(path).unwrap() = value)), None, "{path}");
        }
        let is_candidate = |grace: i64, finalizers: &[&str]| {
            let deleted = pod(|pod| {
                pod["metadata"]["deletionGracePeriodSeconds"] = grace.into();
                pod["metadata"]["finalizers"] = json!(finalizers);
            });
            Candidate::of(&deleted).is_some()
        };
        assert_eq!([is_candidate(30, &["a/b"]), is_candidate(0, &["a/b"]), is_candidate(0, &[])], [true, false, true]);
    }

    #[test]
    fn a_pod_that_its_kubelet_called_unready_is_not_taken_for_marked() {
        let marked = |change: fn(&mut Value)| Candidate::of(&pod(change)).unwrap().marked_not_ready;
        assert!(marked(|_| {}));
        assert!(!marked(|pod| pod["status"]["conditions"][0]["status"] = "True".into()));
        assert!(!marked(|pod| pod["status"]["conditions"][0]["reason"] = "ReadinessGatesNotReady".into()));
        assert!(!marked(|pod| pod["status"]["conditions"][1]["status"] = "False".into()));
    }

    #[test]
    fn a_mass_outage_needs_several_nodes_and_more_than_the_share() {
        assert!(!cache(&["Unknown"]).is_mass_outage(0));
        assert!(!cache(&["Unknown", "False", "True", "True"]).is_mass_outage(50));
        assert!(cache(&["Unknown", "False", "True"]).is_mass_outage(50));
        assert!(!cache(&["Unknown", "False"]).is_mass_outage(100));
    }

    #[test]
    fn a_relist_takes_effect_whole_and_drops_what_it_lacks() {
        let mut cache = cache(&["Unknown", "Unknown", "True"]);
        cache.nodes.apply(Event::Init, NodeReadiness::of);
        cache.nodes.apply(Event::InitApply(node("n2", "True")), NodeReadiness::of);
        assert!(cache.is_mass_outage(50));
        cache.nodes.apply(Event::InitDone, NodeReadiness::of);
        assert!(!cache.is_mass_outage(50));
    }
}

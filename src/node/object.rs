//! What the Node object should hold, and the patches that make it so. No I/O.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Node, NodeCondition, Taint};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use outrigger_contract::{Feature, Pressure, Resources, Support, quantity};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::{BackendHealth, Reservation, Simulated};

/// The release of the kubelet whose behaviour the node follows.
const KUBELET_VERSION: &str = concat!("v1.34.3-outrigger-", env!("CARGO_PKG_VERSION"));
pub(super) const REPORT_PERIOD: SignedDuration = SignedDuration::from_mins(5);
pub(super) const GROUP: &str = "outrigger/node-group";
const OS: &str = "kubernetes.io/os";
const OUTAGE: &str = "BackendUnavailable";
const NO_OUTAGE: &str = "BackendAvailable";
/// The annotation with the path that metrics-server scrapes.
const METRICS_PATH: &str = "metrics.k8s.io/resource-metrics-path";

/// Where the API server reaches the kubelet API.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Endpoint {
    pub(crate) ips: Vec<IpAddr>,
    pub(crate) port: u16,
}

impl Endpoint {
    fn of(node: &Node) -> Option<Self> {
        let status = node.status.as_ref()?;
        let port = status.daemon_endpoints.as_ref()?.kubelet_endpoint.as_ref()?.port.try_into().ok()?;
        Some(Self { ips: status.addresses.iter().flatten().filter_map(|it| it.address.parse().ok()).collect(), port })
    }
}

/// The parts of a Node that do not come from the backend. The nodes of a fleet share them.
pub(crate) struct NodeTemplate {
    pub(crate) backend: String,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) taint: Option<Taint>,
    /// `None` until the gateway has named it. The Node meanwhile keeps the one that it has.
    pub(crate) endpoint: watch::Receiver<Option<Endpoint>>,
    pub(crate) annotations: BTreeMap<String, String>,
    pub(crate) reservation: Reservation,
    pub(crate) declared_features: &'static [&'static str],
}

pub(super) enum Origin {
    /// By this process, as a [`Member`](super::Member).
    Registered { number: Option<u16>, group: Option<Arc<Node>> },
    /// Another program has created it, and decides its labels, taints and capacity.
    Adopted { uid: Box<str> },
}

/// One Node.
pub(super) struct DesiredNode {
    pub(super) template: Arc<NodeTemplate>,
    pub(super) name: Arc<str>,
    origin: Origin,
    pub(super) simulated: Simulated,
}

/// The Node's `status.declaredFeatures`, sorted. From 1.35 the control plane keeps a pod, or a resize, from a node that
/// does not declare what it needs. Older API servers drop the field.
pub(crate) fn declared_features(support: &Support) -> &'static [&'static str] {
    const OF_RESIZE: &[&str] = &["GuaranteedQoSPodCPUResize", "InPlacePodVerticalScalingInitContainers"];
    if support.allows(Feature::Resize) { OF_RESIZE } else { &[] }
}

impl BackendHealth {
    fn architecture(&self) -> &str {
        let own = match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            "powerpc64" => "ppc64le",
            other => other,
        };
        self.profile.as_ref().and_then(|profile| profile.architecture.as_deref()).unwrap_or(own)
    }

    pub(super) fn capacity(&self) -> Resources {
        let defaults = [("cpu", "20"), ("memory", "100Gi"), ("pods", "110")];
        let mut capacity: Resources = defaults.map(|(name, amount)| (name.to_owned(), Quantity(amount.into()))).into();
        capacity.extend(self.profile.iter().flat_map(|profile| profile.capacity.clone()));
        capacity
    }

    /// Type, status, reason and message.
    fn conditions<'a>(
        &'a self,
        simulated: &'a Simulated,
        has_had_outage: bool,
    ) -> Vec<(&'static str, bool, &'static str, &'a str)> {
        let mut conditions = vec![
            match self.is_under(Pressure::Memory) {
                true => (
                    "MemoryPressure",
                    true,
                    "KubeletHasInsufficientMemory",
                    "kubelet has insufficient memory available",
                ),
                false => {
                    ("MemoryPressure", false, "KubeletHasSufficientMemory", "kubelet has sufficient memory available")
                }
            },
            match self.is_under(Pressure::Disk) {
                true => ("DiskPressure", true, "KubeletHasDiskPressure", "kubelet has disk pressure"),
                false => ("DiskPressure", false, "KubeletHasNoDiskPressure", "kubelet has no disk pressure"),
            },
            match self.is_under(Pressure::Pids) {
                true => ("PIDPressure", true, "KubeletHasInsufficientPID", "kubelet has insufficient PID available"),
                false => ("PIDPressure", false, "KubeletHasSufficientPID", "kubelet has sufficient PID available"),
            },
            match simulated {
                Simulated::NotReady(message) => ("Ready", false, "KubeletNotReady", message.as_str()),
                _ => ("Ready", true, "KubeletReady", "kubelet is posting ready status"),
            },
        ];
        // The cluster turns this condition into a NoSchedule taint. An unready node's pods would be evicted.
        match &self.outage {
            Some(message) => conditions.push(("NetworkUnavailable", true, OUTAGE, message)),
            None if has_had_outage => conditions.push(("NetworkUnavailable", false, NO_OUTAGE, "the backend answers")),
            None => {}
        }
        conditions
    }
}

impl DesiredNode {
    pub(super) fn new(template: Arc<NodeTemplate>, name: Arc<str>, origin: Origin) -> Self {
        Self { template, name, origin, simulated: Simulated::Ready }
    }

    pub(super) fn is_adopted(&self) -> bool {
        matches!(self.origin, Origin::Adopted { .. })
    }

    fn group(&self) -> Option<&Node> {
        match &self.origin {
            Origin::Registered { group, .. } => group.as_deref(),
            Origin::Adopted { .. } => None,
        }
    }

    /// A group's names are short, so one may well be that of a real node.
    pub(super) fn is_foreign(&self, current: &Node) -> bool {
        self.group().is_some_and(|group| group.labels().get(GROUP) != current.labels().get(GROUP))
    }

    pub(super) fn taints(&self) -> impl Iterator<Item = &Taint> {
        let of_group = self.group().and_then(|group| group.spec.as_ref()?.taints.as_ref());
        self.template.taint.iter().chain(of_group.into_iter().flatten())
    }

    /// The nodes of a fleet share an address, so the path tells whose metrics are meant.
    fn annotations(&self) -> BTreeMap<String, String> {
        let mut annotations = self.template.annotations.clone();
        if !matches!(self.origin, Origin::Registered { number: None, .. }) {
            annotations.insert(METRICS_PATH.into(), outrigger_api::resource_metrics_path(&self.name));
        }
        annotations
    }

    fn differing_annotations(&self, current: &Node) -> BTreeMap<String, String> {
        let mut annotations = self.annotations();
        annotations.retain(|key, value| current.annotations().get(key) != Some(value));
        annotations
    }

    pub(super) fn labels(&self, health: &BackendHealth) -> BTreeMap<String, String> {
        let defaults = [
            ("type", "virtual-kubelet"),
            ("kubernetes.io/hostname", &self.name),
            ("kubernetes.io/arch", health.architecture()),
        ];
        let mut labels: BTreeMap<String, String> =
            defaults.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
        labels.extend(health.profile.iter().flat_map(|profile| profile.labels.clone()));
        labels.extend(self.template.labels.clone());
        labels.extend(self.group().iter().flat_map(|group| group.labels().clone()));
        labels
    }

    /// Autoscalers take two nodes with one id for one machine.
    fn provider_id(&self, health: &BackendHealth) -> Option<String> {
        let Origin::Registered { number, group } = &self.origin else { return None };
        let of_group = group.as_ref().and_then(|group| group.spec.as_ref()?.provider_id.as_ref());
        let id = if group.is_some() { of_group? } else { health.profile.as_ref()?.provider_id.as_ref()? };
        Some(number.map_or_else(|| id.clone(), |number| format!("{id}-{number}")))
    }

    /// The whole object, for its first write: a node may set its taints only then.
    pub(super) fn node(&self, health: &BackendHealth, now: Timestamp) -> Value {
        let provider_id = self.provider_id(health);
        json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": self.name, "labels": self.labels(health), "annotations": self.annotations()},
            "spec": {"taints": Vec::from_iter(self.taints()), "providerID": provider_id},
            "status": self.status(health, &Node::default(), now),
        })
    }

    /// Sets the labels, annotations and provider id that `current` lacks, and removes none.
    pub(super) fn label_patch(&self, health: &BackendHealth, current: &Node) -> Option<Value> {
        let mut labels = self.labels(health);
        labels.retain(|key, value| current.metadata.labels.as_ref().and_then(|labels| labels.get(key)) != Some(value));
        let annotations = self.differing_annotations(current);
        let mut patch = json!({"metadata": {"labels": labels, "annotations": annotations}});
        let has_id = current.spec.as_ref().is_some_and(|spec| spec.provider_id.is_some());
        let id = self.provider_id(health).filter(|_| !has_id);
        id.as_ref().inspect(|id| patch["spec"] = json!({"providerID": id}));
        (!labels.is_empty() || !annotations.is_empty() || id.is_some()).then_some(patch)
    }

    pub(super) fn lacks_annotation(&self, current: &Node) -> bool {
        !self.is_adopted() && self.annotations().keys().any(|key| !current.annotations().contains_key(key))
    }

    /// A strategic merge patch of the status fields that the node owns, if one differs or a report is due.
    pub(super) fn status_patch(
        &self,
        health: &BackendHealth,
        current: &Node,
        reported: Timestamp,
        now: Timestamp,
    ) -> Option<Value> {
        if self.simulated == Simulated::Frozen {
            return None;
        }
        let annotations = if self.is_adopted() { self.differing_annotations(current) } else { BTreeMap::new() };
        let (mut wanted, mut has) = (self.status(health, current, now), json!(current.status));
        let mut compared = wanted.clone();
        // The types of 1.34 cannot read it back, so it goes only with the first write and with other changes.
        compared["declaredFeatures"] = Value::Null;
        [&mut compared, &mut has].into_iter().for_each(normalize);
        if is_superset(&has, &compared)
            && (has["addresses"].is_null() || has["addresses"] == compared["addresses"])
            && annotations.is_empty()
            && now.duration_since(reported) < REPORT_PERIOD
        {
            return None;
        }
        wanted["addresses"].as_array_mut()?.push(json!({"$patch": "replace"}));
        let mut patch = json!({"status": wanted});
        if let Origin::Adopted { uid } = &self.origin {
            // One write does all, and never reaches another Node of the same name.
            patch["metadata"] = json!({"uid": uid, "annotations": annotations});
        }
        Some(patch)
    }

    fn status(&self, health: &BackendHealth, current: &Node, now: Timestamp) -> Value {
        let existing = |name: &str| -> Option<&NodeCondition> {
            current.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == name)
        };
        let reason = existing("NetworkUnavailable").and_then(|condition| condition.reason.as_deref());
        let condition = |(name, value, reason, message): (&str, bool, &str, &str)| {
            let status = if value { "True" } else { "False" };
            let since =
                existing(name).filter(|old| old.status == status).and_then(|old| old.last_transition_time.clone());
            json!({
                "type": name, "status": status, "reason": reason, "message": message,
                "lastHeartbeatTime": Time(now), "lastTransitionTime": since.unwrap_or(Time(now)),
            })
        };
        let Endpoint { ips, port } =
            self.template.endpoint.borrow().clone().or_else(|| Endpoint::of(current)).unwrap_or_default();
        let own_labels = if self.is_adopted() { Some(current) } else { self.group() }.map(Node::labels);
        let label = |key: &str| own_labels.and_then(|labels| labels.get(key)).map(String::as_str);
        let os = label(OS).or(self.template.labels.get(OS).map(String::as_str));
        let mut status = json!({
            "conditions": health.conditions(&self.simulated, matches!(reason, Some(OUTAGE | NO_OUTAGE))).into_iter().map(condition).collect::<Value>(),
            // No Hostname address: the API server would prefer it, and could not resolve it.
            "addresses": ips.iter().map(|ip| json!({"type": "InternalIP", "address": ip})).collect::<Value>(),
            "declaredFeatures": self.template.declared_features,
            "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
            "nodeInfo": {
                "architecture": label("kubernetes.io/arch").unwrap_or(health.architecture()),
                "operatingSystem": os.unwrap_or("linux"),
                "osImage": "Outrigger",
                "kernelVersion": rustix::system::uname().release().to_string_lossy(),
                "kubeletVersion": KUBELET_VERSION,
                "containerRuntimeVersion": format!("{}://{}", self.template.backend, env!("CARGO_PKG_VERSION")),
            },
        });
        if self.is_adopted() {
            keep_what_the_creator_set(&mut status, current);
        } else if health.profile.is_some() || current.status.is_none() {
            // A backend that is unavailable from the start leaves the capacity as it was.
            let of_group = self.group().and_then(|group| group.status.as_ref()?.capacity.clone());
            let own = of_group.unwrap_or_else(|| health.capacity());
            // As on a kubelet, an extended resource that someone adds to the capacity becomes allocatable.
            let mut allocatable =
                current.status.as_ref().and_then(|status| status.capacity.clone()).unwrap_or_default();
            allocatable.extend(self.template.reservation.allocatable(&own));
            (status["capacity"], status["allocatable"]) = (json!(own), json!(allocatable));
        }
        status
    }
}

/// Makes `status` that of an adopted Node. A missing capacity gets kwok's default.
fn keep_what_the_creator_set(status: &mut Value, current: &Node) {
    let has = json!(current.status);
    if let Some(info) = status["nodeInfo"].as_object_mut() {
        info.retain(|key, _| has["nodeInfo"][key].as_str().is_none_or(str::is_empty));
    }
    for (key, other) in [("capacity", "allocatable"), ("allocatable", "capacity")] {
        if has[key].is_null() {
            let default = || json!({"cpu": "1k", "memory": "1Ti", "pods": "1M"});
            status[key] = has.get(other).cloned().unwrap_or_else(default);
        }
    }
    status["phase"] = "Running".into();
}

/// Drops heartbeat times, and puts amounts into one form: the API server rewrites `1000` as `1k`.
fn normalize(status: &mut Value) {
    for condition in status.get_mut("conditions").and_then(Value::as_array_mut).into_iter().flatten() {
        condition["lastHeartbeatTime"] = Value::Null;
    }
    for key in ["capacity", "allocatable"] {
        for amount in status.get_mut(key).and_then(Value::as_object_mut).into_iter().flat_map(|all| all.values_mut()) {
            if let Some(Ok(millis)) = amount.as_str().map(quantity::millis) {
                *amount = millis.to_string().into();
            }
        }
    }
}

/// Whether `whole` has all that `part` has.
fn is_superset(whole: &Value, part: &Value) -> bool {
    match (whole, part) {
        (_, Value::Object(fields)) => fields.iter().all(|(key, value)| is_superset(&whole[key], value)),
        // The API server drops an empty list.
        (Value::Null, Value::Array(items)) => items.is_empty(),
        (Value::Array(all), Value::Array(items)) => {
            items.iter().all(|item| all.iter().any(|one| is_superset(one, item)))
        }
        _ => whole == part,
    }
}

#[cfg(test)]
mod tests {
    use outrigger_contract::NodeProfile;

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn template() -> DesiredNode {
        of_origin(Origin::Registered { number: None, group: None })
    }

    fn of_origin(origin: Origin) -> DesiredNode {
        let (backend, ips) = ("mock".into(), vec!["10.0.0.1".parse().unwrap()]);
        let ((labels, annotations, reservation), endpoint) =
            (Default::default(), watch::channel(Some(Endpoint { ips, port: 10250 })).1);
        let template = NodeTemplate {
            backend,
            labels,
            taint: None,
            endpoint,
            annotations,
            reservation,
            declared_features: declared_features(&Support::none().allow(Feature::Resize)),
        };
        DesiredNode::new(Arc::new(template), "n".into(), origin)
    }

    fn healthy() -> BackendHealth {
        BackendHealth { profile: Some(NodeProfile::default()), ..BackendHealth::default() }
    }

    fn patch_after(health: &BackendHealth, second: i64, change: impl FnOnce(&mut Value)) -> Option<Value> {
        let mut node = template().node(&healthy(), at(0));
        change(&mut node["status"]);
        template().status_patch(health, &serde_json::from_value(node).unwrap(), at(0), at(second))
    }

    #[test]
    fn others_fields_and_spellings_cause_no_write_until_a_report_is_due() {
        let by_others = |status: &mut Value| {
            status["capacity"]["example.com/dongle"] = "4".into();
            status["allocatable"]["example.com/dongle"] = "4".into();
            status["capacity"]["cpu"] = "20000m".into();
            status["conditions"]
                .as_array_mut()
                .unwrap()
                .insert(0, json!({"type": "KernelDeadlock", "status": "False"}));
        };
        assert_eq!(patch_after(&healthy(), 299, by_others), None);
        let due = patch_after(&healthy(), 300, by_others).unwrap();
        assert!(
            !due["status"]["capacity"].to_string().contains("dongle") && !due.to_string().contains("KernelDeadlock"),
            "{due}"
        );
    }

    #[test]
    fn an_adopted_node_gets_only_what_its_creator_left_out() {
        let patch = |status: Value| {
            let node = json!({"metadata": {"labels": {"kubernetes.io/arch": "riscv64"}}, "status": status});
            let adopted = of_origin(Origin::Adopted { uid: "u".into() });
            adopted.status_patch(&healthy(), &serde_json::from_value(node).unwrap(), at(0), at(0)).unwrap()
        };
        let sized = patch(json!({"allocatable": {"cpu": "3"}, "nodeInfo": {"kubeletVersion": "fake"}}));
        let status = &sized["status"];
        assert_eq!([&status["capacity"], &status["allocatable"]], [&json!({"cpu": "3"}), &Value::Null]);
        assert_eq!(
            [&status["nodeInfo"]["kubeletVersion"], &status["nodeInfo"]["architecture"]],
            [&Value::Null, &json!("riscv64")]
        );
        assert_eq!(
            sized["metadata"],
            json!({"uid": "u", "annotations": {METRICS_PATH: "/metrics/nodes/n/metrics/resource"}})
        );
        assert_eq!(patch(Value::Null)["status"]["allocatable"]["pods"], "1M");
    }

    #[test]
    fn features_are_declared_in_every_write() {
        let expected = json!(["GuaranteedQoSPodCPUResize", "InPlacePodVerticalScalingInitContainers"]);
        for write in [template().node(&healthy(), at(0)), patch_after(&healthy(), 300, |_| ()).unwrap()] {
            assert_eq!(write["status"]["declaredFeatures"], expected);
        }
        assert!(declared_features(&Support::none()).is_empty());
    }

    #[test]
    fn a_ready_condition_that_the_node_controller_overwrote_is_restored() {
        let patch = patch_after(&healthy(), 9, |status| status["conditions"][3]["status"] = "Unknown".into()).unwrap();
        let conditions = &patch["status"]["conditions"];
        assert_eq!((&conditions[3]["status"], &conditions[3]["lastTransitionTime"]), (&json!("True"), &json!(at(9))));
        assert_eq!(conditions[0]["lastTransitionTime"], json!(at(0)));
    }

    #[test]
    fn a_backend_outage_leaves_the_node_ready_and_its_condition_is_cleared() {
        let out = patch_after(&BackendHealth { outage: Some("down".into()), ..BackendHealth::default() }, 9, |_| ())
            .unwrap()["status"]
            .take();
        assert_eq!([&out["conditions"][3]["status"], &out["conditions"][4]["status"]], ["True", "True"]);
        assert_eq!(out.get("capacity"), None);
        let back = patch_after(&healthy(), 19, |status| status["conditions"] = out["conditions"].clone()).unwrap();
        assert_eq!(back["status"]["conditions"][4]["status"], "False");
    }
}

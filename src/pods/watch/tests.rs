//! The watch's logic on simulated time. Events come from a channel, and each pod has its real state machine.

use std::time::Duration;

use futures::channel::mpsc;
use kube::runtime::watcher::Event;
use outrigger_contract::{Error, ErrorKind, Manifest};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use super::*;
use crate::pods::state::PodState;
use crate::pods::table::PodTable;

const NOTHING: [&str; 0] = [];

/// Records what the watch asks for.
struct Recorder {
    table: Mutex<PodTable<Arc<Mutex<PodState>>>>,
    inventory: Mutex<Result<Vec<PodRef>>>,
    calls: Mutex<Vec<String>>,
    /// Whether the node `late` is served, and the news of that.
    late: (Mutex<Served>, Notify),
}

impl PodManager for Arc<Recorder> {
    async fn inventory(&self) -> Result<Vec<PodRef>> {
        self.inventory.lock().clone()
    }

    fn served(&self, node: &str) -> Served {
        match node {
            "node" => Served::Now,
            "late" => *self.late.0.lock(),
            _ => Served::Never,
        }
    }

    async fn newly_ready(&self) -> HashSet<Arc<str>> {
        self.late.1.notified().await;
        ["late".into()].into()
    }

    fn contains(&self, uid: &PodUid) -> bool {
        self.table.lock().get(uid).is_some()
    }

    fn uids(&self) -> Vec<PodUid> {
        self.table.lock().uids()
    }

    async fn add(&self, pod: NewPod, in_backend: InBackend) {
        let id = pod.update.manifest.id().clone();
        let verb = if in_backend == InBackend::Yes { "adopt" } else { "add" };
        self.calls.lock().push(format!("{verb} {}", id.uid));
        self.table
            .lock()
            .insert(&id, Arc::new(Mutex::new(PodState::new(pod.update, pod.history, in_backend, Now::at(0)))));
    }

    fn update(&self, update: PodUpdate, source: UpdateSource) {
        let uid = update.manifest.id().uid.clone();
        self.calls.lock().push(format!("update {uid} from {source:?}"));
        self.table.lock().get(&uid).unwrap().lock().handle_update(update, source, Now::at(0));
    }

    fn mark_gone(&self, uid: &PodUid) {
        let mut table = self.table.lock();
        let Some(pod) = table.get(uid).cloned() else { return };
        self.calls.lock().push(format!("gone {uid}"));
        pod.lock().handle_deletion(DeletionStage::Gone, Now::at(0));
        let id = pod.lock().manifest().id().clone();
        table.release_name(&id, &pod);
    }

    fn mark_synced(&self) {
        self.calls.lock().push("synced".into());
    }

    fn remove_orphan(&self, pod: PodRef) {
        self.calls.lock().push(format!("orphan {}", pod.uid));
    }
}

struct Watch {
    pods: Arc<Recorder>,
    events: mpsc::UnboundedSender<Result<Event<WatchedPod>, &'static str>>,
    readiness: Readiness,
    task: JoinHandle<Result<()>>,
}

impl Watch {
    fn start(inventory: Result<Vec<PodRef>>) -> Self {
        let pods = Arc::new(Recorder {
            table: Mutex::default(),
            inventory: Mutex::new(inventory),
            calls: Mutex::default(),
            late: (Mutex::new(Served::Later), Notify::new()),
        });
        let scope = Scope { name: "node".into(), namespace: Some("ns".into()), extension_conditions: Vec::new() };
        let ((events, stream), readiness) = (mpsc::unbounded(), Readiness::default());
        let task = tokio::spawn(Reconciler::new(pods.clone(), scope, &readiness).run(stream));
        Self { pods, events, readiness, task }
    }

    /// A watch that has taken in its first list.
    async fn synced(pods: &[Value]) -> Self {
        let watch = Self::start(Ok(Vec::new()));
        watch.list(pods);
        assert_eq!(watch.calls().await.last().unwrap(), "synced");
        watch
    }

    fn send(&self, event: fn(WatchedPod) -> Event<WatchedPod>, pod: &Value) {
        self.events.unbounded_send(Ok(event(serde_json::from_value(pod.clone()).unwrap()))).unwrap();
    }

    fn begin_list(&self, pods: &[Value]) {
        self.events.unbounded_send(Ok(Event::Init)).unwrap();
        pods.iter().for_each(|pod| self.send(Event::InitApply, pod));
    }

    fn end_list(&self) {
        self.events.unbounded_send(Ok(Event::InitDone)).unwrap();
    }

    fn list(&self, pods: &[Value]) {
        self.begin_list(pods);
        self.end_list();
    }

    fn fail(&self) {
        self.events.unbounded_send(Err("connection refused")).unwrap();
    }

    fn set_inventory(&self, inventory: Result<Vec<PodRef>>) {
        *self.pods.inventory.lock() = inventory;
    }

    /// Lets ten simulated minutes pass, which outlasts any back-off, and returns the calls since the last time.
    async fn calls(&self) -> Vec<String> {
        tokio::time::sleep(Duration::from_secs(600)).await;
        std::mem::take(&mut self.pods.calls.lock())
    }

    /// In seconds from now.
    fn stop_by(&self, uid: &str) -> Option<i64> {
        self.pods
            .table
            .lock()
            .get(&PodUid::new(uid).unwrap())
            .unwrap()
            .lock()
            .stop_by()
            .map(|at| Now::at(0).wall_of(at).as_second())
    }

    fn uid_of(&self, name: &str) -> Option<String> {
        Some(self.pods.table.lock().get_by_name("ns", name)?.lock().manifest().id().uid.to_string())
    }
}

/// A pod whose name is its UID.
fn pod(uid: &str) -> Value {
    json!({
        "metadata": {"uid": uid, "name": uid, "namespace": "ns", "resourceVersion": "1"},
        "spec": {"nodeName": "node", "containers": [{"name": "main"}]},
    })
}

fn with_metadata(mut pod: Value, key: &str, value: &str) -> Value {
    pod["metadata"][key] = value.into();
    pod
}

fn inventory(pods: &[Value]) -> Result<Vec<PodRef>> {
    pods.iter().map(|pod| Ok(Manifest::new(serde_json::from_value(pod.clone()).unwrap())?.id().clone())).collect()
}

#[tokio::test(start_paused = true)]
async fn nothing_is_removed_or_added_until_the_inventory_succeeds() {
    let watch = Watch::start(Err(Error::retry("away")));
    watch.list(&[pod("a")]);
    assert_eq!(watch.calls().await, NOTHING);
    assert_eq!(watch.readiness.waiting_for(), ["the backend's inventory", "the list of pods"]);
    watch.set_inventory(inventory(&[pod("a"), pod("b")]));
    assert_eq!(watch.calls().await, ["adopt a", "synced", "orphan b"]);
    assert_eq!(watch.readiness.waiting_for(), NOTHING);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_removed_or_added_until_a_list_is_complete() {
    let watch = Watch::start(inventory(&[pod("a"), pod("b"), pod("c")]));
    watch.begin_list(&[pod("c")]);
    watch.fail();
    watch.end_list();
    watch.begin_list(&[pod("a"), pod("b")]);
    assert_eq!(watch.calls().await, NOTHING);
    assert_eq!(watch.readiness.waiting_for(), ["the list of pods"]);
    watch.end_list();
    assert_eq!(watch.calls().await, ["adopt a", "adopt b", "synced", "orphan c"]);
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_rejects_the_node_at_the_start_ends_the_watch() {
    let watch = Watch::start(Err(Error::rejected("another node's")));
    watch.list(&[pod("a")]);
    assert_eq!(watch.calls().await, NOTHING);
    assert_eq!(watch.task.await.unwrap().unwrap_err().kind(), ErrorKind::Rejected);
}

#[tokio::test(start_paused = true)]
async fn pods_of_other_nodes_and_namespaces_are_left_alone() {
    let watch = Watch::start(inventory(&[with_metadata(pod("a"), "namespace", "other")]));
    let mut elsewhere = pod("b");
    elsewhere["spec"]["nodeName"] = "other".into();
    watch.list(std::slice::from_ref(&elsewhere));
    watch.send(Event::Apply, &elsewhere);
    assert_eq!(watch.calls().await, ["synced"]);
}

#[tokio::test(start_paused = true)]
async fn started_pods_are_admitted_first_and_then_the_oldest() {
    let created =
        |uid, second: u8| with_metadata(pod(uid), "creationTimestamp", &format!("2026-01-01T00:00:0{second}Z"));
    let mut ran = created("ran", 4);
    let main = json!({"name": "main", "state": {"running": {}}});
    ran["status"] = json!({"startTime": "2026-01-01T00:00:04Z", "containerStatuses": [main]});
    let watch = Watch::start(inventory(&[pod("kept")]));
    watch.list(&[created("young", 2), ran, created("old", 1), created("kept", 3)]);
    assert_eq!(watch.calls().await, ["adopt kept", "add ran", "add old", "add young", "synced"]);
}

#[tokio::test(start_paused = true)]
async fn watch_events_add_update_and_stop_a_pod() {
    let watch = Watch::synced(&[]).await;
    watch.send(Event::Apply, &pod("a"));
    watch.send(Event::Apply, &pod("a"));
    assert_eq!(watch.calls().await, ["add a", "update a from Watch"]);
    assert_eq!(watch.stop_by("a"), None);
    watch.send(Event::Delete, &pod("a"));
    assert_eq!(watch.calls().await, ["gone a"]);
    assert_eq!(watch.stop_by("a"), Some(0));
}

#[tokio::test(start_paused = true)]
async fn a_relist_finds_the_deletions_that_were_missed_during_an_outage() {
    let watch = Watch::synced(&[pod("kept"), pod("forced"), pod("graceful")]).await;
    watch.fail();
    assert_eq!(watch.calls().await, NOTHING);
    let mut graceful = with_metadata(pod("graceful"), "deletionTimestamp", "1970-01-01T00:00:30Z");
    graceful["metadata"]["deletionGracePeriodSeconds"] = 30.into();
    watch.list(&[pod("new"), pod("kept"), graceful]);
    assert_eq!(watch.calls().await, ["update kept from List", "update graceful from List", "gone forced", "add new"]);
    let deadlines = ["kept", "forced", "graceful"].map(|uid| watch.stop_by(uid));
    assert_eq!(deadlines, [None, Some(0), Some(30)]);
}

#[tokio::test(start_paused = true)]
async fn a_relist_that_is_cut_short_stops_no_pod_and_counts_for_nothing_in_the_next() {
    let watch = Watch::synced(&[pod("a"), pod("b")]).await;
    watch.set_inventory(inventory(&[pod("c")]));
    watch.begin_list(&[pod("a"), pod("brief")]);
    watch.fail();
    assert_eq!(watch.calls().await, ["update a from List"]);
    watch.list(&[pod("b")]);
    assert_eq!(watch.calls().await, ["update b from List", "gone a", "orphan c"]);
}

#[tokio::test(start_paused = true)]
async fn after_a_relist_the_watch_goes_on_while_the_inventory_fails() {
    for failure in [Error::retry("away"), Error::rejected("confused")] {
        let watch = Watch::synced(&[]).await;
        watch.set_inventory(Err(failure));
        watch.list(&[]);
        watch.send(Event::Apply, &pod("new"));
        assert_eq!(watch.calls().await, ["add new"]);
        watch.set_inventory(inventory(&[pod("new"), pod("stray")]));
        assert_eq!(watch.calls().await, ["orphan stray"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_name_that_was_reused_during_an_outage_is_another_pod() {
    let [old, new] = ["old", "new"].map(|uid| with_metadata(pod(uid), "name", "web"));
    let watch = Watch::synced(std::slice::from_ref(&old)).await;
    watch.fail();
    watch.list(&[new]);
    assert_eq!(watch.calls().await, ["gone old", "add new"]);
    watch.send(Event::Delete, &old);
    assert_eq!(watch.calls().await, ["gone old"]);
    assert_eq!((watch.stop_by("old"), watch.stop_by("new")), (Some(0), None));
    assert_eq!(watch.uid_of("web").as_deref(), Some("new"));
}

#[tokio::test(start_paused = true)]
async fn a_name_that_was_reused_while_the_node_was_down_leaves_an_orphan() {
    let [old, new] = ["old", "new"].map(|uid| with_metadata(pod(uid), "name", "web"));
    let watch = Watch::start(inventory(&[old]));
    watch.list(&[new]);
    assert_eq!(watch.calls().await, ["add new", "synced", "orphan old"]);
}

fn on_late(uid: &str) -> Value {
    let mut pod = pod(uid);
    pod["spec"]["nodeName"] = "late".into();
    pod
}

#[tokio::test(start_paused = true)]
async fn pods_wait_for_their_node_and_then_come_once_in_order() {
    let watch = Watch::synced(&[on_late("unlisted")]).await;
    let at = |uid, version| with_metadata(on_late(uid), "resourceVersion", version);
    watch.list(&[at("b", "3"), at("deleted", "4")]);
    watch.send(Event::Apply, &at("a", "2"));
    watch.send(Event::Apply, &at("b", "5"));
    watch.send(Event::Delete, &on_late("deleted"));
    assert_eq!(watch.calls().await, NOTHING);
    *watch.pods.late.0.lock() = Served::Now;
    watch.send(Event::Apply, &at("c", "6"));
    assert_eq!(watch.calls().await, ["add a", "add b", "add c"]);
    watch.pods.late.1.notify_one();
    assert_eq!(watch.calls().await, NOTHING);
}

#[tokio::test(start_paused = true)]
async fn a_node_that_becomes_ready_during_a_list_gets_each_pod_once() {
    let watch = Watch::synced(&[on_late("a")]).await;
    watch.begin_list(&[on_late("a")]);
    assert_eq!(watch.calls().await, NOTHING);
    *watch.pods.late.0.lock() = Served::Now;
    watch.pods.late.1.notify_one();
    assert_eq!(watch.calls().await, NOTHING);
    watch.end_list();
    assert_eq!(watch.calls().await, ["add a"]);
}

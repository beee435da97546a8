//! The nodes' heartbeats.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::{Notify, Semaphore, watch};
use tokio::time::{sleep, timeout};

use super::adoption::Tenure;
use super::{NodeHandle, NodeSnapshot};
use crate::client;
use crate::client::retry::Backoff;
use crate::telemetry::metrics::Metrics;

/// As a kubelet's. A Lease is renewed four times in its duration.
pub(crate) const DEFAULT_DURATION: Duration = Duration::from_secs(40);
const GATE_TIMEOUT: Duration = Duration::from_secs(10);
/// Renewals are never closer together than this, however many writers suspect an outage.
const MIN_PERIOD: Duration = Duration::from_secs(1);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(7);
/// Renewals in flight, each on a connection of its own. Pods' writes have a limit of their own.
const IN_FLIGHT: usize = 64;

/// Holds pods' status writes during an outage, so that the lease is renewed first when the API server is back.
#[derive(Clone, Default)]
pub(crate) struct LeaseGate {
    outage: watch::Sender<bool>,
    renew_now: Arc<Notify>,
}

impl LeaseGate {
    /// Waits, for some seconds at most, while the lease cannot reach the API server.
    pub(crate) async fn wait_for_renewal(&self) {
        if *self.outage.borrow() {
            let _ =
                timeout(GATE_TIMEOUT, async { self.outage.subscribe().wait_for(|outage| !outage).await.is_ok() }).await;
        }
    }

    /// Asks for an early renewal, which tells whether the API server is down.
    pub(crate) fn suspect_outage(&self) {
        self.renew_now.notify_one();
    }
}

/// Renews the leases of all nodes of the process.
pub(super) struct Leases {
    pub(super) api: Api<Lease>,
    pub(super) duration: Duration,
    gate: LeaseGate,
    metrics: Arc<Metrics>,
    permits: Semaphore,
    /// How many cannot be renewed. An outage is logged once, not once a node.
    failing: AtomicUsize,
}

/// Counts a Lease as failing for as long as it lives.
struct Failing<'a>(&'a AtomicUsize);

impl Drop for Failing<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Leases {
    pub(super) fn new(client: Client, gate: LeaseGate, duration: Duration, metrics: Arc<Metrics>) -> Arc<Self> {
        let (api, permits) = (Api::namespaced(client, "kube-node-lease"), Semaphore::new(IN_FLIGHT));
        Arc::new(Self { api, duration, gate, metrics, permits, failing: AtomicUsize::new(0) })
    }

    /// Returns only if there is a `tenure`, which has just begun, and it is lost.
    pub(super) async fn renew(&self, node: &NodeHandle, mut tenure: Option<Tenure>) {
        if tenure.is_some() {
            let uid = node.snapshot().uid().to_owned();
            self.pause(node, &uid, 1.0).await;
        }
        // Nodes that start or recover together spread over the whole period.
        let (mut is_staggered, mut failing) = (tenure.is_some(), None);
        loop {
            let uid = node.snapshot().uid().to_owned();
            match Box::pin(self.try_once(node.snapshot(), tenure.as_mut())).await {
                Ok(true) => {}
                Ok(false) => return,
                Err(message) => {
                    let (_, backoff) = &mut **failing.get_or_insert_with(|| {
                        if self.failing.fetch_add(1, Ordering::Relaxed) == 0 {
                            tracing::warn!("cannot renew the lease of node {}; pods run on: {message}", node.name);
                        }
                        Box::new((
                            Failing(&self.failing),
                            Backoff::new(Duration::from_millis(200), Duration::from_secs(2)),
                        ))
                    });
                    is_staggered = false;
                    backoff.pause().await;
                    continue;
                }
            }
            if failing.take().is_some() && self.failing.load(Ordering::Relaxed) == 0 {
                tracing::info!("the lease of node {} is renewed again", node.name);
            }
            self.pause(node, &uid, if std::mem::replace(&mut is_staggered, true) { 0.04 } else { 1.0 }).await;
        }
    }

    /// Until the next renewal. `jitter` is the share of the period by which that may be early.
    async fn pause(&self, node: &NodeHandle, uid: &str, jitter: f32) {
        let mut versions: watch::Receiver<NodeSnapshot> = node.snapshot.subscribe();
        sleep(MIN_PERIOD).await;
        tokio::select! {
            () = sleep((self.duration / 4).saturating_sub(MIN_PERIOD).mul_f32(1.0 - jitter * fastrand::f32())) => {}
            () = self.gate.renew_now.notified() => {}
            // The garbage collector deletes the lease of a Node that was deleted.
            Ok(()) = async { versions.wait_for(|snapshot| snapshot.uid() != uid).await.map(drop) } => {}
        }
    }

    async fn try_once(&self, node: NodeSnapshot, tenure: Option<&mut Tenure>) -> Result<bool, String> {
        let _permit = self.permits.acquire().await;
        let renew = async {
            if let Some(tenure) = tenure {
                return tenure.renew(&node).await;
            }
            let lease = || manifest(&node, &node.0.name_any(), self.duration);
            match write(&self.api, lease(), true).await {
                Err(error) if client::status_code(&error) == Some(404) => write(&self.api, lease(), false).await,
                outcome => outcome,
            }
            .map(|_| true)
        };
        let outcome = match timeout(REQUEST_TIMEOUT, Box::pin(renew)).await {
            Ok(outcome) => outcome.map_err(|error| (client::is_outage(&error), client::explain(&error))),
            Err(_) => Err((true, "the API server did not answer in time".into())),
        };
        self.gate.outage.send_replace(matches!(outcome, Err((true, _))));
        outcome.map_err(|(_, message)| message).inspect_err(|_| self.metrics.count_error("lease"))
    }
}

/// The Node's Lease, renewed now.
pub(super) fn manifest(node: &NodeSnapshot, holder: &str, duration: Duration) -> Value {
    let name = &node.0.metadata.name;
    json!({
        "metadata": {"name": name, "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": name, "uid": node.uid()}]},
        "spec": {"holderIdentity": holder, "leaseDurationSeconds": duration.as_secs(), "renewTime": MicroTime(Timestamp::now())},
    })
}

/// Patches a Lease that `exists`, and else creates it.
pub(super) async fn write(api: &Api<Lease>, lease: Value, exists: bool) -> kube::Result<Lease> {
    if exists {
        let name = lease["metadata"]["name"].as_str().unwrap_or_default();
        return api.patch(name, &PatchParams::default(), &Patch::Merge(&lease)).await;
    }
    api.create(&PostParams::default(), &serde_json::from_value(lease).map_err(kube::Error::SerdeError)?).await
}

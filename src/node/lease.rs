//! The nodes' heartbeats.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client};
use serde_json::json;
use tokio::sync::{Notify, Semaphore, watch};
use tokio::time::{sleep, timeout};

use super::NodeSnapshot;
use crate::client;
use crate::client::retry::Backoff;
use crate::telemetry::metrics::Metrics;

const DURATION_SECONDS: i32 = 40;
const PERIOD: Duration = Duration::from_secs(10);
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
    /// Waits, for one period at most, while the lease cannot reach the API server.
    pub(crate) async fn wait_for_renewal(&self) {
        if *self.outage.borrow() {
            let _ = timeout(PERIOD, async { self.outage.subscribe().wait_for(|outage| !outage).await.is_ok() }).await;
        }
    }

    /// Asks for an early renewal, which tells whether the API server is down.
    pub(crate) fn suspect_outage(&self) {
        self.renew_now.notify_one();
    }
}

/// Renews the leases of all nodes of the process.
pub(super) struct Leases {
    api: Api<Lease>,
    gate: LeaseGate,
    metrics: Arc<Metrics>,
    permits: Semaphore,
    /// How many cannot be renewed. An outage is logged once, not once a node.
    failing: AtomicUsize,
}

impl Leases {
    pub(super) fn new(client: Client, gate: LeaseGate, metrics: Arc<Metrics>) -> Arc<Self> {
        let api = Api::namespaced(client, "kube-node-lease");
        Arc::new(Self { api, gate, metrics, permits: Semaphore::new(IN_FLIGHT), failing: AtomicUsize::new(0) })
    }

    pub(super) async fn renew_forever(self: Arc<Self>, name: Arc<str>, mut node: watch::Receiver<Arc<NodeSnapshot>>) {
        let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(2));
        let mut is_failing = false;
        let mut is_staggered = false;
        loop {
            let uid = node.borrow().uid.clone();
            let failure = Box::pin(self.try_once(&name, &uid)).await.err();
            let was_failing = std::mem::replace(&mut is_failing, failure.is_some());
            if let Some(message) = failure {
                if !was_failing && self.failing.fetch_add(1, Ordering::Relaxed) == 0 {
                    tracing::warn!("cannot renew the lease of node {name}; pods run on: {message}");
                }
                is_staggered = false;
                backoff.pause().await;
                continue;
            }
            if was_failing {
                backoff.reset();
                if self.failing.fetch_sub(1, Ordering::Relaxed) == 1 {
                    tracing::info!("the lease of node {name} is renewed again");
                }
            }
            // Nodes that start or recover together spread over the whole period.
            let jitter = if std::mem::replace(&mut is_staggered, true) { 0.04 } else { 1.0 };
            sleep(MIN_PERIOD).await;
            tokio::select! {
                () = sleep((PERIOD - MIN_PERIOD).mul_f32(1.0 - jitter * fastrand::f32())) => {}
                () = self.gate.renew_now.notified() => {}
                // The garbage collector deletes the lease of a Node that was deleted.
                Ok(()) = async { node.wait_for(|snapshot| snapshot.uid != uid).await.map(drop) } => {}
            }
        }
    }

    async fn try_once(&self, name: &str, node_uid: &str) -> Result<(), String> {
        let _permit = self.permits.acquire().await;
        let outcome = match timeout(REQUEST_TIMEOUT, renew(&self.api, name, node_uid)).await {
            Ok(outcome) => outcome.map_err(|error| (client::is_outage(&error), client::explain(&error))),
            Err(_) => Err((true, "the API server did not answer in time".into())),
        };
        self.gate.outage.send_replace(matches!(outcome, Err((true, _))));
        outcome.map_err(|(_, message)| message).inspect_err(|_| self.metrics.count_error("lease"))
    }
}

async fn renew(api: &Api<Lease>, name: &str, node_uid: &str) -> kube::Result<()> {
    let lease = json!({
        "metadata": {"name": name, "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": name, "uid": node_uid}]},
        "spec": {"holderIdentity": name, "leaseDurationSeconds": DURATION_SECONDS, "renewTime": MicroTime(Timestamp::now())},
    });
    match api.patch(name, &PatchParams::default(), &Patch::Merge(&lease)).await {
        Err(error) if client::status_code(&error) == Some(404) => {
            let lease = serde_json::from_value(lease).map_err(kube::Error::SerdeError)?;
            api.create(&PostParams::default(), &lease).await.map(drop)
        }
        outcome => outcome.map(drop),
    }
}

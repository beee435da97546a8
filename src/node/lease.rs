//! The node's heartbeat.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client};
use serde_json::json;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::NodeView;
use crate::cluster;
use crate::metrics::Metrics;
use crate::retry::Backoff;

const DURATION_SECONDS: i32 = 40;
const PERIOD: Duration = Duration::from_secs(10);
/// Renewals are never closer together than this, however many writers suspect an outage.
const SHORTEST_PERIOD: Duration = Duration::from_secs(1);
const REQUEST_LIMIT: Duration = Duration::from_secs(7);

/// Lets the lease be the first request to reach an API server that comes back.
#[derive(Clone, Default)]
pub(crate) struct LeaseGate {
    outage: watch::Sender<bool>,
    suspicion: Arc<Notify>,
}

impl LeaseGate {
    /// Waits, for one period at most, while the lease cannot reach the API server.
    pub(crate) async fn goes_first(&self) {
        if *self.outage.borrow() {
            let _ = timeout(PERIOD, async { self.outage.subscribe().wait_for(|outage| !outage).await.is_ok() }).await;
        }
    }

    pub(crate) fn suspect_outage(&self) {
        self.suspicion.notify_one();
    }
}

pub(super) async fn renew_forever(
    client: Client,
    name: String,
    mut node: watch::Receiver<Arc<NodeView>>,
    gate: LeaseGate,
    metrics: Arc<Metrics>,
) {
    let api: Api<Lease> = Api::namespaced(client, "kube-node-lease");
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(2));
    let mut is_failing = false;
    loop {
        let uid = node.borrow().uid.clone();
        let failure = match timeout(REQUEST_LIMIT, renew(&api, &name, &uid)).await {
            Ok(outcome) => outcome.err().map(|error| (cluster::is_outage(&error), cluster::explain(&error))),
            Err(_) => Some((true, "the API server did not answer in time".into())),
        };
        gate.outage.send_replace(failure.as_ref().is_some_and(|(is_outage, _)| *is_outage));
        let was_failing = std::mem::replace(&mut is_failing, failure.is_some());
        if let Some((_, message)) = failure {
            metrics.count_error("lease");
            if !was_failing {
                tracing::warn!("cannot renew the lease of node {name}; pods run on: {message}");
            }
            backoff.pause().await;
            continue;
        }
        if was_failing {
            tracing::info!("the lease of node {name} is renewed again");
            backoff.reset();
        }
        sleep(SHORTEST_PERIOD).await;
        tokio::select! {
            () = sleep((PERIOD - SHORTEST_PERIOD).mul_f32(1.0 - 0.04 * fastrand::f32())) => {}
            () = gate.suspicion.notified() => {}
            // The garbage collector deletes the lease of a Node that was deleted.
            Ok(()) = async { node.wait_for(|view| view.uid != uid).await.map(drop) } => {}
        }
    }
}

async fn renew(api: &Api<Lease>, name: &str, node_uid: &str) -> kube::Result<()> {
    let lease = json!({
        "metadata": {"name": name, "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": name, "uid": node_uid}]},
        "spec": {"holderIdentity": name, "leaseDurationSeconds": DURATION_SECONDS, "renewTime": MicroTime(Timestamp::now())},
    });
    match api.patch(name, &PatchParams::default(), &Patch::Merge(&lease)).await {
        Err(error) if cluster::code(&error) == Some(404) => {
            let lease = serde_json::from_value(lease).map_err(kube::Error::SerdeError)?;
            api.create(&PostParams::default(), &lease).await.map(drop)
        }
        outcome => outcome.map(drop),
    }
}

//! Takes and keeps the Lease of an adopted Node. Each write names the version that it has seen.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, ResourceExt};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep};

use super::heartbeat::{FAKE, Heartbeat, Silence, is_real, ready_condition};
use crate::client;
use crate::client::retry::Backoff;
use crate::node::NodeSnapshot;
use crate::node::lease::{Leases, manifest, write};
use crate::node::reconciler::WatchedNode;

/// It repeats `renewTime`. A kubelet that comes back changes only that, and leaves `holderIdentity` as it finds it.
const RENEWED: &str = "outrigger/renewed.v1";
/// Apart from the renewals, which a burst of new Nodes must not delay.
const IN_FLIGHT: usize = 8;
const PAUSE_FOR_REAL: Duration = Duration::from_secs(30);

/// This process. Of two with one fleet name, the one that started later takes the Leases, so a restart waits for none.
pub(super) struct Holder {
    api: Api<Lease>,
    duration: Duration,
    prefix: String,
    started: i64,
    permits: Semaphore,
}

/// A Lease that was this process's when it was last written.
pub(in crate::node) struct Tenure {
    holder: Arc<Holder>,
    version: Option<String>,
}

enum Attempt {
    Acquired(Option<String>),
    HeldFor(Duration),
    Real,
}

impl Holder {
    pub(super) fn new(fleet: &str, leases: &Leases) -> Self {
        let (prefix, started) = (format!("outrigger/{fleet}/"), Timestamp::now().as_microsecond());
        Self { api: leases.api.clone(), duration: leases.duration, prefix, started, permits: Semaphore::new(IN_FLIGHT) }
    }

    /// Whether the last renewal is by this process, or by an earlier one of its name.
    fn may_keep(&self, lease: &Lease) -> bool {
        let is_own = || {
            let spec = lease.spec.as_ref()?;
            let started: i64 = spec.holder_identity.as_ref()?.strip_prefix(&self.prefix)?.parse().ok()?;
            let renewed: Timestamp = lease.annotations().get(RENEWED)?.parse().ok()?;
            Some(started <= self.started && renewed == spec.renew_time.as_ref()?.0)
        };
        is_own() == Some(true)
    }

    /// Creates the Lease if there is no `version` to replace. Returns its new version.
    async fn write(&self, node: &NodeSnapshot, version: Option<&str>) -> kube::Result<Option<String>> {
        let mut lease = manifest(node, &format!("{}{}", self.prefix, self.started), self.duration);
        lease["metadata"]["annotations"][RENEWED] = lease["spec"]["renewTime"].clone();
        lease["metadata"]["resourceVersion"] = version.into();
        Ok(write(&self.api, lease, version.is_some()).await?.metadata.resource_version)
    }

    /// Waits until no other program is at work on the Node. Returns its latest version too.
    pub(super) async fn acquire(
        self: &Arc<Self>,
        versions: &watch::Receiver<WatchedNode>,
    ) -> Option<(Tenure, NodeSnapshot)> {
        let (mut silence, mut backoff, mut has_tried, mut said) =
            (Silence::default(), Backoff::api(), false, String::new());
        loop {
            let permit = self.permits.acquire().await;
            let node = versions.borrow().node()?;
            // A Node that nobody has reported on has no Lease, which saves a read.
            let may_have_lease = std::mem::replace(&mut has_tried, true) || ready_condition(&node.0).is_some();
            let attempt = client::with_deadline(Box::pin(self.try_acquire(&node, may_have_lease, &mut silence))).await;
            drop(permit);
            let (pause, cause) = match attempt {
                Ok(Attempt::Acquired(version)) => return Some((Tenure { holder: self.clone(), version }, node)),
                Ok(Attempt::HeldFor(time)) => (time, Some("another program holds it".to_owned())),
                Ok(Attempt::Real) => {
                    let cause = format!("it is a kubelet's; if that is gone for good, annotate it with {FAKE}=fake");
                    (PAUSE_FOR_REAL, Some(cause))
                }
                Err(error) => {
                    // A holder cannot renew during an outage either.
                    silence = Silence::default();
                    let is_passing = client::is_outage(&error) || client::status_code(&error) == Some(409);
                    (backoff.next(), (!is_passing).then(|| client::explain(&error)))
                }
            };
            if let Some(cause) = cause.filter(|cause| *cause != said) {
                tracing::warn!("node {} is not adopted for now: {cause}", node.0.name_any());
                said = cause;
            }
            drop(node);
            sleep(pause).await;
        }
    }

    async fn try_acquire(
        &self,
        node: &NodeSnapshot,
        may_have_lease: bool,
        silence: &mut Silence,
    ) -> kube::Result<Attempt> {
        let lease = if may_have_lease { self.api.get_opt(&node.0.name_any()).await? } else { None };
        let other = match &lease {
            Some(lease) if self.may_keep(lease) => None,
            Some(lease) if is_real(&node.0, lease) => return Ok(Attempt::Real),
            lease => lease.as_ref().and_then(Heartbeat::of_lease).or_else(|| Heartbeat::of_kubelet(&node.0)),
        };
        if let Some(other) = other {
            let left = silence.time_left(other, Instant::now(), Timestamp::now());
            if !left.is_zero() {
                // Often enough to notice an outage of the API server.
                return Ok(Attempt::HeldFor(left.min(other.duration / 8)));
            }
        }
        let version = lease.and_then(|lease| lease.metadata.resource_version);
        self.write(node, version.as_deref()).await.map(Attempt::Acquired)
    }
}

impl Tenure {
    /// Returns false if another program has taken the Lease.
    pub(in crate::node) async fn renew(&mut self, node: &NodeSnapshot) -> kube::Result<bool> {
        self.version = match self.holder.write(node, self.version.as_deref()).await {
            Err(error) if matches!(client::status_code(&error), Some(404 | 409)) => {
                let lease = self.holder.api.get_opt(&node.0.name_any()).await?;
                if lease.as_ref().is_some_and(|lease| !self.holder.may_keep(lease)) {
                    return Ok(false);
                }
                self.holder.write(node, lease.and_then(|lease| lease.metadata.resource_version).as_deref()).await?
            }
            outcome => outcome?,
        };
        Ok(true)
    }
}

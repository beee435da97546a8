//! Removing a pod and its copies from the other cluster.

use std::sync::Arc;
use std::time::Duration;

use kube::api::{DeleteParams, Patch, PatchParams};
use outrigger_contract::{Error, PodUid, Result};
use serde_json::json;
use tokio::time::timeout;

use crate::backend::Shared;
use crate::cluster::unless_absent;
use crate::names::{self, FINALIZER};
use crate::remote_pod::RemotePod;

const KILL_TIMEOUT: Duration = Duration::from_secs(20);
/// An API server gives up on a request after a minute.
const LATE_WRITE_TIME: Duration = Duration::from_secs(70);

impl RemotePod {
    /// Only the finalizers of others can keep it.
    pub(crate) fn is_as_good_as_gone(&self) -> bool {
        self.is_missing || (self.deleted_at.is_some() && self.has_ended() && !self.has_finalizer)
    }
}

impl Shared {
    async fn remove_finalizer(&self, namespace: &str, uid: &PodUid) -> Result<()> {
        let (api, name, options) = (self.cluster.pods(namespace), names::pod(uid), PatchParams::default());
        let patch = Patch::Strategic(json!({"metadata": {"$deleteFromPrimitiveList/finalizers": [FINALIZER]}}));
        unless_absent(self.cluster.call("release the pod", api.patch_metadata(&name, &options, &patch)).await)?;
        Ok(())
    }

    /// Leaves only the ended pod, for its logs, and lets the other cluster delete that.
    pub(crate) async fn release(&self, uid: &PodUid) -> Result<()> {
        match self.pods.get(uid) {
            // It has ended at home alone.
            Some(pod) if !pod.has_ended() => return self.remove(uid, None).await,
            Some(pod) if pod.has_finalizer => self.remove_finalizer(&pod.namespace, uid).await?,
            _ => {}
        }
        self.copies.delete_all(&self.cluster, uid).await
    }

    /// `created_in` is the namespace of a pod that the watch may not have shown yet.
    pub(crate) async fn remove(&self, uid: &PodUid, created_in: Option<&str>) -> Result<()> {
        let mut observed = self.pods.observe(uid);
        let is_current = self.pods.get(uid).is_some_and(|pod| pod.is_watched);
        let namespace = observed.borrow().as_ref().map(|pod| pod.namespace.clone());
        if let Some(namespace) = namespace.as_deref().or(created_in).filter(|_| !is_current) {
            self.pods.refresh(&self.cluster, namespace, uid).await?;
        }
        if let Some(pod) = self.pods.get(uid) {
            if pod.deleted_at.is_none() || !pod.has_ended() {
                // With 0 the object would go while its containers still run.
                let (api, options) = (self.cluster.pods(&pod.namespace), DeleteParams::default().grace_period(1));
                unless_absent(self.cluster.call("delete the pod", api.delete(&names::pod(uid), &options)).await)?;
            }
            if pod.has_finalizer {
                self.remove_finalizer(&pod.namespace, uid).await?;
            }
            let gone =
                async { observed.wait_for(|pod| pod.as_ref().is_none_or(|it| it.is_as_good_as_gone())).await.is_ok() };
            if timeout(KILL_TIMEOUT, gone).await.is_err()
                && self.pods.refresh(&self.cluster, &pod.namespace, uid).await?
            {
                let name = format!("{}/{}", pod.namespace, names::pod(uid));
                return Err(Error::retry(format!("the remote pod {name} has not stopped; its node may be down")));
            }
        }
        drop(observed);
        self.pods.prune(uid);
        self.copies.delete_all(&self.cluster, uid).await
    }

    /// A write that had no answer may take effect after the removal, so that is repeated. Call it before the first.
    pub(crate) fn remove_late_writes(self: &Arc<Self>, uid: &PodUid, namespace: &str) {
        let (shared, uid, namespace, copies) = (self.clone(), uid.clone(), namespace.to_owned(), self.copies.of(uid));
        let mut observed = self.pods.observe(&uid);
        tokio::spawn(async move {
            let is_wanted =
                |pod: &Option<Arc<RemotePod>>| pod.as_ref().is_some_and(|it| !it.is_missing && it.deleted_at.is_none());
            let remove = async || {
                copies.iter().for_each(|copies| shared.copies.restore(copies.clone()));
                // What is left is found when the node next lists its pods.
                shared.remove(&uid, Some(&namespace)).await.unwrap_or_else(|error| tracing::warn!("{error}"));
            };
            let end = tokio::time::Instant::now() + LATE_WRITE_TIME;
            while tokio::time::timeout_at(end, async { observed.wait_for(is_wanted).await.is_ok() }).await.is_ok() {
                remove().await;
                if tokio::time::timeout_at(end, observed.changed()).await.is_err() {
                    break;
                }
            }
            drop(observed);
            remove().await;
        });
    }
}

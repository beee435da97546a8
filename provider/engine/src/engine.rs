//! The adapter from a [`Runtime`] to a [`Provider`].

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use outrigger_contract::{
    Access, AttemptId, Backend, Connection, DesiredPod, DiskUsage, ErrorKind, LogBatches, LogRequest, Manifest,
    NodeIdentity, NodeProfile, PodRef, PodUid, Process, Provider, Result, Runtime, Streams, Support, UsageReport,
};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::backoff::Backoff;
use crate::guard::{catch_panic, until_answered, within};
use crate::pod_task::{Call, PodHandle, SharedRuntime};
use crate::support::support_of;

/// How long a removal waits for a `sandbox` or `start` call in flight, before it goes ahead beside it.
const CALL_IN_FLIGHT_TIMEOUT: Duration = Duration::from_secs(10);
/// Deleting a large `emptyDir` is slow. The caller repeats a removal that has timed out.
const REMOVE_TIMEOUT: Duration = Duration::from_secs(300);

/// Runs whole pods on a [`Runtime`], as a kubelet does: init containers, sidecars, restarts, probes, hooks, variables,
/// volumes and graceful stops.
///
/// Each pod is a task on the tokio runtime that `apply` was called on. Dropping the engine ends those tasks and leaves
/// the containers running, for another engine to adopt.
///
/// A panic in the runtime is shown on the pod and retried, and so is a call that does not return. A pod that is over a
/// limit on local storage is evicted, if the runtime has [`Access::disk_usage`].
pub struct Engine<R> {
    runtime: Arc<SharedRuntime<R>>,
    /// A finished pod stays until it is removed, so that it never runs again.
    pods: Mutex<HashMap<PodUid, Arc<PodHandle>>>,
}

impl<R: Runtime> Engine<R> {
    /// An engine with no pods yet.
    pub fn new(runtime: R) -> Self {
        Self { runtime: Arc::new(SharedRuntime::new(runtime)), pods: Mutex::default() }
    }
}

impl<R> Drop for Engine<R> {
    fn drop(&mut self) {
        self.pods.get_mut().values().for_each(|pod| pod.shut_down());
    }
}

#[async_trait]
impl<R: Runtime> Provider for Engine<R> {
    async fn apply(&self, pod: DesiredPod) -> Result<()> {
        match self.pods.lock().entry(pod.manifest.id().uid.clone()) {
            Entry::Occupied(known) => known.get().send_update(pod.manifest, pod.stop),
            Entry::Vacant(new) => drop(new.insert(PodHandle::spawn(self.runtime.clone(), pod))),
        }
        Ok(())
    }
}

#[async_trait]
impl<R: Runtime> Backend for Engine<R> {
    fn name(&self) -> &str {
        self.runtime.name()
    }

    fn support(&self) -> Support {
        support_of(&**self.runtime)
    }

    fn is_simulated(&self) -> bool {
        self.runtime.is_simulated()
    }

    fn is_linux_only(&self) -> bool {
        self.runtime.is_linux_only()
    }

    async fn recover(&self, node: &NodeIdentity) -> Result<Vec<PodRef>> {
        catch_panic("recover", || self.runtime.recover(node)).await
    }

    async fn remove(&self, uid: &PodUid) -> Result<()> {
        let pod = self.pods.lock().get(uid).cloned();
        let remove = || within("remove", REMOVE_TIMEOUT, || self.runtime.remove(uid));
        let Some(pod) = pod else { return remove().await };
        pod.shut_down();
        let has_call_in_flight = timeout(CALL_IN_FLIGHT_TIMEOUT, pod.ended()).await.is_err();
        pod.warn_if_slow(Call::new("remove"), remove()).await?;
        self.pods.lock().remove(uid);
        if has_call_in_flight {
            tokio::spawn(remove_again(self.runtime.clone(), uid.clone(), pod));
        }
        Ok(())
    }

    async fn profile(&self) -> Result<NodeProfile> {
        catch_panic("profile", || self.runtime.profile()).await
    }

    async fn reclaim_disk(&self) -> Result<()> {
        catch_panic("reclaim_disk", || self.runtime.reclaim_disk()).await
    }

    async fn create_volume(&self, name: &str) -> Result<std::path::PathBuf> {
        catch_panic("create_volume", || self.runtime.create_volume(name)).await
    }

    async fn delete_volume(&self, name: &str) -> Result<()> {
        catch_panic("delete_volume", || self.runtime.delete_volume(name)).await
    }
}

/// Removes what a hung call has made, once it returns. If the process ends first, `recover` lists it for the next one.
async fn remove_again<R: Runtime>(runtime: Arc<SharedRuntime<R>>, uid: PodUid, pod: Arc<PodHandle>) {
    pod.ended().await;
    let mut failures = 0;
    while let Err(error) = until_answered("remove", REMOVE_TIMEOUT, || runtime.remove(&uid)).await
        && error.kind() != ErrorKind::NotFound
    {
        tracing::warn!(k8s.pod.uid = %uid, %error, "cannot remove what a late call has left of a deleted pod");
        sleep(Backoff::RETRY.next(&mut failures)).await;
    }
}

#[async_trait]
impl<R: Runtime> Access for Engine<R> {
    async fn logs(&self, uid: &PodUid, attempt: &AttemptId, request: LogRequest) -> Result<LogBatches> {
        catch_panic("logs", || self.runtime.logs(uid, attempt, request)).await
    }

    async fn exec(&self, uid: &PodUid, attempt: &AttemptId, command: &[String], streams: Streams) -> Result<Process> {
        catch_panic("exec", || self.runtime.exec(uid, attempt, command, streams)).await
    }

    async fn attach(&self, uid: &PodUid, attempt: &AttemptId, streams: Streams) -> Result<Process> {
        catch_panic("attach", || self.runtime.attach(uid, attempt, streams)).await
    }

    async fn dial(&self, uid: &PodUid, host: Option<&str>, port: u16) -> Result<Box<dyn Connection>> {
        catch_panic("dial", || self.runtime.dial(uid, host, port)).await
    }

    async fn usage(&self) -> Result<UsageReport> {
        catch_panic("usage", || self.runtime.usage()).await
    }

    async fn usage_of_node(&self, node: &str, pods: &[Manifest]) -> Result<UsageReport> {
        catch_panic("usage", || self.runtime.usage_of_node(node, pods)).await
    }

    async fn disk_usage(&self, uid: &PodUid) -> Result<DiskUsage> {
        catch_panic("disk_usage", || self.runtime.disk_usage(uid)).await
    }
}

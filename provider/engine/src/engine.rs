//! The adapter from a [`Runtime`] to a [`Provider`].

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use async_trait::async_trait;
use outrigger_contract::{
    Access, AttemptId, Backend, Connection, DesiredPod, DiskUsage, Feature, LogBatches, LogRequest, NodeIdentity,
    NodeProfile, PodRef, PodUid, Process, Provider, Result, Runtime, Streams, Support, UsageReport,
};
use parking_lot::Mutex;

use crate::pod_task::PodHandle;

/// Runs whole pods on a [`Runtime`], as a kubelet does: init containers, sidecars, restarts, probes, hooks, variables,
/// volumes and graceful stops.
///
/// Each pod is a task on the tokio runtime that `apply` was called on. Dropping the engine ends those tasks and leaves
/// the containers running, for another engine to adopt.
pub struct Engine<R> {
    runtime: Arc<R>,
    /// A finished pod stays until it is removed, so that it never runs again.
    pods: Mutex<HashMap<PodUid, Arc<PodHandle>>>,
}

impl<R: Runtime> Engine<R> {
    /// An engine with no pods yet.
    pub fn new(runtime: R) -> Self {
        Self { runtime: Arc::new(runtime), pods: Mutex::default() }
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
        support_of(&*self.runtime)
    }

    fn is_simulated(&self) -> bool {
        self.runtime.is_simulated()
    }

    fn is_linux_only(&self) -> bool {
        self.runtime.is_linux_only()
    }

    async fn recover(&self, node: &NodeIdentity) -> Result<Vec<PodRef>> {
        self.runtime.recover(node).await
    }

    async fn remove(&self, uid: &PodUid) -> Result<()> {
        let pod = self.pods.lock().get(uid).cloned();
        if let Some(pod) = pod {
            pod.shut_down();
            pod.ended().await;
        }
        self.runtime.remove(uid).await?;
        self.pods.lock().remove(uid);
        Ok(())
    }

    async fn profile(&self) -> Result<NodeProfile> {
        self.runtime.profile().await
    }

    async fn create_volume(&self, name: &str) -> Result<std::path::PathBuf> {
        self.runtime.create_volume(name).await
    }

    async fn delete_volume(&self, name: &str) -> Result<()> {
        self.runtime.delete_volume(name).await
    }
}

pub(crate) fn support_of(runtime: &dyn Runtime) -> Support {
    runtime.support().allow(Feature::Lifecycle).allow_if(false, Feature::RestartRules, "use the pod's restartPolicy")
}

#[async_trait]
impl<R: Runtime> Access for Engine<R> {
    async fn logs(&self, uid: &PodUid, attempt: &AttemptId, request: LogRequest) -> Result<LogBatches> {
        self.runtime.logs(uid, attempt, request).await
    }

    async fn exec(&self, uid: &PodUid, attempt: &AttemptId, command: &[String], streams: Streams) -> Result<Process> {
        self.runtime.exec(uid, attempt, command, streams).await
    }

    async fn attach(&self, uid: &PodUid, attempt: &AttemptId, streams: Streams) -> Result<Process> {
        self.runtime.attach(uid, attempt, streams).await
    }

    async fn dial(&self, uid: &PodUid, host: Option<&str>, port: u16) -> Result<Box<dyn Connection>> {
        self.runtime.dial(uid, host, port).await
    }

    async fn usage(&self) -> Result<UsageReport> {
        self.runtime.usage().await
    }

    async fn disk_usage(&self, uid: &PodUid) -> Result<DiskUsage> {
        self.runtime.disk_usage(uid).await
    }
}

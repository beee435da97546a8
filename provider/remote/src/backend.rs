//! The backend's side of the contract.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use outrigger_contract::{
    Access, AttemptId, Backend, Connection, ContainerReport, DesiredPod, Error, Feature, LogBatches, LogRequest,
    NodeIdentity, NodeProfile, PodRef, PodUid, Process, Provider, Reporter, Result, Streams, Support, UsageReport,
};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::cluster::Cluster;
use crate::copies::Copies;
use crate::names::{self, Owner};
use crate::pod_task::PodTask;
use crate::port_forward::PodPorts;
use crate::remote_pod::RemotePod;
use crate::usage::Sampler;
use crate::watch::{Listed, PodCache, watch_events, watch_pods};
use crate::{Settings, capacity, exec, logs};

/// Runs each pod in another cluster.
pub struct Remote {
    pub(crate) shared: Arc<Shared>,
    watches: OnceLock<Watches>,
    sampler: tokio::sync::Mutex<Sampler>,
}

/// What the watches and the pods' tasks have in common.
pub(crate) struct Shared {
    pub(crate) cluster: Cluster,
    /// Home's network, if pods join it.
    pub(crate) network: Option<Arc<dyn outrigger_tunnel::Cluster>>,
    pub(crate) pods: PodCache,
    pub(crate) copies: Copies,
    /// Each pod that ends lets one that was refused try again.
    pub(crate) quota_freed: Notify,
    tasks: Mutex<HashMap<PodUid, Task>>,
}

struct Task {
    pod: Arc<PodTask>,
    /// `None` once its removal has begun.
    running: Option<AbortOnDropHandle<()>>,
}

/// They begin once the node's identity is known.
struct Watches {
    owner: Owner,
    /// Of pods and of events, in each namespace.
    listed: Vec<[Listed; 2]>,
    _tasks: JoinSet<()>,
}

/// All that gives no access to the remote pod's machine. The other cluster's admission has the last word.
pub(crate) fn support() -> Support {
    let passed_on = [
        Feature::Lifecycle,
        Feature::NetworkAdmin,
        Feature::SharedProcesses,
        Feature::UserNamespace,
        Feature::Sysctls,
        Feature::Seccomp,
        Feature::SecurityProfiles,
        Feature::Claims,
        Feature::RuntimeClass,
        Feature::RestartRules,
        Feature::RestartAllContainers,
        Feature::StopSignal,
        Feature::VariableFiles,
        Feature::ImageVolumes,
    ];
    passed_on.into_iter().fold(Support::none(), Support::allow)
}

impl Shared {
    pub(crate) fn reporter_of(&self, uid: &PodUid) -> Option<(PodRef, Arc<dyn Reporter>)> {
        self.tasks.lock().get(uid).map(|task| (task.pod.id.clone(), task.pod.reporter.clone()))
    }
}

impl Remote {
    /// `client` is that of the settings' kubeconfig. With `network`, each pod gets an address at home.
    pub fn new(client: kube::Client, settings: Settings, network: Option<Arc<dyn outrigger_tunnel::Cluster>>) -> Self {
        let (cluster, (pods, copies, quota_freed, tasks)) = (Cluster::new(client, settings), Default::default());
        let shared = Arc::new(Shared { cluster, network, pods, copies, quota_freed, tasks });
        Self { shared, watches: OnceLock::new(), sampler: Default::default() }
    }

    /// The pods of `node`, each with its containers. The node may be running.
    pub async fn list_pods(&self, node: &NodeIdentity) -> Result<Vec<(PodRef, Vec<ContainerReport>)>> {
        let containers = |id: &PodRef| self.pod(&id.uid).map(|pod| pod.status.containers.clone()).unwrap_or_default();
        Ok(self.recover(node).await?.into_iter().map(|id| (id.clone(), containers(&id))).collect())
    }

    fn start_watches(&self, owner: Owner) -> Watches {
        let (mut tasks, mut listed) = (JoinSet::new(), Vec::new());
        for namespace in &self.shared.cluster.namespaces {
            let [pods, events] = [Listed::default(), Listed::default()];
            tasks.spawn(watch_pods(self.shared.clone(), namespace.clone(), owner.selector(), pods.clone()));
            tasks.spawn(watch_events(self.shared.clone(), namespace.clone(), events.clone()));
            listed.push([pods, events]);
        }
        Watches { owner, listed, _tasks: tasks }
    }

    fn owner(&self) -> Result<&Owner> {
        self.watches.get().map(|watches| &watches.owner).ok_or_else(|| Error::retry("the node is still starting"))
    }

    fn pod(&self, uid: &PodUid) -> Result<Arc<RemotePod>> {
        self.shared.pods.get(uid).ok_or_else(|| Error::not_found("the pod is not in the remote cluster"))
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        // Each task holds the map that holds it.
        drop(std::mem::take(&mut *self.shared.tasks.lock()));
    }
}

#[async_trait]
impl Backend for Remote {
    fn name(&self) -> &str {
        "remote"
    }

    fn support(&self) -> Support {
        support()
    }

    async fn recover(&self, node: &NodeIdentity) -> Result<Vec<PodRef>> {
        let (shared, watches) = (&self.shared, self.watches.get_or_init(|| self.start_watches(Owner::of(node))));
        let first_list = async |listed: &Listed| listed.subscribe().wait_for(Option::is_some).await.ok()?.clone();
        for (namespace, [pods, events]) in shared.cluster.namespaces.iter().zip(&watches.listed) {
            first_list(pods).await.transpose()?;
            // Pods run without their events.
            first_list(events).await;
            shared.copies.list(&shared.cluster, &watches.owner, namespace).await?;
        }
        let mut all = shared.copies.pods();
        all.extend(shared.pods.list().iter().filter(|pod| !pod.is_as_good_as_gone()).map(|pod| pod.id.clone()));
        all.extend(shared.tasks.lock().values().map(|task| task.pod.id.clone()));
        Ok(all.into_iter().map(|id| (id.uid.clone(), id)).collect::<HashMap<_, _>>().into_values().collect())
    }

    async fn remove(&self, uid: &PodUid) -> Result<()> {
        let task = self.shared.tasks.lock().get_mut(uid).map(|task| (task.pod.clone(), task.running.take()));
        let Some((task, running)) = task else { return self.shared.remove(uid, None).await };
        if let Some(running) = running {
            running.abort();
            let _ = running.await;
        }
        task.report_missed_end().await?;
        if task.take_unanswered_writes() {
            self.shared.remove_late_writes(uid, &task.namespace);
        }
        self.shared.remove(uid, Some(&task.namespace)).await?;
        drop((task, self.shared.tasks.lock().remove(uid)));
        self.shared.pods.prune(uid);
        Ok(())
    }

    async fn profile(&self) -> Result<NodeProfile> {
        let mut profile = NodeProfile::default();
        profile.capacity = capacity::capacity(&self.shared.cluster).await?;
        profile.architecture = self.shared.cluster.settings.node_selector.get("kubernetes.io/arch").cloned();
        Ok(profile)
    }
}

#[async_trait]
impl Provider for Remote {
    async fn apply(&self, pod: DesiredPod) -> Result<()> {
        let (shared, id) = (&self.shared, pod.manifest.id().clone());
        let mut tasks = shared.tasks.lock();
        if let Some(task) = tasks.get(&id.uid) {
            task.pod.desired.send_replace(pod);
            return Ok(());
        }
        let existing = shared.pods.get(&id.uid).map(|pod| pod.namespace.clone());
        let namespace = existing.or_else(|| shared.cluster.settings.namespace_for(&id.namespace).map(Into::into));
        let namespace = namespace.ok_or_else(|| {
            let remedy = "add it to namespaces in the node's provider settings";
            Error::rejected(format!("metadata.namespace {} has no remote namespace: {remedy}", id.namespace))
                .with_reason("Unsupported")
        })?;
        let task = Arc::new(PodTask::new(shared.clone(), self.owner()?.clone(), namespace, pod));
        tasks.insert(
            id.uid,
            Task { pod: task.clone(), running: Some(AbortOnDropHandle::new(tokio::spawn(task.run()))) },
        );
        Ok(())
    }

    async fn acknowledge(&self, uid: &PodUid) -> Result<()> {
        let task = self.shared.tasks.lock().get(uid).map(|task| task.pod.clone());
        if let Some(task) = task.filter(|task| !task.has_existed() && task.take_unanswered_writes()) {
            self.shared.remove_late_writes(uid, &task.namespace);
        }
        self.shared.release(uid).await
    }
}

#[async_trait]
impl Access for Remote {
    async fn logs(&self, uid: &PodUid, attempt: &AttemptId, request: LogRequest) -> Result<LogBatches> {
        logs::read(&self.shared.cluster, &*self.pod(uid)?, attempt, request).await
    }

    async fn exec(&self, uid: &PodUid, attempt: &AttemptId, command: &[String], streams: Streams) -> Result<Process> {
        exec::open(&self.shared.cluster, &*self.pod(uid)?, attempt, Some(command), streams).await
    }

    async fn attach(&self, uid: &PodUid, attempt: &AttemptId, streams: Streams) -> Result<Process> {
        exec::open(&self.shared.cluster, &*self.pod(uid)?, attempt, None, streams).await
    }

    async fn dial(&self, uid: &PodUid, host: Option<&str>, port: u16) -> Result<Box<dyn Connection>> {
        if host.is_some() {
            return Err(Error::unsupported("a connection to another host"));
        }
        let (client, namespace) = (self.shared.cluster.client.clone(), self.pod(uid)?.namespace.clone());
        PodPorts { client, namespace, name: names::pod(uid) }.connect(port).await
    }

    async fn usage(&self) -> Result<UsageReport> {
        self.sampler.lock().await.sample(&self.shared.cluster, self.owner()?, self.shared.pods.list()).await
    }
}

//! Gives each claim that the scheduler has placed on this node a folder and a PersistentVolume.

use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, bail};
use futures::StreamExt;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::api::{DeleteParams, PostParams, Preconditions};
use kube::runtime::watcher::{Config, Event as Change};
use kube::{Api, Client, Resource, ResourceExt};
use outrigger_contract::{Event, PodRef, PodUid, Provider};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::sync::{Semaphore, watch};
use tracing::field::Empty;
use tracing::{Instrument, info_span};

use crate::client::retry::Backoff;
use crate::events::Events;
use crate::node::{NodeSet, Served};
use crate::telemetry::error_chain;
use crate::{client, telemetry};

const PROVISIONER: &str = "outrigger/local";
const NODE_LABEL: &str = "outrigger/node";
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
const HOSTNAME: &str = "kubernetes.io/hostname";
const MAX_IN_FLIGHT: usize = 4;
const RBAC_HINT: &str = "--provision-volumes needs get, list and watch on persistentvolumeclaims; get, list, watch, create and \
                      delete on persistentvolumes; and get on storageclasses";

pub(crate) struct Provisioner {
    client: Client,
    provider: Arc<dyn Provider>,
    events: Arc<Events>,
    /// For a fleet, the name that its nodes share.
    node: String,
    nodes: Arc<NodeSet>,
    permits: Semaphore,
}

/// Says what failed, and which rights to grant if they are the cause.
async fn request<T>(what: &str, call: impl Future<Output = kube::Result<T>>) -> anyhow::Result<T> {
    client::with_deadline(call).await.map_err(|error| {
        let remedy = if client::status_code(&error) == Some(403) { format!("; {RBAC_HINT}") } else { String::new() };
        client::describe_as(format!("cannot {what}: {}{remedy}", client::explain(&error)), error)
    })
}

fn annotation<'a>(object: &'a impl ResourceExt, key: &str) -> Option<&'a str> {
    object.annotations().get(key).map(String::as_str)
}

impl Provisioner {
    pub(crate) async fn run(
        client: Client,
        provider: Arc<dyn Provider>,
        events: Arc<Events>,
        node: String,
        nodes: Arc<NodeSet>,
    ) {
        let ours = Config::default().labels(&format!("{NODE_LABEL}={node}"));
        let this = Arc::new(Self { client, provider, events, node, nodes, permits: Semaphore::new(MAX_IN_FLIGHT) });
        tokio::join!(
            this.watch_due(Config::default(), Self::needs_volume, |this, claim, due| tokio::spawn(
                this.provision(claim, due)
            )),
            this.watch_due(ours, Self::needs_deletion, |this, volume, due| tokio::spawn(this.reclaim(volume, due))),
        );
    }

    /// Starts `work` once for each object that `is_due`. Its receiver closes when the object is due no longer.
    async fn watch_due<K, T>(
        self: &Arc<Self>,
        config: Config,
        is_due: fn(&Self, &K) -> bool,
        work: impl Fn(Arc<Self>, K, watch::Receiver<()>) -> T,
    ) where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let mut changes = client::watch_logging_errors(Api::<K>::all(self.client.clone()), config, Some(RBAC_HINT));
        let (mut due, mut before_relist) = (HashMap::new(), HashMap::new());
        while let Some(change) = changes.next().await {
            match change {
                Change::Init => before_relist.extend(due.drain()),
                Change::InitDone => before_relist = HashMap::new(),
                Change::Apply(object) | Change::InitApply(object) if is_due(self, &object) => {
                    let uid = object.uid();
                    due.entry(uid.clone()).or_insert_with(|| {
                        before_relist.remove(&uid).unwrap_or_else(|| {
                            let (still_due, receiver) = watch::channel(());
                            work(self.clone(), object, receiver);
                            still_due
                        })
                    });
                }
                Change::Apply(object) | Change::InitApply(object) | Change::Delete(object) => {
                    drop(due.remove(&object.uid()))
                }
            }
        }
    }

    fn needs_volume(&self, claim: &PersistentVolumeClaim) -> bool {
        annotation(claim, SELECTED_NODE).is_some_and(|node| self.nodes.served(node) != Served::Never)
            && annotation(claim, "volume.kubernetes.io/storage-provisioner") == Some(PROVISIONER)
            && claim.metadata.deletion_timestamp.is_none()
            && claim.spec.as_ref().is_some_and(|spec| spec.volume_name.as_deref().unwrap_or_default().is_empty())
    }

    fn needs_deletion(&self, volume: &PersistentVolume) -> bool {
        annotation(volume, "pv.kubernetes.io/provisioned-by") == Some(PROVISIONER)
            && volume.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Released")
            && volume.spec.as_ref().and_then(|spec| spec.persistent_volume_reclaim_policy.as_deref()) == Some("Delete")
    }

    async fn provision(self: Arc<Self>, claim: PersistentVolumeClaim, due: watch::Receiver<()>) {
        // Its Node may yet be adopted.
        while self.nodes.served(annotation(&claim, SELECTED_NODE).unwrap_or_default()) != Served::Now {
            if due.has_changed().is_err() {
                return;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        // Named after the claim, so that a retry finds the folder and the volume of the try before.
        let name = format!("pvc-{}", claim.uid().unwrap_or_default());
        let span = || info_span!(parent: None, "volume.provision", k8s.node.name = self.node, k8s.volume.name = name, otel.status_description = Empty);
        if self
            .retry_while_due(&claim, "ProvisioningFailed", due, || self.create(&claim, &name).instrument(span()))
            .await
        {
            self.record_event(
                &claim,
                Event::normal("ProvisioningSucceeded", format!("Successfully provisioned volume {name}")),
            );
        }
    }

    async fn reclaim(self: Arc<Self>, volume: PersistentVolume, due: watch::Receiver<()>) {
        let name = volume.name_any();
        let span = || info_span!(parent: None, "volume.delete", k8s.node.name = self.node, k8s.volume.name = name, otel.status_description = Empty);
        if self.retry_while_due(&volume, "VolumeFailedDelete", due, || self.delete(&name).instrument(span())).await {
            self.record_event(&volume, Event::normal("VolumeDeleted", format!("Deleted volume {name} and its data")));
        }
    }

    /// Tries until it succeeds or is due no longer, and says whether it has succeeded.
    async fn retry_while_due<K: Resource<DynamicType = ()>, F: Future<Output = anyhow::Result<()>>>(
        &self,
        object: &K,
        failure_reason: &str,
        mut due: watch::Receiver<()>,
        attempt: impl Fn() -> tracing::instrument::Instrumented<F>,
    ) -> bool {
        let mut backoff = Backoff::backend();
        loop {
            // Kept for the whole call, which may delete a large folder.
            let permit = self.permits.acquire().await;
            let attempt = attempt();
            let span = attempt.span().clone();
            let Err(error) = attempt.await else { return true };
            drop(permit);
            telemetry::fail(&span, &error_chain(&error));
            self.record_event(object, Event::warning(failure_reason, error_chain(&error)));
            drop(span);
            tokio::select! {
                () = backoff.pause() => {}
                _ = due.changed() => return false,
            }
        }
    }

    fn record_event<K: Resource<DynamicType = ()>>(&self, object: &K, event: Event) {
        if let Ok(uid) = PodUid::new(&object.uid().unwrap_or_default()) {
            let id = PodRef {
                uid,
                namespace: object.namespace().unwrap_or_default().into(),
                name: object.name_any().into(),
            };
            self.events.record_on(&K::kind(&()), &id, event);
        }
    }

    async fn create(&self, claim: &PersistentVolumeClaim, name: &str) -> anyhow::Result<()> {
        let spec = claim.spec.clone().unwrap_or_default();
        let refused = [
            (spec.volume_mode.as_deref() == Some("Block"), "volumeMode: Block"),
            (spec.selector.is_some(), "selector"),
            (spec.data_source.is_some() || spec.data_source_ref.is_some(), "dataSource"),
        ];
        if let Some((_, field)) = refused.iter().find(|(is_asked, _)| *is_asked) {
            bail!("{PROVISIONER} makes empty folders only: remove {field} from the claim");
        }
        let class_name = spec.storage_class_name.unwrap_or_default();
        let classes = Api::<StorageClass>::all(self.client.clone());
        let class = request(&format!("read StorageClass {class_name}"), classes.get(&class_name)).await?;
        // Any user can write the claim's annotation, but only an administrator the StorageClass.
        anyhow::ensure!(
            class.provisioner == PROVISIONER,
            "the provisioner of StorageClass {class_name} is not {PROVISIONER}"
        );

        let folder = self.provider.create_volume(name).await.context("the backend cannot make the folder")?;
        // An adopted Node's host name need not be its name.
        let selected = annotation(claim, SELECTED_NODE).unwrap_or_default();
        let host = self.nodes.get(selected).and_then(|node| node.snapshot().labels().get(HOSTNAME).cloned());
        let here = json!({"key": HOSTNAME, "operator": "In", "values": [host.as_deref().unwrap_or(selected)]});
        let volume = serde_json::from_value(json!({
            "metadata": {"name": name, "labels": {NODE_LABEL: self.node}, "annotations": {"pv.kubernetes.io/provisioned-by": PROVISIONER}},
            "spec": {
                "capacity": spec.resources.and_then(|resources| resources.requests),
                "accessModes": spec.access_modes,
                "storageClassName": class_name,
                "persistentVolumeReclaimPolicy": class.reclaim_policy.as_deref().unwrap_or("Delete"),
                "claimRef": claim.object_ref(&()),
                "local": {"path": folder},
                "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
            },
        }))?;
        let volumes = Api::<PersistentVolume>::all(self.client.clone());
        let create = async {
            match volumes.create(&PostParams::default(), &volume).await {
                Err(error) if client::status_code(&error) == Some(409) => Ok(()),
                outcome => outcome.map(drop),
            }
        };
        request(&format!("create PersistentVolume {name}"), create).await
    }

    async fn delete(&self, name: &str) -> anyhow::Result<()> {
        let volumes = Api::<PersistentVolume>::all(self.client.clone());
        // Read it again before deleting data: someone may have just changed the reclaim policy to save it.
        let current = request(&format!("read PersistentVolume {name}"), volumes.get_opt(name)).await?;
        let volume = current.filter(|volume| self.needs_deletion(volume)).context("it is no longer to be deleted")?;
        self.provider.delete_volume(name).await.context("the backend cannot delete the folder")?;
        let this_one =
            DeleteParams::default().preconditions(Preconditions { uid: volume.uid(), resource_version: None });
        request(&format!("delete PersistentVolume {name}"), volumes.delete(name, &this_one)).await.map(drop)
    }
}

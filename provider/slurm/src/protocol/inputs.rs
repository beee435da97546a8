//! Carries a pod's inputs from the node, which can ask the API server, to the agent, which cannot.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::future::OptionFuture;
use outrigger_contract::k8s::Pod;
use outrigger_contract::{
    Data, Error, Inputs, NodeFacts, Result, Sensitive, ServiceAddress, TokenRequest, VolumeSource,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

type Table<T> = BTreeMap<String, Result<T>>;

/// Every ConfigMap, Secret, Service list, token and claim that the engine will ask for, or the error in fetching it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct InputSnapshot {
    pub(crate) node: Arc<NodeFacts>,
    config_maps: Table<Option<Arc<Data>>>,
    secrets: Table<Option<Arc<Data>>>,
    services: Table<Vec<ServiceAddress>>,
    tokens: Table<Sensitive<Bytes>>,
    /// A path, and for a `hostPath` its type.
    claims: Table<(PathBuf, Option<String>)>,
    /// That of the pod's RuntimeClass.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) runtime_handler: Option<Result<String>>,
}

fn token_key(request: &TokenRequest) -> String {
    format!("{} {}", request.expiration_seconds.unwrap_or_default(), request.audience.as_deref().unwrap_or_default())
}

impl InputSnapshot {
    pub(crate) async fn fetch(pod: &Pod, inputs: &dyn Inputs) -> Self {
        let recorder = Recorder { inputs, snapshot: Mutex::new(Self { node: inputs.node(), ..Self::default() }) };
        outrigger_engine::ask_for_inputs(pod, &recorder).await;
        let class = pod.spec.as_ref().and_then(|spec| spec.runtime_class_name.as_ref());
        let runtime_handler = OptionFuture::from(class.map(|class| inputs.runtime_handler(class))).await;
        Self { runtime_handler, ..recorder.snapshot.into_inner() }
    }

    /// Services matter only to containers that start later.
    pub(crate) fn without_services(&self) -> Self {
        Self { services: Table::new(), ..self.clone() }
    }

    pub(crate) fn has_failures(&self) -> bool {
        fn any<T>(table: &Table<T>) -> bool {
            table.values().any(Result::is_err)
        }
        any(&self.config_maps) || any(&self.secrets) || any(&self.services) || any(&self.tokens) || any(&self.claims)
    }
}

/// Passes each call on to the real inputs, and records its result.
struct Recorder<'a> {
    inputs: &'a dyn Inputs,
    snapshot: Mutex<InputSnapshot>,
}

impl Recorder<'_> {
    fn record<T: Clone>(
        &self,
        table: fn(&mut InputSnapshot) -> &mut Table<T>,
        key: &str,
        result: Result<T>,
    ) -> Result<T> {
        table(&mut self.snapshot.lock()).insert(key.into(), result.clone());
        result
    }
}

fn volume_source((path, kind): (PathBuf, Option<String>)) -> VolumeSource {
    match kind {
        Some(kind) => VolumeSource::HostPath { path, kind },
        None => VolumeSource::Claim(path),
    }
}

#[async_trait]
impl Inputs for Recorder<'_> {
    fn node(&self) -> Arc<NodeFacts> {
        self.inputs.node()
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.inputs.changes()
    }

    async fn config_map(&self, name: &str) -> Result<Option<Arc<Data>>> {
        self.record(|all| &mut all.config_maps, name, self.inputs.config_map(name).await)
    }

    async fn secret(&self, name: &str) -> Result<Option<Arc<Data>>> {
        self.record(|all| &mut all.secrets, name, self.inputs.secret(name).await)
    }

    async fn services(&self, links: bool) -> Result<Vec<ServiceAddress>> {
        self.record(|all| &mut all.services, &links.to_string(), self.inputs.services(links).await)
    }

    async fn token(&self, request: &TokenRequest) -> Result<Sensitive<Bytes>> {
        self.record(|all| &mut all.tokens, &token_key(request), self.inputs.token(request).await)
    }

    async fn claim(&self, name: &str) -> Result<VolumeSource> {
        let folder = self.inputs.claim(name).await.and_then(|source| match source {
            VolumeSource::HostPath { path, kind } => Ok((path, Some(kind))),
            VolumeSource::Claim(path) => Ok((path, None)),
            _ => Err(Error::unsupported("this kind of volume")),
        });
        self.record(|all| &mut all.claims, name, folder).map(volume_source)
    }
}

/// The agent's inputs: the latest snapshot that the node has sent.
#[derive(Default)]
pub(crate) struct SnapshotInputs {
    snapshot: Mutex<InputSnapshot>,
    changed: watch::Sender<()>,
}

impl SnapshotInputs {
    pub(crate) fn replace(&self, snapshot: InputSnapshot) {
        *self.snapshot.lock() = snapshot;
        self.changed.send_replace(());
    }

    fn look_up<T: Clone>(&self, table: fn(&InputSnapshot) -> &Table<T>, key: &str) -> Result<T> {
        let unsent = || Err(Error::retry(format!("the node has not sent {key:?} to the job yet")));
        table(&self.snapshot.lock()).get(key).cloned().unwrap_or_else(unsent)
    }
}

#[async_trait]
impl Inputs for SnapshotInputs {
    fn node(&self) -> Arc<NodeFacts> {
        self.snapshot.lock().node.clone()
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    async fn config_map(&self, name: &str) -> Result<Option<Arc<Data>>> {
        self.look_up(|all| &all.config_maps, name)
    }

    async fn secret(&self, name: &str) -> Result<Option<Arc<Data>>> {
        self.look_up(|all| &all.secrets, name)
    }

    async fn services(&self, links: bool) -> Result<Vec<ServiceAddress>> {
        self.look_up(|all| &all.services, &links.to_string())
    }

    async fn token(&self, request: &TokenRequest) -> Result<Sensitive<Bytes>> {
        self.look_up(|all| &all.tokens, &token_key(request))
    }

    async fn claim(&self, name: &str) -> Result<VolumeSource> {
        self.look_up(|all| &all.claims, name).map(volume_source)
    }
}

//! Carries a pod's inputs from the node, which can ask the cluster, to the agent, which cannot.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use outrigger_contract::k8s::Pod;
use outrigger_contract::{
    Data, Error, Inputs, NodeFacts, Result, Sensitive, ServiceAddress, TokenRequest, VolumeSource,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

type Table<T> = BTreeMap<String, Result<T>>;

/// The answer to each question that the engine will ask.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Answers {
    pub(crate) node: Arc<NodeFacts>,
    config_maps: Table<Option<Arc<Data>>>,
    secrets: Table<Option<Arc<Data>>>,
    services: Table<Vec<ServiceAddress>>,
    tokens: Table<Sensitive<Bytes>>,
    /// A path, and for a `hostPath` its type.
    claims: Table<(PathBuf, Option<String>)>,
}

fn token_key(request: &TokenRequest) -> String {
    format!("{} {}", request.expiration_seconds.unwrap_or_default(), request.audience.as_deref().unwrap_or_default())
}

impl Answers {
    pub(crate) async fn gather(pod: &Pod, inputs: &dyn Inputs) -> Self {
        let recorder = Recorder { inputs, answers: Mutex::new(Self { node: inputs.node(), ..Self::default() }) };
        outrigger_engine::ask_for_inputs(pod, &recorder).await;
        recorder.answers.into_inner()
    }

    pub(crate) fn has_failures(&self) -> bool {
        fn any<T>(table: &Table<T>) -> bool {
            table.values().any(Result::is_err)
        }
        any(&self.config_maps) || any(&self.secrets) || any(&self.services) || any(&self.tokens) || any(&self.claims)
    }
}

struct Recorder<'a> {
    inputs: &'a dyn Inputs,
    answers: Mutex<Answers>,
}

impl Recorder<'_> {
    fn note<T: Clone>(&self, table: fn(&mut Answers) -> &mut Table<T>, key: &str, answer: Result<T>) -> Result<T> {
        table(&mut self.answers.lock()).insert(key.into(), answer.clone());
        answer
    }
}

fn source((path, kind): (PathBuf, Option<String>)) -> VolumeSource {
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
        self.note(|all| &mut all.config_maps, name, self.inputs.config_map(name).await)
    }

    async fn secret(&self, name: &str) -> Result<Option<Arc<Data>>> {
        self.note(|all| &mut all.secrets, name, self.inputs.secret(name).await)
    }

    async fn services(&self, links: bool) -> Result<Vec<ServiceAddress>> {
        self.note(|all| &mut all.services, &links.to_string(), self.inputs.services(links).await)
    }

    async fn token(&self, request: &TokenRequest) -> Result<Sensitive<Bytes>> {
        self.note(|all| &mut all.tokens, &token_key(request), self.inputs.token(request).await)
    }

    async fn claim(&self, name: &str) -> Result<VolumeSource> {
        let folder = self.inputs.claim(name).await.and_then(|source| match source {
            VolumeSource::HostPath { path, kind } => Ok((path, Some(kind))),
            VolumeSource::Claim(path) => Ok((path, None)),
            _ => Err(Error::unsupported("this kind of volume")),
        });
        self.note(|all| &mut all.claims, name, folder).map(source)
    }
}

/// The agent's inputs: the latest answers that the node has sent.
#[derive(Default)]
pub(crate) struct Delivered {
    answers: Mutex<Answers>,
    changed: watch::Sender<()>,
}

impl Delivered {
    pub(crate) fn replace(&self, answers: Answers) {
        *self.answers.lock() = answers;
        self.changed.send_replace(());
    }

    fn look<T: Clone>(&self, table: fn(&Answers) -> &Table<T>, key: &str) -> Result<T> {
        let unsent = || Err(Error::retry(format!("the node has not sent {key:?} to the job yet")));
        table(&self.answers.lock()).get(key).cloned().unwrap_or_else(unsent)
    }
}

#[async_trait]
impl Inputs for Delivered {
    fn node(&self) -> Arc<NodeFacts> {
        self.answers.lock().node.clone()
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    async fn config_map(&self, name: &str) -> Result<Option<Arc<Data>>> {
        self.look(|all| &all.config_maps, name)
    }

    async fn secret(&self, name: &str) -> Result<Option<Arc<Data>>> {
        self.look(|all| &all.secrets, name)
    }

    async fn services(&self, links: bool) -> Result<Vec<ServiceAddress>> {
        self.look(|all| &all.services, &links.to_string())
    }

    async fn token(&self, request: &TokenRequest) -> Result<Sensitive<Bytes>> {
        self.look(|all| &all.tokens, &token_key(request))
    }

    async fn claim(&self, name: &str) -> Result<VolumeSource> {
        self.look(|all| &all.claims, name).map(source)
    }
}

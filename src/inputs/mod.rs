//! Fetches what pods refer to, when a backend asks, and keeps it current.

mod claims;
mod objects;
mod services;
mod tokens;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use kube::Client;
use outrigger_contract::{
    Data, Error, Inputs, Manifest, NodeFacts, Result, Sensitive, ServiceAddress, TokenRequest, VolumeSource,
};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};

use self::objects::{Kind, Objects, Subscription};
pub(crate) use self::objects::{of_config_map, of_secret};
pub(crate) use self::services::ApiAddress;
use self::services::Services;
use self::tokens::Token;
use crate::client;
use crate::client::retry::Backoff;

/// How long a backend's question waits for a first answer.
const FIRST_ANSWER_LIMIT: Duration = Duration::from_secs(5);

/// What all pods of a node share.
pub(crate) struct Sources {
    client: Client,
    node: watch::Receiver<Arc<NodeFacts>>,
    objects: Arc<Objects>,
    services: Services,
}

impl Sources {
    pub(crate) fn new(client: Client, node: watch::Receiver<Arc<NodeFacts>>, api_address: Option<ApiAddress>) -> Self {
        let (objects, services) = (Objects::new(client.clone()), Services::new(client.clone(), api_address));
        Self { client, node, objects, services }
    }
}

/// One pod's inputs.
pub(crate) struct PodInputs {
    sources: Arc<Sources>,
    manifest: Manifest,
    held: Mutex<Option<Box<Held>>>,
}

/// Made at the first question, so that a pod whose backend asks nothing costs nothing.
#[derive(Default)]
struct Held {
    changed: watch::Sender<()>,
    objects: HashMap<(Kind, String), Arc<Subscription>>,
    tokens: HashMap<TokenRequest, Token>,
    claims: HashMap<String, VolumeSource>,
}

impl PodInputs {
    pub(crate) fn new(sources: Arc<Sources>, manifest: Manifest) -> Self {
        Self { sources, manifest, held: Mutex::default() }
    }

    /// Ends the watches and renewals of a pod that has finished.
    pub(crate) fn release(&self) {
        if let Some(held) = self.held.lock().as_mut() {
            (held.objects, held.tokens, held.claims) = Default::default();
        }
    }

    fn held<T>(&self, act: impl FnOnce(&mut Held) -> T) -> T {
        act(self.held.lock().get_or_insert_default())
    }

    async fn object(&self, kind: Kind, name: &str) -> Result<Option<Arc<Data>>> {
        let subscription = self.held(|held| {
            let subscribe = || self.sources.objects.subscribe(kind, self.manifest.id(), name, held.changed.clone());
            held.objects.entry((kind, name.to_owned())).or_insert_with(|| Arc::new(subscribe())).clone()
        });
        subscription.current().await
    }
}

#[async_trait]
impl Inputs for PodInputs {
    fn node(&self) -> Arc<NodeFacts> {
        self.sources.node.borrow().clone()
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.held(|held| held.changed.subscribe())
    }

    async fn config_map(&self, name: &str) -> Result<Option<Arc<Data>>> {
        self.object(Kind::ConfigMap, name).await
    }

    async fn secret(&self, name: &str) -> Result<Option<Arc<Data>>> {
        self.object(Kind::Secret, name).await
    }

    async fn services(&self, links: bool) -> Result<Vec<ServiceAddress>> {
        self.sources.services.visible_from(links.then_some(&*self.manifest.id().namespace)).await
    }

    async fn token(&self, request: &TokenRequest) -> Result<Sensitive<Bytes>> {
        let (fresh, changed) =
            self.held(|held| (held.tokens.get(request).and_then(Token::fresh), held.changed.clone()));
        if let Some(token) = fresh {
            return Ok(token);
        }
        match Token::request(&self.sources.client, &self.manifest, request, changed.clone()).await {
            Ok(token) => {
                let value = token.value.clone();
                self.held(|held| held.tokens.insert(request.clone(), token));
                Ok(value)
            }
            Err(error) => self.held(|held| held.tokens.get_mut(request)?.postpone(changed)).ok_or(error),
        }
    }

    async fn claim(&self, name: &str) -> Result<VolumeSource> {
        if let Some(folder) = self.held(|held| held.claims.get(name).cloned()) {
            return Ok(folder);
        }
        let folder = claims::folder(&self.sources.client, &self.manifest, name).await?;
        self.held(|held| held.claims.insert(name.to_owned(), folder.clone()));
        Ok(folder)
    }
}

/// Makes a request on a pod's behalf. The node's right to it follows from the pod, of which the API server's authorizer
/// may learn a moment after we do, so a first refusal is no verdict.
async fn fetch<T, F: Future<Output = kube::Result<T>>>(what: &str, request: impl Fn() -> F) -> Result<T> {
    // Five to ten seconds in all.
    const MOST_TRIES: usize = 18;
    // Each request in flight takes a connection, which both sides pay for and keep.
    static TURNS: Semaphore = Semaphore::const_new(8);
    let (mut backoff, mut tries) = (Backoff::new(Duration::from_millis(4), Duration::from_secs(1)), 1);
    loop {
        let in_turn = async {
            let _turn = TURNS.acquire().await;
            request().await
        };
        match client::in_time(in_turn).await {
            Ok(value) => return Ok(value),
            Err(error) if matches!(client::code(&error), Some(403 | 429)) && tries < MOST_TRIES => {
                backoff.pause().await
            }
            Err(error) => return Err(Error::retry(format!("failed to fetch {what}: {}", client::explain(&error)))),
        }
        tries += 1;
    }
}

/// What a watch has told so far.
#[derive(Clone, Debug, PartialEq)]
enum Known<T> {
    /// Nothing yet; holds the last failure.
    Unknown(Option<String>),
    Value(T),
}

impl<T> Known<T> {
    /// A value that was known stays good through a failure.
    fn note_failure(&mut self, error: String) {
        if let Self::Unknown(last) = self {
            *last = Some(error);
        }
    }
}

/// Reads a watched value, waiting a while for the first.
async fn read<T, R>(mut watched: watch::Receiver<Known<T>>, what: &str, pick: impl FnOnce(&T) -> R) -> Result<R> {
    let first = async { watched.wait_for(|known| matches!(known, Known::Value(_))).await.is_ok() };
    let _ = tokio::time::timeout(FIRST_ANSWER_LIMIT, first).await;
    match &*watched.borrow() {
        Known::Value(value) => Ok(pick(value)),
        Known::Unknown(error) => {
            let cause = error.as_deref().unwrap_or("the API server has not answered yet");
            Err(Error::retry(format!("failed to fetch {what}: {cause}")))
        }
    }
}

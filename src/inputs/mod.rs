//! Fetches what pods refer to, when a backend asks, and keeps it current.

mod cached;
mod claims;
mod fetch;
mod secrets_and_config_maps;
mod services;
mod tokens;

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use k8s_openapi::api::node::v1::RuntimeClass;
use kube::{Api, Client};
use outrigger_contract::{
    Data, Inputs, Manifest, NodeFacts, PodRef, Result, Sensitive, ServiceAddress, TokenRequest, VolumeSource,
};
use parking_lot::Mutex;
use tokio::sync::watch;

use self::fetch::fetch;
use self::secrets_and_config_maps::{Kind, Objects, Subscription};
pub(crate) use self::secrets_and_config_maps::{config_map_data, secret_data};
pub(crate) use self::services::ApiAddress;
use self::services::{Services, ServicesSubscription};
use self::tokens::Token;

/// What all pods of a node share.
pub(crate) struct SharedInputs {
    client: Client,
    node: watch::Receiver<Arc<NodeFacts>>,
    objects: Arc<Objects>,
    services: Services,
}

impl SharedInputs {
    pub(crate) fn new(client: Client, node: watch::Receiver<Arc<NodeFacts>>, api_address: Option<ApiAddress>) -> Self {
        let (objects, services) = (Objects::new(client.clone()), Services::new(client.clone(), api_address));
        Self { client, node, objects, services }
    }
}

/// One pod's inputs.
pub(crate) struct PodInputs {
    shared: Arc<SharedInputs>,
    manifest: Manifest,
    cache: Mutex<Option<Box<PodCache>>>,
}

/// Allocated at first use, so that it costs nothing on a backend that reads no inputs.
#[derive(Default)]
struct PodCache {
    changed: watch::Sender<()>,
    objects: HashMap<(Kind, String), Arc<Subscription>>,
    services: Option<ServicesSubscription>,
    tokens: HashMap<TokenRequest, Token>,
    claims: HashMap<String, VolumeSource>,
    runtime_handler: Option<String>,
}

impl PodInputs {
    pub(crate) fn pod(&self) -> &PodRef {
        self.manifest.id()
    }

    pub(crate) fn new(shared: Arc<SharedInputs>, manifest: Manifest) -> Self {
        Self { shared, manifest, cache: Mutex::default() }
    }

    /// Ends the watches and renewals of a pod that has finished.
    pub(crate) fn release(&self) {
        if let Some(cache) = self.cache.lock().as_mut() {
            (cache.objects, cache.services, cache.tokens, cache.claims) = Default::default();
        }
    }

    fn with_cache<T>(&self, act: impl FnOnce(&mut PodCache) -> T) -> T {
        act(self.cache.lock().get_or_insert_default())
    }

    async fn object(&self, kind: Kind, name: &str) -> Result<Option<Arc<Data>>> {
        let subscription = self.with_cache(|cache| {
            let subscribe = || self.shared.objects.subscribe(kind, self.manifest.id(), name, cache.changed.clone());
            cache.objects.entry((kind, name.to_owned())).or_insert_with(|| Arc::new(subscribe())).clone()
        });
        subscription.current().await
    }
}

#[async_trait]
impl Inputs for PodInputs {
    fn node(&self) -> Arc<NodeFacts> {
        self.shared.node.borrow().clone()
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.with_cache(|cache| cache.changed.subscribe())
    }

    async fn config_map(&self, name: &str) -> Result<Option<Arc<Data>>> {
        self.object(Kind::ConfigMap, name).await
    }

    async fn secret(&self, name: &str) -> Result<Option<Arc<Data>>> {
        self.object(Kind::Secret, name).await
    }

    async fn services(&self, links: bool) -> Result<Vec<ServiceAddress>> {
        let (services, pod) = (&self.shared.services, self.manifest.id());
        self.with_cache(|cache| services.subscribe(pod, links, &cache.changed, &mut cache.services));
        services.visible_from(links.then_some(&*pod.namespace)).await
    }

    async fn token(&self, request: &TokenRequest) -> Result<Sensitive<Bytes>> {
        let (fresh, changed) =
            self.with_cache(|cache| (cache.tokens.get(request).and_then(Token::fresh), cache.changed.clone()));
        if let Some(token) = fresh {
            return Ok(token);
        }
        match Token::request(&self.shared.client, &self.manifest, request, changed.clone()).await {
            Ok(token) => {
                let value = token.value.clone();
                self.with_cache(|cache| cache.tokens.insert(request.clone(), token));
                Ok(value)
            }
            Err(error) => {
                self.with_cache(|cache| cache.tokens.get_mut(request)?.retry_renewal_later(changed)).ok_or(error)
            }
        }
    }

    async fn claim(&self, name: &str) -> Result<VolumeSource> {
        if let Some(folder) = self.with_cache(|cache| cache.claims.get(name).cloned()) {
            return Ok(folder);
        }
        let folder = claims::volume_source(&self.shared.client, &self.manifest, name).await?;
        self.with_cache(|cache| cache.claims.insert(name.to_owned(), folder.clone()));
        Ok(folder)
    }

    async fn runtime_handler(&self, class: &str) -> Result<String> {
        if let Some(handler) = self.with_cache(|cache| cache.runtime_handler.clone()) {
            return Ok(handler);
        }
        let classes = Api::<RuntimeClass>::all(self.shared.client.clone());
        let handler = fetch(&format!("RuntimeClass {class}"), || classes.get(class)).await?.handler;
        Ok(self.with_cache(|cache| cache.runtime_handler.insert(handler).clone()))
    }
}

//! Inputs that need no cluster.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use outrigger_contract::{
    Data, Error, Inputs, NodeFacts, Result, Sensitive, ServiceAddress, TokenRequest, VolumeSource,
};
use parking_lot::Mutex;
use tokio::sync::watch;

/// [`Inputs`] that hold the ConfigMaps and Secrets they were given. They have no Services, tokens or claims.
#[derive(Debug)]
pub struct MemoryInputs {
    node: Arc<NodeFacts>,
    config_maps: Mutex<HashMap<String, Arc<Data>>>,
    secrets: Mutex<HashMap<String, Arc<Data>>>,
    changes: watch::Sender<()>,
}

impl MemoryInputs {
    /// Inputs with no objects yet, for a pod on `node`.
    pub fn new(node: NodeFacts) -> Self {
        Self {
            node: node.into(),
            config_maps: Mutex::default(),
            secrets: Mutex::default(),
            changes: Default::default(),
        }
    }

    /// Adds or replaces a ConfigMap, and tells the pod.
    pub fn set_config_map(&self, name: &str, data: Data) {
        self.config_maps.lock().insert(name.into(), data.into());
        self.changes.send_replace(());
    }

    /// Adds or replaces a Secret, and tells the pod.
    pub fn set_secret(&self, name: &str, data: Data) {
        self.secrets.lock().insert(name.into(), data.into());
        self.changes.send_replace(());
    }
}

#[async_trait]
impl Inputs for MemoryInputs {
    fn node(&self) -> Arc<NodeFacts> {
        self.node.clone()
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    async fn config_map(&self, name: &str) -> Result<Option<Arc<Data>>> {
        Ok(self.config_maps.lock().get(name).cloned())
    }

    async fn secret(&self, name: &str) -> Result<Option<Arc<Data>>> {
        Ok(self.secrets.lock().get(name).cloned())
    }

    async fn services(&self, _links: bool) -> Result<Vec<ServiceAddress>> {
        Ok(Vec::new())
    }

    async fn token(&self, _request: &TokenRequest) -> Result<Sensitive<Bytes>> {
        Err(Error::rejected("a service account token needs a cluster: remove the serviceAccountToken source"))
    }

    async fn claim(&self, name: &str) -> Result<VolumeSource> {
        Err(Error::rejected(format!("the claim {name:?} needs a cluster: use an emptyDir or hostPath volume")))
    }
}

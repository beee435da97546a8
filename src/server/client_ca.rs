//! The CA that signs callers' certificates.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
use outrigger_api::Tls;
use tracing::{info, warn};

use super::tls_files::TlsFiles;
use crate::client;
use crate::client::retry::Backoff;
use crate::telemetry::readiness::Readiness;

const NAMESPACE: &str = "kube-system";
const NAME: &str = "extension-apiserver-authentication";
const KEY: &str = "client-ca-file";

pub(super) enum ClientCa {
    File(TlsFiles<1>),
    Cluster(Box<ClusterCa>),
}

impl ClientCa {
    /// Waits for the cluster's first answer, whatever it is: callers with tokens can be served without a CA.
    pub(super) async fn look_up(client: &Client, tls: &Arc<Tls>, readiness: &Readiness) -> Self {
        let _pending = readiness.wait_for("the cluster's client CA");
        let mut published = ClusterCa {
            api: Api::namespaced(client.clone(), NAMESPACE),
            tls: tls.clone(),
            versions: None,
            backoff: Backoff::new(Duration::from_secs(1), Duration::from_secs(60)),
            is_loaded: false,
            last_error: None,
        };
        published.apply_next_version().await;
        Self::Cluster(Box::new(published))
    }

    pub(super) async fn watch(self) -> Infallible {
        match self {
            Self::File(file) => file.watch().await,
            Self::Cluster(mut published) => loop {
                if published.versions.is_none() {
                    published.backoff.pause().await;
                }
                published.apply_next_version().await;
            },
        }
    }
}

/// The CA as the API server publishes it.
pub(super) struct ClusterCa {
    api: Api<ConfigMap>,
    tls: Arc<Tls>,
    /// `None` after a failure. A node may lack the right for good, so it asks again more slowly than a watch would.
    versions: Option<BoxStream<'static, outrigger_contract::Result<Option<ConfigMap>>>>,
    backoff: Backoff,
    is_loaded: bool,
    last_error: Option<String>,
}

impl ClusterCa {
    async fn apply_next_version(&mut self) {
        let versions = self.versions.get_or_insert_with(|| client::watch_one(self.api.clone(), NAME).boxed());
        let outcome = match versions.next().await {
            Some(Ok(map)) => self.apply(map),
            failure => {
                self.versions = None;
                Err(failure
                    .and_then(Result::err)
                    .map_or_else(|| "the watch has ended".into(), |error| error.to_string()))
            }
        };
        match &outcome {
            Ok(()) if !std::mem::replace(&mut self.is_loaded, true) => info!("the client CA is the cluster's"),
            Err(error) if self.last_error.as_ref() == Some(error) => {}
            Err(error) if self.is_loaded => {
                warn!(error, "the cluster's client CA cannot be read; the last one stays in use")
            }
            Err(error) => warn!(
                error,
                "no client CA: only bearer tokens are accepted, so kubectl logs and exec will fail. Pass \
                 --client-ca-file, or bind the Role {NAMESPACE}/{NAME}-reader to the node, which keeps trying"
            ),
            Ok(()) => {}
        }
        self.last_error = outcome.err();
    }

    fn apply(&mut self, map: Option<ConfigMap>) -> Result<(), String> {
        let pem = map.and_then(|map| map.data?.remove(KEY));
        let pem = pem.ok_or_else(|| format!("the ConfigMap {NAMESPACE}/{NAME} has no key {KEY}"))?;
        self.tls.set_client_ca(pem.as_bytes()).map_err(|error| format!("the ConfigMap {NAMESPACE}/{NAME}: {error}"))
    }
}

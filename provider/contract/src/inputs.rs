//! The objects of the cluster that a pod refers to.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::{NodeFacts, Result, VolumeSource};

/// One pod's view of the cluster. Nothing is fetched until it is asked for; from then on it is kept current.
///
/// An error means that the value is not known yet, never that it is absent.
///
/// ```
/// # use outrigger_contract::*;
/// async fn wait_for_secret(inputs: &dyn Inputs, name: &str) -> Result<std::sync::Arc<Data>> {
///     let mut changes = inputs.changes();
///     loop {
///         if let Some(secret) = inputs.secret(name).await? {
///             return Ok(secret);
///         }
///         changes.changed().await.map_err(|_| Error::not_found("the pod is gone"))?;
///     }
/// }
/// ```
#[async_trait]
pub trait Inputs: Send + Sync {
    /// The pod's node.
    fn node(&self) -> Arc<NodeFacts>;

    /// Fires when an object that was asked for has changed or appeared, or when a token is due for renewal.
    fn changes(&self) -> watch::Receiver<()>;

    /// A ConfigMap of the pod's namespace, or `None` if there is none of that name.
    async fn config_map(&self, name: &str) -> Result<Option<Arc<Data>>>;

    /// A Secret of the pod's namespace, or `None` if there is none of that name.
    async fn secret(&self, name: &str) -> Result<Option<Arc<Data>>>;

    /// The API server's Service, and with `links` those of the pod's namespace. Headless ones are left out.
    async fn services(&self, links: bool) -> Result<Vec<ServiceAddress>>;

    /// A service account token bound to the pod. The same one comes back until it is due for renewal.
    async fn token(&self, request: &TokenRequest) -> Result<Sensitive<Bytes>>;

    /// The `local` or `hostPath` volume that a claim of the pod's namespace is bound to.
    ///
    /// A claim that is bound to any other kind of volume is [rejected](crate::Error::rejected).
    async fn claim(&self, name: &str) -> Result<VolumeSource>;

    /// The handler of a RuntimeClass. Without a cluster, a class is taken to be named after its handler.
    async fn runtime_handler(&self, class: &str) -> Result<String> {
        Ok(class.into())
    }
}

/// A value that never shows in `Debug` output.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Sensitive<T>(pub T);

impl<T> fmt::Debug for Sensitive<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<redacted>")
    }
}

/// The content of a Secret or ConfigMap.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Data {
    /// The `data`.
    pub entries: BTreeMap<String, Sensitive<Bytes>>,
    /// A ConfigMap's `binaryData`, which becomes files but never variables.
    pub binary: BTreeMap<String, Sensitive<Bytes>>,
}

/// Where a pod reaches a Service.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceAddress {
    /// The Service's name.
    pub name: String,
    /// Its cluster IP, or the host that pods use instead.
    pub host: String,
    /// Its ports, in the order of its spec.
    pub ports: Vec<ServicePort>,
}

impl ServiceAddress {
    /// The variables through which a kubelet tells containers of it, such as `NAME_SERVICE_HOST`.
    pub fn links(&self) -> Vec<(String, String)> {
        let upper = |name: &str| name.to_ascii_uppercase().replace('-', "_");
        let (name, host) = (upper(&self.name), &self.host);
        let url_host = if host.contains(':') { format!("[{host}]") } else { host.clone() };
        let mut links = vec![(format!("{name}_SERVICE_HOST"), host.clone())];
        for (index, port) in self.ports.iter().enumerate() {
            let (number, protocol) = (port.port.to_string(), port.protocol.to_ascii_lowercase());
            let url = format!("{protocol}://{url_host}:{number}");
            if index == 0 {
                links.extend([(format!("{name}_SERVICE_PORT"), number.clone()), (format!("{name}_PORT"), url.clone())]);
            }
            if !port.name.is_empty() {
                links.push((format!("{name}_SERVICE_PORT_{}", upper(&port.name)), number.clone()));
            }
            let prefix = format!("{name}_PORT_{number}_{}", upper(&protocol));
            let parts = [("", url), ("_PROTO", protocol), ("_PORT", number), ("_ADDR", host.clone())];
            links.extend(parts.map(|(suffix, value)| (format!("{prefix}{suffix}"), value)));
        }
        links
    }
}

/// A port of a Service.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServicePort {
    /// May be empty.
    pub name: String,
    /// `TCP`, `UDP` or `SCTP`.
    pub protocol: String,
    /// The number.
    pub port: u16,
}

/// Which token a projected volume wants.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TokenRequest {
    /// The API server, if not given.
    pub audience: Option<String>,
    /// An hour, if not given.
    pub expiration_seconds: Option<i64>,
}

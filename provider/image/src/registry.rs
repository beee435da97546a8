//! Decides where and how an image's registry is reached.
//!
//! Pods name any registry they like, so every answer is bounded in size and time, and no token outlives its pull.

mod authorization;
mod response;
mod session;
mod transfer;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use outrigger_contract::Sensitive;
use outrigger_fs::blocking;
use reqwest::{Client, Url, redirect};
use rustls::RootCertStore;
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::sync::OnceCell;

use crate::Settings;
use crate::credentials::{NodeCredentials, logins};
use crate::name::{DOCKER_HUB, DOCKER_HUB_API, Name, is_host, is_loopback};
pub(crate) use response::{NoAnswer, Refused};
pub(crate) use session::Session;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// A transfer may take as long as it needs while it makes progress.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(120);
/// For anything but a layer.
const DOCUMENT_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REDIRECTS: usize = 10;

/// One place to ask for a repository.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Endpoint {
    /// `http` or `https`.
    scheme: &'static str,
    pub(crate) host: String,
    /// With any prefix that a mirror puts before it.
    pub(crate) repository: String,
    /// For a mirror, the registry that it stands in for.
    upstream: Option<String>,
}

impl Endpoint {
    pub(crate) fn origin(&self) -> String {
        format!("{}://{}", self.scheme, self.host)
    }
}

pub(crate) struct Registries {
    plain_http: Vec<String>,
    /// By registry. Each holds its path prefix in place of a repository.
    mirrors: BTreeMap<String, Vec<Endpoint>>,
    private_roots: RootCertStore,
    node_credentials: NodeCredentials,
    /// Made at the first pull: the machine's certificates take time and memory.
    clients: OnceCell<Clients>,
}

struct Clients {
    /// Obeys `HTTPS_PROXY` and its kin.
    remote: Client,
    loopback: Client,
}

impl Registries {
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        for host in settings.plain_http_registries.iter().chain(settings.mirrors.keys()) {
            ensure!(is_host(host), "{host:?} is not a registry: write host or host:port");
        }
        let mut mirrors = BTreeMap::new();
        for (registry, urls) in &settings.mirrors {
            let parsed = urls.iter().map(|url| {
                mirror(registry, url)
                    .with_context(|| format!("a mirror of {registry} is not http(s)://host[:port][/path]"))
            });
            mirrors.insert(registry.clone(), parsed.collect::<Result<_>>()?);
        }
        let mut private_roots = RootCertStore::empty();
        for path in &settings.ca_files {
            let certificates = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
            let certificates = certificates.with_context(|| format!("cannot read caFiles entry {}", path.display()))?;
            let (added, _) = private_roots.add_parsable_certificates(certificates);
            ensure!(added > 0, "caFiles entry {} holds no PEM certificate", path.display());
        }
        Ok(Self {
            plain_http: settings.plain_http_registries.clone(),
            mirrors,
            private_roots,
            node_credentials: NodeCredentials::new(settings)?,
            clients: OnceCell::new(),
        })
    }

    /// In the order to try them: mirrors, then the registry. On loopback, TLS and then plain HTTP.
    pub(crate) fn endpoints(&self, name: &Name) -> Vec<Endpoint> {
        let mirrors = self.mirrors.get(&name.registry).into_iter().flatten();
        let mirrors = mirrors
            .map(|mirror| Endpoint { repository: mirror.repository.clone() + &name.repository, ..mirror.clone() });
        let schemes: &[_] = match &name.registry {
            registry if self.plain_http.contains(registry) => &["http"],
            registry if is_loopback(registry) => &["https", "http"],
            _ => &["https"],
        };
        let host = if name.registry == DOCKER_HUB { DOCKER_HUB_API } else { &name.registry };
        let own = |scheme| Endpoint { scheme, host: host.into(), repository: name.repository.clone(), upstream: None };
        mirrors.chain(schemes.iter().copied().map(own)).collect()
    }

    /// Runs `work` with a session for each endpoint and login in turn, until it succeeds.
    pub(crate) async fn try_each<T, F: Future<Output = Result<T>>>(
        &self,
        name: &Name,
        secrets: &[Sensitive<Bytes>],
        work: impl Fn(Arc<Session>) -> F,
    ) -> Result<T> {
        let mut failures = Vec::new();
        for endpoint in self.endpoints(name) {
            match self.try_logins(&endpoint, secrets, &work).await {
                Ok(outcome) => return Ok(outcome),
                Err(error) => failures.push((endpoint, error)),
            }
        }
        // Where a loopback registry has answered on one scheme, the other's failure says nothing.
        let answered = |host: &str| failures.iter().any(|(at, error)| at.host == host && error.is::<Refused>());
        let relevant = failures.iter().rev().filter(|(at, error)| error.is::<Refused>() || !answered(&at.host));
        let causes: Vec<_> = relevant.map(|(at, error)| format!("{}: {error:#}", at.origin())).collect();
        Err(anyhow!(causes.join("; ")))
    }

    /// Like the kubelet, tries the pod's logins that match and then the node's, and goes without only if none does.
    async fn try_logins<T, F: Future<Output = Result<T>>>(
        &self,
        endpoint: &Endpoint,
        secrets: &[Sensitive<Bytes>],
        work: &impl Fn(Arc<Session>) -> F,
    ) -> Result<T> {
        let client = self.client(endpoint).await?;
        let attempt =
            |login| work(Arc::new(Session::new(client.clone(), endpoint.clone(), login).with_secrets(secrets)));
        let mut refusal = None;
        for login in logins(secrets, &endpoint.host, &endpoint.repository) {
            match attempt(Some(login)).await {
                Err(error) if error.is::<Refused>() => refusal = Some(error),
                outcome => return outcome,
            }
        }
        let (logins, failures) = self.node_credentials.logins(&endpoint.host, &endpoint.repository).await;
        let anonymous = (logins.is_empty() && refusal.is_none()).then_some(None);
        for login in logins.into_iter().map(Some).chain(anonymous).collect::<Vec<_>>() {
            match attempt(login).await {
                Err(error) if error.is::<Refused>() => refusal = Some(error),
                outcome => return outcome,
            }
        }
        let refusal = refusal.context("no login was tried")?;
        // A helper that fails matters only if the image turns out to need it.
        Err(if failures.is_empty() { refusal } else { refusal.context(failures.join("; ")) })
    }

    pub(crate) async fn client(&self, endpoint: &Endpoint) -> Result<Client> {
        let make = || {
            let roots = self.private_roots.clone();
            blocking(move || Clients::new(roots))
        };
        let clients = self.clients.get_or_try_init(make).await?;
        Ok(if is_loopback(&endpoint.host) { &clients.loopback } else { &clients.remote }.clone())
    }
}

fn mirror(registry: &str, url: &str) -> Option<Endpoint> {
    let (scheme, rest) = url.split_once("://")?;
    let scheme = ["http", "https"].into_iter().find(|known| *known == scheme)?;
    let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
    let repository = path.split('/').filter(|part| !part.is_empty()).flat_map(|part| [part, "/"]).collect();
    is_host(host).then(|| Endpoint { scheme, host: host.into(), repository, upstream: Some(registry.into()) })
}

/// Whether a registry at `from` may send us on to `to`: never from TLS to plain HTTP.
fn may_redirect(from: &Url, to: &Url) -> bool {
    to.scheme() == "https" || to.scheme() == from.scheme()
}

impl Clients {
    fn new(mut roots: RootCertStore) -> Result<Self> {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        #[allow(deprecated, reason = "only for a program that has installed no provider")]
        let provider = CryptoProvider::get_default().cloned().unwrap_or_else(|| ring::default_provider().into());
        let tls = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let builder = || {
            Client::builder()
                .tls_backend_preconfigured(tls.clone())
                .user_agent(concat!("outrigger/", env!("CARGO_PKG_VERSION")))
                // reqwest would restore `Authorization` at a second hop, whatever its host.
                .redirect(redirect::Policy::none())
                .connect_timeout(CONNECT_TIMEOUT)
                .read_timeout(SILENCE_TIMEOUT)
        };
        Ok(Self { remote: builder().build()?, loopback: builder().no_proxy().build()? })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn registries(settings: serde_json::Value) -> Result<Registries> {
        Registries::new(&serde_json::from_value(settings)?)
    }

    #[test]
    fn plain_http_is_for_loopback_and_the_listed_and_mirrors_come_first() {
        let settings = json!({
            "plainHttpRegistries": ["plain.example:5000"],
            "mirrors": {"docker.io": ["https://m.example/hub/", "http://n.example"]},
        });
        let registries = registries(settings).unwrap();
        let urls = |name| {
            let endpoints = registries.endpoints(&Name::parse(name).unwrap());
            endpoints.iter().map(|at| format!("{}/{}", at.origin(), at.repository)).collect::<Vec<_>>()
        };
        assert_eq!(urls("plain.example/a"), ["https://plain.example/a"]);
        assert_eq!(urls("plain.example:5000/a"), ["http://plain.example:5000/a"]);
        assert_eq!(urls("localhost:1/a"), ["https://localhost:1/a", "http://localhost:1/a"]);
        let hub = ["https://m.example/hub/team/a", "http://n.example/team/a", "https://registry-1.docker.io/team/a"];
        assert_eq!(urls("team/a"), hub);
    }

    #[test]
    fn a_registry_with_tls_cannot_lead_to_plain_http() {
        let leads = |from: &str, to: &str| may_redirect(&from.parse().unwrap(), &to.parse().unwrap());
        assert!(leads("https://a.example", "https://b.example") && leads("http://a.example", "http://b.example"));
        assert!(!leads("https://a.example", "http://a.example") && !leads("http://a.example", "file:///a"));
    }

    #[test]
    fn a_bad_setting_is_refused_by_name() {
        for (settings, words) in [
            (json!({"plainHttpRegistries": ["http://r.example"]}), "write host or host:port"),
            (json!({"mirrors": {"docker.io": ["m.example"]}}), "a mirror of docker.io"),
            (json!({"caFiles": ["/dev/null"]}), "no PEM certificate"),
        ] {
            assert!(registries(settings).err().unwrap().to_string().contains(words), "{words}");
        }
    }
}

//! The connections to the API server, made again whenever the credentials change.

use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use hyper::body::Incoming;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_timeout::TimeoutConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use jiff::Timestamp;
use kube::client::{Body, ConfigExt};
use kube::config::Cluster;
use outrigger_fs::blocking;
use parking_lot::Mutex;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::sync::Notify;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceBuilder};

use super::credentials::Credentials;
use super::kubeconfig::{FileVersions, Loaded, Source};
use super::{proxy, tls};
use crate::telemetry::error_chain;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a connection may be silent. Above the 290 s after which a watch is renewed.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(310);
/// How often files are looked at. Polling also sees a swapped link, and works on network file systems.
const CHECK_PERIOD: Duration = Duration::from_secs(10);
/// So that a server which refuses everything does not keep a plugin running.
const MIN_RELOAD_PERIOD: Duration = Duration::from_secs(2);
/// How long before a plugin's credentials expire it is run again.
const EXPIRY_MARGIN: Duration = Duration::from_secs(60);

pub(super) type HttpService = BoxCloneSyncService<http::Request<Body>, http::Response<Incoming>, BoxError>;

/// What one reading of the kubeconfig gives.
pub(crate) struct Connections {
    pub(super) service: HttpService,
    /// For a container's log or session, which may be silent for any time.
    pub(super) stream_service: HttpService,
    pub(crate) url: http::Uri,
    /// The context's, or the pod's own.
    pub(super) namespace: String,
    /// The server or its proxy: what this machine dials.
    pub(crate) next_hop: http::Uri,
    /// As the kubeconfig has it. A pod has none.
    pub(crate) cluster: Option<Cluster>,
    /// Whether the kubeconfig holds no other cluster or user.
    pub(crate) is_alone: bool,
    /// Empty if the machine's own are used.
    pub(crate) authorities: Vec<CertificateDer<'static>>,
    /// The client certificate, in PEM form.
    pub(crate) certificate: Option<String>,
    versions: FileVersions,
    /// Set if the credentials come from a plugin: when it is run again at the latest.
    plugin_due: Option<Timestamp>,
}

impl Connections {
    async fn open(source: &mut Source) -> Result<Self> {
        let (mut read, name) = (source.clone(), source.name());
        let (loaded, credentials, versions);
        (*source, loaded, credentials, versions) = blocking(move || {
            let mut versions = FileVersions::default();
            let loaded = read.read(&mut versions)?;
            let credentials = Credentials::read(&loaded.config.auth_info, &mut versions).context(read.name())?;
            anyhow::Ok((read, loaded, credentials, versions))
        })
        .await?;
        let open = async {
            let plugin = loaded.config.auth_info.exec.as_ref().filter(|_| credentials.are_empty());
            let credentials =
                if let Some(plugin) = plugin { Credentials::from_plugin(plugin).await? } else { credentials };
            let plugin_due = plugin.map(|_| credentials.expires.and_then(|at| at.checked_sub(EXPIRY_MARGIN).ok()));
            let plugin_due = plugin_due.map(|due| due.unwrap_or(Timestamp::MAX));
            blocking(move || Self::new(loaded, credentials, versions, plugin_due)).await
        };
        open.await.context(name)
    }

    /// Blocks.
    fn new(
        loaded: Loaded,
        credentials: Credentials,
        versions: FileVersions,
        plugin_due: Option<Timestamp>,
    ) -> Result<Self> {
        let Loaded { mut config, cluster, is_alone } = loaded;
        let url = config.cluster_url.clone();
        let choose =
            |cluster: &Cluster| proxy::choose(&url, cluster.proxy_url.as_deref(), |name| std::env::var(name).ok());
        let proxy = cluster.as_ref().map(choose).transpose()?.flatten();
        let next_hop = proxy.as_ref().map_or(&url, |proxy| proxy.uri()).clone();
        let authorities: Vec<CertificateDer<'_>> = config.root_cert.iter().flatten().cloned().map(Into::into).collect();
        ensure!(config.root_cert.is_none() || !authorities.is_empty(), "its certificate authority is not in PEM form");
        let tcp = proxy::connector(proxy, |is_needed| {
            let system = is_needed.then(tls::system_authorities).unwrap_or_default();
            tls::client_config(
                [system, authorities.clone()].concat(),
                config.accept_invalid_certs,
                &Credentials::default(),
            )
        })?;
        let trusted = if authorities.is_empty() { tls::system_authorities() } else { authorities.clone() };
        let tls = tls::client_config(trusted, config.accept_invalid_certs, &credentials)?;
        let mut https = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
        if let Some(name) = config.tls_server_name.clone().filter(|name| !name.is_empty()) {
            let name = ServerName::try_from(name).context("tls-server-name")?;
            https = https.with_server_name_resolver(FixedServerNameResolver::new(name));
        }
        let https = https.enable_http1().wrap_connector(tcp);

        let Credentials { token, certificate, .. } = credentials;
        let is_sendable = |token: &String| http::HeaderValue::from_str(token).is_ok();
        ensure!(token.iter().all(is_sendable), "its token has a character that no header can hold");
        let user = &mut config.auth_info;
        if let Some(name) = user.auth_provider.as_ref().map(|provider| &provider.name) {
            let remedy = "use a credential plugin, under exec";
            ensure!(name == "oidc", "its auth-provider {name} is not supported, by kubectl either: {remedy}");
            tracing::warn!("the id-token of the auth-provider oidc is not refreshed: {remedy}");
        }
        (user.token, user.token_file, user.exec) = (token.map(Into::into), None, None);
        let agent = http::HeaderValue::from_static(concat!("outrigger/", env!("CARGO_PKG_VERSION")));
        config.headers.push((http::header::USER_AGENT, agent));
        let service = |silence_timeout| {
            let mut connector = TimeoutConnector::new(https.clone());
            connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
            connector.set_read_timeout(silence_timeout);
            connector.set_write_timeout(silence_timeout);
            connector.set_reset_reader_on_write(config.reset_reader_on_write);
            let pool = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
                .pool_timer(TokioTimer::new())
                .build(connector);
            let service = ServiceBuilder::new()
                .layer(config.base_uri_layer())
                .option_layer(config.auth_layer()?)
                .layer(config.extra_headers_layer()?)
                .map_err(BoxError::from)
                .service(pool);
            anyhow::Ok(HttpService::new(service))
        };
        Ok(Self {
            service: service(Some(SILENCE_TIMEOUT))?,
            stream_service: service(None)?,
            url,
            namespace: config.default_namespace,
            next_hop,
            cluster,
            is_alone,
            authorities,
            certificate,
            versions,
            plugin_due,
        })
    }

    /// In another cluster's list of pods, all that run here would be orphans, and be removed.
    fn require_same_cluster(&self, new: &Self) -> Result<()> {
        let shares_authority = self.authorities.iter().any(|old| new.authorities.contains(old));
        let is_same = self.url == new.url && (shares_authority || self.authorities == new.authorities);
        ensure!(is_same, "they name another server or certificate authority: restart the program to use them");
        Ok(())
    }
}

/// The current [`Connections`]. Requests that are under way, such as watches, finish on their old ones.
pub(crate) struct Transport {
    current: Mutex<Arc<Connections>>,
    check_now: Arc<Notify>,
}

impl Transport {
    pub(super) async fn open(mut source: Source) -> Result<Arc<Self>> {
        let (current, check_now) =
            (Mutex::new(Arc::new(Connections::open(&mut source).await?)), Arc::<Notify>::default());
        let transport = Arc::new(Self { current, check_now: check_now.clone() });
        tokio::spawn(reload(Arc::downgrade(&transport), source, check_now));
        Ok(transport)
    }

    pub(crate) fn current(&self) -> Arc<Connections> {
        self.current.lock().clone()
    }

    /// Has the files looked at without delay, and a plugin run again.
    pub(crate) fn check_credentials(&self) {
        self.check_now.notify_one();
    }
}

async fn reload(transport: Weak<Transport>, mut source: Source, check_now: Arc<Notify>) {
    let mut last_error = None;
    loop {
        tokio::time::sleep(MIN_RELOAD_PERIOD).await;
        let is_asked = tokio::time::timeout(CHECK_PERIOD - MIN_RELOAD_PERIOD, check_now.notified()).await.is_ok();
        let Some(transport) = transport.upgrade() else { return };
        let (old, checked) = (transport.current(), transport.current());
        let is_due = old.plugin_due.is_some_and(|due| is_asked || due <= Timestamp::now());
        if !is_due && blocking(move || anyhow::Ok(checked.versions.have_changed())).await.is_ok_and(|changed| !changed)
        {
            continue;
        }
        match Connections::open(&mut source).await.and_then(|new| old.require_same_cluster(&new).map(|()| new)) {
            Ok(new) => {
                tracing::debug!("{} has been read again", source.name());
                (*transport.current.lock(), last_error) = (Arc::new(new), None);
            }
            // As when one file of a pair is new.
            Err(error) if last_error != Some(error_chain(&error)) => {
                tracing::warn!(error = last_error.insert(error_chain(&error)), "the new credentials are not used");
            }
            Err(_) => {}
        }
    }
}

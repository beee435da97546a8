//! The node's listeners: the kubelet API with its certificates and callers, and the port for monitoring.

mod certificate;
mod certificate_rotation;
mod client_ca;
mod empty_node;
mod monitoring;
mod options;
mod review_cache;
mod reviews;
mod served_node;
mod socket;
mod tls_files;

use std::convert::Infallible;
use std::future::pending;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use outrigger_api::{Server, Tls};
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::sync::{Notify, watch};

use self::certificate::SubjectNames;
use self::certificate_rotation::Rotation;
use self::client_ca::ClientCa;
pub(crate) use self::monitoring::serve as serve_monitoring;
use self::options::CertificateSource;
pub(crate) use self::options::ServingOptions;
use self::reviews::Reviews;
pub(crate) use self::served_node::ServedNode;
pub(crate) use self::socket::{listen, listen_at};
use self::tls_files::TlsFiles;
use crate::network::KubeletConnections;
use crate::node::Endpoint;
use crate::telemetry::metrics::Metrics;
use crate::telemetry::readiness::Readiness;

/// How long callers wait at start for the node to know its pods.
const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(10);

/// Bound ports and loaded TLS files. Nothing is served yet.
pub(crate) struct Listeners {
    options: ServingOptions,
    api: Callers,
    port: u16,
    monitoring: Option<TcpListener>,
    tls: Arc<Tls>,
    certificate: Certificate,
    client_ca_file: Option<TlsFiles<1>>,
}

/// Where the kubelet API's connections come from.
pub(crate) enum Callers {
    Port(TcpListener),
    /// With the address at which the gateway takes them.
    Gateway(KubeletConnections, watch::Receiver<Option<Endpoint>>),
}

impl Callers {
    async fn serve(self, server: Server) -> Infallible {
        match self {
            Self::Port(listener) => server.serve(listener).await,
            Self::Gateway(connections, _) => server.serve_connections(connections).await,
        }
    }
}

enum Certificate {
    SelfSigned,
    Files(TlsFiles<2>),
    Cluster,
}

/// Does all that can fail by a wrong flag, so that it fails before the node registers.
pub(crate) async fn bind(options: &ServingOptions) -> anyhow::Result<Listeners> {
    bind_for(options, None).await
}

/// The same, but opens no port for the kubelet API if its `callers` come from elsewhere.
pub(crate) async fn bind_for(options: &ServingOptions, callers: Option<Callers>) -> anyhow::Result<Listeners> {
    let (tls, certificate, client_ca_file) = load_tls(options).await?;
    let node_port = options.node_port.filter(|port| *port != 0);
    let address = SocketAddr::new(options.address, node_port.unwrap_or(options.port));
    let remedy = || format!("cannot listen on {address}, choose another --address or --port");
    let api = match (callers, options.server_address()) {
        (Some(callers), _) => callers,
        (None, Some(text)) => {
            Callers::Port(listen_at(text).await.with_context(|| format!("cannot listen on --server-address {text}"))?)
        }
        (None, None) => Callers::Port(listen(address).with_context(remedy)?),
    };
    let monitoring = bind_monitoring(options).await?;
    let port = if let Callers::Port(listener) = &api { node_port.unwrap_or(listener.local_addr()?.port()) } else { 0 };
    Ok(Listeners { options: options.clone(), api, port, monitoring, tls, certificate, client_ca_file })
}

async fn load_tls(options: &ServingOptions) -> anyhow::Result<(Arc<Tls>, Certificate, Option<TlsFiles<1>>)> {
    let tls = Arc::new(certificate::placeholder()?);
    let certificate = match options.certificate_source()? {
        CertificateSource::SelfSigned => Certificate::SelfSigned,
        CertificateSource::Cluster => Certificate::Cluster,
        CertificateSource::Files(paths) => Certificate::Files(
            TlsFiles::load("serving certificate", paths, &tls, |tls, [chain, key]| tls.set_certificate(chain, key))
                .await?,
        ),
    };
    let client_ca_file = match options.client_ca_file() {
        Some(path) => Some(TlsFiles::load("client CA", [path], &tls, |tls, [pem]| tls.set_client_ca(pem)).await?),
        None => None,
    };
    Ok((tls, certificate, client_ca_file))
}

async fn bind_monitoring(options: &ServingOptions) -> anyhow::Result<Option<TcpListener>> {
    let Some(text) = options.metrics_addr() else { return Ok(None) };
    listen_at(text).await.map(Some).with_context(|| format!("cannot listen on --metrics-addr {text}"))
}

/// Serves only the monitoring port. A standby counts as ready, since a Deployment would else never finish its rollout.
pub(crate) async fn serve_as_standby(options: &ServingOptions, metrics: &Metrics) -> anyhow::Error {
    // A mistake in the TLS files would else show only when the standby is needed.
    match load_tls(options).await.and(bind_monitoring(options).await) {
        Ok(Some(listener)) => match monitoring::serve(listener, metrics, &Readiness::default()).await {},
        Ok(None) => pending().await,
        Err(error) => error,
    }
}

impl Listeners {
    /// The port that the Node names, or 0 if it has none on this machine.
    pub(crate) fn port(&self) -> u16 {
        self.port
    }

    /// Serves the monitoring port, if there is one, without end. It starts before registration, so that `/readyz` can
    /// say what the node is waiting for.
    pub(crate) fn serve_monitoring(
        &mut self,
        metrics: Arc<Metrics>,
        readiness: Readiness,
    ) -> impl Future<Output = anyhow::Result<()>> + use<> {
        let listener = self.monitoring.take();
        async move {
            let Some(listener) = listener else { return pending().await };
            match monitoring::serve(listener, &metrics, &readiness).await {}
        }
    }

    /// Serves the kubelet API until it is dropped. It can fail only at its start.
    pub(crate) async fn serve(self, mut context: ServedNode) -> anyhow::Result<()> {
        let Self { options, api, port, tls, certificate, client_ca_file, .. } = self;
        if let (Value::Object(all), Value::Object(own)) = (&mut context.config, options.configz(port)) {
            all.extend(own);
        }
        let context = Arc::new(context);
        let endpoints = match &api {
            Callers::Port(_) => watch::channel(Some(Endpoint { ips: context.node_ips.clone(), port })).1,
            Callers::Gateway(_, endpoints) => endpoints.clone(),
        };
        // Nothing is served before that, so that no caller sees the self-signed certificate after a restart.
        let has_certificate = Notify::new();
        let renew_certificate = async {
            match certificate {
                Certificate::Files(files) => {
                    has_certificate.notify_one();
                    match files.watch().await {}
                }
                own => {
                    follow_address(matches!(own, Certificate::Cluster), endpoints, &context, &tls, &has_certificate)
                        .await
                }
            }
        };
        let server = Server::new(context.clone(), Arc::new(Reviews::new(context.client.clone())), tls.clone())
            .stream_timeouts(options.stream_idle_timeout, options.stream_creation_timeout);
        let serve_api = async {
            has_certificate.notified().await;
            let client_ca = match client_ca_file {
                Some(file) => ClientCa::File(file),
                // Callers wait in the backlog meanwhile, which is better than being refused.
                None => ClientCa::look_up(&context.client, &tls, &context.readiness).await,
            };
            let _ = tokio::time::timeout(FIRST_LIST_TIMEOUT, context.pods.wait_for_sync()).await;
            tokio::select! {
                never = client_ca.watch() => never,
                never = api.serve(server) => never,
            }
        };
        tokio::select! {
            failure = renew_certificate => match failure? {},
            never = serve_api => match never {},
        }
    }
}

/// Keeps a certificate for the node's address, which behind a gateway can change. It is self-signed until the cluster
/// has signed one, if `rotates`.
async fn follow_address(
    rotates: bool,
    mut endpoints: watch::Receiver<Option<Endpoint>>,
    context: &ServedNode,
    tls: &Tls,
    has_certificate: &Notify,
) -> anyhow::Result<Infallible> {
    loop {
        let ips = endpoints.wait_for(Option::is_some).await?.iter().flat_map(|endpoint| endpoint.ips.clone()).collect();
        let names = SubjectNames { node: context.node_name.clone(), ips };
        names.self_sign(tls)?;
        let rotation = Rotation::new(&context.client, tls, names, &context.root_dir);
        let restored = if rotates { rotation.restore().await } else { None };
        has_certificate.notify_one();
        tokio::select! {
            never = rotation.run(restored), if rotates => match never {},
            Ok(()) = endpoints.changed() => {}
            else => pending().await,
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        options: ServingOptions,
    }

    async fn bind_with(flags: &str) -> Result<Listeners, String> {
        let flags = Flags::parse_from(format!("node --address=127.0.0.1 {flags}").split(' '));
        bind(&flags.options).await.map_err(|error| format!("{error:#}"))
    }

    #[tokio::test]
    async fn a_wrong_flag_is_named_before_anything_is_served() {
        let first = bind_with("--port=0").await.unwrap();
        let port = first.port();
        for (flags, cause) in [
            (format!("--port={port}"), format!("cannot listen on 127.0.0.1:{port}")),
            (format!("--port=0 --metrics-addr=127.0.0.1:{port}"), "cannot listen on --metrics-addr".into()),
            ("--client-ca-file=/no/such".into(), "client CA /no/such: No such file".into()),
            ("--client-ca-file=/dev/null".into(), "client CA /dev/null: expected certificates".into()),
            ("--client-ca-file=/dev/zero".into(), "client CA /dev/zero: the file is over".into()),
            ("--tls-cert-file=a".into(), "give --tls-cert-file and --tls-private-key-file together".into()),
            ("--tls-cert-file=a --tls-private-key-file=b --rotate-server-certificates".into(), "not both".into()),
        ] {
            let error = bind_with(&flags).await.err().unwrap();
            assert!(error.contains(&cause), "{flags}: {error}");
        }
    }
}

//! The node's listeners: the kubelet API with its certificates and callers, and the port for monitoring.

mod cache;
mod certificate;
mod client_ca;
mod files;
mod monitoring;
mod options;
mod reviews;
mod rotation;
mod trial;

use std::future::pending;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use k8s_openapi::api::core::v1::Pod;
use outrigger_api::{Node, Server, Tls};
use outrigger_contract::Access;
use serde_json::Value;
use tokio::net::{TcpListener, TcpSocket};

use self::certificate::Names;
use self::client_ca::ClientCa;
use self::files::Files;
use self::options::CertificateSource;
pub(crate) use self::options::ServingOptions;
use self::reviews::Reviews;
use self::rotation::Rotation;
use crate::pods::Directory;
use crate::telemetry::metrics::Metrics;
use crate::telemetry::readiness::Readiness;

const BACKLOG: u32 = 1024;
/// How long callers wait at start for the node to know its pods.
const FIRST_LIST_LIMIT: Duration = Duration::from_secs(10);

/// What the listeners serve.
pub(crate) struct Context {
    pub(crate) client: kube::Client,
    pub(crate) node_name: String,
    pub(crate) node_ips: Vec<IpAddr>,
    pub(crate) root_dir: PathBuf,
    pub(crate) pods: Directory,
    pub(crate) access: Arc<dyn Access>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) readiness: Readiness,
    /// For `/configz`, which adds the listeners' own settings.
    pub(crate) config: Value,
}

/// Ports that are taken and files that are checked, with nothing served yet.
pub(crate) struct Listeners {
    options: ServingOptions,
    api: TcpListener,
    port: u16,
    monitoring: Option<TcpListener>,
    tls: Arc<Tls>,
    certificate: Certificate,
    client_ca_file: Option<Files<1>>,
}

enum Certificate {
    SelfSigned,
    Files(Files<2>),
    Cluster,
}

/// Does all that can fail by a wrong flag, so that it fails before the node registers.
pub(crate) async fn bind(options: &ServingOptions) -> anyhow::Result<Listeners> {
    let tls = Arc::new(certificate::placeholder()?);
    let certificate = match options.certificate_source()? {
        CertificateSource::SelfSigned => Certificate::SelfSigned,
        CertificateSource::Cluster => Certificate::Cluster,
        CertificateSource::Files(paths) => Certificate::Files(
            Files::load("serving certificate", paths, &tls, |tls, [chain, key]| tls.set_certificate(chain, key))
                .await?,
        ),
    };
    let client_ca_file = match options.client_ca_file() {
        Some(path) => Some(Files::load("client CA", [path], &tls, |tls, [pem]| tls.set_client_ca(pem)).await?),
        None => None,
    };
    let address = SocketAddr::new(options.address, options.port);
    let api =
        listen(address).with_context(|| format!("cannot listen on {address}, choose another --address or --port"))?;
    let monitoring = match options.metrics_addr() {
        Some(text) => Some(listen_at(text).await.with_context(|| format!("cannot listen on --metrics-addr {text}"))?),
        None => None,
    };
    let port = api.local_addr()?.port();
    Ok(Listeners { options: options.clone(), api, port, monitoring, tls, certificate, client_ca_file })
}

/// Takes an address as Go programs do, where `:PORT` is every interface.
async fn listen_at(text: &str) -> io::Result<TcpListener> {
    let host = if text.starts_with(':') { "0.0.0.0" } else { "" };
    listen(tokio::net::lookup_host(format!("{host}{text}")).await?.next().ok_or(io::ErrorKind::AddrNotAvailable)?)
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let open = |address: SocketAddr| {
        let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
        if address.is_ipv6() {
            rustix::net::sockopt::set_ipv6_v6only(&socket, false)?;
        }
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    if address.ip() == Ipv4Addr::UNSPECIFIED
        && let Ok(both_families) = open((Ipv6Addr::UNSPECIFIED, address.port()).into())
    {
        return Ok(both_families);
    }
    open(address)
}

impl Listeners {
    /// The port of the kubelet API.
    pub(crate) fn port(&self) -> u16 {
        self.port
    }

    /// Serves the monitoring port, if there is one, without end. It needs nothing of the cluster, and so can say that
    /// the node waits for it.
    pub(crate) fn monitor(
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
    pub(crate) async fn serve(self, mut context: Context) -> anyhow::Result<()> {
        let Self { options, api, port, tls, certificate, client_ca_file, .. } = self;
        if let (Value::Object(all), Value::Object(own)) = (&mut context.config, options.describe(port)) {
            all.extend(own);
        }
        let context = Arc::new(context);
        let names = Names { node: context.node_name.clone(), ips: context.node_ips.clone() };
        if !matches!(certificate, Certificate::Files(_)) {
            names.self_sign(&tls)?;
        }

        let keep_certificate = async {
            match certificate {
                Certificate::SelfSigned => pending().await,
                Certificate::Files(files) => files.follow().await,
                Certificate::Cluster => Rotation::new(&context.client, &tls, names, &context.root_dir).run().await,
            }
        };
        let server = Server::new(context.clone(), Arc::new(Reviews::new(context.client.clone())), tls.clone())
            .stream_timeouts(options.stream_idle_timeout, options.stream_creation_timeout);
        let serve_api = async {
            let client_ca = match client_ca_file {
                Some(file) => ClientCa::File(file),
                // Callers wait in the backlog meanwhile, which is better than being refused.
                None => ClientCa::look_up(&context.client, &tls, &context.readiness).await,
            };
            let _ = tokio::time::timeout(FIRST_LIST_LIMIT, context.pods.complete()).await;
            tokio::select! {
                never = client_ca.follow() => never,
                never = server.serve(api) => never,
            }
        };
        tokio::select! {
            biased;
            never = keep_certificate => match never {},
            never = serve_api => match never {},
        }
    }
}

impl Node for Context {
    fn name(&self) -> &str {
        &self.node_name
    }

    fn node_of(&self, namespace: &str, name: &str) -> Option<String> {
        self.pods.node_of(namespace, name)
    }

    fn access(&self) -> &dyn Access {
        &*self.access
    }

    fn pod(&self, namespace: &str, name: &str) -> Option<Pod> {
        self.pods.find(namespace, name)
    }

    fn pods(&self) -> Vec<Pod> {
        self.pods.list()
    }

    fn metrics(&self) -> String {
        self.metrics.encode()
    }

    fn configuration(&self) -> Value {
        self.config.clone()
    }

    fn count_streams(&self, change: i64) {
        self.metrics.open_streams.add(change);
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

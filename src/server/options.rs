//! The flags of the node's listeners.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::time::Duration;

use crate::config::duration;

// The paths are strings because an empty variable means none, as it does to the Go virtual-kubelet.
#[derive(clap::Args, Clone, Debug)]
pub(crate) struct ServingOptions {
    /// The address that the kubelet API listens on; 0.0.0.0 is all of them, IPv6 too.
    #[arg(long, value_name = "IP", default_value_t = Ipv4Addr::UNSPECIFIED.into())]
    pub(crate) address: IpAddr,
    /// The port of the kubelet API; 0 is any free one.
    #[arg(long, env = "KUBELET_PORT", default_value_t = 10250)]
    pub(crate) port: u16,
    /// kwok's flag for the port that the Node names. It also replaces --port, unless --server-address is given.
    #[arg(long, value_name = "PORT")]
    pub(crate) node_port: Option<u16>,
    /// kwok's flag for where the kubelet API listens. It replaces --address and --port.
    #[arg(long, value_name = "[IP]:PORT")]
    server_address: Option<String>,
    /// The CA of callers' client certificates [default: the cluster's].
    #[arg(long, value_name = "FILE", env = "APISERVER_CA_CERT_LOCATION")]
    client_ca_file: Option<String>,
    /// The serving certificate, read again when it changes [default: a self-signed one].
    #[arg(long, value_name = "FILE", env = "APISERVER_CERT_LOCATION")]
    tls_cert_file: Option<String>,
    /// The key of --tls-cert-file.
    #[arg(long, value_name = "FILE", env = "APISERVER_KEY_LOCATION")]
    tls_private_key_file: Option<String>,
    /// Request the serving certificate from the cluster, and renew it.
    #[arg(long)]
    pub(crate) rotate_server_certificates: bool,
    /// How long an exec, attach or port-forward may carry nothing; 0 is for ever.
    #[arg(long, value_name = "DURATION", default_value = "4h", value_parser = duration::parse)]
    pub(super) stream_idle_timeout: Duration,
    /// How long a client may take to open the streams of one exec, attach or forwarded connection.
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = duration::parse)]
    pub(super) stream_creation_timeout: Duration,
    /// Where to serve /metrics, /livez and /readyz over plain HTTP with no credentials, such as :10255.
    #[arg(long, value_name = "[IP]:PORT")]
    metrics_addr: Option<String>,
}

/// Where the serving certificate comes from.
pub(super) enum CertificateSource {
    SelfSigned,
    /// The certificate and its key.
    Files([PathBuf; 2]),
    Cluster,
}

fn non_empty(value: Option<&String>) -> Option<&str> {
    value.map(String::as_str).filter(|value| !value.is_empty())
}

impl ServingOptions {
    pub(crate) fn client_ca_file(&self) -> Option<PathBuf> {
        non_empty(self.client_ca_file.as_ref()).map(PathBuf::from)
    }

    pub(super) fn server_address(&self) -> Option<&str> {
        non_empty(self.server_address.as_ref())
    }

    pub(super) fn metrics_addr(&self) -> Option<&str> {
        non_empty(self.metrics_addr.as_ref())
    }

    pub(super) fn certificate_source(&self) -> anyhow::Result<CertificateSource> {
        let files = (non_empty(self.tls_cert_file.as_ref()), non_empty(self.tls_private_key_file.as_ref()));
        Ok(match (files, self.rotate_server_certificates) {
            ((None, None), false) => CertificateSource::SelfSigned,
            ((None, None), true) => CertificateSource::Cluster,
            ((Some(certificate), Some(key)), false) => CertificateSource::Files([certificate.into(), key.into()]),
            ((Some(_), Some(_)), true) => {
                anyhow::bail!("give --rotate-server-certificates or --tls-cert-file, not both")
            }
            _ => anyhow::bail!("give --tls-cert-file and --tls-private-key-file together"),
        })
    }

    /// These settings under their names in a kubelet's configuration.
    pub(super) fn configz(&self, port: u16) -> serde_json::Value {
        serde_json::json!({
            "address": self.address,
            "port": port,
            "tlsCertFile": non_empty(self.tls_cert_file.as_ref()),
            "tlsPrivateKeyFile": non_empty(self.tls_private_key_file.as_ref()),
            "serverTLSBootstrap": self.rotate_server_certificates,
            "streamingConnectionIdleTimeout": format!("{}s", self.stream_idle_timeout.as_secs_f64()),
            "authentication": {
                "anonymous": {"enabled": false},
                "webhook": {"enabled": true},
                "x509": {"clientCAFile": self.client_ca_file()},
            },
            "authorization": {"mode": "Webhook"},
        })
    }
}

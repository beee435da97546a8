//! The flags of a node.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use k8s_openapi::api::core::v1::Taint;
use outrigger_contract::NodeFacts;

use super::adoption::AdoptionOptions;
use super::ignored_flags::IgnoredFlags;
use crate::client::Source;
use crate::client::throttle::Throttle;
use crate::config::{Setup, duration};
use crate::controllers::eviction::EvictionOptions;
use crate::controllers::reports::ReportOptions;
use crate::inputs::ApiAddress;
use crate::network::NetworkOptions;
use crate::node::{ClientCertificate, DEFAULT_LEASE_DURATION, Fleet, Member, RootDir, facts, taint};
use crate::server::ServingOptions;
use crate::telemetry::TraceOptions;

#[derive(clap::Args, Clone, Debug)]
pub(crate) struct NodeOptions {
    /// The backend's settings, in JSON or YAML.
    #[arg(long, value_name = "FILE")]
    pub(crate) provider_config: Option<PathBuf>,
    /// The node's name.
    #[arg(long, value_name = "NAME", env = "DEFAULT_NODE_NAME", default_value = "virtual-kubelet", value_parser = dns_name)]
    pub(crate) nodename: String,
    /// Runs a fleet of this many mock nodes, named NAME-0 and up.
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=10_000))]
    pub(crate) nodes: Option<u16>,
    #[command(flatten)]
    pub(crate) adoption: AdoptionOptions,
    /// How long a node's Lease lasts. It is renewed four times in that time; 0 is the default.
    #[arg(long, value_name = "N", default_value_t = DEFAULT_LEASE_DURATION.as_secs(), value_parser = lease_seconds)]
    pub(super) node_lease_duration_seconds: u64,
    /// Lets several replicas share the node's name. One serves it, and another takes over if that one fails.
    #[arg(long)]
    pub(crate) leader_elect: bool,
    /// How to reach the API server [default: $KUBECONFIG, ~/.kube/config, or the service account of the pod that this runs in]
    #[arg(long, value_name = "FILE")]
    pub(crate) kubeconfig: Option<PathBuf>,
    /// Credentials with which the node asks for its client certificate and writes --kubeconfig, if that is missing or has expired. It renews the certificate.
    #[arg(long, value_name = "FILE", requires = "kubeconfig")]
    pub(crate) bootstrap_kubeconfig: Option<PathBuf>,
    /// Renews the client certificate of --kubeconfig before it expires, and replaces that file.
    #[arg(long, requires = "kubeconfig")]
    rotate_certificates: bool,
    /// Requests a second to the API server, its leases, Nodes and watches aside; 0 is no limit.
    #[arg(long, value_name = "N", default_value_t = 0.0, value_parser = rate)]
    kube_api_qps: f64,
    /// How many requests may go at once under --kube-api-qps.
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..))]
    kube_api_burst: u16,
    /// Where pods, images and certificates are kept [default: /var/lib/outrigger/NAME for root, else ~/.local/state/outrigger/NAME]
    #[arg(long, value_name = "DIR")]
    pub(crate) root_dir: Option<PathBuf>,
    /// The address at which the API server reaches the node; two for dual stack [default: the one that leads to the API server]
    #[arg(long, value_name = "IP", env = "VKUBELET_POD_IP", value_delimiter = ',')]
    pub(crate) node_ip: Vec<IpAddr>,
    /// More labels for the node.
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = label)]
    pub(crate) node_labels: Vec<(String, String)>,
    /// Registers the node without its taint, so that any pod may be scheduled to it.
    #[arg(long)]
    pub(super) disable_taint: bool,
    /// A ClusterRole that becomes the owner of each Node that this creates, so that deleting the role deletes the Node.
    #[arg(long, value_name = "CLUSTERROLE")]
    pub(crate) node_owner: Option<String>,
    /// The key of the node's taint.
    #[arg(long, value_name = "KEY", default_value = "virtual-kubelet.io/provider")]
    pub(super) taint: String,
    /// The operating system that the node claims to have.
    #[arg(long, value_enum, default_value = "linux")]
    pub(super) os: Os,
    /// Runs only the pods of this namespace.
    #[arg(long, value_name = "NAME", value_parser = dns_name)]
    pub(crate) namespace: Option<String>,
    /// How many pods are handed to the backend at a time.
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..))]
    pub(super) pod_sync_workers: u16,
    /// The cluster's DNS servers, for pods' resolv.conf.
    #[arg(long, value_name = "IP", value_delimiter = ',')]
    pub(crate) cluster_dns: Vec<IpAddr>,
    /// The cluster's DNS domain.
    #[arg(long, value_name = "DOMAIN", default_value = "cluster.local")]
    pub(super) cluster_domain: String,
    /// The resolver file that pods' own start from; empty for none [default: /etc/resolv.conf]
    #[arg(long, value_name = "FILE", value_parser = |path: &str| Ok::<_, String>(PathBuf::from(path)))]
    pub(super) resolv_conf: Option<PathBuf>,
    /// Where pods reach the API server, if they cannot route to its Service.
    #[arg(long, value_name = "HOST[:PORT]")]
    pub(super) pod_api_server: Option<ApiAddress>,
    /// Which of pods' events to post [default: warning for the mock, else all]
    #[arg(long, value_enum)]
    pub(super) events: Option<EventLevel>,
    /// How long the start waits for the API server; 0 is without end [default: 10s at first, and 0 once the root folder has been used]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    pub(crate) startup_timeout: Option<Duration>,
    /// Makes a volume for each claim on this node whose StorageClass has the provisioner outrigger/local.
    #[arg(long)]
    pub(crate) provision_volumes: bool,
    #[command(flatten)]
    pub(crate) network: NetworkOptions,
    #[command(flatten)]
    pub(super) eviction: EvictionOptions,
    #[command(flatten)]
    pub(crate) serving: ServingOptions,
    #[command(flatten)]
    pub(crate) reports: ReportOptions,
    #[command(flatten)]
    pub(crate) trace: TraceOptions,
    #[command(flatten)]
    ignored: IgnoredFlags,
}

impl NodeOptions {
    /// Those of `--nodes`, if it is given.
    pub(crate) fn numbered_members(&self) -> anyhow::Result<Option<Vec<Member>>> {
        let member = |number| {
            let name = format!("{}-{number}", self.nodename);
            dns_name(&name).map_err(|remedy| anyhow::anyhow!("--nodename is too long for node {name}: {remedy}"))?;
            Ok(Member { name, number: Some(number), group: None })
        };
        self.nodes.map(|count| (0..count).map(member).collect()).transpose()
    }

    /// The nodes of any backend but the mock.
    pub(crate) fn plain_fleet(&self) -> anyhow::Result<Fleet> {
        self.adoption.refuse()?;
        let single = || vec![Member { name: self.nodename.clone(), ..Member::default() }];
        Ok(Fleet { members: self.numbered_members()?.unwrap_or_else(single), ..Fleet::default() })
    }

    /// Set if the node renews its client certificate.
    pub(super) fn client_certificate(&self) -> std::io::Result<Option<ClientCertificate>> {
        let bootstrap = self.bootstrap_kubeconfig.as_deref().map(Source::file);
        let kubeconfig = self.kubeconfig.as_ref().filter(|_| self.rotate_certificates || bootstrap.is_some());
        let kubeconfig = kubeconfig.map(std::path::absolute).transpose()?;
        Ok(kubeconfig.map(|kubeconfig| ClientCertificate { node: self.nodename.clone(), kubeconfig, bootstrap }))
    }

    pub(super) fn throttle(&self) -> Option<Throttle> {
        (self.kube_api_qps > 0.0).then(|| Throttle::new(self.kube_api_qps, self.kube_api_burst))
    }

    /// The root folder, as an absolute path.
    pub(crate) fn root_dir(&self) -> std::io::Result<PathBuf> {
        std::path::absolute(self.root_dir.clone().unwrap_or_else(|| RootDir::default_path(&self.nodename)))
    }

    /// What a backend is opened with, before the node has anything to offer it.
    pub(crate) fn setup(&self) -> std::io::Result<Setup> {
        Ok(Setup::new(self.nodename.clone(), self.root_dir()?, self.provider_config.clone()))
    }

    /// A backend that does not keep state gets a root folder only if one is named, or reports need it.
    pub(crate) fn needs_root(&self, keeps_state: bool) -> bool {
        keeps_state || self.reports.keeps_state() || self.root_dir.is_some()
    }

    pub(crate) fn traces(&self, backend: Option<&str>) -> TraceOptions {
        self.trace.of_node(&self.nodename, self.os.name(), backend)
    }

    /// Refuses the flags that do not go with what the backend `name` declares.
    pub(crate) fn check_backend(
        &self,
        fleet: &Fleet,
        name: &str,
        is_simulated: bool,
        is_linux_only: bool,
    ) -> anyhow::Result<()> {
        anyhow::ensure!(self.nodes.is_none() || is_simulated, "--nodes needs --provider mock");
        let renews = self.rotate_certificates || self.bootstrap_kubeconfig.is_some();
        anyhow::ensure!(fleet.is_single() || !renews, "a node's own certificate cannot serve a fleet");
        let has_no_node = self.network.gateway.is_some() && fleet.members.is_empty();
        anyhow::ensure!(!has_no_node, "--gateway needs a Node of the process's own: add --nodes 1");
        anyhow::ensure!(self.os == Os::Linux || !is_linux_only, "--provider {name} runs Linux only: leave out --os");
        Ok(())
    }

    /// The node's taint, unless it is disabled.
    pub(crate) fn taint(&self, backend: &str) -> anyhow::Result<Option<Taint>> {
        (!self.disable_taint).then(|| taint::from_env(&self.taint, backend)).transpose()
    }

    /// All facts but the node's addresses and allocatable resources, which are known later.
    pub(crate) async fn facts(&self) -> anyhow::Result<NodeFacts> {
        let mut facts = facts::machine_facts(&self.nodename, self.resolv_conf.as_deref()).await?;
        facts.cluster_dns = self.cluster_dns.clone();
        facts.cluster_domain = self.cluster_domain.clone();
        facts.pod_max_pids = self.eviction.pod_max_pids();
        Ok(facts)
    }

    /// A warning for each flag that was given and has no effect.
    pub(super) fn warnings(&self) -> impl Iterator<Item = String> {
        self.ignored.0.iter().cloned().chain(self.trace.warnings()).chain(self.eviction.warnings())
    }

    /// The settings for `/configz`, under a kubelet's names where it has them.
    pub(super) fn configz(&self, provider: &str) -> serde_json::Value {
        let mut config = serde_json::json!({
            "provider": provider,
            "clusterDNS": self.cluster_dns,
            "clusterDomain": self.cluster_domain,
            "resolvConf": self.resolv_conf.as_ref().map_or("/etc/resolv.conf".into(), |path| path.to_string_lossy()),
            "podSyncWorkers": self.pod_sync_workers,
            "kubeAPIQPS": self.kube_api_qps,
            "kubeAPIBurst": self.kube_api_burst,
        });
        self.eviction.add_to_configz(&mut config);
        config
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum EventLevel {
    All,
    Warning,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Os {
    Linux,
    Windows,
}

impl Os {
    pub(super) fn name(self) -> &'static str {
        if self == Self::Linux { "linux" } else { "windows" }
    }
}

pub(crate) fn dns_name(name: &str) -> Result<String, &'static str> {
    let is_label = |label: &str| {
        let is_plain = label.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-');
        is_plain && !label.is_empty() && !label.starts_with('-') && !label.ends_with('-')
    };
    // The name is also the value of a label, which holds no more.
    let is_valid = name.len() <= 63 && name.split('.').all(is_label);
    is_valid.then(|| name.to_owned()).ok_or("use at most 63 lower-case letters, digits, dashes and dots")
}

fn rate(text: &str) -> Result<f64, &'static str> {
    let is_usable = |rate: &f64| *rate == 0.0 || (1.0..=1e6).contains(rate);
    text.parse().ok().filter(is_usable).ok_or("write a number from 1 to 1000000, or 0 for no limit")
}

fn lease_seconds(text: &str) -> Result<u64, &'static str> {
    match text.parse() {
        Ok(0) => Ok(DEFAULT_LEASE_DURATION.as_secs()),
        Ok(seconds @ 8..=3600) => Ok(seconds),
        _ => Err("write a number from 8 to 3600"),
    }
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(key, _)| !key.trim().is_empty());
    pair.map(|(key, value)| (key.trim().to_owned(), value.trim().to_owned())).ok_or("write KEY=VALUE")
}

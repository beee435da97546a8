//! A throw-away Kubernetes control plane made of the real programs, which are taken from `PATH`.
//!
//! `outrigger dev`, the end-to-end tests and the benchmark all start theirs with it.

mod pki;
pub mod ports;
mod program;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::json;

pub use self::pki::{Authority, Pair};
pub use self::program::{Launch, Program};

const SERVICE_RANGE: &str = "10.96.0.0/16";
const API_SERVICE_IP: &str = "10.96.0.1";

/// Where a control plane lives.
pub struct Options {
    /// A folder that others cannot read, for keys and etcd's data.
    pub state: PathBuf,
    /// A folder for one log per program.
    pub logs: PathBuf,
    /// The API server's address.
    pub address: SocketAddr,
    /// etcd's client and peer ports, on loopback.
    pub etcd_ports: [u16; 2],
    /// More flags for the API server. `{ca}` in one stands for the file of the cluster's CA.
    pub api_server_flags: Vec<String>,
    /// More flags for the controller manager.
    pub controller_manager_flags: Vec<String>,
}

/// A running control plane. Dropping it kills its programs.
pub struct ControlPlane {
    /// kube-apiserver.
    pub api_server: Program,
    /// etcd, the scheduler and the controller manager.
    pub others: [Program; 3],
    /// A kubeconfig with full rights.
    pub kubeconfig: PathBuf,
    /// A client with full rights.
    pub client: kube::Client,
    /// Makes credentials that this cluster accepts.
    pub issuer: Issuer,
}

/// Hands out credentials for one cluster.
pub struct Issuer {
    /// The cluster's CA.
    pub authority: Authority,
    server: SocketAddr,
}

impl Issuer {
    /// A client certificate for a user in a group.
    pub fn client(&self, user: &str, group: &str) -> Result<Pair> {
        self.authority.issue(user, Some(group), &[])
    }

    /// Writes a kubeconfig beside the client certificate `pair`.
    pub fn kubeconfig(&self, pair: &Pair) -> Result<PathBuf> {
        let server = format!("https://{}", self.server);
        let cluster = json!({"server": server, "certificate-authority": self.authority.pair.certificate});
        let user = json!({"client-certificate": pair.certificate, "client-key": pair.key});
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "outrigger",
            "clusters": [{"name": "outrigger", "cluster": cluster}],
            "users": [{"name": "outrigger", "user": user}],
            "contexts": [{"name": "outrigger", "context": {"cluster": "outrigger", "user": "outrigger"}}],
        });
        let path = pair.certificate.with_extension("kubeconfig");
        pki::write(&path, &config.to_string())?;
        Ok(path)
    }
}

impl ControlPlane {
    /// Starts the programs, and returns once pods can be created in the namespace `default`.
    pub async fn start(options: &Options) -> Result<Self> {
        let issuer = Issuer { authority: Authority::create(&options.state.join("pki"))?, server: options.address };
        let kubeconfig = issuer.kubeconfig(&issuer.client("admin", "system:masters")?)?;
        let client = connect(&kubeconfig).await?;
        let ca = &issuer.authority.pair;
        let token_key = pki::signing_key(&options.state.join("service-accounts"))?;

        // Whoever reaches etcd owns the cluster, and other users share the loopback: so it has a CA of its own.
        let etcd_authority = Authority::create(&options.state.join("etcd-pki"))?;
        let etcd_pair = etcd_authority.issue("etcd", None, &[Ipv4Addr::LOCALHOST.to_string()])?;
        let etcd_ca = &etcd_authority.pair.certificate;
        let etcd = etcd(options, &etcd_pair, etcd_ca).start().await?;
        let api_server = api_server(options, &issuer, &token_key)?
            .flag("feature-gates", feature_gates().await)
            .flag("etcd-servers", format!("https://127.0.0.1:{}", options.etcd_ports[0]))
            .flag("etcd-cafile", etcd_ca)
            .flag("etcd-certfile", &etcd_pair.certificate)
            .flag("etcd-keyfile", &etcd_pair.key)
            .start()
            .await?;
        Program::wait_until(&[&etcd, &api_server], async || answers(&client, "/readyz").await).await?;

        let controller = |name| {
            Launch::new(name, options.logs.join(format!("{name}.log"))).flag("kubeconfig", &kubeconfig).args([
                "--leader-elect=false",
                "--secure-port=0",
                "--kube-api-qps=1000",
                "--kube-api-burst=1000",
            ])
        };
        let scheduler = controller("kube-scheduler").start().await?;
        let manager = controller("kube-controller-manager")
            .flag("root-ca-file", &ca.certificate)
            .flag("service-account-private-key-file", &token_key.key)
            .flag("cluster-signing-cert-file", &ca.certificate)
            .flag("cluster-signing-key-file", &ca.key)
            // Its default is a system folder, which it would create.
            .flag("flex-volume-plugin-dir", options.state.join("flex-volumes"))
            .args(&options.controller_manager_flags)
            .start()
            .await?;
        let plane = Self { api_server, others: [etcd, scheduler, manager], kubeconfig, client, issuer };
        for object in ["serviceaccounts/default", "configmaps/kube-root-ca.crt"] {
            let path = format!("/api/v1/namespaces/default/{object}");
            Program::wait_until(&plane.programs(), async || answers(&plane.client, &path).await).await?;
        }
        Ok(plane)
    }

    /// All four programs, the API server last.
    pub fn programs(&self) -> Vec<&Program> {
        self.others.iter().chain([&self.api_server]).collect()
    }

    /// Waits until `program` has made the node `name` Ready and the cluster has lifted its taint for new nodes.
    pub async fn node_ready(client: &kube::Client, name: &str, program: &Program) -> Result<()> {
        let nodes = kube::Api::<k8s_openapi::api::core::v1::Node>::all(client.clone());
        Program::wait_until(&[program], async || {
            let Ok(Ok(node)) = tokio::time::timeout(REPLY_TIMEOUT, nodes.get(name)).await else { return false };
            let conditions = node.status.and_then(|status| status.conditions).unwrap_or_default();
            let taints = node.spec.and_then(|spec| spec.taints).unwrap_or_default();
            conditions.iter().any(|condition| condition.type_ == "Ready" && condition.status == "True")
                && taints.iter().all(|taint| taint.key != "node.kubernetes.io/not-ready")
        })
        .await
    }
}

const REPLY_TIMEOUT: Duration = Duration::from_secs(5);

/// A client that ignores the environment's proxy.
pub async fn connect(kubeconfig: &Path) -> Result<kube::Client> {
    let file = Kubeconfig::read_from(kubeconfig).with_context(|| format!("cannot read {}", kubeconfig.display()))?;
    let mut config = kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
    config.proxy_url = None;
    Ok(config.try_into()?)
}

/// Whether a GET of `path` succeeds.
pub async fn answers(client: &kube::Client, path: &str) -> bool {
    let Ok(request) = http::Request::get(path).body(Vec::new()) else { return false };
    matches!(tokio::time::timeout(REPLY_TIMEOUT, client.request_text(request)).await, Ok(Ok(_)))
}

fn etcd(options: &Options, pair: &Pair, ca: &Path) -> Launch {
    let [clients, peers] = options.etcd_ports.map(|port| format!("https://127.0.0.1:{port}"));
    let mut launch = Launch::new("etcd", options.logs.join("etcd.log"))
        .flag("data-dir", options.state.join("etcd"))
        .flag("listen-client-urls", &clients)
        .flag("advertise-client-urls", &clients)
        .flag("listen-peer-urls", &peers)
        .flag("initial-advertise-peer-urls", &peers)
        .flag("initial-cluster", format!("default={peers}"))
        .args(["--unsafe-no-fsync", "--client-cert-auth", "--peer-client-cert-auth"]);
    for side in ["", "peer-"] {
        launch = launch
            .flag(&format!("{side}cert-file"), &pair.certificate)
            .flag(&format!("{side}key-file"), &pair.key)
            .flag(&format!("{side}trusted-ca-file"), ca);
    }
    launch
}

/// Streaming lists need etcd 3.5. Pods keep their `observedGeneration` by default from 1.34; 1.32 has no such gate.
async fn feature_gates() -> &'static str {
    match tokio::process::Command::new("kube-apiserver").arg("--version").kill_on_drop(true).output().await {
        Ok(version) if version.stdout.starts_with(b"Kubernetes v1.33.") => {
            "WatchList=false,PodObservedGenerationTracking=true"
        }
        _ => "WatchList=false",
    }
}

fn api_server(options: &Options, issuer: &Issuer, token_key: &Pair) -> Result<Launch> {
    let ip: IpAddr = options.address.ip();
    let ca = &issuer.authority.pair.certificate;
    let names = [ip.to_string(), API_SERVICE_IP.into(), "kubernetes.default.svc".into()];
    let serving = issuer.authority.issue("kube-apiserver", None, &names)?;
    let to_nodes = issuer.client("kube-apiserver-kubelet-client", "system:masters")?;
    Ok(Launch::new("kube-apiserver", options.logs.join("kube-apiserver.log"))
        .flag("bind-address", ip.to_string())
        .flag("advertise-address", ip.to_string())
        .flag("secure-port", options.address.port().to_string())
        .flag("tls-cert-file", &serving.certificate)
        .flag("tls-private-key-file", &serving.key)
        .flag("client-ca-file", ca)
        .flag("kubelet-client-certificate", &to_nodes.certificate)
        .flag("kubelet-client-key", &to_nodes.key)
        .flag("service-account-key-file", &token_key.certificate)
        .flag("service-account-signing-key-file", &token_key.key)
        .flag("service-cluster-ip-range", SERVICE_RANGE)
        .args([
            "--service-account-issuer=https://kubernetes.default.svc",
            "--kubelet-preferred-address-types=InternalIP",
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=NodeRestriction",
            "--allow-privileged",
            "--enable-bootstrap-token-auth",
        ])
        // Endpoints may not hold a loopback address.
        .args(ip.is_loopback().then_some("--endpoint-reconciler-type=none"))
        .args(options.api_server_flags.iter().map(|flag| flag.replace("{ca}", &ca.to_string_lossy()))))
}

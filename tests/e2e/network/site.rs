//! A cluster with kube-proxy, CoreDNS and the chart's gateway, and machines outside it that reach only its API server.

use std::fs::{self, Permissions};
use std::net::Ipv4Addr;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::{Context, Result};
use outrigger_control_plane::ControlPlane;
use serde_json::{Value, json};
use tokio::sync::{Mutex, MutexGuard};

use crate::harness::*;

/// The namespace of the gateway, and the name of its release.
pub(super) const GATEWAY: &str = "gateway";
pub(super) const GATEWAY_POD: &str = "outrigger-gateway-0";
/// Not the other clusters' range, which no rule of kube-proxy's may touch.
const SERVICES: &str = "10.97.0.0/16";
const NAME_SERVER: &str = "10.97.0.10";
const NOBODY: u32 = 65534;

pub(super) struct Site {
    pub(super) cluster: Cluster,
    /// Has a CNI bridge, and runs the gateway, its stand-ins and the far end of each case.
    pub(super) inside: Node,
    /// For requests about the gateway's namespace.
    pub(super) admin: Case,
    _daemons: [Program; 2],
    _alone: MutexGuard<'static, ()>,
}

/// A node that runs as `nobody`, in a network namespace of its own.
pub(super) struct Edge {
    pub(super) node: Node,
    pub(super) address: Ipv4Addr,
    namespace: Program,
}

fn tool(name: &str) -> PathBuf {
    tools().join("network").join(name)
}

fn path_with_tools() -> String {
    format!("{}:{}", tool("").display(), std::env::var("PATH").unwrap_or_default())
}

fn nsenter(namespace: &Program) -> Result<String> {
    Ok(format!("--net=/proc/{}/ns/net", namespace.pid().context("the namespace's process has ended")?))
}

impl Site {
    pub(super) async fn start() -> Result<Self> {
        static ALONE: Mutex<()> = Mutex::const_new(());
        let _alone = queued(ALONE.lock()).await;
        let image = crate::packages::make("image", &["SSH="]).await?;
        let cluster = Cluster::private(&[&format!("--service-cluster-ip-range={SERVICES}")]).await?;
        let inside = cluster.node(Backend::Local).name("inside").flag(format!("--cluster-dns={NAME_SERVER}"));
        let inside = inside.flag(format!("--pod-api-server={HOST}:{}", cluster.port)).start().await?;
        output(*BINARY, &["image", "import", &format!("--root-dir={}", inside.root.display()), &image]).await?;
        let admin = Case::open(inside.target()).await?;
        let _daemons = start_services(&cluster, &admin).await?;
        cluster.kubectl(&["create", "namespace", GATEWAY]).await?;
        cluster.kubectl(&["label", "namespace", GATEWAY, "pod-security.kubernetes.io/enforce=restricted"]).await?;
        let site = Self { cluster, inside, admin, _daemons, _alone };
        site.install(json!({})).await?;
        Ok(site)
    }

    /// Installs or upgrades the gateway, and waits until it is ready.
    pub(super) async fn install(&self, gateway: Value) -> Result<()> {
        let values = json!({
            "node": {"enabled": false},
            "gateway": gateway.with(json!({"enabled": true})),
            "image": {"pullPolicy": "Never"},
            "nodeSelector": {"kubernetes.io/hostname": self.inside.name},
            "tolerations": [{"key": "virtual-kubelet.io/provider", "operator": "Exists"}],
        });
        crate::chart::install(&self.cluster, GATEWAY, values).await?;
        within("the gateway", self.cluster.kubectl(&["-n", GATEWAY, "rollout", "status", "statefulset"]))
            .await?
            .map(drop)
    }

    pub(super) fn pods_path(&self, rest: &str) -> String {
        format!("/api/v1/namespaces/{GATEWAY}/pods{rest}")
    }

    pub(super) async fn gateway_address(&self) -> Result<Ipv4Addr> {
        address_of(&Pod(self.admin.get(&self.pods_path(&format!("/{GATEWAY_POD}"))).await?))
    }

    /// The stand-ins that name `text` as their borrower, and are not being deleted.
    pub(super) async fn stand_ins_of(&self, text: &str) -> Result<Vec<Pod>> {
        let all = self.admin.list(&self.pods_path("")).await?.into_iter().map(Pod);
        let names = |pod: &Pod| pod["metadata"]["annotations"].to_string().contains(text);
        Ok(all.filter(|pod| names(pod) && pod["metadata"]["deletionTimestamp"].is_null()).collect())
    }

    /// Places a pod's spec in the cluster.
    pub(super) fn inside(&self, spec: Value) -> Value {
        spec.with(json!({"nodeSelector": {"kubernetes.io/hostname": self.inside.name}}))
    }

    /// Starts a node that uses the gateway, with no firewall around it.
    pub(super) async fn with_gateway(&self, builder: NodeBuilder<'_>) -> Result<Node> {
        let node = builder.flag(format!("--gateway={GATEWAY}")).without("--cluster-dns").spawn().await?;
        ControlPlane::node_ready(&self.cluster.client, &node.name, &node.program).await.map(|()| node)
    }

    /// Nothing can dial it, and it can dial only the API server and, for `--gateway-address`, the gateway's TLS port.
    pub(super) async fn edge(&self, name: &str, flags: &[&str]) -> Result<Edge> {
        static NEXT: AtomicU8 = AtomicU8::new(1);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let namespace =
            Launch::new("unshare", log_file("namespace")).args(["--net", "sleep", "infinity"]).start().await?;
        let pid = namespace.pid().context("no pid")?;
        Program::wait_until(&[&namespace], async || {
            fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|it| it == "sleep\n")
        })
        .await?;
        let (outside, port) = (format!("10.76.{number}"), self.cluster.port);
        let script = format!(
            "PATH={}; ip link add edge{number} type veth peer name eth0 netns {pid}
            ip address add {outside}.1/24 dev edge{number}; ip link set edge{number} up",
            path_with_tools()
        );
        output("sh", &["-ec", &script]).await?;

        let home = scratch("edge");
        for open in home.ancestors().take(2) {
            fs::set_permissions(open, Permissions::from_mode(0o755))?;
        }
        chown(&home, Some(NOBODY), Some(NOBODY))?;
        let at = |file: &str| home.join(file).display().to_string();
        let identity = self.cluster.user(&format!("system:node:{name}"), "system:nodes")?;
        let flatten = [&format!("--kubeconfig={}", identity.kubeconfig.display()), "config", "view", "--flatten"];
        fs::write(at("kubeconfig"), output("kubectl", &flatten).await?)?;
        for (from, to) in [(Path::new(*BINARY), "outrigger"), (&self.cluster.ca_file, "ca.crt")] {
            fs::copy(from, at(to))?;
            chown(at(to), Some(NOBODY), None)?;
        }
        fs::write(at("settings.json"), json!({"allowHostImage": true}).to_string())?;
        registry().await?;
        output("crane", &["pull", &format!("{REGISTRY}/busybox:1"), &at("busybox.tar")]).await?;
        let as_nobody =
            ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "--pdeathsig=KILL", &at("outrigger")];
        let root = format!("--root-dir={}", at("root"));
        output(as_nobody[0], &[&as_nobody[1..], &["image", "import", &root, &at("busybox.tar")]].concat()).await?;

        let enter = nsenter(&namespace)?;
        let firewall = format!(
            "PATH={}; ip link set lo up; ip address add {outside}.2/24 dev eth0; ip link set eth0 up
            ip route add default via {outside}.1
            iptables -A INPUT -i lo -j ACCEPT; iptables -A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT
            iptables -A OUTPUT -o lo -j ACCEPT; iptables -A OUTPUT -p tcp -d {HOST} --dport {port} -j ACCEPT
            iptables -A OUTPUT -p tcp --dport 10260 -j ACCEPT; iptables -P INPUT DROP; iptables -P OUTPUT DROP",
            path_with_tools()
        );
        output("nsenter", &[&enter, "sh", "-ec", &firewall]).await?;
        let node = self.cluster.node(Backend::Local).name(name).program(Path::new("nsenter"));
        let node = node
            .leading(&[&[enter.as_str()], &as_nobody[..]].concat())
            .env("PATH", format!("{}:/usr/bin:/bin", home.display()));
        let own = [
            root,
            format!("--gateway={GATEWAY}"),
            format!("--kubeconfig={}", at("kubeconfig")),
            format!("--client-ca-file={}", at("ca.crt")),
            format!("--provider-config={}", at("settings.json")),
            "--resolv-conf=".into(),
        ];
        let node = own.iter().map(String::as_str).chain(flags.iter().copied()).fold(node, NodeBuilder::flag);
        let node = node.without("--node-ip").without("--address").without("--cluster-dns").spawn().await?;
        ControlPlane::node_ready(&node.client, name, &node.program).await?;
        Ok(Edge { node, address: format!("{outside}.2").parse()?, namespace })
    }
}

impl Edge {
    /// Runs a script as root on the node's machine.
    pub(super) async fn run(&self, script: &str) -> Result<String> {
        output("nsenter", &[&nsenter(&self.namespace)?, "sh", "-ec", &format!("PATH={}; {script}", path_with_tools())])
            .await
    }

    /// Starts a program as root on the node's machine.
    pub(super) async fn start(&self, command: &[&str]) -> Result<Program> {
        Launch::new("nsenter", log_file("beside-edge")).args([nsenter(&self.namespace)?]).args(command).start().await
    }
}

pub(super) fn address_of(pod: &Pod) -> Result<Ipv4Addr> {
    Ok(pod["status"]["podIP"].as_str().context("the pod has no address")?.parse()?)
}

async fn start_services(cluster: &Cluster, admin: &Case) -> Result<[Program; 2]> {
    for name in ["ipv4/ip_forward", "bridge/bridge-nf-call-iptables"] {
        fs::write(format!("/proc/sys/net/{name}"), "1")
            .with_context(|| format!("{name}: load the module br_netfilter"))?;
    }
    let (port, corefile) = (free_port(), scratch("coredns").join("Corefile"));
    let config: Value = serde_json::from_slice(&fs::read(&cluster.kubeconfig)?)?;
    let (kubeconfig, context) =
        (cluster.kubeconfig.display(), config["current-context"].as_str().context("no context")?);
    let zone = format!("kubernetes cluster.local {{\n kubeconfig {kubeconfig} {context}\n ttl 1\n }}");
    fs::write(&corefile, format!(".:{port} {{\n bind {HOST}\n {zone}\n}}\n"))?;
    let coredns = Launch::new(tool("coredns"), log_file("coredns")).args(["-conf".into(), corefile]);
    // The zeros keep it from writing the settings of the real machine's kernel.
    let mut proxy = Launch::new(tool("kube-proxy"), log_file("kube-proxy")).flag("kubeconfig", &cluster.kubeconfig).args(
        "--hostname-override=inside --oom-score-adj=0 --conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0 \
         --conntrack-tcp-timeout-close-wait=0 --healthz-bind-address= --metrics-bind-address= --iptables-localhost-nodeports=false"
            .split_whitespace(),
    );
    proxy.env.push(("PATH".into(), path_with_tools().into()));
    let ports = |port: u16| {
        ["UDP", "TCP"].map(|protocol| json!({"name": protocol.to_lowercase(), "protocol": protocol, "port": port}))
    };
    admin.create("services", "dns", json!({"spec": {"clusterIP": NAME_SERVER, "ports": ports(53)}})).await?;
    let slice = json!({
        "metadata": {"name": "dns", "labels": {"kubernetes.io/service-name": "dns"}},
        "addressType": "IPv4", "endpoints": [{"addresses": [HOST]}], "ports": ports(port),
    });
    admin.post(&format!("/apis/discovery.k8s.io/v1/namespaces/{}/endpointslices", admin.namespace), slice).await?;
    Ok([coredns.start().await?, proxy.start().await?])
}

//! Nodes: the program under test, with the rights of `system:node:NAME` alone.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::Result;
use serde_json::{Map, Value, json};
use tokio::net::TcpStream;

use super::namespaces::{HOST, free_port, is_root, log_file, scratch, tools};
use super::proxy::Proxy;
use super::{BINARY, Case, Cluster, REGISTRY, Shared, Target, registry, shared};
use outrigger_control_plane::{ControlPlane, Launch, Program};

/// The `local` node that all tests share.
pub(crate) async fn local() -> Result<&'static Node> {
    static NODE: Shared<Node> = Shared::new();
    NODE.get(async { shared().await?.node(Backend::Local).name("local").start().await }).await
}

/// The `mock` node that all tests share.
pub(crate) async fn mock() -> Result<&'static Node> {
    static NODE: Shared<Node> = Shared::new();
    NODE.get(async { shared().await?.node(Backend::Mock).name("mock").start().await }).await
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Backend {
    /// Allows host paths, the host's network and the `host` image. Pods get a CNI bridge as root, else only loopback.
    Local,
    Mock,
    /// Has no settings but those given: start it with `Tenant::node`.
    Remote,
    /// Has no settings but those given: start it with `hpc::Site::node`.
    Slurm,
}

/// A node that has not been started yet.
pub(crate) struct NodeBuilder<'a> {
    cluster: &'a Cluster,
    backend: Backend,
    name: String,
    port: u16,
    program: PathBuf,
    leading: Vec<String>,
    /// What follows each flag's name: `=value` or nothing. `None` leaves a default flag out.
    flags: BTreeMap<String, Option<String>>,
    env: Vec<(OsString, OsString)>,
    settings: Map<String, Value>,
    /// Where it reaches the API server.
    api_port: u16,
}

impl<'a> NodeBuilder<'a> {
    pub(super) fn new(cluster: &'a Cluster, backend: Backend) -> Self {
        let port = free_port();
        let name = format!("node-{port}");
        Self {
            cluster,
            backend,
            name,
            port,
            program: (*BINARY).into(),
            leading: Vec::new(),
            flags: BTreeMap::new(),
            env: Vec::new(),
            settings: Map::new(),
            api_port: cluster.port,
        }
    }

    pub(crate) fn name(self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self }
    }

    /// Runs a copy of the program under test.
    pub(crate) fn program(self, path: &Path) -> Self {
        Self { program: path.to_owned(), ..self }
    }

    /// Puts words before the flags, such as a command.
    pub(crate) fn leading(self, words: &[&str]) -> Self {
        Self { leading: words.iter().map(|&word| word.to_owned()).collect(), ..self }
    }

    /// Adds `--name` or `--name=value`, in place of the harness's own flag of that name.
    pub(crate) fn flag(mut self, flag: impl AsRef<str>) -> Self {
        let flag = flag.as_ref();
        let (name, rest) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
        self.flags.insert(name.to_owned(), Some(rest.to_owned()));
        self
    }

    /// Leaves out one of the harness's own flags, such as `--client-ca-file`.
    pub(crate) fn without(mut self, name: &str) -> Self {
        self.flags.insert(name.to_owned(), None);
        self
    }

    pub(crate) fn env(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    pub(crate) fn through(self, proxy: &Proxy) -> Self {
        Self { api_port: proxy.port, ..self }
    }

    /// Sets a key of the provider's settings.
    pub(crate) fn setting(mut self, key: &str, value: Value) -> Self {
        self.settings.insert(key.to_owned(), value);
        self
    }

    /// Starts the node and waits until it is Ready.
    pub(crate) async fn start(self) -> Result<Node> {
        let node = self.spawn().await?;
        node.ready().await?;
        Ok(node)
    }

    /// Starts the node and waits for nothing.
    pub(crate) async fn spawn(self) -> Result<Node> {
        let Self { cluster, backend, name, port, program, leading, mut flags, env, settings, api_port } = self;
        let home = scratch(&name);
        let (provider, settings) = match backend {
            Backend::Local => {
                registry().await?;
                ("local", merged(local_settings(&home)?, settings))
            }
            Backend::Slurm => {
                registry().await?;
                ("slurm", settings.into())
            }
            Backend::Remote => ("remote", settings.into()),
            Backend::Mock => {
                ("mock", json!({&name: merged(json!({"cpu": "1000", "memory": "10Ti", "pods": "30000"}), settings)}))
            }
        };
        fs::write(home.join("settings.json"), settings.to_string())?;
        fs::write(home.join("resolv.conf"), "nameserver 127.0.0.53\n")?;
        let identity = cluster.user(&format!("system:node:{name}"), "system:nodes")?;
        let kubeconfig = scratch("credentials").join("kubeconfig");
        let direct = fs::read_to_string(identity.kubeconfig)?;
        fs::write(&kubeconfig, direct.replace(&format!("{HOST}:{}", cluster.port), &format!("{HOST}:{api_port}")))?;
        let text = |path: &Path| path.display().to_string();
        for (flag, value) in [
            ("--provider", provider.to_owned()),
            ("--provider-config", text(&home.join("settings.json"))),
            ("--nodename", name.clone()),
            ("--root-dir", text(&home.join("root"))),
            ("--kubeconfig", text(&kubeconfig)),
            ("--client-ca-file", text(&cluster.ca_file)),
            ("--node-ip", HOST.to_string()),
            ("--address", HOST.to_string()),
            ("--port", port.to_string()),
            ("--startup-timeout", "0s".to_owned()),
            ("--cluster-dns", "10.96.0.10".to_owned()),
            ("--resolv-conf", text(&home.join("resolv.conf"))),
        ] {
            flags.entry(flag.to_owned()).or_insert(Some(format!("={value}")));
        }
        let value = |flag: &str| flags[flag].as_deref().unwrap_or_default().trim_start_matches('=');
        let (root, port) = (value("--root-dir").into(), value("--port").parse()?);
        let mut launch = Launch::new(program, log_file(&name))
            .args(leading)
            .args(flags.iter().filter_map(|(name, rest)| Some(format!("{name}{}", rest.as_ref()?))));
        launch.env = env;
        let program = launch.start().await?;
        Ok(Node {
            name,
            port,
            root,
            addresses: home.join("ipam/pods"),
            program,
            client: cluster.client.clone(),
            kubeconfig: cluster.kubeconfig.clone(),
        })
    }
}

fn merged(mut defaults: Value, settings: Map<String, Value>) -> Value {
    defaults.as_object_mut().expect("an object").extend(settings);
    defaults
}

fn local_settings(home: &Path) -> Result<Value> {
    static NETWORKS: AtomicU8 = AtomicU8::new(100);
    let mut settings =
        json!({"network": "none", "allowHostPath": true, "allowHostNetwork": true, "allowHostImage": true});
    if is_root() {
        let number = NETWORKS.fetch_add(1, Ordering::Relaxed);
        let addresses = json!({
            "type": "host-local", "subnet": format!("10.{number}.0.0/16"), "dataDir": home.join("ipam"),
            "routes": [{"dst": "0.0.0.0/0"}],
        });
        let bridge = json!({"type": "bridge", "bridge": format!("pods{number}"), "isGateway": true, "ipam": addresses});
        let network = json!({"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]});
        fs::create_dir(home.join("cni"))?;
        fs::write(home.join("cni/10-pods.conflist"), network.to_string())?;
        settings["network"] = json!("cni");
        settings["cniConfDir"] = json!(home.join("cni"));
        settings["cniBinDir"] = json!(tools().join("cni"));
    }
    Ok(settings)
}

/// A started node. Dropping it kills its process; its pods run on until all tests have ended.
pub(crate) struct Node {
    pub(crate) name: String,
    /// The port of its kubelet API on [`HOST`].
    pub(crate) port: u16,
    /// Its `--root-dir`.
    pub(crate) root: PathBuf,
    /// A folder with a file for each address that a pod holds.
    pub(crate) addresses: PathBuf,
    pub(crate) program: Program,
    /// Has full rights in the node's cluster.
    pub(crate) client: kube::Client,
    /// Has full rights in the node's cluster.
    pub(crate) kubeconfig: PathBuf,
}

impl Node {
    /// Waits until the node listens and is Ready.
    pub(crate) async fn ready(&self) -> Result<()> {
        Program::wait_until(&[&self.program], async || TcpStream::connect((HOST, self.port)).await.is_ok()).await?;
        ControlPlane::node_ready(&self.client, &self.name, &self.program).await
    }

    /// The last warnings in its log, for an error: a CI machine may keep no logs.
    pub(crate) fn warnings(&self) -> String {
        let log = self.program.log();
        let last: Vec<_> = log.lines().rev().filter(|line| line.contains("WARN")).take(8).collect();
        format!("the node's last warnings, newest first: {last:.400?}")
    }

    pub(crate) fn target(&self) -> Target {
        Target { kubeconfig: self.kubeconfig.clone(), node: self.name.clone(), registry: REGISTRY.to_owned() }
    }

    /// Runs `test` in a namespace of its own, with its pods on this node.
    pub(crate) async fn case<T>(&self, test: impl AsyncFnOnce(&Case) -> Result<T>) -> Result<T> {
        Case::run(self.target(), test).await
    }
}

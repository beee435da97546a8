//! A throw-away cluster on loopback, with at most one `outrigger` process in it at a time.

use std::fs::{self, Permissions};
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kube::config::Kubeconfig;
use outrigger_control_plane::ports::{self, Reservation};
use outrigger_control_plane::{self as control_plane, ControlPlane, Launch, Program, answers};
use rustix::process::Signal;
use serde_json::json;
use tokio::process::Command;
use tokio_util::sync::CancellationToken;

use crate::api::Api;
use crate::measure::Target;
use crate::pods::Namespace;
use crate::processes::Processes;
use crate::span_counter::SpanCounter;
use crate::{Options, after_cleanup, unless_stopped};

/// The machine's own programs, so that no registry is needed.
pub(crate) const IMAGE: &str = "host";
const AUDIT_LOG: &str = "lists.log";

#[derive(Clone, Copy)]
pub(crate) enum NodeKind<'a> {
    Local,
    Mock,
    TracedMock(&'a SpanCounter),
    Fleet,
    /// It registers no Node, so nothing is waited for.
    Adopter,
    /// With its settings.
    Remote(&'a serde_json::Value),
    /// With its `workDir`.
    Slurm(&'a Path),
}

pub(crate) struct Cluster<'a> {
    options: &'a Options,
    folder: &'a Path,
    /// A copy of the program, so that its path tells this node's processes from any other's, and they share no pages.
    binary: PathBuf,
    plane: ControlPlane,
    pub(crate) namespace: Namespace,
    node: Option<Node>,
    started: u32,
    _ports: Reservation,
}

struct Node {
    program: Program,
    names: Vec<String>,
    port: u16,
    /// Whether its pods are processes, which outlive it.
    has_real_pods: bool,
}

/// Runs `work` on a new cluster, of which nothing is left afterwards.
pub(crate) async fn with<T>(
    options: &Options,
    stop: &CancellationToken,
    work: impl AsyncFnOnce(&mut Cluster<'_>) -> Result<T>,
) -> Result<T> {
    let folder =
        tempfile::Builder::new().prefix("outrigger-bench-").permissions(Permissions::from_mode(0o700)).tempdir();
    let folder = folder.context("cannot create a temporary folder; set TMPDIR")?;
    let mut cluster = unless_stopped(stop, Cluster::start(options, folder.path())).await?;
    let outcome = unless_stopped(stop, work(&mut cluster)).await.map_err(|error| cluster.with_program_failure(error));
    let cleared = cluster.clear(outcome.is_err()).await;
    after_cleanup(outcome, cleared.and(folder.close().context("cannot remove the cluster's folder")))
}

impl<'a> Cluster<'a> {
    async fn start(options: &'a Options, folder: &'a Path) -> Result<Self> {
        let (original, binary) = (options.binary()?, folder.canonicalize()?.join("outrigger"));
        // By another process: a file that this one has had open for writing may be busy in a child that is starting.
        let copied =
            Command::new("cp").arg("--").arg(&original).arg(&binary).status().await.context("cannot run cp")?;
        ensure!(copied.success(), "cannot copy {}; build it, or set BINARY", original.display());

        let pod_lists = json!({
            "level": "Metadata", "userGroups": ["system:nodes"], "verbs": ["list"], "resources": [{"resources": ["pods"]}],
        });
        let policy = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [pod_lists]});
        fs::write(folder.join("audit.json"), policy.to_string())?;
        let ([api_port, etcd_port, peer_port], _ports) = ports::reserve()?;
        let plane = ControlPlane::start(&control_plane::Options {
            state: folder.into(),
            logs: folder.into(),
            address: (Ipv4Addr::LOCALHOST, api_port).into(),
            etcd_ports: [etcd_port, peer_port],
            api_server_flags: vec![
                format!("--audit-policy-file={}", folder.join("audit.json").display()),
                format!("--audit-log-path={}", folder.join(AUDIT_LOG).display()),
            ],
            controller_manager_flags: vec![format!("--node-monitor-grace-period={}s", options.lease_seconds * 5 / 4)],
        })
        .await?;
        let namespace = Namespace::create(&Api::new(plane.client.clone(), options.patience)).await?;
        Ok(Self { options, folder, binary, plane, namespace, node: None, started: 0, _ports })
    }

    pub(crate) async fn versions(&self) -> Result<String> {
        let own = Command::new(&self.binary).arg("--version").output().await.context("cannot run outrigger")?.stdout;
        let (own, cluster) = (String::from_utf8_lossy(&own), self.namespace.api.version().await?);
        Ok(format!("{} and Kubernetes {cluster}, both on this machine.", own.trim()))
    }

    /// The kubeconfig of a user who has the role `edit` in the namespace.
    pub(crate) async fn tenant(&self) -> Result<PathBuf> {
        let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "edit"});
        let binding =
            json!({"metadata": {"name": "tenant"}, "roleRef": role, "subjects": [{"kind": "User", "name": "tenant"}]});
        let path = format!("/apis/rbac.authorization.k8s.io/v1/namespaces/{}/rolebindings", self.namespace.name());
        self.namespace.api.create(&path, &binding).await?;
        self.plane.issuer.kubeconfig(&self.plane.issuer.client("tenant", "tenants")?)
    }

    /// Starts a fresh process in place of the last one, and waits until its first node is Ready.
    pub(crate) async fn start_node(&mut self, kind: NodeKind<'_>) -> Result<()> {
        self.stop_node().await?;
        self.started += 1;
        let (options, name) = (self.options, format!("node{}", self.started));
        let (provider, settings) = match kind {
            // A network of the pod's own that needs no root and changes nothing on the machine.
            NodeKind::Local => {
                let pods = options.pods + 1;
                ("local", json!({"network": "none", "allowHostNetwork": true, "allowHostImage": true, "maxPods": pods}))
            }
            NodeKind::Remote(settings) => ("remote", settings.clone()),
            NodeKind::Slurm(folder) => ("slurm", json!({"workDir": folder, "allowHostImage": true})),
            _ => ("mock", json!({&name: {"pods": options.mock_pods.max(options.fleet_pods) + 1}})),
        };
        let settings_file = self.folder.join(format!("{name}.json"));
        fs::write(&settings_file, settings.to_string())?;
        let issuer = &self.plane.issuer;
        let (user, group, names) = match kind {
            NodeKind::Fleet => (
                name.clone(),
                "system:masters",
                (0..options.fleet_nodes).map(|index| format!("{name}-{index}")).collect(),
            ),
            NodeKind::Adopter => (name.clone(), "system:masters", Vec::new()),
            _ => (format!("system:node:{name}"), "system:nodes", vec![name.clone()]),
        };
        let ([port], _reserved) = ports::reserve()?;
        let mut launch = Launch::new(&self.binary, self.folder.join(format!("{name}.log")))
            .flag("provider", provider)
            .flag("provider-config", settings_file)
            .flag("nodename", &name)
            .flag("root-dir", self.folder.join(&name))
            .flag("kubeconfig", issuer.kubeconfig(&issuer.client(&user, group)?)?)
            .flag("client-ca-file", &issuer.authority.pair.certificate)
            .flag("port", port.to_string())
            .args(["--node-ip=127.0.0.1", "--address=127.0.0.1"])
            .args(matches!(kind, NodeKind::Fleet).then(|| format!("--nodes={}", options.fleet_nodes)))
            .args(
                matches!(kind, NodeKind::Adopter)
                    .then_some("--manage-nodes-with-annotation-selector=kwok.x-k8s.io/node=fake"),
            );
        if matches!(kind, NodeKind::Fleet | NodeKind::Adopter) {
            launch = launch.flag("node-lease-duration-seconds", options.lease_seconds.to_string());
        }
        let variables = match kind {
            NodeKind::TracedMock(counter) => vec![
                ("OTEL_TRACES_EXPORTER", "otlp"),
                ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/protobuf"),
                ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", &counter.endpoint),
            ],
            _ => vec![("OTEL_TRACES_EXPORTER", "none")],
        };
        // The user's proxy cannot reach this machine's loopback.
        let direct =
            ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy"].map(|name| (name, ""));
        launch.env = variables.into_iter().chain(direct).map(|(name, value)| (name.into(), value.into())).collect();
        launch.env.extend(options.slurm_conf.iter().map(|path| ("SLURM_CONF".into(), path.into())));
        let (program, has_real_pods) = (launch.start().await?, matches!(kind, NodeKind::Local | NodeKind::Slurm(_)));
        let node = self.node.insert(Node { program, names, port, has_real_pods });
        let Some(first) = node.names.first() else { return Ok(()) };
        ControlPlane::node_ready(&self.plane.client, first, &node.program).await
    }

    /// Lets it flush its spans and exit.
    pub(crate) async fn stop_node(&mut self) -> Result<()> {
        let Some(node) = self.node.take() else { return Ok(()) };
        tokio::time::timeout(self.options.patience, node.program.terminate())
            .await
            .context("the node ignores SIGTERM")?;
        for name in &node.names {
            self.namespace.api.delete(&format!("/api/v1/nodes/{name}")).await?;
        }
        Ok(())
    }

    pub(crate) fn target(&self) -> Result<Target<'_>> {
        let processes = Some(Processes::of(vec![self.binary.to_string_lossy().into_owned()]));
        let nodes = self.node()?.names.clone();
        Ok(Target { options: self.options, namespace: &self.namespace, nodes, image: IMAGE, processes })
    }

    /// The API server would refuse to be a proxy for a node on loopback.
    pub(crate) async fn kubelet_api(&self) -> Result<Api> {
        let file = Kubeconfig::read_from(&self.plane.kubeconfig)?;
        let mut config = kube::Config::from_custom_kubeconfig(file, &Default::default()).await?;
        config.cluster_url = format!("https://127.0.0.1:{}", self.node()?.port).parse()?;
        (config.accept_invalid_certs, config.proxy_url) = (true, None);
        Ok(Api::new(config.try_into()?, self.options.patience))
    }

    /// Makes the node list its pods again, as it must when it has missed a write and the API server has restarted.
    pub(crate) async fn force_relist(&self) -> Result<()> {
        let (api, api_server, node) = (&self.namespace.api, &self.plane.api_server, &self.node()?.program);
        node.signal(Signal::STOP);
        // Any write takes etcd past the version at which the node's watch would resume.
        Namespace::create(api).await?;
        api_server.start().await?;
        Program::wait_until(&[api_server], async || answers(&self.plane.client, "/readyz").await).await?;
        let logged = || Ok::<_, anyhow::Error>(fs::metadata(self.folder.join(AUDIT_LOG))?.len());
        let before = logged()?;
        node.signal(Signal::CONT);
        api.poll("the node has not listed its pods again", async || Ok(logged()? > before)).await
    }

    fn node(&self) -> Result<&Node> {
        self.node.as_ref().context("no node runs")
    }

    fn programs(&self) -> impl Iterator<Item = &Program> {
        self.node.iter().map(|node| &node.program).chain(self.plane.programs())
    }

    /// Adds the last words of a program that has ended.
    fn with_program_failure(&self, error: anyhow::Error) -> anyhow::Error {
        match self.programs().try_for_each(Program::ensure_running) {
            Ok(()) => error,
            Err(death) => death.context(format!("{error:#}")),
        }
    }

    async fn clear(self, may_have_pods: bool) -> Result<()> {
        let remove_pods = async {
            let Some(node) = self.node.as_ref().filter(|node| may_have_pods && node.has_real_pods) else {
                return Ok(());
            };
            if node.program.ensure_running().is_err() {
                node.program.start().await?;
            }
            self.namespace.remove().await.context("containers may be left on this machine")
        };
        let removed = remove_pods.await;
        for program in self.programs() {
            program.kill().await;
        }
        removed
    }
}

//! `outrigger dev`: a throw-away cluster on loopback, with a node in it.

use std::cell::Cell;
use std::ffi::OsString;
use std::fs::Permissions;
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use k8s_openapi::api::core::v1::Node;
use kube::api::ListParams;
use kube::{Api, Client};
use outrigger_control_plane::{ControlPlane, Launch, Options, Program, ports};
use outrigger_fs::{blocking, remove_tree};
use tokio::fs;
use tokio::process::Command;
use tokio::signal::unix::{SignalKind, signal};

use crate::cli::backends::BackendName;
use crate::cli::commands::node::AdoptionOptions;
use crate::cli::signals::{INTERRUPTED, interrupted};
use crate::client::with_deadline;
use crate::config::Setup;
use crate::network::NetworkOptions;
use crate::node::Fleet;

const NODE_NAME: &str = "outrigger";
const NODE_IS_READY: &str = "Node outrigger is Ready";
/// How long the node may take to flush its spans and exit.
const NODE_EXIT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(crate) struct DevOptions {
    /// The backend that runs the pods.
    #[arg(long, value_enum, default_value = "local")]
    provider: BackendName,
    /// The backend's settings. Without them, `local` allows the image `host`.
    #[arg(long, value_name = "FILE")]
    provider_config: Option<PathBuf>,
    /// Gives pods addresses of their own, and makes Services and their names work.
    #[arg(long)]
    services: bool,
    #[command(flatten)]
    adoption: AdoptionOptions,
    /// A command to run with KUBECONFIG set. The cluster ends with it, and its exit code is passed on.
    #[arg(last = true)]
    command: Vec<OsString>,
}

pub(crate) async fn run(options: DevOptions) -> Result<ExitCode> {
    let interrupted = interrupted()?;
    let mut hangups = signal(SignalKind::hangup())?;
    let folder = blocking(|| {
        tempfile::Builder::new().prefix("outrigger-dev-").permissions(Permissions::from_mode(0o700)).tempdir()
    })
    .await;
    let folder = folder.context("cannot create a temporary folder; set TMPDIR")?;
    let mut cluster = Cluster::new(folder.path(), &options).await?;
    // Stopping a cluster is its usual end, but a command that was cut short has not succeeded.
    let stopped = if options.command.is_empty() { ExitCode::SUCCESS } else { ExitCode::from(INTERRUPTED) };
    let outcome = tokio::select! {
        outcome = cluster.serve(&options) => outcome,
        () = interrupted => Ok(stopped),
        _ = hangups.recv() => Ok(stopped),
    };
    let torn_down = cluster.tear_down().await;
    let removed = blocking(move || remove_tree(&folder.keep())).await.context("cannot remove the cluster's folder");
    let code = outcome?;
    torn_down.and(removed).map(|()| code)
}

struct Cluster {
    folder: PathBuf,
    provider: BackendName,
    setup: Setup,
    plane: Option<ControlPlane>,
    node: Option<Program>,
    has_registered: bool,
}

impl Cluster {
    async fn new(folder: &Path, options: &DevOptions) -> Result<Self> {
        let mut settings_file = None;
        if let Some(given) = &options.provider_config {
            // A copy: the pods must be removed with the settings that they were started with.
            let copy = folder.join("given").join(given.file_name().unwrap_or_default());
            fs::create_dir(folder.join("given")).await?;
            fs::copy(given, &copy).await.with_context(|| format!("cannot read {}", given.display()))?;
            settings_file = Some(copy);
        } else if let Some(settings) = options.provider.dev_settings() {
            fs::write(settings_file.insert(folder.join("settings.yaml")), settings).await?;
        }
        let setup = Setup::new(NODE_NAME.into(), folder.join("node"), settings_file);
        Ok(Self {
            folder: folder.into(),
            provider: options.provider,
            setup,
            plane: None,
            node: None,
            has_registered: false,
        })
    }

    /// `None` for a single node that no script can keep from being Ready.
    fn fleet(&self, adoption: &AdoptionOptions) -> Result<Option<Fleet>> {
        #[cfg(feature = "mock")]
        if self.provider == BackendName::Mock {
            return Ok(Some(crate::cli::mock::open(&self.setup, None, adoption)?.0));
        }
        adoption.refuse().map(|()| None)
    }

    async fn serve(&mut self, options: &DevOptions) -> Result<ExitCode> {
        let DevOptions { command, services, adoption, .. } = options;
        let fleet = self.fleet(adoption)?;
        let is_single = fleet.as_ref().is_none_or(Fleet::is_single);
        let logs = self.folder.join("logs");
        fs::create_dir(&logs).await?;
        let ([api_port, etcd_port, peer_port, node_port], _reserved) = ports::reserve()?;
        eprintln!("Starting etcd, the API server, the scheduler and the controller manager...");
        let options = Options {
            state: self.folder.clone(),
            logs: logs.clone(),
            address: (Ipv4Addr::LOCALHOST, api_port).into(),
            etcd_ports: [etcd_port, peer_port],
            api_server_flags: Vec::new(),
            controller_manager_flags: Vec::new(),
        };
        let plane = self.plane.insert(ControlPlane::start(&options).await?);

        let credentials = match is_single {
            true => plane.issuer.client(&format!("system:node:{NODE_NAME}"), "system:nodes")?,
            false => plane.issuer.client(NODE_NAME, "system:masters")?,
        };
        let mut launch = Launch::new(std::env::current_exe()?, logs.join("node.log"))
            .flag("provider", self.provider.name())
            .flag("nodename", NODE_NAME)
            .flag("root-dir", &self.setup.root_dir)
            .flag("kubeconfig", plane.issuer.kubeconfig(&credentials)?)
            .flag("client-ca-file", &plane.issuer.authority.pair.certificate)
            .flag("port", node_port.to_string())
            .args(["--node-ip=127.0.0.1", "--address=127.0.0.1"])
            .args(adoption.given())
            // The cluster has no real node to keep pods on.
            .args((!is_single).then_some("--disable-taint"));
        if let Some(file) = &self.setup.settings_file {
            launch = launch.flag("provider-config", file);
        }
        if *services {
            launch = launch.flag("pod-cidr", NetworkOptions::default_pod_cidr().to_string());
        }
        let node = self.node.insert(launch.start().await?);
        let ready = match fleet {
            Some(fleet) => wait_for_fleet(&plane.client, fleet.members.len(), node).await?,
            None => ControlPlane::node_ready(&plane.client, NODE_NAME, node).await.map(|()| NODE_IS_READY.into())?,
        };
        self.has_registered = true;

        let programs = [&plane.programs()[..], &[&*node]].concat();
        let Some((program, arguments)) = command.split_first() else {
            eprintln!("{ready}. Logs are in {}. Ctrl-C removes everything.", logs.display());
            println!("export KUBECONFIG='{}'", plane.kubeconfig.to_string_lossy().replace('\'', r"'\''"));
            return Err(first_failure(&programs).await);
        };
        let mut command = Command::new(program);
        command.args(arguments).env("KUBECONFIG", &plane.kubeconfig).kill_on_drop(true);
        // kubectl would cache what it learns of this cluster in the user's home.
        command.env("KUBECACHEDIR", self.folder.join("kubectl-cache"));
        let status = tokio::select! {
            status = command.status() => status.with_context(|| format!("cannot run {}", program.display()))?,
            failure = first_failure(&programs) => return Err(failure),
        };
        let code = status.code().or(status.signal().map(|signal| 128 + signal));
        Ok(code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from))
    }

    /// Ends the programs and then the pods, which by design outlive their node.
    async fn tear_down(self) -> Result<()> {
        if let Some(node) = &self.node
            && tokio::time::timeout(NODE_EXIT_TIMEOUT, node.terminate()).await.is_err()
        {
            node.kill().await;
        }
        for program in self.plane.iter().flat_map(ControlPlane::programs) {
            program.kill().await;
        }
        if !self.has_registered || !self.provider.keeps_state() {
            return Ok(());
        }
        // In a process of its own, which can take on the subordinate ids that own the pods' files.
        let mut reset = Command::new(std::env::current_exe()?);
        reset.args(["reset", "--yes", "--delete-volumes", "--root-dir"]).arg(&self.setup.root_dir);
        let output = reset.stdin(Stdio::null()).process_group(0).output().await.context("cannot remove the pods")?;
        ensure!(output.status.success(), "cannot remove the pods: {}", String::from_utf8_lossy(&output.stderr));
        Ok(())
    }
}

/// Waits until all `count` Nodes exist, and pods can go to those that are Ready. Says how many that are.
async fn wait_for_fleet(client: &Client, count: usize, program: &Program) -> Result<String> {
    let (api, ready) = (Api::<Node>::all(client.clone()), Cell::new(0));
    let is_up = async || {
        // A list of thousands takes the CPU that their registration needs.
        if !program.log().contains(" is registered ") {
            return false;
        }
        let Ok(nodes) = with_deadline(api.list(&ListParams::default())).await else { return false };
        let is_ready = |node: &&Node| {
            let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
            conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
        };
        ready.set(nodes.iter().filter(is_ready).count());
        let mut taints = nodes
            .iter()
            .filter(is_ready)
            .flat_map(|node| node.spec.iter().flat_map(|spec| spec.taints.iter().flatten()));
        nodes.items.len() >= count && taints.all(|taint| taint.key != "node.kubernetes.io/not-ready")
    };
    Program::wait_until(&[program], is_up).await?;
    Ok(format!("{} of {count} nodes are Ready", ready.get()))
}

async fn first_failure(programs: &[&Program]) -> anyhow::Error {
    loop {
        if let Err(failure) = programs.iter().try_for_each(|program| program.ensure_running()) {
            return failure;
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

//! `outrigger doctor`: what would stop a node from working, and the remedy.

#[cfg(feature = "local")]
mod containers;
mod gateway;
#[cfg(feature = "local")]
mod machine;
mod permissions;
mod port;
mod report;

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context as _, anyhow, ensure};
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client, ResourceExt};
use outrigger_fs::blocking;
use tempfile::TempDir;

use self::report::Report;
use crate::cli::backends::BackendName;
use crate::cli::commands::node::NodeOptions;
use crate::cli::signals::{INTERRUPTED, interrupted};
use crate::client::{self, ApiServer, with_deadline};
use crate::config::Setup;
use crate::node::{Fleet, RootDir, dry_run_create, facts};
use crate::telemetry::metrics::Metrics;

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub(crate) struct DoctorOptions {
    /// The backend that runs the pods.
    #[arg(long, value_enum, default_value = "local")]
    pub(in crate::cli) provider: BackendName,
    /// With the backend slurm, runs one small job to find out which runtime and network the compute nodes allow.
    #[arg(long)]
    run_job: bool,
    #[command(flatten)]
    node: NodeOptions,
}

/// An API server that has accepted the node's credentials.
struct Connection {
    client: Client,
    server: http::Uri,
    next_hop: http::Uri,
    user: String,
}

pub(crate) async fn run(options: DoctorOptions) -> anyhow::Result<ExitCode> {
    let (report, is_stopping, first) = (Report::default(), Cell::new(false), interrupted()?);
    let second_interrupt = async {
        first.await;
        is_stopping.set(true);
        eprintln!("finishing this check, so that it leaves nothing behind; Ctrl-C again ends it now");
        interrupted()?.await;
        anyhow::Ok(())
    };
    tokio::select! {
        outcome = run_checks(&options, &report, &is_stopping) => outcome?,
        outcome = second_interrupt => outcome?,
    }
    Ok(if is_stopping.get() { ExitCode::from(INTERRUPTED) } else { report.exit_code() })
}

async fn run_checks(options: &DoctorOptions, report: &Report, is_stopping: &Cell<bool>) -> anyhow::Result<()> {
    let DoctorOptions { provider, node, .. } = options;
    let mut fleet = node.plain_fleet().unwrap_or_default();
    let mut flags = node.clone();
    // The mock's settings are read with the flags, but a mistake in them has a line of its own.
    flags
        .provider_config
        .take_if(|_| provider.is_simulated() && node.setup().is_ok_and(|setup| provider.open(&setup).is_err()));
    let checked = check_flags(&flags, *provider).await.map(|checked| fleet = checked);
    report.record("flags", checked.map(|()| "go together".into()));
    let name = fleet.first_name(&node.nodename);
    let mut cluster_id = None;
    let bootstrap = match (&node.bootstrap_kubeconfig, &node.kubeconfig) {
        (Some(bootstrap), Some(own)) if !tokio::fs::try_exists(own).await.unwrap_or(true) => Some(bootstrap),
        _ => None,
    };
    match authenticate(bootstrap.or(node.kubeconfig.as_ref()).map(PathBuf::as_path)).await {
        Ok(connection) if bootstrap.is_some() => {
            report.ok("kubeconfig", format!("{} knows the bootstrap token as {}", connection.server, connection.user));
            report.skip("cluster", "the rights and the port cannot be checked until the node has its certificate");
        }
        Ok(connection) => {
            report.ok("kubeconfig", format!("{} knows this node as {}", connection.server, connection.user));
            cluster_id = with_deadline(facts::cluster_id(&connection.client)).await.ok();
            permissions::check(&connection, node, &fleet, *provider, report).await;
            if !fleet.members.is_empty() {
                report.record("Node", check_registration(&connection, node, name, provider.name()).await);
            }
            match &node.network.gateway {
                _ if is_stopping.get() => {}
                Some(namespace) => gateway::check(&connection, namespace, node, report).await,
                None => port::check(&connection, node, name, report).await,
            }
        }
        Err(error) => {
            report.record("kubeconfig", Err(error));
            report.skip("cluster", "the rights and the port cannot be checked without the API server");
        }
    }
    if is_stopping.get() {
        return Ok(());
    }

    let mut setup = node.setup()?;
    setup.network.is_default = node.network.is_cluster_by_default();
    let scratch = match node.needs_root(provider.keeps_state()) {
        true => check_root(&setup, cluster_id.as_deref(), report).await,
        false => None,
    };
    if let Err(error) = check_backend(options, &setup, scratch.as_ref().map(TempDir::path), report).await {
        report.record("settings", Err(error));
    }
    Ok(())
}

pub(super) async fn check_flags(node: &NodeOptions, backend: BackendName) -> anyhow::Result<Fleet> {
    let (fleet, _) = backend.fleet(node)?;
    node.taint(backend.name())?;
    node.facts().await?;
    crate::controllers::reports::check(&node.reports).await.map(|()| fleet)
}

async fn authenticate(kubeconfig: Option<&Path>) -> anyhow::Result<Connection> {
    let api = ApiServer::find(kubeconfig, Arc::new(Metrics::new()?), None).await?;
    let server = api.url();
    let user = with_deadline(facts::user_name(&api.client)).await.map_err(|error| {
        let remedy = match client::status_code(&error) {
            Some(401 | 403) => "give the kubeconfig's user a current certificate or token of this cluster",
            _ => "check the kubeconfig's server and certificate-authority, and the way from this machine",
        };
        client::describe_as(format!("{server}: {}; {remedy}", client::explain(&error)), error)
    })?;
    Ok(Connection { next_hop: api.transport.current().next_hop.clone(), client: api.client, server, user })
}

async fn check_registration(
    connection: &Connection,
    node: &NodeOptions,
    name: &str,
    backend: &str,
) -> anyhow::Result<String> {
    let (labels, taint) = (node.node_labels.iter().cloned().collect(), node.taint(backend).ok().flatten());
    with_deadline(dry_run_create(&connection.client, name, labels, taint)).await.map_err(|error| {
        let remedy = "change --nodename, --node-labels or the taint, or use another identity";
        client::describe_as(format!("{}; {remedy}", client::explain(&error)), error)
    })?;
    // A lack of the right to read it has its own line.
    if let Ok(Some(found)) = with_deadline(Api::<Node>::all(connection.client.clone()).get_opt(name)).await {
        let is_virtual = found.labels().get("type").is_some_and(|kind| kind == "virtual-kubelet");
        let version = found.status.and_then(|status| status.node_info).map(|info| info.kubelet_version);
        let version = version.unwrap_or_default();
        ensure!(
            is_virtual || version.is_empty(),
            "{name} is the Node of a kubelet ({version}); choose another --nodename"
        );
    }
    Ok(format!("the cluster would admit {name} with its labels and taint"))
}

/// Returns a temporary folder on the root folder's file system, if one can be made.
async fn check_root(setup: &Setup, cluster: Option<&str>, report: &Report) -> Option<TempDir> {
    let path = &setup.root_dir;
    let existing = nearest_existing(path).await;
    let parent = existing.to_owned();
    let scratch = blocking(|| tempfile::Builder::new().prefix(".outrigger-doctor-").tempdir_in(parent)).await;
    let outcome = match &scratch {
        Ok(_) => RootDir::check_owner(path, &setup.node_name, cluster).await,
        Err(error) => {
            Err(anyhow!("cannot write to {}: {}; choose another --root-dir", existing.display(), error.kind()))
        }
    };
    let outcome = outcome.with_context(|| path.display().to_string());
    report.record("root folder", outcome.map(|()| format!("{} can be this node's", path.display())));
    scratch.ok()
}

/// `path`, or the closest folder above it that exists.
async fn nearest_existing(path: &Path) -> &Path {
    for folder in path.ancestors() {
        if tokio::fs::try_exists(folder).await.unwrap_or(false) {
            return folder;
        }
    }
    path
}

/// An error is one in the backend's settings.
#[cfg_attr(not(feature = "local"), expect(unused_variables))]
async fn check_backend(
    options: &DoctorOptions,
    setup: &Setup,
    scratch: Option<&Path>,
    report: &Report,
) -> anyhow::Result<()> {
    let backend = options.provider;
    ensure!(!options.run_job || backend == BackendName::Slurm, "--run-job needs --provider slurm");
    match backend {
        #[cfg(feature = "local")]
        BackendName::Local => containers::check(crate::cli::backends::local_settings(setup)?, scratch, report).await,
        #[cfg(feature = "slurm")]
        BackendName::Slurm => {
            let record =
                |check, outcome: outrigger_contract::Result<_>| report.record(check, outcome.map_err(Into::into));
            if options.run_job {
                outrigger_slurm::diagnose_with_job(&setup.settings()?, record).await;
            } else {
                outrigger_slurm::diagnose(&setup.settings()?, record).await;
                report.skip("runtime", "only a job can tell what the compute nodes allow: pass --run-job to run one");
            }
        }
        #[cfg(feature = "remote")]
        BackendName::Remote => {
            let remote = crate::cli::backends::open_remote(setup)?;
            remote.diagnose(|check, outcome| report.record(check, outcome.map_err(Into::into))).await;
        }
        _ => {
            backend.open(setup)?;
            report.ok("settings", "are valid");
        }
    }
    Ok(())
}

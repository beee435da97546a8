//! `outrigger doctor`: what would stop a node from working, and the remedy.

#[cfg(feature = "local")]
mod containers;
mod port;
mod report;
mod rights;

use std::cell::Cell;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context as _, anyhow, ensure};
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::api::core::v1::Node;
use kube::api::PostParams;
use kube::{Api, Client, ResourceExt};
use tempfile::TempDir;

use self::report::Report;
use crate::cli::backends::{BackendName, Setup};
use crate::cli::interrupted;
use crate::client::{self, in_time};
use crate::node::{NodeOptions, Root, marks, startup};
use crate::telemetry::metrics::Metrics;

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub(crate) struct DoctorOptions {
    /// The backend that runs the pods.
    #[arg(long, value_enum, default_value = "local")]
    provider: BackendName,
    #[command(flatten)]
    node: NodeOptions,
}

/// An API server that has accepted the node's credentials.
struct Session {
    client: Client,
    server: http::Uri,
    user: String,
}

pub(crate) async fn run(options: DoctorOptions) -> anyhow::Result<ExitCode> {
    let (report, is_stopping, first) = (Report::default(), Cell::new(false), interrupted()?);
    let impatience = async {
        first.await;
        is_stopping.set(true);
        eprintln!("finishing this check, so that it leaves nothing behind; Ctrl-C again ends it now");
        interrupted()?.await;
        anyhow::Ok(())
    };
    tokio::select! {
        outcome = examine(&options, &report, &is_stopping) => outcome?,
        outcome = impatience => outcome?,
    }
    Ok(if is_stopping.get() { ExitCode::from(crate::cli::commands::run::INTERRUPTED) } else { report.conclude() })
}

async fn examine(options: &DoctorOptions, report: &Report, is_stopping: &Cell<bool>) -> anyhow::Result<()> {
    let DoctorOptions { provider, node } = options;
    report.tell("flags", check_flags(node, provider.name()).await.map(|()| "go together".into()));
    let mut cluster_id = None;
    match sign_in(node).await {
        Ok(session) => {
            report.ok("kubeconfig", format!("{} knows this node as {}", session.server, session.user));
            cluster_id = in_time(startup::cluster_id(&session.client)).await.ok();
            rights::check(&session, node, *provider, report).await;
            report.tell("Node", rehearse_registration(&session, node, provider.name()).await);
            if !is_stopping.get() {
                port::check(&session, node, report).await;
            }
        }
        Err(error) => {
            report.tell("kubeconfig", Err(error));
            report.skip("cluster", "the rights and the port cannot be checked without the API server");
        }
    }
    if is_stopping.get() {
        return Ok(());
    }

    let setup = Setup {
        node_name: node.nodename.clone(),
        root_dir: node.root_dir()?,
        settings_file: node.provider_config.clone(),
    };
    let scratch = node.needs_root(provider.keeps_state()).then(|| check_root(&setup, cluster_id.as_deref(), report));
    let scratch = scratch.flatten();
    if let Err(error) = check_backend(*provider, &setup, scratch.as_ref().map(TempDir::path), report).await {
        report.tell("settings", Err(error));
    }
    Ok(())
}

async fn check_flags(node: &NodeOptions, backend: &str) -> anyhow::Result<()> {
    node.suit(backend)?;
    node.members()?;
    marks::taint(node, backend)?;
    startup::facts(node)?;
    crate::controllers::reports::check(&node.runs).await
}

async fn sign_in(node: &NodeOptions) -> anyhow::Result<Session> {
    let config = client::configuration(node.kubeconfig.as_deref()).await?;
    let server = config.cluster_url.clone();
    let client = client::connect(config, Arc::new(Metrics::new()?), None)?;
    let reviews = Api::<SelfSubjectReview>::all(client.clone());
    let review = in_time(reviews.create(&PostParams::default(), &SelfSubjectReview::default())).await;
    let review = review.map_err(|error| {
        let remedy = match client::code(&error) {
            Some(401 | 403) => "give the kubeconfig's user a current certificate or token of this cluster",
            _ => "check the kubeconfig's server and certificate-authority, and the way from this machine",
        };
        anyhow!("{server}: {}; {remedy}", client::explain(&error))
    })?;
    let user = review.status.and_then(|status| status.user_info?.username).unwrap_or_default();
    Ok(Session { client, server, user })
}

async fn rehearse_registration(session: &Session, node: &NodeOptions, backend: &str) -> anyhow::Result<String> {
    let name = first_node(node);
    let (labels, taint) = (node.node_labels.iter().cloned().collect(), marks::taint(node, backend).ok().flatten());
    in_time(marks::rehearse(&session.client, &name, labels, taint)).await.map_err(|error| {
        anyhow!("{}; change --nodename, --node-labels or the taint, or use another identity", client::explain(&error))
    })?;
    // A lack of the right to read it has its own line.
    if let Ok(Some(found)) = in_time(Api::<Node>::all(session.client.clone()).get_opt(&name)).await {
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

/// The node, or the first of a fleet.
fn first_node(node: &NodeOptions) -> String {
    let first = node.members().ok().and_then(|members| members.into_iter().next());
    first.map_or_else(|| node.nodename.clone(), |(name, _)| name)
}

/// Returns a temporary folder on the root folder's file system, if one can be made.
fn check_root(setup: &Setup, cluster: Option<&str>, report: &Report) -> Option<TempDir> {
    let path = &setup.root_dir;
    let standing = path.ancestors().find(|folder| folder.exists()).unwrap_or(path);
    let scratch = tempfile::Builder::new().prefix(".outrigger-doctor-").tempdir_in(standing);
    let outcome = match &scratch {
        Ok(_) => Root::inspect(path, &setup.node_name, cluster),
        Err(error) => {
            Err(anyhow!("cannot write to {}: {}; choose another --root-dir", standing.display(), error.kind()))
        }
    };
    let outcome = outcome.with_context(|| path.display().to_string());
    report.tell("root folder", outcome.map(|()| format!("{} can be this node's", path.display())));
    scratch.ok()
}

/// An error is one in the backend's settings.
#[cfg_attr(not(feature = "local"), expect(unused_variables))]
async fn check_backend(
    backend: BackendName,
    setup: &Setup,
    scratch: Option<&Path>,
    report: &Report,
) -> anyhow::Result<()> {
    match backend {
        #[cfg(feature = "local")]
        BackendName::Local => containers::check(setup.settings()?, scratch, report).await,
        #[cfg(feature = "slurm")]
        BackendName::Slurm => {
            let tell = |check, outcome: outrigger_contract::Result<_>| report.tell(check, outcome.map_err(Into::into));
            outrigger_slurm::examine(&setup.settings()?, tell).await;
            report.skip("runtime", "only a job can tell what the compute nodes have: try a pod with `outrigger run`");
        }
        _ => {
            backend.open(setup)?;
            report.ok("settings", "are valid");
        }
    }
    Ok(())
}

//! `outrigger run`: one pod on a backend, with no cluster.

mod console;
mod defaults;
mod logs;
mod manifest;
mod validation;

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, anyhow, bail};
use futures::future::join_all;
use futures::stream::{BoxStream, StreamExt};
use k8s_openapi::api::core::v1::PodSpec;
use outrigger_contract::resources::is_sidecar;
use outrigger_contract::{ContainerState, DesiredPod, Manifest, NodeIdentity, PodReport, Provider, Stop, Timestamp};
use outrigger_fs::{blocking, remove_tree};

use self::console::Console;
use crate::cli::backends::BackendName;
use crate::cli::signals::{INTERRUPTED, interrupts};
use crate::config::{Setup, settings};
use crate::node::facts::machine_facts;
use crate::node::{GuardedProvider, RootDir};
use crate::pods::status::{self, Phase};

/// The name of the node, and of the cluster, that own the root folder.
const NODE: &str = "run";

#[derive(clap::Args, Debug)]
pub(crate) struct RunOptions {
    /// One Pod and its ConfigMaps and Secrets, in YAML or JSON; `-` is standard input.
    file: PathBuf,
    /// The backend that runs the pod.
    #[arg(long, value_enum, default_value = "local")]
    pub(in crate::cli) provider: BackendName,
    /// The backend's settings, in JSON or YAML.
    #[arg(long, value_name = "FILE")]
    provider_config: Option<PathBuf>,
    /// A folder that keeps images from one run to the next [default: a temporary one]
    #[arg(long, value_name = "DIR")]
    pub(in crate::cli) root_dir: Option<PathBuf>,
}

/// Why a pod was stopped before its own end.
#[derive(Clone)]
enum StopCause {
    Interrupted,
    /// It cannot start. A node would keep trying, as the cluster may change; here nothing will.
    CannotStart(String),
}

pub(crate) async fn run(options: RunOptions) -> anyhow::Result<ExitCode> {
    let file = if options.file == Path::new("-") { "/dev/stdin".into() } else { options.file.clone() };
    let in_file = || format!("manifest {}", options.file.display());
    let documents = blocking(move || settings::read_documents(&file)).await.with_context(in_file)?;
    let objects = manifest::Objects::of(documents, NODE).with_context(in_file)?;

    let mut interrupts = interrupts()?;
    let (root_dir, mut temporary) = match &options.root_dir {
        Some(path) => (std::path::absolute(path)?, None),
        None => {
            let folder = blocking(|| tempfile::Builder::new().prefix("outrigger-run-").tempdir()).await;
            let folder = folder.context("cannot create a temporary folder; pass --root-dir")?;
            (folder.path().join(NODE), Some(folder))
        }
    };
    let (root, identity) = (RootDir::lock(&root_dir, NODE).await?, NodeIdentity::new(NODE, NODE));
    root.set_owner(&identity).await?;
    let setup = Setup::new(NODE.into(), root_dir, options.provider_config);
    let provider = GuardedProvider::wrap(options.provider.open(&setup)?);
    let spec = objects.pod.spec.clone().unwrap_or_default();
    provider.support().check(&spec).with_context(in_file)?;
    // A run that was killed has left its pod behind.
    for left in provider.recover(&identity).await? {
        provider.remove(&left.uid).await?;
    }

    let mut facts = machine_facts(NODE, None).await?;
    (facts.ips, facts.cluster_domain) = (vec![Ipv4Addr::LOCALHOST.into()], "cluster.local".into());
    facts.allocatable = provider.profile().await?.capacity;
    let (inputs, manifest) = (objects.inputs(facts), Manifest::new(objects.pod)?);
    let (console, printer) = Console::open(spec.clone());
    let pod = DesiredPod::new(manifest, Timestamp::now(), Arc::new(inputs), console.clone());

    // While the pod exists the folder may have the user's own folders mounted in it, which must not be deleted with it.
    temporary.iter_mut().for_each(|folder| folder.disable_cleanup(true));
    let outcome = supervise(&*provider, &pod, &spec, &console, &mut interrupts).await;
    let removed = provider.remove(&pod.manifest.id().uid).await;
    printer.close().await;
    removed
        .with_context(|| format!("cannot remove the pod; run again with --root-dir {}", setup.root_dir.display()))?;
    drop((provider, root));
    if let Some(folder) = temporary {
        let path = folder.path().to_owned();
        // A cancelled pull may still be writing to its own folder, which fails the first try.
        let removed = blocking(move || remove_tree(&path).or_else(|_| remove_tree(&path))).await;
        removed.with_context(|| format!("cannot delete {}", folder.path().display()))?;
    }
    match outcome? {
        Some(StopCause::Interrupted) => Ok(INTERRUPTED.into()),
        Some(StopCause::CannotStart(cause)) => Err(anyhow!("pod {} cannot start: {cause}", pod.manifest.id().name)),
        None => exit_code(&spec, &console.reports().borrow()),
    }
}

/// Runs the pod until it has finished and its output is printed.
async fn supervise(
    provider: &dyn Provider,
    pod: &DesiredPod,
    spec: &PodSpec,
    console: &Console,
    interrupts: &mut BoxStream<'static, ()>,
) -> anyhow::Result<Option<StopCause>> {
    provider.apply(pod.clone()).await?;
    let names: Vec<_> = spec.init_containers.iter().flatten().chain(&spec.containers).map(|one| &one.name).collect();
    let uid = &pod.manifest.id().uid;
    let printing = join_all(names.iter().map(|name| logs::print(provider, uid, name, names.len() > 1, console)));
    let stop = async |seconds: i64| {
        let mut pod = pod.clone();
        let deadline = Timestamp::now().checked_add(Duration::from_secs(seconds.unsigned_abs()));
        pod.stop = Some(Stop::by(deadline.unwrap_or(Timestamp::MAX)));
        provider.apply(pod).await
    };
    let stopping = async {
        tokio::select! {
            _ = interrupts.next() => console.request_stop(StopCause::Interrupted),
            () = console.stop_requested() => {}
        }
        let grace = spec.termination_grace_period_seconds.unwrap_or_default();
        console.print_line("pod", &format!("Stopping within {grace} s; Ctrl-C kills it now"));
        stop(grace).await?;
        interrupts.next().await;
        stop(0).await?;
        // A third time, give up on the output too: its reader may have stalled.
        interrupts.next().await;
        anyhow::Ok(())
    };
    tokio::select! {
        _ = printing => {}
        outcome = stopping => outcome?,
    }
    Ok(console.stop_cause())
}

/// The code of the first container that failed, in the order of the spec. Sidecars do not count.
fn exit_code(spec: &PodSpec, report: &PodReport) -> anyhow::Result<ExitCode> {
    if let Some(fault) = &report.fault {
        bail!("the pod failed with {}: {}", fault.reason, fault.message);
    }
    if status::phase(spec, report) == Phase::Succeeded {
        return Ok(ExitCode::SUCCESS);
    }
    let counted = spec.init_containers.iter().flatten().filter(|init| !is_sidecar(init)).chain(&spec.containers);
    let reported = counted.filter_map(|one| report.containers.iter().find(|reported| *reported.name == one.name));
    let mut codes = reported.filter_map(|container| match &container.state {
        ContainerState::Terminated(exit) => u8::try_from(exit.code).ok(),
        _ => None,
    });
    Ok(codes.find(|code| *code != 0).map_or(ExitCode::FAILURE, ExitCode::from))
}

//! `outrigger reset`: ends and removes all that a node holds.

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use futures::{StreamExt, TryStreamExt};
use outrigger_fs::{blocking, remove_tree, unless_missing};

use crate::cli::service::Service;
use crate::cli::stored_node::{NodeSelection, StoredNode};
use crate::client::{ApiServer, Source};
use crate::node::{ClientCertificate, GuardedProvider, NodeRecord, RootDir, host_name, pending_key};

const REMOVALS_AT_ONCE: usize = 16;
/// What the node itself keeps in its root folder. Anything else there is someone's own, and stays.
const OWN_FOLDERS: [&str; 3] = ["pki", "reports", "evictions"];

#[derive(clap::Args)]
pub(crate) struct ResetOptions {
    #[command(flatten)]
    pub(crate) node: NodeSelection,
    /// Also deletes the volumes that the node has made, with their data.
    #[arg(long)]
    delete_volumes: bool,
    /// Does not ask before it begins.
    #[arg(long)]
    yes: bool,
}

pub(crate) async fn run(options: ResetOptions, node: StoredNode) -> Result<ExitCode> {
    let StoredNode { backend, setup, identity, record } = &node;
    let (name, root) = (&setup.node_name, &setup.root_dir);
    if let Some(host) = record.as_ref().map(|record| &record.host).filter(|host| **host != host_name()) {
        bail!("node {name} last ran on {host}: reset it there, or start it here once if this machine has been renamed");
    }
    let service = Service::of_node(name, root).await;
    let lock = async || {
        let locked = RootDir::lock(root, name).await;
        locked.map_err(|error| anyhow!("{error:#}. Node {name} must be drained and stopped before a reset"))
    };
    let early_lock = if service.is_none() { Some(lock().await?) } else { None };
    let kubeconfig = record.as_ref().and_then(|record| record.own_kubeconfig.as_deref());
    let kubeconfig = match kubeconfig {
        Some(path) if is_still_own(name, path).await => Some(path),
        _ => None,
    };
    let volumes = backend.list_volumes(setup).await?;
    describe(&node, service.as_ref(), kubeconfig, &volumes, options.delete_volumes).await?;
    if !options.yes {
        confirm().await?;
    }

    if let Some(service) = service {
        service.remove().await?;
    }
    let lock = match early_lock {
        Some(lock) => lock,
        None => lock().await?,
    };
    remove_from_backend(&node, if options.delete_volumes { &volumes } else { &[] }).await?;
    backend.remove_folder(setup).await?;
    for folder in OWN_FOLDERS.map(|name| root.join(name)) {
        blocking(move || remove_tree(&folder)).await?;
    }
    let mut files: Vec<_> = kubeconfig.into_iter().flat_map(|path| [pending_key(path), path.into()]).collect();
    // The record stays with volumes, so that a later reset can delete them.
    files.extend((options.delete_volumes || volumes.is_empty()).then(|| root.join(NodeRecord::FILE)));
    for file in files {
        unless_missing(tokio::fs::remove_file(&file).await)
            .with_context(|| format!("cannot delete {}", file.display()))?;
    }
    lock.remove().await.with_context(|| format!("cannot delete {}", root.display()))?;
    let in_cluster =
        identity.as_ref().map(|_| format!(" A node may not delete its own Node: run `kubectl delete node {name}`."));
    println!("Node {name} is reset.{}", in_cluster.unwrap_or_default());
    Ok(ExitCode::SUCCESS)
}

/// Someone may have put other credentials in its place.
async fn is_still_own(node: &str, kubeconfig: &Path) -> bool {
    let certificate = ClientCertificate { node: node.into(), kubeconfig: kubeconfig.into(), bootstrap: None };
    ApiServer::open(Source::file(kubeconfig)).await.is_ok_and(|server| certificate.validity(&server).is_ok())
}

async fn describe(
    node: &StoredNode,
    service: Option<&Service>,
    kubeconfig: Option<&Path>,
    volumes: &[PathBuf],
    deletes_volumes: bool,
) -> Result<()> {
    let StoredNode { backend, setup, identity, .. } = node;
    println!(
        "A reset of node {} kills its pods, and removes their containers, addresses, cgroups and jobs.",
        setup.node_name
    );
    super::status::print_pods(backend.list_pods(setup, identity.as_ref()).await?);
    println!("It deletes the logs, images, tokens, keys and undelivered reports in {}.", setup.root_dir.display());
    kubeconfig.inspect(|path| println!("It deletes the node's credentials, {}.", path.display()));
    service.inspect(|service| println!("It stops the node, and deletes its service, {}.", service.path.display()));
    match (volumes.is_empty(), deletes_volumes) {
        (true, _) => {}
        (false, true) => println!("It deletes these volumes with their data:"),
        (false, false) => println!("It keeps these volumes, unless you pass --delete-volumes:"),
    }
    volumes.iter().for_each(|volume| println!("  {}", volume.display()));
    Ok(())
}

async fn confirm() -> Result<()> {
    ensure!(std::io::stdin().is_terminal(), "nothing has been changed: pass --yes to go on");
    let answer = blocking(|| {
        print!("Go on? [y/N] ");
        std::io::stdout().flush()?;
        std::io::stdin().lines().next().transpose()
    });
    let answer = answer.await?.unwrap_or_default().trim().to_lowercase();
    ensure!(matches!(&*answer, "y" | "yes"), "nothing has been changed");
    Ok(())
}

async fn remove_from_backend(node: &StoredNode, volumes: &[PathBuf]) -> Result<()> {
    let provider = &GuardedProvider::wrap(node.backend.open(&node.setup)?);
    // A node that has never reached its cluster has had no pod.
    if let Some(identity) = &node.identity {
        let pods = provider.recover(identity).await.context("cannot list the pods")?;
        let remove = async |pod: outrigger_contract::PodRef| {
            provider.remove(&pod.uid).await.with_context(|| format!("cannot remove pod {}/{}", pod.namespace, pod.name))
        };
        futures::stream::iter(pods).map(remove).buffer_unordered(REMOVALS_AT_ONCE).try_collect::<()>().await?;
    }
    for volume in volumes {
        let name = volume.file_name().unwrap_or_default().to_string_lossy();
        provider.delete_volume(&name).await.with_context(|| format!("cannot delete {}", volume.display()))?;
    }
    Ok(())
}

//! Real control planes, a registry and nodes for tests, started on demand on a machine of namespaces.

pub(crate) mod account;
mod accounting;
mod caller;
pub(crate) mod case;
pub(crate) mod cgroups;
mod cluster;
mod control;
mod disk;
pub(crate) mod hpc;
mod http_proxy;
pub(crate) mod leftovers;
mod namespaces;
mod node;
mod proxy;
mod registry;
mod replicas;
mod runner;
mod shared_fs;
mod tenant;

use std::process::Stdio;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
pub(crate) use outrigger_control_plane::{Launch, Program, connect};
pub(crate) use rustix::process::Signal;

pub(crate) use self::account::Account;
pub(crate) use self::caller::Caller;
pub(crate) use self::case::{Case, Fields, Finished, IDLE, Pod, Target, poll, until, within};
pub(crate) use self::cluster::{Cluster, Identity, cluster_permit, may_get, shared, two_cluster_permits};
pub(crate) use self::control::Control;
pub(crate) use self::disk::Disk;
pub(crate) use self::http_proxy::HttpProxy;
pub(crate) use self::namespaces::{HOST, free_port, is_root, log_file, scratch, tools};
pub(crate) use self::node::{Backend, Node, NodeBuilder, local, mock};
pub(crate) use self::registry::{REGISTRY, mpi_image, push_images, registry, server_images};
pub(crate) use self::replicas::Replicas;
pub(crate) use self::runner::{Test, main, queued, test};
pub(crate) use self::tenant::Tenant;

/// The program under test: `E2E_BINARY`, or else the one that cargo has built.
pub(crate) static BINARY: LazyLock<&str> =
    LazyLock::new(|| std::env::var("E2E_BINARY").map_or(env!("CARGO_BIN_EXE_outrigger"), |path| path.leak()));

/// Runs a program that must succeed, and returns its standard output.
pub(crate) async fn output(program: &str, args: &[&str]) -> Result<String> {
    let ran = tokio::process::Command::new(program).args(args).kill_on_drop(true).output().await;
    let ran = ran.with_context(|| format!("cannot run {program}; `make tools` installs it"))?;
    ensure!(ran.status.success(), "{program} {}: {}", args.join(" "), String::from_utf8_lossy(&ran.stderr));
    Ok(String::from_utf8(ran.stdout)?)
}

/// A command for [`Finished::of`].
pub(crate) fn piped(program: &str) -> tokio::process::Command {
    let mut command = tokio::process::Command::new(program);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    command
}

/// Something that all tests share, started by the first that needs it. A failure is not tried again.
pub(crate) struct Shared<T>(tokio::sync::OnceCell<Result<T, String>>);

impl<T> Shared<T> {
    pub(crate) const fn new() -> Self {
        Self(tokio::sync::OnceCell::const_new())
    }

    pub(crate) async fn get(&self, start: impl Future<Output = Result<T>>) -> Result<&T> {
        let started = self.0.get_or_init(async || start.await.map_err(|error| format!("{error:#}"))).await;
        started.as_ref().map_err(|error| anyhow::anyhow!("{error}"))
    }
}

//! The tests' own machine: private network, mount and PID namespaces, and a scratch folder.
//!
//! The test program runs itself again inside. However that run ends, the kernel then kills every process in there and
//! drops its mounts and addresses.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::{AtomicU16, AtomicU32, Ordering};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::Command;
use tokio::signal::unix::{SignalKind, signal};

use super::cgroups;

/// The machine's address. The API server does not proxy to a node on loopback.
pub(crate) const HOST: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);

const SCRATCH_VARIABLE: &str = "E2E_SCRATCH";

/// Set when the tests aim at a node of some other cluster, which they must be able to reach.
const FOREIGN_NODE_VARIABLE: &str = "E2E_NODE";

pub(crate) fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// A port that nothing else on the machine has been given. It lies below the ports of outgoing connections.
pub(crate) fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(20_000);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// A new, empty folder, which goes when the run ends.
pub(crate) fn scratch(name: &str) -> PathBuf {
    let path = PathBuf::from(env::var_os(SCRATCH_VARIABLE).expect("run inside the machine")).join(numbered(name));
    fs::create_dir(&path).expect("a scratch folder");
    path
}

/// A path that no other log has, which stays until the next run.
pub(crate) fn log_file(name: &str) -> PathBuf {
    logs().join(numbered(name) + ".log")
}

/// The same for a folder of logs.
pub(super) fn log_folder(name: &str) -> Result<PathBuf> {
    let path = logs().join(numbered(name));
    fs::create_dir_all(&path)?;
    Ok(path)
}

/// The folder that `tests/tools/install` fills.
pub(crate) fn tools() -> PathBuf {
    env::var_os("OUTRIGGER_TOOLS").map_or_else(|| Path::new(env!("CARGO_MANIFEST_DIR")).join(".tools"), PathBuf::from)
}

pub(super) fn logs() -> PathBuf {
    env::var_os("E2E_LOGS").map_or_else(|| Path::new(env!("CARGO_TARGET_TMPDIR")).join("e2e"), PathBuf::from)
}

fn numbered(name: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    format!("{name}-{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

pub(super) fn is_entered() -> bool {
    env::var_os(SCRATCH_VARIABLE).is_some()
}

/// Runs this program with the same arguments inside a new machine, and clears up after it.
pub(super) async fn run_this_program() -> Result<ExitCode> {
    let mut stops =
        [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()].map(|kind| signal(kind).unwrap());
    let scratch = tempfile::Builder::new().prefix("outrigger-e2e-").tempdir()?;
    if env::var_os("E2E_LOGS").is_none() {
        let _ = fs::remove_dir_all(logs());
    }
    fs::create_dir_all(logs())?;

    let mut path = vec![tools().join("bin")];
    path.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL"]);
    if env::var_os(FOREIGN_NODE_VARIABLE).is_none() {
        ensure!(path[0].join("busybox").exists(), "{} is incomplete; `make tools` fills it", path[0].display());
        isolate(&mut command, scratch.path());
    }
    command.arg(env::current_exe()?).args(env::args_os().skip(1));
    command.env("PATH", env::join_paths(path)?).env(SCRATCH_VARIABLE, scratch.path());

    let mut child = command.spawn().context("cannot run setpriv, a part of util-linux")?;
    let passed = tokio::select! {
        status = child.wait() => status?.success(),
        _ = futures::future::select_all(stops.iter_mut().map(|stop| Box::pin(stop.recv()))) => {
            halt(&mut child).await?;
            false
        }
    };
    // Overlay file systems and image layers leave folders that their owner may not enter.
    Command::new("chmod").args(["-Rf", "u+rwX"]).arg(scratch.path()).status().await?;
    cgroups::remove_those_of(scratch.path());
    scratch.close().context("cannot remove the scratch folder")?;
    if !passed {
        eprintln!("The logs of nodes and control planes are in {}", logs().display());
    }
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn isolate(command: &mut Command, scratch: &Path) {
    command.args(["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]);
    if !is_root() {
        command.args(["--user", "--map-current-user", "--keep-caps"]);
    }
    // The shell stays as process 1, to reap orphans.
    let init = format!(
        r#"set -e
        busybox ip link set lo up
        busybox ip link add host0 type bridge
        busybox ip address add {HOST}/24 dev host0
        busybox ip link set host0 up
        busybox ip route add default dev host0
        "$@" || exit"#
    );
    command.args(["sh", "-c", &init, "init"]);
    if !is_root() {
        // The capabilities were for the network alone: tests and nodes have none, like the user outside.
        command.args(["setpriv", "--inh-caps=-all", "--ambient-caps=-all"]);
    }
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy().to_ascii_uppercase();
        if text.ends_with("_PROXY") || text.starts_with("OTEL_") || text.starts_with("KUBE") {
            command.env_remove(name);
        }
    }
    command.env("HOME", scratch);
}

/// Ends the tests, and with them the machine. `unshare` returns only when all that ran in there has gone.
async fn halt(unshare: &mut tokio::process::Child) -> Result<()> {
    let first_child = |pid: u32| {
        let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).ok()?;
        children.split_whitespace().next()?.parse().ok()
    };
    let tests = unshare.id().and_then(first_child).and_then(first_child);
    match tests.and_then(|pid| Pid::from_raw(pid.cast_signed())) {
        Some(tests) if env::var_os(FOREIGN_NODE_VARIABLE).is_none() => drop(kill_process(tests, Signal::TERM)),
        _ => drop(unshare.start_kill()),
    }
    // The first child may have been an orphan, if Ctrl-C had ended the tests already.
    if tokio::time::timeout(Duration::from_secs(10), unshare.wait()).await.is_err() {
        unshare.kill().await?;
    }
    Ok(())
}

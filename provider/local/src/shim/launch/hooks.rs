//! Runs the hooks of a container's devices, such as the one that adds a driver's libraries to the linker's cache.

use std::fs;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use oci_spec::runtime::Spec;
use outrigger_fs::Context;
use serde_json::json;

use super::bundle::OCI_VERSION;
use crate::linux::procfs::ProcessIdentity;
use crate::protocol::Hook;

/// Call it in the stage, among the container's mounts and before its root is changed.
pub(super) fn run(hooks: &[Hook], id: &str, spec: &Spec) -> io::Result<()> {
    if hooks.is_empty() {
        return Ok(());
    }
    fs::write("config.json", serde_json::to_vec(spec)?).context("cannot write the bundle")?;
    let (pid, bundle) = (ProcessIdentity::of("self")?.pid, std::env::current_dir()?);
    let state = json!({"ociVersion": OCI_VERSION, "id": id, "status": "creating", "pid": pid, "bundle": bundle});
    let run = |hook: &Hook| {
        run_one(hook, &state.to_string()).context(format_args!("the device's hook {}", hook.path.display()))
    };
    hooks.iter().try_for_each(run)
}

fn run_one(hook: &Hook, state: &str) -> io::Result<()> {
    let mut command = Command::new(&hook.path);
    if let Some((name, arguments)) = hook.args.split_first() {
        command.arg0(name).args(arguments);
    }
    command.env_clear().envs(hook.env.iter().filter_map(|variable| variable.split_once('=')));
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
    // A hook need not read it.
    let _ = child.stdin.take().map(|mut input| input.write_all(state.as_bytes()));
    let output = child.wait_with_output()?;
    let failure = || format!("{}: {}", output.status, String::from_utf8_lossy(&output.stderr).trim());
    if output.status.success() { Ok(()) } else { Err(io::Error::other(failure())) }
}

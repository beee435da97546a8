//! Running the bundle in the working folder with `runc` or `crun`.
//!
//! The runtime is used for the start alone. Its state lies in the stage and goes with it.

use std::fs;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use outrigger_fs::Context;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::process::Pid;

use super::{Launch, Started};
use crate::linux::sys;
use crate::protocol::ContainerConfig;

pub(super) fn start(runtime: &Path, launch: &Launch<'_>, container: &ContainerConfig) -> io::Result<Started> {
    let mut command = Command::new(runtime);
    // Naming the group that it has anyway avoids `posix_spawn`, which would leave a signal ignored in the container.
    command.gid(0);
    command.args(["--root", "state", "--log", "runtime.log", "--log-format", "json"]);
    command.arg(if runtime.ends_with("crun") { "--cgroup-manager=disabled" } else { "--rootless=true" });
    // A new keyring for each container would soon use up an ordinary user's quota.
    command.args(["run", "--detach", "--no-new-keyring", "--pid-file", "pid"]);
    let console = container.tty.then(|| UnixListener::bind("console")).transpose()?;
    if console.is_some() {
        command.args(["--console-socket", "console"]);
    }
    let pod = launch.pod.0.file_name().unwrap_or_default().to_string_lossy();
    let status = command.arg(format!("{pod}-{}", launch.name)).status().context(runtime.display())?;
    // The stage lives on in the container's mounts, and these hold its variables.
    let _ = (fs::remove_file("config.json"), fs::remove_dir_all("state"));
    if !status.success() {
        let log = fs::read_to_string("runtime.log").unwrap_or_default();
        let last = log.lines().last().and_then(|line| serde_json::from_str::<serde_json::Value>(line).ok());
        let message = last.as_ref().and_then(|entry| entry["msg"].as_str());
        return Err(io::Error::other(message.map_or_else(|| format!("{}: {status}", runtime.display()), Into::into)));
    }
    let pid = fs::read_to_string("pid")?.trim().parse().ok().and_then(Pid::from_raw);
    let pid = pid.ok_or_else(|| io::Error::other(format!("{} gave no pid", runtime.display())))?;
    let terminal = console.as_ref().map(receive_terminal).transpose();
    Ok((pid, terminal.inspect_err(|_| sys::kill(pid, libc::SIGKILL))?))
}

fn receive_terminal(console: &UnixListener) -> io::Result<OwnedFd> {
    let (stream, _) = console.accept()?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(&stream, &mut [IoSliceMut::new(&mut [0; 256])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let terminal = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    });
    terminal.ok_or_else(|| io::Error::other("the runtime sent no terminal"))
}

//! Asks the user's systemd for a cgroup that the node may divide among its pods.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::unistd::{Uid, User};

use super::{TIMEOUT, run};
use crate::linux::cgroup::Cgroup;

/// Moves this process from a login session into a delegated scope, if systemd grants one. Call it before threads start.
///
/// It stays in any other cgroup, such as a service's or a batch job's, whose limits it must not leave. It also
/// stays unless the user lingers: a logout would end the user's systemd, and all pods with it.
pub fn request_delegated_scope() {
    if rustix::process::geteuid().is_root() || !is_in_session() || !lingers() {
        return;
    }
    let pid = std::process::id().to_string();
    let mut busctl = Command::new("busctl");
    busctl.args(["--user", "call", "org.freedesktop.systemd1", "/org/freedesktop/systemd1"]);
    busctl.args(["org.freedesktop.systemd1.Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))"]);
    busctl.args([
        &format!("outrigger-{pid}.scope"),
        "fail",
        "2",
        "PIDs",
        "au",
        "1",
        &pid,
        "Delegate",
        "b",
        "true",
        "0",
    ]);
    // Without a scope, pods and `doctor` say that limits are not enforced.
    if run(&mut busctl).is_ok() {
        let began = Instant::now();
        while is_in_session() && began.elapsed() < TIMEOUT {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

fn lingers() -> bool {
    let user = User::from_uid(Uid::effective()).ok().flatten();
    user.is_some_and(|user| Path::new("/var/lib/systemd/linger").join(user.name).exists())
}

fn is_in_session() -> bool {
    let own = Cgroup::own().filter(Cgroup::unified).and_then(|cgroup| cgroup.0.into_iter().next());
    own.is_some_and(|own| own.dir.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"session-")))
}

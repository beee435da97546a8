//! The OCI configuration of a container.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::{fs, io};

use oci_spec::runtime::{Linux, LinuxDevice, LinuxDeviceType, LinuxNamespace, LinuxNamespaceType, Mount, Root, Spec};

use super::rootfs::{ROOT, Staged};
use crate::protocol::{ContainerConfig, PidNamespace, SandboxConfig};

pub(super) const OCI_VERSION: &str = "1.0.2";
/// The group of terminals.
const TTY_GROUP: u32 = 5;
const MASKED: &str = "/proc/acpi /proc/asound /proc/interrupts /proc/kcore /proc/keys /proc/latency_stats \
    /proc/sched_debug /proc/scsi /proc/timer_list /proc/timer_stats /sys/devices/virtual/powercap /sys/firmware";
const READ_ONLY: &str = "/proc/bus /proc/fs /proc/irq /proc/sys /proc/sysrq-trigger /sys/fs/cgroup";

/// The network, IPC, host name and user namespaces are the shim's, which the container inherits.
///
/// It has no process: `Child` does all that concerns that, and makes the root read-only once the working folder is made.
pub(super) fn config(sandbox: &SandboxConfig, container: &ContainerConfig, staged: &[Staged]) -> io::Result<Spec> {
    let mut root = Root::default();
    root.set_path(ROOT.into()).set_readonly(Some(false));
    let mut spec: Spec = blank()?;
    spec.set_version(OCI_VERSION.into())
        .set_root(Some(root))
        .set_mounts(Some(mounts(sandbox, container, staged)))
        .set_linux(Some(linux(sandbox, container)?));
    Ok(spec)
}

/// A value with no field set. The `Default` and the builders of `oci-spec` fill in a sample
/// container, with a host name, capabilities and limits that the pod has not asked for.
fn blank<T: serde::de::DeserializeOwned>() -> io::Result<T> {
    Ok(serde_json::from_str("{}")?)
}

fn linux(sandbox: &SandboxConfig, container: &ContainerConfig) -> io::Result<Linux> {
    let namespace = |kind| {
        let mut namespace = LinuxNamespace::default();
        namespace.set_typ(kind).set_path(None);
        namespace
    };
    let mut namespaces = vec![namespace(LinuxNamespaceType::Mount)];
    if sandbox.processes != PidNamespace::Machine {
        namespaces.push(namespace(LinuxNamespaceType::Pid));
    }
    let mut linux: Linux = blank()?;
    linux.set_namespaces(Some(namespaces));
    if !container.privileged && !container.unmasked {
        let list = |paths: &str| Some(paths.split_whitespace().map(Into::into).collect());
        linux.set_masked_paths(list(MASKED)).set_readonly_paths(list(READ_ONLY));
    }
    if container.privileged {
        linux.set_devices(Some(devices(Path::new("/dev"))));
    }
    Ok(linux)
}

fn mount(target: &Path, kind: &str, source: &Path, options: &str) -> Mount {
    let mut mount = Mount::default();
    mount
        .set_destination(target.into())
        .set_typ(Some(kind.into()))
        .set_source(Some(source.into()))
        .set_options(Some(options.split(',').map(Into::into).collect()));
    mount
}

fn mounts(sandbox: &SandboxConfig, container: &ContainerConfig, staged: &[Staged]) -> Vec<Mount> {
    let gid = TTY_GROUP + sandbox.users.as_ref().map_or(0, |users| users.root);
    let group = if sandbox.ids.has_group(TTY_GROUP) { format!(",gid={gid}") } else { String::new() };
    let terminals = format!("nosuid,noexec,newinstance,ptmxmode=0666,mode=0620{group}");
    let kernel = [
        ("/proc", "proc", "nosuid,noexec,nodev"),
        ("/dev", "tmpfs", "nosuid,mode=755,size=65536k"),
        ("/dev/pts", "devpts", terminals.as_str()),
        ("/dev/mqueue", "mqueue", "nosuid,noexec,nodev"),
        ("/sys", "sysfs", if container.privileged { "nosuid,noexec,nodev" } else { "nosuid,noexec,nodev,ro" }),
    ];

    let replaced = |target: &str| staged.iter().any(|mount| Path::new(target).starts_with(&mount.target));
    let kernel = kernel
        .into_iter()
        .filter(|(target, ..)| !replaced(target))
        .map(|(target, kind, options)| mount(Path::new(target), kind, Path::new(kind), options));
    let bind = |staged: &Staged| mount(&staged.target, "bind", &staged.source, "rbind,rprivate");
    kernel.chain(staged.iter().map(bind)).collect()
}

/// The machine's devices, for a privileged container.
fn devices(dir: &Path) -> Vec<LinuxDevice> {
    let mut found = Vec::new();
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let own = ["pts", "shm", "mqueue", "ptmx", "console"].iter().any(|name| entry.file_name() == *name);
        let Some(meta) = entry.metadata().ok().filter(|_| !own && entry.path().to_str().is_some()) else { continue };
        let kind = meta.file_type();
        if kind.is_dir() {
            found.extend(devices(&entry.path()));
        } else if kind.is_block_device() || kind.is_char_device() {
            let mut device = LinuxDevice::default();
            device
                .set_path(entry.path())
                .set_typ(if kind.is_block_device() { LinuxDeviceType::B } else { LinuxDeviceType::C })
                .set_major(rustix::fs::major(meta.rdev()).into())
                .set_minor(rustix::fs::minor(meta.rdev()).into())
                .set_file_mode(Some(meta.mode() & 0o777))
                .set_uid(Some(meta.uid()))
                .set_gid(Some(meta.gid()));
            found.push(device);
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::protocol::Program;

    fn sandbox() -> SandboxConfig {
        SandboxConfig {
            id: 1,
            dir: "/pod".into(),
            hostname: "p".into(),
            rootless: false,
            ids: crate::linux::ids::IdRange::ALL,
            own_network: true,
            own_ipc: true,
            own_users: false,
            users: None,
            processes: PidNamespace::Container,
            sysctls: Vec::new(),
            cgroup: None,
            rotation: crate::protocol::log_files::Rotation { max_bytes: 1, max_files: 2 },
        }
    }

    fn config(sandbox: &SandboxConfig, container: &ContainerConfig, staged: &[Staged]) -> io::Result<Value> {
        super::config(sandbox, container, staged).map(|spec| json!(spec))
    }

    fn container() -> ContainerConfig {
        let env = vec![("TOKEN".into(), "secret".into())];
        let program = Program { argv: vec!["sh".into()], cwd: "/".into(), env, seccomp: true, ..Program::default() };
        ContainerConfig { program, ..ContainerConfig::default() }
    }

    #[test]
    fn the_bundle_that_hooks_read_holds_no_variable() {
        assert!(!config(&sandbox(), &container(), &[]).unwrap().to_string().contains("secret"));
    }

    #[test]
    fn the_kernels_files_are_guarded_unless_the_container_is_privileged() {
        let guarded = |container: &ContainerConfig| {
            let config = config(&sandbox(), container, &[]).unwrap();
            ["/proc/kcore", "/proc/sys", "\"ro\""].map(|text| config.to_string().contains(text))
        };
        assert_eq!(guarded(&container()), [true; 3]);
        assert_eq!(guarded(&ContainerConfig { privileged: true, ..container() }), [false; 3]);
    }

    #[test]
    fn the_pid_namespace_is_new_or_the_machines() {
        let pid =
            |sandbox: &SandboxConfig| config(sandbox, &container(), &[]).unwrap()["linux"]["namespaces"][1].clone();
        assert_eq!(pid(&sandbox()), json!({"type": "pid"}));
        assert_eq!(pid(&SandboxConfig { processes: PidNamespace::Machine, ..sandbox() }), Value::Null);
    }

    #[test]
    fn a_volume_replaces_the_kernels_mount_at_its_path() {
        let staged = [Staged { source: "/stage/0".into(), target: "/sys".into() }];
        let at_sys: Vec<_> = mounts(&sandbox(), &container(), &staged)
            .iter()
            .map(|it| json!(it))
            .filter(|it| it["destination"] == "/sys")
            .collect();
        assert_eq!(at_sys.len(), 1);
        assert_eq!(at_sys[0]["source"], "/stage/0");
    }
}

//! The OCI configuration of a container.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::{fs, io};

use oci_spec::runtime::{
    Capabilities, Linux, LinuxCapabilities, LinuxDevice, LinuxDeviceType, LinuxNamespace, LinuxNamespaceType, Mount,
    Process, Root, Spec, User,
};
use serde_json::json;

use super::rootfs::Staged;
use crate::linux::seccomp;
use crate::protocol::{ContainerConfig, PidNamespace, SandboxConfig};

const MASKED: &str = "/proc/acpi /proc/asound /proc/interrupts /proc/kcore /proc/keys /proc/latency_stats \
    /proc/sched_debug /proc/scsi /proc/timer_list /proc/timer_stats /sys/devices/virtual/powercap /sys/firmware";
const READ_ONLY: &str = "/proc/bus /proc/fs /proc/irq /proc/sys /proc/sysrq-trigger /sys/fs/cgroup";

/// The network, IPC, host name and user namespaces are the shim's, which the container inherits.
pub(super) fn config(
    sandbox: &SandboxConfig,
    container: &ContainerConfig,
    staged: &[Staged],
    external: bool,
) -> io::Result<Spec> {
    let mut root = Root::default();
    // Without an external runtime the root turns read-only later, once the working folder has been made.
    root.set_path("rootfs".into()).set_readonly(Some(container.read_only && external));
    let mut spec: Spec = blank(json!({}))?;
    spec.set_version("1.0.2".into())
        .set_root(Some(root))
        .set_mounts(Some(mounts(sandbox, container, staged)))
        .set_linux(Some(linux(sandbox, container, external)?))
        // Without an external runtime, `Child` does all that concerns the process.
        .set_process(external.then(|| process(container)).transpose()?);
    Ok(spec)
}

/// A value with only its `required` fields set. The `Default` and the builders of `oci-spec` fill in a sample
/// container, with a host name, capabilities and limits that the pod has not asked for.
fn blank<T: serde::de::DeserializeOwned>(required: serde_json::Value) -> io::Result<T> {
    Ok(serde_json::from_value(required)?)
}

fn linux(sandbox: &SandboxConfig, container: &ContainerConfig, external: bool) -> io::Result<Linux> {
    let namespace = |kind| {
        let mut namespace = LinuxNamespace::default();
        namespace.set_typ(kind).set_path(None);
        namespace
    };
    let mut namespaces = vec![namespace(LinuxNamespaceType::Mount)];
    if sandbox.processes != PidNamespace::Machine {
        namespaces.push(namespace(LinuxNamespaceType::Pid));
    }
    let mut linux: Linux = blank(json!({}))?;
    linux.set_namespaces(Some(namespaces));
    if !container.privileged && !container.unmasked {
        let list = |paths: &str| Some(paths.split_whitespace().map(Into::into).collect());
        linux.set_masked_paths(list(MASKED)).set_readonly_paths(list(READ_ONLY));
    }
    if container.privileged {
        linux.set_devices(Some(devices(Path::new("/dev"))));
    }
    if external && container.program.seccomp {
        linux.set_seccomp(Some(seccomp::oci(&container.program.capabilities).map_err(io::Error::other)?));
    }
    Ok(linux)
}

fn process(container: &ContainerConfig) -> io::Result<Process> {
    let program = &container.program;
    let mut user = User::default();
    user.set_uid(program.uid).set_gid(program.gid).set_additional_gids(Some(program.groups.clone()));
    let set: Option<Capabilities> = Some(serde_json::from_value(json!(program.capabilities))?);
    let mut capabilities: LinuxCapabilities = blank(json!({}))?;
    capabilities.set_bounding(set.clone()).set_effective(set.clone()).set_permitted(set);
    let mut process: Process = blank(json!({"user": user, "cwd": program.cwd}))?;
    process
        .set_args(Some(program.argv.clone()))
        .set_env(Some(program.env.iter().map(|(name, value)| format!("{name}={value}")).collect()))
        .set_terminal(Some(container.tty))
        .set_capabilities(Some(capabilities))
        .set_no_new_privileges(Some(program.no_new_privileges));
    Ok(process)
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
    let terminals =
        format!("nosuid,noexec,newinstance,ptmxmode=0666,mode=0620{}", if sandbox.rootless { "" } else { ",gid=5" });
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
    use serde_json::Value;

    use super::*;
    use crate::protocol::Program;

    fn sandbox(runtime: Option<&str>) -> SandboxConfig {
        SandboxConfig {
            id: 1,
            dir: "/pod".into(),
            hostname: "p".into(),
            rootless: runtime.is_some(),
            own_network: true,
            own_ipc: true,
            processes: PidNamespace::Container,
            sysctls: Vec::new(),
            cgroup: None,
            runtime: runtime.map(Into::into),
            rotation: crate::protocol::log_files::Rotation { max_bytes: 1, max_files: 2 },
        }
    }

    fn config(sandbox: &SandboxConfig, container: &ContainerConfig, staged: &[Staged]) -> io::Result<Value> {
        super::config(sandbox, container, staged, sandbox.runtime.is_some()).map(|spec| json!(spec))
    }

    #[test]
    fn an_external_runtime_gets_no_field_that_was_not_asked_for() {
        let mut container = ContainerConfig { privileged: true, ..container() };
        container.program.capabilities = vec!["CAP_KILL".into()];
        let spec = config(&sandbox(Some("runc")), &container, &[]).unwrap();
        let keys = |value: &Value| {
            let mut keys: Vec<_> = value.as_object().unwrap().keys().cloned().collect();
            keys.sort();
            keys
        };
        assert_eq!(keys(&spec), ["linux", "mounts", "ociVersion", "process", "root"]);
        assert_eq!(keys(&spec["linux"]), ["devices", "namespaces", "seccomp"]);
        assert_eq!(spec["root"], json!({"path": "rootfs", "readonly": false}));
        let set = ["CAP_KILL"];
        let process = json!({
                        "args": ["sh"], "env": ["TOKEN=secret"], "cwd": "/", "terminal": false, "noNewPrivileges": false,
                        "user": {"uid": 0, "gid": 0, "additionalGids": []},
                        "capabilities": {"bounding": set, "effective": set, "permitted": set},
        });
        assert_eq!(spec["process"], process);
        let proc =
            json!({"destination": "/proc", "type": "proc", "source": "proc", "options": ["nosuid", "noexec", "nodev"]});
        assert_eq!(spec["mounts"][0], proc);
    }

    #[test]
    fn every_capability_that_a_pod_can_get_has_an_oci_name() {
        let mut container = container();
        let names = rustix::thread::CapabilitySet::all().iter_names().map(|(name, _)| format!("CAP_{name}"));
        container.program.capabilities = names.collect();
        let spec = config(&sandbox(Some("runc")), &container, &[]).unwrap();
        let bounding = spec["process"]["capabilities"]["bounding"].as_array().unwrap();
        assert!(container.program.capabilities.iter().all(|name| bounding.contains(&json!(name))));
    }

    fn container() -> ContainerConfig {
        let env = vec![("TOKEN".into(), "secret".into())];
        let program = Program { argv: vec!["sh".into()], cwd: "/".into(), env, seccomp: true, ..Program::default() };
        ContainerConfig { program, ..ContainerConfig::default() }
    }

    #[test]
    fn only_an_external_runtime_is_told_about_the_process() {
        for runtime in [None, Some("runc")] {
            let config = config(&sandbox(runtime), &container(), &[]).unwrap();
            assert_eq!(config.to_string().contains("TOKEN=secret"), runtime.is_some());
            let spec: Spec = serde_json::from_value(config).unwrap();
            assert_eq!(spec.linux().as_ref().unwrap().seccomp().is_some(), runtime.is_some());
        }
    }

    #[test]
    fn the_kernels_files_are_guarded_unless_the_container_is_privileged() {
        let guarded = |container: &ContainerConfig| {
            let config = config(&sandbox(None), container, &[]).unwrap();
            ["/proc/kcore", "/proc/sys", "\"ro\""].map(|text| config.to_string().contains(text))
        };
        assert_eq!(guarded(&container()), [true; 3]);
        assert_eq!(guarded(&ContainerConfig { privileged: true, ..container() }), [false; 3]);
    }

    #[test]
    fn the_pid_namespace_is_new_or_the_machines() {
        let pid =
            |sandbox: &SandboxConfig| config(sandbox, &container(), &[]).unwrap()["linux"]["namespaces"][1].clone();
        assert_eq!(pid(&sandbox(None)), json!({"type": "pid"}));
        assert_eq!(pid(&SandboxConfig { processes: PidNamespace::Machine, ..sandbox(None) }), Value::Null);
    }

    #[test]
    fn a_volume_replaces_the_kernels_mount_at_its_path() {
        let staged = [Staged { source: "/stage/0".into(), target: "/sys".into() }];
        let at_sys: Vec<_> = mounts(&sandbox(None), &container(), &staged)
            .iter()
            .map(|it| json!(it))
            .filter(|it| it["destination"] == "/sys")
            .collect();
        assert_eq!(at_sys.len(), 1);
        assert_eq!(at_sys[0]["source"], "/stage/0");
    }
}

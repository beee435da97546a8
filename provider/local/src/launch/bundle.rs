//! The OCI configuration of a container.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::{fs, io};

use serde_json::{Value, json};

use super::rootfs::Staged;
use crate::protocol::{Plan, Processes, Setup};
use crate::seccomp;

const MASKED: &str = "/proc/acpi /proc/asound /proc/interrupts /proc/kcore /proc/keys /proc/latency_stats \
    /proc/sched_debug /proc/scsi /proc/timer_list /proc/timer_stats /sys/devices/virtual/powercap /sys/firmware";
const READ_ONLY: &str = "/proc/bus /proc/fs /proc/irq /proc/sys /proc/sysrq-trigger /sys/fs/cgroup";

/// The network, IPC, host name and user namespaces are the shim's, which the container inherits.
pub(super) fn config(setup: &Setup, plan: &Plan, staged: &[Staged], processes: Option<&Path>) -> io::Result<Value> {
    let mut namespaces = vec![json!({"type": "mount"})];
    match processes {
        _ if setup.processes == Processes::Machine => {}
        Some(path) => namespaces.push(json!({"type": "pid", "path": path})),
        None => namespaces.push(json!({"type": "pid"})),
    }

    let mut linux = json!({"namespaces": namespaces});
    if !plan.privileged && !plan.unmasked {
        linux["maskedPaths"] = MASKED.split_whitespace().collect();
        linux["readonlyPaths"] = READ_ONLY.split_whitespace().collect();
    }
    if plan.privileged {
        linux["devices"] = devices(Path::new("/dev")).into();
    }

    let program = &plan.program;
    let process = if setup.runtime.is_some() {
        if program.seccomp {
            linux["seccomp"] = json!(seccomp::oci(&program.capabilities).map_err(io::Error::other)?);
        }
        let set = &program.capabilities;
        json!({
            "args": program.argv,
            "env": program.env.iter().map(|(name, value)| format!("{name}={value}")).collect::<Value>(),
            "cwd": program.cwd,
            "terminal": plan.tty,
            "user": {"uid": program.uid, "gid": program.gid, "additionalGids": program.groups},
            "capabilities": {"bounding": set, "effective": set, "permitted": set},
            "noNewPrivileges": program.no_new_privileges,
        })
    } else {
        // `become_program` does all that concerns the process.
        Value::Null
    };
    // Without an external runtime the root turns read-only later, once the working folder has been made.
    let root = json!({"path": "rootfs", "readonly": plan.read_only && setup.runtime.is_some()});
    Ok(
        json!({"ociVersion": "1.0.2", "root": root, "process": process, "mounts": mounts(setup, plan, staged), "linux": linux}),
    )
}

fn mounts(setup: &Setup, plan: &Plan, staged: &[Staged]) -> Vec<Value> {
    let terminals =
        format!("nosuid,noexec,newinstance,ptmxmode=0666,mode=0620{}", if setup.rootless { "" } else { ",gid=5" });
    let kernel = [
        ("/proc", "proc", "nosuid,noexec,nodev"),
        ("/dev", "tmpfs", "nosuid,mode=755,size=65536k"),
        ("/dev/pts", "devpts", terminals.as_str()),
        ("/dev/mqueue", "mqueue", "nosuid,noexec,nodev"),
        ("/sys", "sysfs", if plan.privileged { "nosuid,noexec,nodev" } else { "nosuid,noexec,nodev,ro" }),
    ];

    let replaced = |target: &str| staged.iter().any(|mount| Path::new(target).starts_with(&mount.target));
    let kernel = kernel.into_iter().filter(|(target, ..)| !replaced(target)).map(|(target, kind, options)| {
        json!({"destination": target, "type": kind, "source": kind, "options": options.split(',').collect::<Value>()})
    });
    let bind = |mount: &Staged| json!({"destination": mount.target, "type": "bind", "source": mount.source, "options": ["rbind", "rprivate"]});
    kernel.chain(staged.iter().map(bind)).collect()
}

/// The machine's devices, for a privileged container.
fn devices(dir: &Path) -> Vec<Value> {
    let mut found = Vec::new();
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let own = ["pts", "shm", "mqueue", "ptmx", "console"].iter().any(|name| entry.file_name() == *name);
        let Some(meta) = entry.metadata().ok().filter(|_| !own && entry.path().to_str().is_some()) else { continue };
        let kind = meta.file_type();
        if kind.is_dir() {
            found.extend(devices(&entry.path()));
        } else if kind.is_block_device() || kind.is_char_device() {
            found.push(json!({
                "path": entry.path(),
                "type": if kind.is_block_device() { "b" } else { "c" },
                "major": rustix::fs::major(meta.rdev()),
                "minor": rustix::fs::minor(meta.rdev()),
                "fileMode": meta.mode() & 0o777,
                "uid": meta.uid(),
                "gid": meta.gid(),
            }));
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use libcontainer::oci_spec::runtime::Spec;

    use super::*;
    use crate::protocol::Program;

    fn setup(runtime: Option<&str>) -> Setup {
        Setup {
            id: 1,
            dir: "/pod".into(),
            hostname: "p".into(),
            rootless: runtime.is_some(),
            own_network: true,
            own_ipc: true,
            processes: Processes::Container,
            sysctls: Vec::new(),
            cgroup: None,
            runtime: runtime.map(Into::into),
            rotation: crate::logs::Rotation { max_bytes: 1, max_files: 2 },
        }
    }

    fn plan() -> Plan {
        let env = vec![("TOKEN".into(), "secret".into())];
        let program = Program { argv: vec!["sh".into()], cwd: "/".into(), env, seccomp: true, ..Program::default() };
        Plan { program, ..Plan::default() }
    }

    #[test]
    fn only_an_external_runtime_is_told_about_the_process() {
        for runtime in [None, Some("runc")] {
            let config = config(&setup(runtime), &plan(), &[], None).unwrap();
            assert_eq!(config.to_string().contains("TOKEN=secret"), runtime.is_some());
            let spec: Spec = serde_json::from_value(config).unwrap();
            assert_eq!(spec.linux().as_ref().unwrap().seccomp().is_some(), runtime.is_some());
        }
    }

    #[test]
    fn the_kernels_files_are_guarded_unless_the_container_is_privileged() {
        let guarded = |plan: &Plan| {
            let config = config(&setup(None), plan, &[], None).unwrap();
            ["/proc/kcore", "/proc/sys", "\"ro\""].map(|text| config.to_string().contains(text))
        };
        assert_eq!(guarded(&plan()), [true; 3]);
        assert_eq!(guarded(&Plan { privileged: true, ..plan() }), [false; 3]);
    }

    #[test]
    fn the_pid_namespace_is_new_joined_or_the_machines() {
        let pid = |setup: &Setup, path| config(setup, &plan(), &[], path).unwrap()["linux"]["namespaces"][1].clone();
        assert_eq!(pid(&setup(None), None), json!({"type": "pid"}));
        assert_eq!(pid(&setup(None), Some(Path::new("/ns"))), json!({"type": "pid", "path": "/ns"}));
        assert_eq!(pid(&Setup { processes: Processes::Machine, ..setup(None) }, None), Value::Null);
    }

    #[test]
    fn a_volume_replaces_the_kernels_mount_at_its_path() {
        let staged = [Staged { source: "/stage/0".into(), target: "/sys".into() }];
        let at_sys: Vec<_> =
            mounts(&setup(None), &plan(), &staged).into_iter().filter(|it| it["destination"] == "/sys").collect();
        assert_eq!(at_sys.len(), 1);
        assert_eq!(at_sys[0]["source"], "/stage/0");
    }
}

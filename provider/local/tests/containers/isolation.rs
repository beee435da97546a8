//! What a container can see and do.

use std::path::PathBuf;

use outrigger_contract::{Mount, Signal, Volume, VolumeFile, VolumeSource};
use serde_json::json;

use crate::fixture::{Fixture, OUTPUT, finish, is_root, processes_with, sh, unique_seconds, until};

pub(crate) async fn the_host_image_shows_programs_and_little_else(root: PathBuf) {
    let fixture = Fixture::new(root, json!({})).await;
    let script = "echo $$ $(cat /etc/hostname) $(uname -n) $(ls /sys/class/net/lo/type); ls -A /root /home/* /etc/shadow /tmp/* 2>/dev/null; \
        touch /usr/f 2>/dev/null || echo read-only; touch /tmp/f && echo scratch";
    assert_eq!(
        fixture.output(sh("a", script, json!({}))).await,
        "1 box box /sys/class/net/lo/type\n/root:\nread-only\nscratch\n"
    );
}

pub(crate) async fn a_command_is_confined_as_its_container_is(root: PathBuf) {
    let fixture = Fixture::new(root, json!({})).await;
    let context =
        json!({"runAsUser": 1000, "readOnlyRootFilesystem": true, "seccompProfile": {"type": "RuntimeDefault"}});
    let look = "echo $(id -u) $PWD $WHO $(ls /proc/self/fd) $(touch /tmp/f 2>/dev/null || echo read-only) \
        $(grep -E '^(SigBlk|SigIgn|CapEff|NoNewPrivs|Seccomp):' /proc/self/status | cut -f2) >/dev/stdout";
    let mut spec = sh("a", &format!("{look}; exec sleep 600"), json!({"securityContext": context}));
    (spec.env, spec.working_dir) = (vec![("WHO".into(), "me".into())], "/made/here".into());
    let attempt = fixture.start(spec).await;
    let none = "0".repeat(16);
    let expected = format!("1000 /made/here me 0 1 2 3 read-only {none} {none} {none} 0 2\n");
    assert_eq!(finish(fixture.exec(&attempt, look, OUTPUT).await).await, (0, expected.clone()));
    until(async || !fixture.log(&attempt).await.is_empty()).await;
    assert_eq!(fixture.log(&attempt).await, expected);
    assert_eq!(*fixture.events.0.lock(), []);
}

pub(crate) async fn containers_of_one_user_can_inspect_each_other_where_pids_are_shared(root: PathBuf) {
    let (fixture, seconds) = (Fixture::new(root, json!({"shareProcessNamespace": true})).await, unique_seconds());
    let user = json!({"securityContext": {"runAsUser": 999, "runAsGroup": 998}});
    let attempt = fixture.start(sh("a", &format!("echo mine >/tmp/f; exec sleep {seconds}"), user.clone())).await;
    until(async || processes_with(&seconds) == 1).await;
    let look = "cd $(dirname $(grep -lx sleep /proc/[0-9]*/comm))/root/tmp; echo $(id -u):$(id -g) $(stat -c %u:%g f) $(cat f)";
    let expected = "999:998 999:998 mine\n";
    assert_eq!(fixture.output(sh("b", look, user)).await, expected);
    assert_eq!(finish(fixture.exec(&attempt, look, OUTPUT).await).await, (0, expected.into()));
}

pub(crate) async fn a_second_user_works_or_is_said_to_be_needed(root: PathBuf) {
    let fixture = Fixture::new(root, json!({})).await;
    fixture.output(sh("unrelated", "exit 1", json!({}))).await;
    let output = fixture.output(sh("a", "chown 999 /tmp && stat -c %u /tmp", json!({}))).await;
    let reasons: Vec<_> = fixture.events.0.lock().iter().map(|event| event.cause.reason.to_string()).collect();
    assert_eq!(
        (output == "999\n", &*reasons.concat()),
        if is_root() { (true, "") } else { (false, "SecondUserNeeded") }
    );
}

pub(crate) async fn a_containers_processes_end_with_it_where_pids_are_shared(root: PathBuf) {
    let (fixture, seconds) = (Fixture::new(root, json!({"shareProcessNamespace": true})).await, unique_seconds());
    let attempt = fixture.start(sh("a", &format!("setsid sh -c 'exec sleep {seconds}' & wait"), json!({}))).await;
    until(async || processes_with(&seconds) == 1).await;
    let tracer = json!({"securityContext": {"capabilities": {"add": ["SYS_PTRACE"]}}});
    let look = "cat /proc/1/comm; ls /proc/1/root/ 2>/dev/null; cat /proc/[0-9]*/comm | grep -cE '^sleep|shim'";
    assert_eq!(fixture.output(sh("b", look, tracer)).await, "pause\n1\n");
    fixture.sandbox.signal(&attempt, Signal::Kill).await.unwrap();
    assert_eq!(fixture.sandbox.wait(&attempt).await.unwrap().code, 137);
    assert_eq!(processes_with(&seconds), 0);
}

pub(crate) async fn the_nodes_program_cannot_be_changed_through_proc(root: PathBuf) {
    let fixture = Fixture::new(root, json!({"shareProcessNamespace": true})).await;
    let tracer = json!({"securityContext": {"capabilities": {"add": ["SYS_PTRACE"]}}});
    let output = fixture.output(sh("a", "chmod u+r /proc/1/exe 2>&1", tracer)).await;
    assert!(output.contains(if is_root() { "Read-only file system" } else { "Permission denied" }), "{output}");
    // A script that begins with `#!/proc/self/exe` gets at the same mount without any capability.
    let program = format!("/proc/{}/exe", fixture.record("shim.json")["pid"]);
    assert!(rustix::fs::statvfs(program).unwrap().f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY));
}

pub(crate) async fn a_debugger_sees_its_targets_processes(root: PathBuf) {
    let (fixture, seconds) = (Fixture::new(root, json!({})).await, unique_seconds());
    let mut debugger = sh("b", "cat /proc/1/comm", json!({}));
    debugger.target = Some(fixture.start(sh("a", &format!("exec sleep {seconds}"), json!({}))).await);
    until(async || processes_with(&seconds) == 1).await;
    assert_eq!(fixture.output(debugger).await, "sleep\n");
    assert_eq!(processes_with(&seconds), 1);
}

pub(crate) async fn volumes_nest_and_stay_read_only(root: PathBuf) {
    let fixture = Fixture::new(root, json!({})).await;
    let files = VolumeSource::Files(vec![VolumeFile::new("f", 0o644, "text\n")]);
    let memory = VolumeSource::Scratch { memory: true, limit_bytes: Some(1 << 20) };
    for volume in [Volume::new("files", files), Volume::new("memory", memory)] {
        fixture.sandbox.provide(&volume).await.unwrap();
    }
    let script = "cat /v/f /v/in/one; touch /v/g 2>/dev/null || echo read-only; head -c 2000000 /dev/zero >/v/in/big 2>/dev/null; wc -c </v/in/big";
    let mut spec = sh("a", script, json!({}));
    for (volume, sub_path, path) in [("files", "", "/v"), ("memory", "a/b", "/v/in"), ("files", "f", "/v/in/one")] {
        let mut mount = Mount::default();
        (mount.volume, mount.sub_path, mount.path) = (volume.into(), sub_path.into(), path.into());
        mount.read_only = volume == "files";
        spec.mounts.push(mount);
    }
    assert_eq!(fixture.output(spec).await, "text\ntext\nread-only\n1048576\n");
}

pub(crate) async fn a_memory_limit_is_enforced_or_said_not_to_be(root: PathBuf) {
    let fixture = Fixture::new(root, json!({})).await;
    let limited = json!({"resources": {"limits": {"memory": "16Mi"}}});
    let attempt = fixture.start(sh("a", "exec dd if=/dev/zero of=/dev/null bs=64M count=1", limited)).await;
    let outcome = (fixture.sandbox.wait(&attempt).await.unwrap().reason, fixture.events.0.lock().len());
    assert_eq!(outcome, if is_root() { ("OOMKilled".into(), 0) } else { ("Completed".into(), 1) });
}

pub(crate) async fn the_kernels_files_and_the_machines_null_device_are_out_of_reach(root: PathBuf) {
    let fixture = Fixture::new(root, json!({})).await;
    let script = "stat -c %t,%T /proc/keys; ls -A /sys/firmware; [ -w /proc/sys/kernel/domainname ] || echo read-only; \
        [ -w /sys/fs/cgroup ] || echo read-only; [ /proc/self/fd/0 -ef /dev/null ] && echo own";
    assert_eq!(fixture.output(sh("a", script, json!({}))).await, "1,3\nread-only\nread-only\nown\n");
}

pub(crate) async fn a_mount_that_fails_is_a_start_error(root: PathBuf) {
    let fixture = Fixture::new(root, json!({})).await;
    fixture.sandbox.provide(&Volume::new("v", VolumeSource::Files(Vec::new()))).await.unwrap();
    let (mut spec, mut mount) = (sh("a", "true", json!({})), Mount::default());
    (mount.volume, mount.path) = ("v".into(), "/etc/hosts/beneath-a-file".into());
    spec.mounts.push(mount);
    fixture.sandbox.start(&spec).await.unwrap_err();
    assert_eq!(&*fixture.sandbox.wait(&spec.attempt).await.unwrap().reason, "StartError");
}

pub(crate) async fn a_container_is_alone_in_its_cgroups(root: PathBuf) {
    let fixture = Fixture::new(root, json!({})).await;
    // On version 2 the container has a cgroup namespace, and mount flags alone guard devices.
    let script = "cd /sys/fs/cgroup; if [ -e cgroup.procs ]; then exec cat cgroup.procs; fi; \
        grep -q '^a' devices/devices.list && echo every device; exec sort -u */cgroup.procs";
    assert_eq!(fixture.output(sh("a", script, json!({}))).await, "1\n");
}

/// The null device is one that the device cgroup allows, so only the mount flags can be what refuses it.
pub(crate) async fn a_device_that_a_container_makes_does_not_open(root: PathBuf) {
    let fixture = Fixture::new(root, json!({})).await;
    let script = "for d in /dev /dev/shm /tmp; do mknod $d/n c 1 3 && { cat $d/n 2>/dev/null || echo shut; }; done; cat /dev/null && echo open";
    assert_eq!(fixture.output(sh("a", script, json!({}))).await, "shut\nshut\nshut\nopen\n");
}

pub(crate) async fn sysctls_are_set_in_the_pod(root: PathBuf) {
    let sysctls = json!([{"name": "net.ipv4.tcp_keepalive_time", "value": "1234"}]);
    let fixture = Fixture::new(root, json!({"securityContext": {"sysctls": sysctls}})).await;
    let path = "/proc/sys/net/ipv4/tcp_keepalive_time";
    assert_eq!(fixture.output(sh("a", &format!("cat {path}"), json!({}))).await, "1234\n");
    assert_ne!(std::fs::read_to_string(path).unwrap(), "1234\n");
}

pub(crate) async fn a_pod_on_the_machines_pids_is_still_killed_with_its_shim(root: PathBuf) {
    let (fixture, seconds) = (Fixture::new(root, json!({"hostPID": true, "hostIPC": true})).await, unique_seconds());
    let look = "readlink /proc/self/ns/pid /proc/self/ns/ipc; grep -c ' /proc/' /proc/self/mountinfo";
    let privileged = json!({"securityContext": {"privileged": true}});
    let attempt = fixture.start(sh("a", &format!("{look}; sleep {seconds}; true"), privileged)).await;
    until(async || processes_with(&seconds) == 1 && fixture.log(&attempt).await.lines().count() == 3).await;
    let ours = |kind| std::fs::read_link(format!("/proc/self/ns/{kind}")).unwrap().display().to_string();
    assert_eq!(fixture.log(&attempt).await, format!("{}\n{}\n0\n", ours("pid"), ours("ipc")));
    fixture.kill_shim();
    assert_eq!(fixture.sandbox.wait(&attempt).await.unwrap().code, 137);
    assert_eq!(processes_with(&seconds), 0);
}

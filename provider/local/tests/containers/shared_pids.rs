//! What a container that may trace processes finds in a PID namespace that others join.

use std::path::PathBuf;

use outrigger_contract::{AttemptId, ContainerSpec, Streams};
use serde_json::json;

use crate::fixture::{Fixture, OUTPUT, finish, is_root, sh, until};

const JOINS: usize = 10;

fn tracer(name: &str, script: &str) -> ContainerSpec {
    sh(name, script, json!({"securityContext": {"capabilities": {"add": ["SYS_PTRACE"]}}}))
}

/// Starts containers and commands beside a watcher, and returns what that has printed.
async fn watch(fixture: &Fixture) -> String {
    let marker = tempfile::NamedTempFile::new().unwrap();
    let mut watcher = tracer("watcher", include_str!("watch_processes.sh"));
    watcher.env = vec![("MARKER".into(), marker.path().display().to_string())];
    let watcher = fixture.start(watcher).await;
    until(async || !fixture.log(&watcher).await.is_empty()).await;
    for number in 0..JOINS {
        let look = "echo $(grep -qs 'MARKE[R]' /proc/[0-9]*/cmdline && echo joined) $(ls /proc/self/fd)";
        let mut sibling = sh(&format!("sibling-{number}"), look, json!({}));
        sibling.target = Some(watcher.clone());
        assert_eq!(fixture.output(sibling).await, "joined 0 1 2 3\n");
        assert_eq!(run(fixture, &watcher, "[ /proc/self/fd/0 -ef /dev/null ] && echo own").await, "own\n");
    }
    drop(fixture.exec(&watcher, "touch /tmp/stop", Streams::default()).await.exit.await);
    fixture.sandbox.wait(&watcher).await.unwrap();
    fixture.log(&watcher).await
}

async fn run(fixture: &Fixture, attempt: &AttemptId, script: &str) -> String {
    finish(fixture.exec(attempt, script, OUTPUT).await).await.1
}

pub(crate) async fn nothing_of_the_machines_enters_a_pods_pid_namespace(root: PathBuf) {
    assert_eq!(watch(&Fixture::new(root, json!({"shareProcessNamespace": true})).await).await, "watching\ndone\n");
}

pub(crate) async fn nothing_of_the_machines_enters_a_targets_pid_namespace(root: PathBuf) {
    assert_eq!(watch(&Fixture::new(root, json!({})).await).await, "watching\ndone\n");
}

pub(crate) async fn the_pause_process_has_no_descriptors_and_is_in_the_pods_cgroup(root: PathBuf) {
    let fixture = Fixture::new(root, json!({"shareProcessNamespace": true})).await;
    let output =
        fixture.output(tracer("a", "ls /proc/1/fd 2>/dev/null; grep -q /pause$ /proc/1/cgroup && echo limited")).await;
    assert_eq!(output, if is_root() { "limited\n" } else { "" });
}

pub(crate) async fn a_container_that_joins_has_a_guarded_proc_devices_and_a_terminal(root: PathBuf) {
    let fixture = Fixture::new(root, json!({"shareProcessNamespace": true})).await;
    let script = "echo $(cat /proc/1/comm /proc/$$/comm) $(stat -c %t,%T /proc/keys) $(head -c 3 /dev/zero | wc -c) \
        $([ -w /proc/sys/kernel/domainname ] || echo read-only) $(touch /f 2>/dev/null || echo read-only) >/dev/tty";
    let fields = json!({"tty": true, "securityContext": {"readOnlyRootFilesystem": true, "seccompProfile": {"type": "RuntimeDefault"}}});
    assert_eq!(fixture.output(sh("a", script, fields)).await, "pause sh 1,3 3 read-only read-only\n");

    let mut absent = sh("b", "", json!({}));
    absent.argv = vec!["absent".into()];
    let error = fixture.sandbox.start(&absent).await.unwrap_err().to_string();
    assert!(error.contains("executable file not found"), "{error}");
}

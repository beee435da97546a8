//! Reaching into a container.

use std::path::PathBuf;

use outrigger_contract::{Access, AttemptId, Streams, TerminalSize};
use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::fixture::{Fixture, OUTPUT, finish, processes_with, sh, unique_seconds, until};

const BOTH: Streams = Streams { stdin: true, ..OUTPUT };

async fn idle(root: PathBuf) -> (Fixture, AttemptId) {
    let fixture = Fixture::new(root, json!({})).await;
    let attempt = fixture.start(sh("idle", "exec sleep 600", json!({}))).await;
    (fixture, attempt)
}

pub(crate) async fn a_command_ends_when_its_client_goes(root: PathBuf) {
    let ((fixture, attempt), seconds) = (idle(root).await, unique_seconds());
    let process = fixture.exec(&attempt, &format!("sleep {seconds}; true"), OUTPUT).await;
    until(async || processes_with(&seconds) == 1).await;
    drop(process);
    until(async || processes_with(&seconds) == 0).await;
}

pub(crate) async fn a_commands_output_ends_though_a_daemon_holds_it(root: PathBuf) {
    let ((fixture, attempt), seconds) = (idle(root).await, unique_seconds());
    let process = fixture.exec(&attempt, &format!("sleep {seconds} & echo left; exit 3"), OUTPUT).await;
    assert_eq!(finish(process).await, (3, "left\n".into()));
    until(async || processes_with(&seconds) == 1).await;
}

pub(crate) async fn terminals_carry_input_and_their_size(root: PathBuf) {
    let (fixture, attempt) = idle(root).await;
    let (script, streams) = ("read line; echo $line $(stty size)", Streams { tty: true, ..BOTH });
    let main = fixture.start(sh("a", script, json!({"stdin": true, "tty": true}))).await;
    // A client that has left does not count towards the limit.
    for _ in 0..100 {
        drop(fixture.local.attach(&fixture.uid, &attempt, OUTPUT).await.unwrap());
    }
    for mut process in [
        fixture.exec(&attempt, script, streams).await,
        fixture.local.attach(&fixture.uid, &main, streams).await.unwrap(),
    ] {
        process.resize.as_ref().unwrap()(TerminalSize { width: 97, height: 31 });
        process.stdin.as_mut().unwrap().write_all(b"hi\n").await.unwrap();
        assert_eq!(finish(process).await, (0, "hi\r\nhi 31 97\r\n".into()));
    }
}

pub(crate) async fn stdin_stays_open_unless_it_is_for_once(root: PathBuf) {
    let fixture = Fixture::new(root, json!({})).await;
    let cases = [("once", true, "cat", &["a\n"][..]), ("open", false, "head -n2", &["a\n", "b\n"])];
    for (name, once, script, lines) in cases {
        let attempt = fixture.start(sh(name, script, json!({"stdin": true, "stdinOnce": once}))).await;
        for line in lines {
            let process = fixture.local.attach(&fixture.uid, &attempt, BOTH).await.unwrap();
            process.stdin.unwrap().write_all(line.as_bytes()).await.unwrap();
        }
        assert_eq!(fixture.sandbox.wait(&attempt).await.unwrap().code, 0);
        assert_eq!(fixture.log(&attempt).await, lines.concat());
    }
}

pub(crate) async fn connections_and_usage_are_the_pods_own(root: PathBuf) {
    let (fixture, attempt) = idle(root).await;
    let ours = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let error = fixture.local.dial(&fixture.uid, None, ours.local_addr().unwrap().port()).await.err().unwrap();
    assert!(error.to_string().ends_with("connection refused"), "{error}");
    // In the middle of an `exec` a process has no memory.
    until(async || {
        let report = fixture.local.usage().await.unwrap();
        report.pods.first().is_some_and(|pod| pod.containers[0].usage.working_set_bytes > 4096)
    })
    .await;
    let report = fixture.local.usage().await.unwrap();
    let container = &report.pods[0].containers[0];
    assert_eq!(container.attempt, attempt);
    assert!(!container.usage.cpu.is_zero() && container.usage.cpu < report.node.cpu);
    assert!((4097..32 << 20).contains(&container.usage.working_set_bytes), "{container:?}");
}

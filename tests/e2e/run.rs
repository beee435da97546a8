//! `outrigger run`: a manifest on a backend, with no cluster.

use std::fs;
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::Result;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    vec![
        test!(a_pod_uses_the_objects_beside_it_and_gives_its_code),
        test!(every_attempt_of_every_container_is_printed),
        test!(ctrl_c_stops_gracefully_and_then_kills),
        test!(a_pod_that_cannot_start_says_why),
        test!(the_next_run_clears_up_after_a_killed_one),
        test!(the_mock_runs_a_manifest),
    ]
}

struct Run {
    child: Child,
    temporary: PathBuf,
}

#[derive(Debug)]
struct Ended {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Run {
    async fn start(objects: &[Value], flags: &[&str]) -> Result<Self> {
        registry().await?;
        let home = scratch(&format!("run-{}", fastrand::u32(..)));
        let (manifest, temporary) = (home.join("pod.yaml"), home.join("tmp"));
        fs::write(&manifest, objects.iter().map(|object| format!("---\n{object}\n")).collect::<String>())?;
        fs::create_dir(&temporary)?;
        let mut command = Command::new(*BINARY);
        command.arg("run").arg(manifest).args(flags).env("TMPDIR", &temporary).kill_on_drop(true);
        Ok(Self { child: command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?, temporary })
    }

    async fn line(&mut self) -> Result<String> {
        let mut line = String::new();
        BufReader::with_capacity(1, self.child.stdout.as_mut().unwrap()).read_line(&mut line).await?;
        Ok(line)
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        let pid = rustix::process::Pid::from_raw(self.child.id().unwrap().cast_signed()).unwrap();
        Ok(rustix::process::kill_process(pid, signal)?)
    }

    /// Waits for the end, and checks that nothing is left.
    async fn end(self) -> Result<Ended> {
        let output = self.child.wait_with_output().await?;
        let (stdout, stderr) = (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
        assert_eq!(fs::read_dir(&self.temporary)?.count(), 0, "{stderr}");
        Ok(Ended { code: output.status.code(), stdout, stderr })
    }
}

fn sh(name: &str, script: &str) -> Value {
    json!({"name": name, "image": format!("{REGISTRY}/busybox:1"), "command": ["sh", "-c", script]})
}

fn pod(container: Value) -> Value {
    let spec = json!({"restartPolicy": "Never", "containers": [container]});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": spec})
}

/// Whether any process has `word` among its arguments.
fn is_running(word: &str) -> Result<bool> {
    let commands =
        fs::read_dir("/proc")?.filter_map(|entry| fs::read_to_string(entry.ok()?.path().join("cmdline")).ok());
    Ok(commands.into_iter().any(|command| command.contains(word)))
}

async fn a_pod_uses_the_objects_beside_it_and_gives_its_code() -> Result<()> {
    let mut main = sh("main", "echo $GREETING $(cat /secret/name); printf unfinished; exit 3");
    main["envFrom"] = json!([{"configMapRef": {"name": "m"}}]);
    main["volumeMounts"] = json!([{"name": "v", "mountPath": "/secret"}]);
    let mut pod = pod(main);
    pod["spec"]["volumes"] = json!([{"name": "v", "secret": {"secretName": "s"}}]);
    let map = json!({"kind": "ConfigMap", "metadata": {"name": "m"}, "data": {"GREETING": "hello"}});
    let secret = json!({"kind": "Secret", "metadata": {"name": "s"}, "stringData": {"name": "world"}});
    let ended = Run::start(&[map, pod, secret], &[]).await?.end().await?;
    assert_eq!((ended.code, ended.stdout.as_str()), (Some(3), "hello world\nunfinished"), "{ended:?}");
    for transition in ["pod: Pending", "container main: Error, exit code 3", "pod: Failed"] {
        assert!(ended.stderr.contains(transition), "{ended:?}");
    }
    Ok(())
}

async fn every_attempt_of_every_container_is_printed() -> Result<()> {
    let mut main = sh("main", "if [ -e /v/ran ]; then echo second; else touch /v/ran; echo first; exit 1; fi");
    main["volumeMounts"] = json!([{"name": "v", "mountPath": "/v"}]);
    let mut pod = pod(main);
    pod["spec"]["restartPolicy"] = json!("OnFailure");
    pod["spec"]["volumes"] = json!([{"name": "v"}]);
    pod["spec"]["initContainers"] = json!([sh("init", "echo before")]);
    let ended = Run::start(&[pod], &[]).await?.end().await?;
    let of = |label| ended.stdout.lines().filter_map(|line| line.strip_prefix(label)).collect::<Vec<_>>().join(" ");
    assert_eq!(
        (ended.code, of("[init] "), of("[main] ")),
        (Some(0), "before".into(), "first second".into()),
        "{ended:?}"
    );
    Ok(())
}

async fn ctrl_c_stops_gracefully_and_then_kills() -> Result<()> {
    let mut pod = pod(sh("main", "trap 'echo asked' TERM; echo up; while :; do sleep 0.1; done # ignores-the-signal"));
    pod["spec"]["terminationGracePeriodSeconds"] = json!(3600);
    let mut run = Run::start(&[pod], &[]).await?;
    for line in ["up\n", "asked\n"] {
        assert_eq!(run.line().await?, line);
        run.signal(Signal::INT)?;
    }
    let ended = run.end().await?;
    assert!(ended.code == Some(130) && ended.stderr.contains("exit code 137"), "{ended:?}");
    assert!(!is_running("ignores-the-signal")?);
    Ok(())
}

async fn a_pod_that_cannot_start_says_why() -> Result<()> {
    let cases = [
        ("image", json!(format!("{REGISTRY}/absent:1")), "ErrImagePull"),
        ("envFrom", json!([{"secretRef": {"name": "absent"}}]), "secret \"absent\" not found"),
        ("volumeMounts", json!([{"name": "v", "mountPath": "/v"}]), "configmap \"absent\" not found"),
        ("securityContext", json!({"privileged": true}), "securityContext.privileged is not allowed"),
        ("comand", json!([]), "unknown field spec.containers.0.comand"),
    ];
    for (field, value, cause) in cases {
        let mut pod = pod(sh("main", "echo ran"));
        pod["spec"]["containers"][0][field] = value;
        pod["spec"]["volumes"] = json!([{"name": "v", "configMap": {"name": "absent"}}]);
        let ended = Run::start(&[pod], &[]).await?.end().await?;
        let last = ended.stderr.lines().last().unwrap_or_default();
        assert!(ended.code == Some(1) && ended.stdout.is_empty() && last.contains(cause), "{ended:?}");
    }
    Ok(())
}

async fn the_next_run_clears_up_after_a_killed_one() -> Result<()> {
    let root = format!("--root-dir={}", scratch("run-root").display());
    let mut killed =
        Run::start(&[pod(sh("main", "echo up; while :; do sleep 1; done # left-behind"))], &[&root]).await?;
    assert_eq!(killed.line().await?, "up\n");
    let second = Run::start(&[pod(sh("main", "true"))], &[&root]).await?.end().await?;
    assert!(second.stderr.contains("another process is using it"), "{second:?}");
    killed.child.kill().await?;
    assert!(is_running("left-behind")?);

    let mut kept_image = sh("main", "true");
    kept_image["imagePullPolicy"] = json!("Never");
    let ended = Run::start(&[pod(kept_image)], &[&root]).await?.end().await?;
    assert!(ended.code == Some(0) && !is_running("left-behind")?, "{ended:?}");
    Ok(())
}

async fn the_mock_runs_a_manifest() -> Result<()> {
    let mut pod = pod(sh("main", "unused"));
    pod["metadata"]["annotations"] = json!({"mock.outrigger/exit-code": "7"});
    let ended = Run::start(&[pod], &["--provider=mock"]).await?.end().await?;
    assert_eq!((ended.code, ended.stdout.as_str()), (Some(7), "mock: main started\nmock: main exited with code 7\n"));
    Ok(())
}

//! `outrigger dev`, as a new user meets it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::Result;
use tokio::process::Command;

use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    vec![
        test!(runs_the_example_and_leaves_nothing_after_ctrl_c),
        test!(passes_on_the_exit_code_of_its_command),
        test!(starts_a_mixed_fleet_from_one_file),
        test!(names_a_missing_program),
    ]
}

fn piped_dev(temporary: &Path) -> Command {
    let mut dev = Command::new(*BINARY);
    dev.arg("dev").env("TMPDIR", temporary).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    dev
}

fn is_empty(folder: &Path) -> bool {
    fs::read_dir(folder).unwrap().next().is_none()
}

/// The processes whose command line holds `text`.
fn processes(text: &str) -> Vec<String> {
    let lines = fs::read_dir("/proc").unwrap().filter_map(|entry| fs::read(entry.ok()?.path().join("cmdline")).ok());
    lines.map(|line| String::from_utf8_lossy(&line).replace('\0', " ")).filter(|line| line.contains(text)).collect()
}

async fn runs_the_example_and_leaves_nothing_after_ctrl_c() -> Result<()> {
    const STUBBORN: &str = "trap '' TERM INT; while :; do sleep 1; done # stubborn in dev";
    let _permit = cluster_permit().await?;
    let (home, temporary) = (scratch("home"), scratch("tmp"));
    let mut launch = Launch::new(*BINARY, log_file("dev")).args(["dev"]);
    launch.env = vec![("HOME".into(), home.clone().into()), ("TMPDIR".into(), temporary.clone().into())];
    let dev = launch.start().await?;
    Program::wait_until(&[&dev], async || dev.log().contains("export KUBECONFIG")).await?;
    let kubeconfig = PathBuf::from(dev.log().split('\'').nth(1).expect("a quoted path"));

    let target = Target { kubeconfig, node: "outrigger".into(), registry: String::new() };
    let c = Case::open(target).await?;
    c.kubectl(&["apply", "-f", concat!(env!("CARGO_MANIFEST_DIR"), "/examples/hello.yaml")]).await?.success()?;
    assert_eq!(c.ended("hello").await?.phase(), "Succeeded");
    let greeting = "Hello from pod hello on node outrigger. I am process 1 of a container.";
    assert_eq!(c.log("hello", "hello").await?.trim(), greeting);
    let pod = c.start_ready("stubborn", c.spec([c.sh(STUBBORN).with(serde_json::json!({"image": "host"}))])).await?;
    assert!(!processes(STUBBORN).is_empty());
    let held = cgroups::named(&[format!("pod-{}", pod.uid())]);
    assert_eq!(held.is_empty(), !is_root());

    dev.signal(Signal::INT);
    assert!(within("the end", dev.ended()).await?.success(), "{}", dev.log());
    for trace in [STUBBORN, pod.uid(), &temporary.to_string_lossy()] {
        assert_eq!(processes(trace), [""; 0]);
        assert!(!fs::read_to_string("/proc/self/mountinfo")?.contains(trace));
    }
    assert!(held.iter().all(|cgroup| !cgroup.parent().unwrap().exists()), "{held:?}");
    assert!(is_empty(&temporary) && is_empty(&home));
    Ok(())
}

async fn passes_on_the_exit_code_of_its_command() -> Result<()> {
    let _permit = cluster_permit().await?;
    let temporary = scratch("tmp");
    let mut dev = piped_dev(&temporary);
    dev.args(["--provider=mock", "--", "sh", "-c", "kubectl get nodes -o name; exit 7"]);
    let finished = Finished::of(&mut dev, b"").await?;
    assert_eq!((finished.code, finished.out.trim()), (Some(7), "node/outrigger"), "{}", finished.err);
    assert!(is_empty(&temporary));
    Ok(())
}

async fn starts_a_mixed_fleet_from_one_file() -> Result<()> {
    let _permit = cluster_permit().await?;
    let (temporary, file) = (scratch("tmp"), scratch("fleet").join("fleet.yaml"));
    let groups = "nodeGroups: [{name: a, count: 2}, {name: b, count: 1}]";
    fs::write(&file, format!("{groups}\nnodeScripts: [{{selector: outrigger/node-group=b, bootFailureRate: 1}}]"))?;
    let script = "kubectl run p --image=any && kubectl wait --for=condition=Ready --timeout=2m pod/p && kubectl logs p";
    let mut dev = piped_dev(&temporary);
    dev.args(["--provider=mock", "--provider-config"]).arg(file).args(["--", "sh", "-c", script]);
    assert!(Finished::of(&mut dev, b"").await?.success()?.ends_with("mock: p started\n"));
    assert!(is_empty(&temporary));
    Ok(())
}

async fn names_a_missing_program() -> Result<()> {
    let temporary = scratch("tmp");
    let finished = Finished::of(piped_dev(&temporary).env("PATH", &temporary), b"").await?;
    assert_eq!(finished.code, Some(1));
    assert!(
        finished.err.contains("error: etcd is not on PATH; install kubernetes-server and etcd"),
        "{}",
        finished.err
    );
    assert!(is_empty(&temporary));
    Ok(())
}

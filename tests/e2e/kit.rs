//! The examples as programs, and a backend of theirs and `local` held to the contract.

mod faulty_backend;
#[path = "../../examples/minimal.rs"]
mod minimal;
#[path = "../../examples/runtime.rs"]
mod runtime;

use std::process::ExitCode;

use anyhow::Result;
use outrigger::kit::Kit;
use outrigger_local::{Local, Settings};
use serde_json::json;

use self::faulty_backend::a_call_that_hangs_or_panics_is_shown_and_holds_nothing;
use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    vec![
        test!(a_call_that_hangs_or_panics_is_shown_and_holds_nothing),
        test!(the_example_keeps_the_contract),
        test!(local_keeps_the_contract),
        test!(the_minimal_program_is_a_node),
        test!(the_example_runs_processes_as_a_node),
    ]
}

/// Makes the tests' own program one of the examples, which cargo does not build for a single test target.
const EXAMPLE: &str = "E2E_EXAMPLE";

pub(crate) fn dispatch() -> Option<ExitCode> {
    std::env::var(EXAMPLE)
        .ok()
        .map(|name| if name == "minimal" { minimal::main() } else { runtime::main() })
        .or_else(faulty_backend::dispatch)
}

async fn example_node(name: &str) -> Result<Node> {
    let node = shared().await?.node(Backend::Mock).program(&std::env::current_exe()?).env(EXAMPLE, name);
    node.without("--provider").without("--provider-config").start().await
}

async fn the_minimal_program_is_a_node() -> Result<()> {
    let node = example_node("minimal").await?;
    node.case(async |c| {
        let main = c.sh("second $(WORD)").with(json!({"env": [{"name": "WORD", "value": "word"}]}));
        c.start("p", c.spec([main]).after([c.sh("first").named("init")])).await?;
        assert_eq!(c.ended("p").await?.phase(), "Succeeded");
        let log = node.program.log();
        let printed: Vec<_> = log.lines().filter_map(|line| Some(line.split_once("-c ")?.1)).collect();
        assert_eq!(printed, ["first", "second word"]);
        Ok(())
    })
    .await
}

async fn the_example_runs_processes_as_a_node() -> Result<()> {
    let node = example_node("runtime").await?;
    node.case(async |c| {
        c.create("configmaps", "m", json!({"data": {"code": "7"}})).await?;
        let main = c.sh("read code <v/code; exit $code").mounting().with(json!({"image": "host"}));
        c.start("p", c.spec([main]).volume(json!({"configMap": {"name": "m"}}))).await?;
        assert_eq!(c.ended("p").await?.end("main")["exitCode"], 7);
        Ok(())
    })
    .await
}

async fn the_example_keeps_the_contract() -> Result<()> {
    let root = scratch("example");
    let findings = Kit::new("host").check_runtime(runtime::processes(root.clone())).await;
    assert!(findings.failed.is_empty(), "{findings:#?}");
    assert_eq!(
        findings.skipped,
        [
            "logs_follow_to_the_end_and_outlive_the_pod",
            "exec_runs_only_in_a_running_container",
            "usage_names_the_running_attempt"
        ]
    );
    let whole = Kit::new("host").check_provider(&outrigger::Engine::new(runtime::processes(root.clone()))).await;
    assert!(whole.failed.is_empty() && whole.passed.len() > 1, "{whole:#?}");
    assert_eq!(std::fs::read_dir(root)?.count(), 0);
    Ok(())
}

async fn local_keeps_the_contract() -> Result<()> {
    registry().await?;
    let (kit, root) = (Kit::new(format!("{REGISTRY}/busybox:1")), scratch("kit"));
    let open = || Local::open(&root, Settings::default());
    for findings in [kit.check_runtime(open()?).await, kit.check_restart(open).await] {
        assert!(findings.failed.is_empty() && findings.skipped.is_empty(), "{findings:#?}");
    }
    Ok(())
}

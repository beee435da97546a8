//! The example backend and `local`, held to the contract.

#[allow(dead_code, reason = "its `main` is not called")]
#[path = "../../examples/runtime.rs"]
mod runtime;

use anyhow::Result;
use outrigger::kit::Kit;
use outrigger_local::{Local, Settings};

use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    vec![test!(the_example_keeps_the_contract), test!(local_keeps_the_contract)]
}

async fn the_example_keeps_the_contract() -> Result<()> {
    let root = scratch("example");
    let findings = Kit::new("host").check_runtime(runtime::Processes::new(root.clone())).await;
    assert!(findings.failed.is_empty(), "{findings:#?}");
    assert_eq!(findings.skipped, ["logs_follow_to_the_end_and_outlive_the_pod", "usage_names_the_running_attempt"]);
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

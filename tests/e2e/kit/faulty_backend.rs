//! A node on a backend that hangs or panics.

use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering};

use outrigger::contract::{
    Access, Backend, ContainerReport, ContainerState, DesiredPod, NodeProfile, PodReport, PodUid, Provider, Result,
    Timestamp, async_trait,
};
use serde_json::Value;

use crate::harness::{self, Fields, IDLE, shared, until};

/// Makes the tests' own program that node.
const VARIABLE: &str = "E2E_FAULTY_BACKEND";

pub(super) fn dispatch() -> Option<ExitCode> {
    std::env::var_os(VARIABLE).map(|_| outrigger::main_with(|_| Ok(Faulty::default())))
}

/// Does to a pod what its name says, and panics in every `profile` but the first.
#[derive(Default)]
struct Faulty {
    profiles: AtomicUsize,
}

impl Access for Faulty {}

#[async_trait]
impl Backend for Faulty {
    fn name(&self) -> &str {
        "faulty"
    }

    async fn remove(&self, _: &PodUid) -> Result<()> {
        Ok(())
    }

    async fn profile(&self) -> Result<NodeProfile> {
        assert_eq!(self.profiles.fetch_add(1, Ordering::Relaxed), 0, "on purpose");
        Ok(NodeProfile::default())
    }
}

#[async_trait]
impl Provider for Faulty {
    async fn apply(&self, pod: DesiredPod) -> Result<()> {
        match &*pod.manifest.id().name {
            "hangs" => return std::future::pending().await,
            "panics" => panic!("on purpose"),
            _ => {}
        }
        let mut report = PodReport::default();
        report.containers = vec![ContainerReport::new("main", ContainerState::Running { since: Timestamp::now() })];
        pod.reporter.report(report);
        Ok(())
    }
}

pub(super) async fn a_call_that_hangs_or_panics_is_shown_and_holds_nothing() -> anyhow::Result<()> {
    let node = shared().await?.node(harness::Backend::Mock).program(&std::env::current_exe()?).env(VARIABLE, "1");
    let node = node.without("--provider").without("--provider-config").flag("--pod-sync-workers=1").start().await?;
    node.case(async |c| {
        // Bound by name, since the node is soon closed to the scheduler.
        let spec = c.spec([c.sh(IDLE)]).grace(1).with(serde_json::json!({"nodeName": node.name}));
        for name in ["hangs", "panics", "runs"] {
            c.start(name, spec.clone()).await?;
        }
        c.wait("runs", |pod| pod.is_running("main")).await?;
        c.delete("pods/hangs").await?;
        let says = |object: &Value, text| object["message"].as_str().is_some_and(|message| message.contains(text));
        c.wait("panics", |pod| says(&pod["status"], "panicked in apply")).await?;
        let conditions = async || Ok(c.get(&c.node_path()).await?["status"]["conditions"].take());
        let is_out = |all: &Value| all.as_array().unwrap().iter().any(|one| says(one, "panicked in profile"));
        until("the outage", conditions, is_out).await?;
        assert!(says(&c.event("hangs", "ProviderSlow").await?, "has not finished apply"));
        c.gone("hangs").await
    })
    .await
}

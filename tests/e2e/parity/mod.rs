//! Runs pods on a node and compares what a user sees with what a real kubelet showed.
//!
//! A case returns an observation, as JSON. `recorded.json` holds the kubelet's.

mod cases;
mod observe;
mod record;

use std::env;

use anyhow::{Context, Result, ensure};
use futures::future::LocalBoxFuture;
use serde_json::Value;
use tokio::sync::OnceCell;

use self::cases::all;
use crate::harness::{Case, REGISTRY, Target, Test, local, push_images};

pub(crate) fn tests() -> Vec<Test> {
    let test = |comparison: Comparison| {
        let test = Test::new(format!("parity::{}", comparison.name()), async move || comparison.run().await);
        // The API server of 1.33 lets no memory limit fall.
        let lowers_memory = ["resize::in_place", "resize::not_below_the_memory_in_use"].contains(&&*comparison.name());
        let test = if (comparison.group == "gated" || lowers_memory) && env::var_os("E2E_NODE").is_none() {
            test.needs_kubernetes(34)
        } else {
            test
        };
        if comparison.needs_root && env::var_os("E2E_NODE").is_none() {
            return test.needs_root("a pod network, a second user or a cgroup");
        }
        test
    };
    all().into_iter().map(test).collect()
}

/// The node that `E2E_NODE` names in the cluster of `KUBECONFIG`, or else the shared `local` one.
async fn target() -> Result<Target> {
    let Ok(node) = env::var("E2E_NODE") else {
        ensure!(env::var_os("PARITY_RECORD").is_none(), "records come from a kubelet: name its node");
        return Ok(local().await?.target());
    };
    let kubeconfig = env::var_os("KUBECONFIG").context("set KUBECONFIG to a file with full rights")?.into();
    let registry = env::var("E2E_REGISTRY").unwrap_or_else(|_| REGISTRY.to_owned());
    if env::var_os("PARITY_PUSH").is_some() {
        static PUSHED: OnceCell<()> = OnceCell::const_new();
        PUSHED.get_or_try_init(|| push_images(&registry)).await?;
    }
    Ok(Target { kubeconfig, node, registry })
}

/// One comparison with the kubelet.
#[derive(Clone, Copy)]
struct Comparison {
    group: &'static str,
    name: &'static str,
    /// Whether it takes a network, a second user or a limit that only a node run by root can give.
    needs_root: bool,
    observe: fn(&Case) -> LocalBoxFuture<'_, Result<Value>>,
}

impl Comparison {
    fn name(&self) -> String {
        format!("{}::{}", self.group, self.name)
    }

    /// Fails with each difference from the record or, if `PARITY_RECORD` is set, replaces the record.
    async fn run(self) -> Result<()> {
        let seen = Case::run(target().await?, async |c| {
            let seen = (self.observe)(c).await?.to_string();
            Ok(serde_json::from_str(&seen.replace(&c.namespace, "NAMESPACE").replace(&c.target.registry, "REGISTRY"))?)
        });
        let seen = seen.await?;
        if self.group == "sooner" {
            return Ok(());
        }
        if env::var_os("PARITY_RECORD").is_some() {
            return record::write(&self.name(), seen);
        }
        let differences = record::differences("", &record::read(&self.name())?, &seen);
        ensure!(differences.is_empty(), "this node differs from the kubelet:\n{}", differences.join("\n"));
        Ok(())
    }
}

//! Whether `local` can make containers here: it is opened in a temporary folder, and runs one.

use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use outrigger_contract::{
    Backend, ContainerState, DesiredPod, Event, Image, Manifest, NodeIdentity, PodReport, PodUid, Provider, Reporter,
    Timestamp,
};
use outrigger_engine::kit::MemoryInputs;
use outrigger_fs::blocking;
use outrigger_local::{HostInfo, Local, Network, Settings};
use outrigger_tunnel::{Cluster, Dial, DialError, Dialed, Flow, Ports};
use serde_json::json;
use tokio::sync::watch;

use super::{Report, machine};
use crate::Engine;
use crate::node::facts::machine_facts;
use crate::telemetry::error_chain;

const NAME: &str = "doctor";
const POD_TIMEOUT: Duration = Duration::from_secs(60);

/// Under `network: cluster`, it lets the test pod have its namespaces and its link, which leads nowhere.
struct NoCluster;

#[async_trait::async_trait]
impl Cluster for NoCluster {
    async fn address(&self, _: &PodUid, _: Option<Ipv4Addr>) -> outrigger_contract::Result<Ipv4Addr> {
        Ok(Ipv4Addr::new(192, 0, 2, 1))
    }

    fn attach(&self, _: &PodUid, _: Weak<dyn Dial>) {}

    async fn publish(&self, _: &PodUid, _: Ports) {}

    async fn dial(&self, _: &PodUid, _: Flow) -> Dialed {
        Err(DialError::Unreachable)
    }
}

pub(super) async fn check(mut settings: Settings, scratch: Option<&Path>, report: &Report) {
    let probed = settings.clone();
    let host = match blocking(move || outrigger_local::probe_host(&probed)).await {
        Ok(host) => host,
        Err(error) => return report.fail("runtime", error.to_string()),
    };
    machine::check(&host, report);
    let Some(scratch) = scratch else {
        return report.skip("runtime", "no container can be tried without a root folder");
    };

    // CNI plugins would create a bridge and take an address. So the test pod has no network, and they are only looked for.
    let (root, network) = (scratch.join(NAME), settings.network());
    (settings.allow_host_image, settings.image_dir) = (true, None);
    let mut offline = settings.clone();
    if network == Network::Cni {
        offline.network = Some(Network::None);
    }
    match Local::open(&root, offline) {
        Ok(local) => {
            local.set_cluster(Arc::new(NoCluster));
            report.ok("settings", "are valid");
            try_container(local, &host, report).await;
        }
        Err(error) => return report.fail("settings", error.to_string()),
    }
    if network != Network::Cni {
        return report.ok("CNI", "not needed for this network setting");
    }
    let found = format!("{} has a network, whose plugins are there", settings.cni_conf_dir.display());
    report.record("CNI", Local::open(&root, settings).map(|_| found).map_err(Into::into));
}

async fn try_container(local: Local, host: &HostInfo, report: &Report) {
    let latest = Arc::new(LatestReport::default());
    let outcome = run_pod(&Engine::new(local), &latest).await;
    let namespaces = if host.rootless { "user namespaces" } else { "namespaces" };
    match outcome {
        Err(error) if !latest.had_sandbox() => {
            let cause = error_chain(&error);
            let remedy =
                if host.rootless { format!("; {}", machine::user_namespace_remedy().await) } else { String::new() };
            report.fail(namespaces, cause + &remedy);
            return report.skip("runtime", "no container can be tried without a pod");
        }
        _ => report.ok(namespaces, "a pod got its own"),
    }
    let exists = async |path| tokio::fs::try_exists(path).await.unwrap_or(false);
    match outcome {
        Ok(()) => report.ok("runtime", "the built-in runtime has run a container"),
        Err(_) if !exists("/bin/true").await && !exists("/usr/bin/true").await => {
            report.skip("runtime", "there is no program `true` to try it with");
        }
        Err(error) => {
            let needs = "it needs Linux 5.12 and a --root-dir that overlayfs can write to";
            report.fail("runtime", format!("cannot run a container: {}; {needs}", error_chain(&error)));
        }
    }
}

async fn run_pod(engine: &Engine<Local>, latest: &Arc<LatestReport>) -> anyhow::Result<()> {
    let manifest = Manifest::new(serde_json::from_value(json!({
        "metadata": {"name": NAME, "namespace": "default", "uid": format!("{NAME}-{:016x}", fastrand::u64(..))},
        "spec": {"restartPolicy": "Never", "containers": [{"name": NAME, "image": Image::HOST, "command": ["true"]}]},
    }))?)?;
    let (uid, inputs) = (manifest.id().uid.clone(), MemoryInputs::new(machine_facts(NAME, None).await?));
    engine.recover(&NodeIdentity::new(NAME, NAME)).await?;
    let run = async {
        engine.apply(DesiredPod::new(manifest, Timestamp::now(), Arc::new(inputs), latest.clone())).await?;
        let mut reports = latest.0.subscribe();
        while !has_succeeded(&reports.borrow_and_update())? {
            reports.changed().await?;
        }
        anyhow::Ok(())
    };
    let outcome = tokio::time::timeout(POD_TIMEOUT, run).await.context("it has not ended in time").flatten();
    outcome.and(engine.remove(&uid).await.context("cannot remove the pod"))
}

fn has_succeeded(report: &PodReport) -> anyhow::Result<bool> {
    if let Some(fault) = &report.fault {
        bail!("{}", fault.message);
    }
    match report.containers.first().map(|container| &container.state) {
        Some(ContainerState::Waiting(Some(cause))) if !cause.message.is_empty() => bail!("{}", cause.message),
        Some(ContainerState::Terminated(exit)) => {
            ensure!(exit.code == 0, "exit code {} {}", exit.code, exit.message);
            Ok(true)
        }
        _ => Ok(false),
    }
}

#[derive(Default)]
struct LatestReport(watch::Sender<PodReport>);

impl LatestReport {
    /// A pod that has ended has no sandbox any more, but its container has been tried.
    fn had_sandbox(&self) -> bool {
        let report = self.0.borrow();
        let has_started = |state: &_| matches!(state, ContainerState::Terminated(exit) if exit.started_at.is_some());
        report.sandbox_ready || report.containers.iter().any(|container| has_started(&container.state))
    }
}

impl Reporter for LatestReport {
    fn report(&self, report: PodReport) {
        self.0.send_replace(report);
    }

    fn event(&self, _: Event) {}
}

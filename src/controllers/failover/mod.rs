//! `outrigger failover`: force-deletes pods that hold a shared volume on a dead node, so that they are replaced.

mod pace;
mod view;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, anyhow};
use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{self as core, Node, PersistentVolumeClaim, Pod};
use kube::api::{DeleteParams, ListParams, Preconditions};
use kube::runtime::watcher;
use kube::{Api, Client, Resource};
use outrigger_contract::{Event, PodUid};
use parking_lot::Mutex;
use tokio::time::{Instant, MissedTickBehavior};
use tracing::Instrument;

use self::pace::Pace;
use self::view::{Candidate, Health, Mirror, View};
use crate::client::{self, in_time};
use crate::config::duration;
use crate::events::Events;
use crate::telemetry::metrics::Metrics;
use crate::telemetry::{self, PodTrace, pod_span};

const PROVISIONER_ANNOTATION: &str = "volume.kubernetes.io/storage-provisioner";
/// How often the watched state is judged. That takes no request.
const PERIOD: Duration = Duration::from_millis(500);
/// How long a pod that was spared, or whose check failed, is left alone unless it changes.
const RECHECK: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(crate) struct FailoverOptions {
    /// The kubeconfig. Else $KUBECONFIG, ~/.kube/config, or the pod's service account.
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// How long a node must have been not Ready.
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = duration::parse)]
    after: Duration,
    /// Provisioners whose claims qualify a pod. Repeat it, or separate them by commas.
    #[arg(long, value_name = "NAME", default_value = "openebs.io/nfsrwx", value_delimiter = ',')]
    provisioner: Vec<String>,
    /// Only pods with these labels.
    #[arg(long, short = 'l', value_name = "SELECTOR")]
    selector: Option<String>,
    /// Log what would be deleted, and write nothing.
    #[arg(long)]
    dry_run: bool,
    /// The most pods to delete in any minute.
    #[arg(long, value_name = "N", default_value = "30", value_parser = clap::value_parser!(u16).range(1..))]
    max_per_minute: u16,
    /// Delete nothing while several nodes, and more than this share of all nodes, are not Ready.
    #[arg(long, value_name = "PERCENT", default_value = "50", value_parser = clap::value_parser!(u8).range(..=100))]
    max_unready_percent: u8,
}

pub(crate) async fn run(options: FailoverOptions) -> anyhow::Result<ExitCode> {
    let interrupted = crate::cli::interrupted()?;
    let metrics = Arc::new(Metrics::new()?);
    let client = client::connect(client::configuration(options.kubeconfig.as_deref()).await?, metrics.clone(), None)?;
    let (nodes, pods) = (Api::<Node>::all(client.clone()), Api::<Pod>::all(client.clone()));
    let selector = options.selector.clone().unwrap_or_default();
    let first = ListParams::default().limit(1);
    usable(in_time(nodes.list_metadata(&first)).await).context("cannot list nodes")?;
    usable(in_time(pods.list_metadata(&first.labels(&selector))).await).context("cannot list pods by --selector")?;

    let view = Mutex::new(View::default());
    let events = Events::start(&client, "outrigger-failover", "", &metrics);
    let controller = Controller { client, events, options };
    tokio::select! {
        () = follow(nodes, watcher::Config::default(), &view, |view| &mut view.nodes, Health::of) => {}
        () = follow(pods, watcher::Config::default().labels(&selector), &view, |view| &mut view.pods, Candidate::of) => {}
        () = controller.run(&view) => {}
        () = interrupted => {}
    }
    Ok(ExitCode::SUCCESS)
}

/// A refusal will not pass by itself, so it ends the start. An outage is waited out.
fn usable<T>(reply: kube::Result<T>) -> anyhow::Result<()> {
    match reply {
        Err(error) if !client::is_outage(&error) => Err(anyhow!(client::explain(&error))),
        _ => Ok(()),
    }
}

/// Keeps one part of `view` up to date.
async fn follow<K, V>(
    api: Api<K>,
    config: watcher::Config,
    view: &Mutex<View>,
    part: fn(&mut View) -> &mut Mirror<V>,
    digest: fn(&K) -> Option<V>,
) where
    K: Resource<DynamicType = ()> + Clone + serde::de::DeserializeOwned + std::fmt::Debug + Send + 'static,
{
    let mut changes = client::changes(api, config, None);
    while let Some(change) = changes.next().await {
        part(&mut view.lock()).apply(change, digest);
    }
}

struct Controller {
    client: Client,
    events: Events,
    options: FailoverOptions,
}

impl Controller {
    async fn run(&self, view: &Mutex<View>) {
        let FailoverOptions { after, max_per_minute, max_unready_percent, dry_run, .. } = self.options;
        tracing::info!(dry_run, "watching for nodes that have not been Ready for {after:?}");
        let mut pace = Pace::new(max_per_minute.into(), Duration::from_secs(60));
        // When each pod was last looked at, and what it was like then.
        let mut checked = HashMap::<PodUid, (Instant, Arc<Candidate>)>::new();
        let mut done = HashSet::new();
        let (mut was_braked, mut released) = (false, None::<Instant>);
        let mut ticks = tokio::time::interval(PERIOD);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            let is_braked = || view.lock().is_braked(max_unready_percent);
            match (std::mem::replace(&mut was_braked, is_braked()), was_braked) {
                (false, true) => {
                    tracing::warn!("over {max_unready_percent}% of the nodes are not Ready: deleting nothing")
                }
                (true, false) => {
                    // After a network fault the nodes report back one by one, and the last are alive too.
                    released = Some(Instant::now());
                    tracing::info!("enough nodes are Ready again: the others get {after:?} to follow");
                }
                _ => {}
            }
            let stranded = view.lock().stranded(Timestamp::now(), after);
            let current: HashSet<_> = stranded.iter().map(|candidate| &candidate.pod.uid).collect();
            done.retain(|uid| current.contains(uid));
            checked.retain(|_, (at, _)| at.elapsed() < RECHECK);
            for candidate in &stranded {
                let uid = &candidate.pod.uid;
                if done.contains(uid) || checked.get(uid).is_some_and(|(_, seen)| seen == candidate) {
                    continue;
                }
                if is_braked() || released.is_some_and(|at| at.elapsed() < after) || !pace.allows(Instant::now()) {
                    break;
                }
                checked.insert(uid.clone(), (Instant::now(), candidate.clone()));
                match self.fail_over(candidate, &mut pace).await {
                    Ok(true) => drop(done.insert(uid.clone())),
                    Ok(false) => {}
                    Err(error) => {
                        let pod = &candidate.pod;
                        tracing::warn!("pod {}/{} stays for now: {}", pod.namespace, pod.name, client::explain(&error));
                    }
                }
            }
        }
    }

    /// Checks what the watches do not tell, and deletes the pod if all of it holds. Returns whether that settled it.
    async fn fail_over(&self, candidate: &Candidate, pace: &mut Pace) -> kube::Result<bool> {
        let Some(claim) = self.shared_claim(candidate).await? else { return Ok(false) };
        if !candidate.marked_not_ready && !self.has_node_not_ready_event(candidate).await? {
            return Ok(false);
        }
        // Last, and past any cache: the node may have come back since the watch spoke.
        let node = in_time(Api::<Node>::all(self.client.clone()).get_opt(&candidate.node)).await?;
        let health = node.as_ref().and_then(Health::of);
        let Some(since) = health.and_then(|health| health.down_for(self.options.after, Timestamp::now())) else {
            return Ok(false);
        };
        // Counted before it is sent: a deletion whose reply is lost has happened all the same.
        pace.spend(Instant::now());
        let reason =
            format!("node {} has not been Ready since {since}, and the pod holds claim {claim}", candidate.node);
        self.delete(candidate, &reason).await.map(|()| true)
    }

    async fn shared_claim<'a>(&self, candidate: &'a Candidate) -> kube::Result<Option<&'a str>> {
        let claims = Api::<PersistentVolumeClaim>::namespaced(self.client.clone(), &candidate.pod.namespace);
        for name in &candidate.claims {
            let annotations =
                in_time(claims.get_metadata_opt(name)).await?.and_then(|claim| claim.metadata.annotations);
            let provisioner = annotations.and_then(|mut annotations| annotations.remove(PROVISIONER_ANNOTATION));
            if provisioner.is_some_and(|provisioner| self.options.provisioner.contains(&provisioner)) {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }

    async fn has_node_not_ready_event(&self, Candidate { pod, .. }: &Candidate) -> kube::Result<bool> {
        let about = ListParams::default().fields(&format!("involvedObject.uid={},reason=NodeNotReady", pod.uid));
        let events = Api::<core::Event>::namespaced(self.client.clone(), &pod.namespace);
        Ok(!in_time(events.list_metadata(&about)).await?.items.is_empty())
    }

    async fn delete(&self, candidate: &Candidate, reason: &str) -> kube::Result<()> {
        let pod = &candidate.pod;
        if self.options.dry_run {
            tracing::info!("dry run: would force-delete pod {}/{}: {reason}", pod.namespace, pod.name);
            return Ok(());
        }
        let trace = PodTrace::new(&pod.uid, candidate.traceparent.as_deref());
        let span = trace.step(pod_span!("pod.failover"), pod, &candidate.node);
        let this_pod = Preconditions { uid: Some(pod.uid.to_string()), resource_version: None };
        let at_once = DeleteParams::default().grace_period(0).preconditions(this_pod);
        let pods = Api::<Pod>::namespaced(self.client.clone(), &pod.namespace);
        match in_time(pods.delete(&pod.name, &at_once)).instrument(span.clone()).await {
            Ok(_) => {
                span.record("k8s.pod.status.reason", "ForceDeleted");
                span.in_scope(|| tracing::warn!("force-deleted: {reason}"));
                self.events.record(pod, None, None, Event::warning("ForceDeleted", format!("Force-deleted: {reason}")));
                Ok(())
            }
            // It has gone, or another pod bears its name.
            Err(error) if matches!(client::code(&error), Some(404 | 409)) => Ok(()),
            Err(error) => {
                telemetry::fail(&span, &client::explain(&error));
                Err(error)
            }
        }
    }
}

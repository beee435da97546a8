//! Pods run while both replicas of the node and both API servers are killed and paused.
//!
//! Each start is recorded in a claim of the other cluster. `CHAOS_FAULTS` sets the number of pods, and `CHAOS_SEED` the
//! order and times of the faults.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::chaos::setting;
use crate::harness::*;

const FAULTS: [(Process, bool); 8] = [
    (Process::Leader, true),
    (Process::Leader, false),
    (Process::Standby, true),
    (Process::Standby, false),
    (Process::Home, true),
    (Process::Home, false),
    (Process::Far, true),
    (Process::Far, false),
];
/// Each fault is injected once for this many pods, and at least once.
const PODS_PER_ROUND: u64 = 128;

#[derive(Clone, Copy, Debug)]
enum Process {
    Leader,
    Standby,
    Home,
    Far,
}

pub(super) fn tests() -> Vec<Test> {
    let time_limit = Duration::from_secs(900 + 10 * setting("CHAOS_FAULTS", 0));
    vec![test!(remote_loses_repeats_and_leaves_nothing).time_limit(time_limit)]
}

async fn remote_loses_repeats_and_leaves_nothing() -> Result<()> {
    let ([home, far], folder) = (Cluster::pair().await?, scratch("starts"));
    let far_node = far.node(Backend::Local).start().await?;
    let tenant = Tenant::open(&far, &far_node).await?;
    let (size, class) = (json!({"storage": "1Mi"}), json!({"accessModes": ["ReadWriteMany"], "storageClassName": ""}));
    let volume = class.clone().with(json!({"capacity": size, "hostPath": {"path": folder}}));
    tenant.far.create_global("persistentvolumes", json!({"metadata": {"name": "starts"}, "spec": volume})).await?;
    let claim = class.with(json!({"resources": {"requests": size}}));
    tenant.far.create("persistentvolumeclaims", "there", json!({"spec": claim})).await?;
    let c = Case::open(Target { kubeconfig: home.kubeconfig.clone(), ..far_node.target() }).await?;
    let claims = json!({format!("{}/here", c.namespace): "there"});
    let replicas = Replicas::start(|_| tenant.node(&home).setting("claims", claims.clone())).await?;

    let (seed, began) = (setting("CHAOS_SEED", 1), Instant::now());
    let (pods, mut rng) = (setting("CHAOS_FAULTS", 24), Rng::with_seed(seed));
    let mut faults = FAULTS.repeat(pods.div_ceil(PODS_PER_ROUND) as usize);
    rng.shuffle(&mut faults);
    let mut chaos = Chaos { c: &c, replicas: &replicas, created: 0, codes: BTreeMap::new() };
    let outcome = async {
        for (round, fault) in faults.iter().enumerate() {
            let until_pod = pods * (round as u64 + 1) / faults.len() as u64;
            let clusters = [&home, &far];
            tokio::try_join!(chaos.add_pods(until_pod), inject(*fault, &replicas, clusters, rng.fork()))?;
            // Half of a round's pods may still be under way at the next fault.
            chaos.collect_until(pods as usize / faults.len() / 2).await?;
        }
        chaos.collect_until(0).await?;
        let left = async || replicas.supervise().await.and(tenant.objects().await);
        until("the remote namespace to be empty", left, Vec::is_empty).await.map(drop)
    };
    let context = || format!("with CHAOS_SEED={seed}; {:?}", replicas.0.each_ref().map(Node::warnings));
    outcome.await.with_context(context)?;

    ensure!(chaos.codes.len() as u64 == pods, "only {} pods were checked", chaos.codes.len());
    for (uid, code) in &chaos.codes {
        let starts = fs::read_to_string(folder.join(uid))?;
        ensure!(starts == format!("{code}\n"), "pod {uid} ended with {code}, and recorded {starts:?}");
    }
    ensure!(fs::read_dir(&folder)?.count() == chaos.codes.len(), "a pod ran that home does not know");
    println!("chaos on remote: seed {seed}, {pods} pods and {} faults in {:.0?}", faults.len(), began.elapsed());
    far_node.emptied().await
}

async fn inject(
    (process, is_kill): (Process, bool),
    replicas: &Replicas,
    clusters: [&Cluster; 2],
    mut rng: Rng,
) -> Result<()> {
    let [leader, standby] = replicas.by_role().await?;
    sleep(Duration::from_millis(rng.u64(..500))).await;
    let (program, cluster) = match process {
        Process::Leader => (&leader.program, None),
        Process::Standby => (&standby.program, None),
        Process::Home => (clusters[0].api_server(), Some(clusters[0])),
        Process::Far => (clusters[1].api_server(), Some(clusters[1])),
    };
    if is_kill {
        program.kill().await;
        return match cluster {
            Some(cluster) => cluster.restart_api_server().await,
            None => program.start().await,
        };
    }
    program.signal(Signal::STOP);
    // Up to beyond a request's deadline, and the time in which a leader must renew.
    sleep(Duration::from_millis(rng.u64(..25_000))).await;
    program.signal(Signal::CONT);
    Ok(())
}

struct Chaos<'a> {
    c: &'a Case,
    replicas: &'a Replicas,
    created: u64,
    /// The exit code that home has shown, by UID.
    codes: BTreeMap<String, Value>,
}

impl Chaos<'_> {
    async fn add_pods(&mut self, total: u64) -> Result<()> {
        for index in self.created..total {
            let script = format!("echo {0} >> /v/$UID; sleep 0.{1}; exit {0}", index % 7, index % 10);
            let uid = json!({"env": [{"name": "UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}]});
            let spec = self.c.spec([self.c.sh(&script).mounting().with(uid)]);
            let spec = spec.volume(json!({"persistentVolumeClaim": {"claimName": "here"}}));
            let (name, spec) =
                (format!("p{index}"), spec.with(json!({"nodeName": self.replicas.0[0].name, "nodeSelector": null})));
            // The answer may die with the API server.
            let create = async || match self.c.start(&name, spec.clone()).await {
                Err(_) => self.c.pod(&name).await,
                created => created,
            };
            until(&format!("pod {name} to be created"), create, |_| true).await?;
        }
        self.created = total;
        Ok(())
    }

    /// Notes and deletes the pods that have ended, until no more than `open` are left.
    async fn collect_until(&mut self, open: usize) -> Result<()> {
        let collect = async || {
            self.replicas.supervise().await?;
            let pods = self.c.pods().await?;
            for pod in pods.iter().filter(|pod| pod.has_ended()) {
                self.codes.insert(pod.uid().into(), pod.end("main")["exitCode"].clone());
                self.c.delete(&format!("pods/{}", pod.name())).await?;
            }
            Ok(pods)
        };
        until("pods to end", collect, |pods| pods.len() <= open).await.map(drop)
    }
}

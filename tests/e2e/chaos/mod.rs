//! Jobs and a Deployment run while the node, shims and the API server are killed at random.
//!
//! `CHAOS_KILLS` sets the length, and `CHAOS_SEED` the order of kills, the pauses and the exit codes.

mod audit;
mod workload;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use self::audit::Audit;
use crate::harness::*;

/// New pods wait while this many are unfinished.
const MOST_PODS: usize = 25;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Victim {
    Node,
    Shim,
    ApiServer,
}

/// Every ten kills are these, shuffled. The API server takes longest to come back.
const DECK: [Victim; 10] = {
    use Victim::*;
    [Node, Node, Node, Node, Node, Shim, Shim, Shim, Shim, ApiServer]
};

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} is no number")))
}

pub(crate) fn tests() -> Vec<Test> {
    let time_limit = Duration::from_secs(900 + 30 * setting("CHAOS_KILLS", 0));
    vec![test!(no_work_is_lost_repeated_or_left_behind).time_limit(time_limit)]
}

async fn no_work_is_lost_repeated_or_left_behind() -> Result<()> {
    let (seed, kills) = (setting("CHAOS_SEED", 1), setting("CHAOS_KILLS", 10));
    let cluster = Cluster::private(&[]).await?;
    let node = cluster.node(Backend::Local).start().await?;
    let outcome = node.exclusive_case(async |c, control| {
        let (rng, audit) = (Rng::with_seed(seed), Audit::new(c, control));
        Chaos { cluster: &cluster, node: &node, c, control, rng, audit, kills: BTreeMap::new() }.run(kills).await
    });
    outcome.await.with_context(|| format!("with CHAOS_SEED={seed} CHAOS_KILLS={kills}"))
}

struct Chaos<'a> {
    cluster: &'a Cluster,
    node: &'a Node,
    c: &'a Case,
    control: &'a Control<'a>,
    rng: Rng,
    audit: Audit<'a>,
    kills: BTreeMap<Victim, u64>,
}

impl Chaos<'_> {
    async fn run(mut self, kills: u64) -> Result<()> {
        let began = Instant::now();
        self.c.create("deployments", "d", workload::deployment(self.control)).await?;
        let mut deck = Vec::new();
        let mut round = 0;
        while self.kills.values().sum::<u64>() < kills {
            if deck.is_empty() {
                deck.extend(DECK);
                self.rng.shuffle(&mut deck);
            }
            self.add_work(round).await?;
            round += 1;
            // A random moment, while the new pods start, run or end.
            tokio::time::sleep(Duration::from_millis(self.rng.u64(..1500))).await;
            self.kill(deck.pop().context("an empty deck")?).await?;
            self.collect_until("room for more pods", |open| open < MOST_PODS).await?;
        }
        self.finish(round).await?;
        println!(
            "chaos: seed {}, kills {:?} in {:.0?}; {}",
            setting("CHAOS_SEED", 1),
            self.kills,
            began.elapsed(),
            self.audit
        );
        Ok(())
    }

    /// Adds a Job, and has one of the Deployment's pods replaced.
    async fn add_work(&mut self, round: u64) -> Result<()> {
        self.c.create("jobs", &format!("j{round}"), workload::job(self.control, &mut self.rng)).await?;
        let mut servers = self.c.pods().await?;
        servers.retain(|pod| workload::is_server(pod) && pod["metadata"]["deletionTimestamp"].is_null());
        match self.rng.choice(&servers) {
            Some(pod) => self.audit.retire(pod).await,
            None => Ok(()),
        }
    }

    async fn kill(&mut self, victim: Victim) -> Result<()> {
        let downtime = tokio::time::sleep(Duration::from_millis(self.rng.u64(..2000)));
        match victim {
            Victim::Node => {
                self.node.program.ensure_running()?;
                self.node.program.kill().await;
                downtime.await;
                self.node.program.start().await?;
            }
            Victim::Shim => {
                let kill_one = async || {
                    let mut pods = self.c.pods().await?;
                    pods.retain(|pod| !pod.has_ended() && pod["spec"]["nodeName"].is_string());
                    let Some(pod) = self.rng.choice(&pods) else { return Ok(None) };
                    self.node.kill_shim(pod.uid()).with_context(|| format!("{pod:?}"))?;
                    Ok(Some(pod.uid().to_owned()))
                };
                // The controllers may not have made pods yet. A pod that the node has and does not run fails this wait.
                let Some(uid) = until("a shim to kill", kill_one, |_| true).await? else { return Ok(()) };
                self.audit.note_killed_shim(uid);
            }
            Victim::ApiServer => {
                self.cluster.api_server().kill().await;
                downtime.await;
                self.cluster.restart_api_server().await?;
            }
        }
        *self.kills.entry(victim).or_default() += 1;
        Ok(())
    }

    /// Checks and lets go of the pods that have ended, until `enough` likes the number of those still to be checked.
    async fn collect_until(&mut self, what: &str, enough: impl Fn(usize) -> bool) -> Result<()> {
        until(what, async || self.audit.collect().await, |open| enough(open.len())).await?;
        self.audit.verdict()
    }

    async fn finish(&mut self, jobs: u64) -> Result<()> {
        let unfinished = async || {
            self.audit.collect().await?;
            let mut jobs = self.c.list("jobs").await?;
            jobs.retain(|job| !workload::has_ended(job));
            Ok(jobs.into_iter().map(|mut job| job["metadata"]["name"].take()).collect::<Vec<_>>())
        };
        until("every Job to end", unfinished, Vec::is_empty).await?;
        let is_whole = |deployment: &serde_json::Value| deployment["status"]["readyReplicas"] == workload::REPLICAS;
        until("the Deployment to be whole", async || self.c.get("deployments/d").await, is_whole).await?;
        self.c.delete("deployments/d").await?;
        self.collect_until("every pod to end", |open| open == 0).await?;
        until("every pod to go", async || self.c.pods().await, Vec::is_empty).await?;

        let uids = self.audit.checked();
        ensure!(uids.len() as u64 >= jobs * workload::COMPLETIONS, "only {} pods were checked", uids.len());
        self.audit.check_nothing_started_since()?;
        self.node.cleared_of(&uids).await
    }
}

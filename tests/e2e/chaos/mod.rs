//! Jobs and a Deployment run while processes are killed and paused, the disk is filled, and pods' folders are deleted.
//!
//! `CHAOS_FAULTS` sets the length on each backend, and `CHAOS_SEED` the order of faults, their times and the exit codes.

mod audit;
mod faults;
mod workload;

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use futures::future::try_join_all;

use self::audit::Audit;
use self::faults::{Fault, Injector};
use crate::harness::hpc::{ACCOUNT, Site};
use crate::harness::*;

/// How many faults overlap.
const FAULTS_AT_ONCE: usize = 3;
/// New pods wait while the pods of this many Jobs are unfinished.
const MOST_JOBS: usize = 5;

pub(crate) fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} is no number")))
}

pub(crate) fn tests() -> Vec<Test> {
    let time_limit = Duration::from_secs(900 + 30 * setting("CHAOS_FAULTS", 0));
    vec![
        test!(local_loses_repeats_and_leaves_nothing).time_limit(time_limit),
        test!(slurm_loses_repeats_and_leaves_nothing)
            .time_limit(time_limit)
            .needs_root("slurmd and sshd switch to the account that runs the jobs"),
    ]
}

async fn local_loses_repeats_and_leaves_nothing() -> Result<()> {
    let cluster = Cluster::private(&[]).await?;
    let folder = scratch("disk");
    let disk = if is_root() { Some(Disk::mount(&folder, 64).await?) } else { None };
    let node = cluster.node(Backend::Local).flag(format!("--root-dir={}/root", folder.display())).start().await?;
    node.exclusive_case(async |c, control| {
        let injector = Injector::new(&cluster, &node, None, disk.as_ref());
        let uids = Chaos::new(Backend::Local, c, control, &injector).run().await?;
        node.cleared_of(&uids.iter().map(String::as_str).collect::<Vec<_>>()).await
    })
    .await
}

async fn slurm_loses_repeats_and_leaves_nothing() -> Result<()> {
    let (site, cluster) = (Site::start().await?, Cluster::private(&[]).await?);
    let node = site.node_in(&cluster).start().await?;
    let folder = site.path("home/data/control");
    fs::create_dir(&folder)?;
    std::os::unix::fs::chown(&folder, Some(ACCOUNT), None)?;
    node.case(async |c| {
        let injector = Injector::new(&cluster, &node, Some(&site), Some(&site.disk));
        let uids = Chaos::new(Backend::Slurm, c, &Control::new(c, folder), &injector).run().await?;
        site.emptied().await?;
        let in_scratch = async || Ok(site.job_scratch());
        until("the jobs' scratch folders to go", in_scratch, Vec::is_empty).await?;
        node.cleared_of(&uids.iter().map(String::as_str).collect::<Vec<_>>()).await
    })
    .await
}

struct Chaos<'a> {
    backend: Backend,
    c: &'a Case,
    control: &'a Control<'a>,
    injector: &'a Injector<'a>,
    rng: Rng,
    audit: Audit<'a>,
    injected: BTreeMap<Fault, u64>,
}

impl<'a> Chaos<'a> {
    fn new(backend: Backend, c: &'a Case, control: &'a Control<'a>, injector: &'a Injector<'a>) -> Self {
        let (rng, audit) =
            (Rng::with_seed(setting("CHAOS_SEED", 1)), Audit::new(backend, c, control, &injector.damage));
        Self { backend, c, control, injector, rng, audit, injected: BTreeMap::new() }
    }

    /// The test's Slurm cluster runs only 16 jobs at once.
    fn pods_per_job(&self) -> usize {
        if self.backend == Backend::Slurm { 2 } else { 5 }
    }

    /// Returns the UIDs of all pods, which have gone by then.
    async fn run(mut self) -> Result<Vec<String>> {
        let (seed, faults, began) = (setting("CHAOS_SEED", 1), setting("CHAOS_FAULTS", 0), Instant::now());
        let outcome = async {
            let jobs = self.inject_faults(faults).await?;
            self.finish(jobs).await
        };
        let outcome = outcome.await;
        let Self { backend, injected, audit, .. } = &self;
        let total: u64 = injected.values().sum();
        println!("chaos on {backend:?}: seed {seed}, {total} faults in {:.0?}: {injected:?}; {audit}", began.elapsed());
        outcome.with_context(|| {
            format!("with CHAOS_SEED={seed} CHAOS_FAULTS={faults}; {}", self.injector.node.warnings())
        })?;
        Ok(self.audit.checked())
    }

    /// Injects each kind of fault once, and then more until there have been `count`. Returns the number of Jobs.
    async fn inject_faults(&mut self, count: u64) -> Result<usize> {
        self.c.create("deployments", "d", workload::deployment(self.control)).await?;
        self.deployment_is_whole().await?;
        let mut queue: Vec<_> = self.injector.faults().map(|(fault, _)| fault).collect();
        let (kinds, mut jobs) = (queue.len(), 0);
        self.rng.shuffle(&mut queue);
        while self.injected.values().sum::<u64>() < count || self.injected.len() < kinds {
            if queue.is_empty() {
                queue.extend(self.injector.faults().flat_map(|(fault, weight)| std::iter::repeat_n(fault, weight)));
                self.rng.shuffle(&mut queue);
            }
            self.add_work(jobs).await?;
            jobs += 1;
            // At random moments, while the new pods start, run or end.
            let faults = queue.split_off(queue.len().saturating_sub(FAULTS_AT_ONCE));
            let hits = try_join_all(faults.iter().map(|fault| self.injector.inject(*fault, self.rng.fork()))).await?;
            for (fault, has_hit) in faults.into_iter().zip(hits) {
                if has_hit { *self.injected.entry(fault).or_default() += 1 } else { queue.push(fault) }
            }
            let most_pods = MOST_JOBS * self.pods_per_job();
            self.collect_until("room for more pods", |open| open < most_pods).await?;
        }
        Ok(jobs)
    }

    /// Adds a Job, and has one of the Deployment's pods replaced.
    async fn add_work(&mut self, round: usize) -> Result<()> {
        let job = workload::job(self.control, self.pods_per_job(), &mut self.rng);
        self.c.create("jobs", &format!("j{round}"), job).await?;
        let mut servers = self.c.pods().await?;
        servers.retain(|pod| workload::is_server(pod) && pod["metadata"]["deletionTimestamp"].is_null());
        match self.rng.choice(&servers) {
            Some(pod) => self.audit.delete_server(pod).await,
            None => Ok(()),
        }
    }

    /// Checks and lets go of the pods that have ended, until `enough` likes the number of those still to be checked.
    async fn collect_until(&mut self, what: &str, enough: impl Fn(usize) -> bool) -> Result<()> {
        until(what, async || self.audit.collect().await, |open| enough(open.len())).await?;
        self.audit.result()
    }

    async fn deployment_is_whole(&mut self) -> Result<()> {
        let ready = async || {
            self.audit.collect().await?;
            Ok(self.c.get("deployments/d").await?["status"].take())
        };
        until("the Deployment to be whole", ready, |status| status["readyReplicas"] == workload::REPLICAS)
            .await
            .map(drop)
    }

    async fn finish(&mut self, jobs: usize) -> Result<()> {
        let unfinished = async || {
            let open = self.audit.collect().await?;
            let mut jobs = self.c.list("jobs").await?;
            jobs.retain(|job| !workload::has_ended(job));
            Ok((jobs.into_iter().map(|mut job| job["metadata"]["name"].take()).collect::<Vec<_>>(), open))
        };
        until("every Job to end", unfinished, |(jobs, _)| jobs.is_empty()).await?;
        self.deployment_is_whole().await?;
        self.c.delete("deployments/d").await?;
        // A ReplicaSet may create a last pod as it is deleted, so the audit goes on until all have gone.
        let left = async || {
            self.audit.collect().await?;
            self.c.pods().await
        };
        until("every pod to go", left, Vec::is_empty).await?;
        self.audit.result()?;

        let checked = self.audit.checked().len();
        ensure!(checked >= jobs * self.pods_per_job(), "only {checked} pods were checked");
        self.audit.check_nothing_started_since()
    }
}

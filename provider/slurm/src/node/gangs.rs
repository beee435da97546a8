//! Gathers the pods of each gang that are ready to be submitted, and submits one job once they are all there.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use outrigger_contract::{Gang, Manifest, PodUid, Result};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::sync::oneshot;

use super::batch_script;
use super::pod_task::Cluster;
use super::submit_limit::NextSubmit;
use super::submitted::SubmittedPods;
use crate::protocol::gang::GangJob;
use crate::protocol::pod_folder::PodFolder;
use crate::protocol::requests::{Request, SbatchOutcome};

/// How many pods or indexes a message names.
const MAX_NAMED: usize = 8;

/// The order of the ranks: by index, and then by name, with `worker-9` before `worker-10`.
type Rank = (Option<u32>, (String, usize), Arc<str>, PodUid);

struct Member {
    gang: Gang,
    manifest: Manifest,
    folder: PodFolder,
    outcome: oneshot::Sender<SbatchOutcome>,
}

#[derive(Default)]
struct Waiting {
    members: BTreeMap<Rank, Member>,
    /// A task is waiting for the right to call `sbatch`.
    is_due: bool,
}

impl Waiting {
    /// How many pods the next job takes, and the earlier members that make up the rest.
    fn needs(&self, submitted: &SubmittedPods) -> Option<(usize, Vec<PodUid>)> {
        let (gang, waiting) = (&self.members.values().next()?.gang, self.members.keys().map(|rank| &rank.3).collect());
        let succeeded = submitted.read_gangs(|gangs| gangs.succeeded_before(gang, &waiting));
        Some((gang.size as usize - succeeded.len(), succeeded))
    }
}

/// By each gang's key.
#[derive(Default)]
pub(super) struct Gangs(Mutex<HashMap<String, Waiting>>);

/// A pod among those that wait. Dropping it takes the pod out, unless its job is being submitted.
pub(super) struct WaitingMember {
    cluster: Arc<Cluster>,
    submitted: Arc<SubmittedPods>,
    submit_group: Arc<NextSubmit>,
    gang: Gang,
    rank: Rank,
    outcome: oneshot::Receiver<SbatchOutcome>,
}

fn listed(names: impl Iterator<Item = impl ToString>) -> String {
    let mut names: Vec<_> = names.take(MAX_NAMED + 1).map(|name| name.to_string()).collect();
    names.iter_mut().skip(MAX_NAMED).for_each(|name| *name = "...".into());
    names.join(", ")
}

impl WaitingMember {
    pub(super) fn join(
        (cluster, submitted): (Arc<Cluster>, Arc<SubmittedPods>),
        submit_group: Arc<NextSubmit>,
        gang: Gang,
        manifest: Manifest,
        folder: PodFolder,
    ) -> Self {
        let ((sender, outcome), id) = (oneshot::channel(), manifest.id());
        let rank = (
            gang.index,
            (id.name.trim_end_matches(|c: char| c.is_ascii_digit()).into(), id.name.len()),
            id.name.clone(),
            id.uid.clone(),
        );
        let member = Member { gang: gang.clone(), manifest, folder, outcome: sender };
        cluster.gangs.0.lock().entry(gang.key.clone()).or_default().members.insert(rank.clone(), member);
        Self { cluster, submitted, submit_group, gang, rank, outcome }
    }

    pub(super) fn is_being_submitted(&self) -> bool {
        !self.cluster.gangs.0.lock().get(&self.gang.key).is_some_and(|it| it.members.contains_key(&self.rank))
    }

    /// Has the gang submitted if it is complete. If not, says whom it waits for.
    pub(super) fn submit_if_complete(&self) -> Option<String> {
        let mut gangs = self.cluster.gangs.0.lock();
        let waiting = gangs.get_mut(&self.gang.key).filter(|it| it.members.contains_key(&self.rank))?;
        let ((needed, succeeded), present) = (waiting.needs(&self.submitted)?, waiting.members.len());
        if present >= needed {
            if !std::mem::replace(&mut waiting.is_due, true) {
                let (cluster, submitted) = (self.cluster.clone(), self.submitted.clone());
                tokio::spawn(submit(cluster, submitted, self.submit_group.clone(), self.gang.key.clone()));
            }
            return None;
        }
        let indexes: Option<HashSet<_>> = waiting.members.keys().map(|rank| rank.0).collect();
        let indexes = indexes.filter(|all| succeeded.is_empty() && all.iter().all(|index| *index < self.gang.size));
        let missing = indexes.map(|all| listed((0..self.gang.size).filter(|index| !all.contains(index))));
        let missing = missing.map_or(format!("{} more", needed - present), |indexes| format!("index {indexes}"));
        let (name, names) = (&self.gang.name, listed(waiting.members.keys().map(|rank| &rank.2)));
        Some(format!("gang {name} has {present} of {needed} pods ({names}), and waits for {missing}"))
    }

    pub(super) async fn outcome(&mut self) -> SbatchOutcome {
        (&mut self.outcome).await.unwrap_or_else(|_| SbatchOutcome::Unsure("sbatch gave no answer".into()))
    }
}

impl Drop for WaitingMember {
    fn drop(&mut self) {
        let mut gangs = self.cluster.gangs.0.lock();
        let Some(waiting) = gangs.get_mut(&self.gang.key) else { return };
        waiting.members.remove(&self.rank);
        if waiting.members.is_empty() && !waiting.is_due {
            gangs.remove(&self.gang.key);
        }
    }
}

/// The same pods give the same key, so that a job whose `sbatch` gave no answer is found by its name.
fn job_of(members: &[Member]) -> Option<GangJob> {
    let digest = members.iter().fold(Sha256::new(), |all, it| all.chain_update(it.manifest.id().uid.as_str()));
    let key = PodUid::new(&format!("gang-{}", hex::encode(&digest.finalize()[..16]))).ok()?;
    Some(GangJob { key, first: members.first()?.manifest.id().uid.clone() })
}

/// Takes a complete gang from those that wait. It is recorded at once, so that a pod that leaves knows of the job.
fn take_members(cluster: &Cluster, submitted: &SubmittedPods, key: &str) -> Option<(GangJob, Vec<Member>)> {
    let mut gangs = cluster.gangs.0.lock();
    let mut waiting = gangs.remove(key)?;
    waiting.is_due = false;
    let (needed, succeeded) = waiting.needs(submitted)?;
    let count = if waiting.members.len() < needed { 0 } else { needed };
    let members: Vec<_> = std::iter::from_fn(|| Some(waiting.members.pop_first()?.1)).take(count).collect();
    gangs.insert(key.into(), waiting);
    let job = job_of(&members)?;
    members.iter().for_each(|member| submitted.insert_unsaved(member.manifest.id()));
    let entries: Vec<_> = members.iter().map(|it| (it.manifest.id().uid.clone(), it.gang.clone())).collect();
    submitted.change_gangs(|gangs| gangs.submit(&job.key, &entries, &succeeded));
    Some((job, members))
}

async fn submit(cluster: Arc<Cluster>, submitted: Arc<SubmittedPods>, group: Arc<NextSubmit>, key: String) {
    let mut permit = cluster.limiter.acquire(group).await;
    let Some((job, members)) = take_members(&cluster, &submitted, &key) else { return };
    cluster.limit_rate(&mut permit);
    let outcome = sbatch(&cluster, &submitted, &job, &members).await;
    let outcome = outcome.unwrap_or_else(|error| SbatchOutcome::Unsure(error.to_string()));
    cluster.delay_after(&outcome, &mut permit);
    members.into_iter().for_each(|member| drop(member.outcome.send(outcome.clone())));
}

async fn sbatch(
    cluster: &Cluster,
    submitted: &Arc<SubmittedPods>,
    job: &GangJob,
    members: &[Member],
) -> Result<SbatchOutcome> {
    let pods: Vec<_> = members.iter().map(|member| member.manifest.parse()).collect();
    let pods: Vec<_> = pods.iter().zip(members).map(|(pod, member)| (&**pod, &member.folder)).collect();
    match batch_script::request((&cluster.settings, &cluster.for_jobs), &job.key, Some(job.clone()), &pods) {
        Ok(request) => {
            submitted.save().await?;
            cluster.relay.call(Request::Sbatch(Box::new(request))).await
        }
        Err(error) => Ok(SbatchOutcome::Refused(error.to_string())),
    }
}

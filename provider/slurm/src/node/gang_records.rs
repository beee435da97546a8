//! Which job each submitted member of a gang has, and how it has ended. No I/O.

use std::collections::{BTreeMap, HashSet};

use outrigger_contract::{Gang, PodUid, Timestamp};
use serde::{Deserialize, Serialize};

/// How long a success counts after its pod has been deleted.
const REMOVED_SECONDS: i64 = 7 * 24 * 3600;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum MemberState {
    Submitted,
    /// Another member has left, and the node has cancelled their job.
    Abandoned,
    Succeeded,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Membership {
    /// The key of the job.
    pub(super) job: PodUid,
    pub(super) state: MemberState,
    gang: String,
    size: u32,
    controller: Option<String>,
    /// When the pod was removed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    removed: Option<Timestamp>,
}

impl Membership {
    pub(super) fn has_ended(&self) -> bool {
        matches!(self.state, MemberState::Succeeded | MemberState::Failed)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct GangRecords(pub(super) BTreeMap<PodUid, Membership>);

impl GangRecords {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The members that have succeeded in a job whose others have failed. Their controller does not replace them, so
    /// they count towards the gang that `waiting` belong to.
    pub(super) fn succeeded_before(&self, gang: &Gang, waiting: &HashSet<&PodUid>) -> Vec<PodUid> {
        let own = || self.0.iter().filter(|(_, it)| it.gang == gang.key);
        let running = own().filter(|(uid, it)| it.state == MemberState::Submitted && !waiting.contains(uid));
        let running: HashSet<_> = running.map(|(_, it)| &it.job).collect();
        let counts = |it: &Membership| {
            let is_kept = it.controller.is_some() && it.controller == gang.controller;
            it.state == MemberState::Succeeded && is_kept && !running.contains(&it.job)
        };
        let found = own().filter(|(_, it)| counts(it)).map(|(uid, _)| uid.clone());
        found.take(gang.size as usize - 1).collect()
    }

    pub(super) fn submit(&mut self, job: &PodUid, members: &[(PodUid, Gang)], succeeded: &[PodUid]) {
        for (uid, Gang { key, size, controller, .. }) in members {
            let (job, gang, controller) = (job.clone(), key.clone(), controller.clone());
            self.0.insert(
                uid.clone(),
                Membership { job, state: MemberState::Submitted, gang, size: *size, controller, removed: None },
            );
        }
        for uid in succeeded {
            self.0.entry(uid.clone()).and_modify(|it| it.job = job.clone());
        }
    }

    pub(super) fn abandon(&mut self, job: &PodUid) {
        let members = self.0.values_mut().filter(|it| it.job == *job && it.state == MemberState::Submitted);
        members.for_each(|it| it.state = MemberState::Abandoned);
    }

    pub(super) fn remove(&mut self, uid: &PodUid, now: Timestamp) {
        self.0.entry(uid.clone()).and_modify(|it| it.removed = Some(now));
        let still_counts = |it: &Membership, removed: Timestamp| {
            let is_recent = now.duration_since(removed).as_secs() < REMOVED_SECONDS;
            it.state == MemberState::Succeeded && it.controller.is_some() && is_recent
        };
        self.0.retain(|_, it| it.removed.is_none_or(|removed| still_counts(it, removed)));
    }

    /// A gang whose members have all succeeded is forgotten.
    pub(super) fn end(&mut self, uid: &PodUid, has_succeeded: bool) {
        let Some(own) = self.0.get_mut(uid) else { return };
        own.state = if has_succeeded { MemberState::Succeeded } else { MemberState::Failed };
        let (job, size) = (own.job.clone(), own.size as usize);
        if self.0.values().filter(|it| it.job == job && it.state == MemberState::Succeeded).count() >= size {
            self.0.retain(|_, it| it.job != job);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_success_counts_from_the_end_of_its_job_until_the_gang_is_complete() {
        let gang = |owner: &str| {
            let owners = json!([{"apiVersion": "batch/v1", "kind": "Job", "name": "job", "uid": owner}]);
            let annotations = json!({"outrigger/gang-size": "2", "outrigger/gang-name": "g"});
            let pod = json!({"metadata": {"annotations": annotations, "ownerReferences": owners}});
            Gang::of(&serde_json::from_value(pod).unwrap()).unwrap().unwrap()
        };
        let [a, b, c, first, second] = ["a", "b", "c", "first", "second"].map(|uid| PodUid::new(uid).unwrap());
        let (mut records, none) = (GangRecords::default(), HashSet::new());
        records.submit(&first, &[(a.clone(), gang("job")), (b.clone(), gang("job"))], &[]);
        records.end(&a, true);
        assert_eq!(records.succeeded_before(&gang("job"), &none), []);
        records.end(&b, false);
        records.remove(&a, Timestamp::UNIX_EPOCH);
        let succeeded = records.succeeded_before(&gang("job"), &none);
        assert_eq!((&succeeded, records.succeeded_before(&gang("another"), &none)), (&vec![a], vec![]));

        records.submit(&second, &[(c.clone(), gang("job"))], &succeeded);
        assert_eq!(records.succeeded_before(&gang("job"), &none), []);
        assert_eq!(records.succeeded_before(&gang("job"), &[&c].into()), succeeded, "sbatch made no job");
        records.end(&c, true);
        assert_eq!(Vec::from_iter(records.0.keys()), [&b]);
    }
}

//! What the node keeps of a remote pod, and what that means at home.

use std::time::Duration;

use outrigger_contract::k8s::{Pod, PodCondition};
use outrigger_contract::{Cause, ContainerState, PodRef, PodReport, Timestamp, Verdict};

use crate::names;
use crate::translate::IMAGES;

pub(crate) const DEADLINE_EXCEEDED: &str = "DeadlineExceeded";
pub(crate) const UNSCHEDULABLE: &str = "Unschedulable";

const DISRUPTION: &str = "DisruptionTarget";

/// Why the node stops a pod.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum StopCause {
    Requested,
    Limit(Cause),
}

#[derive(Clone, Debug)]
pub(crate) struct RemotePod {
    pub(crate) id: PodRef,
    pub(crate) namespace: String,
    pub(crate) version: u64,
    /// False if the watch has yet to show this version.
    pub(crate) is_watched: bool,
    /// The watch has lost it. Only a request can tell whether it has been deleted.
    pub(crate) is_missing: bool,
    pub(crate) is_scheduled: bool,
    pub(crate) has_finalizer: bool,
    /// When its deletion was asked for, or later: a kubelet's own deletion of the ended pod moves that time.
    pub(crate) deleted_at: Option<Timestamp>,
    /// Its kubelet has reported on it since then, which it does only for a pod that it has had to stop.
    pub(crate) has_seen_deletion: bool,
    /// The annotation [`IMAGES`].
    pub(crate) images: String,
    pub(crate) ephemeral_containers: Vec<String>,
    pub(crate) status: PodReport,
    pub(crate) verdict: Verdict,
    pub(crate) disruption: Option<Cause>,
}

fn cause_of(condition: &PodCondition, id: &PodRef) -> Cause {
    let message = names::at_home(condition.message.as_deref().unwrap_or_default(), id);
    Cause::new(condition.reason.as_deref().unwrap_or(&condition.type_), format!("in the remote cluster: {message}"))
}

impl RemotePod {
    pub(crate) fn of(pod: Pod, is_watched: bool) -> Option<Self> {
        let (id, meta, spec) = (names::home_pod(&pod.metadata)?, pod.metadata, pod.spec?);
        let (status, namespace) = (pod.status.unwrap_or_default(), meta.namespace?);
        let condition = |type_: &str, value: &str| {
            let found = status.conditions.iter().flatten().find(|it| it.type_ == type_ && it.status == value);
            found.map(|condition| cause_of(condition, &id))
        };
        let mut report = PodReport::from_status(&status);
        report.location = Some(format!("runs as the remote pod {namespace}/{}", meta.name?).into());
        report.fault = report.fault.or_else(|| condition("PodScheduled", "False").filter(|_| !report.finished));
        for container in &mut report.containers {
            // A LimitRange there may have added to it, which is no resize.
            container.size = None;
            if let ContainerState::Waiting(cause) = &mut container.state {
                cause.take_if(|it| {
                    it.message.is_empty() && matches!(&*it.reason, "ContainerCreating" | "PodInitializing")
                });
                cause.iter_mut().for_each(|cause| cause.message = names::at_home(&cause.message, &id).into());
            }
        }
        // When its node stops answering, only this condition changes.
        if condition("Ready", "False").is_some() && condition("ContainersReady", "True").is_some() {
            report.containers.iter_mut().for_each(|container| container.ready = false);
        }
        let mut evictions =
            status.conditions.iter().flatten().filter(|it| it.type_ == DISRUPTION && it.status == "True");
        let evicted_at = evictions.find_map(|condition| Some(condition.last_transition_time.as_ref()?.0));
        let grace = Duration::from_secs(meta.deletion_grace_period_seconds.unwrap_or_default().unsigned_abs());
        let deleted_at = meta.deletion_timestamp.map(|ends| ends.0.checked_sub(grace).unwrap_or(ends.0));
        Some(Self {
            version: meta.resource_version?.parse().unwrap_or_default(),
            is_watched,
            is_missing: false,
            is_scheduled: spec.node_name.is_some_and(|node| !node.is_empty()),
            has_finalizer: meta.finalizers.iter().flatten().any(|name| name == names::FINALIZER),
            has_seen_deletion: deleted_at.is_some()
                && meta.generation.is_some()
                && status.observed_generation == meta.generation,
            deleted_at: deleted_at.map(|at| evicted_at.map_or(at, |evicted| evicted.min(at))),
            images: meta.annotations.and_then(|mut all| all.remove(IMAGES)).unwrap_or_default(),
            ephemeral_containers: spec.ephemeral_containers.into_iter().flatten().map(|it| it.name).collect(),
            status: report,
            verdict: match status.phase.as_deref() {
                Some("Succeeded") => Verdict::Succeeded,
                Some("Failed") => Verdict::Failed,
                _ => Verdict::Open,
            },
            disruption: condition(DISRUPTION, "True"),
            id,
            namespace,
        })
    }

    /// No kubelet will say more of it.
    pub(crate) fn has_ended(&self) -> bool {
        self.verdict != Verdict::Open || (self.deleted_at.is_some() && !self.is_scheduled)
    }

    /// Times are in whole seconds. In doubt the deletion came first, since a container may exit with 0 when it is stopped.
    fn ended_before_deletion(&self) -> bool {
        let ends = self.status.containers.iter().filter_map(|container| match &container.state {
            ContainerState::Terminated(exit) => exit.finished_at,
            _ => None,
        });
        let is_earlier = |at| !self.has_seen_deletion && ends.max().is_some_and(|end| end < at);
        self.verdict != Verdict::Open && self.deleted_at.is_none_or(is_earlier)
    }

    /// `is_gone` says that the object no longer exists.
    pub(crate) fn report(&self, stop: Option<StopCause>, is_gone: bool) -> PodReport {
        let mut report = self.status.clone();
        (report.finished, report.verdict) = (is_gone || self.has_ended(), Some(self.verdict));
        let is_out_of_time = report.fault.as_ref().is_some_and(|fault| &*fault.reason == DEADLINE_EXCEEDED);
        if !report.finished {
            // So that it leaves its Services at home, as it would if it had been deleted there.
            let is_leaving = self.deleted_at.is_some() && stop != Some(StopCause::Requested);
            report.containers.iter_mut().for_each(|container| container.ready &= !is_leaving);
        } else if !self.ended_before_deletion() || (is_out_of_time && stop.is_some()) {
            let eviction = self.disruption.clone();
            return cut_short(report, stop, eviction);
        } else if let Some(disruption) = self.disruption.as_ref().filter(|_| self.verdict == Verdict::Failed) {
            report.fault.get_or_insert_with(|| disruption.clone());
            report.is_disrupted = true;
        }
        report
    }
}

/// The last report of a pod that did not end by itself.
pub(crate) fn cut_short(mut report: PodReport, stop: Option<StopCause>, eviction: Option<Cause>) -> PodReport {
    let deleted = || Cause::new("RemotePodDeleted", "the pod was deleted in the remote cluster, and is not run again");
    report.fault = match stop {
        Some(StopCause::Requested) => None,
        Some(StopCause::Limit(cause)) => Some(cause),
        None => Some(eviction.unwrap_or_else(deleted)),
    };
    report.is_disrupted = report.fault.as_ref().is_some_and(|fault| !fault.is_time_limit());
    (report.finished, report.sandbox_ready, report.verdict) = (true, false, None);
    report
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn time(second: u8) -> String {
        format!("2026-01-01T00:00:{second:02}Z")
    }

    /// Its container has exited with 0 at second 10.
    fn remote(mut status: Value, deleted_at: Option<u8>) -> RemotePod {
        let state = json!({"terminated": {"exitCode": 0, "finishedAt": time(10)}});
        status["containerStatuses"] = json!([{"name": "main", "state": state}]);
        let metadata = json!({
            "name": "outrigger-u", "namespace": "far", "resourceVersion": "1", "generation": 2,
            "annotations": {"outrigger/home-pod": "ns/p/u"},
            "deletionTimestamp": deleted_at.map(|at| time(at + 30)), "deletionGracePeriodSeconds": 30,
        });
        let pod = json!({"metadata": metadata, "spec": {"containers": [], "nodeName": "n"}, "status": status});
        RemotePod::of(serde_json::from_value(pod).unwrap(), true).unwrap()
    }

    fn summary(report: PodReport) -> String {
        let reason = report.fault.map(|fault| fault.reason).unwrap_or_default();
        let words = [(report.finished, "finished"), (!reason.is_empty(), &*reason), (report.is_disrupted, "disrupted")];
        let words = words.into_iter().filter(|(holds, _)| *holds).map(|(_, word)| word.to_owned());
        words.chain(report.verdict.map(|verdict| format!("{verdict:?}"))).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_pod_that_ended_by_itself_keeps_its_verdict_and_any_other_gets_its_cause() {
        let phase = |phase: &str| json!({"phase": phase});
        let evicted = |phase: &str| {
            let condition = json!({"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"});
            json!({"phase": phase, "conditions": [condition]})
        };
        let late = json!({"phase": "Failed", "reason": DEADLINE_EXCEEDED});
        let (requested, limit) = (StopCause::Requested, StopCause::Limit(Cause::new(DEADLINE_EXCEEDED, "")));
        for (status, deleted_at, stop, is_gone, expected) in [
            (phase("Running"), None, None, false, "Open"),
            (phase("Running"), Some(5), None, false, "Open"),
            (phase("Running"), None, None, true, "finished RemotePodDeleted disrupted"),
            (phase("Succeeded"), None, Some(&limit), false, "finished Succeeded"),
            (evicted("Succeeded"), Some(11), None, true, "finished Succeeded"),
            (phase("Succeeded"), Some(10), None, false, "finished RemotePodDeleted disrupted"),
            (json!({"phase": "Succeeded", "observedGeneration": 1}), Some(11), None, false, "finished Succeeded"),
            (
                json!({"phase": "Succeeded", "observedGeneration": 2}),
                Some(11),
                None,
                false,
                "finished RemotePodDeleted disrupted",
            ),
            (evicted("Succeeded"), Some(9), None, false, "finished EvictionByEvictionAPI disrupted"),
            (evicted("Failed"), None, None, false, "finished EvictionByEvictionAPI disrupted Failed"),
            (phase("Succeeded"), Some(9), Some(&requested), false, "finished"),
            (phase("Succeeded"), Some(9), Some(&limit), false, "finished DeadlineExceeded"),
            (late.clone(), None, Some(&requested), false, "finished"),
            (late, None, None, false, "finished DeadlineExceeded Failed"),
        ] {
            let report = remote(status.clone(), deleted_at).report(stop.cloned(), is_gone);
            assert_eq!(summary(report), expected, "{status} {deleted_at:?} {stop:?} {is_gone}");
        }
    }
}

//! The five conditions that a kubelet owns.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodCondition, PodStatus};

use super::containers::{self, Member, Role};
use super::{Facts, Phase, text, time};

pub(super) const OWNED: [&str; 5] =
    ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"];

/// Its message holds the pod's place in its ordered group.
pub(super) const GROUPED: &str = "outrigger/Grouped";
const PLACE: &str = "place ";

pub(crate) fn place(status: &PodStatus) -> Option<u64> {
    let condition = status.conditions.iter().flatten().find(|condition| condition.type_ == GROUPED)?;
    condition.message.as_deref()?.strip_prefix(PLACE)?.parse().ok()
}

/// For each owned condition, its value and the second since which it has had it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Transitions {
    values: [Option<bool>; OWNED.len()],
    seconds: [i64; OWNED.len()],
}

impl Transitions {
    pub(crate) fn of(status: &PodStatus) -> Self {
        let mut transitions = Self::default();
        for condition in status.conditions.iter().flatten() {
            let index = OWNED.iter().position(|owned| *owned == condition.type_);
            if let (Some(index), Some(since)) = (index, &condition.last_transition_time) {
                transitions.note(index, condition.status == "True", since.0);
            }
        }
        transitions
    }

    fn note(&mut self, index: usize, value: bool, now: Timestamp) -> Timestamp {
        if self.values[index].replace(value) != Some(value) {
            self.seconds[index] = now.as_second();
        }
        Timestamp::from_second(self.seconds[index]).unwrap_or(now)
    }
}

/// Why the pod's readiness gates, whose conditions others set, keep it unready. Empty if they don't.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Gates(Box<str>);

impl Gates {
    pub(crate) fn of(pod: &Pod) -> Self {
        let gates = pod.spec.iter().flat_map(|spec| spec.readiness_gates.iter().flatten());
        let closed = gates.filter_map(|gate| {
            let name = &gate.condition_type;
            let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
            match conditions.find(|condition| condition.type_ == *name).map(|condition| condition.status.as_str()) {
                Some("True") => None,
                Some(other) => Some(format!("the status of pod readiness gate {name:?} is not \"True\", but {other}")),
                None => Some(format!("corresponding condition of pod readiness gate {name:?} does not exist.")),
            }
        });
        Self(closed.collect::<Vec<_>>().join(", ").into())
    }
}

/// A value, with its reason and message.
type Verdict<'a> = (bool, &'a str, String);

const HOLDS: Verdict<'_> = (true, "", String::new());

pub(super) fn compute(
    pod: &Pod,
    members: &[Member<'_>],
    facts: &Facts<'_>,
    transitions: &mut Transitions,
    now: Timestamp,
) -> Vec<PodCondition> {
    let names = |wanted: fn(&Member<'_>) -> bool| {
        members.iter().filter(|member| wanted(member)).map(|member| member.name).collect::<Vec<_>>().join(" ")
    };
    let initialized = if facts.phase == Phase::Succeeded {
        (true, "PodCompleted", String::new())
    } else if containers::is_initialized(members) {
        HOLDS
    } else {
        let incomplete = names(|member| member.initializes() && !member.is_initialized());
        (false, "ContainersNotInitialized", format!("containers with incomplete status: [{incomplete}]"))
    };
    let unready = names(|member| matches!(member.role, Role::Sidecar | Role::App) && !member.is_ready());
    // A kubelet fails a pod that is stopped while Pending after it has worked out the conditions, so they do not say so.
    let never_restarts = pod.spec.as_ref().is_some_and(|spec| spec.restart_policy.as_deref() == Some("Never"));
    let failed_to_initialize = |member: &Member<'_>| {
        never_restarts && member.role == Role::Init && member.has_run() && !member.is_initialized()
    };
    let was_pending = facts.report.fault.is_none()
        && members.iter().any(|member| member.role == Role::App && !member.has_run())
        && !members.iter().any(failed_to_initialize);
    let containers_ready = match facts.phase {
        Phase::Succeeded => (false, "PodCompleted", String::new()),
        Phase::Failed if !was_pending => (false, "PodFailed", String::new()),
        _ if unready.is_empty() => HOLDS,
        _ => (false, "ContainersNotReady", format!("containers with unready status: [{unready}]")),
    };
    let ready = if containers_ready.0 && !facts.gates.0.is_empty() {
        (false, "ReadinessGatesNotReady", facts.gates.0.to_string())
    } else if let (true, Some(cause)) = (containers_ready.0, facts.unready) {
        (false, &*cause.reason, cause.message.to_string())
    } else {
        containers_ready.clone()
    };
    let sandbox = (facts.report.sandbox_ready && !facts.phase.is_final(), "", String::new());

    let verdicts: [Verdict<'_>; OWNED.len()] = [sandbox, initialized, ready, containers_ready, HOLDS];
    let condition = |(index, (value, reason, message)): (usize, Verdict<'_>)| PodCondition {
        type_: OWNED[index].into(),
        status: if value { "True" } else { "False" }.into(),
        reason: text(reason),
        message: text(&message),
        last_transition_time: Some(time(transitions.note(index, value, now))),
        observed_generation: pod.metadata.generation,
        last_probe_time: None,
    };
    let grouped = facts.place.map(|place| PodCondition {
        type_: GROUPED.into(),
        status: "True".into(),
        message: Some(format!("{PLACE}{place}")),
        last_transition_time: Some(time(facts.start_time)),
        ..PodCondition::default()
    });
    verdicts.into_iter().enumerate().map(condition).chain(grouped).collect()
}

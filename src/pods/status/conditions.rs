//! The five conditions that a kubelet owns, and those of extensions.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodCondition, PodStatus};
use outrigger_contract::Cause;

use super::containers::{self, Container, Role};
use super::{Phase, StatusInputs, api_time, non_empty};

pub(super) const OWNED: [&str; 5] =
    ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"];

/// A condition in which an extension keeps a message. Its status is always `True`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ExtensionCondition {
    pub(crate) type_: &'static str,
    pub(crate) message: Box<str>,
}

impl ExtensionCondition {
    pub(crate) fn find(status: &PodStatus, type_: &'static str) -> Option<Self> {
        let condition = status.conditions.iter().flatten().find(|condition| condition.type_ == type_)?;
        Some(Self { type_, message: condition.message.as_deref()?.into() })
    }
}

/// The mark of a pod that the node or its backend has ended. Others set this condition too, so the node never clears or restores it.
pub(crate) fn disruption_target(cause: &Cause, at: Timestamp, observed_generation: Option<i64>) -> PodCondition {
    PodCondition {
        type_: "DisruptionTarget".into(),
        status: "True".into(),
        reason: Some("TerminationByKubelet".into()),
        message: non_empty(&cause.message),
        last_transition_time: Some(api_time(at)),
        observed_generation,
        last_probe_time: None,
    }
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
                transitions.record(index, condition.status == "True", since.0);
            }
        }
        transitions
    }

    fn record(&mut self, index: usize, value: bool, now: Timestamp) -> Timestamp {
        if self.values[index].replace(value) != Some(value) {
            self.seconds[index] = now.as_second();
        }
        Timestamp::from_second(self.seconds[index]).unwrap_or(now)
    }
}

/// Why the pod's readiness gates, whose conditions others set, keep it unready. Empty if they don't.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ReadinessGates(Box<str>);

impl ReadinessGates {
    pub(crate) fn of(pod: &Pod) -> Self {
        let gates = pod.spec.iter().flat_map(|spec| spec.readiness_gates.iter().flatten());
        let unmet = gates.filter_map(|gate| {
            let name = &gate.condition_type;
            let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
            match conditions.find(|condition| condition.type_ == *name).map(|condition| condition.status.as_str()) {
                Some("True") => None,
                Some(other) => Some(format!("the status of pod readiness gate {name:?} is not \"True\", but {other}")),
                None => Some(format!("corresponding condition of pod readiness gate {name:?} does not exist.")),
            }
        });
        Self(unmet.collect::<Vec<_>>().join(", ").into())
    }
}

/// A condition's status, reason and message.
type ConditionValue<'a> = (bool, &'a str, String);

const TRUE: ConditionValue<'_> = (true, "", String::new());

pub(super) fn generate(
    pod: &Pod,
    containers: &[Container<'_>],
    inputs: &StatusInputs<'_>,
    transitions: &mut Transitions,
    now: Timestamp,
) -> Vec<PodCondition> {
    let names = |wanted: fn(&Container<'_>) -> bool| {
        containers
            .iter()
            .filter(|container| wanted(container))
            .map(|container| container.name)
            .collect::<Vec<_>>()
            .join(" ")
    };
    let initialized = if inputs.phase == Phase::Succeeded {
        (true, "PodCompleted", String::new())
    } else if containers::is_initialized(containers) {
        TRUE
    } else {
        let incomplete = names(|container| container.is_init_container() && !container.is_initialized());
        (false, "ContainersNotInitialized", format!("containers with incomplete status: [{incomplete}]"))
    };
    let unready = names(|container| matches!(container.role, Role::Sidecar | Role::Regular) && !container.is_ready());
    // A pod that is stopped while Pending does not get the reason `PodFailed`: a kubelet generates its conditions
    // first, and fails it afterwards.
    let failed_to_initialize = |container: &Container<'_>| {
        let has_given_up = container.last_exit().is_some_and(|exit| !container.restarts_after(exit.code));
        container.role == Role::Init && container.has_run() && has_given_up && !container.is_initialized()
    };
    let was_pending = inputs.report.fault.is_none()
        && containers.iter().any(|container| container.role == Role::Regular && !container.has_run())
        && !containers.iter().any(failed_to_initialize);
    let containers_ready = match inputs.phase {
        Phase::Succeeded => (false, "PodCompleted", String::new()),
        Phase::Failed if !was_pending => (false, "PodFailed", String::new()),
        _ if unready.is_empty() => TRUE,
        _ => (false, "ContainersNotReady", format!("containers with unready status: [{unready}]")),
    };
    let ready = if containers_ready.0 && !inputs.readiness_gates.0.is_empty() {
        (false, "ReadinessGatesNotReady", inputs.readiness_gates.0.to_string())
    } else if let (true, Some(cause)) = (containers_ready.0, inputs.not_ready) {
        (false, &*cause.reason, cause.message.to_string())
    } else {
        containers_ready.clone()
    };
    let sandbox = (inputs.report.sandbox_ready && !inputs.phase.is_terminal(), "", String::new());

    let values: [ConditionValue<'_>; OWNED.len()] = [sandbox, initialized, ready, containers_ready, TRUE];
    let condition = |(index, (value, reason, message)): (usize, ConditionValue<'_>)| PodCondition {
        type_: OWNED[index].into(),
        status: if value { "True" } else { "False" }.into(),
        reason: non_empty(reason),
        message: non_empty(&message),
        last_transition_time: Some(api_time(transitions.record(index, value, now))),
        observed_generation: pod.metadata.generation,
        last_probe_time: None,
    };
    let of_extensions = inputs.extension_conditions.iter().map(|condition| PodCondition {
        type_: condition.type_.into(),
        status: "True".into(),
        message: Some(condition.message.to_string()),
        last_transition_time: Some(api_time(inputs.start_time)),
        ..PodCondition::default()
    });
    values.into_iter().enumerate().map(condition).chain(of_extensions).collect()
}

//! The two conditions about a resize. Each exists only while it is true.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{PodCondition, PodSpec, PodStatus};
use outrigger_contract::{Cause, PodReport};
use serde_json::{Value, json};

use super::{api_time, containers, non_empty};

const PENDING: &str = "PodResizePending";
const IN_PROGRESS: &str = "PodResizeInProgress";
pub(super) const CONDITIONS: [&str; 2] = [PENDING, IN_PROGRESS];

/// The reason of a resize that waits for room.
pub(crate) const RESIZE_DEFERRED: &str = "Deferred";
/// The reason of one that the node can never make.
pub(crate) const RESIZE_INFEASIBLE: &str = "Infeasible";

fn condition(type_: &str, reason: &str, message: &str, since: Timestamp, generation: i64) -> PodCondition {
    PodCondition {
        type_: type_.into(),
        status: "True".into(),
        reason: non_empty(reason),
        message: non_empty(message),
        last_transition_time: Some(api_time(since)),
        observed_generation: Some(generation).filter(|generation| *generation > 0),
        last_probe_time: None,
    }
}

pub(crate) fn resize_pending(refusal: &Cause, since: Timestamp, generation: i64) -> PodCondition {
    condition(PENDING, &refusal.reason, &refusal.message, since, generation)
}

/// `None` once the backend has given every container what `spec` allocates to it.
pub(crate) fn resize_in_progress(
    spec: &PodSpec,
    report: &PodReport,
    since: Timestamp,
    generation: i64,
) -> Option<PodCondition> {
    let lags = || containers::pair_with_reports(spec, report).iter().any(containers::Container::has_old_size);
    match &report.resize_error {
        Some(error) => Some(condition(IN_PROGRESS, "Error", error, since, generation)),
        None => lags().then(|| condition(IN_PROGRESS, "", "", since, generation)),
    }
}

pub(crate) fn has_resize_condition(status: &PodStatus) -> bool {
    status.conditions.iter().flatten().any(|condition| CONDITIONS.contains(&condition.type_.as_str()))
}

/// A strategic merge would keep them.
pub(crate) fn delete_absent_resize_conditions(patch: &mut Value) {
    let Some(conditions) = patch.pointer_mut("/status/conditions").and_then(Value::as_array_mut) else { return };
    for type_ in CONDITIONS {
        if conditions.iter().all(|condition| condition["type"] != type_) {
            conditions.push(json!({"type": type_, "$patch": "delete"}));
        }
    }
}

//! The patch of the fields that the node owns, and the fingerprint that tells whether they need one.

use std::hash::{DefaultHasher, Hasher};

use k8s_openapi::api::core::v1::{PodCondition, PodStatus};
use outrigger_contract::PodUid;
use serde_json::{Value, json};

use super::conditions::OWNED;
use super::resize;

/// A strategic merge patch that needs no read before it: it clears what it does not set, leaves others' conditions
/// alone, and fails on another pod of the same name.
pub(crate) fn patch(uid: &PodUid, status: &PodStatus) -> Value {
    fn clear_if_absent(object: &mut Value) {
        if let Value::Object(fields) = object {
            for key in ["reason", "message"] {
                fields.entry(key).or_insert(Value::Null);
            }
        }
    }
    let mut status = json!(status);
    clear_if_absent(&mut status);
    if let Some(Value::Array(conditions)) = status.get_mut("conditions") {
        conditions.iter_mut().for_each(clear_if_absent);
    }
    for key in ["podIPs", "hostIPs"] {
        // These lists would be merged, keeping the address of a sandbox that is gone.
        if let Some(Value::Array(addresses)) = status.get_mut(key) {
            addresses.push(json!({"$patch": "replace"}));
        }
    }
    json!({"metadata": {"uid": uid}, "status": status})
}

/// Equal for two statuses that agree in the fields that the node owns.
pub(crate) fn fingerprint(status: &PodStatus, extension_conditions: &[&str]) -> u64 {
    let condition = |name: &str| -> Option<&PodCondition> {
        status.conditions.iter().flatten().find(|condition| condition.type_ == name)
    };
    let of_extensions: Vec<_> = extension_conditions.iter().map(|name| condition(name)).collect();
    let owned = (
        (&status.phase, &status.reason, &status.message, &status.start_time, status.observed_generation),
        (&status.host_ips, &status.pod_ips, OWNED.map(condition), resize::CONDITIONS.map(condition), of_extensions),
        (&status.init_container_statuses, &status.container_statuses, &status.ephemeral_container_statuses),
    );
    let mut hasher = DefaultHasher::new();
    hasher.write(&serde_json::to_vec(&owned).unwrap_or_default());
    hasher.finish()
}

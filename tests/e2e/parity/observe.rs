//! Observations that are the same from run to run: no times, ids or addresses.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Map, Value, json};

use crate::harness::case::{Case, Pod, until};

/// A kubelet spreads one change over several writes, and nothing marks the last of them.
const QUIET: Duration = Duration::from_secs(2);
/// Longer than an event waits for other pods' first statuses.
const QUIET_OF_EVENTS: Duration = Duration::from_secs(4);

/// A container's state without its times, ids and free text.
pub(super) fn state(state: &Value) -> Value {
    let stable = |(key, value): (&String, &Value)| match key.as_str() {
        "reason" | "exitCode" => Some((key.clone(), value.clone())),
        "startedAt" | "finishedAt" if !value.is_null() => Some((key.clone(), json!(true))),
        _ => None,
    };
    let kinds = state.as_object().into_iter().flatten();
    kinds
        .map(|(kind, body)| (kind, body.as_object().into_iter().flatten().filter_map(stable).collect::<Map<_, _>>()))
        .collect()
}

/// What `kubectl get`, `kubectl wait` and the workload controllers act on.
pub(super) fn shape(pod: &Pod) -> Value {
    let mut conditions = pod.conditions();
    conditions.remove("PodReadyToStartContainers");
    let container = |status: &Value| {
        json!({
            "state": state(&status["state"]),
            "last": state(&status["lastState"]),
            "ready": status["ready"],
            "started": status["started"],
            "restarts": status["restartCount"],
        })
    };
    let containers: Value = pod.containers().into_iter().map(|(name, status)| (name, container(status))).collect();
    json!({"phase": pod.phase(), "reason": pod["status"]["reason"], "conditions": conditions, "containers": containers})
}

/// A pod's shape without one field of one container, in which a kubelet itself varies.
pub(super) fn shape_without(pod: &Pod, container: &str, field: &str) -> Value {
    let mut shape = shape(pod);
    shape["containers"][container].as_object_mut().map(|fields| fields.remove(field));
    shape
}

/// What `look` sees once it has not changed for a while.
async fn steady<T: PartialEq>(quiet: Duration, look: impl AsyncFn() -> Result<T>) -> Result<T> {
    let mut seen = look().await?;
    loop {
        tokio::time::sleep(quiet).await;
        let later = look().await?;
        if later == seen {
            return Ok(seen);
        }
        seen = later;
    }
}

/// The pod once it has ended and its status has its last form.
pub(super) async fn settled(c: &Case, name: &str) -> Result<Pod> {
    c.ended(name).await?;
    steady(QUIET, async || c.pod(name).await).await
}

/// The kinds of a pod's events, as `Type Reason`, once one with the reason `last` has come.
pub(super) async fn event_kinds(c: &Case, name: &str, last: &str) -> Result<BTreeSet<String>> {
    tokio::try_join!(c.event(name, "Scheduled"), c.event(name, last))?;
    steady(QUIET_OF_EVENTS, async || {
        let events = c.events(name).await?;
        // Whether there is a pull depends on what ran before, and a late answer on the API server's load.
        let is_late = |event: &Value| text(&event["message"]).contains("failed to fetch ConfigMap");
        let events = events.iter().filter(|event| event["reason"] != "Pulling" && !is_late(event));
        Ok(events.map(|event| format!("{} {}", text(&event["type"]), text(&event["reason"]))).collect())
    })
    .await
}

/// The message of an event about the pod `p`, once one holds `part`, with the pod's UID and address masked.
pub(super) async fn event_message(c: &Case, reason: &str, part: &str) -> Result<String> {
    let messages = async || {
        let events = c.events("p").await?;
        Ok(events.iter().filter(|e| e["reason"] == reason).map(|e| text(&e["message"]).to_owned()).collect::<Vec<_>>())
    };
    let wanted = |message: &String| message.contains(part);
    let seen = until(&format!("an event {reason} with {part:?}"), messages, |all| all.iter().any(wanted)).await?;
    Ok(masked(&seen.into_iter().find(wanted).unwrap_or_default(), &c.pod("p").await?))
}

/// The message with which a container of a pod waits, masked.
pub(super) fn waiting_message(pod: &Pod, container: &str) -> String {
    masked(text(&pod.container(container)["state"]["waiting"]["message"]), pod)
}

/// `message` with words in place of the pod's UID and address.
pub(super) fn masked(message: &str, pod: &Pod) -> String {
    let message = message.replace(pod.uid(), "UID");
    pod["status"]["podIP"].as_str().map_or_else(|| message.clone(), |address| message.replace(address, "POD_IP"))
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

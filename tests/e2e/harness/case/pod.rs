//! A pod as the API server shows it.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;

use serde_json::Value;

/// The JSON of a pod. What is absent reads as null, empty or false.
#[derive(Clone, PartialEq)]
pub(crate) struct Pod(pub(crate) Value);

impl Pod {
    pub(crate) fn name(&self) -> &str {
        text(&self["metadata"]["name"])
    }

    pub(crate) fn uid(&self) -> &str {
        text(&self["metadata"]["uid"])
    }

    pub(crate) fn phase(&self) -> &str {
        text(&self["status"]["phase"])
    }

    pub(crate) fn has_ended(&self) -> bool {
        matches!(self.phase(), "Succeeded" | "Failed")
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.condition("Ready") == "True"
    }

    /// Each condition's status, followed by its reason if it has one: `False ContainersNotReady`.
    pub(crate) fn conditions(&self) -> BTreeMap<&str, String> {
        let summary = |c: &Value| format!("{} {}", text(&c["status"]), text(&c["reason"])).trim_end().to_owned();
        items(&self["status"]["conditions"]).iter().map(|c| (text(&c["type"]), summary(c))).collect()
    }

    pub(crate) fn condition(&self, kind: &str) -> String {
        self.conditions().remove(kind).unwrap_or_default()
    }

    /// The statuses of the containers of every kind, by name.
    pub(crate) fn containers(&self) -> BTreeMap<&str, &Value> {
        let lists = ["initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses"];
        lists.iter().flat_map(|list| items(&self["status"][list])).map(|s| (text(&s["name"]), s)).collect()
    }

    pub(crate) fn container(&self, name: &str) -> &Value {
        self.containers().remove(name).unwrap_or(&Value::Null)
    }

    pub(crate) fn is_running(&self, container: &str) -> bool {
        self.container(container)["state"]["running"].is_object()
    }

    pub(crate) fn is_terminated(&self, container: &str) -> bool {
        self.end(container).is_object()
    }

    /// A container's `state.terminated`.
    pub(crate) fn end(&self, container: &str) -> &Value {
        &self.container(container)["state"]["terminated"]
    }

    /// The reason for which a container waits.
    pub(crate) fn waiting(&self, container: &str) -> &str {
        text(&self.container(container)["state"]["waiting"]["reason"])
    }

    pub(crate) fn restarts(&self, container: &str) -> u64 {
        self.container(container)["restartCount"].as_u64().unwrap_or_default()
    }
}

impl Deref for Pod {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.0
    }
}

impl fmt::Debug for Pod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = &self["status"];
        write!(f, "{} {} {} {}", self.name(), self.phase(), text(&status["reason"]), text(&status["message"]))?;
        write!(f, " {:?}", self.conditions())?;
        let metadata = &self["metadata"];
        if let Some(grace) = metadata["deletionGracePeriodSeconds"].as_u64() {
            write!(f, " deleted with grace {grace} and finalizers {}", metadata["finalizers"])?;
        }
        self.containers().iter().try_for_each(|(name, status)| {
            write!(f, "; {name}: {} after {} restarts", status["state"], status["restartCount"])
        })
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

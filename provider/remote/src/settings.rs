//! The backend's settings.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use outrigger_contract::{Error, Result, k8s, quantity};
use serde::Deserialize;

/// The file of `--provider-config`. `docs/remote.md` describes each key.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Settings {
    kubeconfig: Option<PathBuf>,
    pub(crate) namespace: Option<String>,
    /// Remote namespaces, by those of home.
    pub(crate) namespaces: BTreeMap<String, String>,
    pub(crate) node_selector: BTreeMap<String, String>,
    pub(crate) tolerations: Vec<Toleration>,
    pub(crate) priority_class_name: Option<String>,
    pub(crate) runtime_class_name: Option<String>,
    pub(crate) service_account_name: Option<String>,
    /// Remote claims, by the `NAMESPACE/NAME` of those of home.
    pub(crate) claims: BTreeMap<String, String>,
    pub(crate) capacity: BTreeMap<String, String>,
    pub(crate) pending_timeout_seconds: Option<u32>,
    pub(crate) usage_by_exec: Option<bool>,
}

/// Kubernetes' own type ignores a misspelled `key`, and the rest would then tolerate every taint.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Toleration {
    key: Option<String>,
    operator: Option<String>,
    value: Option<String>,
    effect: Option<String>,
    toleration_seconds: Option<i64>,
}

impl From<Toleration> for k8s::Toleration {
    fn from(Toleration { key, operator, value, effect, toleration_seconds }: Toleration) -> Self {
        Self { key, operator, value, effect, toleration_seconds }
    }
}

fn is_dns_label(name: &str) -> bool {
    let is_plain = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    is_plain && (1..=63).contains(&name.len())
}

impl Settings {
    /// Checks the settings, and returns the kubeconfig of the other cluster.
    pub fn validate(&self) -> Result<&Path> {
        let invalid = |message: String| Err(Error::rejected(format!("provider settings: {message}")));
        let mapped = self.namespaces.iter().flat_map(|(home, remote)| [home, remote]);
        if let Some(name) = mapped.chain(&self.namespace).find(|name| !is_dns_label(name)) {
            return invalid(format!("{name:?} is not the name of a namespace"));
        }
        if let Some(key) = self.claims.keys().find(|key| !key.split_once('/').is_some_and(|it| is_dns_label(it.0))) {
            return invalid(format!("claims: write {key:?} as NAMESPACE/NAME"));
        }
        for (name, amount) in &self.capacity {
            if let Err(error) = quantity::millis(amount) {
                return invalid(format!("capacity.{name}: {error}"));
            }
        }
        if self.pending_timeout_seconds == Some(0) {
            return invalid("pendingTimeoutSeconds must be at least 1, or be left out".into());
        }
        let missing = "--provider remote needs --provider-config with kubeconfig, a file for the other cluster";
        self.kubeconfig.as_deref().ok_or_else(|| Error::rejected(missing))
    }

    /// The remote namespace of the pods of `home`.
    pub(crate) fn namespace_for(&self, home: &str) -> Option<&str> {
        self.namespaces.get(home).or(self.namespace.as_ref()).map(String::as_str)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_mistake_is_named() {
        for (mut fields, named) in [
            (json!({"namespace": "../a"}), "\"../a\""),
            (json!({"namespaces": {"a": "B"}}), "\"B\""),
            (json!({"claims": {"data": "data"}}), "NAMESPACE/NAME"),
            (json!({"capacity": {"cpu": "many"}}), "capacity.cpu"),
            (json!({"pendingTimeoutSeconds": 0}), "pendingTimeoutSeconds"),
        ] {
            fields["kubeconfig"] = "file".into();
            let error = serde_json::from_value::<Settings>(fields).unwrap().validate().unwrap_err();
            assert!(error.to_string().contains(named), "{error}");
        }
        assert!(serde_json::from_value::<Settings>(json!({"tolerations": [{"kye": "a"}]})).is_err());
        assert!(Settings::default().validate().unwrap_err().to_string().contains("kubeconfig"));
    }
}

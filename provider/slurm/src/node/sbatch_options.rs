//! From a pod to the options of `sbatch`.

use std::collections::BTreeMap;

use outrigger_contract::k8s::{Pod, PodSpec};
use outrigger_contract::{Error, Result, resources};

use super::Settings;
use crate::protocol::job::amount;

/// The options that settings and annotations can set.
pub(super) const OPTIONS: [&str; 6] = ["partition", "account", "qos", "constraint", "reservation", "time"];

const ANNOTATION_PREFIX: &str = "slurm.outrigger/";
const MAX_VALUE_BYTES: usize = 256;
/// Added to a pod's memory for the agent, which unpacks images inside the job.
const AGENT_MEBIBYTES: u128 = 128;

/// Allows only plain characters. A value is always one argument of `sbatch`, but a site's own scripts may be careless.
pub(super) fn check_value(what: &str, value: &str) -> Result<()> {
    const PUNCTUATION: &str = "_-.,:+@/&|*[]()";
    let plain = value.chars().all(|c| c.is_ascii_alphanumeric() || PUNCTUATION.contains(c));
    if plain && (1..=MAX_VALUE_BYTES).contains(&value.len()) {
        return Ok(());
    }
    Err(Error::rejected(format!("{what} must be 1 to {MAX_VALUE_BYTES} letters, digits or any of {PUNCTUATION}")))
}

/// The options that follow from the pod, each as `--name=value`.
pub(super) fn for_pod(pod: &Pod, settings: &Settings) -> Result<Vec<String>> {
    let mut options: BTreeMap<&str, String> =
        settings.sbatch.iter().map(|(name, value)| (name.as_str(), value.clone())).collect();
    for (key, value) in pod.metadata.annotations.iter().flatten() {
        let Some(name) = key.strip_prefix(ANNOTATION_PREFIX) else { continue };
        if !settings.allowed_annotations.iter().any(|allowed| allowed == name) {
            let allowed = settings.allowed_annotations.join(", ");
            let message = format!("the annotation {key} is not among this node's allowedAnnotations: [{allowed}]");
            return Err(Error::rejected(message));
        }
        check_value(&format!("the annotation {key}"), value)?;
        options.insert(name, value.clone());
    }
    let spec = pod.spec.as_ref().ok_or_else(|| Error::rejected("the pod has no spec"))?;
    options.insert("cpus-per-task", peak(spec, "cpu").div_ceil(1000).max(1).to_string());
    let mebibytes = peak(spec, "memory").div_ceil(1000 << 20);
    options.extend((mebibytes > 0).then(|| ("mem", format!("{}M", mebibytes + AGENT_MEBIBYTES))));
    let counts = settings.gres.iter().map(|(resource, gres)| (&gres.name, peak(spec, resource).div_ceil(1000)));
    let gres: Vec<_> = counts.filter(|(_, count)| *count > 0).map(|(name, count)| format!("{name}:{count}")).collect();
    options.extend((!gres.is_empty()).then(|| ("gres", gres.join(","))));
    if let Some(seconds) = spec.active_deadline_seconds {
        // The engine enforces the deadline in any case, so it need not lift a limit that has been set.
        options.entry("time").or_insert(seconds.unsigned_abs().div_ceil(60).to_string());
    }
    Ok(options.into_iter().map(|(name, value)| format!("--{name}={value}")).collect())
}

/// The most of a resource that the pod needs at once, unless the pod as a whole names an amount.
fn peak(spec: &PodSpec, name: &str) -> u128 {
    amount(spec.resources.as_ref(), name).unwrap_or_else(|| {
        resources::peak(spec, |container| amount(container.resources.as_ref(), name).unwrap_or_default())
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn options_of(annotations: Value, spec: Value) -> Result<String> {
        let settings =
            Settings::for_test(json!({"sbatch": {"partition": "cpu"}, "allowedAnnotations": ["partition", "time"]}));
        let pod = from_value(json!({"metadata": {"annotations": annotations}, "spec": spec})).unwrap();
        for_pod(&pod, &settings).map(|options| options.join(" "))
    }

    #[test]
    fn a_pod_that_asks_for_nothing_gets_one_cpu_and_the_sites_memory() {
        let options = options_of(json!({}), json!({"containers": [{"name": "a"}]}));
        assert_eq!(options.unwrap(), "--cpus-per-task=1 --partition=cpu");
    }

    #[test]
    fn the_job_holds_the_pods_peak() {
        let needs = |requests: Value, limits: Value| json!({"requests": requests, "limits": limits});
        let spec = json!({
            "activeDeadlineSeconds": 61,
            "initContainers": [
                {"name": "s", "restartPolicy": "Always", "resources": needs(json!({"cpu": "1", "memory": "1Mi"}), json!({}))},
                {"name": "i", "resources": needs(json!({"memory": "1Gi"}), json!({}))},
            ],
            "containers": [
                {"name": "a", "resources": needs(json!({"cpu": "1"}), json!({"cpu": "1500m", "nvidia.com/gpu": "1"}))},
                {"name": "b", "resources": needs(json!({"memory": "5Mi"}), json!({"nvidia.com/gpu": "1"}))},
            ],
        });
        let options = options_of(json!({"slurm.outrigger/partition": "big"}), spec);
        assert_eq!(options.unwrap(), "--cpus-per-task=3 --gres=gpu:2 --mem=1153M --partition=big --time=2");
    }

    #[test]
    fn a_deadline_does_not_lift_a_time_limit() {
        let options =
            options_of(json!({"slurm.outrigger/time": "5"}), json!({"containers": [], "activeDeadlineSeconds": 6000}));
        assert!(options.unwrap().ends_with("--time=5"));
    }

    #[test]
    fn an_annotation_must_be_allowed_and_plain() {
        let cases = [("account", "a"), ("partition", "a\n#SBATCH --uid=0"), ("partition", "$(id)"), ("partition", "")];
        for (name, value) in cases {
            let key = format!("{ANNOTATION_PREFIX}{name}");
            assert!(
                options_of(json!({&key: value}), json!({"containers": []})).unwrap_err().to_string().contains(&key)
            );
        }
    }
}

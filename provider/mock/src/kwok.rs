//! The labels and annotations that kwok's own stages and Karpenter's read. One with a bad value is ignored, as in kwok.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use outrigger_contract::k8s::Pod;

use crate::pod_script::PodScript;
use crate::values::{Delay, Probes, parse_duration};

fn has(labels: Option<&BTreeMap<String, String>>, key: &str, value: &str) -> bool {
    labels.and_then(|labels| labels.get(key)).is_some_and(|own| own == value)
}

pub(crate) fn is_unhealthy(object: &ObjectMeta) -> bool {
    has(object.labels.as_ref(), "kwok.x-k8s.io/stage", "unhealthy")
}

pub(crate) fn is_not_ready(node: &ObjectMeta) -> bool {
    has(node.labels.as_ref(), "node-not-ready.stage.kwok.x-k8s.io", "true")
}

pub(crate) fn script(pod: &Pod) -> PodScript {
    let mut script = PodScript::default();
    script.fail_probe = is_unhealthy(&pod.metadata).then_some(Probes::READINESS);
    let Some(annotations) = &pod.metadata.annotations else { return script };
    let delay = |stage: &str| {
        let read = |name| parse_duration(annotations.get(&format!("pod-{stage}.stage.kwok.x-k8s.io/{name}"))?);
        // kwok's jitter is the longest delay, and not an addition to it.
        let (least, most) = (read("delay"), read("jitter-delay"));
        most.or(least).map(|most| Delay(least.unwrap_or_default().min(most), most))
    };
    let stages = [delay("create"), delay("ready")].into_iter().flatten();
    script.start_after = stages.reduce(|first, second| Delay(first.0 + second.0, first.1 + second.1));
    let may_end = pod.spec.as_ref().and_then(|spec| spec.restart_policy.as_deref()).is_some_and(|it| it != "Always");
    script.run_for = delay("complete").filter(|_| may_end);
    script.stop_after = delay("delete");
    let load = |key: &str| annotations.get(key)?.clone().try_into().ok();
    (script.cpu, script.memory) = (load("kwok.x-k8s.io/usage-cpu"), load("kwok.x-k8s.io/usage-memory"));
    script
}

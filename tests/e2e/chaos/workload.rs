//! The pods of the chaos test.
//!
//! Each start appends `TOKEN CODE JOB` to a file named after the pod's UID: a new random word, the code that this
//! start will exit with, and its Slurm job if it has one. It prints the token on each of its lines, so a log or an exit code can be traced to one start.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::harness::*;

pub(super) const REPLICAS: u64 = 3;
pub(super) const LINES: usize = 20;

/// Keeps a pod until it has been checked.
pub(super) const FINALIZER: &str = "example.com/audit";

/// `code` is a shell expression, which may use `$starts`, the number of earlier starts.
fn recording(control: &Control, code: &str, then: &str) -> Value {
    control.container(&format!(
        r#"read token < /proc/sys/kernel/random/uuid; starts=$(cat /control/$POD_UID 2>/dev/null | wc -l); code=$(({code}))
        trap 'stop=1' TERM; echo $token $code ${{SLURM_JOB_ID:-none}} >> /control/$POD_UID; : > /dev/armed
        for line in $(seq {LINES}); do echo $token $line; [ $((line % 5)) = 0 ] && sleep 0.2; done
        {then}
        exit $code"#
    ))
}

fn template(control: &Control, container: Value, policy: &str, role: &str) -> Value {
    let metadata = json!({"labels": {"role": role}, "finalizers": [FINALIZER]});
    json!({"metadata": metadata, "spec": control.spec(container).restarting(policy).grace(600)})
}

/// A Job whose pods either end for good, each with a code of its own, or fail once and then succeed.
pub(super) fn job(control: &Control, pods: usize, rng: &mut Rng) -> Value {
    let code = rng.u8(1..25);
    let spec = if rng.bool() {
        let container = recording(control, &format!("JOB_COMPLETION_INDEX * {code}"), "");
        json!({"backoffLimitPerIndex": 0, "template": template(control, container, "Never", "task")})
    } else {
        let container = recording(control, &format!("starts == 0 ? {code} : 0"), "");
        json!({"backoffLimit": 1000, "template": template(control, container, "OnFailure", "task")})
    };
    json!({"spec": spec.with(json!({"completionMode": "Indexed", "completions": pods, "parallelism": pods}))})
}

pub(super) fn has_ended(job: &Value) -> bool {
    let mut conditions = job["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == "Complete" || condition["type"] == "Failed")
}

/// A Deployment whose pods run until they are asked to stop.
pub(super) fn deployment(control: &Control) -> Value {
    let container = recording(control, "100 + starts % 20", r#"until [ "$stop" ]; do sleep 0.5; done"#);
    // A signal that comes before its handler is lost. The file is in /dev, which a full disk or a purge leaves alone.
    let armed = json!({"exec": {"command": ["sh", "-c", "until [ -e /dev/armed ]; do sleep 0.1; done"]}});
    let template = template(control, container.with(json!({"lifecycle": {"preStop": armed}})), "Always", "server");
    json!({"spec": {"replicas": REPLICAS, "selector": {"matchLabels": {"role": "server"}}, "template": template}})
}

pub(super) fn is_server(pod: &Pod) -> bool {
    pod["metadata"]["labels"]["role"] == "server"
}

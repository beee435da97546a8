//! The cases, by topic, and the scripts that several topics share.

use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};

use super::Comparison;
use super::observe::*;
use crate::harness::case::{Case, Fields, IDLE, Pod, until, within};

/// Lists a module's cases as its `CASES`: first those that any node passes, then after `root:` the others.
macro_rules! cases {
    ($($any:ident),* $(; root: $($root:ident),*)?) => {
        pub(super) const CASES: &[Comparison] = &[$(cases!(@one $any false),)* $($(cases!(@one $root true),)*)?];
    };
    (@one $name:ident $root:literal) => {
        Comparison { group: module_path!(), name: stringify!($name), needs_root: $root, observe: |c| Box::pin($name(c)) }
    };
}

mod admission;
mod deletion;
mod env;
mod eviction;
mod gated;
mod hooks;
mod images;
mod init;
mod isolation;
mod lifecycle;
mod logs;
mod network;
mod node;
mod probes;
mod resize;
mod runtime_classes;
mod sooner;
mod status;
mod streams;
mod volumes;
mod workloads;

/// Every case.
pub(super) fn all() -> Vec<Comparison> {
    let groups = [
        sooner::CASES,
        eviction::CASES,
        lifecycle::CASES,
        volumes::CASES,
        admission::CASES,
        deletion::CASES,
        env::CASES,
        gated::CASES,
        hooks::CASES,
        images::CASES,
        init::CASES,
        isolation::CASES,
        logs::CASES,
        network::CASES,
        node::CASES,
        probes::CASES,
        resize::CASES,
        runtime_classes::CASES,
        status::CASES,
        streams::CASES,
        workloads::CASES,
    ];
    let short = |case: Comparison| Comparison { group: case.group.rsplit(':').next().unwrap_or_default(), ..case };
    groups.concat().into_iter().map(short).collect()
}

/// A script that waits for SIGTERM and answers it with `handler`.
fn on_term(handler: &str) -> String {
    format!("trap '{handler}' TERM; echo armed; while :; do sleep 3600 & wait; done")
}

/// A command that waits for [`touch`].
fn awaiting(file: &str) -> String {
    format!("until [ -e /tmp/{file} ]; do sleep 0.2; done")
}

/// Makes a file in `/tmp` of a container of the pod `p`. That may end the container, and the command with it.
async fn touch(c: &Case, container: &str, file: &str) -> Result<()> {
    c.kubectl(&["exec", "p", "-c", container, "--", "touch", &format!("/tmp/{file}")]).await.map(drop)
}

/// Waits until a container of the pod `p` that runs [`on_term`] has set its handler: until then a signal is lost.
async fn armed(c: &Case, container: &str) -> Result<()> {
    c.wait("p", |pod| pod.is_running(container)).await?;
    c.logged("p", container, "armed").await.map(drop)
}

/// A script that runs `first` in the container's first attempt and `later` in the others. It needs the volume `v`.
fn first_then(first: &str, later: &str) -> String {
    format!("if [ -e /v/ran ]; then {later}; else touch /v/ran; {first}; fi")
}

/// A probe's or a hook's action that runs a script.
fn running(script: &str) -> Value {
    json!({"exec": {"command": ["sh", "-c", script]}})
}

/// A probe that acts on each result, every second.
fn quick(action: Value) -> Value {
    action.with(json!({"periodSeconds": 1, "failureThreshold": 1, "timeoutSeconds": 20}))
}

/// A container that serves `text` over HTTP, and is ready once it does.
fn web_server(c: &Case, text: &str, port: u16) -> Value {
    c.sh(&format!("echo {text} > /tmp/index.html; httpd -p {port} -h /tmp; {IDLE}"))
        .with(json!({"readinessProbe": quick(json!({"tcpSocket": {"port": port}}))}))
}

/// A pod whose container has the volume `v` with two scripts that cannot be executed.
async fn with_broken_scripts(c: &Case, container: Value) -> Result<Value> {
    c.create("configmaps", "m", json!({"data": {"bash": "#!/bin/bash\n", "bare": "exit 0\n"}})).await?;
    Ok(c.spec([container.mounting()]).volume(json!({"configMap": {"name": "m", "defaultMode": 0o755}})))
}

/// The lines that one container prints, in a pod with nothing else.
async fn printed(c: &Case, container: Value) -> Result<Value> {
    Ok(json!(c.output("p", c.spec([container])).await?))
}

/// The last shape of a pod.
async fn final_shape(c: &Case, spec: Value) -> Result<Value> {
    c.start("p", spec).await?;
    Ok(shape(&settled(c, "p").await?))
}

/// A pod with one container, once that waits for `reason`.
async fn stuck(c: &Case, container: Value, reason: &str) -> Result<Pod> {
    c.start("p", c.spec([container])).await?;
    c.wait("p", |pod| pod.waiting("main") == reason).await
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

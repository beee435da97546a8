//! Containers and pods, written as the JSON of a manifest.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Case, Pod};

/// A script that runs until it is told to stop, and then succeeds.
pub(crate) const IDLE: &str = "trap 'exit 0' TERM; sleep 3600 & wait";

/// Additions to a container or a pod.
pub(crate) trait Fields: Sized {
    /// Merges `fields` in: objects key by key, while anything else replaces what was there.
    fn with(self, fields: Value) -> Value;

    /// Renames a container.
    fn named(self, name: &str) -> Value {
        self.with(json!({"name": name}))
    }

    /// Mounts the volume `v` at `/v` in a container.
    fn mounting(self) -> Value {
        self.with(json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]}))
    }

    /// Gives a pod's spec the volume `v`, from a source such as `{"configMap": {"name": "m"}}`.
    fn volume(self, source: Value) -> Value {
        self.with(json!({"volumes": [source.named("v")]}))
    }

    /// Gives a pod's spec an empty folder as the volume `v`.
    fn scratch(self) -> Value {
        self.volume(json!({"emptyDir": {}}))
    }

    /// Sets the restart policy of a pod's spec or, to make it a sidecar, of an init container.
    fn restarting(self, policy: &str) -> Value {
        self.with(json!({"restartPolicy": policy}))
    }

    /// Sets the grace period of a pod's spec.
    fn grace(self, seconds: u32) -> Value {
        self.with(json!({"terminationGracePeriodSeconds": seconds}))
    }

    /// Sets the init containers of a pod's spec.
    fn after(self, containers: impl Into<Vec<Value>>) -> Value {
        self.with(json!({"initContainers": containers.into()}))
    }
}

impl Fields for Value {
    fn with(self, fields: Value) -> Value {
        match (self, fields) {
            (Value::Object(mut base), Value::Object(fields)) => {
                for (key, value) in fields {
                    let old = base.remove(&key).unwrap_or_default();
                    base.insert(key, old.with(value));
                }
                Value::Object(base)
            }
            (_, other) => other,
        }
    }
}

impl Case {
    /// The full name of a test image, such as `busybox:1`.
    pub(crate) fn image(&self, name: &str) -> String {
        format!("{}/{name}", self.target.registry)
    }

    /// A container `main` that runs a script in busybox.
    pub(crate) fn sh(&self, script: &str) -> Value {
        json!({"name": "main", "image": self.image("busybox:1"), "command": ["sh", "-c", script]})
    }

    /// The spec of a pod that the scheduler puts on the node, and that never restarts.
    pub(crate) fn spec(&self, containers: impl Into<Vec<Value>>) -> Value {
        json!({
            "containers": containers.into(),
            "restartPolicy": "Never",
            "nodeSelector": {"kubernetes.io/hostname": self.target.node},
            "tolerations": [{"operator": "Exists"}],
        })
    }

    /// Creates a pod.
    pub(crate) async fn start(&self, name: &str, spec: Value) -> Result<Pod> {
        self.start_with(name, json!({}), spec).await
    }

    /// Creates a pod with labels, annotations or other metadata.
    pub(crate) async fn start_with(&self, name: &str, metadata: Value, spec: Value) -> Result<Pod> {
        self.create("pods", name, json!({"metadata": metadata, "spec": spec})).await.map(Pod)
    }

    /// Creates a pod that a finalizer keeps after its deletion, so that its last status can be read.
    pub(crate) async fn start_held(&self, name: &str, spec: Value) -> Result<Pod> {
        self.start_with(name, json!({"finalizers": ["example.com/hold"]}), spec).await
    }

    /// Creates a pod and waits until it is ready.
    pub(crate) async fn start_ready(&self, name: &str, spec: Value) -> Result<Pod> {
        self.start(name, spec).await?;
        self.ready(name).await
    }

    /// Runs a pod to its end and returns the lines that its container `main` printed.
    pub(crate) async fn output(&self, name: &str, spec: Value) -> Result<Vec<String>> {
        self.start(name, spec).await?;
        self.ended(name).await?;
        Ok(self.log(name, "main").await?.lines().map(str::to_owned).collect())
    }
}

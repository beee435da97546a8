//! The limit on a pod's processes.

use std::path::PathBuf;
use std::sync::Arc;

use outrigger_contract::{Manifest, Runtime, SandboxSpec};
use serde_json::{from_value, json};

use crate::fixture::{Events, is_root, open, sh};

pub(crate) async fn a_process_limit_is_enforced_or_said_not_to_be(root: PathBuf) {
    let pod = json!({"metadata": {"uid": "u", "namespace": "n", "name": "p"}, "spec": {"containers": []}});
    let events = Arc::new(Events::default());
    let mut spec = SandboxSpec::new(Manifest::new(from_value(pod).unwrap()).unwrap(), "box".into(), events.clone());
    spec.max_pids = Some(8);
    let local = open(&root);
    let sandbox = local.sandbox(&spec).await.unwrap();
    let mut succeeded = Vec::new();
    for children in [4, 12] {
        let script = format!("n=0; while [ $n -lt {children} ]; do sleep 600 & n=$((n + 1)); done");
        let container = sh(&format!("with-{children}"), &script, json!({}));
        sandbox.start(&container).await.unwrap();
        succeeded.push(sandbox.wait(&container.attempt).await.unwrap().code == 0);
    }
    assert_eq!(succeeded, [true, !is_root()]);
    assert_eq!(events.0.lock().len(), usize::from(!is_root()));
}

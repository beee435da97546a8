//! The API server's own limit: a burst with no node, in which the benchmark makes the fewest writes that a node could.

use anyhow::Result;
use futures::TryStreamExt;
use serde_json::{Value, json};

use crate::figures::{Figure, Run};
use crate::pods::{Namespace, Stage, Template};

const NODE: &str = "nobody";
/// As many as a node has in flight.
pub(crate) const WRITERS: usize = 16;
pub(crate) const TIME: &str = "2026-01-01T00:00:00Z";

pub(crate) async fn burst(namespace: &Namespace, pods: u32, image: &str) -> Result<Run> {
    let api = &namespace.api;
    // The cluster would delete pods whose Node does not exist.
    api.create("/api/v1/nodes", &json!({"metadata": {"name": NODE}})).await?;
    let batch = &namespace.batch(pods, &[NODE.into()], Template::idle(image)).await?;
    let mut run = Run::new();
    for (figure, stage) in [(Figure::AllReady, Stage::Ready), (Figure::AllGone, Stage::Gone)] {
        let status = &status(stage, image);
        let writes = batch.request_all(stage).try_for_each_concurrent(WRITERS, |index| async move {
            let pod = batch.path_of(index);
            api.patch(&format!("{pod}/status"), status).await?;
            if stage == Stage::Gone {
                api.delete(&format!("{pod}?gracePeriodSeconds=0")).await?;
            }
            Ok(())
        });
        run.insert(figure, batch.time(stage, writes).await?);
    }
    api.delete(&format!("/api/v1/nodes/{NODE}")).await?;
    Ok(run)
}

/// What a kubelet reports of a pod that runs, or that has been stopped.
fn status(stage: Stage, image: &str) -> Value {
    let runs = stage == Stage::Ready;
    let (phase, ready, state) = match stage {
        Stage::Ready => ("Running", "True", json!({"running": {"startedAt": TIME}})),
        Stage::Gone => {
            let end = json!({"exitCode": 0, "reason": "Completed", "startedAt": TIME, "finishedAt": TIME});
            ("Succeeded", "False", json!({"terminated": end}))
        }
    };
    let conditions = [
        ("PodReadyToStartContainers", ready),
        ("Initialized", "True"),
        ("Ready", ready),
        ("ContainersReady", ready),
        ("PodScheduled", "True"),
    ];
    let conditions =
        conditions.map(|(name, status)| json!({"type": name, "status": status, "lastTransitionTime": TIME}));
    let container = json!({
        "name": "main", "image": image, "imageID": image, "containerID": "none://main",
        "ready": runs, "started": runs, "restartCount": 0, "state": state,
    });
    json!({"status": {
        "phase": phase, "conditions": conditions, "containerStatuses": [container], "startTime": TIME,
        "hostIP": "127.0.0.1", "hostIPs": [{"ip": "127.0.0.1"}], "podIP": "240.0.0.1", "podIPs": [{"ip": "240.0.0.1"}],
    }})
}

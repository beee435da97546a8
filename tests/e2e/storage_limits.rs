//! An eviction for local storage needs no API server, and outlives the node's process.

use anyhow::Result;
use serde_json::json;

use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    vec![test!(an_eviction_that_the_cluster_never_heard_of_survives_a_restart)]
}

async fn an_eviction_that_the_cluster_never_heard_of_survives_a_restart() -> Result<()> {
    let (node, proxy) = shared().await?.proxied_node().await?;
    node.exclusive_case(async |c, control| {
        let mut spec = control.spec(control.controlled()).restarting("Always");
        spec["volumes"].as_array_mut().unwrap().push(json!({"name": "v", "emptyDir": {"sizeLimit": "1Mi"}}));
        spec["containers"][0]["volumeMounts"].as_array_mut().unwrap().push(json!({"name": "v", "mountPath": "/v"}));
        let volume = node.pod_folder(control.start("p", spec).await?.uid()).join("volumes/v");

        proxy.cut();
        std::fs::write(volume.join("file"), vec![1; 2 << 20])?;
        until("the volume to be freed", async || Ok(volume.exists()), |exists| !exists).await?;
        node.program.kill().await;
        proxy.restore();
        node.program.start().await?;

        let pod = c.ended("p").await?;
        assert_eq!((pod.phase(), &pod["status"]["reason"]), ("Failed", &json!("Evicted")));
        assert_eq!(pod["status"]["message"], "Usage of EmptyDir volume \"v\" exceeds the limit \"1Mi\". ");
        assert_eq!((control.starts("p"), pod.restarts("main")), (1, 0));
        Ok(())
    })
    .await
}

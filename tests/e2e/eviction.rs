//! Node-pressure eviction, and the flags that set resources aside.

use std::fs;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    vec![
        test!(memory_pressure_evicts_the_pod_over_its_request_and_keeps_out_best_effort_pods),
        test!(a_threshold_that_the_backend_cannot_measure_is_named_at_start),
        test!(an_eviction_on_a_full_disk_frees_it_and_survives_a_kill_in_an_outage)
            .needs_root("it mounts a small file system"),
    ]
}

fn requesting(container: Value, requests: Value) -> Value {
    container.with(json!({"resources": {"requests": requests}}))
}

/// Returns the pod's message.
fn assert_evicted<'a>(pod: &'a Pod, message_start: &str) -> &'a str {
    assert_eq!((pod.phase(), &pod["status"]["reason"]), ("Failed", &json!("Evicted")));
    assert_eq!(pod.condition("DisruptionTarget"), "True TerminationByKubelet");
    let message = pod["status"]["message"].as_str().unwrap();
    assert!(message.starts_with(message_start), "{message}");
    message
}

async fn memory_pressure_evicts_the_pod_over_its_request_and_keeps_out_best_effort_pods() -> Result<()> {
    let total_kib: u64 = fs::read_to_string("/proc/meminfo")?.split_whitespace().nth(1).context("MemTotal")?.parse()?;
    // Pods get 80Mi, however much the machine and other tests use.
    let node = shared().await?.node(Backend::Local);
    let node = node.flag(format!("--system-reserved=memory={}Ki", total_kib - (100 << 10)));
    let node = node.flag("--kube-reserved=memory=20Mi").flag("--eviction-hard=memory.available<32Mi").start().await?;
    node.exclusive_case(async |c, _| {
        assert_eq!(c.get(&c.node_path()).await?["status"]["allocatable"]["memory"], "48Mi");
        let config = c.get(&format!("{}/proxy/configz", c.node_path())).await?;
        assert_eq!(config["kubeletconfig"]["evictionHard"], json!({"memory.available": "32Mi"}));
        let modest = c.spec([requesting(c.sh(IDLE), json!({"memory": "20Mi"}))]);
        c.start_ready("modest", modest.clone()).await?;

        // The pipe is never read, so dd keeps its buffer. The shell ignores SIGTERM, and its grace period is not used.
        let hog = c.sh("dd if=/dev/zero bs=56M count=1 | sleep 3600");
        c.start("hog", c.spec([hog]).restarting("Always").grace(3600)).await?;
        let hog = c.ended("hog").await?;
        let message =
            assert_evicted(&hog, "The node was low on resource: memory. Threshold quantity: 32Mi, available: ");
        assert!(message.ends_with(", request is 0, has larger consumption of memory. "), "{message}");
        let event = c.event("hog", "Evicted").await?;
        assert_eq!(event["message"], message);
        assert_eq!(event["metadata"]["annotations"]["offending_containers"], "main");
        let has_pressure = |node: &Value| {
            let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
            conditions.any(|it| it["type"] == "MemoryPressure" && it["status"] == "True")
        };
        until("MemoryPressure", async || c.get(&c.node_path()).await, has_pressure).await?;

        c.start("best-effort", c.spec([c.sh(IDLE)]).with(json!({"nodeName": node.name, "tolerations": []}))).await?;
        let refused = c.ended("best-effort").await?;
        assert_eq!(refused["status"]["message"], "Pod was rejected: The node had condition: [MemoryPressure]. ");
        c.start_ready("burstable", modest).await?;
        assert!(c.pod("modest").await?.is_ready());
        Ok(())
    })
    .await
}

async fn an_eviction_on_a_full_disk_frees_it_and_survives_a_kill_in_an_outage() -> Result<()> {
    let disk = Disk::mount(&scratch("disk"), 48).await?;
    let (node, proxy) = shared().await?.proxied().await?;
    let node = node.flag(format!("--root-dir={}/root", disk.path.display()));
    let node = node.flag("--eviction-hard=nodefs.available<25%").start().await?;
    node.exclusive_case(async |c, control| {
        control.start_controlled("modest", "Always").await?;
        let mut spec = control.spec(control.controlled()).restarting("Always");
        spec["volumes"].as_array_mut().unwrap().push(json!({"name": "v", "emptyDir": {}}));
        spec["containers"][0]["volumeMounts"].as_array_mut().unwrap().push(json!({"name": "v", "mountPath": "/v"}));
        let uid = control.start("hog", spec).await?.uid().to_owned();
        let volume = node.pod_folder(&uid).join("volumes/v");

        proxy.cut();
        fs::write(volume.join("file"), vec![1; 48 << 20]).expect_err("more than the disk holds");
        until("the volume to be freed", async || Ok(volume.exists()), |exists| !exists).await?;
        node.program.kill().await;
        proxy.restore();
        node.program.start().await?;

        let hog = c.ended("hog").await?;
        assert_evicted(&hog, "The node was low on resource: ephemeral-storage. Threshold quantity: 12Mi, available: ");
        node.cleared_of(&[&uid]).await?;
        let record = node.root.join(format!("evictions/{uid}.v1.json"));
        until("the record to go", async || Ok(record.exists()), |exists| !exists).await?;
        assert_eq!([control.starts("hog"), control.starts("modest")], [1, 1]);
        assert_eq!(c.pod("hog").await?["status"], hog["status"]);
        assert_eq!(c.pod("modest").await?.phase(), "Running");
        Ok(())
    })
    .await
}

async fn a_threshold_that_the_backend_cannot_measure_is_named_at_start() -> Result<()> {
    let node = shared().await?.node(Backend::Mock).flag("--eviction-hard=pid.available<99%").start().await?;
    let log = node.program.log();
    assert!(log.contains("the backend mock cannot measure pid.available"), "{log}");
    Ok(())
}

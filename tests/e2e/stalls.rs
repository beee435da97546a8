//! On `local`, no stopped process, hung CNI plugin, full disk or deleted folder loses, repeats or holds up work.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use rustix::process::{Pid, kill_process};
use serde_json::{Value, json};

use crate::harness::*;

const SPAWNER: &str = "outrigger-shim";

pub(crate) fn tests() -> Vec<Test> {
    vec![
        test!(exits_outlast_a_full_disk_and_an_outage).needs_root("it mounts a small file system"),
        test!(a_deleted_folder_repeats_and_leaves_nothing),
        test!(a_stopped_spawner_is_replaced),
        test!(a_stopped_shim_holds_nothing_up),
        test!(a_hung_add_ends_with_its_pod_or_node).needs_root("it runs CNI plugins"),
        test!(a_hung_del_is_repeated_after_its_pod_has_gone).needs_root("it runs CNI plugins"),
    ]
}

/// A controlled pod that needs nothing more from the API server once the node has seen it.
fn self_contained(control: &Control) -> Value {
    control.spec(control.controlled()).with(json!({"automountServiceAccountToken": false}))
}

async fn has_folder(node: &Node, pod: &Pod) -> Result<()> {
    until("the pod's folder", async || Ok(node.pod_folder(pod.uid()).exists()), |there| *there).await.map(drop)
}

async fn shim_has_ended(node: &Node, pod: &Pod) -> Result<()> {
    until("the shim to end", async || Ok(node.shim(pod.uid()).ok()), Option::is_none).await.map(drop)
}

async fn exits_outlast_a_full_disk_and_an_outage() -> Result<()> {
    let (node, proxy) = shared().await?.proxied_node().await?;
    node.program.kill().await;
    let disk = Disk::mount(&node.root, 32).await?;
    node.program.start().await?;
    node.exclusive_case(async |c, control| {
        let (succeeds, fails) = tokio::try_join!(
            control.start_controlled("succeeds", "OnFailure"),
            control.start_controlled("fails", "Never")
        )?;
        proxy.cut();
        for (pod, code) in [(&succeeds, 0), (&fails, 7)] {
            disk.fill()?;
            control.exit(pod.name(), code).await?;
            shim_has_ended(&node, pod).await?;
        }
        disk.free()?;
        node.program.kill().await;
        proxy.restore();
        node.program.start().await?;

        assert_eq!(c.ended("fails").await?.end("main")["exitCode"], 7);
        assert_eq!(c.ended("succeeds").await?.phase(), "Succeeded");
        assert_eq!(["succeeds", "fails"].map(|name| control.starts(name)), [1, 1]);
        Ok(())
    })
    .await
}

async fn a_deleted_folder_repeats_and_leaves_nothing() -> Result<()> {
    let (node, proxy) = shared().await?.proxied_node().await?;
    node.exclusive_case(async |c, control| {
        let restarts = control.start("restarts", self_contained(control).restarting("Always")).await?;
        // The stopped spawner holds these back until the API server can no longer hear of their start.
        let spawner = node.child(SPAWNER)?;
        kill_process(spawner, Signal::STOP)?;
        // A volume of files is provided again when the node restarts.
        let mut spec = self_contained(control);
        let files = json!({"name": "v", "downwardAPI": {"items": [{"path": "name", "fieldRef": {"fieldPath": "metadata.name"}}]}});
        spec["volumes"].as_array_mut().unwrap().push(files);
        spec["containers"][0]["volumeMounts"].as_array_mut().unwrap().push(json!({"name": "v", "mountPath": "/v"}));
        let start = |name| c.start(name, spec.clone());
        let (runs, ended, lost) = tokio::try_join!(start("runs"), start("ended"), start("lost"))?;
        tokio::try_join!(has_folder(&node, &runs), has_folder(&node, &ended), has_folder(&node, &lost))?;
        proxy.cut();
        // The node may have replaced it by now.
        let _ = kill_process(spawner, Signal::CONT);
        tokio::try_join!(control.started("runs", 1), control.started("ended", 1), control.started("lost", 1))?;
        control.exit("ended", 0).await?;
        shim_has_ended(&node, &ended).await?;
        node.program.kill().await;
        node.kill_shim(lost.uid())?;
        for pod in [&runs, &ended, &lost] {
            fs::remove_dir_all(node.pod_folder(pod.uid()))?;
        }
        proxy.restore();
        node.program.start().await?;

        assert_eq!(c.ended("ended").await?.phase(), "Succeeded");
        assert_eq!(c.ended("lost").await?.end("main")["reason"], "ContainerStatusUnknown");
        c.ready("runs").await?;
        control.exit("runs", 7).await?;
        assert_eq!(c.ended("runs").await?.end("main")["exitCode"], 7);

        fs::remove_dir_all(node.pod_folder(restarts.uid()))?;
        control.exit("restarts", 3).await?;
        let restarted = c.wait("restarts", |pod| pod.restarts("main") == 1 && pod.is_ready()).await?;
        assert_eq!(restarted.container("main")["lastState"]["terminated"]["exitCode"], 3);
        c.logged("restarts", "main", "started").await?;
        control.started("restarts", 2).await?;
        assert_eq!(["runs", "ended", "lost", "restarts"].map(|name| control.starts(name)), [1, 1, 1, 2]);

        fs::remove_dir_all(node.pod_folder(restarts.uid()))?;
        c.delete("pods").await?;
        node.cleared_of(&[&runs, &ended, &lost, &restarts].map(Pod::uid)).await
    })
    .await
}

async fn a_stopped_spawner_is_replaced() -> Result<()> {
    let node = shared().await?.node(Backend::Local).start().await?;
    node.exclusive_case(async |c, control| {
        let old = control.start_controlled("old", "Never").await?;
        let spawner = node.child(SPAWNER)?;
        kill_process(spawner, Signal::STOP)?;
        c.start("new", self_contained(control)).await?;
        let deleted = c.start("deleted", self_contained(control)).await?;
        has_folder(&node, &deleted).await?;
        c.delete("pods/deleted").await?;

        c.gone("deleted").await?;
        c.event("new", "FailedCreatePodSandBox").await?;
        c.ready("new").await?;
        // It cannot carry out its orders late.
        until(
            "the spawner to end",
            async || Ok(leftovers::processes_with("comm", SPAWNER)),
            |all| !all.contains(&spawner),
        )
        .await?;
        node.cleared_of(&[deleted.uid()]).await?;
        control.say("new", "runs").await?;
        assert_eq!(control.starts("new"), 1);
        assert_eq!(c.pod("old").await?.container("main"), old.container("main"));
        Ok(())
    })
    .await
}

async fn a_stopped_shim_holds_nothing_up() -> Result<()> {
    let node = shared().await?.node(Backend::Local).start().await?;
    node.exclusive_case(async |c, control| {
        let stopped = c.start_held("stopped", self_contained(control).grace(600)).await?;
        control.started("stopped", 1).await?;
        c.ready("stopped").await?;
        kill_process(node.shim(stopped.uid())?, Signal::STOP)?;
        assert_eq!(c.output("other", c.spec([c.sh("echo ran")])).await?, ["ran"]);

        let job = control.start_controlled("job", "Never").await?;
        kill_process(node.shim(job.uid())?, Signal::STOP)?;
        control.exit("job", 7).await?;
        assert_eq!(c.ended("job").await?.end("main")["exitCode"], 7);

        kill_process(node.shim(stopped.uid())?, Signal::STOP)?;
        c.delete("pods/stopped").await?;
        assert_eq!(c.ended("stopped").await?.end("main")["exitCode"], 5, "it ends as it does on SIGTERM");
        c.patch("pods/stopped", json!({"metadata": {"finalizers": null}})).await?;
        node.cleared_of(&[stopped.uid()]).await
    })
    .await
}

/// A node whose CNI plugin hangs in a child while its folder has a file `ADD` or `DEL`, each time holding the address.
async fn node_with_hanging_plugin() -> Result<(Node, PathBuf)> {
    let folder = scratch("plugins");
    let node = shared().await?.node(Backend::Local).spawn().await?;
    node.program.kill().await;
    let file = node.root.with_file_name("settings.json");
    let mut settings: Value = serde_json::from_slice(&fs::read(&file)?)?;
    let (real, own) = (std::mem::replace(&mut settings["cniBinDir"], json!(folder)), folder.display());
    fs::write(file, settings.to_string())?;
    let script = format!(
        "#!/bin/sh\nhang() {{ while [ $CNI_COMMAND = $1 -a -e {own}/$1 ]; do sleep $2 & wait; done; }}\n\
         export CNI_PATH={real}; hang DEL 2; $CNI_PATH/bridge || exit; hang ADD 3600\n"
    );
    fs::write(folder.join("bridge"), script)?;
    fs::set_permissions(folder.join("bridge"), Permissions::from_mode(0o755))?;
    node.program.start().await?;
    node.ready().await?;
    Ok((node, folder))
}

/// The child in which the plugin hangs for this pod.
async fn hanging_child(pod: &Pod) -> Result<Pid> {
    let find = async || {
        let sleeping = leftovers::processes_with("comm", "sleep");
        let mut all = leftovers::processes_with("environ", &format!("CNI_CONTAINERID={}", pod.uid())).into_iter();
        all.find(|pid| sleeping.contains(pid)).context("none yet")
    };
    until("the plugin to hang", find, |_| true).await
}

async fn a_hung_add_ends_with_its_pod_or_node() -> Result<()> {
    let (node, plugins) = node_with_hanging_plugin().await?;
    node.exclusive_case(async |c, control| {
        fs::write(plugins.join("ADD"), "")?;
        let (deleted, kept) =
            tokio::try_join!(c.start("deleted", self_contained(control)), c.start("kept", self_contained(control)))?;
        tokio::try_join!(hanging_child(&deleted), hanging_child(&kept))?;
        c.delete("pods/deleted").await?;
        c.gone("deleted").await?;
        node.cleared_of(&[deleted.uid()]).await?;

        hanging_child(&kept).await?;
        node.program.kill().await;
        let left = async || Ok(leftovers::processes_with("environ", kept.uid()));
        until("the plugin and its child to end", left, Vec::is_empty).await?;
        fs::remove_file(plugins.join("ADD"))?;
        node.program.start().await?;
        c.ready("kept").await.map(drop)
    })
    .await
}

async fn a_hung_del_is_repeated_after_its_pod_has_gone() -> Result<()> {
    let (node, plugins) = node_with_hanging_plugin().await?;
    node.exclusive_case(async |c, control| {
        let pod = control.start_controlled("p", "Never").await?;
        let address = node.addresses.join(pod["status"]["podIP"].as_str().context("no address")?);
        fs::write(plugins.join("DEL"), "")?;
        c.delete("pods/p").await?;
        c.gone("p").await?;
        until("the pod's folder to go", async || Ok(node.pod_folder(pod.uid()).exists()), |there| !there).await?;

        // The node's next process takes over, and itself fails at first.
        node.program.kill().await;
        node.program.start().await?;
        hanging_child(&pod).await?;
        assert!(address.exists());
        fs::remove_file(plugins.join("DEL"))?;
        node.cleared_of(&[pod.uid()]).await
    })
    .await
}

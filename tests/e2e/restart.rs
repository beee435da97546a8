//! Pods outlive the node's process, and the next process catches up on what it missed.

use std::fs;

use anyhow::{Result, ensure};
use futures::TryStreamExt;
use rustix::process::kill_process;
use serde_json::json;

use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    vec![
        test!(pods_are_adopted_after_sigterm),
        test!(pods_are_adopted_after_sigkill),
        test!(pods_are_adopted_after_an_upgrade),
        test!(an_end_meanwhile_keeps_its_exit_code),
        test!(a_deletion_meanwhile_is_finished),
        test!(a_deletion_that_was_cut_is_finished),
        test!(a_pod_force_deleted_meanwhile_is_reaped),
        test!(a_new_pod_of_the_same_name_is_another_pod),
        test!(a_killed_shim_is_a_loss_and_the_policy_applies),
        test!(a_reboot_is_a_loss_and_the_policy_applies),
        test!(a_second_process_on_a_root_folder_is_refused),
        test!(another_node_s_root_folder_is_refused),
        test!(another_cluster_s_root_folder_is_refused),
    ]
}

/// Runs a test on a node of its own.
async fn on_own_node(test: impl AsyncFnOnce(&Node, &Case, &Control) -> Result<()>) -> Result<()> {
    let node = shared().await?.node(Backend::Local).start().await?;
    node.exclusive_case(async |c, control| test(&node, c, control).await).await
}

/// Checks that a pod with a history comes through `stop` and a new start with no change that anyone could see.
async fn adoption(node: &Node, c: &Case, control: &Control<'_>, stop: impl AsyncFnOnce() -> Result<()>) -> Result<()> {
    control.start("p", control.spec(control.probed("readiness")).restarting("Always")).await?;
    control.say("p", "first attempt").await?;
    control.exit("p", 3).await?;
    let before = c.wait("p", |pod| pod.restarts("main") == 1 && pod.is_ready()).await?;
    let mut versions = c.watch("p").await?;

    stop().await?;
    control.say("p", "with no node").await?;
    node.program.start().await?;
    node.ready().await?;
    assert_eq!(c.logged("p", "main", "no node").await?, "started\nwith no node\n");
    assert_eq!(c.logs("p", &["--previous"]).await?, "started\nfirst attempt\n");
    assert_eq!(c.exec("p", "echo reached").await?, "reached\n");

    // The new process must write a status for this, and every status up to that one must be as before. A Service's
    // endpoints follow the condition `Ready`.
    c.patch("pods/p", json!({"spec": {"activeDeadlineSeconds": 3000}})).await?;
    while let Some(pod) = within("the new generation", versions.try_next()).await?? {
        assert!(pod.is_ready(), "{pod:?}");
        assert_eq!(pod.container("main"), before.container("main"));
        for field in ["podIP", "startTime"] {
            assert_eq!(pod["status"][field], before["status"][field]);
        }
        if pod["status"]["observedGeneration"] == 2 {
            control.set_probe_failing("p", true)?;
            c.wait("p", |pod| !pod.is_ready()).await?;
            assert_eq!(control.starts("p"), 2);
            return Ok(());
        }
    }
    anyhow::bail!("the watch ended early")
}

async fn pods_are_adopted_after_sigterm() -> Result<()> {
    on_own_node(async |node, c, control| {
        let stop = async || {
            let status = node.program.terminate().await;
            ensure!(status.success(), "the node ended with {status}");
            Ok(())
        };
        adoption(node, c, control, stop).await
    })
    .await
}

async fn pods_are_adopted_after_sigkill() -> Result<()> {
    on_own_node(async |node, c, control| {
        let stop = async || {
            node.program.kill().await;
            Ok(())
        };
        adoption(node, c, control, stop).await
    })
    .await
}

/// As a package manager does it: the program's file is replaced while the old process runs, which then is restarted.
async fn pods_are_adopted_after_an_upgrade() -> Result<()> {
    let installed = scratch("bin").join("outrigger");
    // Not copied by this process, whose other threads' children would inherit the open file and keep it busy.
    let install = async || output("install", &[*BINARY, &installed.to_string_lossy()]).await;
    install().await?;
    let node = shared().await?.node(Backend::Local).program(&installed).start().await?;
    node.exclusive_case(async |c, control| {
        let upgrade = async || {
            install().await?;
            assert_eq!(c.output("between", c.spec([c.sh("echo ran")])).await?, ["ran"]);
            node.program.terminate().await;
            Ok(())
        };
        adoption(&node, c, control, upgrade).await
    })
    .await
}

async fn an_end_meanwhile_keeps_its_exit_code() -> Result<()> {
    on_own_node(async |node, c, control| {
        let (once, again) =
            tokio::try_join!(control.start_controlled("once", "Never"), control.start_controlled("again", "Always"))?;
        node.program.kill().await;
        control.say("once", "last words").await?;
        tokio::try_join!(control.exit("once", 42), control.exit("again", 43))?;
        tokio::try_join!(leftovers::stopped(once.uid()), leftovers::stopped(again.uid()))?;
        node.program.start().await?;

        let once = c.ended("once").await?;
        assert_eq!((once.phase(), &once.end("main")["exitCode"]), ("Failed", &json!(42)));
        assert_eq!(c.log("once", "main").await?, "started\nlast words\n");
        let again = c.wait("again", |pod| pod.restarts("main") == 1 && pod.is_ready()).await?;
        assert_eq!(again.container("main")["lastState"]["terminated"]["exitCode"], 43);

        control.started("again", 2).await?;

        // A finished pod never runs again.
        node.program.start().await?;
        assert_eq!(c.output("later", c.spec([c.sh("echo ran")])).await?, ["ran"]);
        assert_eq!(c.pod("once").await?.container("main"), once.container("main"));
        assert_eq!((control.starts("once"), control.starts("again")), (1, 2));
        Ok(())
    })
    .await
}

async fn a_deletion_meanwhile_is_finished() -> Result<()> {
    on_own_node(async |node, c, control| {
        let pod = control.start("p", control.spec(control.controlled()).restarting("Always").grace(600)).await?;
        c.patch("pods/p", json!({"metadata": {"finalizers": ["example.com/hold"]}})).await?;
        node.program.kill().await;
        c.delete("pods/p").await?;
        node.program.start().await?;
        let last = c.wait("p", |pod| pod["metadata"]["deletionGracePeriodSeconds"] == 0).await?;
        assert_eq!((last.phase(), &last.end("main")["exitCode"]), ("Failed", &json!(5)), "it was not asked to stop");
        assert_eq!(control.starts("p"), 1);
        node.cleared_of(&[pod.uid()]).await
    })
    .await
}

/// The API server deletes a pod in two writes, and runs admission before each. A policy that refuses the second leaves what
/// a request leaves that is cut between them.
async fn a_deletion_that_was_cut_is_finished() -> Result<()> {
    const ADMISSION: &str = "/apis/admissionregistration.k8s.io/v1";
    let node = shared().await?.node(Backend::Mock).start().await?;
    node.case(async |c| {
        for name in ["while-down", "while-up"] {
            c.start_with(name, json!({"annotations": {"mock.outrigger/run-for": "10ms"}}), c.spec([c.sh("true")]))
                .await?;
            c.ended(name).await?;
        }
        let name = &c.namespace;
        let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["DELETE"], "resources": ["pods"]});
        let only_here = json!({"matchLabels": {"kubernetes.io/metadata.name": name}});
        let is_first_write = "!request.dryRun && oldObject.metadata.?deletionGracePeriodSeconds.orValue(1) != 0";
        let policy = json!({
            "matchConstraints": {"resourceRules": [rule], "namespaceSelector": only_here},
            "validations": [{"expression": is_first_write, "message": "cut"}],
        });
        let binding = json!({"policyName": name, "validationActions": ["Deny"]});
        let parts = [("validatingadmissionpolicies", policy), ("validatingadmissionpolicybindings", binding)];
        for (resource, spec) in &parts {
            c.post(&format!("{ADMISSION}/{resource}"), json!({"metadata": {"name": name}, "spec": spec})).await?;
        }
        let trial = async || Ok(c.delete("pods/while-up?dryRun=All").await.is_err());
        until("the policy to take effect", trial, |is_refused| *is_refused).await?;
        let cut = async |pod: &str| {
            ensure!(c.delete(&format!("pods/{pod}")).await.is_err(), "the deletion of {pod} was not cut");
            assert_eq!(c.pod(pod).await?["metadata"]["deletionGracePeriodSeconds"], 0);
            Ok(())
        };

        node.program.kill().await;
        cut("while-down").await?;
        node.program.start().await?;
        c.start_ready("by-the-node", c.spec([c.sh(IDLE)])).await?;
        cut("while-up").await?;
        c.delete("pods/by-the-node").await?;
        c.wait("by-the-node", |pod| pod["metadata"]["deletionGracePeriodSeconds"] == 0).await?;

        for (resource, _) in &parts {
            c.delete(&format!("{ADMISSION}/{resource}/{name}")).await?;
        }
        until("all three pods to go", async || c.pods().await, Vec::is_empty).await.map(drop)
    })
    .await
}

async fn a_pod_force_deleted_meanwhile_is_reaped() -> Result<()> {
    on_own_node(async |node, c, control| {
        let (gone, kept) =
            tokio::try_join!(control.start_controlled("gone", "Always"), control.start_controlled("kept", "Always"))?;
        node.program.kill().await;
        c.delete("pods/gone?gracePeriodSeconds=0").await?;
        control.say("gone", "still running").await?;
        node.program.start().await?;
        node.cleared_of(&[gone.uid()]).await?;
        control.say("kept", "untouched").await?;
        assert_eq!(c.pod("kept").await?.container("main"), kept.container("main"));
        assert_eq!((control.starts("gone"), control.starts("kept")), (1, 1));
        Ok(())
    })
    .await
}

async fn a_new_pod_of_the_same_name_is_another_pod() -> Result<()> {
    on_own_node(async |node, c, control| {
        let old = control.start_controlled("p", "Always").await?;
        node.program.kill().await;
        c.delete("pods/p?gracePeriodSeconds=0").await?;
        c.start("p", c.spec([c.sh(&format!("echo new; {IDLE}"))])).await?;
        node.program.start().await?;
        node.cleared_of(&[old.uid()]).await?;
        let new = c.ready("p").await?;
        assert_eq!((new.restarts("main"), c.logged("p", "main", "new").await?.as_str()), (0, "new\n"));
        Ok(())
    })
    .await
}

/// Starts a pod that never restarts and one that always does, has `lose` destroy them, and checks what follows.
async fn loss(c: &Case, control: &Control<'_>, lose: impl AsyncFnOnce([&str; 2]) -> Result<()>) -> Result<()> {
    let prepare = control.container("echo >> /control/init.starts").named("init");
    let again = control.start("again", control.spec(control.controlled()).restarting("Always").after([prepare]));
    let (once, again) = tokio::try_join!(control.start_controlled("once", "Never"), again)?;
    let old_processes = leftovers::processes(again.uid());
    lose([once.uid(), again.uid()]).await?;

    let ended = c.ended("once").await?;
    let restarted = c.wait("again", |pod| pod.restarts("main") == 1 && pod.is_ready()).await?;
    for end in [ended.end("main"), &restarted.container("main")["lastState"]["terminated"]] {
        assert_eq!((&end["reason"], &end["exitCode"]), (&json!("ContainerStatusUnknown"), &json!(137)));
    }
    assert_eq!(ended.phase(), "Failed");
    assert_eq!(leftovers::processes(once.uid()), [], "the pod has ended, and its container runs on");
    let is_old = |pid| old_processes.contains(pid);
    assert!(!leftovers::processes(again.uid()).iter().any(is_old), "two attempts run at once");
    control.started("again", 2).await?;
    // As with a kubelet, a new sandbox is initialized anew.
    assert_eq!([control.starts("once"), control.starts("again"), control.starts("init")], [1, 2, 2]);
    Ok(())
}

async fn a_killed_shim_is_a_loss_and_the_policy_applies() -> Result<()> {
    on_own_node(async |node, c, control| {
        loss(c, control, async |uids| uids.iter().try_for_each(|uid| node.kill_shim(uid))).await
    })
    .await
}

async fn a_reboot_is_a_loss_and_the_policy_applies() -> Result<()> {
    on_own_node(async |node, c, control| {
        let reboot = async |uids: [&str; 2]| {
            node.program.kill().await;
            for uid in uids {
                node.kill_shim(uid)?;
                for pid in leftovers::processes(uid) {
                    // It may have gone with the shim.
                    kill_process(pid, Signal::KILL).ok();
                }
                leftovers::stopped(uid).await?;
            }
            node.program.start().await
        };
        loss(c, control, reboot).await
    })
    .await
}

/// Checks that a node with the root folder of `owner` ends at once, giving `cause`, and harms no pod.
async fn refusal(owner: &Node, control: &Control<'_>, cluster: &Cluster, name: &str, cause: &str) -> Result<()> {
    let claim = fs::read(owner.root.join("owner.json"))?;
    let node =
        cluster.node(Backend::Local).name(name).flag(format!("--root-dir={}", owner.root.display())).spawn().await?;
    let status = within("the refusal", node.program.ended()).await?;
    let log = node.program.log();
    assert!(!status.success() && log.contains(cause), "{status}: {log}");
    assert_eq!(fs::read(owner.root.join("owner.json"))?, claim);
    control.say("p", "still running").await
}

async fn a_second_process_on_a_root_folder_is_refused() -> Result<()> {
    on_own_node(async |node, _, control| {
        control.start_controlled("p", "Never").await?;
        refusal(node, control, shared().await?, &node.name, "another process").await
    })
    .await
}

async fn another_node_s_root_folder_is_refused() -> Result<()> {
    on_own_node(async |node, _, control| {
        control.start_controlled("p", "Never").await?;
        node.program.kill().await;
        refusal(node, control, shared().await?, "other", &format!("belongs to node {}", node.name)).await
    })
    .await
}

async fn another_cluster_s_root_folder_is_refused() -> Result<()> {
    let other = Cluster::private(&[]).await?;
    on_own_node(async |node, _, control| {
        control.start_controlled("p", "Never").await?;
        node.program.kill().await;
        refusal(node, control, &other, &node.name, "another cluster").await
    })
    .await
}

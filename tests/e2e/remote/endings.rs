//! However a remote pod ends, home learns how, and it never runs again.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;

use super::tenant;
use crate::harness::*;

pub(super) fn tests() -> Vec<Test> {
    vec![test!(an_eviction_or_a_deadline_ends_the_pod), test!(a_restart_repeats_and_deletes_nothing)]
}

/// Ends with the code in a file, or with 5 on SIGTERM.
const SCRIPT: &str = "trap 'exit 5' TERM; echo up; until [ -s /tmp/code ]; do sleep 0.2; done; exit $(cat /tmp/code)";

/// Returns the name of the remote pod.
async fn start(c: &Case, name: &str, policy: &str) -> Result<String> {
    let pod = c.start_ready(name, c.spec([c.sh(SCRIPT)]).restarting(policy)).await?;
    c.logged(name, "main", "up").await.map(|_| Tenant::name_of(&pod))
}

fn summary(pod: &Pod) -> String {
    let reason = pod["status"]["reason"].as_str().unwrap_or("-");
    let is_disrupted = pod.conditions().contains_key("DisruptionTarget");
    format!("{} {reason} {} {is_disrupted}", pod.phase(), pod.end("main")["exitCode"])
}

async fn an_eviction_or_a_deadline_ends_the_pod() -> Result<()> {
    let tenant = tenant().await?;
    let (node, far) = (tenant.node(shared().await?).start().await?, &tenant.far);
    node.case(async |c| {
        let (evicted, deleted, _) =
            tokio::try_join!(start(c, "evicted", "Always"), start(c, "deleted", "Always"), start(c, "late", "Always"))?;
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": evicted}});
        far.post(&format!("pods/{evicted}/eviction"), eviction).await?;
        far.delete(&format!("pods/{deleted}")).await?;
        c.patch("pods/late", json!({"spec": {"activeDeadlineSeconds": 1}})).await?;
        assert_eq!(summary(&c.ended("evicted").await?), "Failed EvictionByEvictionAPI 5 true");
        assert_eq!(summary(&c.ended("deleted").await?), "Failed RemotePodDeleted 5 true");
        assert_eq!(summary(&c.ended("late").await?), "Failed DeadlineExceeded 5 false");
        assert_eq!(c.log("late", "main").await?, "up\n");
        // A drain there waits for this.
        tokio::try_join!(far.gone(&evicted), far.gone(&deleted)).map(drop)
    })
    .await?;
    tenant.emptied().await
}

/// liqo's reports 1804 and 3096, in which finished pods run again, and 2748, in which a restart deletes running ones.
async fn a_restart_repeats_and_deletes_nothing() -> Result<()> {
    let tenant = tenant().await?;
    let (node, far) = (tenant.node(shared().await?).start().await?, &tenant.far);
    node.case(async |c| {
        let names = ["runs", "known", "unseen", "stopped", "forced", "orphan"];
        let remote = futures::future::try_join_all(names.map(|name| start(c, name, "Never"))).await?;
        let [runs, known, unseen, stopped, forced, orphan] = &remote[..] else { unreachable!() };
        let exit = async |name: &str, code: u8| {
            // The container's end may end the command too.
            far.kubectl(&["exec", name, "--", "sh", "-c", &format!("echo {code} > /tmp/code")]).await?;
            far.ended(name).await
        };
        let running = far.pod(runs).await?;
        exit(known, 0).await?;
        c.ended("known").await?;
        node.program.kill().await;

        far.delete(&format!("pods/{stopped}")).await?;
        let is_released = |pod: &Pod| pod["metadata"]["deletionGracePeriodSeconds"] == 0;
        let has_generations = far.wait(stopped, is_released).await?["status"]["observedGeneration"].is_number();
        // Times are in seconds, and a deletion in that of the end counts as its cause.
        let end: outrigger::contract::Timestamp =
            serde_json::from_value(exit(unseen, 0).await?.end("main")["finishedAt"].clone())?;
        let now = async || Ok(outrigger::contract::Timestamp::now());
        until("the next second", now, |now| *now > end + Duration::from_secs(1)).await?;
        for name in [known, unseen] {
            far.delete(&format!("pods/{name}")).await?;
        }
        // Longer than the other node may put off a write.
        far.stays(unseen, Duration::from_secs(3), |pod| pod["status"]["observedGeneration"] != 2).await?;
        far.patch(&format!("pods/{forced}"), json!({"metadata": {"finalizers": null}})).await?;
        far.delete(&format!("pods/{forced}?gracePeriodSeconds=0")).await?;
        c.delete("pods/orphan?gracePeriodSeconds=0").await?;
        node.program.start().await?;

        assert_eq!(summary(&c.ended("unseen").await?), "Succeeded - 0 false");
        assert_eq!(summary(&c.ended("forced").await?), "Failed RemotePodDeleted 137 true");
        let pod = c.ended("stopped").await?;
        assert!(summary(&pod) == "Failed RemotePodDeleted 5 true" || !has_generations, "{pod:?}");
        far.gone(orphan).await?;
        let only_its_own = [format!("pods/{runs}"), format!("secrets/{runs}")];
        until("all else to go", async || tenant.objects().await, |left| *left == only_its_own).await?;
        assert_eq!(far.pod(runs).await?["metadata"]["uid"], running["metadata"]["uid"]);
        exit(runs, 7).await?;
        assert_eq!(summary(&c.ended("runs").await?), "Failed - 7 false");
        assert_eq!(summary(&c.pod("known").await?), "Succeeded - 0 false");
        assert_eq!(far.pods().await?.len(), 1);
        Ok(())
    })
    .await?;
    tenant.emptied().await
}

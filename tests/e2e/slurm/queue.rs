//! Waiting in Slurm's queue, and the ways in which Slurm ends a job.

use std::time::Instant;

use futures::{StreamExt, TryStreamExt};

use super::*;
use crate::harness::hpc::POLL_SECONDS;

pub(super) fn tests() -> Vec<Test> {
    vec![
        test!(a_pod_waits_or_is_refused_as_its_job_is),
        test!(each_end_has_its_reason),
        test!(one_squeue_serves_500_pods),
    ]
}

async fn a_pod_waits_or_is_refused_as_its_job_is() -> Result<()> {
    let site = Site::start().await?;
    let node = site.node().await?.start().await?;
    on(&site, &node, async |c| {
        c.start_with("refused", in_partition("absent"), c.spec([c.sh("true")])).await?;
        let status = c.ended("refused").await?["status"].clone();
        assert!(
            status["reason"] == "SlurmRefused" && status["message"].to_string().contains("invalid partition"),
            "{status}"
        );

        // What a site with accounting says at its limit.
        site.before_sbatch("echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1")?;
        c.create("configmaps", "m", json!({"data": {"key": "old"}})).await?;
        let spec = c.spec([c.sh("cat /v/key").mounting()]).volume(json!({"configMap": {"name": "m"}}));
        c.start_with("p", in_partition("closed"), spec).await?;
        c.wait("p", |pod| message(pod).contains("QOSMaxSubmitJobPerUserLimit")).await?;
        site.before_sbatch("")?;
        let pod = c.wait("p", |pod| message(pod).contains("PartitionDown")).await?;
        let expected =
            format!("Slurm job {} is PENDING, reason: PartitionDown, expected start: ", jobs(&site, &pod, "%i").await?);
        assert!(message(&pod).starts_with(&expected), "{pod:?}");
        assert_eq!((pod.phase(), pod.waiting("main")), ("Pending", "ContainerCreating"));

        let overdue = c.spec([c.sh("true")]).with(json!({"activeDeadlineSeconds": 3}));
        c.start_with("overdue", in_partition("closed"), overdue).await?;
        c.start_with("deleted", in_partition("closed"), c.spec([c.sh("true")]).grace(3600)).await?;
        let deleted = c.wait("deleted", |pod| message(pod).contains("PENDING")).await?;
        c.delete("pods/deleted").await?;
        c.gone("deleted").await?;
        assert_eq!(jobs(&site, &deleted, "%T").await?, "CANCELLED");
        assert_eq!(c.ended("overdue").await?["status"]["reason"], "DeadlineExceeded");

        // The job needs no node to start, and has the inputs as they were last.
        let order = pod_folder(&site, &pod)?.join("order.json");
        c.patch("configmaps/m", json!({"data": {"key": "new"}})).await?;
        let inputs = async || Ok(serde_json::from_slice::<Value>(&fs::read(&order)?)?["inputs"].to_string());
        until("the new value", inputs, |inputs| inputs.contains(&json!(b"new").to_string())).await?;
        node.program.kill().await;
        site.slurm("scontrol", &["update", "PartitionName=closed", "State=UP"]).await?;
        until("the job's end", async || jobs(&site, &pod, "%T").await, |state| state == "COMPLETED").await?;
        node.program.start().await?;
        assert_eq!(c.ended("p").await?.phase(), "Succeeded");
        assert_eq!(c.log("p", "main").await?, "new");
        Ok(())
    })
    .await
}

async fn each_end_has_its_reason() -> Result<()> {
    let site = Site::start().await?;
    let node = site.node().await?.start().await?;
    on(&site, &node, async |c| {
        // These containers end well when they are signalled, which must not pass for success.
        let running = async |name: &str, policy: &str| {
            let pod = c
                .start_ready(name, c.spec([c.sh("trap 'exit 0' TERM; echo up; sleep 3600 & wait")]).restarting(policy))
                .await?;
            c.logged(name, "main", "up").await?;
            let job = jobs(&site, &pod, "%i %N").await?;
            job.split_once(' ').map(|(id, host)| (id.to_owned(), host.to_owned())).context("no job")
        };
        let fails = async |name: &str, reason: &str| {
            let pod = c.ended(name).await?;
            assert_eq!((pod.phase(), &pod["status"]["reason"]), ("Failed", &json!(reason)), "{pod:?}");
            assert_eq!(c.log(name, "main").await?, "up\n");
            anyhow::Ok(())
        };
        let ((late, _), (cancelled, _)) = tokio::try_join!(running("late", "Never"), running("cancelled", "Always"))?;
        site.slurm("scancel", &[&cancelled]).await?;
        site.slurm("scontrol", &["update", &format!("JobId={late}"), "EndTime=now+10seconds"]).await?;
        tokio::try_join!(fails("cancelled", "SlurmCancelled"), fails("late", "SlurmTimeLimit"))?;

        let (_, host) = running("preempted", "Never").await?;
        site.slurm("sbatch", &["-p", "urgent", "-w", &host, "-c", "8", "-o", "/dev/null", "--wrap", "true"]).await?;
        fails("preempted", "SlurmPreempted").await?;

        let (_, host) = running("stranded", "Never").await?;
        site.slurm("scontrol", &["update", &format!("NodeName={host}"), "State=DOWN", "Reason=test"]).await?;
        fails("stranded", "SlurmNodeFailure").await
    })
    .await
}

async fn one_squeue_serves_500_pods() -> Result<()> {
    const PODS: u64 = 500;
    const RUNNING: u64 = 3;
    let site = Site::start().await?;
    let node = site.node().await?.setting("submissionsPerSecond", json!(1000)).flag("--events=warning").start().await?;
    assert_eq!(site.calls("squeue"), 0, "an idle node leaves Slurm alone");
    let began = Instant::now();
    on(&site, &node, async |c| {
        let spec = c.spec([c.sh(IDLE)]).with(json!({"nodeName": node.name, "automountServiceAccountToken": false}));
        let start = async |number: u64| {
            let partition = in_partition(if number < RUNNING { "main" } else { "closed" });
            c.start_with(&format!("p{number}"), partition, spec.clone()).await.map(drop)
        };
        futures::stream::iter(0..PODS).map(start).buffer_unordered(8).try_collect::<()>().await?;
        for step in (50..=PODS).step_by(50) {
            until("more submissions", async || Ok(site.calls("sbatch")), |calls| *calls >= step).await?;
        }
        let placed = |pod: &&Pod| pod.is_ready() || message(pod).contains("PENDING");
        until("all pods", async || Ok(c.pods().await?.iter().filter(placed).count() as u64), |count| *count == PODS)
            .await?;
        let (calls, periods) = (site.calls("squeue"), began.elapsed().as_secs_f64() / POLL_SECONDS);
        eprintln!("{PODS} pods: {calls} calls of squeue in {periods:.0} periods");
        assert!((1.0..=periods + 1.0).contains(&(calls as f64)), "{calls} calls in {periods} periods");
        assert_eq!(site.calls("sbatch"), PODS);

        // One call for all of them can outlast the API server's own time limit.
        let delete = async |number: u64| c.delete(&format!("pods/p{number}")).await;
        futures::stream::iter(0..PODS).map(delete).buffer_unordered(8).try_collect::<()>().await?;
        for left in (0..PODS as usize).step_by(50).rev() {
            until("fewer pods", async || Ok(site.pod_folders().len()), |count| *count <= left).await?;
        }
        Ok(())
    })
    .await
}

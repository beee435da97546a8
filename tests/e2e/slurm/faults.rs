//! Crashes and outages lose no job, and run no pod twice.

use rustix::process::kill_process;

use super::*;

pub(super) fn tests() -> Vec<Test> {
    vec![test!(no_fault_loses_a_job_or_runs_one_twice), test!(an_agent_that_cannot_run_there_is_named_at_start)]
}

/// A pod that notes its run in the site's folder, and ends when `end` appears there.
fn counted(site: &Site, c: &Case, name: &str) -> Value {
    with_data(site, c, &format!("echo run >> /v/{name}; until [ -e /v/end ]; do sleep 0.5; done"))
}

async fn no_fault_loses_a_job_or_runs_one_twice() -> Result<()> {
    let site = Site::start().await?;
    let node = site.node().await?.start().await?;
    on(&site, &node, async |c| {
        // Slurm has the job, and neither the node nor the pod's folder will hear its id.
        let unanswered = async |name: &str| {
            site.before_sbatch(r#""$real" "$@" >/dev/null; exec sleep 50"#)?;
            let pod = c.start_with(name, in_partition("closed"), counted(&site, c, name)).await?;
            until("the job", async || jobs(&site, &pod, "%i").await, |id| !id.is_empty()).await?;
            site.before_sbatch("")
        };
        let queued = |pod: &Pod| message(pod).contains("PENDING");

        unanswered("killed").await?;
        node.program.kill().await;
        node.program.start().await?;
        c.wait("killed", queued).await?;

        c.start_ready("running", counted(&site, c, "running")).await?;
        unanswered("dropped").await?;
        kill_process(node.child("ssh")?, Signal::KILL)?;
        c.wait("dropped", queued).await?;

        site.controller.terminate().await;
        c.start("meanwhile", counted(&site, c, "meanwhile")).await?;
        c.wait("meanwhile", |pod| message(pod).contains("Unable to contact")).await?;
        site.controller.start().await?;
        c.ready("meanwhile").await?;

        // As if a submission that was given up on had got through after all. The answer comes once both jobs run,
        // or the node would cancel the one that is still queued.
        site.before_sbatch(
            r#"script=$(cat); echo "$script" | "$real" "$@" >/dev/null; id=$(echo "$script" | "$real" "$@")
            while [ -n "$("$site/bin/squeue.real" -h -p main -t PD)" ]; do sleep 0.1; done; echo "$id"; exit"#,
        )?;
        let twice = c.start_ready("twice", counted(&site, c, "twice")).await?;
        site.before_sbatch("")?;
        until("one of two jobs to end", async || jobs(&site, &twice, "%T").await, |all| all.contains("COMPLETED"))
            .await?;

        let purged = c.start_ready("purged", counted(&site, c, "purged")).await?;
        fs::rename(pod_folder(&site, &purged)?, site.disk.path.join("purged"))?;
        assert_eq!(c.ended("purged").await?["status"]["reason"], "SlurmJobLost");
        assert_eq!(jobs(&site, &purged, "%i").await?.lines().count(), 1);

        site.slurm("scontrol", &["update", "PartitionName=closed", "State=UP"]).await?;
        assert_eq!(c.exec("running", "echo still here").await?, "still here\n");
        fs::write(site.path("home/data/end"), "")?;
        for (name, submitted) in [("killed", 1), ("running", 1), ("dropped", 1), ("meanwhile", 1), ("twice", 2)] {
            let pod = c.ended(name).await?;
            assert_eq!((pod.phase(), pod.restarts("main")), ("Succeeded", 0), "{pod:?}");
            assert_eq!(fs::read_to_string(site.path("home/data").join(name))?, "run\n", "{name}");
            assert_eq!(jobs(&site, &pod, "%i").await?.lines().count(), submitted, "{name}");
        }
        Ok(())
    })
    .await
}

async fn an_agent_that_cannot_run_there_is_named_at_start() -> Result<()> {
    let (site, program) = (Site::start().await?, fs::read("/bin/true")?);
    let (mut foreign, mut newer) = (program.clone(), program);
    // The ELF header's machine, and a version of glibc that the program needs.
    foreign[18] = 243;
    let version = newer.windows(8).position(|bytes| bytes == b"GLIBC_2.").context("no glibc")?;
    newer[version + 6] = b'9';
    for (name, bytes, named) in [("foreign", foreign, "is for riscv64"), ("newer", newer, "GLIBC_9.")] {
        fs::write(site.path(name), bytes)?;
        let node = site.node().await?.setting("agentBinary", json!(site.path(name))).spawn().await?;
        assert!(!within("the node's end", node.program.ended()).await?.success());
        let log = node.program.log();
        assert!(log.lines().last().is_some_and(|last| last.contains(named) && last.contains("agentBinary")), "{log}");
    }
    Ok(())
}

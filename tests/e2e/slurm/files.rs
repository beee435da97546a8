//! A work folder that is purged, unwritable or full repeats no pod, keeps no job and loses no exit code.

use std::os::unix::fs::PermissionsExt;

use super::*;

pub(super) fn tests() -> Vec<Test> {
    vec![
        test!(a_pod_whose_files_are_deleted_never_runs_again),
        test!(an_unwritable_folder_keeps_no_job_and_loses_no_exit_code),
    ]
}

/// A pod that notes its run and its SIGTERM in the site's folder, and exits with 7 when `end` appears there.
fn noting(site: &Site, c: &Case, name: &str) -> Value {
    let script = format!(
        "trap 'echo stop >> /v/{name}; exit 0' TERM; echo run >> /v/{name}; \
        until [ -e /v/end ]; do sleep 0.5; done; echo end >> /v/{name}; exit 7"
    );
    with_data(site, c, &script)
}

fn notes(site: &Site, name: &str) -> String {
    fs::read_to_string(site.path("home/data").join(name)).unwrap_or_default()
}

async fn noted(site: &Site, name: &str, text: &str) -> Result<()> {
    until(&format!("{name} to note {text:?}"), async || Ok(notes(site, name)), |all| all == text).await.map(drop)
}

async fn start_queued(site: &Site, c: &Case, name: &str) -> Result<Pod> {
    c.start_with(name, in_partition("closed"), noting(site, c, name)).await?;
    c.wait(name, |pod| message(pod).contains("PENDING")).await
}

async fn job_ended(site: &Site, pod: &Pod) -> Result<()> {
    let name = format!("outrigger-{}", pod.uid());
    let live = async || site.slurm("squeue", &["-h", "-n", &name]).await;
    until(&format!("the job of {} to end", pod.name()), live, String::is_empty).await.map(drop)
}

async fn a_pod_whose_files_are_deleted_never_runs_again() -> Result<()> {
    let site = Site::start().await?;
    let node = site.node().await?.start().await?;
    on(&site, &node, async |c| {
        let (whole, ended, part, queued) = tokio::try_join!(
            start_queued(&site, c, "whole"),
            start_queued(&site, c, "ended"),
            start_queued(&site, c, "part"),
            start_queued(&site, c, "queued"),
        )?;
        fs::rename(pod_folder(&site, &queued)?, site.disk.path.join("purged-while-queued"))?;
        assert_eq!(c.ended("queued").await?["status"]["reason"], "SlurmJobLost");
        assert_eq!(jobs(&site, &queued, "%T").await?, "CANCELLED");

        node.program.kill().await;
        site.slurm("scontrol", &["update", "PartitionName=closed", "State=UP"]).await?;
        for name in ["whole", "ended", "part"] {
            noted(&site, name, "run\n").await?;
        }
        fs::rename(pod_folder(&site, &whole)?, site.disk.path.join("purged"))?;
        job_ended(&site, &whole).await?;
        fs::write(site.path("home/data/end"), "")?;
        tokio::try_join!(job_ended(&site, &ended), job_ended(&site, &part))?;
        fs::remove_dir_all(pod_folder(&site, &ended)?)?;
        for name in ["claim", "status.json", "submission.json"] {
            fs::remove_file(pod_folder(&site, &part)?.join(name))?;
        }

        node.program.start().await?;
        for pod in [whole, ended, part] {
            let (name, status) = (pod.name(), c.ended(pod.name()).await?["status"].clone());
            assert_eq!(notes(&site, name).matches("run").count(), 1, "{name}");
            assert_eq!(jobs(&site, &pod, "%i").await?.lines().count(), 1, "{name}");
            assert_eq!(status["reason"], "SlurmJobLost", "{name}");
        }
        Ok(())
    })
    .await?;
    until("the scratch folders to go", async || Ok(site.job_scratch()), Vec::is_empty).await.map(drop)
}

async fn an_unwritable_folder_keeps_no_job_and_loses_no_exit_code() -> Result<()> {
    let site = Site::start().await?;
    let node = site.node().await?.start().await?;
    on(&site, &node, async |c| {
        let (queued, running, _) = tokio::try_join!(
            start_queued(&site, c, "queued"),
            c.start_ready("running", noting(&site, c, "running").grace(3600)),
            c.start_ready("full", noting(&site, c, "full")),
        )?;
        noted(&site, "running", "run\n").await?;
        for pod in [&queued, &running] {
            fs::set_permissions(pod_folder(&site, pod)?, fs::Permissions::from_mode(0o500))?;
            c.delete(&format!("pods/{}", pod.name())).await?;
        }
        noted(&site, "running", "run\nstop\n").await?;
        c.delete("pods/running?gracePeriodSeconds=1").await?;
        tokio::try_join!(job_ended(&site, &queued), job_ended(&site, &running), c.gone("queued"), c.gone("running"))?;
        until("their folders to go", async || Ok(site.pod_folders().len()), |count| *count == 1).await?;

        site.disk.fill()?;
        fs::write(site.path("home/data/end"), "")?;
        noted(&site, "full", "run\nend\n").await?;
        c.start("new", noting(&site, c, "new")).await?;
        c.wait("new", |pod| message(pod).contains("No space left")).await?;
        site.disk.free()?;
        for name in ["full", "new"] {
            assert_eq!(c.ended(name).await?.end("main")["exitCode"], 7, "{name}");
            assert_eq!(notes(&site, name), "run\nend\n", "{name}");
        }
        Ok(())
    })
    .await?;
    until("the scratch folders to go", async || Ok(site.job_scratch()), Vec::is_empty).await.map(drop)
}

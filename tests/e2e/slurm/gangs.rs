//! Pods that share one allocation of both compute nodes.

use rustix::process::kill_process;

use super::*;
use crate::harness::leftovers::processes_with;

pub(super) fn tests() -> Vec<Test> {
    let on = |runtime| {
        let name = format!("slurm::gangs::members_meet_by_name_and_as_mpi_ranks_on_{runtime}");
        Test::new(name, async move || members_meet(runtime).await)
    };
    vec![
        on("local"),
        on("apptainer"),
        test!(a_gang_waits_until_it_is_whole_and_is_submitted_once),
        test!(the_loss_of_a_member_or_of_the_allocation_ends_all),
        test!(a_job_retries_with_the_pods_that_have_not_succeeded),
    ]
}

/// An example's Job for the case's node, with `container` merged into its own.
async fn start_example(c: &Case, text: &str, container: Value) -> Result<()> {
    let mut job: Value = serde_saphyr::from_str(text)?;
    let spec = &mut job["spec"]["template"]["spec"];
    spec["nodeSelector"] = c.spec([])["nodeSelector"].take();
    spec["containers"][0] = spec["containers"][0].take().with(container);
    c.create("jobs", job["metadata"]["name"].clone().as_str().unwrap(), job).await.map(drop)
}

/// The pods of a Job that has completed, in the order of their indexes.
async fn completed(c: &Case, job: &str) -> Result<Vec<Pod>> {
    let own = async || Ok(Vec::from_iter(c.pods().await?.into_iter().filter(|pod| pod.name().starts_with(job))));
    until("the Job's pods", own, |pods| pods.iter().filter(|pod| pod.phase() == "Succeeded").count() == 2).await
}

async fn members_meet(runtime: &str) -> Result<()> {
    let (site, image) = tokio::try_join!(Site::start(), mpi_image())?;
    let node = site.node().await?.setting("runtime", json!(runtime)).start().await?;
    on(&site, &node, async |c| {
        let port = free_port();
        let script = format!(
            r#"grep -qw train-1.train.{}.svc.cluster.local /etc/hosts || exit 1
            if [ $RANK = 0 ]; then nc -l -p {port} -e echo hello from $SLURMD_NODENAME; echo $SLURMD_NODENAME
            else until nc $MASTER_ADDR {port} 2>/dev/null </dev/null | grep hello; do sleep 0.2; done; fi"#,
            c.namespace
        );
        let container = json!({"image": c.image("busybox:1"), "command": ["sh", "-c", script]});
        start_example(c, include_str!("../../../examples/slurm/pytorch.yaml"), container).await?;
        let pods = completed(c, "train").await?;
        assert_eq!(
            [c.log(pods[0].name(), "main").await?, c.log(pods[1].name(), "main").await?],
            ["n1\n", "hello from n1\n"]
        );
        let job = site.slurm("squeue", &["-h", "-t", "all", "-o", "%i %D %k"]).await?;
        assert_eq!(job, format!("1 2 {}/train", c.namespace));
        assert_eq!(pods[1]["status"]["message"], "Slurm job 1 on n2");

        start_example(c, include_str!("../../../examples/slurm/mpi.yaml"), json!({"image": image})).await?;
        for (pod, ranks) in completed(c, "all-reduce").await?.iter().zip([[0, 1], [2, 3]]) {
            let log = c.log(pod.name(), "main").await?;
            assert!(ranks.iter().all(|rank| log.contains(&format!("rank {rank} of 4 has the sum 10\n"))), "{log}");
        }
        Ok(())
    })
    .await?;
    until("the scratch folders to go", async || Ok(site.job_scratch()), Vec::is_empty).await.map(drop)
}

/// A member of a gang of two, which notes its run in the site's folder.
async fn member(site: &Site, c: &Case, gang: &str, name: &str, partition: &str) -> Result<Pod> {
    let annotations =
        json!({"outrigger/gang-size": "2", "outrigger/gang-name": gang, "slurm.outrigger/partition": partition});
    let mut spec = with_data(
        site,
        c,
        &format!("trap 'exit 0' TERM; trap 'exit 3' USR1; echo run >>/v/{name}; echo up; sleep 3600 & wait"),
    );
    spec["containers"][0]["resources"] = json!({"limits": {"nvidia.com/gpu": "2"}});
    c.start_with(name, json!({"annotations": annotations}), spec).await
}

/// The state of every job that the gang has had.
async fn gang_jobs(site: &Site, c: &Case, gang: &str) -> Result<Vec<String>> {
    let (all, own) = (
        site.slurm("squeue", &["-h", "-t", "all", "-S", "i", "-o", "%k %T"]).await?,
        format!("{}/{gang} ", c.namespace),
    );
    Ok(all.lines().filter_map(|line| line.strip_prefix(&own)).map(String::from).collect())
}

async fn a_gang_waits_until_it_is_whole_and_is_submitted_once() -> Result<()> {
    let site = Site::start().await?;
    let node = site.node().await?.setting("sbatch", json!({"gpus": "auto"})).start().await?;
    on(&site, &node, async |c| {
        let is_alone = |pod: &Pod| message(pod).ends_with("gang g has 1 of 2 pods (a), and waits for 1 more");
        let is_queued = |pod: &Pod| message(pod).contains("PENDING");
        member(&site, c, "g", "a", "closed").await?;
        member(&site, c, "never", "lonely", "main").await?;
        c.wait("a", is_alone).await?;
        c.wait("lonely", |pod| message(pod).contains("waits for 1 more")).await?;
        assert_eq!(site.calls("sbatch"), 0);

        // The node dies before Slurm has the job, and then after Slurm has it and before the node hears so.
        site.before_sbatch("exec sleep 50")?;
        member(&site, c, "g", "b", "closed").await?;
        until("sbatch", async || Ok(site.calls("sbatch")), |calls| *calls == 1).await?;
        node.program.kill().await;
        site.before_sbatch(r#""$real" "$@" >/dev/null; exec sleep 50"#)?;
        node.program.start().await?;
        until("the job", async || gang_jobs(&site, c, "g").await, |jobs| !jobs.is_empty()).await?;
        node.program.kill().await;
        site.before_sbatch("")?;
        node.program.start().await?;
        tokio::try_join!(c.wait("a", is_queued), c.wait("b", is_queued))?;
        assert_eq!(gang_jobs(&site, c, "g").await?, ["PENDING"]);

        // A member that is deleted from the queue is replaced, and the other has lost nothing.
        c.delete("pods/b").await?;
        c.wait("a", is_alone).await?;
        member(&site, c, "g", "c", "closed").await?;
        tokio::try_join!(c.wait("a", is_queued), c.wait("c", is_queued))?;
        node.program.kill().await;
        site.slurm("scontrol", &["update", "PartitionName=closed", "State=UP"]).await?;
        until("both to run", async || entries(site.path("home/data")), |runs| runs.len() == 2).await?;
        node.program.start().await?;
        for (name, host) in [("a", "n1\n"), ("c", "n2\n")] {
            c.ready(name).await?;
            assert_eq!(c.exec(name, &format!("cat /v/{name}; echo $SLURMD_NODENAME")).await?, format!("run\n{host}"));
        }
        assert_eq!(gang_jobs(&site, c, "g").await?, ["CANCELLED", "RUNNING"]);
        assert!(gang_jobs(&site, c, "never").await?.is_empty() && c.pod("lonely").await?.phase() == "Pending");
        Ok(())
    })
    .await
}

async fn the_loss_of_a_member_or_of_the_allocation_ends_all() -> Result<()> {
    let site = Site::start().await?;
    let node = site.node().await?.start().await?;
    on(&site, &node, async |c| {
        let running = async |gang: &str| {
            let [first, second] = [0, 1].map(|index| format!("{gang}-{index}"));
            tokio::try_join!(member(&site, c, gang, &first, "main"), member(&site, c, gang, &second, "main"))?;
            tokio::try_join!(c.logged(&first, "main", "up"), c.logged(&second, "main", "up"))?;
            c.ready(&second).await
        };
        let fails = async |name: &str, reason: Value| {
            let pod = c.ended(name).await?;
            let is_disrupted = pod.conditions().contains_key("DisruptionTarget");
            let seen = (pod.phase(), &pod["status"]["reason"], is_disrupted);
            assert_eq!(seen, ("Failed", &reason, reason == "GangMemberLost"), "{pod:?}");
            anyhow::Ok(pod)
        };
        let lost = || json!("GangMemberLost");
        let kill = |mode: &str, pod: &Pod| {
            let in_mode = processes_with("cmdline", &format!("\0{mode}\0"));
            let own = processes_with("cmdline", pod.uid()).into_iter().filter(|pid| in_mode.contains(pid));
            let on_second = processes_with("environ", "SLURM_NODEID=1\0");
            let pid = own.into_iter().find(|pid| on_second.contains(pid)).context("no such process")?;
            anyhow::Ok(kill_process(pid, Signal::KILL)?)
        };

        running("fails").await?;
        // The command may end with its container.
        let _ = c.exec("fails-1", "kill -USR1 1").await;
        assert_eq!(fails("fails-1", Value::Null).await?.end("main")["exitCode"], 3);
        assert!(fails("fails-0", lost()).await?["status"]["message"].to_string().contains("pod fails-1"));

        running("deleted").await?;
        c.patch("pods/deleted-0", json!({"metadata": {"finalizers": ["example.com/keep"]}})).await?;
        c.delete("pods/deleted-0").await?;
        fails("deleted-0", json!("GangMemberDeleted")).await?;
        c.patch("pods/deleted-0", json!({"metadata": {"finalizers": null}})).await?;
        fails("deleted-1", lost()).await?;

        running("forced").await?;
        c.delete("pods/forced-0?gracePeriodSeconds=0").await?;
        fails("forced-1", lost()).await?;

        kill("slurm-agent", &running("agent").await?)?;
        tokio::try_join!(fails("agent-0", lost()), fails("agent-1", json!("SlurmJobFailed")))?;

        kill("slurm-member", &running("task").await?)?;
        tokio::try_join!(fails("task-0", json!("SlurmJobFailed")), fails("task-1", json!("SlurmJobFailed")))?;

        let id =
            running("cancelled").await?["status"]["message"].as_str().unwrap().split(' ').nth(2).unwrap().to_owned();
        site.slurm("scancel", &[&id]).await?;
        for name in ["cancelled-0", "cancelled-1"] {
            assert_eq!(fails(name, json!("SlurmCancelled")).await?.end("main")["exitCode"], 0, "it had time to stop");
        }
        Ok(())
    })
    .await?;
    until("the scratch folders to go", async || Ok(site.job_scratch()), Vec::is_empty).await.map(drop)
}

async fn a_job_retries_with_the_pods_that_have_not_succeeded() -> Result<()> {
    let site = Site::start().await?;
    let node = site.node().await?.start().await?;
    on(&site, &node, async |c| {
        // Index 1 fails at once in the first job, and in the second after index 0 has succeeded.
        let script = r#"echo $SLURM_JOB_ID >>/v/$RANK; trap 'exit 0' TERM
            case $RANK.$SLURM_JOB_ID in
            0.1) sleep 3600 & wait;;
            1.1) until [ -s /v/0 ]; do sleep 0.2; done; exit 1;;
            1.2) until [ -e /v/fail ]; do sleep 0.2; done; exit 1;;
            esac"#;
        let mut job: Value = serde_saphyr::from_str(include_str!("../../../examples/slurm/pytorch.yaml"))?;
        let template = &mut job["spec"]["template"];
        let env = template["spec"]["containers"][0]["env"].take();
        template["spec"] = with_data(&site, c, script);
        template["spec"]["containers"][0]["env"] = env;
        c.create("jobs", "train", job).await?;
        until("index 0", async || c.pods().await, |pods| pods.iter().any(|pod| pod.phase() == "Succeeded")).await?;
        fs::write(site.path("home/data/fail"), "")?;
        node.program.kill().await;
        node.program.start().await?;
        until("the Job", async || c.get("jobs/train").await, |job| job["status"]["succeeded"] == 2).await?;
        let runs = |index| fs::read_to_string(site.path("home/data").join(index));
        assert_eq!([runs("0")?, runs("1")?], ["1\n2\n", "1\n2\n3\n"]);
        assert_eq!(c.get("jobs/train").await?["status"]["failed"], 2);
        Ok(())
    })
    .await
}

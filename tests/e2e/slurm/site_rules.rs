//! A site with accounting, a limit on jobs, a submit filter, modules, and a login that needs a person.

use rustix::process::kill_process;

use super::*;
use crate::doctor::Findings;
use crate::harness::hpc::tool;

pub(super) fn tests() -> Vec<Test> {
    vec![
        test!(jobs_keep_to_the_sites_filter_and_limit),
        test!(doctor_rehearses_a_request_and_tries_a_compute_node),
        test!(a_refused_login_is_told_and_waits_for_a_person),
    ]
}

async fn jobs_keep_to_the_sites_filter_and_limit() -> Result<()> {
    let site = Site::start_with_rules().await?;
    let sized = |c: &Case, script| {
        c.spec([c
            .sh(script)
            .with(json!({"resources": {"limits": {"cpu": "2", "memory": "72Mi", "nvidia.com/gpu": "1"}}}))])
    };
    let node = site.node().await?.start().await?;
    on(&site, &node, async |c| {
        c.start("refused", sized(c, "true")).await?;
        let status = c.ended("refused").await?["status"].clone();
        assert!(
            status["reason"] == "SlurmRefused" && status["message"].to_string().contains("QOS standby"),
            "{status}"
        );
        Ok(())
    })
    .await?;

    fs::write(site.path("home/.profile"), "module() { export LOADED=$2; }; PATH=/usr/bin:/bin")?;
    let setup = "#SBATCH --time=7 -J ignored\nmodule load apptainer\necho $LOADED >~/data/loaded; command -v apptainer";
    let sbatch = json!({"mem-per-cpu": "auto", "gpus": "auto", "clusters": "test"});
    let node = site.node().await?.setting("sbatch", sbatch).setting("jobSetup", json!(setup));
    let node = node.setting("allowedAnnotations", json!(["nice", "partition"])).start().await?;
    on(&site, &node, async |c| {
        let nice = json!({"annotations": {"slurm.outrigger/nice": "5"}});
        c.start_with("first", nice, sized(c, IDLE)).await?;
        let pod = c.ready("first").await?;
        assert_eq!(jobs(&site, &pod, "%m %l %y %k").await?, format!("100M 7:00 5 {}/first", c.namespace));
        assert_eq!(pod["status"]["message"], format!("Slurm job {}", jobs(&site, &pod, "%i on %N").await?));
        assert_eq!(c.exec("first", "echo $CUDA_VISIBLE_DEVICES | cut -c1").await?, "0\n");
        assert_eq!(fs::read_to_string(site.path("home/data/loaded"))?, "apptainer\n");

        let with_init = c.spec([c.sh("true")]).after([c.sh("true").named("init")]);
        c.start_with("queued", in_partition("closed"), with_init).await?;
        let queued = c.wait("queued", |pod| message(pod).contains("PENDING")).await?;
        assert_eq!([queued.waiting("init"), queued.waiting("main")], ["PodInitializing"; 2]);
        c.start("third", sized(c, "true")).await?;
        c.wait("third", |pod| message(pod).contains("MaxSubmitJob")).await?;
        c.delete("pods/first").await?;
        assert_eq!(c.ended("third").await?.phase(), "Succeeded");

        // Only accounting remembers this job when the node returns.
        node.program.kill().await;
        site.cancel_and_forget(&jobs(&site, &queued, "%i").await?).await?;
        node.program.start().await?;
        assert_eq!(c.ended("queued").await?["status"]["reason"], "SlurmCancelled");
        Ok(())
    })
    .await
}

async fn doctor_rehearses_a_request_and_tries_a_compute_node() -> Result<()> {
    let site = Site::start_with_rules().await?;
    Findings::of(site.node().await?.flag("--run-job")).await?.are(&[("FAIL sbatch", "mem-per-cpu: auto")]);
    let fitting = async || anyhow::Ok(site.node().await?.flag("--run-job").setting("sbatch", json!({"mem": false})));
    Findings::of(fitting().await?).await?.are(&[("ok runtime", "runtime: local, network: host, or cluster")]);
    let no_modules = fitting().await?.setting("jobSetup", json!("module load apptainer"));
    Findings::of(no_modules).await?.are(&[("FAIL runtime", "module: command not found")]);
    let no_apptainer =
        fitting().await?.setting("runtime", json!("apptainer")).setting("jobSetup", json!("PATH=/usr/bin"));
    Findings::of(no_apptainer).await?.are(&[("FAIL runtime", "set runtime: local")]);
    assert!(entries(site.path("home/work"))?.is_empty() && site.job_scratch().is_empty());
    Ok(())
}

async fn a_refused_login_is_told_and_waits_for_a_person() -> Result<()> {
    let site = Site::start().await?;
    let shared = [site.ssh_args(), vec![format!("-oControlPath={}", site.path("master").display())]].concat();
    let node =
        site.node().await?.setting("ssh", json!({"destination": "user@127.0.0.1", "args": shared})).start().await?;
    let mut master = None;
    on(&site, &node, async |c| {
        // The node's key no longer suffices. The host's own stands for the person's second factor.
        fs::copy(site.path("host.pub"), site.path("id.pub"))?;
        kill_process(node.child("ssh")?, Signal::KILL)?;
        let says = |node: &Value| node["status"]["conditions"].to_string().contains("the ssh login needs a person");
        until("the Node to say so", async || c.get(&c.node_path()).await, says).await?;
        c.start("p", c.spec([c.sh("true")]).with(json!({"nodeName": node.name}))).await?;
        c.wait("p", |pod| message(pod).contains("needs a person")).await?;
        let person = Launch::new(tool("ssh"), log_file("person")).args(&shared).args(["-MN", "-i"]);
        master = Some(person.args([site.path("host")]).args(["user@127.0.0.1"]).start().await?);
        assert_eq!(c.ended("p").await?.phase(), "Succeeded");
        assert!((1..=2).contains(&site.refused_logins()), "{}", site.refused_logins());
        Ok(())
    })
    .await
}

//! A machine joins with a token, and leaves with `reset`.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use outrigger_control_plane::ControlPlane;
use serde_json::{Value, json};

use crate::harness::hpc::Site;
use crate::harness::leftovers::{UID_VARIABLE, below, processes, processes_with};
use crate::harness::*;
use crate::stateful::a_replaced_member_finds_its_data;

pub(crate) fn tests() -> Vec<Test> {
    vec![
        test!(a_machine_joins_through_a_proxy_outlives_its_certificate_and_leaves_nothing)
            .needs_root("only root can give an account subordinate ids"),
        test!(a_bootstrap_kubeconfig_gets_the_first_certificate_and_bad_joins_store_nothing),
        test!(a_reset_ends_running_pods_and_keeps_volumes_until_told),
        test!(a_reset_cancels_slurm_jobs).needs_root("Slurm needs root"),
    ]
}

/// The arguments of the command that `token create` prints.
pub(crate) async fn join_arguments(cluster: &Cluster, flags: &[&str]) -> Result<Vec<String>> {
    let kubeconfig = format!("--kubeconfig={}", cluster.kubeconfig.display());
    let line = output(*BINARY, &[&["token", "create", &kubeconfig], flags].concat()).await?;
    Ok(line.strip_prefix("outrigger ").context("no command")?.split_whitespace().map(String::from).collect())
}

/// The Unix time at which the certificate in a kubeconfig expires.
fn expiry(kubeconfig: &Path) -> Result<i64> {
    let kubeconfig: Value = serde_json::from_slice(&fs::read(kubeconfig)?)?;
    let pem = kubeconfig["users"][0]["user"]["client-certificate-data"].as_str().context("no certificate")?;
    let (_, block) = x509_parser::pem::parse_x509_pem(&STANDARD.decode(pem)?).ok().context("no PEM")?;
    Ok(block.parse_x509()?.validity().not_after.timestamp())
}

fn idle(c: &Case) -> Value {
    let uid = json!({"name": UID_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}});
    c.spec([c.sh(&format!("touch /f /v/f; chown 7 /f /v/f; echo up; {IDLE}")).mounting().with(json!({"env": [uid]}))])
        .scratch()
}

async fn a_machine_joins_through_a_proxy_outlives_its_certificate_and_leaves_nothing() -> Result<()> {
    let cluster = Cluster::private_with(&[], &["--cluster-signing-duration=100s"]).await?;
    let (proxy, ()) = tokio::try_join!(HttpProxy::start(), registry())?;
    let account = Account::new().await?.with_variable("HTTPS_PROXY", &proxy.url);
    let join = join_arguments(&cluster, &["--server", &HttpProxy::server(&cluster)]).await?;
    let node = account.launch(&[]).args(&join).args(["--nodename=edge", "--port=0"]).start().await?;
    ControlPlane::node_ready(&cluster.client, "edge", &node).await?;
    let kubeconfig = account.home.join(".config/outrigger/edge.kubeconfig");
    let first_expiry = expiry(&kubeconfig)?;
    cluster.kubectl(&["-n=kube-system", "delete", "secrets", "--all"]).await?;

    let target = Target { kubeconfig: cluster.kubeconfig.clone(), node: "edge".into(), registry: REGISTRY.into() };
    Case::run(target, async |c| {
        c.start_ready("early", idle(c)).await?;
        let now = async || Ok(jiff::Timestamp::now().as_second());
        poll(Duration::from_secs(1), now, |now| *now > first_expiry + 1, &mut String::new()).await;
        c.start_ready("late", idle(c)).await?;
        assert_eq!(c.exec("early", "stat -c %u /v/f").await?, "7\n");
        assert!(expiry(&kubeconfig)? > first_expiry);

        proxy.program.kill().await;
        let status = account.run(&["status"]).await?.success()?;
        let running = status.lines().filter(|line| line.starts_with(&c.namespace) && line.contains(" Running "));
        assert!(status.starts_with("Node edge is running") && running.count() == 2, "{status}");
        proxy.program.start().await?;

        let image = c.image("busybox:1");
        assert!(account.run(&["image", "list"]).await?.success()?.contains(&image));
        assert_eq!(account.run(&["image", "remove", &image]).await?.code, Some(1), "pods use it");
        assert!(account.run(&["reset", "--yes"]).await?.err.contains("drained and stopped"));
        cluster.kubectl(&["drain", "edge", "--force", "--delete-emptydir-data", "--timeout=2m"]).await?;
        until("the image to be unused", async || account.run(&["image", "remove", &image]).await?.success(), |_| true)
            .await?;
        assert!(!account.run(&["image", "list"]).await?.success()?.contains(&image));
        Ok(())
    })
    .await?;
    node.terminate().await;
    assert!(!node.log().contains(HttpProxy::PASSWORD) && !node.log().contains(&join[3]), "a secret is in the log");
    account.run(&["reset", "--yes"]).await?.success()?;
    let files: Vec<_> = below(&account.home).into_iter().filter(|path| !path.is_dir()).collect();
    assert!(files.is_empty() && !account.home.join(".local/state/outrigger/edge").exists(), "{files:?}");
    let home = account.home.display().to_string();
    until("the processes to end", async || Ok(processes_with("environ", &format!("HOME={home}\0"))), Vec::is_empty)
        .await?;
    Ok(())
}

async fn a_bootstrap_kubeconfig_gets_the_first_certificate_and_bad_joins_store_nothing() -> Result<()> {
    let (cluster, folder) = (Cluster::private(&[]).await?, scratch("bootstrap"));
    let join = join_arguments(&cluster, &[]).await?;
    let at = |flag: &str| format!("--{flag}={}", folder.join(flag).display());
    let mut bootstrap: Value = serde_json::from_str(&cluster.user("unused", "unused")?.flattened().await?)?;
    bootstrap["users"][0]["user"] = json!({"token": join[3]});
    fs::write(folder.join("bootstrap-kubeconfig"), bootstrap.to_string())?;
    let node = cluster.node(Backend::Mock).name("taken").without("--client-ca-file");
    let _node = node.flag(at("bootstrap-kubeconfig")).flag(at("kubeconfig")).start().await?;
    let who = output("kubectl", &[&at("kubeconfig"), "auth", "whoami"]).await?;
    assert!(who.contains("system:node:taken"), "{who}");

    let other_authority = STANDARD.encode(fs::read(&shared().await?.ca_file)?);
    for (flag, cause) in [
        ("--nodename=taken", "the cluster has a Node taken"),
        ("--token=abcdef.0123456789abcdef", "unknown or has expired"),
        (&format!("--certificate-authority-data={other_authority}"), "certificate"),
    ] {
        let home = scratch("machine");
        let mut command = piped(*BINARY);
        command.args(&join).args(["--nodename=new", "--provider=mock", "--foreground", flag]);
        command.arg("--kubeconfig").arg(home.join("kubeconfig")).arg("--root-dir").arg(home.join("root"));
        let ended = Finished::of(&mut command, b"").await?;
        assert!(ended.code == Some(1) && ended.err.contains(cause), "{ended:?}");
        assert_eq!(below(&home), Vec::<&Path>::new());
    }
    Ok(())
}

async fn on_root(node: &Node, args: &[&str]) -> Result<Finished> {
    Finished::of(piped(*BINARY).args(args).arg("--root-dir").arg(&node.root), b"").await
}

async fn a_reset_ends_running_pods_and_keeps_volumes_until_told() -> Result<()> {
    let node = shared().await?.node(Backend::Local).flag("--provision-volumes").start().await?;
    node.case(async |c| {
        a_replaced_member_finds_its_data(c).await?;
        let pod = c.start_ready("p", idle(c)).await?;
        let volumes = node.root.join("local/volumes");
        node.program.terminate().await;

        let asked = on_root(&node, &["reset"]).await?;
        assert!(asked.err.contains("--yes") && asked.out.contains(pod.uid()), "{asked:?}");
        assert!(asked.out.contains(&volumes.display().to_string()) && !processes(pod.uid()).is_empty(), "{asked:?}");
        let data = below(&volumes);
        on_root(&node, &["reset", "--yes"]).await?.success()?;
        node.cleared_of(&Vec::from_iter(c.pods().await?.iter().map(Pod::uid))).await?;
        node.emptied().await?;
        assert!(data.len() > 3 && below(&volumes) == data);
        on_root(&node, &["reset", "--yes", "--delete-volumes"]).await?.success()?;
        assert_eq!(below(&node.root), Vec::<&Path>::new());
        Ok(())
    })
    .await
}

async fn a_reset_cancels_slurm_jobs() -> Result<()> {
    let site = Site::start().await?;
    let node = site.node().await?.start().await?;
    node.case(async |c| {
        let pod = c.start_ready("p", c.spec([c.sh(IDLE)])).await?;
        node.program.terminate().await;
        let status = on_root(&node, &["status"]).await?.success()?;
        assert!(status.contains(pod.uid()) && status.contains("Running"), "{status}");
        on_root(&node, &["reset", "--yes"]).await?.success()?;
        let queued = async || site.slurm("squeue", &["-h", "-n", &format!("outrigger-{}", pod.uid())]).await;
        until("the job to end", queued, String::is_empty).await?;
        assert!(site.pod_folders().is_empty() && !node.root.exists());
        Ok(())
    })
    .await
}

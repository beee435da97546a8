//! `--leader-elect`.

use anyhow::Result;
use serde_json::json;

use crate::harness::hpc::Site;
use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    vec![
        test!(a_paused_leader_is_ended_before_the_standby_takes_over),
        test!(a_leader_that_is_cut_off_becomes_the_standby),
        test!(a_slurm_job_outlasts_its_leader).needs_root("slurmd and sshd switch to the account that runs the jobs"),
        test!(local_refuses_it),
    ]
}

/// After a takeover the pod is the same, its log and exec work, and the Node has been Ready all along.
async fn pods_outlast(replicas: &Replicas, fault: impl AsyncFnOnce([&Node; 2]) -> Result<()>) -> Result<()> {
    replicas.0[0]
        .case(async |c| {
            let before = c.start_ready("p", c.spec([c.sh(&format!("echo up; {IDLE}"))]).grace(1)).await?;
            let log = until("the log", async || c.log("p", "main").await, |log| !log.is_empty()).await?;
            let [leader, standby] = replicas.by_role().await?;
            fault([leader, standby]).await?;
            replicas.led_by(standby).await?;
            until("the log again", async || c.log("p", "main").await, |again| *again == log).await?;
            c.exec("p", "true").await?;
            assert_eq!(c.pod("p").await?.container("main"), before.container("main"));
            let events = c.list(&format!("/api/v1/events?fieldSelector=involvedObject.name={}", leader.name)).await?;
            assert!(events.iter().all(|event| event["reason"] != "NodeNotReady"), "{events:?}");
            c.delete("pods/p").await?;
            c.gone("p").await
        })
        .await
}

async fn a_paused_leader_is_ended_before_the_standby_takes_over() -> Result<()> {
    let (home, tenant) = (shared().await?, Tenant::open(shared().await?, local().await?).await?);
    let replicas = Replicas::start(|_| tenant.node(home)).await?;
    pods_outlast(&replicas, async |[leader, standby]| {
        leader.program.signal(Signal::STOP);
        replicas.led_by(standby).await?;
        assert!(!within("its end, though it is stopped", leader.program.ended()).await?.success());
        Ok(())
    })
    .await?;
    tenant.emptied().await
}

async fn a_leader_that_is_cut_off_becomes_the_standby() -> Result<()> {
    let cluster = shared().await?;
    let proxies = [cluster.proxy().await?, cluster.proxy().await?];
    let replicas = Replicas::start(|index| cluster.node(Backend::Mock).through(&proxies[index])).await?;
    pods_outlast(&replicas, async |[leader, standby]| {
        let proxy = &proxies[usize::from(leader.port != replicas.0[0].port)];
        proxy.cut();
        replicas.led_by(standby).await?;
        assert!(tokio::net::TcpStream::connect((HOST, leader.port)).await.is_err(), "it still serves");
        proxy.restore();
        let log = async || replicas.supervise().await.map(|()| leader.program.log());
        until("it to stand by", log, |log| log.lines().last().is_some_and(|line| line.contains("the leader is")))
            .await
            .map(drop)
    })
    .await?;
    pods_outlast(&replicas, async |[leader, _]| {
        leader.program.terminate().await;
        Ok(())
    })
    .await
}

async fn a_slurm_job_outlasts_its_leader() -> Result<()> {
    let (site, cluster) = (Site::start().await?, shared().await?);
    let replicas = Replicas::start(|_| site.node_in(cluster)).await?;
    pods_outlast(&replicas, async |[leader, _]| {
        leader.program.kill().await;
        Ok(())
    })
    .await?;
    assert_eq!(site.calls("sbatch"), 1);
    site.emptied().await
}

async fn local_refuses_it() -> Result<()> {
    let node =
        shared().await?.node(Backend::Local).setting("network", json!("none")).flag("--leader-elect").spawn().await?;
    assert!(!within("its end", node.program.ended()).await?.success());
    assert!(node.program.log().contains("its pods run on the node's own machine"), "{}", node.program.log());
    Ok(())
}

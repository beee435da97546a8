//! Slurm's pods in the cluster's network, with network namespaces and without.

use anyhow::{Context, Result};
use serde_json::json;

use super::cases::{self, ask, connect, eventually, service};
use super::kubelet_api;
use super::site::{Site, address_of};
use crate::harness::*;

/// The numbers of the job's running steps, apart from its batch script.
async fn steps(hpc: &hpc::Site, pod: &Pod) -> Result<Vec<String>> {
    let job = hpc.slurm("squeue", &["-h", "-n", &format!("outrigger-{}", pod.uid()), "-o", "%i"]).await?;
    let all = hpc.slurm("squeue", &["-h", "-s", "-j", &job, "-o", "%i"]).await?;
    Ok(all
        .lines()
        .filter_map(|step| step.split_once('.'))
        .map(|(_, step)| step.to_owned())
        .filter(|step| step != "batch")
        .collect())
}

pub(super) async fn check(site: &Site) -> Result<()> {
    let hpc = hpc::Site::start().await?;
    let node = site.with_gateway(hpc.node_in(&site.cluster)).await?;
    node.case(async |c| {
        cases::through_a_gateway(site, c).await?;
        let has_one_step = async |pod: &Pod| steps(&hpc, pod).await.map(|steps| assert_eq!(steps, ["0"]));
        kubelet_api::check(c, has_one_step).await?;
        let pod = c.pod("a").await?;
        assert_eq!(steps(&hpc, &pod).await?, ["0"], "every exec and connection has shared the first step");

        node.program.kill().await;
        node.program.start().await?;
        assert_eq!(eventually(c, "there", "wget -qO- http://a.members/").await?, "a\n");
        assert_eq!(eventually(c, "a", "wget -qO- http://there/").await?, "there\n");
        let after = c.pod("a").await?;
        assert_eq!(
            (address_of(&after)?, &after.container("main")["state"]),
            (address_of(&pod)?, &pod.container("main")["state"])
        );
        until("the first step to end", async || steps(&hpc, &pod).await, |steps| steps.len() == 1).await.map(drop)
    })
    .await?;
    let node = site.with_gateway(hpc.node_in(&site.cluster).setting("runtime", json!("apptainer"))).await?;
    node.case(async |c| without_network_namespaces(site, c).await).await.context("on Apptainer")
}

async fn without_network_namespaces(site: &Site, c: &Case) -> Result<()> {
    let (port, on_loopback) = (free_port(), free_port());
    let script =
        format!("echo shared > /tmp/index.html; httpd -p 127.0.0.1:{on_loopback}; httpd -p {port} -h /tmp; {IDLE}");
    let probe = json!({"tcpSocket": {"port": port}, "periodSeconds": 1, "timeoutSeconds": 30});
    let main = c.sh(&script).with(json!({"ports": [{"name": "web", "containerPort": port}], "readinessProbe": probe}));
    service(c, "web", json!({})).await?;
    let address = cases::start(c, "p", "web", c.spec([main])).await?;
    c.start_ready("there", site.inside(c.spec([c.sh(IDLE)]))).await?;
    assert_eq!(eventually(c, "there", "wget -qO- http://web/").await?, "shared\n");
    assert!(tokio::net::TcpStream::connect((address, on_loopback)).await.is_err());
    assert!(c.event("p", "NetworkLimited").await?["message"].to_string().contains("cannot call Services"));

    let request = "printf 'GET / HTTP/1.0\\r\\n\\r\\n' | nc -w15 $KUBERNETES_SERVICE_HOST $KUBERNETES_SERVICE_PORT";
    eventually(c, "p", &format!("{request} | grep 'HTTPS server'")).await?;
    // The port is on a loopback that other jobs share.
    let api_port: u16 = c.exec("p", "echo $KUBERNETES_SERVICE_PORT").await?.trim().parse()?;
    let answer = ask(connect(([127, 0, 0, 1], api_port)).await?, b"GET / HTTP/1.0\r\n\r\n").await;
    assert!(!answer.unwrap_or_default().contains("HTTPS server"));
    Ok(())
}

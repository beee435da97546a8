//! Pods as members of the cluster's network: through a gateway from behind a firewall, on Slurm, and with no gateway.

mod cases;
mod faults;
mod kubelet_api;
mod site;
mod slurm;
mod trust;

use anyhow::{Context, Result};
use serde_json::json;

use self::site::Site;
use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    let with_gateway = |test: Test| test.needs_root("kube-proxy, a firewall and a second user");
    vec![
        with_gateway(test!(pods_behind_a_firewall_are_members_through_every_fault)),
        with_gateway(test!(slurm_pods_are_members)),
        test!(without_a_gateway_the_node_serves_its_own_pods),
    ]
}

/// kube-proxy's rules are the whole machine's, so one test with a gateway runs at a time, and each has many parts.
async fn pods_behind_a_firewall_are_members_through_every_fault() -> Result<()> {
    let site = Site::start().await?;
    let edge = site.edge("edge", &[]).await?;
    edge.node.case(async |c| cases::through_a_gateway(&site, c).await).await?;
    edge.node.case(async |c| kubelet_api::check(c, async |_| Ok(())).await).await.context("the kubelet API")?;
    a_mock_node_is_reached(&site).await.context("a mock node")?;
    a_service_reaches_a_remote_pod(&site).await.context("a remote node")?;
    trust::check(&site, &edge).await.context("trust")?;
    faults::check(&site, &edge).await.context("faults")?;
    faults::an_empty_pool_is_explained(&site).await.context("an empty pool")
}

async fn a_mock_node_is_reached(site: &Site) -> Result<()> {
    let node = site.with_gateway(site.cluster.node(Backend::Mock)).await?;
    node.case(async |c| {
        let (gateway, node) = (site.gateway_address().await?.to_string(), async || c.get(&c.node_path()).await);
        until("the gateway's address", node, |node| node["status"]["addresses"][0]["address"] == gateway).await?;
        c.start_ready("p", c.spec([c.sh(IDLE)])).await?;
        let pods = c.get(&format!("{}/proxy/pods", c.node_path())).await?;
        assert_eq!(pods["items"][0]["metadata"]["name"], "p");
        Ok(())
    })
    .await
}

async fn a_service_reaches_a_remote_pod(site: &Site) -> Result<()> {
    let tenant = Tenant::open(&site.cluster, &site.inside).await?;
    let node = site.with_gateway(tenant.node(&site.cluster)).await?;
    node.case(async |c| {
        cases::service(c, "far", json!({})).await?;
        let address = cases::start(c, "far", "far", cases::web(c, "far").grace(1)).await?;
        c.start_ready("caller", site.inside(c.spec([c.sh(IDLE)]))).await?;
        assert_eq!(cases::eventually(c, "caller", "wget -qO- http://far/").await?, "far\n");
        assert_ne!(site::address_of(&tenant.far.pod(&Tenant::name_of(&c.pod("far").await?)).await?)?, address);
        Ok(())
    })
    .await?;
    tenant.emptied().await
}

async fn slurm_pods_are_members() -> Result<()> {
    slurm::check(&Site::start().await?).await
}

async fn without_a_gateway_the_node_serves_its_own_pods() -> Result<()> {
    let node = shared().await?.node(Backend::Local).setting("network", json!("cluster")).without("--cluster-dns");
    let node = node.start().await?;
    node.case(async |c| {
        cases::among_themselves(c).await?;
        let address = c.pod("a").await?["status"]["podIP"].clone();
        node.program.kill().await;
        node.program.start().await?;
        assert_eq!(cases::eventually(c, "b", "wget -qO- http://a.members/").await?, "a\n");
        assert_eq!(c.pod("a").await?["status"]["podIP"], address);
        Ok(())
    })
    .await
}

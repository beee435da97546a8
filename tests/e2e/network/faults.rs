//! No fault on the way restarts a pod or changes its address, and each heals by itself.

use anyhow::Result;
use serde_json::json;

use super::cases::{ask, connect, eventually, service, start, web};
use super::site::{Edge, GATEWAY, GATEWAY_POD, Site, address_of};
use crate::harness::*;

async fn logged(node: &Node, text: &str, times: usize) -> Result<()> {
    until(text, async || Ok(node.program.log()), |log| log.matches(text).count() >= times).await.map(drop)
}

async fn allow_port_forward(site: &Site, verbs: &[&str]) -> Result<()> {
    let patch = json!([{"op": "replace", "path": "/rules/0/verbs", "value": verbs}]).to_string();
    site.cluster
        .kubectl(&["-n", GATEWAY, "patch", "role", "outrigger-gateway-nodes", "--type=json", "-p", &patch])
        .await
        .map(drop)
}

pub(super) async fn check(site: &Site, edge: &Edge) -> Result<()> {
    let (node, c) = (&edge.node, &Case::open(edge.node.target()).await?);
    tokio::try_join!(service(c, "here", json!({})), service(c, "there", json!({})))?;
    let (address, _) = tokio::try_join!(
        start(c, "here", "here", web(c, "here")),
        start(c, "there", "there", site.inside(web(c, "there")))
    )?;
    let before = c.pod("here").await?;
    let has_healed = async |fault: &str, address| {
        assert_eq!(eventually(c, "here", "wget -qO- http://there/").await?, "there\n", "after {fault}");
        assert_eq!(eventually(c, "there", "wget -qO- http://here/").await?, "here\n", "after {fault}");
        let after = c.pod("here").await?;
        assert_eq!(
            (address_of(&after)?, &after.container("main")["state"]),
            (address, &before.container("main")["state"]),
            "{fault}"
        );
        anyhow::Ok(())
    };
    has_healed("nothing", address).await?;
    the_machine_is_reached_and_not_its_loopback(edge, c).await?;

    // A connection that the cut has broken must not seem to have ended.
    let (open, downs) = (connect((address, 80)).await?, node.program.log().matches("is down").count());
    edge.run("iptables -I OUTPUT -o eth0 -j DROP").await?;
    logged(node, "is down", downs + 1).await?;
    edge.run("iptables -D OUTPUT -o eth0 -j DROP").await?;
    has_healed("a cut", address).await?;
    assert!(ask(open, b"").await.is_err());

    node.program.kill().await;
    node.program.start().await?;
    has_healed("the node's restart", address).await?;

    // The node must also repair its proof, which it needs only now.
    let foreign = json!({"metadata": {"annotations": {"outrigger/gateway-secret-sha256": "another's"}}});
    c.patch(&c.node_path(), foreign).await?;
    // Without the right that SPDY needs, it takes a WebSocket.
    allow_port_forward(site, &["get"]).await?;
    let old = site.gateway_address().await?;
    site.admin.delete(&site.pods_path(&format!("/{GATEWAY_POD}"))).await?;
    until("a new gateway", async || site.gateway_address().await, |new| *new != old).await?;
    has_healed("the gateway's restart", address).await?;

    allow_port_forward(site, &["get", "create"]).await?;
    site.cluster.restart_api_server().await?;
    has_healed("the API server's restart", address).await?;

    let stand_ins = site.stand_ins_of(before.uid()).await?;
    assert_eq!(stand_ins.iter().map(address_of).collect::<Result<Vec<_>>>()?, [address]);
    site.admin.delete(&site.pods_path(&format!("/{}", stand_ins[0].name()))).await?;
    let event = c.event("here", "AddressChanged").await?;
    let new = address_of(&c.wait("here", |pod| address_of(pod).is_ok_and(|new| new != address)).await?)?;
    assert!(event["message"].to_string().contains(&new.to_string()), "{event}");
    has_healed("a lost stand-in", new).await?;
    node.program.kill().await;
    node.program.start().await?;
    has_healed("a restart with a new stand-in", new).await?;

    // One stand-in goes with its pod, and the other with a node that never says goodbye.
    start(c, "left", "left", web(c, "left")).await?;
    c.delete("pods/here").await?;
    until("the pod's stand-in to go", async || site.stand_ins_of(before.uid()).await, Vec::is_empty).await?;
    node.program.kill().await;
    assert!(!site.stand_ins_of(&c.namespace).await?.is_empty());
    c.delete(&c.node_path()).await?;
    until("the node's stand-ins to go", async || site.stand_ins_of("lent-to").await, Vec::is_empty).await.map(drop)
}

async fn the_machine_is_reached_and_not_its_loopback(edge: &Edge, c: &Case) -> Result<()> {
    let _server = edge.start(&["busybox", "nc", "-ll", "-p", "9000", "-e", "echo", "machine"]).await?;
    assert_eq!(eventually(c, "here", &format!("nc {} 9000 </dev/null", edge.address)).await?, "machine\n");
    for loopback in ["127.0.0.1", "0.0.0.0"] {
        assert_eq!(
            c.exec("here", &format!("nc {loopback} 9000 2>&1 </dev/null | grep -o refused")).await?,
            "refused\n"
        );
    }
    assert_eq!(edge.run("busybox netstat -ltnu | grep -c '^[tu]'").await?, "1\n", "only that server listens");
    Ok(())
}

/// It also runs the tunnel by TLS, and gives addresses only to the pods that declare ports.
pub(super) async fn an_empty_pool_is_explained(site: &Site) -> Result<()> {
    site.install(json!({"maxStandIns": 1, "spareStandIns": 0})).await?;
    let is_stand_in = |pod: &serde_json::Value| pod["metadata"]["name"] != GATEWAY_POD;
    until(
        "the spare stand-ins to go",
        async || site.admin.list(&site.pods_path("")).await,
        |all| !all.iter().any(is_stand_in),
    )
    .await?;
    let direct = format!("--gateway-address={}:10260", site.gateway_address().await?);
    let edge = site.edge("sparing", &["--pod-addresses=declared", &direct]).await?;
    logged(&edge.node, "is open by TLS", 1).await?;
    edge.node
        .case(async |c| {
            service(c, "web", json!({})).await?;
            start(c, "first", "web", web(c, "first")).await?;
            let batch = start(c, "batch", "batch", c.spec([c.sh(IDLE)])).await?;
            assert_eq!((&batch.octets()[..2], site.stand_ins_of("lent-to").await?.len()), (&[100, 127][..], 1));
            assert_eq!(eventually(c, "batch", "wget -qO- http://web/").await?, "first\n");

            c.start("second", web(c, "second")).await?;
            let explains = |events: &Vec<serde_json::Value>| {
                events.iter().any(|it| {
                    it["reason"] == "WaitingForAddress" && it["message"].to_string().contains("gateway.maxStandIns")
                })
            };
            until("the wait to be explained", async || c.events("second").await, explains).await?;
            c.delete("pods/first").await?;
            c.ready("second").await.map(drop)
        })
        .await
}

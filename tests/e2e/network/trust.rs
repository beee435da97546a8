//! The gateway serves only a node that proves its name, for its own pods, and dials only the cluster.

use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1 as core;
use outrigger_contract::Connection;
use outrigger_tunnel::{DialError, Session, message};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::net::TcpListener;

use super::cases::{start, web};
use super::site::{Edge, GATEWAY, GATEWAY_POD, Site, address_of};
use crate::harness::*;

const SECRET: &str = "the secret of the test's own node";

async fn greet(site: &Site, name: &str) -> Result<(Value, impl Connection + use<>)> {
    let pods = kube::Api::<core::Pod>::namespaced(site.cluster.client.clone(), GATEWAY);
    let mut connection = pods.portforward(GATEWAY_POD, &[10261]).await?.take_stream(10261).context("no stream")?;
    message::send(&mut connection, &json!({"node": {"version": 1, "name": name, "secret": SECRET}})).await?;
    Ok((within("the gateway's answer", message::receive(&mut connection)).await??, connection))
}

pub(super) async fn check(site: &Site, edge: &Edge) -> Result<()> {
    for name in [edge.node.name.as_str(), "absent", "../namespaces"] {
        let (answer, _) = greet(site, name).await?;
        assert!(answer["Err"].to_string().contains("is not this process's"), "{name}: {answer}");
    }
    let digest = hex::encode(Sha256::digest(SECRET));
    let own = json!({"metadata": {"name": "other", "annotations": {"outrigger/gateway-secret-sha256": digest}}});
    site.admin.create_global("nodes", own).await?;

    edge.node
        .case(async |c| {
            let address = start(c, "p", "p", web(c, "p")).await?;
            let (uid, (_, connection)) = (c.pod("p").await?.uid().to_owned(), greet(site, "other").await?);
            let (session, _incoming) = Session::client(connection, Duration::from_secs(3)).await?;
            let pod = json!({"uid": uid, "namespace": c.namespace, "name": "p"});
            let state: Value = session.call(&json!({"address": pod})).await?;
            assert!(state["waiting"].to_string().contains("no such pod running on node other"), "{state}");
            assert!(session.call::<Value>(&json!({"publish": [uid, {"tcp": [], "udp": []}]})).await.is_err());
            session.call::<()>(&json!({"release": uid})).await?;

            let outside = TcpListener::bind((HOST, 0)).await?;
            let own = json!({"nodeName": "other", "terminationGracePeriodSeconds": 0});
            c.start("own", c.spec([c.sh(IDLE)]).with(own)).await?;
            let own = json!({"uid": c.pod("own").await?.uid(), "namespace": c.namespace, "name": "own"});
            let dial =
                |pod: &Value, to: String| json!({"dial": [pod, {"protocol": "Tcp", "source": "10.0.0.1:1", "destination": to}]});
            for to in ["127.0.0.1:10261".into(), outside.local_addr()?.to_string()] {
                assert_eq!(session.dial(&dial(&own, to)).await.err(), Some(DialError::Unreachable));
            }
            assert!(session.dial(&dial(&own, format!("{address}:80"))).await.is_ok());
            assert!(session.dial(&dial(&pod, format!("{address}:80"))).await.is_err(), "for another node's pod");
            assert_eq!(address_of(&c.pod("p").await?)?, address);

            let metrics = site
                .admin
                .request(http::Method::GET, &site.pods_path(&format!("/{GATEWAY_POD}:10255/proxy/metrics")), None)
                .await?;
            assert!(metrics.contains(r#"outrigger_errors_total{operation="tunnel_refused"} 3"#), "{metrics}");
            doctor(site, edge).await?;
            let metrics = c.request(http::Method::GET, &format!("{}/proxy/metrics", c.node_path()), None).await?;
            assert!(
                metrics.contains("outrigger_tunnels 1") && metrics.contains("outrigger_tunnel_bytes_total"),
                "{metrics}"
            );
            Ok(())
        })
        .await
}

async fn doctor(site: &Site, edge: &Edge) -> Result<()> {
    let identity = site.cluster.user(&format!("system:node:{}", edge.node.name), "system:nodes")?;
    let run = async |namespace: &str| {
        let mut command = tokio::process::Command::new(*BINARY);
        command
            .args(["doctor", "--nodename", &edge.node.name, "--gateway", namespace, "--kubeconfig"])
            .arg(&identity.kubeconfig);
        command.arg("--root-dir").arg(scratch("doctor")).arg("--client-ca-file").arg(&site.cluster.ca_file);
        anyhow::Ok(String::from_utf8(within("the doctor", command.output()).await??.stdout)?)
    };
    let is_well = |report: &String| {
        ["gateway", "stand-ins", "cluster DNS"].iter().all(|check| report.contains(&format!("ok    {check}")))
    };
    let report = until("the doctor to be content", async || run(GATEWAY).await, is_well).await?;
    assert!(!report.contains("FAIL"), "{report}");
    let report = run("elsewhere").await?;
    assert!(report.contains("FAIL  gateway") && report.contains("gateway.enabled"), "{report}");
    Ok(())
}

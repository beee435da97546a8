//! With `network: host`, no pod answers for another.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;
use tokio::io::AsyncReadExt;

use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    vec![test!(a_listener_that_is_not_the_pods_own_counts_as_refused)]
}

async fn a_listener_that_is_not_the_pods_own_counts_as_refused() -> Result<()> {
    let node = shared().await?.node(Backend::Local).setting("network", json!("host")).start().await?;
    node.case(async |c| {
        another_pods_listener_is_refused(c).await?;
        // A pod that asks for the machine's network reaches all of it, as on a kubelet.
        let listener = tokio::net::TcpListener::bind((HOST, free_port())).await?;
        let probe = json!({"tcpSocket": {"port": listener.local_addr()?.port()}, "periodSeconds": 1});
        let spec = c.spec([c.sh(IDLE).with(json!({"readinessProbe": probe}))]);
        c.start_ready("host-network", spec.with(json!({"hostNetwork": true}))).await.map(drop)
    })
    .await
}

/// What a port-forward to the pod's web server gets.
async fn forwarded(c: &Case, pod: &str, port: u16) -> Result<String> {
    let pods = kube::Api::<k8s_openapi::api::core::v1::Pod>::namespaced(c.client.clone(), &c.namespace);
    let mut forward = pods.portforward(pod, &[port]).await?;
    let mut stream = forward.take_stream(port).context("no stream")?;
    let (mut reply, error) = (String::new(), forward.take_error(port).context("no error stream")?);
    // The node may have refused already.
    let _ = tokio::io::AsyncWriteExt::write_all(&mut stream, b"GET / HTTP/1.0\r\n\r\n").await;
    let _ = within("a reply", stream.read_to_string(&mut reply)).await?;
    Ok(if reply.is_empty() { within("an error", error).await?.unwrap_or_default() } else { reply })
}

/// For any node whose pods share a network.
pub(crate) async fn another_pods_listener_is_refused(c: &Case) -> Result<()> {
    for address in ["0.0.0.0".to_owned(), "127.0.0.1".to_owned()] {
        let port = free_port();
        let (server, sleeper) = (format!("server-{port}"), format!("sleeper-{port}"));
        let probe = json!({"httpGet": {"port": port}, "periodSeconds": 1, "timeoutSeconds": 30});
        let spec = |script: &str| c.spec([c.sh(script).with(json!({"readinessProbe": probe}))]).grace(1);
        // As a daemon, so that its parent is not the process that started it.
        let serve = format!("echo mine > /tmp/index.html; httpd -p {address}:{port} -h /tmp; {IDLE}");
        c.start_ready(&server, spec(&serve)).await?;
        assert!(forwarded(c, &server, port).await?.ends_with("mine\n"));

        c.start(&sleeper, spec(IDLE)).await?;
        let clash = format!("port {port} is in use by a process outside this pod");
        let event = c.event(&sleeper, "PortInUse").await?["message"].to_string();
        assert!(event.contains(&clash) && event.contains("another port"), "{event}");
        assert!(c.event(&sleeper, "Unhealthy").await?["message"].to_string().contains("connection refused"));
        c.wait(&sleeper, |pod| pod.is_running("main")).await?;
        c.stays(&sleeper, Duration::from_secs(2), |pod| !pod.is_ready()).await?;
        let reply = forwarded(c, &sleeper, port).await?;
        assert!(reply.contains(&clash), "{reply}");
    }
    Ok(())
}

//! The backend `remote`. The other cluster's node is a `local` one.

mod chaos;
mod endings;
mod inputs;
mod refusals;

use std::time::Duration;

use anyhow::{Context, Result};
use outrigger::kit::Kit;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::doctor::Findings;
use crate::harness::*;
use crate::tracing::collector::{Collector, Protocol};

pub(crate) fn tests() -> Vec<Test> {
    let own = vec![
        test!(a_token_is_renewed_before_it_expires),
        test!(pods_of_one_cluster_run_in_another),
        test!(it_keeps_the_contract).needs_root("it reads containers' cgroups"),
        test!(the_doctor_tries_the_rights_and_the_settings),
    ];
    [chaos::tests(), own, endings::tests(), refusals::tests()].into_iter().flatten().collect()
}

/// For what does not depend on the two clusters being apart.
async fn tenant() -> Result<Tenant> {
    Tenant::open(shared().await?, local().await?).await
}

async fn pods_of_one_cluster_run_in_another() -> Result<()> {
    let (tenant, home, collector) =
        (tenant().await?, Cluster::private(&[]).await?, Collector::start(Protocol::Http).await?);
    let node = tenant.node(&home).flag("--pod-api-server=api.home.test:6443").env("OTEL_BSP_SCHEDULE_DELAY", "100");
    let node =
        collector.environment().into_iter().fold(node, |node, (name, value)| node.env(name, value)).start().await?;
    node.case(async |c| {
        inputs::check(c, &tenant, &node).await.context("inputs")?;
        streams_and_traces(c, &collector).await.context("streams")
    })
    .await?;
    tenant.emptied().await
}

/// It takes eight minutes, since no token lasts less than ten.
async fn a_token_is_renewed_before_it_expires() -> Result<()> {
    let tenant = tenant().await?;
    let node = tenant.node(shared().await?).start().await?;
    node.case(async |c| {
        let token = json!({"serviceAccountToken": {"path": "token", "expirationSeconds": 600}});
        let script =
            "first=$(cat /v/token); while [ \"$(cat /v/token)\" = \"$first\" ]; do sleep 5; done; cat /v/token";
        c.start("p", c.spec([c.sh(script).mounting()]).volume(json!({"projected": {"sources": [token]}}))).await?;
        poll(Duration::from_secs(5), async || c.pod("p").await, Pod::has_ended, &mut String::new()).await;
        assert!(inputs::user_of(c, &c.log("p", "main").await?).await?.is_string());
        Ok(())
    })
    .await?;
    tenant.emptied().await
}

async fn streams_and_traces(c: &Case, collector: &Collector) -> Result<()> {
    let script = "[ -e /v/ran ] || { touch /v/ran; echo first; exit 1; }; nc -ll -p 7000 -e wc -c & echo up
        read line; echo got $line; sleep 3600";
    let main = c.sh(script).mounting().with(json!({"stdin": true}));
    let trace = c.start("s", c.spec([main]).scratch().restarting("OnFailure").grace(1)).await?.uid().replace('-', "");
    c.wait("s", |pod| pod.restarts("main") == 1 && pod.is_ready()).await?;
    c.logged("s", "main", "up").await?;
    assert_eq!(c.logs("s", &["--previous"]).await?, "first\n");

    let failed = c.kubectl(&["exec", "s", "--", "sh", "-c", "echo out; echo err >&2; exit 3"]).await?;
    assert!(failed.code == Some(3) && failed.out == "out\n" && failed.err.starts_with("err\n"), "{failed:?}");
    let bytes: Vec<u8> = (0..2_000_000u32).map(|index| (index % 251) as u8).collect();
    let echoed = Finished::of(&mut c.command(&["exec", "-i", "s", "--", "cat"]), &bytes).await?;
    assert!(echoed.bytes == bytes, "{} bytes came back", echoed.bytes.len());
    let file = scratch("copy").join("group");
    c.kubectl(&["cp", "s:/etc/group", &file.display().to_string()]).await?.success()?;
    assert_eq!(std::fs::read_to_string(file)?, c.exec("s", "cat /etc/group").await?);

    let mut attached = c.command(&["attach", "-i", "s"]).spawn()?;
    attached.stdin.as_mut().context("no input")?.write_all(b"this\n").await?;
    c.logged("s", "main", "got this").await?;

    let mut forwarder = c.command(&["port-forward", "--address=127.0.0.1", "s", ":7000"]).spawn()?;
    let mut notes = BufReader::new(forwarder.stdout.take().context("no output")?).lines();
    let first = within("the forward", notes.next_line()).await??.unwrap_or_default();
    let count = async || {
        let (mut connection, mut answer) =
            (TcpStream::connect(first.split(' ').nth(2).context("no address")?).await?, String::new());
        connection.write_all(b"12345").await?;
        connection.shutdown().await?;
        connection.read_to_string(&mut answer).await?;
        Ok(answer)
    };
    until("an answer after a half-close", count, |answer| answer == "5\n").await?;

    if is_root() {
        let summary = async || c.get(&format!("{}/proxy/stats/summary", c.node_path())).await;
        let used =
            |summary: &serde_json::Value| summary["pods"][0]["containers"][0]["memory"]["workingSetBytes"].as_u64();
        until("usage", summary, |summary| used(summary) > Some(0)).await?;
    }

    let debug = json!({"spec": {"ephemeralContainers": [c.sh("true").named("debug")]}});
    c.patch("pods/s/ephemeralcontainers", debug).await?;
    let pod = c.wait("s", |pod| pod.waiting("debug") == "CreateContainerConfigError").await?;
    assert!(pod.container("debug").to_string().contains("pods/ephemeralcontainers"), "the role edit lacks it: {pod:?}");
    c.patch("pods/s", json!({"spec": {"containers": [{"name": "main", "image": c.image("layered:1")}]}})).await?;
    c.wait("s", |pod| pod.restarts("main") == 2 && pod.container("main")["image"] == c.image("layered:1")).await?;

    c.delete("pods/s").await?;
    let names =
        async || Ok(Vec::from_iter(collector.spans().into_iter().filter(|it| it.trace == trace).map(|it| it.name)));
    let expected = ["remote.copy_inputs", "remote.create", "remote.wait", "remote.update", "remote.stop"];
    until("the spans", names, |names| expected.iter().all(|name| names.iter().any(|seen| seen == name))).await.map(drop)
}

async fn it_keeps_the_contract() -> Result<()> {
    let tenant = tenant().await?;
    let (client, settings) = (connect(&tenant.kubeconfig).await?, serde_json::from_value(tenant.settings())?);
    let kit = Kit::new(format!("{REGISTRY}/busybox:1")).patience(Duration::from_secs(120));
    let findings = kit.check_provider(&outrigger_remote::Remote::new(client, settings, None)).await;
    assert!(findings.failed.is_empty() && findings.skipped.is_empty(), "{findings:#?}");
    tenant.emptied().await
}

async fn the_doctor_tries_the_rights_and_the_settings() -> Result<()> {
    let (tenant, home) = (tenant().await?, shared().await?);
    let healthy = [("ok remote rights", ""), ("ok remote pods", ""), ("ok capacity", "cpu 1000")];
    Findings::of(tenant.node(home).flag("--leader-elect")).await?.are(&healthy);
    let elsewhere = tenant.node(home).setting("namespace", json!("default"));
    Findings::of(elsewhere).await?.are(&[("FAIL remote rights", "may not create pods")]);
    let no_such_class = tenant.node(home).setting("priorityClassName", json!("absent"));
    Findings::of(no_such_class).await?.are(&[("FAIL remote pods", "absent")]);
    tenant.emptied().await
}

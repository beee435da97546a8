//! The run reports that a release could not deliver are delivered, in order and once.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use super::{Placeholders, for_each_release, to_record};
use crate::harness::*;

const FIXTURE: &str = "reports";

pub(super) fn tests() -> Vec<Test> {
    vec![test!(waiting_reports_are_delivered)]
}

async fn waiting_reports_are_delivered() -> Result<()> {
    if let Some(fixture) = to_record(FIXTURE)? {
        record(&fixture).await?;
    }
    for_each_release(FIXTURE, open).await
}

async fn node_reporting_to(port: u16) -> Result<Node> {
    let node = shared().await?.node(Backend::Local).setting("network", json!("none"));
    node.flag(format!("--report-url=http://127.0.0.1:{port}/")).start().await
}

async fn record(fixture: &Path) -> Result<()> {
    // Nothing listens there.
    let node = node_reporting_to(free_port()).await?;
    node.case(async |c| {
        let mut pods = Vec::new();
        for (name, script) in [("deleted", "true"), ("failed", "exit 7"), ("running", IDLE)] {
            pods.push(c.start_with(name, json!({"labels": {"run": name}}), c.spec([c.sh(script)])).await?);
        }
        tokio::try_join!(c.ended("deleted"), c.ended("failed"), c.ready("running"))?;
        c.delete("pods/deleted").await?;
        let folder = node.root.join("reports");
        for (pod, count) in pods.iter().zip([3, 2, 1]) {
            let read = async || Ok(serde_json::from_slice(&fs::read(folder.join(format!("{}.json", pod.uid())))?)?);
            until("its reports", read, |file: &Value| file["undelivered"].as_array().map(Vec::len) == Some(count))
                .await?;
        }
        // The UIDs stay, as these pods are never made again.
        Placeholders::new(&node, &[])?.record(&folder, fixture, |_| true)
    })
    .await?;
    node.emptied().await
}

async fn open(fixture: &Path) -> Result<()> {
    let received = Arc::new(Mutex::new(Vec::<Value>::new()));
    let keep = received.clone();
    let receive = async move |body: String| keep.lock().push(serde_json::from_str(&body).unwrap());
    let listener = TcpListener::bind(("127.0.0.1", free_port())).await?;
    let node = node_reporting_to(listener.local_addr()?.port()).await?;
    let router = axum::Router::new().route("/", axum::routing::post(receive));
    let _server = AbortOnDropHandle::new(tokio::spawn(async { axum::serve(listener, router).await }));

    node.program.kill().await;
    let folder = node.root.join("reports");
    Placeholders::new(&node, &[])?.restore(fixture, &folder)?;
    node.program.start().await?;
    until("the reports to go", async || Ok(fs::read_dir(&folder)?.count()), |count| *count == 0).await?;

    // The node finds none of the pods in the cluster, and so ends the reports of each.
    let received = received.lock();
    for (name, end, exit_code) in
        [("deleted", "succeeded", json!(0)), ("failed", "failed", json!(7)), ("running", "unknown", Value::Null)]
    {
        let own: Vec<_> = received.iter().map(|event| &event["data"]).filter(|data| data["name"] == name).collect();
        assert_eq!(own.iter().map(|data| &data["state"]).collect::<Vec<_>>(), ["running", end, "cleanup"], "{name}");
        assert_eq!((&own[1]["exitCodes"]["main"], &own[1]["labels"]), (&exit_code, &json!({"run": name})));
    }
    Ok(())
}

//! Streams and callers cost a node a bounded amount of memory and files, and give them back.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};

use futures::{AsyncBufReadExt, StreamExt, TryStreamExt};
use kube::client::ConfigExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    vec![
        test!(a_gibibyte_through_exec_to_a_slow_reader),
        test!(log_followers_that_come_and_go),
        test!(unfinished_requests_without_credentials_take_little_memory),
        test!(silent_connections_lock_nobody_out),
    ]
}

const MIB: u64 = 1 << 20;

#[derive(Clone, Copy, Debug)]
struct Footprint {
    /// Resident memory, without the program's own pages.
    kib: u64,
    files: usize,
}

fn footprint(node: &Node) -> Result<Footprint> {
    let folder = format!("/proc/{}", node.program.pid().context("the node has ended")?);
    let status = fs::read_to_string(format!("{folder}/status"))?;
    let kib = status.split("RssAnon:").nth(1).and_then(|rest| rest.split_whitespace().next()).context("no RssAnon")?;
    Ok(Footprint { kib: kib.parse()?, files: fs::read_dir(format!("{folder}/fd"))?.count() })
}

/// The footprint once no stream is open, and no more than `files` files.
async fn at_rest(c: &Case, node: &Node, files: usize) -> Result<Footprint> {
    let path = format!("{}/proxy/metrics", c.node_path());
    let metrics = async || c.request(http::Method::GET, &path, None).await;
    until("the streams to close", metrics, |text| text.contains("outrigger_open_streams 0\n")).await?;
    until("the files to close", async || footprint(node), |now| now.files <= files).await
}

/// Connections to and from the API server are pooled, so their number wanders.
const POOLED_FILES: usize = 4;

async fn a_gibibyte_through_exec_to_a_slow_reader() -> Result<()> {
    let node = shared().await?.node(Backend::Local).start().await?;
    node.case(async |c| {
        c.start_ready("p", c.spec([c.sh(IDLE)])).await?;
        c.exec("p", "head -c 10000000 /dev/zero").await?;
        let before = at_rest(c, &node, usize::MAX).await?;

        // Over a WebSocket the API server cuts off the end for a reader this slow, from any kubelet.
        let mut kubectl = c.command(&["exec", "p", "--", "dd", "if=/dev/zero", "bs=1M", "count=1024"]);
        let mut kubectl = kubectl.env("KUBECTL_REMOTE_COMMAND_WEBSOCKETS", "false").spawn()?;
        let (mut output, mut piece, mut peak) = (kubectl.stdout.take().unwrap(), vec![0; MIB as usize], 0);
        for mebibyte in 0..1024 {
            within("more output", output.read_exact(&mut piece)).await??;
            // The reader's slowness. The long stalls fill every buffer on the way, the one near the end included.
            let stalls = matches!(mebibyte, 1 | 1022);
            tokio::time::sleep(Duration::from_millis(if stalls { 6000 } else { 10 })).await;
            peak = peak.max(footprint(&node)?.kib);
        }
        assert_eq!(within("the end", output.read(&mut piece)).await??, 0);
        assert!(kubectl.wait().await?.success());

        let after = at_rest(c, &node, before.files + POOLED_FILES).await?;
        println!("1 GiB through exec: before {before:?}, peak {peak} KiB, after {after:?}");
        assert!(peak < before.kib + 4096, "{before:?} grew to {peak} KiB");
        Ok(())
    })
    .await
}

async fn log_followers_that_come_and_go() -> Result<()> {
    let node = shared().await?.node(Backend::Local).start().await?;
    node.case(async |c| {
        c.start_ready("p", c.spec([c.sh(&format!("echo hello; {IDLE}"))])).await?;
        c.logged("p", "main", "hello").await?;
        let path = format!("/api/v1/namespaces/{}/pods/p/log?follow=true", c.namespace);
        let follow = async |_| {
            // A client each: a shared pool now and then hands out a connection that is not ready.
            let client = connect(&node.kubeconfig).await?;
            let mut lines = client.request_stream(http::Request::get(&path).body(Vec::new())?).await?.lines();
            assert_eq!(lines.try_next().await?.as_deref(), Some("hello"));
            anyhow::Ok((client, lines))
        };

        let mut seen = vec![at_rest(c, &node, usize::MAX).await?];
        for _ in 0..5 {
            // They connect a few at a time, or the API server's limit on a handshake would pass in its own queue.
            let followers = futures::stream::iter(0..200).map(follow).buffer_unordered(10).try_collect::<Vec<_>>();
            drop(within("200 followers", followers).await??);
            seen.push(at_rest(c, &node, seen[0].files + POOLED_FILES).await?);
        }
        println!("before and after each round of 200 followers: {seen:?}");
        // The allocator keeps what the first rounds have freed, for the later ones.
        assert!(seen[5].kib < seen[2].kib + 4096, "{seen:?}");
        Ok(())
    })
    .await
}

fn allow_many_files() -> Result<()> {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}

async fn unfinished_requests_without_credentials_take_little_memory() -> Result<()> {
    allow_many_files()?;
    let node = shared().await?.node(Backend::Mock).start().await?;
    let mut config = kube::Config::new(format!("https://{HOST}:{}", node.port).parse()?);
    config.accept_invalid_certs = true;
    let connector = tokio_rustls::TlsConnector::from(std::sync::Arc::new(config.rustls_client_config()?));
    let unfinished = format!("GET /pods HTTP/1.1\r\nx-long: {}", "a".repeat(200_000));
    node.case(async |c| {
        c.start_ready("p", c.spec([c.sh(IDLE)])).await?;
        let (before, mut peak, mut open) = (footprint(&node)?.kib, 0, Vec::new());
        for _ in 0..600 {
            let mut stream = connector.connect(HOST.into(), TcpStream::connect((HOST, node.port)).await?).await?;
            // The node may close it at any moment.
            let _ = within("the node to read", stream.write_all(unfinished.as_bytes())).await?;
            open.push(stream);
            peak = peak.max(footprint(&node)?.kib);
        }
        c.logs("p", &[]).await?;
        println!("600 unfinished requests: before {before} KiB, peak {peak} KiB");
        assert!(peak < before + 32 * 1024, "{before} KiB grew to {peak}");
        Ok(())
    })
    .await
}

async fn silent_connections_lock_nobody_out() -> Result<()> {
    allow_many_files()?;
    let monitoring = free_port();
    let node = shared().await?.node(Backend::Mock).flag(format!("--metrics-addr={HOST}:{monitoring}")).start().await?;
    node.case(async |c| {
        c.start_ready("p", c.spec([c.sh(IDLE)])).await?;
        let mut silent = Vec::new();
        for port in std::iter::repeat_n(node.port, 4200) {
            silent.push(within("a connection", TcpStream::connect((HOST, port))).await??);
        }
        c.logs("p", &[]).await?;
        for port in std::iter::repeat_n(monitoring, 600) {
            silent.push(within("a connection", TcpStream::connect((HOST, port))).await??);
        }
        assert_eq!(Caller::of(&format!("http://{HOST}:{monitoring}")).status("/livez").await?, 200);
        Ok(())
    })
    .await
}

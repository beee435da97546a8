//! exec, attach and port-forward, with kubectl on both its transports and with kube's WebSocket client.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use futures::SinkExt;
use futures::future::try_join_all;
use k8s_openapi::api::core::v1 as k8s;
use kube::Api;
use kube::api::{AttachParams, TerminalSize};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};

use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    vec![
        test!(kubectl_exec_carries_bytes_their_end_and_the_exit_code),
        test!(kubectl_forwards_many_connections_and_survives_one_that_is_cut),
        test!(a_client_that_leaves_takes_its_process_along),
        test!(kube_exec_carries_bytes_their_end_and_the_exit_code),
        test!(kube_resizes_a_terminal),
        test!(kube_forwards_ports_and_hears_of_a_closed_one),
        test!(an_idle_stream_is_closed_by_the_setting),
        test!(the_mock_answers_every_call),
    ]
}

/// Echoes each connection to port 7000.
const ECHO: &str = "nc -ll -p 7000 -e cat & until netstat -ltn | grep -q 7000; do sleep 0.1; done; echo listening";

/// The same kubectl command over WebSocket, which the API server translates, and over SPDY, which it passes on.
fn on_both_transports(c: &Case, args: &[&str]) -> [Command; 2] {
    ["true", "false"].map(|websockets| {
        let mut command = c.command(args);
        command.env("KUBECTL_REMOTE_COMMAND_WEBSOCKETS", websockets).env("KUBECTL_PORT_FORWARD_WEBSOCKETS", websockets);
        command
    })
}

fn pods(c: &Case) -> Api<k8s::Pod> {
    Api::namespaced(c.client.clone(), &c.namespace)
}

fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Runs `test` with a pod `p` on the shared `local` node, once the pod's port 7000 echoes.
async fn with_pod(test: impl AsyncFnOnce(&Case) -> Result<()>) -> Result<()> {
    let test = async |c: &Case| {
        c.start_ready("p", c.spec([c.sh(&format!("{ECHO}; {IDLE}"))])).await?;
        c.logged("p", "main", "listening").await?;
        within("the test", test(c)).await?
    };
    local().await?.case(test).await
}

async fn read_all(mut reader: impl AsyncRead + Unpin) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).await?;
    Ok(bytes)
}

/// Sends `bytes` and their end, while it reads the answer to its end.
async fn exchange(
    reader: impl AsyncRead + Unpin,
    mut writer: impl AsyncWrite + Unpin,
    bytes: &[u8],
) -> Result<Vec<u8>> {
    let send = async {
        writer.write_all(bytes).await?;
        anyhow::Ok(writer.shutdown().await?)
    };
    Ok(tokio::try_join!(read_all(reader), send)?.0)
}

/// A running `kubectl port-forward`, and where it listens.
async fn forward(mut command: Command) -> Result<(Child, SocketAddr)> {
    let mut child = command.spawn()?;
    let mut line = String::new();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).await?;
    Ok((child, line.split(' ').nth(2).context("kubectl does not forward")?.parse()?))
}

async fn kubectl_exec_carries_bytes_their_end_and_the_exit_code() -> Result<()> {
    with_pod(async |c| {
        let input = noise(1, 3 << 20);
        let args = ["exec", "-i", "p", "--", "sh", "-c", "cat; echo \"$0\" >&2; exit 42", "a b&c=%20"];
        for mut command in on_both_transports(c, &args) {
            let finished = Finished::of(&mut command, &input).await?;
            assert_eq!(
                (finished.code, &*finished.err),
                (Some(42), "a b&c=%20\ncommand terminated with exit code 42\n")
            );
            assert!(finished.bytes == input, "{} bytes came back", finished.bytes.len());
        }
        for mut command in on_both_transports(c, &["exec", "-i", "p", "--", "echo", "no input wanted"]) {
            assert_eq!(Finished::of(&mut command, &input).await?.success()?, "no input wanted\n");
        }
        Ok(())
    })
    .await
}

async fn kubectl_forwards_many_connections_and_survives_one_that_is_cut() -> Result<()> {
    with_pod(async |c| {
        for command in on_both_transports(c, &["port-forward", "--address=127.0.0.1", "p", ":7000"]) {
            let (_kubectl, address) = forward(command).await?;
            let mut cut = TcpStream::connect(address).await?;
            cut.write_all(&noise(0, 50_000)).await?;
            cut.read_u8().await?;
            drop(cut);

            // Each is accepted before the next comes, or the short backlog of busybox's nc would overflow.
            let mut connections = Vec::new();
            for seed in 0..24 {
                let (mut reader, mut writer) = TcpStream::connect(address).await?.into_split();
                writer.write_u8(seed).await?;
                assert_eq!(reader.read_u8().await?, seed);
                connections.push(async move {
                    let sent = noise(seed.into(), 200_000);
                    let echo = exchange(reader, writer, &sent).await?;
                    assert!(echo == sent, "{} bytes came back", echo.len());
                    anyhow::Ok(())
                });
            }
            try_join_all(connections).await?;
        }
        Ok(())
    })
    .await
}

async fn a_client_that_leaves_takes_its_process_along() -> Result<()> {
    with_pod(async |c| {
        let sleepers = async || c.exec("p", "ps -o args | grep -c '^sleep 9999' || true").await;
        for mut command in on_both_transports(c, &["exec", "-i", "p", "--", "sleep", "9999"]) {
            let kubectl = command.spawn()?;
            until("the process to start", sleepers, |count| count == "1\n").await?;
            drop(kubectl);
            until("the process to end", sleepers, |count| count == "0\n").await?;
        }

        // Its leaving is stuck behind input that the process never reads.
        let [_, mut spdy] = on_both_transports(c, &["exec", "-i", "p", "--", "sleep", "9999"]);
        let kubectl = spdy.stdin(std::fs::File::open("/dev/zero")?).spawn()?;
        until("the process to start", sleepers, |count| count == "1\n").await?;
        drop(kubectl);
        until("the process to end", sleepers, |count| count == "0\n").await?;
        Ok(())
    })
    .await
}

async fn kube_exec_carries_bytes_their_end_and_the_exit_code() -> Result<()> {
    with_pod(async |c| {
        let command = ["sh", "-c", "cat; echo oops >&2; exit 7"];
        let mut process = pods(c).exec("p", command, &AttachParams::default().stdin(true)).await?;
        let (input, status) = (noise(2, 1 << 20), process.take_status().unwrap());
        let echo = exchange(process.stdout().unwrap(), process.stdin().unwrap(), &input);
        let (echo, errors) = tokio::try_join!(echo, read_all(process.stderr().unwrap()))?;
        assert!(echo == input, "{} bytes came back", echo.len());
        assert_eq!(errors, b"oops\n");
        let cause = status.await.unwrap().details.unwrap().causes.unwrap().remove(0);
        assert_eq!((cause.reason.unwrap(), cause.message.unwrap()), ("ExitCode".into(), "7".into()));
        Ok(())
    })
    .await
}

async fn kube_resizes_a_terminal() -> Result<()> {
    with_pod(async |c| {
        let command = ["sh", "-c", "while :; do stty size; sleep 0.1; done"];
        let mut process = pods(c).exec("p", command, &AttachParams::interactive_tty()).await?;
        let (mut sizes, mut lines) =
            (process.terminal_size().unwrap(), BufReader::new(process.stdout().unwrap()).lines());
        for (width, height) in [(80, 24), (132, 50)] {
            sizes.send(TerminalSize { width, height }).await?;
            while lines.next_line().await?.context("the terminal has closed")? != format!("{height} {width}") {}
        }
        Ok(())
    })
    .await
}

async fn kube_forwards_ports_and_hears_of_a_closed_one() -> Result<()> {
    with_pod(async |c| {
        let mut forwarder = pods(c).portforward("p", &[7000, 7001]).await?;
        let error = forwarder.take_error(7001).unwrap().await.context("no error for the closed port")?;
        assert!(error.contains("error forwarding port 7001") && error.contains("refused"), "{error}");

        let (mut reader, mut writer) = tokio::io::split(forwarder.take_stream(7000).unwrap());
        let (sent, mut echo) = (noise(3, 1 << 20), vec![0; 1 << 20]);
        tokio::try_join!(writer.write_all(&sent), reader.read_exact(&mut echo))?;
        assert!(echo == sent);
        Ok(())
    })
    .await
}

async fn an_idle_stream_is_closed_by_the_setting() -> Result<()> {
    let node = shared().await?.node(Backend::Mock).flag("--stream-idle-timeout=1s").start().await?;
    node.case(async |c| {
        c.start_ready("p", c.spec([c.sh(IDLE)])).await?;
        let mut process = pods(c).attach("p", &AttachParams::default()).await?;
        assert_eq!(within("the stream to close", read_all(process.stdout().unwrap())).await??, b"");
        assert!(c.pod("p").await?.is_running("main"));
        Ok(())
    })
    .await
}

async fn the_mock_answers_every_call() -> Result<()> {
    let test = async |c: &Case| {
        c.start_ready("p", c.spec([c.sh(IDLE)])).await?;
        assert_eq!(c.logs("p", &[]).await?, "mock: main started\n");
        for mut command in on_both_transports(c, &["exec", "-i", "p", "--", "tar", "x"]) {
            assert_eq!(Finished::of(&mut command, &noise(4, 1 << 20)).await?.success()?, "mock: ran tar x\n");
        }
        for command in on_both_transports(c, &["port-forward", "--address=127.0.0.1", "p", ":80"]) {
            let (_kubectl, address) = forward(command).await?;
            let answer = Caller::of(&format!("http://{address}")).call("GET", "/").await?;
            assert_eq!(answer, (200, format!("mock: {}/p port 80\n", c.namespace)));
        }
        let run = format!("{}/proxy/run/{}/p/main?cmd=ls+-l", c.node_path(), c.namespace);
        assert_eq!(c.request(http::Method::POST, &run, None).await?, "mock: ran ls -l\n");
        Ok(())
    };
    mock().await?.case(test).await
}

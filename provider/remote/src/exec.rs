//! Exec and attach, over a WebSocket to the other cluster.
//!
//! kube's own client reads nothing while it sends, so a command that echoes much input would block for ever.

use std::time::Duration;

use bytes::{Buf, BufMut, BytesMut};
use futures::{SinkExt, StreamExt};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;
use kube::api::AttachParams;
use outrigger_contract::{AttemptId, ContainerState, Error, Process, Result, Streams, TerminalSize};
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
use tokio::sync::watch;
use tokio_tungstenite::tungstenite::Message;

use crate::cluster::{Cluster, within_deadline};
use crate::names;
use crate::remote_pod::RemotePod;

/// Each message begins with its channel.
const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;
const RESIZE: u8 = 4;
const CLOSE: u8 = 255;
const BUFFER_BYTES: usize = 32 << 10;
/// Keeps proxies from closing a silent session.
const PING_PERIOD: Duration = Duration::from_secs(30);

fn exit_code(status: &[u8]) -> Result<i32> {
    let status: Status = serde_json::from_slice(status).map_err(|error| Error::retry(error.to_string()))?;
    let mut causes = status.details.into_iter().flat_map(|details| details.causes.unwrap_or_default());
    let code = causes.find(|cause| cause.reason.as_deref() == Some("ExitCode")).and_then(|it| it.message?.parse().ok());
    let code = code.or((status.status.as_deref() == Some("Success")).then_some(0));
    code.ok_or_else(|| Error::rejected(status.message.unwrap_or_default()))
}

/// Without a command, it attaches.
pub(crate) async fn open(
    cluster: &Cluster,
    pod: &RemotePod,
    attempt: &AttemptId,
    command: Option<&[String]>,
    streams: Streams,
) -> Result<Process> {
    let status = pod.status.containers.iter().find(|it| it.name == attempt.container && it.attempt == attempt.number);
    if !status.is_some_and(|status| matches!(status.state, ContainerState::Running { .. })) {
        return Err(Error::not_found(format!("container {} is not running", attempt.container)));
    }
    let Streams { stdin, stdout, stderr, tty } = streams;
    let options = AttachParams::default().container(&*attempt.container).tty(tty);
    // The API server wants at least one stream.
    let options = options.stdin(stdin).stdout(stdout || !stderr).stderr(stderr);
    let (pods, name) =
        (kube::core::Request::new(format!("/api/v1/namespaces/{}/pods", pod.namespace)), names::pod(&pod.id.uid));
    let request = command.map_or_else(|| pods.attach(&name, &options), |command| pods.exec(&name, command, &options));
    let connect = async { cluster.client.connect(request.map_err(kube::Error::BuildRequest)?).await };
    let connection = within_deadline("reach the container", connect).await?;
    let closes_streams = connection.supports_stream_close();
    let (mut sink, mut messages) = connection.into_stream().split();

    let [(input, mut from_caller), (output, mut to_output), (errors, mut to_errors)] =
        [(); 3].map(|()| duplex(BUFFER_BYTES));
    let (sizes, mut size) = watch::channel(TerminalSize { width: 0, height: 0 });
    let send = async move {
        let (mut has_input, mut pings) =
            (stdin, tokio::time::interval_at(tokio::time::Instant::now() + PING_PERIOD, PING_PERIOD));
        loop {
            let mut data = BytesMut::with_capacity(if has_input { BUFFER_BYTES } else { 1 });
            data.put_u8(STDIN);
            let message = tokio::select! {
                read = from_caller.read_buf(&mut data), if has_input => {
                    has_input = read.is_ok_and(|length| length > 0);
                    match (has_input, closes_streams) {
                        (true, _) => Message::Binary(data.freeze()),
                        (false, true) => Message::Binary(vec![CLOSE, STDIN].into()),
                        (false, false) => continue,
                    }
                }
                Ok(()) = size.changed() => {
                    let TerminalSize { width, height } = *size.borrow();
                    Message::Binary(format!("{}{{\"Width\":{width},\"Height\":{height}}}", char::from(RESIZE)).into())
                }
                _ = pings.tick() => Message::Ping(Default::default()),
            };
            if sink.send(message).await.is_err() {
                // The reader learns why, or still gets the exit code.
                drop(from_caller);
                return std::future::pending().await;
            }
        }
    };
    let receive = async move {
        while let Some(Ok(message)) = messages.next().await {
            let Message::Binary(mut bytes) = message else { continue };
            // Output that nobody reads any more is dropped.
            let _ = match bytes.try_get_u8() {
                Ok(STDOUT) => to_output.write_all(&bytes).await,
                Ok(STDERR) => to_errors.write_all(&bytes).await,
                Ok(STATUS) if !bytes.is_empty() => return exit_code(&bytes),
                _ => Ok(()),
            };
        }
        Err(Error::retry("the connection to the remote cluster was lost"))
    };
    let mut process = Process::new(async move {
        tokio::select! {
            code = receive => code,
            never = send => never,
        }
    });
    process.stdin = stdin.then(|| Box::new(input) as _);
    process.stdout = stdout.then(|| Box::new(output) as _);
    process.stderr = stderr.then(|| Box::new(errors) as _);
    process.resize = tty.then(|| Box::new(move |size| sizes.send_modify(|last| *last = size)) as _);
    Ok(process)
}

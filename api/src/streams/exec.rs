//! exec and attach.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::response::Response;
use http::request::Parts;
use outrigger_contract::{AttemptId, PodUid, Process, Reader, Result, Streams, TerminalSize};
use serde::Deserialize;
use serde_json::json;
use tokio::time::timeout;
use tracing::{Instrument, debug, info_span};

use super::multiplexer::{Channel, Input, Multiplexer, Output};
use super::upgrade::{Channels, Protocols, Upgrade};
use crate::error::HttpError;
use crate::limits;
use crate::routes::{Api, Shared};
use crate::target::{self, Parameters, Target};

const V1: &str = "channel.k8s.io";
const V2: &str = "v2.channel.k8s.io";
const V3: &str = "v3.channel.k8s.io";
pub(super) const V4: &str = "v4.channel.k8s.io";
pub(super) const V4_BASE64: &str = "v4.base64.channel.k8s.io";
const V5: &str = "v5.channel.k8s.io";
const PROTOCOLS: Protocols =
    Protocols { spdy: &[V5, V4, V3, V2, V1], websocket: &[V5, V4, V4_BASE64, V1, "base64.channel.k8s.io"] };

/// SPDY's names for the channels, in the order of their WebSocket numbers.
const STREAM_TYPES: [&str; 5] = ["stdin", "stdout", "stderr", "error", "resize"];
/// How long a start waits for the terminal's size, so that the process can have it from its first moments.
const FIRST_SIZE_TIME: Duration = Duration::from_millis(100);

pub(crate) async fn exec(
    State(api): Shared,
    Path(target): Path<Target>,
    Query(parameters): Query<Parameters>,
    request: Parts,
) -> Result<Response, HttpError> {
    let command: Vec<_> = parameters.all("command").map(String::from).collect();
    if command.is_empty() {
        return Err(HttpError::bad_request("you must specify a command"));
    }
    start_session(api, target, &parameters, request, Some(command)).await
}

pub(crate) async fn attach(
    State(api): Shared,
    Path(target): Path<Target>,
    Query(parameters): Query<Parameters>,
    request: Parts,
) -> Result<Response, HttpError> {
    start_session(api, target, &parameters, request, None).await
}

async fn start_session(
    api: Arc<Api>,
    target: Target,
    parameters: &Parameters,
    request: Parts,
    command: Option<Vec<String>>,
) -> Result<Response, HttpError> {
    let [stdin, stdout, stderr, tty] = ["input", "output", "error", "tty"].map(|it| parameters.first(it) == Some("1"));
    let asked = Streams { stdin, stdout, stderr: stderr && !tty, tty };
    if !(asked.stdin || asked.stdout || asked.stderr) {
        return Err(HttpError::bad_request("you must specify at least 1 of stdin, stdout, stderr"));
    }
    let (uid, pod) = target.require(&*api.node)?;
    let attempt = target.running_attempt(&pod)?;
    // Whether the main process has a terminal was settled when it started.
    let tty = if command.is_some() { tty } else { target::has_terminal(&pod, &target.container) == Some(true) };
    let streams = Streams { tty, stderr: asked.stderr && !tty, ..asked };

    let upgrade = Upgrade::negotiate(request, &PROTOCOLS).await?;
    let span = info_span!(
        "pod.stream",
        kind = if command.is_some() { "exec" } else { "attach" },
        k8s.pod.uid = %uid,
        k8s.container.name = &*attempt.container,
    );
    let ends_with_input = command.is_none() && stdin && !tty && target::keeps_input_open(&pod, &target.container);
    let session = Session {
        api: Arc::clone(&api),
        uid,
        attempt,
        command,
        asked,
        streams,
        ends_with_input,
        protocol: upgrade.protocol,
    };
    Ok(upgrade
        .start(&api, STREAM_TYPES.len(), |multiplexer, channels| session.run(multiplexer, channels).instrument(span)))
}

struct Session {
    api: Arc<Api>,
    uid: PodUid,
    attempt: AttemptId,
    /// `None` attaches.
    command: Option<Vec<String>>,
    /// What the client has asked for, and so opens channels for.
    asked: Streams,
    /// What the backend is asked for.
    streams: Streams,
    /// The process will never see the end of this client's input, so that end detaches the client.
    ends_with_input: bool,
    protocol: &'static str,
}

impl Session {
    async fn run(self, multiplexer: Arc<Multiplexer>, channels: Channels) {
        let channels = timeout(self.api.timeouts.creation, self.accept_channels(channels)).await;
        let Ok(Some([stdin, stdout, stderr, Some(status), resize])) = channels else {
            debug!("a client has not opened the streams that it asked for");
            return multiplexer.close();
        };
        let [(stdin, stdin_out), (resize, resize_out)] =
            [stdin, resize].map(|channel| channel.map(|Channel { input, output }| (input, output)).unzip());
        let [stdout, stderr] = [stdout, stderr].map(|channel| channel.map(|channel| channel.output));
        let Channel { input, output: status } = status;
        drop(input);

        let outcome = tokio::select! {
            outcome = self.relay(stdin, stdout.as_ref(), stderr.as_ref(), resize) => outcome,
            () = status.was_reset() => return,
        };
        // kubectl takes any other outcome of an attach for a failure to attach, and prints the log again.
        let outcome = outcome.map(|code| if self.command.is_some() { code } else { 0 });
        if let Some(exit_status) = exit_status(self.protocol, outcome) {
            status.send(exit_status).await;
        }
        for output in [stdout, stderr, stdin_out, resize_out, Some(status)].into_iter().flatten() {
            output.end().await;
        }
    }

    /// The channels that were asked for, in the order of [`STREAM_TYPES`].
    async fn accept_channels(&self, channels: Channels) -> Option<[Option<Channel>; 5]> {
        let Streams { stdin, stdout, stderr, tty } = self.asked;
        let mut wanted = [stdin, stdout, stderr, true, tty];
        let mut found = [const { None }; STREAM_TYPES.len()];
        match channels {
            Channels::Numbered(channels) => {
                for ((place, wanted), channel) in found.iter_mut().zip(wanted).zip(channels) {
                    *place = wanted.then_some(channel);
                }
                // An empty first message tells the client that the connection is ready.
                found[1..].iter().flatten().next()?.output.send("").await;
            }
            Channels::Opened(mut opened) => {
                wanted[4] &= !matches!(self.protocol, V1 | V2);
                while wanted.contains(&true) {
                    let (headers, channel) = opened.recv().await?;
                    let stream_type =
                        STREAM_TYPES.iter().position(|stream_type| headers.get("streamtype") == Some(stream_type));
                    if let Some(stream_type) = stream_type.filter(|stream_type| wanted[*stream_type]) {
                        (wanted[stream_type], found[stream_type]) = (false, Some(channel));
                    }
                }
            }
        }
        Some(found)
    }

    /// Starts or joins the process, and carries its streams until it has ended and its output is sent.
    async fn relay(
        &self,
        stdin: Option<Input>,
        stdout: Option<&Output>,
        stderr: Option<&Output>,
        resize: Option<Input>,
    ) -> Result<i32> {
        let mut sizes = TerminalSizes { input: resize, text: Vec::new() };
        let first_size = timeout(FIRST_SIZE_TIME, sizes.next()).await.ok().flatten();
        let access = self.api.node.access();
        let Process { stdin: writer, stdout: out, stderr: err, resize, exit, .. } = match &self.command {
            Some(command) => access.exec(&self.uid, &self.attempt, command, self.streams).await?,
            None => access.attach(&self.uid, &self.attempt, self.streams).await?,
        };

        let resizing = async move {
            let Some(resize) = resize else { return };
            first_size.into_iter().for_each(&resize);
            while let Some(size) = sizes.next().await {
                resize(size);
            }
        };
        let feeding = async move {
            if let (Some(input), Some(mut writer)) = (stdin, writer) {
                // A process may close its input early.
                let _ = input.copy_to(&mut writer).await;
            }
        };
        let from_client = async {
            tokio::join!(resizing, feeding);
            if self.ends_with_input { Ok(0) } else { pending().await }
        };
        // Errors go first: `kubectl cp` quits at the end of its archive.
        let to_client = async { tokio::join!(biased; exit, send_output(err, stderr), send_output(out, stdout)).0 };
        tokio::select! {
            biased;
            detached = from_client => detached,
            outcome = to_client => outcome,
        }
    }
}

async fn send_output(reader: Option<Reader>, output: Option<&Output>) {
    if let (Some(reader), Some(output)) = (reader, output) {
        output.copy_from(reader).await;
    }
}

/// What the status channel says: a `Status` from version 4 on, and before that the text of a failure.
fn exit_status(protocol: &str, outcome: Result<i32>) -> Option<String> {
    let status = match outcome {
        Ok(0) => json!({"metadata": {}, "status": "Success"}),
        Ok(code) => {
            // Clients read the code as one byte.
            let code = u8::try_from(code).unwrap_or(u8::MAX);
            json!({
                "metadata": {},
                "status": "Failure",
                "reason": "NonZeroExitCode",
                "message": format!("command terminated with non-zero exit code: {code}"),
                "details": {"causes": [{"reason": "ExitCode", "message": code.to_string()}]},
            })
        }
        Err(error) => json!({
            "metadata": {},
            "status": "Failure",
            "reason": "InternalError",
            "code": 500,
            "message": format!("Internal error occurred: {error}"),
            "details": {"causes": [{"message": error.to_string()}]},
        }),
    };
    match protocol {
        V5 | V4 | V4_BASE64 => Some(status.to_string()),
        _ => status["message"].as_str().map(String::from),
    }
}

/// The terminal sizes on a resize channel: JSON objects one after another, cut anywhere.
struct TerminalSizes {
    input: Option<Input>,
    text: Vec<u8>,
}

impl TerminalSizes {
    /// Safe to cancel. Nonsense ends the sizes, and nothing else.
    async fn next(&mut self) -> Option<TerminalSize> {
        #[derive(Deserialize)]
        struct Size {
            #[serde(default, alias = "Width")]
            width: u16,
            #[serde(default, alias = "Height")]
            height: u16,
        }

        loop {
            let mut values = serde_json::Deserializer::from_slice(&self.text).into_iter();
            match values.next() {
                Some(Ok(Size { width, height })) => {
                    self.text.drain(..values.byte_offset());
                    return Some(TerminalSize { width, height });
                }
                Some(Err(error)) if !error.is_eof() => self.input = None,
                _ if self.text.len() > limits::RESIZE_BYTES => self.input = None,
                _ => {}
            }
            self.text.extend(self.input.as_mut()?.next().await?);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn sizes_may_be_cut_anywhere_and_spelt_either_way() {
        let (multiplexer, _outgoing) = Multiplexer::new();
        let Channel { input, output: _output } = multiplexer.open(4).unwrap();
        for piece in [r#"{"Width":80,"Hei"#, "ght\":24}\n{\"width\":1,\"height\":2}", "nonsense"] {
            multiplexer.deliver(4, piece.into()).await;
        }
        let mut sizes = TerminalSizes { input: Some(input), text: Vec::new() };
        assert_eq!(sizes.next().await, Some(TerminalSize { width: 80, height: 24 }));
        assert_eq!(sizes.next().await, Some(TerminalSize { width: 1, height: 2 }));
        assert_eq!(sizes.next().await, None);
    }

    #[test]
    fn old_protocols_hear_only_of_failure() {
        assert_eq!(exit_status(V3, Ok(0)), None);
        assert_eq!(exit_status(V3, Ok(3)).unwrap(), "command terminated with non-zero exit code: 3");
    }
}

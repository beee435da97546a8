//! The one connection to the relay, made again whenever it breaks.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http_body_util::Empty;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use outrigger_contract::Result;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::relay_client::Transport;
use super::{Settings, install, ssh};
use crate::protocol::frames::{self, Channel};
use crate::protocol::requests::{self, Request};

const PING_PERIOD: Duration = Duration::from_secs(30);
const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(120);
/// Sites lock an account or ban an address after a few refused logins, but one refusal may be a passing fault.
const PAUSES_AFTER_REFUSAL: [Duration; 2] = [Duration::from_secs(60), Duration::from_secs(3600)];
const CONTROL_MASTER_PERIOD: Duration = Duration::from_secs(2);

#[derive(Clone)]
struct Connected {
    sender: SendRequest<Empty<Bytes>>,
    architecture: &'static str,
}

/// `None` while a connection is being made.
type State = Option<Result<Connected>>;

pub(super) struct RelayConnection {
    state: watch::Receiver<State>,
    _reconnecting: AbortOnDropHandle<()>,
}

impl RelayConnection {
    pub(super) fn new(settings: Arc<Settings>) -> Self {
        let (publisher, state) = watch::channel(None);
        Self { state, _reconnecting: AbortOnDropHandle::new(tokio::spawn(keep_connected(settings, publisher))) }
    }

    async fn connected(&self) -> Result<Connected> {
        let mut state = self.state.clone();
        let known = state.wait_for(Option::is_some).await.ok().and_then(|state| state.clone());
        known.unwrap_or_else(|| Err(frames::connection_error("the node is stopping")))
    }

    /// The login host's, as `uname -m` prints it.
    pub(super) async fn architecture(&self) -> Result<&'static str> {
        Ok(self.connected().await?.architecture)
    }
}

#[async_trait]
impl Transport for RelayConnection {
    async fn open(&self, request: &Request) -> Result<Channel> {
        let connect = http::Request::connect("relay:1").body(Empty::new()).map_err(frames::connection_error)?;
        let response = self.connected().await?.sender.send_request(connect).await.map_err(frames::connection_error)?;
        let mut channel =
            frames::channel(TokioIo::new(hyper::upgrade::on(response).await.map_err(frames::connection_error)?));
        frames::send(&mut channel, request).await?;
        Ok(channel)
    }
}

async fn keep_connected(settings: Arc<Settings>, state: watch::Sender<State>) {
    let (mut backoff, mut was_refused) = (MIN_BACKOFF, false);
    loop {
        let (began, had_master) = (Instant::now(), was_refused && ssh::has_control_master(&settings).await);
        match connect_until_closed(&settings, &state).await {
            Ok(()) => {
                tracing::warn!("the connection to the login host has ended; making another");
                state.send_replace(None);
                (backoff, was_refused) = (MIN_BACKOFF, false);
                sleep_until(began + backoff).await;
            }
            Err(error) if error.reason() == Some(ssh::LOGIN_NEEDED) => {
                tracing::warn!("{error}");
                state.send_replace(Some(Err(error)));
                let pause = PAUSES_AFTER_REFUSAL[usize::from(std::mem::replace(&mut was_refused, true))];
                let _ = timeout(pause, new_control_master(&settings, had_master)).await;
            }
            Err(error) => {
                tracing::warn!("{error}");
                state.send_replace(Some(Err(error)));
                sleep(backoff).await;
                backoff = MAX_BACKOFF.min(backoff * 2);
            }
        }
    }
}

/// `had_master` says that one was there during the last try, and did not help.
async fn new_control_master(settings: &Settings, mut had_master: bool) {
    loop {
        sleep(CONTROL_MASTER_PERIOD).await;
        let has_master = ssh::has_control_master(settings).await;
        if has_master && !had_master {
            return;
        }
        had_master = has_master;
    }
}

/// Connects, and returns when that connection has ended.
async fn connect_until_closed(settings: &Settings, state: &watch::Sender<State>) -> Result<()> {
    let install::RunningRelay { process: _process, streams, architecture } = install::start(settings).await?;
    let mut builder = Builder::new(TokioExecutor::new());
    builder.timer(TokioTimer::new()).max_frame_size(frames::PIPE_BYTES as u32).keep_alive_while_idle(true);
    builder.keep_alive_interval(PING_PERIOD).keep_alive_timeout(PING_PERIOD);
    builder
        .initial_stream_window_size(requests::STREAM_WINDOW)
        .initial_connection_window_size(requests::CONNECTION_WINDOW);
    let (sender, connection) = builder.handshake(TokioIo::new(streams)).await.map_err(frames::connection_error)?;
    state.send_replace(Some(Ok(Connected { sender, architecture })));
    let _ = connection.await;
    Ok(())
}

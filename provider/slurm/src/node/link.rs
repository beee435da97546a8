//! The one connection to the relay, made again whenever it breaks.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Empty;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use outrigger_contract::{Error, Result};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::install;
use crate::Settings;
use crate::relay::{self, Request};
use crate::wire::{self, Channel};

const PING_PERIOD: Duration = Duration::from_secs(30);
/// Longer than the relay bears with a command.
const CALL_PATIENCE: Duration = Duration::from_secs(150);
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// Sites ban addresses that keep failing to log in.
const LONGEST_PAUSE: Duration = Duration::from_secs(120);

#[derive(Clone)]
struct Connected {
    sender: SendRequest<Empty<Bytes>>,
    architecture: &'static str,
}

/// `None` while a connection is being made.
type State = Option<Result<Connected>>;

pub(super) struct Link {
    state: watch::Receiver<State>,
    _keeper: AbortOnDropHandle<()>,
}

impl Link {
    pub(super) fn new(settings: Arc<Settings>) -> Self {
        let (publisher, state) = watch::channel(None);
        Self { state, _keeper: AbortOnDropHandle::new(tokio::spawn(keep_connected(settings, publisher))) }
    }

    async fn connected(&self) -> Result<Connected> {
        let mut state = self.state.clone();
        let settled = state.wait_for(Option::is_some).await.ok().and_then(|state| state.clone());
        settled.unwrap_or_else(|| Err(wire::broken("the node is stopping")))
    }

    /// The login host's, as `uname -m` spells it.
    pub(super) async fn architecture(&self) -> Result<&'static str> {
        Ok(self.connected().await?.architecture)
    }

    /// Sends a request on a stream of its own. Dropping the stream ends what the request began.
    pub(super) async fn open(&self, request: &Request) -> Result<Channel> {
        let connect = http::Request::connect("relay:1").body(Empty::new()).map_err(wire::broken)?;
        let response = self.connected().await?.sender.send_request(connect).await.map_err(wire::broken)?;
        let mut channel = wire::channel(TokioIo::new(hyper::upgrade::on(response).await.map_err(wire::broken)?));
        wire::send(&mut channel, request).await?;
        Ok(channel)
    }

    /// Sends a request and waits for its first answer.
    pub(super) async fn begin<T: DeserializeOwned>(&self, request: Request) -> Result<(T, Channel)> {
        let exchange = async {
            let mut channel = self.open(&request).await?;
            Ok((wire::answer(&mut channel).await?, channel))
        };
        timeout(CALL_PATIENCE, exchange).await.map_err(|_| Error::retry("the login host does not answer"))?
    }

    pub(super) async fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        Ok(self.begin(request).await?.0)
    }
}

async fn keep_connected(settings: Arc<Settings>, state: watch::Sender<State>) {
    let mut pause = SHORTEST_PAUSE;
    loop {
        let began = Instant::now();
        match hold(&settings, &state).await {
            Ok(()) => {
                tracing::warn!("the connection to the login host has ended; making another");
                state.send_replace(None);
                pause = SHORTEST_PAUSE;
                sleep_until(began + pause).await;
            }
            Err(error) => {
                tracing::warn!("{error}");
                state.send_replace(Some(Err(error)));
                sleep(pause).await;
                pause = LONGEST_PAUSE.min(pause * 2);
            }
        }
    }
}

/// Connects, and returns when that connection has ended.
async fn hold(settings: &Settings, state: &watch::Sender<State>) -> Result<()> {
    let install::Started { process: _process, streams, architecture } = install::start(settings).await?;
    let mut builder = Builder::new(TokioExecutor::new());
    builder.timer(TokioTimer::new()).max_frame_size(wire::PIPE_BYTES as u32).keep_alive_while_idle(true);
    builder.keep_alive_interval(PING_PERIOD).keep_alive_timeout(PING_PERIOD);
    builder.initial_stream_window_size(relay::STREAM_WINDOW).initial_connection_window_size(relay::CONNECTION_WINDOW);
    let (sender, connection) = builder.handshake(TokioIo::new(streams)).await.map_err(wire::broken)?;
    state.send_replace(Some(Ok(Connected { sender, architecture })));
    let _ = connection.await;
    Ok(())
}

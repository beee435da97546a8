//! Accepts TLS connections, and passes their authorized requests to the routes.

use std::convert::Infallible;
use std::error::Error;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use futures::StreamExt;
use futures::stream::BoxStream;
use http::header::CONNECTION;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use outrigger_contract::Connection;
use parking_lot::Mutex;
use rustix::net::sockopt;
use rustls::pki_types::CertificateDer;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::io::InspectReader;
use tower::ServiceExt;
use tracing::{debug, warn};

use crate::routes::{self, Api};
use crate::streams::Timeouts;
use crate::{Node, Reviewer, Tls, Unauthenticated, UnauthenticatedConnection, auth, limits};

/// The pause after a failed `accept`, which usually means that no file descriptor is left.
const ACCEPT_PAUSE: Duration = Duration::from_millis(250);
/// The silence after which TCP asks whether the peer's machine is still there.
const TCP_KEEPALIVE: Duration = Duration::from_secs(15);

/// The kubelet API of one node.
pub struct Server {
    node: Arc<dyn Node>,
    reviewer: Arc<dyn Reviewer>,
    tls: Arc<Tls>,
    timeouts: Timeouts,
}

impl Server {
    /// A server with the kubelet's time-outs.
    pub fn new(node: Arc<dyn Node>, reviewer: Arc<dyn Reviewer>, tls: Arc<Tls>) -> Self {
        Self { node, reviewer, tls, timeouts: Timeouts::default() }
    }

    /// How long an exec, attach or port-forward may be silent, and how long its client may take to open its streams.
    /// Zero is no limit.
    #[must_use]
    pub fn stream_timeouts(mut self, idle: Duration, creation: Duration) -> Self {
        self.timeouts = Timeouts::new(idle, creation);
        self
    }

    /// Answers the callers of `listener` until this future is dropped.
    pub async fn serve(self, listener: TcpListener) -> Infallible {
        let accept = futures::stream::unfold(listener, async |listener| {
            loop {
                match listener.accept().await.and_then(|(socket, address)| Ok((set_options(socket)?, address))) {
                    Ok((socket, address)) => return Some(((Box::new(socket) as _, address), listener)),
                    Err(error) => {
                        warn!(%error, "the kubelet API cannot accept a connection");
                        sleep(ACCEPT_PAUSE).await;
                    }
                }
            }
        });
        self.serve_connections(accept.boxed()).await
    }

    /// The same for connections from elsewhere, each with its caller's address.
    pub async fn serve_connections(
        self,
        mut accepted: BoxStream<'static, (Box<dyn Connection>, SocketAddr)>,
    ) -> Infallible {
        let filter = Arc::new(AuthFilter::new(self));
        let slots = Arc::new(Semaphore::new(limits::CONNECTIONS));
        let unauthenticated = Arc::new(Unauthenticated::default());
        let mut connections = JoinSet::new();
        let mut full = false;
        loop {
            let (socket, address) = tokio::select! {
                Some(_) = connections.join_next() => continue,
                Some(accepted) = accepted.next() => accepted,
                else => return std::future::pending().await,
            };
            let Ok(slot) = Arc::clone(&slots).try_acquire_owned() else {
                if !std::mem::replace(&mut full, true) {
                    warn!(limit = limits::CONNECTIONS, "the kubelet API has too many connections, and closes new ones");
                }
                continue;
            };
            full = false;
            let share = unauthenticated.add(address.ip()).await;
            let filter = Arc::clone(&filter);
            connections.spawn(async move {
                if let Err(error) = filter.serve_connection(socket, slot, share).await {
                    debug!(%address, %error, "a connection to the kubelet API has failed");
                }
            });
        }
    }
}

fn set_options(socket: TcpStream) -> io::Result<TcpStream> {
    socket.set_nodelay(true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, TCP_KEEPALIVE)?;
    sockopt::set_tcp_keepintvl(&socket, TCP_KEEPALIVE)?;
    Ok(socket)
}

/// One connection. Each request holds it, so that an upgraded connection still counts against the limit.
#[derive(Default)]
pub(crate) struct Peer {
    certificates: OnceLock<Vec<CertificateDer<'static>>>,
    /// Given up at the first request that is authorized.
    unauthenticated: Mutex<Option<UnauthenticatedConnection>>,
    _slot: Option<OwnedSemaphorePermit>,
}

/// Every request passes this check on its way to the routes.
pub(crate) struct AuthFilter {
    server: Server,
    router: Router,
}

impl AuthFilter {
    pub(crate) fn new(server: Server) -> Self {
        Self { router: routes::router(Api::new(Arc::clone(&server.node), server.timeouts)), server }
    }

    async fn serve_connection(
        &self,
        socket: Box<dyn Connection>,
        slot: OwnedSemaphorePermit,
        share: UnauthenticatedConnection,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        let must_close = share.must_close();
        let peer = Arc::new(Peer { unauthenticated: Mutex::new(Some(share)), _slot: Some(slot), ..Peer::default() });
        let still_unauthorized = async {
            sleep(limits::UNAUTHORIZED_TIME).await;
            peer.unauthenticated.lock().is_some()
        };
        tokio::select! {
            biased;
            () = must_close => Err("it was closed to make room, before any request was allowed".into()),
            true = still_unauthorized => Err("no request was allowed in time".into()),
            outcome = self.serve_requests(socket, &peer) => outcome,
        }
    }

    async fn serve_requests(
        &self,
        socket: Box<dyn Connection>,
        peer: &Arc<Peer>,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        let sender = Arc::clone(peer);
        let socket = InspectReader::new(socket, move |received| {
            sender.unauthenticated.lock().iter().for_each(|share| share.count_received(received.len()));
        });
        let stream = timeout(limits::HANDSHAKE_TIME, self.server.tls.acceptor().accept(socket)).await??;

        peer.certificates.get_or_init(|| stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec());
        let service = service_fn(|request: Request<_>| async move {
            Ok::<_, Infallible>(self.handle(peer, request.map(Body::new)).await)
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(limits::KEEP_ALIVE_TIME)
            .max_buf_size(limits::REQUEST_HEAD_BYTES)
            .serve_connection(TokioIo::new(stream), service)
            .with_upgrades();
        Ok(connection.await?)
    }

    pub(crate) async fn handle(&self, peer: &Arc<Peer>, request: Request) -> Response {
        let Server { node, reviewer, tls, .. } = &self.server;
        let (mut head, body) = request.into_parts();
        let own = auth::pod_in(head.uri.path()).and_then(|(namespace, name)| node.node_of(&namespace, &name));
        let own = own.or_else(|| auth::node_in(head.uri.path()));
        let asked = own.as_deref().unwrap_or(node.name());
        let certified = peer.certificates.get().and_then(|chain| tls.identify(chain));
        if let Err(error) = auth::authorize_request(&**reviewer, asked, certified, &head).await {
            return error.with_header(CONNECTION, "close").into_response();
        }
        peer.unauthenticated.lock().take();
        head.extensions.insert(Arc::clone(peer));
        self.router.clone().oneshot(Request::from_parts(head, body)).await.into_response()
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_caller_that_never_shakes_hands_is_dropped() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut caller = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (socket, address) = listener.accept().await.unwrap();
        let share = Arc::new(Unauthenticated::default()).add(address.ip()).await;
        let slots = Arc::new(Semaphore::new(1));
        let start = Instant::now();

        let filter = AuthFilter::new(crate::testing::server());
        assert!(
            filter
                .serve_connection(Box::new(socket), Arc::clone(&slots).try_acquire_owned().unwrap(), share)
                .await
                .is_err()
        );
        assert_eq!(start.elapsed(), limits::HANDSHAKE_TIME);
        assert_eq!(caller.read(&mut [0]).await.unwrap(), 0);
        assert_eq!(slots.available_permits(), 1);
    }
}

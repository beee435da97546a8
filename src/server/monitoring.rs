//! `--metrics-addr`: plain HTTP with no credentials, and so nothing about any one pod.

use std::convert::Infallible;
use std::time::Duration;

use axum::response::{IntoResponse, Response};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use http::header::CONTENT_TYPE;
use http::{Method, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

use crate::telemetry::metrics::Metrics;
use crate::telemetry::readiness::Readiness;

/// One more is closed at once.
const MAX_CONNECTIONS: usize = 256;
/// A connection carries one request, and must be done with it in this time.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const REQUEST_HEAD_BYTES: usize = 16 << 10;

pub(super) async fn serve(listener: TcpListener, metrics: &Metrics, readiness: &Readiness) -> Infallible {
    let serve_connection = |socket: TcpStream| {
        let service = service_fn(async |request: http::Request<_>| {
            Ok::<_, Infallible>(respond(request.method(), request.uri().path(), metrics, readiness))
        });
        let mut http = http1::Builder::new();
        http.keep_alive(false).max_buf_size(REQUEST_HEAD_BYTES);
        timeout(CONNECTION_TIMEOUT, http.serve_connection(TokioIo::new(socket), service))
    };
    let mut connections = FuturesUnordered::new();
    loop {
        tokio::select! {
            Some(_) = connections.next() => {}
            accepted = listener.accept() => match accepted {
                Ok((socket, _)) if connections.len() < MAX_CONNECTIONS => connections.push(serve_connection(socket)),
                Ok(_) => {}
                // No file descriptor is left, most likely.
                Err(_) => sleep(Duration::from_millis(250)).await,
            },
        }
    }
}

fn respond(method: &Method, path: &str, metrics: &Metrics, readiness: &Readiness) -> Response {
    match path {
        _ if !matches!(*method, Method::GET | Method::HEAD) => StatusCode::METHOD_NOT_ALLOWED.into_response(),
        "/metrics" => ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], metrics.encode()).into_response(),
        "/livez" => "ok".into_response(),
        "/readyz" => match readiness.waiting_for().join(", ") {
            awaited if awaited.is_empty() => "ok".into_response(),
            awaited => (StatusCode::SERVICE_UNAVAILABLE, format!("waiting for {awaited}")).into_response(),
        },
        _ => (StatusCode::NOT_FOUND, "this port serves /metrics, /livez and /readyz").into_response(),
    }
}

//! `--metrics-addr`: plain HTTP with no credentials, and so nothing about any one pod.

use std::convert::Infallible;
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use axum::response::{IntoResponse, Response};
use futures::StreamExt;
use http::header::CONTENT_TYPE;
use http::{Method, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use outrigger_api::{Unauthenticated, UnauthenticatedConnection};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

use crate::telemetry::metrics::Metrics;
use crate::telemetry::readiness::Readiness;

/// A connection carries one request, and must be done with it in this time.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const REQUEST_HEAD_BYTES: usize = 16 << 10;

pub(crate) async fn serve(listener: TcpListener, metrics: &Metrics, readiness: &Readiness) -> Infallible {
    // No caller of this port proves anything, so silent connections make room for new ones.
    let unauthenticated = Arc::new(Unauthenticated::default());
    let accept = async |()| loop {
        match listener.accept().await {
            Ok((socket, address)) => return (socket, unauthenticated.add(address.ip()).await),
            // No file descriptor is left, most likely.
            Err(_) => sleep(Duration::from_millis(250)).await,
        }
    };
    let serve_connection = async |(socket, share): (TcpStream, UnauthenticatedConnection)| {
        let service = service_fn(|request: http::Request<_>| {
            ready(Ok::<_, Infallible>(respond(request.method(), request.uri().path(), metrics, readiness)))
        });
        let mut http = http1::Builder::new();
        http.keep_alive(false).max_buf_size(REQUEST_HEAD_BYTES);
        tokio::select! {
            _ = timeout(CONNECTION_TIMEOUT, http.serve_connection(TokioIo::new(socket), service)) => {}
            () = share.must_close() => {}
        }
    };
    futures::stream::repeat(()).then(&accept).for_each_concurrent(None, &serve_connection).await;
    std::future::pending().await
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

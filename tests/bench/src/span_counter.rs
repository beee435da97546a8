//! An OTLP/HTTP collector that only counts spans.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use axum::extract::State;
use axum::http::StatusCode;
use bytes::Bytes;
use prost::Message;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

pub(crate) struct SpanCounter {
    pub(crate) endpoint: String,
    spans: Arc<AtomicUsize>,
    _server: AbortOnDropHandle<std::io::Result<()>>,
}

impl SpanCounter {
    pub(crate) async fn start() -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let (endpoint, spans) = (format!("http://{}/v1/traces", listener.local_addr()?), Arc::<AtomicUsize>::default());
        let routes = axum::Router::new().route("/v1/traces", axum::routing::post(count)).with_state(spans.clone());
        let server = tokio::spawn(axum::serve(listener, routes).into_future());
        Ok(Self { endpoint, spans, _server: AbortOnDropHandle::new(server) })
    }

    pub(crate) fn spans(&self) -> usize {
        self.spans.load(Ordering::Relaxed)
    }
}

async fn count(State(spans): State<Arc<AtomicUsize>>, body: Bytes) -> StatusCode {
    let Ok(export) = Export::decode(body) else { return StatusCode::BAD_REQUEST };
    let scopes = export.resources.iter().flat_map(|resource| &resource.scopes);
    spans.fetch_add(scopes.map(|scope| scope.spans.len()).sum(), Ordering::Relaxed);
    StatusCode::OK
}

/// `ExportTraceServiceRequest`, with only the fields that lead to spans. The spans stay undecoded.
#[derive(Message)]
struct Export {
    #[prost(message, repeated, tag = "1")]
    resources: Vec<Resource>,
}

#[derive(Message)]
struct Resource {
    #[prost(message, repeated, tag = "2")]
    scopes: Vec<Scope>,
}

#[derive(Message)]
struct Scope {
    #[prost(bytes = "bytes", repeated, tag = "2")]
    spans: Vec<Bytes>,
}

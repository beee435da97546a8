//! Receives spans over OTLP, by gRPC and by HTTP. The end-to-end tests use it too.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use bytes::Bytes;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{TraceService, TraceServiceServer};
use opentelemetry_proto::tonic::collector::trace::v1::{ExportTraceServiceRequest, ExportTraceServiceResponse};
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::trace::v1::status::StatusCode as SpanStatus;
use parking_lot::Mutex;
use prost::Message;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tonic::transport::server::TcpIncoming;

/// A received span. Ids are in hexadecimal, and times in nanoseconds since 1970.
#[derive(Clone, Debug)]
pub(crate) struct Span {
    pub(crate) name: String,
    pub(crate) trace: String,
    pub(crate) id: String,
    /// Empty for a root.
    pub(crate) parent: String,
    pub(crate) start: u64,
    pub(crate) end: u64,
    /// Its own and those of the service that sent it.
    pub(crate) attributes: BTreeMap<String, String>,
    /// The message of its error status.
    pub(crate) error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    Grpc,
    Http,
}

/// Listens on loopback until it is dropped.
pub(crate) struct Collector {
    protocol: Protocol,
    address: SocketAddr,
    received: Received,
    _server: JoinSet<()>,
}

impl Collector {
    pub(crate) async fn start(protocol: Protocol) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?;
        let received = Received::default();
        let mut server = JoinSet::new();
        if protocol == Protocol::Grpc {
            let service = TraceServiceServer::new(received.clone());
            let serving = tonic::transport::Server::builder().serve_with_incoming(service, TcpIncoming::from(listener));
            server.spawn(async { drop(serving.await) });
        } else {
            let routes = axum::Router::new().route("/v1/traces", post(receive)).with_state(received.clone());
            server.spawn(async { drop(axum::serve(listener, routes).await) });
        }
        Ok(Self { protocol, address, received, _server: server })
    }

    /// The standard variables that make a program export to this collector.
    pub(crate) fn environment(&self) -> [(&'static str, String); 2] {
        let protocol = if self.protocol == Protocol::Grpc { "grpc" } else { "http/protobuf" };
        [
            ("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{}", self.address)),
            ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol.to_owned()),
        ]
    }

    /// All spans so far, in the order of their starts.
    pub(crate) fn spans(&self) -> Vec<Span> {
        let mut spans = self.received.0.lock().clone();
        spans.sort_by_key(|span| span.start);
        spans
    }
}

#[derive(Clone, Default)]
struct Received(Arc<Mutex<Vec<Span>>>);

impl Received {
    fn add(&self, request: ExportTraceServiceRequest) {
        for batch in request.resource_spans {
            let shared = batch.resource.unwrap_or_default().attributes;
            for span in batch.scope_spans.into_iter().flat_map(|scope| scope.spans) {
                let attributes = shared.iter().cloned().chain(span.attributes).filter_map(|pair| {
                    let text = match pair.value?.value? {
                        Value::StringValue(text) => text,
                        Value::IntValue(number) => number.to_string(),
                        Value::BoolValue(flag) => flag.to_string(),
                        other => format!("{other:?}"),
                    };
                    Some((pair.key, text))
                });
                self.0.lock().push(Span {
                    name: span.name,
                    trace: hex::encode(&span.trace_id),
                    id: hex::encode(&span.span_id),
                    parent: hex::encode(&span.parent_span_id),
                    start: span.start_time_unix_nano,
                    end: span.end_time_unix_nano,
                    attributes: attributes.collect(),
                    error: span.status.filter(|status| status.code() == SpanStatus::Error).map(|status| status.message),
                });
            }
        }
    }
}

async fn receive(State(received): State<Received>, body: Bytes) -> StatusCode {
    let Ok(request) = ExportTraceServiceRequest::decode(body) else { return StatusCode::BAD_REQUEST };
    received.add(request);
    StatusCode::OK
}

#[tonic::async_trait]
impl TraceService for Received {
    async fn export(
        &self,
        request: tonic::Request<ExportTraceServiceRequest>,
    ) -> Result<tonic::Response<ExportTraceServiceResponse>, tonic::Status> {
        self.add(request.into_inner());
        Ok(tonic::Response::new(ExportTraceServiceResponse::default()))
    }
}

//! The gRPC health check as a probe.

use http::Request;
use http_body_util::Full;
use hyper_util::rt::{TokioExecutor, TokioIo};
use outrigger_contract::Error;
use prost::Message;

use super::http::{BoxedError, PROBE_AGENT, drive_connection, read, with_causes};
use super::{HandlerResult, HandlerRunner};

/// `grpc.health.v1.HealthCheckRequest`.
#[derive(Message)]
struct HealthCheckRequest {
    #[prost(string, tag = "1")]
    service: String,
}

/// `grpc.health.v1.HealthCheckResponse`.
#[derive(Message)]
struct HealthCheckResponse {
    #[prost(int32, tag = "1")]
    status: i32,
}

/// A message is preceded by a byte for its compression and four for its length.
const FRAME_HEADER: usize = 5;

pub(super) async fn run(runner: &HandlerRunner, port: u16, service: &str) -> HandlerResult {
    match check_health(runner, port, service).await {
        Ok(1) => HandlerResult::Success,
        Ok(status) => {
            let name = match status {
                2 => "NOT_SERVING",
                3 => "SERVICE_UNKNOWN",
                _ => "UNKNOWN",
            };
            HandlerResult::Failure(format!("service unhealthy (responded with {name:?})"))
        }
        Err(error) if error.downcast_ref().is_some_and(super::is_backend_failure) => {
            HandlerResult::Unknown(error.to_string())
        }
        Err(error) => HandlerResult::Failure(format!("error: {}", with_causes(&*error))),
    }
}

async fn check_health(runner: &HandlerRunner, port: u16, service: &str) -> Result<i32, BoxedError> {
    let address = runner.address(None, port);
    let message = HealthCheckRequest { service: service.into() }.encode_to_vec();
    let frame = [&[0], &u32::try_from(message.len())?.to_be_bytes()[..], &message].concat();
    let request = Request::post(format!("http://{address}/grpc.health.v1.Health/Check"))
        .header("content-type", "application/grpc")
        .header("te", "trailers")
        .header("user-agent", PROBE_AGENT)
        .body(Full::new(bytes::Bytes::from(frame)))?;
    let connection = match runner.dial(None, port).await {
        Err(error) if super::is_backend_failure(&error) => return Err(error.into()),
        dialled => dialled.map_err(|error| {
            Error::retry(format!("failed to connect service {address:?}: {error}")).with_source(error)
        })?,
    };
    let (mut sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(connection)).await?;
    drive_connection(connection, async {
        let (head, body) = sender.send_request(request).await?.into_parts();
        let (message, trailers) = read(body).await?;
        // A call that fails at once has its status among the headers.
        let field = |name| trailers.get(name).or(head.headers.get(name)).and_then(|value| value.to_str().ok());
        match (field("grpc-status"), field("grpc-message").unwrap_or_default()) {
            (Some("0"), _) => Ok(HealthCheckResponse::decode(message.get(FRAME_HEADER..).unwrap_or_default())?.status),
            (Some("12"), why) => {
                Err(format!("this server does not implement the grpc health protocol (grpc.health.v1.Health): {why}")
                    .into())
            }
            (Some(code), why) => Err(format!("health rpc probe failed: rpc error: code = {code} desc = {why}").into()),
            (None, _) => Err(format!("health rpc probe failed: the reply (HTTP {}) is not gRPC", head.status).into()),
        }
    })
    .await
}

//! An HTTP GET as a probe or hook.

use std::error::Error;

use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, CONNECTION, HOST, LOCATION, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;

use super::spec::HttpGet;
use super::url::Url;
use super::{HandlerResult, HandlerRunner, OUTPUT_LIMIT, Purpose, tls};

const MAX_REDIRECTS: usize = 10;
const MAX_HEADERS: usize = 1000;
/// Servers recognize probes and hooks by these.
pub(super) const PROBE_AGENT: &str = "kube-probe/1.34";
const HOOK_AGENT: &str = "kube-lifecycle/1.34";

pub(super) type BoxedError = Box<dyn Error + Send + Sync>;

pub(super) async fn run(runner: &HandlerRunner, get: &HttpGet, purpose: Purpose) -> HandlerResult {
    let first = Url::first(runner, get);
    let mut url = first.clone();
    // The user's own Host header holds until a redirect names a host.
    let mut own_host = true;
    for _ in 0..MAX_REDIRECTS {
        let reply = match fetch(runner, get, &url, own_host, purpose).await {
            Ok(reply) => reply,
            // Hooks once ignored their scheme, so a kubelet still tries again without TLS.
            Err(error) if purpose == Purpose::Hook && error.downcast_ref().is_some_and(tls::is_plain_text_reply) => {
                url.tls = false;
                continue;
            }
            Err(error) if error.downcast_ref().is_some_and(super::is_backend_failure) => {
                return HandlerResult::Unknown(error.to_string());
            }
            Err(error) => {
                return HandlerResult::Failure(format!("Get {:?}: {}", url.to_string(), with_causes(&*error)));
            }
        };
        let status = reply.status().as_u16();
        let location = reply.headers().get(LOCATION).filter(|_| matches!(status, 301..=303 | 307 | 308));
        if let Some(location) = location.map(|location| String::from_utf8_lossy(location.as_bytes()))
            && let Some(next) = url.follow(&location).filter(|next| next.host == first.host)
        {
            own_host &= !Url::names_a_host(&location);
            url = next;
            continue;
        }
        return match (purpose, status) {
            (Purpose::Hook, _) | (_, 200..300) => HandlerResult::Success,
            (_, 300..400) => HandlerResult::Warning(format!(
                "Probe terminated redirects, Response body: {}",
                String::from_utf8_lossy(reply.body())
            )),
            // The body stays out of the event: it may hold secrets.
            _ => HandlerResult::Failure(format!("HTTP probe failed with statuscode: {status}")),
        };
    }
    HandlerResult::Failure(format!("Get {:?}: stopped after {MAX_REDIRECTS} redirects", url.path))
}

async fn fetch(
    runner: &HandlerRunner,
    get: &HttpGet,
    url: &Url,
    own_host: bool,
    purpose: Purpose,
) -> Result<Response<Vec<u8>>, BoxedError> {
    let mut request = Request::get(url.target()).body(Empty::<Bytes>::new())?;
    *request.headers_mut() = headers(get, url, own_host, purpose)?;
    let mut connection = runner.dial(get.host.as_deref(), url.port).await?;
    if url.tls {
        connection = tls::wrap(connection, &url.host).await?;
    }
    let mut builder = hyper::client::conn::http1::Builder::new();
    // Servers have been written against what Go's client sends and accepts.
    builder.title_case_headers(true).max_headers(MAX_HEADERS).ignore_invalid_headers_in_responses(true);
    builder.allow_spaces_after_header_name_in_responses(true).allow_obsolete_multiline_headers_in_responses(true);
    let (mut sender, connection) = builder.handshake(TokioIo::new(connection)).await?;
    drive_connection(connection, async {
        let (head, body) = sender.send_request(request).await?.into_parts();
        Ok(Response::from_parts(head, read(body).await?.0))
    })
    .await
}

fn headers(get: &HttpGet, url: &Url, own_host: bool, purpose: Purpose) -> Result<HeaderMap, BoxedError> {
    let mut headers = HeaderMap::new();
    for (name, value) in &get.headers {
        headers.try_append(HeaderName::try_from(name)?, HeaderValue::from_bytes(value.as_bytes())?)?;
    }
    if get.tls && !url.tls {
        headers.remove(AUTHORIZATION);
    }
    if !own_host || headers.get(HOST).is_none_or(HeaderValue::is_empty) {
        headers.try_insert(HOST, url.authority().try_into()?)?;
    }
    let agent = if purpose == Purpose::Probe { PROBE_AGENT } else { HOOK_AGENT };
    for (name, default) in [(USER_AGENT, agent), (ACCEPT, "*/*"), (CONNECTION, "close")] {
        // An empty value is how a spec leaves a default header out.
        if headers.try_entry(&name)?.or_try_insert(HeaderValue::from_static(default))?.is_empty() {
            headers.remove(name);
        }
    }
    Ok(headers)
}

/// Drives `connection` until `request` ends. Nothing is spawned, so nothing outlives a cancelled probe.
pub(super) async fn drive_connection<T>(connection: impl Future, request: impl Future<Output = T>) -> T {
    let drive = async {
        // `request` sees any error of the connection too.
        connection.await;
        std::future::pending().await
    };
    tokio::select! {
        outcome = request => outcome,
        never = drive => never,
    }
}

/// The start of a body, and its trailers if it is short enough to reach them.
pub(super) async fn read(mut body: Incoming) -> Result<(Vec<u8>, HeaderMap), BoxedError> {
    let mut kept = Vec::new();
    while kept.len() < OUTPUT_LIMIT
        && let Some(frame) = body.frame().await
    {
        match frame?.into_data() {
            Ok(data) => kept.extend(data.iter().take(OUTPUT_LIMIT - kept.len())),
            Err(frame) => return Ok((kept, frame.into_trailers().unwrap_or_default())),
        }
    }
    Ok((kept, HeaderMap::new()))
}

/// An error with its causes. The message of a backend's error already names its own.
pub(super) fn with_causes(error: &(dyn Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |&error| {
        error.source().filter(|_| !error.is::<outrigger_contract::Error>())
    });
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

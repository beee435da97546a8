//! An HTTP GET as a probe or hook.

use std::error::Error;
use std::fmt::{self, Write};

use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, CONNECTION, HOST, LOCATION, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, Uri};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;

use super::handler::HttpGet;
use super::{OUTPUT_LIMIT, Purpose, Subject, Verdict, tls};

const MOST_REDIRECTS: usize = 10;
/// Servers tell probes from users by these.
pub(super) const PROBE_AGENT: &str = "kube-probe/1.34";
const HOOK_AGENT: &str = "kube-lifecycle/1.34";

pub(super) type Failure = Box<dyn Error + Send + Sync>;

pub(super) async fn run(subject: &Subject, get: &HttpGet, purpose: Purpose) -> Verdict {
    let first = Url::first(subject, get);
    let mut url = first.clone();
    // The user's own Host header holds until a redirect names a host.
    let mut own_host = true;
    for _ in 0..MOST_REDIRECTS {
        let reply = match fetch(subject, get, &url, own_host, purpose).await {
            Ok(reply) => reply,
            // Hooks once ignored their scheme, so a kubelet still tries again without TLS.
            Err(error) if purpose == Purpose::Hook && error.downcast_ref().is_some_and(tls::met_plain_text) => {
                url.tls = false;
                continue;
            }
            Err(error) if error.downcast_ref().is_some_and(super::is_the_backends) => {
                return Verdict::Error(error.to_string());
            }
            Err(error) => return Verdict::Failure(format!("Get {:?}: {}", url.to_string(), explain(&*error))),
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
            (Purpose::Hook, _) | (_, 200..300) => Verdict::Pass,
            (_, 300..400) => Verdict::Warning(format!(
                "Probe terminated redirects, Response body: {}",
                String::from_utf8_lossy(reply.body())
            )),
            // The body stays out of the event: it may hold secrets.
            _ => Verdict::Failure(format!("HTTP probe failed with statuscode: {status}")),
        };
    }
    Verdict::Failure(format!("Get {:?}: stopped after {MOST_REDIRECTS} redirects", url.path))
}

async fn fetch(
    subject: &Subject,
    get: &HttpGet,
    url: &Url,
    own_host: bool,
    purpose: Purpose,
) -> Result<Response<Vec<u8>>, Failure> {
    let mut request = Request::get(url.target()).body(Empty::<Bytes>::new())?;
    *request.headers_mut() = headers(get, url, own_host, purpose)?;
    let mut connection = subject.dial(get.host.as_deref(), url.port).await?;
    if url.tls {
        connection = tls::wrap(connection, &url.host).await?;
    }
    let (mut sender, connection) =
        hyper::client::conn::http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(connection)).await?;
    exchange(connection, async {
        let (head, body) = sender.send_request(request).await?.into_parts();
        Ok(Response::from_parts(head, read(body).await?.0))
    })
    .await
}

fn headers(get: &HttpGet, url: &Url, own_host: bool, purpose: Purpose) -> Result<HeaderMap, Failure> {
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

/// Drives `connection` for as long as `talk` takes, so that nothing outlives a check that is called off.
pub(super) async fn exchange<T>(connection: impl Future, talk: impl Future<Output = T>) -> T {
    let drive = async {
        // How the connection ended reaches `talk` as well.
        connection.await;
        std::future::pending().await
    };
    tokio::select! {
        outcome = talk => outcome,
        never = drive => never,
    }
}

/// The start of a body, and its trailers if it is short enough to reach them.
pub(super) async fn read(mut body: Incoming) -> Result<(Vec<u8>, HeaderMap), Failure> {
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

/// An error with its causes.
pub(super) fn explain(error: &(dyn Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |&error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Url {
    tls: bool,
    host: String,
    port: u16,
    /// With the query.
    path: String,
}

impl Url {
    pub(super) fn first(subject: &Subject, get: &HttpGet) -> Self {
        let path = get.path.split('#').next().unwrap_or_default();
        Self {
            tls: get.tls,
            host: get.host.clone().unwrap_or_else(|| subject.ip.to_string()),
            port: get.port,
            path: if path.starts_with('/') { path.into() } else { format!("/{path}") },
        }
    }

    fn authority(&self) -> String {
        let Self { host, port, .. } = self;
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }

    /// The path and query, with what may not stand in a request line escaped.
    fn target(&self) -> String {
        let mut target = String::new();
        for byte in self.path.bytes() {
            if byte.is_ascii_graphic() && !b"\"<>\\^`{|}".contains(&byte) {
                target.push(byte.into());
            } else {
                let _ = write!(target, "%{byte:02X}");
            }
        }
        target
    }

    fn names_a_host(location: &str) -> bool {
        location.starts_with("//") || location.split(['/', '?']).next().is_some_and(|first| first.contains(':'))
    }

    /// Where a `Location` header leads from here.
    fn follow(&self, location: &str) -> Option<Self> {
        let location = location.split('#').next()?;
        if Self::names_a_host(location) {
            let scheme = if !location.starts_with("//") {
                ""
            } else if self.tls {
                "https:"
            } else {
                "http:"
            };
            let uri: Uri = format!("{scheme}{location}").parse().ok()?;
            let tls = uri.scheme_str()? == "https";
            return Some(Self {
                tls,
                host: uri.host()?.trim_matches(['[', ']']).into(),
                port: uri.port_u16().unwrap_or(if tls { 443 } else { 80 }),
                path: uri.query().map_or_else(|| uri.path().into(), |query| format!("{}?{query}", uri.path())),
            });
        }
        let here = self.path.split('?').next()?;
        let base = match location.chars().next() {
            Some('/') => "",
            Some('?') | None => here,
            Some(_) => &here[..=here.rfind('/')?],
        };
        Some(Self { path: without_dots(&format!("{base}{location}")), ..self.clone() })
    }
}

/// Resolves the `.` and `..` of an absolute path.
fn without_dots(target: &str) -> String {
    let (path, query) = target.split_at(target.find('?').unwrap_or(target.len()));
    let mut kept = Vec::new();
    for part in path.split('/').skip(1) {
        match part {
            "." => {}
            ".." => drop(kept.pop()),
            _ => kept.push(part),
        }
    }
    format!("/{}{query}", kept.join("/"))
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "http{}://{}{}", if self.tls { "s" } else { "" }, self.authority(), self.target())
    }
}

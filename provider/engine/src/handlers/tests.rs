//! Network probes against real servers, over in-memory connections.

use std::convert::Infallible;

use ::http::{HeaderMap, Request, Response};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use outrigger_contract::{ContainerSpec, Error, Exit, Signal, Started, async_trait};
use serde_json::{Value, json};

use super::*;

const WEB: u16 = 80;
const SECURE: u16 = 443;
const GRPC: u16 = 50;
const SILENT: u16 = 9;

struct Servers;

#[async_trait]
impl Access for Servers {
    async fn dial(&self, _: &PodUid, host: Option<&str>, port: u16) -> Result<Box<dyn Connection>> {
        let (ours, mut theirs) = tokio::io::duplex(1 << 16);
        match (host, port) {
            (Some("127.0.1.1"), WEB) => drop(tokio::spawn(serve_web(theirs))),
            (Some("127.0.1.1"), SECURE) => drop(tokio::spawn(async { serve_web(accept_tls(theirs).await).await })),
            (Some("127.0.1.1"), GRPC) => {
                tokio::spawn(
                    http2::Builder::new(TokioExecutor::new())
                        .serve_connection(TokioIo::new(theirs), service_fn(health)),
                );
            }
            (None, SILENT) => {
                drop(tokio::spawn(async move { tokio::io::copy(&mut theirs, &mut tokio::io::sink()).await }))
            }
            _ => return Err(std::io::Error::other("connection refused").into()),
        }
        Ok(Box::new(ours))
    }
}

#[async_trait]
impl Sandbox for Servers {
    async fn start(&self, _: &ContainerSpec) -> Result<Started> {
        Err(Error::unsupported("start"))
    }

    async fn wait(&self, _: &AttemptId) -> Result<Exit> {
        Err(Error::unsupported("wait"))
    }

    async fn signal(&self, _: &AttemptId, _: Signal) -> Result<()> {
        Err(Error::unsupported("signal"))
    }
}

async fn accept_tls(connection: impl Connection) -> impl Connection {
    let identity = rcgen::generate_simple_self_signed(["elsewhere.test".into()]).unwrap();
    let key = rustls::pki_types::PrivateKeyDer::try_from(identity.signing_key.serialize_der()).unwrap();
    let builder = rustls::ServerConfig::builder_with_provider(tls::crypto()).with_safe_default_protocol_versions();
    let config = builder.unwrap().with_no_client_auth().with_single_cert(vec![identity.cert.der().clone()], key);
    tokio_rustls::TlsAcceptor::from(Arc::new(config.unwrap())).accept(connection).await.unwrap()
}

/// `/status/N` gives that status, `/to?URL` redirects, and `/echo` shows the request in a warning's body.
async fn serve_web(connection: impl Connection + 'static) {
    let answer = async |request: Request<Incoming>| {
        let (uri, reply) = (request.uri(), Response::builder());
        let mut headers: Vec<_> =
            request.headers().iter().map(|(name, it)| format!("{name}={}", it.to_str().unwrap())).collect();
        headers.sort();
        match uri.path() {
            "/to" => reply.status(302).header("location", uri.query().unwrap()).body(Full::<Bytes>::default()),
            "/loop" => reply.status(302).header("location", "loop").body(Full::default()),
            "/big" => reply.body(vec![0; 1 << 20].into()),
            path if path.starts_with("/echo") => reply.status(300).body(format!("{uri} {}", headers.join(" ")).into()),
            path => reply.status(path.strip_prefix("/status/").unwrap_or("404")).body("secret".into()),
        }
    };
    // A probe hangs up on a long body.
    let _ = http1::Builder::new().serve_connection(TokioIo::new(connection), service_fn(answer)).await;
}

async fn health(
    request: Request<Incoming>,
) -> Result<Response<impl hyper::body::Body<Data = Bytes, Error = Infallible>>, ::http::Error> {
    assert_eq!(request.uri().path(), "/grpc.health.v1.Health/Check");
    let (status, code) = match &request.into_body().collect().await.unwrap().to_bytes()[..] {
        b"\0\0\0\0\0" => (1, "0"),
        b"\0\0\0\0\x06\x0a\x04sick" => (2, "0"),
        _ => (1, "12"),
    };
    let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), code.parse().unwrap())]);
    let body = Full::new(Bytes::from(vec![0, 0, 0, 0, 2, 8, status]));
    Response::builder().body(body.with_trailers(std::future::ready(Some(Ok(trailers)))))
}

fn runner(has_own_ip: bool) -> HandlerRunner {
    let (uid, attempt) = (PodUid::new("u").unwrap(), AttemptId { container: "main".into(), number: 0 });
    HandlerRunner {
        access: Arc::new(Servers),
        sandbox: Arc::new(Servers),
        uid,
        attempt,
        ip: [127, 0, 1, 1].into(),
        has_own_ip,
    }
}

async fn probe_of(runner: HandlerRunner, probe: Value) -> HandlerResult {
    let container = json!({"name": "main", "ports": [{"name": "web", "containerPort": WEB}]});
    let handler =
        Handler::of_probe(&serde_json::from_value(probe).unwrap(), &serde_json::from_value(container).unwrap());
    runner.probe(Check::Readiness, &handler, Duration::from_secs(1)).await
}

async fn probe(probe: Value) -> HandlerResult {
    probe_of(runner(true), probe).await
}

async fn get(path: &str) -> HandlerResult {
    probe(json!({"httpGet": {"port": "web", "path": path}})).await
}

fn failure(text: &str) -> HandlerResult {
    HandlerResult::Failure(text.into())
}

fn warning(body: &str) -> HandlerResult {
    HandlerResult::Warning(format!("Probe terminated redirects, Response body: {body}"))
}

#[tokio::test(start_paused = true)]
async fn the_status_decides_an_http_probe() {
    assert_eq!([get("/status/204").await, get("big").await], [HandlerResult::Success, HandlerResult::Success]);
    assert_eq!(get("/status/500").await, failure("HTTP probe failed with statuscode: 500"));
}

#[tokio::test(start_paused = true)]
async fn redirects_are_followed_on_the_same_host_alone() {
    for target in
        ["/status/200", "status/200", "x/../status/200", "//127.0.1.1/status/200", "https://127.0.1.1/status/200"]
    {
        assert_eq!(get(&format!("/to?{target}")).await, HandlerResult::Success, "{target}");
    }
    assert_eq!(get("/to?http://127.0.1.2/status/500").await, warning(""));
    assert_eq!(get("/loop").await, failure("Get \"/loop\": stopped after 10 redirects"));
}

#[tokio::test(start_paused = true)]
async fn a_spec_replaces_or_removes_the_default_headers() {
    let expected = "/echo%20a?b=%C3%A9 accept=*/* connection=close host=127.0.1.1:80 user-agent=kube-probe/1.34";
    assert_eq!(get("/echo a?b=é").await, warning(expected));
    let headers = [("Host", "app.test"), ("Accept", ""), ("user-agent", "me")]
        .map(|(name, value)| json!({"name": name, "value": value}));
    let result = probe(json!({"httpGet": {"port": WEB, "path": "/echo", "httpHeaders": headers}})).await;
    assert_eq!(result, warning("/echo connection=close host=app.test user-agent=me"));
}

#[tokio::test(start_paused = true)]
async fn a_header_cannot_smuggle_another() {
    let headers = [json!({"name": "a", "value": "b\r\nc: d"})];
    assert!(!probe(json!({"httpGet": {"port": WEB, "path": "/echo", "httpHeaders": headers}})).await.passed());
}

#[tokio::test(start_paused = true)]
async fn https_takes_any_certificate() {
    let result = probe(json!({"httpGet": {"port": SECURE, "scheme": "HTTPS", "path": "/status/200"}})).await;
    assert_eq!(result, HandlerResult::Success);
}

#[tokio::test(start_paused = true)]
async fn a_silent_server_fails_an_http_probe_and_passes_a_tcp_one() {
    let result = probe_of(runner(false), json!({"httpGet": {"port": SILENT}})).await;
    assert!(matches!(result, HandlerResult::Failure(text) if text.contains("context deadline exceeded")));
    assert_eq!(probe_of(runner(false), json!({"tcpSocket": {"port": SILENT}})).await, HandlerResult::Success);
}

#[tokio::test(start_paused = true)]
async fn loopback_serves_only_a_pod_with_no_address_of_its_own() {
    let refused = failure("connection refused");
    assert_eq!(probe(json!({"tcpSocket": {"port": SILENT}})).await, refused);
    assert_eq!(probe_of(runner(false), json!({"tcpSocket": {"port": WEB}})).await, HandlerResult::Success);
}

#[tokio::test(start_paused = true)]
async fn a_failed_connection_names_its_cause_once() {
    let http = failure("Get \"http://127.0.1.1:1/\": connection refused");
    assert_eq!(probe(json!({"httpGet": {"port": 1}})).await, http);
    let grpc = failure("error: failed to connect service \"127.0.1.1:1\": connection refused");
    assert_eq!(probe(json!({"grpc": {"port": 1}})).await, grpc);
}

#[tokio::test(start_paused = true)]
async fn an_unknown_port_name_is_an_error_and_no_failure() {
    assert!(matches!(probe(json!({"tcpSocket": {"port": "none"}})).await, HandlerResult::Unknown(_)));
}

#[tokio::test(start_paused = true)]
async fn a_grpc_probe_wants_serving() {
    let check_health = |service| probe(json!({"grpc": {"port": GRPC, "service": service}}));
    assert_eq!(check_health("").await, HandlerResult::Success);
    assert_eq!(check_health("sick").await, failure("service unhealthy (responded with \"NOT_SERVING\")"));
    assert!(matches!(check_health("other").await, HandlerResult::Failure(text) if text.contains("does not implement")));
}

#[tokio::test(start_paused = true)]
async fn an_http_hook_needs_an_answer_of_any_kind() {
    for (port, scheme, passes) in [(WEB, "HTTP", true), (WEB, "HTTPS", true), (1, "HTTP", false)] {
        let hook = json!({"httpGet": {"port": port, "scheme": scheme, "path": "/status/500"}});
        let handler = Handler::of_hook(&serde_json::from_value(hook).unwrap(), &Default::default());
        assert_eq!(runner(true).hook(&handler).await.passed(), passes, "{scheme} {port}");
    }
}

//! A node with one pod and a log, behind the real check of callers.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use axum::body::{Body, to_bytes};
use futures::{StreamExt, stream};
use http::Request;
use outrigger_contract::k8s::Pod;
use outrigger_contract::{
    Access, AttemptId, Error, LogBatches, LogRecord, LogRequest, Manifest, PodUid, Result, Timestamp, async_trait,
};
use serde_json::{Value, json};

use crate::server::AuthFilter;
use crate::{Node, Permission, Reviewer, RunningContainer, RunningPod, Server, Tls, User};

/// Tokens, each of which is also its user's name.
pub(crate) struct Token;

impl Token {
    pub(crate) const INVALID: &str = "invalid";
    pub(crate) const NO_RIGHTS: &str = "nobody";
    pub(crate) const READS_PROXY: &str = "reader";
    pub(crate) const ALL_RIGHTS: &str = "admin";
    pub(crate) const AUTHENTICATION_FAILS: &str = "unreviewed-token";
    pub(crate) const AUTHORIZATION_FAILS: &str = "unreviewed-rights";
}

#[async_trait]
impl Reviewer for Token {
    async fn authenticate(&self, token: &str) -> Result<Option<User>> {
        match token {
            Self::INVALID => Ok(None),
            Self::AUTHENTICATION_FAILS => Err(Error::retry("no answer")),
            name => Ok(Some(User { name: name.into(), ..User::default() })),
        }
    }

    async fn authorize(&self, user: &User, permission: &Permission) -> Result<bool> {
        match user.name.as_str() {
            Self::AUTHORIZATION_FAILS => Err(Error::retry("no answer")),
            Self::READS_PROXY => Ok((permission.verb, permission.subresource) == ("get", "proxy")),
            name => Ok(name == Self::ALL_RIGHTS),
        }
    }
}

/// The pod `n/p`, whose container `main` has run since second 10, and whose container `late` waits.
pub(crate) fn pod() -> Pod {
    let pod = json!({
        "metadata": {"namespace": "n", "name": "p", "uid": "u-1"},
        "spec": {"containers": [{"name": "main"}, {"name": "late"}]},
        "status": {"containerStatuses": [
            {"name": "main", "image": "a", "state": {"running": {"startedAt": "1970-01-01T00:00:10Z"}}},
            {"name": "late", "image": "a", "state": {"waiting": {"reason": "ContainerCreating"}}},
        ]},
    });
    serde_json::from_value(pod).unwrap()
}

pub(crate) fn running_pod() -> RunningPod {
    let (attempt, start_time) =
        (AttemptId { container: "main".into(), number: 0 }, Timestamp::from_second(10).unwrap());
    let containers = [RunningContainer { attempt, image: "a".into(), start_time }].into();
    RunningPod { manifest: Manifest::new(pod()).unwrap(), start_time, containers }
}

#[derive(Default)]
struct OnePod {
    open_streams: AtomicI64,
}

#[async_trait]
impl Access for OnePod {
    async fn logs(&self, _: &PodUid, _: &AttemptId, request: LogRequest) -> Result<LogBatches> {
        let batches = [(1, "one\n"), (2, "two, "), (3, "in pieces\n")]
            .map(|(second, text)| Ok(vec![LogRecord::new(Timestamp::from_second(second).unwrap(), text)]));
        Ok(stream::iter(batches).chain(stream::pending().take(request.follow.into())).boxed())
    }
}

impl Node for OnePod {
    fn name(&self) -> &str {
        "node"
    }

    fn node_of(&self, _: &str, _: &str) -> Option<String> {
        None
    }

    fn access(&self) -> &dyn Access {
        self
    }

    fn pod(&self, namespace: &str, name: &str) -> Option<Pod> {
        ((namespace, name) == ("n", "p")).then(pod)
    }

    fn pods(&self) -> Box<dyn Iterator<Item = Pod> + Send> {
        Box::new([pod()].into_iter())
    }

    fn running_pods(&self, only: Option<&str>) -> Option<Vec<RunningPod>> {
        only.is_none_or(|name| name == self.name()).then(|| vec![running_pod()])
    }

    fn metrics(&self) -> String {
        String::new()
    }

    fn configuration(&self) -> Value {
        json!({})
    }

    fn count_streams(&self, change: i64) {
        self.open_streams.fetch_add(change, Ordering::Relaxed);
    }
}

/// A server for that node, with a self-signed certificate.
pub(crate) fn server() -> Server {
    server_of(Arc::default())
}

fn server_of(node: Arc<OnePod>) -> Server {
    Server::new(node, Arc::new(Token), Arc::new(tls()))
}

pub(crate) fn tls() -> Tls {
    let own = rcgen::generate_simple_self_signed(["node".into()]).unwrap();
    Tls::new(own.cert.pem().as_bytes(), own.signing_key.serialize_pem().as_bytes()).unwrap()
}

pub(crate) struct Fixture {
    node: Arc<OnePod>,
    filter: AuthFilter,
}

impl Fixture {
    pub(crate) fn new() -> Self {
        let node = Arc::default();
        Self { filter: AuthFilter::new(server_of(Arc::clone(&node))), node }
    }

    pub(crate) async fn call(&self, method: &str, path: &str, token: Option<&str>) -> (u16, String) {
        let mut request = Request::builder().method(method).uri(path);
        if let Some(token) = token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let (head, body) = self.filter.handle(&Arc::default(), request.body(Body::empty()).unwrap()).await.into_parts();
        (head.status.as_u16(), String::from_utf8(to_bytes(body, usize::MAX).await.unwrap().into()).unwrap())
    }

    pub(crate) async fn get(&self, path: &str) -> (u16, String) {
        self.call("GET", path, Some(Token::ALL_RIGHTS)).await
    }

    pub(crate) fn open_streams(&self) -> i64 {
        self.node.open_streams.load(Ordering::Relaxed)
    }
}

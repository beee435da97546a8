//! Authenticates callers, and authorizes their requests.

use std::borrow::Cow;
use std::collections::BTreeMap;

use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{Method, StatusCode};
use outrigger_contract::{Result, async_trait};
use percent_encoding::percent_decode_str;
use tracing::{debug, warn};

use crate::error::HttpError;
use crate::limits;

const AUTHENTICATED_GROUP: &str = "system:authenticated";

/// A caller whose identity is proven.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct User {
    /// The user name.
    pub name: String,
    /// The user's id, or empty.
    pub uid: String,
    /// The user's groups.
    pub groups: Vec<String>,
    /// What else the authenticator knows.
    pub extra: BTreeMap<String, Vec<String>>,
}

/// A right on a Node object.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Permission {
    /// The node's name.
    pub node: String,
    /// The verb, such as `get`.
    pub verb: &'static str,
    /// The subresource of `nodes`, such as `proxy`.
    pub subresource: &'static str,
}

/// Reviews tokens and rights, as the API server does. It is asked on every request, so it should cache. An error refuses the request.
#[async_trait]
pub trait Reviewer: Send + Sync + 'static {
    /// Whose bearer token this is, if it is valid.
    async fn authenticate(&self, token: &str) -> Result<Option<User>>;

    /// Whether `user` has `permission`.
    async fn authorize(&self, user: &User, permission: &Permission) -> Result<bool>;
}

/// Fails unless the caller may make the request. `certified` is the user of its client certificate, if it has one.
pub(crate) async fn authorize_request(
    reviewer: &dyn Reviewer,
    node: &str,
    certified: Option<User>,
    request: &Parts,
) -> Result<(), HttpError> {
    let user = match (certified, bearer_token(request)) {
        (None, Some(token)) => reviewer.authenticate(token).await.map_err(|error| {
            warn!(%error, "a caller of the kubelet API is refused, because its token could not be reviewed");
            HttpError::internal("Authentication error: the token could not be reviewed")
        })?,
        (certified, _) => certified,
    };
    let mut user = user.ok_or_else(|| HttpError::new(StatusCode::UNAUTHORIZED, "Unauthorized"))?;
    if !user.groups.iter().any(|group| group == AUTHENTICATED_GROUP) {
        user.groups.push(AUTHENTICATED_GROUP.into());
    }

    let (verb, subresources) = rights_needed(&request.method, request.uri.path());
    let described =
        || format!("(user={}, verb={verb}, resource=nodes, subresource(s)=[{}])", user.name, subresources.join(" "));
    for subresource in subresources {
        let permission = Permission { node: node.into(), verb, subresource };
        let allowed = reviewer.authorize(&user, &permission).await.map_err(|error| {
            warn!(%error, user = user.name, "a caller of the kubelet API is refused, because its rights could not be reviewed");
            HttpError::internal(format!("Authorization error {}", described()))
        })?;
        if allowed {
            return Ok(());
        }
    }
    debug!(user = user.name, verb, ?subresources, "a caller of the kubelet API lacks the right");
    Err(HttpError::new(StatusCode::FORBIDDEN, format!("Forbidden {}", described())))
}

/// The namespace and name of the pod that a path leads into.
pub(crate) fn pod_in(path: &str) -> Option<(Cow<'_, str>, Cow<'_, str>)> {
    let mut parts = path.split('/').skip(1);
    let is_of_pod = matches!(parts.next()?, "containerLogs" | "exec" | "attach" | "portForward" | "run");
    // As the handlers will.
    let mut parts = parts.map(|part| percent_decode_str(part).decode_utf8_lossy());
    parts.next().zip(parts.next()).filter(|_| is_of_pod)
}

/// The Node whose metrics a path asks for.
pub(crate) fn node_in(path: &str) -> Option<String> {
    let (name, _) = path.strip_prefix("/metrics/nodes/")?.split_once('/')?;
    Some(percent_decode_str(name).decode_utf8_lossy().into_owned())
}

fn bearer_token(request: &Parts) -> Option<&str> {
    let (scheme, token) = request.headers.get(AUTHORIZATION)?.to_str().ok()?.trim().split_once(' ')?;
    (scheme.eq_ignore_ascii_case("bearer") && token.len() <= limits::TOKEN_BYTES).then(|| token.trim_start())
}

/// The verb, and the subresources of which any one is enough.
fn rights_needed(method: &Method, path: &str) -> (&'static str, &'static [&'static str]) {
    let root = path.split('/').nth(1).unwrap_or_default();
    let verb = match *method {
        // A WebSocket arrives as GET, and a right to read must not start processes.
        _ if matches!(root, "exec" | "attach" | "portForward" | "run") => "create",
        Method::GET | Method::HEAD => "get",
        Method::PUT => "update",
        Method::PATCH => "patch",
        Method::DELETE => "delete",
        _ => "create",
    };
    let subresources: &[&str] = match root {
        "stats" => &["stats"],
        "metrics" => &["metrics"],
        "logs" => &["log"],
        "pods" | "runningpods" => &["pods", "proxy"],
        "healthz" => &["healthz", "proxy"],
        "configz" => &["configz", "proxy"],
        _ => &["proxy"],
    };
    (verb, subresources)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reaching_into_a_pod_needs_create_whatever_the_method() {
        for path in ["/exec/n/p/c", "/attach/n/p/c", "/portForward/n/p", "/run/n/p/c"] {
            for method in [Method::GET, Method::HEAD, Method::POST, Method::PUT] {
                assert_eq!(rights_needed(&method, path), ("create", &["proxy"][..]), "{method} {path}");
            }
        }
    }

    #[test]
    fn a_pod_is_found_in_a_path_however_it_is_spelt() {
        assert_eq!(pod_in("/exec/%6e/%70/c"), Some(("n".into(), "p".into())));
        assert_eq!(pod_in("/stats/n/p"), None);
    }

    #[test]
    fn paths_have_the_kubelets_subresources() {
        for (path, subresources) in [
            ("/stats/summary", "stats"),
            ("/metrics", "metrics"),
            ("/metrics/resource", "metrics"),
            ("/metricsx", "proxy"),
            ("/runningpods/", "pods proxy"),
            ("/healthz/ping", "healthz proxy"),
            ("/configz", "configz proxy"),
            ("/containerLogs/n/p/c", "proxy"),
        ] {
            let (verb, needed) = rights_needed(&Method::GET, path);
            assert_eq!((verb, needed.join(" ").as_str()), ("get", subresources), "{path}");
        }
    }
}

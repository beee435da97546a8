//! The table of routes, and those that only report.

use std::sync::Arc;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use http::header::CONTENT_TYPE;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use outrigger_contract::k8s::{Container, Pod, PodSpec};
use serde_json::json;

use crate::error::HttpError;
use crate::streams::{self, Timeouts};
use crate::{Node, logs, pieces, target, usage};

pub(crate) const PROMETHEUS_TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";
const POD_LIST: &str = r#"{"apiVersion":"v1","kind":"PodList","metadata":{},"items":"#;

/// What the handlers share.
pub(crate) struct Api {
    pub(crate) node: Arc<dyn Node>,
    pub(crate) timeouts: Timeouts,
    pub(crate) cpu_rates: usage::CpuRates,
}

pub(crate) type Shared = State<Arc<Api>>;

impl Api {
    pub(crate) fn new(node: Arc<dyn Node>, timeouts: Timeouts) -> Self {
        Self { node, timeouts, cpu_rates: usage::CpuRates::new() }
    }
}

fn table() -> Vec<(&'static str, MethodRouter<Arc<Api>>)> {
    let exec = get(streams::exec).post(streams::exec);
    let attach = get(streams::attach).post(streams::attach);
    let forward = get(streams::port_forward).post(streams::port_forward);
    vec![
        ("/containerLogs/{namespace}/{pod}/{container}", get(logs::read)),
        ("/exec/{namespace}/{pod}/{container}", exec.clone()),
        ("/exec/{namespace}/{pod}/{uid}/{container}", exec),
        ("/attach/{namespace}/{pod}/{container}", attach.clone()),
        ("/attach/{namespace}/{pod}/{uid}/{container}", attach),
        ("/portForward/{namespace}/{pod}", forward.clone()),
        ("/portForward/{namespace}/{pod}/{uid}", forward),
        ("/run/{namespace}/{pod}/{container}", post(streams::run)),
        ("/run/{namespace}/{pod}/{uid}/{container}", post(streams::run)),
        ("/pods", get(pods)),
        ("/pods/", get(pods)),
        ("/runningpods", get(running_pods)),
        ("/runningpods/", get(running_pods)),
        ("/stats/summary", get(usage::summary)),
        ("/metrics", get(metrics)),
        ("/metrics/resource", get(usage::resource_metrics)),
        ("/metrics/cadvisor", get(usage::cadvisor_metrics)),
        ("/metrics/nodes/{node}/metrics/resource", get(usage::resource_metrics)),
        ("/metrics/nodes/{node}/metrics/cadvisor", get(usage::cadvisor_metrics)),
        ("/healthz", get("ok")),
        ("/healthz/ping", get("ok")),
        ("/configz", get(configz)),
    ]
}

pub(crate) fn router(api: Api) -> Router {
    let router = table().into_iter().fold(Router::new(), |router, (path, handler)| router.route(path, handler));
    router.fallback(async || HttpError::not_found("404 page not found")).with_state(Arc::new(api))
}

async fn pods(State(api): Shared) -> Response {
    pieces::json_list(POD_LIST.into(), api.node.pods().map(Some))
}

async fn running_pods(State(api): Shared) -> Response {
    pieces::json_list(POD_LIST.into(), api.node.pods().map(|pod| as_running(&pod)))
}

/// A pod as a runtime knows it: its names, and those of the containers that run.
fn as_running(pod: &Pod) -> Option<Pod> {
    let containers: Vec<_> = target::statuses(pod)
        .filter(|status| target::is_running(status))
        .map(|status| Container {
            name: status.name.clone(),
            image: Some(status.image.clone()),
            ..Container::default()
        })
        .collect();
    let ObjectMeta { name, namespace, uid, .. } = pod.metadata.clone();
    (!containers.is_empty()).then(|| Pod {
        metadata: ObjectMeta { name, namespace, uid, ..ObjectMeta::default() },
        spec: Some(PodSpec { containers, ..PodSpec::default() }),
        status: None,
    })
}

async fn metrics(State(api): Shared) -> impl IntoResponse {
    ([(CONTENT_TYPE, PROMETHEUS_TEXT)], api.node.metrics())
}

async fn configz(State(api): Shared) -> impl IntoResponse {
    Json(json!({"kubeletconfig": api.node.configuration()}))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::testing::{Fixture, Token};

    #[tokio::test]
    async fn no_route_answers_without_credentials_rights_and_a_review() {
        let fixture = Fixture::new();
        for (pattern, _) in table().into_iter().chain([("/no/such/route", get(""))]) {
            let path = pattern.replace(['{', '}'], "");
            for method in ["GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS"] {
                for (token, status) in [
                    (None, 401),
                    (Some(Token::INVALID), 401),
                    (Some(Token::NO_RIGHTS), 403),
                    (Some(Token::AUTHENTICATION_FAILS), 500),
                    (Some(Token::AUTHORIZATION_FAILS), 500),
                ] {
                    assert_eq!(fixture.call(method, &path, token).await.0, status, "{method} {path} {token:?}");
                }
            }
        }
    }

    #[test]
    fn the_manual_lists_exactly_these_routes() {
        let manual = include_str!("../../docs/kubelet-api.md");
        let cells = manual.lines().filter_map(|line| line.strip_prefix("| `/")?.split_once("` |"));
        let listed: BTreeSet<_> = cells.flat_map(|(paths, _)| paths.split("`, `/")).collect();
        assert_eq!(listed, table().iter().map(|(path, _)| &path[1..]).collect());
    }

    #[tokio::test]
    async fn a_reader_of_proxy_sees_pods_but_cannot_exec() {
        let fixture = Fixture::new();
        assert_eq!(fixture.call("GET", "/pods", Some(Token::READS_PROXY)).await.0, 200);
        assert_eq!(
            fixture.call("GET", "/exec/n/p/main", Some(Token::READS_PROXY)).await,
            (403, "Forbidden (user=reader, verb=create, resource=nodes, subresource(s)=[proxy])".into())
        );
    }

    #[tokio::test]
    async fn running_pods_show_only_the_containers_that_run() {
        let list: serde_json::Value = serde_json::from_str(&Fixture::new().get("/runningpods/").await.1).unwrap();
        assert_eq!(list["kind"], "PodList");
        assert_eq!(list["items"][0]["spec"]["containers"], json!([{"name": "main", "image": "a"}]));
    }
}

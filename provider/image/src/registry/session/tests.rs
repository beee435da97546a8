//! Redirects and tokens, between servers on loopback.

use std::sync::Arc;

use axum::body::Bytes;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Redirect, Response};
use outrigger_contract::Sensitive;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::fixtures::{Blobs, Scratch, request};

const BASIC: &str = "Basic dXNlcjpyaWdodA==";

#[derive(Clone)]
struct Request {
    host: String,
    uri: String,
    authorization: String,
    body: String,
}

struct Server {
    host: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    async fn start(answer: impl Fn(&Request) -> Response + Clone + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = Self { host: listener.local_addr().unwrap().to_string(), requests: Arc::default() };
        let (host, requests) = (server.host.clone(), server.requests.clone());
        let handler = async move |uri: Uri, headers: HeaderMap, body: Bytes| {
            let authorization = headers.get("authorization").map_or("", |it| it.to_str().unwrap()).to_owned();
            let body = String::from_utf8_lossy(&body).into_owned();
            let request = Request { host: host.clone(), uri: uri.to_string(), authorization, body };
            requests.lock().push(request.clone());
            answer(&request)
        };
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(handler)).into_future());
        server
    }

    /// Sends requests on to `other`'s repository `moved`, once they have the password.
    async fn redirecting_to(other: &Self) -> Self {
        let host = other.host.clone();
        Self::start(move |request| match request.authorization.as_str() {
            BASIC => {
                Redirect::temporary(&format!("http://{host}{}", request.uri.replace("app", "moved"))).into_response()
            }
            _ => StatusCode::UNAUTHORIZED.into_response(),
        })
        .await
    }

    /// Asks for a token, which it gives to the requests that `admits` accepts.
    async fn with_tokens(admits: fn(&Request) -> bool) -> Self {
        Self::start(move |request| match (request.uri.starts_with("/token"), request.authorization.as_str()) {
            (true, _) if admits(request) => json!({"access_token": "issued"}).to_string().into_response(),
            (false, "Bearer issued") => content(request),
            _ => {
                let challenge = format!(r#"Bearer realm="http://{}/token",service="s""#, request.host);
                (StatusCode::UNAUTHORIZED, [("www-authenticate", challenge)]).into_response()
            }
        })
        .await
    }

    fn has_seen(&self, authorization: &str) -> bool {
        self.requests.lock().iter().any(|request| request.authorization == authorization)
    }

    async fn pull(&self, auths: Value) -> Result<Vec<String>, String> {
        let (scratch, mut request) = (Scratch::new(), request(&format!("{}/app:1", self.host)));
        request.credentials.push(Sensitive(json!({"auths": auths}).to_string().into()));
        let image = scratch.store.pull(&request).await.map_err(|error| error.to_string())?;
        Ok(scratch.content(&image.id).await)
    }
}

fn content(request: &Request) -> Response {
    let mut blobs = Blobs::default();
    let manifest = blobs.image(&["a=1"])["digest"].as_str().unwrap().to_owned();
    blobs.0.get(request.uri.rsplit('/').next().unwrap()).unwrap_or(&blobs.0[&manifest]).clone().into_response()
}

fn password() -> Value {
    json!({"username": "user", "password": "right"})
}

#[tokio::test]
async fn a_login_reaches_no_other_host_at_any_hop() {
    let cache = Server::start(|request| match request.uri.starts_with("/v2") {
        true => Redirect::temporary(&format!("/second-hop{}", request.uri)).into_response(),
        false => content(request),
    });
    let cache = cache.await;
    let registry = Server::redirecting_to(&cache).await;
    assert_eq!(registry.pull(json!({&registry.host: password()})).await.unwrap(), ["a=1"]);
    assert!(cache.requests.lock().iter().all(|request| request.authorization.is_empty()));
}

#[tokio::test]
async fn a_challenge_after_a_redirect_is_answered_without_the_first_hosts_login() {
    let public = Server::with_tokens(|request| request.uri.contains("repository%3Amoved%3Apull")).await;
    let registry = Server::redirecting_to(&public).await;
    assert_eq!(registry.pull(json!({&registry.host: password()})).await.unwrap(), ["a=1"]);
    assert!(!public.has_seen(BASIC) && !registry.has_seen("Bearer issued"));

    let private = Server::with_tokens(|request| request.authorization == BASIC).await;
    let registry = Server::redirecting_to(&private).await;
    assert!(registry.pull(json!({&registry.host: password()})).await.unwrap_err().contains("401"));
    assert_eq!(registry.pull(json!({&registry.host: password(), &private.host: password()})).await.unwrap(), ["a=1"]);
}

#[tokio::test]
async fn endless_redirects_end() {
    let registry = Server::start(|request| Redirect::temporary(&request.uri).into_response()).await;
    assert!(registry.pull(json!({})).await.unwrap_err().contains("redirects too often"));
}

#[tokio::test]
async fn an_identity_token_is_posted_and_a_registry_token_used_as_it_is() {
    const FORM: &str = "grant_type=refresh_token&refresh_token=a%26b&client_id=outrigger&service=s\
                        &scope=repository%3Aapp%3Apull";
    let registry = Server::with_tokens(|request| request.body == FORM && request.uri == "/token").await;
    for login in [json!({"auth": "dXNlcjo=", "identitytoken": "a&b"}), json!({"registrytoken": "issued"})] {
        assert_eq!(registry.pull(json!({&registry.host: login})).await.unwrap(), ["a=1"]);
    }
    let refusal = registry.pull(json!({&registry.host: {"identitytoken": "stale"}})).await.unwrap_err();
    assert!(refusal.contains("its token service: 401") && !refusal.contains("stale"), "{refusal}");
}

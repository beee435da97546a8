//! The requests of one pull to one endpoint, as one user.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use parking_lot::Mutex;
use reqwest::header::{ACCEPT, RANGE, WWW_AUTHENTICATE};
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url};
use serde_json::Value;
use sha2::{Digest as _, Sha256};
use tokio::io::{AsyncWriteExt, BufWriter};

use super::{Endpoint, may_redirect};
use crate::credentials::Login;
use crate::digest::Digest;
use crate::manifest::{ACCEPTED_TYPES, Descriptor, MAX_DOCUMENT_BYTES, Source};
use crate::name::Version;
use crate::unpack::MAX_LAYER_BYTES;

/// For anything but a layer.
const DOCUMENT_TIMEOUT: Duration = Duration::from_secs(60);
/// Of a token service's answer, or of an error's.
const MAX_REPLY_BYTES: u64 = 256 << 10;
const MAX_MESSAGE_CHARS: usize = 300;
/// How often a layer's transfer is taken up again where it broke off.
const MAX_RESUMES: usize = 5;
const WRITE_BUFFER_BYTES: usize = 512 << 10;

/// The registry answered, and said no. Another login may do better.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Refused(String);

#[derive(Clone)]
enum Authorization {
    None,
    Basic,
    Bearer(String),
}

pub(crate) struct Session {
    client: Client,
    endpoint: Endpoint,
    login: Option<Login>,
    authorization: Mutex<Authorization>,
}

impl Session {
    pub(crate) fn new(client: Client, endpoint: Endpoint, login: Option<Login>) -> Self {
        Self { client, endpoint, login, authorization: Mutex::new(Authorization::None) }
    }

    /// The digest that `version` names now, if the registry tells it. Docker Hub does not count this as a pull.
    pub(crate) async fn current_digest(&self, version: &Version) -> Result<Option<Digest>> {
        let response = self.send(Method::HEAD, &format!("manifests/{version}"), as_document).await?;
        let header = response.headers().get("docker-content-digest").filter(|_| response.status().is_success());
        Ok(header.and_then(|digest| digest.to_str().ok()?.to_owned().try_into().ok()))
    }

    pub(crate) async fn top_manifest(&self, version: &Version) -> Result<Vec<u8>> {
        self.document(&format!("manifests/{version}")).await
    }

    /// Saves a layer and verifies it. The URLs that a descriptor may carry are never followed.
    pub(crate) async fn download(&self, layer: &Descriptor, path: &Path) -> Result<()> {
        ensure!(layer.size <= MAX_LAYER_BYTES, "it is larger than {} GiB", MAX_LAYER_BYTES >> 30);
        let mut file = BufWriter::with_capacity(WRITE_BUFFER_BYTES, tokio::fs::File::create(path).await?);
        let (mut hasher, mut received) = (Sha256::new(), 0);
        for resumes in 0.. {
            let from = received;
            let range = |get: RequestBuilder| if from > 0 { get.header(RANGE, format!("bytes={from}-")) } else { get };
            let mut response =
                accepted(self.send(Method::GET, &format!("blobs/{}", layer.digest), range).await?).await?;
            let resumed = from == 0 || response.status() == StatusCode::PARTIAL_CONTENT;
            ensure!(resumed, "the transfer broke off, and the registry cannot resume it");
            let end = loop {
                let chunk = match response.chunk().await {
                    Ok(Some(chunk)) => chunk,
                    end => break end,
                };
                received += chunk.len() as u64;
                ensure!(received <= layer.size, "it is larger than the {} bytes that the manifest gives", layer.size);
                hasher.update(&chunk);
                file.write_all(&chunk).await?;
            };
            match end {
                Err(_) if received > from && resumes < MAX_RESUMES => {}
                Err(error) => return Err(explain(error)),
                Ok(_) => break,
            }
        }
        file.flush().await?;
        layer.digest.verify(&Digest::finish(hasher))
    }

    async fn document(&self, path: &str) -> Result<Vec<u8>> {
        body(accepted(self.send(Method::GET, path, as_document).await?).await?, MAX_DOCUMENT_BYTES).await
    }

    /// Answers one challenge, which also replaces a token that has expired during a long pull.
    async fn send(
        &self,
        method: Method,
        path: &str,
        adjust: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response> {
        let mut url: Url = format!("{}/v2/{}/{path}", self.endpoint.origin(), self.endpoint.repository).parse()?;
        if let Some(upstream) = &self.endpoint.upstream {
            url.query_pairs_mut().append_pair("ns", upstream);
        }
        let request = || {
            let request = adjust(self.client.request(method.clone(), url.clone()));
            match &*self.authorization.lock() {
                Authorization::None => request,
                Authorization::Basic => self.with_login(request),
                Authorization::Bearer(token) => request.bearer_auth(token),
            }
        };
        let response = request().send().await.map_err(explain)?;
        // A host that the registry redirects to gets no say in where the login goes.
        if response.status() != StatusCode::UNAUTHORIZED || response.url().origin() != url.origin() {
            return Ok(response);
        }
        let authorization = match Challenge::of(&response) {
            Some(challenge) => Authorization::Bearer(self.token(&url, challenge).await?),
            None if self.login.is_some() => Authorization::Basic,
            None => return Ok(response),
        };
        *self.authorization.lock() = authorization;
        request().send().await.map_err(explain)
    }

    fn with_login(&self, request: RequestBuilder) -> RequestBuilder {
        match &self.login {
            Some(login) => request.basic_auth(&login.user, Some(&login.password.0)),
            None => request,
        }
    }

    async fn token(&self, registry: &Url, Challenge { mut realm, service }: Challenge) -> Result<String> {
        ensure!(may_redirect(registry, &realm), "its token service does not use TLS");
        let scope = format!("repository:{}:pull", self.endpoint.repository);
        realm.query_pairs_mut().append_pair("scope", &scope).extend_pairs(service.map(|service| ("service", service)));
        let request = self.with_login(self.client.get(realm).timeout(DOCUMENT_TIMEOUT));
        let reply = async { body(accepted(request.send().await.map_err(explain)?).await?, MAX_REPLY_BYTES).await };
        let reply: Value = serde_json::from_slice(&reply.await.context("its token service")?).unwrap_or_default();
        let token = ["token", "access_token"].iter().find_map(|key| reply[key].as_str().filter(|t| !t.is_empty()));
        Ok(token.context("its token service gave no token")?.to_owned())
    }
}

impl Source for Session {
    async fn manifest(&self, digest: &Digest) -> Result<Vec<u8>> {
        self.document(&format!("manifests/{digest}")).await
    }

    async fn config(&self, digest: &Digest) -> Result<Vec<u8>> {
        self.document(&format!("blobs/{digest}")).await
    }
}

/// Where a registry sends clients for a bearer token.
struct Challenge {
    realm: Url,
    service: Option<String>,
}

impl Challenge {
    fn of(response: &Response) -> Option<Self> {
        let headers = response.headers().get_all(WWW_AUTHENTICATE).iter().filter_map(|header| header.to_str().ok());
        let mut challenges = headers.flat_map(http_auth::ChallengeParser::new).flatten();
        let bearer = challenges.find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))?;
        let parameter = |name| {
            bearer.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.to_unescaped())
        };
        Some(Self { realm: parameter("realm")?.parse().ok()?, service: parameter("service") })
    }
}

fn as_document(request: RequestBuilder) -> RequestBuilder {
    request.header(ACCEPT, ACCEPTED_TYPES).timeout(DOCUMENT_TIMEOUT)
}

/// Only a registry's own error format is quoted, so that a pod cannot read other servers' pages from its events.
async fn accepted(response: Response) -> Result<Response> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let reply = body(response, MAX_REPLY_BYTES).await.unwrap_or_default();
    let reply: Value = serde_json::from_slice(&reply).unwrap_or_default();
    let mut message = status.to_string();
    if let Some(words) = reply["errors"][0]["message"].as_str() {
        message.push_str(": ");
        message.extend(words.chars().filter(|c| !c.is_control()).take(MAX_MESSAGE_CHARS));
    }
    if matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
        message.push_str(" (check the image's name and the pod's imagePullSecrets)");
    }
    bail!(Refused(message))
}

async fn body(mut response: Response, limit: u64) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(explain)? {
        ensure!((body.len() + chunk.len()) as u64 <= limit, "the answer is longer than {} KiB", limit >> 10);
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

/// Leaves out the URL: one that a registry redirects to is signed, which makes it a secret.
fn explain(error: reqwest::Error) -> anyhow::Error {
    let error = anyhow::Error::from(error.without_url());
    let remedy = match error.chain().find_map(tls_error) {
        Some(rustls::Error::InvalidCertificate(rustls::CertificateError::UnknownIssuer)) => {
            " (add a private authority to the node's caFiles)"
        }
        Some(rustls::Error::InvalidMessage(_)) => " (list a registry without TLS in the node's plainHttpRegistries)",
        _ => "",
    };
    anyhow!("{}{remedy}", error.root_cause())
}

/// An I/O error hides what it wraps from the chain of causes.
fn tls_error<'a>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a rustls::Error> {
    error.downcast_ref().or_else(|| tls_error(error.downcast_ref::<std::io::Error>()?.get_ref()?))
}

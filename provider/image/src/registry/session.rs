//! The requests of one pull to one endpoint, as one user.

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use outrigger_contract::Sensitive;
use parking_lot::Mutex;
use reqwest::header::ACCEPT;
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url};
use tokio::io::{AsyncWriteExt, BufWriter};
use tokio::time::timeout;

use super::authorization::Authorization;
use super::response::{accepted, body, explain, redirect};
use super::{DOCUMENT_TIMEOUT, Endpoint, MAX_REDIRECTS};
use crate::access::Admitted;
use crate::credentials::{Login, logins};
use crate::digest::Digest;
use crate::manifest::{ACCEPTED_TYPES, Descriptor, MAX_DOCUMENT_BYTES, Source};
use crate::name::Version;

const WRITE_BUFFER_BYTES: usize = 512 << 10;
const TOO_SLOW: &str = "it has not answered in time";

pub(crate) struct Session {
    client: Client,
    endpoint: Endpoint,
    login: Option<Login>,
    /// The pod's pull secrets, for the hosts that the endpoint redirects to.
    secrets: Vec<Sensitive<Bytes>>,
    has_used_secrets: AtomicBool,
    /// By origin. Each is sent to its own origin alone, however a request has got there.
    authorizations: Mutex<HashMap<String, Authorization>>,
}

impl Session {
    pub(crate) fn new(client: Client, endpoint: Endpoint, login: Option<Login>) -> Self {
        let (secrets, has_used_secrets, authorizations) = Default::default();
        Self { client, endpoint, login, secrets, has_used_secrets, authorizations }
    }

    pub(super) fn with_secrets(self, secrets: &[Sensitive<Bytes>]) -> Self {
        Self { secrets: secrets.to_vec(), ..self }
    }

    /// Who else could have made its requests.
    pub(crate) fn admitted(&self) -> Admitted<'_> {
        match &self.login {
            _ if self.has_used_secrets.load(Ordering::Relaxed) => Admitted::Unknown,
            Some(login) if !login.is_the_nodes => Admitted::PodsWith(login),
            _ => Admitted::AllPods,
        }
    }

    /// The digest that `version` names now, if the registry tells it. Docker Hub does not count this as a pull.
    pub(crate) async fn current_digest(&self, version: &Version) -> Result<Option<Digest>> {
        let path = format!("manifests/{version}");
        let response = timeout(DOCUMENT_TIMEOUT, self.send(Method::HEAD, &path, as_document)).await;
        let response = response.context(TOO_SLOW)??;
        let header = response.headers().get("docker-content-digest").filter(|_| response.status().is_success());
        Ok(header.and_then(|digest| digest.to_str().ok()?.to_owned().try_into().ok()))
    }

    pub(crate) async fn top_manifest(&self, version: &Version) -> Result<Vec<u8>> {
        self.document(&format!("manifests/{version}")).await
    }

    /// Saves a layer and verifies it.
    pub(crate) async fn download(&self, layer: &Descriptor, path: &Path) -> Result<()> {
        let mut transfer = self.transfer(layer).await?;
        let mut file = BufWriter::with_capacity(WRITE_BUFFER_BYTES, tokio::fs::File::create(path).await?);
        while let Some(chunk) = transfer.next_chunk().await? {
            file.write_all(&chunk).await?;
        }
        Ok(file.flush().await?)
    }

    async fn document(&self, path: &str) -> Result<Vec<u8>> {
        let get =
            async { body(accepted(self.send(Method::GET, path, as_document).await?).await?, MAX_DOCUMENT_BYTES).await };
        timeout(DOCUMENT_TIMEOUT, get).await.context(TOO_SLOW)?
    }

    /// Follows redirects, and answers one challenge at each stop, which also replaces a token that has expired.
    pub(super) async fn send(
        &self,
        method: Method,
        path: &str,
        adjust: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response> {
        let mut url: Url = format!("{}/v2/{}/{path}", self.endpoint.origin(), self.endpoint.repository).parse()?;
        if let Some(upstream) = &self.endpoint.upstream {
            url.query_pairs_mut().append_pair("ns", upstream);
        }
        let (home, mut redirects, mut has_answered) = (url.origin(), 0, false);
        loop {
            let origin = url.origin().ascii_serialization();
            let mut request = adjust(self.client.request(method.clone(), url.clone()));
            if let Some(authorization) = self.authorizations.lock().get(&origin) {
                request = authorization.add_to(request);
            }
            let response = request.send().await.map_err(explain)?;
            if let Some(next) = redirect(&response)? {
                (url, redirects, has_answered) = (next, redirects + 1, false);
                ensure!(redirects <= MAX_REDIRECTS, "it redirects too often");
                continue;
            }
            if response.status() != StatusCode::UNAUTHORIZED || has_answered {
                return Ok(response);
            }
            let repository = repository_of(&url);
            let login = if url.origin() == home { self.login.clone() } else { self.login_elsewhere(&url) };
            match Authorization::answering(&self.client, &response, repository, login.as_ref()).await? {
                Some(authorization) => drop(self.authorizations.lock().insert(origin, authorization)),
                None => return Ok(response),
            }
            has_answered = true;
        }
    }

    /// A host that the registry redirects to gets only a login that the pod has for that very host.
    fn login_elsewhere(&self, url: &Url) -> Option<Login> {
        let host = url.host_str()?;
        let host = url.port().map_or_else(|| host.to_owned(), |port| format!("{host}:{port}"));
        let login = logins(&self.secrets, &host, repository_of(url)).into_iter().next()?;
        self.has_used_secrets.store(true, Ordering::Relaxed);
        Some(login)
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

/// From `/v2/REPOSITORY/KIND/NAME`. Empty for any other path.
fn repository_of(url: &Url) -> &str {
    url.path().strip_prefix("/v2/").and_then(|path| path.rsplitn(3, '/').nth(2)).unwrap_or_default()
}

fn as_document(request: RequestBuilder) -> RequestBuilder {
    request.header(ACCEPT, ACCEPTED_TYPES)
}

#[cfg(test)]
mod tests;

//! The node's client certificate: `--bootstrap-kubeconfig` gets the first, and the node renews it.
//!
//! The certificate and its key are in the kubeconfig itself, so that one rename replaces both.

use std::convert::Infallible;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiff::Timestamp;
use serde_json::json;
use tracing::{info, warn};

use super::{StartupRetry, facts};
use crate::client::retry::Backoff;
use crate::client::signing_request::{self, Purpose, SigningRequest, renewal_time, sleep_until};
use crate::client::{ApiServer, Source, with_one_context};
use crate::telemetry::error_chain;

pub(crate) struct ClientCertificate {
    pub(crate) node: String,
    /// An absolute path.
    pub(crate) kubeconfig: PathBuf,
    /// Credentials that may only ask for a certificate.
    pub(crate) bootstrap: Option<Source>,
}

/// Where the key waits beside a kubeconfig while a request is open.
pub(crate) fn pending_key(kubeconfig: &Path) -> PathBuf {
    kubeconfig.with_added_extension("request.key")
}

impl ClientCertificate {
    /// Fails unless the kubeconfig is one that the node may replace: it holds only a certificate of this node.
    pub(crate) fn validity(&self, server: &ApiServer) -> Result<Range<Timestamp>> {
        let current = server.transport.current();
        ensure!(current.is_alone, "it holds other clusters or users too");
        let pem = current.certificate.as_ref().context("it has no client certificate")?;
        signing_request::validity(pem.as_bytes(), &self.node, |_| Ok(()))
    }

    /// Gets a certificate with the bootstrap credentials if the kubeconfig is missing, or its certificate has expired.
    pub(crate) async fn bootstrap_if_needed(&self, timeout: Option<Duration>) -> Result<()> {
        let has_kubeconfig = tokio::fs::metadata(&self.kubeconfig).await.is_ok_and(|file| file.len() > 0);
        if has_kubeconfig {
            let validity = self.validity(&ApiServer::open(Source::file(&self.kubeconfig)).await?);
            if !validity.is_ok_and(|validity| validity.end <= Timestamp::now()) {
                return Ok(());
            }
        }
        self.bootstrap(timeout).await.map(drop).with_context(|| {
            let state = if has_kubeconfig { "has an expired certificate" } else { "does not exist" };
            format!("kubeconfig {} {state}", self.kubeconfig.display())
        })
    }

    /// Gets a certificate with the bootstrap credentials. `timeout` is as `--startup-timeout`.
    pub(crate) async fn bootstrap(&self, timeout: Option<Duration>) -> Result<Range<Timestamp>> {
        let source = self.bootstrap.clone().context("join the node again, or pass --bootstrap-kubeconfig")?;
        let server = ApiServer::open(source).await?;
        let retry = StartupRetry::new(&server.url(), timeout, false)
            .refused_with("the bootstrap token is unknown or has expired: make another with `outrigger token create`");
        let client = server.client.clone();
        retry.run("log in", async move || facts::user_name(&client).await).await?;
        self.request(&server).await
    }

    async fn request(&self, server: &ApiServer) -> Result<Range<Timestamp>> {
        let request = SigningRequest {
            purpose: Purpose::Client,
            node: &self.node,
            params: signing_request::node_params(&self.node, Vec::new())?,
            identity: String::new(),
            key_file: pending_key(&self.kubeconfig),
        };
        let [certificate, key] = request.sign(&server.client).await?;
        let validity = signing_request::validity(&certificate, &self.node, |_| Ok(()))?;
        let user =
            json!({"client-certificate-data": STANDARD.encode(certificate), "client-key-data": STANDARD.encode(key)});
        let cluster = server.transport.current().cluster.clone().context("the kubeconfig names no cluster")?;
        let text = serde_json::to_vec_pretty(&with_one_context(&cluster, user))?;
        signing_request::store(&self.kubeconfig, text).await?;
        info!(expires = %validity.end, "the client certificate is signed by the cluster");
        Ok(validity)
    }

    /// Renews the certificate that `server` is reached with, which is valid for `validity`.
    pub(crate) async fn rotate(self, server: ApiServer, mut validity: Range<Timestamp>) -> Infallible {
        let mut backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(5 * 60));
        loop {
            sleep_until(renewal_time(validity.clone())).await;
            validity = loop {
                // Someone may have replaced the kubeconfig meanwhile.
                let current = self.validity(&server).context("the kubeconfig is no longer the node's alone");
                let end = current.as_ref().map_or(validity.end, |current| current.end.max(validity.end));
                let renewed = match current {
                    Ok(_) if Timestamp::now() < end => self.request(&server).await,
                    Ok(_) => self.bootstrap(None).await,
                    Err(error) => Err(error),
                };
                match renewed {
                    // Signers backdate, which would make a short-lived certificate due at once.
                    Ok(new) => break Timestamp::now()..new.end,
                    Err(error) => {
                        warn!(error = error_chain(&error), expires = %end, "the client certificate is not renewed")
                    }
                }
                backoff.pause().await;
            };
            server.transport.check_credentials();
            // A signer that is itself about to expire gives ever shorter certificates.
            backoff.reset();
            backoff.pause().await;
        }
    }
}

//! `--rotate-server-certificates`: requests the serving certificate from the cluster, and renews it.

use std::convert::Infallible;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use kube::Client;
use outrigger_api::Tls;
use tracing::{debug, info, warn};

use super::certificate::SubjectNames;
use crate::client::retry::Backoff;
use crate::client::signing_request::{Purpose, SigningRequest, renewal_time, sleep_until, store};
use crate::telemetry::error_chain;

/// The certificate in use, followed by its key.
const CURRENT: &str = "serving.pem";
const PENDING: &str = "serving-request.key";

pub(super) struct Rotation<'a> {
    client: &'a Client,
    tls: &'a Tls,
    names: SubjectNames,
    folder: PathBuf,
}

impl<'a> Rotation<'a> {
    pub(super) fn new(client: &'a Client, tls: &'a Tls, names: SubjectNames, root_dir: &Path) -> Self {
        Self { client, tls, names, folder: root_dir.join("pki") }
    }

    /// Requests a certificate whenever one is due: at once, unless one was `restored`.
    pub(super) async fn run(self, restored: Option<Range<Timestamp>>) -> Infallible {
        let mut renew_at = restored.map_or(Timestamp::MIN, renewal_time);
        let mut backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(15 * 60));
        loop {
            sleep_until(renew_at).await;
            match self.renew().await {
                Ok(validity) => {
                    info!(expires = %validity.end, "the serving certificate is signed by the cluster");
                    // Signers backdate, which would make a short-lived certificate due at once.
                    renew_at = renewal_time(Timestamp::now()..validity.end);
                    backoff.reset();
                }
                Err(error) => {
                    warn!(error = error_chain(&error), "no new serving certificate; the node will ask again");
                    backoff.pause().await;
                }
            }
        }
    }

    /// Serves the stored certificate, if it is still valid for this node, and returns its validity.
    pub(super) async fn restore(&self) -> Option<Range<Timestamp>> {
        let stored = tokio::fs::read(self.folder.join(CURRENT)).await;
        let installed = stored.map_err(Into::into).and_then(|pem| self.install(&pem));
        installed
            .inspect_err(|error| debug!(error = error_chain(error), "no stored serving certificate is of use"))
            .ok()
    }

    fn install(&self, pem: &[u8]) -> anyhow::Result<Range<Timestamp>> {
        let validity = self.names.validity(pem)?;
        anyhow::ensure!(Timestamp::now() < validity.end, "the certificate expired at {}", validity.end);
        self.tls.set_certificate(pem, pem)?;
        Ok(validity)
    }

    async fn renew(&self) -> anyhow::Result<Range<Timestamp>> {
        let SubjectNames { node, ips } = &self.names;
        let request = SigningRequest {
            purpose: Purpose::Serving,
            node,
            params: self.names.params()?,
            // This exact text names the requests that release 0.1 left open. Another would ask for a second approval.
            identity: format!("Names {{ node: {node:?}, ips: {ips:?} }}"),
            key_file: self.folder.join(PENDING),
        };
        let pem = request.sign(self.client).await?.join(&b'\n');
        let validity = self.install(&pem)?;
        if let Err(error) = store(&self.folder.join(CURRENT), pem).await {
            warn!("{error:#}; a restart will ask for another approval");
        }
        Ok(validity)
    }
}

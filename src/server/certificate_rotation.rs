//! `--rotate-server-certificates`: requests the serving certificate from the cluster, and renews it.

use std::convert::Infallible;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, bail};
use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::{CertificateSigningRequest, CertificateSigningRequestSpec};
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use outrigger_api::Tls;
use outrigger_fs::{Durability, WriteOptions, blocking, write_atomic};
use rcgen::KeyPair;
use sha2::{Digest, Sha256};
use tracing::{debug, info, warn};

use super::certificate::SubjectNames;
use crate::client;
use crate::client::retry::Backoff;
use crate::telemetry::error_chain;

const SIGNER: &str = "kubernetes.io/kubelet-serving";
/// The certificate in use, followed by its key.
const CURRENT: &str = "serving.pem";
/// The key of the open request, kept so that a restart does not ask for a second approval.
const PENDING: &str = "serving-request.key";
/// The monotonic clock stands still while the machine sleeps, so the wall clock is consulted this often.
const MAX_SLEEP: Duration = Duration::from_secs(600);

pub(super) struct Rotation<'a> {
    requests: Api<CertificateSigningRequest>,
    tls: &'a Tls,
    names: SubjectNames,
    folder: PathBuf,
}

impl<'a> Rotation<'a> {
    pub(super) fn new(client: &Client, tls: &'a Tls, names: SubjectNames, root_dir: &Path) -> Self {
        Self { requests: Api::all(client.clone()), tls, names, folder: root_dir.join("pki") }
    }

    /// Requests a certificate whenever one is due: at once, unless one was `restored`.
    pub(super) async fn run(self, restored: Option<Range<Timestamp>>) -> Infallible {
        let mut renew_at = restored.map_or(Timestamp::MIN, renewal_time);
        let mut backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(15 * 60));
        loop {
            while let Ok(rest) = Duration::try_from(Timestamp::now().duration_until(renew_at)) {
                tokio::time::sleep(rest.min(MAX_SLEEP)).await;
            }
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
        let pending = self.folder.join(PENDING);
        let key = match tokio::fs::read_to_string(&pending).await.ok().and_then(|pem| KeyPair::from_pem(&pem).ok()) {
            Some(key) => key,
            None => KeyPair::generate()?,
        };
        self.store(PENDING, key.serialize_pem().into()).await;
        let name = self.submit(&key).await?;
        info!("the serving certificate awaits approval: kubectl certificate approve {name}");

        let outcome = async {
            let pem = [self.wait_for_signature(&name).await?, b"\n".into(), key.serialize_pem().into()].concat();
            let validity = self.install(&pem)?;
            self.store(CURRENT, pem).await;
            anyhow::Ok(validity)
        };
        let outcome = outcome.await.with_context(|| format!("CertificateSigningRequest {name}"));
        // The request is settled either way, and the next needs another name.
        let _ = tokio::fs::remove_file(&pending).await;
        outcome
    }

    /// Creates the request unless it exists, and returns its name, which follows from the key and the names.
    async fn submit(&self, key: &KeyPair) -> anyhow::Result<String> {
        // This exact text names the requests that release 0.1 left open. Another would ask for a second approval.
        let names = format!("Names {{ node: {:?}, ips: {:?} }}", self.names.node, self.names.ips);
        let digest = Sha256::new().chain_update(key.public_key_raw()).chain_update(names);
        let suffix: String = digest.finalize().iter().take(6).map(|byte| format!("{byte:02x}")).collect();
        let name = format!("{}-serving-{suffix}", self.names.node);
        let request = CertificateSigningRequest {
            metadata: ObjectMeta { name: Some(name.clone()), ..ObjectMeta::default() },
            spec: CertificateSigningRequestSpec {
                request: ByteString(self.names.request(key)?.into()),
                signer_name: SIGNER.into(),
                usages: Some(vec!["digital signature".into(), "server auth".into()]),
                ..CertificateSigningRequestSpec::default()
            },
            status: None,
        };
        match client::with_deadline(self.requests.create(&PostParams::default(), &request)).await {
            Err(error) if client::status_code(&error) != Some(409) => {
                Err(client::describe_as(client::explain(&error), error))
            }
            _ => Ok(name),
        }
    }

    async fn wait_for_signature(&self, name: &str) -> anyhow::Result<Vec<u8>> {
        let mut versions = pin!(client::watch_one(self.requests.clone(), name));
        let mut has_warned = false;
        while let Some(version) = versions.next().await {
            let status = match version {
                Ok(Some(request)) => request.status.unwrap_or_default(),
                Ok(None) => break,
                Err(error) => {
                    if !std::mem::replace(&mut has_warned, true) {
                        warn!(
                            error = error.to_string(),
                            "the CertificateSigningRequest {name} cannot be watched; the node keeps trying"
                        );
                    }
                    continue;
                }
            };
            let mut conditions = status.conditions.into_iter().flatten();
            if let Some(end) = conditions.find(|it| matches!(it.type_.as_str(), "Denied" | "Failed")) {
                bail!("{}: {}", end.type_, end.message.unwrap_or_default());
            }
            if let Some(certificate) = status.certificate {
                return Ok(certificate.0);
            }
        }
        bail!("deleted before it was signed")
    }

    /// Replaces a file that only the owner can read. A failure costs no more than another approval after a restart.
    async fn store(&self, name: &str, content: Vec<u8>) {
        let path = self.folder.join(name);
        let write = async {
            tokio::fs::create_dir_all(&self.folder).await?;
            blocking(move || write_atomic(&path, &content, WriteOptions::private(Durability::Full))).await
        };
        if let Err(error) = write.await {
            warn!(%error, "{name} cannot be kept in {}", self.folder.display());
        }
    }
}

/// A moment between 70% and 90% of the way, so that nodes which started together do not renew together.
fn renewal_time(validity: Range<Timestamp>) -> Timestamp {
    let lifetime = validity.start.duration_until(validity.end);
    validity.start.checked_add(lifetime.mul_f64(0.7 + 0.2 * fastrand::f64())).unwrap_or(validity.end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renewal_comes_between_70_and_90_percent() {
        fastrand::seed(1);
        let at = |second| Timestamp::from_second(second).unwrap();
        for _ in 0..100 {
            assert!((at(1700)..=at(1900)).contains(&renewal_time(at(1000)..at(2000))));
        }
    }
}

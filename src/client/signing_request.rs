//! Has the cluster sign a certificate for a node, and says when to renew it.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::{CertificateSigningRequest, CertificateSigningRequestSpec};
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use outrigger_fs::{Durability, WriteOptions, blocking, write_atomic};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};
use sha2::{Digest, Sha256};
use tracing::{info, warn};
use x509_parser::certificate::X509Certificate;

use super::{describe_as, explain, status_code, watch_one, with_deadline};

/// The monotonic clock stands still while the machine sleeps, so the wall clock is consulted this often.
const MAX_SLEEP: Duration = Duration::from_secs(600);

#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Client,
    Serving,
}

pub(crate) struct SigningRequest<'a> {
    pub(crate) purpose: Purpose,
    pub(crate) node: &'a str,
    pub(crate) params: CertificateParams,
    /// With the key, it gives the request its name.
    pub(crate) identity: String,
    /// Holds the key while the request is open, so that a restart does not ask for a second approval.
    pub(crate) key_file: PathBuf,
}

/// The subject that the cluster's signers demand of a node, with these DNS names and addresses.
pub(crate) fn node_params(node: &str, names: Vec<String>) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(names).with_context(|| format!("no certificate can name {node}"))?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, "system:nodes");
    params.distinguished_name.push(DnType::CommonName, format!("system:node:{node}"));
    Ok(params)
}

/// When the first certificate of `pem` is valid, provided that it is `node`'s and passes `check`.
pub(crate) fn validity(
    pem: &[u8],
    node: &str,
    check: impl FnOnce(&X509Certificate<'_>) -> Result<()>,
) -> Result<Range<Timestamp>> {
    let (_, block) = x509_parser::pem::parse_x509_pem(pem).context("no certificate in PEM form")?;
    let certificate = block.parse_x509().context("no valid certificate")?;
    check(&certificate)?;
    let user = format!("system:node:{node}");
    let is_ours = certificate.subject().iter_common_name().any(|name| name.as_str() == Ok(&user));
    ensure!(is_ours, "the certificate is not for {user}");
    let time = |time: x509_parser::time::ASN1Time| Timestamp::from_second(time.timestamp()).unwrap_or(Timestamp::MAX);
    Ok(time(certificate.validity().not_before)..time(certificate.validity().not_after))
}

/// A moment between 70% and 90% of the way, so that nodes which started together do not renew together.
pub(crate) fn renewal_time(validity: Range<Timestamp>) -> Timestamp {
    let lifetime = validity.start.duration_until(validity.end);
    validity.start.checked_add(lifetime.mul_f64(0.7 + 0.2 * fastrand::f64())).unwrap_or(validity.end)
}

pub(crate) async fn sleep_until(time: Timestamp) {
    while let Ok(rest) = Duration::try_from(Timestamp::now().duration_until(time)) {
        tokio::time::sleep(rest.min(MAX_SLEEP)).await;
    }
}

/// Replaces a file that only the owner can read, and makes its folder.
pub(crate) async fn store(path: &Path, content: Vec<u8>) -> Result<()> {
    let file = path.to_owned();
    let write = async {
        tokio::fs::create_dir_all(path.parent().unwrap_or(path)).await?;
        blocking(move || write_atomic(&file, &content, WriteOptions::private(Durability::Full))).await
    };
    write.await.map(drop).with_context(|| format!("cannot write {}", path.display()))
}

impl SigningRequest<'_> {
    /// Waits for the approval, and returns the certificate and its key in PEM form.
    pub(crate) async fn sign(&self, client: &Client) -> Result<[Vec<u8>; 2]> {
        let stored = tokio::fs::read_to_string(&self.key_file).await.ok().and_then(|pem| KeyPair::from_pem(&pem).ok());
        let key = stored.map_or_else(KeyPair::generate, Ok)?;
        if let Err(error) = store(&self.key_file, key.serialize_pem().into()).await {
            warn!("{error:#}; a restart will ask for another approval");
        }
        let requests = Api::all(client.clone());
        let name = self.submit(&requests, &key).await?;
        let outcome = wait_for_signature(requests, &name).await;
        // The request is settled either way, and the next needs another name.
        let _ = tokio::fs::remove_file(&self.key_file).await;
        Ok([outcome.with_context(|| format!("CertificateSigningRequest {name}"))?, key.serialize_pem().into()])
    }

    /// Creates the request unless it exists, and returns its name.
    async fn submit(&self, requests: &Api<CertificateSigningRequest>, key: &KeyPair) -> Result<String> {
        let (kind, signer, usage) = match self.purpose {
            Purpose::Client => ("client", "kubernetes.io/kube-apiserver-client-kubelet", "client auth"),
            Purpose::Serving => ("serving", "kubernetes.io/kubelet-serving", "server auth"),
        };
        let digest = Sha256::new().chain_update(key.public_key_raw()).chain_update(&self.identity).finalize();
        let name = format!("{}-{kind}-{}", self.node, hex::encode(&digest[..6]));
        let request = CertificateSigningRequest {
            metadata: ObjectMeta { name: Some(name.clone()), ..ObjectMeta::default() },
            spec: CertificateSigningRequestSpec {
                request: ByteString(self.params.serialize_request(key)?.pem()?.into()),
                signer_name: signer.into(),
                usages: Some(vec!["digital signature".into(), usage.into()]),
                ..CertificateSigningRequestSpec::default()
            },
            status: None,
        };
        match with_deadline(requests.create(&PostParams::default(), &request)).await {
            Err(error) if status_code(&error) != Some(409) => return Err(describe_as(explain(&error), error)),
            _ => info!(
                "the {kind} certificate awaits approval, if that is not automatic: kubectl certificate approve {name}"
            ),
        }
        Ok(name)
    }
}

async fn wait_for_signature(requests: Api<CertificateSigningRequest>, name: &str) -> Result<Vec<u8>> {
    let (mut versions, mut has_warned) = (pin!(watch_one(requests, name)), false);
    while let Some(version) = versions.next().await {
        let status = match version {
            Ok(Some(request)) => request.status.unwrap_or_default(),
            Ok(None) => break,
            Err(error) if super::is_unauthorized(&error) => bail!("the credentials that made it have expired"),
            Err(error) => {
                if !std::mem::replace(&mut has_warned, true) {
                    warn!(%error, "the CertificateSigningRequest {name} cannot be watched; the node keeps trying");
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

//! Keys and certificates, as files.

use std::fs;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};

/// The PEM files of a private key and of its certificate or public key.
#[derive(Clone, Debug)]
pub struct Pair {
    /// The certificate, or the public key.
    pub certificate: PathBuf,
    /// The private key.
    pub key: PathBuf,
}

impl Pair {
    fn save(stem: &Path, certificate: &str, key: &KeyPair) -> Result<Self> {
        let pair = Self { certificate: stem.with_extension("crt"), key: stem.with_extension("key") };
        write(&pair.certificate, certificate)?;
        write(&pair.key, &key.serialize_pem())?;
        Ok(pair)
    }
}

/// A certificate authority, which keeps what it issues in its own folder.
pub struct Authority {
    /// Its own certificate and key.
    pub pair: Pair,
    signer: rcgen::Issuer<'static, KeyPair>,
    issued: AtomicU32,
}

impl Authority {
    #[expect(
        clippy::disallowed_methods,
        reason = "the few small files of a throw-away cluster, in a process that serves no pods"
    )]
    pub(crate) fn create(folder: &Path) -> Result<Self> {
        fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        let mut params = certificate_params("outrigger-dev-ca", None, &[])?;
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        let key = KeyPair::generate()?;
        let pair = Pair::save(&folder.join("ca"), &params.self_signed(&key)?.pem(), &key)?;
        Ok(Self { pair, signer: rcgen::Issuer::new(params, key), issued: AtomicU32::new(0) })
    }

    /// A certificate for a client, and for a server with these addresses or DNS `names`.
    pub fn issue(&self, common_name: &str, organization: Option<&str>, names: &[String]) -> Result<Pair> {
        let mut params = certificate_params(common_name, organization, names)?;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth, ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let readable = common_name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
        let stem = format!("{readable}-{}", self.issued.fetch_add(1, Ordering::Relaxed));
        Pair::save(&self.pair.key.with_file_name(stem), &params.signed_by(&key, &self.signer)?.pem(), &key)
    }
}

fn certificate_params(common_name: &str, organization: Option<&str>, names: &[String]) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    if let Some(organization) = organization {
        params.distinguished_name.push(DnType::OrganizationName, organization);
    }
    Ok(params)
}

/// A key with its bare public half.
pub(crate) fn signing_key(stem: &Path) -> Result<Pair> {
    let key = KeyPair::generate()?;
    Pair::save(stem, &key.public_key_pem(), &key)
}

/// Writes a file that only its owner can read.
#[expect(
    clippy::disallowed_methods,
    reason = "the few small files of a throw-away cluster, in a process that serves no pods"
)]
pub(crate) fn write(path: &Path, text: &str) -> Result<()> {
    let file = fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
    file.and_then(|mut file| file.write_all(text.as_bytes()))
        .with_context(|| format!("cannot write {}", path.display()))
}

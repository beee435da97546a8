//! TLS to the API server. It takes the certificates that kubectl takes, some of which rustls by itself refuses.

use std::sync::Arc;

use anyhow::{Context as _, Result, anyhow, ensure};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

use super::credentials::Credentials;

/// For the API server or, with no credentials, for its proxy. Blocks.
pub(super) fn client_config(
    authorities: Vec<CertificateDer<'static>>,
    is_insecure: bool,
    credentials: &Credentials,
) -> Result<ClientConfig> {
    let crypto = outrigger_api::crypto();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(authorities.iter().cloned());
    let chains = WebPkiServerVerifier::builder_with_provider(roots.into(), crypto.clone()).build().ok();
    let verifier = Verifier { authorities, chains, is_insecure, crypto: crypto.clone() };
    let builder = ClientConfig::builder_with_provider(crypto.clone()).with_safe_default_protocol_versions()?;
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let Some(certificate) = credentials.certificate.as_ref().filter(|pem| !pem.is_empty()) else {
        return Ok(builder.with_no_client_auth());
    };
    let key = credentials.key.as_ref().context("it has a client certificate and no client key")?;
    Ok(builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(certified_key(certificate, key, &crypto)?))))
}

/// The machine's own. Blocks.
pub(super) fn system_authorities() -> Vec<CertificateDer<'static>> {
    rustls_native_certs::load_native_certs().certs
}

/// rustls would compare the two with a parser that reads only X.509 v3.
fn certified_key(certificate: &str, key: &str, crypto: &CryptoProvider) -> Result<CertifiedKey> {
    let chain: Vec<_> = CertificateDer::pem_slice_iter(certificate.as_bytes()).flatten().collect();
    let first = chain.first().and_then(|der| x509_parser::parse_x509_certificate(der).ok());
    let (_, first) = first.context("its client certificate is not a certificate in PEM form")?;
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).map_err(|_| {
        anyhow!("its client key is not a key in PEM form; if it is encrypted, decrypt it with `openssl pkey`")
    })?;
    let key = crypto.key_provider.load_private_key(key).map_err(|_| {
        anyhow!(
            "its client key is of a kind that is not supported: use RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519"
        )
    })?;
    let fits = key.public_key().is_none_or(|public| *public == *first.public_key().raw);
    ensure!(fits, "its client key is not the client certificate's");
    Ok(CertifiedKey::new(chain.clone(), key))
}

#[derive(Debug)]
struct Verifier {
    authorities: Vec<CertificateDer<'static>>,
    /// `None` if there is no authority.
    chains: Option<Arc<WebPkiServerVerifier>>,
    is_insecure: bool,
    crypto: Arc<CryptoProvider>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        server: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.is_insecure {
            return Ok(ServerCertVerified::assertion());
        }
        if !self.authorities.iter().any(|authority| **authority == **server) {
            let chains = self.chains.as_ref().ok_or(CertificateError::UnknownIssuer)?;
            return chains.verify_server_cert(server, intermediates, name, ocsp, now);
        }
        // As in Go, a certificate that is itself among the authorities needs no chain.
        let (_, parsed) = x509_parser::parse_x509_certificate(server).map_err(|_| CertificateError::BadEncoding)?;
        let (validity, now) = (parsed.validity(), now.as_secs().cast_signed());
        if now < validity.not_before.timestamp() {
            return Err(CertificateError::NotValidYet.into());
        }
        if now > validity.not_after.timestamp() {
            return Err(CertificateError::Expired.into());
        }
        verify_server_name(&ParsedCertificate::try_from(server)?, name).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.crypto.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.crypto.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.crypto.signature_verification_algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, date_time_ymd};

    use super::*;

    #[test]
    fn a_servers_own_certificate_is_an_authority_for_its_names_while_it_is_valid() {
        let certificate = |last_year| {
            let mut params = CertificateParams::new(["api.example".into()]).unwrap();
            (params.is_ca, params.not_after) =
                (IsCa::Ca(BasicConstraints::Unconstrained), date_time_ymd(last_year, 1, 1));
            params.self_signed(&KeyPair::generate().unwrap()).unwrap().der().clone()
        };
        let (valid, expired, other) = (certificate(3000), certificate(2000), certificate(3000));
        let authorities = vec![valid.clone(), expired.clone()];
        let verifier = Verifier { authorities, chains: None, is_insecure: false, crypto: outrigger_api::crypto() };
        let accepts = |server, name: &'static str| {
            verifier.verify_server_cert(server, &[], &name.try_into().unwrap(), &[], UnixTime::now()).is_ok()
        };
        assert!(accepts(&valid, "api.example"));
        assert!(
            !accepts(&valid, "other.example") && !accepts(&expired, "api.example") && !accepts(&other, "api.example")
        );
    }
}

//! The serving certificate, and the authorities that vouch for clients.

use std::sync::Arc;

use parking_lot::RwLock;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, RootCertStore, ServerConfig, SignatureScheme};
use tokio_rustls::TlsAcceptor;
use tracing::debug;

use crate::User;

/// Why a certificate or key cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TlsError(String);

/// A server's TLS material. A change applies to the next connection or request, and breaks no open stream.
pub struct Tls {
    config: RwLock<Arc<ServerConfig>>,
    client_ca: RwLock<Option<Arc<dyn ClientCertVerifier>>>,
}

impl Tls {
    /// Serves the PEM certificate `chain` with its PEM `key`, and trusts no client certificate yet.
    pub fn new(chain: &[u8], key: &[u8]) -> Result<Self, TlsError> {
        Ok(Self { config: RwLock::new(server_config(chain, key)?), client_ca: RwLock::new(None) })
    }

    /// Serves another certificate. After an error the old one stays.
    pub fn set_certificate(&self, chain: &[u8], key: &[u8]) -> Result<(), TlsError> {
        *self.config.write() = server_config(chain, key)?;
        Ok(())
    }

    /// Trusts the client certificates that the PEM `authorities` have signed, and no others. After an error the old
    /// authorities stay.
    pub fn set_client_ca(&self, authorities: &[u8]) -> Result<(), TlsError> {
        let mut roots = RootCertStore::empty();
        for authority in certificates(authorities)? {
            roots.add(authority).map_err(|error| TlsError(format!("a CA certificate is not valid: {error}")))?;
        }
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), crypto()).build();
        *self.client_ca.write() = Some(verifier.map_err(|error| TlsError(error.to_string()))?);
        Ok(())
    }

    pub(crate) fn acceptor(&self) -> TlsAcceptor {
        Arc::clone(&self.config.read()).into()
    }

    /// Who a client is, if its `chain` is trusted right now.
    pub(crate) fn identify(&self, chain: &[CertificateDer<'_>]) -> Option<User> {
        let (leaf, intermediates) = chain.split_first()?;
        let verifier = self.client_ca.read().clone()?;
        if let Err(error) = verifier.verify_client_cert(leaf, intermediates, UnixTime::now()) {
            debug!(%error, "a client certificate is not trusted");
            return None;
        }
        let (_, certificate) = x509_parser::parse_x509_certificate(leaf).ok()?;
        let subject = certificate.subject();
        // Of several common names Go takes the last, and the API server that signed the request has read it so.
        let name = subject.iter_common_name().last()?.as_str().ok().filter(|name| !name.is_empty())?;
        let groups = subject.iter_organization().filter_map(|group| group.as_str().ok()).map(String::from).collect();
        Some(User { name: name.into(), groups, ..User::default() })
    }
}

/// The algorithms of all TLS in the program.
#[expect(deprecated, reason = "ring has no post-quantum key exchange, but it is the one provider that the node links")]
pub fn crypto() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let found: Option<Vec<_>> = CertificateDer::pem_slice_iter(pem).map(Result::ok).collect();
    found.filter(|found| !found.is_empty()).ok_or_else(|| TlsError("expected certificates in PEM form".into()))
}

fn server_config(chain: &[u8], key: &[u8]) -> Result<Arc<ServerConfig>, TlsError> {
    let chain = certificates(chain)?;
    // The parser's own error may quote the key.
    let key = PrivateKeyDer::from_pem_slice(key)
        .map_err(|_| TlsError("expected an unencrypted private key in PEM form".into()))?;
    let mut config = ServerConfig::builder_with_provider(crypto())
        .with_safe_default_protocol_versions()
        .and_then(|builder| {
            builder.with_client_cert_verifier(Arc::new(KeyPossessionVerifier(crypto()))).with_single_cert(chain, key)
        })
        .map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => TlsError("the private key is not the certificate's".into()),
            error => TlsError(format!("the certificate or its key is not valid: {error}")),
        })?;
    // Upgrades exist only in HTTP/1.1.
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config))
}

/// Asks for a client certificate and checks only that the client holds its key.
///
/// Trust is decided for each request, by [`Tls::identify`]: so expiry and a new CA reach open connections, and a caller
/// with a foreign certificate can still present a token.
#[derive(Debug)]
struct KeyPossessionVerifier(Arc<CryptoProvider>);

impl ClientCertVerifier for KeyPossessionVerifier {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.0.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.0.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.signature_verification_algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair};

    use super::*;
    use crate::testing::tls;

    fn authority() -> CertifiedIssuer<'static, KeyPair> {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
    }

    fn client(ca: &CertifiedIssuer<KeyPair>, change: fn(&mut CertificateParams)) -> [CertificateDer<'static>; 1] {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "user");
        params.distinguished_name.push(DnType::OrganizationName, "group");
        change(&mut params);
        [params.signed_by(&KeyPair::generate().unwrap(), ca).unwrap().into()]
    }

    #[test]
    fn only_a_current_client_certificate_of_the_current_authority_names_a_user() {
        let (tls, ca) = (tls(), authority());
        let good = client(&ca, |_| {});
        assert_eq!(tls.identify(&good), None, "no authority yet");

        tls.set_client_ca(ca.pem().as_bytes()).unwrap();
        assert!(tls.set_client_ca(b"nonsense").is_err());
        assert_eq!(
            tls.identify(&good).map(|user| (user.name, user.groups)),
            Some(("user".into(), vec!["group".into()]))
        );
        assert_eq!(tls.identify(&client(&authority(), |_| {})), None, "another authority");
        assert_eq!(tls.identify(&client(&ca, |it| it.not_after = rcgen::date_time_ymd(2001, 1, 1))), None, "expired");
        let serving = client(&ca, |it| it.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth]);
        assert_eq!(tls.identify(&serving), None, "for servers only");

        tls.set_client_ca(authority().pem().as_bytes()).unwrap();
        assert_eq!(tls.identify(&good), None, "the authority was replaced");
    }

    #[test]
    fn a_key_must_be_the_certificates() {
        let key = KeyPair::generate().unwrap().serialize_pem();
        let error = tls().set_certificate(authority().pem().as_bytes(), key.as_bytes()).unwrap_err();
        assert_eq!(error.to_string(), "the private key is not the certificate's");
    }
}

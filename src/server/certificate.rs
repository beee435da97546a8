//! Making and reading serving certificates.

use std::net::IpAddr;
use std::ops::Range;

use jiff::Timestamp;
use outrigger_api::Tls;
use rcgen::{CertificateParams, KeyPair};
use x509_parser::extensions::GeneralName;

use crate::client::signing_request;

/// A TLS configuration with a throw-away certificate, which is replaced before anything is served.
pub(super) fn placeholder() -> anyhow::Result<Tls> {
    let own = rcgen::generate_simple_self_signed([])?;
    Ok(Tls::new(own.cert.pem().as_bytes(), own.signing_key.serialize_pem().as_bytes())?)
}

/// The names and addresses in the node's certificate.
pub(super) struct SubjectNames {
    pub(super) node: String,
    pub(super) ips: Vec<IpAddr>,
}

impl SubjectNames {
    /// The subject and names that the signer `kubernetes.io/kubelet-serving` demands.
    pub(super) fn params(&self) -> anyhow::Result<CertificateParams> {
        let names = [self.node.clone()].into_iter().chain(self.ips.iter().map(IpAddr::to_string));
        signing_request::node_params(&self.node, names.collect())
    }

    pub(super) fn self_sign(&self, tls: &Tls) -> anyhow::Result<()> {
        let key = KeyPair::generate()?;
        Ok(tls.set_certificate(self.params()?.self_signed(&key)?.pem().as_bytes(), key.serialize_pem().as_bytes())?)
    }

    /// When the first certificate of `pem` is valid, provided that it is for this node at these addresses.
    pub(super) fn validity(&self, pem: &[u8]) -> anyhow::Result<Range<Timestamp>> {
        signing_request::validity(pem, &self.node, |certificate| {
            let names =
                certificate.subject_alternative_name()?.map(|it| &it.value.general_names[..]).unwrap_or_default();
            for ip in &self.ips {
                let octets = match ip {
                    IpAddr::V4(ip) => ip.octets().to_vec(),
                    IpAddr::V6(ip) => ip.octets().to_vec(),
                };
                anyhow::ensure!(names.contains(&GeneralName::IPAddress(&octets)), "the certificate is not for {ip}");
            }
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_certificate_fits_only_its_own_node_and_addresses() {
        let names = |node: &str, ip: &str| SubjectNames { node: node.into(), ips: vec![ip.parse().unwrap()] };
        let pem = names("a", "fd00::1").params().unwrap().self_signed(&KeyPair::generate().unwrap()).unwrap().pem();
        assert!(names("a", "fd00::1").validity(pem.as_bytes()).unwrap().contains(&Timestamp::now()));
        assert!(names("a", "10.0.0.1").validity(pem.as_bytes()).is_err());
        assert!(names("b", "fd00::1").validity(pem.as_bytes()).is_err());
    }
}

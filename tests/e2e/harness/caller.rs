//! Calling a node's ports directly, as monitoring does.

use std::path::Path;

use anyhow::Result;
use http_body_util::BodyExt;
use kube::client::Body;

use super::{HOST, Identity, Node, within};

/// Has no credentials and accepts any certificate, until told otherwise.
#[derive(Clone)]
pub(crate) struct Caller(kube::Config);

impl Node {
    pub(crate) fn caller(&self) -> Caller {
        Caller::of(&format!("https://{HOST}:{}", self.port))
    }
}

impl Caller {
    pub(crate) fn of(url: &str) -> Self {
        let mut config = kube::Config::new(url.parse().expect("a URL"));
        (config.accept_invalid_certs, config.default_retry) = (true, false);
        Self(config)
    }

    pub(crate) fn with_certificate(mut self, identity: &Identity) -> Self {
        self.0.auth_info.client_certificate = Some(identity.certificate.display().to_string());
        self.0.auth_info.client_key = Some(identity.key.display().to_string());
        self
    }

    pub(crate) fn with_token(mut self, token: &str) -> Self {
        self.0.auth_info.token = Some(token.to_owned().into());
        self
    }

    /// Accepts only a serving certificate from this CA.
    pub(crate) fn trusting(mut self, ca_file: &Path) -> Result<Self> {
        let (_, ca) = x509_parser::pem::parse_x509_pem(&std::fs::read(ca_file)?)?;
        (self.0.accept_invalid_certs, self.0.root_cert) = (false, Some(vec![ca.contents]));
        Ok(self)
    }

    /// The status and body of the answer, on a new connection.
    pub(crate) async fn call(&self, method: &str, path: &str) -> Result<(u16, String)> {
        let client = kube::Client::try_from(self.0.clone())?;
        let request = http::Request::builder().method(method).uri(path).body(Body::empty())?;
        let (head, body) = within(path, client.send(request)).await??.into_parts();
        Ok((head.status.as_u16(), String::from_utf8(body.collect().await?.to_bytes().into())?))
    }

    pub(crate) async fn status(&self, path: &str) -> Result<u16> {
        Ok(self.call("GET", path).await?.0)
    }

    /// Waits until `path` answers with `status`.
    pub(crate) async fn until_status(&self, path: &str, status: u16) -> Result<()> {
        let what = format!("{status} from {path}");
        super::until(&what, async || self.status(path).await, |seen| *seen == status).await.map(drop)
    }
}

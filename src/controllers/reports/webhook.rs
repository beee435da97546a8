//! Posts one report.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, ensure};
use encoding_rs::{Encoding, UTF_8};
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderValue, StatusCode};
use reqwest::{Client, Url};
use ring::hmac;

use super::ReportOptions;
use super::report::Report;
use crate::client;

pub(super) struct Receiver {
    client: Client,
    url: Url,
    token_file: Option<PathBuf>,
    key_file: Option<PathBuf>,
}

/// A secret from a file, without the line end or byte order mark that an editor adds.
async fn secret(path: &Path) -> anyhow::Result<Vec<u8>> {
    let bytes = tokio::fs::read(path).await.with_context(|| format!("cannot read {}", path.display()))?;
    // Not decoded, since a key may be any bytes.
    let bom = Encoding::for_bom(&bytes).filter(|(encoding, _)| *encoding == UTF_8);
    let secret = bytes[bom.map_or(0, |(_, length)| length)..].trim_ascii();
    ensure!(!secret.is_empty(), "{} is empty", path.display());
    Ok(secret.to_vec())
}

impl Receiver {
    pub(super) async fn new(url: &str, options: &ReportOptions) -> anyhow::Result<Self> {
        // No error shows the URL: a webhook's often holds its secret.
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.context("--report-url must be an http or https URL")?;
        let (token_file, key_file) = (options.report_token_file.clone(), options.report_hmac_key_file.clone());
        for path in token_file.iter().chain(&key_file) {
            secret(path).await?;
        }
        ensure!(!options.report_timeout.is_zero(), "--report-timeout must be above 0");
        let client = Client::builder().timeout(options.report_timeout).redirect(reqwest::redirect::Policy::none());
        // Plain HTTP must work on a machine that has no CA certificates.
        let client = if url.scheme() == "http" { client.tls_certs_only([]) } else { client };
        Ok(Self { client: client.build().context("cannot make a client for --report-url")?, url, token_file, key_file })
    }

    pub(super) async fn post(&self, report: &Report, node: &str) -> anyhow::Result<()> {
        let body = report.cloud_event(node).to_string();
        let mut request = self.client.post(self.url.clone()).header(CONTENT_TYPE, "application/cloudevents+json");
        if let Some(path) = &self.token_file {
            let mut value = HeaderValue::from_bytes(&[b"Bearer ", &secret(path).await?[..]].concat())
                .with_context(|| format!("{} must hold one line", path.display()))?;
            value.set_sensitive(true);
            request = request.header(AUTHORIZATION, value);
        }
        if let Some(path) = &self.key_file {
            request = request.header("x-outrigger-signature-256", signature(&secret(path).await?, &body));
        }
        let reply = request.header("traceparent", &report.traceparent).body(body).send().await;
        let reply = reply.map_err(reqwest::Error::without_url);
        let status = reply.map_err(|error| client::describe_as(client::explain(&error), error))?.status();
        ensure!(status.is_success() || status == StatusCode::CONFLICT, "the receiver answered {status}");
        Ok(())
    }
}

fn signature(key: &[u8], body: &str) -> String {
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), body.as_bytes());
    format!("sha256={}", hex::encode(tag))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_signature_is_that_of_rfc_4231() {
        let expected = "sha256=5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843";
        assert_eq!(super::signature(b"Jefe", "what do ya want for nothing?"), expected);
    }
}

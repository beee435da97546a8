//! Reads a registry's answers, and words its failures.

use anyhow::{Context, Result, bail, ensure};
use reqwest::header::LOCATION;
use reqwest::{Response, StatusCode, Url};
use serde_json::Value;

use super::may_redirect;

/// Of a token service's answer, or of an error's.
pub(super) const MAX_REPLY_BYTES: u64 = 256 << 10;
const MAX_MESSAGE_CHARS: usize = 300;

/// The registry answered, and said no. Another login may do better.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Refused(String);

/// No answer has come, or only part of one. Another machine may do better.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct NoAnswer(String);

/// Where the response sends us on to, if anywhere.
pub(super) fn redirect(response: &Response) -> Result<Option<Url>> {
    let is_redirect = matches!(response.status().as_u16(), 301..=303 | 307 | 308);
    let Some(location) = response.headers().get(LOCATION).filter(|_| is_redirect) else { return Ok(None) };
    let to = response.url().join(&String::from_utf8_lossy(location.as_bytes())).context("it redirects to no URL")?;
    ensure!(may_redirect(response.url(), &to), "it redirects from TLS to plain HTTP");
    Ok(Some(to))
}

/// Only a registry's own error format is quoted, so that a pod cannot read other servers' pages from its events.
pub(super) async fn accepted(response: Response) -> Result<Response> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let reply = body(response, MAX_REPLY_BYTES).await.unwrap_or_default();
    let reply: Value = serde_json::from_slice(&reply).unwrap_or_default();
    let mut message = status.to_string();
    if let Some(words) = reply["errors"][0]["message"].as_str() {
        message.push_str(": ");
        message.extend(words.chars().filter(|c| !c.is_control()).take(MAX_MESSAGE_CHARS));
    }
    if matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
        message.push_str(" (check the image's name and the pod's imagePullSecrets)");
    }
    bail!(Refused(message))
}

pub(super) async fn body(mut response: Response, limit: u64) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(explain)? {
        ensure!((body.len() + chunk.len()) as u64 <= limit, "the answer is longer than {} KiB", limit >> 10);
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

/// Leaves out the URL: one that a registry redirects to is signed, which makes it a secret.
pub(super) fn explain(error: reqwest::Error) -> anyhow::Error {
    let error = anyhow::Error::from(error.without_url());
    let remedy = match error.chain().find_map(tls_error) {
        Some(rustls::Error::InvalidCertificate(rustls::CertificateError::UnknownIssuer)) => {
            " (add a private authority to the node's caFiles)"
        }
        Some(rustls::Error::InvalidMessage(_)) => " (list a registry without TLS in the node's plainHttpRegistries)",
        _ => "",
    };
    NoAnswer(format!("{}{remedy}", error.root_cause())).into()
}

/// An I/O error hides what it wraps from the chain of causes.
fn tls_error<'a>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a rustls::Error> {
    error.downcast_ref().or_else(|| tls_error(error.downcast_ref::<std::io::Error>()?.get_ref()?))
}

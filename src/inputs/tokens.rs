//! Service account tokens that are bound to a pod, and their renewal.

use std::time::Duration;

use bytes::Bytes;
use k8s_openapi::api::authentication::v1 as authentication;
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::api::PostParams;
use kube::{Api, Client};
use outrigger_contract::{Error, Manifest, Result, Sensitive, TokenRequest};
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

const DEFAULT_LIFETIME_SECONDS: i64 = 3600;
const MAX_AGE: Duration = Duration::from_secs(24 * 3600);
const RETRY_PAUSE: Duration = Duration::from_secs(10);

pub(super) struct Token {
    pub(super) value: Sensitive<Bytes>,
    renew_at: Instant,
    expires_at: Instant,
    _renewal_timer: AbortOnDropHandle<()>,
}

impl Token {
    pub(super) async fn request(
        client: &Client,
        manifest: &Manifest,
        request: &TokenRequest,
        changed: watch::Sender<()>,
    ) -> Result<Self> {
        let pod = manifest.id();
        let account = manifest.parse().spec.as_ref().and_then(|spec| spec.service_account_name.clone());
        let account = account.unwrap_or_else(|| "default".into());
        let body = serde_json::json!({"spec": {
            "audiences": request.audience.iter().filter(|audience| !audience.is_empty()).collect::<Vec<_>>(),
            "expirationSeconds": request.expiration_seconds.unwrap_or(DEFAULT_LIFETIME_SECONDS),
            "boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid},
        }});
        let (api, params) = (Api::<ServiceAccount>::namespaced(client.clone(), &pod.namespace), PostParams::default());
        let reply: authentication::TokenRequest =
            super::fetch("token", || api.create_subresource("token", &account, &params, &body)).await?;
        let token = reply.status.ok_or_else(|| Error::retry("failed to fetch token: the reply holds none"))?.token;
        // The lifetime that was granted, not the expiry: our clock may differ from the API server's.
        let seconds = reply.spec.expiration_seconds.unwrap_or(DEFAULT_LIFETIME_SECONDS).clamp(60, u32::MAX.into());
        Ok(Self::new(token.into(), Duration::from_secs(seconds.unsigned_abs()), changed))
    }

    fn new(value: Bytes, lifetime: Duration, changed: watch::Sender<()>) -> Self {
        let jitter = Duration::from_millis(fastrand::u64(..10_000));
        let now = Instant::now();
        let renew_at = now + (lifetime * 4 / 5).min(MAX_AGE).saturating_sub(jitter);
        Self {
            value: Sensitive(value),
            renew_at,
            expires_at: now + lifetime,
            _renewal_timer: notify_at(renew_at, changed),
        }
    }

    /// The token, unless it is due for renewal.
    pub(super) fn fresh(&self) -> Option<Sensitive<Bytes>> {
        (Instant::now() < self.renew_at).then(|| self.value.clone())
    }

    /// After a failed renewal: asks for another soon, and returns the token while it is valid.
    pub(super) fn retry_renewal_later(&mut self, changed: watch::Sender<()>) -> Option<Sensitive<Bytes>> {
        self._renewal_timer = notify_at(Instant::now() + RETRY_PAUSE, changed);
        (Instant::now() < self.expires_at).then(|| self.value.clone())
    }
}

fn notify_at(at: Instant, changed: watch::Sender<()>) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(async move {
        tokio::time::sleep_until(at).await;
        changed.send_replace(());
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_token_is_due_at_four_fifths_and_serves_through_failures_until_it_expires() {
        let (changed, mut changes) = watch::channel(());
        let began = Instant::now();
        let mut token = Token::new("t".into(), Duration::from_secs(1000), changed.clone());
        assert!(token.fresh().is_some());

        changes.changed().await.unwrap();
        assert!((790..=800).contains(&began.elapsed().as_secs()));
        assert!(token.fresh().is_none());

        while token.retry_renewal_later(changed.clone()).is_some() {
            changes.changed().await.unwrap();
        }
        assert!((1000..=1010).contains(&began.elapsed().as_secs()));
    }
}

//! Authenticates and authorizes callers, with TokenReviews and SubjectAccessReviews.

use std::fmt::Debug;
use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use kube::api::PostParams;
use kube::{Api, Client, Resource};
use outrigger_api::{Permission, Reviewer, User};
use outrigger_contract::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use super::review_cache::Cache;
use crate::client;
use crate::client::retry::Backoff;

// How long answers hold: the kubelet's defaults.
const TOKEN_TTL: Duration = Duration::from_secs(2 * 60);
const ALLOWED_TTL: Duration = Duration::from_secs(5 * 60);
const DENIED_TTL: Duration = Duration::from_secs(30);

/// Reviews of one kind in flight. The kinds count apart, so that strangers' tokens cannot hold up known callers.
const IN_FLIGHT: usize = 8;
/// For one answer, waiting and retries included.
const DEADLINE: Duration = Duration::from_secs(10);
const TRIES: usize = 4;

pub(super) struct Reviews {
    client: Client,
    /// By the token's hash, so that no token is kept.
    users: Cache<[u8; 32], Option<User>>,
    decisions: Cache<(User, Permission), bool>,
    token_reviews: Semaphore,
    access_reviews: Semaphore,
}

impl Reviews {
    pub(super) fn new(client: Client) -> Self {
        let [token_reviews, access_reviews] = [IN_FLIGHT; 2].map(Semaphore::new);
        Self { client, users: Cache::new(), decisions: Cache::new(), token_reviews, access_reviews }
    }

    async fn submit<R>(&self, review: R, permits: &Semaphore) -> Result<R>
    where
        R: Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned,
    {
        let _permit = permits.acquire().await;
        let (api, mut backoff, mut tries) = (Api::all(self.client.clone()), Backoff::api(), 1..TRIES);
        loop {
            match api.create(&PostParams::default(), &review).await {
                Ok(response) => return Ok(response),
                Err(error) if client::is_outage(&error) && tries.next().is_some() => backoff.pause().await,
                Err(error) => {
                    return Err(
                        Error::retry(format!("{}: {}", R::kind(&()), client::explain(&error))).with_source(error)
                    );
                }
            }
        }
    }
}

async fn before_deadline<T>(response: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(DEADLINE, response).await.map_err(|_| Error::retry("the API server did not answer in time"))?
}

#[async_trait]
impl Reviewer for Reviews {
    async fn authenticate(&self, token: &str) -> Result<Option<User>> {
        let fetch = async {
            let spec = TokenReviewSpec { token: Some(token.into()), audiences: None };
            let status = self.submit(TokenReview { spec, ..TokenReview::default() }, &self.token_reviews).await?.status;
            let found = status.filter(|status| status.authenticated == Some(true)).and_then(|status| status.user);
            let user = found.map(|found| {
                let mut user = User::default();
                (user.name, user.uid) = (found.username.unwrap_or_default(), found.uid.unwrap_or_default());
                (user.groups, user.extra) = (found.groups.unwrap_or_default(), found.extra.unwrap_or_default());
                user
            });
            Ok((user, TOKEN_TTL))
        };
        before_deadline(self.users.get(Sha256::digest(token).into(), fetch)).await
    }

    async fn authorize(&self, user: &User, permission: &Permission) -> Result<bool> {
        let fetch = async {
            let spec = SubjectAccessReviewSpec {
                user: Some(user.name.clone()),
                uid: Some(user.uid.clone()),
                groups: Some(user.groups.clone()),
                extra: Some(user.extra.clone()),
                resource_attributes: Some(ResourceAttributes {
                    version: Some("v1".into()),
                    resource: Some("nodes".into()),
                    name: Some(permission.node.clone()),
                    subresource: Some(permission.subresource.into()),
                    verb: Some(permission.verb.into()),
                    ..ResourceAttributes::default()
                }),
                non_resource_attributes: None,
            };
            let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
            let allowed = self.submit(review, &self.access_reviews).await?.status.is_some_and(|status| status.allowed);
            Ok((allowed, if allowed { ALLOWED_TTL } else { DENIED_TTL }))
        };
        before_deadline(self.decisions.get((user.clone(), permission.clone()), fetch)).await
    }
}

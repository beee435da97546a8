//! Answers a server's challenge, with a login or with a token that the login buys.

use anyhow::{Context, Result, bail, ensure};
use reqwest::header::{CONTENT_TYPE, WWW_AUTHENTICATE};
use reqwest::{Client, RequestBuilder, Response, Url};
use serde::Deserialize;

use super::response::{MAX_REPLY_BYTES, accepted, body, explain, redirect};
use super::{DOCUMENT_TIMEOUT, MAX_REDIRECTS, may_redirect};
use crate::credentials::Login;
use crate::json;

#[derive(Clone)]
pub(super) enum Authorization {
    Basic(Login),
    Bearer(String),
}

impl Authorization {
    pub(super) fn add_to(&self, request: RequestBuilder) -> RequestBuilder {
        match self {
            Self::Basic(login) => request.basic_auth(&login.user, Some(&login.password.0)),
            Self::Bearer(token) => request.bearer_auth(token),
        }
    }

    /// The answer to a 401 for `repository`, unless it would take a login and there is none.
    pub(super) async fn answering(
        client: &Client,
        response: &Response,
        repository: &str,
        login: Option<&Login>,
    ) -> Result<Option<Self>> {
        if let Some(token) = login.and_then(|login| login.registry_token.as_ref()) {
            return Ok(Some(Self::Bearer(token.0.clone())));
        }
        let Some(challenge) = Challenge::of(response, repository) else { return Ok(login.cloned().map(Self::Basic)) };
        ensure!(may_redirect(response.url(), &challenge.realm), "its token service does not use TLS");
        let token = tokio::time::timeout(DOCUMENT_TIMEOUT, challenge.token(client, login)).await;
        Ok(Some(Self::Bearer(token.context("its token service")?.context("its token service")?)))
    }
}

/// Where a registry sends clients for a bearer token, and what to ask for.
struct Challenge {
    realm: Url,
    service: Option<String>,
    scopes: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Tokens {
    token: String,
    access_token: String,
}

impl Challenge {
    fn of(response: &Response, repository: &str) -> Option<Self> {
        let headers = response.headers().get_all(WWW_AUTHENTICATE).iter().filter_map(|header| header.to_str().ok());
        let mut challenges = headers.flat_map(http_auth::ChallengeParser::new).flatten();
        let bearer = challenges.find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))?;
        let parameter = |name| {
            bearer.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.to_unescaped())
        };
        let (own, asked) = (format!("repository:{repository}:pull"), parameter("scope").unwrap_or_default());
        let mut scopes: Vec<_> = asked.split_whitespace().filter(|scope| *scope != own).map(String::from).collect();
        scopes.extend((!repository.is_empty()).then_some(own));
        Some(Self { realm: parameter("realm")?.parse().ok()?, service: parameter("service"), scopes })
    }

    async fn token(&self, client: &Client, login: Option<&Login>) -> Result<String> {
        let response = match login.and_then(|login| login.identity_token.as_ref()) {
            Some(token) => self.follow(self.realm.clone(), |url| self.post(client, url, &token.0)).await?,
            None => {
                let mut url = self.realm.clone();
                url.query_pairs_mut()
                    .extend_pairs(self.scopes.iter().map(|scope| ("scope", scope)))
                    .extend_pairs(self.service.iter().map(|service| ("service", service)));
                let get = |url: Url| match login.filter(|_| url.origin() == self.realm.origin()) {
                    Some(login) => Ok(Authorization::Basic(login.clone()).add_to(client.get(url))),
                    None => Ok(client.get(url)),
                };
                self.follow(url, get).await?
            }
        };
        let reply = body(accepted(response).await?, MAX_REPLY_BYTES).await?;
        let Tokens { token, access_token } = json::from_slice(&reply).unwrap_or_default();
        [token, access_token].into_iter().find(|token| !token.is_empty()).context("it gave no token")
    }

    /// An identity token is an OAuth 2 refresh token.
    fn post(&self, client: &Client, url: Url, token: &str) -> Result<RequestBuilder> {
        ensure!(url.origin() == self.realm.origin(), "it redirects to another host, which may not see the login");
        // A form is written as a query is.
        let mut form = url.clone();
        form.query_pairs_mut()
            .clear()
            .extend_pairs([("grant_type", "refresh_token"), ("refresh_token", token), ("client_id", "outrigger")])
            .extend_pairs(self.service.iter().map(|service| ("service", service)))
            .append_pair("scope", &self.scopes.join(" "));
        let form = form.query().unwrap_or_default().to_owned();
        Ok(client.post(url).header(CONTENT_TYPE, "application/x-www-form-urlencoded").body(form))
    }

    async fn follow(&self, mut url: Url, request: impl Fn(Url) -> Result<RequestBuilder>) -> Result<Response> {
        for _ in 0..=MAX_REDIRECTS {
            let response = request(url)?.send().await.map_err(explain)?;
            match redirect(&response)? {
                Some(next) => url = next,
                None => return Ok(response),
            }
        }
        bail!("it redirects too often")
    }
}

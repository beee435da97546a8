//! Finds the logins for an image in a pod's pull secrets and among the node's own, by the kubelet's rules.

mod docker_config;
mod plugins;
mod program;

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use bytes::Bytes;
use outrigger_contract::Sensitive;
use serde::Deserialize;
use serde_json::Value;

use crate::name::{DOCKER_HUB, DOCKER_HUB_API, split_port};
use crate::{Settings, json};
use docker_config::DockerConfig;
use plugins::Plugin;
pub(crate) use plugins::are_absent as plugins_are_absent;

/// Each costs a round trip when it is wrong, and counts towards a registry's lock-out.
const MAX_LOGINS: usize = 32;
const MAX_SETTINGS_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Login {
    pub(crate) user: String,
    pub(crate) password: Sensitive<String>,
    /// Buys a bearer token in the password's place.
    pub(crate) identity_token: Option<Sensitive<String>>,
    /// A bearer token that is ready for use.
    pub(crate) registry_token: Option<Sensitive<String>>,
    /// Every pod of the node may use it.
    pub(crate) is_the_nodes: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    username: String,
    password: Option<String>,
    auth: String,
    identitytoken: String,
    registrytoken: String,
}

/// Entries by the images that they are for.
type Auths = BTreeMap<String, Value>;

/// The logins that the node's settings give to every pod.
pub(crate) struct NodeCredentials {
    docker_config: Option<DockerConfig>,
    plugins: Vec<Plugin>,
}

impl NodeCredentials {
    /// Blocks.
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        let docker_config = settings.docker_config.as_deref().map(DockerConfig::open).transpose()?;
        Ok(Self { docker_config, plugins: plugins::load(settings)? })
    }

    /// The logins that match, and why any source has failed.
    pub(crate) async fn logins(&self, host: &str, repository: &str) -> (Vec<Login>, Vec<String>) {
        let (mut found, mut failures) = (Vec::new(), Vec::new());
        let mut add = |outcome: Result<Auths>| match outcome {
            Ok(auths) => found.push(auths),
            Err(error) => {
                tracing::warn!(registry = host, error = format!("{error:#}"), "the node has no login for a registry");
                failures.push(format!("{error:#}"));
            }
        };
        if let Some(config) = &self.docker_config {
            add(config.auths(canonical(host)).await);
        }
        for plugin in &self.plugins {
            add(plugin.auths(canonical(host), repository).await);
        }
        let logins = matching(&found, host, repository).into_iter();
        (logins.map(|login| Login { is_the_nodes: true, ..login }).collect(), failures)
    }
}

#[expect(clippy::disallowed_methods, reason = "called on blocking threads, or once as the store opens")]
fn read_settings_file(path: &Path) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    std::fs::File::open(path)?.take(MAX_SETTINGS_FILE_BYTES + 1).read_to_end(&mut text)?;
    ensure!(text.len() as u64 <= MAX_SETTINGS_FILE_BYTES, "it is larger than {} MiB", MAX_SETTINGS_FILE_BYTES >> 20);
    Ok(text)
}

/// The logins that match, the most specific key first. A secret or entry that cannot be read is passed over.
pub(crate) fn logins(secrets: &[Sensitive<Bytes>], host: &str, repository: &str) -> Vec<Login> {
    #[derive(Deserialize)]
    struct File {
        auths: Auths,
    }
    let read = |text: &[u8]| json::from_slice(text).map(|File { auths }| auths).or_else(|_| json::from_slice(text));
    matching(&secrets.iter().flat_map(|secret| read(&secret.0)).collect::<Vec<_>>(), host, repository)
}

fn matching(sources: &[Auths], host: &str, repository: &str) -> Vec<Login> {
    let mut by_key: BTreeMap<String, Vec<Login>> = BTreeMap::new();
    for (key, entry) in sources.iter().flatten().filter(|(key, _)| key_matches(key, host, repository)) {
        let (key_host, prefix) = split_key(key);
        by_key.entry(format!("{key_host}/{prefix}")).or_default().extend(login(entry));
    }
    let mut logins = Vec::new();
    for login in by_key.into_values().rev().flatten() {
        if logins.len() < MAX_LOGINS && !logins.contains(&login) {
            logins.push(login);
        }
    }
    logins
}

fn login(entry: &Value) -> Option<Login> {
    let mut entry: Entry = json::from_slice(entry.to_string().as_bytes()).ok()?;
    let token = |token: String| (!token.is_empty()).then_some(Sensitive(token));
    let (identity_token, registry_token) = (token(entry.identitytoken), token(entry.registrytoken));
    let (user, password) = if entry.auth.is_empty() {
        let has_token = identity_token.is_some() || registry_token.is_some();
        (entry.username, entry.password.or(has_token.then(String::new))?)
    } else {
        entry.auth.retain(|c| c != '=' && !c.is_ascii_whitespace());
        let pair = String::from_utf8(STANDARD_NO_PAD.decode(entry.auth).ok()?).ok()?;
        pair.split_once(':').map(|(user, password)| (user.to_owned(), password.to_owned()))?
    };
    Some(Login { user, password: Sensitive(password), identity_token, registry_token, is_the_nodes: false })
}

fn key_matches(key: &str, host: &str, repository: &str) -> bool {
    let (key_host, prefix) = split_key(key);
    host_matches(key_host, canonical(host)) && repository.starts_with(prefix)
}

/// A key's host and repository prefix. `docker login` writes keys such as `https://index.docker.io/v1/`.
fn split_key(key: &str) -> (&str, &str) {
    let key = key.strip_prefix("https://").or_else(|| key.strip_prefix("http://")).unwrap_or(key);
    let (host, path) = key.split_once('/').unwrap_or((key, ""));
    (canonical(host), path.strip_prefix("v1/").or_else(|| path.strip_prefix("v2/")).unwrap_or(path))
}

fn canonical(host: &str) -> &str {
    if host == "index.docker.io" || host == DOCKER_HUB_API { DOCKER_HUB } else { host }
}

/// Ports are equal, and labels match one for one: `*.example` covers `a.example` but not `a.b.example`.
fn host_matches(pattern: &str, host: &str) -> bool {
    let ((pattern, pattern_port), (host, port)) = (split_port(pattern), split_port(host));
    pattern_port == port
        && pattern.split('.').count() == host.split('.').count()
        && pattern.split('.').zip(host.split('.')).all(|(pattern, label)| label_matches(pattern, label))
}

fn label_matches(pattern: &str, label: &str) -> bool {
    let Some((first, others)) = pattern.split_once('*') else { return pattern == label };
    let (middle, last) = others.rsplit_once('*').unwrap_or(("", others));
    let between = label.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    middle.split('*').fold(between, |rest, piece| Some(rest?.split_once(piece)?.1)).is_some()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn found(secrets: &[Value], image: &str) -> Vec<String> {
        let secrets: Vec<_> = secrets.iter().map(|secret| Sensitive(secret.to_string().into())).collect();
        let (host, repository) = image.split_once('/').unwrap();
        let logins = logins(&secrets, host, repository);
        logins.iter().map(|login| format!("{} {}", login.user, login.password.0)).collect()
    }

    #[test]
    fn keys_match_as_for_a_kubelet() {
        for (key, image, matches) in [
            ("r.example", "r.example/a", true),
            ("https://r.example/v2/", "r.example/a", true),
            ("http://r.example:5000/team", "r.example:5000/team/a", true),
            ("r.example/team", "r.example/other/a", false),
            ("r.example", "r.example:5000/a", false),
            ("r.example", "r.example.other/a", false),
            ("*.example", "r.example/a", true),
            ("*.example", "a.r.example/a", false),
            ("*.r.example", "r.example/a", false),
            ("app*-*x.*.example", "app1-2x.eu.example/a", true),
            ("ab*ba.example", "aba.example/a", false),
            ("https://index.docker.io/v1/", "docker.io/library/a", true),
            ("docker.io", "registry-1.docker.io/library/a", true),
            ("https://index.docker.io/v1/", "mirror.example/library/a", false),
        ] {
            let secret = json!({"auths": {key: {"username": "u", "password": "p"}}});
            assert_eq!(!found(&[secret], image).is_empty(), matches, "{key} for {image}");
        }
    }

    #[test]
    fn both_formats_are_read_and_the_most_specific_key_comes_first() {
        let secrets = [
            json!("not a configuration"),
            json!({"auths": {"*.example": {"auth": "YTpiOmM"}, "r.example": {"auth": "dTpw", "password": "unused"}}}),
            json!({"r.example/team": {"username": "t", "password": "q"}, "https://r.example": {"auth": "dTpw"}}),
            json!({"r.example": {"auth": "not base64!"}}),
        ];
        assert_eq!(found(&secrets, "r.example/team/a"), ["t q", "u p", "a b:c"]);
        let capitals = json!({"Auths": {"r.example": {"Username": "u", "Password": "p", "auth": null}}});
        assert_eq!(found(&[capitals], "r.example/a"), ["u p"]);
    }
}

//! Finds the logins for an image in a pod's pull secrets, by the kubelet's rules.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use bytes::Bytes;
use outrigger_contract::Sensitive;
use serde::Deserialize;
use serde_json::Value;

use crate::name::{DOCKER_HUB, DOCKER_HUB_API, split_port};

/// Each costs a round trip when it is wrong, and counts towards a registry's lock-out.
const MAX_LOGINS: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Login {
    pub(crate) user: String,
    pub(crate) password: Sensitive<String>,
}

#[derive(Deserialize)]
struct Entry {
    username: Option<String>,
    password: Option<String>,
    auth: Option<String>,
}

/// The logins that match, the most specific key first. A secret or entry that cannot be read is passed over.
pub(crate) fn logins(secrets: &[Sensitive<Bytes>], host: &str, repository: &str) -> Vec<Login> {
    let mut by_key: BTreeMap<String, Vec<Login>> = BTreeMap::new();
    for secret in secrets {
        let file: Value = serde_json::from_slice(&secret.0).unwrap_or_default();
        for (key, entry) in file.get("auths").unwrap_or(&file).as_object().into_iter().flatten() {
            let (key_host, prefix) = split_key(key);
            if host_matches(key_host, canonical(host)) && repository.starts_with(prefix) {
                by_key.entry(format!("{key_host}/{prefix}")).or_default().extend(login(entry));
            }
        }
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
    let entry = Entry::deserialize(entry).ok()?;
    let (user, password) = match entry.auth.filter(|auth| !auth.is_empty()) {
        Some(mut auth) => {
            auth.retain(|c| c != '=' && !c.is_ascii_whitespace());
            let pair = String::from_utf8(STANDARD_NO_PAD.decode(auth).ok()?).ok()?;
            pair.split_once(':').map(|(user, password)| (user.to_owned(), password.to_owned()))?
        }
        None => (entry.username.unwrap_or_default(), entry.password?),
    };
    Some(Login { user, password: Sensitive(password) })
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
    }
}

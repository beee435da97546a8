//! Image names, in the grammar and with the defaults that Docker set.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use anyhow::{Result, ensure};

use crate::digest::Digest;

pub(crate) const DOCKER_HUB: &str = "docker.io";
pub(crate) const DOCKER_HUB_API: &str = "registry-1.docker.io";
const MAX_REPOSITORY_LENGTH: usize = 255;
const MAX_TAG_LENGTH: usize = 128;

/// A name with nothing left out. Each part is safe in a URL.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Name {
    /// `host[:port]`.
    pub(crate) registry: String,
    pub(crate) repository: String,
    pub(crate) version: Version,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Version {
    Tag(String),
    Digest(Digest),
}

impl Name {
    /// A tag beside a digest is checked and then dropped: the digest decides.
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let (rest, digest) = text.split_once('@').map_or((text, None), |(rest, digest)| (rest, Some(digest)));
        let (rest, tag) = rest.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((rest, "latest"));
        let names_a_host = |first: &str| first.contains(['.', ':']) || first == "localhost";
        let (registry, path) =
            rest.split_once('/').filter(|(first, _)| names_a_host(first)).unwrap_or((DOCKER_HUB, rest));
        ensure!(is_host(registry), "the registry must be a host name or address, with an optional port");
        ensure!(
            path.len() <= MAX_REPOSITORY_LENGTH && path.split('/').all(is_path_component),
            "the repository must be up to {MAX_REPOSITORY_LENGTH} lower-case letters and digits, joined by . _ - or /"
        );
        ensure!(is_tag(tag), "the tag must be up to {MAX_TAG_LENGTH} letters, digits and _ . -");
        let registry = if registry == "index.docker.io" { DOCKER_HUB } else { registry };
        let library = if registry == DOCKER_HUB && !path.contains('/') { "library/" } else { "" };
        let version = match digest {
            Some(digest) => Version::Digest(digest.to_owned().try_into()?),
            None => Version::Tag(tag.to_owned()),
        };
        Ok(Self { registry: registry.to_owned(), repository: format!("{library}{path}"), version })
    }

    /// The same repository at exactly this content.
    pub(crate) fn at(&self, digest: Digest) -> Self {
        Self { version: Version::Digest(digest), ..self.clone() }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if matches!(self.version, Version::Tag(_)) { ':' } else { '@' };
        write!(f, "{}/{}{separator}{}", self.registry, self.repository, self.version)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tag(tag) => tag.fmt(f),
            Self::Digest(digest) => digest.fmt(f),
        }
    }
}

/// Splits `host[:port]`. An IPv6 address keeps its brackets.
pub(crate) fn split_port(host: &str) -> (&str, Option<&str>) {
    host.rsplit_once(':').filter(|_| !host.ends_with(']')).map_or((host, None), |(name, port)| (name, Some(port)))
}

pub(crate) fn is_host(host: &str) -> bool {
    let (name, port) = split_port(host);
    let is_label = |label: &str| {
        label.split('-').flat_map(str::bytes).all(|byte| byte.is_ascii_alphanumeric())
            && !(label.is_empty() || label.starts_with('-') || label.ends_with('-'))
    };
    let plain = match name.strip_prefix('[').and_then(|name| name.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => name.len() <= 253 && name.split('.').all(is_label),
    };
    plain && port.is_none_or(|port| !port.starts_with('+') && port.parse::<u16>().is_ok())
}

pub(crate) fn is_loopback(host: &str) -> bool {
    let (name, _) = split_port(host);
    name == "localhost" || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

fn is_path_component(component: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_separator = |run: &str| matches!(run, "." | "_" | "__") || run.bytes().all(|byte| byte == b'-');
    component.starts_with(is_plain) && component.ends_with(is_plain) && component.split(is_plain).all(is_separator)
}

pub(crate) fn is_tag(tag: &str) -> bool {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    tag.len() <= MAX_TAG_LENGTH && tag.starts_with(is_word) && tag.chars().all(|c| is_word(c) || c == '.' || c == '-')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_get_dockers_defaults() {
        let digest = Digest::of("");
        for (text, whole) in [
            ("nginx", "docker.io/library/nginx:latest"),
            ("index.docker.io/nginx:1.2_A-b", "docker.io/library/nginx:1.2_A-b"),
            ("team/a__b--c.d", "docker.io/team/a__b--c.d:latest"),
            ("localhost/a", "localhost/a:latest"),
            ("localhost:5000", "docker.io/library/localhost:5000"),
            ("[::1]:5000/a/b:1", "[::1]:5000/a/b:1"),
            (&format!("r.example/a:1@{digest}"), &format!("r.example/a@{digest}")),
        ] {
            assert_eq!(Name::parse(text).unwrap().to_string(), whole);
        }
    }

    #[test]
    fn what_could_bend_a_url_is_no_name() {
        let long = "a".repeat(256);
        let bad =
            ["", "Upper", "a::1", "a:", "a b", " a", "a/../b", "a//b", "a?x", "a:1#x", "a:é", "a..b", "a@sha256:0"];
        for text in bad.into_iter().chain(["http://r.example/a", "u:p@r.example/a", "r.example:99999/a", &long]) {
            assert!(Name::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn only_loopback_is_loopback() {
        assert!(["localhost", "localhost:5000", "127.0.0.2:1", "[::1]", "[::1]:5"].into_iter().all(is_loopback));
        assert!(!["localhost.example", "127.0.0.1.example:1", "192.0.2.1"].into_iter().any(is_loopback));
    }
}

//! The URL of an HTTP probe or hook, and where a redirect leads from it.

use std::fmt::{self, Write};

use http::Uri;

use super::HandlerRunner;
use super::spec::HttpGet;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Url {
    pub(super) tls: bool,
    pub(super) host: String,
    pub(super) port: u16,
    /// With the query.
    pub(super) path: String,
}

impl Url {
    pub(super) fn first(runner: &HandlerRunner, get: &HttpGet) -> Self {
        let path = get.path.split('#').next().unwrap_or_default();
        Self {
            tls: get.tls,
            host: get.host.clone().unwrap_or_else(|| runner.ip.to_string()),
            port: get.port,
            path: if path.starts_with('/') { path.into() } else { format!("/{path}") },
        }
    }

    pub(super) fn authority(&self) -> String {
        let Self { host, port, .. } = self;
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }

    /// The path and query, percent-encoded for a request line.
    pub(super) fn target(&self) -> String {
        let mut target = String::new();
        for byte in self.path.bytes() {
            if byte.is_ascii_graphic() && !b"\"<>\\^`{|}".contains(&byte) {
                target.push(byte.into());
            } else {
                let _ = write!(target, "%{byte:02X}");
            }
        }
        target
    }

    pub(super) fn names_a_host(location: &str) -> bool {
        location.starts_with("//") || location.split(['/', '?']).next().is_some_and(|first| first.contains(':'))
    }

    /// Where a `Location` header leads from here.
    pub(super) fn follow(&self, location: &str) -> Option<Self> {
        let location = location.split('#').next()?;
        if Self::names_a_host(location) {
            let scheme = if !location.starts_with("//") {
                ""
            } else if self.tls {
                "https:"
            } else {
                "http:"
            };
            let uri: Uri = format!("{scheme}{location}").parse().ok()?;
            let tls = uri.scheme_str()? == "https";
            return Some(Self {
                tls,
                host: uri.host()?.trim_matches(['[', ']']).into(),
                port: uri.port_u16().unwrap_or(if tls { 443 } else { 80 }),
                path: uri.query().map_or_else(|| uri.path().into(), |query| format!("{}?{query}", uri.path())),
            });
        }
        let here = self.path.split('?').next()?;
        let base = match location.chars().next() {
            Some('/') => "",
            Some('?') | None => here,
            Some(_) => &here[..=here.rfind('/')?],
        };
        Some(Self { path: without_dots(&format!("{base}{location}")), ..self.clone() })
    }
}

/// Resolves the `.` and `..` of an absolute path.
fn without_dots(target: &str) -> String {
    let (path, query) = target.split_at(target.find('?').unwrap_or(target.len()));
    let mut kept = Vec::new();
    for part in path.split('/').skip(1) {
        match part {
            "." => {}
            ".." => drop(kept.pop()),
            _ => kept.push(part),
        }
    }
    format!("/{}{query}", kept.join("/"))
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "http{}://{}{}", if self.tls { "s" } else { "" }, self.authority(), self.target())
    }
}

//! The way to the API server: straight, or through the proxy that kubectl would use.

use std::net::IpAddr;

use anyhow::{Result, bail};
use http::Uri;
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt};

use super::explain;

pub(super) type Connector = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;

/// The cluster's `proxy_url`, else the environment's proxy unless `NO_PROXY` covers the server.
pub(super) fn choose(
    server: &Uri,
    proxy_url: Option<&str>,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Option<Intercept>> {
    let either =
        |name: &str| [name.to_uppercase(), name.into()].iter().filter_map(|it| variable(it)).find(|it| !it.is_empty());
    let name = format!("{}_proxy", server.scheme_str().unwrap_or("https"));
    let (origin, url) = match (proxy_url.filter(|url| !url.is_empty()), either(&name)) {
        (Some(url), _) => ("proxy-url".into(), url.to_owned()),
        (None, Some(url)) if !is_exempt(server, &either("no_proxy").unwrap_or_default()) => (name.to_uppercase(), url),
        _ => return Ok(None),
    };
    // The URL is not quoted, since it may hold a password.
    match Matcher::builder().all(url).build().intercept(server) {
        Some(proxy) if matches!(proxy.uri().scheme_str(), Some("http" | "https" | "socks5" | "socks5h")) => {
            Ok(Some(proxy))
        }
        _ => bail!("{origin} must be http://, https:// or socks5:// and then [USER:PASSWORD@]HOST[:PORT]"),
    }
}

/// Go never uses the environment's proxy for the loopback, and takes `*.DOMAIN` and `HOST:PORT` in the list.
fn is_exempt(server: &Uri, no_proxy: &str) -> bool {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    let port = format!(":{}", server.port_u16().unwrap_or(if server.scheme_str() == Some("http") { 80 } else { 443 }));
    let entries = no_proxy.split(',').map(str::trim).map(|entry| entry.strip_suffix(&port).unwrap_or(entry));
    let entries: Vec<_> = entries.map(|entry| entry.trim_start_matches("*.").trim_matches(['[', ']'])).collect();
    host == "localhost"
        || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
        || entries.contains(&"*")
        || Matcher::builder().all("http://proxy").no(entries.join(",")).build().intercept(server).is_none()
}

/// Opens connections to the server. `tls` is asked for only if the proxy itself speaks TLS.
pub(super) fn connector(proxy: Option<Intercept>, tls: impl FnOnce(bool) -> Result<ClientConfig>) -> Result<Connector> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    // The gateway's tunnel carries many small messages.
    tcp.set_nodelay(true);
    let Some(proxy) = proxy else {
        return Ok(Connector::new(tcp.map_response(MaybeHttpsStream::Http).map_err(BoxError::from)));
    };
    let (url, name) = (proxy.uri().clone(), proxy.uri().to_string());
    let failed =
        move |error: &(dyn std::error::Error + 'static)| format!("the proxy {name}: {}", explain(error)).into();
    Ok(if matches!(url.scheme_str(), Some("http" | "https")) {
        let to_proxy = HttpsConnector::from((tcp, tls(url.scheme_str() == Some("https"))?));
        let tunnel = proxy.basic_auth().cloned().into_iter().fold(Tunnel::new(url, to_proxy), Tunnel::with_auth);
        Connector::new(tunnel.map_err(move |error| -> BoxError { failed(&error) }))
    } else {
        let address = format!("socks5://{}:{}", url.host().unwrap_or_default(), url.port_u16().unwrap_or(1080));
        let mut socks = SocksV5::new(address.parse()?, tcp);
        if let Some((user, password)) = proxy.raw_auth() {
            socks = socks.with_auth(user.into(), password.into());
        }
        Connector::new(socks.map_response(MaybeHttpsStream::Http).map_err(move |error| -> BoxError { failed(&error) }))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(server: &str, proxy_url: Option<&str>, variables: &[(&str, &str)]) -> Result<Option<String>> {
        let variable =
            |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| (*value).to_owned());
        Ok(choose(&server.parse().unwrap(), proxy_url, variable)?.map(|proxy| proxy.uri().to_string()))
    }

    #[test]
    fn no_proxy_is_read_as_kubectl_reads_it() {
        for (server, no_proxy, is_direct) in [
            ("10.0.0.1:6443", "", false),
            ("10.0.0.1:6443", "a, 10.0.0.0/8", true),
            ("10.0.0.1:6443", "10.0.0.1:6443", true),
            ("10.0.0.1:6443", "10.0.0.1:443", false),
            ("10.0.0.1:6443", "*", true),
            ("[fd00::1]:6443", "[fd00::1]:6443", true),
            ("api.example", "*.example", true),
            ("api.example", ".EXAMPLE", true),
            ("api.example", "api.example:443", true),
            ("api.example", "ample", false),
            ("127.0.0.2", "", true),
            ("localhost", "", true),
        ] {
            let variables = [("HTTPS_PROXY", ""), ("https_proxy", "user:secret@proxy:3128"), ("NO_PROXY", no_proxy)];
            let proxy = chosen(&format!("https://{server}"), None, &variables).unwrap();
            assert_eq!(proxy.as_deref(), (!is_direct).then_some("http://proxy:3128/"), "{server} with {no_proxy:?}");
        }
    }

    #[test]
    fn the_clusters_own_proxy_is_always_used_and_a_bad_one_is_not_quoted() {
        let own = chosen("https://localhost", Some("socks5://own:1"), &[("NO_PROXY", "*")]).unwrap();
        assert_eq!(own.as_deref(), Some("socks5://own:1/"));
        let error = chosen("https://a", None, &[("HTTPS_PROXY", "ftp://u:secret@p")]).unwrap_err().to_string();
        assert!(error.starts_with("HTTPS_PROXY must be") && !error.contains("secret"), "{error}");
    }
}

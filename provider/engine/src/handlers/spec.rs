//! What a probe or hook does, taken from the spec once.

use std::fmt;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use outrigger_contract::k8s::{Container, ExecAction, HTTPGetAction, LifecycleHandler, Probe};

use crate::resolve;
use crate::time::seconds;

#[derive(PartialEq)]
pub(crate) enum Handler {
    /// `shown` is the command as written, without the values of variables.
    Exec {
        command: Vec<String>,
        shown: String,
    },
    Http(HttpGet),
    Tcp {
        host: Option<String>,
        port: u16,
    },
    Grpc {
        port: u16,
        service: String,
    },
    Sleep(Duration),
    Invalid(String),
}

#[derive(PartialEq)]
pub(crate) struct HttpGet {
    pub(super) tls: bool,
    pub(super) host: Option<String>,
    pub(super) port: u16,
    pub(super) path: String,
    pub(super) headers: Vec<(String, String)>,
}

/// Shows nothing of it: commands and headers may hold secrets.
impl fmt::Debug for Handler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Handler")
    }
}

impl Handler {
    pub(crate) fn of_probe(probe: &Probe, container: &Container) -> Self {
        let handler = if let Some(exec) = &probe.exec {
            Ok(Self::exec(exec, |words| resolve::probe_command(container, words)))
        } else if let Some(get) = &probe.http_get {
            Self::http(get, container)
        } else if let Some(tcp) = &probe.tcp_socket {
            port(&tcp.port, container).map(|port| Self::Tcp { host: non_empty(&tcp.host), port })
        } else if let Some(grpc) = &probe.grpc {
            number(grpc.port).map(|port| Self::Grpc { port, service: grpc.service.clone().unwrap_or_default() })
        } else {
            Err("the probe has no exec, httpGet, tcpSocket or grpc".into())
        };
        handler.unwrap_or_else(Self::Invalid)
    }

    pub(crate) fn of_hook(hook: &LifecycleHandler, container: &Container) -> Self {
        let handler = if let Some(exec) = &hook.exec {
            Ok(Self::exec(exec, <[_]>::to_vec))
        } else if let Some(get) = &hook.http_get {
            Self::http(get, container)
        } else if let Some(sleep) = &hook.sleep {
            Ok(Self::Sleep(seconds(sleep.seconds)))
        } else {
            Err("the hook has no exec, httpGet or sleep".into())
        };
        handler.unwrap_or_else(Self::Invalid)
    }

    fn exec(exec: &ExecAction, expand: impl Fn(&[String]) -> Vec<String>) -> Self {
        let words = exec.command.as_deref().unwrap_or_default();
        Self::Exec { command: expand(words), shown: words.join(" ") }
    }

    fn http(get: &HTTPGetAction, container: &Container) -> Result<Self, String> {
        Ok(Self::Http(HttpGet {
            tls: get.scheme.as_deref() == Some("HTTPS"),
            host: non_empty(&get.host),
            port: port(&get.port, container)?,
            path: get.path.clone().unwrap_or_default(),
            headers: get
                .http_headers
                .iter()
                .flatten()
                .map(|header| (header.name.clone(), header.value.clone()))
                .collect(),
        }))
    }
}

fn non_empty(host: &Option<String>) -> Option<String> {
    host.clone().filter(|host| !host.is_empty())
}

fn port(port: &IntOrString, container: &Container) -> Result<u16, String> {
    match port {
        IntOrString::Int(port) => number(*port),
        IntOrString::String(name) => {
            let named = container.ports.iter().flatten().find(|port| port.name.as_ref() == Some(name));
            let found = named.map(|port| port.container_port).or_else(|| name.parse().ok());
            number(
                found.ok_or_else(|| format!("port {name:?} is not among the ports of container {}", container.name))?,
            )
        }
    }
}

fn number(port: i32) -> Result<u16, String> {
    u16::try_from(port).ok().filter(|port| *port > 0).ok_or_else(|| format!("invalid port number: {port}"))
}

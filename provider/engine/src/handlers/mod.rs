//! Runs the handlers of probes and hooks (`exec`, `httpGet`, `tcpSocket`, `grpc`, `sleep`) through the runtime.

mod exec;
mod grpc;
mod http;
mod spec;
#[cfg(test)]
mod tests;
mod tls;
mod url;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use outrigger_contract::{Access, AttemptId, Cause, Check, Connection, Error, ErrorKind, PodUid, Result, Sandbox};

pub(crate) use self::spec::Handler;
use crate::time::go_duration;

/// How much of a command's output or a reply's body is kept for the event.
const OUTPUT_LIMIT: usize = 10 * 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum HandlerResult {
    Success,
    /// A success that is also recorded as a warning event.
    Warning(String),
    Failure(String),
    /// The handler could not be run, which says nothing about the container.
    Unknown(String),
}

impl HandlerResult {
    pub(crate) fn passed(&self) -> bool {
        matches!(self, Self::Success | Self::Warning(_))
    }
}

/// Runs handlers against one container.
pub(crate) struct HandlerRunner {
    pub(crate) access: Arc<dyn Access>,
    pub(crate) sandbox: Arc<dyn Sandbox>,
    pub(crate) uid: PodUid,
    pub(crate) attempt: AttemptId,
    /// The pod's address.
    pub(crate) ip: IpAddr,
    /// If not, `ip` is the node's.
    pub(crate) has_own_ip: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Probe,
    Hook,
}

impl HandlerRunner {
    pub(crate) async fn probe(&self, check: Check, handler: &Handler, timeout: Duration) -> HandlerResult {
        if let Some(result) = self.simulated(check) {
            return result;
        }
        let result = tokio::time::timeout(timeout, self.run(handler, Purpose::Probe)).await;
        result.unwrap_or_else(|_| HandlerResult::Failure(self.timed_out(handler, &go_duration(timeout))))
    }

    /// Has no time-out, as on a kubelet. The caller cancels it when the container stops.
    pub(crate) async fn hook(&self, handler: &Handler) -> HandlerResult {
        match self.simulated(Check::Hook).filter(|_| !matches!(handler, Handler::Sleep(_))) {
            Some(result) => result,
            None => self.run(handler, Purpose::Hook).await,
        }
    }

    /// The result from a runtime that only simulates containers.
    fn simulated(&self, check: Check) -> Option<HandlerResult> {
        let passed = self.sandbox.verdict(&self.attempt, check)?;
        Some(if passed {
            HandlerResult::Success
        } else {
            HandlerResult::Failure("the backend was told to fail it".into())
        })
    }

    async fn run(&self, handler: &Handler, purpose: Purpose) -> HandlerResult {
        match handler {
            Handler::Exec { command, .. } => exec::run(self, command, purpose).await,
            Handler::Http(get) => Box::pin(http::run(self, get, purpose)).await,
            Handler::Tcp { host, port } => match self.dial(host.as_deref(), *port).await {
                Ok(_) => HandlerResult::Success,
                Err(error) if is_backend_failure(&error) => HandlerResult::Unknown(error.to_string()),
                Err(error) => HandlerResult::Failure(error.to_string()),
            },
            Handler::Grpc { port, service } => Box::pin(grpc::run(self, *port, service)).await,
            Handler::Sleep(span) => {
                tokio::time::sleep(*span).await;
                HandlerResult::Success
            }
            Handler::Invalid(why) => HandlerResult::Unknown(why.clone()),
        }
    }

    fn timed_out(&self, handler: &Handler, limit: &str) -> String {
        match handler {
            Handler::Exec { shown, .. } => format!("command timed out: {shown:?} timed out after {limit}"),
            Handler::Http(get) => format!(
                "Get {:?}: context deadline exceeded (Client.Timeout exceeded while awaiting headers)",
                url::Url::first(self, get).to_string()
            ),
            Handler::Tcp { host, port } => format!("dial tcp {}: i/o timeout", self.address(host.as_deref(), *port)),
            _ => format!("timeout: health rpc did not complete within {limit}"),
        }
    }

    /// `host:port`, with the pod's address for no host.
    fn address(&self, host: Option<&str>, port: u16) -> String {
        let host = host.map_or_else(|| self.ip.to_string(), str::to_owned);
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }

    async fn dial(&self, host: Option<&str>, port: u16) -> Result<Box<dyn Connection>> {
        let ip = self.ip.to_string();
        if host.is_some() || self.has_own_ip {
            return self.access.dial(&self.uid, Some(host.unwrap_or(&ip)), port).await;
        }
        // A pod with no address of its own may have only a loopback, or may listen on the node's address alone.
        match self.access.dial(&self.uid, None, port).await {
            Err(error) if !is_backend_failure(&error) && error.reason() != Some(Cause::PORT_IN_USE) => {
                // Report the loopback's failure, since the node's address may be unreachable from the pod. A kubelet's
                // message has the pod's address in it.
                let failure = |_| Error::retry(error.to_string().replace("127.0.0.1", &ip)).with_source(error);
                self.access.dial(&self.uid, Some(&ip), port).await.map_err(failure)
            }
            outcome => outcome,
        }
    }
}

/// Whether the backend failed to try the connection at all, which says nothing about the container.
fn is_backend_failure(error: &Error) -> bool {
    error.kind() == ErrorKind::Unsupported || error.reason() == Some(Cause::PROVIDER_FAILED)
}

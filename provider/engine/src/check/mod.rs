//! Runs probes and hooks, through the runtime's `exec` and `dial`.

mod exec;
mod grpc;
mod handler;
mod http;
#[cfg(test)]
mod tests;
mod tls;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use outrigger_contract::{Access, AttemptId, Cause, Check, Connection, Error, ErrorKind, PodUid, Result, Sandbox};

pub(crate) use self::handler::Handler;
use crate::machine::spell;

/// How much of a command's output or a reply's body is kept for the event.
const OUTPUT_LIMIT: usize = 10 * 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Pass,
    /// A pass that the user should hear about.
    Warning(String),
    Failure(String),
    /// The check could not be made, which says nothing about the container.
    Error(String),
}

impl Verdict {
    pub(crate) fn passed(&self) -> bool {
        matches!(self, Self::Pass | Self::Warning(_))
    }
}

/// The container that is checked.
pub(crate) struct Subject {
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

impl Subject {
    pub(crate) async fn probe(&self, check: Check, handler: &Handler, timeout: Duration) -> Verdict {
        if let Some(verdict) = self.simulated(check) {
            return verdict;
        }
        let verdict = tokio::time::timeout(timeout, self.run(handler, Purpose::Probe)).await;
        verdict.unwrap_or_else(|_| Verdict::Failure(self.timed_out(handler, &spell(timeout))))
    }

    /// Takes as long as the hook does.
    pub(crate) async fn hook(&self, handler: &Handler) -> Verdict {
        match self.simulated(Check::Hook).filter(|_| !matches!(handler, Handler::Sleep(_))) {
            Some(verdict) => verdict,
            None => self.run(handler, Purpose::Hook).await,
        }
    }

    /// The verdict of a runtime that runs nothing.
    fn simulated(&self, check: Check) -> Option<Verdict> {
        let passed = self.sandbox.verdict(&self.attempt, check)?;
        Some(if passed { Verdict::Pass } else { Verdict::Failure("the backend was told to fail it".into()) })
    }

    async fn run(&self, handler: &Handler, purpose: Purpose) -> Verdict {
        match handler {
            Handler::Exec { command, .. } => exec::run(self, command, purpose).await,
            Handler::Http(get) => Box::pin(http::run(self, get, purpose)).await,
            Handler::Tcp { host, port } => match self.dial(host.as_deref(), *port).await {
                Ok(_) => Verdict::Pass,
                Err(error) if is_the_backends(&error) => Verdict::Error(error.to_string()),
                Err(error) => Verdict::Failure(error.to_string()),
            },
            Handler::Grpc { port, service } => Box::pin(grpc::run(self, *port, service)).await,
            Handler::Sleep(span) => {
                tokio::time::sleep(*span).await;
                Verdict::Pass
            }
            Handler::Invalid(why) => Verdict::Error(why.clone()),
        }
    }

    fn timed_out(&self, handler: &Handler, limit: &str) -> String {
        match handler {
            Handler::Exec { shown, .. } => format!("command timed out: {shown:?} timed out after {limit}"),
            Handler::Http(get) => format!(
                "Get {:?}: context deadline exceeded (Client.Timeout exceeded while awaiting headers)",
                http::Url::first(self, get).to_string()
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
            Err(error) if !is_the_backends(&error) => {
                // The loopback's failure is the one that tells: the node's address may be out of the pod's reach.
                let failure = |_| Error::retry(error.to_string().replace("127.0.0.1", &ip));
                self.access.dial(&self.uid, Some(&ip), port).await.map_err(failure)
            }
            outcome => outcome,
        }
    }
}

/// A connection that the backend could not even try says nothing about the container.
fn is_the_backends(error: &Error) -> bool {
    error.kind() == ErrorKind::Unsupported || error.reason() == Some(Cause::PROVIDER_FAILED)
}

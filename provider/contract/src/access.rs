//! Access to a pod: logs, exec, attach and port-forward.

use async_trait::async_trait;
use bytes::Bytes;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{AttemptId, DiskUsage, Error, Manifest, PodUid, Result, UsageReport};

/// What the kubelet API needs of a backend. Every method is optional, and may be called at any time, concurrently.
///
/// The engine runs probes and hooks through `exec` and `dial`.
///
/// ```
/// # use outrigger_contract::*;
/// struct Cloud;
///
/// // `kubectl logs` works. The other commands say that they are not supported.
/// #[async_trait]
/// impl Access for Cloud {
///     async fn logs(&self, _: &PodUid, attempt: &AttemptId, _: LogRequest) -> Result<LogBatches> {
///         let line = LogRecord::new(Timestamp::now(), format!("hello from {}\n", attempt.container));
///         Ok(Box::pin(futures::stream::iter([Ok(vec![line])])))
///     }
/// }
/// ```
#[async_trait]
pub trait Access: Send + Sync {
    /// An attempt's output. It stays readable after the pod has finished, until the pod is removed.
    async fn logs(&self, uid: &PodUid, attempt: &AttemptId, request: LogRequest) -> Result<LogBatches> {
        let _ = (uid, attempt, request);
        Err(Error::unsupported("logs"))
    }

    /// Runs `command` in a running container, with its user, variables and working folder.
    ///
    /// Dropping [`Process::exit`] before it resolves kills the command.
    async fn exec(&self, uid: &PodUid, attempt: &AttemptId, command: &[String], streams: Streams) -> Result<Process> {
        let _ = (uid, attempt, command, streams);
        Err(Error::unsupported("exec"))
    }

    /// Attaches to a running container's main process. Dropping the [`Process`] only detaches.
    async fn attach(&self, uid: &PodUid, attempt: &AttemptId, streams: Streams) -> Result<Process> {
        let _ = (uid, attempt, streams);
        Err(Error::unsupported("attach"))
    }

    /// Opens a TCP connection from inside the pod's network, to `host` (a name or an address) or else to its loopback.
    ///
    /// If the backend itself has failed, give the error the reason [`ProviderFailed`](crate::Cause::PROVIDER_FAILED),
    /// so that it does not count as a failed probe.
    ///
    /// Where pods share a network, refuse a loopback port that is not the pod's own with the reason
    /// [`PortInUse`](crate::Cause::PORT_IN_USE): the engine then does not try that port at the node's address either.
    async fn dial(&self, uid: &PodUid, host: Option<&str>, port: u16) -> Result<Box<dyn Connection>> {
        let _ = (uid, host, port);
        Err(Error::unsupported("port-forward"))
    }

    /// The CPU and memory that the node and its running containers use.
    async fn usage(&self) -> Result<UsageReport> {
        Err(Error::unsupported("usage"))
    }

    /// The same for one node, where a [simulated](crate::Backend::is_simulated) backend serves many.
    ///
    /// `pods` are that node's running pods, with their latest labels and annotations. The report may have others too.
    async fn usage_of_node(&self, node: &str, pods: &[Manifest]) -> Result<UsageReport> {
        let _ = (node, pods);
        self.usage().await
    }

    /// What a pod keeps on the node's disk. A backend without this evicts no pod for its use of the disk.
    ///
    /// It may be slow, so it is asked only for a pod that has a storage limit, and while the disk is under an eviction
    /// threshold.
    async fn disk_usage(&self, uid: &PodUid) -> Result<DiskUsage> {
        let _ = uid;
        Err(Error::unsupported("disk usage"))
    }
}

/// Which part of a log to read. The node itself applies `sinceTime`, `timestamps` and `limitBytes`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LogRequest {
    /// Begin this many records before the end.
    pub tail: Option<u64>,
    /// Keep streaming until the attempt has ended and all its output is delivered.
    pub follow: bool,
}

/// A line of output, or a piece of a long or unfinished one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LogRecord {
    /// When it was written.
    pub time: Timestamp,
    /// The bytes, ending in a newline if they end a line.
    pub text: Bytes,
}

impl LogRecord {
    /// A record.
    pub fn new(time: Timestamp, text: impl Into<Bytes>) -> Self {
        Self { time, text: text.into() }
    }
}

/// Records in order, in batches of any size. Read no further ahead than the consumer asks.
pub type LogBatches = BoxStream<'static, Result<Vec<LogRecord>>>;

/// The streams that a caller wants.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Streams {
    /// Standard input.
    pub stdin: bool,
    /// Standard output.
    pub stdout: bool,
    /// Standard error. Never set together with `tty`.
    pub stderr: bool,
    /// A terminal, whose output is `stdout`.
    pub tty: bool,
}

/// A terminal's size in characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    /// Columns.
    pub width: u16,
    /// Rows.
    pub height: u16,
}

/// An output stream.
pub type Reader = Box<dyn AsyncRead + Send + Unpin>;
/// An input stream. Dropping it is the end of input.
pub type Writer = Box<dyn AsyncWrite + Send + Unpin>;
/// Sets a terminal's size, without blocking.
pub type Resizer = Box<dyn Fn(TerminalSize) + Send + Sync>;

/// The streams and exit code of an `exec` or `attach`.
#[non_exhaustive]
pub struct Process {
    /// Set if it was asked for and the process has one.
    pub stdin: Option<Writer>,
    /// Set if it was asked for. Ends when the process has ended and its output is delivered.
    pub stdout: Option<Reader>,
    /// As `stdout`.
    pub stderr: Option<Reader>,
    /// Set if the process has a terminal.
    pub resize: Option<Resizer>,
    /// The exit code. Poll it while reading the streams: either may wait for the other.
    pub exit: BoxFuture<'static, Result<i32>>,
}

impl Process {
    /// A process with no streams yet.
    pub fn new(exit: impl Future<Output = Result<i32>> + Send + 'static) -> Self {
        Self { stdin: None, stdout: None, stderr: None, resize: None, exit: Box::pin(exit) }
    }
}

/// A two-way byte stream. Shutting down its writing half is a TCP half-close.
///
/// ```
/// # use outrigger_contract::*;
/// async fn dial(port: u16) -> Result<Box<dyn Connection>> {
///     Ok(Box::new(tokio::net::TcpStream::connect(("localhost", port)).await?))
/// }
/// ```
pub trait Connection: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Connection for T {}

//! The few ways in which a backend can fail.

use serde::{Deserialize, Serialize};

/// The result of a call across the contract.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What the caller should do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Trying again cannot help.
    Rejected,
    /// Try again later. A time-out is this: it means unknown, never absent.
    Retry,
    /// The pod, container or image is known not to be there.
    NotFound,
    /// The backend does not offer the call.
    Unsupported,
}

/// A failure with a message that users will see on their pod: name the object, the cause and the remedy, and no secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    reason: Option<Box<str>>,
    message: Box<str>,
}

impl Error {
    fn new(kind: ErrorKind, message: String) -> Self {
        Self { kind, reason: None, message: message.into() }
    }

    /// A permanent failure.
    pub fn rejected(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Rejected, message.into())
    }

    /// A temporary failure, or an unknown outcome.
    pub fn retry(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Retry, message.into())
    }

    /// The object is known not to be there.
    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::NotFound, message.into())
    }

    /// The backend does not offer `call`, such as `"exec"`.
    pub fn unsupported(call: &str) -> Self {
        Self::new(ErrorKind::Unsupported, format!("{call} is not supported by this node's backend"))
    }

    /// Sets the CamelCase reason that the pod shows in place of the caller's default, such as `InvalidImageName`.
    #[must_use]
    pub fn with_reason(mut self, reason: &str) -> Self {
        self.reason = Some(reason.into());
        self
    }

    /// What the caller should do.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The reason given to [`Error::with_reason`].
    pub fn reason(&self) -> Option<&str> {
        self.reason.as_deref()
    }
}

/// An I/O failure is taken as temporary. Prefer a message that names the path.
impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::retry(error.to_string())
    }
}

//! The few ways in which a backend can fail.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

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
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    reason: Option<Box<str>>,
    message: Box<str>,
    #[serde(skip)]
    source: Source,
}

/// The underlying error, if any. Comparisons ignore it, so an error equals its deserialized copy.
///
/// It is only ever read, so a panic cannot leave it half changed.
#[derive(Clone, Default)]
struct Source(Option<Arc<AssertUnwindSafe<BoxedError>>>);

type BoxedError = Box<dyn std::error::Error + Send + Sync>;

impl PartialEq for Source {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Source {}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.as_ref().map(|source| &source.0).fmt(f)
    }
}

impl Error {
    fn new(kind: ErrorKind, message: String) -> Self {
        Self { kind, reason: None, message: message.into(), source: Source::default() }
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

    /// Keeps the underlying error, for [`source`](std::error::Error::source) to return.
    ///
    /// The message does not change, and must name the cause itself: it is all that a pod shows. The source is neither
    /// compared nor serialized.
    #[must_use]
    pub fn with_source(mut self, source: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        self.source = Source(Some(Arc::new(AssertUnwindSafe(source.into()))));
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

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&*self.source.0.as_ref()?.0)
    }
}

/// An I/O failure is taken as temporary. Prefer a message that names the path.
impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::retry(error.to_string()).with_source(error)
    }
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;
    use std::io;
    use std::panic::{RefUnwindSafe, UnwindSafe};

    use super::*;

    #[test]
    fn an_io_error_stays_the_source_of_every_clone() {
        let error = Error::from(io::Error::new(io::ErrorKind::StorageFull, "full"));
        for error in [error.clone(), error] {
            let source = error.source().and_then(|source| source.downcast_ref::<io::Error>());
            assert_eq!(source.map(io::Error::kind), Some(io::ErrorKind::StorageFull));
            assert_eq!((error.kind(), error.to_string().as_str()), (ErrorKind::Retry, "full"));
        }
    }

    #[test]
    fn the_source_is_neither_compared_nor_serialized() {
        let error = Error::rejected("no").with_source(io::Error::other("why"));
        let json = serde_json::to_string(&error).unwrap();
        assert_eq!(json, r#"{"kind":"Rejected","reason":null,"message":"no"}"#);
        let copy: Error = serde_json::from_str(&json).unwrap();
        assert!(copy.source().is_none());
        assert_eq!(copy, error);
    }

    const _: fn() = || {
        fn has_the_released_auto_traits<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe>() {}
        has_the_released_auto_traits::<Error>();
    };
}

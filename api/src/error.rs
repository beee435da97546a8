//! Error responses.

use axum::response::{AppendHeaders, IntoResponse, Response};
use http::{HeaderName, StatusCode};
use outrigger_contract::{Error, ErrorKind};

/// A status and a plain-text body, which the API server passes on to kubectl.
pub(crate) struct HttpError {
    status: StatusCode,
    headers: Vec<(HeaderName, &'static str)>,
    text: String,
}

impl HttpError {
    pub(crate) fn new(status: StatusCode, text: impl Into<String>) -> Self {
        Self { status, headers: Vec::new(), text: text.into() }
    }

    pub(crate) fn with_header(mut self, name: HeaderName, value: &'static str) -> Self {
        self.headers.push((name, value));
        self
    }

    pub(crate) fn bad_request(text: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, text)
    }

    pub(crate) fn not_found(text: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, text)
    }

    pub(crate) fn internal(cause: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, cause.to_string())
    }
}

impl From<Error> for HttpError {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            // Not 404, whose text the API server replaces with its own.
            ErrorKind::NotFound | ErrorKind::Rejected => StatusCode::BAD_REQUEST,
            ErrorKind::Unsupported => StatusCode::NOT_IMPLEMENTED,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error.to_string())
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        (self.status, AppendHeaders(self.headers), self.text).into_response()
    }
}

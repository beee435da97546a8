//! The query of a log request.

use std::str::FromStr;

use http::StatusCode;
use jiff::SignedDuration;
use outrigger_contract::{LogRequest, Timestamp};

use crate::error::HttpError;
use crate::target::Parameters;

pub(super) struct Options {
    pub(super) request: LogRequest,
    pub(super) previous: bool,
    pub(super) timestamps: bool,
    pub(super) since: Timestamp,
    pub(super) limit_bytes: usize,
}

impl Options {
    pub(super) fn parse(parameters: &Parameters, now: Timestamp) -> Result<Self, HttpError> {
        let is_set = |name| parameters.first(name).is_some_and(|it| it != "0" && !it.eq_ignore_ascii_case("false"));
        let number = |name, least: i64| match value::<i64>(parameters, name)? {
            Some(number) if number < least => Err(invalid(format!("{name} must be at least {least}"))),
            number => Ok(number),
        };
        if parameters.first("stream").is_some_and(|stream| stream != "All") {
            return Err(invalid("stream must be All: this node does not serve stdout and stderr apart".into()));
        }
        let since = match (number("sinceSeconds", 1)?, value(parameters, "sinceTime")?) {
            (Some(_), Some(_)) => return Err(invalid("give at most one of sinceSeconds and sinceTime".into())),
            (Some(seconds), None) => now.checked_sub(SignedDuration::from_secs(seconds)).ok(),
            (None, time) => time,
        };
        let mut request = LogRequest::default();
        request.follow = is_set("follow");
        request.tail = number("tailLines", 0)?.map(i64::unsigned_abs);
        Ok(Self {
            request,
            previous: is_set("previous"),
            timestamps: is_set("timestamps"),
            since: since.unwrap_or(Timestamp::MIN),
            limit_bytes: number("limitBytes", 1)?.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX),
        })
    }
}

fn value<T: FromStr>(parameters: &Parameters, name: &str) -> Result<Option<T>, HttpError> {
    let parse = |text: &str| {
        text.parse().map_err(|_| HttpError::bad_request(format!("unable to decode query: {name}={text:?}")))
    };
    parameters.first(name).filter(|text| !text.is_empty()).map(parse).transpose()
}

fn invalid(text: String) -> HttpError {
    HttpError::new(StatusCode::UNPROCESSABLE_ENTITY, text)
}

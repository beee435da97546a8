//! `/containerLogs`.

mod options;
#[cfg(test)]
mod tests;

use std::io::Write;

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures::{TryStreamExt, stream};
use http::header::CONTENT_TYPE;
use outrigger_contract::k8s::Pod;
use outrigger_contract::{AttemptId, Error, LogRecord, Timestamp};
use tracing::warn;

use self::options::Options;
use crate::error::HttpError;
use crate::node::OpenStream;
use crate::routes::Shared;
use crate::target::{self, Parameters, Target};

pub(crate) async fn read(
    State(api): Shared,
    Path(target): Path<Target>,
    Query(parameters): Query<Parameters>,
) -> Result<Response, HttpError> {
    let options = Options::parse(&parameters, Timestamp::now())?;
    let Target { pod: name, container, .. } = &target;
    let (uid, pod) =
        target.find(&*api.node).ok_or_else(|| HttpError::not_found(format!("pod {name:?} does not exist")))?;
    if target::has_terminal(&pod, container).is_none() {
        return Err(HttpError::not_found(format!("container {container:?} not found in pod {name:?}")));
    }
    let attempt = choose_attempt(&pod, name, container, options.previous).map_err(HttpError::bad_request)?;
    let batches = api.node.access().logs(&uid, &attempt, options.request).await?;

    let state = (batches, Printer::new(&options), OpenStream::on(&api.node));
    let text = stream::try_unfold(state, async |(mut batches, mut printer, open)| {
        while printer.room > 0
            && let Some(batch) = batches.try_next().await?
        {
            let text = printer.print(&batch);
            if !text.is_empty() {
                return Ok(Some((text, (batches, printer, open))));
            }
        }
        Ok::<_, Error>(None)
    });
    // An error breaks the connection off, so that the client does not take a part for the whole.
    let text = text.inspect_err(move |error| warn!(k8s.pod.uid = %uid, %error, "a log could not be read to its end"));
    Ok(([(CONTENT_TYPE, "text/plain")], Body::from_stream(text)).into_response())
}

/// The attempt whose log is meant, or the kubelet's words for why there is none.
fn choose_attempt(pod: &Pod, name: &str, container: &str, previous: bool) -> Result<AttemptId, String> {
    let subject = format!("container {container:?} in pod {name:?}");
    let status = target::status(pod, container).ok_or_else(|| format!("{subject} is not available"))?;
    let state = status.state.clone().unwrap_or_default();
    let latest = target::latest_attempt(status);

    // An end with no container id is that of an attempt which never began.
    let last_end = status.last_state.as_ref().and_then(|last| last.terminated.as_ref());
    let last = last_end.filter(|end| end.container_id.is_some()).map(|_| AttemptId {
        container: latest.container.clone(),
        number: latest.number.saturating_sub(u32::from(state.waiting.is_none())),
    });
    if previous {
        return last.ok_or_else(|| format!("previous terminated {subject} not found"));
    }
    if state.running.is_some() || state.terminated.as_ref().is_some_and(|end| end.container_id.is_some()) {
        return Ok(latest);
    }
    if state.terminated.is_some() || last_end.is_some() {
        return last.ok_or_else(|| format!("{subject} is terminated"));
    }
    Err(match state.waiting.and_then(|waiting| waiting.reason).as_deref() {
        Some("ErrImagePull") => format!("{subject} is waiting to start: image can't be pulled"),
        Some("ImagePullBackOff") => format!("{subject} is waiting to start: trying and failing to pull image"),
        Some(reason) => format!("{subject} is waiting to start: {reason}"),
        None => format!("{subject} is waiting to start - no logs yet"),
    })
}

/// Applies the options that backends leave to the node.
struct Printer {
    since: Timestamp,
    timestamps: bool,
    /// The bytes that `limitBytes` still allows.
    room: usize,
    at_line_start: bool,
}

impl Printer {
    fn new(options: &Options) -> Self {
        Self { since: options.since, timestamps: options.timestamps, room: options.limit_bytes, at_line_start: true }
    }

    fn print(&mut self, records: &[LogRecord]) -> Bytes {
        let mut text = Vec::with_capacity(records.iter().map(|record| record.text.len()).sum());
        for record in records {
            let starts_line =
                std::mem::replace(&mut self.at_line_start, record.text.last().is_none_or(|end| *end == b'\n'));
            if record.time < self.since {
                continue;
            }
            if self.timestamps && starts_line {
                // Writing to a vector cannot fail.
                let _ = write!(text, "{:.9} ", record.time);
            }
            text.extend_from_slice(&record.text);
        }
        text.truncate(self.room);
        self.room -= text.len();
        text.into()
    }
}

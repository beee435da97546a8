//! One pod's writes to the API server, one at a time, each retried for as long as it matters.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::Resource;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::core::Request;
use serde::Deserialize;
use tracing::field::Empty;
use tracing::{Instrument, Span, info_span};

use super::entry::{Entry, wait_until};
use super::state::{ApiStep, Object};
use super::status;
use crate::client::retry::Backoff;
use crate::{client, telemetry};

/// After an outage's error a writer rests this long, which bounds the rate of retries however many pods wait.
const OUTAGE_REST: Duration = Duration::from_millis(250);
const METADATA_ONLY: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";

#[derive(Deserialize)]
struct Reply {
    #[serde(default)]
    metadata: ReplyMetadata,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ReplyMetadata {
    resource_version: Option<String>,
}

pub(super) async fn run(entry: Arc<Entry>) {
    let mut backoff = Backoff::api();
    loop {
        let step = entry.with(|inner| {
            let step = inner.state.api_step(Timestamp::now());
            inner.api_lane_runs = step != ApiStep::Rest;
            step
        });
        match step {
            ApiStep::Rest => return,
            ApiStep::WaitUntil(at) => wait_until(&entry.api_news, at).await,
            ApiStep::Publish | ApiStep::Delete => {
                let sync = &entry.sync;
                let writer = sync.turn("api", &sync.writers).await;
                sync.parts.lease.goes_first().await;
                let outcome = if step == ApiStep::Delete {
                    Box::pin(delete(&entry)).await
                } else {
                    Box::pin(publish(&entry)).await
                };
                match outcome.map_err(|error| client::is_outage(&error)) {
                    Ok(()) => backoff.reset(),
                    Err(is_outage) => {
                        if is_outage {
                            sync.parts.lease.suspect_outage();
                            tokio::time::sleep(OUTAGE_REST).await;
                        }
                        drop(writer);
                        backoff.pause().await;
                    }
                }
            }
        }
    }
}

async fn publish(entry: &Entry) -> kube::Result<()> {
    let parts = &entry.sync.parts;
    let begun = entry.update(|inner| {
        let publication = inner.state.begin_publish(parts.provider.name(), &parts.ips, Timestamp::now())?;
        Some((publication, inner.steps.status(&inner.state, entry.node())))
    });
    let Some((publication, step)) = begun else { return Ok(()) };
    let patch = Patch::Strategic(status::patch(&entry.id.uid, &publication.status));
    let request = requests(entry).patch_subresource("status", &entry.id.name, &PatchParams::default(), &patch);
    let span = entry.identify(info_span!(parent: &step, "api.patch_status", otel.status_description = Empty));
    let outcome = send(entry, "status", request, &step).instrument(span).await;
    entry.update(|inner| {
        match &outcome {
            Ok(Some(reply)) => inner.state.note_published(&publication, reply.metadata.resource_version.as_deref()),
            Ok(None) => inner.state.note_gone(Object::Missing, Timestamp::now()),
            Err(_) => inner.state.note_publish_failed(),
        };
    });
    outcome.map(drop)
}

async fn delete(entry: &Entry) -> kube::Result<()> {
    let step = entry.with(|inner| {
        let is_due = inner.state.api_step(Timestamp::now()) == ApiStep::Delete;
        is_due.then(|| inner.steps.current(&inner.state, entry.node()))
    });
    let Some(step) = step else { return Ok(()) };
    let this_pod = Preconditions { uid: Some(entry.id.uid.to_string()), resource_version: None };
    let request =
        requests(entry).delete(&entry.id.name, &DeleteParams::default().grace_period(0).preconditions(this_pod));
    let span = entry.identify(info_span!(parent: &step, "api.delete", otel.status_description = Empty));
    send(entry, "delete", request, &step).instrument(span).await?;
    entry.update(|inner| inner.state.object = inner.state.object.max(Object::Released));
    Ok(())
}

fn requests(entry: &Entry) -> Request {
    Request::new(Pod::url_path(&(), Some(&entry.id.namespace)))
}

/// `None` if the pod is gone, or its name is another's now.
async fn send(
    entry: &Entry,
    operation: &str,
    request: Result<http::Request<Vec<u8>>, kube::core::request::Error>,
    step: &Span,
) -> kube::Result<Option<Reply>> {
    let mut request = request.map_err(kube::Error::BuildRequest)?;
    request.headers_mut().insert(http::header::ACCEPT, http::HeaderValue::from_static(METADATA_ONLY));
    let error = match client::in_time(entry.sync.parts.client.request(request)).await {
        Ok(reply) => return Ok(Some(reply)),
        Err(kube::Error::Api(status)) if is_gone(&status, &entry.id.name, operation == "delete") => return Ok(None),
        Err(error) => error,
    };
    let message = client::explain(&error);
    [step, &Span::current()].into_iter().for_each(|span| telemetry::fail(span, &message));
    entry.sync.parts.metrics.count_error(operation);
    if client::is_outage(&error) {
        // The lease reports an outage once, for all pods.
        tracing::debug!("the pod's {operation} request failed: {message}");
    } else {
        tracing::warn!("the API server refused the pod's {operation} request: {message}");
    }
    Err(error)
}

/// A 404 counts only if it names the pod: a proxy's own must never end a running pod.
fn is_gone(status: &kube::core::Status, name: &str, had_precondition: bool) -> bool {
    let details = status.details.as_ref().filter(|details| details.name == name);
    details.is_some_and(|details| match status.code {
        404 => true,
        409 => had_precondition,
        422 => details.causes.iter().any(|cause| cause.field == "metadata.uid"),
        _ => false,
    })
}

//! One pod's requests to the API server: its status writes, and in the end the deletion of its object.
//!
//! They go one at a time, and each is retried for as long as it matters.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::Resource;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::core::Request;
use serde::Deserialize;
use tracing::field::Empty;
use tracing::{Instrument, Span, info_span};

use super::clock::Now;
use super::managed_pod::{ManagedPod, wait_until};
use super::state::{ApiAction, DeletionStage};
use super::status;
use crate::client::retry::Backoff;
use crate::{client, telemetry};

/// During an outage a failed request keeps its permit this long, which bounds the rate of retries for all pods together.
const OUTAGE_PAUSE: Duration = Duration::from_millis(250);
const METADATA_ONLY: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Operation {
    WriteStatus,
    Delete,
}

impl Operation {
    /// As metrics and logs name it.
    fn name(self) -> &'static str {
        match self {
            Self::WriteStatus => "status",
            Self::Delete => "delete",
        }
    }
}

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

pub(super) async fn run(pod: Arc<ManagedPod>) {
    let mut backoff = Backoff::api();
    loop {
        let action = pod.with_lock(|locked| {
            let action = pod.next_api_action(locked, Now::read());
            locked.status_manager_runs = action != ApiAction::Idle;
            action
        });
        match action {
            ApiAction::Idle => return,
            ApiAction::WaitUntil(at) => wait_until(&pod.wake_status_manager, at).await,
            ApiAction::WriteStatus | ApiAction::Delete => {
                let sync = &pod.sync;
                let permit = sync.api_permit().await;
                sync.deps.lease.wait_for_renewal().await;
                let outcome = if action == ApiAction::Delete {
                    Box::pin(delete(&pod)).await
                } else {
                    Box::pin(write_status(&pod)).await
                };
                match outcome.map_err(|error| client::is_outage(&error)) {
                    Ok(()) => backoff.reset(),
                    Err(is_outage) => {
                        if is_outage {
                            sync.deps.lease.suspect_outage();
                            tokio::time::sleep(OUTAGE_PAUSE).await;
                        }
                        drop(permit);
                        backoff.pause().await;
                    }
                }
            }
        }
    }
}

async fn write_status(pod: &ManagedPod) -> kube::Result<()> {
    let begun = pod.update(|locked| {
        let write = locked.state.begin_write(&pod.sync.status_context, Now::read())?;
        Some((write, locked.spans.status(&locked.state, pod.node_name())))
    });
    let Some((write, parent)) = begun else { return Ok(()) };
    let mut patch = status::patch(&pod.id().uid, &write.status);
    if write.was_resized {
        status::delete_absent_resize_conditions(&mut patch);
    }
    let patch = Patch::Strategic(patch);
    let request = requests(pod).patch_subresource("status", &pod.id().name, &PatchParams::default(), &patch);
    let span = pod.identify(info_span!(parent: &parent, "api.patch_status", otel.status_description = Empty));
    let outcome = send(pod, Operation::WriteStatus, request, &parent).instrument(span).await;
    pod.update(|locked| {
        match &outcome {
            Ok(Some(reply)) => locked.state.handle_written(&write, reply.metadata.resource_version.as_deref()),
            Ok(None) => locked.state.handle_deletion(DeletionStage::NotFound, Now::read()),
            Err(_) => locked.state.handle_write_error(),
        };
    });
    outcome.map(drop)
}

async fn delete(pod: &ManagedPod) -> kube::Result<()> {
    let parent = pod.with_lock(|locked| {
        let is_due = locked.state.next_api_action(Now::read()) == ApiAction::Delete;
        is_due.then(|| locked.spans.current(&locked.state, pod.node_name()))
    });
    let Some(parent) = parent else { return Ok(()) };
    let this_pod = Preconditions { uid: Some(pod.id().uid.to_string()), resource_version: None };
    let request =
        requests(pod).delete(&pod.id().name, &DeleteParams::default().grace_period(0).preconditions(this_pod));
    let span = pod.identify(info_span!(parent: &parent, "api.delete", otel.status_description = Empty));
    send(pod, Operation::Delete, request, &parent).instrument(span).await?;
    pod.update(|locked| locked.state.handle_deletion(DeletionStage::Accepted, Now::read()));
    Ok(())
}

fn requests(pod: &ManagedPod) -> Request {
    Request::new(Pod::url_path(&(), Some(&pod.id().namespace)))
}

/// `None` if the pod is gone, or another pod has its name now.
async fn send(
    pod: &ManagedPod,
    operation: Operation,
    request: Result<http::Request<Vec<u8>>, kube::core::request::Error>,
    parent: &Span,
) -> kube::Result<Option<Reply>> {
    let mut request = request.map_err(kube::Error::BuildRequest)?;
    request.headers_mut().insert(http::header::ACCEPT, http::HeaderValue::from_static(METADATA_ONLY));
    let error = match client::with_deadline(pod.sync.deps.client.request(request)).await {
        Ok(reply) => return Ok(Some(reply)),
        Err(kube::Error::Api(status)) if is_gone(&status, &pod.id().name, operation) => return Ok(None),
        Err(error) => error,
    };
    let (name, message) = (operation.name(), client::explain(&error));
    [parent, &Span::current()].into_iter().for_each(|span| telemetry::fail(span, &message));
    pod.sync.deps.metrics.count_error(name);
    if client::is_outage(&error) {
        // The lease reports an outage once, for all pods.
        tracing::debug!("the pod's {name} request failed: {message}");
    } else {
        tracing::warn!("the API server refused the pod's {name} request: {message}");
    }
    Err(error)
}

/// A 404 counts only if it names the pod: a 404 from a proxy must never end a running pod.
fn is_gone(status: &kube::core::Status, name: &str, operation: Operation) -> bool {
    let details = status.details.as_ref().filter(|details| details.name == name);
    details.is_some_and(|details| match status.code {
        404 => true,
        // The UID in the request's precondition does not match.
        409 => operation == Operation::Delete,
        422 => details.causes.iter().any(|cause| cause.field == "metadata.uid"),
        _ => false,
    })
}

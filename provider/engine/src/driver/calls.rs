//! The calls to the runtime, with their spans.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use outrigger_contract::k8s::Pod;
use outrigger_contract::{
    AttemptId, ContainerSpec, Error, ErrorKind, Event, Exit, Image, ImageRequest, Manifest, PodReport, Result, Sandbox,
    SandboxSpec, Signal, Timestamp,
};
use tracing::field::{Empty, display};
use tracing::{Instrument, Span, info_span};

use super::{PodLink, message};
use crate::engine::support_of;
use crate::machine::{Backoff, Opened};
use crate::resolve;

/// How long a pod's end waits for its sandbox to be destroyed.
const DESTROY_LIMIT: Duration = Duration::from_secs(30);

/// Runs `call` in `span`, as a step of the pod's trace, and marks the span if it fails.
pub(super) async fn traced<T>(link: &PodLink, span: Span, call: impl Future<Output = Result<T>>) -> Result<T> {
    let span = link.reporter.trace(span);
    call.instrument(span.clone()).await.inspect_err(|error| {
        span.record("otel.status_description", display(error));
    })
}

pub(super) async fn open_sandbox(
    link: Arc<PodLink>,
    manifest: Manifest,
    pod: Arc<Pod>,
    prior: Option<Arc<PodReport>>,
    stands: bool,
) -> Result<(Arc<dyn Sandbox>, Opened)> {
    traced(&link, info_span!("sandbox.create", otel.status_description = Empty), async {
        let own_network = pod.spec.as_ref().is_none_or(|spec| spec.host_network != Some(true));
        let hostname = resolve::hostname(&pod, &link.inputs.node(), own_network)?;
        let mut spec = SandboxSpec::new(manifest, hostname, link.reporter.clone());
        spec.prior = prior;
        let sandbox = link.runtime.sandbox(&spec).await?;
        if let Some(inputs) = link.wanted_inputs().filter(|_| !stands) {
            resolve::resolver_warnings(&pod, &inputs.node()).into_iter().for_each(|event| link.reporter.event(event));
        }
        let record = if stands { link.runtime.attempts(&link.uid).await? } else { None };
        let replaced = record.is_some_and(|attempts| attempts.iter().all(|attempt| attempt.sandbox_gone));
        let ips = sandbox.ips();
        Ok((sandbox, Opened { ips, replaced }))
    })
    .await
}

pub(super) async fn destroy(sandbox: Option<Arc<dyn Sandbox>>) -> Result<()> {
    let Some(sandbox) = sandbox else { return Ok(()) };
    let late = |_| Err(Error::retry(format!("the sandbox was not destroyed within {DESTROY_LIMIT:?}")));
    tokio::time::timeout(DESTROY_LIMIT, sandbox.destroy()).await.unwrap_or_else(late)
}

async fn image_request(link: &PodLink, pod: &Pod, image: &str) -> ImageRequest {
    match link.wanted_inputs() {
        Some(inputs) => resolve::image_request(&link.uid, pod, image, inputs, &*link.reporter).await,
        None => ImageRequest::new(link.uid.clone(), image),
    }
}

pub(super) async fn inspect(link: Arc<PodLink>, pod: Arc<Pod>, image: Arc<str>) -> Result<Option<Box<Image>>> {
    let request = image_request(&link, &pod, &image).await;
    Ok(link.runtime.image(&request).await?.map(Box::new))
}

pub(super) async fn pull(link: Arc<PodLink>, pod: Arc<Pod>, image: Arc<str>) -> Result<Box<Image>> {
    let span = info_span!("image.pull", container.image.name = &*image, otel.status_description = Empty);
    traced(&link, span, async {
        let request = image_request(&link, &pod, &image).await;
        link.runtime.pull(&request).await.map(Box::new)
    })
    .await
}

pub(super) async fn configure(
    link: Arc<PodLink>,
    pod: Arc<Pod>,
    attempt: AttemptId,
    image: Box<Image>,
    ips: Vec<IpAddr>,
    target: Option<AttemptId>,
) -> Result<Box<ContainerSpec>> {
    let span = info_span!("inputs.resolve", k8s.container.name = &*attempt.container, otel.status_description = Empty);
    traced(&link, span, async {
        if let Some(spec) = &pod.spec {
            let checked = support_of(&*link.runtime).check_container(spec, &attempt.container);
            checked.map_err(|refusal| refusal.with_reason("CreateContainerConfigError"))?;
        }
        let traceparent = link.traceparent.as_deref();
        let mut spec = resolve::container(&pod, attempt, *image, &ips, traceparent, link.wanted_inputs()).await?;
        spec.target = target;
        Ok(Box::new(spec))
    })
    .await
}

pub(super) async fn start(
    link: Arc<PodLink>,
    sandbox: Arc<dyn Sandbox>,
    spec: Box<ContainerSpec>,
) -> Result<Timestamp> {
    let span = info_span!(
        "container.start",
        k8s.container.name = &*spec.attempt.container,
        k8s.container.restart_count = i64::from(spec.attempt.number),
        otel.status_description = Empty,
    );
    Ok(traced(&link, span, sandbox.start(&spec)).await?.at)
}

/// Every running container has one of these, so what is rarely needed is boxed.
pub(super) async fn wait(
    link: Arc<PodLink>,
    sandbox: Arc<dyn Sandbox>,
    attempt: AttemptId,
    logs_as_message: bool,
) -> Box<Exit> {
    let mut failures = 0;
    let mut exit = loop {
        match sandbox.wait(&attempt).await {
            Ok(exit) => break Box::new(exit),
            Err(error) if error.kind() == ErrorKind::NotFound => break Box::new(Exit::unknown(error.to_string())),
            Err(error) => {
                let container = &*attempt.container;
                tracing::warn!(k8s.pod.uid = %link.uid, container, %error, "cannot tell whether a container runs");
            }
        }
        Box::pin(tokio::time::sleep(Backoff::RETRY.next(&mut failures))).await;
    };
    if logs_as_message {
        Box::pin(message::fall_back_to_logs(&link, &attempt, &mut exit)).await;
    }
    exit
}

pub(super) async fn signal(link: Arc<PodLink>, sandbox: Arc<dyn Sandbox>, attempt: AttemptId, signal: Signal) {
    let mut failures = 0;
    while let Err(error) = sandbox.signal(&attempt, signal).await {
        // It has been lost, which the wait for it reports.
        if error.kind() == ErrorKind::NotFound {
            return;
        }
        let message = format!("error killing pod: failed to signal container {}: {error}", attempt.container);
        link.reporter.event(Event::warning("FailedKillPod", message));
        tokio::time::sleep(Backoff::RETRY.next(&mut failures)).await;
    }
}

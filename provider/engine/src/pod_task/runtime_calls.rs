//! The calls to the runtime, with their spans.

use std::net::IpAddr;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use outrigger_contract::k8s::Pod;
use outrigger_contract::resources::Size;
use outrigger_contract::{
    Attempt, AttemptId, Cause, ContainerSpec, ErrorKind, Event, Exit, Image, ImageRequest, Manifest, NodeFacts,
    PodReport, Result, Sandbox, SandboxSpec, Signal, Timestamp,
};
use tracing::field::{Empty, display};
use tracing::{Instrument, Span, info_span};

use super::slow_calls::Call;
use super::{PodHandle, termination_message};
use crate::backoff::Backoff;
use crate::guard::{REQUEST_TIMEOUT, catch_panic, panicked, within};
use crate::lifecycle::OpenedSandbox;
use crate::resolve;
use crate::support::support_of;

/// How long a pod's end waits for its sandbox to be destroyed.
const DESTROY_TIMEOUT: Duration = Duration::from_secs(30);
/// A `wait` that fails more often than this is shown on the pod.
const QUIET_WAIT_FAILURES: u8 = 2;

/// The text of a sandbox's `resolv.conf`, if the runtime needs it. A thin pointer, since every pod keeps one.
pub(super) type ResolvConf = Option<Arc<String>>;

/// Runs `call` in `span`, as a step of the pod's trace, and marks the span if it fails.
pub(super) async fn traced<T>(handle: &PodHandle, span: Span, call: impl Future<Output = Result<T>>) -> Result<T> {
    let span = handle.reporter.trace(span);
    call.instrument(span.clone()).await.inspect_err(|error| {
        span.record("otel.status_description", display(error));
    })
}

pub(super) async fn open_sandbox(
    handle: Arc<PodHandle>,
    manifest: Manifest,
    pod: Arc<Pod>,
    prior: Option<Arc<PodReport>>,
    exists: bool,
) -> Result<(Arc<dyn Sandbox>, ResolvConf, OpenedSandbox)> {
    let open = async {
        let own_network = pod.spec.as_ref().is_none_or(|spec| spec.host_network != Some(true));
        let node = handle.inputs.node();
        let hostname = resolve::hostname(&pod, &node, own_network)?;
        let mut spec = SandboxSpec::new(manifest, hostname, handle.reporter.clone());
        (spec.prior, spec.max_pids) = (prior, node.pod_max_pids);
        let class = pod.spec.as_ref().and_then(|spec| spec.runtime_class_name.as_ref()).filter(|_| !exists);
        if let Some((inputs, class)) = handle.needed_inputs().zip(class) {
            let handler = inputs.runtime_handler(class).await;
            spec.runtime_handler = Some(handler.map_err(|error| error.with_reason(Cause::FAILED_SANDBOX))?);
        }
        let sandbox = handle.runtime.sandbox(&spec).await?;
        let compose = |mut node: Arc<NodeFacts>| {
            if let Some(own) = sandbox.name_server().filter(|_| node.cluster_dns.is_empty()) {
                Arc::make_mut(&mut node).cluster_dns.push(own);
            }
            resolve::resolv_conf(&pod, &node)
        };
        let (resolv_conf, warnings) = handle.needed_inputs().map(|inputs| compose(inputs.node())).unzip();
        if !exists {
            warnings.into_iter().flatten().for_each(|event| handle.reporter.event(event));
        }
        let record = if exists { Box::pin(attempts(&handle)).await? } else { None };
        let replaced = record.is_some_and(|attempts| attempts.iter().all(|attempt| attempt.sandbox_gone));
        let ips = sandbox.ips();
        Ok((sandbox, resolv_conf.map(Arc::new), OpenedSandbox { ips, replaced }))
    };
    let open = handle.warn_if_slow(Call::new("sandbox"), catch_panic("sandbox", || Box::pin(open)));
    traced(&handle, info_span!("sandbox.create", otel.status_description = Empty), open).await
}

/// For use inside a call that cannot be cancelled, so it does not go on for ever.
async fn attempts(handle: &PodHandle) -> Result<Option<Vec<Attempt>>> {
    within("attempts", REQUEST_TIMEOUT, || handle.runtime.attempts(&handle.uid)).await
}

pub(super) async fn destroy(sandbox: Option<Arc<dyn Sandbox>>) -> Result<()> {
    let Some(sandbox) = sandbox else { return Ok(()) };
    within("destroy", DESTROY_TIMEOUT, || sandbox.destroy()).await
}

async fn image_request(handle: &PodHandle, pod: &Pod, image: &str) -> ImageRequest {
    match handle.needed_inputs() {
        Some(inputs) => resolve::image_request(&handle.uid, pod, image, inputs, &*handle.reporter).await,
        None => ImageRequest::new(handle.uid.clone(), image),
    }
}

pub(super) async fn inspect(handle: Arc<PodHandle>, pod: Arc<Pod>, image: Arc<str>) -> Result<Option<Box<Image>>> {
    let request = image_request(&handle, &pod, &image).await;
    Ok(handle.call(Call::of("image", &image), || handle.runtime.image(&request)).await?.map(Box::new))
}

pub(super) async fn pull(handle: Arc<PodHandle>, pod: Arc<Pod>, image: Arc<str>) -> Result<Box<Image>> {
    let span = info_span!("image.pull", container.image.name = &*image, otel.status_description = Empty);
    traced(&handle, span, async {
        let request = image_request(&handle, &pod, &image).await;
        handle.call(Call::pull(&image), || handle.runtime.pull(&request)).await.map(Box::new)
    })
    .await
}

pub(super) async fn configure(
    handle: Arc<PodHandle>,
    pod: Arc<Pod>,
    attempt: AttemptId,
    image: Box<Image>,
    ips: Vec<IpAddr>,
    sandbox: Option<Arc<dyn Sandbox>>,
) -> Result<Box<ContainerSpec>> {
    let span = info_span!("inputs.resolve", k8s.container.name = &*attempt.container, otel.status_description = Empty);
    traced(&handle, span, async {
        if let Some(spec) = &pod.spec {
            let checked = support_of(&**handle.runtime).check_container(spec, &attempt.container);
            checked.map_err(|refusal| refusal.with_reason("CreateContainerConfigError"))?;
        }
        let (traceparent, inputs) = (handle.traceparent.as_deref(), handle.needed_inputs());
        resolve::container(&pod, attempt, *image, &ips, traceparent, inputs, sandbox.as_deref()).await.map(Box::new)
    })
    .await
}

/// Returns `sizes` once the attempts have them.
pub(super) async fn resize(
    handle: Arc<PodHandle>,
    sandbox: Option<Arc<dyn Sandbox>>,
    manifest: Manifest,
    sizes: Vec<(AttemptId, Size)>,
) -> Result<Vec<(AttemptId, Size)>> {
    let Some(sandbox) = sandbox else { return Ok(sizes) };
    let pod = manifest.parse();
    let container =
        |(attempt, _): &(AttemptId, _)| Some((attempt.clone(), resolve::with_pod_limits(&pod, &attempt.container)?));
    let running: Vec<_> = sizes.iter().filter_map(container).collect();
    let resize = handle.call(Call::new("resize"), || sandbox.resize(&manifest, &running));
    traced(&handle, info_span!("pod.resize", otel.status_description = Empty), resize).await.map(|()| sizes)
}

pub(super) async fn start(
    handle: Arc<PodHandle>,
    sandbox: Arc<dyn Sandbox>,
    spec: Box<ContainerSpec>,
) -> Result<Timestamp> {
    let span = info_span!(
        "container.start",
        k8s.container.name = &*spec.attempt.container,
        k8s.container.restart_count = i64::from(spec.attempt.number),
        otel.status_description = Empty,
    );
    let start = async {
        match AssertUnwindSafe(async { sandbox.start(&spec).await }).catch_unwind().await {
            Ok(started) => Ok(started?.at),
            Err(_) => Box::pin(started_before_panic(&handle, &spec.attempt)).await,
        }
    };
    traced(&handle, span, handle.warn_if_slow(Call::of("start", &spec.attempt.container), start)).await
}

/// A `start` that has panicked may have started the container, which must then be watched and not started again.
async fn started_before_panic(handle: &PodHandle, attempt: &AttemptId) -> Result<Timestamp> {
    let (error, mut failures) = (panicked("start"), 0);
    handle.reporter.event(Event::warning(Cause::PROVIDER_FAILED, error.to_string()).of(attempt.container.clone()));
    while !handle.is_shutting_down() {
        if let Ok(record) = attempts(handle).await {
            return record.into_iter().flatten().find(|it| it.id == *attempt).map(|it| it.started_at).ok_or(error);
        }
        tokio::time::sleep(Backoff::RETRY.next(&mut failures)).await;
    }
    Err(error)
}

/// Every running container has one of these, so what is rarely needed is boxed.
pub(super) async fn wait(
    handle: Arc<PodHandle>,
    sandbox: Arc<dyn Sandbox>,
    attempt: AttemptId,
    logs_as_message: bool,
) -> Box<Exit> {
    let mut failures = 0;
    let mut exit = loop {
        // Not `catch_panic`, whose future is larger.
        let answer = AssertUnwindSafe(async { sandbox.wait(&attempt).await }).catch_unwind();
        match answer.await.unwrap_or_else(|_| Err(panicked("wait"))) {
            Ok(exit) => break Box::new(exit),
            Err(error) if error.kind() == ErrorKind::NotFound => break Box::new(Exit::unknown(error.to_string())),
            Err(error) => {
                let container = &*attempt.container;
                tracing::warn!(k8s.pod.uid = %handle.uid, container, %error, "cannot tell whether a container runs");
                if failures >= QUIET_WAIT_FAILURES {
                    let message = format!("cannot tell whether the container runs: {error}");
                    handle.reporter.event(Event::warning(Cause::PROVIDER_FAILED, message).of(container));
                }
            }
        }
        Box::pin(tokio::time::sleep(Backoff::RETRY.next(&mut failures))).await;
    };
    if logs_as_message {
        Box::pin(termination_message::fall_back_to_logs(&handle, &attempt, &mut exit)).await;
    }
    exit
}

pub(super) async fn signal(handle: Arc<PodHandle>, sandbox: Arc<dyn Sandbox>, attempt: AttemptId, signal: Signal) {
    let mut failures = 0;
    while let Err(error) =
        handle.call(Call::of("signal", &attempt.container), || sandbox.signal(&attempt, signal)).await
    {
        // The attempt is lost, which `wait` will report.
        if error.kind() == ErrorKind::NotFound {
            return;
        }
        let message = format!("error killing pod: failed to signal container {}: {error}", attempt.container);
        handle.reporter.event(Event::warning("FailedKillPod", message));
        tokio::time::sleep(Backoff::RETRY.next(&mut failures)).await;
    }
}

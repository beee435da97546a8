//! The rules for a runtime's own calls, which the engine relies on after a crash or a time-out.

use std::sync::Arc;

use outrigger_contract::{
    ContainerReport, ContainerSpec, ContainerState, Exit, PodReport, Result, Runtime, Sandbox, SandboxSpec, Signal,
};

use super::test_pod::CONTAINER;
use super::{CheckRun, TestPod, node, require};
use crate::resolve;

pub(super) async fn check(check_run: &mut CheckRun<'_>, runtime: &dyn Runtime) {
    check_run.run("an_attempt_starts_once", runtime, Some(3), async |pod| starts_once(runtime, pod).await).await;
    check_run.run("destroy_kills_what_runs", runtime, None, async |pod| destroy_kills(runtime, pod).await).await;
}

async fn sandbox(runtime: &dyn Runtime, pod: &TestPod, prior: Option<PodReport>) -> Result<Arc<dyn Sandbox>> {
    let mut spec = SandboxSpec::new(pod.desired.manifest.clone(), "kit".into(), pod.desired.reporter.clone());
    spec.prior = prior.map(Arc::new);
    runtime.sandbox(&spec).await
}

async fn prepare(runtime: &dyn Runtime, pod: &TestPod) -> Result<(Arc<dyn Sandbox>, ContainerSpec)> {
    let recorded = runtime.attempts(pod.uid()).await?;
    require(recorded.is_none_or(|attempts| attempts.is_empty()), "a new pod has no attempts")?;
    let sandbox = sandbox(runtime, pod, None).await?;
    let (manifest, inputs) = (pod.desired.manifest.parse(), &*pod.desired.inputs);
    let name = resolve::find_container(&manifest, CONTAINER).and_then(|container| container.image).unwrap_or_default();
    let request = resolve::image_request(pod.uid(), &manifest, &name, inputs, &*pod.desired.reporter).await;
    let image = match runtime.image(&request).await? {
        Some(image) => image,
        None => runtime.pull(&request).await?,
    };
    let mut spec =
        resolve::container(&manifest, pod.attempt(), image, &sandbox.ips(), None, Some(inputs), None).await?;
    spec.resolv_conf = resolve::resolv_conf(&manifest, &inputs.node()).0;
    Ok((sandbox, spec))
}

/// Checks the runtime's record of attempts, if it keeps one.
async fn require_record(runtime: &dyn Runtime, pod: &TestPod, code: Option<i32>) -> Result<()> {
    let Some(attempts) = runtime.attempts(pod.uid()).await? else { return Ok(()) };
    let recorded = attempts.into_iter().map(|attempt| (attempt.id, attempt.exit.map(|exit| exit.code)));
    require(recorded.eq([(pod.attempt(), code)]), "`attempts` must list the attempt, with its exit once it has ended")
}

async fn starts_once(runtime: &dyn Runtime, pod: &TestPod) -> Result<()> {
    let (first, spec) = prepare(runtime, pod).await?;
    let started = first.start(&spec).await?;
    require(first.start(&spec).await? == started, "a second `start` must return what the first did")?;
    let exit = first.wait(&spec.attempt).await?;
    require(exit.code == 3, "`wait` must return the exit code 3")?;
    let again = sandbox(runtime, pod, None).await?;
    require(again.ips() == first.ips(), "a second `sandbox` must reuse the existing one")?;
    require(again.start(&spec).await? == started, "an attempt that has ended must not start again")?;
    again.signal(&spec.attempt, Signal::Kill).await?;
    require(again.wait(&spec.attempt).await? == exit, "an exit must not change")?;
    again.destroy().await?;
    require_record(runtime, pod, Some(3)).await
}

async fn destroy_kills(runtime: &dyn Runtime, pod: &TestPod) -> Result<()> {
    let (sandbox, spec) = prepare(runtime, pod).await?;
    sandbox.start(&spec).await?;
    require_record(runtime, pod, None).await?;
    sandbox.destroy().await?;
    require(sandbox.wait(&spec.attempt).await?.code == 137, "`destroy` must kill what still runs")?;
    sandbox.destroy().await
}

pub(super) async fn survives_a_restart<R: Runtime>(open: impl Fn() -> Result<R>, pod: &TestPod) -> Result<()> {
    let (mut prior, before) = (PodReport::default(), open()?);
    before.recover(&node()).await?;
    let (first, spec) = prepare(&before, pod).await?;
    let started = first.start(&spec).await?;
    (prior.sandbox_ready, prior.ips) = (true, first.ips());
    prior.containers.push(ContainerReport::new(CONTAINER, ContainerState::Running { since: started.at }));
    drop((first, before));

    let after = open()?;
    after.recover(&node()).await?;
    require_record(&after, pod, None).await?;
    let adopted = sandbox(&after, pod, Some(prior.clone())).await?;
    require(adopted.ips() == prior.ips, "an adopted pod must keep its addresses")?;
    require(adopted.start(&spec).await? == started, "an adopted attempt must not start again")?;
    adopted.signal(&spec.attempt, Signal::Kill).await?;
    let exit = adopted.wait(&spec.attempt).await?;
    require(exit.code == 137 && *exit.reason != *Exit::UNKNOWN, "an adopted container must still run, and take signals")
}

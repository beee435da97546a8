//! The rules for whole pods.

use std::time::Duration;

use futures::TryStreamExt;
use futures::future::join;
use outrigger_contract::{
    ContainerReport, ContainerState, DesiredPod, ErrorKind, LogRecord, LogRequest, Provider, Result, Stop, Streams,
    Timestamp,
};
use tokio::io::AsyncReadExt;

use super::{CheckRun, TestPod, node, optional, require};

pub(super) async fn check(check_run: &mut CheckRun<'_>, provider: &dyn Provider) {
    macro_rules! run {
        ($($check:ident($exit_code:expr),)*) => {$(
            check_run.run(stringify!($check), provider, $exit_code, async |pod| $check(provider, pod).await).await;
        )*};
    }
    run! {
        a_pod_ends_with_its_code_and_for_good(Some(3)),
        a_pod_restarts_by_its_policy(Some(1)),
        a_repeat_or_a_new_label_restarts_nothing(None),
        a_pod_that_arrives_stopped_never_starts(None),
        remove_ends_a_running_pod_and_leaves_nothing(None),
        logs_follow_to_the_end_and_outlive_the_pod(None),
        exec_runs_only_in_a_running_container(None),
        usage_names_the_running_attempt(None),
    }
}

fn runs(container: &ContainerReport) -> bool {
    matches!(container.state, ContainerState::Running { .. })
}

async fn start(provider: &dyn Provider, pod: &TestPod) -> Result<ContainerReport> {
    provider.apply(pod.desired.clone()).await?;
    let container = pod.until(runs).await;
    require(runs(&container), "the container must run until it is stopped").map(|()| container)
}

async fn stop(provider: &dyn Provider, pod: &TestPod, mut desired: DesiredPod) -> Result<ContainerReport> {
    desired.stop = Some(Stop::by(Timestamp::now() + Duration::from_secs(2)));
    provider.apply(desired).await?;
    Ok(pod.finished().await)
}

async fn a_pod_ends_with_its_code_and_for_good(provider: &dyn Provider, pod: &TestPod) -> Result<()> {
    provider.apply(pod.desired.clone()).await?;
    let ended = pod.finished().await;
    let has_code = matches!(&ended.state, ContainerState::Terminated(exit) if exit.code == 3);
    require(has_code && ended.attempt == 0, "the report must hold the exit code 3 of the first attempt")?;
    provider.apply(pod.desired.clone()).await?;
    require(stop(provider, pod, pod.desired.clone()).await? == ended, "a finished pod must not change")
}

async fn a_pod_restarts_by_its_policy(provider: &dyn Provider, pod: &TestPod) -> Result<()> {
    let desired = pod.edited(|pod| pod.spec.get_or_insert_default().restart_policy = Some("OnFailure".into()))?;
    provider.apply(desired.clone()).await?;
    let restarted = pod.until(|container| container.attempt > 0).await;
    require(restarted.last.is_some_and(|exit| exit.code == 1), "a restart must keep the exit before it as `last`")?;
    stop(provider, pod, desired).await.map(drop)
}

async fn a_repeat_or_a_new_label_restarts_nothing(provider: &dyn Provider, pod: &TestPod) -> Result<()> {
    let first = start(provider, pod).await?;
    provider.apply(pod.desired.clone()).await?;
    let labelled =
        pod.edited(|pod| drop(pod.metadata.labels.get_or_insert_default().insert("a".into(), "b".into())))?;
    provider.apply(labelled.clone()).await?;
    let last = stop(provider, pod, labelled).await?;
    let is_same = match (first.state, last.state) {
        (ContainerState::Running { since }, ContainerState::Terminated(exit)) => {
            exit.started_at.is_some_and(|at| at.as_second() == since.as_second())
        }
        _ => false,
    };
    require(is_same && last.attempt == 0, "the attempt that is stopped must be the one that first started")
}

async fn a_pod_that_arrives_stopped_never_starts(provider: &dyn Provider, pod: &TestPod) -> Result<()> {
    let last = stop(provider, pod, pod.desired.clone()).await?;
    require(!matches!(last.state, ContainerState::Terminated(exit) if exit.started_at.is_some()), "nothing may start")
}

async fn remove_ends_a_running_pod_and_leaves_nothing(provider: &dyn Provider, pod: &TestPod) -> Result<()> {
    let is_listed = async || provider.recover(&node()).await.map(|pods| pods.iter().any(|id| id.uid == *pod.uid()));
    start(provider, pod).await?;
    require(is_listed().await?, "`recover` must list a pod that runs")?;
    provider.remove(pod.uid()).await?;
    require(!is_listed().await?, "`recover` must not list a pod that was removed")?;
    match provider.logs(pod.uid(), &pod.attempt(), LogRequest::default()).await {
        Ok(log) => require(log.try_concat().await?.is_empty(), "a removed pod's logs must be gone"),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Unsupported) => Ok(()),
        Err(error) => Err(error),
    }
}

async fn logs_follow_to_the_end_and_outlive_the_pod(provider: &dyn Provider, pod: &TestPod) -> Result<()> {
    let open = async |tail, follow| {
        let mut request = LogRequest::default();
        (request.tail, request.follow) = (tail, follow);
        optional(provider.logs(pod.uid(), &pod.attempt(), request).await)
    };
    let text = |records: Vec<LogRecord>| records.into_iter().flat_map(|record| record.text).collect::<Vec<u8>>();
    start(provider, pod).await?;
    let (mut following, mut followed) = (open(None, true).await?, Vec::new());
    while followed.is_empty() {
        let batch = following.try_next().await?;
        require(batch.is_some(), "a followed log must not end while the container runs")?;
        followed = batch.unwrap_or_default();
    }
    stop(provider, pod, pod.desired.clone()).await?;
    followed.extend(following.try_concat().await?);
    require(
        text(open(None, false).await?.try_concat().await?) == text(followed),
        "the log must stay as it was followed",
    )?;
    for tail in [0, 1] {
        let records = open(Some(tail), false).await?.try_concat().await?;
        require(records.len() as u64 == tail, "`tail` must give that many records")?;
    }
    Ok(())
}

async fn exec_runs_only_in_a_running_container(provider: &dyn Provider, pod: &TestPod) -> Result<()> {
    let (command, attempt) = (["sh", "-c", "echo word"].map(String::from), pod.attempt());
    let exec = || provider.exec(pod.uid(), &attempt, &command, Streams { stdout: true, ..Streams::default() });
    start(provider, pod).await?;
    let process = optional(exec().await)?;
    let (mut stdout, mut output) = (process.stdout.unwrap_or_else(|| Box::new(tokio::io::empty())), String::new());
    let (read, code) = join(stdout.read_to_string(&mut output), process.exit).await;
    require(read? > 0 && output.contains("word") && code? == 0, "exec must give the command's output and code")?;
    stop(provider, pod, pod.desired.clone()).await?;
    require(exec().await.is_err(), "exec must fail once the container has ended")
}

async fn usage_names_the_running_attempt(provider: &dyn Provider, pod: &TestPod) -> Result<()> {
    start(provider, pod).await?;
    // A backend may sample, or leave out a pod that is slow to answer.
    let usage = loop {
        let usage = optional(provider.usage().await)?;
        let mut containers = usage.pods.iter().filter(|one| one.uid == *pod.uid()).flat_map(|one| &one.containers);
        if containers.any(|one| one.attempt == pod.attempt()) {
            break usage;
        }
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    };
    require(
        !usage.node.cpu.is_zero() && usage.node.working_set_bytes > 0,
        "metrics-server drops a node that uses nothing",
    )
}

//! Copies containers' output to standard output.

use std::io::Write;

use futures::TryStreamExt;
use outrigger_contract::{AttemptId, ContainerState, ErrorKind, LogRequest, PodReport, PodUid, Provider, Result};

use super::StopCause;
use super::console::Console;

/// Prints each attempt of the container `name` in order, until the pod has finished.
pub(super) async fn print(provider: &dyn Provider, uid: &PodUid, name: &str, labelled: bool, console: &Console) {
    let mut reports = console.reports();
    for number in 0.. {
        let has_begun = |report: &PodReport| {
            report.containers.iter().filter(|container| *container.name == *name).any(|container| {
                let has_run = !matches!(container.state, ContainerState::Waiting(_)) || container.last.is_some();
                has_run && container.attempt >= number
            })
        };
        if !reports.wait_for(|report| report.finished || has_begun(report)).await.is_ok_and(|last| has_begun(&last)) {
            return;
        }
        let attempt = AttemptId { container: name.into(), number };
        match follow(provider, uid, &attempt, labelled, console).await {
            // An attempt that could not be started has no log.
            Err(error) if error.kind() != ErrorKind::NotFound => {
                console.print_line(&format!("container {name}"), &format!("cannot read its output: {error}"));
            }
            _ => {}
        }
    }
}

async fn follow(
    provider: &dyn Provider,
    uid: &PodUid,
    attempt: &AttemptId,
    labelled: bool,
    console: &Console,
) -> Result<()> {
    let mut request = LogRequest::default();
    request.follow = true;
    let mut batches = provider.logs(uid, attempt, request).await?;
    let label = if labelled { format!("[{}] ", attempt.container) } else { String::new() };
    let mut in_line = false;
    while let Some(batch) = batches.try_next().await? {
        let mut text = Vec::new();
        for record in batch {
            if !in_line {
                text.extend_from_slice(label.as_bytes());
            }
            text.extend_from_slice(&record.text);
            in_line = !record.text.ends_with(b"\n");
        }
        write(text, console).await;
    }
    if labelled && in_line {
        write(b"\n".to_vec(), console).await;
    }
    Ok(())
}

/// Once nobody reads the output, as after `| head`, the pod is stopped.
async fn write(text: Vec<u8>, console: &Console) {
    let written = tokio::task::spawn_blocking(move || {
        let mut stdout = std::io::stdout().lock();
        stdout.write_all(&text).and_then(|()| stdout.flush())
    });
    if !matches!(written.await, Ok(Ok(()))) {
        console.request_stop(StopCause::Interrupted);
    }
}

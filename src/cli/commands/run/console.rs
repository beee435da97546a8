//! Prints on standard error what happens to the pod.

use std::sync::Arc;

use k8s_openapi::api::core::v1::PodSpec;
use outrigger_contract::{ContainerReport, ContainerState, Event, EventKind, PodReport, Reporter};
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::StopCause;
use crate::pods::status::{self, Phase};

/// Lines past this many are dropped while the terminal is stalled: reporting must not block.
const QUEUED_LINES: usize = 1024;

/// The reasons for which a container waits on something that only a change to the file or the machine would bring.
const FATAL_REASONS: [&str; 6] = [
    "CreateContainerConfigError",
    "CreateContainerError",
    "ErrImageNeverPull",
    "ErrImagePull",
    "ImageInspectError",
    "InvalidImageName",
];

pub(super) struct Console {
    spec: PodSpec,
    opened: Instant,
    reports: watch::Sender<PodReport>,
    stop_cause: watch::Sender<Option<StopCause>>,
    lines: Mutex<Option<mpsc::Sender<String>>>,
}

/// Writes the console's lines.
pub(super) struct Printer(Arc<Console>, JoinHandle<()>);

impl Printer {
    pub(super) async fn close(self) {
        self.0.lines.lock().take();
        // The task only writes, and there is nowhere to tell of a failure to do so.
        let _ = self.1.await;
    }
}

impl Console {
    pub(super) fn open(spec: PodSpec) -> (Arc<Self>, Printer) {
        let (sender, mut lines) = mpsc::channel::<String>(QUEUED_LINES);
        let task = tokio::spawn(async move {
            let mut stderr = tokio::io::stderr();
            while let Some(line) = lines.recv().await {
                let _ = stderr.write_all(line.as_bytes()).await.and(stderr.flush().await);
            }
        });
        let (reports, stop_cause) = Default::default();
        let console = Arc::new(Self { spec, opened: Instant::now(), reports, stop_cause, lines: Some(sender).into() });
        console.print_line("pod", Phase::Pending.name());
        (console.clone(), Printer(console, task))
    }

    pub(super) fn print_line(&self, subject: &str, text: &str) {
        let line = format!("{:7.3}s {subject}: {}\n", self.opened.elapsed().as_secs_f64(), text.trim_end());
        self.lines.lock().as_ref().map(|lines| lines.try_send(line));
    }

    pub(super) fn reports(&self) -> watch::Receiver<PodReport> {
        self.reports.subscribe()
    }

    /// Asks for the pod to be stopped. The first cause stands.
    pub(super) fn request_stop(&self, cause: StopCause) {
        self.stop_cause.send_modify(|first| *first = first.take().or(Some(cause)));
    }

    pub(super) async fn stop_requested(&self) {
        // The sender is this console's own, so it outlives the wait.
        let _ = self.stop_cause.subscribe().wait_for(Option::is_some).await;
    }

    pub(super) fn stop_cause(&self) -> Option<StopCause> {
        self.stop_cause.borrow().clone()
    }
}

impl Reporter for Console {
    fn report(&self, report: PodReport) {
        let before = self.reports.send_replace(report.clone());
        for container in &report.containers {
            let was = before.containers.iter().find(|was| was.name == container.name);
            for change in changes(was, container) {
                self.print_line(&format!("container {}", container.name), &change);
            }
            if let ContainerState::Waiting(Some(cause)) = &container.state
                && FATAL_REASONS.contains(&&*cause.reason)
            {
                self.request_stop(StopCause::CannotStart(format!(
                    "container {}: {}: {}",
                    container.name, cause.reason, cause.message
                )));
            }
        }
        if let Some(fault) = report.fault.as_ref().filter(|_| !report.finished) {
            self.request_stop(StopCause::CannotStart(fault.message.to_string()));
        }
        let phase = status::phase(&self.spec, &report);
        if phase != status::phase(&self.spec, &before) {
            self.print_line("pod", phase.name());
        }
    }

    fn event(&self, Event { kind, cause, container, .. }: Event) {
        if &*cause.reason == "FailedMount" {
            self.request_stop(StopCause::CannotStart(cause.message.to_string()));
        }
        // The other Normal events repeat what the reports say.
        if kind == EventKind::Warning || matches!(&*cause.reason, "Pulling" | "Killing") {
            let subject = container.map_or("pod".into(), |name| format!("container {name}"));
            self.print_line(&subject, &format!("{}: {}", cause.reason, cause.message));
        }
    }
}

fn changes(was: Option<&ContainerReport>, is: &ContainerReport) -> Vec<String> {
    let mut changes = Vec::new();
    let ended = |exit: &outrigger_contract::Exit| {
        let message = if exit.message.is_empty() { String::new() } else { format!(": {}", exit.message) };
        format!("{}, exit code {}{message}", exit.reason, exit.code)
    };
    let was_printed = |exit| {
        was.is_some_and(|was| was.last.as_ref() == Some(exit) || was.state == ContainerState::Terminated(exit.clone()))
    };
    changes.extend(is.last.iter().filter(|last| !was_printed(last)).map(|last| ended(last)));
    let has_changed = was.is_none_or(|was| was.state != is.state);
    match &is.state {
        ContainerState::Waiting(Some(cause)) if has_changed => changes.push(cause.reason.to_string()),
        ContainerState::Terminated(exit) if !was_printed(exit) => changes.push(ended(exit)),
        ContainerState::Running { .. } if has_changed => {
            let restart = if is.attempt == 0 { String::new() } else { format!(", restart {}", is.attempt) };
            changes.push(format!("Running{restart}{}", if is.ready { "" } else { ", not ready" }));
        }
        ContainerState::Running { .. } if was.is_some_and(|was| was.ready != is.ready) => {
            changes.push(if is.ready { "Ready" } else { "Not ready" }.into());
        }
        _ => {}
    }
    changes
}

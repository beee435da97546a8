//! Tells on standard error what happens to the pod.

use std::sync::Arc;

use k8s_openapi::api::core::v1::PodSpec;
use outrigger_contract::{ContainerReport, ContainerState, Event, EventKind, PodReport, Reporter};
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::Halt;
use crate::pods::status::{self, Phase};

/// Lines past this many are dropped while the terminal is stalled: reporting must not block.
const QUEUED_LINES: usize = 1024;

/// The reasons for which a container waits on something that only a change to the file or the machine would bring.
const DEAD_ENDS: [&str; 6] = [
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
    halt: watch::Sender<Option<Halt>>,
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
        let (reports, halt) = Default::default();
        let console = Arc::new(Self { spec, opened: Instant::now(), reports, halt, lines: Some(sender).into() });
        console.say("pod", Phase::Pending.name());
        (console.clone(), Printer(console, task))
    }

    pub(super) fn say(&self, subject: &str, text: &str) {
        let line = format!("{:7.3}s {subject}: {}\n", self.opened.elapsed().as_secs_f64(), text.trim_end());
        self.lines.lock().as_ref().map(|lines| lines.try_send(line));
    }

    pub(super) fn reports(&self) -> watch::Receiver<PodReport> {
        self.reports.subscribe()
    }

    /// Asks for the pod to be stopped. The first cause stands.
    pub(super) fn halt(&self, cause: Halt) {
        self.halt.send_modify(|halt| *halt = halt.take().or(Some(cause)));
    }

    pub(super) async fn halted(&self) {
        // The sender is this console's own, so it outlives the wait.
        let _ = self.halt.subscribe().wait_for(Option::is_some).await;
    }

    pub(super) fn halt_cause(&self) -> Option<Halt> {
        self.halt.borrow().clone()
    }
}

impl Reporter for Console {
    fn report(&self, report: PodReport) {
        let before = self.reports.send_replace(report.clone());
        for container in &report.containers {
            let was = before.containers.iter().find(|was| was.name == container.name);
            for change in changes(was, container) {
                self.say(&format!("container {}", container.name), &change);
            }
            if let ContainerState::Waiting(Some(cause)) = &container.state
                && DEAD_ENDS.contains(&&*cause.reason)
            {
                self.halt(Halt::Stuck(format!("container {}: {}: {}", container.name, cause.reason, cause.message)));
            }
        }
        if let Some(fault) = report.fault.as_ref().filter(|_| !report.finished) {
            self.halt(Halt::Stuck(fault.message.to_string()));
        }
        let phase = status::phase(&self.spec, &report);
        if phase != status::phase(&self.spec, &before) {
            self.say("pod", phase.name());
        }
    }

    fn event(&self, Event { kind, cause, container, .. }: Event) {
        if &*cause.reason == "FailedMount" {
            self.halt(Halt::Stuck(cause.message.to_string()));
        }
        // The other Normal events repeat what the reports say.
        if kind == EventKind::Warning || matches!(&*cause.reason, "Pulling" | "Killing") {
            let subject = container.map_or("pod".into(), |name| format!("container {name}"));
            self.say(&subject, &format!("{}: {}", cause.reason, cause.message));
        }
    }
}

fn changes(was: Option<&ContainerReport>, is: &ContainerReport) -> Vec<String> {
    let mut changes = Vec::new();
    let ended = |exit: &outrigger_contract::Exit| {
        let message = if exit.message.is_empty() { String::new() } else { format!(": {}", exit.message) };
        format!("{}, exit code {}{message}", exit.reason, exit.code)
    };
    let was_told = |exit| {
        was.is_some_and(|was| was.last.as_ref() == Some(exit) || was.state == ContainerState::Terminated(exit.clone()))
    };
    changes.extend(is.last.iter().filter(|last| !was_told(last)).map(|last| ended(last)));
    let is_news = was.is_none_or(|was| was.state != is.state);
    match &is.state {
        ContainerState::Waiting(Some(cause)) if is_news => changes.push(cause.reason.to_string()),
        ContainerState::Terminated(exit) if !was_told(exit) => changes.push(ended(exit)),
        ContainerState::Running { .. } if is_news => {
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

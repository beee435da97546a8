//! Pods as the runs of a CI or workflow system: reported to a receiver, ended when they take too long, and cleaned up.

mod limits;
mod options;
mod outbox;
mod receiver;
mod report;

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, Preconditions};
use kube::core::SelectorExt;
use kube::{Api, Client, ResourceExt};
use outrigger_contract::{Cause, Event, PodUid};
use parking_lot::Mutex;
use tokio::sync::watch;
use tracing::Instrument;

pub(crate) use self::options::RunOptions;
use self::outbox::{Mailbox, Outbox};
use self::receiver::Receiver;
use self::report::Report;
use crate::client;
use crate::client::retry::Backoff;
use crate::events::Events;
use crate::pods::{Extension, PodHandle, PodView, sleep_until};
use crate::telemetry::metrics::Metrics;
use crate::telemetry::{self, pod_span};

pub(crate) struct Runs {
    options: RunOptions,
    client: Client,
    outbox: Option<Arc<Outbox>>,
    followed: Mutex<HashSet<PodUid>>,
}

/// Finds what [`Runs::open`] would find wrong with the flags, and writes nothing.
pub(crate) async fn check(options: &RunOptions) -> anyhow::Result<()> {
    let Some(url) = &options.report_url else { return Ok(()) };
    Receiver::new(url, options).await.map(drop)
}

impl Runs {
    pub(crate) async fn open(
        options: &RunOptions,
        client: &Client,
        root_dir: &Path,
        node: &str,
        events: &Arc<Events>,
        metrics: &Arc<Metrics>,
    ) -> anyhow::Result<Self> {
        let outbox = match &options.report_url {
            Some(url) => {
                Some(Outbox::open(root_dir.join("reports"), Receiver::new(url, options).await?, node, events, metrics)?)
            }
            None => None,
        };
        Ok(Self { options: options.clone(), client: client.clone(), outbox, followed: Mutex::default() })
    }

    fn selects(&self, pod: &Pod) -> bool {
        self.options.report_selector.as_ref().is_none_or(|selector| selector.matches(pod.labels()))
    }

    /// The shorter of the pod's own limit and the node's.
    fn lifetime(&self, pod: &Pod) -> Option<Duration> {
        let own = pod.annotations().get(limits::ANNOTATION).and_then(|text| limits::timeout(text).ok());
        let cap = self.options.max_pod_lifetime.filter(|cap| !cap.is_zero() && (own.is_some() || self.selects(pod)));
        own.into_iter().chain(cap).min()
    }
}

impl Extension for Runs {
    fn observe(self: Arc<Self>, handle: &PodHandle, pod: &Pod) {
        if let Some(Err(message)) = pod.annotations().get(limits::ANNOTATION).map(|text| limits::timeout(text)) {
            handle.event(Event::warning("InvalidAnnotation", message));
        }
        let uid = &handle.id().uid;
        let mailbox = self.outbox.as_ref().and_then(|outbox| outbox.inherit(uid));
        let is_run = (self.outbox.is_some() || self.options.cleanup_after.is_some()) && self.selects(pod);
        if (is_run || mailbox.is_some() || self.lifetime(pod).is_some()) && self.followed.lock().insert(uid.clone()) {
            let mut run = Run { runs: self, handle: handle.clone(), changes: handle.changes(), mailbox };
            // A short pod may have ended before the task first looks.
            let (first, ..) = run.look();
            tokio::spawn(run.follow(first));
        }
    }

    fn listed(self: Arc<Self>) {
        if let Some(outbox) = &self.outbox {
            tokio::spawn(outbox.clone().close_vanished());
        }
    }
}

/// One pod that the node follows to its end.
struct Run {
    runs: Arc<Runs>,
    handle: PodHandle,
    changes: watch::Receiver<()>,
    /// Once a pod is reported on, it is to the end, whatever becomes of its labels.
    mailbox: Option<Arc<Mailbox>>,
}

impl Run {
    async fn follow(mut self, first: Option<Box<Report>>) {
        self.post(first).await;
        loop {
            let (report, deadline, is_over) = self.look();
            self.post(report).await;
            if is_over {
                break;
            }
            tokio::select! {
                _ = self.changes.changed() => {}
                () = sleep_until(deadline) => {}
            }
        }
        self.handle.steer(|steering| steering.hold_end = false);
        let (handle, mut changes) = (self.handle.clone(), self.changes.clone());
        tokio::select! {
            () = until(&handle, &mut changes, |view| view.is_deleted) => {}
            () = Box::pin(self.clean_up()) => {}
        }
        until(&handle, &mut changes, |view| view.is_cleared).await;
        if let Some(mailbox) = &self.mailbox {
            mailbox.close().await;
        }
        self.runs.followed.lock().remove(&self.handle.id().uid);
    }

    async fn post(&self, report: Option<Box<Report>>) {
        if let Some(mailbox) = &self.mailbox {
            mailbox.add(|_| report.map(|report| *report)).await;
        }
    }

    /// Enforces the limits. Returns what to report, when time is up, and whether the pod has ended.
    fn look(&mut self) -> (Option<Box<Report>>, Option<Timestamp>, bool) {
        let (view, now) = (self.handle.view(), Timestamp::now());
        // A pod that only finalizers keep has had all its reports from an earlier process.
        if self.mailbox.is_none() && self.runs.selects(&view.pod) && !view.is_cleared {
            self.mailbox = self.runs.outbox.as_ref().map(|outbox| outbox.mailbox(&self.handle.id().uid));
        }
        let report = self.mailbox.as_ref().map(|_| {
            // Once the cluster knows of the end the pod may go at any moment, so its report is stored first.
            self.handle.steer(|steering| steering.hold_end = true);
            Box::new(Report::of(self.handle.id(), &view, self.handle.trace().traceparent(), now))
        });
        let deadline = (!view.report.finished && view.stop_by.is_none()).then(|| self.enforce(&view, now)).flatten();
        (report, deadline, view.report.finished)
    }

    fn enforce(&self, view: &PodView, now: Timestamp) -> Option<Timestamp> {
        let lifetime = self.runs.lifetime(&view.pod).and_then(|lifetime| SignedDuration::try_from(lifetime).ok());
        let limit = lifetime.and_then(|lifetime| Some((lifetime, view.start_time.checked_add(lifetime).ok()?)));
        let (cause, at) = match limit {
            Some((lifetime, deadline)) if deadline <= now => {
                (Cause::new(report::TIMED_OUT, format!("The pod ran longer than its limit of {lifetime:#}")), deadline)
            }
            _ => {
                let debuggers = view.pod.spec.iter().flat_map(|spec| spec.ephemeral_containers.iter().flatten());
                let required = |name: &str| debuggers.clone().all(|debugger| debugger.name != name);
                let hopeless = limits::hopeless_image(&view.report, required, self.runs.options.report_pull_tries);
                let Some(cause) = hopeless.filter(|_| self.mailbox.is_some()) else { return limit.map(|(_, at)| at) };
                (cause, Timestamp::MIN)
            }
        };
        telemetry::fail(&self.handle.step(pod_span!("run.end")), &cause.message);
        self.handle.event(Event::warning(&cause.reason, cause.message.clone()));
        self.handle.steer(|steering| steering.verdict = Some((cause, at)));
        None
    }

    /// Deletes the finished pod when its time has come, if it is to be.
    async fn clean_up(&mut self) {
        let Some(delay) = self.runs.options.cleanup_after else { return };
        until(&self.handle, &mut self.changes, |view| self.runs.selects(&view.pod)).await;
        let ended = report::end_time(&self.handle.view()).unwrap_or_else(Timestamp::now);
        sleep_until(ended.checked_add(delay).ok()).await;
        if let Some(mailbox) = &self.mailbox {
            mailbox.drained().await;
        }
        until(&self.handle, &mut self.changes, |view| !view.is_tracked && view.is_end_published).await;

        let pod = self.handle.id();
        let api = Api::<Pod>::namespaced(self.runs.client.clone(), &pod.namespace);
        let this_pod = DeleteParams::default()
            .preconditions(Preconditions { uid: Some(pod.uid.to_string()), resource_version: None });
        self.handle.event(Event::normal("CleanedUp", "Deleting the finished pod"));
        let mut backoff = Backoff::backend();
        loop {
            let step = self.handle.step(pod_span!("run.cleanup"));
            match client::in_time(api.delete(&pod.name, &this_pod)).instrument(step.clone()).await {
                Err(error) if !matches!(client::code(&error), Some(404 | 409)) => {
                    telemetry::fail(&step, &client::explain(&error))
                }
                _ => return,
            }
            drop(step);
            backoff.pause().await;
        }
    }
}

async fn until(handle: &PodHandle, changes: &mut watch::Receiver<()>, holds: impl Fn(&PodView) -> bool) {
    while !holds(&handle.view()) && changes.changed().await.is_ok() {}
}

//! One run from its start to its deletion: its reports, its time limit and its clean-up.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{DeleteParams, Preconditions};
use outrigger_contract::Event;
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::Instrument;

use super::limits::TimeLimit;
use super::outbox::PodReports;
use super::report::{self, Report};
use super::{RunTracker, limits};
use crate::client;
use crate::client::retry::Backoff;
use crate::pods::{Now, PodHandle, PodView, later, sleep_until};
use crate::telemetry::{self, pod_span};

pub(super) struct TrackedRun {
    tracker: Arc<RunTracker>,
    handle: PodHandle,
    changes: watch::Receiver<()>,
    /// The pod's `startTime`.
    started: Instant,
    /// Once set, the pod is reported on until it is gone, even if its labels change.
    reports: Option<Arc<PodReports>>,
}

impl TrackedRun {
    pub(super) fn spawn(tracker: Arc<RunTracker>, handle: &PodHandle, reports: Option<Arc<PodReports>>) {
        // A start in the future means that this machine's clock is behind.
        let now = Now::read();
        let started = now.instant_of(handle.start_time()).min(now.instant);
        let mut run = Self { tracker, handle: handle.clone(), changes: handle.changes(), started, reports };
        // The first report is made here, since a short pod may have ended before the task first runs.
        let (first, ..) = run.evaluate();
        tokio::spawn(run.track(first));
    }

    async fn track(mut self, first: Option<Box<Report>>) {
        self.store(first).await;
        loop {
            let (report, deadline, is_over) = self.evaluate();
            self.store(report).await;
            if is_over {
                break;
            }
            tokio::select! {
                _ = self.changes.changed() => {}
                () = sleep_until(deadline) => {}
            }
        }
        self.handle.set_overrides(|overrides| overrides.hold_final_status = false);
        let (handle, mut changes) = (self.handle.clone(), self.changes.clone());
        tokio::select! {
            () = wait_until(&handle, &mut changes, |view| view.is_deleted) => {}
            () = Box::pin(self.clean_up()) => {}
        }
        wait_until(&handle, &mut changes, |view| view.is_torn_down).await;
        if let Some(reports) = &self.reports {
            reports.close().await;
        }
        self.tracker.tracked.lock().remove(&self.handle.id().uid);
    }

    async fn store(&self, report: Option<Box<Report>>) {
        if let Some(reports) = &self.reports {
            reports.add(|_| report.map(|report| *report)).await;
        }
    }

    /// Enforces the limits. Returns what to report, when time is up, and whether the pod has ended.
    fn evaluate(&mut self) -> (Option<Box<Report>>, Option<Instant>, bool) {
        let (view, now) = (self.handle.view(), Now::read());
        // A pod that only finalizers keep has had all its reports from an earlier process.
        if self.reports.is_none() && self.tracker.selects(&view.pod) && !view.is_torn_down {
            self.reports = self.tracker.outbox.as_ref().map(|outbox| outbox.create(&self.handle.id().uid));
        }
        let report = self.reports.as_ref().map(|_| {
            // Once the cluster knows of the end the pod may go at any moment, so its report is stored first.
            self.handle.set_overrides(|overrides| overrides.hold_final_status = true);
            Box::new(Report::of(self.handle.id(), &view, self.handle.trace().traceparent(), now.wall))
        });
        let deadline = (!view.report.finished && view.stop_by.is_none()).then(|| self.enforce(&view, now)).flatten();
        (report, deadline, view.report.finished)
    }

    fn enforce(&self, view: &PodView, now: Now) -> Option<Instant> {
        let limit = self.tracker.lifetime(&view.pod).map(|lifetime| TimeLimit { started: self.started, lifetime });
        let (cause, at) = match limit.and_then(|limit| limit.failure(now)) {
            Some(failure) => failure,
            None => {
                let ephemeral = view.pod.spec.iter().flat_map(|spec| spec.ephemeral_containers.iter().flatten());
                let required = |name: &str| ephemeral.clone().all(|container| container.name != name);
                let failure =
                    limits::permanent_image_failure(&view.report, required, self.tracker.options.report_pull_tries);
                let Some(cause) = failure.filter(|_| self.reports.is_some()) else {
                    return limit.map(TimeLimit::deadline);
                };
                (cause, Timestamp::MIN)
            }
        };
        telemetry::fail(&self.handle.start_span(pod_span!("run.end")), &cause.message);
        self.handle.event(Event::warning(&cause.reason, cause.message.clone()));
        self.handle.set_overrides(|overrides| overrides.fail = Some((cause, at)));
        None
    }

    /// Deletes the finished pod after `--cleanup-after`, if that is set.
    async fn clean_up(&mut self) {
        let Some(delay) = self.tracker.options.cleanup_after else { return };
        wait_until(&self.handle, &mut self.changes, |view| self.tracker.selects(&view.pod)).await;
        let now = Now::read();
        let ended = report::end_time(&self.handle.view()).map_or(now.instant, |ended| now.instant_of(ended));
        tokio::time::sleep_until(later(ended, delay)).await;
        if let Some(reports) = &self.reports {
            reports.drained().await;
        }
        wait_until(&self.handle, &mut self.changes, |view| !view.has_job_finalizer && view.is_final_status_written)
            .await;

        let pod = self.handle.id();
        let api = Api::<Pod>::namespaced(self.tracker.client.clone(), &pod.namespace);
        let this_pod = DeleteParams::default()
            .preconditions(Preconditions { uid: Some(pod.uid.to_string()), resource_version: None });
        self.handle.event(Event::normal("CleanedUp", "Deleting the finished pod"));
        let mut backoff = Backoff::backend();
        loop {
            let step = self.handle.start_span(pod_span!("run.cleanup"));
            match client::with_deadline(api.delete(&pod.name, &this_pod)).instrument(step.clone()).await {
                Err(error) if !matches!(client::status_code(&error), Some(404 | 409)) => {
                    telemetry::fail(&step, &client::explain(&error))
                }
                _ => return,
            }
            drop(step);
            backoff.pause().await;
        }
    }
}

async fn wait_until(handle: &PodHandle, changes: &mut watch::Receiver<()>, holds: impl Fn(&PodView) -> bool) {
    while !holds(&handle.view()) && changes.changed().await.is_ok() {}
}

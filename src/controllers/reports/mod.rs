//! Pods as the runs of a CI or workflow system: reported to a receiver, ended when they take too long, and cleaned up.

mod limits;
mod options;
mod outbox;
mod poster;
mod report;
mod tracked_run;
mod webhook;

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::core::SelectorExt;
use kube::{Client, ResourceExt};
use outrigger_contract::{Event, PodUid};
use parking_lot::Mutex;

pub(crate) use self::options::ReportOptions;
use self::outbox::Outbox;
use self::poster::Poster;
use self::tracked_run::TrackedRun;
use self::webhook::Receiver;
use crate::events::Events;
use crate::pods::{Extension, PodHandle};
use crate::telemetry::metrics::Metrics;

/// Starts a [`TrackedRun`] for each pod that is to be reported on, limited in time or cleaned up.
pub(crate) struct RunTracker {
    options: ReportOptions,
    client: Client,
    outbox: Option<Arc<Outbox>>,
    tracked: Mutex<HashSet<PodUid>>,
}

/// Finds what [`RunTracker::open`] would find wrong with the flags, and writes nothing.
pub(crate) async fn check(options: &ReportOptions) -> anyhow::Result<()> {
    let Some(url) = &options.report_url else { return Ok(()) };
    Receiver::new(url, options).await.map(drop)
}

impl RunTracker {
    pub(crate) async fn open(
        options: &ReportOptions,
        client: &Client,
        root_dir: &Path,
        node: &str,
        events: &Arc<Events>,
        metrics: &Arc<Metrics>,
    ) -> anyhow::Result<Self> {
        let outbox = match &options.report_url {
            Some(url) => {
                let poster = Poster::new(Receiver::new(url, options).await?, node, events.clone(), metrics.clone());
                Some(Outbox::open(root_dir.join("reports"), Arc::new(poster), metrics).await?)
            }
            None => None,
        };
        Ok(Self { options: options.clone(), client: client.clone(), outbox, tracked: Mutex::default() })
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

impl Extension for RunTracker {
    fn observe(self: Arc<Self>, handle: &PodHandle, pod: &Pod) {
        if let Some(Err(message)) = pod.annotations().get(limits::ANNOTATION).map(|text| limits::timeout(text)) {
            handle.event(Event::warning("InvalidAnnotation", message));
        }
        let uid = &handle.id().uid;
        let reports = self.outbox.as_ref().and_then(|outbox| outbox.take_recovered(uid));
        let is_run = (self.outbox.is_some() || self.options.cleanup_after.is_some()) && self.selects(pod);
        if (is_run || reports.is_some() || self.lifetime(pod).is_some()) && self.tracked.lock().insert(uid.clone()) {
            TrackedRun::spawn(self, handle, reports);
        }
    }

    fn on_synced(self: Arc<Self>) {
        if let Some(outbox) = &self.outbox {
            tokio::spawn(outbox.clone().close_vanished());
        }
    }
}

//! One pod's task: it creates the remote pod once, keeps it current, stops it when that is due, and reports on it.

mod create;
mod stop;
mod update;

use std::collections::HashMap;
use std::convert::Infallible;
use std::future::pending;
use std::net::{IpAddr, Ipv4Addr};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use futures::FutureExt;
use outrigger_contract::{
    Cause, ContainerReport, ContainerState, DesiredPod, Error, Event, Inputs, PodRef, PodReport, Reporter, Result,
};
use outrigger_tunnel::{Dial, Ports};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::field::Empty;
use tracing::{Instrument, Span, info_span};

use crate::backend::Shared;
use crate::cluster::{Failure, backoff};
use crate::copies::CopyName;
use crate::names::{self, Owner};
use crate::port_forward::PodPorts;
use crate::remote_pod::cut_short;
use crate::translate;
use crate::watch::Observed;

/// How long the watch may take to show a pod before the node asks for it, and how often it then asks.
const WATCH_LAG: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

pub(crate) struct PodTask {
    shared: Arc<Shared>,
    owner: Owner,
    pub(crate) id: PodRef,
    pub(crate) namespace: String,
    name: String,
    pub(crate) desired: watch::Sender<DesiredPod>,
    observed: Observed,
    inputs: Arc<dyn Inputs>,
    pub(crate) reporter: Arc<dyn Reporter>,
    /// The last report of an earlier process.
    prior: Option<Arc<PodReport>>,
    /// Once it is set, the pod is never created again.
    has_existed: AtomicBool,
    has_reported_end: AtomicBool,
    /// Writes that have had no answer, and so may still take effect.
    unanswered: AtomicU32,
    /// The fingerprint of each copy, as this process wrote it.
    written: Mutex<HashMap<CopyName, u64>>,
    at_home: watch::Sender<AtHome>,
}

/// What the report has beside the remote pod's status.
#[derive(Default)]
struct AtHome {
    /// The pod's address in home's network.
    address: Option<Ipv4Addr>,
    /// The ephemeral containers that could not be added.
    refused: Vec<(String, Cause)>,
}

fn shows_remote_pod(report: &PodReport) -> bool {
    let has_begun = |it: &ContainerReport| it.last.is_some() || !matches!(it.state, ContainerState::Waiting(_));
    report.location.is_some() || report.sandbox_ready || report.containers.iter().any(has_begun)
}

impl PodTask {
    pub(crate) fn new(shared: Arc<Shared>, owner: Owner, namespace: String, mut desired: DesiredPod) -> Self {
        let (id, prior) = (desired.manifest.id().clone(), desired.prior.take());
        let observed = shared.pods.observe(&id.uid);
        let has_existed = observed.borrow().is_some() || prior.as_deref().is_some_and(shows_remote_pod);
        let address = prior.iter().flat_map(|prior| &prior.ips).find_map(|ip| match ip {
            IpAddr::V4(address) => Some(*address),
            IpAddr::V6(_) => None,
        });
        Self {
            name: names::pod(&id.uid),
            inputs: desired.inputs.clone(),
            reporter: desired.reporter.clone(),
            desired: watch::Sender::new(desired),
            has_existed: has_existed.into(),
            has_reported_end: false.into(),
            unanswered: AtomicU32::new(0),
            written: Mutex::default(),
            at_home: watch::Sender::new(AtHome { address, refused: Vec::new() }),
            shared,
            owner,
            id,
            namespace,
            observed,
            prior,
        }
    }

    pub(crate) async fn run(self: Arc<Self>) {
        let report = loop {
            match AssertUnwindSafe(self.run_to_end()).catch_unwind().await {
                Ok(report) => break report,
                Err(_) => self.warn(&Error::retry("the backend panicked; see the node's log")),
            }
            sleep(WATCH_LAG).await;
        };
        self.reporter.report(report);
        self.has_reported_end.store(true, Ordering::Relaxed);
        self.shared.quota_freed.notify_one();
    }

    pub(crate) fn has_existed(&self) -> bool {
        self.has_existed.load(Ordering::Relaxed)
    }

    /// For a pod that the node has given up waiting for, as in an outage, and that may have ended meanwhile.
    pub(crate) async fn report_missed_end(&self) -> Result<()> {
        if self.has_existed() && !self.has_reported_end.load(Ordering::Relaxed) {
            self.shared.pods.refresh(&self.shared.cluster, &self.namespace, &self.id.uid).await?;
            let ended = self.shared.pods.get(&self.id.uid).filter(|pod| pod.has_ended());
            ended.inspect(|pod| self.reporter.report(pod.report(self.stop_cause(), false)));
        }
        Ok(())
    }

    /// Returns the last report.
    async fn run_to_end(&self) -> PodReport {
        let is_new = !self.has_existed();
        if is_new && let Err(report) = Box::pin(self.create_unless_stopped()).await {
            return *report;
        }
        tokio::select! {
            report = self.follow_status(is_new) => report,
            never = self.keep_current(is_new) => match never {},
            never = self.stop_when_due() => match never {},
            never = self.join_network() => match never {},
        }
    }

    /// Whether there were any. Call it once the task has ended.
    pub(crate) fn take_unanswered_writes(&self) -> bool {
        self.unanswered.swap(0, Ordering::Relaxed) > 0
    }

    /// A request that had no answer may have created the pod, and so may one of an earlier process.
    async fn was_created_unseen(&self) -> bool {
        let is_seen = self.observed.borrow().is_some();
        is_seen || (self.unanswered.load(Ordering::Relaxed) > 0 && self.exists().await)
    }

    /// For a request that creates something.
    async fn counting_unanswered<T>(&self, write: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        self.unanswered.fetch_add(1, Ordering::Relaxed);
        let outcome = write.await;
        if outcome.as_ref().err().is_none_or(|failure| failure.refusal.is_some()) {
            self.unanswered.fetch_sub(1, Ordering::Relaxed);
        }
        outcome
    }

    fn cause(&self, error: &Error) -> Cause {
        Cause::new(error.reason().unwrap_or(Cause::PROVIDER_FAILED), names::at_home(&error.to_string(), &self.id))
    }

    fn warn(&self, error: &Error) {
        let Cause { reason, message } = self.cause(error);
        self.reporter.event(Event::warning(&reason, message));
    }

    async fn traced<T>(&self, span: Span, step: impl Future<Output = Result<T>>) -> Result<T> {
        let span = self.reporter.trace(span);
        let outcome = step.instrument(span.clone()).await;
        outcome.inspect_err(|error| {
            span.record("otel.status_description", error.to_string());
        })
    }

    /// Repeats a step until it succeeds. Each new failure is an event.
    async fn retrying<T, F: Future<Output = Result<T>>>(&self, step: impl Fn() -> F) -> T {
        let (mut pauses, mut last) = (backoff(LONGEST_PAUSE), None);
        loop {
            match Box::pin(step()).await {
                Ok(value) => return value,
                Err(error) if last.as_ref() != Some(&error) => self.warn(last.insert(error)),
                Err(_) => {}
            }
            sleep(pauses.next().unwrap_or_default()).await;
        }
    }

    async fn exists(&self) -> bool {
        self.retrying(|| self.shared.pods.refresh(&self.shared.cluster, &self.namespace, &self.id.uid)).await
    }

    /// Reports each change, and returns the last.
    async fn follow_status(&self, is_new: bool) -> PodReport {
        let (mut observed, mut at_home) = (self.observed.clone(), self.at_home.subscribe());
        let mut waiting = None;
        if is_new {
            waiting = Some(self.reporter.trace(info_span!("remote.wait", otel.status_description = Empty)));
            let _ = timeout(WATCH_LAG, observed.wait_for(Option::is_some)).await.map(drop);
        }
        loop {
            let is_current = observed.borrow().as_ref().is_some_and(|pod| !pod.is_missing && pod.is_watched);
            let is_gone = !is_current && !self.exists().await;
            let seen = observed.borrow_and_update().clone();
            let Some(pod) = seen else {
                return cut_short(self.prior.as_deref().cloned().unwrap_or_default(), self.stop_cause(), None);
            };
            let mut report = pod.report(self.stop_cause(), is_gone);
            self.add_from_home(&mut report, &at_home.borrow_and_update());
            if report.finished {
                return report;
            }
            waiting.take_if(|_| report.containers.iter().any(|it| !matches!(it.state, ContainerState::Waiting(_))));
            self.reporter.report(report);
            tokio::select! {
                _ = observed.changed() => {}
                _ = at_home.changed() => {}
                () = sleep(WATCH_LAG), if pod.is_missing || !pod.is_watched => {}
            }
        }
    }

    fn add_from_home(&self, report: &mut PodReport, at_home: &AtHome) {
        if self.shared.network.is_some() {
            report.ips = at_home.address.map(IpAddr::V4).into_iter().collect();
            report.containers.iter_mut().for_each(|container| container.ready &= at_home.address.is_some());
        }
        // The node would show its own address for a sandbox that has none.
        report.sandbox_ready &= !report.ips.is_empty();
        for (name, cause) in &at_home.refused {
            report.containers.push(ContainerReport::new(name.as_str(), ContainerState::Waiting(Some(cause.clone()))));
        }
    }

    /// With a gateway, gives the pod an address at home, and passes on the calls to its declared TCP ports.
    async fn join_network(&self) -> Infallible {
        let Some(network) = &self.shared.network else { return pending().await };
        let (uid, current) = (&self.id.uid, self.at_home.borrow().address);
        let address = self.retrying(|| network.address(uid, current)).await;
        let (client, namespace) = (self.shared.cluster.client.clone(), self.namespace.clone());
        let pod: Arc<dyn Dial> = Arc::new(PodPorts { client, namespace, name: self.name.clone() });
        network.attach(uid, Arc::downgrade(&pod));
        let mut ports = Ports::default();
        if let Some(spec) = &self.desired.borrow().manifest.parse().spec {
            let declared = translate::containers(spec).flat_map(|container| container.ports.iter().flatten());
            let tcp = declared.filter(|port| port.protocol.as_deref().is_none_or(|protocol| protocol == "TCP"));
            ports.tcp = tcp.filter_map(|port| port.container_port.try_into().ok()).collect();
        }
        network.publish(uid, ports.limited()).await;
        self.at_home.send_modify(|at_home| at_home.address = Some(address));
        pending().await
    }
}

//! When and how the remote pod is stopped.

use std::convert::Infallible;
use std::time::Duration;

use kube::api::{DeleteParams, Preconditions};
use outrigger_contract::{Cause, Stop, Timestamp};
use serde_json::json;
use tokio::time::{sleep, timeout};
use tracing::field::Empty;
use tracing::info_span;

use super::PodTask;
use crate::cluster::unless_absent;
use crate::remote_pod::{DEADLINE_EXCEEDED, StopCause, UNSCHEDULABLE};

/// How long after the grace period the remote kubelet may report the end, before the pod is deleted.
const KUBELET_LAG: Duration = Duration::from_secs(10);
const RECHECK_PERIOD: Duration = Duration::from_secs(5);
const DEFAULT_GRACE_SECONDS: i64 = 30;

fn after(start: Timestamp, seconds: i64) -> Timestamp {
    start.checked_add(Duration::from_secs(seconds.unsigned_abs())).unwrap_or(Timestamp::MAX)
}

fn time_until(at: Timestamp) -> Duration {
    at.duration_since(Timestamp::now()).try_into().unwrap_or_default()
}

impl PodTask {
    /// The first time at which the pod is out of time, as things stand.
    fn time_limit(&self) -> Option<(Timestamp, Cause)> {
        let (pod, start) = {
            let desired = self.desired.borrow();
            (desired.manifest.parse(), desired.start_time)
        };
        let active = pod.spec.as_ref().and_then(|spec| spec.active_deadline_seconds).map(|seconds| {
            let message = "Pod was active on the node longer than the specified deadline";
            (after(start, seconds), Cause::new(DEADLINE_EXCEEDED, message))
        });
        let is_scheduled = self.observed.borrow().as_ref().is_some_and(|pod| pod.is_scheduled);
        let pending = self.shared.cluster.settings.pending_timeout_seconds.filter(|_| !is_scheduled).map(|seconds| {
            let message = format!("the remote cluster has not scheduled the pod within {seconds} s");
            (after(start, seconds.into()), Cause::new(UNSCHEDULABLE, message))
        });
        active.into_iter().chain(pending).min_by_key(|(at, _)| *at)
    }

    pub(super) fn stop_cause(&self) -> Option<StopCause> {
        if self.desired.borrow().stop.is_some() {
            return Some(StopCause::Requested);
        }
        self.time_limit().filter(|(at, _)| *at <= Timestamp::now()).map(|(_, cause)| StopCause::Limit(cause))
    }

    pub(super) async fn until_stop_is_due(&self) -> StopCause {
        let mut desired = self.desired.subscribe();
        loop {
            if let Some(cause) = self.stop_cause() {
                return cause;
            }
            let limit = self.time_limit().map_or(Duration::MAX, |(at, _)| time_until(at));
            let _ = timeout(limit, desired.changed()).await;
        }
    }

    pub(super) async fn stop_when_due(&self) -> Infallible {
        // Whether it is scheduled must be known.
        let _ = self.observed.clone().wait_for(Option::is_some).await.map(drop);
        while matches!(self.until_stop_is_due().await, StopCause::Limit(cause) if &*cause.reason == UNSCHEDULABLE) {
            // The watch shows what has come of it.
            let _ = self.delete_unless_scheduled().await;
            sleep(RECHECK_PERIOD).await;
        }
        let mut desired = self.desired.subscribe();
        let mut requested = desired.borrow().stop.clone();
        let pod = desired.borrow().manifest.parse();
        let grace =
            pod.spec.as_ref().and_then(|it| it.termination_grace_period_seconds).unwrap_or(DEFAULT_GRACE_SECONDS);
        drop(pod);
        let Stop { mut deadline, is_deletion, .. } =
            requested.clone().unwrap_or(Stop::by(after(Timestamp::now(), grace)));

        // A deleted pod loses its logs. One that passes its deadline keeps them, and gets the grace period of its spec.
        let is_scheduled = self.observed.borrow().as_ref().is_some_and(|pod| pod.is_scheduled);
        if !is_deletion && is_scheduled && after(deadline, 1) >= after(Timestamp::now(), grace) {
            let expire = async {
                if self.patch(json!({"spec": {"activeDeadlineSeconds": 1}})).await.is_ok() {
                    sleep(time_until(deadline).saturating_add(KUBELET_LAG)).await;
                }
            };
            let is_sooner = |stop: &Stop| requested.is_none() || stop.deadline < deadline;
            tokio::select! {
                () = expire => {}
                _ = async { desired.wait_for(|it| it.stop.as_ref().is_some_and(is_sooner)).await.map(drop) } => {}
            }
        }
        loop {
            requested = desired.borrow().stop.clone();
            deadline = requested.as_ref().map_or(deadline, |stop| stop.deadline.min(deadline));
            self.retrying(|| {
                self.traced(info_span!("remote.stop", otel.status_description = Empty), self.delete(deadline))
            })
            .await;
            // The node's clock and the wall clock drift, so the same deadline may come back a little changed.
            let is_sooner = |stop: &Stop| after(stop.deadline, 1) < deadline;
            let _ = desired.wait_for(|it| it.stop.as_ref().is_some_and(is_sooner)).await.map(drop);
        }
    }

    /// It may have been scheduled while the watch was down.
    async fn delete_unless_scheduled(&self) -> Option<()> {
        let (cluster, pod) =
            (&self.shared.cluster, self.shared.pods.get(&self.id.uid).filter(|pod| !pod.is_scheduled)?);
        let unchanged = Preconditions { resource_version: Some(pod.version.to_string()), uid: None };
        let (api, options) = (cluster.pods(&self.namespace), DeleteParams::default().preconditions(unchanged));
        cluster.call("delete the pod", api.delete(&self.name, &options)).await.ok().map(drop)
    }

    async fn delete(&self, deadline: Timestamp) -> outrigger_contract::Result<()> {
        let seconds = time_until(deadline).as_secs().saturating_add(1).try_into().unwrap_or(u32::MAX);
        let (cluster, options) = (&self.shared.cluster, DeleteParams::default().grace_period(seconds));
        unless_absent(cluster.call("stop the pod", cluster.pods(&self.namespace).delete(&self.name, &options)).await)?;
        Ok(())
    }
}

//! `--leader-elect`: which of several replicas serves the node.
//!
//! The record is an annotation on the node's own Lease, since a node's identity may write no other. Each replica counts
//! on its own clock how long that has not changed.

use std::os::unix::process::CommandExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Api, Client, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::kill_timer::{KillTimer, now};
use super::{StartupRetry, host_name};
use crate::client;

const ANNOTATION: &str = "outrigger/leader.v1";
const PERIOD: Duration = Duration::from_secs(2);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// From the start of a leader's last renewal. A Node is NotReady 30 s after its last heartbeat was due, at the soonest.
const STEP_DOWN_AFTER: Duration = Duration::from_secs(15);
const TAKE_OVER_AFTER: Duration = Duration::from_secs(20);
/// The same after a leader has said that it ends, for which it may flush its spans for 3 s.
const TAKE_OVER_AFTER_RELEASE: Duration = Duration::from_secs(6);
/// The same while no record has been seen. A leader whose Lease has just been deleted writes it again.
const FIRST_WAIT: Duration = Duration::from_secs(3);
/// How long before another may take over a leader is killed.
const MARGIN: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Record {
    holder: String,
    renewals: u64,
    is_released: bool,
}

impl Record {
    /// One that cannot be read counts as another's.
    fn of(lease: Option<&Lease>) -> Option<Self> {
        Some(serde_json::from_str(lease?.annotations().get(ANNOTATION)?).unwrap_or_default())
    }
}

/// What a standby has seen, and since when.
#[derive(Default)]
struct Observation {
    last: Option<(Option<Record>, Duration)>,
    has_seen_leader: bool,
}

impl Observation {
    /// Whether no leader can still be at work.
    fn is_vacant(&mut self, record: Option<Record>, now: Duration) -> bool {
        self.has_seen_leader |= record.is_some();
        let wait = match &record {
            Some(record) if record.is_released => TAKE_OVER_AFTER_RELEASE,
            _ if self.has_seen_leader => TAKE_OVER_AFTER,
            _ => FIRST_WAIT,
        };
        let since = self.last.take().filter(|(seen, _)| *seen == record).map_or(now, |(_, since)| since);
        self.last = Some((record, since));
        now - since >= wait
    }
}

#[derive(Clone)]
struct Candidate {
    api: Api<Lease>,
    node: String,
    record: Record,
    timer: Arc<KillTimer>,
}

/// While it exists, this process is the leader. If it cannot stay that, it starts anew as a standby.
pub(crate) struct Leadership {
    candidate: Candidate,
    renewal: AbortOnDropHandle<()>,
}

impl Leadership {
    pub(crate) async fn acquire(client: Client, node: &str, retry: StartupRetry) -> anyhow::Result<Self> {
        let record = Record { holder: format!("{}_{:016x}", host_name(), fastrand::u64(..)), ..Record::default() };
        let timer = Arc::new(KillTimer::new().context("--leader-elect: cannot create a timer")?);
        let mut candidate =
            Candidate { api: Api::namespaced(client, "kube-node-lease"), node: node.into(), record, timer };
        retry.run(&format!("read the Lease {node}"), async || candidate.api.get_opt(node).await).await?;
        let (mut observation, mut said) = (Observation::default(), String::new());
        loop {
            let (began, own, mut leader) = (now(), candidate.record.holder.clone(), String::new());
            let may_write = |record: Option<Record>| {
                leader = record.as_ref().map_or("not known".into(), |record| record.holder.clone());
                // A write whose answer was lost has made this process the leader.
                leader == own || observation.is_vacant(record, now())
            };
            let outcome = candidate.write_if(may_write).await;
            let has_failed = outcome.is_err();
            let state = match outcome {
                Ok(true) => {
                    candidate.timer.set(began + TAKE_OVER_AFTER - MARGIN)?;
                    tracing::info!("this replica, {own}, is now the leader of node {node}");
                    let renewal = AbortOnDropHandle::new(tokio::spawn(candidate.clone().renew(began)));
                    return Ok(Self { candidate, renewal });
                }
                Ok(false) => format!("the leader is {leader}"),
                Err(cause) => cause,
            };
            if std::mem::replace(&mut said, state) != said {
                if has_failed {
                    tracing::warn!("this replica cannot take part in the election for node {node}: {said}");
                } else {
                    tracing::info!("this replica stands by for node {node}: {said}");
                }
            }
            sleep(PERIOD / 2).await;
        }
    }

    /// Lets a standby take over sooner. The process must then end.
    pub(crate) async fn release(mut self) {
        self.renewal.abort();
        let _ = self.renewal.await;
        let timer = &self.candidate.timer;
        if timer.set(timer.due().min(now() + TAKE_OVER_AFTER_RELEASE - MARGIN / 2)).is_ok() {
            let own = self.candidate.record.holder.clone();
            self.candidate.record.is_released = true;
            let release = self.candidate.write_if(|record| record.is_some_and(|record| record.holder == own));
            let _ = timeout(MARGIN / 2, release).await;
        }
    }
}

impl Candidate {
    /// Writes its record if `may_write` says so of the one there, and nothing has changed the Lease since.
    async fn write_if(&mut self, may_write: impl FnOnce(Option<Record>) -> bool) -> Result<bool, String> {
        self.record.renewals += 1;
        let annotations = Some([(ANNOTATION.into(), json!(self.record).to_string())].into());
        let mut metadata = ObjectMeta { name: Some(self.node.clone()), annotations, ..ObjectMeta::default() };
        let write = async {
            let lease = self.api.get_opt(&self.node).await?;
            if !may_write(Record::of(lease.as_ref())) {
                return Ok(false);
            }
            let Some(lease) = lease else {
                return self.api.create(&PostParams::default(), &Lease { metadata, spec: None }).await.map(|_| true);
            };
            metadata.resource_version = lease.resource_version();
            // It counts as a heartbeat, since a new leader sends its own only once its backend has answered.
            let patch = Patch::Merge(json!({"metadata": metadata, "spec": {"renewTime": MicroTime(Timestamp::now())}}));
            self.api.patch(&self.node, &PatchParams::default(), &patch).await.map(|_| true)
        };
        let outcome = timeout(REQUEST_TIMEOUT, write).await.map_err(|_| "the API server did not answer in time")?;
        outcome.map_err(|error| client::explain(&error))
    }

    async fn renew(mut self, mut renewed: Duration) {
        let (own, mut pause) = (self.record.holder.clone(), PERIOD);
        let cause = loop {
            sleep(pause).await;
            let (began, left) = (now(), (renewed + STEP_DOWN_AFTER).saturating_sub(now()));
            let write = self.write_if(|record| record.is_none_or(|record| record.holder == own));
            match timeout(left, write).await {
                Ok(Ok(true)) if self.timer.set(began + TAKE_OVER_AFTER - MARGIN).is_ok() => {
                    (renewed, pause) = (began, PERIOD)
                }
                Ok(Ok(false)) => break "another replica has taken over",
                Ok(_) if !left.is_zero() => pause = PERIOD / 10,
                _ => break "its Lease could not be renewed in time",
            }
        };
        tracing::warn!("this replica stops serving node {}, and starts anew as a standby: {cause}", self.node);
        // Nothing else stops every task at once, those of the backend too.
        let failure = std::env::current_exe().map_or_else(
            |error| error,
            |program| std::process::Command::new(program).args(std::env::args_os().skip(1)).exec(),
        );
        tracing::error!("cannot start anew: {failure}");
        std::process::exit(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first second at which a standby that looks each second takes over.
    fn takeover(record_at: impl Fn(u64) -> Option<Record>) -> Option<u64> {
        let mut observation = Observation::default();
        (0..100).find(|second| observation.is_vacant(record_at(*second), Duration::from_secs(*second)))
    }

    #[test]
    fn a_standby_waits_until_the_record_has_stood_still() {
        let renewed = |renewals| Some(Record { renewals, ..Record::default() });
        assert_eq!(takeover(|_| None), Some(3));
        assert_eq!(takeover(|second| renewed(second / 14)), None);
        assert_eq!(takeover(|second| renewed(second.min(7))), Some(27));
        assert_eq!(takeover(|second| renewed(second).filter(|_| second < 7)), Some(27));
        assert_eq!(takeover(|second| Some(Record { is_released: second >= 7, ..Record::default() })), Some(13));
    }
}

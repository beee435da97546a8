//! Records events through core `v1`, the only events API that a node's identity may use.

mod correlator;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client};
use outrigger_contract::{Event, EventKind, PodRef};
use serde_json::json;
use tokio::sync::{mpsc, watch};

use self::correlator::{Correlator, Series};
use crate::client;
use crate::client::retry::Backoff;
use crate::telemetry::metrics::Metrics;

/// One pod's events go through one lane, in order.
const LANES: usize = 4;
/// Events past this many in a lane are dropped and counted.
const LANE_CAPACITY: usize = 1024;
/// About a minute of an outage.
const MOST_TRIES: usize = 24;

/// How long an event may wait for the first statuses of new pods, which are what users wait for.
const LONGEST_WAIT: Duration = Duration::from_secs(3);

/// Events wait while one of these lives.
pub(crate) struct Precedence(watch::Sender<usize>);

impl Drop for Precedence {
    fn drop(&mut self) {
        self.0.send_if_modified(|count| {
            *count -= 1;
            *count == 0
        });
    }
}

struct Queued {
    /// `None` for a pod.
    kind: Option<Box<str>>,
    /// The namespace is empty for an object that has none.
    object: PodRef,
    /// In a fleet, the node that speaks.
    host: Option<Arc<str>>,
    /// Such as `spec.containers{main}`.
    field_path: Option<String>,
    event: Event,
    at: Timestamp,
}

/// Sends events in the background. Recording never blocks.
pub(crate) struct Events {
    lanes: Vec<mpsc::Sender<Box<Queued>>>,
    hasher: RandomState,
    precedences: watch::Sender<usize>,
    metrics: Arc<Metrics>,
}

impl Events {
    /// `component` and `host` are the events' source.
    pub(crate) fn start(client: &Client, component: &'static str, host: &str, metrics: &Arc<Metrics>) -> Self {
        let precedences = watch::Sender::new(0);
        let lane = |_| {
            let (queue, queued) = mpsc::channel(LANE_CAPACITY);
            let sender = Sender { client: client.clone(), component, host: host.to_owned(), metrics: metrics.clone() };
            tokio::spawn(sender.run(queued, precedences.subscribe()));
            queue
        };
        let lanes = (0..LANES).map(lane).collect();
        Self { lanes, hasher: RandomState::new(), precedences, metrics: metrics.clone() }
    }

    pub(crate) fn give_way(&self) -> Precedence {
        self.precedences.send_if_modified(|count| {
            *count += 1;
            false
        });
        Precedence(self.precedences.clone())
    }

    pub(crate) fn record(&self, pod: &PodRef, host: Option<Arc<str>>, field_path: Option<String>, event: Event) {
        self.queue(Queued { kind: None, object: pod.clone(), host, field_path, event, at: Timestamp::now() });
    }

    /// For an object of the core group that is no pod.
    pub(crate) fn record_on(&self, kind: &str, object: &PodRef, event: Event) {
        self.queue(Queued {
            kind: Some(kind.into()),
            object: object.clone(),
            host: None,
            field_path: None,
            event,
            at: Timestamp::now(),
        });
    }

    fn queue(&self, queued: Queued) {
        let lane = &self.lanes[self.hasher.hash_one(&queued.object.uid) as usize % LANES];
        if lane.try_send(Box::new(queued)).is_err() {
            self.metrics.count_error("event");
        }
    }
}

struct Sender {
    client: Client,
    component: &'static str,
    host: String,
    metrics: Arc<Metrics>,
}

impl Sender {
    async fn run(self, mut queue: mpsc::Receiver<Box<Queued>>, mut precedences: watch::Receiver<usize>) {
        let mut correlator = Correlator::default();
        while let Some(queued) = queue.recv().await {
            let Some(series) = correlator.admit(&queued.object.uid, &queued.event, queued.at) else { continue };
            let waited = Timestamp::now().duration_since(queued.at).try_into().unwrap_or_default();
            let way_is_free = async { precedences.wait_for(|count| *count == 0).await.is_ok() };
            let _ = tokio::time::timeout(LONGEST_WAIT.saturating_sub(waited), way_is_free).await;
            let mut backoff = Backoff::api();
            for tries in 1.. {
                match client::in_time(self.send(&queued, &series)).await {
                    Err(error) if client::is_outage(&error) && tries < MOST_TRIES => backoff.pause().await,
                    // 409: an earlier try arrived after all.
                    Err(error) if client::code(&error) != Some(409) => {
                        self.metrics.count_error("event");
                        tracing::debug!("an event of {} was dropped: {}", queued.object.name, client::explain(&error));
                        break;
                    }
                    _ => break,
                }
            }
        }
    }

    async fn send(&self, queued: &Queued, series: &Series) -> kube::Result<()> {
        let Queued { kind, object, host, field_path, event, at } = queued;
        let host = host.as_deref().unwrap_or(&self.host);
        let namespace = Some(&*object.namespace).filter(|namespace| !namespace.is_empty());
        let api: Api<core::Event> = Api::namespaced(self.client.clone(), namespace.unwrap_or("default"));
        let stem = object.name[..object.name.floor_char_boundary(230)].trim_end_matches(['-', '.']);
        let name = format!("{stem}.{:x}", series.id);
        if series.count > 1 {
            let patch = json!({"count": series.count, "lastTimestamp": Time(*at), "message": series.message});
            match api.patch_metadata(&name, &PatchParams::default(), &Patch::Merge(patch)).await {
                // It has expired.
                Err(error) if client::code(&error) == Some(404) => {}
                outcome => return outcome.map(drop),
            }
        }
        let created = core::Event {
            metadata: ObjectMeta { name: Some(name), ..ObjectMeta::default() },
            involved_object: core::ObjectReference {
                api_version: Some("v1".into()),
                kind: Some(kind.as_deref().unwrap_or("Pod").into()),
                namespace: namespace.map(Into::into),
                name: Some(object.name.to_string()),
                uid: Some(object.uid.to_string()),
                field_path: field_path.clone(),
                resource_version: None,
            },
            type_: Some(if event.kind == EventKind::Normal { "Normal" } else { "Warning" }.into()),
            reason: Some(event.cause.reason.to_string()),
            message: Some(series.message.clone()),
            count: Some(series.count),
            first_timestamp: Some(Time(series.first)),
            last_timestamp: Some(Time(*at)),
            source: Some(core::EventSource { component: Some(self.component.into()), host: Some(host.into()) }),
            reporting_component: Some(self.component.into()),
            reporting_instance: Some(host.into()),
            ..core::Event::default()
        };
        api.create(&PostParams::default(), &created).await.map(drop)
    }
}

//! Writes the events of one queue to the API server, in order.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client};
use outrigger_contract::EventKind;
use serde_json::json;
use tokio::sync::{mpsc, watch};

use super::correlator::{Correlator, Series};
use super::{NODE, QueuedEvent};
use crate::client;
use crate::client::retry::Backoff;
use crate::telemetry::metrics::Metrics;

/// Enough for about a minute of an outage.
const MAX_TRIES: usize = 24;
/// The longest that a [pause](super::Events::pause) delays an event.
const MAX_DELAY: Duration = Duration::from_secs(3);

pub(super) struct Writer {
    pub(super) client: Client,
    pub(super) component: &'static str,
    pub(super) host: String,
    pub(super) metrics: Arc<Metrics>,
}

impl Writer {
    pub(super) async fn run(self, mut queue: mpsc::Receiver<Box<QueuedEvent>>, mut pauses: watch::Receiver<usize>) {
        let mut correlator = Correlator::default();
        while let Some(queued) = queue.recv().await {
            let Some(series) = correlator.correlate(&queued.object.uid, &queued.event, queued.at) else { continue };
            let waited = Timestamp::now().duration_since(queued.at).try_into().unwrap_or_default();
            let resumed = async { pauses.wait_for(|count| *count == 0).await.is_ok() };
            let _ = tokio::time::timeout(MAX_DELAY.saturating_sub(waited), resumed).await;
            let mut backoff = Backoff::api();
            for tries in 1.. {
                match client::with_deadline(self.send(&queued, &series)).await {
                    Err(error) if client::is_outage(&error) && tries < MAX_TRIES => backoff.pause().await,
                    // 409: an earlier try arrived after all.
                    Err(error) if client::status_code(&error) != Some(409) => {
                        self.metrics.count_error("event");
                        tracing::debug!("an event of {} was dropped: {}", queued.object.name, client::explain(&error));
                        break;
                    }
                    _ => break,
                }
            }
        }
    }

    async fn send(&self, queued: &QueuedEvent, series: &Series) -> kube::Result<()> {
        let QueuedEvent { kind, object, host, field_path, annotations, event, at } = queued;
        let host = host.as_deref().unwrap_or(&self.host);
        let namespace = Some(&*object.namespace).filter(|namespace| !namespace.is_empty());
        let api: Api<core::Event> = Api::namespaced(self.client.clone(), namespace.unwrap_or("default"));
        let stem = object.name[..object.name.floor_char_boundary(230)].trim_end_matches(['-', '.']);
        let name = format!("{stem}.{:x}", series.id);
        if series.count > 1 {
            let patch = json!({"count": series.count, "lastTimestamp": Time(*at), "message": series.message});
            match api.patch_metadata(&name, &PatchParams::default(), &Patch::Merge(patch)).await {
                // It has expired.
                Err(error) if client::status_code(&error) == Some(404) => {}
                outcome => return outcome.map(drop),
            }
        }
        let created = core::Event {
            metadata: ObjectMeta { name: Some(name), annotations: annotations.clone(), ..ObjectMeta::default() },
            involved_object: core::ObjectReference {
                api_version: Some("v1".into()),
                kind: Some(kind.as_deref().unwrap_or("Pod").into()),
                namespace: namespace.map(Into::into),
                name: Some(object.name.to_string()),
                // A kubelet gives its Node's name as the UID, and `kubectl describe` looks for that.
                uid: Some(if kind.as_deref() == Some(NODE) { object.name.to_string() } else { object.uid.to_string() }),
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

//! The record of deletions, from which the next process learns how much of the cap is used up.
//!
//! Each is an event about the dead Node, written before the deletion. Events need no further rights and expire by
//! themselves. Those about Nodes are in `default`, which cannot be deleted.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{ListParams, ObjectMeta, PostParams};
use kube::{Api, Client};
use outrigger_contract::PodRef;

use super::COMPONENT;
use crate::client::with_deadline;

const REASON: &str = "ForceDeletingPod";
const PAGE_SIZE: u32 = 500;
/// Short, since the Node may come back while the deletion waits for its record.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct History(Api<Event>);

impl History {
    pub(super) fn new(client: Client) -> Self {
        Self(Api::namespaced(client, "default"))
    }

    /// When the recorded deletions were made, on the API server's clock.
    pub(super) async fn read(&self) -> kube::Result<Vec<Timestamp>> {
        let mut query = ListParams::default().fields(&format!("reason={REASON},source={COMPONENT}")).limit(PAGE_SIZE);
        let mut times = Vec::new();
        loop {
            let page = with_deadline(self.0.list_metadata(&query)).await?;
            times.extend(page.items.into_iter().filter_map(|event| Some(event.metadata.creation_timestamp?.0)));
            query.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if query.continue_token.is_none() {
                return Ok(times);
            }
        }
    }

    /// Records that `pod` is about to be deleted from `node`.
    pub(super) async fn record(&self, pod: &PodRef, node: ObjectReference) -> kube::Result<()> {
        let now = Some(Time(Timestamp::now()));
        let event = Event {
            metadata: ObjectMeta { generate_name: Some(format!("{COMPONENT}-")), ..ObjectMeta::default() },
            involved_object: node,
            type_: Some("Normal".into()),
            reason: Some(REASON.into()),
            message: Some(format!("Force-deleting pod {}/{}", pod.namespace, pod.name)),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            source: Some(EventSource { component: Some(COMPONENT.into()), host: None }),
            ..Event::default()
        };
        let outcome = tokio::time::timeout(WRITE_TIMEOUT, self.0.create(&PostParams::default(), &event)).await;
        outcome.map_err(|elapsed| kube::Error::Service(elapsed.into()))?.map(drop)
    }
}

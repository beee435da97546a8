//! What a receiver is told about a run.

use std::collections::BTreeMap;

use jiff::Timestamp;
use kube::ResourceExt;
use outrigger_contract::{ContainerState, Exit, PodRef};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::pods::PodView;
use crate::pods::status::Phase;

/// The reason of a pod that has passed its own time limit or the node's.
pub(super) const TIMED_OUT: &str = "DeadlineExceeded";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum RunState {
    Running,
    Succeeded,
    Failed,
    Aborted,
    TimedOut,
    Unknown,
    Cleanup,
}

impl RunState {
    /// A run has at most one report of each stage, in this order.
    pub(super) fn stage(self) -> u8 {
        match self {
            Self::Running => 0,
            Self::Succeeded | Self::Failed | Self::Aborted | Self::TimedOut | Self::Unknown => 1,
            Self::Cleanup => 2,
        }
    }
}

/// An event's `data`, and also the stored form.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Report {
    pub(super) state: RunState,
    #[serde(flatten)]
    pub(super) pod: PodRef,
    labels: BTreeMap<String, String>,
    time: Timestamp,
    start_time: Timestamp,
    end_time: Option<Timestamp>,
    exit_codes: BTreeMap<String, i32>,
    reason: Option<String>,
    message: Option<String>,
    pub(super) traceparent: String,
}

/// When the pod's last container ended.
pub(super) fn end_time(view: &PodView) -> Option<Timestamp> {
    exits(view).filter_map(|(_, exit)| exit.finished_at).max()
}

fn exits(view: &PodView) -> impl Iterator<Item = (&str, &Exit)> {
    view.report.containers.iter().filter_map(|container| match &container.state {
        ContainerState::Terminated(exit) => Some((&*container.name, &**exit)),
        _ => None,
    })
}

impl Report {
    pub(super) fn of(pod: &PodRef, view: &PodView, traceparent: String, now: Timestamp) -> Self {
        let (fault, is_over) = (view.report.fault.as_ref().filter(|_| view.report.finished), view.report.finished);
        let failures =
            || exits(view).map(|(_, exit)| exit).filter(|exit| view.phase == Phase::Failed && exit.code != 0);
        let state = match fault {
            _ if !is_over => RunState::Running,
            Some(fault) if fault.is_time_limit() => RunState::TimedOut,
            _ if view.was_deleted_before_end => RunState::Aborted,
            _ if view.phase == Phase::Succeeded => RunState::Succeeded,
            None if failures().any(|exit| &*exit.reason == Exit::UNKNOWN) => RunState::Unknown,
            _ => RunState::Failed,
        };
        Self {
            state,
            pod: pod.clone(),
            labels: view.pod.labels().clone(),
            time: now,
            start_time: view.start_time,
            end_time: is_over.then(|| end_time(view).unwrap_or(now)),
            exit_codes: exits(view).map(|(name, exit)| (name.to_owned(), exit.code)).collect(),
            reason: fault
                .map(|fault| &fault.reason)
                .or(failures().next().map(|exit| &exit.reason))
                .map(ToString::to_string),
            message: fault.map(|fault| fault.message.to_string()),
            traceparent,
        }
    }

    /// The end of a run whose pod was deleted while the node was down.
    pub(super) fn vanished(&self, now: Timestamp) -> Self {
        let message = Some("The pod was deleted while its node was down".to_owned());
        Self { state: RunState::Unknown, time: now, reason: Some("PodGone".into()), message, ..self.clone() }
    }

    pub(super) fn cleaned_up(&self, now: Timestamp) -> Self {
        Self { state: RunState::Cleanup, time: now, ..self.clone() }
    }

    /// In the structured mode of CloudEvents 1.0.
    pub(super) fn cloud_event(&self, node: &str) -> Value {
        let state = json!(self.state);
        let state = state.as_str().unwrap_or_default();
        json!({
            "specversion": "1.0",
            "id": format!("{}.{state}", self.pod.uid),
            "source": format!("/outrigger/nodes/{node}"),
            "type": format!("outrigger.run.{state}"),
            "subject": format!("{}/{}", self.pod.namespace, self.pod.name),
            "time": self.time,
            "traceparent": self.traceparent,
            "datacontenttype": "application/json",
            "data": self,
        })
    }
}

//! One try to deliver a report, with its span, and the event and log line if it fails.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use outrigger_contract::Event;
use tracing::Instrument;

use super::outbox::Post;
use super::report::Report;
use super::webhook::Receiver;
use crate::events::Events;
use crate::telemetry::metrics::Metrics;
use crate::telemetry::{self, PodTrace, pod_span};

pub(super) struct Poster {
    receiver: Receiver,
    node: String,
    events: Arc<Events>,
    metrics: Arc<Metrics>,
    is_failing: AtomicBool,
}

impl Poster {
    pub(super) fn new(receiver: Receiver, node: &str, events: Arc<Events>, metrics: Arc<Metrics>) -> Self {
        Self { receiver, node: node.to_owned(), events, metrics, is_failing: AtomicBool::new(false) }
    }
}

#[async_trait]
impl Post for Poster {
    async fn post(&self, report: &Report) -> bool {
        let trace = PodTrace::new(&report.pod.uid, Some(&report.traceparent));
        let step = trace.step(pod_span!("run.report"), &report.pod, &self.node);
        let outcome = self.receiver.post(report, &self.node).instrument(step.clone()).await;
        let was_failing = self.is_failing.swap(outcome.is_err(), Ordering::Relaxed);
        let Err(error) = outcome else { return true };
        let message =
            format!("A report could not be delivered, and is tried again: {}", telemetry::error_chain(&error));
        telemetry::fail(&step, &message);
        self.metrics.count_error("report");
        if !was_failing {
            tracing::warn!(parent: &step, "{message}");
        }
        self.events.record(&report.pod, None, None, Event::warning("ReportFailed", message));
        false
    }
}

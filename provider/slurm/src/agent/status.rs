//! Writes the engine's reports, events and spans to the pod's status file.

use std::fmt::Debug;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use outrigger_contract::k8s::PodSpec;
use outrigger_contract::{Cause, Event, PastSpan, PodReport, Reporter, Result, Timestamp};
use outrigger_fs::blocking;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id};
use tracing::{Level, Subscriber};
use tracing_subscriber::filter::{LevelFilter, filter_fn};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;

use super::full_disk;
use crate::protocol::gang;
use crate::protocol::images::ImageQuery;
use crate::protocol::pod_folder::{self, PodFolder};
use crate::protocol::records::{AgentStatus, EventOrSpan};
use crate::protocol::tunnel::TunnelUse;

const MAX_EVENTS_AND_SPANS: usize = 128;
const WRITE_PAUSE: Duration = Duration::from_millis(50);
/// The pause before the first few writes and during a stop, which someone is waiting for.
const SHORT_WRITE_PAUSE: Duration = Duration::from_millis(3);
const FIRST_WRITES: u32 = 12;
/// How often it is checked that the status file is still there.
const CHECK_PERIOD: Duration = Duration::from_secs(10);
/// Slurm signals a job's processes one by one, so a container can end of it before the agent has heard.
const SIGNAL_DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct StatusWriter {
    status: watch::Sender<AgentStatus>,
    reported: watch::Sender<()>,
    is_job_ending: AtomicBool,
    /// Set once the pod is told to stop: by its gang, with a cause, or else by the node.
    stop: OnceLock<Option<Cause>>,
}

impl StatusWriter {
    /// Also makes it the collector of this process's spans.
    pub(super) fn start(scratch: PathBuf) -> Arc<Self> {
        let (started, compute_node) = (Timestamp::now(), std::env::var("SLURMD_NODENAME").ok());
        let status = watch::Sender::new(AgentStatus { started, scratch, compute_node, ..AgentStatus::default() });
        let writer = Arc::new(Self { status, ..Self::default() });
        let ours = filter_fn(|meta| *meta.level() <= Level::INFO && meta.target().starts_with("outrigger"));
        // Reporting a line that a full disk has not taken would panic.
        let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).log_internal_errors(false);
        let lines = lines.with_filter(LevelFilter::WARN);
        let _ =
            tracing_subscriber::registry().with(lines).with(SpanRecorder(writer.clone()).with_filter(ours)).try_init();
        writer
    }

    pub(super) fn reports(&self) -> watch::Receiver<()> {
        self.reported.subscribe()
    }

    pub(super) fn set_tunnel_use(&self, tunnel: TunnelUse) {
        self.status.send_modify(|status| status.tunnel = Some(tunnel));
    }

    pub(super) fn set_image_query(&self, image: &str, query: Option<ImageQuery>) {
        self.status.send_modify(|status| {
            status.image_queries.remove(image);
            status.image_queries.extend(query.map(|query| (image.to_owned(), query)));
        });
    }

    pub(super) fn set_signalled(&self) {
        self.status.send_modify(|status| status.signalled = true);
    }

    /// The node has told the pod to stop. A pod that has already ended keeps its result.
    pub(super) fn set_stopping(&self) {
        if !self.has_finished() && self.stop.set(None).is_ok() {
            self.reported.send_replace(());
        }
    }

    /// Makes `cause` the pod's fault, even if it has just failed. Returns whether that is news.
    pub(super) fn set_gang_lost(&self, cause: Cause) -> bool {
        let is_news = self.stop.set(Some(cause)).is_ok();
        if is_news && self.has_finished() {
            let report = self.status.borrow().report.clone();
            self.report(report);
        }
        is_news
    }

    pub(super) fn has_finished(&self) -> bool {
        self.status.borrow().report.finished
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.stop.get().is_some()
    }

    pub(super) fn has_succeeded(&self, spec: Option<&PodSpec>) -> bool {
        let status = self.status.borrow();
        status.report.finished && !self.is_stopping() && !status.signalled && gang::has_succeeded(spec, &status.report)
    }

    fn push(&self, entry: EventOrSpan) {
        self.status.send_modify(|AgentStatus { events_and_spans, .. }| {
            events_and_spans.push((
                events_and_spans.last().map_or(1, |(number, ..)| number + 1),
                Timestamp::now(),
                entry,
            ));
            events_and_spans.drain(..events_and_spans.len().saturating_sub(MAX_EVENTS_AND_SPANS));
        });
    }

    /// From now on the pod's end is not held for a write that fails, since Slurm would kill the job before it clears up.
    pub(super) fn set_job_ending(&self) {
        self.is_job_ending.store(true, Ordering::Relaxed);
    }

    /// Keeps the status file current, and returns once it holds the pod's end. Fails if that cannot be written in time.
    pub(super) async fn publish(&self, pod: &PodFolder) -> Result<()> {
        let (mut versions, mut held_since, mut writes) = (self.status.subscribe(), None, 0u32);
        loop {
            let finished = versions.borrow().report.finished;
            writes = writes.saturating_add(1);
            sleep(match self.stop.get() {
                Some(None) if finished => Duration::ZERO,
                _ if finished => SIGNAL_DELAY,
                None if writes > FIRST_WRITES => WRITE_PAUSE,
                _ => SHORT_WRITE_PAUSE,
            })
            .await;
            let (folder, status) = (pod.clone(), versions.borrow_and_update().clone());
            if status.report.finished != finished {
                continue;
            }
            match blocking(move || folder.write(pod_folder::STATUS, &status)).await {
                Ok(()) if finished => return Ok(()),
                Ok(()) => while timeout(CHECK_PERIOD, versions.changed()).await.is_err() && !is_deleted(pod).await {},
                Err(error) => {
                    if finished
                        && (held_since.get_or_insert_with(Instant::now).elapsed() >= full_disk::MAX_WAIT
                            || self.is_job_ending.load(Ordering::Relaxed))
                    {
                        return Err(error);
                    }
                    tracing::warn!("the pod's status cannot be written: {error}");
                    sleep(full_disk::RETRY_PAUSE).await;
                }
            }
        }
    }
}

async fn is_deleted(pod: &PodFolder) -> bool {
    let pod = pod.clone();
    blocking(move || pod.version(pod_folder::STATUS)).await == Ok(None)
}

impl Reporter for StatusWriter {
    fn report(&self, mut report: PodReport) {
        if report.finished {
            report.fault = report.fault.or_else(|| self.stop.get()?.clone());
        }
        self.status.send_modify(|status| status.report = report);
        self.reported.send_replace(());
    }

    fn event(&self, event: Event) {
        self.push(EventOrSpan::Event(event));
    }
}

/// Records each span as it closes. A job needs no way to a collector: the node exports them.
struct SpanRecorder(Arc<StatusWriter>);

struct OpenSpan(PastSpan);

impl Visit for OpenSpan {
    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "otel.status_description" => self.0.error = Some(value.into()),
            name => self.0.attributes.push((name.into(), value.into())),
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for SpanRecorder {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let now = Timestamp::now();
        let mut open = OpenSpan(PastSpan::new(attributes.metadata().name(), now, now));
        attributes.record(&mut open);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(open);
        }
    }

    fn on_record(&self, id: &Id, values: &tracing::span::Record<'_>, context: Context<'_, S>) {
        if let Some(span) = context.span(id)
            && let Some(open) = span.extensions_mut().get_mut::<OpenSpan>()
        {
            values.record(open);
        }
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        if let Some(OpenSpan(mut span)) = context.span(&id).and_then(|span| span.extensions_mut().remove()) {
            span.end = Timestamp::now();
            self.0.push(EventOrSpan::Span(span));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::pod_folder::make_private;

    #[tokio::test(start_paused = true)]
    async fn the_last_status_is_held_until_it_is_written_or_its_time_is_up() {
        let (top, writer, mut report) = (tempfile::tempdir().unwrap(), StatusWriter::default(), PodReport::default());
        let (pod, began) = (PodFolder(top.path().join("pod")), Instant::now());
        report.finished = true;
        writer.report(report);
        assert!(writer.publish(&pod).await.is_err());
        assert_eq!(began.elapsed().as_secs() / 60, 30);

        let repair = async {
            sleep(full_disk::MAX_WAIT / 2).await;
            make_private(&pod.0)
        };
        tokio::try_join!(writer.publish(&pod), repair).unwrap();
        assert!(pod.read_records().unwrap().status.unwrap().report.finished);
    }
}

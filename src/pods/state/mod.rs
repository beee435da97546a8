//! What the node knows of one pod, and what must be done for it next. No I/O and no clock: the time is passed in.

mod backend_sync;
mod deletion;
mod overrides;
mod reports;
mod resize;
mod stage;
mod status_writes;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use jiff::Timestamp;
use outrigger_contract::{Manifest, PodReport};
use tokio::time::Instant;

pub(super) use self::backend_sync::{BackendAction, InBackend};
use self::deletion::ApiObject;
pub(super) use self::deletion::DeletionStage;
pub(crate) use self::overrides::Overrides;
use self::reports::ReportSource;
use self::resize::Resize;
use self::stage::{Apply, FinalStatus, Stage, Terminated};
pub(super) use self::status_writes::ApiAction;
use self::status_writes::StatusWrites;
use super::clock::{Now, later};
use super::status::{self, Ending, Phase, ReadinessGates, Transitions};
use super::update::{Finalizers, PodHistory, PodUpdate};

/// One pod's state machine. The pod moves along three lines, and never backwards.
///
/// ```text
/// Stage: its containers           a deletion, or someone
///                                 else fails the pod
///                      Syncing ────────────────────────▶ Terminating
///                         │                                   │ the backend reports the end,
///                         │ it ends, is rejected at           ▼ or the pod is removed by force
///                         └─ admission, or is refused ───▶ Terminated: final status Unwritten ─▶ Written
///
/// ApiObject: its object           Live ─▶ Graceful ─▶ GraceOver ─▶ Accepted ─▶ NotFound ─▶ Gone   (any may be skipped)
///
/// FirstWrite: its first status    Delayed ─▶ Due ─▶ Done
/// ```
///
/// A deleted pod goes in this order, so that a crash between two steps loses no exit code: stop it, write its final
/// status, remove it from the backend, delete its object.
///
/// # Calling order
///
/// 1. [`Self::new`], then [`Self::reject`] if admission fails.
/// 2. At any time, pass in what has happened: `handle_update` and `handle_deletion` from the watch, `handle_report`
///    from the backend, `set_overrides` from an extension.
/// 3. After each change, ask what is due. Each of the two tasks does one action at a time, and passes in its outcome.
///
/// | Task | Asks | Action | Before it | After it |
/// |---|---|---|---|---|
/// | Pod worker | `next_backend_action` | `Apply` | `begin_apply` | `handle_applied`, `handle_apply_error` |
/// | | | `Remove` | | `handle_removed` |
/// | Status manager | `next_api_action` | `WriteStatus` | `begin_write` | `handle_written`, `handle_write_error` |
/// | | | `Delete` | | `handle_deletion` |
pub(super) struct PodState {
    manifest: Manifest,
    start_time: Timestamp,
    stage: Stage,
    object: ApiObject,
    in_backend: InBackend,
    /// It says `finished` exactly when the stage is `Terminated`.
    report: Arc<PodReport>,
    report_source: ReportSource,
    phase: Phase,
    writes: StatusWrites,
    /// `None` while nothing is overridden, as for most pods.
    overrides: Option<Box<Overrides>>,
    resize: Option<Box<Resize>>,
    readiness_gates: ReadinessGates,
    transitions: Transitions,
    finalizers: Finalizers,
}

/// What brought a version of a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum UpdateSource {
    Watch,
    /// A list is trusted even if its `resourceVersion` is older, since etcd may have been restored from a backup.
    List,
}

impl PodState {
    pub(super) fn new(update: PodUpdate, history: PodHistory, in_backend: InBackend, now: Now) -> Self {
        let report_source = if history.report.is_some() { ReportSource::Adopted } else { ReportSource::ThisProcess };
        let report = history.report.unwrap_or_default();
        let stage = if report.finished {
            let ending = if report.containers.is_empty() { Ending::Rejected } else { Ending::Adopted };
            Stage::Terminated(Terminated { ending, final_status: FinalStatus::Written, deadline: None })
        } else {
            Stage::Syncing(Apply::Due)
        };
        let mut state = Self {
            manifest: update.manifest.clone(),
            start_time: history.start_time.unwrap_or(now.wall),
            stage,
            object: ApiObject::first_seen(update.deletion, report.finished),
            in_backend,
            writes: StatusWrites::new(update.status_version, history.start_time.is_some() || report.finished, now),
            report: Arc::new(report),
            report_source,
            phase: update.phase,
            overrides: Overrides { conditions: history.extension_conditions, ..Overrides::default() }.boxed(),
            resize: None,
            readiness_gates: update.readiness_gates.clone(),
            transitions: history.transitions,
            finalizers: update.finalizers,
        };
        if history.has_resize_condition {
            state.resize_mut(now);
        }
        if let Some(deletion) = update.deletion {
            // Part of the grace period may have passed while no process of the node ran.
            state.stage.terminate_by(now.instant_of(deletion.ends_at.max(now.wall)));
        }
        // An adopted pod keeps its status until the backend reports on it.
        if !state.is_adopting() {
            state.writes.mark_changed();
        }
        state.handle_update(update, UpdateSource::Watch, now);
        state
    }

    /// Takes in a version of the pod's object. Returns whether the manifest has changed.
    pub(super) fn handle_update(&mut self, update: PodUpdate, source: UpdateSource, now: Now) -> bool {
        self.finalizers = update.finalizers;
        let has_changed = self.replace_manifest(update.manifest, update.deletion.is_some().then_some(now));
        if update.readiness_gates != self.readiness_gates {
            self.readiness_gates = update.readiness_gates;
            self.writes.mark_changed();
        }
        self.writes.handle_server_version(update.status_version, source);
        if let Some(deletion) = update.deletion {
            self.handle_deletion(DeletionStage::with_grace(deletion.grace), now);
            self.stage.terminate_by(later(now.instant, deletion.grace));
        }
        if update.phase.is_terminal() && !self.is_terminated() {
            // Someone else has ended the pod, and a terminal phase never changes.
            self.phase = update.phase;
            self.stage.terminate_by(later(now.instant, update.termination_grace));
        }
        has_changed
    }

    /// Takes in a manifest whose resources the node has decided on anew. Returns whether it has changed.
    pub(super) fn handle_allocated(&mut self, manifest: Manifest) -> bool {
        self.replace_manifest(manifest, None)
    }

    /// `deleted` is the present time, if the pod is being deleted.
    fn replace_manifest(&mut self, manifest: Manifest, deleted: Option<Now>) -> bool {
        let has_changed = manifest != self.manifest;
        if has_changed || manifest.generation() != self.manifest.generation() {
            match (self.report_source, deleted) {
                (ReportSource::Adopted, _) => {}
                // As on a kubelet, whose `observedGeneration` so tells whether a pod had ended before its deletion.
                (ReportSource::ThisProcess, Some(_)) if !has_changed && self.is_terminated() => {}
                // A deletion raises the generation. The final status will carry it, so one write can serve for both.
                (ReportSource::ThisProcess, Some(now)) if !has_changed => self.writes.mark_minor(now),
                (ReportSource::ThisProcess, _) => self.writes.mark_changed(),
            }
            self.manifest = manifest;
        }
        if has_changed && let Some(apply) = self.stage.apply_mut() {
            apply.request();
        }
        has_changed
    }

    pub(super) fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    pub(super) fn start_time(&self) -> Timestamp {
        self.start_time
    }

    pub(super) fn phase(&self) -> Phase {
        self.phase
    }

    pub(super) fn has_job_finalizer(&self) -> bool {
        self.finalizers == Finalizers::Job
    }

    /// When the pod must have stopped, if it is to stop.
    pub(super) fn stop_by(&self) -> Option<Instant> {
        self.stage.deadline()
    }

    /// Whether the backend has or has had the pod.
    pub(super) fn has_reached_backend(&self) -> bool {
        self.is_in_backend() || status::any_container_started(&self.report)
    }

    pub(super) fn is_in_backend(&self) -> bool {
        self.in_backend != InBackend::No
    }

    pub(super) fn is_terminated(&self) -> bool {
        matches!(self.stage, Stage::Terminated(_))
    }

    /// Whether the pod's requests count against the node's allocatable resources.
    pub(super) fn occupies_node(&self) -> bool {
        !self.is_terminated() && self.object_exists()
    }
}

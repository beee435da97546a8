//! A version of a pod from the API server, cut down to what the node acts on.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use outrigger_contract::{Manifest, PodReport, Result};
use serde_json::Value;

use super::status::{self, ExtensionCondition, Phase, ReadinessGates, Transitions};

/// Longer grace periods are cut to this, so that no deadline overflows.
const MAX_GRACE_PERIOD: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
const JOB_FINALIZER: &str = "batch.kubernetes.io/job-tracking";

pub(super) struct PodUpdate {
    pub(super) manifest: Manifest,
    pub(super) status_version: StatusVersion,
    pub(super) phase: Phase,
    pub(super) deletion: Option<Deletion>,
    pub(super) readiness_gates: ReadinessGates,
    pub(super) finalizers: Finalizers,
    /// The spec's `terminationGracePeriodSeconds`.
    pub(super) termination_grace: Duration,
    /// The paths of the fields in the spec that this build does not know.
    pub(super) newer_fields: Vec<String>,
}

/// The fields of a spec that Kubernetes 1.34 does not have.
#[derive(Clone, Debug)]
pub(super) struct NewerFields {
    pub(super) paths: Vec<String>,
    pub(super) whole_spec: Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Finalizers {
    None,
    /// Its Job has not counted the pod yet. There may be others too.
    Job,
    Other,
}

impl Finalizers {
    fn of(names: &[String]) -> Self {
        match names {
            [] => Self::None,
            _ if names.iter().any(|name| name == JOB_FINALIZER) => Self::Job,
            _ => Self::Other,
        }
    }
}

/// Identifies a status in the API server without keeping it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct StatusVersion {
    /// Tells the echo of an old write from someone else's newer one.
    pub(super) resource_version: u64,
    pub(super) fingerprint: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Deletion {
    pub(super) grace: Duration,
    /// The end of the grace period on the API server's clock.
    pub(super) ends_at: Timestamp,
}

/// What happened to a pod before this process first saw it.
pub(super) struct PodHistory {
    /// The report behind the status that an earlier process wrote.
    pub(super) report: Option<PodReport>,
    pub(super) created: Option<Timestamp>,
    pub(super) start_time: Option<Timestamp>,
    pub(super) transitions: Transitions,
    pub(super) extension_conditions: Vec<ExtensionCondition>,
    pub(super) has_resize_condition: bool,
}

pub(super) fn grace_period(seconds: Option<i64>) -> Duration {
    Duration::from_secs(seconds.unwrap_or(30).try_into().unwrap_or_default()).min(MAX_GRACE_PERIOD)
}

impl PodUpdate {
    /// `extension_conditions` are the types of the conditions that extensions own.
    pub(super) fn new(mut pod: Pod, extension_conditions: &[&'static str]) -> Result<Self> {
        let readiness_gates = ReadinessGates::of(&pod);
        let status = pod.status.take().unwrap_or_default();
        let fingerprint = status::fingerprint(&status, extension_conditions);
        let meta = &pod.metadata;
        let grace = grace_period(meta.deletion_grace_period_seconds);
        Ok(Self {
            status_version: StatusVersion::new(meta.resource_version.as_deref(), fingerprint),
            phase: Phase::of(&status),
            deletion: meta.deletion_timestamp.as_ref().map(|at| Deletion { grace, ends_at: at.0 }),
            readiness_gates,
            finalizers: Finalizers::of(meta.finalizers.as_deref().unwrap_or_default()),
            termination_grace: grace_period(pod.spec.as_ref().and_then(|spec| spec.termination_grace_period_seconds)),
            newer_fields: Vec::new(),
            manifest: Manifest::new(pod)?,
        })
    }

    pub(super) fn with_newer_fields(self, newer: Option<Box<NewerFields>>) -> Result<Self> {
        let Some(newer) = newer else { return Ok(self) };
        let mut pod = self.manifest.to_json();
        pod["spec"] = newer.whole_spec;
        Ok(Self { manifest: Manifest::from_json(pod)?, newer_fields: newer.paths, ..self })
    }
}

impl StatusVersion {
    pub(super) fn new(resource_version: Option<&str>, fingerprint: u64) -> Self {
        let resource_version = resource_version.and_then(|version| version.parse().ok()).unwrap_or_default();
        Self { resource_version, fingerprint }
    }
}

impl PodHistory {
    pub(super) fn of(pod: &Pod, extension_conditions: &[&'static str]) -> Self {
        let status = pod.status.as_ref();
        Self {
            report: status.and_then(status::report_from_status),
            created: pod.metadata.creation_timestamp.as_ref().map(|at| at.0),
            start_time: status.and_then(|status| status.start_time.as_ref()).map(|at| at.0),
            transitions: status.map(Transitions::of).unwrap_or_default(),
            extension_conditions: extension_conditions
                .iter()
                .filter_map(|type_| ExtensionCondition::find(status?, type_))
                .collect(),
            has_resize_condition: status.is_some_and(status::has_resize_condition),
        }
    }

    pub(super) fn any_container_started(&self) -> bool {
        self.report.as_ref().is_some_and(status::any_container_started)
    }
}

//! The one place where a backend's report becomes a pod's status.

mod conditions;
mod containers;
mod patch;
mod resize;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{HostIP, Pod, PodIP, PodSpec, PodStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use outrigger_contract::{Cause, ContainerState, PodReport, Verdict};

pub(crate) use self::conditions::{ExtensionCondition, ReadinessGates, Transitions, disruption_target};
use self::containers::{Container, Role};
pub(crate) use self::patch::{fingerprint, patch};
pub(crate) use self::resize::{
    RESIZE_DEFERRED, RESIZE_INFEASIBLE, delete_absent_resize_conditions, has_resize_condition, resize_in_progress,
    resize_pending,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Pending,
    Running,
    Succeeded,
    Failed,
}

impl Phase {
    pub(crate) const ALL: [Self; 4] = [Self::Pending, Self::Running, Self::Succeeded, Self::Failed];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Pending => "Pending",
            Self::Running => "Running",
            Self::Succeeded => "Succeeded",
            Self::Failed => "Failed",
        }
    }

    pub(crate) fn of(status: &PodStatus) -> Self {
        Self::ALL.into_iter().find(|phase| status.phase.as_deref() == Some(phase.name())).unwrap_or(Self::Pending)
    }

    pub(crate) fn is_terminal(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

/// How a pod ended, which decides what its final status shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// At admission, so it has no container statuses or conditions.
    Rejected,
    /// It began to stop before any report showed it initialized, so its regular containers stay waiting.
    DuringInit,
    /// Each of its regular containers is shown as terminated, even one that never ran.
    AfterInit,
    /// An earlier process wrote its final status, in which the right containers are terminated already.
    Adopted,
}

/// What is the same in the statuses of all pods.
#[derive(Default)]
pub(crate) struct StatusContext {
    /// The backend's name, which is the scheme of container IDs.
    pub(crate) backend: String,
    pub(crate) host_ips: Vec<IpAddr>,
    /// The types of the conditions that extensions own.
    pub(crate) extension_conditions: Vec<&'static str>,
}

/// All that a status follows from, beside the pod itself.
pub(crate) struct StatusInputs<'a> {
    pub(crate) context: &'a StatusContext,
    pub(crate) report: &'a PodReport,
    pub(crate) phase: Phase,
    /// `None` until the pod has ended.
    pub(crate) ending: Option<Ending>,
    pub(crate) start_time: Timestamp,
    pub(crate) readiness_gates: &'a ReadinessGates,
    /// Why an extension keeps the pod from being Ready.
    pub(crate) not_ready: Option<&'a Cause>,
    pub(crate) extension_conditions: &'a [ExtensionCondition],
    pub(crate) has_pending_resize: bool,
}

/// The report behind a status that an earlier process wrote. `None` for a pod that has none and has not ended.
pub(crate) fn report_from_status(status: &PodStatus) -> Option<PodReport> {
    (status.start_time.is_some() || Phase::of(status).is_terminal()).then(|| PodReport::from_status(status))
}

/// Whether any container has ever been started.
pub(crate) fn any_container_started(report: &PodReport) -> bool {
    report.containers.iter().any(|one| one.last.is_some() || !matches!(one.state, ContainerState::Waiting(_)))
}

pub(crate) fn is_initialized(spec: &PodSpec, report: &PodReport) -> bool {
    containers::is_initialized(&containers::pair_with_reports(spec, report))
}

/// The backend's verdict if it has one, or else what follows from the containers.
pub(crate) fn phase(spec: &PodSpec, report: &PodReport) -> Phase {
    match (report.verdict, phase_of_containers(spec, report)) {
        (Some(Verdict::Succeeded), _) if report.finished && report.fault.is_none() => Phase::Succeeded,
        (Some(Verdict::Failed), _) if report.finished => Phase::Failed,
        (Some(_), phase) if phase.is_terminal() && !report.finished => {
            if is_initialized(spec, report) {
                Phase::Running
            } else {
                Phase::Pending
            }
        }
        (_, phase) => phase,
    }
}

/// A kubelet's rules for the phase.
fn phase_of_containers(spec: &PodSpec, report: &PodReport) -> Phase {
    let containers = containers::pair_with_reports(spec, report);
    let with = |role: Role| containers.iter().filter(move |container| container.role == role);
    let succeeded = |container: &Container<'_>| container.last_exit().is_some_and(|exit| exit.code == 0);
    if report.finished {
        let clean = report.fault.is_none() && with(Role::Regular).all(succeeded);
        return if clean { Phase::Succeeded } else { Phase::Failed };
    }

    let will_not_restart = |container: &Container<'_>| match container.state() {
        ContainerState::Terminated(exit) => !container.restarts_after(exit.code),
        _ => false,
    };
    let nothing_runs = !containers.iter().any(Container::runs);
    if nothing_runs && with(Role::Init).any(|container| will_not_restart(container) && !succeeded(container)) {
        Phase::Failed
    } else if !with(Role::Regular).all(Container::has_attempt) {
        Phase::Pending
    } else if !nothing_runs || !with(Role::Regular).all(will_not_restart) {
        Phase::Running
    } else if with(Role::Regular).all(succeeded) {
        Phase::Succeeded
    } else {
        Phase::Failed
    }
}

/// Whether the pod had ended by itself, and not because it was stopped, before `at`.
pub(crate) fn had_ended_by(spec: &PodSpec, report: &PodReport, at: Timestamp) -> bool {
    let mut unstopped = report.clone();
    unstopped.finished = false;
    let containers = containers::pair_with_reports(spec, report);
    let mut exits = containers
        .iter()
        .filter(|container| matches!(container.role, Role::Init | Role::Regular))
        .filter_map(Container::last_exit);
    phase_of_containers(spec, &unstopped).is_terminal()
        && exits.all(|exit| exit.finished_at.is_some_and(|end| end < at))
}

/// The fields of the pod's status that the node owns. A condition that flips gets `now` in `transitions`.
pub(crate) fn generate(
    pod: &Pod,
    inputs: &StatusInputs<'_>,
    transitions: &mut Transitions,
    now: Timestamp,
) -> PodStatus {
    let fault = inputs.report.fault.as_ref();
    let mut status = PodStatus {
        phase: Some(inputs.phase.name().into()),
        reason: fault.map(|cause| cause.reason.to_string()),
        message: fault.map(|cause| &cause.message).or(inputs.report.location.as_ref()).and_then(|it| non_empty(it)),
        start_time: Some(api_time(inputs.start_time)),
        observed_generation: pod.metadata.generation,
        ..PodStatus::default()
    };
    let Some(spec) = pod.spec.as_ref().filter(|_| inputs.ending != Some(Ending::Rejected)) else { return status };

    let shares_host = spec.host_network == Some(true) || (inputs.report.sandbox_ready && inputs.report.ips.is_empty());
    let pod_ips = if shares_host { &inputs.context.host_ips } else { &inputs.report.ips };
    status.host_ip = inputs.context.host_ips.first().map(ToString::to_string);
    status.host_ips = non_empty_list(inputs.context.host_ips.iter().map(|ip| HostIP { ip: ip.to_string() }));
    status.pod_ip = pod_ips.first().map(ToString::to_string);
    status.pod_ips = non_empty_list(pod_ips.iter().map(|ip| PodIP { ip: ip.to_string() }));

    let containers = containers::pair_with_reports(spec, inputs.report);
    let uid = pod.metadata.uid.as_deref().unwrap_or_default();
    containers::set_statuses(&mut status, &containers, inputs, uid);
    status.conditions = Some(conditions::generate(pod, &containers, inputs, transitions, now));
    status
}

/// The API keeps whole seconds.
fn api_time(at: Timestamp) -> Time {
    Time(Timestamp::from_second(at.as_second()).unwrap_or(at))
}

/// The API server drops empty strings and lists, and the status that the node generates must equal what comes back.
fn non_empty(string: &str) -> Option<String> {
    (!string.is_empty()).then(|| string.to_owned())
}

fn non_empty_list<T>(items: impl Iterator<Item = T>) -> Option<Vec<T>> {
    Some(items.collect::<Vec<T>>()).filter(|items| !items.is_empty())
}

//! The one place where a backend's facts become a pod's status.

mod conditions;
mod containers;
mod patch;
mod prior;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{HostIP, Pod, PodIP, PodSpec, PodStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use outrigger_contract::{ContainerState, PodReport};

pub(crate) use self::conditions::{Gates, Transitions, place};
use self::containers::{Member, Role};
pub(crate) use self::patch::{fingerprint, patch};
pub(crate) use self::prior::prior;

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

    pub(crate) fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

/// All that a status follows from, beside the pod itself.
pub(crate) struct Facts<'a> {
    pub(crate) report: &'a PodReport,
    pub(crate) phase: Phase,
    /// The pod was refused at admission, so it never had containers or conditions.
    pub(crate) rejected: bool,
    /// It began to end with no word that it was past its init containers, so the others never had their turn.
    pub(crate) ended_initializing: bool,
    pub(crate) backend: &'a str,
    pub(crate) host_ips: &'a [IpAddr],
    pub(crate) start_time: Timestamp,
    pub(crate) gates: &'a Gates,
    /// Why the pod is kept unready.
    pub(crate) unready: Option<&'a outrigger_contract::Cause>,
    /// Its place in its group.
    pub(crate) place: Option<u64>,
}

/// Whether any container has ever been started.
pub(crate) fn has_begun(report: &PodReport) -> bool {
    report.containers.iter().any(|one| one.last.is_some() || !matches!(one.state, ContainerState::Waiting(_)))
}

pub(crate) fn is_initialized(spec: &PodSpec, report: &PodReport) -> bool {
    containers::is_initialized(&containers::members(spec, report))
}

/// A kubelet's rules for the phase.
pub(crate) fn phase(spec: &PodSpec, report: &PodReport) -> Phase {
    let members = containers::members(spec, report);
    let with = |role: Role| members.iter().filter(move |member| member.role == role);
    let succeeded = |member: &Member<'_>| member.last_exit().is_some_and(|exit| exit.code == 0);
    if report.finished {
        let clean = report.fault.is_none() && with(Role::App).all(succeeded);
        return if clean { Phase::Succeeded } else { Phase::Failed };
    }

    let policy = spec.restart_policy.as_deref().unwrap_or("Always");
    let is_over = |member: &Member<'_>| match member.state() {
        ContainerState::Terminated(exit) => policy == "Never" || (policy == "OnFailure" && exit.code == 0),
        _ => false,
    };
    let nothing_runs = !members.iter().any(Member::runs);
    if nothing_runs && with(Role::Init).any(|member| is_over(member) && !succeeded(member)) {
        Phase::Failed
    } else if !with(Role::App).all(Member::has_begun) {
        Phase::Pending
    } else if !nothing_runs || !with(Role::App).all(is_over) {
        Phase::Running
    } else if with(Role::App).all(succeeded) {
        Phase::Succeeded
    } else {
        Phase::Failed
    }
}

/// Whether the pod had come to its end by itself before `at`.
pub(crate) fn had_ended(spec: &PodSpec, report: &PodReport, at: Timestamp) -> bool {
    let mut unprompted = report.clone();
    unprompted.finished = false;
    let members = containers::members(spec, report);
    let mut exits =
        members.iter().filter(|member| matches!(member.role, Role::Init | Role::App)).filter_map(Member::last_exit);
    phase(spec, &unprompted).is_final() && exits.all(|exit| exit.finished_at.is_some_and(|end| end < at))
}

/// The fields of the pod's status that the node owns. A condition that flips gets `now` in `transitions`.
pub(crate) fn compute(pod: &Pod, facts: &Facts<'_>, transitions: &mut Transitions, now: Timestamp) -> PodStatus {
    let fault = facts.report.fault.as_ref();
    let mut status = PodStatus {
        phase: Some(facts.phase.name().into()),
        reason: fault.map(|cause| cause.reason.to_string()),
        message: fault.and_then(|cause| text(&cause.message)),
        start_time: Some(time(facts.start_time)),
        observed_generation: pod.metadata.generation,
        ..PodStatus::default()
    };
    let Some(spec) = pod.spec.as_ref().filter(|_| !facts.rejected) else { return status };

    let shares_host = spec.host_network == Some(true) || (facts.report.sandbox_ready && facts.report.ips.is_empty());
    let pod_ips = if shares_host { facts.host_ips } else { &facts.report.ips };
    status.host_ip = facts.host_ips.first().map(ToString::to_string);
    status.host_ips = list(facts.host_ips.iter().map(|ip| HostIP { ip: ip.to_string() }));
    status.pod_ip = pod_ips.first().map(ToString::to_string);
    status.pod_ips = list(pod_ips.iter().map(|ip| PodIP { ip: ip.to_string() }));

    let members = containers::members(spec, facts.report);
    let uid = pod.metadata.uid.as_deref().unwrap_or_default();
    containers::fill(&mut status, &members, facts, uid);
    status.conditions = Some(conditions::compute(pod, &members, facts, transitions, now));
    status
}

/// The API keeps whole seconds.
fn time(at: Timestamp) -> Time {
    Time(Timestamp::from_second(at.as_second()).unwrap_or(at))
}

/// The API drops empty texts and lists, and what we compute must equal what comes back.
fn text(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.to_owned())
}

fn list<T>(items: impl Iterator<Item = T>) -> Option<Vec<T>> {
    Some(items.collect::<Vec<T>>()).filter(|items| !items.is_empty())
}

//! Reads the report behind a pod's status.

use k8s_openapi::api::core::v1 as core;

use crate::resources::Size;
use crate::{Cause, ContainerReport, ContainerState, Exit, PodReport};

impl PodReport {
    /// What a kubelet, or a node like this one, says in `status`.
    pub fn from_status(status: &core::PodStatus) -> Self {
        let is_terminal = matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
        let lists = [&status.init_container_statuses, &status.container_statuses, &status.ephemeral_container_statuses];
        let is_true =
            |name: &str| status.conditions.iter().flatten().any(|one| one.type_ == name && one.status == "True");
        let mut report = Self::default();
        report.sandbox_ready = is_true("PodReadyToStartContainers");
        report.ips = status.pod_ips.iter().flatten().filter_map(|address| address.ip.parse().ok()).collect();
        report.containers = lists.into_iter().flatten().flatten().map(container).collect();
        report.finished =
            is_terminal && !report.containers.iter().any(|one| matches!(one.state, ContainerState::Running { .. }));
        report.fault = cause(&status.reason, &status.message).filter(|_| is_terminal);
        report.location = status.message.as_deref().filter(|_| status.reason.is_none()).map(Into::into);
        report
    }
}

fn cause(reason: &Option<String>, message: &Option<String>) -> Option<Cause> {
    Some(Cause::new(reason.as_deref()?, message.as_deref().unwrap_or_default()))
}

fn container(status: &core::ContainerStatus) -> ContainerReport {
    let current = status.state.clone().unwrap_or_default();
    let state = if let Some(ended) = &current.terminated {
        ContainerState::Terminated(exit(ended))
    } else if let Some(running) = current.running {
        ContainerState::Running { since: running.started_at.map(|at| at.0).unwrap_or_default() }
    } else {
        ContainerState::Waiting(current.waiting.and_then(|waiting| cause(&waiting.reason, &waiting.message)))
    };
    let mut report = ContainerReport::new(status.name.as_str(), state);
    report.attempt = status.restart_count.try_into().unwrap_or_default();
    report.last = status.last_state.as_ref().and_then(|last| last.terminated.as_ref()).map(exit);
    (report.started, report.ready) = (status.started == Some(true), status.ready);
    report.size = status.resources.as_ref().map(|resources| Size::of(Some(resources)));
    report.image = Some(status.image.as_str().into());
    report.image_id = Some(status.image_id.as_str()).filter(|id| !id.is_empty()).map(Into::into);
    report
}

fn exit(ended: &core::ContainerStateTerminated) -> Box<Exit> {
    let mut exit = Exit::unknown(ended.message.as_deref().unwrap_or_default());
    (exit.code, exit.reason) = (ended.exit_code, ended.reason.as_deref().unwrap_or_default().into());
    exit.started_at = ended.started_at.as_ref().map(|at| at.0);
    exit.finished_at = ended.finished_at.as_ref().map(|at| at.0);
    Box::new(exit)
}

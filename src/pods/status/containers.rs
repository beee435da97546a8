//! Container statuses.

use std::collections::HashMap;

use k8s_openapi::api::core::v1 as core;
use outrigger_contract::resources::{Size, is_sidecar};
use outrigger_contract::restart::rule_matches;
use outrigger_contract::{ContainerReport, ContainerState, Exit, PodReport};

use super::{Ending, StatusInputs, api_time, non_empty, non_empty_list};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Init,
    Sidecar,
    Regular,
    Ephemeral,
}

/// A container of the spec, with what the backend says of it.
pub(super) struct Container<'a> {
    pub(super) name: &'a str,
    pub(super) role: Role,
    image: Option<&'a str>,
    mounts: Option<&'a [core::VolumeMount]>,
    resources: Option<&'a core::ResourceRequirements>,
    /// Its own, or else the pod's.
    restart_policy: &'a str,
    restart_rules: &'a [core::ContainerRestartRule],
    report: Option<&'a ContainerReport>,
}

impl Container<'_> {
    pub(super) fn state(&self) -> &ContainerState {
        self.report.map_or(&ContainerState::Waiting(None), |report| &report.state)
    }

    pub(super) fn runs(&self) -> bool {
        matches!(self.state(), ContainerState::Running { .. })
    }

    /// The end of its latest attempt, also while it waits to restart.
    pub(super) fn last_exit(&self) -> Option<&Exit> {
        match self.state() {
            ContainerState::Terminated(exit) => Some(exit),
            ContainerState::Waiting(_) => self.report?.last.as_deref(),
            ContainerState::Running { .. } => None,
        }
    }

    /// Whether it runs or has an exit, which may be one that it was given without running.
    pub(super) fn has_attempt(&self) -> bool {
        self.runs() || self.last_exit().is_some()
    }

    /// Whether it has run, as opposed to having been marked as terminated when its pod stopped.
    pub(super) fn has_run(&self) -> bool {
        self.runs() || self.last_exit().is_some_and(|exit| exit.started_at.is_some() || &*exit.reason != Exit::UNKNOWN)
    }

    pub(super) fn restarts_after(&self, code: i32) -> bool {
        let by_policy = self.restart_policy != "Never" && (self.restart_policy != "OnFailure" || code != 0);
        by_policy || rule_matches(self.restart_rules, code)
    }

    /// The CPU and memory that it runs with, if the backend says.
    fn size_in_force(&self) -> Option<&Size> {
        self.report.filter(|_| self.runs())?.size.as_ref()
    }

    pub(super) fn has_old_size(&self) -> bool {
        self.size_in_force().is_some_and(|size| *size != Size::of(self.resources))
    }

    fn resources_in_force(&self) -> core::ResourceRequirements {
        let mut resources = self.resources.cloned().unwrap_or_default();
        self.size_in_force().inspect(|size| size.apply_to(&mut resources));
        resources
    }

    fn has_started(&self) -> bool {
        self.runs() && self.report.is_some_and(|report| report.started)
    }

    /// Whether an init container or sidecar lets the next one start.
    pub(super) fn is_initialized(&self) -> bool {
        match self.role {
            Role::Sidecar => self.has_started(),
            _ => matches!(self.state(), ContainerState::Terminated(exit) if exit.code == 0),
        }
    }

    pub(super) fn is_ready(&self) -> bool {
        match self.role {
            Role::Init => self.is_initialized(),
            Role::Sidecar | Role::Regular => self.runs() && self.report.is_some_and(|report| report.ready),
            Role::Ephemeral => false,
        }
    }

    pub(super) fn is_init_container(&self) -> bool {
        matches!(self.role, Role::Init | Role::Sidecar)
    }
}

/// Init containers, then the others, in the spec's order.
pub(super) fn pair_with_reports<'a>(spec: &'a core::PodSpec, report: &'a PodReport) -> Vec<Container<'a>> {
    let reports: HashMap<&str, &ContainerReport> = report.containers.iter().map(|one| (&*one.name, one)).collect();
    let of_spec = |role, one: &'a core::Container| Container {
        name: &one.name,
        role,
        image: one.image.as_deref(),
        mounts: one.volume_mounts.as_deref(),
        resources: one.resources.as_ref(),
        restart_policy: one.restart_policy.as_deref().or(spec.restart_policy.as_deref()).unwrap_or("Always"),
        restart_rules: one.restart_policy_rules.as_deref().unwrap_or_default(),
        report: reports.get(one.name.as_str()).copied(),
    };
    let init = spec.init_containers.iter().flatten();
    let init = init.map(|one| of_spec(if is_sidecar(one) { Role::Sidecar } else { Role::Init }, one));
    let ephemeral = spec.ephemeral_containers.iter().flatten().map(|one| Container {
        name: &one.name,
        role: Role::Ephemeral,
        image: one.image.as_deref(),
        mounts: one.volume_mounts.as_deref(),
        resources: None,
        restart_policy: "Never",
        restart_rules: &[],
        report: reports.get(one.name.as_str()).copied(),
    });
    init.chain(spec.containers.iter().map(|one| of_spec(Role::Regular, one))).chain(ephemeral).collect()
}

/// Initialization is over once it has been passed, even if init containers run again or a sidecar restarts.
pub(super) fn is_initialized(containers: &[Container<'_>]) -> bool {
    containers.iter().any(|container| container.role == Role::Regular && container.has_attempt())
        || containers.iter().filter(|container| container.is_init_container()).all(Container::is_initialized)
}

pub(super) fn set_statuses(
    status: &mut core::PodStatus,
    containers: &[Container<'_>],
    inputs: &StatusInputs<'_>,
    uid: &str,
) {
    let has_init = containers.iter().any(Container::is_init_container);
    let initialized = is_initialized(containers);
    let any_regular_has_attempt =
        containers.iter().any(|container| container.role == Role::Regular && container.has_attempt());
    let last_reached =
        containers.iter().rposition(|container| container.is_init_container() && container.has_attempt()).unwrap_or(0);
    let describe = |(index, container): (usize, &Container<'_>)| {
        // When a pod ends, a kubelet marks as terminated the containers that its start had reached, and no others.
        let was_reached = match container.role {
            Role::Init | Role::Sidecar => index <= last_reached,
            Role::Regular => {
                any_regular_has_attempt
                    || (initialized && !matches!(inputs.ending, Some(Ending::DuringInit | Ending::Adopted)))
            }
            Role::Ephemeral => container.has_attempt(),
        };
        let id = |attempt: u32| format!("{}://{uid}-{}-{attempt}", inputs.context.backend, container.name);
        let mut status = container_status(container, inputs.report.finished && was_reached, has_init, id);
        // Only the status tells the node's next process what one that has not started was allocated.
        if container.has_attempt() || inputs.has_pending_resize {
            status.resources = Some(container.resources_in_force());
            status.allocated_resources = container.resources.and_then(|resources| resources.requests.clone());
        }
        status
    };
    let of = |wanted: fn(Role) -> bool| {
        let mut statuses = non_empty_list(
            containers.iter().enumerate().filter(|(_, container)| wanted(container.role)).map(describe),
        )?;
        if !wanted(Role::Init) {
            statuses.sort_by(|a, b| a.name.cmp(&b.name));
        }
        Some(statuses)
    };
    status.init_container_statuses = of(|role| matches!(role, Role::Init | Role::Sidecar));
    status.container_statuses = of(|role| role == Role::Regular);
    status.ephemeral_container_statuses = of(|role| role == Role::Ephemeral);
}

fn container_status(
    container: &Container<'_>,
    must_terminate: bool,
    has_init: bool,
    id: impl Fn(u32) -> String,
) -> core::ContainerStatus {
    let attempt = container.report.map_or(0, |report| report.attempt);
    let last = container.report.and_then(|report| report.last.as_deref());
    let before = || last.map(|exit| terminated(exit, Some(id(attempt.saturating_sub(1)))));
    let latest = |exit: &Exit| terminated(exit, Some(id(attempt)));
    let lost = || terminated(&Exit::unknown("The container could not be located when the pod was terminated"), None);
    let (state, last_state) = match container.state() {
        ContainerState::Terminated(exit) => (latest(exit), before()),
        ContainerState::Running { .. } if must_terminate => (lost(), before()),
        ContainerState::Waiting(_) if must_terminate => (last.map_or_else(lost, latest), None),
        ContainerState::Running { since } => {
            let running = Some(core::ContainerStateRunning { started_at: Some(api_time(*since)) });
            (core::ContainerState { running, ..Default::default() }, before())
        }
        ContainerState::Waiting(cause) => {
            let usual = if has_init { "PodInitializing" } else { "ContainerCreating" };
            let waiting = Some(core::ContainerStateWaiting {
                reason: Some(cause.as_ref().map_or(usual, |cause| &cause.reason).to_owned()),
                message: cause.as_ref().and_then(|cause| non_empty(&cause.message)),
            });
            (core::ContainerState { waiting, ..Default::default() }, last.map(latest))
        }
    };
    let is_cut_short = must_terminate && container.runs();
    let mounts = container.mounts.into_iter().flatten().map(|mount| core::VolumeMountStatus {
        name: mount.name.clone(),
        mount_path: mount.mount_path.clone(),
        read_only: mount.read_only.filter(|read_only| *read_only),
        recursive_read_only: (mount.read_only == Some(true)).then(|| {
            let recursive = matches!(mount.recursive_read_only.as_deref(), Some("Enabled" | "IfPossible"));
            if recursive { "Enabled" } else { "Disabled" }.into()
        }),
    });
    core::ContainerStatus {
        name: container.name.to_owned(),
        state: Some(state),
        last_state: Some(last_state.unwrap_or_default()),
        ready: container.is_ready() && !is_cut_short,
        started: (container.role != Role::Ephemeral).then(|| container.has_started() && !is_cut_short),
        restart_count: attempt.try_into().unwrap_or(i32::MAX),
        image: container
            .report
            .and_then(|report| report.image.as_deref())
            .or(container.image)
            .unwrap_or_default()
            .to_owned(),
        image_id: container.report.and_then(|report| report.image_id.as_deref()).unwrap_or_default().to_owned(),
        container_id: container.has_attempt().then(|| id(attempt)),
        volume_mounts: non_empty_list(mounts),
        ..Default::default()
    }
}

fn terminated(exit: &Exit, container_id: Option<String>) -> core::ContainerState {
    let terminated = Some(core::ContainerStateTerminated {
        exit_code: exit.code,
        reason: non_empty(&exit.reason),
        message: non_empty(&exit.message),
        started_at: exit.started_at.map(api_time),
        finished_at: exit.finished_at.map(api_time),
        container_id,
        signal: None,
    });
    core::ContainerState { terminated, ..Default::default() }
}

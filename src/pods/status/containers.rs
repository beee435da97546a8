//! Container statuses.

use std::collections::HashMap;

use k8s_openapi::api::core::v1 as core;
use outrigger_contract::{ContainerReport, ContainerState, Exit, PodReport};

use super::{Facts, list, text, time};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Init,
    Sidecar,
    App,
    Ephemeral,
}

/// A container of the spec, with what the backend says of it.
pub(super) struct Member<'a> {
    pub(super) name: &'a str,
    pub(super) role: Role,
    image: Option<&'a str>,
    mounts: Option<&'a [core::VolumeMount]>,
    report: Option<&'a ContainerReport>,
}

impl Member<'_> {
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

    pub(super) fn has_begun(&self) -> bool {
        self.runs() || self.last_exit().is_some()
    }

    /// Whether it has run, as opposed to having been given an end when its pod stopped.
    pub(super) fn has_run(&self) -> bool {
        self.runs() || self.last_exit().is_some_and(|exit| exit.started_at.is_some() || &*exit.reason != Exit::UNKNOWN)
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
            Role::Sidecar | Role::App => self.runs() && self.report.is_some_and(|report| report.ready),
            Role::Ephemeral => false,
        }
    }

    pub(super) fn initializes(&self) -> bool {
        matches!(self.role, Role::Init | Role::Sidecar)
    }
}

/// Init containers, then the others, in the spec's order.
pub(super) fn members<'a>(spec: &'a core::PodSpec, report: &'a PodReport) -> Vec<Member<'a>> {
    let reports: HashMap<&str, &ContainerReport> = report.containers.iter().map(|one| (&*one.name, one)).collect();
    let member =
        |role, name: &'a String, image: &'a Option<String>, mounts: &'a Option<Vec<core::VolumeMount>>| Member {
            name,
            role,
            image: image.as_deref(),
            mounts: mounts.as_deref(),
            report: reports.get(name.as_str()).copied(),
        };
    let init = spec.init_containers.iter().flatten().map(|one| {
        let role = if one.restart_policy.as_deref() == Some("Always") { Role::Sidecar } else { Role::Init };
        member(role, &one.name, &one.image, &one.volume_mounts)
    });
    let apps = spec.containers.iter().map(|one| member(Role::App, &one.name, &one.image, &one.volume_mounts));
    let ephemeral = spec.ephemeral_containers.iter().flatten();
    init.chain(apps)
        .chain(ephemeral.map(|one| member(Role::Ephemeral, &one.name, &one.image, &one.volume_mounts)))
        .collect()
}

/// Initialization is over once it has been passed, even if init containers run again or a sidecar restarts.
pub(super) fn is_initialized(members: &[Member<'_>]) -> bool {
    members.iter().any(|member| member.role == Role::App && member.has_begun())
        || members.iter().filter(|member| member.initializes()).all(Member::is_initialized)
}

pub(super) fn fill(status: &mut core::PodStatus, members: &[Member<'_>], facts: &Facts<'_>, uid: &str) {
    let has_init = members.iter().any(Member::initializes);
    let initialized = is_initialized(members);
    let an_app_has_begun = members.iter().any(|member| member.role == Role::App && member.has_begun());
    let last_reached = members.iter().rposition(|member| member.initializes() && member.has_begun()).unwrap_or(0);
    let describe = |(index, member): (usize, &Member<'_>)| {
        // A kubelet gives an end to each container whose turn had come when the pod ended, and to no other.
        let had_its_turn = match member.role {
            Role::Init | Role::Sidecar => index <= last_reached,
            Role::App => an_app_has_begun || (initialized && !facts.ended_initializing),
            Role::Ephemeral => member.has_begun(),
        };
        let id = |attempt: u32| format!("{}://{uid}-{}-{attempt}", facts.backend, member.name);
        one(member, facts.report.finished && had_its_turn, has_init, id)
    };
    let of = |wanted: fn(Role) -> bool| {
        let mut statuses = list(members.iter().enumerate().filter(|(_, member)| wanted(member.role)).map(describe))?;
        if !wanted(Role::Init) {
            statuses.sort_by(|a, b| a.name.cmp(&b.name));
        }
        Some(statuses)
    };
    status.init_container_statuses = of(|role| matches!(role, Role::Init | Role::Sidecar));
    status.container_statuses = of(|role| role == Role::App);
    status.ephemeral_container_statuses = of(|role| role == Role::Ephemeral);
}

fn one(member: &Member<'_>, must_end: bool, has_init: bool, id: impl Fn(u32) -> String) -> core::ContainerStatus {
    let attempt = member.report.map_or(0, |report| report.attempt);
    let last = member.report.and_then(|report| report.last.as_deref());
    let before = || last.map(|exit| terminated(exit, Some(id(attempt.saturating_sub(1)))));
    let latest = |exit: &Exit| terminated(exit, Some(id(attempt)));
    let lost = || terminated(&Exit::unknown("The container could not be located when the pod was terminated"), None);
    let (state, last_state) = match member.state() {
        ContainerState::Terminated(exit) => (latest(exit), before()),
        ContainerState::Running { .. } if must_end => (lost(), before()),
        ContainerState::Waiting(_) if must_end => (last.map_or_else(lost, latest), None),
        ContainerState::Running { since } => {
            let running = Some(core::ContainerStateRunning { started_at: Some(time(*since)) });
            (core::ContainerState { running, ..Default::default() }, before())
        }
        ContainerState::Waiting(cause) => {
            let usual = if has_init { "PodInitializing" } else { "ContainerCreating" };
            let waiting = Some(core::ContainerStateWaiting {
                reason: Some(cause.as_ref().map_or(usual, |cause| &cause.reason).to_owned()),
                message: cause.as_ref().and_then(|cause| text(&cause.message)),
            });
            (core::ContainerState { waiting, ..Default::default() }, last.map(latest))
        }
    };
    let is_cut_short = must_end && member.runs();
    let mounts = member.mounts.into_iter().flatten().map(|mount| core::VolumeMountStatus {
        name: mount.name.clone(),
        mount_path: mount.mount_path.clone(),
        read_only: mount.read_only.filter(|read_only| *read_only),
        recursive_read_only: (mount.read_only == Some(true)).then(|| {
            let recursive = matches!(mount.recursive_read_only.as_deref(), Some("Enabled" | "IfPossible"));
            if recursive { "Enabled" } else { "Disabled" }.into()
        }),
    });
    core::ContainerStatus {
        name: member.name.to_owned(),
        state: Some(state),
        last_state: Some(last_state.unwrap_or_default()),
        ready: member.is_ready() && !is_cut_short,
        started: (member.role != Role::Ephemeral).then(|| member.has_started() && !is_cut_short),
        restart_count: attempt.try_into().unwrap_or(i32::MAX),
        image: member.report.and_then(|report| report.image.as_deref()).or(member.image).unwrap_or_default().to_owned(),
        image_id: member.report.and_then(|report| report.image_id.as_deref()).unwrap_or_default().to_owned(),
        container_id: member.has_begun().then(|| id(attempt)),
        volume_mounts: list(mounts),
        ..Default::default()
    }
}

fn terminated(exit: &Exit, container_id: Option<String>) -> core::ContainerState {
    let terminated = Some(core::ContainerStateTerminated {
        exit_code: exit.code,
        reason: text(&exit.reason),
        message: text(&exit.message),
        started_at: exit.started_at.map(time),
        finished_at: exit.finished_at.map(time),
        container_id,
        signal: None,
    });
    core::ContainerState { terminated, ..Default::default() }
}

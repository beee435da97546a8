//! The fields of a pod's spec that its lifecycle depends on, with their defaults applied.

use std::sync::Arc;
use std::time::Duration;

use outrigger_contract::k8s::{Container, ContainerRestartRule, Lifecycle, LifecycleHandler, Pod, PodSpec, Probe};
use outrigger_contract::resources::{Size, is_sidecar};

use super::actions::ProbeKind;
use crate::handlers::Handler;
use crate::resolve;
use crate::revisions::Revision;
use crate::time::seconds;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RestartPolicy {
    Always,
    OnFailure,
    Never,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Init,
    Sidecar,
    Regular,
    Ephemeral,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PullPolicy {
    Always,
    IfNotPresent,
    Never,
}

#[derive(Clone, Copy)]
pub(super) struct ParsedPodSpec {
    pub(super) restart: RestartPolicy,
    pub(super) grace: Duration,
    pub(super) active_deadline: Option<Duration>,
    /// Set for a pod that a rollout may count.
    pub(super) revision: Option<Revision>,
}

impl ParsedPodSpec {
    pub(super) fn of(pod: &Pod) -> Self {
        let spec = pod.spec.as_ref();
        let restart = RestartPolicy::of(spec.and_then(|spec| spec.restart_policy.as_ref()));
        Self {
            restart,
            revision: Revision::of(pod).filter(|_| restart == RestartPolicy::Always),
            grace: seconds(spec.and_then(|spec| spec.termination_grace_period_seconds).unwrap_or(30)),
            active_deadline: spec.and_then(|spec| spec.active_deadline_seconds).map(seconds),
        }
    }
}

pub(super) struct ParsedContainer {
    pub(super) name: Arc<str>,
    pub(super) image: Arc<str>,
    pub(super) role: Role,
    pub(super) pull: PullPolicy,
    /// Its own, or else the pod's.
    pub(super) restart: RestartPolicy,
    pub(super) size: Size,
    pub(super) logs_as_message: bool,
    /// Boxed, since most containers have none of it.
    pub(super) extras: Option<Box<Extras>>,
}

#[derive(Default, PartialEq)]
pub(super) struct Extras {
    pub(super) post_start: Option<Arc<Handler>>,
    pub(super) pre_stop: Option<Arc<Handler>>,
    pub(super) probes: Vec<ParsedProbe>,
    /// The container whose processes an ephemeral one joins.
    pub(super) target: Option<Box<str>>,
    pub(super) image_volumes: Vec<ImageVolume>,
    pub(super) restart_rules: Vec<ContainerRestartRule>,
    /// The resources whose `resizePolicy` is `RestartContainer`.
    pub(super) restart_to_resize: Vec<String>,
}

/// An `image` volume that the container mounts.
#[derive(PartialEq)]
pub(super) struct ImageVolume {
    pub(super) name: String,
    pub(super) image: Arc<str>,
    pub(super) pull: PullPolicy,
    /// Set once the image is there for the next attempt.
    pub(super) id: Option<Arc<str>>,
}

#[derive(Clone, PartialEq)]
pub(super) struct ParsedProbe {
    pub(super) kind: ProbeKind,
    pub(super) handler: Arc<Handler>,
    pub(super) initial_delay: Duration,
    pub(super) period: Duration,
    pub(super) timeout: Duration,
    pub(super) success_threshold: u32,
    pub(super) failure_threshold: u32,
    pub(super) grace: Option<Duration>,
}

impl ParsedContainer {
    /// Every container of `pod`, in the order of their indexes.
    pub(super) fn all_of(pod: &Pod) -> Vec<Self> {
        let Some(spec) = &pod.spec else { return Vec::new() };
        let init = spec.init_containers.iter().flatten().map(|container| {
            Self::new(spec, container, if is_sidecar(container) { Role::Sidecar } else { Role::Init }, None)
        });
        let regular = spec.containers.iter().map(|container| Self::new(spec, container, Role::Regular, None));
        let ephemeral = spec.ephemeral_containers.iter().flatten().filter_map(|debug| {
            let target = debug.target_container_name.as_deref().filter(|name| !name.is_empty());
            Some(Self::new(spec, &resolve::find_container(pod, &debug.name)?, Role::Ephemeral, target))
        });
        init.chain(regular).chain(ephemeral).collect()
    }

    fn new(pod: &PodSpec, container: &Container, role: Role, target: Option<&str>) -> Self {
        let image = container.image.as_deref().unwrap_or_default();
        let hook = |pick: fn(&Lifecycle) -> &Option<LifecycleHandler>| {
            let hook = pick(container.lifecycle.as_ref()?).as_ref()?;
            Some(Arc::new(Handler::of_hook(hook, container)))
        };
        let probes = [
            (ProbeKind::Startup, &container.startup_probe),
            (ProbeKind::Liveness, &container.liveness_probe),
            (ProbeKind::Readiness, &container.readiness_probe),
        ];
        let restarts = container.resize_policy.iter().flatten().filter(|it| it.restart_policy == "RestartContainer");
        let extras = Extras {
            restart_rules: container.restart_policy_rules.clone().unwrap_or_default(),
            restart_to_resize: restarts.filter(|_| role != Role::Init).map(|it| it.resource_name.clone()).collect(),
            post_start: hook(|lifecycle| &lifecycle.post_start),
            pre_stop: hook(|lifecycle| &lifecycle.pre_stop),
            probes: probes
                .into_iter()
                .filter_map(|(kind, probe)| Some(ParsedProbe::new(kind, probe.as_ref()?, container)))
                .collect(),
            target: target.map(Into::into),
            image_volumes: ImageVolume::all_of(pod, container),
        };
        Self {
            name: container.name.as_str().into(),
            image: image.into(),
            role,
            restart: RestartPolicy::of(container.restart_policy.as_ref().or(pod.restart_policy.as_ref())),
            size: Size::of(container.resources.as_ref()),
            pull: PullPolicy::of(container.image_pull_policy.as_deref(), image),
            logs_as_message: container.termination_message_policy.as_deref() == Some("FallbackToLogsOnError"),
            extras: (extras != Extras::default()).then(|| Box::new(extras)),
        }
    }

    pub(super) fn probes(&self) -> &[ParsedProbe] {
        self.extras.as_ref().map_or(&[], |extras| &extras.probes)
    }

    pub(super) fn restart_rules(&self) -> &[ContainerRestartRule] {
        self.extras.as_ref().map_or(&[], |extras| &extras.restart_rules)
    }

    pub(super) fn has_probe(&self, kind: ProbeKind) -> bool {
        self.probes().iter().any(|probe| probe.kind == kind)
    }
}

impl ImageVolume {
    fn all_of(pod: &PodSpec, container: &Container) -> Vec<Self> {
        let is_mounted = |name: &str| container.volume_mounts.iter().flatten().any(|mount| mount.name == name);
        let volumes = pod.volumes.iter().flatten().filter_map(|volume| {
            let source = volume.image.as_ref().filter(|_| is_mounted(&volume.name))?;
            let image = source.reference.as_deref().unwrap_or_default();
            let pull = PullPolicy::of(source.pull_policy.as_deref(), image);
            Some(Self { name: volume.name.clone(), image: image.into(), pull, id: None })
        });
        volumes.collect()
    }
}

impl RestartPolicy {
    fn of(name: Option<&String>) -> Self {
        match name.map(String::as_str) {
            Some("Never") => Self::Never,
            Some("OnFailure") => Self::OnFailure,
            _ => Self::Always,
        }
    }
}

impl PullPolicy {
    /// Applies the API server's default, for a manifest that did not come through one.
    fn of(policy: Option<&str>, image: &str) -> Self {
        let last_part = image.rsplit('/').next().unwrap_or_default();
        let is_latest =
            last_part.split('@').next().is_some_and(|name| name.ends_with(":latest")) || !last_part.contains(':');
        match policy {
            Some("Always") => Self::Always,
            Some("Never") => Self::Never,
            None if is_latest => Self::Always,
            _ => Self::IfNotPresent,
        }
    }
}

impl ParsedProbe {
    fn new(kind: ProbeKind, probe: &Probe, container: &Container) -> Self {
        let or = |value: Option<i32>, default| value.filter(|value| *value > 0).map_or(default, i32::unsigned_abs);
        Self {
            kind,
            handler: Arc::new(Handler::of_probe(probe, container)),
            initial_delay: seconds(or(probe.initial_delay_seconds, 0)),
            period: seconds(or(probe.period_seconds, 10)),
            timeout: seconds(or(probe.timeout_seconds, 1)),
            success_threshold: or(probe.success_threshold, 1),
            failure_threshold: or(probe.failure_threshold, 3),
            grace: probe.termination_grace_period_seconds.map(seconds),
        }
    }
}

//! The API server's checks that backends rely on, and those that catch a slip which would change how a pod runs.

use std::collections::BTreeSet;
use std::path::{Component, Path};

use anyhow::{Context as _, ensure};
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec, Probe, SeccompProfile};

pub(super) fn check(pod: &Pod) -> anyhow::Result<()> {
    let name = pod.metadata.name.as_deref().context("metadata.name is missing")?;
    ensure!(name.len() <= 253 && name.split('.').all(is_dns_label), "{}", bad_name(name));
    let spec = pod.spec.as_ref().filter(|spec| !spec.containers.is_empty()).context("spec.containers is empty")?;
    for name in [&pod.metadata.namespace, &spec.hostname, &spec.subdomain] {
        check_names(name.iter().filter(|name| !name.is_empty()))?;
    }
    let containers = || spec.init_containers.iter().flatten().chain(&spec.containers);
    check_names(containers().map(|container| &container.name))?;
    check_names(spec.volumes.iter().flatten().map(|volume| &volume.name))?;
    ensure!(spec.ephemeral_containers.iter().all(Vec::is_empty), "ephemeralContainers cannot be set on a new pod");
    ensure!(spec.active_deadline_seconds.is_none_or(|seconds| seconds > 0), "activeDeadlineSeconds must be above 0");
    check_one_of("restartPolicy", spec.restart_policy.as_ref(), &["Always", "OnFailure", "Never"])?;
    check_one_of(
        "dnsPolicy",
        spec.dns_policy.as_ref(),
        &["ClusterFirst", "ClusterFirstWithHostNet", "Default", "None"],
    )?;
    for host in spec.volumes.iter().flatten().flat_map(|volume| &volume.host_path) {
        let path = Path::new(&host.path);
        let is_direct = path.is_absolute() && path.components().all(|part| part != Component::ParentDir);
        ensure!(is_direct, "hostPath {:?} must be absolute and free of '..'", host.path);
    }
    if let Some(context) = &spec.security_context {
        let groups = context.supplemental_groups.iter().flatten().chain(&context.fs_group);
        check_ids(groups.chain(&context.run_as_user).chain(&context.run_as_group))?;
        check_seccomp(&context.seccomp_profile)?;
    }
    for container in containers() {
        check_container(spec, container).with_context(|| format!("container {}", container.name))?;
    }
    Ok(())
}

fn check_container(spec: &PodSpec, container: &Container) -> anyhow::Result<()> {
    ensure!(container.image.as_ref().is_some_and(|image| !image.is_empty()), "image is missing");
    check_one_of("imagePullPolicy", container.image_pull_policy.as_ref(), &["Always", "IfNotPresent", "Never"])?;
    for variable in container.env.iter().flatten() {
        let is_printable = variable.name.bytes().all(|byte| matches!(byte, b' '..=b'~') && byte != b'=');
        ensure!(is_printable && !variable.name.is_empty(), "{:?} cannot name a variable", variable.name);
    }
    for mount in container.volume_mounts.iter().flatten() {
        let is_declared = spec.volumes.iter().flatten().any(|volume| volume.name == mount.name);
        ensure!(is_declared, "the pod has no volume {:?}", mount.name);
        ensure!(!mount.mount_path.is_empty(), "the mount of {} has no mountPath", mount.name);
    }
    if let Some(context) = &container.security_context {
        check_ids(context.run_as_user.iter().chain(&context.run_as_group))?;
        check_seccomp(&context.seccomp_profile)?;
    }
    check_probe("startupProbe", &container.startup_probe)?;
    check_probe("livenessProbe", &container.liveness_probe)?;
    check_probe("readinessProbe", &container.readiness_probe)
}

fn check_probe(field: &str, probe: &Option<Probe>) -> anyhow::Result<()> {
    let Some(probe) = probe else { return Ok(()) };
    let handlers = [probe.exec.is_some(), probe.http_get.is_some(), probe.tcp_socket.is_some(), probe.grpc.is_some()];
    let count = handlers.into_iter().filter(|given| *given).count();
    ensure!(count == 1, "{field} needs exactly one of exec, httpGet, tcpSocket and grpc");
    let times = [probe.initial_delay_seconds, probe.timeout_seconds, probe.period_seconds];
    let mut numbers = times.into_iter().chain([probe.success_threshold, probe.failure_threshold]).flatten();
    ensure!(numbers.all(|number| number >= 0), "{field} has a negative number");
    Ok(())
}

fn check_seccomp(profile: &Option<SeccompProfile>) -> anyhow::Result<()> {
    let kind = profile.as_ref().map(|profile| &profile.type_);
    check_one_of("seccompProfile.type", kind, &["RuntimeDefault", "Unconfined", "Localhost"])
}

fn check_ids<'a>(mut ids: impl Iterator<Item = &'a i64>) -> anyhow::Result<()> {
    let in_range = ids.all(|id| (0..=i32::MAX.into()).contains(id));
    ensure!(in_range, "runAsUser, runAsGroup, fsGroup and supplementalGroups must be from 0 to {}", i32::MAX);
    Ok(())
}

fn check_one_of(field: &str, value: Option<&String>, allowed: &[&str]) -> anyhow::Result<()> {
    let Some(value) = value else { return Ok(()) };
    ensure!(allowed.contains(&value.as_str()), "{field} {value:?} must be one of {}", allowed.join(", "));
    Ok(())
}

/// Backends make file names of these.
fn check_names<'a>(names: impl Iterator<Item = &'a String>) -> anyhow::Result<()> {
    let mut seen = BTreeSet::new();
    for name in names {
        ensure!(name.len() <= 63 && is_dns_label(name), "{}", bad_name(name));
        ensure!(seen.insert(name), "the name {name:?} is used twice");
    }
    Ok(())
}

fn is_dns_label(name: &str) -> bool {
    let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
    !name.is_empty() && name.trim_matches('-') == name && name.bytes().all(is_allowed)
}

fn bad_name(name: &str) -> String {
    format!("{name:?} is not a valid name: use up to 63 lower-case letters, digits and inner dashes")
}

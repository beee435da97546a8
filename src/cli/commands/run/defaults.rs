//! What an API server fills in when a pod is created, as far as it changes how the pod runs.

use k8s_openapi::api::core::v1::{Container, HTTPGetAction, Pod, Probe, Volume};

pub(super) fn apply(pod: &mut Pod, node: &str) {
    let metadata = &mut pod.metadata;
    let random = |length| std::iter::repeat_with(|| fastrand::digit(16)).take(length).collect::<String>();
    if let Some(prefix) = &metadata.generate_name {
        metadata.name.get_or_insert_with(|| format!("{prefix}{}", random(5)));
    }
    default_to(&mut metadata.namespace, "default");
    metadata.uid = Some([8, 4, 4, 4, 12].map(random).join("-"));

    let spec = pod.spec.get_or_insert_default();
    spec.node_name = Some(node.into());
    default_to(&mut spec.restart_policy, "Always");
    default_to(&mut spec.dns_policy, "ClusterFirst");
    default_to(&mut spec.service_account_name, spec.service_account.as_deref().unwrap_or("default"));
    let grace = spec.termination_grace_period_seconds.get_or_insert(30);
    if *grace < 0 {
        *grace = 1;
    }
    for volume in spec.volumes.iter_mut().flatten() {
        if *volume == (Volume { name: volume.name.clone(), ..Volume::default() }) {
            volume.empty_dir = Some(Default::default());
        }
    }
    spec.init_containers.iter_mut().flatten().chain(&mut spec.containers).for_each(default_container);
}

fn default_container(container: &mut Container) {
    default_to(&mut container.image_pull_policy, pull_policy(container.image.as_deref().unwrap_or_default()));
    default_to(&mut container.termination_message_path, "/dev/termination-log");
    default_to(&mut container.termination_message_policy, "File");
    for port in container.ports.iter_mut().flatten() {
        default_to(&mut port.protocol, "TCP");
    }
    if let Some(resources) = &mut container.resources {
        for (name, limit) in resources.limits.iter().flatten() {
            resources.requests.get_or_insert_default().entry(name.clone()).or_insert_with(|| limit.clone());
        }
    }
    let probes = [&mut container.startup_probe, &mut container.liveness_probe, &mut container.readiness_probe];
    probes.into_iter().flatten().for_each(default_probe);
    let hooks = container.lifecycle.iter_mut().flat_map(|hooks| [&mut hooks.post_start, &mut hooks.pre_stop]);
    hooks.flatten().flat_map(|hook| &mut hook.http_get).for_each(default_http_get);
}

fn pull_policy(image: &str) -> &'static str {
    let (name, has_digest) = image.split_once('@').map_or((image, false), |(name, _)| (name, true));
    match name.rsplit('/').next().and_then(|last| last.split_once(':')) {
        Some((_, "latest")) => "Always",
        None if !has_digest => "Always",
        _ => "IfNotPresent",
    }
}

fn default_probe(probe: &mut Probe) {
    let numbers = [
        (&mut probe.timeout_seconds, 1),
        (&mut probe.period_seconds, 10),
        (&mut probe.success_threshold, 1),
        (&mut probe.failure_threshold, 3),
    ];
    for (number, default) in numbers {
        *number = number.filter(|number| *number != 0).or(Some(default));
    }
    probe.http_get.iter_mut().for_each(default_http_get);
}

fn default_http_get(request: &mut HTTPGetAction) {
    default_to(&mut request.path, "/");
    default_to(&mut request.scheme, "HTTP");
}

fn default_to(field: &mut Option<String>, default: &str) {
    if field.as_deref().is_none_or(str::is_empty) {
        *field = Some(default.into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_tag_is_always_pulled() {
        for image in ["app", "app:latest", "localhost:5000/app", "app:latest@sha256:0"] {
            assert_eq!(pull_policy(image), "Always", "{image}");
        }
        for image in ["app:1", "localhost:5000/app:1", "app@sha256:0"] {
            assert_eq!(pull_policy(image), "IfNotPresent", "{image}");
        }
    }
}

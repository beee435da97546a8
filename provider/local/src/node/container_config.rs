//! From a container's Kubernetes spec to the config that a shim launches.

use outrigger_contract::k8s::{Container, PodSpec, ResourceRequirements, SecurityContext};
use outrigger_contract::{ContainerSpec, Error, quantity};
use rustix::thread::CapabilitySet;

use crate::linux::cgroup::Limits;
use crate::node::host::Host;
use crate::protocol::{ContainerConfig, Program, UserRequest};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const DEFAULT_CAPABILITIES: &str = "AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL MKNOD NET_BIND_SERVICE NET_RAW \
    SETFCAP SETGID SETPCAP SETUID SYS_CHROOT";

/// The config, still without its layers and volumes.
pub(crate) fn build(host: &Host, pod: &PodSpec, spec: &ContainerSpec) -> ContainerConfig {
    let container = &spec.container;
    let security = container.security_context.clone().unwrap_or_default();
    let privileged = security.privileged == Some(true);
    let mut env = spec.env.clone();
    let defaults =
        [("PATH", DEFAULT_PATH)].into_iter().chain(container.tty.filter(|tty| *tty).map(|_| ("TERM", "xterm")));
    for (name, value) in defaults {
        if !env.iter().any(|(given, _)| given == name) {
            env.push((name.into(), value.into()));
        }
    }

    let mut capabilities = capabilities(&security);
    if host.cgroup.is_none() && !host.rootless {
        // Nothing else would keep the container from the machine's disks.
        capabilities.retain(|name| name != "CAP_MKNOD");
    }
    let program = Program {
        argv: spec.argv.clone(),
        env,
        cwd: std::path::Path::new("/").join(&spec.working_dir),
        capabilities,
        no_new_privileges: security.allow_privilege_escalation == Some(false),
        seccomp: !privileged
            && security.seccomp_profile.as_ref().is_some_and(|profile| profile.type_ == "RuntimeDefault"),
        oom_score: pod_wide::oom_score(pod, container, host.memory_bytes),
        ..Program::default()
    };
    ContainerConfig {
        image: container.image.clone().unwrap_or_default(),
        image_id: spec.image.id.to_string(),
        read_only: security.read_only_root_filesystem == Some(true),
        privileged,
        unmasked: security.proc_mount.as_deref() == Some("Unmasked"),
        user: user(pod, &security, &spec.image.user),
        program,
        cpuset: host.cpuset.clone(),
        hosts: spec.hosts.clone(),
        resolv_conf: spec.resolv_conf.clone(),
        termination_log: container.termination_message_path.as_ref().filter(|path| !path.is_empty()).map(absolute),
        limits: limits(container.resources.as_ref()),
        stdin: container.stdin == Some(true),
        stdin_once: container.stdin_once == Some(true),
        tty: container.tty == Some(true),
        ..ContainerConfig::default()
    }
}

/// A path in a container, without `.` and `..`.
pub(crate) fn absolute(path: impl AsRef<std::path::Path>) -> std::path::PathBuf {
    let mut clean = std::path::PathBuf::from("/");
    for part in path.as_ref().components() {
        match part {
            std::path::Component::Normal(name) => clean.push(name),
            std::path::Component::ParentDir => drop(clean.pop()),
            _ => {}
        }
    }
    clean
}

/// Leaves the container waiting, and the same attempt is tried again.
pub(crate) fn config_error(message: String) -> Error {
    Error::retry(message).with_reason("CreateContainerConfigError")
}

fn user(pod: &PodSpec, security: &SecurityContext, of_image: &str) -> UserRequest {
    let (user, group) = match security.run_as_user {
        Some(uid) => (uid.to_string(), ""),
        None => of_image.split_once(':').map_or((of_image.into(), ""), |(user, group)| (user.into(), group)),
    };
    let policy = pod.security_context.as_ref().and_then(|context| context.supplemental_groups_policy.as_deref());
    let group = security.run_as_group.map_or(group.into(), |gid| gid.to_string());
    UserRequest { user, group, groups: pod_wide::groups(pod), strict: policy == Some("Strict") }
}

/// As containerd has it: `ALL` is added, then dropped, then single names are added, then dropped.
fn capabilities(security: &SecurityContext) -> Vec<String> {
    let asked = security.capabilities.clone().unwrap_or_default();
    let (add, drop) = (asked.add.unwrap_or_default(), asked.drop.unwrap_or_default());
    let has =
        |list: &[String], name: &str| list.iter().any(|it| it.to_ascii_uppercase().trim_start_matches("CAP_") == name);
    let kept = |name: &&str| {
        let at_first = has(&add, "ALL") || DEFAULT_CAPABILITIES.split_whitespace().any(|default| default == *name);
        security.privileged == Some(true) || (at_first && !has(&drop, "ALL") || has(&add, name)) && !has(&drop, name)
    };
    CapabilitySet::all().iter_names().map(|(name, _)| name).filter(kept).map(|name| format!("CAP_{name}")).collect()
}

/// An amount above zero. The API server has checked its form.
fn amount(list: Option<&outrigger_contract::Resources>, name: &str) -> Option<u64> {
    let text = &list?.get(name)?.0;
    let amount = if name == "cpu" { quantity::millis(text).ok()?.try_into().ok() } else { quantity::units(text).ok() };
    amount.filter(|amount| *amount > 0)
}

fn limit(resources: Option<&ResourceRequirements>, name: &str) -> Option<u64> {
    amount(resources?.limits.as_ref(), name)
}

fn request(resources: Option<&ResourceRequirements>, name: &str) -> Option<u64> {
    // A request of 0 is one too, and is how a pod overcommits.
    let requests = resources?.requests.as_ref();
    if requests.is_some_and(|list| list.contains_key(name)) { amount(requests, name) } else { limit(resources, name) }
}

pub(super) fn limits(resources: Option<&ResourceRequirements>) -> Limits {
    Limits {
        memory_bytes: limit(resources, "memory"),
        cpu_millis: limit(resources, "cpu"),
        requested_millis: request(resources, "cpu").unwrap_or_default(),
    }
}

/// What depends on the whole pod.
pub(crate) mod pod_wide {
    use super::{Container, Limits, PodSpec, amount, limit, request};

    fn containers(pod: &PodSpec) -> impl Iterator<Item = &Container> {
        pod.init_containers.iter().flatten().chain(&pod.containers)
    }

    pub(crate) fn groups(pod: &PodSpec) -> Vec<u32> {
        let Some(context) = &pod.security_context else { return Vec::new() };
        let all = context.supplemental_groups.iter().flatten().chain(&context.fs_group);
        all.filter_map(|group| u32::try_from(*group).ok()).collect()
    }

    /// The pod's own limits, and a CPU weight for the most that its containers request at one time.
    ///
    /// As on a kubelet, its containers' memory limits also limit the pod, since what a container has written to an
    /// `emptyDir` in memory outlasts the container's cgroup.
    pub(crate) fn limits(pod: &PodSpec) -> Limits {
        let own = super::limits(pod.resources.as_ref());
        let peak = outrigger_contract::resources::peak(pod, |container| {
            request(container.resources.as_ref(), "cpu").unwrap_or_default().into()
        });
        let requested_millis = u64::try_from(peak).unwrap_or(u64::MAX).max(own.requested_millis);
        let overhead = amount(pod.overhead.as_ref(), "memory").unwrap_or_default();
        let memory_bytes = own.memory_bytes.or_else(|| memory_of_containers(pod));
        Limits { requested_millis, memory_bytes: memory_bytes.map(|bytes| bytes.saturating_add(overhead)), ..own }
    }

    /// `None` unless every container has a limit.
    fn memory_of_containers(pod: &PodSpec) -> Option<u64> {
        let memory = |container: &Container| limit(container.resources.as_ref(), "memory");
        let peak = outrigger_contract::resources::peak(pod, |it| memory(it).map_or(u128::MAX, Into::into));
        u64::try_from(peak).ok().filter(|bytes| *bytes > 0)
    }

    /// The kubelet's ranking by quality of service, for when the machine runs out of memory.
    pub(super) fn oom_score(pod: &PodSpec, container: &Container, machine_bytes: u64) -> i32 {
        let of_containers = || containers(pod).map(|container| container.resources.as_ref());
        let amounts = |resources| ["cpu", "memory"].map(|name| (request(resources, name), limit(resources, name)));
        let amounts: Vec<_> = match amounts(pod.resources.as_ref()) {
            [(None, None), (None, None)] => of_containers().flat_map(amounts).collect(),
            own => own.into(),
        };
        let is_critical = pod.priority_class_name.as_deref() == Some("system-node-critical");
        if is_critical || amounts.iter().all(|(request, limit)| limit.is_some() && request == limit) {
            -997
        } else if amounts.iter().all(|(request, limit)| request.is_none() && limit.is_none()) {
            1000
        } else {
            let memory = |resources| request(resources, "memory").unwrap_or_default();
            // What the pod asks for beyond its containers is shared out among them.
            let spare = of_containers().map(memory).fold(memory(pod.resources.as_ref()), u64::saturating_sub);
            let requested =
                memory(container.resources.as_ref()).saturating_add(spare / containers(pod).count().max(1) as u64);
            1000 - (requested.saturating_mul(1000) / machine_bytes.max(1)).clamp(1, 997) as i32
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn capabilities_are_containerds() {
        let bits = |context: Value| {
            let names = capabilities(&from_value(context).unwrap());
            names.iter().map(|name| CapabilitySet::from_name(&name[4..]).unwrap().bits()).sum::<u64>()
        };
        assert_eq!(bits(json!({})), 0xa804_25fb);
        assert_eq!(bits(json!({"capabilities": {"drop": ["ALL"], "add": ["NET_BIND_SERVICE"]}})), 0x400);
        assert_eq!(bits(json!({"capabilities": {"drop": ["cap_chown"]}})), 0xa804_25fa);
        assert_eq!(bits(json!({"privileged": true, "capabilities": {"drop": ["ALL"]}})), 0x1ff_ffff_ffff);
    }

    #[test]
    fn run_as_user_replaces_the_images_user_and_group() {
        let ids = |context: Value| {
            let request = user(&PodSpec::default(), &from_value(context).unwrap(), "app:staff");
            format!("{}:{}", request.user, request.group)
        };
        assert_eq!(
            [json!({}), json!({"runAsUser": 5}), json!({"runAsGroup": 6})].map(ids),
            ["app:staff", "5:", "app:6"]
        );
    }

    #[test]
    fn the_oom_score_follows_the_quality_of_service() {
        let score = |resources: Value| {
            let pod: PodSpec = from_value(json!({"containers": [{"name": "a", "resources": resources}]})).unwrap();
            pod_wide::oom_score(&pod, &pod.containers[0], 1 << 30)
        };
        let pods =
            [json!({}), json!({"requests": {"memory": "256Mi"}}), json!({"limits": {"cpu": "1", "memory": "1Mi"}})];
        assert_eq!(pods.map(score), [1000, 750, -997]);
        let score = |mut pod: Value| {
            pod["containers"] = json!([{"name": "a"}, {"name": "b"}]);
            let pod: PodSpec = from_value(pod).unwrap();
            pod_wide::oom_score(&pod, &pod.containers[0], 1 << 30)
        };
        assert_eq!(score(json!({"resources": {"requests": {"memory": "512Mi"}}})), 750);
        assert_eq!(score(json!({"priorityClassName": "system-node-critical"})), -997);
    }

    #[test]
    fn a_pods_cpu_weight_is_the_peak_of_its_requests() {
        let cpu = |cpu| json!({"name": "c", "resources": {"requests": {"cpu": cpu}}});
        let mut sidecar = cpu("100m");
        sidecar["restartPolicy"] = "Always".into();
        let millis = |main| {
            let pod = json!({"initContainers": [cpu("700m"), sidecar, cpu("650m")], "containers": [cpu(main)]});
            pod_wide::limits(&from_value(pod).unwrap()).requested_millis
        };
        assert_eq!(["200m", "1"].map(millis), [750, 1100]);
    }

    #[test]
    fn a_pods_memory_is_limited_if_that_of_every_container_is() {
        let limited = json!({"name": "c", "resources": {"limits": {"memory": "10"}}});
        let bytes = |init: &Value| {
            let pod = json!({"initContainers": [init], "containers": [limited, limited], "overhead": {"memory": "1"}});
            pod_wide::limits(&from_value(pod).unwrap()).memory_bytes
        };
        assert_eq!([&limited, &json!({"name": "i"})].map(bytes), [Some(21), None]);
    }

    #[test]
    fn a_containers_path_stays_beneath_its_root() {
        assert_eq!(absolute("a/../../../b/./c/"), std::path::Path::new("/b/c"));
    }
}

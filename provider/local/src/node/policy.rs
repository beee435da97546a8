//! What pods may ask of this node, and what it must tell them that it cannot do.

use outrigger_contract::k8s::{Container, PodSpec};
use outrigger_contract::{Error, Feature, Result, Support};

use crate::linux::ids::IdRange;
use crate::node::container_config::pod_wide;
use crate::node::host::{Host, allow_absent_security_modules};
use crate::node::settings::{Network, Settings};
use crate::protocol::ContainerConfig;

/// Those that the kubelet allows by default, because they reach no further than the pod.
const SAFE_SYSCTLS: &str = "kernel.shm_rmid_forced net.ipv4.ip_local_port_range net.ipv4.ip_local_reserved_ports \
    net.ipv4.ip_unprivileged_port_start net.ipv4.ping_group_range net.ipv4.tcp_fin_timeout net.ipv4.tcp_keepalive_intvl \
    net.ipv4.tcp_keepalive_probes net.ipv4.tcp_keepalive_time net.ipv4.tcp_rmem net.ipv4.tcp_syncookies net.ipv4.tcp_wmem";

pub(crate) fn support(settings: &Settings, host: &Host, maps_ports: bool) -> Support {
    let shared = settings.network() == Network::Host;
    let cannot_reach_machine = !shared || host.rootless;
    let by_setting = [
        (Feature::HostPath, settings.allow_host_path, "allowHostPath", false),
        (Feature::HostNetwork, settings.allow_host_network || shared, "allowHostNetwork", false),
        (Feature::NetworkAdmin, settings.allow_host_network || cannot_reach_machine, "allowHostNetwork", false),
        (Feature::HostImage, settings.allow_host_image, "allowHostImage", false),
        (Feature::Privileged, settings.allow_privileged, "allowPrivileged", true),
        (Feature::HostPid, settings.allow_host_pid, "allowHostPID", true),
        (Feature::HostIpc, settings.allow_host_ipc, "allowHostIPC", true),
    ];
    let always = [
        Feature::SharedProcesses,
        Feature::Sysctls,
        Feature::Seccomp,
        Feature::Claims,
        Feature::ImageVolumes,
        Feature::SecurityProfiles,
        Feature::UserNamespace,
        Feature::RuntimeClass,
        Feature::Resize,
    ];
    let mut support = always.into_iter().fold(allow_absent_security_modules(Support::none()), Support::allow);
    for (feature, allowed, setting, needs_root) in by_setting {
        let able = !needs_root || host.cgroup.is_some() && !host.rootless;
        let first = if able { "" } else { "run the node as root with writable cgroups, and " };
        let remedy = format!("{first}set {setting}: true in the node's provider settings");
        support = support.allow_if(allowed && able, feature, &remedy);
    }
    let support = support.allow_if(shared || maps_ports, Feature::HostPort, "use network: cni with the portmap plugin");
    support.require(move |pod| {
        let own_network = !shared && pod.host_network != Some(true);
        if !own_network {
            check_shared_ports(pod)?;
        }
        sysctls(pod, own_network).map(drop)
    })
}

/// The pod's sysctls, as paths beneath `/proc/sys` and values.
pub(crate) fn sysctls(spec: &PodSpec, own_network: bool) -> Result<Vec<(String, String)>> {
    let asked = spec.security_context.iter().flat_map(|context| context.sysctls.iter().flatten());
    let mut allowed = Vec::new();
    for sysctl in asked {
        let name = sysctl.name.replace('/', ".");
        let why = if !SAFE_SYSCTLS.split_whitespace().any(|safe| safe == name) {
            "not allowlisted"
        } else if name.starts_with("net.") && !own_network {
            "not allowed with host net enabled"
        } else if name.starts_with("kernel.") && spec.host_ipc == Some(true) {
            "not allowed with host ipc enabled"
        } else {
            allowed.push((name.replace('.', "/"), sysctl.value.clone()));
            continue;
        };
        return Err(Error::rejected(format!("forbidden sysctl: {name:?} {why}")).with_reason("SysctlForbidden"));
    }
    Ok(allowed)
}

/// On the machine's network nothing can forward one port to another.
pub(crate) fn check_shared_ports(spec: &PodSpec) -> Result<()> {
    let mut ports = spec.containers.iter().flat_map(|container| container.ports.iter().flatten());
    match ports.find(|port| port.host_port.is_some_and(|host| host != 0 && host != port.container_port)) {
        Some(port) => Err(Error::rejected(format!(
            "ports.hostPort must equal containerPort {} on this node, whose pods share the machine's network",
            port.container_port
        ))
        .with_reason("Unsupported")),
        None => Ok(()),
    }
}

/// What the container asks for and does not get, a sentence each. `ids` are the sandbox's.
pub(crate) fn unenforced(
    host: &Host,
    ids: IdRange,
    pod: &PodSpec,
    container: &Container,
    config: &ContainerConfig,
) -> Vec<String> {
    let mut notes = unenforced_limits(host, pod, container);
    let profile = container.security_context.as_ref().and_then(|context| context.app_armor_profile.as_ref());
    if profile.is_some_and(|profile| profile.type_ != "Unconfined") {
        notes.push("appArmorProfile is not enforced: this machine has no AppArmor".into());
    }
    if host.rootless && pod.host_users == Some(false) {
        notes.push(
            "hostUsers: false gives the pod no ids of its own: without root it has those of the node's account".into(),
        );
    }
    let is_beyond = |id: &str, count: u32| id.parse::<u32>().is_ok_and(|id| id >= count);
    if ids.is_subordinate() && (is_beyond(&config.user.user, ids.users) || is_beyond(&config.user.group, ids.groups)) {
        notes.push(format!(
            "the container's user is not kept apart from root: the node's subordinate ids end at {}, so it is the \
             node's own account",
            ids.users.min(ids.groups) - 1
        ));
    }
    if pod_wide::groups(pod).iter().any(|group| !ids.has_group(*group)) {
        let cause = if ids.is_subordinate() { "are beyond the node's" } else { "need" };
        notes.push(format!("fsGroup and supplementalGroups are not enforced: they {cause} subordinate ids"));
    }
    if config.program.owns_all_files && !matches!(config.user.user.as_str(), "" | "0" | "root") {
        notes.push(
            "the owners of the image's files are not enforced: it was stored before the node had subordinate ids. \
             Remove it with `outrigger image remove`, and pull or import it again"
                .into(),
        );
    }
    notes
}

pub(crate) fn unenforced_limits(host: &Host, pod: &PodSpec, container: &Container) -> Vec<String> {
    let mut notes = Vec::new();
    let limits =
        container.resources.iter().chain(&pod.resources).flat_map(|resources| resources.limits.iter().flatten());
    for (name, _) in limits {
        let cause = match (name.as_str(), &host.cgroup) {
            ("cpu" | "memory", None) => "the node cannot write cgroups",
            ("cpu", Some(cgroup)) if cgroup.lacks_cpu() => "the node's cgroup lacks the cpu controller",
            _ => continue,
        };
        notes.push(format!("resources.limits.{name} is not enforced: {cause}"));
    }
    notes
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::linux::cgroup::Cgroup;
    use crate::protocol::UserRequest;

    fn host(root: bool) -> Host {
        let ids = if root { IdRange::ALL } else { IdRange::SINGLE };
        Host { rootless: !root, ids, cgroup: root.then(|| Cgroup(Vec::new())), cpuset: None, memory_bytes: 1 << 30 }
    }

    fn spec(mut fields: Value, mut container: Value) -> PodSpec {
        container["name"] = "main".into();
        fields["containers"] = json!([container]);
        serde_json::from_value(fields).unwrap()
    }

    #[test]
    fn each_way_to_the_machine_is_refused_with_the_setting_that_allows_it() {
        let cases = [
            ("allowHostPID", spec(json!({"hostPID": true}), json!({}))),
            ("allowHostIPC", spec(json!({"hostIPC": true}), json!({}))),
            ("allowHostNetwork", spec(json!({"hostNetwork": true}), json!({}))),
            ("allowHostPath", spec(json!({"volumes": [{"name": "v", "hostPath": {"path": "/"}}]}), json!({}))),
            ("allowHostImage", spec(json!({}), json!({"image": "host"}))),
            ("allowPrivileged", spec(json!({}), json!({"securityContext": {"privileged": true}}))),
        ];
        for (setting, pod) in cases {
            let check = |on: bool, root| {
                let settings = serde_json::from_value(json!({"network": "none", setting: on})).unwrap();
                support(&settings, &host(root), false).check(&pod)
            };
            assert!(check(false, true).unwrap_err().to_string().contains(setting));
            assert_eq!(check(true, true), Ok(()));
            assert_eq!(
                check(true, false).is_err(),
                matches!(setting, "allowHostPID" | "allowHostIPC" | "allowPrivileged")
            );
        }
    }

    #[test]
    fn the_machines_routes_are_changed_only_where_its_network_is_allowed_by_name() {
        let pod = spec(json!({}), json!({"securityContext": {"capabilities": {"add": ["NET_ADMIN"]}}}));
        let allows = |settings: Value, root| {
            support(&serde_json::from_value(settings).unwrap(), &host(root), false).check(&pod).is_ok()
        };
        assert!(!allows(json!({}), true));
        assert!(allows(json!({}), false) && allows(json!({"network": "none"}), true));
        assert!(allows(json!({"allowHostNetwork": true}), true));
    }

    #[test]
    fn only_sysctls_that_stay_in_the_pod_are_set() {
        let pod = |name| spec(json!({"securityContext": {"sysctls": [{"name": name, "value": "1"}]}}), json!({}));
        let set = sysctls(&pod("net.ipv4.tcp_syncookies"), true).unwrap();
        assert_eq!(set, [("net/ipv4/tcp_syncookies".into(), "1".into())]);
        for (name, own_network) in [("net.ipv4.tcp_syncookies", false), ("kernel.panic", true)] {
            assert_eq!(sysctls(&pod(name), own_network).unwrap_err().reason(), Some("SysctlForbidden"));
        }
    }

    #[test]
    fn a_port_is_not_remapped_on_the_machines_network() {
        let pod = |host| spec(json!({}), json!({"ports": [{"containerPort": 80, "hostPort": host}]}));
        assert!(check_shared_ports(&pod(80)).is_ok() && check_shared_ports(&pod(8080)).is_err());
    }

    #[test]
    fn what_a_node_without_root_cannot_enforce_is_said() {
        let context = json!({"securityContext": {"fsGroup": 2000}});
        let pod = spec(context, json!({"resources": {"limits": {"memory": "1Gi"}}}));
        let config = ContainerConfig {
            user: UserRequest { user: "1000".into(), ..UserRequest::default() },
            ..ContainerConfig::default()
        };
        let notes = |root, ids| unenforced(&host(root), ids, &pod, &pod.containers[0], &config);
        assert_eq!(notes(true, IdRange::ALL), [""; 0]);
        for (count, expected) in [
            (65537, &["limits.memory"][..]),
            (1, &["limits.memory", "fsGroup"]),
            (1000, &["limits.memory", "end at 999", "fsGroup"]),
        ] {
            let notes = notes(false, IdRange { users: count, groups: count });
            assert_eq!(notes.len(), expected.len(), "{notes:?}");
            assert!(notes.iter().zip(expected).all(|(note, words)| note.contains(words)), "{notes:?}");
        }
    }

    #[test]
    fn a_delegated_cgroup_does_not_allow_what_needs_root() {
        let settings = serde_json::from_value(json!({"allowHostPID": true})).unwrap();
        let host = Host { cgroup: Some(Cgroup(Vec::new())), ..host(false) };
        assert!(support(&settings, &host, false).check(&spec(json!({"hostPID": true}), json!({}))).is_err());
    }
}

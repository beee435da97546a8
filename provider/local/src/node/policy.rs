//! What pods may ask of this node, and what it must tell them that it cannot do.

use outrigger_contract::k8s::{Container, PodSpec};
use outrigger_contract::{Error, Feature, Result, Support};

use crate::node::container_config::pod_wide;
use crate::node::host::Host;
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
    let always = [Feature::SharedProcesses, Feature::Sysctls, Feature::Seccomp, Feature::Claims];
    let mut support = always.into_iter().fold(Support::none(), Support::allow);
    for (feature, allowed, setting, needs_root) in by_setting {
        let able = !needs_root || host.cgroup.is_some();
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

/// What the container asks for and does not get, a sentence each.
pub(crate) fn unenforced(host: &Host, pod: &PodSpec, container: &Container, config: &ContainerConfig) -> Vec<String> {
    let mut notes = Vec::new();
    let limits =
        container.resources.iter().chain(&pod.resources).flat_map(|resources| resources.limits.iter().flatten());
    for (name, _) in limits {
        if matches!(name.as_str(), "cpu" | "memory") && host.cgroup.is_none() {
            notes.push(format!("resources.limits.{name} is not enforced: the node cannot write cgroups"));
        }
    }
    let root = |name: &str| matches!(name, "" | "0" | "root");
    let others = !root(&config.user.user) || !root(&config.user.group) || !pod_wide::groups(pod).is_empty();
    if host.rootless && others {
        notes.push(
            "the user and groups are not enforced: the node does not run as root, so the container runs as the node's \
             own account, which it sees as uid 0"
                .into(),
        );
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
        Host { rootless: !root, cgroup: root.then(|| Cgroup(Vec::new())), runtime: None, memory_bytes: 1 << 30 }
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
    fn without_root_limits_and_users_are_said_to_be_unenforced() {
        let pod = spec(json!({}), json!({"resources": {"limits": {"memory": "1Gi"}}}));
        let config = ContainerConfig {
            user: UserRequest { user: "1000".into(), ..UserRequest::default() },
            ..ContainerConfig::default()
        };
        assert_eq!(unenforced(&host(true), &pod, &pod.containers[0], &config), [""; 0]);
        let notes = unenforced(&host(false), &pod, &pod.containers[0], &config);
        assert!(notes[0].contains("limits.memory") && notes[1].contains("user"));
    }
}

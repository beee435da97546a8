//! A pod's host name and its `/etc/hosts`.

use std::net::IpAddr;

use outrigger_contract::k8s::Pod;
use outrigger_contract::{Error, NodeFacts, Result};

use super::{name, namespace, on_host_network, spec, text};

const MAX_LABEL_LENGTH: usize = 63;
const MAX_HOSTNAME_LENGTH: usize = 64;
const LOCAL_NAMES: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\nfe00::0\tip6-localnet\n\
    fe00::0\tip6-mcastprefix\nfe00::1\tip6-allnodes\nfe00::2\tip6-allrouters\n";

/// The host name that the pod's containers see. Without a network of their own it is the node's.
pub(crate) fn hostname(pod: &Pod, node: &NodeFacts, own_network: bool) -> Result<String> {
    if !own_network {
        return Ok(node.hostname.clone());
    }
    match full_name(pod, node).filter(|_| spec(pod).set_hostname_as_fqdn == Some(true)) {
        Some(full) if full.len() > MAX_HOSTNAME_LENGTH => Err(Error::retry(format!(
            "failed to construct FQDN from pod hostname and cluster domain, FQDN {full} is too long \
             ({MAX_HOSTNAME_LENGTH} characters is the max, {} characters requested)",
            full.len()
        ))),
        Some(full) => Ok(full),
        None => Ok(short_name(pod).into()),
    }
}

pub(super) fn hosts_file(pod: &Pod, node: &NodeFacts, pod_ips: &[IpAddr]) -> String {
    let mut file = if on_host_network(pod) {
        format!("# Kubernetes-managed hosts file (host network).\n{}", node.hosts)
    } else {
        let full = full_name(pod, node).map(|full| full + "\t").unwrap_or_default();
        let own: String = pod_ips.iter().map(|ip| format!("{ip}\t{full}{}\n", short_name(pod))).collect();
        format!("# Kubernetes-managed hosts file.\n{LOCAL_NAMES}{own}")
    };
    let aliases = spec(pod).host_aliases.as_deref().unwrap_or_default();
    if !aliases.is_empty() {
        file.push_str("\n# Entries added by HostAliases.\n");
    }
    for alias in aliases {
        file.push_str(&format!("{}\t{}\n", alias.ip, alias.hostnames.as_deref().unwrap_or_default().join("\t")));
    }
    file
}

fn overridden(pod: &Pod) -> Option<&str> {
    spec(pod).hostname_override.as_deref().filter(|name| !name.is_empty())
}

fn short_name(pod: &Pod) -> &str {
    let own = Some(text(&spec(pod).hostname)).filter(|own| !own.is_empty());
    let whole = overridden(pod).or(own).unwrap_or(name(pod));
    match whole.get(..MAX_LABEL_LENGTH) {
        Some(cut) if cut.len() < whole.len() => cut.trim_end_matches(['-', '.']),
        _ => whole,
    }
}

fn full_name(pod: &Pod, node: &NodeFacts) -> Option<String> {
    let subdomain = text(&spec(pod).subdomain);
    (!subdomain.is_empty() && overridden(pod).is_none())
        .then(|| format!("{}.{subdomain}.{}.svc.{}", short_name(pod), namespace(pod), node.cluster_domain))
}

//! `fieldRef`: a pod's own fields as text.

use std::collections::BTreeMap;
use std::net::IpAddr;

use crate::k8s::Pod;
use crate::{Error, NodeFacts, Result};

/// A field as a variable, which can also tell where the pod runs.
pub fn variable(pod: &Pod, path: &str, node: &NodeFacts, pod_ips: &[IpAddr]) -> Result<String> {
    let list = |ips: &[IpAddr], most| ips.iter().take(most).map(IpAddr::to_string).collect::<Vec<_>>().join(",");
    Ok(match path {
        "spec.nodeName" | "spec.host" => node.name.clone(),
        "spec.serviceAccountName" => {
            pod.spec.as_ref().and_then(|spec| spec.service_account_name.clone()).unwrap_or_default()
        }
        "status.hostIP" => list(&node.ips, 1),
        "status.hostIPs" => list(&node.ips, usize::MAX),
        "status.podIP" => list(pod_ips, 1),
        "status.podIPs" => list(pod_ips, usize::MAX),
        _ => return metadata(pod, path),
    })
}

/// A field of the pod's metadata.
pub fn metadata(pod: &Pod, path: &str) -> Result<String> {
    let meta = &pod.metadata;
    let subscripted = path.strip_suffix("']").and_then(|path| path.split_once("['"));
    let entry = |map: &Option<BTreeMap<String, String>>, key| map.as_ref()?.get(key).cloned();
    Ok(match subscripted.map_or((path, None), |(field, key)| (field, Some(key))) {
        ("metadata.name", None) => meta.name.clone().unwrap_or_default(),
        ("metadata.namespace", None) => meta.namespace.clone().unwrap_or_default(),
        ("metadata.uid", None) => meta.uid.clone().unwrap_or_default(),
        ("metadata.labels", None) => lines(&meta.labels),
        ("metadata.annotations", None) => lines(&meta.annotations),
        ("metadata.labels", Some(key)) => entry(&meta.labels, key).unwrap_or_default(),
        ("metadata.annotations", Some(key)) => entry(&meta.annotations, key).unwrap_or_default(),
        _ => return Err(Error::retry(format!("unsupported fieldPath: {path}"))),
    })
}

fn lines(map: &Option<BTreeMap<String, String>>) -> String {
    map.iter().flatten().map(|(key, value)| format!("{key}={}", quote(value))).collect::<Vec<_>>().join("\n")
}

/// Quotes as Go's `%q` does, since that is what readers of these files undo.
fn quote(value: &str) -> String {
    let mut quoted = String::from('"');
    for character in value.chars() {
        let code = u32::from(character);
        match character {
            '"' | '\\' => quoted.extend(['\\', character]),
            '\x07'..='\r' => quoted.extend(['\\', ['a', 'b', 't', 'n', 'v', 'f', 'r'][code as usize - 7]]),
            ' '..='~' => quoted.push(character),
            '\0'..='\x7f' => quoted.push_str(&format!("\\x{code:02x}")),
            _ if is_printable(character) => quoted.push(character),
            '\0'..='\u{ffff}' => quoted.push_str(&format!("\\u{code:04x}")),
            _ => quoted.push_str(&format!("\\U{code:08x}")),
        }
    }
    quoted.push('"');
    quoted
}

/// After a first letter, Rust escapes the same Unicode categories as Go.
fn is_printable(character: char) -> bool {
    String::from_iter(['a', character]).escape_debug().count() == 2
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_quoted_as_in_go() {
        assert_eq!(quote("a\"b\\c'\n\t\x07\x1b\x7f"), r#""a\"b\\c'\n\t\a\x1b\x7f""#);
        assert_eq!(quote("ż日🙂e\u{301}"), "\"ż日🙂e\u{301}\"");
        assert_eq!(quote("\u{a0}\u{200b}\u{e0001}"), r#""\u00a0\u200b\U000e0001""#);
    }
}

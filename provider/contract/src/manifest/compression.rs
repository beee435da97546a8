//! Compresses a pod's JSON in memory. Most of a small pod is what the API server adds to every pod.
//!
//! JSON escapes every control character, so each raw one can replace a common phrase. The compressed form is never
//! stored or sent, so the phrases may change.

/// The character that replaces each phrase. Those left out can be white space between values.
const CODES: [u8; PHRASES.len()] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 14, 15, 16, 17, 18, 19, 20, 21, 22];
const PHRASES: [&str; 18] = [
    r#""creationTimestamp":""#,
    r#"","namespace":""#,
    r#""ownerReferences":[{"apiVersion":"apps/v1","blockOwnerDeletion":true,"controller":true,"kind":""#,
    r#""},"spec":{"containers":[{""#,
    r#""volumeMounts":["#,
    r#"","readOnly":true}]"#,
    r#""imagePullPolicy":"IfNotPresent","name":""#,
    r#""restartPolicy":"Always","#,
    r#""volumes":[{"name":"kube-api-access-"#,
    r#"{"apiVersion":"v1","kind":"Pod","metadata":{"#,
    r#""terminationMessagePath":"/dev/termination-log","terminationMessagePolicy":"File""#,
    r#"{"mountPath":"/var/run/secrets/kubernetes.io/serviceaccount","name":"kube-api-access-"#,
    r#""dnsPolicy":"ClusterFirst","enableServiceLinks":true,"#,
    r#""preemptionPolicy":"PreemptLowerPriority","priority":0,"#,
    r#""schedulerName":"default-scheduler","securityContext":{"#,
    r#""serviceAccount":"default","serviceAccountName":"default","terminationGracePeriodSeconds":"#,
    concat!(
        r#"{"effect":"NoExecute","key":"node.kubernetes.io/not-ready","operator":"Exists","tolerationSeconds":300},"#,
        r#"{"effect":"NoExecute","key":"node.kubernetes.io/unreachable","operator":"Exists","tolerationSeconds":300}"#,
    ),
    concat!(
        r#""projected":{"defaultMode":420,"sources":[{"serviceAccountToken":{"expirationSeconds":3607,"path":"token"}},"#,
        r#"{"configMap":{"items":[{"key":"ca.crt","path":"ca.crt"}],"name":"kube-root-ca.crt"}},{"downwardAPI":{"items":"#,
        r#"[{"fieldRef":{"apiVersion":"v1","fieldPath":"metadata.namespace"},"path":"namespace"}]}}]}"#,
    ),
];

pub(crate) fn compress(mut json: String) -> Box<str> {
    for (code, phrase) in CODES.into_iter().zip(PHRASES) {
        json = json.replace(phrase, char::from(code).encode_utf8(&mut [0]));
    }
    json.as_str().into()
}

pub(crate) fn decompress(compressed: &str) -> String {
    let mut json = String::with_capacity(2 * compressed.len());
    let mut rest = compressed;
    let phrase = |byte: u8| CODES.iter().position(|code| *code == byte).map(|index| PHRASES[index]);
    while let Some((at, phrase)) =
        rest.bytes().enumerate().filter(|(_, byte)| *byte < b' ').find_map(|(at, byte)| Some(at).zip(phrase(byte)))
    {
        json.extend([&rest[..at], phrase]);
        rest = &rest[at + 1..];
    }
    json + rest
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;
    use serde_json::json;

    use super::*;

    #[test]
    fn every_phrase_is_found_in_a_pod_as_the_api_server_completes_it() {
        let toleration =
            |key| json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300});
        let namespace =
            json!({"path": "namespace", "fieldRef": {"apiVersion": "v1", "fieldPath": "metadata.namespace"}});
        let sources = json!([
            {"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}},
            {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
            {"downwardAPI": {"items": [namespace]}},
        ]);
        let mount = json!({"name": "kube-api-access-x", "readOnly": true, "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"});
        let spec = json!({
            "containers": [{
                "imagePullPolicy": "IfNotPresent", "name": "main", "args": ["zażółć \u{0}\u{8}\t"], "volumeMounts": [mount],
                "terminationMessagePath": "/dev/termination-log", "terminationMessagePolicy": "File",
            }],
            "volumes": [{"name": "kube-api-access-x", "projected": {"defaultMode": 420, "sources": sources}}],
            "tolerations": (["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"].map(toleration)),
            "dnsPolicy": "ClusterFirst", "enableServiceLinks": true, "preemptionPolicy": "PreemptLowerPriority",
            "priority": 0, "restartPolicy": "Always", "schedulerName": "default-scheduler", "securityContext": {}, "serviceAccount": "default",
            "serviceAccountName": "default", "terminationGracePeriodSeconds": 30,
        });
        let owner =
            json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "controller": true, "blockOwnerDeletion": true});
        let metadata = json!({
            "name": "p", "namespace": "n", "uid": "u", "creationTimestamp": "2026-01-01T00:00:00Z", "ownerReferences": [owner],
        });
        let pod: Pod = serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
        let text = serde_json::to_string(&pod).unwrap();
        let compressed = compress(text.clone());
        assert_eq!(compressed.bytes().filter(u8::is_ascii_control).count(), PHRASES.len(), "{compressed:?}");
        assert_eq!(decompress(&compressed), text);
    }
}

//! Volumes, and how they follow changes.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;

use anyhow::Context;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};

use super::*;

cases!(config_map_follows_changes, optional_config_map_may_come_later, sub_path_does_not_follow_changes, config_map,
    secret_items_and_modes, secret_is_in_memory, labels_and_annotations_follow_changes, resources_as_files,
    service_account_token, no_token_where_none_is_wanted, projected, waits_for_a_missing_config_map,
    mount_failures_say_why, an_unmounted_volume_holds_nothing, sub_paths, nested_mounts, empty_dir_hides_the_image_s_files,
    memory_empty_dir, propagation_into_an_empty_dir, claim_outlives_its_pod;
    root: fs_group_on_secrets_and_tokens, fs_group_reaches_into_a_claim_by_its_policy);

/// Prints each file of the volume `v` with its mode and content.
const LIST: &str =
    "cd /v; for f in $(find -L . -type f ! -path './..*' | sort); do echo $f $(stat -Lc %a $f) $(xxd -p $f); done";

/// The lines that a script prints with `source` at `/v`.
async fn reading(c: &Case, source: Value, script: &str) -> Result<Vec<String>> {
    c.output("p", c.spec([c.sh(script).mounting()]).volume(source)).await
}

fn map_m() -> Value {
    json!({"configMap": {"name": "m"}})
}

/// A container that prints the file `/v/a` each time that it changes.
fn following_a(c: &Case) -> Value {
    let follow = r#"while :; do new=$(cat /v/a 2>/dev/null); [ "$new" = "$old" ] || echo "a is $new"; old=$new; sleep 0.5; done"#;
    c.sh(&format!("{follow} & {IDLE}")).mounting()
}

/// Waits until [`following_a`] has seen `value`. A kubelet looks at volumes once a minute, or when the pod changes.
async fn arrival(c: &Case, value: &str) -> Result<()> {
    let look = async || {
        c.patch("pods/p", json!({"metadata": {"annotations": {"nudge": fastrand::u32(..).to_string()}}})).await?;
        c.log("p", "main").await
    };
    until("the change", look, |log| log.contains(&format!("a is {value}"))).await.map(drop)
}

async fn config_map(c: &Case) -> Result<Value> {
    c.create("configmaps", "m", json!({"data": {"a": "1", "b.conf": "2\n"}, "binaryData": {"bin": "AP8K"}})).await?;
    Ok(json!(reading(c, map_m(), &format!("{LIST}; readlink a; touch new 2>/dev/null || echo read-only")).await?))
}

async fn secret_items_and_modes(c: &Case) -> Result<Value> {
    c.create("secrets", "s", json!({"stringData": {"a": "1", "b": "2", "c": "3"}})).await?;
    let items = json!([{"key": "a", "path": "deep/er/a", "mode": 0o400}, {"key": "b", "path": "b"}]);
    Ok(json!(reading(c, json!({"secret": {"secretName": "s", "items": items, "defaultMode": 0o640}}), LIST).await?))
}

async fn secret_is_in_memory(c: &Case) -> Result<Value> {
    c.create("secrets", "s", json!({"stringData": {"a": "1"}})).await?;
    let script = "stat -fc %T /v /var/run/secrets/kubernetes.io/serviceaccount";
    Ok(json!(reading(c, json!({"secret": {"secretName": "s"}}), script).await?))
}

async fn fs_group_on_secrets_and_tokens(c: &Case) -> Result<Value> {
    c.create("secrets", "s", json!({"stringData": {"a": "1"}})).await?;
    let script = "cat /v/a; echo; stat -Lc '%n %a %u:%g' /v/a /e /var/run/secrets/kubernetes.io/serviceaccount/token";
    let mounts = json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}, {"name": "e", "mountPath": "/e"}]});
    let fields = json!({
        "volumes": [{"name": "v", "secret": {"secretName": "s", "defaultMode": 0o400}}, {"name": "e", "emptyDir": {}}],
        "securityContext": {"runAsUser": 1000, "fsGroup": 3000},
    });
    Ok(json!(c.output("p", c.spec([c.sh(script).with(mounts)]).with(fields)).await?))
}

async fn config_map_follows_changes(c: &Case) -> Result<Value> {
    c.create("configmaps", "m", json!({"data": {"a": "1", "b": "1"}})).await?;
    c.start_ready("p", c.spec([following_a(c)]).volume(map_m())).await?;
    c.patch("configmaps/m", json!({"data": {"a": "2", "b": null, "c": "2"}})).await?;
    arrival(c, "2").await?;
    // Names come and go just after the content has been swapped.
    until("the new names", async || c.exec("p", "test -e /v/c && test ! -L /v/b").await, |_| true).await?;
    Ok(json!(c.exec("p", LIST).await?))
}

async fn optional_config_map_may_come_later(c: &Case) -> Result<Value> {
    c.start_ready("p", c.spec([following_a(c)]).volume(json!({"configMap": {"name": "m", "optional": true}}))).await?;
    let before = c.exec("p", "ls /v").await?;
    c.create("configmaps", "m", json!({"data": {"a": "2"}})).await?;
    arrival(c, "2").await?;
    Ok(json!([before, c.exec("p", LIST).await?]))
}

async fn sub_path_does_not_follow_changes(c: &Case) -> Result<Value> {
    c.create("configmaps", "m", json!({"data": {"a": "1"}})).await?;
    let mounts = json!([{"name": "v", "mountPath": "/v"}, {"name": "v", "mountPath": "/one", "subPath": "a"}]);
    c.start_ready("p", c.spec([following_a(c).with(json!({"volumeMounts": mounts}))]).volume(map_m())).await?;
    c.patch("configmaps/m", json!({"data": {"a": "2"}})).await?;
    arrival(c, "2").await?;
    Ok(json!(c.exec("p", "cat /one /v/a").await?))
}

async fn labels_and_annotations_follow_changes(c: &Case) -> Result<Value> {
    let items = json!([
        {"path": "labels", "fieldRef": {"fieldPath": "metadata.labels"}},
        {"path": "a", "fieldRef": {"fieldPath": "metadata.annotations['note']"}},
    ]);
    let metadata = json!({"labels": {"b": "2", "a": "1"}, "annotations": {"note": "x"}});
    c.start_with("p", metadata, c.spec([following_a(c)]).volume(json!({"downwardAPI": {"items": items}}))).await?;
    c.ready("p").await?;
    let before = c.exec("p", "cat /v/labels").await?;
    c.patch(
        "pods/p",
        json!({"metadata": {"labels": {"b": null, "c": "3"}, "annotations": {"note": "two\n\"lines\""}}}),
    )
    .await?;
    c.logged("p", "main", "a is two").await?;
    let (labels, note) = (c.exec("p", "cat /v/labels").await?, c.exec("p", "cat /v/a").await?);
    Ok(json!([before, labels, note, c.pod("p").await?.restarts("main")]))
}

async fn resources_as_files(c: &Case) -> Result<Value> {
    let items = json!([
        {"path": "cpu", "mode": 0o444, "resourceFieldRef": {"containerName": "main", "resource": "requests.cpu", "divisor": "1m"}},
        {"path": "in/name", "fieldRef": {"fieldPath": "metadata.name"}},
    ]);
    let main = c.sh(LIST).mounting().with(json!({"resources": {"requests": {"cpu": "12m"}}}));
    Ok(json!(c.output("p", c.spec([main]).volume(json!({"downwardAPI": {"items": items}}))).await?))
}

async fn service_account_token(c: &Case) -> Result<Value> {
    let script = "cd /var/run/secrets/kubernetes.io/serviceaccount; echo $(ls); cat namespace; echo; cat token";
    let lines = printed(c, c.sh(script)).await?;
    let review = c.post("/apis/authentication.k8s.io/v1/tokenreviews", json!({"spec": {"token": lines[2]}})).await?;
    let user = &review["status"]["user"];
    Ok(json!([[lines[0], lines[1]], user["username"], user["extra"]["authentication.kubernetes.io/pod-name"]]))
}

async fn no_token_where_none_is_wanted(c: &Case) -> Result<Value> {
    let spec =
        c.spec([c.sh("[ -e /var/run/secrets ] || echo none")]).with(json!({"automountServiceAccountToken": false}));
    Ok(json!(c.output("p", spec).await?))
}

async fn projected(c: &Case) -> Result<Value> {
    c.create("configmaps", "m", json!({"data": {"a": "1"}})).await?;
    let sources = json!([
        map_m(),
        {"secret": {"name": "none", "optional": true}},
        {"serviceAccountToken": {"path": "t", "audience": "vault", "expirationSeconds": 900}},
    ]);
    let lines = reading(c, json!({"projected": {"sources": sources}}), "echo $(ls /v); cat /v/t").await?;
    let claims = lines.get(1).and_then(|token| token.split('.').nth(1)).context("no token")?;
    let claims: Value = serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(claims)?)?;
    let lifetime = claims["exp"].as_i64().zip(claims["iat"].as_i64()).map(|(end, start)| end - start);
    Ok(json!([lines[0], claims["aud"], lifetime]))
}

async fn waits_for_a_missing_config_map(c: &Case) -> Result<Value> {
    c.start("p", c.spec([c.sh("cat /v/a").mounting()]).volume(map_m())).await?;
    let events = event_kinds(c, "p", "FailedMount").await?;
    let before = shape(&c.wait("p", |pod| !pod.waiting("main").is_empty()).await?);
    c.create("configmaps", "m", json!({"data": {"a": "here"}})).await?;
    Ok(json!([events, before, c.ended("p").await?.phase(), c.log("p", "main").await?]))
}

async fn mount_failures_say_why(c: &Case) -> Result<Value> {
    c.create("configmaps", "m", json!({"data": {"a": "1"}})).await?;
    let source = json!({"configMap": {"name": "m", "items": [{"key": "absent", "path": "f"}]}});
    c.start("p", c.spec([c.sh("true").mounting()]).volume(source)).await?;
    let no_key = event_message(c, "FailedMount", "absent").await?;
    c.delete("configmaps/m").await?;
    Ok(json!([no_key, event_message(c, "FailedMount", "not found").await?]))
}

async fn an_unmounted_volume_holds_nothing(c: &Case) -> Result<Value> {
    Ok(json!(c.output("p", c.spec([c.sh("echo ran")]).volume(map_m())).await?))
}

/// The lines that a container prints in a pod with the ConfigMap `m` as the volume `m`, and an empty `v`.
async fn with_map_and_scratch(c: &Case, container: Value) -> Result<Value> {
    c.create("configmaps", "m", json!({"data": {"app.conf": "from the map\n"}})).await?;
    let volumes = json!({"volumes": [map_m().named("m"), {"name": "v", "emptyDir": {}}]});
    Ok(json!(c.output("p", c.spec([container]).with(volumes)).await?))
}

async fn sub_paths(c: &Case) -> Result<Value> {
    let mounts = json!([
        {"name": "m", "mountPath": "/etc/app.conf", "subPath": "app.conf"},
        {"name": "v", "mountPath": "/all"},
        {"name": "v", "mountPath": "/part", "subPathExpr": "of/$(WHO)"},
        {"name": "v", "mountPath": "/ro", "readOnly": true},
    ]);
    let script = "cat /etc/app.conf; head -n1 /etc/group; touch /part/f; find /all -type f; touch /ro/g 2>/dev/null || echo read-only";
    with_map_and_scratch(c, c.sh(script).with(json!({"volumeMounts": mounts, "env": [{"name": "WHO", "value": "me"}]})))
        .await
}

async fn nested_mounts(c: &Case) -> Result<Value> {
    // The inner mount comes first, and one hides a file that the node itself provides.
    let mounts = json!([
        {"name": "m", "mountPath": "/v/in/side"},
        {"name": "v", "mountPath": "/v/"},
        {"name": "m", "mountPath": "/etc/hosts", "subPath": "app.conf"},
        {"name": "v", "mountPath": "relative"},
    ]);
    let script = "cat /v/in/side/app.conf /etc/hosts; touch /v/f; ls /relative";
    with_map_and_scratch(c, c.sh(script).with(json!({"volumeMounts": mounts}))).await
}

async fn empty_dir_hides_the_image_s_files(c: &Case) -> Result<Value> {
    let mounts = json!([{"name": "v", "mountPath": "/home"}, {"name": "v", "mountPath": "/sub", "subPath": "new"}]);
    with_map_and_scratch(c, c.sh("ls /home; stat -c %a /home /sub").with(json!({"volumeMounts": mounts}))).await
}

async fn memory_empty_dir(c: &Case) -> Result<Value> {
    let source = json!({"emptyDir": {"medium": "Memory", "sizeLimit": "8Mi"}});
    Ok(json!(reading(c, source, "stat -fc %T /v; df -k /v | awk 'NR==2 {print $2}'").await?))
}

async fn propagation_into_an_empty_dir(c: &Case) -> Result<Value> {
    let mount = json!({"volumeMounts": [{"name": "v", "mountPath": "/v", "mountPropagation": "HostToContainer"}]});
    Ok(json!(c.output("p", c.spec([c.sh("ls -d /v").with(mount)]).scratch()).await?))
}

/// Binds a claim to a new folder of this machine. Returns the folder, and the claim as a volume's source.
async fn claim(c: &Case) -> Result<(tempfile::TempDir, Value)> {
    let folder = tempfile::tempdir()?;
    std::fs::set_permissions(&folder, Permissions::from_mode(0o777))?;
    let class = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": c.namespace});
    let here =
        json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [c.target.node]}]});
    let volume = json!({
        "capacity": {"storage": "1Mi"},
        "local": {"path": folder.path()},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [here]}},
    });
    let volume = json!({"metadata": {"name": c.namespace}, "spec": class.clone().with(volume)});
    c.create_global("persistentvolumes", volume).await?;
    let claim = class.with(json!({"volumeName": c.namespace, "resources": {"requests": {"storage": "1Mi"}}}));
    c.create("persistentvolumeclaims", "data", json!({"spec": claim})).await?;
    Ok((folder, json!({"persistentVolumeClaim": {"claimName": "data"}})))
}

async fn fs_group_reaches_into_a_claim_by_its_policy(c: &Case) -> Result<Value> {
    let ((folder, source), mut seen) = (claim(c).await?, json!({}));
    std::fs::write(folder.path().join("f"), "")?;
    std::fs::set_permissions(folder.path().join("f"), Permissions::from_mode(0o644))?;
    std::os::unix::fs::chown(&folder, None, Some(2000))?;
    std::fs::set_permissions(&folder, Permissions::from_mode(0o2777))?;
    for (name, policy) in [("mismatch", json!("OnRootMismatch")), ("default", Value::Null)] {
        let context = json!({"securityContext": {"fsGroup": 2000, "fsGroupChangePolicy": policy}});
        let spec = c.spec([c.sh("stat -c '%a %g' /v/f").mounting()]).volume(source.clone()).with(context);
        seen[name] = json!(c.output(name, spec).await?);
        // A kubelet applies the group only to a volume that no other pod has mounted.
        c.delete(&format!("pods/{name}")).await?;
        c.gone(name).await?;
    }
    Ok(seen)
}

async fn claim_outlives_its_pod(c: &Case) -> Result<Value> {
    let (_folder, source) = claim(c).await?;
    reading(c, source.clone(), "echo kept > /v/f").await?;
    c.delete("pods/p").await?;
    c.gone("p").await?;
    Ok(json!(reading(c, source, "cat /v/f").await?))
}

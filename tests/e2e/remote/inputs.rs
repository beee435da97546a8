//! A remote pod has the identity, Services and secrets of home, and no more of them than it uses.

use anyhow::Result;
use serde_json::{Value, json};

use crate::harness::*;

const TOKEN: &str = "cat /var/run/secrets/kubernetes.io/serviceaccount/token";

pub(super) async fn user_of(c: &Case, token: &str) -> Result<Value> {
    let review = c.post("/apis/authentication.k8s.io/v1/tokenreviews", json!({"spec": {"token": token}})).await?;
    Ok(review["status"]["user"]["username"].clone())
}

pub(super) async fn check(c: &Case, tenant: &Tenant, node: &Node) -> Result<()> {
    let (far, ports) = (&tenant.far, json!({"spec": {"ports": [{"port": 80}]}}));
    far.create("services", "theirs", ports.clone()).await?;
    c.create("services", "ours", ports).await?;
    c.create("secrets", "s", json!({"stringData": {"used": "hush", "unused": "private"}})).await?;
    c.create("configmaps", "m", json!({"data": {"a": "1", "b": "1"}})).await?;
    c.create("configmaps", "all", json!({"data": {"OURS_PORT": "mine"}})).await?;
    let login =
        json!({"type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": r#"{"auths": {}}"#}});
    c.create("secrets", "pull", login).await?;

    let field = |name, path| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
    let from_secret =
        |name, secret| json!({"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": "used"}}});
    let env = [
        field("A", "metadata.name"),
        field("B", "metadata.namespace"),
        field("C", "metadata.uid"),
        from_secret("D", "s"),
    ];
    let main = c.sh(IDLE).mounting().with(json!({"env": env, "envFrom": [{"configMapRef": {"name": "all"}}]}));
    let label = json!({"path": "label", "fieldRef": {"fieldPath": "metadata.labels['l']"}});
    let sources =
        json!({"projected": {"sources": [{"configMap": {"name": "m"}}, {"downwardAPI": {"items": [label]}}]}});
    let spec = c.spec([main]).volume(sources).with(json!({"imagePullSecrets": [{"name": "pull"}]})).grace(1);
    let pod = c.start_ready("p", spec).await?;
    let (uid, name) = (pod.uid(), Tenant::name_of(&pod));

    let seen = c.exec("p", "echo $A $B $C $D $(hostname) $OURS_PORT $OURS_SERVICE_PORT ${THEIRS_PORT-none}").await?;
    assert_eq!(seen, format!("p {} {uid} hush p mine 80 none\n", c.namespace));
    let links = c.exec("p", "env | grep ^KUBERNETES_").await?;
    assert!(links.contains("KUBERNETES_SERVICE_HOST=api.home.test\n") && !links.contains("10."), "{links}");
    let token = c.exec("p", TOKEN).await?;
    assert_eq!(user_of(c, &token).await?, format!("system:serviceaccount:{}:default", c.namespace));
    assert_eq!(user_of(far, &token).await?, Value::Null);
    assert!(!far.pod(&name).await?["spec"].to_string().contains("serviceAccountToken"));
    assert_eq!(far.get(&format!("secrets/{name}.s")).await?["data"], json!({"used": "aHVzaA=="}));
    assert_eq!(far.get(&format!("secrets/{name}.pull")).await?["type"], "kubernetes.io/dockerconfigjson");
    c.event("p", "Started").await?;

    c.patch("configmaps/m", json!({"data": {"a": "2", "b": null, "c": "2"}})).await?;
    c.patch("pods/p", json!({"metadata": {"labels": {"l": "new"}}})).await?;
    let files = async || c.exec("p", "cd /v; grep . * | xargs").await;
    until("the changes", files, |files| files == "a:2 c:2 label:new\n").await?;

    // A new process asks for a new token.
    node.program.kill().await;
    node.program.start().await?;
    let renewed = until("a new token", async || c.exec("p", TOKEN).await, |new| *new != token).await?;
    assert!(user_of(c, &renewed).await?.is_string() && c.pod("p").await?.restarts("main") == 0);

    c.start("late", c.spec([c.sh("echo $D").with(json!({"env": [from_secret("D", "late")]}))])).await?;
    let waiting = c.wait("late", |pod| pod.waiting("main") == "CreateContainerConfigError").await?;
    assert_eq!(waiting.container("main")["state"]["waiting"]["message"], r#"secret "late" not found"#);
    c.create("secrets", "late", json!({"stringData": {"used": "here"}})).await?;
    let ended = c.ended("late").await?;
    c.delete("pods/p").await?;
    c.gone("p").await?;
    // Of a pod that has ended, only what holds its log stays.
    let only_the_pod = [format!("pods/{}", Tenant::name_of(&ended))];
    until("the copies to go", async || tenant.objects().await, |left| *left == only_the_pod).await?;
    assert_eq!(c.log("late", "main").await?, "here\n");
    Ok(())
}

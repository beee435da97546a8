//! Environment variables and their expansion.

use super::*;

cases!(
    expansion,
    awkward_values_stay_text,
    sources_and_precedence,
    optional_sources_may_be_absent,
    waits_for_a_missing_secret,
    waits_for_a_missing_key,
    pod_fields,
    resource_fields,
    unset_limits_are_the_node_s,
    service_links,
    odd_names_are_kept,
    fetched_values_are_not_expanded,
    the_last_of_a_name_wins,
    a_restart_reads_sources_again,
    nothing_else_is_set
);

fn values(pairs: &[(&str, &str)]) -> Vec<Value> {
    pairs.iter().map(|(name, value)| json!({"name": name, "value": value})).collect()
}

/// A script that prints `NAME=value`, or `NAME=unset`, for each of some names with spaces between them.
fn show(names: &str) -> String {
    names.split(' ').map(|name| format!("echo \"{name}=${{{name}-unset}}\"")).collect::<Vec<_>>().join("; ")
}

async fn expansion(c: &Case) -> Result<Value> {
    let env = values(&[("A", "1"), ("B", "$(A)-$(LATER)-$$(A)-$(A"), ("LATER", "2"), ("C", "$(B)$(NONE)$")]);
    let args = ["$(B)", "$(C)", "$(LATER)", "$$(A)", "$A"];
    printed(c, c.sh("").with(json!({"command": ["printf", "%s\\n"], "args": args, "env": env}))).await
}

async fn awkward_values_stay_text(c: &Case) -> Result<Value> {
    let env = values(&[("V", "a 'b' \"c\" `d` $e ; & | \\ #\n\tzażółć 日本語 "), ("EMPTY", "")]);
    printed(c, c.sh(r#"printf "[%s]" "$V" "$EMPTY""#).with(json!({"env": env}))).await
}

async fn sources_and_precedence(c: &Case) -> Result<Value> {
    c.create("configmaps", "one", json!({"data": {"A": "one", "B": "one", "C": "one"}})).await?;
    c.create("secrets", "two", json!({"stringData": {"B": "two", "C": "two"}})).await?;
    let variables = json!({
        "envFrom": [
            {"configMapRef": {"name": "one"}},
            {"secretRef": {"name": "two"}},
            {"configMapRef": {"name": "one"}, "prefix": "P_"},
        ],
        "env": [{"name": "C", "value": "own-$(A)"}, {"name": "D", "valueFrom": {"secretKeyRef": {"name": "two", "key": "B"}}}],
    });
    printed(c, c.sh(&show("A B C D P_A")).with(variables)).await
}

async fn optional_sources_may_be_absent(c: &Case) -> Result<Value> {
    c.create("configmaps", "one", json!({"data": {"A": "one"}})).await?;
    let variables = json!({
        "envFrom": [{"secretRef": {"name": "none", "optional": true}}],
        "env": [
            {"name": "X", "valueFrom": {"configMapKeyRef": {"name": "one", "key": "none", "optional": true}}},
            {"name": "Y", "valueFrom": {"secretKeyRef": {"name": "none", "key": "k", "optional": true}}},
        ],
    });
    printed(c, c.sh(&show("X Y")).with(variables)).await
}

/// The variable `X`, from the key `k` of an object.
fn x_from(kind: &str, name: &str) -> Value {
    json!({"env": [{"name": "X", "valueFrom": {kind: {"name": name, "key": "k"}}}]})
}

async fn waits_for_a_missing_secret(c: &Case) -> Result<Value> {
    stuck(c, c.sh(&show("X")).with(x_from("secretKeyRef", "late")), "CreateContainerConfigError").await?;
    let pod = c.wait("p", |pod| waiting_message(pod, "main").contains("not found")).await?;
    c.create("secrets", "late", json!({"stringData": {"k": "here"}})).await?;
    Ok(json!([shape(&pod), waiting_message(&pod, "main"), c.ended("p").await?.phase(), c.log("p", "main").await?]))
}

async fn waits_for_a_missing_key(c: &Case) -> Result<Value> {
    c.create("configmaps", "m", json!({"data": {"other": "1"}})).await?;
    stuck(c, c.sh("true").with(x_from("configMapKeyRef", "m")), "CreateContainerConfigError").await?;
    let pod = c.wait("p", |pod| waiting_message(pod, "main").contains("key")).await?;
    Ok(json!([waiting_message(&pod, "main"), event_message(c, "Failed", "key").await?]))
}

async fn pod_fields(c: &Case) -> Result<Value> {
    let paths = [
        "metadata.name",
        "metadata.namespace",
        "metadata.labels['app']",
        "metadata.annotations['a.b/c']",
        "metadata.labels['none']",
        "spec.serviceAccountName",
        "metadata.uid",
        "spec.nodeName",
        "status.hostIP",
        "status.podIP",
    ];
    let variable = |(i, path)| json!({"name": format!("F{i}"), "valueFrom": {"fieldRef": {"fieldPath": path}}});
    let env: Vec<_> = paths.iter().enumerate().map(variable).collect();
    let metadata = json!({"labels": {"app": "x"}, "annotations": {"a.b/c": "y z"}});
    c.start_with("p", metadata, c.spec([c.sh(IDLE).with(json!({"env": env}))])).await?;
    let pod = c.ready("p").await?;
    let output = c.exec("p", "for i in $(seq 0 9); do eval echo \\$F$i; done").await?;
    let lines: Vec<_> = output.lines().collect();
    let varying = [pod.uid(), &c.target.node, text(&pod["status"]["hostIP"]), text(&pod["status"]["podIP"])];
    Ok(json!([lines[..6], lines[6..] == varying]))
}

/// The variables `R0`, `R1` and so on, each from a resource and a divisor.
fn from_resources(references: &[(&str, &str)]) -> Value {
    let variable = |(i, (resource, divisor)): (usize, &(&str, &str))| json!({"name": format!("R{i}"), "valueFrom": {"resourceFieldRef": {"resource": resource, "divisor": divisor}}});
    json!({"env": references.iter().enumerate().map(variable).collect::<Vec<_>>()})
}

async fn resource_fields(c: &Case) -> Result<Value> {
    let env = from_resources(&[
        ("limits.cpu", "1"),
        ("limits.cpu", "1m"),
        ("requests.cpu", "1m"),
        ("limits.memory", "1Mi"),
        ("requests.memory", "1"),
        ("limits.memory", "1G"),
    ]);
    let resources =
        json!({"limits": {"cpu": "1250m", "memory": "0.125Gi"}, "requests": {"cpu": "0.01", "memory": "12e6"}});
    printed(c, c.sh(&show("R0 R1 R2 R3 R4 R5")).with(env).with(json!({"resources": resources}))).await
}

async fn unset_limits_are_the_node_s(c: &Case) -> Result<Value> {
    let env = from_resources(&[("limits.cpu", "1m"), ("requests.cpu", "1"), ("requests.memory", "1")]);
    let lines = printed(c, c.sh("echo $R0; echo $R1 $R2").with(env)).await?;
    let node = c.get(&c.node_path()).await?;
    let cpu = text(&node["status"]["allocatable"]["cpu"]);
    let millis = cpu.strip_suffix('m').map_or_else(|| format!("{cpu}000"), str::to_owned);
    Ok(json!([lines[0] == millis, lines[1]]))
}

async fn service_links(c: &Case) -> Result<Value> {
    c.create("services", "my-headless", json!({"spec": {"clusterIP": "None"}})).await?;
    let service =
        c.create("services", "my-db", json!({"spec": {"ports": [{"name": "sql-main", "port": 5432}]}})).await?;
    // Nothing tells when the node has seen the Service, so pods are run until one has it.
    let linked = async || {
        let name = format!("p{}", fastrand::u32(..));
        c.output(&name, c.spec([c.sh("env | grep ^MY_ | sort")])).await
    };
    let linked = until("the Service's variables", linked, |lines| !lines.is_empty()).await?;
    let linked: Vec<_> = linked.iter().map(|line| line.replace(text(&service["spec"]["clusterIP"]), "IP")).collect();
    let names = c.sh("env | grep -E '^(MY|KUBERNETES)_' | cut -d= -f1 | sort");
    Ok(json!([linked, c.output("q", c.spec([names]).with(json!({"enableServiceLinks": false}))).await?]))
}

/// The variables that a container gets, but for those of the API server's Service.
async fn environment(c: &Case, fields: Value) -> Result<Value> {
    let lines = c.output("p", c.spec([c.sh("").with(json!({"command": ["env"]})).with(fields)])).await?;
    let mut lines: Vec<_> = lines.iter().filter(|line| !line.starts_with("KUBERNETES_")).collect();
    lines.sort();
    Ok(json!(lines))
}

async fn nothing_else_is_set(c: &Case) -> Result<Value> {
    environment(c, json!({})).await
}

async fn odd_names_are_kept(c: &Case) -> Result<Value> {
    c.create("configmaps", "m", json!({"data": {"1st.key-x": "a"}, "binaryData": {"binary": "AA=="}})).await?;
    environment(c, json!({"envFrom": [{"configMapRef": {"name": "m"}}], "env": values(&[("with space", "b")])})).await
}

async fn the_last_of_a_name_wins(c: &Case) -> Result<Value> {
    let env = values(&[("A", "1"), ("A", "$(A)2"), ("PATH", "/bin:$(PATH)"), ("HOSTNAME", "own"), ("HOME", "/tmp")]);
    environment(c, json!({"env": env})).await
}

async fn fetched_values_are_not_expanded(c: &Case) -> Result<Value> {
    c.create("configmaps", "m", json!({"data": {"k": "$(k) $$"}})).await?;
    let fields = json!({"envFrom": [{"configMapRef": {"name": "m"}}], "command": ["echo", "$(X)", "$(k)"]});
    printed(c, c.sh("").with(x_from("configMapKeyRef", "m")).with(fields)).await
}

async fn a_restart_reads_sources_again(c: &Case) -> Result<Value> {
    c.create("configmaps", "m", json!({"data": {"k": "old"}})).await?;
    let main = c.sh("echo $X; sleep 1; [ $X = new ]").with(x_from("configMapKeyRef", "m"));
    c.start("p", c.spec([main]).restarting("OnFailure")).await?;
    c.logged("p", "main", "old").await?;
    c.patch("configmaps/m", json!({"data": {"k": "new"}})).await?;
    Ok(json!([c.ended("p").await?.phase(), c.log("p", "main").await?]))
}

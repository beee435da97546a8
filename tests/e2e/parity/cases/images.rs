//! Pulling images, and what their configuration means.

use super::*;

cases!(whiteouts, writes_stay_in_their_container, by_digest, absent_from_the_registry, never_pull, invalid_name,
    failures_say_why, pull_policies_in_events, a_corrected_image_starts, one_bad_image_holds_no_other_container,
    a_missing_pull_secret_is_no_obstacle, mounts_follow_links_that_lead_nowhere, volumes_of_the_image;
    root: entrypoint_and_command, user_folder_and_variables_of_the_image);

fn of_image(c: &Case, image: &str, script: &str) -> Value {
    c.sh(script).with(json!({"image": c.image(image)}))
}

async fn entrypoint_and_command(c: &Case) -> Result<Value> {
    let forms = [
        json!({"name": "neither"}),
        json!({"name": "args", "args": ["a"]}),
        json!({"name": "command", "command": ["echo", "c"]}),
        json!({"name": "both", "command": ["echo", "c"], "args": ["a"]}),
    ];
    c.start("p", c.spec(forms.map(|form| form.with(json!({"image": c.image("configured:1")}))))).await?;
    let mut seen = json!({});
    for name in c.ended("p").await?.containers().into_keys() {
        seen[name] = json!(c.log("p", name).await?);
    }
    Ok(seen)
}

async fn user_folder_and_variables_of_the_image(c: &Case) -> Result<Value> {
    printed(c, of_image(c, "configured:1", "id -u; id -g; id -G; pwd; echo $FROM_IMAGE $HOME $PATH")).await
}

async fn whiteouts(c: &Case) -> Result<Value> {
    printed(c, of_image(c, "layered:1", "find /data -type f | sort")).await
}

async fn mounts_follow_links_that_lead_nowhere(c: &Case) -> Result<Value> {
    c.create("configmaps", "m", json!({"data": {"zone": "here"}})).await?;
    let script = "ls /var/log/app; cat /usr/share/UTC; echo; grep -c nameserver /run/stub";
    let mounts =
        json!([{"name": "v", "mountPath": "/logs"}, {"name": "v", "mountPath": "/etc/localtime", "subPath": "zone"}]);
    let main = of_image(c, "linked:1", script).with(json!({"volumeMounts": mounts}));
    Ok(json!(c.output("p", c.spec([main]).volume(json!({"configMap": {"name": "m"}}))).await?))
}

async fn volumes_of_the_image(c: &Case) -> Result<Value> {
    let script = "touch /data/new /absent/new; ls /data /absent; stat -c %a /absent; touch /new 2>/dev/null || echo no";
    let main = of_image(c, "linked:1", script);
    let read_only = main.clone().with(json!({"securityContext": {"readOnlyRootFilesystem": true}}));
    Ok(json!([printed(c, main).await?, c.output("q", c.spec([read_only])).await?]))
}

async fn writes_stay_in_their_container(c: &Case) -> Result<Value> {
    let writer = c.sh("touch /etc/new; rm /etc/group").named("first");
    Ok(json!(c.output("p", c.spec([c.sh("ls /etc/new /etc/group 2>/dev/null")]).after([writer])).await?))
}

async fn by_digest(c: &Case) -> Result<Value> {
    c.start("first", c.spec([c.sh("true")])).await?;
    let first = c.ended("first").await?;
    let digest = text(&first.container("main")["imageID"]).rsplit('@').next().unwrap_or_default();
    printed(c, of_image(c, &format!("busybox@{digest}"), "echo pinned")).await
}

async fn absent_from_the_registry(c: &Case) -> Result<Value> {
    let pod = stuck(c, of_image(c, "absent:1", "true"), "ImagePullBackOff").await?;
    Ok(json!([shape(&pod), event_kinds(c, "p", "BackOff").await?]))
}

fn never_pulled(c: &Case) -> Value {
    of_image(c, "absent:2", "true").with(json!({"imagePullPolicy": "Never"}))
}

async fn never_pull(c: &Case) -> Result<Value> {
    Ok(shape(&stuck(c, never_pulled(c), "ErrImageNeverPull").await?))
}

async fn invalid_name(c: &Case) -> Result<Value> {
    Ok(shape(&stuck(c, of_image(c, "Upper::1", "true"), "InvalidImageName").await?))
}

async fn failures_say_why(c: &Case) -> Result<Value> {
    c.start("p", c.spec([never_pulled(c), of_image(c, "absent:4", "true").named("other")])).await?;
    let pod = c.wait("p", |pod| pod.waiting("main") == "ErrImageNeverPull").await?;
    // What follows is the runtime's own account.
    let failure = event_message(c, "Failed", "Failed to pull").await?;
    Ok(json!([
        waiting_message(&pod, "main"),
        event_message(c, "ErrImageNeverPull", "").await?,
        failure.split("\": ").next(),
        event_message(c, "Failed", "ErrImagePull").await?,
        event_message(c, "BackOff", "").await?,
    ]))
}

async fn pull_policies_in_events(c: &Case) -> Result<Value> {
    let always = c.sh("true").named("first").with(json!({"imagePullPolicy": "Always"}));
    c.start("p", c.spec([c.sh("true")]).after([always])).await?;
    let pulled = event_message(c, "Pulled", "Successfully").await?;
    Ok(json!([
        event_message(c, "Pulling", "").await?,
        pulled.split(" in ").next(),
        event_message(c, "Pulled", "already").await?,
    ]))
}

async fn a_corrected_image_starts(c: &Case) -> Result<Value> {
    c.start("p", c.spec([of_image(c, "absent:5", IDLE)])).await?;
    c.event("p", "Failed").await?;
    c.patch("pods/p", json!({"spec": {"containers": [{"name": "main", "image": c.image("busybox:1")}]}})).await?;
    Ok(shape(&c.ready("p").await?))
}

async fn one_bad_image_holds_no_other_container(c: &Case) -> Result<Value> {
    c.start("p", c.spec([never_pulled(c), c.sh(IDLE).named("other")])).await?;
    Ok(shape(&c.wait("p", |pod| pod.waiting("main") == "ErrImageNeverPull" && pod.is_running("other")).await?))
}

async fn a_missing_pull_secret_is_no_obstacle(c: &Case) -> Result<Value> {
    let main = c.sh("echo ran").with(json!({"imagePullPolicy": "Always"}));
    let output = c.output("p", c.spec([main]).with(json!({"imagePullSecrets": [{"name": "none"}]}))).await?;
    Ok(json!([output, event_message(c, "FailedToRetrieveImagePullSecret", "").await?]))
}

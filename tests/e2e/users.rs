//! Containers' users and their files on a node without root, with and without subordinate ids.

use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use serde_json::{Value, json};

use crate::harness::account::FIRST_SUBORDINATE_ID;
use crate::harness::hpc::Site;
use crate::harness::*;
use crate::stateful::{ALL_VERBS, grant_provisioning};

pub(crate) fn tests() -> Vec<Test> {
    let tests = [
        test!(with_subordinate_ids_ordinary_images_serve_and_owners_are_as_on_a_kubelet),
        test!(with_a_single_id_postgres_runs_as_its_user_and_keeps_its_claim_when_more_ids_come),
        test!(on_slurm_postgres_runs_as_its_user),
    ];
    tests.map(|test| test.needs_root("only root can build the images and give an account subordinate ids")).into()
}

fn server(c: &Case, name: &str) -> Value {
    json!({"name": "main", "image": c.image(&format!("{name}:1"))})
}

/// The spec of a PostgreSQL pod that keeps its data in `volume`.
fn postgres(c: &Case, volume: Value) -> Value {
    let mounts = json!([{"name": "v", "mountPath": "/var/lib/postgresql/data"}]);
    let own = json!({"volumeMounts": mounts, "env": [{"name": "PGPORT", "value": free_port().to_string()}]});
    c.spec([server(c, "postgres").with(own)]).volume(volume)
}

async fn as_postgres(spec: Value) -> Result<Value> {
    let [uid, gid] = server_images().await?;
    Ok(spec.with(json!({"securityContext": {"runAsUser": uid, "runAsGroup": gid, "fsGroup": gid}})))
}

/// Waits until the pod's database answers over TCP, and runs `sql`.
async fn query(c: &Case, pod: &str, sql: &str) -> Result<String> {
    c.logged(pod, "main", "ready to accept connections").await?;
    c.exec(pod, &format!("psql -qAt -h 127.0.0.1 -U postgres -c '{sql}'")).await
}

async fn remove_pods(c: &Case, node: &Node) -> Result<()> {
    let pods = c.pods().await?;
    c.delete("pods?gracePeriodSeconds=1").await?;
    node.cleared_of(&Vec::from_iter(pods.iter().map(Pod::uid))).await
}

async fn with_subordinate_ids_ordinary_images_serve_and_owners_are_as_on_a_kubelet() -> Result<()> {
    let ([uid, _], account) = (server_images().await?, Account::new().await?);
    let node = account.node(shared().await?, "many-users").await?.start().await?;
    node.case(async |c| {
        c.start("db", postgres(c, json!({"emptyDir": {}}))).await?;
        let probe = json!({"readinessProbe": {"tcpSocket": {"port": 80}, "periodSeconds": 1}});
        c.start_ready("web", c.spec([server(c, "nginx").with(probe)])).await?;
        let get = r#"bash -c 'exec 3<>/dev/tcp/127.0.0.1/80; printf "GET / HTTP/1.0\r\n\r\n" >&3; tail -1 <&3'"#;
        assert_eq!(c.exec("web", get).await?, "served by nginx\n");
        let owners =
            "stat -c %U /var/cache/nginx /var/lib/postgresql /etc/passwd; stat -c %U /proc/[0-9]* | grep -m1 www";
        assert_eq!(c.exec("web", owners).await?, "www-data\npostgres\nroot\nwww-data\n");
        assert_eq!(query(c, "db", "select 6 * 7").await?, "42\n");
        assert_eq!(c.exec("db", "stat -c %u /proc/1").await?, format!("{uid}\n"));
        let setuid =
            "cp /usr/bin/id /id; chmod u+s /id; setpriv --reuid=7 sh -c '/id -u; /id -ru; cat /etc/shadow || :'";
        assert_eq!(c.exec("db", setuid).await?, "0\n7\n");

        let script = format!("umask 077; mkdir /v/d; touch /v/d/f; id -u; id -G; stat -c %u:%g /v/d/f; {IDLE}");
        let ids = json!({"runAsUser": 1000, "runAsGroup": 2000, "fsGroup": 3000, "supplementalGroups": [4000]});
        let pod =
            c.start("ids", c.spec([c.sh(&script).mounting()]).scratch().with(json!({"securityContext": ids}))).await?;
        assert_eq!(c.logged("ids", "main", ":").await?, "1000\n2000 3000 4000\n1000:3000\n");
        let file = leftovers::below(&node.pod_folder(pod.uid())).into_iter().find(|path| path.ends_with("d/f"));
        assert_eq!(file.unwrap().metadata()?.uid(), FIRST_SUBORDINATE_ID + 999);

        node.program.kill().await;
        node.program.start().await?;
        until("the node to return", async || c.exec("web", get).await, |page| page == "served by nginx\n").await?;
        assert_eq!(query(c, "db", "select 1").await?, "1\n");
        remove_pods(c, &node).await
    })
    .await
}

/// Release 0.1 had a single id, and so wrote a claim's files as the account itself.
async fn with_a_single_id_postgres_runs_as_its_user_and_keeps_its_claim_when_more_ids_come() -> Result<()> {
    let ([uid, gid], account) = (server_images().await?, Account::new().await?);
    let start = async |has_ids: bool| {
        let node = account.node(shared().await?, "one-user").await?.flag("--provision-volumes");
        node.setting("subordinateIds", json!(has_ids)).start().await
    };
    let node = start(false).await?;
    node.case(async |c| {
        grant_provisioning(c, ALL_VERBS).await?;
        let class = json!({
            "metadata": {"name": c.namespace}, "provisioner": "outrigger/local", "volumeBindingMode": "WaitForFirstConsumer",
        });
        c.post("/apis/storage.k8s.io/v1/storageclasses", class).await?;
        let resources = json!({"requests": {"storage": "1Gi"}});
        let claim = json!({"storageClassName": c.namespace, "accessModes": ["ReadWriteOnce"], "resources": resources});
        c.create("persistentvolumeclaims", "data", json!({"spec": claim})).await?;
        let mut spec = as_postgres(postgres(c, json!({"persistentVolumeClaim": {"claimName": "data"}}))).await?;
        spec["securityContext"]["fsGroup"].take();
        c.start("db", spec.clone()).await?;
        query(c, "db", "create table kept as select 42").await?;
        assert_eq!(c.exec("db", "id -u; id -g").await?, format!("{uid}\n{gid}\n"));

        c.start("web", c.spec([server(c, "nginx")])).await?;
        let event = c.event("web", "SecondUserNeeded").await?;
        assert!(event["message"].as_str().unwrap().contains("runAsUser"), "{event}");
        remove_pods(c, &node).await?;

        node.program.terminate().await;
        let node = start(true).await?;
        c.start("again", spec).await?;
        assert_eq!(query(c, "again", "select * from kept").await?, "42\n");
        assert_eq!(c.exec("again", "stat -c %u /etc/passwd").await?, "0\n");
        remove_pods(c, &node).await
    })
    .await
}

async fn on_slurm_postgres_runs_as_its_user() -> Result<()> {
    let ([uid, _], site) = (server_images().await?, Site::start().await?);
    let node = site.node().await?.setting("runtime", json!("local")).start().await?;
    node.case(async |c| {
        c.start("db", as_postgres(postgres(c, json!({"emptyDir": {}}))).await?).await?;
        assert_eq!(query(c, "db", "select 6 * 7").await?, "42\n");
        assert_eq!(c.exec("db", "id -u").await?, format!("{uid}\n"));
        Ok(())
    })
    .await?;
    site.emptied().await
}

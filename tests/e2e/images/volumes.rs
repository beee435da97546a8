//! `image` volumes.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Guarded, assert_refused, password_guard};
use crate::harness::*;

pub(super) fn tests() -> Vec<Test> {
    vec![
        test!(an_image_is_mounted_read_only_whole_or_in_part),
        test!(a_volumes_pull_uses_the_pods_secrets_and_fails_as_a_containers_does),
    ]
}

/// Only a test's own cluster has the feature, which is off by default in Kubernetes 1.34.
async fn cluster() -> Result<Cluster> {
    Cluster::private(&["--feature-gates=ImageVolume=true"]).await
}

fn source(image: &str, policy: &str) -> Value {
    json!({"image": {"reference": image, "pullPolicy": policy}})
}

async fn an_image_is_mounted_read_only_whole_or_in_part() -> Result<()> {
    let cluster = cluster().await?;
    let node = cluster.node(Backend::Local).start().await?;
    let mounted = async |c: &Case| {
        let image = c.image("layered:1");
        let mounts = json!({"volumeMounts": [
            {"name": "v", "mountPath": "/v"},
            {"name": "v", "mountPath": "/part", "subPath": "data/opaque"},
            {"name": "scratch", "mountPath": "/v/nested"},
        ]});
        let volumes = [source(&image, "IfNotPresent").named("v"), json!({"name": "scratch", "emptyDir": {}})];
        c.start_ready("p", c.spec([c.sh("sleep 86400").with(mounts)]).with(json!({"volumes": volumes})).grace(1))
            .await?;
        let script =
            "find /v/data /part -type f | sort; /v/bin/echo runs; touch /v/nested/x; touch /v/x /part/new 2>&1; :";
        let files = "/part/new\n/v/data/kept\n/v/data/opaque/new\nruns\n";
        let refusals = "touch: /v/x: Read-only file system\ntouch: /part/new: Read-only file system\n";
        assert_eq!(c.exec("p", script).await?, format!("{files}{refusals}"));

        let pins = node.root.join("local/images/v1/pins").join(c.pod("p").await?.uid());
        assert_eq!(pins.read_dir()?.count(), 2, "both images are kept from collection");

        let missing = json!({"volumeMounts": [{"name": "v", "mountPath": "/v", "subPath": "absent"}]});
        c.start("missing", c.spec([c.sh("true").with(missing)]).volume(source(&image, "Never"))).await?;
        let pod = c.wait("missing", |pod| pod.waiting("main") == "CreateContainerError").await?;
        assert!(pod.container("main").to_string().contains("cannot find the subPath"), "{pod:?}");
        Ok(())
    };
    node.case(mounted).await
}

async fn a_volumes_pull_uses_the_pods_secrets_and_fails_as_a_containers_does() -> Result<()> {
    let (cluster, registry) = (cluster().await?, Guarded::start("127.0.0.1", password_guard()?).await?);
    let pulled = async |c: &Case| {
        registry.create_secrets(c).await?;
        let spec = |policy, secret| {
            let spec = c.spec([c.sh("ls /v/home").mounting()]).volume(source(&registry.image(), policy));
            spec.with(json!({"imagePullSecrets": [{"name": secret}]}))
        };
        c.start("never", spec("Never", "right")).await?;
        c.wait("never", |pod| pod.waiting("main") == "ErrImageNeverPull").await?;
        assert_eq!(c.output("right", spec("IfNotPresent", "right")).await?, ["app"]);
        assert_refused(c, "wrong", spec("Always", "wrong"), "401 Unauthorized").await
    };
    cluster.node(Backend::Local).start().await?.case(pulled).await
}

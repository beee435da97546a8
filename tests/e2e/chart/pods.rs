//! The chart's own pods, run from the image of `make image` on a `local` node.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{NO_RIGHT, case_on, install};
use crate::harness::hpc::{self, Site};
use crate::harness::*;

pub(super) fn tests() -> Vec<Test> {
    vec![
        test!(a_mock_node_runs_the_pod_of_the_notes_and_goes_with_its_release),
        test!(a_fleet_goes_with_its_release),
        test!(a_release_runs_groups_and_adopts_nodes),
        test!(a_slurm_node_logs_in_with_the_secret).needs_root("Slurm's daemons"),
        test!(a_local_node_runs_containers_inside_its_pod).needs_root("a privileged pod"),
    ]
}

/// The node that has the image. Its pods share the machine's network, where the API server and sshd are.
async fn host_node() -> Result<&'static Node> {
    static NODE: Shared<Node> = Shared::new();
    NODE.get(async {
        let ssh = ["/usr/bin/ssh".into(), hpc::tool("ssh")].into_iter().find(|path| Path::new(path).exists());
        let archive = crate::packages::make("image", &[&format!("SSH={}", ssh.unwrap_or_default())]).await?;
        let cluster = shared().await?;
        let node =
            cluster.node(Backend::Local).name("host-node").flag(format!("--pod-api-server={HOST}:{}", cluster.port));
        let node = node.setting("network", json!("host")).setting("allowPrivileged", json!(is_root())).start().await?;
        output(*BINARY, &["image", "import", &format!("--root-dir={}", node.root.display()), &archive]).await?;
        Ok(node)
    })
    .await
}

struct Release {
    cluster: &'static Cluster,
    name: &'static str,
}

impl Release {
    /// Creates the namespace, at one level of the Pod Security Standards.
    async fn prepare(name: &'static str, level: &str) -> Result<Self> {
        let release = Self { cluster: shared().await?, name };
        release.kubectl(&["create", "namespace", name]).await?;
        release.enforce(level).await?;
        Ok(release)
    }

    async fn kubectl(&self, args: &[&str]) -> Result<String> {
        self.cluster.kubectl(&[&["-n", self.name], args].concat()).await
    }

    async fn enforce(&self, level: &str) -> Result<()> {
        let label = format!("pod-security.kubernetes.io/enforce={level}");
        self.kubectl(&["label", "--overwrite", "namespace", self.name, &label]).await.map(drop)
    }

    /// Waits until the pods are ready, and returns what helm prints.
    async fn install(&self, values: Value) -> Result<String> {
        let placed = json!({
            "image": {"pullPolicy": "Never"},
            "nodeSelector": {"kubernetes.io/hostname": host_node().await?.name},
            "tolerations": [{"key": "virtual-kubelet.io/provider", "operator": "Exists"}],
            "ports": {"kubelet": free_port(), "metrics": free_port()},
        });
        let printed = install(self.cluster, self.name, placed.with(values)).await?;
        let rolled_out = within("the chart's pods", self.kubectl(&["rollout", "status", "deployment"])).await;
        let state = self.kubectl(&["get", "pods", "-o=jsonpath={..containerStatuses}"]).await?;
        rolled_out.with_context(|| state)??;
        Ok(printed)
    }

    async fn nodes(&self) -> Result<Vec<String>> {
        let selector = format!("--selector=outrigger/release={}", self.name);
        let names = self.kubectl(&["get", "nodes", &selector, "-o=jsonpath={.items[*].metadata.name}"]).await?;
        Ok(names.split_whitespace().map(String::from).collect())
    }

    /// Checks that the node has never failed or lacked a right, and that nothing of it stays.
    async fn uninstall(self) -> Result<()> {
        let log = self.kubectl(&["logs", "--selector=app.kubernetes.io/name=outrigger", "--tail=-1"]).await?;
        assert!(log.contains("registered") && !log.contains(NO_RIGHT), "{log}");
        let nodes = self.nodes().await?;
        assert!(!nodes.is_empty());
        let kubeconfig = format!("--kubeconfig={}", self.cluster.kubeconfig.display());
        output("helm", &["uninstall", self.name, "-n", self.name, &kubeconfig]).await?;
        // Until its pod has gone, the node might bring its Node back.
        let pods = async || self.kubectl(&["get", "pods", "--selector=app.kubernetes.io/name", "-o=name"]).await;
        until("the chart's pods to go", pods, String::is_empty).await?;
        let mut query = vec!["get", "nodes,leases", "-n", "kube-node-lease", "--ignore-not-found", "-o=name"];
        query.extend(nodes.iter().map(String::as_str));
        until("the Nodes and Leases to go", async || self.cluster.kubectl(&query).await, String::is_empty).await?;
        Ok(())
    }
}

async fn a_mock_node_runs_the_pod_of_the_notes_and_goes_with_its_release() -> Result<()> {
    let release = Release::prepare("virtual", "restricted").await?;
    let (certificate, key) = release.cluster.serving_certificate("virtual")?;
    let files = [format!("--cert={}", certificate.display()), format!("--key={}", key.display())];
    release.kubectl(&["create", "secret", "tls", "serving", &files[0], &files[1]]).await?;
    // A dry run, as the cluster is shared.
    let failover = json!({"enabled": true, "extraArgs": ["--dry-run"]});
    let printed = release.install(json!({"tlsSecret": "serving", "failover": failover})).await?;
    assert_eq!(release.nodes().await?, ["virtual"]);

    release.enforce("baseline").await?;
    let trial = async || release.kubectl(&["run", "trial", "--image=none", "--dry-run=server"]).await;
    until("the new level", trial, |_| true).await?;
    let commands = printed.lines().skip_while(|line| !line.contains("apply -f")).collect::<Vec<_>>().join("\n");
    let kubeconfig = format!("KUBECONFIG={}", release.cluster.kubeconfig.display());
    let answer = within("the notes' commands", output("env", &[&kubeconfig, "sh", "-ec", &commands])).await??;
    let log = release.kubectl(&["logs", "hello"]).await?;
    assert!(log.contains("started") && answer.ends_with(&log), "{answer}");
    assert_eq!(release.kubectl(&["get", "pod", "hello", "-o=jsonpath={.spec.nodeName}"]).await?, "virtual");
    let failover_log = async || release.kubectl(&["logs", "deployment/virtual-failover"]).await;
    until("the failover controller", failover_log, |log| log.contains("watching for nodes")).await?;

    // While the release stands, a deleted Node comes back, and is the release's again.
    release.kubectl(&["delete", "node", "virtual", "--wait=false"]).await?;
    until("the Node to come back", async || release.nodes().await, |nodes| nodes == &["virtual"]).await?;
    release.uninstall().await
}

async fn a_fleet_goes_with_its_release() -> Result<()> {
    let release = Release::prepare("charted-fleet", "restricted").await?;
    let values = json!({"nodeName": "many", "nodes": 3, "providerConfig": {"cpu": 7}, "nodeLabels": {"zone": "a"}});
    release.install(values).await?;
    until("three Nodes", async || release.nodes().await, |nodes| nodes == &["many-0", "many-1", "many-2"]).await?;
    let c = case_on(release.cluster, "many-2").await?;
    let node = c.get(&c.node_path()).await?;
    assert_eq!([&node["status"]["capacity"]["cpu"], &node["metadata"]["labels"]["zone"]], ["7", "a"]);
    c.start_ready("p", c.spec([c.sh(IDLE)])).await?;
    assert!(c.logs("p", &[]).await?.contains("started"));
    c.close().await?;
    release.uninstall().await
}

async fn a_release_runs_groups_and_adopts_nodes() -> Result<()> {
    let release = Release::prepare("charted-kwok", "restricted").await?;
    let settings = json!({"nodeGroups": [{"name": "grouped", "count": 1}], "podScripts": [{"exitCode": 4}]});
    release
        .install(json!({"providerConfig": settings, "manageNodes": {"labelSelector": "for in (charted-kwok)"}}))
        .await?;
    until("the group's Node", async || release.nodes().await, |nodes| nodes == &["grouped-0"]).await?;
    let affinity = release.kubectl(&["get", "deployment", release.name, "-o=jsonpath={..affinity}"]).await?;
    assert!(affinity.contains("kwok.x-k8s.io/node") && affinity.contains("outrigger/release"), "{affinity}");
    let c = case_on(release.cluster, "of-another").await?;
    let labels = json!({"for": "charted-kwok", "kubernetes.io/hostname": "of-another"});
    let taints = json!([{"key": "kwok.x-k8s.io/node", "effect": "NoSchedule"}]);
    c.create_global("nodes", json!({"metadata": {"name": "of-another", "labels": labels}, "spec": {"taints": taints}}))
        .await?;
    let lines = c.output("p", c.spec([c.sh(IDLE)])).await?;
    assert_eq!(lines.last().map(String::as_str), Some("mock: main exited with code 4"));
    c.delete("pods/p").await?;
    c.gone("p").await?;
    c.close().await?;
    release.uninstall().await
}

async fn a_slurm_node_logs_in_with_the_secret() -> Result<()> {
    host_node().await?;
    let (site, release) = (Site::start().await?, Release::prepare("charted-hpc", "restricted").await?);
    let host_key = fs::read_to_string(site.path("host.pub"))?;
    // The login host is also its own jump host.
    let config = format!("HostName 127.0.0.1\nPort {}\nUser user\nHost login\nProxyJump gate\n", site.ssh_port);
    let files = [
        format!("--from-file=id_ed25519={}", site.path("id").display()),
        format!("--from-literal=known_hosts=[127.0.0.1]:{} {host_key}", site.ssh_port),
        format!("--from-literal=config={config}"),
    ];
    release.kubectl(&["create", "secret", "generic", "login", &files[0], &files[1], &files[2]]).await?;
    let settings = json!({
        "ssh": {"destination": "login"}, "workDir": site.path("home/work"), "scratchDir": site.path("home/scratch"),
        "pollSeconds": hpc::POLL_SECONDS,
    });
    release.install(json!({"provider": "slurm", "sshSecret": "login", "providerConfig": settings})).await?;
    runs_a_pod(&release, "echo $SLURM_CLUSTER_NAME", "test").await?;
    release.uninstall().await
}

async fn a_local_node_runs_containers_inside_its_pod() -> Result<()> {
    let release = Release::prepare("nested", "privileged").await?;
    release.install(json!({"provider": "local"})).await?;
    runs_a_pod(&release, "echo $(hostname) $$$$", "p 1").await?;
    release.uninstall().await
}

async fn runs_a_pod(release: &Release, script: &str, expected: &str) -> Result<()> {
    let c = case_on(release.cluster, release.name).await?;
    assert_eq!(c.output("p", c.spec([c.sh(script)])).await?, [expected]);
    c.close().await?;
    c.gone("p").await
}

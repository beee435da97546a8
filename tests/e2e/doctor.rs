//! `outrigger doctor`, on set-ups that are healthy and on ones that are not.

use std::fs;

use anyhow::Result;
use serde_json::json;

use crate::harness::hpc::Site;
use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    vec![
        test!(a_healthy_set_up_passes_and_nothing_is_left),
        test!(a_running_node_is_called_and_goes_on),
        test!(a_port_that_is_out_of_reach_fails_with_the_cause),
        test!(a_missing_right_is_named_once_a_flag_needs_it),
        test!(a_kubelets_name_is_refused),
        test!(each_fault_has_its_line_and_its_remedy),
        test!(a_user_who_may_make_no_namespace_is_told),
        test!(slurm_is_tried_over_ssh_with_no_job)
            .needs_root("slurmd and sshd switch to the account that runs the jobs"),
    ]
}

/// What the doctor printed, with single spaces.
#[derive(Debug)]
pub(crate) struct Findings {
    lines: Vec<String>,
    code: Option<i32>,
    root: std::path::PathBuf,
}

impl Findings {
    pub(crate) async fn of(node: NodeBuilder<'_>) -> Result<Self> {
        Self::of_program(node.leading(&["doctor"])).await
    }

    async fn of_program(node: NodeBuilder<'_>) -> Result<Self> {
        let doctor = node.spawn().await?;
        let code = within("the doctor's end", doctor.program.ended()).await?.code();
        let log = doctor.program.log();
        let lines = log.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
        Ok(Self { lines, code, root: doctor.root })
    }

    /// Each pair is how a line begins, and something that it holds. No other line may be a failure.
    #[track_caller]
    pub(crate) fn are(&self, expected: &[(&str, &str)]) {
        let fits = |line: &String, (start, part): &(&str, &str)| line.starts_with(start) && line.contains(part);
        for one in expected {
            assert!(self.lines.iter().any(|line| fits(line, one)), "no {one:?} in {self:#?}");
        }
        let failures: Vec<_> = self.lines.iter().filter(|line| line.starts_with("FAIL")).collect();
        assert!(failures.iter().all(|line| expected.iter().any(|one| fits(line, one))), "{self:#?}");
        assert_eq!(self.code, Some(i32::from(!failures.is_empty())), "{self:#?}");
    }
}

fn as_administrator(cluster: &Cluster, backend: Backend) -> NodeBuilder<'_> {
    cluster.node(backend).flag(format!("--kubeconfig={}", cluster.kubeconfig.display()))
}

async fn a_kubelets_name_is_refused() -> Result<()> {
    let cluster = shared().await?;
    let test = async |c: &Case| {
        let status = json!({"nodeInfo": {"kubeletVersion": "v1.34.3"}});
        c.create_global("nodes", json!({"metadata": {"name": "taken"}, "status": status})).await?;
        let findings = Findings::of(cluster.node(Backend::Mock).name("taken")).await?;
        findings.are(&[("FAIL Node", "choose another --nodename")]);
        Ok(())
    };
    mock().await?.case(test).await
}

async fn a_healthy_set_up_passes_and_nothing_is_left() -> Result<()> {
    let cluster = shared().await?;
    let findings = Findings::of(cluster.node(Backend::Local).name("healthy")).await?;
    findings.are(&[
        ("ok kubeconfig", "system:node:healthy"),
        ("ok right", "list, watch pods with spec.nodeName=healthy"),
        ("skip right", "secrets"),
        ("ok Node", "healthy"),
        ("ok port", "is free"),
        ("skip reach", "an administrator's --kubeconfig"),
        (if is_root() { "ok cgroups" } else { "warn cgroups" }, "pods"),
        ("ok runtime", "has run a container"),
        ("ok CNI", if is_root() { "whose plugins are there" } else { "not needed" }),
    ]);
    let home = fs::read_dir(findings.root.parent().unwrap())?;
    let left: Vec<_> = home.map(|entry| entry.unwrap().file_name()).collect();
    assert!(left.iter().all(|name| ["settings.json", "resolv.conf", "cni"].iter().any(|own| name == own)), "{left:?}");
    assert_eq!(cluster.kubectl(&["get", "node", "healthy", "--ignore-not-found"]).await?, "");

    let port = free_port();
    let node = as_administrator(cluster, Backend::Mock).without("--client-ca-file").flag(format!("--port={port}"));
    Findings::of(node).await?.are(&[("ok reach", "was let in"), ("ok right", "extension-apiserver-authentication")]);
    let ports = cluster.kubectl(&["get", "nodes", "-ojsonpath={..kubeletEndpoint.Port}"]).await?;
    assert!(ports.split(' ').all(|listed| listed != port.to_string()), "the Node of the trial is left");
    Ok(())
}

async fn a_running_node_is_called_and_goes_on() -> Result<()> {
    let cluster = shared().await?;
    let node = cluster.node(Backend::Local).start().await?;
    node.case(async |c| {
        c.start_ready("p", c.spec([c.sh(IDLE)])).await?;
        let same = as_administrator(cluster, Backend::Local).name(&node.name).flag(format!("--port={}", node.port));
        let findings = Findings::of(same.flag(format!("--root-dir={}", node.root.display()))).await?;
        findings.are(&[
            ("warn port", "is in use"),
            ("ok reach", "was let in"),
            ("ok root folder", ""),
            ("ok runtime", ""),
        ]);
        assert_eq!(c.exec("p", "echo alive").await?.trim(), "alive");

        let other = cluster.node(Backend::Mock).flag(format!("--port={}", node.port));
        let findings = Findings::of(other.flag(format!("--root-dir={}", node.root.display()))).await?;
        findings.are(&[("FAIL port", "choose another --address or --port"), ("FAIL root folder", "belongs to node")]);
        Ok(())
    })
    .await
}

async fn a_port_that_is_out_of_reach_fails_with_the_cause() -> Result<()> {
    let cluster = shared().await?;
    let deaf = Findings::of(as_administrator(cluster, Backend::Mock).flag("--address=127.0.0.1")).await?;
    deaf.are(&[("FAIL reach", "connection refused; open")]);
    let (no_ca, _) = cluster.serving_certificate("no-ca")?;
    let distrustful = as_administrator(cluster, Backend::Mock).flag(format!("--client-ca-file={}", no_ca.display()));
    Findings::of(distrustful).await?.are(&[("FAIL reach", "pass its CA as --client-ca-file")]);
    Ok(())
}

async fn a_missing_right_is_named_once_a_flag_needs_it() -> Result<()> {
    let cluster = shared().await?;
    let node = cluster.node(Backend::Mock).without("--client-ca-file").flag("--provision-volumes");
    Findings::of(node.flag("--rotate-server-certificates")).await?.are(&[
        ("FAIL right list, watch configmaps named extension-apiserver-authentication", "or pass --client-ca-file"),
        ("FAIL right", "is needed for --provision-volumes: grant it to system:node:"),
        ("ok right", "certificatesigningrequests"),
    ]);
    let nobody = format!("--kubeconfig={}", cluster.user("nobody", "nobody")?.kubeconfig.display());
    Findings::of(cluster.node(Backend::Local).flag(nobody)).await?.are(&[
        ("FAIL right create nodes", "grant it to nobody"),
        ("FAIL right list, watch secrets", "grant it to nobody"),
        ("FAIL right", "grant it to nobody"),
        ("warn right", "events"),
        ("FAIL Node", "forbidden"),
    ]);
    let another = format!("--kubeconfig={}", cluster.user("system:node:another", "system:nodes")?.kubeconfig.display());
    let findings = Findings::of(cluster.node(Backend::Mock).flag(another)).await?;
    findings.are(&[("FAIL right", "pass --nodename another"), ("FAIL Node", "not allowed")]);
    Ok(())
}

async fn each_fault_has_its_line_and_its_remedy() -> Result<()> {
    let cluster = shared().await?;
    let node = cluster.node(Backend::Local).flag("--kubeconfig=/no/such/file").flag("--os=windows");
    let node = node.setting("network", json!("cni")).setting("cniConfDir", json!("/no/such/folder"));
    Findings::of(node).await?.are(&[
        ("FAIL flags", "leave out --os"),
        ("FAIL kubeconfig", "/no/such/file"),
        ("skip cluster", "rights"),
        ("ok runtime", "has run a container"),
        ("FAIL CNI", if is_root() { "set cniConfDir" } else { "needs root" }),
    ]);
    let node = cluster.node(Backend::Mock).flag("--node-labels=node-role.kubernetes.io/master=");
    let findings = Findings::of(node.setting("memory", json!("8GB"))).await?;
    findings.are(&[("FAIL Node", "node-role.kubernetes.io/master"), ("FAIL settings", "8GB")]);
    let file = scratch("groups").join("fleet.yaml");
    fs::write(&file, "nodeGroups: [{name: a, count: 1, memory: 8GB}]")?;
    let node = cluster.node(Backend::Mock).flag(format!("--provider-config={}", file.display()));
    Findings::of(node).await?.are(&[("FAIL settings", "nodeGroups[0].memory")]);
    Ok(())
}

async fn a_user_who_may_make_no_namespace_is_told() -> Result<()> {
    let forbid =
        r#"mount -t tmpfs none /sys/fs/cgroup; echo 0 >/proc/sys/user/max_user_namespaces; exec "$0" doctor "$@""#;
    let node = shared().await?.node(Backend::Local).setting("network", json!("host"));
    let findings =
        Findings::of_program(node.program("unshare".as_ref()).leading(&["-Urm", "sh", "-ec", forbid, *BINARY])).await?;
    findings.are(&[("FAIL user namespaces", "user.max_user_namespaces"), ("warn cgroups", "not enforced")]);

    // This kernel may have no AppArmor, so the sysctl of Ubuntu's is a plain file.
    let restrict = format!(
        "cd /proc/sys/kernel; boot=$(cat random/boot_id); mount -t tmpfs sysctls .; cd $PWD; mkdir random
        echo $boot >random/boot_id; echo 1 >apparmor_restrict_unprivileged_userns; cd /; {forbid}"
    );
    let node = shared().await?.node(Backend::Local).setting("network", json!("host")).program("unshare".as_ref());
    let findings = Findings::of_program(node.leading(&["-Urm", "sh", "-c", &restrict, *BINARY])).await?;
    findings.are(&[("FAIL user namespaces", "{ userns, }` to /etc/apparmor.d/outrigger")]);
    Ok(())
}

async fn slurm_is_tried_over_ssh_with_no_job() -> Result<()> {
    let site = Site::start().await?;
    let healthy = [
        ("ok ssh", "user@127.0.0.1"),
        ("ok agent", ""),
        ("ok Slurm", "16 CPUs"),
        ("ok sbatch", ""),
        ("skip runtime", ""),
    ];
    Findings::of(site.node().await?).await?.are(&healthy);
    let unknown = site.node().await?.setting("sbatch", json!({"constraint": "none-has-it"}));
    Findings::of(unknown).await?.are(&[("ok Slurm", ""), ("FAIL sbatch", "Invalid feature")]);
    let unknown = site.node().await?.setting("workDir", json!("/not/the/accounts"));
    Findings::of(unknown).await?.are(&[("ok ssh", ""), ("FAIL agent", "workDir")]);
    let closed = json!({"destination": "user@127.0.0.1", "args": ["-Fnone", "-p", free_port().to_string()]});
    Findings::of(site.node().await?.setting("ssh", closed)).await?.are(&[("FAIL ssh", "Connection refused")]);
    assert_eq!(fs::read_dir(site.path("home/work"))?.count(), 0);
    assert_eq!(site.slurm("squeue", &["-h", "--states=all"]).await?, "");
    Ok(())
}

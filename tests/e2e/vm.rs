//! A `local` node in a virtual machine with systemd and cgroup v2, which the tests' own machine may have neither of.
//!
//! A boot is costly, so it is one test. Each of its parts starts the node in one way, and leaves no pod behind.

mod guest;

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use self::guest::{Guest, HOST_LOOPBACK};
use crate::harness::{
    BINARY, Case, Cluster, Fields, HOST, IDLE, Pod, REGISTRY, Target, Test, free_port, registry, test,
};

pub(crate) fn tests() -> Vec<Test> {
    let test = test!(limits_hold_and_pods_survive_under_systemd_with_cgroup_v2);
    let test = test.needs_root("only root can build the guest's disk").time_limit(Duration::from_secs(1500));
    if cfg!(target_arch = "x86_64") { vec![test] } else { Vec::new() }
}

const NODE: &str = "vm";
const UNIT: &str = "outrigger@vm";

/// Prints the limits that a container sees.
const LIMITS: &str = "cd /sys/fs/cgroup; cat cpu.max cpu.weight memory.max memory.swap.max";
const EXPECTED_LIMITS: &str = "50000 100000\n12\n67108864\n0\n";
const MEMORY_LIMIT: u64 = 64 << 20;
const HELD: u64 = 8 << 20;
/// Needs twice the limit.
const EXCEED_MEMORY: &str = "dd if=/dev/zero of=/dev/null bs=128M count=1";

async fn limits_hold_and_pods_survive_under_systemd_with_cgroup_v2() -> Result<()> {
    // A token comes with bindings, which other tests must not see.
    let cluster = &Cluster::private(&[]).await?;
    registry().await?;
    let (port, registry) = (free_port(), REGISTRY.replace("localhost", HOST_LOOPBACK));
    let kubeconfig = cluster.user(&format!("system:node:{NODE}"), "system:nodes")?.flattened().await?;
    let settings = json!({"allowPrivileged": true, "images": {"plainHttpRegistries": [registry]}}).to_string();
    let flags = format!(
        "--provider-config=/etc/outrigger/vm.yaml --client-ca-file=/etc/outrigger/ca.crt --node-ip={HOST} \
         --port={port} --startup-timeout=0s"
    );
    let guest = Guest::boot(
        &[
            ("/usr/local/bin/outrigger", &fs::read(*BINARY)?),
            ("/etc/systemd/system/outrigger@.service", include_bytes!("../../examples/outrigger@.service")),
            ("/etc/outrigger/ca.crt", &fs::read(&cluster.ca_file)?),
            ("/etc/outrigger/vm.env", format!("OUTRIGGER_FLAGS={flags}\n").as_bytes()),
            ("/etc/outrigger/vm.kubeconfig", kubeconfig.as_bytes()),
            ("/etc/outrigger/vm.yaml", settings.as_bytes()),
        ],
        port,
    )
    .await?;
    assert_eq!(guest.run("stat -f -c %T /sys/fs/cgroup").await?, "cgroup2fs");

    let target = Target { kubeconfig: cluster.kubeconfig.clone(), node: NODE.into(), registry };
    Case::run(target, async |case| {
        let vm = Vm { guest, case };
        // This goes first: once the unit is loaded, systemd keeps every controller on for its sake.
        started_by_hand(&vm, &flags).await.context("started by hand")?;
        started_by_the_unit(&vm).await.context("started by the unit")?;
        joined_by_an_ordinary_user(&vm, cluster, port).await.context("joined by an ordinary user")
    })
    .await
}

/// At a reload, systemd turns off the controllers that none of its units needs.
async fn started_by_hand(vm: &Vm<'_>, flags: &str) -> Result<()> {
    let node = format!("outrigger --nodename={NODE} --kubeconfig=/etc/outrigger/vm.kubeconfig {flags}");
    let pid = vm.guest.run(&format!("{node} >/dev/console 2>&1 & echo $!")).await?;
    vm.node_answers().await?;
    let controllers = "cat /sys/fs/cgroup/cgroup.subtree_control";
    let left = vm.guest.run(&format!("systemctl daemon-reload; {controllers}")).await?;
    ensure!(!left.contains("cpu"), "systemd left the controllers {left}, so what follows would show nothing");

    vm.start("by-hand", vm.case.spec([vm.limited(IDLE)])).await?;
    assert_eq!(vm.exec("by-hand", LIMITS).await?, EXPECTED_LIMITS);
    // So it does when the last unit that needed one stops.
    vm.guest
        .run("systemd-run -u other -p CPUQuota=10% sleep 3600; systemctl stop other; systemctl daemon-reload")
        .await?;
    assert_eq!(vm.exec("by-hand", LIMITS).await?, EXPECTED_LIMITS);
    limits_follow_a_resize(vm, "by-hand").await?;

    vm.delete_pods().await?;
    vm.guest.run(&format!("kill {pid}; while kill -0 {pid}; do sleep 1; done")).await.map(drop)
}

async fn started_by_the_unit(vm: &Vm<'_>) -> Result<()> {
    vm.guest.run(&format!("systemctl start {UNIT}")).await?;
    vm.node_answers().await?;
    // It uses CPU until it has been held back, and exceeds its memory on SIGUSR1.
    let script = format!(
        "dd if=/dev/zero of=/dev/shm/held bs={HELD} count=1 2>/dev/null
        until grep -q '^nr_throttled [1-9]' /sys/fs/cgroup/cpu.stat; do :; done
        trap '{EXCEED_MEMORY}' USR1; echo throttled; {IDLE}"
    );
    vm.start("limited", vm.case.spec([vm.limited(&script)]).restarting("Always")).await?;
    vm.guest.until("throttling", async || vm.case.log("limited", "main").await, |log| log == "throttled\n").await?;
    usage_is_reported(vm).await?;
    memory_and_devices_are_limited(vm).await?;
    a_pod_survives_with_its_limits(vm).await?;

    // Neither its pods' lack of memory nor anything else has ended the node.
    assert_eq!(vm.guest.run(&format!("systemctl show {UNIT} --value -p NRestarts")).await?, "0");
    vm.delete_pods().await
}

async fn joined_by_an_ordinary_user(vm: &Vm<'_>, cluster: &Cluster, port: u16) -> Result<()> {
    let reset = format!("systemctl stop {UNIT}; outrigger reset --yes");
    vm.guest.run(&format!("{reset}; useradd -m ann; systemctl start dbus.socket systemd-logind")).await?;
    cluster.kubectl(&["delete", "node", NODE]).await?;
    // Without polkit, only root may let her services outlast her session.
    vm.guest.run("loginctl enable-linger ann; systemctl start user@1000").await?;
    let in_session = async |script: &str| vm.guest.run(&format!("su -l ann -c '{script}'")).await;
    let flags = format!("--nodename={NODE} --provider-config=/etc/outrigger/vm.yaml --node-ip={HOST} --port={port}");
    let join = crate::joining::join_arguments(cluster, &[]).await?.join(" ");
    let joined = in_session(&format!("outrigger {join} {flags} --startup-timeout=0s")).await?;
    ensure!(joined.contains("is Ready"), "{joined}");

    let limited = async |name: &str| {
        let mut containers = [vm.limited(&format!("chown 7 /tmp; {IDLE}")), vm.limited(EXCEED_MEMORY).named("greedy")];
        // Both pods must fit on the guest's one CPU.
        containers[1]["resources"]["requests"]["cpu"] = "10m".into();
        vm.start(name, vm.case.spec(containers)).await?;
        assert_oom_killed(vm.wait(name, |pod| pod.is_terminated("greedy")).await?.end("greedy"));
        assert_eq!(vm.exec(name, &format!("{LIMITS}; stat -c %u /tmp")).await?, format!("{EXPECTED_LIMITS}7\n"));
        anyhow::Ok(())
    };
    limited("by-service").await?;
    // Started by hand, it asks for a scope, and adopts the service's pod.
    let by_hand = format!("outrigger {flags} --kubeconfig=.config/outrigger/{NODE}.kubeconfig --startup-timeout=0s");
    let pid = in_session(&format!("systemctl --user stop {UNIT}; {by_hand} >log 2>&1 </dev/null & echo $!")).await?;
    limited("by-session").await?;
    assert!(vm.exec("by-service", LIMITS).await?.starts_with(EXPECTED_LIMITS));
    limits_follow_a_resize(vm, "by-service").await?;

    in_session(&format!("kill {pid}; while kill -0 {pid}; do sleep 1; done; outrigger reset --yes")).await?;
    let left =
        async || vm.guest.run("find /sys/fs/cgroup -name 'pod-*'; find ~ann ! -type d -path '*outrigger*'").await;
    vm.guest.until("all of the node to go", left, String::is_empty).await.map(drop)
}

async fn limits_follow_a_resize(vm: &Vm<'_>, pod: &str) -> Result<()> {
    let main = json!({"name": "main", "resources": {"limits": {"cpu": "400m", "memory": "96Mi"}}});
    vm.case.patch(&format!("pods/{pod}/resize"), json!({"spec": {"containers": [main]}})).await?;
    vm.wait(pod, |pod| pod.container("main")["resources"]["limits"]["memory"] == "96Mi").await?;
    assert_eq!(vm.exec(pod, LIMITS).await?, "40000 100000\n12\n100663296\n0\n");
    Ok(())
}

async fn usage_is_reported(vm: &Vm<'_>) -> Result<()> {
    let look = async || vm.case.get(&format!("{}/proxy/stats/summary", vm.case.node_path())).await;
    let summary = vm.guest.until("usage", look, |summary| summary["pods"][0]["containers"][0].is_object()).await?;
    let container = &summary["pods"][0]["containers"][0];
    let cpu = container["cpu"]["usageCoreNanoSeconds"].as_u64().context("no use of CPU")?;
    let memory = container["memory"]["workingSetBytes"].as_u64().context("no use of memory")?;
    let by_now = vm.exec("limited", "sed -n 's/^usage_usec //p' /sys/fs/cgroup/cpu.stat").await?;
    // It was throttled, so it has used at least one period's quota of 50 ms.
    assert!((40_000..=by_now.trim().parse()?).contains(&(cpu / 1000)), "{container}, and later {by_now}");
    assert!((HELD..=MEMORY_LIMIT).contains(&memory), "{container}");
    assert!(summary["node"]["memory"]["workingSetBytes"].as_u64() > Some(memory), "{summary}");
    Ok(())
}

async fn memory_and_devices_are_limited(vm: &Vm<'_>) -> Result<()> {
    // Device 1:11 is the kernel's log. It is opened, and nothing is written.
    let script = r#"opens() { (exec 3>>$1) 2>/dev/null && echo $1 opens || echo $1 refused; }
        for name in null zero full random urandom ptmx; do test -c /dev/$name && opens /dev/$name; done
        for path in /made /dev/made /v/made; do rm -f $path; mknod $path c 1 11 && opens $path; done
        test -b /dev/vda && echo the disk is there; true"#;
    let unprivileged = vm.case.sh(script).mounting();
    let privileged = unprivileged.clone().named("privileged").with(json!({"securityContext": {"privileged": true}}));
    // The two would race for one name in one volume.
    let privileged = privileged.with(json!({"volumeMounts": [{"name": "v", "mountPath": "/v", "subPath": "own"}]}));
    let containers = [unprivileged, privileged, vm.limited(EXCEED_MEMORY).named("greedy")];
    vm.case.start("short", vm.case.spec(containers).scratch()).await?;
    let pod = vm.wait("short", Pod::has_ended).await?;
    assert_oom_killed(pod.end("greedy"));

    let standard = ["null", "zero", "full", "random", "urandom", "ptmx"].map(|name| format!("/dev/{name} opens\n"));
    for (container, made, disk) in [("main", "refused", ""), ("privileged", "opens", "the disk is there\n")] {
        let made = ["/made", "/dev/made", "/v/made"].map(|path| format!("{path} {made}\n"));
        let log = vm.guest.until("a log", async || vm.case.log("short", container).await, |_| true).await?;
        assert_eq!(log, standard.concat() + &made.concat() + disk, "in {container}");
    }
    Ok(())
}

async fn a_pod_survives_with_its_limits(vm: &Vm<'_>) -> Result<()> {
    let main_pid = format!("systemctl show {UNIT} --value -p MainPID");
    let (node, before) = (vm.guest.run(&main_pid).await?, vm.case.pod("limited").await?);
    // The last line is when the container's first process started.
    let script = format!("{LIMITS}; cut -d ' ' -f 22 /proc/1/stat");
    let seen = vm.exec("limited", &script).await?;
    assert!(seen.starts_with(EXPECTED_LIMITS), "{seen}");
    for command in [&format!("restart {UNIT}"), "daemon-reload"] {
        assert_ne!(vm.guest.run(&format!("systemctl {command}; {main_pid}")).await?, node);
        assert_eq!(vm.exec("limited", &script).await?, seen, "after {command}");
        let after = vm.case.pod("limited").await?;
        for field in ["containerID", "restartCount", "state"] {
            assert_eq!(after.container("main")[field], before.container("main")[field], "after {command}");
        }
    }

    // The command may be killed with its container, so its own end means nothing.
    let exceed = async || {
        let pod = vm.case.pod("limited").await?;
        if pod.is_running("main") && pod.restarts("main") == 0 {
            vm.case.exec("limited", "kill -USR1 1").await?;
        }
        Ok(pod)
    };
    let restarted = |pod: &Pod| pod.restarts("main") > 0 && pod.is_running("main");
    let pod = vm.guest.until("the container to exceed its memory", exceed, restarted).await?;
    assert_oom_killed(&pod.container("main")["lastState"]["terminated"]);
    Ok(())
}

#[track_caller]
fn assert_oom_killed(end: &Value) {
    assert_eq!((&end["reason"], &end["exitCode"]), (&json!("OOMKilled"), &json!(137)), "{end}");
}

/// The guest, and a namespace whose pods run in it.
///
/// No wait asks for readiness, which the cluster takes away if a stall costs the node its Lease.
struct Vm<'a> {
    guest: Guest,
    case: &'a Case,
}

impl Vm<'_> {
    /// A container `main` that should see [`EXPECTED_LIMITS`].
    fn limited(&self, script: &str) -> Value {
        let resources = json!({"limits": {"cpu": "500m", "memory": "64Mi"}, "requests": {"cpu": "300m"}});
        self.case.sh(script).with(json!({"resources": resources}))
    }

    async fn node_answers(&self) -> Result<()> {
        let look = async || self.case.get(&format!("{}/proxy/pods", self.case.node_path())).await;
        self.guest.until("the node's API", look, |_| true).await.map(drop)
    }

    async fn wait(&self, name: &str, accept: impl Fn(&Pod) -> bool) -> Result<Pod> {
        self.guest.until(&format!("pod {name}"), async || self.case.pod(name).await, accept).await
    }

    async fn start(&self, name: &str, spec: Value) -> Result<()> {
        self.case.start(name, spec).await?;
        self.wait(name, |pod| pod.is_running("main")).await.map(drop)
    }

    /// The output of a script that changes nothing, and so can be tried until the node takes it.
    async fn exec(&self, pod: &str, script: &str) -> Result<String> {
        self.guest.until("a command", async || self.case.exec(pod, script).await, |_| true).await
    }

    /// Deletes every pod, and waits until their cgroups have gone too.
    async fn delete_pods(&self) -> Result<()> {
        self.case.delete("pods?gracePeriodSeconds=1").await?;
        self.guest.until("the pods to go", async || self.case.pods().await, Vec::is_empty).await?;
        let look = async || self.guest.run("find /sys/fs/cgroup -maxdepth 1 -name 'outrigger-*'").await;
        self.guest.until("the pods' cgroups to go", look, String::is_empty).await.map(drop)
    }
}

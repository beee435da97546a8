//! A pod on `local` reaches nothing of the machine's, and what it makes the node spend is bounded.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    let with_cgroups = |test: Test| test.needs_root("it needs cgroups");
    vec![
        test!(a_tracer_finds_nothing_of_the_machines_while_others_join),
        test!(volumes_of_files_are_bounded_by_the_memory_limit),
        test!(the_objects_behind_variables_are_bounded_too),
        with_cgroups(test!(a_flood_of_output_costs_the_shim_less_than_the_cpu_limit)),
        with_cgroups(test!(folders_in_memory_count_after_their_writer_has_ended)),
        with_cgroups(test!(a_pod_has_at_most_half_of_the_machines_processes)),
        with_cgroups(test!(pod_max_pids_stops_a_pod_from_forking)),
    ]
}

const WATCH: &str = include_str!("../../provider/local/tests/containers/watch_processes.sh");

fn limited(container: Value, limits: Value) -> Value {
    container.with(json!({"resources": {"limits": limits}}))
}

/// The folder of a pod's shim in `/proc`.
fn shim(node: &Node, pod: &Pod) -> Result<PathBuf> {
    Ok(format!("/proc/{}", node.shim(pod.uid())?.as_raw_pid()).into())
}

async fn a_tracer_finds_nothing_of_the_machines_while_others_join() -> Result<()> {
    let marker = scratch("marker").join("marker");
    fs::write(&marker, "")?;
    let test = async |c: &Case| {
        for (name, shared) in [("shared", true), ("target", false)] {
            let watcher = limited(c.sh(WATCH), json!({"cpu": "300m"})).with(json!({
                "env": [{"name": "MARKER", "value": marker}],
                "securityContext": {"capabilities": {"add": ["SYS_PTRACE"]}},
                "readinessProbe": {"exec": {"command": ["true"]}, "periodSeconds": 1, "timeoutSeconds": 60},
            }));
            c.start(name, c.spec([watcher]).with(json!({"shareProcessNamespace": shared}))).await?;
            c.logged(name, "main", "watching").await?;
            let names: Vec<_> = (0..12).map(|number| format!("sibling-{number}")).collect();
            let sibling = |name: &String| c.sh("true").named(name).with(json!({"targetContainerName": "main"}));
            let patch = json!({"spec": {"ephemeralContainers": names.iter().map(sibling).collect::<Vec<_>>()}});
            c.patch(&format!("pods/{name}/ephemeralcontainers"), patch).await?;
            let pod = c.wait(name, |pod| names.iter().all(|name| pod.is_terminated(name))).await?;
            assert!(names.iter().all(|name| pod.end(name)["exitCode"] == 0), "{pod:?}");
            // The container's end may kill the command, so its result says nothing.
            c.kubectl(&["exec", name, "-c", "main", "--", "touch", "/tmp/stop"]).await?;
            assert_eq!(c.logged(name, "main", "done").await?, "watching\ndone\n", "{name}");
        }
        Ok(())
    };
    local().await?.case(test).await
}

fn cpu_time(process: &Path) -> Result<Duration> {
    let stat = fs::read_to_string(process.join("stat"))?;
    let times = stat.rsplit_once(')').context("no name")?.1.split_whitespace().skip(11).take(2);
    let ticks = times.map(str::parse::<u64>).sum::<Result<u64, _>>()?;
    Ok(Duration::from_millis(ticks * 10))
}

async fn a_flood_of_output_costs_the_shim_less_than_the_cpu_limit() -> Result<()> {
    let node = local().await?;
    node.case(async |c| {
        let flood = "yes & trap 'kill $!; wait; echo; echo last; exit' USR1; wait";
        let pod = c.start_ready("p", c.spec([limited(c.sh(flood), json!({"cpu": "50m"}))])).await?;
        let (shim, began) = (shim(node, &pod)?, Instant::now());
        let before = cpu_time(&shim)?;
        c.stays("p", Duration::from_secs(4), Pod::is_ready).await?;
        let spent = cpu_time(&shim)? - before;
        // A burst, a chunk and the clock's ticks come on top. A stall only adds to the allowance.
        assert!(spent < began.elapsed() / 20 + Duration::from_millis(200), "{spent:?} in {:?}", began.elapsed());

        c.kubectl(&["exec", "p", "--", "kill", "-USR1", "1"]).await?;
        c.ended("p").await?;
        assert_eq!(c.logs("p", &["--tail=1"]).await?, "last\n");
        Ok(())
    })
    .await
}

async fn volumes_of_files_are_bounded_by_the_memory_limit() -> Result<()> {
    let node = local().await?;
    node.case(async |c| {
        c.create("configmaps", "m", json!({"data": {"key": "x".repeat(1_000_000)}})).await?;
        // Four volumes, each with `copies` megabytes.
        let spec = |copies: usize, memory: &str| {
            let items: Vec<_> = (0..copies).map(|copy| json!({"key": "key", "path": copy.to_string()})).collect();
            let names = ["a", "b", "c", "d"];
            let volumes = names.map(|name| json!({"name": name, "configMap": {"name": "m", "items": items}}));
            let mounts = names.map(|name| json!({"name": name, "mountPath": format!("/v/{name}")}));
            let main = limited(c.sh("cat /v/*/* | wc -c"), json!({"memory": memory}));
            c.spec([main.with(json!({"volumeMounts": mounts}))]).with(json!({"volumes": volumes}))
        };
        assert_eq!(c.output("ordinary", spec(2, "8Mi")).await?, ["8000000"]);

        let pod = c.start("greedy", spec(20, "32Mi")).await?;
        let event = c.event("greedy", "FailedMount").await?;
        assert!(event["message"].as_str().unwrap().contains("need more than 32 MiB of memory"), "{event}");
        assert_eq!(c.pod("greedy").await?.phase(), "Pending");
        let memory = shim(node, &pod)?.join("root").join(node.pod_folder(pod.uid()).join("memory").strip_prefix("/")?);
        let tmpfs = rustix::fs::statvfs(&memory)?;
        let used = (tmpfs.f_blocks - tmpfs.f_bfree) * tmpfs.f_frsize;
        assert!((1..=32 << 20).contains(&used), "{used} bytes");
        Ok(())
    })
    .await
}

async fn the_objects_behind_variables_are_bounded_too() -> Result<()> {
    let test = async |c: &Case| {
        let mut env = Vec::new();
        for name in (0..30).map(|number| format!("m{number}")) {
            c.create("configmaps", &name, json!({"data": {"small": "x", "large": "x".repeat(1_000_000)}})).await?;
            env.push(json!({"name": name, "valueFrom": {"configMapKeyRef": {"name": name, "key": "small"}}}));
        }
        c.start("p", c.spec([limited(c.sh("true"), json!({"memory": "16Mi"})).with(json!({"env": env}))])).await?;
        let is_refused = |pod: &Pod| pod.container("main")["state"].to_string().contains("need more than 16 MiB");
        assert!(is_refused(&c.wait("p", |pod| is_refused(pod) || pod.has_ended()).await?));
        Ok(())
    };
    local().await?.case(test).await
}

async fn folders_in_memory_count_after_their_writer_has_ended() -> Result<()> {
    let test = async |c: &Case| {
        let fill = |name: &str| {
            let container = c.sh("exec dd if=/dev/zero of=/v/file bs=64k count=320").named(name);
            limited(container, json!({"memory": "32Mi"}))
                .with(json!({"volumeMounts": [{"name": name, "mountPath": "/v"}]}))
        };
        let volumes = ["first", "main"].map(|name| json!({"name": name, "emptyDir": {"medium": "Memory"}}));
        c.start("p", c.spec([fill("main")]).after([fill("first")]).with(json!({"volumes": volumes}))).await?;
        let pod = c.ended("p").await?;
        assert_eq!(["first", "main"].map(|name| &pod.end(name)["reason"]), ["Completed", "OOMKilled"], "{pod:?}");
        Ok(())
    };
    local().await?.case(test).await
}

async fn a_pod_has_at_most_half_of_the_machines_processes() -> Result<()> {
    let test = async |c: &Case| {
        let pod = c.start_ready("p", c.spec([c.sh(IDLE)])).await?;
        let number = |path: &Path| anyhow::Ok(fs::read_to_string(path)?.trim().parse::<u64>()?);
        let kernel = Path::new("/proc/sys/kernel");
        let half = number(&kernel.join("pid_max"))?.min(number(&kernel.join("threads-max"))?) / 2;
        let cgroups = cgroups::named(&[format!("pod-{}", pod.uid())]);
        let limits: Vec<_> = cgroups.iter().filter_map(|dir| number(&dir.join("pids.max")).ok()).collect();
        assert_eq!(limits, [half]);
        Ok(())
    };
    local().await?.case(test).await
}

async fn pod_max_pids_stops_a_pod_from_forking() -> Result<()> {
    let node = shared().await?.node(Backend::Local).flag("--pod-max-pids=8").start().await?;
    node.case(async |c| {
        for (name, children, phase) in [("few", 4, "Succeeded"), ("many", 12, "Failed")] {
            c.start(name, c.spec([c.sh(&format!("for i in $(seq {children}); do sleep 600 & done"))])).await?;
            assert_eq!(c.ended(name).await?.phase(), phase);
        }
        assert!(c.log("many", "main").await?.contains("can't fork"));
        Ok(())
    })
    .await
}

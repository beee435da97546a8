//! What monitoring reads from a node.

use std::process::Stdio;

use anyhow::Result;
use http::Method;
use tokio::process::Command;

use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    vec![
        test!(promtool_accepts_every_page),
        test!(usage_is_that_of_the_real_process),
        test!(the_monitoring_port_says_what_readiness_waits_for),
    ]
}

async fn page(c: &Case, path: &str) -> Result<String> {
    c.request(Method::GET, &format!("{}/proxy{path}", c.node_path()), None).await
}

async fn promtool_accepts_every_page() -> Result<()> {
    let test = async |c: &Case| {
        c.start_ready("p", c.spec([c.sh(IDLE)])).await?;
        for (path, expected) in [
            ("/metrics", r#"outrigger_pods{phase="Running"}"#),
            ("/metrics/resource", &c.namespace),
            ("/metrics/cadvisor", &c.image("busybox:1")),
        ] {
            let text = page(c, path).await?;
            assert!(text.contains(expected), "{path}: {text}");
            let mut promtool = Command::new("promtool");
            promtool.args(["check", "metrics"]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
            Finished::of(&mut promtool, text.as_bytes()).await?.success()?;
        }
        assert_eq!(
            c.get(&format!("{}/proxy/configz", c.node_path())).await?["kubeletconfig"]["port"],
            mock().await?.port
        );
        Ok(())
    };
    mock().await?.case(test).await
}

async fn usage_is_that_of_the_real_process() -> Result<()> {
    const HELD: u64 = 20_000_000;
    let test = async |c: &Case| {
        // The shell spins until the kernel has charged it 30 ticks, which are 0.3 s.
        let spin = "while read -r line </proc/self/stat; set -- $line; [ $((${14} + ${15})) -lt 30 ]; do :; done";
        let busy = c.sh(&format!("x=$(head -c {HELD} /dev/zero | tr '\\0' x); {spin}; echo held; {IDLE}"));
        c.start_ready("p", c.spec([busy, c.sh(IDLE).named("quiet")])).await?;
        c.logged("p", "main", "held").await?;

        // A pod whose shim is slow to answer is left out.
        let look = async || c.get(&format!("{}/proxy/stats/summary", c.node_path())).await;
        let summary = until("the pod's usage", look, |all| all["pods"].to_string().contains(&c.namespace)).await?;
        let pod = summary["pods"].as_array().unwrap().iter().find(|pod| pod["podRef"]["namespace"] == *c.namespace);
        let figures = |name: &str| {
            let container =
                pod.unwrap()["containers"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap();
            [&container["cpu"]["usageCoreNanoSeconds"], &container["memory"]["workingSetBytes"]]
                .map(|it| it.as_u64().unwrap())
        };
        let ([cpu, memory], [quiet_cpu, quiet_memory]) = (figures("main"), figures("quiet"));
        assert!(cpu >= 250_000_000 && memory >= HELD, "{pod:?}");
        assert!((1..cpu).contains(&quiet_cpu) && (1..HELD).contains(&quiet_memory), "{pod:?}");
        assert!(summary["node"]["memory"]["workingSetBytes"].as_u64() > Some(memory));
        Ok(())
    };
    local().await?.case(test).await
}

async fn the_monitoring_port_says_what_readiness_waits_for() -> Result<()> {
    let cluster = Cluster::private(&[]).await?;
    let address = format!("127.0.0.1:{}", free_port());
    cluster.api_server().signal(Signal::STOP);
    let _node = cluster.node(Backend::Mock).flag(format!("--metrics-addr={address}")).spawn().await?;
    let monitor = Caller::of(&format!("http://{address}"));
    monitor.until_status("/livez", 200).await?;
    let (status, text) = monitor.call("GET", "/readyz").await?;
    assert!(status == 503 && text.starts_with("waiting for "), "{status} {text}");

    cluster.api_server().signal(Signal::CONT);
    monitor.until_status("/readyz", 200).await?;
    assert!(monitor.call("GET", "/metrics").await?.1.contains("outrigger_open_streams 0"));
    assert_eq!(monitor.status("/pods").await?, 404);
    Ok(())
}

//! What a pod gets inside its job, on each runtime.

use std::os::unix::fs::MetadataExt;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use super::*;
use crate::harness::hpc::ACCOUNT;
use crate::tracing::collector::{Collector, Protocol};

pub(super) fn tests() -> Vec<Test> {
    let on = |runtime| {
        Test::new(format!("slurm::runtimes::pods_run_on_{runtime}"), async move || pods_run_on(runtime).await)
    };
    vec![on("local"), on("apptainer"), test!(a_runtime_class_chooses_the_runtime).needs_kubernetes(34)]
}

/// Each runtime also restarts by a rule and reads a file of variables, and neither can resize.
async fn a_runtime_class_chooses_the_runtime() -> Result<()> {
    let site = Site::start().await?;
    let node = site.node().await?.setting("runtimeHandlers", json!({"sif": "apptainer"})).start().await?;
    on(&site, &node, async |c| {
        let of_class = async |handler: &str, spec: Value| {
            let name = format!("{}-{handler}", c.namespace);
            c.post("/apis/node.k8s.io/v1/runtimeclasses", json!({"metadata": {"name": name}, "handler": handler}))
                .await?;
            c.start(handler, spec.with(json!({"runtimeClassName": name}))).await
        };
        let rule = json!({"action": "Restart", "exitCodes": {"operator": "In", "values": [42]}});
        let init = c.sh("[ -e /v/env ] && exit; echo \"A='1 2'\" > /v/env; exit 42").named("init").mounting();
        let init = init.restarting("Never").with(json!({"restartPolicyRules": [rule]}));
        let env = json!([{"name": "A", "valueFrom": {"fileKeyRef": {"volumeName": "v", "path": "env", "key": "A"}}}]);
        let cpu = |amount| json!({"name": "main", "resources": {"requests": {"cpu": amount}}});
        let main =
            c.sh(&format!("echo $A on $(grep -c apptainer /proc/self/mountinfo); {IDLE}")).with(json!({"env": env}));
        let spec = c.spec([main.with(cpu("1"))]).after([init]).scratch();

        let unknown = of_class("absent", spec.clone()).await?;
        tokio::try_join!(of_class("runc", spec.clone()), of_class("sif", spec))?;
        for (name, is_local) in [("runc", true), ("sif", false)] {
            assert_eq!(c.ready(name).await?.restarts("init"), 1);
            assert_eq!(c.logged(name, "main", "1 2 on ").await?.ends_with(" 0\n"), is_local, "{name}");
        }
        c.event("absent", "FailedCreatePodSandBox").await?;
        assert_eq!(jobs(&site, &unknown, "%i").await?, "");

        c.patch("pods/runc/resize", json!({"spec": {"containers": [cpu("2")]}})).await?;
        let pod = c.wait("runc", |pod| pod.condition("PodResizePending") == "True Infeasible").await?;
        assert_eq!(pod.container("main")["allocatedResources"]["cpu"], "1");
        Ok(())
    })
    .await
}

const AWKWARD: &str = "it's \"quoted\" \\ `id` $(id) ${HOME} é\n#SBATCH --partition=closed\n\n";

async fn pods_run_on(runtime: &str) -> Result<()> {
    let (site, collector) = (Site::start().await?, Collector::start(Protocol::Http).await?);
    let node = site.node().await?.setting("runtime", json!(runtime)).env("OTEL_BSP_SCHEDULE_DELAY", "100");
    let node =
        collector.environment().into_iter().fold(node, |node, (name, value)| node.env(name, value)).start().await?;
    on(&site, &node, async |c| {
        let capacity = c.get(&c.node_path()).await?["status"]["capacity"].take();
        assert_eq!([&capacity["cpu"], &capacity["nvidia.com/gpu"]], ["32", "8"], "twice what sinfo shows");
        tokio::try_join!(
            a_gpu_service(&site, c, runtime, &collector),
            values_arrive(c),
            the_sites_software(&site, c),
            a_restart(c),
            exec_joins_the_container(c),
        )?;
        tokio::try_join!(crate::shared_network::another_pods_listener_is_refused(c), storage_limits_evict(c))?;
        Ok(())
    })
    .await?;
    until("the scratch folders to go", async || Ok(site.job_scratch()), Vec::is_empty).await.map(drop)
}

async fn a_gpu_service(site: &Site, c: &Case, runtime: &str, collector: &Collector) -> Result<()> {
    let port = free_port();
    c.create("configmaps", "m", json!({"data": {"index.html": "first"}})).await?;
    c.create("secrets", "s", json!({"stringData": {"KEY": "hunter2"}})).await?;
    let script = format!("trap 'echo bye; exit 0' TERM; httpd -p 127.0.0.1:{port} -h /v; echo up; sleep 3600 & wait");
    let main = c.sh(&script).mounting().with(json!({
        "resources": {"limits": {"nvidia.com/gpu": "1", "cpu": "2", "memory": "512Mi"}},
        "envFrom": [{"secretRef": {"name": "s"}}],
        "readinessProbe": {"httpGet": {"host": "127.0.0.1", "port": port}, "periodSeconds": 1, "timeoutSeconds": 30},
    }));
    let spec = c.spec([main, c.sh(IDLE).named("plain")]).volume(json!({"configMap": {"name": "m"}}));
    c.start_held("p", spec.with(json!({"activeDeadlineSeconds": 3600}))).await?;
    let pod = c.ready("p").await?;
    assert_eq!(jobs(site, &pod, "%U %c %m %b %l").await?, format!("{ACCOUNT} 2 640M gres:gpu:1 1:00:00"));

    // Apptainer lets only the devices of `/dev` be opened, and the site's stand-ins lie elsewhere.
    let opens = if runtime == "local" { "$(head -c 3 $gpu | wc -c)" } else { "$([ -c $gpu ] && echo 3 || echo 0)" };
    let gpu = format!("gpu={}; echo ${{CUDA_VISIBLE_DEVICES-none}} {opens}", site.path("gpu0").display());
    assert_eq!(c.exec("p", &format!("{gpu} $KEY $(ls ${{LD_LIBRARY_PATH%%:*}})")).await?, "0 3 hunter2 libm.so.6\n");
    assert_eq!(c.exec_in("p", "plain", &gpu).await?, "none 0\n");

    let noise: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(1 << 20).collect();
    let mut cat = c.command(&["exec", "-i", "p", "-c", "main", "--", "sh", "-c", "cat; echo err >&2; exit 3"]);
    let echoed = Finished::of(&mut cat, &noise).await?;
    assert!(echoed.bytes == noise && echoed.code == Some(3) && echoed.err.starts_with("err\n"), "{}", echoed.err);

    let mut forwarder = c.command(&["port-forward", "--address=127.0.0.1", "p", &format!(":{port}")]).spawn()?;
    let mut notes = BufReader::new(forwarder.stdout.take().context("no output")?).lines();
    let first = within("the forward", notes.next_line()).await??.unwrap_or_default();
    let page = async || {
        let (mut connection, mut reply) = (TcpStream::connect(first.split(' ').nth(2).unwrap()).await?, String::new());
        connection.write_all(b"GET / HTTP/1.0\r\n\r\n").await?;
        connection.read_to_string(&mut reply).await.map(|_| reply).context("no page")
    };
    assert!(within("the page", page()).await??.ends_with("first"));
    c.patch("configmaps/m", json!({"data": {"index.html": "second"}})).await?;
    until("the new page", page, |page| page.ends_with("second")).await?;

    let summary = async || c.get(&format!("{}/proxy/stats/summary", c.node_path())).await;
    let uses_memory = |one: &Value| one["podRef"]["name"] == "p" && one["memory"]["workingSetBytes"].as_u64() > Some(0);
    until("the pod's usage", summary, |all| all["pods"].as_array().is_some_and(|all| all.iter().any(uses_memory)))
        .await?;

    let trace = pod.uid().replace('-', "");
    let spans = async || Ok(collector.spans().into_iter().filter(|span| span.trace == trace).collect::<Vec<_>>());
    let spans =
        until("the starts' spans", spans, |all| all.iter().filter(|it| it.name == "container.start").count() == 2);
    let spans = spans.await?;
    let [queued, started] =
        ["slurm.queue", "container.start"].map(|name| spans.iter().find(|it| it.name == name).unwrap());
    assert!(queued.start < queued.end && queued.end <= started.start && started.start < started.end, "{spans:#?}");
    let pulls = async || Ok(collector.spans().iter().filter(|span| span.name == "image.pull").count());
    until("a pull's span", pulls, |count| *count > 0).await?;

    let order = pod_folder(site, &pod)?.join("order.json");
    for private in order.ancestors().take(4).map(fs::metadata) {
        assert_eq!(private.map(|meta| (meta.uid(), meta.mode() & 0o077))?, (ACCOUNT, 0));
    }
    let mut follower = c.command(&["logs", "-f", "p", "-c", "main"]).spawn()?;
    let mut lines = BufReader::new(follower.stdout.take().context("no output")?).lines();
    assert_eq!(within("the log", lines.next_line()).await??.as_deref(), Some("up"));
    c.delete("pods/p").await?;
    assert_eq!(within("the log", lines.next_line()).await??.as_deref(), Some("bye"));
    assert!(within("the log's end", follower.wait()).await??.success());
    assert_eq!(c.ended("p").await?.phase(), "Succeeded");
    assert!(!order.exists());
    Ok(())
}

async fn values_arrive(c: &Case) -> Result<()> {
    let command = ["sh", "-c", r#"printf '%s|%s|' "$VALUE" "$0"; cat /v/note"#, AWKWARD];
    let main = c.sh("").mounting().with(
        json!({"command": command, "env": [{"name": "VALUE", "value": AWKWARD}, {"name": "odd.name", "value": "1"}]}),
    );
    let note = json!({"path": "note", "fieldRef": {"fieldPath": "metadata.annotations['note']"}});
    let spec = c.spec([main]).volume(json!({"downwardAPI": {"items": [note]}}));
    c.start_with("values", json!({"annotations": {"note": AWKWARD}}), spec).await?;
    c.ended("values").await?;
    assert_eq!(c.log("values", "main").await?, [AWKWARD; 3].join("|"));
    Ok(())
}

async fn the_sites_software(site: &Site, c: &Case) -> Result<()> {
    let (software, data) = (site.path("home/software"), site.path("home/data"));
    fs::write(software.join("tool"), "echo ${BASH_VERSION:+bash} $SLURM_JOB_PARTITION $CUDA_VISIBLE_DEVICES")?;
    let script = format!(
        "bash {0}/tool; touch {0}/new 2>/dev/null || echo read-only; touch {1}/new",
        software.display(),
        data.display()
    );
    let main = c.sh(&format!("{script}; {IDLE}"));
    let main = main.with(json!({"image": "host", "resources": {"limits": {"nvidia.com/gpu": "2"}}}));
    c.start_ready("host", c.spec([main])).await?;
    assert_eq!(c.logged("host", "main", "read-only").await?, "bash main 0,1\nread-only\n");
    assert_eq!(
        c.exec("host", &format!("until [ -e {0}/new ]; do sleep 1; done; ls {0}", data.display())).await?,
        "new\n"
    );
    assert_eq!(data.join("new").metadata()?.uid(), ACCOUNT);

    c.start("outside", c.spec([c.sh("true").mounting()]).volume(json!({"hostPath": {"path": site.path("home")}})))
        .await?;
    assert!(c.ended("outside").await?["status"]["message"].to_string().contains("siteFolders"));
    Ok(())
}

async fn a_restart(c: &Case) -> Result<()> {
    let (init, main) =
        (c.sh("echo made > /v/init").mounting().named("init"), "cat /v/init; [ -e /v/ran ] || ! touch /v/ran");
    c.start("again", c.spec([c.sh(main).mounting()]).after([init]).scratch().restarting("OnFailure")).await?;
    let pod = c.ended("again").await?;
    assert_eq!((pod.phase(), pod.restarts("main")), ("Succeeded", 1));
    assert_eq!(c.logs("again", &["-c", "main", "--previous"]).await?, "made\n");
    Ok(())
}

async fn exec_joins_the_container(c: &Case) -> Result<()> {
    let hook = json!({"postStart": {"exec": {"command": ["sh", "-c", "readlink /proc/self/ns/pid > /tmp/hook; sleep 3000 &"]}}});
    let main = c.sh(&format!("readlink /proc/self/ns/pid; {IDLE}")).with(json!({"lifecycle": hook}));
    c.start_ready("joined", c.spec([main])).await?;
    let namespace = c.logged("joined", "main", "\n").await?;
    assert_eq!(c.exec("joined", "cat /tmp/hook; readlink /proc/self/ns/pid").await?, namespace.repeat(2));
    let processes = c.exec("joined", "ps -o args").await?;
    assert!(processes.contains("sleep 3600") && !processes.contains("slurm-agent"), "{processes}");
    let missing = c.kubectl(&["exec", "joined", "--", "missing"]).await?;
    assert!(missing.code != Some(0) && format!("{}{}", missing.out, missing.err).contains("missing"), "{missing:?}");

    // A sidecar is stopped like this. The command may end with its container.
    let kill = "kill $(ps -o pid,args | awk '/sleep [3]600/ {print $1}')";
    c.kubectl(&["exec", "joined", "--", "sh", "-c", kill]).await?;
    assert_eq!(c.ended("joined").await?.phase(), "Succeeded");
    Ok(())
}

async fn storage_limits_evict(c: &Case) -> Result<()> {
    let write = |path: &str| c.sh(&format!("head -c 2097152 /dev/urandom > {path}; {IDLE}"));
    let limit = json!({"resources": {"limits": {"ephemeral-storage": "512Ki"}}});
    // The image alone is larger than the limit.
    c.start_ready("within", c.spec([c.sh(IDLE).with(limit.clone())])).await?;
    c.start("volume", c.spec([write("/v/data").mounting()]).volume(json!({"emptyDir": {"sizeLimit": "1Mi"}}))).await?;
    c.start("layer", c.spec([write("/data").with(limit)])).await?;
    for name in ["volume", "layer"] {
        assert_eq!(c.ended(name).await?["status"]["reason"], "Evicted", "{name}");
    }
    assert!(c.pod("within").await?.is_ready());
    Ok(())
}

//! A Slurm job of a release that ended while its node was away gives its exit code and log, and never runs again.
//! One that still runs goes on, and new pods get the release's images.

use std::fs;
use std::os::unix::fs::lchown;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::{Placeholders, for_each_release, start_bound, to_record};
use crate::harness::hpc::{ACCOUNT, Site};
use crate::harness::*;

const FIXTURE: &str = "slurm-work-folder";

pub(super) fn tests() -> Vec<Test> {
    let all = [test!(a_finished_job_is_taken_up), test!(a_running_job_goes_on_and_the_images_are_kept)];
    all.map(|test| test.needs_root("slurmd and sshd switch to the account that runs the jobs")).into()
}

async fn a_finished_job_is_taken_up() -> Result<()> {
    if let Some(fixture) = to_record(FIXTURE)? {
        record(&fixture).await?;
    }
    for_each_release(FIXTURE, open).await
}

fn spec(c: &Case, container: Value) -> Value {
    c.spec([container]).with(json!({"automountServiceAccountToken": false}))
}

fn placeholders(site: &Site, node: &Node, pod: Pod) -> Result<Placeholders> {
    let mut placeholders = Placeholders::new(node, &[pod])?;
    placeholders.0.insert(0, (site.path("home").display().to_string(), "THE-HOME".into()));
    placeholders.0.insert(0, (site.path("gpu").display().to_string(), "/dev/gpu".into()));
    // The job's order has the machine's own name and hosts file in it.
    let (name, hosts) = (fs::read_to_string("/proc/sys/kernel/hostname")?, fs::read_to_string("/etc/hosts")?);
    for (key, value) in [("hostname", name.trim()), ("hosts", &hosts)] {
        placeholders.0.push((format!("\"{key}\":{}", json!(value)), format!("\"{key}\":\"OF-THE-MACHINE\"")));
    }
    Ok(placeholders)
}

async fn record(fixture: &Path) -> Result<()> {
    let site = Site::start().await?;
    let node = site.node().await?.start().await?;
    node.case(async |c| {
        let script = "echo out; until [ -e /v/go ]; do sleep 0.1; done; echo err >&2; \
            echo -n why > /dev/termination-log; exit 42";
        let data = json!({"hostPath": {"path": site.path("home/data")}});
        let pod = c.start("job", spec(c, c.sh(script).mounting()).volume(data)).await?;
        c.logged("job", "main", "out").await?;
        node.program.kill().await;
        fs::write(site.path("home/data/go"), "")?;
        until("the job's end", async || site.slurm("squeue", &["-h"]).await, String::is_empty).await?;
        // The link `agent` is to the program, which is too large to keep.
        let is_record = |path: &Path| path.starts_with("v1") && !path.ends_with("agent");
        placeholders(&site, &node, pod)?.record(&site.path("home/work"), fixture, is_record)
    })
    .await
}

async fn open(fixture: &Path) -> Result<()> {
    let site = Site::start().await?;
    let node = site.node().await?.start().await?;
    node.case(async |c| {
        node.program.kill().await;
        let pod = start_bound(c, "job", spec(c, c.sh("echo ran again"))).await?;
        placeholders(&site, &node, pod)?.restore(fixture, &site.path("home/work"))?;
        for path in leftovers::below(&site.path("home/work/v1")) {
            lchown(path, Some(ACCOUNT), Some(ACCOUNT))?;
        }
        node.program.start().await?;

        let ended = c.ended("job").await?;
        assert_eq!((&ended.end("main")["exitCode"], &ended.end("main")["message"]), (&json!(42), &json!("why")));
        assert_eq!(c.log("job", "main").await?, "out\nerr\n");
        assert_eq!(site.calls("sbatch"), 0);
        Ok(())
    })
    .await
}

async fn a_running_job_goes_on_and_the_images_are_kept() -> Result<()> {
    for_each_release(FIXTURE, open_with_images).await
}

/// The release's agent is not kept, so a script stands in for it. It uses its image's files until it is told to end.
async fn resume_job(site: &Site, pod: &Pod) -> Result<()> {
    let (folder, store) = (site.pod_folders().remove(0), site.path("home/work/images/v1"));
    let mut status: Value = serde_json::from_slice(&fs::read(folder.join("status.json"))?)?;
    fs::rename(folder.join("status.json"), folder.join("last"))?;
    status["report"]["containers"][0]["state"] = json!({"Running": {"since": status["started"]}});
    status["report"]["finished"] = json!(false);
    fs::write(folder.join("status.json"), status.to_string())?;
    let pins = store.join("pins").join(pod.uid());
    fs::create_dir(&pins)?;
    for image in leftovers::entries(&store.join("images")) {
        fs::write(pins.join(image.file_name().unwrap_or_default()), "")?;
    }
    for path in leftovers::below(&site.path("home/work")) {
        lchown(path, Some(ACCOUNT), Some(ACCOUNT))?;
    }
    let script = format!(
        "--wrap=files() {{ find {0}/layers {0}/images {0}/pins; }}; before=$(files)
        until [ -e go ]; do sleep 0.1; done; [ \"$(files)\" = \"$before\" ] && mv last status.json",
        store.display()
    );
    let (name, folder) = (format!("--job-name=outrigger-{}", pod.uid()), format!("--chdir={}", folder.display()));
    let id = site.as_account(&["sbatch", "--parsable", &name, &folder, &script]).await?;
    assert_eq!(id.trim(), "1", "the id in the fixture");
    until("the job to run", async || site.slurm("squeue", &["-h", "-o", "%T"]).await, |it| it == "RUNNING")
        .await
        .map(drop)
}

async fn open_with_images(fixture: &Path) -> Result<()> {
    let site = Site::start().await?;
    let node = site.node().await?.start().await?;
    node.case(async |c| {
        node.program.kill().await;
        let pod = start_bound(c, "job", spec(c, c.sh("echo ran again"))).await?;
        placeholders(&site, &node, pod.clone())?.restore(fixture, &site.path("home/work"))?;
        let images = zstd::Decoder::new(fs::File::open(fixture.with_file_name("image-store.tar.zst"))?)?;
        tar::Archive::new(images).unpack(site.path("home/work/images"))?;
        resume_job(&site, &pod).await?;
        let (folder, busybox) = (site.pod_folders().remove(0), site.path("home/software/busybox"));
        node.program.start().await?;
        c.wait("job", |pod| pod.is_running("main")).await?;

        // No registry has these images, which hold no program.
        fs::copy(tools().join("bin/busybox"), &busybox)?;
        for name in ["pulled", "imported"] {
            let (image, mounts) = (format!("localhost:5000/{name}:1"), json!([{"name": "v", "mountPath": "/busybox"}]));
            let main = json!({"name": "main", "image": image, "imagePullPolicy": "Never", "volumeMounts": mounts});
            let lines = c.output(name, spec(c, main).volume(json!({"hostPath": {"path": busybox}}))).await?;
            assert_eq!(lines, ["variable", "lower", "upper", name]);
        }
        assert!(c.pod("job").await?.is_running("main"));
        fs::write(folder.join("go"), "")?;
        assert_eq!(c.ended("job").await?.end("main")["exitCode"], 42);
        assert_eq!(site.calls("sbatch"), 3, "the test's own, and one for each new pod");
        Ok(())
    })
    .await?;
    let pins = async || Ok(leftovers::entries(&site.path("home/work/images/v1/pins")).count());
    until("the release's pod to let go of its images", pins, |count| *count == 0).await.map(drop)
}

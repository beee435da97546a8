//! A Slurm job of a release that ended while its node was away gives its exit code and log, and never runs again.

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
    vec![test!(a_finished_job_is_taken_up).needs_root("slurmd and sshd switch to the account that runs the jobs")]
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

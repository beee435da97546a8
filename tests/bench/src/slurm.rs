//! A pod on a `slurm` node beside a bare `sbatch` and `scancel`. It runs on a login host.

use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use tokio::process::Command;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::Options;
use crate::cluster::{self, NodeKind};
use crate::figures::{Figure, Run};
use crate::pods::{Stage, Template};
use crate::suites::medians;
use crate::table::{Column, Table};

const FILE_POLL_PERIOD: Duration = Duration::from_millis(1);
/// How often slurmctld starts batch jobs.
const SCHEDULER_PERIOD: Duration = Duration::from_secs(1);
const RUN_TIME: Duration = Duration::from_millis(300);

pub(crate) async fn compare(options: &Options, stop: &CancellationToken) -> Result<Table> {
    let shared = options.slurm_dir.as_ref().context("set SLURM_DIR to a folder that the compute nodes share")?;
    let folder = tempfile::Builder::new().prefix("outrigger-bench-").tempdir_in(shared).context("SLURM_DIR")?;
    cluster::with(options, stop, async |cluster| {
        let [mut bare, mut pods] = ["sbatch and scancel", "slurm"].map(Column::new);
        cluster.start_node(NodeKind::Slurm(folder.path())).await?;
        let target = cluster.target()?;
        target.one_by_one(1, false).await?;
        for _ in 0..options.runs {
            let batch = target.namespace.batch(options.starts, &target.nodes, Template::idle(target.image)).await?;
            let (mut of_jobs, mut of_pods) = (Vec::new(), Vec::new());
            for index in 0..options.starts {
                let offset = SCHEDULER_PERIOD.mul_f64((f64::from(index) + 0.5) / f64::from(options.starts));
                sleep_until_offset(offset).await;
                of_jobs.push(bare_job(options, &folder.path().join("running")).await?);
                sleep_until_offset(offset).await;
                let ready = batch.time_one(index, Stage::Ready).await?;
                sleep(RUN_TIME).await;
                of_pods.push((ready, batch.time_one(index, Stage::Gone).await?));
            }
            bare.add(figures(&of_jobs));
            pods.add(figures(&of_pods));
        }
        let sizes = format!("Means of {} single jobs or pods. {}", options.starts, medians(options));
        let versions = format!("{}, {}", slurm(options, &["sbatch", "--version"]).await?, cluster.versions().await?);
        Ok(Table { title: "slurm".into(), sizes, versions, columns: vec![bare, pods] })
    })
    .await
}

/// Requests are spread evenly over the scheduler's period. Otherwise the wait for it would hide the node's own time.
async fn sleep_until_offset(offset: Duration) {
    let now = Duration::from_nanos(UNIX_EPOCH.elapsed().unwrap_or_default().subsec_nanos().into());
    sleep(if offset > now { offset - now } else { offset + SCHEDULER_PERIOD - now }).await;
}

fn figures(times: &[(f64, f64)]) -> Run {
    let mean = |pick: fn(&(f64, f64)) -> f64| times.iter().map(pick).sum::<f64>() * 1e3 / times.len().max(1) as f64;
    Run::from([(Figure::JobStart, mean(|it| it.0)), (Figure::JobEnd, mean(|it| it.1))])
}

/// The seconds until the job's script has made a file, and until it has deleted the file on SIGTERM.
async fn bare_job(options: &Options, file: &Path) -> Result<(f64, f64)> {
    let until = async |exists: bool, began: Instant| {
        let changed = async {
            while file.exists() != exists {
                sleep(FILE_POLL_PERIOD).await;
            }
        };
        timeout(options.patience, changed).await.context("the job is not seen").map(|()| began.elapsed().as_secs_f64())
    };
    let folder = format!("--chdir={}", file.parent().unwrap_or(file).display());
    let script = "--wrap=trap 'rm running; exit' TERM; : >running; sleep 600 & wait; rm running";
    let began = Instant::now();
    let id = slurm(options, &["sbatch", "--parsable", "--output=/dev/null", &folder, script]).await?;
    let started = until(true, began).await;
    sleep(RUN_TIME).await;
    let began = Instant::now();
    slurm(options, &["scancel", id.split(';').next().unwrap_or_default()]).await?;
    Ok((started?, until(false, began).await?))
}

async fn slurm(options: &Options, words: &[&str]) -> Result<String> {
    let configuration = options.slurm_conf.iter().map(|path| ("SLURM_CONF", path));
    let output = Command::new(words[0]).args(&words[1..]).envs(configuration).kill_on_drop(true).output();
    let output = timeout(Duration::from_secs(60), output).await?.with_context(|| format!("cannot run {}", words[0]))?;
    ensure!(output.status.success(), "{}: {}", words[0], String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}

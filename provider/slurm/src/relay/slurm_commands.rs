//! Runs `sbatch`, `squeue`, `sinfo`, `sacct` and `scancel`. No shell is involved, and each value is one argument.

use std::collections::BTreeSet;
use std::process::Stdio;
use std::time::Duration;

use outrigger_contract::{Error, PodUid, Result};
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::slurm_output;
use crate::protocol::job::{self, Job};
use crate::protocol::requests::{CLUSTER_VARIABLE, Capacity, JobFilter, SbatchOutcome, SbatchRequest};

pub(super) const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_STDOUT_BYTES: u64 = 256 << 20;
const MAX_STDERR_BYTES: u64 = 4 << 10;
/// Variables of the account's profile that would hide jobs from us, or turn one job into many.
const REMOVED_VARIABLES: [&str; 9] = [
    "SQUEUE_",
    "SINFO_",
    "SCANCEL_",
    "SACCT_",
    "SBATCH_ARRAY",
    "SBATCH_WAIT",
    "SBATCH_ERROR",
    "SBATCH_CLUSTERS",
    "SLURM_CLUSTERS",
];

/// Limits the commands that many pods may need at once, because login hosts limit a user's processes.
static COMMAND_PERMITS: Semaphore = Semaphore::const_new(8);

pub(super) fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        if REMOVED_VARIABLES.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command.envs(std::env::var_os(CLUSTER_VARIABLE).map(|name| ("SLURM_CLUSTERS", name)));
    command.env("SLURM_TIME_FORMAT", "%s").kill_on_drop(true);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub(super) fn spawn(command: &mut Command) -> Result<Child> {
    command.spawn().map_err(|error| {
        let program = command.as_std().get_program().display();
        Error::retry(format!(
            "cannot run {program} on the login host: {error}; it must be on PATH without a login shell"
        ))
        .with_source(error)
    })
}

#[derive(Default)]
struct CommandResult {
    /// `None` if it was killed, or timed out.
    code: Option<i32>,
    output: String,
    errors: String,
}

async fn run(command: &mut Command, input: &str) -> Result<CommandResult> {
    let (mut child, mut result) = (spawn(command)?, CommandResult::default());
    let (Some(mut stdin), Some(stdout), Some(stderr)) = (child.stdin.take(), child.stdout.take(), child.stderr.take())
    else {
        return Ok(result);
    };
    let feed = async move {
        // A command may fail before it reads.
        let _ = stdin.write_all(input.as_bytes()).await;
        Ok(())
    };
    let output = async {
        let mut bytes = Vec::new();
        stdout.take(MAX_STDOUT_BYTES).read_to_end(&mut bytes).await?;
        result.output = String::from_utf8_lossy(&bytes).into();
        Ok(())
    };
    let errors = async {
        let mut lines = BufReader::new(stderr).split(b'\n');
        while let Some(line) = lines.next_segment().await? {
            let line = String::from_utf8_lossy(&line);
            if ((result.errors.len() + line.len()) as u64) < MAX_STDERR_BYTES {
                result.errors.extend([&*line, "\n"]);
            }
            if slurm_output::is_retry_notice(&line) {
                return Err(std::io::ErrorKind::WouldBlock.into());
            }
        }
        Ok::<_, std::io::Error>(())
    };
    let ended = timeout(COMMAND_TIMEOUT, async { tokio::try_join!(feed, output, errors, child.wait()) }).await;
    result.code = ended.ok().and_then(|ended| ended.ok()?.3.code());
    Ok(result)
}

async fn output(command: &mut Command) -> Result<String> {
    let CommandResult { code, output, errors } = run(command, "").await?;
    let cause = if errors.is_empty() { "no answer" } else { errors.trim() };
    let failed = || Error::retry(format!("{} failed: {cause}", command.as_std().get_program().display()));
    (code == Some(0)).then_some(output).ok_or_else(failed)
}

pub(super) async fn squeue() -> Result<Vec<Job>> {
    let options = ["--me", "--all", "--states=all", "--noheader", "--format", slurm_output::SQUEUE_FORMAT];
    Ok(slurm_output::parse_squeue(&output(command("squeue").args(options)).await?))
}

pub(super) async fn sinfo(partitions: Option<String>) -> Result<Capacity> {
    let mut sinfo = command("sinfo");
    sinfo.args(["--Node", "--noheader", "--format", slurm_output::SINFO_FORMAT]);
    Ok(slurm_output::parse_sinfo(&output(sinfo.args(partitions.map(|names| format!("--partition={names}")))).await?))
}

/// `None` too where the site has no accounting.
pub(super) async fn sacct(uid: &PodUid, id: u64) -> Result<Option<Job>> {
    Ok(last_state(uid, &[format!("--jobs={id}")]).await?.map(|job| Job { id, ..job }))
}

pub(super) async fn sacct_by_name(uid: &PodUid, age: Duration) -> Result<bool> {
    /// For clocks that disagree.
    const MARGIN_MINUTES: u64 = 60;
    let since = format!("--starttime=now-{}minutes", age.as_secs() / 60 + MARGIN_MINUTES);
    Ok(last_state(uid, &[format!("--name={}", job::name(uid)), since]).await?.is_some())
}

async fn last_state(uid: &PodUid, selection: &[String]) -> Result<Option<Job>> {
    let _permit = COMMAND_PERMITS.acquire().await;
    let mut sacct = command("sacct");
    sacct.args(["--allocations", "--noheader", "--parsable2", "--format=JobName,State"]).args(selection);
    match run(&mut sacct, "").await {
        Ok(result) => slurm_output::parse_sacct(job::name(uid), result.code, &result.output, &result.errors),
        // Any other failure, such as the account's limit of processes, says nothing about accounting.
        Err(error) if is_not_installed(&error) => Ok(None),
        Err(error) => Err(error),
    }
}

fn is_not_installed(error: &Error) -> bool {
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<std::io::Error>());
    cause.is_some_and(|cause| cause.kind() == std::io::ErrorKind::NotFound)
}

pub(super) async fn scancel(uid: &PodUid, jobs: JobFilter) -> Result<()> {
    scancel_by_name(uid, if jobs == JobFilter::Queued { &["--state=PENDING"] } else { &[] }).await
}

pub(super) async fn signal_job(uid: &PodUid) -> Result<()> {
    scancel_by_name(uid, &["--state=RUNNING", "--batch", "--signal=TERM"]).await
}

/// By name, because the id may be unknown, and a controller that has lost its state gives old ids to new jobs.
async fn scancel_by_name(uid: &PodUid, options: &[&str]) -> Result<()> {
    let _permit = COMMAND_PERMITS.acquire().await;
    let mut scancel = command("scancel");
    scancel.args(["--quiet".into(), format!("--name={}", job::name(uid))]);
    scancel.arg(format!("--user={}", rustix::process::getuid().as_raw()));
    output(scancel.args(options)).await.map(drop)
}

/// Sends SIGURG to the job's first process, which an agent of release 0.1 ignores. Jobs that wait share one call.
pub(super) async fn wake_agent(job: u64) {
    /// By then the agent has looked for itself.
    const TIMEOUT: Duration = Duration::from_secs(5);
    static WAITING: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());
    static CALLS: Semaphore = Semaphore::const_new(2);
    WAITING.lock().insert(job);
    let _permit = CALLS.acquire().await;
    let jobs = std::mem::take(&mut *WAITING.lock());
    if !jobs.is_empty() {
        let mut scancel = command("scancel");
        scancel.args(["--quiet", "--batch", "--signal=URG"]).args(jobs.iter().map(u64::to_string));
        let _ = timeout(TIMEOUT, output(&mut scancel)).await;
    }
}

pub(super) async fn sbatch(request: &SbatchRequest) -> Result<SbatchOutcome> {
    let CommandResult { code, output, errors } = run(command("sbatch").args(&request.options), &request.script).await?;
    Ok(slurm_output::classify_sbatch(code, &output, &errors))
}

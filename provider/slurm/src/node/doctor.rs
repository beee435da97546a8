//! Checks ssh, the agent and Slurm, for `outrigger doctor`. It leaves no file.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use outrigger_contract::{Error, Result, Timestamp};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::{Settings, Slurm, batch_script, sbatch_options, ssh, trial_job};
use crate::paths::quoted;
use crate::protocol::pod_folder::PodFolder;

/// Sets an answer apart from what a login script prints.
const MARKER: &str = "outrigger-answer ";
const TRIAL_JOB: &str = "outrigger-doctor";
const TRIAL_JOB_TIMEOUT: Duration = Duration::from_secs(600);

/// Passes each check's name to `report`, with what was found or else the cause and the remedy.
///
/// The checks that depend on one that has failed are left out.
pub async fn diagnose(settings: &Settings, report: impl FnMut(&'static str, Result<String>)) {
    check(settings, false, report).await;
}

/// The same, and then it runs one small job to find out what the compute nodes allow.
pub async fn diagnose_with_job(settings: &Settings, report: impl FnMut(&'static str, Result<String>)) {
    check(settings, true, report).await;
}

async fn check(settings: &Settings, runs_job: bool, mut report: impl FnMut(&'static str, Result<String>)) {
    if let Err(error) = settings.for_jobs() {
        return report("settings", Err(error));
    }
    let find_existing = r#"while [ ! -e "$found" ]; do found=$(dirname "$found"); done"#;
    let existing_parent =
        match run_script(settings, &format!("found={}; {find_existing}", quoted(&settings.work_dir))).await {
            Ok(folder) => folder,
            Err(error) => {
                let login = settings.ssh.as_ref().map_or("HOST", |ssh| &ssh.destination);
                let remedy = format!("`ssh -o BatchMode=yes {login} true` must work for this user, with ssh.args");
                return report(
                    "ssh",
                    Err(Error::retry(format!("cannot reach the login host: {error}; {remedy}")).with_source(error)),
                );
            }
        };
    let way = settings.ssh.as_ref().map(|ssh| format!("{} lets this user in with no question", ssh.destination));
    report("ssh", Ok(way.unwrap_or_else(|| "not needed: this is the login host".into())));

    // The node's own start, in a folder that can be deleted whatever a running node does.
    let mut trial = settings.clone();
    trial.work_dir =
        Path::new(&existing_parent).join(format!(".outrigger-doctor-{}", Timestamp::now().as_nanosecond()));
    let removal = format!("rm -rf {}", quoted(&trial.work_dir));
    let started = start(trial.clone()).await;
    let is_reached = matches!(started, Ok(Ok(_)));
    report(
        "agent",
        started.as_ref().map(|_| format!("runs on the login host, from {existing_parent}")).map_err(Error::clone),
    );
    started.into_iter().for_each(|capacity| report("Slurm", capacity));
    if is_reached {
        let rehearsal = test_sbatch(&trial).await;
        let is_accepted = rehearsal.is_ok();
        report("sbatch", rehearsal);
        if is_accepted && runs_job {
            report("runtime", run_trial_job(&trial).await);
        }
    }
    if let Err(error) = run_script(settings, &removal).await {
        report(
            "workDir",
            Err(Error::retry(format!("{error}; run this on the login host: {removal}")).with_source(error)),
        );
    }
}

/// The outer error is that of the agent, and the inner one Slurm's.
async fn start(settings: Settings) -> Result<Result<String>> {
    // No pod is listed or submitted, so the root folder is never used.
    let slurm = Slurm::open(Path::new(""), settings, None)?;
    slurm.connection.architecture().await?;
    Ok(match slurm.capacity().await {
        Ok(capacity) if capacity.cpus == 0 => {
            Err(Error::retry("no compute node takes jobs: compare sbatch.partition with what sinfo lists"))
        }
        Ok(capacity) => Ok(format!("offers {} CPUs and {} MiB", capacity.cpus, capacity.mebibytes)),
        Err(error) => Err(Error::retry(format!("{error}; `sinfo` must work on the login host")).with_source(error)),
    })
}

/// The options that follow from a small pod, and the command that submits `command` with them as the node would.
fn sbatch_command(settings: &Settings, command: &str) -> Result<(String, String)> {
    let container = serde_json::json!({"name": "main", "resources": {"limits": {"cpu": "1", "memory": "128Mi"}}});
    let pod = serde_json::from_value(serde_json::json!({"spec": {"containers": [container]}}));
    let options = sbatch_options::for_pods(&[&pod.map_err(std::io::Error::from)?], settings)?;
    let own = batch_script::own_options(TRIAL_JOB, &PodFolder(settings.work_dir.clone()), 1, 1);
    let words: Vec<_> = options.iter().chain(&own).map(|option| quoted(Path::new(option))).collect();
    let script = quoted(Path::new(&batch_script::script(settings, command)));
    Ok((options.join(" "), format!("printf %s {script} | sbatch {}", words.join(" "))))
}

/// Asks whether Slurm, with the site's filters, would take the job of a small pod.
async fn test_sbatch(settings: &Settings) -> Result<String> {
    let (options, sbatch) = sbatch_command(settings, "true")?;
    let find =
        r#"for name in squeue scancel srun; do command -v $name || { echo "no $name on PATH" >&2; exit 1; }; done"#;
    match run_script(settings, &format!("{find}; {sbatch} --test-only || exit 1")).await {
        Ok(_) => Ok(format!("would take a job with {options}")),
        Err(error) => {
            let remedy = "set sbatch to what the site allows this account, such as mem: false or mem-per-cpu: auto";
            Err(Error::retry(format!("with {options}: {error}; {remedy}")).with_source(error))
        }
    }
}

async fn run_trial_job(settings: &Settings) -> Result<String> {
    let (_, sbatch) = sbatch_command(settings, &trial_job::commands(settings))?;
    let output = quoted(&PodFolder(settings.work_dir.clone()).path(crate::protocol::pod_folder::OUTPUT));
    // Its output can take a moment to show on another machine.
    let read = format!(
        "for try in 1 2 3 4 5; do [ -s {output} ] || sleep 1; done; found=\"$(tail -n 5 {output} | xargs -d '\\n')\""
    );
    let outcome = run_script_within(settings, &format!("{sbatch} --wait; {read}"), TRIAL_JOB_TIMEOUT).await;
    if outcome.is_err() {
        let _ = run_script(settings, &format!("scancel --name={TRIAL_JOB} --user=\"$(id -u)\"")).await;
    }
    let failed = |error| Error::retry(format!("the job has not ended: {error}; try when the queue is shorter"));
    trial_job::judge(settings, &outcome.map_err(failed)?)
}

/// Runs `script` on the login host, and returns what it leaves in `$found`.
async fn run_script(settings: &Settings, script: &str) -> Result<String> {
    run_script_within(settings, script, ssh::LOGIN_TIMEOUT).await
}

async fn run_script_within(settings: &Settings, script: &str, limit: Duration) -> Result<String> {
    let mut shell = ssh::shell(settings);
    shell.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let name = shell.as_std().get_program().display().to_string();
    let mut process =
        shell.spawn().map_err(|error| Error::retry(format!("cannot run {name}: {error}")).with_source(error))?;
    if let Some(mut input) = process.stdin.take() {
        // If this fails, the shell's own words say why.
        let _ = input.write_all(format!("{{ {script}; }} && echo \"{MARKER}$found\"\n").as_bytes()).await;
    }
    let result = timeout(limit, process.wait_with_output()).await;
    let result = result.map_err(|_| Error::retry("no answer in time"))??;
    let (output, errors) = (String::from_utf8_lossy(&result.stdout), String::from_utf8_lossy(&result.stderr));
    let answer = output.lines().find_map(|line| Some(line.split_once(MARKER)?.1.to_owned()));
    let lines: Vec<_> = errors.trim().lines().collect();
    let last = lines[lines.len().saturating_sub(3)..].join("; ");
    answer.ok_or_else(|| Error::retry(if last.is_empty() { "no answer".into() } else { last }))
}

//! Checks ssh, the agent and Slurm, for `outrigger doctor`. It submits no job and leaves no file.

use std::path::Path;
use std::process::Stdio;

use outrigger_contract::k8s::{Pod, PodSpec};
use outrigger_contract::{Error, Result, Timestamp};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::{Settings, Slurm, sbatch_options, ssh};
use crate::paths::quoted;

/// Sets an answer apart from what a login script prints.
const MARKER: &str = "outrigger-answer ";

/// Passes each check's name to `report`, with what was found or else the cause and the remedy.
///
/// The checks that depend on one that has failed are left out.
pub async fn diagnose(settings: &Settings, mut report: impl FnMut(&'static str, Result<String>)) {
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
    let started = start(trial).await;
    let is_reached = matches!(started, Ok(Ok(_)));
    report(
        "agent",
        started.as_ref().map(|_| format!("runs on the login host, from {existing_parent}")).map_err(Error::clone),
    );
    started.into_iter().for_each(|capacity| report("Slurm", capacity));
    if let Err(error) = run_script(settings, &removal).await {
        report(
            "workDir",
            Err(Error::retry(format!("{error}; run this on the login host: {removal}")).with_source(error)),
        );
    }
    if is_reached {
        report("sbatch", test_sbatch(settings).await);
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

/// Asks whether Slurm would take the job of a pod that requests nothing.
async fn test_sbatch(settings: &Settings) -> Result<String> {
    let options = sbatch_options::for_pod(&Pod { spec: Some(PodSpec::default()), ..Pod::default() }, settings)?;
    let words: Vec<_> = options.iter().map(|option| quoted(Path::new(option))).collect();
    let find =
        r#"for name in squeue scancel srun; do command -v $name || { echo "no $name on PATH" >&2; exit 1; }; done"#;
    match run_script(settings, &format!("{find}; sbatch --test-only {} --wrap=true || exit 1", words.join(" "))).await {
        Ok(_) => Ok(format!("would take a job with {}", options.join(" "))),
        Err(error) => {
            Err(Error::retry(format!("{error}; set sbatch to what the site allows this account")).with_source(error))
        }
    }
}

/// Runs `script` on the login host, and returns what it leaves in `$found`.
async fn run_script(settings: &Settings, script: &str) -> Result<String> {
    let mut shell = ssh::shell(settings);
    shell.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let name = shell.as_std().get_program().display().to_string();
    let mut process =
        shell.spawn().map_err(|error| Error::retry(format!("cannot run {name}: {error}")).with_source(error))?;
    if let Some(mut input) = process.stdin.take() {
        // If this fails, the shell's own words say why.
        let _ = input.write_all(format!("{{ {script}; }} && echo \"{MARKER}$found\"\n").as_bytes()).await;
    }
    let result = timeout(ssh::LOGIN_TIMEOUT, process.wait_with_output()).await;
    let result = result.map_err(|_| Error::retry("no answer in time"))??;
    let (output, errors) = (String::from_utf8_lossy(&result.stdout), String::from_utf8_lossy(&result.stderr));
    let answer = output.lines().find_map(|line| Some(line.split_once(MARKER)?.1.to_owned()));
    answer.ok_or_else(|| Error::retry(errors.trim().lines().last().unwrap_or("no answer")))
}

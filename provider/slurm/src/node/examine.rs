//! Tries the way to Slurm, for `outrigger doctor`. It submits no job and leaves no file.

use std::path::Path;
use std::process::Stdio;

use outrigger_contract::k8s::{Pod, PodSpec};
use outrigger_contract::{Error, Result, Timestamp};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::{Slurm, install};
use crate::{Settings, job, quoted};

/// Sets an answer apart from what a login script prints.
const MARKER: &str = "outrigger-answer ";

/// Passes each check's name to `tell`, with what was found or else the cause and the remedy.
///
/// The checks that depend on one that has failed are left out.
pub async fn examine(settings: &Settings, mut tell: impl FnMut(&'static str, Result<String>)) {
    if let Err(error) = settings.for_jobs() {
        return tell("settings", Err(error));
    }
    let climb = r#"while [ ! -e "$found" ]; do found=$(dirname "$found"); done"#;
    let standing = match ask(settings, &format!("found={}; {climb}", quoted(&settings.work_dir))).await {
        Ok(folder) => folder,
        Err(error) => {
            let login = settings.ssh.as_ref().map_or("HOST", |ssh| &ssh.destination);
            let remedy = format!("`ssh -o BatchMode=yes {login} true` must work for this user, with ssh.args");
            return tell("ssh", Err(Error::retry(format!("cannot reach the login host: {error}; {remedy}"))));
        }
    };
    let way = settings.ssh.as_ref().map(|ssh| format!("{} lets this user in with no question", ssh.destination));
    tell("ssh", Ok(way.unwrap_or_else(|| "not needed: this is the login host".into())));

    // The node's own start, in a folder that can be deleted whatever a running node does.
    let mut trial = settings.clone();
    trial.work_dir = Path::new(&standing).join(format!(".outrigger-doctor-{}", Timestamp::now().as_nanosecond()));
    let removal = format!("rm -rf {}", quoted(&trial.work_dir));
    let started = start(trial).await;
    let is_reached = matches!(started, Ok(Ok(_)));
    tell("agent", started.as_ref().map(|_| format!("runs on the login host, from {standing}")).map_err(Error::clone));
    started.into_iter().for_each(|capacity| tell("Slurm", capacity));
    if let Err(error) = ask(settings, &removal).await {
        tell("workDir", Err(Error::retry(format!("{error}; run this on the login host: {removal}"))));
    }
    if is_reached {
        tell("sbatch", rehearse(settings).await);
    }
}

/// The outer error is that of the agent, and the inner one Slurm's.
async fn start(settings: Settings) -> Result<Result<String>> {
    let slurm = Slurm::open(settings)?;
    slurm.cluster.link.architecture().await?;
    Ok(match slurm.capacity().await {
        Ok(capacity) if capacity.cpus == 0 => {
            Err(Error::retry("no compute node takes jobs: compare sbatch.partition with what sinfo lists"))
        }
        Ok(capacity) => Ok(format!("offers {} CPUs and {} MiB", capacity.cpus, capacity.mebibytes)),
        Err(error) => Err(Error::retry(format!("{error}; `sinfo` must work on the login host"))),
    })
}

/// Asks whether Slurm would take the job of a pod that requests nothing.
async fn rehearse(settings: &Settings) -> Result<String> {
    let options = job::options(&Pod { spec: Some(PodSpec::default()), ..Pod::default() }, settings)?;
    let words: Vec<_> = options.iter().map(|option| quoted(Path::new(option))).collect();
    let find =
        r#"for name in squeue scancel srun; do command -v $name || { echo "no $name on PATH" >&2; exit 1; }; done"#;
    match ask(settings, &format!("{find}; sbatch --test-only {} --wrap=true || exit 1", words.join(" "))).await {
        Ok(_) => Ok(format!("would take a job with {}", options.join(" "))),
        Err(error) => Err(Error::retry(format!("{error}; set sbatch to what the site allows this account"))),
    }
}

/// Runs `script` on the login host, and returns what it leaves in `$found`.
async fn ask(settings: &Settings, script: &str) -> Result<String> {
    let mut shell = install::shell(settings);
    shell.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let name = shell.as_std().get_program().display().to_string();
    let mut process = shell.spawn().map_err(|error| Error::retry(format!("cannot run {name}: {error}")))?;
    if let Some(mut input) = process.stdin.take() {
        // If this fails, the shell's own words say why.
        let _ = input.write_all(format!("{{ {script}; }} && echo \"{MARKER}$found\"\n").as_bytes()).await;
    }
    let ran = timeout(install::LOGIN_PATIENCE, process.wait_with_output()).await;
    let ran = ran.map_err(|_| Error::retry("no answer in time"))??;
    let (output, errors) = (String::from_utf8_lossy(&ran.stdout), String::from_utf8_lossy(&ran.stderr));
    let answer = output.lines().find_map(|line| Some(line.split_once(MARKER)?.1.to_owned()));
    answer.ok_or_else(|| Error::retry(errors.trim().lines().last().unwrap_or("no answer")))
}

//! Asks the compute node's programs, each within a deadline.

use std::process::Stdio;
use std::time::Duration;

use tokio::process::Command;
use tokio::time::timeout;

/// Short, because Slurm's `KillWait` may be running.
const SCONTROL_TIMEOUT: Duration = Duration::from_secs(5);
/// Slurm's default.
const DEFAULT_KILL_WAIT: Duration = Duration::from_secs(30);

/// What the program prints, or `None` if it cannot be run or takes longer than `limit`.
pub(super) async fn output(program: &str, arguments: &[&str], limit: Duration) -> Option<String> {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).kill_on_drop(true).output();
    let output = timeout(limit, output).await.inspect_err(|_| tracing::warn!("{program} gave no answer in {limit:?}"));
    Some(String::from_utf8_lossy(&output.ok()?.ok()?.stdout).into())
}

/// How long after its SIGTERM Slurm kills this job. `None` unless Slurm says that it is ending the job.
pub(super) async fn kill_wait() -> Option<Duration> {
    let id = std::env::var("SLURM_JOB_ID").unwrap_or_default();
    let scontrol = async |arguments: &[&str]| output("scontrol", arguments, SCONTROL_TIMEOUT).await.unwrap_or_default();
    let (show_job, show_config) = (["show", "job", &id], ["show", "config"]);
    let (job, config) = tokio::join!(scontrol(&show_job), scontrol(&show_config));
    let value = config.lines().find_map(|line| line.strip_prefix("KillWait"));
    let seconds = value.and_then(|value| value.split_whitespace().nth(1)?.parse().ok());
    let state = job.split_whitespace().find_map(|field| field.strip_prefix("JobState="))?;
    (state != "RUNNING").then(|| seconds.map_or(DEFAULT_KILL_WAIT, Duration::from_secs))
}

pub(super) async fn is_being_preempted() -> bool {
    let id = std::env::var("SLURM_JOB_ID").unwrap_or_default();
    let job = output("scontrol", &["show", "job", &id], SCONTROL_TIMEOUT).await.unwrap_or_default();
    job.split_whitespace().find_map(|field| field.strip_prefix("PreemptTime=")).is_some_and(|time| time != "None")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_program_that_hangs_is_given_up_on() {
        assert_eq!(output("sleep", &["3600"], SCONTROL_TIMEOUT).await, None);
    }
}

//! A shell on the login host: through `ssh`, or directly if the node runs there.

use std::process::Stdio;
use std::time::Duration;

use outrigger_contract::Error;
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tokio::process::Command;

use super::Settings;

pub(super) const LOGIN_TIMEOUT: Duration = Duration::from_secs(120);
/// The reason of an error that another try would not mend.
pub(super) const LOGIN_NEEDED: &str = "LoginNeeded";

pub(super) fn shell(settings: &Settings) -> Command {
    let Some(ssh) = &settings.ssh else { return Command::new("sh") };
    let mut command = Command::new("ssh");
    // For each option ssh keeps the first value, so the operator's come first.
    command.args(&ssh.args).args(["-T", "-oBatchMode=yes", "-oConnectTimeout=30", "-oServerAliveInterval=15"]);
    command.args(["--", &ssh.destination, "exec sh"]);
    command
}

/// `errors` are the last lines of ssh, which has one exit code for all failures.
pub(super) fn login_error(errors: &str) -> Error {
    let refusals = ["Permission denied (", "Too many authentication failures", "Host key verification failed"];
    if !refusals.iter().any(|refusal| errors.contains(refusal)) {
        return Error::retry(format!("cannot reach the login host: {errors}"));
    }
    let remedy = "log in by hand as the node's user, with ssh's ControlMaster, or mend the key and restart the node";
    Error::retry(format!("the ssh login needs a person: {errors}; {remedy}")).with_reason(LOGIN_NEEDED)
}

/// Whether someone has a shared connection open. This asks only its local socket.
pub(super) async fn has_control_master(settings: &Settings) -> bool {
    let Some(ssh) = &settings.ssh else { return false };
    let mut command = Command::new("ssh");
    command.args(&ssh.args).args(["-Ocheck", "--", &ssh.destination]).stdin(Stdio::null()).kill_on_drop(true);
    matches!(tokio::time::timeout(LOGIN_TIMEOUT, command.output()).await, Ok(Ok(output)) if output.status.success())
}

/// Logs the standard error of ssh and the relay, and returns the last lines.
pub(super) async fn stderr_tail(errors: impl AsyncRead + Unpin) -> String {
    const KEPT_LINES: usize = 3;
    let (mut lines, mut kept) = (BufReader::new(errors).split(b'\n'), Vec::new());
    while let Ok(Some(line)) = lines.next_segment().await {
        let line = String::from_utf8_lossy(&line).trim().to_owned();
        tracing::debug!("the login host says: {line}");
        kept.push(line);
        kept.drain(..kept.len().saturating_sub(KEPT_LINES));
    }
    kept.join("; ")
}

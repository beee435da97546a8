//! A shell on the login host: through `ssh`, or directly if the node runs there.

use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tokio::process::Command;

use super::Settings;

pub(super) const LOGIN_TIMEOUT: Duration = Duration::from_secs(120);

pub(super) fn shell(settings: &Settings) -> Command {
    let Some(ssh) = &settings.ssh else { return Command::new("sh") };
    let mut command = Command::new("ssh");
    // For each option ssh keeps the first value, so the operator's come first.
    command.args(&ssh.args).args(["-T", "-oBatchMode=yes", "-oConnectTimeout=30", "-oServerAliveInterval=15"]);
    command.args(["--", &ssh.destination, "exec sh"]);
    command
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

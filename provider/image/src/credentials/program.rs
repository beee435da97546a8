//! Runs a program that prints a login.

use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

/// As the kubelet's.
const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_OUTPUT_BYTES: u64 = 1 << 20;

/// Its status and output. It is killed if this is dropped. What it prints may be secret, so no error may quote it.
pub(super) async fn run(command: &mut Command, input: &[u8]) -> Result<(ExitStatus, Vec<u8>)> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
    let mut child = command.spawn().context("cannot run it")?;
    let (mut stdin, stdout) = child.stdin.take().zip(child.stdout.take()).context("it has no pipes")?;
    // It need not read its input, which is shorter than a pipe.
    let _ = stdin.write_all(input).await;
    drop(stdin);
    let mut output = Vec::new();
    stdout.take(MAX_OUTPUT_BYTES + 1).read_to_end(&mut output).await?;
    ensure!(output.len() as u64 <= MAX_OUTPUT_BYTES, "it printed more than {} MiB", MAX_OUTPUT_BYTES >> 20);
    Ok((child.wait().await?, output))
}

pub(super) fn check_status(status: ExitStatus) -> Result<()> {
    ensure!(status.success(), "it failed with {status} (run it as the node's user to see why)");
    Ok(())
}

pub(super) async fn with_deadline<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(TIMEOUT, work).await.map_err(|_| anyhow!("it has not answered in {} s", TIMEOUT.as_secs()))?
}

//! The site's `apptainer`, free of the account's own settings for it.

use std::process::{Command, Stdio};
use std::time::Duration;

use tokio::io::AsyncReadExt;

/// With these, a container gets nothing of the job or the compute node unless it is named.
pub(super) const ISOLATION: [&str; 4] =
    ["--cleanenv", "--no-eval", "--no-umask", "--no-mount=home,cwd,tmp,hostfs,bind-paths"];
/// What `image: host` shows of the compute node.
pub(super) const HOST_PATHS: &str = "/usr /bin /sbin /lib /lib64 /etc/alternatives /etc/ld.so.cache /etc/ssl /etc/pki";
const OUTPUT_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_OUTPUT_BYTES: u64 = 1 << 20;

pub(super) fn command(subcommand: &str) -> Command {
    let mut command = Command::new("apptainer");
    command.args(["--silent", subcommand]);
    let of_the_account = ["APPTAINERENV_", "SINGULARITYENV_", "APPTAINER_BIND", "SINGULARITY_BIND", "APPTAINER_MOUNT"];
    for (name, _) in std::env::vars_os() {
        if of_the_account.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command
}

/// What a short command prints, or `None` unless it succeeds in time.
pub(super) async fn output(mut command: Command) -> Option<Vec<u8>> {
    command.stdin(Stdio::null()).stdout(Stdio::piped());
    let run = async {
        let (mut child, mut text) =
            (tokio::process::Command::from(command).kill_on_drop(true).spawn().ok()?, Vec::new());
        child.stdout.take()?.take(MAX_OUTPUT_BYTES).read_to_end(&mut text).await.ok()?;
        child.wait().await.ok()?.success().then_some(text)
    };
    tokio::time::timeout(OUTPUT_TIMEOUT, run).await.ok()?
}

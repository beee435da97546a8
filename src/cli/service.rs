//! The systemd service that `outrigger join` installs: the system's for root, and the user's own for anyone else.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use tokio::process::Command;

use crate::client::signing_request::store;
use crate::config::account;

const SYSTEM_UNIT: &str = include_str!("../../examples/outrigger@.service");
const USER_UNIT: &str = include_str!("../../examples/user/outrigger@.service");
/// systemd waits 90 s for a service to stop.
const TIMEOUT: Duration = Duration::from_secs(300);
/// A service has none of the variables of the shell that installs it, and the node may need these.
const KEPT_VARIABLES: [&str; 6] = ["HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY", "SSL_CERT_", "OTEL_", "VKUBELET_TAINT_"];

pub(super) struct Service {
    unit: String,
    pub(super) path: PathBuf,
}

async fn run(command: &mut Command) -> Result<()> {
    let words = std::iter::once(command.as_std().get_program()).chain(command.as_std().get_args());
    let line = words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ");
    let output = tokio::time::timeout(TIMEOUT, command.stdin(Stdio::null()).kill_on_drop(true).output()).await;
    let output = output.map_err(std::io::Error::from).flatten().with_context(|| format!("`{line}`"))?;
    ensure!(output.status.success(), "`{line}`: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

fn scope() -> &'static str {
    if account::is_root() { "system" } else { "user" }
}

async fn systemctl(arguments: &[&str]) -> Result<()> {
    run(Command::new("systemctl").arg(format!("--{}", scope())).args(arguments)).await
}

/// One word of a unit file, in which systemd expands nothing.
fn quoted(word: &OsStr) -> String {
    let escape = |byte: &u8| match byte {
        b'%' => "%%".into(),
        b'"' | b'\\' | ..b' ' | 0x7f.. => format!("\\x{byte:02x}"),
        _ => char::from(*byte).to_string(),
    };
    format!("\"{}\"", word.as_encoded_bytes().iter().map(escape).collect::<String>())
}

pub(super) fn root_dir_flag(root: &Path) -> OsString {
    [OsStr::new("--root-dir"), root.as_os_str()].join(OsStr::new("="))
}

/// The shipped unit, with the node's own command line and variables.
fn unit_text(template: &str, command: &[OsString], variables: &[OsString], folder: &Path) -> String {
    let words = |words: &[OsString]| words.iter().map(|word| quoted(word)).collect::<Vec<_>>().join(" ");
    let own = format!(
        "WorkingDirectory=-{}\nEnvironment={}\nExecStart={} $OUTRIGGER_FLAGS",
        folder.to_string_lossy().replace('%', "%%").replace('\n', " "),
        words(variables),
        words(command).replace('$', "$$"),
    );
    let lines = template.lines().skip(1).map(|line| if line.starts_with("ExecStart=") { &own } else { line });
    ["# Written by `outrigger join`, and deleted by `outrigger reset`."]
        .into_iter()
        .chain(lines)
        .flat_map(|it| [it, "\n"])
        .collect()
}

impl Service {
    pub(super) fn new(node: &str) -> Self {
        let unit = format!("outrigger@{node}.service");
        Self { path: account::config_dir().join("systemd").join(scope()).join(&unit), unit }
    }

    /// Fails unless a systemd runs that would take the service.
    pub(super) async fn check_systemd() -> Result<()> {
        systemctl(&["show-environment"]).await
    }

    /// The one that runs the node in the root folder `root`, if there is one.
    pub(super) async fn of_node(node: &str, root: &Path) -> Option<Self> {
        let service = Self::new(node);
        let text = tokio::fs::read_to_string(&service.path).await.ok()?;
        text.replace("$$", "$").contains(&quoted(&root_dir_flag(root))).then_some(service)
    }

    /// Starts `command` now and at each boot.
    pub(super) async fn install(&self, command: &[OsString]) -> Result<()> {
        let is_kept =
            |name: &OsStr| KEPT_VARIABLES.iter().any(|kept| name.to_string_lossy().to_uppercase().starts_with(kept));
        let variables = std::env::vars_os()
            .filter(|(name, _)| is_kept(name))
            .map(|(name, value)| [name, value].join(OsStr::new("=")));
        let template = if account::is_root() { SYSTEM_UNIT } else { USER_UNIT };
        let text = unit_text(template, command, &variables.collect::<Vec<_>>(), &std::env::current_dir()?);
        // Private, since a proxy's URL may hold a password.
        store(&self.path, text.into()).await?;
        systemctl(&["enable", &self.unit]).await?;
        systemctl(&["restart", &self.unit]).await?;
        if !account::is_root()
            && let Err(error) = run(Command::new("loginctl").args(["--no-ask-password", "enable-linger"])).await
        {
            tracing::warn!(
                "the node and its pods will end when you log out, until root runs `loginctl enable-linger` for you: {error:#}"
            );
        }
        Ok(())
    }

    /// The command that prints the node's log.
    pub(super) fn log_command(&self) -> String {
        format!("journalctl {}-u {}", if account::is_root() { "" } else { "--user " }, self.unit)
    }

    /// Stops the node's process, and leaves its pods.
    pub(super) async fn remove(self) -> Result<()> {
        systemctl(&["disable", "--now", &self.unit]).await?;
        tokio::fs::remove_file(&self.path).await.with_context(|| format!("cannot delete {}", self.path.display()))?;
        systemctl(&["daemon-reload"]).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flag_stays_one_word_of_the_unit_whatever_it_holds() {
        let command = ["/bin/outrigger".into(), "--x=a \"b\" $HOME %h \\\nExecStop=/bin/x".into()];
        for template in [SYSTEM_UNIT, USER_UNIT] {
            let text = unit_text(template, &command, &["A=$b%".into()], Path::new("/a b"));
            let expected = r#"
WorkingDirectory=-/a b
Environment="A=$b%%"
ExecStart="/bin/outrigger" "--x=a \x22b\x22 $$HOME %%h \x5c\x0aExecStop=/bin/x" $OUTRIGGER_FLAGS
"#;
            assert!(text.contains(expected) && text.matches("ExecStart=").count() == 1, "{text}");
        }
    }
}

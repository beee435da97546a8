//! The systemd service that `outrigger join` installs: the system's for root, and the user's own for anyone else.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use outrigger_fs::unless_missing;
use tokio::process::Command;

use crate::client::signing_request::store;
use crate::config::account;
use crate::node::host_name;

const SYSTEM_UNIT: &str = include_str!("../../examples/outrigger@.service");
const USER_UNIT: &str = include_str!("../../examples/user/outrigger@.service");
/// systemd waits 90 s for a service to stop.
const TIMEOUT: Duration = Duration::from_secs(300);
/// A service has none of the variables of the shell that installs it, and the node may need these.
const KEPT_VARIABLES: [&str; 5] = ["HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY", "PATH", "SLURM_CONF"];
const KEPT_PREFIXES: [&str; 3] = ["SSL_CERT_", "OTEL_", "VKUBELET_TAINT_"];

pub(super) struct Service {
    unit: String,
    pub(super) path: PathBuf,
    variables: PathBuf,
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

/// The shipped unit, with the node's own command line and variables. `hosts` name this machine.
fn unit_text(template: &str, command: &[OsString], variables: &Path, folder: &Path, hosts: &[String]) -> String {
    let plain = |text: &str| text.replace('%', "%%").replace('\n', " ");
    let [variables, folder] = [variables, folder].map(|path| plain(&path.to_string_lossy()));
    let command = command.iter().map(|word| quoted(word)).collect::<Vec<_>>().join(" ").replace('$', "$$");
    let edit = |line: &str| match line {
        "[Unit]" => hosts.iter().fold(line.into(), |text, host| format!("{text}\nConditionHost=|{}", plain(host))),
        "[Service]" => format!("{line}\nWorkingDirectory=-{folder}\nEnvironmentFile=-{variables}"),
        _ if line.starts_with("ExecStart=") => format!("ExecStart={command} $OUTRIGGER_FLAGS"),
        _ => line.into(),
    };
    let header = "# Written by `outrigger join`, and deleted by `outrigger reset`.\n";
    template.lines().skip(1).fold(header.into(), |text, line| format!("{text}{}\n", edit(line)))
}

fn environment_file(variables: impl Iterator<Item = (OsString, OsString)>) -> String {
    let line = |(name, value): (OsString, OsString)| {
        let (name, upper) = (name.to_str()?, name.to_str()?.to_uppercase());
        let is_kept = KEPT_VARIABLES.contains(&&*upper) || KEPT_PREFIXES.iter().any(|kept| upper.starts_with(kept));
        is_kept.then_some(format!("{name}=\"{}\"\n", value.to_str()?.replace('\\', "\\\\").replace('"', "\\\"")))
    };
    variables.filter_map(line).collect()
}

impl Service {
    pub(super) fn new(node: &str) -> Self {
        let (unit, folder) = (format!("outrigger@{node}.service"), account::config_dir());
        let variables = folder.join(format!("outrigger/{node}.join.env"));
        Self { path: folder.join("systemd").join(scope()).join(&unit), variables, unit }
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
        let (template, hosts) = if account::is_root() {
            (SYSTEM_UNIT, Vec::new())
        } else {
            // Other machines may share the home folder.
            let id = tokio::fs::read_to_string("/etc/machine-id").await.unwrap_or_default();
            (USER_UNIT, id.lines().map(String::from).chain([host_name()]).collect())
        };
        // Anyone may ask systemd for a unit's own variables, and a proxy's URL may hold a password.
        store(&self.variables, environment_file(std::env::vars_os()).into()).await?;
        let text = unit_text(template, command, &self.variables, &std::env::current_dir()?, &hosts);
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
        for file in [&self.variables, &self.path] {
            unless_missing(tokio::fs::remove_file(file).await)
                .with_context(|| format!("cannot delete {}", file.display()))?;
        }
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
            let text = unit_text(template, &command, Path::new("/v%"), Path::new("/a b"), &["one".into()]);
            for expected in [
                "\nConditionHost=|one\n",
                "\nWorkingDirectory=-/a b\nEnvironmentFile=-/v%%\n",
                r#"ExecStart="/bin/outrigger" "--x=a \x22b\x22 $$HOME %%h \x5c\x0aExecStop=/bin/x" $OUTRIGGER_FLAGS"#,
            ] {
                assert!(text.contains(expected) && text.matches("ExecStart=").count() == 1, "{text}");
            }
        }
    }

    #[test]
    fn only_the_variables_that_a_node_needs_are_kept() {
        let all = [("https_proxy", r#"a"\"#), ("PATHS", "b"), ("OTEL_X", "c"), ("OUTRIGGER_TOKEN", "d")];
        let text = environment_file(all.into_iter().map(|(name, value)| (name.into(), value.into())));
        assert_eq!(text, "https_proxy=\"a\\\"\\\\\"\nOTEL_X=\"c\"\n");
    }
}

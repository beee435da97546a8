//! The token and the client certificate of a kubeconfig's user, from the file itself, other files or a plugin.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiff::Timestamp;
use kube::config::{AuthInfo, ExecConfig, ExecInteractiveMode};
use secrecy::ExposeSecret;
use serde::Deserialize;
use serde_json::json;
use tokio::io::AsyncReadExt;

use super::kubeconfig::FileVersions;

/// Long enough for a person to log in with a browser.
const PLUGIN_TIMEOUT: Duration = Duration::from_secs(180);
const MAX_PLUGIN_BYTES: u64 = 1 << 20;

/// As a plugin prints them.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Credentials {
    pub(super) token: Option<String>,
    /// In PEM form.
    #[serde(rename = "clientCertificateData")]
    pub(super) certificate: Option<String>,
    #[serde(rename = "clientKeyData")]
    pub(super) key: Option<String>,
    #[serde(rename = "expirationTimestamp")]
    pub(super) expires: Option<Timestamp>,
}

impl Credentials {
    /// Those that need no plugin. Blocks.
    #[expect(clippy::disallowed_methods, reason = "called through `blocking`")]
    pub(super) fn read(user: &AuthInfo, versions: &mut FileVersions) -> Result<Self> {
        let mut read = |key: &str, data: Option<&str>, path: Option<&String>| {
            let bytes = match (data.filter(|data| !data.is_empty()), path.filter(|path| !path.is_empty())) {
                (Some(data), _) => {
                    let joined: String = data.split_whitespace().collect();
                    STANDARD.decode(joined).map_err(|_| anyhow!("{key}-data is not base64"))?
                }
                (None, Some(path)) => {
                    versions.add(path);
                    std::fs::read(Path::new(path)).with_context(|| format!("{key} {path}"))?
                }
                (None, None) => return anyhow::Ok(None),
            };
            Ok(Some(String::from_utf8_lossy(&bytes).trim().to_owned()))
        };
        let certificate = user.client_certificate_data.as_deref();
        let key = user.client_key_data.as_ref().map(ExposeSecret::expose_secret);
        let token = user.token.as_ref().map(|token| token.expose_secret().to_owned());
        Ok(Self {
            token: read("tokenFile", None, user.token_file.as_ref())?.or(token).filter(|token| !token.is_empty()),
            certificate: read("client-certificate", certificate, user.client_certificate.as_ref())?,
            key: read("client-key", key, user.client_key.as_ref())?,
            expires: None,
        })
    }

    pub(super) fn are_empty(&self) -> bool {
        self.token.is_none() && self.certificate.is_none()
    }

    /// Runs a credential plugin. It shares this process's standard error, where it may ask the user to log in.
    pub(super) async fn from_plugin(plugin: &ExecConfig) -> Result<Self> {
        let program = plugin.command.as_deref().context("exec has no command")?;
        let run = tokio::time::timeout(PLUGIN_TIMEOUT, run_plugin(program, plugin)).await;
        run.context("it has not ended in time").flatten().with_context(|| format!("the credential plugin {program}"))
    }
}

async fn run_plugin(program: &str, plugin: &ExecConfig) -> Result<Credentials> {
    #[derive(Deserialize)]
    struct ExecCredential {
        status: Credentials,
    }
    let has_terminal = std::io::IsTerminal::is_terminal(&std::io::stdin());
    let interactive = has_terminal && plugin.interactive_mode != Some(ExecInteractiveMode::Never);
    let mut spec = json!({"interactive": interactive});
    if plugin.provide_cluster_info {
        spec["cluster"] = json!(plugin.cluster);
    }
    let info = json!({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec});
    let mut command = tokio::process::Command::new(program);
    command.args(plugin.args.iter().flatten()).env("KUBERNETES_EXEC_INFO", info.to_string());
    command.envs(plugin.env.iter().flatten().filter_map(|variable| variable.get("name").zip(variable.get("value"))));
    command.stdin(if interactive { Stdio::inherit() } else { Stdio::null() }).stdout(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().with_context(|| plugin.install_hint.clone().unwrap_or("cannot start it".into()))?;
    let mut output = Vec::new();
    child.stdout.take().context("it has no output")?.take(MAX_PLUGIN_BYTES).read_to_end(&mut output).await?;
    let status = child.wait().await?;
    ensure!(status.success(), "it ended with {status}");
    // The parser's error is dropped, since it could quote a token.
    let printed = serde_saphyr::from_slice::<ExecCredential>(&output).ok().map(|printed| printed.status);
    let printed = printed.map(|all| Credentials { token: all.token.filter(|token| !token.is_empty()), ..all });
    printed.filter(|all| !all.are_empty()).context("it has printed no ExecCredential with a token or a certificate")
}

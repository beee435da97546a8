//! A Docker `config.json` of the node, and the credential helpers that it names.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use outrigger_fs::blocking;
use serde::Deserialize;
use serde_json::json;
use tokio::process::Command;

use super::{Auths, program, read_settings_file, split_key};
use crate::json;
use crate::name::DOCKER_HUB;

/// The name under which `docker login` keeps Docker Hub's login.
const DOCKER_HUB_SERVER: &str = "https://index.docker.io/v1/";
/// How a helper says that it has no login, and that its secret is an identity token.
const NOT_FOUND: &[u8] = b"credentials not found in native keychain";
const TOKEN_USER: &str = "<token>";

/// It is read at each pull, so that a `docker login` takes effect.
pub(super) struct DockerConfig(PathBuf);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct File {
    auths: Auths,
    cred_helpers: BTreeMap<String, String>,
    creds_store: String,
}

#[derive(Deserialize)]
struct Answer {
    #[serde(default)]
    username: String,
    secret: String,
}

impl DockerConfig {
    /// Blocks.
    pub(super) fn open(path: &Path) -> Result<Self> {
        read(path).map(|_| Self(path.to_owned()))
    }

    /// As for Docker, a registry's own helper comes before the general one, and either before `auths`.
    pub(super) async fn auths(&self, host: &str) -> Result<Auths> {
        let path = self.0.clone();
        let file = blocking(move || read(&path)).await?;
        let own = file.cred_helpers.iter().find(|(server, _)| split_key(server).0 == host);
        let helper = own.map_or(&file.creds_store, |(_, helper)| helper);
        if helper.is_empty() {
            return Ok(file.auths);
        }
        let helper = format!("docker-credential-{helper}");
        let answer = program::with_deadline(ask(&helper, host)).await.context(helper)?;
        let entry = match answer {
            None => return Ok(file.auths),
            Some(Answer { username, secret }) if username == TOKEN_USER => json!({"identitytoken": secret}),
            Some(Answer { username, secret }) => json!({"username": username, "password": secret}),
        };
        Ok(Auths::from([(host.to_owned(), entry)]))
    }
}

fn read(path: &Path) -> Result<File> {
    let parse = |text: Vec<u8>| json::from_slice(&text).ok().context("it is not a Docker config.json");
    read_settings_file(path).and_then(parse).with_context(|| format!("dockerConfig {}", path.display()))
}

async fn ask(helper: &str, host: &str) -> Result<Option<Answer>> {
    ensure!(!helper.contains('/'), "a helper is named without a path: put it on the node's PATH");
    let server = if host == DOCKER_HUB { DOCKER_HUB_SERVER } else { host };
    let (status, output) = program::run(Command::new(helper).arg("get"), server.as_bytes()).await?;
    if output.trim_ascii() == NOT_FOUND {
        return Ok(None);
    }
    program::check_status(status)?;
    let answer: Answer = json::from_slice(&output).ok().context("it printed no login in JSON")?;
    Ok((!answer.secret.is_empty()).then_some(answer))
}

//! Kubelet credential provider plugins, and the cache of their answers.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::Access;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::process::Command;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::{Auths, key_matches, program, read_settings_file};
use crate::Settings;
use crate::disk::list;

const CONFIG_GROUP: &str = "kubelet.config.k8s.io/";
const PLUGIN_GROUP: &str = "credentialprovider.kubelet.k8s.io/";
const VERSIONS: [&str; 3] = ["v1", "v1beta1", "v1alpha1"];
/// Of one plugin. Pods choose the images, and so the keys.
const MAX_CACHED_ANSWERS: usize = 256;
const MAX_CACHE_TIME: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Config {
    api_version: String,
    kind: String,
    providers: Vec<Provider>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Provider {
    name: String,
    api_version: String,
    match_images: Vec<String>,
    default_cache_duration: String,
    args: Option<Vec<String>>,
    env: Option<Vec<Variable>>,
    token_attributes: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Variable {
    name: String,
    #[serde(default)]
    value: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Response {
    api_version: String,
    kind: String,
    cache_key_type: CacheKeyType,
    cache_duration: Option<String>,
    auth: Option<Auths>,
}

#[derive(Deserialize)]
enum CacheKeyType {
    Image,
    Registry,
    Global,
}

pub(super) struct Plugin {
    provider: Provider,
    program: PathBuf,
    default_cache_time: Duration,
    /// Answers and when they expire, by image, by registry or under the empty key. Locked while the plugin runs, so that
    /// a burst of pods runs it once.
    cache: Mutex<HashMap<String, (Auths, Instant)>>,
}

/// Blocks.
pub(super) fn load(settings: &Settings) -> Result<Vec<Plugin>> {
    let (config, programs) = match (&settings.credential_provider_config, &settings.credential_provider_bin_dir) {
        (Some(config), Some(programs)) => (config, programs),
        (None, None) => return Ok(Vec::new()),
        _ => bail!("set both credentialProviderConfig and credentialProviderBinDir, or neither"),
    };
    let is_config = |path: &PathBuf| path.extension().is_some_and(|end| end == "json" || end == "yaml" || end == "yml");
    let mut files: Vec<_> = list(config).into_iter().flatten().map(|(_, path)| path).filter(is_config).collect();
    files.sort();
    let mut plugins = Vec::new();
    for file in if files.is_empty() { std::slice::from_ref(config) } else { &files } {
        plugins.extend(read(file, programs).with_context(|| format!("credentialProviderConfig {}", file.display()))?);
    }
    Ok(plugins)
}

/// Whether this machine lacks their configuration or one of their programs. Blocks.
pub(crate) fn are_absent(settings: &Settings) -> bool {
    load(settings).is_err_and(|error| error.is::<std::io::Error>() || error.is::<rustix::io::Errno>())
}

fn read(file: &Path, programs: &Path) -> Result<Vec<Plugin>> {
    // Its first line alone: the others quote the file, whose `env` may hold a key.
    let brief =
        |error: serde_saphyr::Error| anyhow::anyhow!("{}", error.to_string().lines().next().unwrap_or_default());
    let config: Config = serde_saphyr::from_slice(&read_settings_file(file)?).map_err(brief)?;
    let is_known = config.kind == "CredentialProviderConfig" && is_version(&config.api_version, CONFIG_GROUP);
    ensure!(is_known, "it is no CredentialProviderConfig of {CONFIG_GROUP}v1");
    let plugin = |provider: Provider| {
        let name = format!("provider {:?}", provider.name);
        Plugin::new(provider, programs).context(name)
    };
    config.providers.into_iter().map(plugin).collect()
}

fn is_version(api_version: &str, group: &str) -> bool {
    api_version.strip_prefix(group).is_some_and(|version| VERSIONS.contains(&version))
}

/// As Go writes them, such as `12h0m0s`.
fn duration(text: &str) -> Option<Duration> {
    let signed = if text == "0" { jiff::SignedDuration::ZERO } else { text.parse().ok()? };
    Duration::try_from(signed).ok().map(|duration| duration.min(MAX_CACHE_TIME))
}

impl Plugin {
    fn new(provider: Provider, programs: &Path) -> Result<Self> {
        let is_file_name = Path::new(&provider.name).file_name().is_some_and(|name| *name == *provider.name);
        ensure!(is_file_name, "its name must be that of a file in credentialProviderBinDir");
        ensure!(is_version(&provider.api_version, PLUGIN_GROUP), "its apiVersion must be {PLUGIN_GROUP}v1");
        ensure!(!provider.match_images.is_empty(), "its matchImages is empty");
        ensure!(provider.token_attributes.is_none(), "tokenAttributes is not supported: use the node's own identity");
        let default_cache_time = duration(&provider.default_cache_duration);
        let default_cache_time = default_cache_time.context("its defaultCacheDuration is no duration such as 12h")?;
        let program = std::path::absolute(programs.join(&provider.name))?;
        rustix::fs::access(&program, Access::EXEC_OK).with_context(|| format!("cannot run {}", program.display()))?;
        Ok(Self { provider, program, default_cache_time, cache: Mutex::default() })
    }

    /// Nothing for an image that is not among its `matchImages`.
    pub(super) async fn auths(&self, host: &str, repository: &str) -> Result<Auths> {
        if !self.provider.match_images.iter().any(|pattern| key_matches(pattern, host, repository)) {
            return Ok(Auths::new());
        }
        let auths = program::with_deadline(self.cached_or_asked(host, &format!("{host}/{repository}"))).await;
        auths.with_context(|| format!("credential provider {}", self.provider.name))
    }

    async fn cached_or_asked(&self, host: &str, image: &str) -> Result<Auths> {
        let mut cache = self.cache.lock().await;
        cache.retain(|_, (_, expiry)| Instant::now() < *expiry);
        if let Some((auths, _)) = [image, host, ""].into_iter().find_map(|key| cache.get(key)) {
            return Ok(auths.clone());
        }
        let response = self.ask(image).await?;
        let time = response.cache_duration.as_deref().map_or(Some(self.default_cache_time), duration);
        let (time, auths) = (time.context("its cacheDuration is malformed")?, response.auth.unwrap_or_default());
        let key = match response.cache_key_type {
            CacheKeyType::Image => image,
            CacheKeyType::Registry => host,
            CacheKeyType::Global => "",
        };
        if !time.is_zero() && cache.len() < MAX_CACHED_ANSWERS {
            cache.insert(key.to_owned(), (auths.clone(), Instant::now() + time));
        }
        Ok(auths)
    }

    async fn ask(&self, image: &str) -> Result<Response> {
        let Provider { api_version, args, env, .. } = &self.provider;
        let mut command = Command::new(&self.program);
        command.args(args.iter().flatten()).envs(env.iter().flatten().map(|set| (&set.name, &set.value)));
        let request = json!({"apiVersion": api_version, "kind": "CredentialProviderRequest", "image": image});
        let (status, output) = program::run(&mut command, format!("{request}\n").as_bytes()).await?;
        program::check_status(status)?;
        let is_expected = |it: &Response| it.kind == "CredentialProviderResponse" && it.api_version == *api_version;
        let response = serde_json::from_slice(&output).ok().filter(is_expected);
        response.with_context(|| format!("it printed no CredentialProviderResponse of {api_version}"))
    }
}

#[cfg(test)]
mod tests;

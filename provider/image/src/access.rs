//! Which pods may use a stored image without asking its registry.
//!
//! Each pull leaves an empty file that stands for its login. Nothing is synced: without the file the registry is asked.

#![expect(clippy::disallowed_methods, reason = "called on blocking threads")]

use std::fs::{self, File};
use std::io;
use std::path::Path;

use anyhow::{Result, ensure};
use bytes::Bytes;
use outrigger_contract::Sensitive;
use outrigger_fs::blocking;

use crate::credentials::{Login, logins};
use crate::digest::Digest;
use crate::disk::{Record, StoreDir, list};
use crate::name::Name;
use crate::registry::Registries;
use crate::settings::{Settings, VerificationPolicy};

const ALL_PODS: &str = "all";
/// Of one image, as a kubelet has it. The oldest makes room.
const MAX_LOGINS: usize = 100;

/// Who could have made a pull that has succeeded.
pub(crate) enum Admitted<'a> {
    /// It took no login, or the node's.
    AllPods,
    PodsWith(&'a Login),
    Unknown,
}

pub(crate) struct Access {
    policy: VerificationPolicy,
    allowlist: Vec<String>,
}

impl Access {
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        const KEY: &str = "preloadedImagesVerificationAllowlist";
        let policy = settings.pull_credentials_verification_policy;
        let allowlist = settings.preloaded_images_verification_allowlist.clone();
        ensure!(
            allowlist.is_empty() || policy == VerificationPolicy::NeverVerifyAllowlistedImages,
            "{KEY} needs pullCredentialsVerificationPolicy: NeverVerifyAllowlistedImages"
        );
        for entry in &allowlist {
            let sample = entry.strip_suffix("/*").map_or_else(|| entry.clone(), |prefix| format!("{prefix}/a/b"));
            let is_whole = Name::parse(&sample).is_ok_and(|name| repository(&name) == sample);
            ensure!(is_whole, "{KEY} entry {entry:?} must be a registry and repository without a tag, or end in /*");
        }
        Ok(Self { policy, allowlist })
    }

    /// Whether a pod with these pull secrets may use the image. Blocks.
    pub(crate) fn admits(
        &self,
        disk: &StoreDir,
        record: &Record,
        name: &Name,
        registries: &Registries,
        secrets: &[Sensitive<Bytes>],
    ) -> bool {
        let has = |file: &str| disk.admitted.join(record.key()).join(file).exists();
        self.exempts(record.imported, name) || has(ALL_PODS) || {
            let mut own =
                registries.endpoints(name).into_iter().flat_map(|at| logins(secrets, &at.host, &at.repository));
            own.any(|login| has(&file_name(record, &login)))
        }
    }

    /// Whether every pod may use such an image, whoever has pulled it.
    pub(crate) fn exempts(&self, is_imported: bool, name: &Name) -> bool {
        match self.policy {
            VerificationPolicy::NeverVerify => true,
            VerificationPolicy::NeverVerifyPreloadedImages => is_imported,
            VerificationPolicy::NeverVerifyAllowlistedImages => is_imported && self.lists(&repository(name)),
            VerificationPolicy::AlwaysVerify => false,
        }
    }

    /// A failure only means that the registry is asked again.
    pub(crate) async fn remember(&self, disk: &StoreDir, record: &Record, admitted: Admitted<'_>) {
        let file = match admitted {
            _ if self.policy.is_off() => return,
            Admitted::Unknown => return,
            Admitted::AllPods => ALL_PODS.into(),
            Admitted::PodsWith(login) => file_name(record, login),
        };
        let folder = disk.admitted.join(record.key());
        if let Err(error) = blocking(move || add(&folder, &file)).await {
            tracing::warn!(image = record.id, %error, "cannot record who may use an image");
        }
    }

    fn lists(&self, repository: &str) -> bool {
        let covers = |entry: &String| entry.strip_suffix('*').is_some_and(|prefix| repository.starts_with(prefix));
        self.allowlist.iter().any(|entry| entry == repository || covers(entry))
    }
}

fn repository(name: &Name) -> String {
    format!("{}/{}", name.registry, name.repository)
}

fn file_name(record: &Record, login: &Login) -> String {
    let tokens = [&login.identity_token, &login.registry_token].map(|token| token.as_ref().map(|token| &token.0));
    Digest::of(serde_json::json!([record.id, login.user, login.password.0, tokens]).to_string()).hex().to_owned()
}

fn add(folder: &Path, file: &str) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    File::create(folder.join(file))?;
    let files = list(folder)?;
    if files.len() > MAX_LOGINS {
        let age = |path: &Path| path.metadata().and_then(|found| found.modified()).ok();
        files.iter().map(|(_, path)| path).min_by_key(|path| age(path)).map(fs::remove_file).transpose()?;
    }
    Ok(())
}

//! What an operator can set.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// How registries are reached and when images are collected.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct Settings {
    /// Registries, as `host[:port]`, that speak HTTP without TLS. One on loopback needs no entry.
    pub(crate) plain_http_registries: Vec<String>,
    /// PEM files of certificate authorities to trust beside the machine's own.
    pub(crate) ca_files: Vec<PathBuf>,
    /// By registry, the URLs of mirrors to try before it, in order.
    pub(crate) mirrors: BTreeMap<String, Vec<String>>,
    /// Unused images are collected once the file system is this full. 100 turns that off.
    pub(crate) gc_high_threshold_percent: u8,
    /// Collection goes on until the file system is this full.
    pub(crate) gc_low_threshold_percent: u8,
    /// An image that has not been used for this long is collected however much room there is.
    pub(crate) gc_max_unused_seconds: Option<u64>,
    // Slurm's jobs of release 0.1 read these settings too, and refuse keys that they do not know.
    /// A Docker `config.json` whose logins and credential helpers serve every pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) docker_config: Option<PathBuf>,
    /// A kubelet's `CredentialProviderConfig`, or a folder of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) credential_provider_config: Option<PathBuf>,
    /// The folder of the plugins that it names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) credential_provider_bin_dir: Option<PathBuf>,
    /// Which stored images a pod may use only if its own credentials could pull them.
    #[serde(skip_serializing_if = "VerificationPolicy::is_off")]
    pub(crate) pull_credentials_verification_policy: VerificationPolicy,
    /// For [`VerificationPolicy::NeverVerifyAllowlistedImages`]: repositories, which may end in `/*`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) preloaded_images_verification_allowlist: Vec<String>,
}

/// The kubelet's `imagePullCredentialsVerificationPolicy`. Its preloaded images are our imported ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum VerificationPolicy {
    NeverVerify,
    NeverVerifyPreloadedImages,
    NeverVerifyAllowlistedImages,
    AlwaysVerify,
}

impl VerificationPolicy {
    pub(crate) fn is_off(&self) -> bool {
        *self == Self::NeverVerify
    }
}

impl Settings {
    /// Without the files and plugins that this machine cannot use, for settings that were written for another. Blocks.
    #[expect(clippy::disallowed_methods, reason = "called on blocking threads")]
    #[must_use]
    pub fn without_absent_files(&self) -> Self {
        let (mut settings, opens) = (self.clone(), |path: &PathBuf| std::fs::File::open(path).is_ok());
        settings.ca_files.retain(opens);
        settings.docker_config.take_if(|path| !opens(path));
        if crate::credentials::plugins_are_absent(self) {
            (settings.credential_provider_config, settings.credential_provider_bin_dir) = (None, None);
        }
        settings
    }
}

/// The thresholds are the kubelet's.
impl Default for Settings {
    fn default() -> Self {
        Self {
            plain_http_registries: Vec::new(),
            ca_files: Vec::new(),
            mirrors: BTreeMap::new(),
            gc_high_threshold_percent: 85,
            gc_low_threshold_percent: 80,
            gc_max_unused_seconds: None,
            docker_config: None,
            credential_provider_config: None,
            credential_provider_bin_dir: None,
            pull_credentials_verification_policy: VerificationPolicy::NeverVerify,
            preloaded_images_verification_allowlist: Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_defaults_are_written_with_the_keys_of_release_0_1_alone() {
        let written = serde_json::json!(super::Settings::default());
        let mut keys: Vec<_> = written.as_object().unwrap().keys().map(String::as_str).collect();
        keys.sort_unstable();
        let known =
            "caFiles gcHighThresholdPercent gcLowThresholdPercent gcMaxUnusedSeconds mirrors plainHttpRegistries";
        assert_eq!(keys.join(" "), known);
    }
}

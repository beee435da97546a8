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
        }
    }
}

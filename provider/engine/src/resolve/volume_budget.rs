//! The memory that a pod's volumes of files may take. The node holds it, so no limit of the pod's covers it.

use std::collections::BTreeMap;
use std::path::Path;

use outrigger_contract::k8s::Pod;
use outrigger_contract::{Error, Result};

use super::objects::Kind;
use super::resources::pod_memory_limit;

const MIN_BYTES: u64 = 16 << 20;
const MAX_BYTES: u64 = 256 << 20;
const PAGE_BYTES: u64 = 4096;
/// What the kernel and the node hold for a file or folder, apart from its content.
const ENTRY_BYTES: u64 = 2048;

/// The most memory that a pod's [files](outrigger_contract::VolumeSource::Files) take, over all its volumes.
///
/// It is the pod's memory limit, but at least 16 MiB and at most 256 MiB. The engine provides no volume beyond it.
pub(super) fn max_volume_files_bytes(pod: &Pod) -> u64 {
    pod_memory_limit(pod).unwrap_or(MAX_BYTES).clamp(MIN_BYTES, MAX_BYTES)
}

/// The memory that some volumes take.
#[derive(Default)]
pub(super) struct Cost<'a> {
    files: u64,
    /// The node keeps each whole object once, however little of it a volume shows.
    objects: BTreeMap<(Kind, &'a str), u64>,
    total: u64,
}

impl<'a> Cost<'a> {
    pub(super) fn add_file(&mut self, path: &Path, length: usize) {
        let entries = path.components().count() as u64;
        self.add_files(entries * ENTRY_BYTES + (length as u64).next_multiple_of(PAGE_BYTES));
    }

    fn add_files(&mut self, bytes: u64) {
        self.files += bytes;
        self.total += bytes;
    }

    pub(super) fn add_object(&mut self, object: (Kind, &'a str), bytes: u64) {
        if self.objects.insert(object, bytes).is_none() {
            self.total += bytes;
        }
    }

    pub(super) fn add(&mut self, other: Self) {
        self.add_files(other.files);
        other.objects.into_iter().for_each(|(object, bytes)| self.add_object(object, bytes));
    }

    pub(super) fn check(&self, max_bytes: u64) -> Result<()> {
        if self.total > max_bytes { Err(exceeded(max_bytes)) } else { Ok(()) }
    }
}

pub(super) fn exceeded(max_bytes: u64) -> Error {
    let remedy = if max_bytes < MAX_BYTES { ", or raise its memory limit" } else { "" };
    Error::retry(format!(
        "the pod's ConfigMaps, Secrets and volumes of files need more than {} MiB of memory: \
         use fewer or smaller ones{remedy}",
        max_bytes >> 20
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_bound_follows_the_memory_limit_within_a_range() {
        let mebibytes = |limits| {
            let pod = json!({"spec": {"containers": [{"name": "a", "resources": {"limits": limits}}]}});
            max_volume_files_bytes(&serde_json::from_value(pod).unwrap()) >> 20
        };
        let limits = [json!({"memory": "4Mi"}), json!({"memory": "32Mi"}), json!({"memory": "8Gi"}), json!({})];
        assert_eq!(limits.map(mebibytes), [16, 32, 256, 256]);
    }

    #[test]
    fn empty_files_and_folders_count_and_an_object_counts_once() {
        let mut all = Cost::default();
        for _ in 0..2 {
            let mut volume = Cost::default();
            volume.add_object((Kind::Secret, "s"), 100);
            volume.add_file(Path::new("a/b/empty"), 0);
            volume.add_file(Path::new("byte"), 1);
            all.add(volume);
        }
        let expected = 100 + 2 * (4 * ENTRY_BYTES + PAGE_BYTES);
        assert!(all.check(expected).is_ok() && all.check(expected - 1).is_err());
    }
}

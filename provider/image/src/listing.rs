//! What the store holds, for people.

#![expect(clippy::disallowed_methods, reason = "called on blocking threads")]

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::time::SystemTime;

use anyhow::Result;

use crate::disk::{Record, StoreDir, list, read};
use crate::gc::{layer_bytes, list_pins};

/// An image of the store.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct StoredImage {
    /// Its name by digest.
    pub id: String,
    /// Its names by tag.
    pub tags: Vec<String>,
    /// About what its layers take on the disk, those that other images share included.
    pub bytes: u64,
    /// When it was last used.
    pub last_used: SystemTime,
    /// How many pods use it.
    pub pods: usize,
}

/// In the order of their ids. Blocks.
pub(crate) fn list_images(disk: &StoreDir) -> Result<Vec<StoredImage>> {
    let _shared = disk.lock(File::lock_shared)?;
    let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
    let mut tags = HashMap::<_, Vec<_>>::new();
    for (key, path) in list(&disk.tags)? {
        if let Some((id, name)) = read(&path)?.zip(read(&disk.names.join(key))?) {
            tags.entry(text(id)).or_default().push(text(name));
        }
    }
    let (pins, mut images) = (list_pins(disk)?, BTreeMap::new());
    for (key, path) in list(&disk.images)? {
        let Some(record) = read(&path)?.and_then(|text| serde_json::from_slice::<Record>(&text).ok()) else { continue };
        let image = images.entry(record.id.clone()).or_insert_with(|| {
            let mut tags = tags.remove(&record.id).unwrap_or_default();
            tags.sort();
            StoredImage { id: record.id, tags, bytes: 0, last_used: SystemTime::UNIX_EPOCH, pods: 0 }
        });
        image.bytes += record.layers.iter().map(|layer| layer_bytes(&disk.layer(layer))).sum::<u64>();
        image.last_used = image.last_used.max(path.metadata()?.modified()?);
        image.pods += pins.get(&key).map_or(0, Vec::len);
    }
    Ok(images.into_values().collect())
}

//! The record of a pod's eviction, which keeps the node's next process from running it again.

use std::path::PathBuf;

use outrigger_contract::{Cause, Error, Result};
use outrigger_fs::{Context, Durability, WriteOptions, blocking, write_atomic};

use crate::protocol::records::{self, PodDir};

fn path(dir: &PodDir) -> PathBuf {
    dir.0.join("eviction.json")
}

/// Synced, so that it also outlives a loss of power.
pub(super) async fn record(dir: &PodDir, cause: &Cause) -> Result<()> {
    let (path, json) = (path(dir), serde_json::to_vec(cause).map_err(std::io::Error::from)?);
    let write = move || write_atomic(&path, &json, WriteOptions::private(Durability::Full)).context(path.display());
    blocking(move || write().map(drop).map_err(Error::from)).await
}

pub(super) async fn recorded(dir: &PodDir) -> Result<Option<Cause>> {
    let path = path(dir);
    blocking(move || Ok(records::read(&path)?)).await
}

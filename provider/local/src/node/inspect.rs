//! What commands read and change in a backend's folder without opening the backend. Everything here blocks.

#![expect(clippy::disallowed_methods, reason = "called through `blocking`")]

use std::io;
use std::path::{Path, PathBuf};

use outrigger_contract::{ContainerReport, ContainerState, Exit, PodRef, Result};
use outrigger_fs::{Context, remove_all_but, unless_missing};
use outrigger_image::Store;

use crate::node::folders::{Folders, SUBORDINATE_IDS, VOLUMES};
use crate::node::host::own_ids;
use crate::node::settings::Settings;
use crate::protocol::records::{self, PodDir};

/// The images of the backend's folder `root`, where a node may be running. Blocks.
pub fn open_images(root: &Path, settings: &Settings) -> Result<Store> {
    Folders::open(root, settings, own_ids(settings))?.open_store(settings)
}

/// The pods in `root`, where a node may be running, each with its containers that have started. Blocks.
pub fn list_pods(root: &Path) -> Result<Vec<(PodRef, Vec<ContainerReport>)>> {
    let (pods, mut found) = (root.join(records::PODS), Vec::new());
    for uid in unless_missing(records::uids(&pods))?.unwrap_or_default() {
        let dir = PodDir(pods.join(uid.as_str()));
        found.push((dir.names(uid), containers(&dir)?));
    }
    Ok(found)
}

fn containers(dir: &PodDir) -> io::Result<Vec<ContainerReport>> {
    let (has_shim, mut reports) = (!dir.open_shims()?.is_empty(), Vec::new());
    for id in dir.attempts()?.chunk_by(|a, b| a.container == b.container).filter_map(<[_]>::last) {
        let state = match dir.attempt(id).exit()? {
            None if has_shim => ContainerState::Running { since: dir.attempt(id).intent()?.at },
            exit => ContainerState::Terminated(Box::new(exit.unwrap_or_else(|| Exit::unknown("its shim has gone")))),
        };
        let mut report = ContainerReport::new(id.container.clone(), state);
        report.attempt = id.number;
        reports.push(report);
    }
    Ok(reports)
}

/// The folders of the persistent volumes that the backend in `root` has made. Blocks.
pub fn list_volumes(root: &Path) -> Result<Vec<PathBuf>> {
    let entries = unless_missing(root.join(VOLUMES).read_dir()).context(root.display())?;
    Ok(entries.into_iter().flatten().map(|entry| entry.map(|entry| entry.path())).collect::<io::Result<_>>()?)
}

/// Deletes all that is in `root` but its volumes, once its pods have been removed. Blocks.
pub fn remove_all_but_volumes(root: &Path) -> Result<()> {
    if let Some(uid) = unless_missing(records::uids(&root.join(records::PODS)))?.unwrap_or_default().first() {
        return Err(io::Error::other(format!("the CNI plugins have not released the address of pod {uid}")).into());
    }
    Ok(remove_all_but(root, VOLUMES, &[records::VERSION_FILE, SUBORDINATE_IDS])?)
}

//! Keeps the text of the machine's `resolv.conf` and hosts file current. They are read when a pod starts, so an idle node
//! does nothing.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use outrigger_contract::NodeFacts;
use tokio::sync::{Mutex, watch};

use super::facts::{HOSTS, RESOLV_CONF};

/// After this a pod starts with the last text that was read.
const READ_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct ResolverFiles {
    /// Empty if pods get none.
    resolv_conf: PathBuf,
    facts: watch::Sender<Arc<NodeFacts>>,
    /// Held until a read has ended, so that a file system that hangs takes one thread at most.
    reading: Arc<Mutex<()>>,
}

impl ResolverFiles {
    /// `resolv_conf` is the flag `--resolv-conf`.
    pub(crate) fn new(resolv_conf: Option<&Path>, facts: watch::Sender<Arc<NodeFacts>>) -> Self {
        Self { resolv_conf: resolv_conf.unwrap_or(Path::new(RESOLV_CONF)).to_owned(), facts, reading: Arc::default() }
    }

    /// Publishes the files' text. One that cannot be read keeps its last text: it may be missing while it is replaced.
    pub(crate) async fn refresh(&self) {
        let (resolv_conf, facts) = (self.resolv_conf.clone(), self.facts.clone());
        let refresh = async {
            let guard = self.reading.clone().lock_owned().await;
            tokio::task::spawn_blocking(move || {
                let _guard = guard;
                publish(&facts, read(&resolv_conf), read(Path::new(HOSTS)));
            })
            .await
        };
        if tokio::time::timeout(READ_TIMEOUT, refresh).await.is_err() {
            let path = self.resolv_conf.display();
            tracing::warn!("{path} and {HOSTS} were not read within {READ_TIMEOUT:?}, so a pod gets their last text");
        }
    }
}

#[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
fn read(path: &Path) -> Option<String> {
    let bytes = outrigger_fs::unless_missing(std::fs::read(path))
        .inspect_err(|error| tracing::warn!("cannot read {}, so a pod gets its last text: {error}", path.display()));
    Some(String::from_utf8_lossy(&bytes.ok()??).into_owned())
}

fn publish(facts: &watch::Sender<Arc<NodeFacts>>, resolv_conf: Option<String>, hosts: Option<String>) {
    facts.send_modify(|facts| {
        if let Some(text) = resolv_conf.filter(|text| *text != facts.resolv_conf) {
            Arc::make_mut(facts).resolv_conf = text;
        }
        if let Some(text) = hosts.filter(|text| *text != facts.hosts) {
            Arc::make_mut(facts).hosts = text;
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn both_files_are_read_again_and_a_missing_one_keeps_its_text() {
        let folder = tempfile::tempdir().unwrap();
        let (path, facts) = (folder.path().join("resolv.conf"), watch::Sender::new(Arc::default()));
        let files = ResolverFiles::new(Some(&path), facts.clone());
        tokio::fs::write(&path, "nameserver ::1\n").await.unwrap();
        files.refresh().await;
        tokio::fs::remove_file(&path).await.unwrap();
        files.refresh().await;
        let hosts = tokio::fs::read_to_string(HOSTS).await.unwrap_or_default();
        assert_eq!([&facts.borrow().resolv_conf, &facts.borrow().hosts], ["nameserver ::1\n", &hosts]);
    }
}

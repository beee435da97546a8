//! TLS material in files that may be replaced while the node runs.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use outrigger_api::{Tls, TlsError};
use tokio::io::AsyncReadExt;
use tracing::{info, warn};

use crate::telemetry::error_chain;

/// Files are polled, which also sees a swapped symlink and works on network filesystems.
const PERIOD: Duration = Duration::from_secs(5);
const MAX_BYTES: usize = 4 << 20;

type Apply<const N: usize> = fn(&Tls, &[Vec<u8>; N]) -> Result<(), TlsError>;

/// `N` files that are only of use together.
pub(super) struct TlsFiles<const N: usize> {
    what: &'static str,
    paths: [PathBuf; N],
    tls: Arc<Tls>,
    apply: Apply<N>,
    in_use: Option<[Vec<u8>; N]>,
}

impl<const N: usize> TlsFiles<N> {
    pub(super) async fn load(
        what: &'static str,
        paths: [PathBuf; N],
        tls: &Arc<Tls>,
        apply: Apply<N>,
    ) -> anyhow::Result<Self> {
        let mut files = Self { what, paths, tls: tls.clone(), apply, in_use: None };
        files.refresh().await?;
        Ok(files)
    }

    /// Applies each change. Content that cannot be used, as when one file of a pair is new, leaves the old in use.
    pub(super) async fn watch(mut self) -> Infallible {
        let mut last_error = None;
        loop {
            tokio::time::sleep(PERIOD).await;
            let outcome = self.refresh().await.map_err(|error| error_chain(&error));
            match &outcome {
                Ok(true) => info!("the {} has been read again", self.what),
                Err(error) if last_error.as_ref() != Some(error) => warn!(error, "the old {} stays in use", self.what),
                _ => {}
            }
            last_error = outcome.err();
        }
    }

    /// Whether anything has changed.
    async fn refresh(&mut self) -> anyhow::Result<bool> {
        let mut contents = [const { Vec::new() }; N];
        for (content, path) in contents.iter_mut().zip(&self.paths) {
            *content = read(path).await.with_context(|| format!("{} {}", self.what, path.display()))?;
        }
        if self.in_use.as_ref() == Some(&contents) {
            return Ok(false);
        }
        let names = || self.paths.each_ref().map(|path| path.to_string_lossy()).join(" and ");
        (self.apply)(&self.tls, &contents).with_context(|| format!("{} {}", self.what, names()))?;
        self.in_use = Some(contents);
        Ok(true)
    }
}

async fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut content = Vec::new();
    tokio::fs::File::open(path).await?.take(MAX_BYTES as u64 + 1).read_to_end(&mut content).await?;
    ensure!(content.len() <= MAX_BYTES, "the file is over {MAX_BYTES} bytes");
    Ok(content)
}

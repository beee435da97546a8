//! What each release took or stored, today's program takes and opens. See `docs/compatibility.md`.
//!
//! With `RELEASE=NAME` the tests that have stored data first record it in `tests/fixtures/releases/NAME`, and with
//! `E2E_BINARY=FILE` all of them run that release's own program in place of today's.

mod chart;
mod flags;
mod image_store;
mod reports;
mod settings;
mod slurm_job;

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::harness::*;

const RELEASES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/releases");

pub(crate) fn tests() -> Vec<Test> {
    let all =
        [chart::tests(), flags::tests(), image_store::tests(), reports::tests(), settings::tests(), slurm_job::tests()];
    all.into_iter().flatten().collect()
}

/// Where to record the fixture `name`, if a release is being recorded. What was there is removed.
pub(crate) fn to_record(name: &str) -> Result<Option<PathBuf>> {
    let Some(release) = env::var_os("RELEASE") else { return Ok(None) };
    let fixture = Path::new(RELEASES).join(release).join(name);
    fs::create_dir_all(fixture.parent().context("no folder")?)?;
    if fixture.is_dir() {
        fs::remove_dir_all(&fixture)?;
    }
    Ok(Some(fixture))
}

/// Runs `check` on the fixture `name` of every release.
pub(crate) async fn for_each_release(name: &str, check: impl AsyncFn(&Path) -> Result<()>) -> Result<()> {
    let releases: Vec<_> = fs::read_dir(RELEASES)?.collect::<Result<_, _>>()?;
    ensure!(!releases.is_empty(), "{RELEASES} is empty");
    for release in releases {
        let fixture = release.path().join(name);
        ensure!(fixture.exists(), "{} is missing", fixture.display());
        check(&fixture).await.with_context(|| format!("release {}", release.file_name().display()))?;
    }
    Ok(())
}

/// Texts that differ from run to run, such as UIDs and paths, each with the word that a fixture has in its place.
pub(crate) struct Placeholders(pub(crate) Vec<(String, String)>);

impl Placeholders {
    /// Those for the node's name and cluster, and the pods' UIDs and namespace.
    pub(crate) fn new(node: &Node, pods: &[Pod]) -> Result<Self> {
        let owner: Value = serde_json::from_slice(&fs::read(node.root.join("owner.json"))?)?;
        let cluster = owner["cluster"].as_str().context("no cluster")?;
        let mut all = vec![(node.name.clone(), "THE-NODE".to_owned()), (cluster.into(), "THE-CLUSTER".into())];
        for pod in pods {
            all.push((pod.uid().to_owned(), format!("UID-OF-{}", pod.name())));
            all.extend(pod["metadata"]["namespace"].as_str().map(|name| (name.into(), "THE-NAMESPACE".into())));
        }
        Ok(Self(all))
    }

    /// Copies the files of `folder` that `keep` accepts into a fixture.
    pub(crate) fn record(&self, folder: &Path, fixture: &Path, keep: impl Fn(&Path) -> bool) -> Result<()> {
        copy(folder, fixture, keep, |text| {
            self.0.iter().fold(text.into(), |text, (real, word)| text.replace(real, word))
        })
    }

    /// Copies a fixture into `folder`.
    pub(crate) fn restore(&self, fixture: &Path, folder: &Path) -> Result<()> {
        let fill = |text: &str| self.0.iter().fold(text.to_owned(), |text, (real, word)| text.replace(word, real));
        copy(fixture, folder, |_| true, fill)
    }
}

/// Copies files and links, with `translate` applied to their paths and texts.
fn copy(from: &Path, to: &Path, keep: impl Fn(&Path) -> bool, translate: impl Fn(&str) -> String) -> Result<()> {
    for file in leftovers::below(from).iter().filter(|path| path.is_symlink() || path.is_file()) {
        let relative = file.strip_prefix(from)?;
        if !keep(relative) {
            continue;
        }
        let copy = to.join(translate(&relative.to_string_lossy()));
        fs::create_dir_all(copy.parent().context("no folder")?)?;
        match fs::read_link(file) {
            Ok(target) => symlink(translate(&target.to_string_lossy()), copy)?,
            Err(_) => match String::from_utf8(fs::read(file)?) {
                Ok(text) => fs::write(copy, translate(&text))?,
                Err(binary) => fs::write(copy, binary.into_bytes())?,
            },
        }
    }
    Ok(())
}

/// Creates a pod that is bound to the node at once. A node removes what it has of a pod that its first list lacks.
pub(crate) async fn start_bound(c: &Case, name: &str, spec: Value) -> Result<Pod> {
    c.start(name, spec.with(json!({"nodeName": c.target.node}))).await
}

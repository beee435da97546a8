//! Deletes the copies of the program in `workDir/bin` that no job and no node needs any more.
//!
//! A job needs the copy that its pod links to. A node needs the one that its relay runs, perhaps on another login host,
//! so each relay regularly touches the file `PROGRAM.used` beside its own.

#![expect(
    clippy::disallowed_methods,
    reason = "`collect_periodically` and the callers of `own_path` run this on a blocking thread"
)]

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use outrigger_contract::{Error, Result};
use outrigger_fs::blocking;

use crate::paths::AtPath;
use crate::protocol::pod_folder::{AGENT, PODS};

const PERIOD: Duration = Duration::from_secs(600);
/// Far longer than a period, than a file server's outage, and than clocks disagree.
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);
const USED_EXTENSION: &str = "used";

/// The relay's own program, as the node named it, if that is still there for jobs to run.
pub(super) fn own_path() -> Result<PathBuf> {
    let path = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    path.metadata().at(&path).map(|_| path)
}

/// Runs until the relay's own program is gone. The node then connects anew, and copies it again.
pub(super) async fn collect_periodically() -> Error {
    loop {
        let own = match blocking(own_path).await {
            Ok(own) => own,
            Err(error) => return error,
        };
        if let Err(error) = blocking(move || collect(&own, SystemTime::now())).await {
            eprintln!("old programs stay: {error}");
        }
        tokio::time::sleep(PERIOD).await;
    }
}

fn collect(own: &Path, now: SystemTime) -> Result<()> {
    let used = own.with_added_extension(USED_EXTENSION);
    fs::File::create(&used).and_then(|file| file.set_modified(now)).at(&used)?;
    let Some(bin) = own.parent().filter(|bin| bin.ends_with("bin")) else { return Ok(()) };
    let mut unused = Vec::new();
    for path in entries(bin)? {
        let ours = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"outrigger-"));
        let program = ours && path.extension().is_none_or(|end| end != USED_EXTENSION);
        if program && !is_recent(&path, now)? && !is_recent(&path.with_added_extension(USED_EXTENSION), now)? {
            unused.push(path);
        }
    }
    if unused.is_empty() {
        return Ok(());
    }
    let linked = linked_programs(&bin.with_file_name(PODS))?;
    for program in unused.iter().filter(|path| path.file_name().is_some_and(|name| !linked.contains(name))) {
        for path in [&program.with_added_extension(USED_EXTENSION), program] {
            fs::remove_file(path).if_present(path)?;
        }
    }
    Ok(())
}

fn is_recent(path: &Path, now: SystemTime) -> Result<bool> {
    let changed = path.metadata().and_then(|meta| meta.modified()).if_present(path)?;
    Ok(changed.is_some_and(|changed| now.duration_since(changed).unwrap_or_default() < KEPT_FOR))
}

/// The names of the programs that any node's pods link to. What cannot be read is an error, never an absence.
fn linked_programs(nodes: &Path) -> Result<HashSet<OsString>> {
    let mut names = HashSet::new();
    for node in entries(nodes)? {
        for link in entries(&node)?.into_iter().map(|pod| pod.join(AGENT)) {
            names.extend(fs::read_link(&link).if_present(&link)?.and_then(|to| to.file_name().map(Into::into)));
        }
    }
    Ok(names)
}

fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    fs::read_dir(folder).and_then(|all| all.map(|entry| Ok(entry?.path())).collect()).at(folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_goes_once_no_pod_links_to_it_and_no_relay_has_run_it_for_a_week() {
        let work = tempfile::tempdir().unwrap();
        let (bin, pod) = (work.path().join("bin"), work.path().join(PODS).join("other@cluster/uid"));
        let program = |name: &str| bin.join(format!("outrigger-0.1.0-{name}"));
        [&bin, &pod, &pod.with_file_name("not-submitted")].iter().for_each(|it| fs::create_dir_all(it).unwrap());
        let all = ["own", "linked", "neighbour", "old", "old.123"].map(program);
        all.iter().chain([&bin.join("notes")]).for_each(|path| fs::write(path, "").unwrap());
        std::os::unix::fs::symlink(program("linked"), pod.join(AGENT)).unwrap();
        let (start, left) = (SystemTime::now(), || all.each_ref().map(|path| path.exists()));

        collect(&program("old"), start).unwrap();
        collect(&program("neighbour"), start + KEPT_FOR / 2).unwrap();
        assert_eq!(left(), [true; 5]);
        collect(&program("own"), start + KEPT_FOR + PERIOD).unwrap();
        assert_eq!(left(), [true, true, true, false, false]);

        fs::remove_dir_all(&pod).unwrap();
        fs::write(&pod, "a folder that cannot be read").unwrap();
        assert!(collect(&program("own"), start + KEPT_FOR * 2).is_err() && program("linked").exists());
        fs::remove_file(&pod).unwrap();
        collect(&program("own"), start + KEPT_FOR * 2).unwrap();
        let mut rest = entries(&bin).unwrap();
        rest.sort();
        assert_eq!(rest, [bin.join("notes"), program("own"), program("own.used")]);
    }
}

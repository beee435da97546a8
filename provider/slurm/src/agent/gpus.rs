//! Finds the variables, device files and driver of a GPU, or of any other GRES, on the compute node.

#![expect(clippy::disallowed_methods, reason = "callers run this on a blocking thread")]

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::runtime::Handle;

use super::commands;
use crate::protocol::job_settings::Gres;

pub(super) const DRIVER_LIBRARIES: &str = "/run/outrigger/lib";
pub(super) const DRIVER_PROGRAMS: &str = "/run/outrigger/bin";
const LDCONFIG_TIMEOUT: Duration = Duration::from_secs(30);

/// A path of the compute node, and where a container sees it.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct BindMount {
    pub(super) source: PathBuf,
    pub(super) target: PathBuf,
    pub(super) read_only: bool,
}

/// What a container gets for one GRES.
pub(super) struct GresDevices {
    pub(super) variables: Vec<(String, String)>,
    pub(super) devices: Vec<PathBuf>,
    pub(super) drivers: Vec<BindMount>,
}

pub(super) fn job_variables<'a>(names: impl IntoIterator<Item = &'a str>) -> Vec<(String, String)> {
    names.into_iter().filter_map(|name| Some((name.to_owned(), std::env::var(name).ok()?))).collect()
}

/// The files that a path stands for, which may end in `*`.
fn expand(pattern: &Path) -> Vec<PathBuf> {
    let Some(prefix) = pattern.to_str().and_then(|pattern| pattern.strip_suffix('*')) else {
        return Vec::from_iter(pattern.exists().then(|| pattern.into()));
    };
    let entries = pattern.parent().and_then(|folder| fs::read_dir(folder).ok()).into_iter().flatten().flatten();
    entries
        .map(|entry| entry.path())
        .filter(|path| path.to_string_lossy().starts_with(prefix) && !path.is_dir())
        .collect()
}

/// From the lines of `ldconfig -p`, such as `libcuda.so.1 (libc6,x86-64) => /lib64/libcuda.so.1`.
fn libraries(cache: &str, prefixes: &[String]) -> BTreeMap<String, PathBuf> {
    let mut found = BTreeMap::new();
    for (name, rest) in cache.lines().filter_map(|line| line.trim().split_once(" (")) {
        if let Some((_, path)) = rest.split_once(" => ").filter(|(kind, _)| kind.contains("64"))
            && prefixes.iter().any(|prefix| name.starts_with(prefix))
        {
            found.entry(name.into()).or_insert(path.into());
        }
    }
    found
}

impl GresDevices {
    pub(super) fn discover(gres: &Gres) -> Self {
        let ldconfig = |program| Handle::current().block_on(commands::output(program, &["-p"], LDCONFIG_TIMEOUT));
        let cache = ["/sbin/ldconfig", "ldconfig"].into_iter().find_map(ldconfig).unwrap_or_default();
        let path = std::env::var_os("PATH").unwrap_or_default();
        let programs = gres.programs.iter().filter_map(|name| {
            let source = std::env::split_paths(&path).map(|folder| folder.join(name)).find(|it| it.is_file())?;
            Some((Path::new(DRIVER_PROGRAMS).join(name), source))
        });
        let libraries = libraries(&cache, &gres.libraries).into_iter();
        let drivers = libraries.map(|(name, source)| (Path::new(DRIVER_LIBRARIES).join(name), source)).chain(programs);
        let bind =
            |(target, source)| Some(BindMount { source: fs::canonicalize(source).ok()?, target, read_only: true });
        Self {
            variables: job_variables(gres.variables.iter().map(String::as_str)),
            devices: gres.devices.iter().flat_map(|pattern| expand(pattern)).collect(),
            drivers: drivers.filter_map(bind).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_driver_library_is_the_first_of_its_name_that_has_64_bits() {
        let cache = "4 libs found in cache `/etc/ld.so.cache'\n\tlibcuda.so.1 (libc6) => /lib32/libcuda.so.1\n\
            \tlibcuda.so.1 (libc6,x86-64) => /lib/libcuda.so.1\n\tlibcuda.so.1 (libc6,x86-64) => /old/libcuda.so.1\n\
            \tlibcudart.so.12 (libc6,x86-64) => /lib/libcudart.so.12\n";
        assert_eq!(
            libraries(cache, &["libcuda.so".into()]),
            [("libcuda.so.1".into(), "/lib/libcuda.so.1".into())].into()
        );
    }
}

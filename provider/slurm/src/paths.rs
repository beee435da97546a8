//! Puts paths into error messages and shell scripts.

use std::path::Path;

use outrigger_contract::{Error, Result};
use outrigger_fs::unless_missing;

pub(crate) trait AtPath<T>: Sized {
    /// Names the path in the error.
    fn at(self, path: &Path) -> Result<T>;

    /// The same, except that a missing file is `None`.
    fn if_present(self, path: &Path) -> Result<Option<T>>;
}

impl<T> AtPath<T> for std::io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|error| Error::retry(format!("{}: {error}", path.display())).with_source(error))
    }

    fn if_present(self, path: &Path) -> Result<Option<T>> {
        unless_missing(self).at(path)
    }
}

/// Quotes `path` as one word of a POSIX shell. Use it for the operator's values only: a pod's text never reaches a shell.
pub(crate) fn quoted(path: &Path) -> String {
    format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"))
}

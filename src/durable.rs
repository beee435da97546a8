//! Files that a crash leaves whole.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

/// Replaces the file at `path`, readable by its owner alone. After a crash it has the old content or the new.
pub(crate) fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(content)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(folder)?.sync_all()
}

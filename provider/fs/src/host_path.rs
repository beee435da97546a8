//! The check that a kubelet makes of a `hostPath` volume.

use std::fs::{self, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, OpenOptionsExt};
use std::path::Path;

use crate::Context;

/// Checks a `hostPath` against its `type`, and creates it where that says so.
pub fn prepare_host_path(path: &Path, kind: &str) -> io::Result<()> {
    if !path.exists() {
        match kind {
            // With no type, a container runtime makes what is missing.
            "" | "DirectoryOrCreate" => fs::DirBuilder::new().recursive(true).mode(0o755).create(path),
            "FileOrCreate" => OpenOptions::new().append(true).create(true).mode(0o644).open(path).map(drop),
            _ => Ok(()),
        }
        .context(path.display())?;
    }
    let (noun, fits): (_, fn(&fs::FileType) -> bool) = match kind {
        "" => return Ok(()),
        "Directory" | "DirectoryOrCreate" => ("directory", fs::FileType::is_dir),
        "File" | "FileOrCreate" => ("file", fs::FileType::is_file),
        "Socket" => ("socket file", FileTypeExt::is_socket),
        "CharDevice" => ("character device", FileTypeExt::is_char_device),
        "BlockDevice" => ("block device", FileTypeExt::is_block_device),
        _ => return Err(io::Error::other(format!("{kind:?} is not a hostPath type"))),
    };
    if fs::metadata(path).is_ok_and(|meta| fits(&meta.file_type())) {
        return Ok(());
    }
    Err(io::Error::other(format!("hostPath type check failed: {} is not a {noun}", path.display())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_path_is_checked_or_made_by_its_type() {
        let top = tempfile::tempdir().unwrap();
        let (folder, file) = (top.path().join("a/b"), top.path().join("a/f"));
        assert!(prepare_host_path(&folder, "Directory").unwrap_err().to_string().ends_with("a/b is not a directory"));
        assert!(prepare_host_path(&file, "FileOrCreate").is_err(), "its parent is not made");
        prepare_host_path(&folder, "DirectoryOrCreate").unwrap();
        prepare_host_path(&file, "FileOrCreate").unwrap();
        assert!(prepare_host_path(&file, "DirectoryOrCreate").is_err() && prepare_host_path(&folder, "File").is_err());
        prepare_host_path(Path::new("/dev/null"), "CharDevice").unwrap();
    }
}

//! Reads the table of contents of a SIF file. Every call blocks.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};

const DESCRIPTOR_BYTES: u64 = 585;
/// Apptainer writes 48.
const MAX_DESCRIPTORS: u64 = 4096;
const PARTITION: [u8; 5] = [0x04, 0x40, 0, 0, 1];
/// A squashfs that is neither encrypted, nor an overlay, nor data.
const PRIMARY_SQUASHFS: [u8; 8] = [1, 0, 0, 0, 2, 0, 0, 0];

fn read<const N: usize>(file: &File, offset: u64) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact_at(&mut bytes, offset).context("the SIF file is cut short").map(|()| bytes)
}

pub(super) fn is_sif(file: &File) -> bool {
    read(file, 32).is_ok_and(|magic| magic == *b"SIF_MAGIC")
}

/// Where the squashfs of its root file system begins.
pub(super) fn root_offset(file: &File) -> Result<u64> {
    ensure!(is_sif(file), "it is no SIF file: make one with `apptainer build`");
    let number = |offset| read(file, offset).map(u64::from_le_bytes);
    let (count, table) = (number(88)?, number(96)?);
    for index in 0..count.min(MAX_DESCRIPTORS) {
        let field = |offset| table.saturating_add(index * DESCRIPTOR_BYTES + offset);
        if read(file, field(0))? == PARTITION && read(file, field(201))? == PRIMARY_SQUASHFS {
            let offset = number(field(17))?;
            ensure!(read(file, offset)? == *b"hsqs", "the SIF file's root partition is damaged");
            return Ok(offset);
        }
    }
    bail!("the SIF file has no plain squashfs partition: build it without encryption, and not as an OCI-SIF")
}

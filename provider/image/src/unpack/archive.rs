//! Reads a tar archive as Go's `archive/tar` does, since that decides which images work elsewhere.
//!
//! The `tar` crate cuts a PAX value at a newline, knows no PAX sparse file and insists on the last padding.

mod pax;
mod sparse;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, Read};
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use rustix::fs::Timespec;
use tar::EntryType;

use super::MAX_LAYER_BYTES;
use super::attributes::Attributes;
use pax::Records;

const BLOCK_BYTES: usize = 512;
/// Of one entry's long names, extended attributes and map of holes, which are held in memory.
const MAX_HEADER_BYTES: u64 = 2 << 20;

type Block = [u8; BLOCK_BYTES];

const NAME: Range<usize> = 0..100;
const MODE: Range<usize> = 100..108;
const UID: Range<usize> = 108..116;
const GID: Range<usize> = 116..124;
const SIZE: Range<usize> = 124..136;
const MODIFIED: Range<usize> = 136..148;
const CHECKSUM: Range<usize> = 148..156;
const KIND: usize = 156;
const LINK: Range<usize> = 157..257;
const MAGIC: Range<usize> = 257..263;
const PREFIX: Range<usize> = 345..500;
const STAR_PREFIX: Range<usize> = 345..476;

pub(super) struct Entry {
    pub(super) kind: EntryType,
    pub(super) path: PathBuf,
    pub(super) link: PathBuf,
    pub(super) attributes: Attributes,
    /// Holes included.
    pub(super) size: u64,
    /// The parts of the file that the archive holds, in order.
    extents: Vec<Range<u64>>,
}

impl Entry {
    pub(super) fn stored_bytes(&self) -> u64 {
        self.extents.iter().map(|extent| extent.end - extent.start).sum()
    }
}

pub(super) struct Archive<R> {
    input: R,
    /// Of the current entry's content.
    unread: u64,
    padding: u64,
    /// Of the current entry's headers.
    header_bytes: u64,
}

impl<R: BufRead> Archive<R> {
    pub(super) fn new(input: R) -> Self {
        Self { input, unread: 0, padding: 0, header_bytes: 0 }
    }

    pub(super) fn next_entry(&mut self) -> Result<Option<Entry>> {
        let (mut records, mut long_name, mut long_link) = (Records::default(), None, None);
        self.header_bytes = 0;
        while let Some(block) = self.next_header()? {
            match EntryType::new(block[KIND]) {
                EntryType::XHeader => records = Records::parse(&self.extension(&block)?)?,
                EntryType::XGlobalHeader => drop(self.extension(&block)?),
                EntryType::GNULongName => long_name = Some(self.extension(&block)?),
                EntryType::GNULongLink => long_link = Some(self.extension(&block)?),
                _ => return self.entry(&block, &records, long_name.as_deref(), long_link.as_deref()).map(Some),
            }
        }
        Ok(None)
    }

    /// Writes the current entry's content straight from the input's buffers, and tells `written` of each piece.
    pub(super) fn write_to(&mut self, entry: &Entry, file: &File, mut written: impl FnMut(u64)) -> Result<()> {
        for Range { start: mut offset, end } in entry.extents.iter().cloned() {
            while offset < end {
                let buffer = self.input.fill_buf()?;
                ensure!(!buffer.is_empty(), "the archive ends within it");
                let count = (end - offset).min(buffer.len() as u64);
                file.write_all_at(&buffer[..count as usize], offset)?;
                self.input.consume(count as usize);
                (offset, self.unread) = (offset + count, self.unread - count);
                written(offset);
            }
        }
        if entry.stored_bytes() < entry.size {
            file.set_len(entry.size)?;
        }
        Ok(())
    }

    /// An archive may end anywhere after an entry's content.
    fn next_header(&mut self) -> Result<Option<Block>> {
        ensure!(self.skip(self.unread)?, "the archive ends within an entry");
        if !self.skip(self.padding)? || self.input.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let block = self.header_block()?;
        if block == [0; BLOCK_BYTES] {
            return Ok(None);
        }
        let bytes = || block[..CHECKSUM.start].iter().chain(b"        ").chain(&block[CHECKSUM.end..]);
        let unsigned = || bytes().map(|byte| i64::from(*byte)).sum::<i64>();
        // Sun's tar added signed bytes.
        let signed = || bytes().map(|byte| i64::from(byte.cast_signed())).sum::<i64>();
        let is_intact = number(&block[CHECKSUM]).is_ok_and(|sum| sum == unsigned() || sum == signed());
        ensure!(is_intact, "a header's checksum is wrong");
        Ok(Some(block))
    }

    fn entry(&mut self, block: &Block, pax: &Records, name: Option<&[u8]>, link: Option<&[u8]>) -> Result<Entry> {
        let field = |key, range: Range<usize>| pax.number(key)?.map_or_else(|| number(&block[range]), Ok);
        let id = |id| u32::try_from(id).ok().filter(|id| *id != u32::MAX).context("an owner is out of range");
        let seconds = || anyhow::Ok(Timespec { tv_sec: number(&block[MODIFIED])?, tv_nsec: 0 });
        let attributes = Attributes {
            uid: id(field("uid", UID)?)?,
            gid: id(field("gid", GID)?)?,
            mode: (number(&block[MODE])? & 0o7777) as u32,
            modified: pax.time("mtime")?.map_or_else(seconds, Ok)?,
            extended: pax.extended_attributes(),
        };
        let name = pax.get("GNU.sparse.name").or(name.map(text).filter(|name| !name.is_empty())).or(pax.get("path"));
        let name = name.map_or_else(|| short_name(block), <[u8]>::to_vec);
        let link = link.map(text).filter(|link| !link.is_empty()).or(pax.get("linkpath"));
        let link = link.unwrap_or(text(&block[LINK])).to_vec();
        let kind = match EntryType::new(block[KIND]) {
            // Archives from before POSIX mark a folder by its name alone.
            EntryType::Regular if name.ends_with(b"/") => EntryType::Directory,
            kind => kind,
        };
        // Links, devices and folders have no content, whatever size they give.
        let is_bare = matches!(block[KIND], b'1'..=b'6') || block[KIND] == 0 && kind.is_dir();
        self.begin_content(if is_bare { 0 } else { field("size", SIZE)? })?;
        let (size, extents) = self.extents(block, pax)?;
        let [path, link] = [name, link].map(|bytes| OsString::from_vec(bytes).into());
        Ok(Entry { kind, path, link, attributes, size, extents })
    }

    fn begin_content(&mut self, size: i64) -> Result<()> {
        self.unread = file_size(size)?;
        self.padding = self.unread.next_multiple_of(BLOCK_BYTES as u64) - self.unread;
        Ok(())
    }

    /// The content of an entry that describes the next one.
    fn extension(&mut self, block: &Block) -> Result<Vec<u8>> {
        self.begin_content(number(&block[SIZE])?)?;
        self.count_header(self.unread)?;
        let mut content = vec![0; std::mem::take(&mut self.unread) as usize];
        self.read_header(&mut content)?;
        Ok(content)
    }

    fn header_block(&mut self) -> Result<Block> {
        self.count_header(BLOCK_BYTES as u64)?;
        let mut block = [0; BLOCK_BYTES];
        self.read_header(&mut block)?;
        Ok(block)
    }

    fn read_header(&mut self, buffer: &mut [u8]) -> Result<()> {
        match Read::read_exact(&mut self.input, buffer) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(error).context("a header is cut short"),
            read => Ok(read?),
        }
    }

    fn count_header(&mut self, bytes: u64) -> Result<()> {
        self.header_bytes += bytes;
        ensure!(self.header_bytes <= MAX_HEADER_BYTES, "a header is longer than {} MiB", MAX_HEADER_BYTES >> 20);
        Ok(())
    }

    /// Returns whether there were that many.
    fn skip(&mut self, mut bytes: u64) -> io::Result<bool> {
        while bytes > 0 {
            let count = bytes.min(self.input.fill_buf()?.len() as u64);
            if count == 0 {
                break;
            }
            self.input.consume(count as usize);
            bytes -= count;
        }
        Ok(bytes == 0)
    }
}

fn file_size(size: i64) -> Result<u64> {
    let size = u64::try_from(size).ok().context("a size is negative")?;
    ensure!(size <= MAX_LAYER_BYTES, "it holds more than {} GiB", MAX_LAYER_BYTES >> 30);
    Ok(size)
}

fn short_name(block: &Block) -> Vec<u8> {
    let prefix = match &block[MAGIC] {
        b"ustar\0" if block.ends_with(b"tar\0") => text(&block[STAR_PREFIX]),
        b"ustar\0" => text(&block[PREFIX]),
        _ => b"",
    };
    if prefix.is_empty() { text(&block[NAME]).to_vec() } else { [prefix, b"/", text(&block[NAME])].concat() }
}

/// Up to the first NUL.
fn text(field: &[u8]) -> &[u8] {
    field.split(|byte| *byte == 0).next().unwrap_or_default()
}

/// Octal digits, none at all for 0, or GNU's big-endian two's complement behind a set top bit.
fn number(field: &[u8]) -> Result<i64> {
    let parsed = match field {
        [first @ 0x80..=0xff, rest @ ..] => {
            let top = i64::from((first << 1).cast_signed() >> 1);
            rest.iter().try_fold(top, |value, byte| value.checked_mul(256)?.checked_add(i64::from(*byte)))
        }
        _ => {
            let start = field.iter().position(|byte| !matches!(byte, 0 | b' ')).unwrap_or(field.len());
            let digit = |byte: &u8| char::from(*byte).to_digit(8).map(i64::from);
            text(&field[start..]).trim_ascii_end().iter().try_fold(0, |value, byte| Some(value * 8 + digit(byte)?))
        }
    };
    parsed.context("a header holds a malformed number")
}

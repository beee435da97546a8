//! Where a file with holes has its data, in GNU tar's four formats.

use std::io::BufRead;
use std::ops::Range;

use anyhow::{Context, Result, ensure};

use super::pax::{Records, decimal};
use super::{Archive, BLOCK_BYTES, Block, KIND, file_size, number};

/// In the oldest format, the map and the byte after it, which tells whether another block continues it.
const MAP: Range<usize> = 386..483;
const CONTINUED_MAP: Range<usize> = 0..505;
const REAL_SIZE: Range<usize> = 483..495;
const NUMBER_BYTES: usize = 12;
const MALFORMED: &str = "the map of a sparse file is malformed";

impl<R: BufRead> Archive<R> {
    /// The size of the entry's file, and the parts of it that follow in the archive.
    pub(super) fn extents(&mut self, block: &Block, pax: &Records) -> Result<(u64, Vec<Range<u64>>)> {
        let whole = self.unread.cast_signed();
        let pax_size = pax.number("GNU.sparse.size")?.or(pax.number("GNU.sparse.realsize")?).unwrap_or(whole);
        // Offsets and lengths take turns.
        let (size, map) = if block[KIND] == b'S' {
            (number(&block[REAL_SIZE])?, self.map_in_headers(block)?)
        } else if pax.get("GNU.sparse.major") == Some(b"1") {
            (pax_size, self.map_in_content()?)
        } else if pax.get("GNU.sparse.numblocks").is_some() {
            (pax_size, map_in_records(pax).context(MALFORMED)?)
        } else {
            (whole, vec![0, whole])
        };
        let (size, mut extents, mut end, mut stored) = (file_size(size)?, Vec::new(), 0, 0);
        let (pairs, rest) = map.as_chunks();
        for [offset, length] in pairs {
            let (offset, length) = (file_size(*offset)?, file_size(*length)?);
            ensure!(offset >= end && offset + length <= size, MALFORMED);
            (end, stored) = (offset + length, stored + length);
            extents.push(offset..end);
        }
        ensure!(rest.is_empty() && stored == self.unread, MALFORMED);
        Ok((size, extents))
    }

    fn map_in_headers(&mut self, first: &Block) -> Result<Vec<i64>> {
        let (mut map, mut block, mut place) = (Vec::new(), *first, MAP);
        loop {
            let pairs = block[place.clone()].chunks_exact(2 * NUMBER_BYTES).take_while(|pair| pair[0] != 0);
            for field in pairs.flat_map(|pair| pair.chunks(NUMBER_BYTES)) {
                map.push(number(field)?);
            }
            if block[place.end - 1] == 0 {
                return Ok(map);
            }
            (block, place) = (self.header_block()?, CONTINUED_MAP);
        }
    }

    /// Format 1.0: whole blocks with a number to a line, the first of which counts the extents.
    fn map_in_content(&mut self) -> Result<Vec<i64>> {
        let (mut numbers, mut line) = (Vec::<i64>::new(), Vec::new());
        loop {
            self.unread = self.unread.checked_sub(BLOCK_BYTES as u64).context(MALFORMED)?;
            for byte in self.header_block()? {
                if byte != b'\n' {
                    line.push(byte);
                    continue;
                }
                numbers.push(decimal(&std::mem::take(&mut line)).context(MALFORMED)?);
                if numbers[0].checked_mul(2) == Some(numbers.len() as i64 - 1) {
                    return Ok(numbers.split_off(1));
                }
            }
        }
    }
}

/// Format 0.1 has one record with commas, and 0.0 a record for each number.
fn map_in_records(pax: &Records) -> Option<Vec<i64>> {
    if let Some(list) = pax.get("GNU.sparse.map") {
        return list.split(|byte| *byte == b',').map(decimal).collect();
    }
    let numbers = pax.all().filter(|(key, _)| matches!(*key, b"GNU.sparse.offset" | b"GNU.sparse.numbytes"));
    numbers.map(|(_, value)| decimal(value)).collect()
}

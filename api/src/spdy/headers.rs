//! Header blocks and their compression.

use bytes::Buf;
use flate2::{Decompress, FlushDecompress};

use super::{Error, MAX_HEADER_BYTES, dictionary};

/// The names and values that a stream is opened with.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Headers(pub(super) Vec<(String, String)>);

impl Headers {
    pub(super) fn parse(mut block: &[u8]) -> Result<Self, Error> {
        let count = block.try_get_u32().map_err(|_| Error::Truncated)?;
        let mut pairs = Vec::new();
        for _ in 0..count {
            pairs.push((take_text(&mut block)?, take_text(&mut block)?));
        }
        Ok(Self(pairs))
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.as_str())
    }
}

fn take_text(block: &mut &[u8]) -> Result<String, Error> {
    let length = block.try_get_u32().map_err(|_| Error::Truncated)?;
    let text = block.split_off(..length as usize).ok_or(Error::Truncated)?;
    Ok(String::from_utf8_lossy(text).into_owned())
}

/// The one zlib stream that carries all of a client's header blocks.
pub(super) struct Inflater(Decompress);

impl Default for Inflater {
    fn default() -> Self {
        Self(Decompress::new(true))
    }
}

impl Inflater {
    pub(super) fn inflate(&mut self, mut input: &[u8]) -> Result<Vec<u8>, Error> {
        // The buffer never grows, and the spare byte tells a full block from one that is too large.
        let mut block = vec![0; MAX_HEADER_BYTES + 1];
        let mut filled = 0;
        while !input.is_empty() {
            let (read_before, written_before) = (self.0.total_in(), self.0.total_out());
            let outcome = self.0.decompress(input, &mut block[filled..], FlushDecompress::Sync);
            let read = (self.0.total_in() - read_before) as usize;
            input = input.get(read..).ok_or(Error::Compression)?;
            filled += (self.0.total_out() - written_before) as usize;
            match outcome {
                _ if filled > MAX_HEADER_BYTES => return Err(Error::HeadersTooLarge),
                Ok(_) if read > 0 => {}
                Err(error) if error.needs_dictionary() == Some(dictionary::CHECKSUM) => {
                    self.0.set_dictionary(&dictionary::bytes()).map_err(|_| Error::Compression)?;
                }
                _ => return Err(Error::Compression),
            }
        }
        block.truncate(filled);
        Ok(block)
    }
}

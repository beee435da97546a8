//! Decompresses a layer on one thread and hashes it on another, while the caller writes its files.

use std::io::{self, BufRead, BufReader, Read};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, Scope};

use anyhow::{Result, anyhow, ensure};
use sha2::{Digest as _, Sha256};
use tokio_util::sync::CancellationToken;

use super::MAX_LAYER_BYTES;
use crate::digest::Digest;

const BUFFER_BYTES: usize = 256 << 10;
/// They go round from stage to stage, which bounds the memory. Small files are slow to write and large ones to
/// decompress, so there must be enough to even that out.
const BUFFERS: usize = 16;

type Filled = io::Result<Vec<u8>>;

/// Gives `read` the content of a plain, gzip or zstd `blob`. Returns its result, and the digest of all the content.
pub(super) fn read_decompressed<T>(
    blob: impl Read + Send,
    cancel: &CancellationToken,
    read: impl FnOnce(&mut Decompressed<'_>) -> Result<T>,
) -> Result<(T, Digest)> {
    thread::scope(|scope| {
        let ((recycle, empty), (to_hasher, filled), (to_reader, hashed)) = (channel(), channel(), channel());
        let decompressor = spawn(scope, "decompress", move || {
            if let Err(error) = decompress(blob, &empty, &to_hasher) {
                let _ = to_hasher.send(Err(error));
            }
        })?;
        let hasher = spawn(scope, "digest", move || hash(&filled, &to_reader))?;
        let mut content = Decompressed { hashed, recycle, buffer: Vec::new(), position: 0, total: 0, cancel };
        let outcome = read(&mut content).and_then(|outcome| content.drain().map(|()| outcome));
        // Ends the other stages, if they are not done.
        drop(content);
        let (decompressed, digest) = (decompressor.join(), hasher.join());
        let digest = decompressed.and(digest).map_err(|_| anyhow!("its decompression has panicked"))?;
        Ok((outcome?, digest))
    })
}

fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    name: &str,
    work: impl FnOnce() -> T + Send + 'scope,
) -> io::Result<thread::ScopedJoinHandle<'scope, T>> {
    thread::Builder::new().name(name.into()).spawn_scoped(scope, work)
}

fn decompress(mut blob: impl Read, empty: &Receiver<Vec<u8>>, filled: &Sender<Filled>) -> io::Result<()> {
    let mut magic = Vec::new();
    blob.by_ref().take(4).read_to_end(&mut magic)?;
    let blob = BufReader::with_capacity(BUFFER_BYTES, magic.as_slice().chain(blob));
    let mut plain: Box<dyn Read + '_> = match magic[..] {
        [0x1f, 0x8b, 8, _] => Box::new(flate2::bufread::MultiGzDecoder::new(blob)),
        // The second is a skippable frame, which may come first.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => Box::new(zstd::Decoder::with_buffer(blob)?),
        _ => Box::new(blob),
    };
    for mut buffer in (0..BUFFERS).map(|_| vec![0; BUFFER_BYTES]).chain(empty) {
        let mut length = 0;
        while length < buffer.len() {
            match plain.read(&mut buffer[length..])? {
                0 => break,
                count => length += count,
            }
        }
        buffer.truncate(length);
        if length == 0 || filled.send(Ok(buffer)).is_err() || length < BUFFER_BYTES {
            break;
        }
    }
    Ok(())
}

fn hash(filled: &Receiver<Filled>, hashed: &Sender<Filled>) -> Digest {
    let mut hasher = Sha256::new();
    for buffer in filled {
        buffer.iter().for_each(|buffer| hasher.update(buffer));
        if hashed.send(buffer).is_err() {
            break;
        }
    }
    Digest::finish(hasher)
}

pub(super) struct Decompressed<'a> {
    hashed: Receiver<Filled>,
    recycle: Sender<Vec<u8>>,
    buffer: Vec<u8>,
    position: usize,
    total: u64,
    cancel: &'a CancellationToken,
}

impl Decompressed<'_> {
    /// What follows the archive's end counts towards its digest.
    fn drain(&mut self) -> Result<()> {
        while let count @ 1.. = self.fill_buf()?.len() {
            self.consume(count);
            ensure!(self.total <= MAX_LAYER_BYTES, "it holds more than {} GiB", MAX_LAYER_BYTES >> 30);
        }
        Ok(())
    }
}

impl BufRead for Decompressed<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.position == self.buffer.len() {
            if self.cancel.is_cancelled() {
                return Err(io::Error::other("cancelled"));
            }
            let next = self.hashed.recv().unwrap_or(Ok(Vec::new()))?;
            (self.position, self.total) = (0, self.total + next.len() as u64);
            let used = std::mem::replace(&mut self.buffer, next);
            if !used.is_empty() {
                let _ = self.recycle.send(used);
            }
        }
        Ok(&self.buffer[self.position..])
    }

    fn consume(&mut self, count: usize) {
        self.position += count;
    }
}

impl Read for Decompressed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

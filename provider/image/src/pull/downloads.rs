//! Downloads an image's layers for a reader that takes them one by one.
//!
//! Bytes pass through memory, and downloads wait while the reader is behind. Only while the reader waits for the
//! network do the later layers run ahead, into temporary files. So a fast network costs no extra write, and a slow one is
//! never idle.

use std::fs::File;
use std::io::{self, Cursor, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use outrigger_fs::blocking;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};
use tokio_util::task::AbortOnDropHandle;

use crate::disk::Workspace;
use crate::manifest::Descriptor;
use crate::registry::Session;

/// Of one pull, as containerd has it.
const PARALLEL_DOWNLOADS: usize = 3;
const PIECE_BYTES: usize = 256 << 10;
/// How many pieces may be in memory for the layer that is being read, and as many for all later ones together.
const PIECES: usize = 8;
/// A server hangs up on a client that takes nothing for a minute or so.
const MAX_PAUSE: Duration = Duration::from_secs(2);

enum Piece {
    Memory(Vec<u8>, OwnedSemaphorePermit),
    File {
        file: Arc<File>,
        offset: u64,
        length: usize,
    },
    /// The layer is complete, and has the right digest.
    End,
}

/// What the downloads of one pull share.
struct Shared {
    session: Arc<Session>,
    workspace: Arc<Workspace>,
    room_ahead: Arc<Semaphore>,
    reader_waits: watch::Sender<bool>,
}

/// Returns a download for each layer, and the task that feeds them until it is dropped.
pub(super) fn start(
    session: &Arc<Session>,
    layers: Vec<Descriptor>,
    workspace: &Arc<Workspace>,
) -> (Vec<Download>, AbortOnDropHandle<()>) {
    let (session, workspace, room_ahead) = (session.clone(), workspace.clone(), Arc::new(Semaphore::new(PIECES)));
    let shared = Arc::new(Shared { session, workspace, room_ahead, reader_waits: watch::Sender::new(false) });
    let (mut downloads, mut transfers) = (Vec::new(), Vec::new());
    for layer in layers {
        let ((sender, pieces), (fail, failure)) = (mpsc::unbounded_channel(), oneshot::channel());
        let (room, reader_waits) = (Arc::new(Semaphore::new(0)), shared.reader_waits.clone());
        let mut writer = Writer { shared: shared.clone(), room: room.clone(), sender, file: None, file_bytes: 0 };
        let blob = Blob { pieces, reader_waits, first: None, current: Cursor::default(), has_ended: false };
        downloads.push(Download { blob, room, failure });
        transfers.push(async move {
            // Sent before the writer is dropped, which is how the reader learns of it.
            if let Err(error) = writer.transfer(&layer).await {
                let _ = fail.send(error);
            }
        });
    }
    let task = tokio::spawn(futures::stream::iter(transfers).buffer_unordered(PARALLEL_DOWNLOADS).collect());
    (downloads, AbortOnDropHandle::new(task))
}

struct Writer {
    shared: Arc<Shared>,
    /// Has none until the layer's turn has come.
    room: Arc<Semaphore>,
    sender: mpsc::UnboundedSender<Piece>,
    file: Option<Arc<File>>,
    file_bytes: u64,
}

impl Writer {
    async fn transfer(&mut self, layer: &Descriptor) -> Result<()> {
        let session = self.shared.session.clone();
        let (mut transfer, mut piece) = (session.transfer(layer).await?, Vec::new());
        while let Some(chunk) = transfer.next_chunk().await? {
            if piece.len() + chunk.len() > PIECE_BYTES && !piece.is_empty() {
                self.send(std::mem::take(&mut piece)).await?;
            }
            piece.reserve(PIECE_BYTES.min(layer.size as usize).saturating_sub(piece.len()));
            piece.extend_from_slice(&chunk);
        }
        self.send(piece).await?;
        Ok(self.sender.send(Piece::End)?)
    }

    async fn send(&mut self, bytes: Vec<u8>) -> Result<()> {
        let mut reader_waits = self.shared.reader_waits.subscribe();
        let permit = tokio::select! {
            biased;
            permit = self.room.clone().acquire_owned() => Some(permit?),
            permit = self.shared.room_ahead.clone().acquire_owned() => Some(permit?),
            _ = reader_waits.wait_for(|waits| *waits) => None,
            () = tokio::time::sleep(MAX_PAUSE) => None,
        };
        let piece = match permit {
            Some(permit) => Piece::Memory(bytes, permit),
            None => self.save(bytes).await?,
        };
        Ok(self.sender.send(piece)?)
    }

    async fn save(&mut self, bytes: Vec<u8>) -> io::Result<Piece> {
        let (file, workspace) = (self.file.clone(), self.shared.workspace.clone());
        let (offset, length) = (self.file_bytes, bytes.len());
        let file = blocking(move || {
            let file = file.map_or_else(|| tempfile::tempfile_in(workspace.path()).map(Arc::new), Ok)?;
            file.write_all_at(&bytes, offset).map(|()| file)
        });
        let file = self.file.insert(file.await?).clone();
        self.file_bytes += length as u64;
        Ok(Piece::File { file, offset, length })
    }
}

pub(super) struct Download {
    blob: Blob,
    room: Arc<Semaphore>,
    failure: oneshot::Receiver<anyhow::Error>,
}

impl Download {
    /// Runs `read` on a thread once the first bytes are there. A failed download's own error comes first.
    pub(super) async fn read<T: Send + 'static>(
        self,
        read: impl FnOnce(Blob) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let Self { mut blob, room, mut failure } = self;
        room.add_permits(PIECES);
        blob.reader_waits.send_replace(blob.pieces.is_empty());
        blob.first = blob.pieces.recv().await;
        blob.reader_waits.send_replace(false);
        // A thread is taken only if there is something to read.
        let outcome =
            if blob.first.is_some() { on_own_thread(move || read(blob)).await } else { Err(broken_off().into()) };
        outcome.map_err(|error| match failure.try_recv() {
            Ok(cause) if !cause.is::<mpsc::error::SendError<Piece>>() => cause,
            _ => error,
        })
    }
}

/// Not one of the runtime's blocking threads: they may be few, and the download that it waits for needs them.
async fn on_own_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (sender, outcome) = oneshot::channel();
    std::thread::Builder::new().name("unpack".into()).spawn(move || drop(sender.send(work())))?;
    outcome.await.context("its unpacking has panicked")?
}

/// A layer as it arrives. It ends without an error only if its digest is right. Reading blocks.
pub(super) struct Blob {
    pieces: mpsc::UnboundedReceiver<Piece>,
    reader_waits: watch::Sender<bool>,
    first: Option<Piece>,
    current: Cursor<Vec<u8>>,
    has_ended: bool,
}

impl Blob {
    fn next_piece(&mut self) -> Option<Piece> {
        self.first.take().or_else(|| self.pieces.try_recv().ok()).or_else(|| {
            self.reader_waits.send_replace(true);
            let piece = self.pieces.blocking_recv();
            self.reader_waits.send_replace(false);
            piece
        })
    }
}

impl Read for Blob {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.current.read(buffer)?;
            if count > 0 || buffer.is_empty() || self.has_ended {
                return Ok(count);
            }
            match self.next_piece().ok_or_else(broken_off)? {
                Piece::Memory(bytes, _permit) => self.current = Cursor::new(bytes),
                Piece::File { file, offset, length } => {
                    self.current = Cursor::new(vec![0; length]);
                    file.read_exact_at(self.current.get_mut(), offset)?;
                }
                Piece::End => self.has_ended = true,
            }
        }
    }
}

fn broken_off() -> io::Error {
    io::Error::other("its download has broken off")
}

//! A container that has been started: its end, its log, and those who attach to it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, StreamExt};
use outrigger_contract::{
    Error, Exit, LogBatches, LogRecord, Process, Reader, Resizer, Result, Streams, Timestamp, Writer,
};
use outrigger_fs::blocking;
use parking_lot::Mutex;
use rustix::process::Pid;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{OnceCell, broadcast, mpsc};
use tokio_util::io::StreamReader;

use super::invocation::Invocation;
use super::namespaces::Entry;

const READ_BYTES: usize = 16 << 10;
const QUEUED_BATCHES: usize = 16;
/// How many reads an attached caller may fall behind before it misses some.
const ATTACH_BACKLOG: usize = 256;
/// How long output may go on after the main process has ended.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);
const MESSAGE_BYTES: u64 = 4096;
/// How long a command waits for Apptainer to set the container up, and how often it looks.
const SETUP_TIMEOUT: Duration = Duration::from_secs(60);
const SETUP_POLL: Duration = Duration::from_millis(100);

pub(super) struct Container {
    pub(super) invocation: Invocation,
    pub(super) pid: Pid,
    pub(super) started: Timestamp,
    pub(super) stop_signal: rustix::process::Signal,
    pub(super) exit: Shared<BoxFuture<'static, Exit>>,
    log: Mutex<Option<mpsc::Receiver<Vec<LogRecord>>>>,
    stdin: Arc<tokio::sync::Mutex<Option<Writer>>>,
    stdin_once: bool,
    /// Standard output and standard error. These receivers are only there to make others from.
    live: [broadcast::Receiver<Bytes>; 2],
    resize: Option<Arc<Resizer>>,
    entry: OnceCell<Entry>,
}

/// Sends what is read to the attached at once, and to the log line by line.
async fn copy_output(reader: Option<Reader>, live: broadcast::Sender<Bytes>, log: mpsc::Sender<Vec<LogRecord>>) {
    let Some(mut reader) = reader else { return };
    let (mut buffer, mut pending) = (vec![0; READ_BYTES], BytesMut::new());
    loop {
        // A terminal's end is an error.
        let read = reader.read(&mut buffer).await.map_or(&[][..], |count| &buffer[..count]);
        if live.receiver_count() > 1 && !read.is_empty() {
            let _ = live.send(Bytes::copy_from_slice(read));
        }
        pending.extend_from_slice(read);
        let lines = pending.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
        let whole = if read.is_empty() || pending.len() - lines >= READ_BYTES { pending.len() } else { lines };
        let (text, now) = (pending.split_to(whole).freeze(), Timestamp::now());
        if !text.is_empty() {
            let lines = text.split_inclusive(|byte| *byte == b'\n');
            let _ = log.send(lines.map(|line| LogRecord::new(now, text.slice_ref(line))).collect()).await;
        }
        if read.is_empty() {
            return;
        }
    }
}

async fn termination_message(path: PathBuf) -> Option<Box<str>> {
    let mut text = Vec::new();
    tokio::fs::File::open(path).await.ok()?.take(MESSAGE_BYTES).read_to_end(&mut text).await.ok()?;
    Some(String::from_utf8_lossy(&text).into())
}

impl Container {
    pub(super) fn start(
        invocation: Invocation,
        spec: &outrigger_contract::ContainerSpec,
        stop_signal: rustix::process::Signal,
        message: PathBuf,
    ) -> std::io::Result<Self> {
        let (stdin, tty) = (spec.container.stdin == Some(true), spec.container.tty == Some(true));
        let (pid, process) = invocation.spawn(&spec.argv, Streams { stdin, stdout: true, stderr: !tty, tty })?;
        let Process { stdin, stdout, stderr, resize, exit, .. } = process;
        let (started, (to_log, log)) = (Timestamp::now(), mpsc::channel(QUEUED_BATCHES));
        let [(to_out, out), (to_err, err)] = [(); 2].map(|()| broadcast::channel(ATTACH_BACKLOG));
        let copies =
            futures::future::join(copy_output(stdout, to_out, to_log.clone()), copy_output(stderr, to_err, to_log));
        let copies = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(copies));
        let exit = tokio::spawn(async move {
            let mut exit = match exit.await {
                Ok(code) => Exit::new(code, started, Timestamp::now()),
                Err(error) => return Exit::unknown(error.to_string()),
            };
            let _ = tokio::time::timeout(DRAIN_TIMEOUT, copies).await;
            exit.message = termination_message(message).await.unwrap_or_default();
            exit
        });
        Ok(Self {
            exit: exit.map(|ended| ended.unwrap_or_else(|error| Exit::unknown(error.to_string()))).boxed().shared(),
            log: Mutex::new(Some(log)),
            stdin: Arc::new(stdin.into()),
            stdin_once: spec.container.stdin_once == Some(true),
            live: [out, err],
            resize: resize.map(Arc::new),
            entry: OnceCell::new(),
            invocation,
            pid,
            started,
            stop_signal,
        })
    }

    pub(super) fn runs(&self) -> bool {
        self.exit.clone().now_or_never().is_none()
    }

    /// Runs `argv` in the container. It never sees the compute node's other processes.
    pub(super) async fn exec(&self, argv: &[String], streams: Streams) -> Result<Process> {
        let entry = tokio::time::timeout(SETUP_TIMEOUT, self.entry.get_or_try_init(|| self.find_entry())).await;
        let started = match entry.map_err(|_| Error::retry("Apptainer has not set the container up yet"))?? {
            Entry::Join(namespaces) => self.invocation.join(namespaces.clone(), argv, streams),
            Entry::Separate => self.invocation.spawn(argv, streams).map(|(_, process)| process),
        };
        let program = argv.first().map_or("", String::as_str);
        started.map_err(|error| Error::rejected(format!("cannot run {program:?}: {error}")).with_source(error))
    }

    async fn find_entry(&self) -> Result<Entry> {
        let pid = self.pid;
        while self.runs() {
            if let Some(entry) = blocking(move || Ok::<_, Error>(Entry::find(pid))).await? {
                return Ok(entry);
            }
            tokio::time::sleep(SETUP_POLL).await;
        }
        Err(Error::not_found("the container is not running"))
    }

    /// The whole log as it is written. Only the first caller gets it.
    pub(super) fn take_log(&self) -> Option<LogBatches> {
        let mut log = self.log.lock().take()?;
        Some(futures::stream::poll_fn(move |cx| log.poll_recv(cx)).map(Result::Ok).boxed())
    }

    pub(super) fn attach(&self, streams: Streams) -> Process {
        let mut process = Process::new(self.exit.clone().map(|exit| Ok(exit.code)));
        let follow = |live: &broadcast::Receiver<Bytes>| {
            let reads = futures::stream::unfold(live.resubscribe(), async |mut live| match live.recv().await {
                Err(broadcast::error::RecvError::Closed) => None,
                read => Some((Ok::<_, std::io::Error>(read.unwrap_or_default()), live)),
            });
            Box::new(StreamReader::new(reads.boxed())) as Reader
        };
        process.stdout = streams.stdout.then(|| follow(&self.live[0]));
        process.stderr = streams.stderr.then(|| follow(&self.live[1]));
        process.resize = self.resize.clone().map(|resize| Box::new(move |size| resize(size)) as _);
        if streams.stdin {
            let ((ours, mut theirs), stdin, once) =
                (tokio::io::duplex(READ_BYTES), self.stdin.clone(), self.stdin_once);
            process.stdin = Some(Box::new(ours));
            tokio::spawn(async move {
                let mut buffer = vec![0; READ_BYTES];
                while let Ok(count @ 1..) = theirs.read(&mut buffer).await {
                    if let Some(stdin) = stdin.lock().await.as_mut() {
                        let _ = stdin.write_all(&buffer[..count]).await;
                    }
                }
                stdin.lock().await.take_if(|_| once);
            });
        }
        process
    }
}

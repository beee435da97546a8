//! One output stream of a container, copied to its log and to attached clients.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};

/// How long an attached client that takes nothing may hold the stream up before it is cut off.
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_CLIENTS: usize = 64;

struct Client {
    pipe: OwnedFd,
    /// The rest of the last chunk. No more is read from the container until every client has taken it.
    unsent: Vec<u8>,
}

impl Client {
    /// Returns whether the client is still there.
    fn flush(&mut self) -> bool {
        match rustix::io::write(&self.pipe, &self.unsent) {
            Ok(written) => self.unsent = self.unsent.split_off(written),
            Err(Errno::AGAIN) => {}
            Err(_) => return false,
        }
        true
    }

    fn gone(&self) -> bool {
        let mut state = [rustix::event::PollFd::new(&self.pipe, PollFlags::empty())];
        rustix::event::poll(&mut state, Some(&rustix::event::Timespec::default())) == Ok(1)
    }
}

pub(super) struct Output {
    source: Option<OwnedFd>,
    clients: Vec<Client>,
    last_read: Instant,
}

impl Output {
    pub(super) fn new(source: Option<OwnedFd>) -> Self {
        let source = source.filter(|source| rustix::io::ioctl_fionbio(source, true).is_ok());
        Self { source, clients: Vec::new(), last_read: Instant::now() }
    }

    /// A pipe that gets all output from now on.
    pub(super) fn attach(&mut self) -> io::Result<OwnedFd> {
        self.clients.retain(|client| !client.gone());
        if self.clients.len() == MAX_CLIENTS {
            return Err(io::Error::other(format!("{MAX_CLIENTS} clients are attached already")));
        }
        let (theirs, pipe) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        if self.source.is_some() {
            self.clients.push(Client { pipe, unsent: Vec::new() });
        }
        Ok(theirs)
    }

    fn lagging_clients(&self) -> impl Iterator<Item = &Client> {
        self.clients.iter().filter(|client| !client.unsent.is_empty())
    }

    pub(super) fn finished(&self) -> bool {
        self.source.is_none()
    }

    /// When a slow client will be cut off.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.lagging_clients().next().map(|_| self.last_read + TIMEOUT)
    }

    /// The descriptor whose readiness lets [`Output::copy_output`] get on.
    pub(super) fn interest(&self) -> Option<(BorrowedFd<'_>, PollFlags)> {
        let unsent = self.lagging_clients().next().map(|client| (client.pipe.as_fd(), PollFlags::OUT));
        unsent.or(self.source.as_ref().map(|source| (source.as_fd(), PollFlags::IN)))
    }

    /// Moves at most one chunk. Once the container has `ended`, a stream with nothing to read is finished, whoever
    /// else may hold it open.
    pub(super) fn copy_output(&mut self, buffer: &mut [u8], ended: bool, now: Instant, log: impl FnOnce(&[u8])) {
        let within_timeout = now < self.last_read + TIMEOUT;
        self.clients.retain_mut(|client| {
            client.unsent.is_empty() || client.flush() && (within_timeout || client.unsent.is_empty())
        });
        let Some(source) = self.source.as_ref().filter(|_| self.lagging_clients().next().is_none()) else { return };
        match rustix::io::read(source, &mut *buffer) {
            Ok(length @ 1..) => {
                log(&buffer[..length]);
                self.last_read = now;
                self.clients.retain_mut(|client| {
                    client.unsent = buffer[..length].to_vec();
                    client.flush()
                });
            }
            Err(Errno::AGAIN) if !ended => {}
            // A terminal ends with EIO.
            _ => (self.source, self.clients) = (None, Vec::new()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_that_reads_nothing_holds_the_log_only_for_a_while() {
        let (source, container) = rustix::pipe::pipe().unwrap();
        let mut output = Output::new(Some(source));
        let _idle = output.attach().unwrap();
        let (mut buffer, mut logged, now) = ([0; 4096], 0, Instant::now());
        while output.deadline().is_none() {
            rustix::io::write(&container, &[1; 4096]).unwrap();
            output.copy_output(&mut buffer, false, now, |chunk| logged += chunk.len());
        }
        let before = logged;
        rustix::io::write(&container, b"more").unwrap();
        output.copy_output(&mut buffer, false, now, |chunk| logged += chunk.len());
        assert_eq!(logged, before);
        output.copy_output(&mut buffer, false, now + TIMEOUT, |chunk| logged += chunk.len());
        assert_eq!((logged, output.deadline()), (before + 4, None));
    }

    #[test]
    fn an_ended_containers_stream_is_drained_though_it_is_held_open() {
        let (source, holder) = rustix::pipe::pipe().unwrap();
        let mut output = Output::new(Some(source));
        let client = output.attach().unwrap();
        rustix::io::write(&holder, b"last words").unwrap();
        let mut log = Vec::new();
        while !output.finished() {
            output.copy_output(&mut [0; 4], true, Instant::now(), |chunk| log.extend_from_slice(chunk));
        }
        assert_eq!(log, b"last words");
        // Another test's child may hold the other end until its `exec`.
        rustix::io::ioctl_fionbio(&client, false).unwrap();
        assert_eq!(io::read_to_string(std::fs::File::from(client)).unwrap(), "last words");
    }
}

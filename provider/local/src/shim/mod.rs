//! The process that holds one pod: its namespaces, its containers' streams and logs, and the record of their ends.
//!
//! It has one thread and one loop. Whatever is slow or large happens in a [`helper`].

#![expect(clippy::disallowed_methods, reason = "the spawner, the shim and their children have no async threads")]

mod container;
pub(crate) mod helper;
mod launch;
pub(crate) mod log_writer;
pub(crate) mod namespaces;
mod output;
mod read_only_program;
mod requests;
mod router;
pub(crate) mod spawner;

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use outrigger_contract::{AttemptId, Exit};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::{SocketFlags, accept_with};
use rustix::process::{self, Pid, Signal, WaitOptions};

use self::container::{Attempt, Container, PendingLaunch};
use self::helper::Helper;
use self::namespaces::Pause;
use self::router::Router;
use crate::linux::sys;
use crate::protocol::records::PodDir;
use crate::protocol::wire;
use crate::protocol::{Envelope, Failure, PidNamespace, Reply, Request, SandboxConfig};

const CHUNK_BYTES: usize = 32 << 10;

/// What a connection waits for.
enum WaitingFor {
    /// Its request to arrive.
    Request,
    /// A launch that is under way, after which its request is served.
    Launch(Request, Vec<OwnedFd>),
    /// An attempt's end.
    Exit(AttemptId),
    /// Its command to start.
    Helper(Helper),
    /// Its command to end.
    Command(Pid),
    /// The shim's own end.
    Shutdown,
}

struct Caller {
    socket: OwnedFd,
    awaits: WaitingFor,
}

struct Shim {
    sandbox: SandboxConfig,
    dir: PodDir,
    pid: i32,
    ips: Option<Vec<IpAddr>>,
    pause: Option<Pause>,
    router: Option<Router>,
    callers: Vec<Caller>,
    launching: Vec<PendingLaunch>,
    containers: Vec<Container>,
    /// Exits that could not be written to disk, as when it is full.
    unrecorded: Vec<(AttemptId, Exit)>,
    /// Children that exited before their helper reported their pid, with their exit codes.
    unclaimed_exits: Vec<(Pid, i32)>,
    closing: bool,
}

/// Becomes the pod's shim, in a child of the spawner.
pub(crate) fn run(mut sandbox: SandboxConfig, listener: OwnedFd) {
    sys::close_all_but(&[listener.as_fd()]);
    sys::reset_signals(&[libc::SIGPIPE]);
    let unshared = namespaces::unshare(&mut sandbox);
    let serve = || match Shim::new(sandbox) {
        Ok(shim) => drop(shim.serve(&listener)),
        Err(error) => refuse(&listener, &error),
    };
    if let Err(error) = unshared.and_then(|()| sys::fork(serve)) {
        refuse(&listener, &error);
    }
}

/// Tells the node, which connected before the shim was forked, why there is none.
fn refuse(listener: &OwnedFd, error: &io::Error) {
    if let Ok(socket) = accept_with(listener, SocketFlags::CLOEXEC) {
        let _ = wire::receive::<Envelope>(&socket);
        reply(&socket, &Reply::Failed(Failure::new(error)));
    }
}

/// A caller that has gone needs no answer.
fn reply(socket: &OwnedFd, reply: &Reply) {
    let _ = wire::send(socket, reply, &[]);
}

impl Shim {
    fn new(sandbox: SandboxConfig) -> io::Result<Self> {
        let dir = PodDir(sandbox.dir.clone());
        let pid = namespaces::set_up(&sandbox, &dir)?;
        let pause = (sandbox.processes == PidNamespace::Pod).then(|| Pause::start(&sandbox, &dir)).transpose()?;
        let (callers, launching, containers, unrecorded, unclaimed_exits) = Default::default();
        Ok(Self {
            sandbox,
            dir,
            pid,
            ips: None,
            pause,
            router: None,
            callers,
            launching,
            containers,
            unrecorded,
            unclaimed_exits,
            closing: false,
        })
    }

    fn serve(mut self, listener: &OwnedFd) -> io::Result<()> {
        let children = sys::child_signals()?;
        let mut buffer = vec![0; CHUNK_BYTES];
        while !(self.closing && self.containers.is_empty() && self.launching.is_empty()) {
            let ready = self.sleep(listener, &children)?;
            let reported = self.launching.iter().zip(&ready[2 + self.callers.len()..]).find(|(_, ready)| **ready);
            let reported = reported.map(|(launch, _)| launch.helper.pid);
            // Backwards, so that taking a caller out moves only those already seen.
            for index in (0..self.callers.len()).rev().filter(|index| ready[2 + index]) {
                let caller = self.callers.swap_remove(index);
                self.handle_caller(caller);
            }
            if ready[0] {
                match accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
                    Ok(socket) => self.callers.push(Caller { socket, awaits: WaitingFor::Request }),
                    // Out of descriptors: the listener stays readable, so don't spin on it.
                    Err(_) => std::thread::sleep(Duration::from_millis(10)),
                }
            }
            if ready[1] {
                let _ = rustix::io::read(&children, &mut [0u8; size_of::<libc::signalfd_siginfo>()]);
                self.reap()?;
            }

            if let Some(index) = self.launching.iter().position(|launch| Some(launch.helper.pid) == reported) {
                let launch = self.launching.swap_remove(index);
                let started = self.launched(launch)?;
                self.handle_early_exit(started)?;
            }
            self.containers.iter_mut().for_each(|container| container.copy_output(&mut buffer));
            while let Some(index) = self.containers.iter().position(Container::finished) {
                if let Container { attempt, exit: Some(exit), .. } = self.containers.swap_remove(index) {
                    self.record_exit(attempt, exit);
                }
            }
        }
        Ok(())
    }

    /// Waits for work. Returns which are ready of the listener, the children's signal, each caller and each launch.
    fn sleep(&self, listener: &OwnedFd, children: &OwnedFd) -> io::Result<Vec<bool>> {
        let mut fds = vec![PollFd::new(listener, PollFlags::IN), PollFd::new(children, PollFlags::IN)];
        fds.extend(self.callers.iter().map(|caller| match caller.awaits {
            // A hang-up matters only once the helper is done, so these watch what never fires.
            WaitingFor::Helper(_) | WaitingFor::Launch(..) => PollFd::new(children, PollFlags::empty()),
            _ => PollFd::new(&caller.socket, PollFlags::IN),
        }));
        fds.extend(self.launching.iter().map(|launch| PollFd::new(&launch.helper.report, PollFlags::IN)));
        let (now, mut deadlines) = (Instant::now(), Vec::new());
        for container in &self.containers {
            if let Some(until) = container.output_paused_until(now) {
                deadlines.push(until);
                continue;
            }
            for output in container.outputs.iter().filter(|output| !output.finished()) {
                fds.extend(output.interest().map(|(fd, flags)| PollFd::from_borrowed_fd(fd, flags)));
                deadlines.extend(output.deadline().or(container.exit.as_ref().map(|_| now)));
            }
        }
        let timeout = deadlines.iter().min().and_then(|at| Timespec::try_from(at.saturating_duration_since(now)).ok());
        retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
        Ok(fds.iter().map(|fd| !fd.revents().is_empty()).collect())
    }

    /// Takes a caller's request, or its hang-up.
    fn handle_caller(&mut self, caller: Caller) {
        match caller.awaits {
            WaitingFor::Request => self.receive(caller.socket),
            WaitingFor::Command(pid) => drop(process::kill_process_group(pid, Signal::KILL)),
            _ => {}
        }
    }

    fn take_callers(&mut self, wanted: impl Fn(&WaitingFor) -> bool) -> Vec<Caller> {
        self.callers.extract_if(.., |caller| wanted(&caller.awaits)).collect()
    }

    fn reap(&mut self) -> io::Result<()> {
        while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
            let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
            self.ended(pid, code.unwrap_or(128))?;
        }
        if self.launching.is_empty()
            && !self.callers.iter().any(|caller| matches!(caller.awaits, WaitingFor::Helper(_)))
        {
            self.unclaimed_exits = Vec::new();
        }
        Ok(())
    }

    /// Handles the end of a child. An error ends the shim, and with it the pod.
    fn ended(&mut self, pid: Pid, code: i32) -> io::Result<()> {
        let ours = |awaits: &WaitingFor| match awaits {
            WaitingFor::Helper(helper) => helper.pid == pid,
            WaitingFor::Command(command) => *command == pid,
            _ => false,
        };
        let started = if let Some(index) = self.launching.iter().position(|launch| launch.helper.pid == pid) {
            let launch = self.launching.swap_remove(index);
            self.launched(launch)?
        } else if let Some(Caller { socket, awaits }) = self.take_callers(ours).pop() {
            match awaits {
                WaitingFor::Helper(helper) => self.command_started(socket, &helper),
                _ => {
                    reply(&socket, &Reply::Exited(code));
                    None
                }
            }
        } else {
            match self.containers.iter_mut().find(|container| container.pid == pid && container.exit.is_none()) {
                Some(container) => container.reaped(code),
                None if self.pause.as_ref().is_some_and(|pause| pause.pid == pid) => self.close(),
                None => self.unclaimed_exits.push((pid, code)),
            }
            None
        };
        self.handle_early_exit(started)
    }

    /// Handles the end of a process that has just been taken over, if it was reaped before.
    fn handle_early_exit(&mut self, started: Option<Pid>) -> io::Result<()> {
        match self.unclaimed_exits.iter().position(|(stray, _)| Some(*stray) == started) {
            Some(index) => {
                let (pid, code) = self.unclaimed_exits.swap_remove(index);
                self.ended(pid, code)
            }
            None => Ok(()),
        }
    }

    /// Takes over from a container's helper, and returns the container's pid if it has one.
    fn launched(&mut self, PendingLaunch { attempt, helper }: PendingLaunch) -> io::Result<Option<Pid>> {
        let id = attempt.id.clone();
        let (mut pid, mut refusal) = (None, None);
        match helper.result() {
            Some(Ok(launched)) => {
                pid = Some(launched.pid);
                self.containers.push(Container::new(attempt, launched));
                if self.closing {
                    self.close();
                }
            }
            None if attempt.cgroup.is_none() => return Err(io::Error::other("a container may be running unseen")),
            failed => {
                attempt.clear_cgroup();
                match (failed.and_then(Result::err), attempt.dir.begun().unwrap_or(true)) {
                    (Some(_), true) if !(attempt.dir.is_whole() && self.dir.memory().exists()) => self
                        .record_exit(attempt, Exit::unknown("the pod's files were deleted as the container started")),
                    (Some(failure), true) => {
                        self.record_exit(attempt, Exit::start_error(failure.message, Timestamp::now()))
                    }
                    (None, true) => self.record_exit(attempt, Exit::unknown("the container's launch was killed")),
                    (failure, false) => {
                        let _ = outrigger_fs::remove_tree(&attempt.dir.0);
                        refusal = Some(failure.unwrap_or_else(|| Failure::new("the container's launch was killed")));
                    }
                }
            }
        }
        let held = |awaits: &WaitingFor| matches!(awaits, WaitingFor::Launch(request, _) if requests::subject(request) == Some(&id));
        for Caller { socket, awaits } in self.take_callers(held) {
            match (awaits, &refusal) {
                (WaitingFor::Launch(Request::Start { .. }, _), Some(why)) => {
                    reply(&socket, &Reply::Failed(why.clone()))
                }
                (WaitingFor::Launch(request, fds), _) => self.handle(socket, request, fds),
                _ => {}
            }
        }
        Ok(pid)
    }

    /// Hands a command's streams to its caller, and returns its pid if it has one.
    fn command_started(&mut self, socket: OwnedFd, helper: &Helper) -> Option<Pid> {
        let result = helper.result().unwrap_or_else(|| Err(Failure::new("the command's launch was killed")));
        let launched = result.map_err(|failure| reply(&socket, &Reply::Failed(failure))).ok()?;
        let (present, fds) = launched.ends.to_message();
        let _ = wire::send(&socket, &Reply::Joined(present), &fds);
        self.callers.push(Caller { socket, awaits: WaitingFor::Command(launched.pid) });
        Some(launched.pid)
    }

    /// Records an attempt's end, and then tells those who wait for it.
    fn record_exit(&mut self, mut attempt: Attempt, exit: Exit) {
        attempt.log.finish();
        let record = attempt.dir.end(&exit);
        let ended = Reply::Ended(exit.clone());
        for caller in self.take_callers(|awaits| matches!(awaits, WaitingFor::Exit(id) if *id == attempt.id)) {
            reply(&caller.socket, &ended);
        }
        if record.and_then(|file| file.sync_all()).is_err() {
            self.unrecorded
                .retain(|(id, _)| id.container != attempt.id.container || id.number + 1 >= attempt.id.number);
            self.unrecorded.push((attempt.id, exit));
        }
    }

    fn close(&mut self) {
        self.closing = true;
        self.containers.iter().for_each(|container| container.signal(true));
    }
}

//! How the shim answers each request.

use std::fs;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use jiff::Timestamp;
use outrigger_contract::{AttemptId, ContainerUsage, Streams};
use outrigger_fs::Context;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use super::container::{Attempt, Container, PendingLaunch};
use super::helper::Helper;
use super::router::Router;
use super::{Caller, Shim, WaitingFor, namespaces, reply};
use crate::linux::paths;
use crate::protocol::records::attempt_name;
use crate::protocol::wire;
use crate::protocol::{Envelope, Failure, Hello, PidNamespace, Program, Reply, Request, VERSION};
use crate::shim::launch::{self, Launch, SharedPids};
use crate::shim::log_writer::LogWriter;

/// The attempt that a request is about.
pub(super) fn subject(request: &Request) -> Option<&AttemptId> {
    match request {
        Request::Start { attempt, .. }
        | Request::Inspect { attempt }
        | Request::Wait { attempt }
        | Request::Signal { attempt, .. }
        | Request::Exec { attempt, .. }
        | Request::Attach { attempt, .. } => Some(attempt),
        _ => None,
    }
}

impl Shim {
    pub(super) fn receive(&mut self, socket: OwnedFd) {
        match wire::receive(&socket) {
            Ok(Some((Envelope { version: VERSION, request }, fds))) => self.handle(socket, request, fds),
            Ok(None) => {}
            Ok(Some(_)) => {
                reply(&socket, &Reply::Failed(Failure::new(format!("the pod's shim speaks only version {VERSION}"))))
            }
            Err(error) => {
                reply(&socket, &Reply::Failed(Failure::new(format!("the pod's shim, of version {VERSION}: {error}"))))
            }
        }
    }

    pub(super) fn handle(&mut self, socket: OwnedFd, request: Request, fds: Vec<OwnedFd>) {
        let outcome = if self.launching.iter().any(|launch| Some(&launch.attempt.id) == subject(&request)) {
            Ok(Some(WaitingFor::Launch(request, fds)))
        } else {
            self.answer(&socket, request, fds)
        };
        match outcome {
            Ok(Some(awaits)) => self.callers.push(Caller { socket, awaits }),
            Ok(None) => {}
            Err(error) => reply(&socket, &Reply::Failed(error.into())),
        }
    }

    /// Answers at once, or says what the caller has to wait for.
    fn answer(&mut self, socket: &OwnedFd, request: Request, mut fds: Vec<OwnedFd>) -> io::Result<Option<WaitingFor>> {
        let mut packed = || fds.pop().ok_or_else(|| io::Error::other("the request lacks its descriptor"));
        let hand_over = |fd: OwnedFd| wire::send(socket, &Reply::Done, &[fd.as_fd()]).map(|()| None);
        let answer = match request {
            Request::Hello => Reply::Hello(Hello {
                id: self.sandbox.id,
                pid: self.pid,
                ips: self.ips.clone().filter(|_| !self.closing),
                has_router: self.router.is_some(),
                has_subordinate_ids: self.sandbox.ids.is_subordinate(),
                has_seccomp_filter: true,
            }),
            Request::Ready { ips } => {
                self.ips = Some(ips);
                Reply::Done
            }
            Request::Volume { name, own, bytes } => return hand_over(self.volume(&name, own, bytes)?),
            Request::Start { ref attempt, ref target, stop } => match self.inspect(attempt) {
                Reply::Absent if !self.dir.spent(attempt)? => {
                    self.start(attempt, target.as_ref(), stop, &packed()?)?;
                    return Ok(Some(WaitingFor::Launch(request, Vec::new())));
                }
                known => known,
            },
            Request::Inspect { attempt } => self.inspect(&attempt),
            Request::Wait { attempt } => match self.inspect(&attempt) {
                Reply::Running => return Ok(Some(WaitingFor::Exit(attempt))),
                over => over,
            },
            Request::Signal { attempt, kill } => {
                self.running(&attempt).iter().for_each(|container| container.signal(kill));
                Reply::Done
            }
            Request::Exec { attempt, streams } => match self.exec(&attempt, streams, &packed()?)? {
                Some(helper) => return Ok(Some(WaitingFor::Helper(helper))),
                None => Reply::Absent,
            },
            Request::Attach { attempt, streams } => {
                match self.containers.iter_mut().find(|it| it.attempt.id == attempt) {
                    Some(container) => {
                        let ends = container.attach(streams)?;
                        let (present, fds) = ends.to_message();
                        return wire::send(socket, &Reply::Joined(present), &fds)
                            .map(|()| Some(WaitingFor::Exit(attempt)));
                    }
                    None => Reply::Absent,
                }
            }
            Request::Socket { v6 } => {
                let family = if v6 { AddressFamily::INET6 } else { AddressFamily::INET };
                let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
                return hand_over(socket_with(family, SocketType::STREAM, flags, None)?);
            }
            Request::AddRouter { address } => {
                self.router = Some(Router::new(address)?);
                Reply::Done
            }
            Request::Router => {
                let all = self.router()?.descriptors()?;
                return wire::send(socket, &Reply::Done, &all.iter().map(AsFd::as_fd).collect::<Vec<_>>())
                    .map(|()| None);
            }
            Request::RouterSocket => return hand_over(self.router()?.tcp_socket()?),
            Request::Usage => {
                let usage = |it: &mut Container| Some(ContainerUsage::new(it.attempt.id.clone(), it.usage()?));
                Reply::Usage(self.containers.iter_mut().filter_map(usage).collect())
            }
            Request::Resized => {
                self.containers.iter_mut().for_each(Container::read_cpu_limit);
                Reply::Done
            }
            Request::Shutdown => {
                self.close();
                return Ok(Some(WaitingFor::Shutdown));
            }
        };
        reply(socket, &answer);
        Ok(None)
    }

    fn router(&self) -> io::Result<&Router> {
        self.router.as_ref().ok_or_else(|| io::Error::other("the pod is not in the cluster's network"))
    }

    fn running(&self, id: &AttemptId) -> Option<&Container> {
        self.containers.iter().find(|container| container.attempt.id == *id && container.exit.is_none())
    }

    fn inspect(&self, id: &AttemptId) -> Reply {
        match self.unrecorded.iter().find(|(ended, _)| ended == id) {
            Some((_, exit)) => Reply::Ended(exit.clone()),
            None if self.containers.iter().any(|container| container.attempt.id == *id) => Reply::Running,
            None => Reply::Absent,
        }
    }

    fn volume(&self, name: &str, own: bool, bytes: Option<u64>) -> io::Result<OwnedFd> {
        let path = self.dir.memory_volume(name);
        if !own {
            fs::create_dir_all(&path)?;
        } else if !path.exists() {
            let size = bytes.map(|bytes| format!(",size={bytes}")).unwrap_or_default();
            namespaces::tmpfs(&path, &format!("mode=1777{size}")).inspect_err(|_| drop(fs::remove_dir(&path)))?;
        }
        paths::handle(&path)
    }

    fn start(
        &mut self,
        id: &AttemptId,
        target: Option<&AttemptId>,
        stop: i32,
        container_config: &OwnedFd,
    ) -> io::Result<()> {
        if self.closing {
            return Err(io::Error::other("the pod's sandbox is being destroyed"));
        }
        let processes = match (&self.pause, target) {
            (Some(pause), _) => Some(SharedPids::of_pause(pause.namespace.try_clone()?, &self.dir)),
            (None, Some(target)) => {
                let missing = || io::Error::other(format!("the target container {} is not running", target.container));
                let pid = self.running(target).ok_or_else(missing)?.pid;
                (self.sandbox.processes != PidNamespace::Machine).then(|| SharedPids::of_container(pid)).transpose()?
            }
            (None, None) => None,
        };
        // What is there is left from a launch that never got as far as its intent.
        let dir = self.dir.attempt(id);
        outrigger_fs::remove_tree(&dir.0)?;
        fs::create_dir(&dir.0).context(dir.0.display())?;
        let log = LogWriter::open(&dir.log(), self.sandbox.rotation).context(dir.log().display())?;
        let (name, at) = (attempt_name(id), Timestamp::now());
        let cgroup = self.sandbox.cgroup.as_ref().map(|pod| pod.child(&name));
        let processes = processes.as_ref();
        let siblings: Vec<_> = self.containers.iter().filter(|it| it.exit.is_none()).map(|it| it.pid).collect();
        let launch = Launch {
            siblings: &siblings,
            sandbox: &self.sandbox,
            pod: &self.dir,
            dir: &dir,
            name: &name,
            cgroup: cgroup.as_ref(),
            processes,
        };
        let keep: Vec<_> = launch.namespace_fds().chain([container_config.as_fd()]).collect();
        let helper = Helper::spawn(&keep, || launch.run(wire::unpack(container_config)?, at))?;
        self.launching.push(PendingLaunch { attempt: Attempt { id: id.clone(), dir, at, cgroup, stop, log }, helper });
        Ok(())
    }

    fn exec(&self, id: &AttemptId, streams: Streams, command: &OwnedFd) -> io::Result<Option<Helper>> {
        let Some(Container { pid, program: Some(model), attempt, .. }) = self.running(id) else { return Ok(None) };
        let container = rustix::process::pidfd_open(*pid, rustix::process::PidfdFlags::empty())?;
        let helper = Helper::spawn(&[model.as_fd(), command.as_fd(), container.as_fd()], || {
            let mut program = Program { argv: wire::unpack(command)?, ..wire::unpack(model)? };
            if streams.tty {
                program.env.retain(|(name, _)| name != "TERM");
                program.env.push(("TERM".into(), "xterm".into()));
            }
            launch::exec(&self.sandbox, container.as_fd(), attempt.cgroup.as_ref(), &program, streams)
        });
        helper.map(Some)
    }
}

//! A running container, as its shim sees it.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use outrigger_contract::{AttemptId, Exit, Streams, Usage};
use rustix::process::Pid;

use super::helper::{Helper, Launched};
use super::output::Output;
use crate::linux::cgroup::Cgroup;
use crate::linux::cpu_budget::{self, CpuBudget, cpu_time};
use crate::linux::procfs;
use crate::linux::sys;
use crate::protocol::StdioFds;
use crate::protocol::records::AttemptDir;
use crate::shim::log_writer::{LogWriter, Stream};

/// How long the shim waits for killed processes to leave their cgroup. The node removes what outlasts it.
const TIMEOUT: Duration = Duration::from_secs(2);

/// What is fixed about an attempt from before its launch.
pub(super) struct Attempt {
    pub(super) id: AttemptId,
    pub(super) dir: AttemptDir,
    pub(super) at: Timestamp,
    pub(super) cgroup: Option<Cgroup>,
    pub(super) stop: i32,
    pub(super) log: LogWriter,
}

impl Attempt {
    fn output_budget(&self) -> Option<CpuBudget> {
        Some(CpuBudget::new(cpu_budget::limit_of(self.cgroup.as_ref()?)?, Instant::now()))
    }

    pub(super) fn clear_cgroup(&self) {
        if let Some(cgroup) = &self.cgroup {
            let _ = cgroup.destroy(TIMEOUT);
        }
    }
}

pub(super) struct PendingLaunch {
    pub(super) attempt: Attempt,
    pub(super) helper: Helper,
}

pub(super) struct Container {
    pub(super) attempt: Attempt,
    pub(super) pid: Pid,
    /// The packed [`Program`](crate::protocol::Program).
    pub(super) program: Option<OwnedFd>,
    pub(super) outputs: [Output; 2],
    /// Set once the main process has been reaped. Its output may still be on the way.
    pub(super) exit: Option<Exit>,
    stdin: Option<OwnedFd>,
    stdin_once: bool,
    terminal: Option<OwnedFd>,
    /// Stands in for a missing cgroup.
    mounts: Option<File>,
    /// Without a cgroup, the time of a process that no other has reaped drops out of the sum.
    most_cpu: Duration,
    output_budget: Option<CpuBudget>,
}

impl Container {
    pub(super) fn new(attempt: Attempt, launched: Launched) -> Self {
        let Launched { pid, ends: StdioFds { stdin, stdout, stderr, terminal }, stdin_once, kept } = launched;
        let screen = terminal.as_ref().and_then(|terminal| terminal.try_clone().ok());
        let mounts = attempt.cgroup.is_none().then(|| procfs::mount_namespace(pid).ok()).flatten();
        let outputs = [Output::new(screen.or(stdout)), Output::new(stderr)];
        let most_cpu = Duration::ZERO;
        let output_budget = attempt.output_budget();
        Self {
            attempt,
            pid,
            program: kept,
            outputs,
            exit: None,
            stdin,
            stdin_once,
            terminal,
            mounts,
            most_cpu,
            output_budget,
        }
    }

    pub(super) fn read_cpu_limit(&mut self) {
        self.output_budget = self.attempt.output_budget();
    }

    pub(super) fn signal(&self, kill: bool) {
        if self.exit.is_none() {
            sys::kill(self.pid, if kill { libc::SIGKILL } else { self.attempt.stop });
        }
    }

    /// Notes the end of the main process, and kills those that a shared PID namespace lets outlive it.
    pub(super) fn reaped(&mut self, code: i32) {
        let mut exit = Exit::new(code, self.attempt.at, Timestamp::now());
        // As with containerd, also where the victim was a child and the container ended well.
        if self.attempt.cgroup.as_ref().is_some_and(Cgroup::oom_killed) {
            exit.reason = "OOMKilled".into();
        }
        self.attempt.clear_cgroup();
        if let Some(mounts) = self.mounts.take() {
            let deadline = Instant::now() + TIMEOUT;
            while let Ok(left) = procfs::members(&mounts)
                && !left.is_empty()
                && Instant::now() < deadline
            {
                left.into_iter().for_each(|pid| sys::kill(pid, libc::SIGKILL));
                std::thread::sleep(Duration::from_millis(2));
            }
        }
        exit.message = self.attempt.dir.message().unwrap_or_default();
        self.exit = Some(exit);
        // So that what is left in the pipes does not delay the news of the end.
        self.output_budget.iter_mut().for_each(|budget| budget.refill(Instant::now()));
    }

    /// Meanwhile the container's writes block, once its pipes are full.
    pub(super) fn output_paused_until(&self, now: Instant) -> Option<Instant> {
        self.output_budget.as_ref()?.paused_until(now)
    }

    pub(super) fn copy_output(&mut self, buffer: &mut [u8]) {
        let now = Instant::now();
        if self.output_paused_until(now).is_some() {
            return;
        }
        let (log, output_budget) = (&mut self.attempt.log, &mut self.output_budget);
        for (output, stream) in self.outputs.iter_mut().zip([Stream::Stdout, Stream::Stderr]) {
            let mut began = None;
            output.copy_output(buffer, self.exit.is_some(), now, |chunk| {
                began = output_budget.is_some().then(cpu_time);
                log.write(stream, chunk);
            });
            if let Some((budget, began)) = output_budget.as_mut().zip(began) {
                budget.spend(cpu_time().saturating_sub(began), now);
            }
        }
    }

    pub(super) fn finished(&self) -> bool {
        self.exit.is_some() && self.outputs.iter().all(Output::finished)
    }

    pub(super) fn attach(&mut self, streams: Streams) -> io::Result<StdioFds> {
        let [stdout, stderr] = &mut self.outputs;
        let copy = |fd: &Option<OwnedFd>| fd.as_ref().map(OwnedFd::try_clone).transpose();
        Ok(StdioFds {
            stdout: streams.stdout.then(|| stdout.attach()).transpose()?,
            stderr: streams.stderr.then(|| stderr.attach()).transpose()?,
            terminal: copy(&self.terminal)?,
            stdin: match (streams.stdin, self.stdin_once) {
                (false, _) => None,
                (true, true) => self.stdin.take(),
                (true, false) => copy(&self.stdin)?,
            },
        })
    }

    /// Never zero, which would make metrics-server drop the whole pod.
    pub(super) fn usage(&mut self) -> Option<Usage> {
        let usage = match &self.attempt.cgroup {
            Some(cgroup) => cgroup.usage().ok()?,
            None => procfs::usage(&procfs::members(self.mounts.as_ref()?).ok()?),
        };
        self.most_cpu = self.most_cpu.max(usage.cpu).max(Duration::from_millis(1));
        Some(Usage::new(self.most_cpu, usage.working_set_bytes.max(4096)))
    }
}

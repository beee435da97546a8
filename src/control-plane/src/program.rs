//! A child process that logs to a file and never outlives its parent.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal};
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep};

const START_TIMEOUT: Duration = Duration::from_secs(180);
const POLL_PERIOD: Duration = Duration::from_millis(100);
const HOW_TO_INSTALL: &str = "install kubernetes-server and etcd from conda-forge, as docs/getting-started.md shows";

/// How to start a program.
pub struct Launch {
    program: PathBuf,
    args: Vec<OsString>,
    /// Variables to set beside those of this process.
    pub env: Vec<(OsString, OsString)>,
    log: PathBuf,
}

impl Launch {
    /// `program` is looked for on `PATH`, and its output is appended to the file `log`.
    pub fn new(program: impl Into<PathBuf>, log: PathBuf) -> Self {
        Self { program: program.into(), args: Vec::new(), env: Vec::new(), log }
    }

    /// Adds arguments.
    pub fn args(mut self, args: impl IntoIterator<Item: Into<OsString>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Adds `--name=value`.
    pub fn flag(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        let mut flag = OsString::from(format!("--{name}="));
        flag.push(value);
        self.args([flag])
    }

    /// Starts it.
    pub async fn start(self) -> Result<Program> {
        let program = Program { launch: self, child: Mutex::new(None) };
        program.start().await?;
        Ok(program)
    }

    #[expect(
        clippy::disallowed_methods,
        reason = "the few small files of a throw-away cluster, in a process that serves no pods"
    )]
    fn command(&self) -> Result<Command> {
        let log = File::options().create(true).append(true).open(&self.log);
        let log = log.with_context(|| format!("cannot open {}", self.log.display()))?;
        let mut command = Command::new(&self.program);
        command.args(&self.args).envs(self.env.iter().cloned());
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        // In a group of its own, Ctrl-C reaches only the parent, which then stops things in order.
        command.process_group(0).kill_on_drop(true);
        #[expect(unsafe_code)]
        // SAFETY: between fork and exec the closure makes one system call and allocates nothing.
        unsafe {
            command.pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?));
        }
        Ok(command)
    }
}

/// A started program. Dropping it kills it.
pub struct Program {
    launch: Launch,
    child: Mutex<Option<Child>>,
}

impl Program {
    /// Starts the program as before, in place of the process that it has.
    pub async fn start(&self) -> Result<()> {
        self.kill().await;
        let mut command = self.launch.command()?;
        // The death signal comes when the forking thread ends, and the runtime's workers end last.
        let child = tokio::spawn(async move { command.spawn() }).await?.map_err(|error| match error.kind() {
            ErrorKind::NotFound => anyhow!("{} is not on PATH; {HOW_TO_INSTALL}", self.name()),
            _ => anyhow::Error::new(error).context(format!("cannot start {}", self.name())),
        })?;
        *self.child.lock() = Some(child);
        Ok(())
    }

    /// The process's id, unless it is known to have ended.
    pub fn pid(&self) -> Option<u32> {
        self.child.lock().as_ref()?.id()
    }

    /// Signals the process, if it runs.
    pub fn signal(&self, signal: Signal) {
        if let Some(pid) = self.pid().and_then(|pid| Pid::from_raw(pid.cast_signed())) {
            // A child that has not been waited for is there to be signalled.
            let _ = rustix::process::kill_process(pid, signal);
        }
    }

    /// Sends SIGKILL and waits for the end.
    pub async fn kill(&self) {
        if self.pid().is_some() {
            self.signal(Signal::KILL);
            self.ended().await;
        }
    }

    /// Sends SIGTERM and waits for the end.
    pub async fn terminate(&self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.ended().await
    }

    /// Waits for the end.
    pub async fn ended(&self) -> ExitStatus {
        loop {
            match self.status() {
                Some(status) => return status,
                None => sleep(POLL_PERIOD).await,
            }
        }
    }

    /// All that it has written, over all of its starts.
    #[expect(clippy::disallowed_methods, reason = "read only by tests, and once a program has failed")]
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.launch.log).unwrap_or_default()).into_owned()
    }

    /// Fails, with the last line of the program's log, if it has ended.
    pub fn ensure_running(&self) -> Result<()> {
        self.status().map_or(Ok(()), |status| Err(self.failure(&format!("ended ({status})"))))
    }

    /// Waits for `ready`, unless one of `programs` ends first. A time-out names the last of them.
    pub async fn wait_until(programs: &[&Self], ready: impl AsyncFn() -> bool) -> Result<()> {
        let deadline = Instant::now() + START_TIMEOUT;
        while Instant::now() < deadline {
            let is_ready = ready().await;
            programs.iter().try_for_each(|program| program.ensure_running())?;
            if is_ready {
                return Ok(());
            }
            sleep(POLL_PERIOD).await;
        }
        let late = format!("was not ready after {} s", START_TIMEOUT.as_secs());
        bail!(programs.last().context("nothing to wait for")?.failure(&late))
    }

    fn status(&self) -> Option<ExitStatus> {
        self.child.lock().as_mut()?.try_wait().ok()?
    }

    fn failure(&self, what: &str) -> anyhow::Error {
        let log = self.log();
        anyhow!("{} {what}: {}", self.name(), log.lines().rfind(|line| !line.trim().is_empty()).unwrap_or("no output"))
    }

    fn name(&self) -> impl std::fmt::Display {
        self.launch.program.file_name().unwrap_or_default().display()
    }
}

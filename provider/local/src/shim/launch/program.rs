//! The last steps before a container's program runs: its streams, its user and its privileges.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use outrigger_contract::Streams;
use outrigger_fs::Context;
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{self, Gid, Uid};
use rustix::pty::{self, OpenptFlags};
use rustix::stdio;
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use super::executable;
use crate::linux::paths;
use crate::linux::seccomp;
use crate::linux::sys;
use crate::protocol::wire;
use crate::protocol::{Failure, Program, StdioFds};

/// Puts pipes on this process's standard streams, for its children to inherit. The rest are `/dev/null`.
pub(super) fn open_streams(streams: Streams) -> io::Result<StdioFds> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    let connect = |wanted: bool, input: bool, install: &dyn Fn(BorrowedFd<'_>) -> rustix::io::Result<()>| {
        if !wanted || streams.tty {
            return install(null.as_fd()).map(|()| None);
        }
        let (read, write) = pipe_with(PipeFlags::CLOEXEC)?;
        let (inner, outer) = if input { (read, write) } else { (write, read) };
        install(inner.as_fd()).map(|()| Some(outer))
    };
    Ok(StdioFds {
        stdin: connect(streams.stdin, true, &|fd| stdio::dup2_stdin(fd))?,
        stdout: connect(streams.stdout, false, &|fd| stdio::dup2_stdout(fd))?,
        stderr: connect(streams.stderr, false, &|fd| stdio::dup2_stderr(fd))?,
        terminal: None,
    })
}

pub(super) fn add_terminal(ends: &mut StdioFds, terminal: Option<OwnedFd>, streams: Streams) -> io::Result<()> {
    if let Some(terminal) = terminal {
        ends.stdin = streams.stdin.then(|| terminal.try_clone()).transpose()?;
        ends.terminal = Some(terminal);
    }
    Ok(())
}

/// Sets the score that children inherit. Lowering it takes a privilege that the node may lack.
pub(super) fn set_oom_score(program: &Program) {
    let _ = fs::write("/proc/self/oom_score_adj", program.oom_score.to_string());
}

/// Waits until the child has executed its program or said why not. Returns the terminal that it sent, if any.
pub(crate) fn outcome(status: BorrowedFd<'_>) -> io::Result<Option<OwnedFd>> {
    let mut terminal = None;
    while let Some((failure, mut fds)) = wire::receive::<Option<String>>(status)? {
        if let Some(message) = failure {
            return Err(io::Error::other(message));
        }
        terminal = fds.pop();
    }
    Ok(terminal)
}

/// Runs `prepare` and executes `program`, in a process that has all its privileges and is inside the container by then.
pub(super) fn exec_program(
    program: &Program,
    tty: bool,
    rootless: bool,
    status: BorrowedFd<'_>,
    prepare: impl FnOnce() -> io::Result<()>,
) -> ! {
    // A descriptor of the machine's would be a way out, through a path such as `/proc/self/fd/7`.
    sys::close_all_but(&[status]);
    let Err(error) = prepare().and_then(|()| {
        // libcontainer keeps one of its own.
        sys::close_all_but(&[status]);
        execute(program, tty, rootless, status)
    });
    let _ = wire::send(status, &Some(Failure::new(error).message), &[]);
    sys::exit(128)
}

fn execute(program: &Program, tty: bool, rootless: bool, status: BorrowedFd<'_>) -> io::Result<Infallible> {
    process::setsid()?;
    if tty {
        let terminal = open_terminal().context("cannot open a terminal")?;
        wire::send(status, &None::<String>, &[terminal.as_fd()])?;
    }
    // So that the user can open `/dev/stdout` and its like.
    for stream in [stdio::stdin(), stdio::stdout(), stdio::stderr()] {
        if tty || paths::kind(stream)? == FileType::Fifo {
            rustix::fs::fchown(stream, Some(Uid::from_raw(program.uid)), None)?;
        }
    }
    process::chdir(&program.cwd).context(format_args!("working directory {}", program.cwd.display()))?;
    // Fails for a folder outside the container's root.
    std::env::current_dir().context("working directory")?;
    if !rootless {
        sys::leave_session_keyring().context("cannot make a keyring")?;
    }
    sys::reset_signals(&[]);
    drop_privileges(program, rootless)?;
    executable::run(program)
}

fn open_terminal() -> io::Result<OwnedFd> {
    let master = rustix::fs::open("/dev/pts/ptmx", OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())?;
    pty::unlockpt(&master)?;
    let slave = pty::ioctl_tiocgptpeer(&master, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    process::ioctl_tiocsctty(&slave)?;
    stdio::dup2_stdin(&slave)?;
    stdio::dup2_stdout(&slave)?;
    stdio::dup2_stderr(&slave)?;
    Ok(master)
}

/// Takes on the program's user, capabilities and system call filter.
pub(crate) fn drop_privileges(program: &Program, rootless: bool) -> io::Result<()> {
    let named = program.capabilities.iter().filter_map(|name| CapabilitySet::from_name(name.strip_prefix("CAP_")?));
    let kept = named.collect::<CapabilitySet>() & thread::capabilities(None)?.permitted;
    if program.no_new_privileges {
        thread::set_no_new_privs(true)?;
    }
    // Without no-new-privileges this takes CAP_SYS_ADMIN, so it comes before that is dropped.
    if program.seccomp {
        sys::install_filter(&seccomp::bpf(&program.capabilities).map_err(io::Error::other)?)
            .context("cannot install the seccomp filter")?;
    }
    for capability in (0..64).map(|bit| CapabilitySet::from_bits_retain(1 << bit)).filter(|it| !kept.contains(*it)) {
        match thread::remove_capability_from_bounding_set(capability) {
            // Past the last one that this kernel has.
            Err(Errno::INVAL) => break,
            other => other.context("cannot drop a capability")?,
        }
    }
    if !rootless {
        let (uid, gid) = (Uid::from_raw(program.uid), Gid::from_raw(program.gid));
        let groups: Vec<Gid> = program.groups.iter().map(|group| Gid::from_raw(*group)).collect();
        thread::set_keep_capabilities(true)?;
        thread::set_thread_groups(&groups).context("cannot set the groups")?;
        thread::set_thread_res_gid(gid, gid, gid).context("cannot set the group")?;
        thread::set_thread_res_uid(uid, uid, uid).context("cannot set the user")?;
    }
    let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    thread::set_capabilities(None, sets).context("cannot set the capabilities")
}

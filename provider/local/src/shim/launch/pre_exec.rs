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
use seccompiler::sock_filter;

use super::executable;
use crate::linux::paths;
use crate::linux::seccomp;
use crate::linux::sys;
use crate::protocol::{Program, StdioFds};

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

/// Opens the null device of the container that this process is in.
pub(super) fn open_dev_null() -> io::Result<OwnedFd> {
    let flags = OFlags::RDWR | OFlags::NOFOLLOW | OFlags::NOCTTY | OFlags::CLOEXEC;
    let null = rustix::fs::open("/dev/null", flags, Mode::empty()).context("/dev/null")?;
    // A volume may have put anything there.
    if is_null(null.as_fd())? {
        Ok(null)
    } else {
        Err(io::Error::other("the container's /dev/null is not the null device"))
    }
}

fn is_null(fd: BorrowedFd<'_>) -> io::Result<bool> {
    let found = rustix::fs::fstat(fd)?;
    let device = FileType::from_raw_mode(found.st_mode) == FileType::CharacterDevice;
    Ok(device && found.st_rdev == rustix::fs::makedev(1, 3))
}

/// Puts `null` on the streams that have the machine's null device, whose mode a container could change.
pub(super) fn replace_null_streams(null: BorrowedFd<'_>) -> io::Result<()> {
    if is_null(stdio::stdin())? {
        stdio::dup2_stdin(null)?;
    }
    if is_null(stdio::stdout())? {
        stdio::dup2_stdout(null)?;
    }
    if is_null(stdio::stderr())? {
        stdio::dup2_stderr(null)?;
    }
    Ok(())
}

/// Puts a new terminal of the container's on this process's standard streams, and returns its other end.
pub(super) fn open_terminal() -> io::Result<OwnedFd> {
    let open = || {
        let master = rustix::fs::open("/dev/pts/ptmx", OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())?;
        pty::unlockpt(&master)?;
        let slave = pty::ioctl_tiocgptpeer(&master, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
        stdio::dup2_stdin(&slave)?;
        stdio::dup2_stdout(&slave)?;
        stdio::dup2_stderr(&slave)?;
        io::Result::Ok(master)
    };
    open().context("cannot open a terminal")
}

/// Leaves a process that is among the container's mounts with nothing that `program` may not have.
pub(super) fn confine(program: &Program, tty: bool, rootless: bool) -> io::Result<()> {
    // So that the user can open `/dev/stdout` and its like.
    for stream in [stdio::stdin(), stdio::stdout(), stdio::stderr()] {
        if tty || paths::kind(stream)? == FileType::Fifo {
            rustix::fs::fchown(stream, Some(Uid::from_raw(program.uid)), None)?;
        }
    }
    process::chdir(&program.cwd).context(format_args!("working directory {}", program.cwd.display()))?;
    // Fails for a folder outside the container's root.
    std::env::current_dir().context("working directory")?;
    sys::reset_signals(&[]);
    drop_privileges(program, rootless)
}

/// The program's own seccomp profile, if it has one.
pub(super) fn own_filter(program: &Program) -> Vec<sock_filter> {
    program.seccomp_filter.iter().map(|&(code, jt, jf, k)| sock_filter { code, jt, jf, k }).collect()
}

/// What [`drop_privileges`] leaves to a process only so that it can install [`own_filter`]. An `exec` drops it.
pub(super) fn capability_for_filter(program: &Program) -> CapabilitySet {
    let has_it = program.capabilities.iter().any(|name| name == "CAP_SYS_ADMIN");
    let needs_it = !program.seccomp_filter.is_empty() && !program.no_new_privileges && !has_it;
    if needs_it { CapabilitySet::SYS_ADMIN } else { CapabilitySet::empty() }
}

/// Installs `filter` and gives up that capability.
pub(super) fn install_filter_now(program: &Program, filter: &[sock_filter]) -> io::Result<()> {
    let (mut sets, spare) = (thread::capabilities(None)?, capability_for_filter(program));
    (sets.effective, sets.permitted) = (sets.effective - spare, sets.permitted - spare);
    sys::install_filter(filter).context("cannot install the seccomp profile")?;
    thread::set_capabilities(None, sets).context("the seccomp profile must allow capset")
}

/// Executes `program` in a session of its own. `filter` comes last, so it has to allow only `execve`.
pub(super) fn execute(program: &Program, tty: bool, filter: &[sock_filter]) -> io::Result<Infallible> {
    process::setsid().context("cannot start a session")?;
    if tty {
        process::ioctl_tiocsctty(stdio::stdin()).context("cannot take the terminal")?;
    }
    let install = || sys::install_filter(filter).context("cannot install the seccomp profile");
    executable::run(program, || if filter.is_empty() { Ok(()) } else { install() })
}

/// Takes on the program's user, capabilities and system call filter, and leaves the node's keyring.
pub(crate) fn drop_privileges(program: &Program, rootless: bool) -> io::Result<()> {
    if !rootless {
        sys::leave_session_keyring().context("cannot make a keyring")?;
    }
    let named = program.capabilities.iter().filter_map(|name| CapabilitySet::from_name(name.strip_prefix("CAP_")?));
    let ambient = [CapabilitySet::DAC_OVERRIDE, CapabilitySet::FOWNER].into_iter().filter(|_| program.owns_all_files);
    let kept = named.chain(ambient.clone()).collect::<CapabilitySet>() & thread::capabilities(None)?.permitted;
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
    if !program.as_account {
        let (uid, gid) = (Uid::from_raw(program.uid), Gid::from_raw(program.gid));
        let groups: Vec<Gid> = program.groups.iter().map(|group| Gid::from_raw(*group)).collect();
        thread::set_keep_capabilities(true)?;
        if !program.keeps_groups {
            thread::set_thread_groups(&groups).context("cannot set the groups")?;
        }
        thread::set_thread_res_gid(gid, gid, gid).context("cannot set the group")?;
        thread::set_thread_res_uid(uid, uid, uid).context("cannot set the user")?;
    }
    let kept = kept | capability_for_filter(program);
    let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: ambient.clone().collect() };
    thread::set_capabilities(None, sets).context("cannot set the capabilities")?;
    let raise = |capability| thread::configure_capability_in_ambient_set(capability, true);
    ambient.into_iter().try_for_each(raise).context("cannot set the ambient capabilities")
}

//! The system calls that have no safe wrapper.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};

use outrigger_fs::Context;
use rustix::process::Pid;
use rustix::thread::UnshareFlags;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

fn checked(result: impl Into<i64>) -> io::Result<()> {
    if result.into() < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Runs `child` in a copy of this process, which must have one thread. The copy ends when `child` returns.
pub(crate) fn fork(child: impl FnOnce()) -> io::Result<Pid> {
    // SAFETY: the spawner, its descendants and a program that has just started have one thread, so the copy holds no lock.
    let pid = unsafe { libc::fork() };
    checked(pid).context("fork")?;
    Pid::from_raw(pid).ok_or_else(|| exit(i32::from(catch_unwind(AssertUnwindSafe(child)).is_err())))
}

/// Replaces this process's program, or says why not. Unlike `execvp`, it hands no script without a `#!` to a shell.
pub(crate) fn execute(path: &CStr, arguments: &[CString], variables: &[CString]) -> io::Error {
    let list = |texts: &[CString]| texts.iter().map(|text| text.as_ptr()).chain([std::ptr::null()]).collect::<Vec<_>>();
    let (arguments, variables) = (list(arguments), list(variables));
    // SAFETY: both lists end with a null pointer, and they and their texts outlive the call.
    unsafe { libc::execve(path.as_ptr(), arguments.as_ptr(), variables.as_ptr()) };
    io::Error::last_os_error()
}

/// Ends a forked process without running what belongs to its parent.
pub(crate) fn exit(code: i32) -> ! {
    // SAFETY: takes no pointer.
    unsafe { libc::_exit(code) }
}

/// Closes every descriptor but the standard streams and `keep`. For a forked process, which drops no inherited owner.
pub(crate) fn close_all_but(keep: &[BorrowedFd<'_>]) {
    let mut kept: Vec<RawFd> = keep.iter().map(AsRawFd::as_raw_fd).chain([2, RawFd::MAX]).collect();
    kept.sort_unstable();
    for gap in kept.windows(2).filter(|pair| pair[1] - pair[0] > 1) {
        // SAFETY: the owners of these descriptors are in frames that a forked process never returns to.
        unsafe { libc::syscall(libc::SYS_close_range, gap[0] + 1, gap[1] - 1, 0) };
    }
}

/// Closes every descriptor. For a forked process that uses none again.
pub(crate) fn close_all() {
    // SAFETY: the owners of the descriptors are in frames that the caller never returns to.
    unsafe { libc::syscall(libc::SYS_close_range, 0, RawFd::MAX, 0) };
}

pub(crate) fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    // SAFETY: callers name namespaces only, never the descriptor table.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces) }?)
}

/// Makes a descriptor non-blocking, and has tokio watch it.
pub(crate) fn register(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    rustix::io::ioctl_fionbio(&fd, true)?;
    // SAFETY: the descriptor is owned, and no caller replaces it through `get_mut`.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

fn signal_set(signals: &[i32]) -> libc::sigset_t {
    // SAFETY: all zeroes is the empty set, and the pointer is to a local.
    unsafe {
        let mut set = std::mem::zeroed();
        for signal in signals {
            libc::sigaddset(&mut set, *signal);
        }
        set
    }
}

/// Unblocks every signal and gives it its default action, but for those `ignored`.
pub(crate) fn reset_signals(ignored: &[i32]) {
    // The C library refuses to touch its own two signals, which it leaves ignored in a process that it has spawned.
    let (default, no_old) = ([0u64; 4], std::ptr::null_mut::<u64>());
    // SAFETY: installs no handler. All zeroes is the kernel's default action, and each pointer outlives its call.
    unsafe {
        for signal in 1..=64 {
            libc::syscall(libc::SYS_rt_sigaction, signal, default.as_ptr(), no_old, size_of::<u64>());
        }
        for signal in ignored {
            libc::signal(*signal, libc::SIG_IGN);
        }
        libc::sigprocmask(libc::SIG_SETMASK, &signal_set(&[]), std::ptr::null_mut());
    }
}

/// A descriptor that becomes readable when a child ends.
pub(crate) fn child_signals() -> io::Result<OwnedFd> {
    let set = signal_set(&[libc::SIGCHLD]);
    // SAFETY: the set outlives both calls, and the new descriptor has no other owner.
    unsafe {
        checked(libc::sigprocmask(libc::SIG_BLOCK, &set, std::ptr::null_mut()))?;
        let fd = libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK);
        checked(fd).map(|()| OwnedFd::from_raw_fd(fd))
    }
}

/// Sends any signal, real-time ones too. A process that is gone needs none.
pub(crate) fn kill(pid: Pid, signal: i32) {
    // SAFETY: takes no pointer.
    unsafe { libc::kill(pid.as_raw_pid(), signal) };
}

/// Gives this process an empty session keyring in place of the one that it has inherited.
pub(crate) fn leave_session_keyring() -> io::Result<()> {
    let unnamed = std::ptr::null::<libc::c_char>();
    // SAFETY: the only pointer is null, which asks for a keyring with no name.
    match checked(unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, unnamed) }) {
        // The kernel has no keyrings, or a filter that the container inherits too forbids them.
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EPERM)) => Ok(()),
        other => other,
    }
}

/// Ends this process after `seconds`. Its children do not inherit that.
pub(crate) fn die_after(seconds: u32) {
    // SAFETY: takes no pointer.
    unsafe { libc::alarm(seconds) };
}

/// Adds `MOUNT_ATTR_` flags to a mount, and if `recursive` to those beneath it.
pub(crate) fn restrict_mount(mount: BorrowedFd<'_>, flags: u64, recursive: bool) -> io::Result<()> {
    set_mount(mount, libc::mount_attr { attr_set: flags, attr_clr: 0, propagation: 0, userns_fd: 0 }, recursive)
}

/// Shifts the owners of a detached mount's files as `user_namespace` shifts ids.
pub(crate) fn idmap_mount(mount: BorrowedFd<'_>, user_namespace: BorrowedFd<'_>) -> io::Result<()> {
    let userns_fd = user_namespace.as_raw_fd().unsigned_abs().into();
    set_mount(
        mount,
        libc::mount_attr { attr_set: libc::MOUNT_ATTR_IDMAP, attr_clr: 0, propagation: 0, userns_fd },
        false,
    )
}

fn set_mount(mount: BorrowedFd<'_>, attributes: libc::mount_attr, recursive: bool) -> io::Result<()> {
    let how = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    let (fd, size) = (mount.as_raw_fd(), size_of_val(&attributes));
    // SAFETY: the path and the attributes outlive the call, and the size is theirs.
    checked(unsafe { libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), how, &attributes, size) })
}

/// Brings up the interface `lo` of this process's network namespace.
pub(crate) fn raise_loopback() -> io::Result<()> {
    let socket = rustix::net::socket(rustix::net::AddressFamily::INET, rustix::net::SocketType::DGRAM, None)?;
    // SAFETY: all zeroes is a valid `ifreq`, which is what this request reads.
    checked(unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = (libc::IFF_UP | libc::IFF_LOOPBACK | libc::IFF_RUNNING) as _;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request)
    })
}

/// Installs a seccomp filter. Unlike `seccompiler`'s own call, it leaves no-new-privileges as it is.
pub(crate) fn install_filter(filter: &[seccompiler::sock_filter]) -> io::Result<()> {
    let len = u16::try_from(filter.len()).map_err(io::Error::other)?;
    let program = libc::sock_fprog { len, filter: filter.as_ptr().cast_mut().cast() };
    // SAFETY: both `sock_filter` types have the kernel's layout, and the kernel copies the program without writing it.
    checked(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &program) })
}

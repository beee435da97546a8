//! A timer with which the kernel ends this process, even while it is stopped or starved.
//!
//! No check in the process could do that: it may be stopped between the check and the act.

#![allow(unsafe_code)]

use std::io;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};

/// The time since the machine's start, which also passes while that is suspended.
pub(super) fn now() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

/// It lasts until the process ends or runs another program.
pub(super) struct KillTimer {
    id: usize,
    due: Mutex<Duration>,
}

extern "C" fn exit_at_once(_signal: libc::c_int) {
    // SAFETY: a signal handler may make this call.
    unsafe { libc::_exit(1) }
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

impl KillTimer {
    pub(super) fn new() -> io::Result<Self> {
        // SAFETY: the struct is plain numbers and pointers, for which zeros are valid.
        let mut event: libc::sigevent = unsafe { std::mem::zeroed() };
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGKILL);
        // The first process of a container gets from its own timers only signals that it handles.
        if rustix::process::getpid().is_init() {
            event.sigev_signo = libc::SIGALRM;
            // SAFETY: the handler has the type that the call expects, and touches nothing.
            unsafe { libc::signal(libc::SIGALRM, exit_at_once as *const () as libc::sighandler_t) };
        }
        let mut id = std::ptr::null_mut();
        // SAFETY: both pointers are to live values of the right types.
        check(unsafe { libc::timer_create(libc::CLOCK_BOOTTIME, &raw mut event, &raw mut id) })?;
        Ok(Self { id: id as usize, due: Mutex::default() })
    }

    pub(super) fn due(&self) -> Duration {
        *self.due.lock()
    }

    /// `at` is a time of [`now`], and replaces the last.
    pub(super) fn set(&self, at: Duration) -> io::Result<()> {
        *self.due.lock() = at;
        let it_value = libc::timespec { tv_sec: at.as_secs() as _, tv_nsec: at.subsec_nanos() as _ };
        let times = libc::itimerspec { it_interval: libc::timespec { tv_sec: 0, tv_nsec: 0 }, it_value };
        // SAFETY: the id is that of a timer which is never deleted, and the pointer is to a live value.
        check(unsafe { libc::timer_settime(self.id as _, libc::TIMER_ABSTIME, &raw const times, std::ptr::null_mut()) })
    }
}

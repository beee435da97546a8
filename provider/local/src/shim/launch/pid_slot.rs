//! Memory through which a child tells its parent the pid of a grandchild.
//!
//! A socket would not do: the grandchild is born with every descriptor, and whoever traces it could send another pid.

#![allow(unsafe_code)]

use std::io;
use std::sync::atomic::{AtomicI32, Ordering};

use rustix::process::Pid;

/// Never unmapped, since only a helper makes one.
pub(super) struct PidSlot(&'static AtomicI32);

impl PidSlot {
    pub(super) fn new() -> io::Result<Self> {
        let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
        // SAFETY: asks for new memory, at an address of the kernel's choice.
        let page = unsafe { libc::mmap(std::ptr::null_mut(), size_of::<AtomicI32>(), access, kind, -1, 0) };
        if page == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the page is aligned and zeroed, stays mapped, and is used only through this atomic.
        Ok(Self(unsafe { AtomicI32::from_ptr(page.cast()) }))
    }

    /// Runs `child` in a copy of this process that lacks the slot, and stores the copy's pid. `confine` goes just before,
    /// so that it need not allow the call that keeps the slot back.
    pub(super) fn fork(&self, confine: impl FnOnce() -> io::Result<()>, child: impl FnOnce()) -> io::Result<()> {
        // SAFETY: the address is that of the slot's own page. `child` is given no slot, and the copy ends with it.
        if unsafe { libc::madvise(self.0.as_ptr().cast(), size_of::<AtomicI32>(), libc::MADV_DONTFORK) } < 0 {
            return Err(io::Error::last_os_error());
        }
        confine()?;
        crate::linux::sys::fork(child).map(|pid| self.0.store(pid.as_raw_pid(), Ordering::SeqCst))
    }

    pub(super) fn get(&self) -> Option<Pid> {
        Pid::from_raw(self.0.load(Ordering::SeqCst))
    }
}

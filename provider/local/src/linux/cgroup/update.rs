//! New limits for a cgroup that is in use.

use std::io;

use super::{Cgroup, Limits};

impl Cgroup {
    /// Refuses to lower the memory limit to less than is in use, which would have the kernel kill a process.
    pub(crate) fn check_memory_use(&self, limits: Limits) -> io::Result<()> {
        let Some(limit) = limits.memory_bytes else { return Ok(()) };
        let old = self.read("memory", if self.unified() { "memory.max" } else { "memory.limit_in_bytes" })?;
        let used = self.usage()?.working_set_bytes;
        if limit < old.trim().parse().unwrap_or(u64::MAX) && limit <= used {
            return Err(io::Error::other(format!(
                "its new memory limit ({limit}) is below its current usage ({used})"
            )));
        }
        Ok(())
    }

    pub(crate) fn update(&self, limits: Limits) -> io::Result<()> {
        let files = limits.files(self.unified());
        // On version 1 the limit of memory may never pass that of memory and swap, so a rise goes the other way round.
        self.write(files.iter()).or_else(|_| self.write(files.iter().rev()))
    }
}

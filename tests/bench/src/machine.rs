//! The machine that the benchmark runs on.

use std::fs;

use anyhow::Result;

use crate::processes::{field, kib};

pub(crate) fn describe() -> Result<String> {
    let cpus = fs::read_to_string("/proc/cpuinfo")?;
    let system = rustix::system::uname();
    Ok(format!(
        "Measured from a machine with {} cores ({}), {:.0} GiB of memory and Linux {}, as {}.",
        std::thread::available_parallelism()?,
        field(&cpus, "model name").unwrap_or(std::env::consts::ARCH),
        kib(&fs::read_to_string("/proc/meminfo")?, "MemTotal").unwrap_or_default() / 1024.0 / 1024.0,
        system.release().to_string_lossy(),
        if rustix::process::geteuid().is_root() { "root" } else { "an ordinary user" },
    ))
}

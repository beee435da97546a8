//! `outrigger manual`: manual pages, made from the command line's own definition.

use std::path::Path;
use std::process::ExitCode;

use anyhow::Context as _;
use clap::Command;

pub(crate) fn write(command: Command, folder: &Path) -> anyhow::Result<ExitCode> {
    clap_mangen::generate_to(command, folder).with_context(|| format!("cannot write to {}", folder.display()))?;
    Ok(ExitCode::SUCCESS)
}

//! Shell completions and manual pages, made from the command line's own definition.

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Context as _;
use clap::Command;
use clap_complete::Shell;

pub(super) fn print_completion(mut command: Command, shell: Shell) -> anyhow::Result<ExitCode> {
    // The generator panics at a failed write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "outrigger", &mut script);
    std::io::stdout().write_all(&script).context("cannot print the script")?;
    Ok(ExitCode::SUCCESS)
}

pub(super) fn write_manual(command: Command, folder: &Path) -> anyhow::Result<ExitCode> {
    clap_mangen::generate_to(command, folder).with_context(|| format!("cannot write to {}", folder.display()))?;
    Ok(ExitCode::SUCCESS)
}

//! `outrigger completion`: a script for a shell, made from the command line's own definition.

use std::io::Write;
use std::process::ExitCode;

use anyhow::Context as _;
use clap::Command;
use clap_complete::Shell;

pub(crate) fn print(mut command: Command, shell: Shell) -> anyhow::Result<ExitCode> {
    // The generator panics at a failed write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "outrigger", &mut script);
    std::io::stdout().write_all(&script).context("cannot print the script")?;
    Ok(ExitCode::SUCCESS)
}

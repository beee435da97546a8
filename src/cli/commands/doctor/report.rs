//! One line for each check, as soon as it is known.

use std::cell::Cell;
use std::io::Write;
use std::process::ExitCode;

use crate::telemetry::error_chain;

#[derive(Default)]
pub(super) struct Report {
    failures: Cell<usize>,
}

impl Report {
    pub(super) fn ok(&self, check: &str, found: impl AsRef<str>) {
        print("ok", check, found.as_ref());
    }

    /// The node would work, with less than it could do.
    pub(super) fn warn(&self, check: &str, problem: impl AsRef<str>) {
        print("warn", check, problem.as_ref());
    }

    /// It cannot be found out from here.
    pub(super) fn skip(&self, check: &str, reason: impl AsRef<str>) {
        print("skip", check, reason.as_ref());
    }

    pub(super) fn fail(&self, check: &str, problem: impl AsRef<str>) {
        self.failures.update(|count| count + 1);
        print("FAIL", check, problem.as_ref());
    }

    pub(super) fn record(&self, check: &str, outcome: anyhow::Result<String>) {
        match outcome {
            Ok(found) => self.ok(check, found),
            Err(error) => self.fail(check, error_chain(&error)),
        }
    }

    pub(super) fn exit_code(self) -> ExitCode {
        match self.failures.get() {
            0 => return ExitCode::SUCCESS,
            1 => eprintln!("1 check has failed"),
            count => eprintln!("{count} checks have failed"),
        }
        ExitCode::FAILURE
    }
}

fn print(status: &str, check: &str, text: &str) {
    // A reader that has gone must not keep a check from clearing up.
    let _ = writeln!(std::io::stdout(), "{status:<5} {check:<16} {}", crate::telemetry::one_line(text));
}

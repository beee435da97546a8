//! Finding and executing a container's program, with the outcomes and texts that runc gives.

use std::convert::Infallible;
use std::ffi::CString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{Access, AtFlags, CWD};

use crate::linux::sys;
use crate::protocol::Program;

/// A volume's script is open for writing in any child that the node forked as it wrote it, until that child's `exec`.
const BUSY_TIMEOUT: Duration = Duration::from_secs(2);

/// Fails for a program that is not found. One that is found and cannot be executed counts as having run: it says why
/// on its standard error and ends with 1, which fails a probe.
pub(super) fn run(program: &Program, last_step: impl FnOnce() -> io::Result<()>) -> io::Result<Infallible> {
    let name = program.argv.first().ok_or_else(|| io::Error::other("no command is specified"))?;
    let folders = program.env.iter().find(|(name, _)| name == "PATH").map_or("", |(_, value)| value);
    let path = find(name, folders).map_err(|why| io::Error::other(format!("exec: {name:?}: {why}")))?;
    let arguments = program.argv.iter().map(|argument| CString::new(argument.as_str()));
    let variables = program.env.iter().map(|(name, value)| CString::new(format!("{name}={value}")));
    let (arguments, variables) = (arguments.collect::<Result<Vec<_>, _>>()?, variables.collect::<Result<Vec<_>, _>>()?);
    let (file, began) = (CString::new(path.as_os_str().as_bytes())?, Instant::now());
    last_step()?;
    let error = loop {
        let error = sys::execute(&file, &arguments, &variables);
        if error.kind() != io::ErrorKind::ExecutableFileBusy || began.elapsed() > BUSY_TIMEOUT {
            break error;
        }
        std::thread::sleep(Duration::from_millis(10));
    };
    let _ = io::stderr().write_all(format!("exec {}: {}\n", path.display(), as_go_says(&error)).as_bytes());
    sys::exit(1)
}

fn find(name: &str, folders: &str) -> Result<PathBuf, String> {
    if name.contains('/') {
        return check(Path::new(name)).map(|()| name.into());
    }
    let mut candidates = folders.split(':').map(|folder| Path::new(folder).join(name));
    candidates.find(|path| check(path).is_ok()).ok_or_else(|| "executable file not found in $PATH".into())
}

fn check(path: &Path) -> Result<(), String> {
    let found = path.metadata().map_err(|error| format!("stat {}: {}", path.display(), as_go_says(&error)))?;
    let may_execute = !found.is_dir() && rustix::fs::accessat(CWD, path, Access::EXEC_OK, AtFlags::EACCESS).is_ok();
    if may_execute { Ok(()) } else { Err("permission denied".into()) }
}

fn as_go_says(error: &io::Error) -> String {
    error.to_string().split(" (os error").next().unwrap_or_default().to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_looked_up_past_what_cannot_be_executed() {
        let top = tempfile::tempdir().unwrap();
        std::fs::write(top.path().join("sh"), "").unwrap();
        let folders = format!("/absent:{}:/bin", top.path().display());
        assert_eq!(find("sh", &folders).unwrap(), Path::new("/bin/sh"));
        assert_eq!(find("absent", &folders).unwrap_err(), "executable file not found in $PATH");
        assert_eq!(find("/absent", &folders).unwrap_err(), "stat /absent: no such file or directory");
        assert_eq!(find("/bin", &folders).unwrap_err(), "permission denied");
    }
}

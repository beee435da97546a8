//! Apptainer's own kinds of image: SIF files, and the folders that they unpack to.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use outrigger_contract::{Error, Image, Result};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio_util::sync::CancellationToken;

use super::program;
use crate::paths::AtPath;

const RUNSCRIPT: &str = ".singularity.d/runscript";
const EXTRACT_TIMEOUT: Duration = Duration::from_secs(3 * 3600);
const EXTRACT_POLL: Duration = Duration::from_millis(20);
const MAX_MESSAGE_BYTES: u64 = 1024;
/// What Apptainer or its shell sets in every container.
const NOT_THE_IMAGES: [&str; 7] = ["HOME", "PWD", "TERM", "PS1", "PROMPT_COMMAND", "SHLVL", "_"];

/// Apptainer's packages may bring their own `unsquashfs`, which is then newer than the site's.
async fn search_path() -> OsString {
    let facts = program::output(program::command("buildcfg")).await.unwrap_or_default();
    let (facts, mut path) = (String::from_utf8_lossy(&facts), OsString::new());
    for (name, below) in [("LIBEXECDIR=", "/apptainer/bin"), ("BINDIR=", "")] {
        facts.lines().filter_map(|line| line.strip_prefix(name)).for_each(|it| path.push(format!("{it}{below}:")));
    }
    path.push(std::env::var_os("PATH").unwrap_or_default());
    path.push(":/usr/sbin:/sbin");
    path
}

/// Unpacks the squashfs at `offset` of `file` into the new `folder`, and writes a log beside that. Blocks.
///
/// Given the file itself, an Apptainer that has neither setuid nor FUSE would do this at each start. And
/// `apptainer build` would run a file that it takes for a definition file.
#[expect(clippy::disallowed_methods, reason = "callers run this on a blocking thread")]
pub(in crate::agent) fn extract(file: &Path, offset: u64, folder: &Path, cancel: &CancellationToken) -> Result<()> {
    let (log, since, mut command) = (folder.with_extension("log"), Instant::now(), Command::new("unsquashfs"));
    command.env("PATH", tokio::runtime::Handle::current().block_on(search_path()));
    // By default its two queues take 512 MiB of the job's memory.
    command.args(["-no-progress", "-no-xattrs", "-da", "16", "-fr", "16", "-o", &offset.to_string(), "-d"]);
    command.args([folder, file]).process_group(0);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(&log).at(&log)?);
    let mut child = command.spawn().map_err(|error| {
        Error::retry(format!(
            "cannot run unsquashfs: {error}; load squashfs-tools 4.4 or later in the setting jobSetup"
        ))
    })?;
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        if cancel.is_cancelled() || since.elapsed() > EXTRACT_TIMEOUT {
            let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
        }
        std::thread::sleep(EXTRACT_POLL);
    };
    let mut words = Vec::new();
    File::open(&log).and_then(|log| log.take(MAX_MESSAGE_BYTES).read_to_end(&mut words)).at(&log)?;
    let failure = || format!("unsquashfs ended with {status}: {}", String::from_utf8_lossy(&words).trim());
    // With 2 it has only left out what takes root, such as devices. A failed write is fatal.
    if matches!(status.code(), Some(0 | 2)) { Ok(()) } else { Err(Error::retry(failure())) }
}

/// Gives `image` the run script and the variables of the folder `root`, if Apptainer has made that.
///
/// Scripts set the variables, so only a container can tell them. They are then a pod's to override, and `exec` has them.
pub(in crate::agent) async fn describe(mut image: Image, root: PathBuf) -> Result<Image> {
    let script = root.join(RUNSCRIPT);
    if tokio::fs::symlink_metadata(&script).await.if_present(&script)?.is_none() {
        return Ok(image);
    }
    let mut command = program::command("exec");
    command.args(program::ISOLATION).args(["--pid", "--home=/"]).arg(root).args(["cat", "/proc/self/environ"]);
    // For an image with no `cat`, Apptainer still sets all but `PATH` as the container starts.
    let text = program::output(command).await.unwrap_or_default();
    let is_the_images = |name: &str| {
        !NOT_THE_IMAGES.contains(&name) && !name.starts_with("APPTAINER") && !name.starts_with("SINGULARITY")
    };
    let variables = text.split(|byte| *byte == 0).filter_map(|entry| str::from_utf8(entry).ok()?.split_once('='));
    image.env = variables.filter(|(name, _)| is_the_images(name)).map(|(name, it)| (name.into(), it.into())).collect();
    image.entrypoint = vec![format!("/{RUNSCRIPT}")];
    Ok(image)
}

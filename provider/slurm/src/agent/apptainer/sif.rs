//! Apptainer's own kinds of image: SIF files, and the folders that they unpack to.

use std::fs::File;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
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

/// Unpacks `file` into the new `folder`, and uses the folder around that for its own files. Blocks.
///
/// Given the file itself, an Apptainer that has neither setuid nor FUSE would do this at each start.
#[expect(clippy::disallowed_methods, reason = "callers run this on a blocking thread")]
pub(in crate::agent) fn extract(file: &Path, folder: &Path, cancel: &CancellationToken) -> Result<()> {
    let (log, since, mut command) = (folder.with_extension("log"), Instant::now(), program::command("build"));
    command.args(["--notest", "--sandbox"]).args([folder, file]).env("APPTAINER_TMPDIR", folder.with_file_name(""));
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(&log).at(&log)?).process_group(0);
    let mut child = command.spawn().at(Path::new("apptainer"))?;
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
    let failure = || format!("`apptainer build` ended with {status}: {}", String::from_utf8_lossy(&words).trim());
    if status.success() { Ok(()) } else { Err(Error::retry(failure())) }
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

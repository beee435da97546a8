//! Starts the relay on the login host, having copied the program there if it is missing.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use outrigger_contract::{Connection, Error, Result};
use sha2::{Digest, Sha256};
use tokio::fs::File;
use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt, BufReader};
use tokio::process::Child;
use tokio::time::timeout;

use super::Settings;
use super::site_options::CLUSTERS;
use super::ssh::{LOGIN_TIMEOUT, login_error, shell, stderr_tail};
use crate::paths::{AtPath, quoted};
use crate::protocol::pod_folder::PODS;
use crate::protocol::{frames, mode, requests};

const COPY_TIMEOUT: Duration = Duration::from_secs(900);
/// Holds the ELF headers and the linker's build id.
const HEAD_BYTES: u64 = 64 << 10;
const COPY_BUFFER_BYTES: usize = 1 << 20;

/// The program to run on the cluster.
struct Program {
    path: PathBuf,
    file: File,
    length: u64,
    /// Differs between builds, so that running jobs keep theirs.
    name: String,
    /// As `uname -m` prints it.
    architecture: &'static str,
}

impl Program {
    async fn open(given: Option<&Path>) -> Result<Self> {
        let path = given.unwrap_or(Path::new("/proc/self/exe")).to_owned();
        let (mut file, mut head) = (File::open(&path).await.at(&path)?, Vec::new());
        (&mut file).take(HEAD_BYTES).read_to_end(&mut head).await.at(&path)?;
        file.rewind().await.at(&path)?;
        let meta = file.metadata().await.at(&path)?;
        let architecture = match (head.get(..4), head.get(18..20)) {
            (Some(b"\x7fELF"), Some([62, 0])) => "x86_64",
            (Some(b"\x7fELF"), Some([183, 0])) => "aarch64",
            (Some(b"\x7fELF"), Some([21, 0])) => "ppc64le",
            (Some(b"\x7fELF"), Some([243, 0])) => "riscv64",
            _ => return Err(Error::rejected(format!("{} is not a Linux program of a known kind", path.display()))),
        };
        let digest = Sha256::new().chain_update(head).chain_update(format!("{} {}", meta.len(), meta.mtime()));
        let digits = hex::encode(&digest.finalize()[..8]);
        Ok(Self {
            path,
            file,
            length: meta.len(),
            name: format!("outrigger-{}-{digits}", requests::VERSION),
            architecture,
        })
    }
}

/// One compound command, so that the shell has read all of it before anything follows on its input.
fn script(settings: &Settings, program: &Program) -> String {
    let cluster = settings.site_option(CLUSTERS).map(|name| quoted(Path::new(&name)));
    let cluster = cluster.map(|name| format!("export {}={name}; ", requests::CLUSTER_VARIABLE)).unwrap_or_default();
    let (work_dir, Program { name, length, architecture, .. }, relay) =
        (quoted(&settings.work_dir), program, mode::RELAY);
    format!(
        r#"{{
umask 077; work={work_dir}; agent="$work/bin/{name}"
mkdir -p "$work/bin" "$work/{PODS}" && chmod 700 "$work/bin" "$work/{PODS}" || {{ echo outrigger-step refused; exit 1; }}
echo "outrigger-step $(uname -m) $(getconf GNU_LIBC_VERSION 2>/dev/null || echo no glibc)"
[ "$(uname -m)" = {architecture} ] || exit 1
if [ ! -x "$agent" ]; then
    echo outrigger-step send
    head -c {length} >"$agent.$$" && [ "$(wc -c <"$agent.$$")" -eq {length} ] && chmod 700 "$agent.$$" &&
        mv -f "$agent.$$" "$agent" || {{ rm -f "$agent.$$"; exit 1; }}
fi
echo outrigger-step start
{cluster}exec "$agent" {relay}
}}
"#
    )
}

/// A relay that has printed its greeting.
pub(super) struct RunningRelay {
    /// Killed when it is dropped.
    pub(super) process: Child,
    pub(super) streams: Box<dyn Connection>,
    pub(super) architecture: &'static str,
}

/// A failure that retrying cannot fix is [rejected](Error::rejected).
pub(super) async fn start(settings: &Settings) -> Result<RunningRelay> {
    let rejected = |error: Error| Error::rejected(format!("agentBinary: {error}")).with_source(error);
    let mut program = Program::open(settings.agent_binary.as_deref()).await.map_err(rejected)?;
    let mut shell = shell(settings);
    shell.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let name = shell.as_std().get_program().display().to_string();
    let mut process =
        shell.spawn().map_err(|error| Error::rejected(format!("cannot run {name}: {error}")).with_source(error))?;
    let pipes = process.stdin.take().zip(process.stdout.take()).zip(process.stderr.take());
    let ((mut input, output), errors) = pipes.ok_or_else(|| frames::connection_error("no pipes"))?;
    let (mut output, stderr_tail) = (BufReader::new(output), tokio::spawn(stderr_tail(errors)));
    let last_errors = async || {
        timeout(Duration::from_secs(2), stderr_tail).await.ok().and_then(Result::ok).unwrap_or("no answer".into())
    };
    let mut expect = async |marker| timeout(LOGIN_TIMEOUT, frames::skip_to(marker, &mut output)).await.ok().flatten();

    // If this fails, so does the next step, which says why.
    let _ = input.write_all(script(settings, &program).as_bytes()).await;
    let Some(machine) = expect("outrigger-step").await else {
        return Err(login_error(&last_errors().await));
    };
    let Some((architecture, library)) = machine.split_once(' ') else {
        return Err(Error::rejected(format!("workDir cannot be made the account's own: {}", last_errors().await)));
    };
    let remedy = "set agentBinary to a build of the same version for the cluster";
    if architecture != program.architecture {
        let (path, own) = (program.path.display(), program.architecture);
        return Err(Error::rejected(format!("the login host is {architecture}, and {path} is for {own}: {remedy}")));
    }
    let mut step = expect("outrigger-step").await;
    if step.as_deref() == Some("send") {
        tracing::info!("copying the agent to {}/bin/{}", settings.work_dir.display(), program.name);
        let mut source = BufReader::with_capacity(COPY_BUFFER_BYTES, &mut program.file);
        let _ = timeout(COPY_TIMEOUT, tokio::io::copy_buf(&mut source, &mut input)).await;
        step = expect("outrigger-step").await;
    }
    if step.is_none() {
        return Err(Error::retry(format!("cannot copy the agent to workDir: {}", last_errors().await)));
    }
    match expect(requests::GREETING).await {
        Some(version) if version == requests::VERSION => Ok(RunningRelay {
            process,
            streams: Box::new(tokio::io::join(output, input)),
            architecture: program.architecture,
        }),
        Some(version) => {
            Err(Error::rejected(format!("the agent is {version}, the node {}: {remedy}", requests::VERSION)))
        }
        None => {
            let code =
                timeout(Duration::from_secs(2), process.wait()).await.ok().and_then(|status| status.ok()?.code());
            let message =
                format!("the agent does not run on the login host, which has {library}: {}", last_errors().await);
            // 255 is ssh's own failure. The others are the shell's and the loader's.
            Err(if matches!(code, Some(1..255)) {
                Error::rejected(format!("{message}: {remedy}"))
            } else {
                Error::retry(message)
            })
        }
    }
}

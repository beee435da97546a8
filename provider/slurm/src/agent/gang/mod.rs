//! A gang's job. Its first process, the launcher, starts one job step with a member's supervisor on each compute node.
//!
//! They exchange lines through the step's standard streams, so nothing polls a file and no port is opened.

mod container_edits;
mod launcher;
mod member;

use std::ffi::OsString;
use std::net::IpAddr;

use futures::{Stream, StreamExt};
use outrigger_contract::{Cause, Error, Result};
use rustix::process::Signal;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_util::codec::{AnyDelimiterCodec, FramedRead};

pub(super) use self::container_edits::MemberEdits;
pub(crate) use self::launcher::launch;
pub(crate) use self::member::{clean_up, supervise};
use crate::protocol::pod_folder::PodFolder;

/// In a member's scratch folder: a [`GangState`], which its supervisor writes for its agent.
pub(super) const STATE: &str = "gang.json";
/// In the same folder, once the agent has seen its pod succeed.
pub(super) const SUCCEEDED: &str = "succeeded";
/// What an agent sends its supervisor when its pod has failed.
pub(super) const FAILED_SIGNAL: Signal = Signal::USR1;
/// Sets a message apart from what a site's prolog prints.
const MARKER: &str = "outrigger-gang ";
const MAX_LINE_BYTES: usize = 1 << 20;

/// Slurm passes a task's line on whole only up to 1,024 bytes, which this stays below.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Member {
    pod: String,
    hostname: Option<String>,
    subdomain: Option<String>,
    address: IpAddr,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct GangState {
    members: Vec<Member>,
    /// This pod's place in `members`.
    index: usize,
    mpi_ranks: u32,
    /// Why the pod must stop.
    pub(super) stop: Option<Cause>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum ToLauncher {
    Ready(usize, Member),
    /// Sent at once, since its peers may soon fail for want of it.
    Failed(usize),
    Ended {
        index: usize,
        has_succeeded: bool,
        has_status: bool,
    },
    /// The exit code of `srun`.
    StepEnded(i32),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum ToMembers {
    Start(Vec<Member>),
    /// For all but the member that was lost first.
    Stop(usize, Cause),
    Signal(i32),
}

/// The arguments of a gang's modes: the MPI ranks of each pod or 0, and then the pods' folders.
fn parse_arguments(arguments: &[OsString]) -> Result<(u32, Vec<PodFolder>)> {
    let ranks = arguments.first().and_then(|ranks| ranks.to_str()?.parse().ok());
    let pods = arguments.iter().skip(1).map(|path| PodFolder(path.into())).collect();
    Ok((ranks.ok_or_else(|| Error::rejected("this mode is for the inside of a gang's job"))?, pods))
}

async fn send(output: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> Result<()> {
    let text = serde_json::to_string(message).map_err(std::io::Error::from)?;
    output.write_all(format!("{MARKER}{text}\n").as_bytes()).await?;
    Ok(output.flush().await?)
}

fn messages<T: DeserializeOwned>(input: impl AsyncRead + Unpin) -> impl Stream<Item = T> + Unpin {
    let lines = FramedRead::new(input, AnyDelimiterCodec::new_with_max_length(vec![b'\n'], Vec::new(), MAX_LINE_BYTES));
    let parse = |line: &[u8]| serde_json::from_str(String::from_utf8_lossy(line).split_once(MARKER)?.1).ok();
    lines.filter_map(move |line| std::future::ready(line.ok().and_then(|line| parse(&line)))).fuse()
}

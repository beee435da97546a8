//! The bridge: a job step that copies between its standard streams and the agent's socket.

use std::os::fd::AsRawFd;
use std::path::PathBuf;

use outrigger_contract::Result;
use tokio::fs::File;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

use super::SOCKET;
use crate::paths::AtPath;
use crate::protocol::frames;
use crate::protocol::session::BRIDGE_GREETING;

/// Joins this process's standard streams to the agent whose folder is `scratch`. `srun` starts it inside the job.
pub(crate) async fn bridge(scratch: PathBuf) -> Result<()> {
    // Through a descriptor, since a socket's path may have only 107 bytes.
    let folder = File::open(&scratch).await.at(&scratch)?;
    let agent = UnixStream::connect(format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd())).await.at(&scratch)?;
    let ((mut from_agent, mut to_agent), mut input, mut output) =
        (agent.into_split(), tokio::io::stdin(), tokio::io::stdout());
    output.write_all(format!("{BRIDGE_GREETING}\n").as_bytes()).await?;
    output.flush().await?;
    let down = async {
        // An agent that reads no more may still have something to say.
        if frames::copy_flushing(&mut input, &mut to_agent).await.is_err() {
            std::future::pending::<()>().await;
        }
    };
    tokio::select! {
        () = down => {}
        _ = frames::copy_flushing(&mut from_agent, &mut output) => {}
    }
    Ok(output.flush().await?)
}

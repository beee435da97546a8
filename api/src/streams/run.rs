//! `/run`: a command and its output in one plain request.

use axum::extract::{Path, Query, State};
use outrigger_contract::{Error, Reader, Result, Streams};
use tokio::io::AsyncReadExt;

use crate::error::HttpError;
use crate::limits::RUN_OUTPUT_BYTES;
use crate::node::OpenStream;
use crate::routes::Shared;
use crate::target::{Parameters, Target};

pub(crate) async fn run(
    State(api): Shared,
    Path(target): Path<Target>,
    Query(parameters): Query<Parameters>,
) -> Result<Vec<u8>, HttpError> {
    let line = parameters.first("cmd").filter(|line| !line.is_empty());
    let line = line.ok_or_else(|| HttpError::bad_request("you must specify cmd in the query"))?;
    let command: Vec<_> = line.split(' ').map(String::from).collect();
    let (uid, pod) = target.require(&*api.node)?;
    let attempt = target.running_attempt(&pod)?;

    let _open = OpenStream::on(&api.node);
    let streams = Streams { stdout: true, stderr: true, ..Streams::default() };
    let process = api.node.access().exec(&uid, &attempt, &command, streams).await?;
    match tokio::try_join!(process.exit, collect(process.stdout), collect(process.stderr))? {
        (0, stdout, stderr) => Ok([stdout, stderr].concat()),
        (code, _, stderr) => Err(HttpError::internal(format!(
            "command '{line}' exited with {code}: {}",
            String::from_utf8_lossy(&stderr)
        ))),
    }
}

async fn collect(reader: Option<Reader>) -> Result<Vec<u8>> {
    let mut output = Vec::new();
    if let Some(reader) = reader
        && reader.take(RUN_OUTPUT_BYTES as u64 + 1).read_to_end(&mut output).await? > RUN_OUTPUT_BYTES
    {
        return Err(Error::rejected(format!("the command has printed over {RUN_OUTPUT_BYTES} bytes: use exec")));
    }
    Ok(output)
}

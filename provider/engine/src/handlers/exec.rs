//! A command as a probe or hook.

use std::pin::pin;

use futures::future::{join, maybe_done};
use outrigger_contract::{Reader, Streams};
use tokio::io::AsyncReadExt;

use super::{HandlerResult, HandlerRunner, OUTPUT_LIMIT, Purpose};

pub(super) async fn run(runner: &HandlerRunner, command: &[String], purpose: Purpose) -> HandlerResult {
    let streams = Streams { stdout: true, stderr: true, ..Streams::default() };
    let process = match runner.access.exec(&runner.uid, &runner.attempt, command, streams).await {
        Ok(process) => process,
        Err(error) => return HandlerResult::Unknown(error.to_string()),
    };
    let (mut exit, mut streams) = (process.exit, pin!(maybe_done(join(drain(process.stdout), drain(process.stderr)))));
    let exit = tokio::select! {
        exit = &mut exit => exit,
        () = &mut streams => exit.await,
    };
    // A child that the command has left behind may hold the streams open, which must not time a probe out.
    if purpose == Purpose::Hook || exit != Ok(0) {
        streams.as_mut().await;
    }
    match exit {
        Ok(0) => HandlerResult::Success,
        Ok(_) => {
            let (mut output, errors) = streams.take_output().unwrap_or_default();
            output.extend(errors);
            output.truncate(OUTPUT_LIMIT);
            HandlerResult::Failure(String::from_utf8_lossy(&output).into_owned())
        }
        Err(error) => HandlerResult::Unknown(error.to_string()),
    }
}

/// Keeps the start, and reads the rest so that the command never blocks on its output.
async fn drain(stream: Option<Reader>) -> Vec<u8> {
    let mut kept = Vec::new();
    if let Some(mut stream) = stream
        && (&mut stream).take(OUTPUT_LIMIT as u64).read_to_end(&mut kept).await.is_ok_and(|read| read == OUTPUT_LIMIT)
    {
        // The exit code decides, whatever becomes of the output.
        let _ = tokio::io::copy(&mut stream, &mut tokio::io::sink()).await;
    }
    kept
}

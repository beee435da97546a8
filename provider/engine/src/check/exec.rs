//! A command as a probe or hook.

use outrigger_contract::{Reader, Streams};
use tokio::io::AsyncReadExt;

use super::{OUTPUT_LIMIT, Subject, Verdict};

pub(super) async fn run(subject: &Subject, command: &[String]) -> Verdict {
    let streams = Streams { stdout: true, stderr: true, ..Streams::default() };
    let process = match subject.access.exec(&subject.uid, &subject.attempt, command, streams).await {
        Ok(process) => process,
        Err(error) => return Verdict::Error(error.to_string()),
    };
    let (exit, mut output, errors) = tokio::join!(process.exit, drain(process.stdout), drain(process.stderr));
    match exit {
        Ok(0) => Verdict::Pass,
        Ok(_) => {
            output.extend(errors);
            output.truncate(OUTPUT_LIMIT);
            Verdict::Failure(String::from_utf8_lossy(&output).into_owned())
        }
        Err(error) => Verdict::Error(error.to_string()),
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

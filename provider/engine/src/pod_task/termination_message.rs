//! The end of a failed container's log as its termination message.

use std::time::Duration;

use futures::TryStreamExt;
use outrigger_contract::{AttemptId, Exit, LogRequest, Result};

use super::PodHandle;
use crate::guard::within;

const MAX_LINES: u64 = 80;
const MAX_BYTES: usize = 2048;
/// The report of the container's end waits for this.
const READ_TIMEOUT: Duration = Duration::from_secs(5);

/// `terminationMessagePolicy: FallbackToLogsOnError`.
pub(super) async fn fall_back_to_logs(handle: &PodHandle, attempt: &AttemptId, exit: &mut Exit) {
    if exit.code != 0 && exit.message.is_empty() {
        exit.message = match within("logs", READ_TIMEOUT, || tail(handle, attempt)).await {
            Ok(tail) => String::from_utf8_lossy(&tail).into(),
            Err(error) => format!("Error on reading termination message from logs: {error}").into(),
        };
    }
}

async fn tail(handle: &PodHandle, attempt: &AttemptId) -> Result<Vec<u8>> {
    let mut request = LogRequest::default();
    request.tail = Some(MAX_LINES);
    let mut batches = handle.runtime.logs(&handle.uid, attempt, request).await?;
    let mut tail = Vec::new();
    while let Some(batch) = batches.try_next().await? {
        batch.iter().for_each(|record| tail.extend_from_slice(&record.text));
        tail.drain(..tail.len().saturating_sub(MAX_BYTES));
    }
    Ok(tail)
}

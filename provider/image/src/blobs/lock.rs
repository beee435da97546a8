//! Waits for a lock whose holder may be a suspended job.

use std::fs::{File, TryLockError};
use std::time::{Duration, Instant};

const MAX_PAUSE: Duration = Duration::from_millis(50);

/// Goes on without the lock once `gives_up`, given the time so far, or if the file system has no locks. Blocks.
pub(super) fn wait(file: &File, take: fn(&File) -> Result<(), TryLockError>, gives_up: impl Fn(Duration) -> bool) {
    let since = Instant::now();
    while matches!(take(file), Err(TryLockError::WouldBlock)) && !gives_up(since.elapsed()) {
        std::thread::sleep(MAX_PAUSE.min(since.elapsed()));
    }
}

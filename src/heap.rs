//! Keeps the heap close to what is in use. By itself, the C library holds on to all that a burst has taken.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

const QUIET: Duration = Duration::from_millis(500);
/// A node that is never quiet tidies this often.
const LONGEST_PERIOD: Duration = Duration::from_secs(30);

/// Hands free pages back to the kernel after each spell of `activity`, and costs nothing between them.
pub(crate) async fn tidy_after(activity: Arc<Notify>) {
    loop {
        activity.notified().await;
        let began = Instant::now();
        loop {
            sleep(QUIET).await;
            if timeout(QUIET, activity.notified()).await.is_err() || began.elapsed() > LONGEST_PERIOD {
                break;
            }
        }
        trim();
    }
}

/// Lets threads share one heap. Each that has blocked once would otherwise keep its own.
#[allow(unsafe_code, reason = "the C library's allocator has no safe interface")]
pub(crate) fn share_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `mallopt` takes no pointers and locks what it changes.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

#[allow(unsafe_code, reason = "the C library's allocator has no safe interface")]
fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` takes no pointers, and gives back only pages that are free.
    unsafe {
        libc::malloc_trim(0);
    }
}

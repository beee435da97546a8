//! Keeps the heap close to what is in use. By itself, the C library holds on to all that a burst has taken.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

const IDLE_TIME: Duration = Duration::from_millis(500);
/// A node that is never idle trims its heap this often.
const MAX_PERIOD: Duration = Duration::from_secs(30);

/// Hands free pages back to the kernel after each burst of `activity`, and costs nothing between them.
pub(crate) async fn trim_after(activity: Arc<Notify>) {
    loop {
        activity.notified().await;
        let began = Instant::now();
        loop {
            sleep(IDLE_TIME).await;
            if timeout(IDLE_TIME, activity.notified()).await.is_err() || began.elapsed() > MAX_PERIOD {
                break;
            }
        }
        trim();
    }
}

/// Makes all threads share one malloc arena. Otherwise each gets its own, which keeps its free pages.
#[allow(unsafe_code, reason = "the C library's allocator has no safe interface")]
pub(crate) fn use_one_arena() {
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

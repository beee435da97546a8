//! Measures a pod that has a storage limit, and records its eviction.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use outrigger_contract::{Cause, ErrorKind, Event};
use tokio::time::{Instant, sleep};

use super::PodHandle;
use super::slow_calls::Call;
use crate::guard::within;
use crate::storage_limits::StorageLimits;

/// As on a kubelet.
const MIN_PAUSE: Duration = Duration::from_secs(10);
/// A measurement that takes longer is slow. Each of the others takes at most a thousandth of the time.
const SLOW_MEASUREMENT: Duration = Duration::from_millis(10);
/// All slow measurements together take at most one part in this many of the time.
const PAUSE_FACTOR: u32 = 10;
/// The pod goes on writing while its eviction is recorded.
const RECORD_TIMEOUT: Duration = Duration::from_secs(10);

/// Counts a pod among those whose latest measurement was slow, until it is dropped.
struct SlowPod<'a>(&'a AtomicU32);

impl<'a> SlowPod<'a> {
    fn join(count: &'a AtomicU32) -> Self {
        count.fetch_add(1, Ordering::Relaxed);
        Self(count)
    }

    /// The slow pods share the time equally, and none waits for another.
    fn pause_after(&self, took: Duration) -> Duration {
        took.saturating_mul(PAUSE_FACTOR.saturating_mul(self.0.load(Ordering::Relaxed)))
    }
}

impl Drop for SlowPod<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Returns why the pod must be evicted, once that has been recorded. `None` if the runtime cannot measure.
pub(super) async fn until_over_limit(handle: Arc<PodHandle>, limits: StorageLimits) -> Option<Cause> {
    let mut pause = MIN_PAUSE;
    let mut slow_pod = None;
    loop {
        sleep(pause).await;
        let began = Instant::now();
        let measure = handle.call(Call::new("disk_usage"), || handle.runtime.disk_usage(&handle.uid));
        match Box::pin(measure).await.map(|usage| limits.exceeded_by(&usage)) {
            Ok(Some(cause)) => {
                Box::pin(record_eviction(&handle, &cause)).await;
                return Some(cause);
            }
            Ok(None) => {}
            Err(error) if error.kind() == ErrorKind::Unsupported => return None,
            // There is no sandbox yet.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => {
                let message = format!("cannot measure the pod's use of local storage: {error}");
                handle.reporter.event(Event::warning(Cause::PROVIDER_FAILED, message));
            }
        }
        let took = began.elapsed();
        drop(slow_pod.take());
        slow_pod = (took > SLOW_MEASUREMENT).then(|| SlowPod::join(&handle.runtime.slowly_measured_pods));
        pause = slow_pod.as_ref().map_or(MIN_PAUSE, |pod| pod.pause_after(took).max(MIN_PAUSE));
    }
}

/// A failure does not hold the eviction up: the disk may be full until the pod is gone.
pub(super) async fn record_eviction(handle: &PodHandle, cause: &Cause) {
    let record = || handle.runtime.record_eviction(&handle.uid, cause);
    if let Err(error) = within("record_eviction", RECORD_TIMEOUT, record).await {
        tracing::warn!(k8s.pod.uid = %handle.uid, %error, "cannot record the pod's eviction");
    }
}

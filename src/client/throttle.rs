//! The optional cap on the rate of requests to the API server.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

/// A token bucket. Callers pass in the order in which they came, and one that gives up takes no token.
pub(crate) struct Throttle {
    interval: Duration,
    /// How long an empty bucket takes to fill.
    depth: Duration,
    full_at: Mutex<Instant>,
}

impl Throttle {
    /// `rate` must be at least 1.
    pub(crate) fn new(rate: f64, burst: u16) -> Self {
        let interval = Duration::from_secs(1).div_f64(rate);
        Self { interval, depth: interval * burst.into(), full_at: Mutex::new(Instant::now()) }
    }

    /// Leases, Nodes and watches are not throttled. A late lease gets the node's pods evicted, a late read of the Node
    /// gets a pod rejected, and a watch is only one request in minutes.
    pub(crate) fn is_exempt(uri: &http::Uri) -> bool {
        let is_watch = uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "watch=true"));
        is_watch || ["/apis/coordination.k8s.io/", "/api/v1/nodes/"].iter().any(|start| uri.path().starts_with(start))
    }

    pub(crate) async fn acquire(&self) {
        let mut full_at = self.full_at.lock().await;
        let now = Instant::now();
        let next = now.max(*full_at) + self.interval;
        if let Some(wait) = (next - now).checked_sub(self.depth).filter(|wait| !wait.is_zero()) {
            sleep_until(now + wait).await;
        }
        *full_at = next;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_goes_at_once_and_the_rest_at_the_rate() {
        let throttle = Throttle::new(10.0, 3);
        for _ in 0..2 {
            let (began, mut times) = (Instant::now(), Vec::new());
            for _ in 0..5 {
                throttle.acquire().await;
                times.push(began.elapsed().as_millis());
            }
            assert_eq!(times, [0, 0, 0, 100, 200]);
            tokio::time::sleep(Duration::from_secs(60)).await;
        }
    }

    #[test]
    fn only_leases_nodes_and_watches_are_exempt() {
        let is_exempt = |uri: &str| Throttle::is_exempt(&uri.parse().unwrap());
        assert!(is_exempt("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/n?"));
        assert!(is_exempt("/api/v1/pods?&watch=true&timeoutSeconds=290"));
        assert!(is_exempt("/api/v1/nodes/n"));
        assert!(!is_exempt("/api/v1/namespaces/n/pods/p/status?"));
    }
}

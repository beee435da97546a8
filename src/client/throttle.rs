//! The optional cap on the rate of requests to the API server.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

/// A token bucket. Callers pass in the order in which they came, and one that gives up takes no token.
pub(crate) struct Throttle {
    interval: Duration,
    /// The time that a full bucket stands for.
    depth: Duration,
    full_at: Mutex<Instant>,
}

impl Throttle {
    /// `rate` must be at least 1.
    pub(crate) fn new(rate: f64, burst: u16) -> Self {
        let interval = Duration::from_secs(1).div_f64(rate);
        Self { interval, depth: interval * burst.into(), full_at: Mutex::new(Instant::now()) }
    }

    /// A late lease would get the node's pods evicted, a late read of its Node a pod refused, and a watch is one request
    /// for minutes.
    pub(crate) fn spares(uri: &http::Uri) -> bool {
        let is_watch = uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "watch=true"));
        is_watch || ["/apis/coordination.k8s.io/", "/api/v1/nodes/"].iter().any(|start| uri.path().starts_with(start))
    }

    pub(crate) async fn pass(&self) {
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
                throttle.pass().await;
                times.push(began.elapsed().as_millis());
            }
            assert_eq!(times, [0, 0, 0, 100, 200]);
            tokio::time::sleep(Duration::from_secs(60)).await;
        }
    }

    #[test]
    fn only_leases_nodes_and_watches_are_spared() {
        let spares = |uri: &str| Throttle::spares(&uri.parse().unwrap());
        assert!(spares("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/n?"));
        assert!(spares("/api/v1/pods?&watch=true&timeoutSeconds=290"));
        assert!(spares("/api/v1/nodes/n"));
        assert!(!spares("/api/v1/namespaces/n/pods/p/status?"));
    }
}

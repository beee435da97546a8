//! Gives every call to the backend a deadline, and turns a panic in it into an error.

use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use outrigger_contract::{
    Access, AttemptId, Backend, Connection, DesiredPod, DiskUsage, Error, LogBatches, LogRequest, Manifest,
    NodeIdentity, NodeProfile, PodRef, PodUid, Process, Provider, Result, Streams, Support, UsageReport,
};

/// For calls that create, delete or walk files.
const WORK_TIMEOUT: Duration = Duration::from_secs(300);
/// For opening a stream, which may then last any time. A remote backend may have to log in first.
const OPEN_TIMEOUT: Duration = Duration::from_secs(120);
/// For what is asked again every few seconds.
const QUERY_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct GuardedProvider(Arc<dyn Provider>);

impl GuardedProvider {
    pub(crate) fn wrap(provider: Arc<dyn Provider>) -> Arc<dyn Provider> {
        Arc::new(Self(provider))
    }
}

/// A call that passes its deadline is dropped. As after a panic, its outcome is unknown, so the error is temporary.
async fn guard<T, F: Future<Output = Result<T>>>(name: &str, limit: Duration, call: impl FnOnce() -> F) -> Result<T> {
    // It is made inside, since a method can panic before it has returned its future.
    let call = AssertUnwindSafe(async { call().await }).catch_unwind();
    match tokio::time::timeout(limit, call).await {
        Ok(Ok(outcome)) => outcome,
        Ok(Err(_panic)) => Err(Error::retry(format!("the backend panicked in {name}; see the node's log"))),
        Err(elapsed) => {
            let message = format!("the backend did not finish {name} within {} s", limit.as_secs());
            Err(Error::retry(message).with_source(elapsed))
        }
    }
}

#[async_trait]
#[deny(clippy::missing_trait_methods, reason = "a default method would hide the backend's own")]
impl Provider for GuardedProvider {
    async fn apply(&self, pod: DesiredPod) -> Result<()> {
        guard("apply", WORK_TIMEOUT, || self.0.apply(pod)).await
    }

    async fn acknowledge(&self, uid: &PodUid) -> Result<()> {
        guard("acknowledge", WORK_TIMEOUT, || self.0.acknowledge(uid)).await
    }
}

#[async_trait]
#[deny(clippy::missing_trait_methods, reason = "a default method would hide the backend's own")]
impl Backend for GuardedProvider {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn support(&self) -> Support {
        self.0.support()
    }

    fn is_simulated(&self) -> bool {
        self.0.is_simulated()
    }

    fn is_linux_only(&self) -> bool {
        self.0.is_linux_only()
    }

    async fn recover(&self, node: &NodeIdentity) -> Result<Vec<PodRef>> {
        guard("recover", WORK_TIMEOUT, || self.0.recover(node)).await
    }

    async fn remove(&self, uid: &PodUid) -> Result<()> {
        guard("remove", WORK_TIMEOUT, || self.0.remove(uid)).await
    }

    async fn profile(&self) -> Result<NodeProfile> {
        guard("profile", QUERY_TIMEOUT, || self.0.profile()).await
    }

    async fn reclaim_disk(&self) -> Result<()> {
        guard("reclaim_disk", WORK_TIMEOUT, || self.0.reclaim_disk()).await
    }

    async fn create_volume(&self, name: &str) -> Result<PathBuf> {
        guard("create_volume", WORK_TIMEOUT, || self.0.create_volume(name)).await
    }

    async fn delete_volume(&self, name: &str) -> Result<()> {
        guard("delete_volume", WORK_TIMEOUT, || self.0.delete_volume(name)).await
    }
}

#[async_trait]
#[deny(clippy::missing_trait_methods, reason = "a default method would hide the backend's own")]
impl Access for GuardedProvider {
    async fn logs(&self, uid: &PodUid, attempt: &AttemptId, request: LogRequest) -> Result<LogBatches> {
        guard("logs", OPEN_TIMEOUT, || self.0.logs(uid, attempt, request)).await
    }

    async fn exec(&self, uid: &PodUid, attempt: &AttemptId, command: &[String], streams: Streams) -> Result<Process> {
        guard("exec", OPEN_TIMEOUT, || self.0.exec(uid, attempt, command, streams)).await
    }

    async fn attach(&self, uid: &PodUid, attempt: &AttemptId, streams: Streams) -> Result<Process> {
        guard("attach", OPEN_TIMEOUT, || self.0.attach(uid, attempt, streams)).await
    }

    async fn dial(&self, uid: &PodUid, host: Option<&str>, port: u16) -> Result<Box<dyn Connection>> {
        guard("dial", OPEN_TIMEOUT, || self.0.dial(uid, host, port)).await
    }

    async fn usage(&self) -> Result<UsageReport> {
        guard("usage", QUERY_TIMEOUT, || self.0.usage()).await
    }

    async fn usage_of_node(&self, node: &str, pods: &[Manifest]) -> Result<UsageReport> {
        guard("usage", QUERY_TIMEOUT, || self.0.usage_of_node(node, pods)).await
    }

    async fn disk_usage(&self, uid: &PodUid) -> Result<DiskUsage> {
        guard("disk_usage", WORK_TIMEOUT, || self.0.disk_usage(uid)).await
    }
}

#[cfg(test)]
mod tests {
    use outrigger_contract::ErrorKind;

    use super::*;

    struct Faulty;

    #[async_trait]
    impl Backend for Faulty {
        fn name(&self) -> &str {
            "faulty"
        }

        async fn remove(&self, _: &PodUid) -> Result<()> {
            Err(Error::not_found("its own answer"))
        }

        async fn profile(&self) -> Result<NodeProfile> {
            panic!("on purpose")
        }

        async fn create_volume(&self, _: &str) -> Result<PathBuf> {
            std::future::pending().await
        }
    }

    #[async_trait]
    impl Access for Faulty {
        async fn usage(&self) -> Result<UsageReport> {
            std::future::pending().await
        }
    }

    #[async_trait]
    impl Provider for Faulty {
        async fn apply(&self, _: DesiredPod) -> Result<()> {
            Ok(())
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_hang_or_a_panic_is_a_temporary_error_that_names_the_call() {
        let provider = GuardedProvider::wrap(Arc::new(Faulty));
        for (error, expected) in [
            (provider.profile().await.err(), "the backend panicked in profile; see the node's log"),
            (provider.usage().await.err(), "the backend did not finish usage within 30 s"),
            (provider.create_volume("v").await.err(), "the backend did not finish create_volume within 300 s"),
        ] {
            assert_eq!(error, Some(Error::retry(expected)));
        }
        assert_eq!(provider.remove(&PodUid::new("u").unwrap()).await.unwrap_err().kind(), ErrorKind::NotFound);
    }
}

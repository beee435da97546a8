//! Runs `sbatch` one call at a time, within `submissionsPerSecond`.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tokio::time::{Instant, sleep_until};

/// The earliest time for the next `sbatch`. Locked for as long as one runs.
pub(super) type NextSubmit = tokio::sync::Mutex<Instant>;

/// The right to run `sbatch`. Set either time to delay the next call.
pub(super) struct Permit {
    pub(super) group: OwnedMutexGuard<Instant>,
    pub(super) all: OwnedMutexGuard<Instant>,
}

pub(super) struct SubmitLimiter {
    all: Arc<NextSubmit>,
    /// By partition, account and QOS, so that one of Slurm's limits delays only the pods that it applies to.
    groups: Mutex<HashMap<Vec<String>, Weak<NextSubmit>>>,
}

impl SubmitLimiter {
    pub(super) fn new() -> Self {
        Self { all: Arc::new(NextSubmit::new(Instant::now())), groups: Mutex::default() }
    }

    /// The group of a job with these `sbatch` options. It is forgotten once no pod holds it.
    pub(super) fn group(&self, mut options: Vec<String>) -> Arc<NextSubmit> {
        options.retain(|option| ["--partition=", "--account=", "--qos="].iter().any(|name| option.starts_with(name)));
        let mut groups = self.groups.lock();
        groups.get(&options).and_then(Weak::upgrade).unwrap_or_else(|| {
            let group = Arc::new(NextSubmit::new(Instant::now()));
            groups.retain(|_, group| group.strong_count() > 0);
            groups.insert(options, Arc::downgrade(&group));
            group
        })
    }

    /// Waits behind the pods of `group`, and then behind all pods.
    pub(super) fn acquire(&self, group: Arc<NextSubmit>) -> BoxFuture<'static, Permit> {
        async fn wait(next: Arc<NextSubmit>) -> OwnedMutexGuard<Instant> {
            let next = next.lock_owned().await;
            sleep_until(*next).await;
            next
        }
        let all = self.all.clone();
        Box::pin(async move { Permit { group: wait(group).await, all: wait(all).await } })
    }
}

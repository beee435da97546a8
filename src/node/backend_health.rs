//! Asks the backend for its capacity, and notices when it stops answering.

use std::sync::Arc;
use std::time::Duration;

use outrigger_contract::{NodeProfile, Pressure, Provider};
use tokio::sync::watch;
use tokio::time::sleep;

use super::{Tasks, infallible};

const PERIOD: Duration = Duration::from_secs(10);

/// What the eviction thresholds say of the Node's pressure conditions.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct ThresholdPressure {
    /// The conditions that have a threshold. The backend decides the others.
    pub(crate) decided: Vec<Pressure>,
    pub(crate) holding: Vec<Pressure>,
}

/// The result of the latest check of the backend.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct BackendHealth {
    /// `None` until the backend has first answered.
    pub(super) profile: Option<NodeProfile>,
    /// Why the backend is unavailable, if it is.
    pub(super) outage: Option<String>,
    pub(super) thresholds: ThresholdPressure,
}

impl BackendHealth {
    /// Checks the backend now, and then periodically. Each of `failures` counts as an outage too.
    pub(crate) async fn monitor(
        provider: Arc<dyn Provider>,
        failures: Vec<watch::Receiver<Option<String>>>,
        mut thresholds: watch::Receiver<ThresholdPressure>,
        tasks: &mut Tasks,
    ) -> watch::Receiver<Self> {
        let mut health = Self { thresholds: thresholds.borrow_and_update().clone(), ..Self::default() };
        health.check(&*provider).await;
        let (publisher, health) = watch::channel(health);
        tasks.spawn(infallible(check_periodically(provider, publisher, failures, thresholds)));
        health
    }

    pub(super) fn is_under(&self, pressure: Pressure) -> bool {
        if self.thresholds.decided.contains(&pressure) {
            return self.thresholds.holding.contains(&pressure);
        }
        self.profile.as_ref().is_some_and(|profile| profile.pressure.contains(&pressure))
    }

    async fn check(&mut self, provider: &dyn Provider) {
        match provider.profile().await {
            Ok(profile) => (self.profile, self.outage) = (Some(profile), None),
            Err(error) => self.outage = Some(error.to_string()),
        }
    }
}

async fn check_periodically(
    provider: Arc<dyn Provider>,
    publisher: watch::Sender<BackendHealth>,
    failures: Vec<watch::Receiver<Option<String>>>,
    mut thresholds: watch::Receiver<ThresholdPressure>,
) {
    loop {
        tokio::select! {
            () = sleep(PERIOD) => {}
            Ok(()) = thresholds.changed() => {}
        }
        let mut health = publisher.borrow().clone();
        health.thresholds = thresholds.borrow_and_update().clone();
        let was_unavailable = health.outage.is_some();
        health.check(&*provider).await;
        health.outage = health.outage.or_else(|| failures.iter().find_map(|failure| failure.borrow().clone()));
        match &health.outage {
            Some(message) if !was_unavailable => {
                tracing::warn!("the backend is out, so the node takes no new pods: {message}")
            }
            None if was_unavailable => tracing::info!("the backend is back"),
            _ => {}
        }
        publisher.send_if_modified(|last| std::mem::replace(last, health) != *last);
    }
}

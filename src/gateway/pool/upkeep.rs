//! Keeps the stand-ins' Pods in step with the pool: watches, creates and deletes them.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, PostParams};
use kube::runtime::watcher::{Config, Event};
use kube::{Api, ResourceExt};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::{Borrower, Pool, Stage, StandIn, State, needs_address};
use crate::client::retry::Backoff;
use crate::client::{self, with_deadline};
use crate::gateway::stand_in_pod::{Observed, SELECTOR};

/// How often the stand-ins of pods that are gone, and spare ones past the pool's size, are looked for.
const COLLECT_PERIOD: Duration = Duration::from_secs(30);
/// A node that rejects one stand-in will reject the next.
const REJECTION_PAUSE: Duration = Duration::from_secs(5);
/// Creations in flight, and again deletions.
const WRITES_AT_ONCE: usize = 8;

impl Pool {
    pub(super) async fn watch_pods(self: Arc<Self>) {
        let mut events = client::watch_logging_errors(self.api.clone(), Config::default().labels(SELECTOR), None);
        let mut unlisted = HashSet::new();
        while let Some(event) = events.next().await {
            match event {
                Event::Init => unlisted = self.state.borrow().stand_ins.keys().cloned().collect(),
                Event::InitApply(pod) | Event::Apply(pod) => {
                    unlisted.remove(&pod.name_any());
                    self.change(|state| self.observe(&pod, state));
                }
                Event::InitDone => drop(self.change(|state| {
                    state.stand_ins.retain(|name, _| !unlisted.contains(name));
                    state.is_listed = true;
                })),
                Event::Delete(pod) => drop(self.change(|state| state.stand_ins.remove(&pod.name_any()))),
            }
        }
    }

    /// What this process has decided is newer than what the Pod says.
    fn observe(self: &Arc<Self>, pod: &Pod, state: &mut State) {
        let Observed { endpoint, borrower, is_ready, is_ending, is_deleted, problem } = Observed::of(pod);
        let stand_in = state.stand_ins.entry(pod.name_any()).or_default();
        if is_ending && !is_deleted && stand_in.stage == Stage::Free {
            state.rejection = Some(format!("a stand-in has failed: {}", problem.as_deref().unwrap_or("it has ended")));
        }
        (stand_in.is_pod_ready, stand_in.problem) = (is_ready, problem);
        stand_in.stage = match (std::mem::take(&mut stand_in.stage), borrower) {
            (Stage::Deleted, _) => Stage::Deleted,
            _ if is_deleted => Stage::Deleted,
            _ if is_ending => Stage::Unwanted,
            (Stage::Free, Some(borrower)) => Stage::Lent(borrower),
            (stage, _) => stage,
        };
        let known = stand_in.connection.as_ref().map(|(address, _)| *address);
        if let Some((address, token)) = endpoint.filter(|(address, _)| known != Some(*address) && !is_ending) {
            let task = tokio::spawn(self.clone().keep_connected(pod.name_any().into(), address, token));
            (stand_in.connection, stand_in.session) = (Some((address, AbortOnDropHandle::new(task))), None);
        } else if is_ending {
            (stand_in.connection, stand_in.session) = (None, None);
        }
    }

    /// How many more stand-ins are free than are wanted. Negative if some are missing.
    fn surplus(&self, state: &State) -> isize {
        let free = state.stand_ins.values().filter(|stand_in| stand_in.stage == Stage::Free).count();
        free.cast_signed() - (usize::from(self.options.spare_stand_ins) + state.waiting().len()).cast_signed()
    }

    pub(super) async fn create_and_delete(self: Arc<Self>) {
        let (mut changes, mut backoff) = (self.state.subscribe(), Backoff::api());
        loop {
            if self.state.borrow().rejection.is_some() {
                self.change(|state| state.failure = state.rejection.take());
                sleep(REJECTION_PAUSE).await;
            }
            let (missing, unwanted): (_, Vec<_>) = {
                let state = changes.borrow_and_update();
                self.count(&state);
                let room = usize::from(self.options.max_stand_ins).saturating_sub(state.in_use());
                let unwanted = state.stand_ins.iter().filter(|(_, stand_in)| stand_in.stage == Stage::Unwanted);
                let missing = self.surplus(&state).min(0).unsigned_abs().min(room).min(WRITES_AT_ONCE);
                (missing, unwanted.map(|(name, _)| name.clone()).take(WRITES_AT_ONCE).collect())
            };
            let (created, deleted) = tokio::join!(
                join_all((0..missing).map(|_| self.create())),
                join_all(unwanted.iter().map(|name| self.delete(name)))
            );
            let failure = created.into_iter().chain(deleted).find_map(Result::err);
            if failure != self.state.borrow().failure {
                failure.iter().for_each(|failure| tracing::warn!("{failure}"));
                self.change(|state| state.failure.clone_from(&failure));
            }
            if failure.is_some() {
                backoff.pause().await;
            } else {
                backoff.reset();
                let _ = changes.changed().await;
            }
        }
    }

    fn count(&self, state: &State) {
        let count = |is: fn(&StandIn) -> bool| state.stand_ins.values().filter(|stand_in| is(stand_in)).count();
        let (ready, free, lent) =
            (count(StandIn::is_ready), count(|it| it.stage == Stage::Free), count(|it| it.borrower().is_some()));
        for (label, value) in
            [("ready", ready), ("starting", free - ready), ("lent", lent), ("wanted", state.waiting().len())]
        {
            self.gauge.with_label_values(&[label]).set(value as i64);
        }
    }

    async fn create(&self) -> Result<(), String> {
        let pod = self.template.new_pod().map_err(|error| error.to_string())?;
        let created = with_deadline(self.api.create(&PostParams::default(), &pod)).await;
        let name = created
            .map_err(|error| format!("the gateway cannot create a stand-in: {}", client::explain(&error)))?
            .name_any();
        self.change(|state| _ = state.stand_ins.entry(name).or_default());
        Ok(())
    }

    async fn delete(&self, name: &str) -> Result<(), String> {
        match with_deadline(self.api.delete(name, &DeleteParams::default())).await {
            Ok(_) => self.change_one(name, |stand_in| stand_in.stage = Stage::Deleted),
            Err(error) if client::status_code(&error) == Some(404) => {
                drop(self.change(|state| state.stand_ins.remove(name)))
            }
            Err(error) => {
                return Err(format!("the gateway cannot delete the stand-in {name}: {}", client::explain(&error)));
            }
        }
        Ok(())
    }

    pub(super) async fn collect_garbage(self: Arc<Self>) {
        loop {
            sleep(COLLECT_PERIOD).await;
            let unclaimed: Vec<Borrower> = {
                let state = self.state.borrow();
                let claimed: HashSet<_> = state.claims.values().map(|claim| &claim.pod.uid).collect();
                state
                    .stand_ins
                    .values()
                    .filter_map(StandIn::borrower)
                    .filter(|it| !claimed.contains(&it.pod.uid))
                    .cloned()
                    .collect()
            };
            for borrower in unclaimed {
                if self.is_gone(&borrower).await {
                    self.release(&borrower.node, &borrower.pod.uid);
                }
            }
            if self.surplus(&self.state.borrow()) > 0 {
                self.change(|state| {
                    let surplus = self.surplus(state).max(0).unsigned_abs();
                    let mut free: Vec<_> = state.stand_ins.values_mut().filter(|it| it.stage == Stage::Free).collect();
                    free.sort_by_key(|stand_in| stand_in.is_ready());
                    free.into_iter().take(surplus).for_each(|stand_in| stand_in.stage = Stage::Unwanted);
                });
            }
        }
    }

    /// False also if that cannot be told.
    async fn is_gone(&self, borrower: &Borrower) -> bool {
        let api = Api::<Pod>::namespaced(self.client.clone(), &borrower.pod.namespace);
        match with_deadline(api.get_opt(&borrower.pod.name)).await {
            Ok(Some(pod)) if needs_address(&pod, borrower) => self.nodes.is_deleted(&borrower.node).await,
            outcome => outcome.is_ok(),
        }
    }
}

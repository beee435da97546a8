//! The stand-ins: those that wait, and those that lend their address to a pod.

mod connection;
mod upkeep;

use std::collections::{BTreeMap, HashSet};
use std::net::Ipv4Addr;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use outrigger_contract::{PodRef, PodUid};
use outrigger_tunnel::{Ports, Session};
use prometheus::IntGaugeVec;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{Duration, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::nodes::Nodes;
use super::stand_in::StandInRequest;
use super::stand_in_pod::{Template, lend_patch};
use crate::client::{self, with_deadline};
use crate::network::protocol::AddressState;

const RETRY_PAUSE: Duration = Duration::from_secs(1);

#[derive(clap::Args, Clone, Copy)]
pub(crate) struct PoolOptions {
    /// How many stand-ins wait for a pod, so that it starts at once.
    #[arg(long, value_name = "N", default_value_t = 4)]
    spare_stand_ins: u16,
    /// The most stand-ins. More pods wait for an address.
    #[arg(long, value_name = "N", default_value_t = 1000)]
    max_stand_ins: u16,
}

/// The pod that has a stand-in's address.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Borrower {
    pub(super) pod: PodRef,
    pub(super) node: String,
}

/// Whether `pod` is the borrower's, on its node, and may still run.
pub(super) fn needs_address(pod: &Pod, borrower: &Borrower) -> bool {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    pod.metadata.uid.as_deref() == Some(borrower.pod.uid.as_str())
        && pod.spec.as_ref().is_some_and(|spec| spec.node_name.as_ref() == Some(&borrower.node))
        && !matches!(phase, Some("Succeeded" | "Failed"))
}

pub(super) struct Pool {
    client: Client,
    api: Api<Pod>,
    template: Template,
    options: PoolOptions,
    nodes: Arc<Nodes>,
    state: watch::Sender<State>,
    gauge: IntGaugeVec,
}

#[derive(Default)]
struct State {
    is_listed: bool,
    /// By name.
    stand_ins: BTreeMap<String, StandIn>,
    /// The pods whose nodes are asking for their address, oldest first.
    claims: BTreeMap<u64, Borrower>,
    next_claim: u64,
    /// Why the last stand-in could not be created.
    failure: Option<String>,
    /// Why a free one has ended, until creating has paused for that.
    rejection: Option<String>,
}

#[derive(Default)]
struct StandIn {
    stage: Stage,
    /// Its address, and the task that keeps `session`.
    connection: Option<(Ipv4Addr, AbortOnDropHandle<()>)>,
    session: Option<Session>,
    /// What it is to listen on. `None` until the node has said so to this process.
    ports: Option<Ports>,
    /// What its Pod's status says.
    is_pod_ready: bool,
    problem: Option<String>,
    /// Why it has not answered for some time.
    silence: Option<String>,
}

#[derive(Default, PartialEq)]
enum Stage {
    #[default]
    Free,
    /// Its Pod does not name the borrower yet.
    Reserved(Borrower),
    Lent(Borrower),
    /// Its Pod is to be deleted.
    Unwanted,
    Deleted,
}

impl StandIn {
    fn borrower(&self) -> Option<&Borrower> {
        if let Stage::Reserved(borrower) | Stage::Lent(borrower) = &self.stage { Some(borrower) } else { None }
    }

    fn serves(&self, node: &str, uid: &PodUid) -> bool {
        self.borrower().is_some_and(|borrower| borrower.pod.uid == *uid && borrower.node == node)
    }

    fn is_ready(&self) -> bool {
        self.stage == Stage::Free && self.session.is_some()
    }
}

impl State {
    fn serving(&self, node: &str, uid: &PodUid) -> Option<(&String, &StandIn)> {
        self.stand_ins.iter().find(|(_, stand_in)| stand_in.serves(node, uid))
    }

    /// The claims that have no stand-in, oldest first.
    fn waiting(&self) -> Vec<&Borrower> {
        let served: HashSet<_> = self.stand_ins.values().filter_map(|it| Some(&it.borrower()?.pod.uid)).collect();
        self.claims.values().filter(|claim| !served.contains(&claim.pod.uid)).collect()
    }

    /// Gives the ready stand-ins to the claims that have waited longest.
    fn reserve(&mut self) {
        while let Some(name) = self.stand_ins.iter().find(|(_, it)| it.is_ready()).map(|(name, _)| name.clone())
            && let Some(borrower) = self.waiting().first().copied().cloned()
        {
            self.stand_ins.entry(name).or_default().stage = Stage::Reserved(borrower);
        }
    }

    fn in_use(&self) -> usize {
        self.stand_ins.values().filter(|it| !matches!(it.stage, Stage::Unwanted | Stage::Deleted)).count()
    }

    /// What keeps more stand-ins from becoming ready.
    fn shortage(&self, options: PoolOptions) -> Option<String> {
        let mut starting =
            self.stand_ins.iter().filter(|(_, it)| it.stage == Stage::Free && it.session.is_none()).peekable();
        if starting.peek().is_none() && self.in_use() >= options.max_stand_ins.into() {
            let most = options.max_stand_ins;
            return Some(format!(
                "all {most} stand-ins are in use; raise gateway.maxStandIns, or run nodes with --pod-addresses=declared"
            ));
        }
        let problem = starting.find_map(|(name, it)| {
            Some(format!("the stand-in {name} does not start: {}", it.problem.as_ref().or(it.silence.as_ref())?))
        });
        self.failure.clone().or(problem)
    }
}

impl Pool {
    /// Returns once the stand-ins that exist are known.
    pub(super) async fn start(
        client: Client,
        gateway: &Pod,
        options: PoolOptions,
        nodes: Arc<Nodes>,
        gauge: IntGaugeVec,
    ) -> anyhow::Result<Arc<Self>> {
        let (api, template) = (Api::default_namespaced(client.clone()), Template::of_gateway(gateway)?);
        let pool = Arc::new(Self { client, api, template, options, nodes, state: watch::Sender::default(), gauge });
        tokio::spawn(pool.clone().watch_pods());
        pool.state.subscribe().wait_for(|state| state.is_listed).await?;
        tokio::spawn(pool.clone().create_and_delete());
        tokio::spawn(pool.clone().collect_garbage());
        Ok(pool)
    }

    /// Every change goes through here, so that no stand-in is ready while a pod waits.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> Option<T> {
        let mut outcome = None;
        self.state.send_modify(|state| {
            outcome = Some(change(state));
            state.reserve();
        });
        outcome
    }

    fn change_one(&self, name: &str, change: impl FnOnce(&mut StandIn)) {
        self.change(|state| state.stand_ins.get_mut(name).map(change));
    }

    /// How many stand-ins are ready, and what keeps more from that.
    pub(super) fn status(&self) -> (usize, Option<String>) {
        let state = self.state.borrow();
        (state.stand_ins.values().filter(|it| it.is_ready()).count(), state.shortage(self.options))
    }

    pub(super) fn has_lent_to(&self, borrower: &Borrower) -> bool {
        self.state.borrow().stand_ins.values().any(|stand_in| stand_in.borrower() == Some(borrower))
    }

    pub(super) fn session_of(&self, node: &str, uid: &PodUid) -> Option<Session> {
        self.state.borrow().serving(node, uid)?.1.session.clone()
    }

    /// The caller has checked that the pod is the node's.
    pub(super) fn claim(&self, borrower: Borrower) -> Claim<'_> {
        let add = |state: &mut State| {
            state.next_claim += 1;
            state.claims.insert(state.next_claim, borrower.clone());
            state.next_claim
        };
        let id = self.change(add).unwrap_or_default();
        Claim { pool: self, id, borrower, changes: self.state.subscribe(), must_retry: false }
    }

    /// Returns the ports that the stand-in cannot listen on, or `None` if it could not be told.
    pub(super) async fn publish(&self, node: &str, uid: &PodUid, ports: Ports) -> Option<Ports> {
        let mut session = None;
        // Nothing waits for this change.
        self.state.send_if_modified(|state| {
            if let Some(stand_in) = state.stand_ins.values_mut().find(|it| it.serves(node, uid)) {
                (stand_in.ports, session) = (Some(ports.clone()), stand_in.session.clone());
            }
            false
        });
        session?.call(&StandInRequest::Listen(ports)).await.ok()
    }

    /// The stand-in is deleted and not lent again, since callers may still know its address.
    pub(super) fn release(&self, node: &str, uid: &PodUid) {
        self.change(|state| {
            state.claims.retain(|_, claim| claim.pod.uid != *uid || claim.node != node);
            state.stand_ins.values_mut().filter(|it| it.serves(node, uid)).for_each(|it| it.stage = Stage::Unwanted);
        });
    }
}

/// A pod's request for an address. While it lasts, a stand-in that is lost is replaced.
pub(super) struct Claim<'a> {
    pool: &'a Pool,
    id: u64,
    borrower: Borrower,
    changes: watch::Receiver<State>,
    must_retry: bool,
}

impl Claim<'_> {
    /// An address is told only once the stand-in's Pod names the borrower, so that it outlasts this process.
    pub(super) async fn state(&mut self) -> AddressState {
        loop {
            let name = {
                let state = self.changes.borrow_and_update();
                match state.serving(&self.borrower.node, &self.borrower.pod.uid) {
                    Some((name, StandIn { stage: Stage::Reserved(_), .. })) => name.clone(),
                    Some((_, StandIn { connection: Some((address, _)), .. })) => return AddressState::Lent(*address),
                    _ => {
                        return state.shortage(self.pool.options).map_or(AddressState::Starting, AddressState::Waiting);
                    }
                }
            };
            let patch = Patch::Merge(lend_patch(&self.borrower));
            if let Err(error) =
                with_deadline(self.pool.api.patch_metadata(&name, &PatchParams::default(), &patch)).await
            {
                self.must_retry = true;
                return AddressState::Waiting(format!(
                    "the gateway cannot annotate the stand-in {name}: {}",
                    client::explain(&error)
                ));
            }
            self.pool.change_one(&name, |stand_in| {
                if let Stage::Reserved(borrower) = &stand_in.stage {
                    stand_in.stage = Stage::Lent(borrower.clone());
                }
            });
        }
    }

    /// Waits until [`Self::state`] may say something else.
    pub(super) async fn changed(&mut self) {
        let limit = if std::mem::take(&mut self.must_retry) { RETRY_PAUSE } else { Duration::MAX };
        let _ = timeout(limit, self.changes.changed()).await;
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.pool.change(|state| state.claims.remove(&self.id));
    }
}

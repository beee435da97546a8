//! A node from start to stop: it registers, keeps its lease, and runs the pod synchronizer and the kubelet API.

mod handle;
mod lease;
pub(crate) mod marks;
mod object;
mod options;
mod registrar;
pub(crate) mod root;
mod roster;
pub(crate) mod startup;

use std::sync::Arc;

use anyhow::Context as _;
use outrigger_contract::{NodeFacts, NodeIdentity, Provider};
use tokio::sync::watch;
use tokio::task::JoinSet;

pub(crate) use self::handle::{NodeHandle, NodeView};
pub(crate) use self::lease::LeaseGate;
use self::object::{Blueprint, Health};
use self::options::EventLevel;
pub(crate) use self::options::NodeOptions;
pub(crate) use self::root::Root;
use self::roster::Roster;
use self::startup::Patience;
pub(crate) use self::startup::machine_facts;
use crate::cli::backends::Setup;
use crate::controllers::reports::Runs;
use crate::controllers::{Groups, Hold, Provisioner};
use crate::events::Events;
use crate::inputs::Sources;
use crate::pods::{Parts, Synchronizer};
use crate::telemetry::metrics::Metrics;
use crate::telemetry::readiness::Readiness;
use crate::{client, server};

/// A node that has started. Dropping it stops the node and leaves its pods running.
struct Running {
    tasks: JoinSet<anyhow::Result<()>>,
    pods: Arc<Synchronizer>,
    _root: Option<Root>,
}

/// Runs a node until `stop` resolves.
pub(crate) async fn run(
    options: NodeOptions,
    keeps_state: bool,
    open: impl FnOnce(&Setup) -> anyhow::Result<Arc<dyn Provider>>,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let mut stop = std::pin::pin!(stop);
    let mut node = tokio::select! {
        node = start(options, keeps_state, open) => node?,
        () = &mut stop => return Ok(()),
    };
    let outcome = tokio::select! {
        Some(ended) = node.tasks.join_next() => ended?,
        () = stop => Ok(()),
    };
    node.tasks.shutdown().await;
    node.pods.close_spans();
    outcome
}

async fn start(
    options: NodeOptions,
    keeps_state: bool,
    open: impl FnOnce(&Setup) -> anyhow::Result<Arc<dyn Provider>>,
) -> anyhow::Result<Running> {
    // All that can be wrong on this machine is found before the cluster hears of the node.
    let name = options.nodename.clone();
    let members = options.members()?;
    let mut facts = startup::facts(&options)?;
    let config = client::configuration(options.kubeconfig.as_deref()).await?;
    let server = config.cluster_url.clone();
    let metrics = Arc::new(Metrics::new()?);
    let client = client::connect(config, metrics.clone(), options.throttle())?;
    let root_dir = options.root_dir()?;
    let root = options.needs_root(keeps_state).then(|| Root::lock(&root_dir, &name)).transpose()?;
    let setup = Setup { node_name: name.clone(), root_dir, settings_file: options.provider_config.clone() };
    let provider = open(&setup)?;
    options.suit(provider.name())?;
    let taint = marks::taint(&options, provider.name())?;
    let mut listeners = server::bind(&options.serving).await?;
    let port = listeners.port();

    let mut tasks = JoinSet::new();
    let readiness = Readiness::default();
    let _registration = readiness.wait_for("registration with the API server");
    tasks.spawn(listeners.monitor(metrics.clone(), readiness.clone()));

    // Anew for each step: the time that a backend takes to answer is not the API server's fault.
    let has_run_before = root.as_ref().is_some_and(Root::is_claimed);
    let patience = || Patience::new(&server, options.startup_timeout, has_run_before);
    let cluster = patience().insist("reach the API server", async || startup::cluster_id(&client).await).await?;
    let identity = NodeIdentity::new(cluster, &name);
    root.iter().try_for_each(|root| root.claim(&identity))?;
    facts.ips = startup::node_ips(&options.node_ip, &server).await?;
    let events = Arc::new(Events::start(&client, "kubelet", &name, &metrics));
    let runs = Runs::open(&options.runs, &client, &setup.root_dir, &name, &events, &metrics).await?;

    let mut health = Health::default();
    registrar::examine(&*provider, &mut health).await;
    let (health_publisher, health) = watch::channel(health);
    let (inventory_failure, lease) = (watch::Sender::new(None), LeaseGate::default());
    let examine = registrar::examine_forever(provider.clone(), health_publisher, inventory_failure.subscribe());
    tasks.spawn(endless(examine));
    let labels = async || marks::labels(&client, &options, provider.name()).await;
    let labels = patience().insist("reach the API server", labels).await?;
    let blueprint = |(name, number)| Blueprint {
        name,
        number,
        backend: provider.name().to_owned(),
        labels: labels.clone(),
        taint: taint.clone(),
        ips: facts.ips.clone(),
        port,
    };
    let roster = Roster {
        client: client.clone(),
        metrics: metrics.clone(),
        lease: lease.clone(),
        owner: options.node_owner.clone(),
        health,
    };
    let nodes = roster.register(members.into_iter().map(blueprint), patience, &mut tasks).await?;
    let registered = options.nodes.map_or(format!("node {name}"), |count| format!("the fleet {name} of {count} nodes"));
    tracing::info!("{registered} is registered with the backend {}, and listens on port {port}", provider.name());

    let node_ips = facts.ips.clone();
    let names = nodes.iter().map(|node| node.name.clone()).collect();
    let facts = follow_facts(&mut tasks, nodes.first().context("no node was registered")?, facts);
    let parts = Parts {
        client: client.clone(),
        provider: provider.clone(),
        identity,
        ips: node_ips.clone(),
        lease,
        inventory_failure,
        sources: Arc::new(Sources::new(client.clone(), facts, options.pod_api_server.clone())),
        events: events.clone(),
        extensions: vec![Arc::new(Hold), Arc::new(Groups::default()), Arc::new(runs)],
        normal_events: options.events.map_or(provider.name() != "mock", |level| level == EventLevel::All),
        metrics: metrics.clone(),
        namespace: options.namespace.clone(),
        workers: options.pod_sync_workers.into(),
    };
    let pods = Synchronizer::new(parts, nodes);
    tasks.spawn(pods.clone().run(&readiness));
    if options.provision_volumes {
        tasks.spawn(endless(Provisioner::run(client.clone(), provider.clone(), events, name.clone(), names)));
    }
    tasks.spawn(listeners.serve(server::Context {
        client,
        node_name: name,
        node_ips,
        root_dir: setup.root_dir,
        pods: pods.directory(),
        config: options.describe(provider.name()),
        access: provider,
        metrics,
        readiness,
    }));
    Ok(Running { tasks, pods, _root: root })
}

/// The node's facts as its allocatable resources change.
fn follow_facts(
    tasks: &mut JoinSet<anyhow::Result<()>>,
    node: &NodeHandle,
    mut facts: NodeFacts,
) -> watch::Receiver<Arc<NodeFacts>> {
    let mut view = node.view.subscribe();
    facts.allocatable = view.borrow_and_update().allocatable.clone();
    let (publisher, facts) = watch::channel(Arc::new(facts));
    tasks.spawn(endless(async move {
        while view.changed().await.is_ok() {
            let allocatable = view.borrow_and_update().allocatable.clone();
            publisher.send_modify(|facts| Arc::make_mut(facts).allocatable = allocatable);
        }
    }));
    facts
}

async fn endless(task: impl Future<Output = ()>) -> anyhow::Result<()> {
    task.await;
    Ok(())
}

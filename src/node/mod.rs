//! A node from start to stop: it registers, keeps its lease, and runs the pod synchronizer and the kubelet API.

mod handle;
mod lease;
mod object;
mod options;
mod registrar;
pub(crate) mod root;
pub(crate) mod startup;

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use outrigger_contract::{NodeFacts, NodeIdentity, Provider};
use tokio::sync::watch;
use tokio::task::JoinSet;

pub(crate) use self::handle::{NodeHandle, NodeView};
use self::object::{Blueprint, Health};
use self::options::EventLevel;
pub(crate) use self::options::NodeOptions;
use self::registrar::Registrar;
pub(crate) use self::root::Root;
use self::startup::Patience;
pub(crate) use self::startup::machine_facts;
use crate::cli::backends::Setup;
use crate::events::Events;
use crate::inputs::Sources;
use crate::metrics::Metrics;
use crate::pods::{Parts, Synchronizer};
use crate::readiness::Readiness;
use crate::runs::Runs;
use crate::stateful::{Groups, Hold, Provisioner};
use crate::{cluster, serving};

/// A node that has started. Dropping it stops the node and leaves its pods running.
struct Running {
    tasks: JoinSet<anyhow::Result<()>>,
    pods: Arc<Synchronizer>,
    _root: Option<Root>,
}

/// Runs a node until `stop` resolves. A backend that does not keep state gets a root folder only if one is named.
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
    let mut facts = startup::facts(&options)?;
    let config = cluster::configuration(options.kubeconfig.as_deref()).await?;
    let server = config.cluster_url.clone();
    let metrics = Arc::new(Metrics::new()?);
    let client = cluster::connect(config, metrics.clone())?;
    let root_dir = std::path::absolute(options.root_dir.clone().unwrap_or_else(|| root::default_path(&name)))?;
    let needs_root = keeps_state || options.runs.keeps_state() || options.root_dir.is_some();
    let root = needs_root.then(|| Root::lock(&root_dir, &name)).transpose()?;
    let setup = Setup { node_name: name.clone(), root_dir, settings_file: options.provider_config.clone() };
    let provider = open(&setup)?;
    let mut listeners = serving::bind(&options.serving).await?;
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
    let blueprint = Blueprint {
        name: name.clone(),
        backend: provider.name().to_owned(),
        labels: options.node_labels.iter().cloned().collect(),
        tainted: !options.disable_taint,
        ips: facts.ips.clone(),
        port,
    };
    let api: Api<Node> = Api::all(client.clone());
    let mut registrar = Registrar {
        api: api.clone(),
        blueprint,
        owner: options.node_owner.clone(),
        metrics: metrics.clone(),
        reported: Timestamp::UNIX_EPOCH,
    };
    let node = patience().insist(&format!("register node {name}"), async || registrar.register(&health).await).await?;
    tracing::info!("node {name} is registered with the backend {}, and listens on port {port}", provider.name());

    let handle = NodeHandle {
        ips: facts.ips.clone(),
        lease: Default::default(),
        inventory_failure: Default::default(),
        name: name.clone(),
        api,
        view: watch::Sender::new(NodeView::of(&node)),
        last_read: Default::default(),
    };
    let node_ips = facts.ips.clone();
    let facts = keep_registered(&mut tasks, registrar, node, &handle, facts, &provider, health);
    let lease = lease::renew_forever(
        client.clone(),
        name.clone(),
        handle.view.subscribe(),
        handle.lease.clone(),
        metrics.clone(),
    );
    tasks.spawn(endless(lease));

    let pods = Synchronizer::new(Parts {
        client: client.clone(),
        provider: provider.clone(),
        identity,
        node: handle,
        sources: Arc::new(Sources::new(client.clone(), facts, options.pod_api_server.clone())),
        events: events.clone(),
        extensions: vec![Arc::new(Hold), Arc::new(Groups::default()), Arc::new(runs)],
        normal_events: options.events.map_or(provider.name() != "mock", |level| level == EventLevel::All),
        metrics: metrics.clone(),
        namespace: options.namespace.clone(),
        workers: options.pod_sync_workers.into(),
    });
    tasks.spawn(pods.clone().run(&readiness));
    if options.provision_volumes {
        tasks.spawn(endless(Provisioner::run(client.clone(), provider.clone(), events, name.clone())));
    }
    tasks.spawn(listeners.serve(serving::Context {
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

/// Starts the tasks that look after the Node, and returns its facts as they change.
fn keep_registered(
    tasks: &mut JoinSet<anyhow::Result<()>>,
    registrar: Registrar,
    node: Node,
    handle: &NodeHandle,
    mut facts: NodeFacts,
    provider: &Arc<dyn Provider>,
    health: Health,
) -> watch::Receiver<Arc<NodeFacts>> {
    facts.allocatable = handle.view().allocatable.clone();
    let (facts_publisher, facts) = watch::channel(Arc::new(facts));
    let view_publisher = handle.view.clone();
    let publish = move |node: &Node| {
        let view = NodeView::of(node);
        facts_publisher.send_modify(|facts| Arc::make_mut(facts).allocatable = view.allocatable.clone());
        view_publisher.send_replace(view);
    };
    let (health_publisher, health) = watch::channel(health);
    tasks.spawn(endless(registrar::examine_forever(
        provider.clone(),
        health_publisher,
        handle.inventory_failure.subscribe(),
    )));
    tasks.spawn(endless(registrar.maintain(node, health, publish)));
    facts
}

async fn endless(task: impl Future<Output = ()>) -> anyhow::Result<()> {
    task.await;
    Ok(())
}

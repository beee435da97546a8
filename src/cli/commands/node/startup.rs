//! Starts a node: opens the backend, registers, and starts the pod synchronizer, the controllers and the kubelet API.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use outrigger_contract::{NodeIdentity, Provider};
use tokio::sync::watch;

use super::network::Network;
use super::options::{EventLevel, NodeOptions};
use crate::client::ApiServer;
use crate::config::Setup;
use crate::controllers::eviction::{Evictor, Monitor};
use crate::controllers::reports::RunTracker;
use crate::controllers::{Groups, Hold, Provisioner};
use crate::events::Events;
use crate::inputs::SharedInputs;
use crate::node::{
    BackendHealth, Fleet, GuardedProvider, Leadership, LeaseGate, NodeRecord, NodeTemplate, Registration,
    ResolverFiles, RootDir, StartupRetry, Tasks, facts, infallible, labels,
};
use crate::pods::{Dependencies, Extension, Synchronizer};
use crate::server;
use crate::telemetry::metrics::Metrics;
use crate::telemetry::readiness::Readiness;

/// Dropping it stops the node and leaves its pods running.
pub(super) struct RunningNode {
    pub(super) tasks: Tasks,
    pub(super) pods: Arc<Synchronizer>,
    pub(super) leadership: Option<Leadership>,
    _root: Option<RootDir>,
}

pub(super) async fn start(
    options: NodeOptions,
    fleet: Fleet,
    keeps_state: bool,
    open: impl FnOnce(&Setup) -> anyhow::Result<Arc<dyn Provider>>,
) -> anyhow::Result<RunningNode> {
    // All that can be wrong on this machine is found before the cluster hears of the node.
    let name = options.nodename.clone();
    let mut facts = options.facts().await?;
    let certificate = options.client_certificate()?;
    if let Some(certificate) = &certificate {
        certificate.bootstrap_if_needed(options.startup_timeout).await?;
    }
    let metrics = Arc::new(Metrics::new()?);
    let api = ApiServer::find(options.kubeconfig.as_deref(), metrics.clone(), options.throttle()).await?;
    let (client, server) = (api.client.clone(), api.url());
    let certificate = certificate.and_then(|certificate| {
        let validity = certificate.validity(&api);
        let validity = validity.inspect_err(|cause| tracing::warn!("--kubeconfig is not renewed: {cause}"));
        Some((validity.ok()?, certificate))
    });
    let first = &fleet.first_name(&name).to_owned();
    let mut leadership = None;
    if options.leader_elect {
        let retry = StartupRetry::new(&server, options.startup_timeout, true);
        // The Lease of the process's own name may be that of a Node to adopt.
        let lease = if fleet.members.is_empty() { &format!("{name}.leader") } else { first };
        leadership = Some(tokio::select! {
            acquired = Leadership::acquire(client.clone(), lease, retry) => acquired?,
            error = server::serve_as_standby(&options.serving, &metrics) => return Err(error),
        });
    }
    let root_dir = options.root_dir()?;
    let root = if options.needs_root(keeps_state) { Some(RootDir::lock(&root_dir, &name).await?) } else { None };
    let (network, callers) = Network::new(&options.network, first, &api, &facts, &metrics)?;
    let mut setup = Setup::new(name.clone(), root_dir, options.provider_config.clone());
    setup.has_standby = options.leader_elect;
    setup.network.cluster = Some(AssertUnwindSafe(network.pods.clone()));
    setup.network.is_default = options.network.is_cluster_by_default();
    let provider = GuardedProvider::wrap(open(&setup)?);
    let pod_network = setup.network.is_taken.get_mut().then(|| network.pods.clone() as Arc<dyn Extension>);
    options.check_backend(&fleet, provider.name(), provider.is_simulated(), provider.is_linux_only())?;
    let taint = options.taint(provider.name())?;
    let mut listeners = server::bind_for(&options.serving, callers).await?;
    let port = listeners.port();

    if root.is_some() {
        let kubeconfig = certificate.as_ref().map(|(_, certificate)| certificate.kubeconfig.clone());
        NodeRecord::new(&name, provider.name(), setup.settings_file.as_deref(), kubeconfig)
            .write(&setup.root_dir)
            .await;
    }

    let mut tasks = Tasks::new();
    if let Some((validity, certificate)) = certificate {
        tasks.spawn(certificate.rotate(api.clone(), validity).map(|never| match never {}));
    }
    let readiness = Readiness::default();
    let _registration = readiness.wait_for("registration with the API server");
    tasks.spawn(listeners.serve_monitoring(metrics.clone(), readiness.clone()));

    // Each step gets a deadline of its own, so that a slow backend does not use up the API server's time.
    let has_run_before = root.as_ref().is_some_and(RootDir::has_owner) || options.leader_elect;
    let retry = || StartupRetry::new(&server, options.startup_timeout, has_run_before);
    let cluster = retry().run("read the Service default/kubernetes", async || facts::cluster_id(&client).await).await?;
    let identity = NodeIdentity::new(cluster, &name);
    if let Some(root) = &root {
        root.set_owner(&identity).await?;
    }
    let next_hop = api.transport.current().next_hop.clone();
    facts.ips = facts::node_ips(&options.node_ip, &next_hop, next_hop != api.url()).await?;
    let events = Arc::new(Events::start(&client, "kubelet", &name, &metrics));
    let runs = RunTracker::open(&options.reports, &client, &setup.root_dir, &name, &events, &metrics).await?;

    let (inventory_failure, lease) = (watch::Sender::new(None), LeaseGate::default());
    let evictor = Evictor::open(root.is_some().then_some(&setup.root_dir)).await?;
    let monitor = Monitor::new(&options.eviction, provider.clone(), evictor.clone()).await;
    let failures =
        [inventory_failure.subscribe()].into_iter().chain(network.outage().filter(|_| pod_network.is_some()));
    let health = BackendHealth::monitor(provider.clone(), failures.collect(), monitor.pressure(), &mut tasks).await;
    let reservation = options.eviction.reservation();
    reservation.check(&health.borrow())?;
    let labels = async || labels::standard(&client, &name, options.os.name(), provider.is_simulated()).await;
    let mut labels = retry().run("read the API server's version", labels).await?;
    labels.extend(options.node_labels.iter().cloned());
    let template = NodeTemplate {
        backend: provider.name().to_owned(),
        labels,
        taint,
        endpoint: network.endpoint(&facts.ips, port),
        annotations: network.annotations(),
        reservation,
        declared_features: crate::node::declared_features(&provider.support()),
    };
    let registration = Registration {
        client: client.clone(),
        metrics: metrics.clone(),
        name: name.clone(),
        template,
        lease: lease.clone(),
        lease_duration: Duration::from_secs(options.node_lease_duration_seconds),
        owner: options.node_owner.clone(),
        health,
    };
    let registered = fleet.describe(&name);
    let nodes = registration.register(fleet, retry, &mut tasks).await?;
    let listens = if options.network.gateway.is_some() { "no port".into() } else { format!("port {port}") };
    tracing::info!("{registered} is registered with the backend {}, and listens on {listens}", provider.name());
    network.open_tunnel(&mut tasks);
    let mut extensions: Vec<Arc<dyn Extension>> =
        vec![Arc::new(Hold), Arc::new(Groups::default()), Arc::new(runs), evictor];
    extensions.extend(pod_network);

    let node_ips = facts.ips.clone();
    let facts = facts::watch_allocatable(&mut tasks, nodes.get(first).as_deref(), facts);
    let dependencies = Dependencies {
        client: client.clone(),
        provider: provider.clone(),
        identity,
        ips: node_ips.clone(),
        nodes: nodes.clone(),
        lease,
        inventory_failure,
        sources: Arc::new(SharedInputs::new(client.clone(), facts.subscribe(), options.pod_api_server.clone())),
        resolver_files: (!provider.is_simulated()).then(|| ResolverFiles::new(options.resolv_conf.as_deref(), facts)),
        events: events.clone(),
        extensions,
        normal_events: options.events.map_or(!provider.is_simulated(), |level| level == EventLevel::All),
        metrics: metrics.clone(),
        namespace: options.namespace.clone(),
        workers: options.pod_sync_workers.into(),
    };
    let pods = Synchronizer::new(dependencies);
    tasks.spawn(pods.clone().run(&readiness));
    tasks.spawn(infallible(monitor.run(pods.lister(), events.clone(), name.as_str().into())));
    if options.provision_volumes {
        tasks.spawn(infallible(Provisioner::run(client.clone(), provider.clone(), events, name.clone(), nodes)));
    }
    tasks.spawn(listeners.serve(server::ServedNode {
        client,
        node_name: name,
        node_ips,
        root_dir: setup.root_dir,
        pods: pods.lister(),
        config: options.configz(provider.name()),
        access: provider,
        metrics,
        readiness,
    }));
    Ok(RunningNode { tasks, pods, leadership, _root: root })
}

//! Which measurements are taken on which nodes, and in what order.

use anyhow::{Context, Result, ensure};
use tokio_util::sync::CancellationToken;

use crate::api::Api;
use crate::cluster::{self, Cluster, NodeKind};
use crate::figures::{Figure, Run};
use crate::first_start::FirstStart;
use crate::measure::{LOG_LINE_BYTES, Target};
use crate::options::Suite;
use crate::pods::Namespace;
use crate::span_counter::SpanCounter;
use crate::table::{Column, Table};
use crate::{Options, after_cleanup, api_server_limit, fleet, network, unless_stopped};

/// Compares nodes of the user's cluster. They take turns, so that a busy spell does not fall on one alone.
pub(crate) async fn given_nodes(options: &Options, stop: &CancellationToken) -> Result<Table> {
    let api = Api::connect(options.kubeconfig.as_deref(), options.patience).await?;
    let versions = unless_stopped(stop, versions_of(options, &api)).await?;
    let first_start = match options.suites() {
        Ok(suites) if suites == [Suite::FirstStart] => Some(unless_stopped(stop, FirstStart::prepare(options)).await?),
        _ => None,
    };
    let namespace = Namespace::create(&api).await?;
    let compare = async {
        let mut columns: Vec<_> = options.nodes().into_iter().map(Column::new).collect();
        for _ in 0..options.runs {
            for column in &mut columns {
                let (nodes, processes) = (vec![column.name.clone()], options.processes_of(&column.name)?);
                let target = Target { options, namespace: &namespace, nodes, image: &options.image, processes };
                let measure = async {
                    if let Some(first_start) = &first_start {
                        return first_start.measure(&target).await;
                    }
                    let mut run = target.everything().await?;
                    run.extend(network::measure(&target).await?);
                    anyhow::Ok(run)
                };
                column.add(measure.await.with_context(|| format!("node {}", column.name))?);
            }
        }
        Ok(columns)
    };
    let columns = unless_stopped(stop, compare).await;
    eprintln!("Removing the benchmark's namespace...");
    let columns = after_cleanup(columns, namespace.remove().await)?;
    let sizes = match first_start {
        Some(first_start) => format!("{} {}", first_start.sizes(), medians(options)),
        None => network::sizes(options) + &sizes_of_everything(options),
    };
    Ok(Table { title: options.nodes().join(" and "), sizes, versions, columns })
}

/// Also checks that the nodes and their processes exist, before anything is created.
async fn versions_of(options: &Options, api: &Api) -> Result<String> {
    let mut versions = format!("Kubernetes {}", api.version().await?);
    for name in options.nodes() {
        let is_name = name.bytes().all(|letter| letter.is_ascii_alphanumeric() || b"-.".contains(&letter));
        ensure!(is_name, "ON: {name:?} is not the name of a node");
        options.processes_of(name)?.map(|processes| processes.usage()).transpose()?;
        let node = api.json(&format!("/api/v1/nodes/{name}")).await?;
        let fact = |key: &str| node["status"]["nodeInfo"][key].as_str().unwrap_or("unknown");
        versions += &format!("; {name} is {} with {}", fact("kubeletVersion"), fact("containerRuntimeVersion"));
    }
    Ok(versions + ".")
}

/// Runs the chosen suites, each on fresh processes.
pub(crate) async fn own_nodes(
    options: &Options,
    stop: &CancellationToken,
    publish: &mut dyn FnMut(Table) -> Result<()>,
) -> Result<()> {
    let suites = options.suites()?;
    if suites.contains(&Suite::Local) {
        publish(local(options, stop).await.context("suite local")?)?;
    }
    if suites.contains(&Suite::FirstStart) {
        publish(first_start(options, stop).await.context("suite first-start")?)?;
    }
    let (mock, tracing) = (suites.contains(&Suite::Mock), suites.contains(&Suite::Tracing));
    if mock || tracing {
        let tables = mock_and_tracing(options, stop, mock, tracing).await.context("the burst on a mock node")?;
        tables.into_iter().try_for_each(&mut *publish)?;
    }
    if suites.contains(&Suite::Fleet) {
        publish(fleet::bursts(options, stop).await.context("suite fleet")?)?;
    }
    if suites.contains(&Suite::Adoption) {
        publish(fleet::adoption(options, stop).await.context("suite adoption")?)?;
    }
    if suites.contains(&Suite::Remote) {
        publish(crate::remote::compare(options, stop).await.context("suite remote")?)?;
    }
    if suites.contains(&Suite::Slurm) {
        publish(crate::slurm::compare(options, stop).await.context("suite slurm")?)?;
    }
    Ok(())
}

async fn local(options: &Options, stop: &CancellationToken) -> Result<Table> {
    cluster::with(options, stop, async |cluster| {
        let mut column = Column::new("local");
        for _ in 0..options.runs {
            cluster.start_node(NodeKind::Local).await?;
            column.add(cluster.target()?.everything().await?);
        }
        let (sizes, versions) = (sizes_of_everything(options), cluster.versions().await?);
        Ok(Table { title: "local".into(), sizes, versions, columns: vec![column] })
    })
    .await
}

async fn first_start(options: &Options, stop: &CancellationToken) -> Result<Table> {
    let first_start = unless_stopped(stop, FirstStart::prepare(options)).await?;
    cluster::with(options, stop, async |cluster| {
        let mut column = Column::new("local");
        for _ in 0..options.runs {
            cluster.start_node(NodeKind::Local).await?;
            column.add(first_start.measure(&cluster.target()?).await?);
        }
        let (sizes, versions) = (format!("{} {}", first_start.sizes(), medians(options)), cluster.versions().await?);
        Ok(Table { title: "first-start".into(), sizes, versions, columns: vec![column] })
    })
    .await
}

#[derive(Clone, Copy)]
enum Variant {
    Plain,
    Traced,
    NoNode,
}

/// The two suites share the plain burst. Each run has a new cluster, as the relist leaves its pods behind.
async fn mock_and_tracing(
    options: &Options,
    stop: &CancellationToken,
    mock: bool,
    tracing: bool,
) -> Result<Vec<Table>> {
    let [mut plain, mut traced, mut no_node] = ["mock", "export on", "API server alone"].map(Column::new);
    let mut variants = vec![Variant::Plain];
    variants.extend(mock.then_some(Variant::NoNode));
    variants.extend(tracing.then_some(Variant::Traced));
    let mut versions = String::new();
    for _ in 0..options.runs {
        let run = async |cluster: &mut Cluster<'_>| {
            for variant in &variants {
                match variant {
                    Variant::Plain => plain.add(mock_burst(cluster, options, NodeKind::Mock).await?),
                    Variant::Traced => traced.add(traced_burst(cluster, options).await?),
                    Variant::NoNode => no_node
                        .add(api_server_limit::burst(&cluster.namespace, options.mock_pods, cluster::IMAGE).await?),
                }
            }
            if mock {
                plain.add(relist(cluster, options).await?);
            }
            cluster.versions().await
        };
        versions = cluster::with(options, stop, run).await?;
        // Whichever goes first meets a cold API server.
        variants.rotate_left(1);
    }
    let sizes = format!("A burst of {} pods. {}", options.mock_pods, medians(options));
    let table =
        |title: &str, columns| Table { title: title.into(), sizes: sizes.clone(), versions: versions.clone(), columns };
    let untraced = plain.beside(&traced, "export off");
    let tables =
        [mock.then(|| table("mock", vec![plain, no_node])), tracing.then(|| table("tracing", vec![traced, untraced]))];
    Ok(tables.into_iter().flatten().collect())
}

async fn mock_burst(cluster: &mut Cluster<'_>, options: &Options, kind: NodeKind<'_>) -> Result<Run> {
    cluster.start_node(kind).await?;
    let target = cluster.target()?;
    let mut burst = target.burst(options.mock_pods).await?;
    if matches!(kind, NodeKind::Mock) {
        target.hold(&mut burst).await?;
    }
    let run = target.end(burst).await?;
    if let NodeKind::TracedMock(counter) = kind {
        let complaint = "the node has exported no span (unset OTEL_SDK_DISABLED and OTEL_TRACES_SAMPLER)";
        cluster.namespace.api.poll(complaint, async || Ok(counter.spans() > 0)).await?;
    }
    cluster.stop_node().await?;
    Ok(run)
}

async fn traced_burst(cluster: &mut Cluster<'_>, options: &Options) -> Result<Run> {
    let counter = SpanCounter::start().await?;
    let mut run = mock_burst(cluster, options, NodeKind::TracedMock(&counter)).await?;

    run.insert(Figure::Spans, counter.spans() as f64 / f64::from(options.mock_pods));
    Ok(run)
}

async fn relist(cluster: &mut Cluster<'_>, options: &Options) -> Result<Run> {
    cluster.start_node(NodeKind::Mock).await?;
    let target = cluster.target()?;
    let burst = target.burst(options.mock_pods).await?;
    cluster.force_relist().await?;
    Ok(target.memory_after_outage(&burst).await?.map(|kib| (Figure::MemoryAfterRelist, kib)).into_iter().collect())
}

fn sizes_of_everything(options: &Options) -> String {
    let megabytes = f64::from(options.log_lines) * LOG_LINE_BYTES as f64 / 1e6;
    let Options { starts, pods, .. } = options;
    format!("Pods: {starts} singly on each network, {pods} in a burst. Log: {megabytes} MB. {}", medians(options))
}

pub(crate) fn medians(options: &Options) -> String {
    if options.runs == 1 { "One run.".into() } else { format!("Medians of {} runs.", options.runs) }
}

//! A pod on a `remote` node beside the same pod put straight on the other cluster's node, which is a mock.

use anyhow::{Context, Result};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::Options;
use crate::cluster::{self, Cluster, NodeKind};
use crate::figures::{Figure, Run, median};
use crate::measure::Target;
use crate::suites::medians;
use crate::table::{Column, Table};

/// The flow of users who are neither nodes nor administrators.
const TENANTS: &str = "global-default";

pub(crate) async fn compare(options: &Options, stop: &CancellationToken) -> Result<Table> {
    let measure = async |home: &mut Cluster<'_>, far: &mut Cluster<'_>| {
        far.start_node(NodeKind::Mock).await?;
        let (kubeconfig, namespace) = (far.tenant().await?, far.namespace.name());
        let settings =
            json!({"kubeconfig": kubeconfig, "namespace": namespace, "tolerations": [{"operator": "Exists"}]});
        home.start_node(NodeKind::Remote(&settings)).await?;
        let [there, through] = [far.target()?, home.target()?].map(|target| Target { image: "any", ..target });
        through.one_by_one(1, false).await?;
        let [mut direct, mut remote] = ["direct", "remote"].map(Column::new);
        for _ in 0..options.runs {
            let (baseline, mut run) = (single_pods(&there).await?, single_pods(&through).await?);
            let added = run.get(&Figure::Ready).zip(baseline.get(&Figure::Ready)).map(|(with, without)| with - without);
            run.extend(added.map(|added| (Figure::AddedToStart, added)));
            direct.add(baseline.into_iter().chain(there.end(there.burst(options.pods).await?).await?).collect());

            let tenants = async || far.namespace.api.requests_of(TENANTS).await.context("no count of requests");
            let before = tenants().await?;
            run.extend(through.end(through.burst(options.pods).await?).await?);
            run.insert(Figure::RemoteRequests, (tenants().await? - before) / f64::from(options.pods));
            remote.add(run);
        }
        let sizes = format!("{} single pods, and a burst of {}. {}", options.starts, options.pods, medians(options));
        Ok(Table { title: "remote".into(), sizes, versions: home.versions().await?, columns: vec![direct, remote] })
    };
    cluster::with(options, stop, async |far| cluster::with(options, stop, async |home| measure(home, far).await).await)
        .await
}

async fn single_pods(target: &Target<'_>) -> Result<Run> {
    let (ready, gone) = target.one_by_one(target.options.starts, false).await?;
    let figures = [(Figure::Ready, median(ready)), (Figure::Gone, median(gone))];
    Ok(figures.into_iter().filter_map(|(figure, seconds)| Some((figure, seconds? * 1e3))).collect())
}

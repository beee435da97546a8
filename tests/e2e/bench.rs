//! `make bench` with a few pods. Only the presence of its figures is checked, and the counts that cannot vary.

use anyhow::Result;
use clap::Parser;
use outrigger_bench::Options;
use tokio_util::sync::CancellationToken;

use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    vec![
        test!(runs_every_suite),
        test!(compares_a_remote_pod_with_a_direct_one),
        test!(compares_given_nodes_and_removes_its_namespace),
        test!(measures_the_way_to_a_pod).needs_root("a pod network"),
        test!(compares_a_pod_with_a_bare_slurm_job).needs_root("Slurm needs root"),
    ]
}

async fn bench(flags: &[&str]) -> Result<String> {
    let tiny = "bench --runs=1 --starts=1 --pods=2 --log-lines=50 --mock-pods=4 --fleet-nodes=3 --fleet-pods=7 \
                --adopted-nodes=3 --image-mb=2 --settle=0.05 --idle=0.05";
    let options = Options::try_parse_from(tiny.split(' ').chain(flags.iter().copied()))?;
    let mut out = Vec::new();
    outrigger_bench::run(&options, &CancellationToken::new(), &mut out).await?;
    Ok(String::from_utf8(out)?)
}

/// The numbers in a row of a table, without their units.
fn row(report: &str, table: &str, label: &str) -> Vec<f64> {
    let table = report.split("\n## ").find(|section| section.starts_with(table)).expect(report);
    let cells = table.lines().find_map(|line| line.strip_prefix(&format!("| {label} |"))).expect(report);
    cells.split(' ').filter_map(|word| word.replace(',', "").parse().ok()).collect()
}

async fn runs_every_suite() -> Result<()> {
    let _permit = cluster_permit().await?;
    let report =
        bench(&["--on=", "--suites=local first-start mock tracing fleet adoption", "--binary", *BINARY]).await?;
    for (table, label) in [
        ("local", "Bound to Ready, host network"),
        ("local", "Reading the whole log"),
        ("local", "CPU per start"),
        ("local", "Idle memory, no pods"),
        ("first-start", "Bound to Ready, with the pull"),
        ("mock", "API requests in a pod's life"),
        ("tracing", "Spans received per pod"),
        ("fleet", "Memory, holding the burst"),
        ("fleet", "The same after reading all metrics, /pods and /stats/summary"),
    ] {
        assert!(row(&report, table, label)[0] > 0.0, "{table}, {label}: {report}");
    }
    assert_eq!(row(&report, "adoption", "All Nodes Ready").len(), 3, "{report}");
    assert_eq!(row(&report, "mock", "Burst, all gone").len(), 3, "{report}");
    assert_eq!(row(&report, "mock", "Memory per pod after a relist").len(), 1, "{report}");
    assert_eq!(row(&report, "fleet", "Nodes that were ever not Ready"), [0.0, 0.0], "{report}");
    Ok(())
}

async fn compares_a_remote_pod_with_a_direct_one() -> Result<()> {
    let _permits = two_cluster_permits().await?;
    let report = bench(&["--on=", "--suites=remote", "--binary", *BINARY]).await?;
    assert_eq!(row(&report, "remote", "Added to a start").len(), 1, "{report}");
    assert!(row(&report, "remote", "Requests to the other cluster")[0] >= 4.0, "{report}");
    Ok(())
}

async fn compares_a_pod_with_a_bare_slurm_job() -> Result<()> {
    let (site, _permit) = (hpc::Site::start().await?, cluster_permit().await?);
    let [folder, configuration] = ["home/work", "slurm.conf"].map(|name| site.path(name).display().to_string());
    let flags =
        ["--on=", "--suites=slurm", "--binary", *BINARY, "--slurm-dir", &folder, "--slurm-conf", &configuration];
    let report = bench(&flags).await?;
    assert_eq!(row(&report, "slurm", "Cancelled to ended, or deleted to gone").len(), 3, "{report}");
    site.emptied().await
}

async fn measures_the_way_to_a_pod() -> Result<()> {
    // The test below looks for any namespace that the benchmark has left in the shared cluster.
    let cluster = Cluster::private(&[]).await?;
    let _node = cluster.node(Backend::Local).name("local").start().await?;
    let (kubeconfig, image) =
        (format!("--kubeconfig={}", cluster.kubeconfig.display()), format!("--image={REGISTRY}/busybox:1"));
    let report = bench(&["--on=local", "--download-mb=2", "--connections=20", &image, &kubeconfig]).await?;
    for label in
        ["A download by kubectl port-forward", "The same from the pod's address", "Round trip to the pod's address"]
    {
        assert_eq!(row(&report, "local", label).len(), 1, "{report}");
    }
    Ok(())
}

async fn compares_given_nodes_and_removes_its_namespace() -> Result<()> {
    let (cluster, _, _) = (shared().await?, local().await?, mock().await?);
    let chart = scratch("bench").join("chart.svg");
    let (kubeconfig, chart_flag) =
        (format!("--kubeconfig={}", cluster.kubeconfig.display()), format!("--chart={}", chart.display()));
    let report = bench(&["--on=local mock", "--image=host", "--log-lines=0", &kubeconfig, &chart_flag]).await?;
    assert_eq!(row(&report, "local and mock", "Deleted to gone").len(), 3, "{report}");
    assert!(std::fs::read_to_string(chart)?.contains("Deleted to gone"));
    assert!(!cluster.kubectl(&["get", "namespaces"]).await?.contains("outrigger-bench"));
    Ok(())
}

//! What to measure. Each flag is also a variable, which is how `make` passes it.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{ValueEnum, value_parser};

use crate::processes::Processes;

/// Measures Kubernetes nodes from outside, and prints Markdown tables.
#[derive(clap::Parser, Debug)]
#[command(name = "outrigger-bench", args_override_self = true)]
pub struct Options {
    /// Nodes of your cluster to compare, with spaces between. Without any, the suites run on a throw-away cluster.
    #[arg(long, env = "ON", default_value = "")]
    on: String,
    /// The cluster of those nodes, in place of $KUBECONFIG or ~/.kube/config.
    #[arg(long)]
    pub(crate) kubeconfig: Option<PathBuf>,
    /// The image of the pods on those nodes. It needs sh, sleep, yes and head.
    #[arg(long, env = "IMAGE", default_value = "busybox:1")]
    pub(crate) image: String,
    /// The programs that make up each of those nodes on this machine, as in "a=kubelet,containerd* b=outrigger".
    #[arg(long, env = "PROCESSES", default_value = "")]
    processes: String,
    /// The suites to run on the throw-away cluster. `first-start` alone also runs on given nodes.
    #[arg(long, env = "SUITES", default_value = "local first-start mock tracing fleet adoption remote")]
    suites: String,
    /// The `outrigger` that the suites measure.
    #[arg(long, env = "BINARY")]
    binary: Option<PathBuf>,
    /// Each figure is the median of this many runs. A fleet runs once.
    #[arg(long, env = "RUNS", default_value_t = 3, value_parser = value_parser!(u32).range(1..=100))]
    pub(crate) runs: u32,
    /// Pods that a run starts one at a time on each network, or 0.
    #[arg(long, env = "STARTS", default_value_t = 10, value_parser = value_parser!(u32).range(..=10_000))]
    pub(crate) starts: u32,
    /// Pods in a burst on a given or `local` node.
    #[arg(long, env = "PODS", default_value_t = 100, value_parser = pod_count())]
    pub(crate) pods: u32,
    /// Megabytes in the image of the suite `first-start`, unpacked.
    #[arg(long, env = "IMAGE_MB", default_value_t = 1_600, value_parser = value_parser!(u32).range(1..=20_000))]
    pub(crate) image_mb: u32,
    /// Lines of 200 bytes in the log, or 0. A kubelet would rotate a longer one.
    #[arg(long, env = "LOG_LINES", default_value_t = 40_000, value_parser = value_parser!(u32).range(..=40_000))]
    pub(crate) log_lines: u32,
    /// Megabytes to download from a pod on each given node, or 0 to leave the network out.
    #[arg(long, env = "DOWNLOAD_MB", default_value_t = 0)]
    pub(crate) download_mb: u32,
    /// Connections to that pod that are open at once.
    #[arg(long, env = "CONNECTIONS", default_value_t = 2_000, value_parser = value_parser!(u32).range(1..=10_000))]
    pub(crate) connections: u32,
    /// Pods in a burst on a mock node, and in the smaller burst on a fleet.
    #[arg(long, env = "MOCK_PODS", default_value_t = 2_000, value_parser = pod_count())]
    pub(crate) mock_pods: u32,
    /// Nodes in the fleet.
    #[arg(long, env = "FLEET_NODES", default_value_t = 2_000, value_parser = value_parser!(u32).range(1..=10_000))]
    pub(crate) fleet_nodes: u32,
    /// Pods in the larger burst on the fleet.
    #[arg(long, env = "FLEET_PODS", default_value_t = 60_000, value_parser = pod_count())]
    pub(crate) fleet_pods: u32,
    /// Nodes in the suite `adoption`.
    #[arg(long, env = "ADOPTED_NODES", default_value_t = 1_000, value_parser = value_parser!(u32).range(1..=10_000))]
    pub(crate) adopted_nodes: u32,
    /// How long the leases of those two suites last. The node controller waits a quarter longer.
    #[arg(long, env = "LEASE_SECONDS", default_value_t = 200, value_parser = value_parser!(u32).range(40..=3600))]
    pub(crate) lease_seconds: u32,
    /// On a Slurm login host, a folder that the compute nodes share. The suite `slurm` needs it.
    #[arg(long, env = "SLURM_DIR")]
    pub(crate) slurm_dir: Option<PathBuf>,
    /// Slurm's configuration, if it is not in the usual place.
    #[arg(long, env = "SLURM_CONF")]
    pub(crate) slurm_conf: Option<PathBuf>,
    /// Seconds that a node is left alone before its use of CPU, memory and requests is read.
    #[arg(long, env = "SETTLE", default_value = "3", value_parser = seconds)]
    pub(crate) settle: Duration,
    /// Seconds over which idle CPU is measured.
    #[arg(long, env = "IDLE", default_value = "10", value_parser = seconds)]
    pub(crate) idle: Duration,
    /// Seconds without progress after which a measurement fails.
    #[arg(long, env = "PATIENCE", default_value = "120", value_parser = seconds)]
    pub(crate) patience: Duration,
    /// A file for the first table as an SVG bar chart.
    #[arg(long, env = "CHART")]
    pub(crate) chart: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Suite {
    Local,
    FirstStart,
    Mock,
    Tracing,
    Fleet,
    Adoption,
    Remote,
    Slurm,
}

impl Options {
    pub(crate) fn nodes(&self) -> Vec<&str> {
        words(&self.on).collect()
    }

    pub(crate) fn suites(&self) -> Result<Vec<Suite>> {
        let unknown = |name| {
            anyhow!(
                "SUITES: there is no suite {name:?}, only local, first-start, mock, tracing, fleet, adoption, remote and slurm"
            )
        };
        let suites = words(&self.suites).map(|name| Suite::from_str(name, false).map_err(|_| unknown(name)));
        let suites: Vec<_> = suites.collect::<Result<_>>()?;
        ensure!(!suites.is_empty(), "SUITES is empty: name a suite, or nodes in ON");
        Ok(suites)
    }

    pub(crate) fn processes_of(&self, node: &str) -> Result<Option<Processes>> {
        let mut patterns = Vec::new();
        for entry in self.processes.split_whitespace() {
            let (name, programs) =
                entry.split_once('=').with_context(|| format!("PROCESSES: {entry:?} is not NODE=PROGRAM,PROGRAM"))?;
            ensure!(self.nodes().contains(&name), "PROCESSES names the node {name:?}, which is not in ON");
            if name == node {
                patterns.extend(programs.split(',').map(String::from));
            }
        }
        Ok((!patterns.is_empty()).then(|| Processes::of(patterns)))
    }

    pub(crate) fn binary(&self) -> Result<PathBuf> {
        self.binary.clone().context("BINARY is not set: name the outrigger to measure")
    }
}

fn words(list: &str) -> impl Iterator<Item = &str> {
    list.split([' ', ',']).filter(|word| !word.is_empty())
}

fn pod_count() -> clap::builder::RangedI64ValueParser<u32> {
    value_parser!(u32).range(1..=1_000_000)
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected seconds from 0.001 to 86400")
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn options(flags: &[&str]) -> Options {
        Options::try_parse_from([&["bench"], flags].concat()).unwrap()
    }

    #[test]
    fn each_node_gets_its_own_programs() {
        let options = options(&["--on=a b,c", "--processes=a=kubelet,containerd* b=/opt/outrigger"]);
        assert_eq!(options.nodes(), ["a", "b", "c"]);
        let expected = Processes::of(vec!["kubelet".into(), "containerd*".into()]);
        assert_eq!(options.processes_of("a").unwrap(), Some(expected));
        assert_eq!(options.processes_of("c").unwrap(), None);
    }

    #[test]
    fn a_mistake_is_named() {
        let processes = |flag| options(&["--on=a", flag]).processes_of("a").unwrap_err().to_string();
        assert!(processes("--processes=kubelet").contains("\"kubelet\" is not NODE="));
        assert!(processes("--processes=b=kubelet").contains("\"b\", which is not in ON"));
        assert!(options(&["--suites=mock flet"]).suites().unwrap_err().to_string().contains("\"flet\""));
        assert!(options(&["--suites="]).suites().is_err());
        for flag in ["--runs=0", "--pods=0", "--settle=-1", "--idle=0", "--patience=NaN"] {
            assert!(Options::try_parse_from(["bench", flag]).is_err(), "{flag}");
        }
    }
}

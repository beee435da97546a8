//! The measurements that any node can take.

use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::time::{Instant, sleep};

use crate::Options;
use crate::figures::{Figure, Run, median};
use crate::pods::{Batch, Namespace, Stage, Template, WAIT_FOR_STOP};
use crate::processes::{Processes, Usage};

pub(crate) const LOG_LINE_BYTES: usize = 200;
const LOG_READS: usize = 5;
/// How often a kubelet looks at its containers.
const KUBELET_PERIOD: Duration = Duration::from_secs(1);

/// A node, or the nodes of a fleet.
pub(crate) struct Target<'a> {
    pub(crate) options: &'a Options,
    pub(crate) namespace: &'a Namespace,
    pub(crate) nodes: Vec<String>,
    pub(crate) image: &'a str,
    pub(crate) processes: Option<Processes>,
}

/// A burst of pods that are all Ready.
pub(crate) struct Burst {
    batch: Batch,
    pub(crate) run: Run,
    usage_before: Option<Usage>,
    requests_before: Option<f64>,
}

impl Target<'_> {
    /// One run of everything, on a node that runs real containers.
    pub(crate) async fn everything(&self) -> Result<Run> {
        // This pod pulls the image.
        self.one_by_one(1, false).await?;
        let mut run = Run::new();
        let (ready_on_host, _) = self.one_by_one(self.options.starts, true).await?;
        let (ready, gone) = self.one_by_one(self.options.starts, false).await?;
        for (figure, times) in
            [(Figure::ReadyOnHostNetwork, ready_on_host), (Figure::Ready, ready), (Figure::Gone, gone)]
        {
            run.extend(median(times).map(|seconds| (figure, seconds * 1e3)));
        }
        let mut burst = self.burst(self.options.pods).await?;
        self.hold(&mut burst).await?;
        run.extend(self.end(burst).await?);
        if self.options.log_lines > 0 {
            run.extend(median(self.log_reads().await?).map(|seconds| (Figure::Log, seconds * 1e3)));
        }
        Ok(run)
    }

    pub(crate) async fn burst(&self, pods: u32) -> Result<Burst> {
        let batch = self.namespace.batch(pods, &self.nodes, Template::idle(self.image)).await?;
        let usage_before = self.settled_usage().await?;
        let requests_before = self.namespace.api.node_requests().await;
        let mut run = Run::from([(Figure::AllReady, batch.time_all(Stage::Ready).await?)]);
        if let Some((before, after)) = usage_before.zip(self.settled_usage().await?) {
            run.extend(costs(before, after, pods));
        }
        Ok(Burst { batch, run, usage_before, requests_before })
    }

    /// Leaves the node alone with its pods.
    pub(crate) async fn hold(&self, burst: &mut Burst) -> Result<()> {
        let Some(processes) = &self.processes else { return Ok(()) };
        let (began, before) = (Instant::now(), processes.usage()?);
        sleep(self.options.idle).await;
        let (elapsed, after) = (began.elapsed(), processes.usage()?);
        burst.run.insert(Figure::IdleCpu, (after.cpu_seconds - before.cpu_seconds) * 1e3 / elapsed.as_secs_f64());
        Ok(())
    }

    /// Deletes the pods.
    pub(crate) async fn end(&self, burst: Burst) -> Result<Run> {
        let Burst { batch, mut run, requests_before, .. } = burst;
        run.insert(Figure::AllGone, batch.time_all(Stage::Gone).await?);
        // Events trail the pods.
        sleep(self.options.settle).await;
        let requests = requests_before.zip(self.namespace.api.node_requests().await);
        let requests = requests.map(|(before, after)| (after - before) / f64::from(batch.count));
        // A pod's life takes at least two, so a node with fewer has an identity whose requests are counted elsewhere.
        run.extend(requests.filter(|&requests| requests >= 2.0).map(|requests| (Figure::Requests, requests)));
        Ok(run)
    }

    /// Memory per pod once the node has started one more, which shows that it follows the API server again.
    pub(crate) async fn memory_after_outage(&self, burst: &Burst) -> Result<Option<f64>> {
        self.one_by_one(1, false).await?;
        let usages = burst.usage_before.zip(self.settled_usage().await?);
        Ok(usages.map(|(before, after)| memory_per_pod(before, after, burst.batch.count)))
    }

    async fn settled_usage(&self) -> Result<Option<Usage>> {
        sleep(self.options.settle).await;
        self.processes.as_ref().map(Processes::usage).transpose()
    }

    /// The seconds that each pod took to be Ready, and to be gone.
    pub(crate) async fn one_by_one(&self, pods: u32, host_network: bool) -> Result<(Vec<f64>, Vec<f64>)> {
        let template = Template { host_network, ..Template::idle(self.image) };
        let batch = self.namespace.batch(pods, &self.nodes, template).await?;
        let (mut ready, mut gone) = (Vec::new(), Vec::new());
        for index in 0..pods {
            // The pauses are spread evenly, or every request would meet a node that polls at the same point of its period.
            let pause = KUBELET_PERIOD.min(self.options.settle).mul_f64((f64::from(index) + 0.5) / f64::from(pods));
            sleep(pause).await;
            ready.push(batch.time_one(index, Stage::Ready).await?);
            sleep(pause).await;
            gone.push(batch.time_one(index, Stage::Gone).await?);
        }
        Ok((ready, gone))
    }

    /// The seconds that each read of a whole log took.
    async fn log_reads(&self) -> Result<Vec<f64>> {
        let (api, lines) = (&self.namespace.api, self.options.log_lines);
        let script = format!("yes {} | head -n {lines}; {WAIT_FOR_STOP}", "o".repeat(LOG_LINE_BYTES - 1));
        let batch =
            self.namespace.batch(1, &self.nodes, Template { script: &script, ..Template::idle(self.image) }).await?;
        batch.time_all(Stage::Ready).await?;
        let (path, size) = (format!("{}/log", batch.path_of(0)), lines as usize * LOG_LINE_BYTES);
        let complaint = format!("{path} does not hold its {size} bytes (set LOG_LINES=0 for a node that runs nothing)");
        api.poll(&complaint, async || Ok(api.get(&path).await?.len() == size)).await?;
        let mut times = Vec::new();
        for _ in 0..LOG_READS {
            let began = Instant::now();
            let read = api.get(&path).await?.len();
            times.push(began.elapsed().as_secs_f64());
            ensure!(read == size, "{path} gave {read} of its {size} bytes");
        }
        batch.time_all(Stage::Gone).await?;
        Ok(times)
    }
}

fn costs(before: Usage, after: Usage, pods: u32) -> Run {
    Run::from([
        (Figure::CpuPerStart, (after.cpu_seconds - before.cpu_seconds) * 1e3 / f64::from(pods)),
        (Figure::IdleMemory, before.memory_kib / 1024.0),
        (Figure::MemoryPerPod, memory_per_pod(before, after, pods)),
    ])
}

fn memory_per_pod(before: Usage, after: Usage, pods: u32) -> f64 {
    (after.memory_kib - before.memory_kib) / f64::from(pods)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_costs_its_share_of_what_the_burst_added() {
        let before = Usage { cpu_seconds: 1.0, memory_kib: 10_240.0, peak_kib: 0.0 };
        let after = Usage { cpu_seconds: 2.5, memory_kib: 20_240.0, peak_kib: 0.0 };
        let expected = [(Figure::CpuPerStart, 0.75), (Figure::IdleMemory, 10.0), (Figure::MemoryPerPod, 5.0)];
        assert_eq!(costs(before, after, 2000), Run::from(expected));
    }
}

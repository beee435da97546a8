//! End-to-end tests of the built program on real Kubernetes components. See `docs/testing.md`.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a panic fails the test that it is in")]

mod callers;
mod certificates;
mod chaos;
mod chart;
mod cluster;
mod dev;
mod failover;
mod footprint;
#[allow(dead_code, unused_imports)]
mod harness;
mod images;
mod kit;
mod metrics;
mod node;
mod outages;
mod parity;
mod restart;
mod root_folder;
mod run;
mod slurm;
mod streams;
mod tracing;

fn main() -> std::process::ExitCode {
    // The kit opens `local` in this process, which so becomes its shims' program.
    if let Some(code) = outrigger_local::dispatch() {
        return code;
    }
    let mut tests = Vec::new();
    tests.extend(chaos::tests());
    tests.extend(outages::tests());
    tests.extend(failover::tests());
    tests.extend(slurm::tests());
    tests.extend(callers::tests());
    tests.extend(certificates::tests());
    tests.extend(chart::tests());
    tests.extend(cluster::tests());
    tests.extend(dev::tests());
    tests.extend(footprint::tests());
    tests.extend(images::tests());
    tests.extend(kit::tests());
    tests.extend(metrics::tests());
    tests.extend(node::tests());
    tests.extend(parity::tests());
    tests.extend(restart::tests());
    tests.extend(root_folder::tests());
    tests.extend(run::tests());
    tests.extend(streams::tests());
    tests.extend(tracing::tests());
    harness::main(tests)
}

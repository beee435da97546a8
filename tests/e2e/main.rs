//! End-to-end tests of the built program on real Kubernetes components. See `docs/testing.md`.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a panic fails the test that it is in")]
#![expect(clippy::disallowed_methods, reason = "each test has a thread of its own, which it may block")]

mod bench;
mod callers;
mod certificates;
mod chaos;
mod chart;
mod cluster;
mod dev;
mod devices;
mod doctor;
mod eviction;
mod failover;
mod fleet;
mod footprint;
mod greedy_pods;
mod harness;
mod images;
mod joining;
mod kit;
mod kubeconfigs;
mod metrics;
mod network;
mod node;
mod outages;
mod packages;
mod parity;
mod pod_isolation;
mod release;
mod remote;
mod requests;
mod resize;
mod restart;
mod root_folder;
mod run;
mod runs;
mod shared_network;
mod slurm;
mod stalls;
mod standby;
mod stateful;
mod storage_limits;
mod streams;
mod switching;
mod tracing;
mod users;
mod vm;

fn main() -> std::process::ExitCode {
    // The kit opens `local` in this process, which so becomes its shims' program.
    if let Some(code) = outrigger_local::dispatch().or_else(kit::dispatch) {
        return code;
    }
    // Those that mostly wait go first.
    let groups = [
        vm::tests(),
        network::tests(),
        joining::tests(),
        chaos::tests(),
        remote::tests(),
        standby::tests(),
        outages::tests(),
        stalls::tests(),
        slurm::tests(),
        failover::tests(),
        eviction::tests(),
        bench::tests(),
        requests::tests(),
        callers::tests(),
        certificates::tests(),
        chart::tests(),
        cluster::tests(),
        dev::tests(),
        devices::tests(),
        doctor::tests(),
        fleet::tests(),
        footprint::tests(),
        greedy_pods::tests(),
        images::tests(),
        kit::tests(),
        kubeconfigs::tests(),
        metrics::tests(),
        node::tests(),
        packages::tests(),
        parity::tests(),
        pod_isolation::tests(),
        release::tests(),
        resize::tests(),
        restart::tests(),
        root_folder::tests(),
        run::tests(),
        runs::tests(),
        shared_network::tests(),
        stateful::tests(),
        storage_limits::tests(),
        streams::tests(),
        switching::tests(),
        tracing::tests(),
        users::tests(),
    ];
    harness::main(groups.into_iter().flatten().collect())
}

//! Prepares the process for a command: threads, limits, TLS and telemetry.

use std::process::ExitCode;

use anyhow::Context as _;

use crate::telemetry::{self, LogOptions, TraceOptions, error_chain, one_line};

/// A login host may have hundreds of cores, and each thread costs memory.
pub(super) const MAX_THREADS: usize = 4;

/// Runs `work` on a new runtime, and prints its error.
pub(super) fn execute(
    log: &LogOptions,
    traces: TraceOptions,
    threads: usize,
    work: impl Future<Output = anyhow::Result<ExitCode>>,
) -> ExitCode {
    let run = || {
        // It fails only if the embedding program has chosen a provider already.
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but builds in seconds with a C compiler alone"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        raise_open_file_limit();
        crate::heap::use_one_arena();
        let threads = threads.min(std::thread::available_parallelism().map_or(1, usize::from));
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build();
        let runtime = runtime.context("cannot start threads")?;
        let telemetry = telemetry::start(log, traces, runtime.handle())?;
        let outcome = runtime.block_on(work);
        telemetry.flush();
        runtime.shutdown_background();
        outcome
    };
    run().unwrap_or_else(|error: anyhow::Error| {
        eprintln!("error: {}", one_line(&error_chain(&error)));
        ExitCode::FAILURE
    })
}

/// Each watched Secret and each stream holds a socket, and the usual soft limit is 1,024.
fn raise_open_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    // A refusal leaves the lower limit, which small nodes never reach.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

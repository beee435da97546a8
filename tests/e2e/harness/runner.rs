//! Lists and runs the tests.

use std::cell::Cell;
use std::env;
use std::fs::File;
use std::io::Write;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use futures::future::{FutureExt, LocalBoxFuture};
use libtest_mimic::{Arguments, Completion, Trial};
use tokio::runtime::{Handle, Runtime};
use tokio::time::sleep;

use super::cluster::kubernetes_minor;
use super::namespaces;

/// Tests wait much more than they compute.
const TESTS_AT_ONCE: usize = 12;
/// Without the time that a test spends in [`queued`].
const TIME_LIMIT: Duration = Duration::from_secs(900);
/// An unoptimized build copies a test's nested futures through the stack, and a thread's usual 2 MiB do not hold them.
const STACK_BYTES: usize = 32 << 20;

/// An async function as a [`Test`], named after its module and itself.
macro_rules! test_of {
    ($function:ident) => {
        $crate::harness::Test::new(
            format!("{}::{}", module_path!().trim_start_matches("e2e::"), stringify!($function)),
            $function,
        )
    };
}
pub(crate) use test_of as test;

thread_local! {
    /// How many of this test's futures are in [`queued`].
    static QUEUED: Cell<usize> = const { Cell::new(0) };
}

/// Waits for what other tests hold. How long they take is not this test's matter, so its time limit stands still.
pub(crate) async fn queued<T>(acquire: impl Future<Output = T>) -> T {
    struct Queued;
    impl Drop for Queued {
        fn drop(&mut self) {
            QUEUED.set(QUEUED.get() - 1);
        }
    }
    QUEUED.set(QUEUED.get() + 1);
    let _queued = Queued;
    acquire.await
}

/// Ends when the test has run for `limit`, or has been queued for so long that tests must be waiting for each other.
async fn time_is_up(limit: Duration) -> anyhow::Error {
    const STEP: Duration = Duration::from_secs(1);
    let (mut running, mut waiting) = (Duration::ZERO, Duration::ZERO);
    while running < limit && waiting < limit * 2 {
        sleep(STEP).await;
        *if QUEUED.get() == 0 { &mut running } else { &mut waiting } += STEP;
    }
    anyhow!("not done after {running:?} of its own and {waiting:?} of waiting for other tests")
}

pub(crate) struct Test {
    name: String,
    body: Box<dyn FnOnce() -> LocalBoxFuture<'static, Result<()>> + Send>,
    needs_root: Option<&'static str>,
    oldest_kubernetes: Option<u32>,
    time_limit: Duration,
}

impl Test {
    pub(crate) fn new(name: impl Into<String>, body: impl AsyncFnOnce() -> Result<()> + Send + 'static) -> Self {
        let body = Box::new(|| async move { body().await }.boxed_local());
        Self { name: name.into(), body, needs_root: None, oldest_kubernetes: None, time_limit: TIME_LIMIT }
    }

    /// For an ordinary user the test is listed as skipped, with `reason`. With `CI=true` it fails instead.
    pub(crate) fn needs_root(self, reason: &'static str) -> Self {
        Self { needs_root: Some(reason), ..self }
    }

    /// On a release before 1.`minor`, whose API lacks what the test uses, it is listed as skipped.
    pub(crate) fn needs_kubernetes(self, minor: u32) -> Self {
        Self { oldest_kubernetes: Some(minor), ..self }
    }

    /// Replaces the 15 minutes after which a test fails.
    pub(crate) fn time_limit(self, time_limit: Duration) -> Self {
        Self { time_limit, ..self }
    }

    fn into_trial(self, runtime: Handle) -> Trial {
        let Self { name, body, needs_root, oldest_kubernetes, time_limit } = self;
        Trial::ignorable_test(name.clone(), move || {
            let began = Instant::now();
            if let Some(reason) = needs_root.filter(|_| !namespaces::is_root()) {
                return match env::var("CI").as_deref() {
                    Ok("true") => Err(format!("CI skips nothing, and this test needs root: {reason}").into()),
                    _ => Ok(Completion::ignored_with(format!("needs root: {reason}"))),
                };
            }
            if let Some(minor) = oldest_kubernetes.filter(|minor| kubernetes_minor() < *minor) {
                return Ok(Completion::ignored_with(format!("needs Kubernetes 1.{minor}")));
            }
            let run = move || {
                runtime.block_on(async {
                    tokio::select! {
                        outcome = body() => outcome,
                        error = time_is_up(time_limit) => Err(error),
                    }
                })
            };
            let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(run)?;
            let outcome = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            record_time(&name, began);
            outcome.map(|()| Completion::Completed).map_err(|error| format!("{error:#}").into())
        })
    }
}

/// Adds a line to `seconds.log` among the logs, which shows where a run's time goes.
fn record_time(test: &str, began: Instant) {
    let line = format!("{} {test}\n", began.elapsed().as_secs());
    let file = File::options().create(true).append(true).open(namespaces::logs().join("seconds.log"));
    file.and_then(|mut file| file.write_all(line.as_bytes())).expect("a writable log folder");
}

pub(crate) fn main(mut tests: Vec<Test>) -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(TESTS_AT_ONCE);
    // Several filters, with commas between them, run their tests on one control plane.
    if let Some(filters) = arguments.filter.take_if(|filter| filter.contains(',')) {
        tests.retain(|test| filters.split(',').any(|filter| test.name.contains(filter)));
    }
    let runtime = Runtime::new().expect("a runtime");
    let trials: Vec<_> = tests.into_iter().map(|test| test.into_trial(runtime.handle().clone())).collect();
    let runs_any = !arguments.list && trials.iter().any(|trial| !arguments.is_filtered_out(trial));
    if runs_any && !namespaces::is_entered() {
        return runtime.block_on(namespaces::run_this_program()).unwrap_or_else(|error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        });
    }
    // Not by returning: dropping the runtime would wait for whatever a failed test left blocked.
    libtest_mimic::run(&arguments, trials).exit()
}

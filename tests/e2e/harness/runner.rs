//! Lists and runs the tests.

use std::env;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures::future::{FutureExt, LocalBoxFuture};
use libtest_mimic::{Arguments, Completion, Trial};
use tokio::runtime::{Handle, Runtime};

use super::namespaces;

/// Tests wait much more than they compute.
const TESTS_AT_ONCE: usize = 12;
/// It includes the wait for a private cluster.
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

pub(crate) struct Test {
    name: String,
    body: Box<dyn FnOnce() -> LocalBoxFuture<'static, Result<()>> + Send>,
    needs_root: Option<&'static str>,
    time_limit: Duration,
}

impl Test {
    pub(crate) fn new(name: impl Into<String>, body: impl AsyncFnOnce() -> Result<()> + Send + 'static) -> Self {
        let body = Box::new(|| async move { body().await }.boxed_local());
        Self { name: name.into(), body, needs_root: None, time_limit: TIME_LIMIT }
    }

    /// For an ordinary user the test is listed as skipped, with `reason`. With `CI=true` it fails instead.
    pub(crate) fn needs_root(self, reason: &'static str) -> Self {
        Self { needs_root: Some(reason), ..self }
    }

    /// Replaces the 15 minutes after which a test fails.
    pub(crate) fn time_limit(self, time_limit: Duration) -> Self {
        Self { time_limit, ..self }
    }

    fn into_trial(self, runtime: Handle) -> Trial {
        let Self { name, body, needs_root, time_limit } = self;
        Trial::ignorable_test(name, move || {
            if let Some(reason) = needs_root.filter(|_| !namespaces::is_root()) {
                return match env::var("CI").as_deref() {
                    Ok("true") => Err(format!("CI skips nothing, and this test needs root: {reason}").into()),
                    _ => Ok(Completion::ignored_with(format!("needs root: {reason}"))),
                };
            }
            let run = move || runtime.block_on(async { tokio::time::timeout(time_limit, body()).await });
            let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(run)?;
            let outcome = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("not done after {time_limit:?}")));
            outcome.map(|()| Completion::Completed).map_err(|error| format!("{error:#}").into())
        })
    }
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

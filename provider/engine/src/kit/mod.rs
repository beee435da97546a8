//! Checks a backend against the contract, with no cluster.
//!
//! ```no_run
//! # async fn test(runtime: impl outrigger_contract::Runtime) {
//! let findings = outrigger_engine::kit::Kit::new("busybox").check_runtime(runtime).await;
//! assert!(findings.failed.is_empty(), "{findings:#?}");
//! # }
//! ```

mod inputs;
mod provider;
mod runtime;
mod test_pod;

use std::time::Duration;

use outrigger_contract::k8s::Pod;
use outrigger_contract::{Backend, Error, ErrorKind, NodeIdentity, Provider, Result, Runtime};

pub use self::inputs::MemoryInputs;
use self::test_pod::TestPod;
use crate::Engine;

/// Runs small pods on a backend, one at a time, and removes each.
#[derive(Clone, Debug)]
pub struct Kit {
    image: String,
    patience: Duration,
    adapt: fn(&mut Pod, Option<i32>),
}

/// The outcome of each check, by name.
#[derive(Debug, Default)]
#[non_exhaustive]
#[must_use]
pub struct Findings {
    /// The checks that passed.
    pub passed: Vec<&'static str>,
    /// The checks of optional calls that the backend answers with [unsupported](Error::unsupported).
    pub skipped: Vec<&'static str>,
    /// The checks that failed, each with the rule that was broken.
    pub failed: Vec<(&'static str, String)>,
}

impl Kit {
    /// A kit whose pods run `image`, which needs `sh` and `sleep`.
    pub fn new(image: impl Into<String>) -> Self {
        Self { image: image.into(), patience: Duration::from_secs(60), adapt: |_, _| {} }
    }

    /// Sets how long one check may take. The default is a minute.
    #[must_use]
    pub fn patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// Edits each pod before it runs, for a backend that needs annotations or has no shell.
    ///
    /// The pod's one container must write a line, then exit with the given code, or with `None` run until it is stopped.
    #[must_use]
    pub fn adapt(mut self, adapt: fn(&mut Pod, Option<i32>)) -> Self {
        self.adapt = adapt;
        self
    }

    /// Checks a backend that takes whole pods.
    pub async fn check_provider(&self, provider: &dyn Provider) -> Findings {
        let mut check_run = CheckRun::open(self, provider).await;
        provider::check(&mut check_run, provider).await;
        check_run.findings
    }

    /// Checks a backend that runs containers: first its own calls, then whole pods through the [`Engine`].
    pub async fn check_runtime(&self, runtime: impl Runtime) -> Findings {
        let mut check_run = CheckRun::open(self, &runtime).await;
        runtime::check(&mut check_run, &runtime).await;
        provider::check(&mut check_run, &Engine::new(runtime)).await;
        check_run.findings
    }

    /// Checks that a container outlives the runtime that started it, and that the next runtime from `open` adopts it.
    pub async fn check_restart<R: Runtime>(&self, open: impl Fn() -> Result<R>) -> Findings {
        let mut check_run = CheckRun { kit: self, findings: Findings::default() };
        let outcome = async {
            let test_pod = self.pod(None)?;
            let outcome = self.with_timeout(runtime::survives_a_restart(&open, &test_pod)).await;
            let last = open()?;
            last.recover(&node()).await?;
            outcome.and(last.remove(test_pod.uid()).await)
        };
        check_run.record("a_container_outlives_its_node", outcome.await);
        check_run.findings
    }

    pub(crate) fn pod(&self, exit_code: Option<i32>) -> Result<TestPod> {
        TestPod::new(self, exit_code)
    }

    async fn with_timeout(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let outcome = tokio::time::timeout(self.patience, work).await;
        outcome.unwrap_or_else(|_| Err(Error::retry(format!("no outcome within {:?}", self.patience))))
    }
}

struct CheckRun<'a> {
    kit: &'a Kit,
    findings: Findings,
}

impl<'a> CheckRun<'a> {
    async fn open(kit: &'a Kit, backend: &dyn Backend) -> Self {
        let mut check_run = Self { kit, findings: Findings::default() };
        let opening = async {
            let is_plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
            require(!backend.name().is_empty() && backend.name().bytes().all(is_plain), "a name must be lower-case")?;
            backend.recover(&node()).await?;
            for amount in backend.profile().await?.capacity.values() {
                outrigger_contract::quantity::millis(&amount.0)?;
            }
            backend.remove(kit.pod(None)?.uid()).await
        };
        check_run.record("describes_itself_and_removes_an_unknown_pod", kit.with_timeout(opening).await);
        check_run
    }

    /// Runs `check` on a new pod that exits with `exit_code`, then removes the pod.
    async fn run(
        &mut self,
        name: &'static str,
        backend: &dyn Backend,
        exit_code: Option<i32>,
        check: impl AsyncFnOnce(&TestPod) -> Result<()>,
    ) {
        let outcome = async {
            let test_pod = self.kit.pod(exit_code)?;
            let outcome = self.kit.with_timeout(check(&test_pod)).await;
            let removed = self.kit.with_timeout(backend.remove(test_pod.uid())).await;
            test_pod.explain(outcome).and(removed)
        };
        let outcome = outcome.await;
        self.record(name, outcome);
    }

    fn record(&mut self, name: &'static str, outcome: Result<()>) {
        match outcome {
            Ok(()) => self.findings.passed.push(name),
            Err(error) if error.reason() == Some(NOT_OFFERED) => self.findings.skipped.push(name),
            Err(error) => self.findings.failed.push((name, error.to_string())),
        }
    }
}

const NOT_OFFERED: &str = "NotOffered";

/// Marks the error of a call that a backend need not offer, so that the check is skipped.
fn optional<T>(result: Result<T>) -> Result<T> {
    result.map_err(|error| if error.kind() == ErrorKind::Unsupported { error.with_reason(NOT_OFFERED) } else { error })
}

fn require(holds: bool, rule: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::rejected(rule)) }
}

fn node() -> NodeIdentity {
    NodeIdentity::new("kit", "kit")
}

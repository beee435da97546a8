//! A runtime whose containers do what a test tells them. It outlives engines, and records every call and broken rule.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use outrigger_contract::*;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use crate::time::wall_clock;

/// What happens to one call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    Panic,
    PanicAfterEffect,
    /// It takes effect only after that many seconds.
    Hang(f64),
}

impl Fault {
    pub(super) const HANG_FOR_EVER: Self = Self::Hang(1e7);
}

/// Panics without printing anything.
fn panic_quietly() -> ! {
    std::panic::resume_unwind(Box::new("a fault of the fake runtime"))
}

#[derive(Default)]
pub(super) struct HostState {
    /// Each call as `start main/0`, with its time.
    pub(super) calls: Vec<(Duration, String)>,
    pub(super) attempts: BTreeMap<AttemptId, Attempt>,
    /// Attempts whose record has been wiped out.
    pub(super) forgotten: HashSet<AttemptId>,
    pub(super) violations: Vec<String>,
    /// Counts the sandboxes made so far.
    pub(super) generation: u32,
    pub(super) sandbox_exists: bool,
    pub(super) volumes: BTreeMap<String, Volume>,
    pub(super) targets: Vec<AttemptId>,
    pub(super) resolv_confs: Vec<String>,
    pub(super) max_pids: Option<u64>,
    pub(super) eviction: Option<Cause>,
    /// The eviction has been recorded and announced.
    pub(super) eviction_is_known: bool,

    /// Calls that begin with a key fail with its error.
    pub(super) errors: HashMap<&'static str, Error>,
    /// Calls that begin with a key take that many seconds.
    pub(super) delays: HashMap<&'static str, f64>,
    /// Each strikes the next call that begins with its key, once.
    pub(super) faults: Vec<(&'static str, Fault)>,
    /// Emptied with the sandbox.
    pub(super) disk_usage: DiskUsage,
    /// Programs that exit 1 when they are run as a probe or hook.
    pub(super) failing: HashSet<&'static str>,
    /// Containers that ignore TERM.
    pub(super) ignoring_sigterm: HashSet<&'static str>,
    pub(super) absent_images: HashSet<&'static str>,
    pub(super) keeps_no_record: bool,
    pub(super) log: String,
    /// The pod's init containers in order, and whether each is a sidecar.
    pub(super) init: Vec<(String, bool)>,
    /// Draws more delays, temporary errors, hangs and panics.
    pub(super) chaos: Option<fastrand::Rng>,
}

pub(super) struct FakeHost {
    state: Mutex<HostState>,
    changed: Notify,
    pub(super) epoch: Instant,
}

impl FakeHost {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self { state: Mutex::default(), changed: Notify::new(), epoch: Instant::now() })
    }

    pub(super) fn state(&self) -> MutexGuard<'_, HostState> {
        self.state.lock()
    }

    /// Ends the running attempts that `which` picks.
    pub(super) fn end(&self, which: impl Fn(&AttemptId) -> bool, exit: impl Fn(Timestamp) -> Exit) {
        for attempt in self.state().attempts.values_mut().filter(|it| it.exit.is_none() && which(&it.id)) {
            attempt.exit = Some(exit(attempt.started_at));
        }
        self.changed.notify_waiters();
    }

    pub(super) fn exit(&self, name: &str, code: i32) {
        self.end(|id| &*id.container == name, |since| Exit::new(code, since, wall_clock()));
    }

    pub(super) fn lose_sandbox(&self) {
        self.end(|_| true, |_| Exit::unknown("lost"));
        let mut state = self.state();
        (state.sandbox_exists, state.disk_usage) = (false, DiskUsage::default());
        state.attempts.values_mut().for_each(|attempt| attempt.sandbox_gone = true);
    }

    async fn tear_down(&self, call: &str) -> Result<()> {
        let effect = || {
            self.lose_sandbox();
            Ok(())
        };
        self.call(call.into(), effect).await
    }

    /// The call takes effect at once, and its answer may take a while.
    async fn call<T>(&self, call: String, effect: impl FnOnce() -> Result<T>) -> Result<T> {
        let (error, delay, fault) = {
            let mut state = self.state();
            let mut fault = state.take_fault(&call);
            let mut error = state.errors.iter().find(|(key, _)| call.starts_with(*key)).map(|(_, it)| it.clone());
            let mut delay = state.delays.iter().find(|(key, _)| call.starts_with(*key)).map_or(0.0, |(_, it)| *it);
            if let Some(random) = &mut state.chaos {
                delay = if random.bool() { 0.0 } else { random.f64() * 3.0 };
                error = (random.u8(..8) == 0).then(|| Error::retry("chaos"));
                match random.u8(..48) {
                    0 => fault = Some(Fault::Panic),
                    1 => fault = Some(Fault::PanicAfterEffect),
                    // The engine must wait for these two, and may drop the others.
                    2 if call.starts_with("sandbox") || call.starts_with("start") => delay = random.f64() * 200.0,
                    2 => fault = Some(Fault::HANG_FOR_EVER),
                    _ => {}
                }
            }
            state.calls.push((self.epoch.elapsed(), call));
            (error, delay, fault)
        };
        match fault {
            Some(Fault::Panic) => panic_quietly(),
            Some(Fault::Hang(seconds)) => sleep(Duration::from_secs_f64(seconds)).await,
            _ => {}
        }
        let result = error.map_or_else(effect, Err);
        if fault == Some(Fault::PanicAfterEffect) {
            panic_quietly();
        }
        if delay > 0.0 {
            sleep(Duration::from_secs_f64(delay)).await;
        }
        result
    }
}

impl HostState {
    fn take_fault(&mut self, call: &str) -> Option<Fault> {
        let at = self.faults.iter().position(|(key, _)| call.starts_with(key))?;
        Some(self.faults.remove(at).1)
    }

    pub(super) fn running(&self) -> impl Iterator<Item = &AttemptId> {
        self.attempts.values().filter(|attempt| attempt.exit.is_none()).map(|attempt| &attempt.id)
    }

    fn begin(&mut self, spec: &ContainerSpec) -> Attempt {
        let id = &spec.attempt;
        let here = |name: &str| {
            let attempts = self.attempts.values().filter(|it| !it.sandbox_gone && &*it.id.container == name);
            attempts.map(|it| it.exit.as_ref().map(|exit| exit.code)).collect::<Vec<_>>()
        };
        let before = self.init.iter().take_while(|(name, _)| *name != *id.container);
        let skipped = before.filter(|_| &*id.container != "debug").any(|(name, sidecar)| match sidecar {
            true => here(name).is_empty(),
            false => !here(name).contains(&Some(0)),
        });
        let rerun = self.init.contains(&(id.container.to_string(), false)) && here(&id.container).contains(&Some(0));
        let broken = [
            (skipped, "starts ahead of an init container"),
            (rerun, "is an init container that has succeeded in this sandbox"),
            (self.eviction_is_known, "starts after the eviction"),
            (self.forgotten.contains(id), "starts twice"),
            (self.running().any(|other| other.container == id.container), "starts beside an earlier attempt"),
        ];
        self.violations.extend(broken.iter().filter(|(broken, _)| *broken).map(|(_, how)| format!("{id:?} {how}")));
        self.resolv_confs.push(spec.resolv_conf.clone());
        self.targets.extend(spec.target.clone());
        let image = spec.container.image.as_deref().unwrap().into();
        let attempt = Attempt::new(id.clone(), image, spec.image.id.clone(), wall_clock());
        self.attempts.insert(id.clone(), attempt.clone());
        attempt
    }
}

pub(super) struct FakeRuntime(pub(super) Arc<FakeHost>);

#[async_trait]
impl Backend for FakeRuntime {
    fn name(&self) -> &str {
        "fake"
    }

    fn support(&self) -> Support {
        let offered = [Feature::SharedProcesses, Feature::ImageVolumes, Feature::OtherVolumes, Feature::VariableFiles];
        offered.into_iter().fold(Support::none(), Support::allow)
    }

    async fn remove(&self, _: &PodUid) -> Result<()> {
        self.0.tear_down("remove").await
    }
}

#[async_trait]
impl Access for FakeRuntime {
    async fn logs(&self, _: &PodUid, _: &AttemptId, request: LogRequest) -> Result<LogBatches> {
        let log = self.0.state().log.clone();
        let mut lines: Vec<_> =
            log.split_inclusive('\n').map(|it| LogRecord::new(wall_clock(), it.to_owned())).collect();
        lines.drain(..lines.len().saturating_sub(request.tail.unwrap() as usize));
        Ok(futures::stream::iter([Ok(lines)]).boxed())
    }

    async fn exec(&self, _: &PodUid, _: &AttemptId, command: &[String], _: Streams) -> Result<Process> {
        let fails = || Ok(self.0.state().failing.contains(command[0].as_str()));
        let code = self.0.call(format!("exec {}", command.join(" ")), fails).await?.into();
        let mut process = Process::new(async move { Ok(code) });
        process.stderr = Some(Box::new(&b"output"[..]));
        Ok(process)
    }

    async fn disk_usage(&self, _: &PodUid) -> Result<DiskUsage> {
        self.0.call("disk_usage".into(), || Ok(self.0.state().disk_usage.clone())).await
    }
}

#[async_trait]
impl Runtime for FakeRuntime {
    async fn sandbox(&self, spec: &SandboxSpec) -> Result<Arc<dyn Sandbox>> {
        let open = || {
            let mut state = self.0.state();
            state.max_pids = spec.max_pids;
            if !std::mem::replace(&mut state.sandbox_exists, true) {
                state.generation += 1;
                state.volumes.clear();
            }
            Ok(state.generation)
        };
        Ok(Arc::new(FakeSandbox { host: self.0.clone(), generation: self.0.call("sandbox".into(), open).await? }))
    }

    async fn attempts(&self, _: &PodUid) -> Result<Option<Vec<Attempt>>> {
        self.0.call("attempts".into(), || Ok(())).await?;
        let state = self.0.state();
        let later = |id: &AttemptId| AttemptId { number: id.number + 2, ..id.clone() };
        let last_two = state.attempts.values().filter(|attempt| !state.attempts.contains_key(&later(&attempt.id)));
        Ok((!state.keeps_no_record).then(|| last_two.cloned().collect()))
    }

    async fn record_eviction(&self, _: &PodUid, cause: &Cause) -> Result<()> {
        let record = || {
            self.0.state().eviction = Some(cause.clone());
            Ok(())
        };
        self.0.call("record_eviction".into(), record).await
    }

    async fn eviction(&self, _: &PodUid) -> Result<Option<Cause>> {
        self.0.call("eviction".into(), || Ok(self.0.state().eviction.clone())).await
    }

    async fn image(&self, request: &ImageRequest) -> Result<Option<Image>> {
        let present = || Ok(!self.0.state().absent_images.contains(request.name.as_str()));
        Ok(self.0.call(format!("image {}", request.name), present).await?.then(|| image(request)))
    }

    async fn pull(&self, request: &ImageRequest) -> Result<Image> {
        self.0.call(format!("pull {}", request.name), || Ok(image(request))).await
    }
}

fn image(request: &ImageRequest) -> Image {
    let mut image = Image::new(format!("{}@sha256:0", request.name));
    image.cmd = vec!["run".into()];
    image
}

struct FakeSandbox {
    host: Arc<FakeHost>,
    generation: u32,
}

impl FakeSandbox {
    fn state_unless_lost(&self) -> Result<MutexGuard<'_, HostState>> {
        Some(self.host.state())
            .filter(|it| it.sandbox_exists && it.generation == self.generation)
            .ok_or(Error::not_found("lost"))
    }
}

#[async_trait]
impl Sandbox for FakeSandbox {
    /// The pod's task calls this itself before each start, probe and hook, so a panic here is one in that task.
    fn ips(&self) -> Vec<IpAddr> {
        if self.host.state().take_fault("ips").is_some() {
            panic_quietly();
        }
        vec![[127, 0, 1, self.generation as u8].into()]
    }

    async fn provide(&self, volume: &Volume) -> Result<()> {
        let provide = || {
            self.state_unless_lost().map(|mut state| drop(state.volumes.insert(volume.name.clone(), volume.clone())))
        };
        self.host.call(format!("provide {}", volume.name), provide).await
    }

    async fn start(&self, spec: &ContainerSpec) -> Result<Started> {
        let AttemptId { container, number } = &spec.attempt;
        let start = || {
            let mut state = self.state_unless_lost()?;
            if state.attempts.contains_key(&spec.attempt) {
                state.violations.push(format!("{container}/{number} is started again"));
            }
            if spec.mounts.iter().any(|mount| mount.image.is_none() && !state.volumes.contains_key(&mount.volume)) {
                state.violations.push(format!("{container}/{number} starts without its volume"));
            }
            Ok(Started::at(state.begin(spec).started_at))
        };
        self.host.call(format!("start {container}/{number}"), start).await
    }

    async fn resize(&self, _: &Manifest, running: &[(AttemptId, k8s::Container)]) -> Result<()> {
        let names: Vec<_> = running.iter().map(|(id, _)| format!("{}/{}", id.container, id.number)).collect();
        self.host.call(format!("resize [{}]", names.join(" ")), || Ok(())).await
    }

    async fn wait(&self, attempt: &AttemptId) -> Result<Exit> {
        let fault = self.host.state().take_fault("wait");
        match fault {
            Some(Fault::Hang(seconds)) => sleep(Duration::from_secs_f64(seconds)).await,
            Some(_) => panic_quietly(),
            None => {}
        }
        loop {
            let changed = self.host.changed.notified();
            if let Some(exit) = self.host.state().attempts.get(attempt).ok_or(Error::not_found("lost"))?.exit.clone() {
                return Ok(exit);
            }
            changed.await;
        }
    }

    async fn signal(&self, attempt: &AttemptId, signal: Signal) -> Result<()> {
        let (word, code) = if signal == Signal::Kill { ("kill", 137) } else { ("term", 0) };
        let deliver = || {
            if signal == Signal::Kill || !self.host.state().ignoring_sigterm.contains(&*attempt.container) {
                self.host.end(|id| id == attempt, |since| Exit::new(code, since, wall_clock()));
            }
            Ok(())
        };
        self.host.call(format!("{word} {}", attempt.container), deliver).await
    }

    async fn destroy(&self) -> Result<()> {
        self.host.tear_down("destroy").await
    }
}

//! A pod under test, and what has been reported of it.

use std::sync::Arc;

use outrigger_contract::k8s::Pod;
use outrigger_contract::{
    AttemptId, ContainerReport, ContainerState, DesiredPod, Error, Event, Manifest, NodeFacts, PodReport, PodUid,
    Reporter, Result, Timestamp,
};
use serde_json::json;
use tokio::sync::watch;

use super::{Kit, MemoryInputs};

pub(super) const CONTAINER: &str = "main";

pub(crate) struct TestPod {
    pub(crate) desired: DesiredPod,
    recorded: Arc<Recorder>,
}

#[derive(Default)]
struct Recorder(watch::Sender<Recorded>);

#[derive(Default)]
struct Recorded {
    report: PodReport,
    broken_rule: Option<&'static str>,
}

impl TestPod {
    pub(super) fn new(kit: &Kit, exit_code: Option<i32>) -> Result<Self> {
        let script = match exit_code {
            Some(code) => format!("echo started; exit {code}"),
            None => "trap 'exit 0' TERM; echo started; while :; do sleep 0.1; done".into(),
        };
        let name = format!("kit-{:016x}", fastrand::u64(..));
        let container = json!({
            "name": CONTAINER, "image": kit.image, "imagePullPolicy": "IfNotPresent", "command": ["sh", "-c", script],
        });
        let pod = json!({
            "metadata": {"name": name, "namespace": "default", "uid": name},
            "spec": {"containers": [container], "restartPolicy": "Never", "terminationGracePeriodSeconds": 2},
        });
        let mut pod: Pod =
            serde_json::from_value(pod).map_err(|error| Error::rejected(error.to_string()).with_source(error))?;
        (kit.adapt)(&mut pod, exit_code);
        let mut node = NodeFacts::default();
        (node.name, node.hostname, node.ips) = ("kit".into(), "kit".into(), vec![[127, 0, 0, 1].into()]);
        let (inputs, recorded) = (Arc::new(MemoryInputs::new(node)), Arc::new(Recorder::default()));
        Ok(Self { desired: DesiredPod::new(Manifest::new(pod)?, Timestamp::now(), inputs, recorded.clone()), recorded })
    }

    pub(super) fn uid(&self) -> &PodUid {
        &self.desired.manifest.id().uid
    }

    pub(super) fn attempt(&self) -> AttemptId {
        AttemptId { container: CONTAINER.into(), number: 0 }
    }

    /// The same pod with an edit.
    pub(super) fn edited(&self, edit: impl FnOnce(&mut Pod)) -> Result<DesiredPod> {
        let (mut desired, mut pod) = (self.desired.clone(), Pod::clone(&self.desired.manifest.parse()));
        edit(&mut pod);
        desired.manifest = Manifest::new(pod)?;
        Ok(desired)
    }

    /// Waits until the container is as `wanted` or the pod has finished, and returns the container.
    pub(super) async fn until(&self, wanted: impl Fn(&ContainerReport) -> bool) -> ContainerReport {
        let mut recorded = self.recorded.0.subscribe();
        let reached =
            recorded.wait_for(|recorded| recorded.report.finished || wanted(&container(&recorded.report))).await;
        reached.map_or_else(|_| container(&PodReport::default()), |recorded| container(&recorded.report))
    }

    pub(super) async fn finished(&self) -> ContainerReport {
        self.until(|_| false).await
    }

    /// Fails a check whose reports broke a rule, and adds the last report to any failure.
    pub(super) fn explain(&self, outcome: Result<()>) -> Result<()> {
        let recorded = self.recorded.0.borrow();
        let rule = match (recorded.broken_rule, outcome) {
            (Some(rule), _) => rule.into(),
            (None, Err(error)) if error.reason() != Some(super::NOT_OFFERED) => error.to_string(),
            (None, outcome) => return outcome,
        };
        Err(Error::rejected(format!("{rule}; the last report was {:?}", recorded.report)))
    }
}

fn container(report: &PodReport) -> ContainerReport {
    let found = report.containers.iter().find(|container| *container.name == *CONTAINER).cloned();
    found.unwrap_or_else(|| ContainerReport::new(CONTAINER, ContainerState::Waiting(None)))
}

fn broken_rule(before: &PodReport, after: &PodReport) -> Option<&'static str> {
    let (was, is) = (container(before), container(after));
    let runs = matches!(is.state, ContainerState::Running { .. });
    let had_started = !matches!(was.state, ContainerState::Waiting(_)) || was.last.is_some();
    let rules = [
        (before.finished && !after.finished, "a finished pod must stay finished"),
        (after.finished && runs, "a pod is not finished while a container runs"),
        (is.attempt < was.attempt, "a restart count must not fall"),
        (is.ready && !runs, "only a running container is ready"),
        (had_started && runs && is.attempt == was.attempt && is.state != was.state, "an attempt must start only once"),
    ];
    rules.into_iter().find_map(|(broken, rule)| broken.then_some(rule))
}

impl Reporter for Recorder {
    fn report(&self, report: PodReport) {
        self.0.send_modify(|recorded| {
            recorded.broken_rule = recorded.broken_rule.or(broken_rule(&recorded.report, &report));
            recorded.report = report;
        });
    }

    fn event(&self, _: Event) {}
}

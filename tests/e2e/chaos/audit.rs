//! Compares what the node says about each pod with what its containers recorded themselves.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::{fmt, fs};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::faults::Damage;
use super::workload::{self, FINALIZER, LINES};
use crate::harness::*;

/// One start of a container, in its own words.
#[derive(Debug)]
struct Start {
    token: String,
    code: i64,
    slurm_job: String,
}

impl Start {
    fn log(&self) -> String {
        (1..=LINES).map(|line| format!("{} {line}\n", self.token)).collect()
    }
}

pub(super) struct Audit<'a> {
    backend: Backend,
    c: &'a Case,
    control: &'a Control<'a>,
    damage: &'a RefCell<Damage>,
    /// The number of starts that each checked pod had then, by UID.
    checked: BTreeMap<String, usize>,
    exit_codes: usize,
    logs: usize,
    losses: usize,
    violations: Vec<String>,
}

impl<'a> Audit<'a> {
    pub(super) fn new(backend: Backend, c: &'a Case, control: &'a Control<'a>, damage: &'a RefCell<Damage>) -> Self {
        let (checked, violations) = Default::default();
        Self { backend, c, control, damage, checked, exit_codes: 0, logs: 0, losses: 0, violations }
    }

    fn is_lost(&self, pod: &Pod) -> bool {
        self.damage.borrow().lost.contains(pod.uid())
    }

    fn lacked_space(&self, pod: &Pod) -> bool {
        self.damage.borrow().without_space.contains(pod.uid())
    }

    /// The UIDs of the pods that were checked.
    pub(super) fn checked(&self) -> Vec<String> {
        self.checked.keys().cloned().collect()
    }

    pub(super) fn result(&self) -> Result<()> {
        ensure!(self.violations.is_empty(), "{}", self.violations.join("\n"));
        Ok(())
    }

    /// Deletes one of the Deployment's pods. Its log goes with it, so that is checked first.
    pub(super) async fn delete_server(&mut self, pod: &Pod) -> Result<()> {
        let starts = self.starts(pod.uid());
        if let [only] = &starts[..]
            && !self.is_lost(pod)
            && !self.lacked_space(pod)
        {
            let log = async || self.c.log(pod.name(), "main").await;
            until(&format!("the whole log of {}", pod.name()), log, |log| *log == only.log()).await?;
            self.logs += 1;
        }
        self.c.delete(&format!("pods/{}", pod.name())).await
    }

    /// Checks and deletes the pods that have ended, and returns the others.
    pub(super) async fn collect(&mut self) -> Result<Vec<Pod>> {
        let (ended, open): (Vec<_>, Vec<_>) = self.c.pods().await?.into_iter().partition(|pod| {
            // A pod that is deleted before it is bound never has a phase of its own.
            pod.has_ended() || (pod["spec"]["nodeName"].is_null() && !pod["metadata"]["deletionTimestamp"].is_null())
        });
        for pod in ended {
            if !self.checked.contains_key(pod.uid()) {
                let starts = self.starts(pod.uid());
                let has_log = !starts.is_empty() && !workload::is_server(&pod) && !self.is_lost(&pod);
                let mut log = if has_log { Some(self.c.log(pod.name(), "main").await?) } else { None };
                // A create whose answer dies with the API server makes the Job's controller create a second pod for
                // one index and then delete one of them. A deleted pod's log goes with it.
                if log.as_deref() == Some("")
                    && !self.c.pod(pod.name()).await?["metadata"]["deletionTimestamp"].is_null()
                {
                    println!("chaos: the controller has deleted {}, and so its log", pod.name());
                    log = None;
                }
                if let Err(violation) = self.check(&pod, &starts, log) {
                    self.violations.push(format!("{violation}: {pod:?} ({}) recorded {starts:?}", pod.uid()));
                }
                self.checked.insert(pod.uid().to_owned(), starts.len());
            }
            if pod["metadata"]["finalizers"].as_array().is_some_and(|all| all.contains(&json!(FINALIZER))) {
                let path = format!("pods/{}", pod.name());
                self.c.delete(&path).await?;
                self.c.patch(&path, json!({"metadata": {"$deleteFromPrimitiveList/finalizers": [FINALIZER]}})).await?;
            }
        }
        Ok(open)
    }

    fn check(&mut self, pod: &Pod, starts: &[Start], log: Option<String>) -> Result<()> {
        let attempts = pod.restarts("main") as usize + 1;
        let (is_lost, restarts) = (self.is_lost(pod), pod["spec"]["restartPolicy"] != "Never");
        // A job's last reports are lost with its agent or folder, and may have told of a restart within the job.
        let may_lack_reports = is_lost && restarts && self.backend == Backend::Slurm;
        ensure!(starts.iter().all(|start| start.slurm_job == starts[0].slurm_job), "two jobs ran the pod");
        ensure!(starts.len() <= attempts || may_lack_reports, "an attempt started twice");
        ensure!(restarts || attempts == 1, "restarted against its policy");
        let (last, earlier) = (pod.end("main"), &pod.container("main")["lastState"]["terminated"]);
        let is_deleted = !pod["metadata"]["deletionTimestamp"].is_null();
        if starts.is_empty() && (is_deleted || is_lost) && pod.phase() != "Succeeded" {
            // It was deleted or lost before it ran.
            return Ok(());
        }
        ensure!(last.is_object(), "the pod has ended and its container has not");
        ensure!(is_lost || starts.len() == attempts, "an attempt was counted and never ran");

        let mut starts = starts.iter().rev();
        if let Some(log) = log {
            let whole = starts.clone().next().map(Start::log).unwrap_or_default();
            let mut whole_lines = whole.lines();
            let has_only_gaps = log.lines().all(|line| whole_lines.any(|whole_line| whole_line == line));
            ensure!(log == whole || (self.lacked_space(pod) && has_only_gaps), "a wrong log: {log:?}");
            self.logs += 1;
        }
        for end in [last, earlier].into_iter().filter(|end| end.is_object()) {
            if is_loss(end) {
                ensure!(is_lost, "an outcome was lost though its shim or agent, and its folder, were spared");
                // A lost attempt may not have come as far as its record, so the ones before cannot be paired up.
                self.losses += 1;
                break;
            }
            let mut candidates = starts.by_ref().take(if may_lack_reports { usize::MAX } else { 1 });
            ensure!(candidates.any(|start| end["exitCode"] == start.code), "a wrong exit code");
            self.exit_codes += 1;
        }
        Ok(())
    }

    /// Checks that no pod has started anything since it was reported as ended, and that none went unseen.
    pub(super) fn check_nothing_started_since(&self) -> Result<()> {
        for file in fs::read_dir(&self.control.folder)? {
            let uid = file?.file_name().to_string_lossy().into_owned();
            let starts = self.starts(&uid);
            ensure!(self.checked.get(&uid) == Some(&starts.len()), "pod {uid} ran after its end: {starts:?}");
        }
        Ok(())
    }

    fn starts(&self, uid: &str) -> Vec<Start> {
        let records = fs::read_to_string(self.control.folder.join(uid)).unwrap_or_default();
        let start = |line: &str| {
            let [token, code, job] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("a bad record: {line}") };
            Start { token: token.to_owned(), code: code.parse().expect("a code"), slurm_job: job.to_owned() }
        };
        records.lines().map(start).collect()
    }
}

fn is_loss(end: &Value) -> bool {
    end["reason"] == "ContainerStatusUnknown" && end["exitCode"] == 137
}

impl fmt::Display for Audit<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { checked, exit_codes, logs, losses, .. } = self;
        let (pods, starts) = (checked.len(), checked.values().sum::<usize>());
        write!(f, "{pods} pods, {starts} starts; {exit_codes} exit codes and {logs} logs compared; ")?;
        write!(f, "{losses} outcomes reported as lost, each with its shim, agent or folder")
    }
}

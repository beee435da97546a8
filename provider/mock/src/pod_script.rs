//! How a pod behaves: by the scripts in the settings, then by kwok's annotations, and last by `mock.outrigger/` ones.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use outrigger_contract::Error;
use outrigger_contract::k8s::{Container, Pod};
use outrigger_contract::resources::is_sidecar;
use serde::Deserialize;

use crate::kwok;
use crate::selector::Selector;
use crate::values::{Delay, Load, Probes, Rate, Seed};

const PREFIX: &str = "mock.outrigger/";
/// Long enough for the pod to be seen Running.
const JOB_TIME: Delay = Delay::exactly(Duration::from_secs(1));

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct PodScript {
    selector: Selector,
    pub(crate) start_after: Option<Delay>,
    pub(crate) run_for: Option<Delay>,
    pub(crate) stop_after: Option<Delay>,
    exit_code: Option<u8>,
    failure_rate: Option<Rate>,
    pub(crate) fail_probe: Option<Probes>,
    pub(crate) cpu: Option<Load>,
    pub(crate) memory: Option<Load>,
}

/// Calls `set` with the name and value of each `mock.outrigger/` annotation. Returns what is wrong with the first bad one.
pub(crate) fn read_annotations(
    object: &ObjectMeta,
    mut set: impl FnMut(&str, String) -> Result<(), &'static str>,
) -> Option<String> {
    let mut first = None;
    for (key, value) in object.annotations.iter().flatten() {
        if let Some(Err(remedy)) = key.strip_prefix(PREFIX).map(|setting| set(setting, value.trim().into())) {
            first.get_or_insert_with(|| format!("annotation {key}: {:.64} is not valid: {remedy}", value.trim()));
        }
    }
    first
}

impl PodScript {
    fn overlay(&mut self, over: &Self) {
        self.start_after = over.start_after.or(self.start_after);
        self.run_for = over.run_for.or(self.run_for);
        self.stop_after = over.stop_after.or(self.stop_after);
        self.exit_code = over.exit_code.or(self.exit_code);
        self.failure_rate = over.failure_rate.or(self.failure_rate);
        self.fail_probe = over.fail_probe.or(self.fail_probe);
        self.cpu = over.cpu.or(self.cpu);
        self.memory = over.memory.or(self.memory);
    }

    fn set(&mut self, setting: &str, value: String) -> Result<(), &'static str> {
        match setting {
            "run-for" => self.run_for = Some(value.try_into()?),
            "stop-after" => self.stop_after = Some(value.try_into()?),
            "exit-code" => self.exit_code = Some(value.parse().map_err(|_| "write a number from 0 to 255")?),
            "failure-rate" => self.failure_rate = Some(value.try_into()?),
            "fail-probe" => self.fail_probe = Some(value.try_into()?),
            "cpu" => self.cpu = Some(value.try_into()?),
            "memory" => self.memory = Some(value.try_into()?),
            _ => {
                return Err(
                    "use start-after, or run-for, stop-after, exit-code, failure-rate, fail-probe, cpu or memory \
                            with an optional .CONTAINER",
                );
            }
        }
        Ok(())
    }

    pub(crate) fn behaviour(&self, pod: Seed) -> Behaviour {
        Behaviour {
            run_for: self.run_for.map(|delay| delay.choose(pod.with("run"))),
            stop_after: self.stop_after.unwrap_or_default().choose(pod.with("stop")),
            exit_code: self.exit_code,
            failure_rate: self.failure_rate,
            failing: self.fail_probe.unwrap_or_default(),
        }
    }
}

/// What one container does. By default it runs until it is stopped, and passes its probes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Behaviour {
    run_for: Option<Duration>,
    pub(crate) stop_after: Duration,
    exit_code: Option<u8>,
    failure_rate: Option<Rate>,
    pub(crate) failing: Probes,
}

impl Behaviour {
    /// After how long an attempt ends by itself, and with what code. A pod's containers fail together.
    pub(crate) fn planned_exit(&self, pod: Seed, attempt: u32) -> Option<(Duration, u8)> {
        let code = match self.failure_rate {
            Some(rate) => rate.hits(pod.with(attempt.to_le_bytes())).then_some(self.exit_code.unwrap_or(1)),
            None => self.exit_code,
        };
        (self.run_for.is_some() || code.is_some()).then(|| (self.run_for.unwrap_or_default(), code.unwrap_or_default()))
    }
}

#[derive(Default)]
pub(crate) struct PodScripts {
    pub(crate) seed: Seed,
    pub(crate) scripts: Vec<PodScript>,
    pub(crate) finishes_jobs: bool,
}

/// All that applies to one pod.
pub(crate) struct Plan<'a> {
    pub(crate) seed: Seed,
    pub(crate) start_after: Option<Duration>,
    pub(crate) containers: Vec<(&'a Container, PodScript)>,
    /// Names a bad annotation, which has had no effect.
    pub(crate) mistake: Option<Error>,
}

impl PodScripts {
    pub(crate) fn plan<'a>(&self, pod: &'a Pod) -> Plan<'a> {
        let meta = &pod.metadata;
        let is_of_job = meta.owner_references.iter().flatten().any(|owner| owner.kind == "Job");
        let mut all =
            PodScript { run_for: (self.finishes_jobs && is_of_job).then_some(JOB_TIME), ..Default::default() };
        self.scripts.iter().filter(|it| it.selector.matches(meta.labels.as_ref())).for_each(|it| all.overlay(it));
        all.overlay(&kwok::script(pod));

        let mut containers = Vec::new();
        for init in pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten()) {
            let run_for = (!is_sidecar(init)).then(Delay::default);
            containers.push((init, PodScript { run_for, ..PodScript::default() }));
        }
        let inits = containers.len();
        containers.extend(pod.spec.iter().flat_map(|spec| &spec.containers).map(|one| (one, all.clone())));

        // Keys are sorted, so one for a single container comes after the one for all, and wins.
        let mistake = read_annotations(meta, |setting, value| match setting.split_once('.') {
            None if setting == "start-after" => value.try_into().map(|delay| all.start_after = Some(delay)),
            None => containers[inits..].iter_mut().try_for_each(|(_, script)| script.set(setting, value.clone())),
            Some((setting, name)) => match containers.iter_mut().find(|(container, _)| container.name == name) {
                Some((_, script)) => script.set(setting, value),
                None => Err("the pod has no container of that name"),
            },
        });
        let seed = [&meta.namespace, &meta.name].into_iter().flatten().fold(self.seed, Seed::with);
        let start_after = all.start_after.map(|delay| delay.choose(seed.with("start")));
        Plan { seed, start_after, containers, mistake: mistake.map(Error::rejected) }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(metadata: Value) -> Pod {
        let inits = json!([{"name": "init"}, {"name": "side", "restartPolicy": "Always"}]);
        let spec =
            json!({"initContainers": inits, "containers": [{"name": "a"}, {"name": "b"}], "restartPolicy": "Never"});
        serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
    }

    fn annotated(annotations: &[(&str, &str)]) -> Pod {
        let annotations = Value::from_iter(annotations.iter().map(|(key, value)| (format!("{PREFIX}{key}"), *value)));
        pod(json!({"annotations": annotations}))
    }

    fn scripts(scripts: Value) -> PodScripts {
        PodScripts { scripts: serde_json::from_value(scripts).unwrap(), ..PodScripts::default() }
    }

    fn exits(scripts: &PodScripts, pod: &Pod) -> Vec<String> {
        let Plan { seed, containers, .. } = scripts.plan(pod);
        let exit = |(container, script): &(&Container, PodScript)| {
            Some(format!("{} {:?}", container.name, script.behaviour(seed).planned_exit(seed, 0)?))
        };
        containers.iter().filter_map(exit).collect()
    }

    #[test]
    fn by_default_only_init_containers_exit() {
        let job = pod(json!({"ownerReferences": [{"kind": "Job"}]}));
        assert_eq!(exits(&PodScripts::default(), &job), ["init (0ns, 0)"]);
        let as_kwok = PodScripts { finishes_jobs: true, ..PodScripts::default() };
        assert_eq!(exits(&as_kwok, &job), ["init (0ns, 0)", "a (1s, 0)", "b (1s, 0)"]);
        assert_eq!(exits(&as_kwok, &pod(json!({}))), ["init (0ns, 0)"]);
    }

    #[test]
    fn a_named_container_overrides_the_pod() {
        let pod =
            annotated(&[("run-for", "1m30s"), ("run-for.b", "0.5s"), ("exit-code.b", "3"), ("exit-code.init", "1")]);
        assert_eq!(exits(&PodScripts::default(), &pod), ["init (0ns, 1)", "a (90s, 0)", "b (500ms, 3)"]);
    }

    #[test]
    fn later_scripts_win_key_by_key_and_annotations_over_all() {
        let scripts = scripts(json!([{"runFor": "1s", "exitCode": 4}, {"selector": "app=x", "runFor": "2s"}]));
        let kwoks = "pod-complete.stage.kwok.x-k8s.io/delay";
        for (metadata, expected) in [
            (json!({}), "a (1s, 4)"),
            (json!({"labels": {"app": "x"}}), "a (2s, 4)"),
            (json!({"labels": {"app": "x"}, "annotations": {kwoks: "3s"}}), "a (3s, 4)"),
            (json!({"annotations": {kwoks: "soon"}}), "a (1s, 4)"),
            (json!({"annotations": {kwoks: "3s", "mock.outrigger/run-for": "5s"}}), "a (5s, 4)"),
        ] {
            assert_eq!(exits(&scripts, &pod(metadata))[1], expected);
        }
    }

    #[test]
    fn the_share_of_pods_that_fail_is_the_rate_whatever_their_containers() {
        let scripts = scripts(json!([{"failureRate": "0.25"}]));
        let ends: Vec<_> =
            (0..1000).map(|number| exits(&scripts, &pod(json!({"name": format!("p{number}")})))).collect();
        let failed: Vec<_> = ends.iter().filter(|exits| exits.len() > 1).collect();
        assert!((210..290).contains(&failed.len()), "{}", failed.len());
        assert!(failed.iter().all(|exits| exits[1..] == ["a (0ns, 1)", "b (0ns, 1)"]));
    }

    #[test]
    fn kwoks_delays_before_ready_add_up_and_its_jitter_is_the_longest() {
        let annotations = json!({
            "pod-create.stage.kwok.x-k8s.io/delay": "1s", "pod-ready.stage.kwok.x-k8s.io/delay": "2s",
            "pod-ready.stage.kwok.x-k8s.io/jitter-delay": "5s",
        });
        let expected = Delay(Duration::from_secs(3), Duration::from_secs(6));
        assert_eq!(kwok::script(&pod(json!({"annotations": annotations}))).start_after, Some(expected));
    }

    #[test]
    fn a_bad_annotation_is_rejected_by_name() {
        let cases = [
            ("run-for", "30"),
            ("run-for", "-1s"),
            ("stop-after", "2s..1s"),
            ("start-after", "9000h"),
            ("exit-code", "256"),
            ("exit-code.c", "1"),
            ("failure-rate", "NaN"),
            ("fail-probe", "ready"),
            ("cpu", "much"),
            ("start-after.a", "1s"),
            ("runfor", "1s"),
        ];
        for (key, value) in cases {
            let error = PodScripts::default().plan(&annotated(&[(key, value)])).mistake.unwrap().to_string();
            assert!(error.starts_with(&format!("annotation mock.outrigger/{key}: {value} is not valid")), "{error}");
        }
    }
}

//! The `mock.outrigger/` annotations, which say how a pod behaves.

use std::time::Duration;

use jiff::SignedDuration;
use outrigger_contract::k8s::Pod;
use outrigger_contract::resources::is_sidecar;
use outrigger_contract::{Check, Error, Result};

const PREFIX: &str = "mock.outrigger/";
const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);

/// What one container does. By default it runs until it is stopped, and passes its probes.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Behaviour {
    run_for: Option<Duration>,
    exit_code: Option<u8>,
    failing: Vec<Check>,
}

impl Behaviour {
    /// After how long it ends by itself, and with what code.
    pub(crate) fn planned_exit(&self) -> Option<(Duration, u8)> {
        (self.run_for.is_some() || self.exit_code.is_some())
            .then(|| (self.run_for.unwrap_or_default(), self.exit_code.unwrap_or_default()))
    }

    pub(crate) fn fails(&self, check: Check) -> bool {
        self.failing.contains(&check)
    }

    fn set(&mut self, setting: &str, value: &str) -> Result<(), String> {
        match setting {
            "run-for" => self.run_for = Some(parse_duration(value)?),
            "exit-code" => self.exit_code = Some(value.parse().map_err(|_| "write a number from 0 to 255")?),
            "fail-probe" => {
                self.failing = value.split(',').map(str::trim).map(parse_probe).collect::<Result<_, _>>()?
            }
            _ => return Err("use start-after, or run-for, exit-code or fail-probe with an optional .CONTAINER".into()),
        }
        Ok(())
    }
}

#[derive(Debug, Default)]
pub(crate) struct Annotations {
    pub(crate) start_after: Option<Duration>,
    /// Only the containers that differ from the default, which costs most pods no memory.
    pub(crate) containers: Box<[(Box<str>, Behaviour)]>,
}

impl Annotations {
    pub(crate) fn of(pod: &Pod) -> Result<Self> {
        let Some(spec) = &pod.spec else { return Ok(Self::default()) };
        let mut containers = Vec::new();
        for init in spec.init_containers.iter().flatten() {
            let run_for = (!is_sidecar(init)).then_some(Duration::ZERO);
            containers.push((init.name.as_str().into(), Behaviour { run_for, ..Behaviour::default() }));
        }
        let inits = containers.len();
        containers.extend(spec.containers.iter().map(|one| (Box::from(one.name.as_str()), Behaviour::default())));

        let mut start_after = None;
        // Keys are sorted, so one for a single container comes after the one for all, and wins.
        for (key, value) in pod.metadata.annotations.iter().flatten() {
            let Some(setting) = key.strip_prefix(PREFIX) else { continue };
            let value = value.trim();
            let outcome = match setting.split_once('.') {
                None if setting == "start-after" => parse_duration(value).map(|delay| start_after = Some(delay)),
                None => containers[inits..].iter_mut().try_for_each(|(_, behaviour)| behaviour.set(setting, value)),
                Some((setting, name)) => match containers.iter_mut().find(|(own, _)| **own == *name) {
                    Some((_, behaviour)) => behaviour.set(setting, value),
                    None => Err(format!("the pod has no container {name}")),
                },
            };
            outcome
                .map_err(|remedy| Error::rejected(format!("annotation {key}: {value:.64} is not valid: {remedy}")))?;
        }
        containers.retain(|(_, behaviour)| *behaviour != Behaviour::default());
        Ok(Self { start_after, containers: containers.into() })
    }
}

fn parse_duration(text: &str) -> Result<Duration, String> {
    let parsed = if text == "0" { Some(SignedDuration::ZERO) } else { text.parse().ok() };
    let fitting =
        parsed.and_then(|parsed| Duration::try_from(parsed).ok()).filter(|duration| *duration <= MAX_DURATION);
    fitting.ok_or_else(|| "write a duration of up to a year with its unit, such as 500ms, 30s or 1h30m".into())
}

fn parse_probe(name: &str) -> Result<Check, String> {
    match name {
        "startup" => Ok(Check::Startup),
        "liveness" => Ok(Check::Liveness),
        "readiness" => Ok(Check::Readiness),
        _ => Err("write startup, liveness or readiness, or several with commas".into()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn parse(annotations: &[(&str, &str)]) -> Result<Annotations> {
        let inits = json!([{"name": "init"}, {"name": "side", "restartPolicy": "Always"}]);
        let spec = json!({"initContainers": inits, "containers": [{"name": "a"}, {"name": "b"}]});
        let mut pod: Pod = serde_json::from_value(json!({"spec": spec})).unwrap();
        let annotations = annotations.iter().map(|(key, value)| (format!("{PREFIX}{key}"), value.to_string()));
        pod.metadata.annotations = Some(annotations.collect());
        Annotations::of(&pod)
    }

    fn planned_exits(annotations: &[(&str, &str)]) -> Vec<String> {
        let containers = parse(annotations).unwrap().containers;
        containers.iter().map(|(name, behaviour)| format!("{name} {:?}", behaviour.planned_exit().unwrap())).collect()
    }

    #[test]
    fn by_default_only_init_containers_exit() {
        assert_eq!(planned_exits(&[]), ["init (0ns, 0)"]);
    }

    #[test]
    fn a_named_container_overrides_the_pod() {
        let annotations = [("run-for", "1m30s"), ("run-for.b", "0.5s"), ("exit-code.b", "3"), ("exit-code.init", "1")];
        assert_eq!(planned_exits(&annotations), ["init (0ns, 1)", "a (90s, 0)", "b (500ms, 3)"]);
    }

    #[test]
    fn a_bad_annotation_is_rejected_by_name() {
        let cases = [
            ("run-for", "30"),
            ("run-for", "-1s"),
            ("start-after", "9000h"),
            ("exit-code", "256"),
            ("exit-code.c", "1"),
            ("fail-probe", "ready"),
            ("start-after.a", "1s"),
            ("runfor", "1s"),
        ];
        for (key, value) in cases {
            let error = parse(&[(key, value)]).unwrap_err().to_string();
            assert!(error.starts_with(&format!("annotation mock.outrigger/{key}: {value} is not valid")), "{error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_parts_of_a_duration_add_up(hours in 0..999u64, minutes in 0..999u64, millis in 0..99_999u64) {
            let expected = Duration::from_millis((hours * 60 + minutes) * 60_000 + millis);
            prop_assert_eq!(parse_duration(&format!("{hours}h{minutes}m{millis}ms")), Ok(expected));
        }
    }
}

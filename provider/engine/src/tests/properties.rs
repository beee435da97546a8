//! Random pods through random events, on a runtime that is slow, fails, hangs and panics at random.
//!
//! The fake runtime checks at every call and report that init order holds, that no attempt starts twice or after
//! an eviction, and that `finished` neither comes while a container runs nor is taken back.

use fastrand::Rng;

use super::*;

const NAMES: [&str; 6] = ["i0", "i1", "i2", "c0", "c1", "debug"];

fn random_container(random: &mut Rng, name: &str, init: bool) -> Value {
    let mut fields = json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]});
    if init && random.bool() {
        return container(name, fields);
    }
    if init {
        fields["restartPolicy"] = "Always".into();
    }
    for probe in ["startupProbe", "livenessProbe", "readinessProbe"].into_iter().filter(|_| random.u8(..3) == 0) {
        fields[probe] = json!({"exec": {"command": [probe]}, "periodSeconds": 2, "failureThreshold": 2});
    }
    for hook in ["postStart", "preStop"].into_iter().filter(|_| random.u8(..3) == 0) {
        fields["lifecycle"][hook] = exec(hook);
    }
    container(name, fields)
}

fn random_pod(random: &mut Rng) -> Value {
    let (init, regular) = (&NAMES[..random.usize(..=3)], &NAMES[3..=random.usize(3..=4)]);
    json!({
        "restartPolicy": random.choice(["Always", "OnFailure", "Never"]),
        "initContainers": init.iter().map(|name| random_container(random, name, true)).collect::<Vec<_>>(),
        "containers": regular.iter().map(|name| random_container(random, name, false)).collect::<Vec<_>>(),
        "volumes": [{"name": "v", "configMap": {"name": "m"}}, {"name": "e", "emptyDir": {"sizeLimit": random.bool().then_some("1")}}],
        "activeDeadlineSeconds": (random.u8(..8) == 0).then_some(100),
    })
}

async fn random_event(random: &mut Rng, fixture: &mut Fixture) {
    let running: Vec<_> = fixture.state().running().cloned().collect();
    match random.u8(..27) {
        0..8 => {
            let code = i32::from(random.u8(..3) == 0);
            random.choice(running).into_iter().for_each(|attempt| fixture.host.exit(&attempt.container, code));
        }
        8..11 => {
            fixture.crash().await;
            // The last reports may not have reached the cluster, unless the pod had finished.
            let lost = random.usize(..3);
            if fixture.pod.prior.as_ref().is_some_and(|prior| !prior.finished) {
                let mut reports = fixture.recorder.reports.lock();
                let kept = reports.len().saturating_sub(lost);
                reports.truncate(kept);
                fixture.pod.prior = reports.last().cloned().map(Arc::new);
            }
            if random.bool() {
                random.choice(running).into_iter().for_each(|attempt| fixture.host.exit(&attempt.container, 0));
            }
            fixture.apply().await;
        }
        11 => fixture.host.lose_sandbox(),
        12 => fixture.edit(|spec| spec["containers"][0]["image"] = format!("app:{}", random.u8(..3)).into()).await,
        13 => fixture.edit(|spec| spec["ephemeralContainers"] = json!([plain("debug")])).await,
        14 => fixture.inputs.set_config_map("m", data("a", if random.bool() { "1" } else { "2" })),
        15 | 16 => {
            let programs = ["startupProbe", "livenessProbe", "readinessProbe", "postStart", "preStop"];
            fixture.state().failing = programs.into_iter().filter(|_| random.u8(..4) == 0).collect();
        }
        17 if random.u8(..4) == 0 => fixture.delete(random.u64(..20)).await,
        18 if random.u8(..4) == 0 => drop(fixture.state().disk_usage.volumes.insert("e".into(), 2)),
        19 => fixture.state().faults.push(("ips", Fault::Panic)),
        20 => fixture.state().faults.push(("wait", if random.bool() { Fault::Panic } else { Fault::HANG_FOR_EVER })),
        21 => fixture.advance(random.f64() * 200.0).await,
        _ => fixture.advance(random.f64() * 15.0).await,
    }
    fixture.advance(if random.bool() { 0.0 } else { random.f64() * 4.0 }).await;
}

/// What the API server enforces between two statuses of a pod, and what controllers count on.
fn check_transitions(fixture: &Fixture) {
    let reports = fixture.recorder.reports.lock();
    for (earlier, later) in reports.iter().zip(reports.iter().skip(1)) {
        for old in &earlier.containers {
            let new = later.containers.iter().find(|new| new.name == old.name);
            assert!(new.map_or(0, |new| new.attempt) >= old.attempt, "{old:?} became {new:?}");
            let ContainerState::Terminated(exit) = &old.state else { continue };
            let is_sidecar = fixture.state().init.contains(&(old.name.to_string(), true));
            let policy = &fixture.spec["restartPolicy"];
            let may_restart = is_sidecar || policy == "Always" || (policy == "OnFailure" && exit.code != 0);
            let ended = new.is_some_and(|new| matches!(new.state, ContainerState::Terminated(_)));
            assert!(ended || (may_restart && &*old.name != "debug"), "{old:?} became {new:?}");
        }
    }
}

/// Returns how many attempts were started.
async fn run_one_pod(seed: u64) -> usize {
    let mut random = Rng::with_seed(seed);
    let mut fixture = Fixture::new(random_pod(&mut random));
    fixture.state().chaos = Some(random.fork());
    fixture.state().ignoring_sigterm = NAMES.into_iter().filter(|_| random.bool()).collect();
    fixture.inputs.set_config_map("m", data("a", "1"));
    fixture.apply().await;
    for _ in 0..random.usize(..60) {
        random_event(&mut random, &mut fixture).await;
    }
    let starts = fixture.calls("start").len();
    fixture.delete(random.u64(..20)).await;
    fixture.state().chaos = None;
    fixture.advance(3600.0).await;
    assert!(fixture.report().finished, "the deletion did not end: {:#?}", fixture.timeline(""));
    assert!(fixture.calls("start").len() <= starts, "something started after the deletion");
    check_transitions(&fixture);
    if fixture.state().eviction_is_known {
        assert!(fixture.report().fault.is_some(), "the eviction was forgotten: {:#?}", fixture.timeline(""));
    }
    fixture.remove().await.unwrap();
    assert!(!fixture.state().sandbox_exists);
    fixture.state().attempts.len()
}

#[test]
fn the_promises_hold_in_any_order_of_events() {
    let lives = std::env::var("ENGINE_LIVES").map_or(400, |count| count.parse().unwrap());
    let mut attempts = 0;
    for seed in 0..lives {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        let life = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| runtime.block_on(run_one_pod(seed))));
        attempts += life.unwrap_or_else(|_| panic!("with seed {seed}")) as u64;
    }
    assert!(attempts > 2 * lives, "only {attempts} attempts were started");
}

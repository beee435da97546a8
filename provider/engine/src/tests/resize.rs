//! New CPU and memory for containers that run.

use outrigger_contract::resources::Size;

use super::*;

fn limits(cpu: &str, memory: &str) -> Value {
    json!({"limits": {"cpu": cpu, "memory": memory}})
}

fn has(fixture: &Fixture, name: &str, resources: Value) -> bool {
    fixture.status(name).size == Some(Size::of(Some(&serde_json::from_value(resources).unwrap())))
}

/// `a` is restarted for its memory, and `b` never.
fn pair() -> Value {
    let policy = json!([{"resourceName": "memory", "restartPolicy": "RestartContainer"}]);
    let a = container("a", json!({"resources": limits("1", "1Gi"), "resizePolicy": policy}));
    json!({"containers": [a, container("b", json!({"resources": limits("1", "1Gi")}))]})
}

async fn resize(fixture: &mut Fixture, resources: Value) {
    fixture.edit(|spec| (0..2).for_each(|index| spec["containers"][index]["resources"] = resources.clone())).await;
}

#[tokio::test(start_paused = true)]
async fn the_status_has_the_old_size_until_the_runtime_has_the_new() {
    let mut fixture = Fixture::start_with(pair(), |state| state.errors.insert("resize", Error::retry("in use"))).await;
    resize(&mut fixture, limits("2", "1Gi")).await;
    assert!(has(&fixture, "a", limits("1", "1Gi")) && fixture.report().resize_error.as_deref() == Some("in use"));
    fixture.state().errors.clear();
    fixture.advance(0.5).await;
    assert!(has(&fixture, "a", limits("2", "1Gi")) && fixture.report().resize_error.is_none());
    assert_eq!(fixture.calls("resize term"), ["resize [a/0 b/0]"; 2]);
    assert_eq!(fixture.events("ResizeCompleted").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_container_that_must_restart_stops_before_the_pod_changes_and_starts_after() {
    let mut fixture = Fixture::start_with(pair(), |state| state.delays.insert("resize", 3.0)).await;
    resize(&mut fixture, limits("1", "2Gi")).await;
    fixture.advance(3.0).await;
    assert_eq!(fixture.timeline("resize term start")[2..], ["0 term a", "0 resize [b/0]", "3 start a/1"]);
    assert!(has(&fixture, "a", limits("1", "2Gi")) && has(&fixture, "b", limits("1", "2Gi")));
    assert_eq!(fixture.events("Killing"), ["Container a resize requires restart"]);
}

#[tokio::test(start_paused = true)]
async fn a_resize_that_is_taken_back_in_flight_is_undone() {
    let mut fixture = Fixture::start_with(pair(), |state| state.delays.insert("resize", 3.0)).await;
    resize(&mut fixture, limits("2", "1Gi")).await;
    resize(&mut fixture, limits("1", "1Gi")).await;
    fixture.advance(3.0).await;
    assert!(has(&fixture, "b", limits("2", "1Gi")));
    fixture.advance(3.0).await;
    assert!(has(&fixture, "b", limits("1", "1Gi")));
}

#[tokio::test(start_paused = true)]
async fn a_resize_from_while_the_node_was_down_is_made() {
    let mut fixture = Fixture::start(pair()).await;
    fixture.crash().await;
    resize(&mut fixture, limits("2", "1Gi")).await;
    assert_eq!(fixture.calls("resize"), ["resize [a/0 b/0]"]);
    assert!(has(&fixture, "b", limits("2", "1Gi")));
}

#[tokio::test(start_paused = true)]
async fn a_resize_during_a_start_that_fails_reaches_the_next_start() {
    let mut fixture = Fixture::start_with(single("Always", json!({"resources": limits("1", "1Gi")})), |state| {
        state.delays.insert("start", 1.0);
        state.errors.insert("start", Error::retry("busy"))
    })
    .await;
    fixture.edit(|spec| spec["containers"][0]["resources"] = limits("2", "1Gi")).await;
    fixture.advance(1.2).await;
    fixture.state().errors.clear();
    fixture.advance(5.0).await;
    assert!(has(&fixture, "main", limits("2", "1Gi")));
}

#[tokio::test(start_paused = true)]
async fn another_spelling_of_an_amount_restarts_nothing() {
    let mut fixture = Fixture::start(pair()).await;
    resize(&mut fixture, limits("2", "1073741824")).await;
    assert_eq!(fixture.calls("resize term"), ["resize [a/0 b/0]"]);
}

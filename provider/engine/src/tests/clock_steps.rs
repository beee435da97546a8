//! Steps of the wall clock, which must move no deadline.

use super::*;
use crate::time::step_wall_clock;

const STEPS: [i64; 2] = [3600, -3600];

async fn ignoring_sigterm() -> Fixture {
    Fixture::start_with(single("Always", json!({})), |state| state.ignoring_sigterm.insert("main")).await
}

#[tokio::test(start_paused = true)]
async fn a_stop_that_is_repeated_after_a_step_keeps_its_grace_period() {
    for step in STEPS {
        let mut fixture = ignoring_sigterm().await;
        fixture.delete(60).await;
        let first = fixture.pod.stop.clone();
        fixture.delete(30).await;
        fixture.advance(5.0).await;
        step_wall_clock(step);
        fixture.apply().await;
        fixture.pod.stop = first;
        fixture.apply().await;
        fixture.advance(60.0).await;
        assert_eq!(fixture.timeline("kill"), ["30 kill main"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_stop_after_a_step_counts_by_the_new_clock() {
    for (step, grace, killed) in [(3600, 5, 5), (-3600, 5, 5), (3600, 90, 60), (-3600, 90, 60)] {
        let mut fixture = ignoring_sigterm().await;
        fixture.delete(60).await;
        step_wall_clock(step);
        fixture.delete(grace).await;
        fixture.advance(100.0).await;
        assert_eq!(fixture.timeline("kill"), [format!("{killed} kill main")]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_step_during_adoption_moves_no_deadline() {
    for (step, is_deleted) in STEPS.into_iter().flat_map(|step| [(step, true), (step, false)]) {
        let mut fixture = ignoring_sigterm().await;
        fixture.crash().await;
        fixture.state().delays.insert("attempts", 2.0);
        if is_deleted {
            fixture.delete(50).await;
        } else {
            fixture.edit(|spec| spec["activeDeadlineSeconds"] = 20.into()).await;
        }
        step_wall_clock(step);
        fixture.advance(60.0).await;
        assert_eq!(fixture.timeline("kill"), ["50 kill main"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_step_moves_neither_the_active_deadline_nor_a_back_off() {
    for step in STEPS {
        let mut fixture = Fixture::start(single("Always", json!({}))).await;
        fixture.exit("main", 1).await;
        fixture.exit("main", 1).await;
        step_wall_clock(step);
        fixture.edit(|spec| spec["activeDeadlineSeconds"] = 20.into()).await;
        fixture.advance(60.0).await;
        assert_eq!(fixture.timeline("start term")[2..], ["10 start main/2", "20 term main"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_start_time_in_the_future_does_not_extend_the_active_deadline() {
    let mut fixture = Fixture::new(single("Always", json!({})));
    step_wall_clock(-3600);
    fixture.edit(|spec| spec["activeDeadlineSeconds"] = 20.into()).await;
    fixture.advance(20.0).await;
    assert_eq!(fixture.timeline("term"), ["20 term main"]);
}

use serde_json::{Value, json};

use super::*;
use crate::testing::Fixture;

async fn read(query: &str) -> (u16, String) {
    Fixture::new().get(&format!("/containerLogs/n/p/main?{query}")).await
}

#[tokio::test]
async fn a_line_in_pieces_gets_one_timestamp() {
    let expected = "1970-01-01T00:00:01.000000000Z one\n1970-01-01T00:00:02.000000000Z two, in pieces\n";
    assert_eq!(read("timestamps=true").await, (200, expected.into()));
}

#[tokio::test]
async fn since_keeps_records_from_that_moment_on() {
    assert_eq!(read("sinceTime=1970-01-01T00:00:02Z").await.1, "two, in pieces\n");
    assert_eq!(read("sinceSeconds=60").await.1, "");
    assert_eq!(read("sinceSeconds=9223372036854775807").await.1, "one\ntwo, in pieces\n");
}

#[tokio::test]
async fn the_byte_limit_cuts_mid_line_and_ends_a_follow() {
    let fixture = Fixture::new();
    assert_eq!(fixture.get("/containerLogs/n/p/main?follow=true&limitBytes=6").await.1, "one\ntw");
    assert_eq!(fixture.open_streams(), 0);
    assert_eq!(read("timestamps=true&limitBytes=4").await.1, "1970");
}

#[tokio::test]
async fn bad_options_are_refused() {
    for (query, status) in [
        ("tailLines=x", 400),
        ("sinceTime=yesterday", 400),
        ("tailLines=-1", 422),
        ("limitBytes=0", 422),
        ("sinceSeconds=0", 422),
        ("sinceSeconds=1&sinceTime=1970-01-01T00:00:00Z", 422),
        ("stream=Stderr", 422),
    ] {
        assert_eq!(read(query).await.0, status, "{query}");
    }
}

#[tokio::test]
async fn missing_things_are_named() {
    let fixture = Fixture::new();
    assert_eq!(fixture.get("/containerLogs/n/q/main").await, (404, r#"pod "q" does not exist"#.into()));
    assert_eq!(fixture.get("/containerLogs/n/p/x").await, (404, r#"container "x" not found in pod "p""#.into()));
}

#[test]
fn the_state_decides_the_attempt() {
    let choose = |state: &Value, last: &Value, previous| {
        let status = json!({"name": "c", "restartCount": 2, "state": state, "lastState": last});
        let pod = serde_json::from_value(json!({"status": {"containerStatuses": [status]}})).unwrap();
        choose_attempt(&pod, "p", "c", previous).map(|attempt| attempt.number)
    };
    let (none, running) = (&json!({}), &json!({"running": {}}));
    let ended = &json!({"terminated": {"exitCode": 1, "containerID": "mock://c"}});
    let never_began = &json!({"terminated": {"exitCode": 137}});
    let waiting = &json!({"waiting": {"reason": "ErrImagePull"}});
    let refused = |text: &str| Err(format!(r#"container "c" in pod "p" {text}"#));

    assert_eq!(choose(running, ended, false), Ok(2));
    assert_eq!(choose(running, ended, true), Ok(1));
    assert_eq!(choose(ended, ended, true), Ok(1));
    assert_eq!(choose(waiting, ended, false), Ok(2));
    assert_eq!(choose(waiting, ended, true), Ok(2));
    assert_eq!(choose(never_began, none, false), refused("is terminated"));
    assert_eq!(choose(waiting, none, false), refused("is waiting to start: image can't be pulled"));
    assert_eq!(choose(running, none, true), Err(r#"previous terminated container "c" in pod "p" not found"#.into()));
}

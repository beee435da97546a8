//! `kubectl logs`.

use anyhow::Context;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

use super::*;

cases!(
    both_streams,
    tail_and_limit,
    timestamps_and_since,
    follow_streams_and_ends_with_the_container,
    follow_of_an_ended_container,
    previous,
    no_previous,
    before_the_start,
    while_the_image_fails,
    while_backing_off,
    long_lines_and_raw_bytes,
    of_a_terminal
);

async fn both_streams(c: &Case) -> Result<Value> {
    // The streams are two pipes, so a line must have been read before the other stream gets one.
    let script = format!("echo out; {}; echo err >&2; {}; echo; echo out", awaiting("out"), awaiting("err"));
    c.start_ready("p", c.spec([c.sh(&script)])).await?;
    for line in ["out", "err"] {
        c.logged("p", "main", line).await?;
        touch(c, "main", line).await?;
    }
    c.ended("p").await?;
    Ok(json!(c.log("p", "main").await?.lines().collect::<Vec<_>>()))
}

async fn tail_and_limit(c: &Case) -> Result<Value> {
    printed(c, c.sh("seq 1 1000")).await?;
    Ok(json!([
        c.logs("p", &["--tail=2"]).await?,
        c.logs("p", &["--tail=0"]).await?,
        c.logs("p", &["--tail=5000"]).await?.len(),
        c.logs("p", &["--limit-bytes=5"]).await?,
        c.logs("p", &["--tail=3", "--limit-bytes=6"]).await?,
    ]))
}

async fn timestamps_and_since(c: &Case) -> Result<Value> {
    c.start_ready("p", c.spec([c.sh(&format!("echo early; {}; sleep 1; echo late", awaiting("go")))])).await?;
    c.logged("p", "main", "early").await?;
    touch(c, "main", "go").await?;
    c.ended("p").await?;
    let stamped = c.logs("p", &["--timestamps"]).await?;
    let zeroed = stamped.replace(|letter: char| letter.is_ascii_digit(), "0");
    let second = stamped.lines().nth(1).and_then(|line| line.get(..19)).context("no second line with a time")?;
    let since = c.logs("p", &[&format!("--since-time={second}Z")]).await?;
    Ok(json!([zeroed.lines().collect::<Vec<_>>(), since, c.logs("p", &["--since=1h"]).await?]))
}

async fn follow_streams_and_ends_with_the_container(c: &Case) -> Result<Value> {
    let script = format!("echo first; {}; printf 'last, unfinished'", awaiting("go"));
    c.start_ready("p", c.spec([c.sh(&script)])).await?;
    let mut follower = c.command(&["logs", "-f", "p"]).spawn()?;
    let mut output = BufReader::new(follower.stdout.take().context("no output")?);
    let (mut first, mut rest) = (String::new(), String::new());
    within("the first line", output.read_line(&mut first)).await??;
    touch(c, "main", "go").await?;
    within("the log's end", output.read_to_string(&mut rest)).await??;
    Ok(json!([first, rest, follower.wait().await?.code()]))
}

async fn follow_of_an_ended_container(c: &Case) -> Result<Value> {
    printed(c, c.sh("seq 1 5")).await?;
    Ok(json!([c.logs("p", &["-f"]).await?, c.logs("p", &["-f", "--tail=1"]).await?]))
}

async fn previous(c: &Case) -> Result<Value> {
    let script = first_then("echo first; exit 1", &format!("echo second; {IDLE}"));
    c.start("p", c.spec([c.sh(&script).mounting()]).restarting("OnFailure").scratch()).await?;
    c.wait("p", |pod| pod.is_running("main") && pod.container("main")["lastState"]["terminated"].is_object()).await?;
    Ok(json!([c.logged("p", "main", "\n").await?, c.logs("p", &["--previous"]).await?]))
}

async fn no_previous(c: &Case) -> Result<Value> {
    c.start_ready("p", c.spec([c.sh(IDLE)])).await?;
    Ok(json!(c.kubectl(&["logs", "p", "--previous"]).await?))
}

async fn before_the_start(c: &Case) -> Result<Value> {
    c.start("p", c.spec([c.sh("true")]).after([c.sh(&format!("echo preparing; {IDLE}")).named("init")])).await?;
    c.wait("p", |pod| pod.is_running("init")).await?;
    Ok(json!([c.kubectl(&["logs", "p", "-c", "main"]).await?, c.logged("p", "init", "\n").await?]))
}

async fn while_the_image_fails(c: &Case) -> Result<Value> {
    stuck(c, c.sh("true").with(json!({"image": c.image("absent:6")})), "ImagePullBackOff").await?;
    // The pod goes back and forth between the two reasons.
    let look = async || c.kubectl(&["logs", "p"]).await;
    Ok(json!(until("the back-off's text", look, |seen| !seen.err.contains("can't be pulled")).await?))
}

async fn while_backing_off(c: &Case) -> Result<Value> {
    c.start("p", c.spec([c.sh("echo crashed; exit 1")]).restarting("Always")).await?;
    c.wait("p", |pod| pod.waiting("main") == "CrashLoopBackOff").await?;
    Ok(json!([c.logs("p", &[]).await?, c.logs("p", &["--previous"]).await?]))
}

async fn long_lines_and_raw_bytes(c: &Case) -> Result<Value> {
    c.start("p", c.spec([c.sh(r"head -c 100000 /dev/zero | tr '\0' x; echo; printf 'a\0b\377\r\n'")])).await?;
    c.ended("p").await?;
    let log = c.kubectl(&["logs", "p"]).await?.bytes;
    let after_the_line: Vec<_> = log.iter().skip_while(|&&byte| byte == b'x').collect();
    Ok(json!([log.len(), after_the_line, c.logs("p", &["--timestamps"]).await?.matches("Z ").count()]))
}

async fn of_a_terminal(c: &Case) -> Result<Value> {
    let main = c
        .sh("[ -t 0 ] && [ -t 1 ] && echo terminal $TERM; echo err >&2; tty")
        .with(json!({"tty": true, "stdin": true}));
    printed(c, main).await?;
    Ok(json!(c.log("p", "main").await?))
}

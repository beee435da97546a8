//! `kubectl exec`, `attach`, `cp` and `port-forward`, over both transports.

use std::fs::File;
use std::io::Read;

use anyhow::Context;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::Command;

use super::*;
use crate::harness::case::Finished;

cases!(exec_streams_and_exit_code, exec_carries_megabytes_both_ways, exec_with_a_terminal, exec_of_no_such_program,
    exec_killed_by_a_signal, exec_in_an_ended_container, exec_in_an_init_container, copy, attach,
    attach_leaves_input_open, port_forward;
    root: exec_runs_as_the_container_does);

/// What `observe` makes of a kubectl command on each transport.
async fn on_both(c: &Case, args: &[&str], observe: impl AsyncFn(Command) -> Result<Value>) -> Result<Value> {
    let mut seen = json!({});
    for (name, websockets) in [("websocket", "true"), ("spdy", "false")] {
        let mut command = c.command(args);
        command.env("KUBECTL_REMOTE_COMMAND_WEBSOCKETS", websockets).env("KUBECTL_PORT_FORWARD_WEBSOCKETS", websockets);
        seen[name] = observe(command).await.context(name)?;
    }
    Ok(seen)
}

async fn idle(c: &Case) -> Result<Pod> {
    c.start_ready("p", c.spec([c.sh(IDLE)])).await
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

async fn exec_streams_and_exit_code(c: &Case) -> Result<Value> {
    let main = c.sh(IDLE).with(json!({"env": [{"name": "WHO", "value": "me"}], "workingDir": "/home"}));
    c.start_ready("p", c.spec([main])).await?;
    let args = ["exec", "p", "--", "sh", "-c", "echo $WHO $PWD; echo err >&2; exit 3"];
    on_both(c, &args, async |mut command| Ok(json!(Finished::of(&mut command, b"").await?))).await
}

async fn exec_carries_megabytes_both_ways(c: &Case) -> Result<Value> {
    idle(c).await?;
    let data = noise(8 << 20);
    let echoed = async |mut command| Ok(json!(Finished::of(&mut command, &data).await?.bytes == data));
    on_both(c, &["exec", "-i", "p", "--", "cat"], echoed).await
}

async fn exec_with_a_terminal(c: &Case) -> Result<Value> {
    idle(c).await?;
    // The size arrives after the command has started.
    let script = r#"[ -t 0 ] || exit 1; until stty size 2>/dev/null | grep -v "^0 0"; do sleep 0.1; done; echo $TERM"#;
    on_both(c, &["exec", "-it", "p", "--", "sh", "-c", script], async |mut command| {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let ours = pty::openpt(flags)?;
        pty::unlockpt(&ours)?;
        tcsetwinsize(&ours, Winsize { ws_row: 31, ws_col: 97, ws_xpixel: 0, ws_ypixel: 0 })?;
        let theirs = pty::ioctl_tiocgptpeer(&ours, flags)?;
        let status = within("kubectl", command.stdin(theirs.try_clone()?).stdout(theirs).spawn()?.wait()).await??;
        drop(command);
        let mut shown = Vec::new();
        // A terminal whose other end is closed ends in an error.
        File::from(ours).read_to_end(&mut shown).ok();
        Ok(json!([status.code(), String::from_utf8_lossy(&shown).trim()]))
    })
    .await
}

async fn exec_of_no_such_program(c: &Case) -> Result<Value> {
    idle(c).await?;
    let finished = c.kubectl(&["exec", "p", "--", "no-such-program"]).await?;
    Ok(json!([finished.code != Some(0), finished.err.contains("no-such-program")]))
}

async fn exec_killed_by_a_signal(c: &Case) -> Result<Value> {
    idle(c).await?;
    Ok(json!([c.kubectl(&["exec", "p", "--", "sh", "-c", "kill -9 $$"]).await?, c.log("p", "main").await?]))
}

async fn exec_in_an_ended_container(c: &Case) -> Result<Value> {
    c.start("p", c.spec([c.sh(IDLE), c.sh("true").named("over")])).await?;
    c.wait("p", |pod| pod.is_running("main") && pod.is_terminated("over")).await?;
    Ok(json!(c.kubectl(&["exec", "p", "-c", "over", "--", "true"]).await?))
}

async fn exec_in_an_init_container(c: &Case) -> Result<Value> {
    c.start("p", c.spec([c.sh(IDLE)]).after([c.sh(IDLE).named("init")])).await?;
    c.wait("p", |pod| pod.is_running("init")).await?;
    let too_early = c.kubectl(&["exec", "p", "-c", "main", "--", "true"]).await?;
    Ok(json!([c.exec_in("p", "init", "echo here").await?, too_early]))
}

async fn exec_runs_as_the_container_does(c: &Case) -> Result<Value> {
    let context = json!({"runAsUser": 1234, "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
    let spec = c.spec([c.sh(IDLE).with(json!({"securityContext": context}))]);
    c.start_ready("p", spec.with(json!({"securityContext": {"supplementalGroups": [4000]}}))).await?;
    let script = "grep -E '^(Uid|Gid|Groups|CapBnd|NoNewPrivs)' /proc/self/status; echo $HOME; cmp /proc/1/cgroup /proc/self/cgroup";
    Ok(json!(c.exec("p", script).await?))
}

async fn copy(c: &Case) -> Result<Value> {
    idle(c).await?;
    let folder = tempfile::tempdir()?;
    let [up, down] = ["up", "down"].map(|name| folder.path().join(name).display().to_string());
    std::fs::write(&up, noise(300_000))?;
    let codes = [c.kubectl(&["cp", &up, "p:/tmp/f"]).await?.code, c.kubectl(&["cp", "p:/tmp/f", &down]).await?.code];
    Ok(json!([codes, std::fs::read(down)? == std::fs::read(up)?]))
}

async fn attach(c: &Case) -> Result<Value> {
    let main = c.sh("read line; echo got $line; cat").with(json!({"stdin": true, "stdinOnce": true}));
    c.start_ready("p", c.spec([main])).await?;
    let attached = Finished::of(&mut c.command(&["attach", "-i", "-q", "p"]), b"this\n").await?;
    Ok(json!([attached.code, c.ended("p").await?.phase(), c.log("p", "main").await?]))
}

async fn attach_leaves_input_open(c: &Case) -> Result<Value> {
    c.start_ready("p", c.spec([c.sh("while read line; do echo got $line; done").with(json!({"stdin": true}))])).await?;
    for line in ["one\n", "two\n"] {
        let mut attached = c.command(&["attach", "-i", "-q", "p"]).spawn()?;
        attached.stdin.take().context("no input")?.write_all(line.as_bytes()).await?;
        c.logged("p", "main", line).await?;
        assert!(within("kubectl to detach", attached.wait()).await??.success());
    }
    Ok(json!([c.log("p", "main").await?, c.pod("p").await?.phase()]))
}

async fn port_forward(c: &Case) -> Result<Value> {
    let main = c.sh(&format!("seq 1 100000 > /tmp/index.html; httpd -p 127.0.0.1:18083 -h /tmp; echo up; {IDLE}"));
    c.start_ready("p", c.spec([main])).await?;
    c.logged("p", "main", "up").await?;
    on_both(c, &["port-forward", "--address=127.0.0.1", "p", ":18083"], async |mut command| {
        let mut forwarder = command.spawn()?;
        let mut notes = BufReader::new(forwarder.stdout.take().context("no output")?).lines();
        let first = within("the forward", notes.next_line()).await??.unwrap_or_default();
        let address = first.split(' ').nth(2).context("kubectl named no address")?;
        let downloads = futures::future::try_join_all((0..8).map(|_| download(address)));
        Ok(json!(within("the downloads", downloads).await??))
    })
    .await
}

/// The length of a web server's front page.
async fn download(address: &str) -> Result<usize> {
    let mut connection = TcpStream::connect(address).await?;
    connection.write_all(b"GET / HTTP/1.0\r\n\r\n").await?;
    let mut reply = String::new();
    connection.read_to_string(&mut reply).await?;
    Ok(reply.split_once("\r\n\r\n").context("no body")?.1.len())
}

//! The kubelet API of a node that listens on no port.

use anyhow::{Context, Result};
use futures::future::try_join_all;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::harness::*;

const FORWARDS: usize = 100;

/// Every other case uses exec. `while_open` runs while many forwarded connections are open.
pub(super) async fn check(c: &Case, while_open: impl AsyncFnOnce(&Pod) -> Result<()>) -> Result<()> {
    let script = "nc -ll -p 7 -e cat & until nc 127.0.0.1 7 </dev/null; do :; done 2>&-; echo up; while read line; do echo got $line; done";
    let pod = c.start_ready("streams", c.spec([c.sh(script).with(json!({"stdin": true}))]).grace(1)).await?;
    c.logged("streams", "main", "up").await?;
    let mut attached = c.command(&["attach", "-i", "-q", "streams"]).spawn()?;
    attached.stdin.take().context("no input")?.write_all(b"this\n").await?;
    c.logged("streams", "main", "got this").await?;

    let mut kubectl = c.command(&["port-forward", "--address=127.0.0.1", "streams", ":7"]).spawn()?;
    let mut notes = BufReader::new(kubectl.stdout.take().context("no output")?).lines();
    let first = within("the forward", notes.next_line()).await??.unwrap_or_default();
    let address = first.split(' ').nth(2).context("kubectl named no address")?;
    let echo = async |connection: &mut TcpStream| {
        connection.write_u8(7).await?;
        assert_eq!(within("an echo", connection.read_u8()).await??, 7);
        anyhow::Ok(())
    };
    let mut all = Vec::new();
    // One by one, as busybox's server has no backlog.
    while all.len() < FORWARDS {
        let mut connection = TcpStream::connect(address).await?;
        echo(&mut connection).await?;
        all.push(connection);
    }
    while_open(&pod).await?;
    try_join_all(all.iter_mut().map(&echo)).await.map(drop)
}

//! Plausible answers to `kubectl logs`, `exec`, `attach`, `port-forward` and `top`.

use std::io::Cursor;
use std::sync::Arc;

use async_trait::async_trait;
use futures::{StreamExt, stream};
use outrigger_contract::{
    Access, AttemptId, Connection, Error, Exit, LogBatches, LogRecord, LogRequest, Manifest, PodUid, PodUsage, Process,
    Result, Streams, Timestamp, UsageReport,
};
use tokio::io::{self, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream};

use crate::pod::{MockAttempt, MockPod};
use crate::{Mock, usage};

const PIPE_BYTES: usize = 16 << 10;
/// A fleet has one thread, which its leases need too.
const PODS_BETWEEN_YIELDS: usize = 256;

impl Mock {
    fn attempt(&self, uid: &PodUid, attempt: &AttemptId) -> Result<(Arc<MockPod>, MockAttempt)> {
        let pod = self.pod(uid)?;
        let run = pod.run(attempt);
        Ok((pod, run.ok_or_else(|| Error::not_found(format!("container {} has no such attempt", attempt.container)))?))
    }

    fn running(&self, uid: &PodUid, attempt: &AttemptId) -> Result<Arc<MockPod>> {
        match self.attempt(uid, attempt)? {
            (pod, run) if run.exit().is_none() => Ok(pod),
            _ => Err(Error::not_found(format!("container {} is not running", attempt.container))),
        }
    }
}

#[async_trait]
impl Access for Mock {
    async fn logs(&self, uid: &PodUid, attempt: &AttemptId, request: LogRequest) -> Result<LogBatches> {
        let (pod, run) = self.attempt(uid, attempt)?;
        let mut records = vec![LogRecord::new(run.started_at, format!("mock: {} started\n", attempt.container))];
        let exit = run.exit();
        records.extend(exit.as_ref().map(|exit| last_line(attempt, exit)));
        let tail = request.tail.and_then(|tail| usize::try_from(tail).ok()).unwrap_or(usize::MAX);
        records.drain(..records.len().saturating_sub(tail));
        let later = stream::once(async move { Ok(vec![last_line(&run.attempt, &pod.ended(&run.attempt).await)]) });
        Ok(stream::iter([Ok(records)]).chain(later.take((request.follow && exit.is_none()).into())).boxed())
    }

    async fn exec(&self, uid: &PodUid, attempt: &AttemptId, command: &[String], streams: Streams) -> Result<Process> {
        self.running(uid, attempt)?;
        let (stdin, mut input) = io::duplex(PIPE_BYTES);
        // Reading to the end lets `kubectl cp` finish. A terminal's input has no end.
        let reads = streams.stdin && !streams.tty;
        let exit = async move {
            if reads {
                io::copy(&mut input, &mut io::sink()).await?;
            }
            Ok(0)
        };
        let mut process = process_with_stdout(exit, streams, Cursor::new(format!("mock: ran {}\n", command.join(" "))));
        if reads {
            process.stdin = Some(Box::new(stdin));
        }
        Ok(process)
    }

    async fn attach(&self, uid: &PodUid, attempt: &AttemptId, streams: Streams) -> Result<Process> {
        let (pod, attempt) = (self.running(uid, attempt)?, attempt.clone());
        let (stdout, mut output) = io::duplex(PIPE_BYTES);
        let exit = async move {
            let exit = pod.ended(&attempt).await;
            // The caller may not want the output.
            let _ = output.write_all(&last_line(&attempt, &exit).text).await;
            Ok(exit.code)
        };
        Ok(process_with_stdout(exit, streams, stdout))
    }

    async fn dial(&self, uid: &PodUid, _host: Option<&str>, port: u16) -> Result<Box<dyn Connection>> {
        let id = self.pod(uid)?.manifest().id().clone();
        let (client, server) = io::duplex(PIPE_BYTES);
        tokio::spawn(answer_http(server, format!("mock: {}/{} port {port}\n", id.namespace, id.name)));
        Ok(Box::new(client))
    }

    async fn usage(&self) -> Result<UsageReport> {
        let pods: Vec<_> = self.pods.lock().values().map(|pod| pod.manifest()).collect();
        self.usage_of_node("", &pods).await
    }

    async fn usage_of_node(&self, node: &str, pods: &[Manifest]) -> Result<UsageReport> {
        let (mut report, mut total) = (UsageReport::default(), usage::SYSTEM);
        for some in pods.chunks(PODS_BETWEEN_YIELDS) {
            for (manifest, pod) in some.iter().filter_map(|it| Some((it, self.pod(&it.id().uid).ok()?))) {
                let containers = pod.counters.lock().read((&self.scripts, manifest), &pod.running(), &mut total);
                report
                    .pods
                    .extend((!containers.is_empty()).then(|| PodUsage::new(manifest.id().uid.clone(), containers)));
            }
            tokio::task::yield_now().await;
        }
        report.node = self.node_counters.lock().read(node, total);
        Ok(report)
    }
}

fn last_line(attempt: &AttemptId, exit: &Exit) -> LogRecord {
    let text = format!("mock: {} exited with code {}\n", attempt.container, exit.code);
    LogRecord::new(exit.finished_at.unwrap_or_else(Timestamp::now), text)
}

/// A process that ignores its input and writes no errors.
fn process_with_stdout(
    exit: impl Future<Output = Result<i32>> + Send + 'static,
    streams: Streams,
    stdout: impl io::AsyncRead + Send + Unpin + 'static,
) -> Process {
    let mut process = Process::new(exit);
    process.stdin = streams.stdin.then(|| Box::new(io::sink()) as _);
    process.stdout = streams.stdout.then(|| Box::new(stdout) as _);
    process.stderr = streams.stderr.then(|| Box::new(io::empty()) as _);
    process.resize = streams.tty.then(|| Box::new(drop) as _);
    process
}

async fn answer_http(connection: DuplexStream, body: String) -> io::Result<()> {
    let mut connection = BufReader::new(connection);
    let mut head = (&mut connection).take(PIPE_BYTES as u64).split(b'\n');
    while head.next_segment().await?.is_some_and(|line| !line.trim_ascii().is_empty()) {}
    let headers = format!("Content-Type: text/plain\r\nContent-Length: {}\r\nConnection: close", body.len());
    connection.write_all(format!("HTTP/1.1 200 OK\r\n{headers}\r\n\r\n{body}").as_bytes()).await?;
    connection.shutdown().await?;
    // Closing with a request's body unread would break the client's write.
    io::copy(&mut connection, &mut io::sink()).await.map(drop)
}

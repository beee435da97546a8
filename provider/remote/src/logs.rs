//! A remote container's log.

use futures::{AsyncBufReadExt, StreamExt, stream};
use kube::api::LogParams;
use outrigger_contract::{AttemptId, ContainerState, Error, LogBatches, LogRecord, LogRequest, Result, Timestamp};

use crate::cluster::{Cluster, within_deadline};
use crate::names;
use crate::remote_pod::RemotePod;

/// A timestamp is shorter.
const MAX_PREFIX: usize = 40;

pub(crate) async fn read(
    cluster: &Cluster,
    pod: &RemotePod,
    attempt: &AttemptId,
    request: LogRequest,
) -> Result<LogBatches> {
    let status = pod.status.containers.iter().find(|container| container.name == attempt.container);
    // A container that waits has only the log of its latest attempt.
    let age = status.and_then(|status| match status.attempt.checked_sub(attempt.number)? {
        1 if matches!(status.state, ContainerState::Waiting(_)) => None,
        age => (age <= 1).then_some(age),
    });
    let missing = || Error::not_found(format!("the remote cluster no longer has that log of {}", attempt.container));
    let options = LogParams {
        container: Some(attempt.container.to_string()),
        previous: age.ok_or_else(missing)? == 1,
        follow: request.follow,
        tail_lines: request.tail.map(|lines| lines.try_into().unwrap_or(i64::MAX)),
        timestamps: true,
        ..LogParams::default()
    };
    let (api, name) = (cluster.pods(&pod.namespace), names::pod(&pod.id.uid));
    let reader = Box::pin(within_deadline("read the log", api.log_stream(&name, &options)).await?);
    let batches = stream::try_unfold((reader, Parser::default()), async |(mut reader, mut parser)| {
        let broken = |error| Error::retry(format!("the log from the remote cluster was cut off: {error}"));
        let bytes = reader.fill_buf().await.map_err(broken)?;
        let (length, records) = (bytes.len(), if bytes.is_empty() { parser.finish() } else { parser.parse(bytes) });
        reader.consume_unpin(length);
        Ok((length > 0 || !records.is_empty()).then_some((records, (reader, parser))))
    });
    Ok(batches.filter(|batch| std::future::ready(!batch.as_ref().is_ok_and(Vec::is_empty))).boxed())
}

/// Takes the timestamp off each line, and passes on the rest as it comes.
#[derive(Default)]
struct Parser {
    /// The start of a line, until it is known whether that is a timestamp.
    prefix: Vec<u8>,
    /// Set within a line.
    time: Option<Timestamp>,
}

impl Parser {
    fn parse(&mut self, bytes: &[u8]) -> Vec<LogRecord> {
        let mut records = Vec::new();
        for mut piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            if self.time.is_none() {
                let space = piece.iter().position(|byte| *byte == b' ');
                let (start, rest) = piece.split_at(space.map_or(piece.len(), |at| at + 1));
                self.prefix.extend_from_slice(start);
                if space.is_none() && !piece.ends_with(b"\n") && self.prefix.len() <= MAX_PREFIX {
                    continue;
                }
                let stamp = self.prefix.strip_suffix(b" ").and_then(|text| str::from_utf8(text).ok()?.parse().ok());
                // A kubelet says without one that it has no log.
                records.extend(if stamp.is_some() { Vec::new() } else { self.finish() });
                self.prefix.clear();
                self.time = stamp.or_else(|| (!start.ends_with(b"\n")).then(Timestamp::now));
                piece = rest;
            }
            if let Some(time) = self.time.filter(|_| !piece.is_empty()) {
                records.push(LogRecord::new(time, piece.to_vec()));
                self.time.take_if(|_| piece.ends_with(b"\n"));
            }
        }
        records
    }

    fn finish(&mut self) -> Vec<LogRecord> {
        let text = std::mem::take(&mut self.prefix);
        (!text.is_empty()).then(|| LogRecord::new(Timestamp::now(), text)).into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn parse(log: &[u8], chunk: usize) -> Vec<LogRecord> {
        let mut parser = Parser::default();
        let records: Vec<_> = log.chunks(chunk).flat_map(|bytes| parser.parse(bytes)).collect();
        [records, parser.finish()].concat()
    }

    fn text(records: Vec<LogRecord>) -> Vec<u8> {
        records.into_iter().flat_map(|record| record.text).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn a_log_reads_the_same_however_it_is_cut(log in "[ \nab]{0,200}", chunk in 1..80usize) {
            let time: Timestamp = "2026-01-02T03:04:05.123456789Z".parse().unwrap();
            let stamped: String = log.split_inclusive('\n').map(|line| format!("{time} {line}")).collect();
            let records = parse(stamped.as_bytes(), chunk);
            prop_assert!(records.iter().all(|record| record.time == time));
            prop_assert_eq!(text(records), log.as_bytes());
            prop_assert_eq!(text(parse(log.as_bytes(), chunk)), log.as_bytes());
        }
    }
}

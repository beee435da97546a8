#![expect(clippy::disallowed_methods, reason = "tests may block")]

use std::fs;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use futures::{FutureExt, StreamExt, TryStreamExt};
use outrigger_contract::{LogBatches, LogRequest};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;
use tokio::sync::oneshot;

use crate::node::logs::line::{Decoder, MAX_RECORD_BYTES};
use crate::node::logs::read;
use crate::protocol::log_files::{Rotation, generations};
use crate::shim::log_writer::{LogWriter, MAX_TEXT_BYTES, Stream};

const STAMP: &str = "2026-01-02T03:04:05.000000006Z";

fn log(max_bytes: u64, max_files: u32) -> (TempDir, PathBuf, LogWriter) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("0.log");
    let writer = LogWriter::open(&path, Rotation { max_bytes, max_files }).unwrap();
    (folder, path, writer)
}

fn decode<'a>(chunks: impl IntoIterator<Item = &'a [u8]>) -> Vec<Bytes> {
    let (mut decoder, mut texts) = (Decoder::default(), Vec::new());
    for chunk in chunks {
        decoder.feed(&Bytes::copy_from_slice(chunk), |_, text| texts.push(text));
    }
    texts
}

fn open(path: &Path, tail: Option<u64>, follow: bool) -> (LogBatches, oneshot::Sender<()>) {
    let mut request = LogRequest::default();
    (request.tail, request.follow) = (tail, follow);
    let (running, ended) = oneshot::channel();
    (read(path.to_owned(), request, ended.map(drop).boxed()).unwrap(), running)
}

async fn text(batches: LogBatches) -> String {
    let records = batches.try_concat().await.unwrap();
    String::from_utf8(records.into_iter().flat_map(|record| record.text).collect()).unwrap()
}

fn numbers(range: std::ops::Range<u32>) -> String {
    range.map(|number| format!("{number}\n")).collect()
}

fn write_each(writer: &mut LogWriter, lines: &str) {
    lines.split_inclusive('\n').for_each(|line| writer.write(Stream::Stdout, line.as_bytes()));
}

#[test]
fn records_are_in_the_cri_format_and_streams_do_not_mix() {
    let (_folder, path, mut writer) = log(1 << 20, 2);
    writer.write(Stream::Stdout, b"be");
    writer.write(Stream::Stderr, b"error\r");
    writer.write(Stream::Stderr, b"\n");
    writer.write(Stream::Stdout, b"gun\r\n\nrest");
    writer.finish();
    let file = fs::read_to_string(path).unwrap();
    let records: Vec<_> = file.lines().map(|record| &record[STAMP.len()..]).collect();
    assert_eq!(records, [" stderr F error", " stdout F begun", " stdout F ", " stdout P rest"]);
}

#[test]
fn only_a_line_longer_than_a_record_is_cut() {
    let (_folder, path, mut writer) = log(1 << 20, 2);
    for length in [MAX_TEXT_BYTES, MAX_TEXT_BYTES + 1] {
        writer.write(Stream::Stdout, &vec![b'x'; length]);
        writer.write(Stream::Stdout, b"\n");
    }
    let lengths: Vec<_> = decode([&*fs::read(path).unwrap()]).iter().map(Bytes::len).collect();
    assert_eq!(lengths, [MAX_TEXT_BYTES + 1, MAX_TEXT_BYTES, 2]);
}

#[test]
fn malformed_and_oversized_records_are_skipped() {
    let long = "x".repeat(MAX_RECORD_BYTES);
    let file = format!("\nnow stdout F a\n{STAMP} stdin F b\n{STAMP} stdout F {long}\n{STAMP} stdout F kept\n");
    for size in [7, file.len()] {
        assert_eq!(decode(file.as_bytes().chunks(size)), ["kept\n"]);
    }
}

#[tokio::test]
async fn writing_goes_on_after_a_full_disk_and_a_torn_record() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("0.log");
    std::os::unix::fs::symlink("/dev/full", &path).unwrap();
    let mut writer = LogWriter::open(&path, Rotation { max_bytes: 1 << 20, max_files: 2 }).unwrap();
    writer.write(Stream::Stdout, b"lost\n");
    fs::remove_file(&path).unwrap();
    fs::write(&path, &STAMP[..9]).unwrap();
    writer.write(Stream::Stdout, b"kept\n");
    assert_eq!(text(open(&path, None, false).0).await, "kept\n");
}

#[tokio::test]
async fn rotation_keeps_the_newest_files_and_a_tail_spans_them() {
    let (_folder, path, mut writer) = log(430, 3);
    write_each(&mut writer, &numbers(10..65));
    assert_eq!(generations(&path).unwrap(), [4, 5]);
    for (tail, first) in [(None, 40), (Some(0), 65), (Some(2), 63), (Some(5), 60), (Some(17), 48), (Some(99), 40)] {
        assert_eq!(text(open(&path, tail, false).0).await, numbers(first..65), "{tail:?}");
    }
}

#[tokio::test]
async fn a_tail_does_not_read_the_start_of_the_file() {
    let (_folder, path, _) = log(u64::MAX, 1);
    fs::File::create(&path).unwrap().set_len(1 << 40).unwrap();
    let mut writer = LogWriter::open(&path, Rotation { max_bytes: u64::MAX, max_files: 1 }).unwrap();
    writer.write(Stream::Stdout, numbers(0..5000).as_bytes());
    assert_eq!(text(open(&path, Some(4000), false).0).await, numbers(1000..5000));
}

#[tokio::test]
async fn a_plain_read_stops_at_what_was_there_and_a_missing_log_is_empty() {
    let (folder, path, mut writer) = log(1 << 20, 2);
    writer.write(Stream::Stdout, b"before\n");
    let (batches, _running) = open(&path, None, false);
    writer.write(Stream::Stdout, b"after\n");
    assert_eq!(text(batches).await, "before\n");
    assert_eq!(text(open(&folder.path().join("absent/0.log"), None, false).0).await, "");
}

#[tokio::test]
async fn a_follower_misses_nothing_while_files_rotate_under_it() {
    let (_folder, path, mut writer) = log(2000, 1000);
    let (batches, running) = open(&path, None, true);
    std::thread::spawn(move || {
        write_each(&mut writer, &(numbers(0..5000) + "unfinished"));
        writer.finish();
        drop(running);
    });
    assert_eq!(text(batches).await, numbers(0..5000) + "unfinished");
}

#[tokio::test]
async fn a_follower_that_falls_behind_goes_on_with_the_oldest_file_kept() {
    let (_folder, path, mut writer) = log(430, 2);
    let (batches, running) = open(&path, None, true);
    write_each(&mut writer, &numbers(10..55));
    drop(running);
    assert_eq!(text(batches).await, numbers(10..20) + &numbers(40..55));
}

#[tokio::test]
async fn hundreds_of_followers_are_woken_through_one_inotify_instance() {
    let (_folder, path, mut writer) = log(1, 2);
    let mut followers: Vec<_> = (0..200).map(|_| open(&path, Some(0), true)).collect();
    for line in ["first\n", "after a rotation\n"] {
        followers.iter_mut().for_each(|(batches, _)| assert!(batches.next().now_or_never().is_none()));
        writer.write(Stream::Stdout, line.as_bytes());
        for (batches, _) in &mut followers {
            assert_eq!(batches.next().await.unwrap().unwrap()[0].text, line);
        }
    }
    let targets = fs::read_dir("/proc/self/fd").unwrap().filter_map(|fd| fs::read_link(fd.unwrap().path()).ok());
    assert_eq!(targets.filter(|target| target == Path::new("anon_inode:inotify")).count(), 1);
}

fn record_pieces() -> impl Strategy<Value = Vec<u8>> {
    let known = prop::sample::select(vec![STAMP, " stdout ", " stderr ", "F ", "P ", "P:x ", " ", "\n"]);
    let piece = prop_oneof![
        known.prop_map(|piece| piece.as_bytes().to_vec()),
        Just(format!("\n{STAMP} stdout ").into_bytes()),
        prop::collection::vec(any::<u8>(), 0..8),
    ];
    prop::collection::vec(piece, 0..60).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn decoding_does_not_depend_on_where_chunks_are_cut(file in record_pieces(), size in 1..80usize) {
        prop_assert_eq!(decode(file.chunks(size)), decode([&*file]));
    }

    #[test]
    fn output_reads_back_as_written(
        runs in prop::collection::vec((any::<u8>(), prop_oneof![0..3usize, 0..40_000usize], any::<bool>()), 0..6),
        size in 1..50_000usize,
    ) {
        let mut output = Vec::new();
        for (byte, length, ends_line) in runs.into_iter().filter(|run| run.0 != b'\r') {
            output.extend(vec![byte; length]);
            output.extend(ends_line.then_some(b'\n'));
        }
        let (_folder, path, mut writer) = log(u64::MAX, 1);
        output.chunks(size).for_each(|chunk| writer.write(Stream::Stderr, chunk));
        writer.finish();
        prop_assert!(decode(fs::read(path).unwrap().chunks(size)).concat() == output);
    }
}

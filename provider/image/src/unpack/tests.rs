use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::{fs, io};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tar::Builder;
use tempfile::TempDir;

use super::*;
use crate::fixtures::{archive, gzip, header, listing};

/// Layers that are unpacked one on another, beside a folder `outside` that none may touch.
struct Stack {
    folder: TempDir,
    layers: Vec<PathBuf>,
}

impl Stack {
    fn of(layers: &[&[&str]]) -> Self {
        let mut stack = Self { folder: tempfile::tempdir().unwrap(), layers: Vec::new() };
        fs::create_dir(stack.outside()).unwrap();
        fs::write(stack.outside().join("a"), "secret").unwrap();
        layers.iter().for_each(|layer| drop(stack.push(&archive(layer)).unwrap()));
        stack
    }

    fn outside(&self) -> PathBuf {
        self.folder.path().join("outside")
    }

    fn push(&mut self, blob: &[u8]) -> Result<Unpacked> {
        let root = self.folder.path().join(self.layers.len().to_string());
        let unpacked = unpack(blob, &root, &self.layers, Owners::for_this_process(), &CancellationToken::new());
        self.layers.insert(0, root);
        unpacked
    }

    fn refusal(&mut self, blob: &[u8]) -> String {
        format!("{:#}", self.push(blob).err().expect("it was unpacked"))
    }

    fn top(&self) -> Vec<String> {
        listing(&self.layers[0])
    }

    fn metadata(&self, layer: usize, path: &str) -> fs::Metadata {
        self.layers[layer].join(path).symlink_metadata().unwrap()
    }
}

#[test]
fn every_compression_gives_the_same_layer() {
    let plain = archive(&["./", "./a/", "a/b=text", "/c -> a/b"]);
    let (head, tail) = plain.split_at(700);
    let zstd = zstd::encode_all(&*plain, 1).unwrap();
    let skippable = [&[0x50, 0x2a, 0x4d, 0x18, 0, 0, 0, 0], &*zstd].concat();
    for blob in [plain.clone(), gzip(&plain), [gzip(head), gzip(tail)].concat(), zstd, skippable] {
        let mut stack = Stack::of(&[]);
        assert_eq!(stack.push(&blob).unwrap().diff_id, Digest::of(&plain));
        assert_eq!(stack.top(), ["a/", "a/b=text", "c -> a/b"]);
    }
}

#[test]
fn whiteouts_hide_only_what_is_below_wherever_they_stand() {
    let below: &[&str] = &["gone", "new=1", "again/old", "opaque/old", "opaque/deep/old", "opaque/hidden"];
    let layer =
        [".wh.gone", ".wh.never", "new=2", ".wh.new", ".wh.again", "again/", "opaque/deep/new", "opaque/.wh..wh..opq"];
    let stack = Stack::of(&[below, &["opaque/.wh.hidden"], &layer]);
    let whiteouts = ["!again/old", "!gone", "!opaque/deep/old", "!opaque/old"];
    assert_eq!(
        stack.top(),
        [whiteouts.as_slice(), &["again/", "new=2", "opaque/", "opaque/deep/", "opaque/deep/new"]].concat()
    );
    assert_eq!(Stack::of(&[&["a", "b/c"], &[".wh..wh..opq"]]).top(), ["!a", "!b"]);
    assert_eq!(Stack::of(&[&["a/b"], &["a"], &["a/.wh..wh..opq"]]).top(), ["a/"]);
}

#[test]
fn a_later_entry_replaces_an_earlier_and_links_in_a_path_are_followed_within_the_layer() {
    let stack = Stack::of(&[&["a/b", "a=file", "c", "c/", "d -> /c", "d/1", "d -> e", "d/2", "c/"]]);
    assert_eq!(stack.top(), ["a=file", "c/", "c/1", "d -> e", "e/", "e/2"]);
}

#[test]
fn hard_links_share_the_file_within_and_across_layers() {
    let mut stack = Stack::of(&[&["bin/a=1", "gone"], &[".wh.gone", "b => ./bin/a", "c=2", "d => c", "c => c"]]);
    assert_eq!(stack.metadata(0, "b").ino(), stack.metadata(1, "bin/a").ino());
    assert_eq!(stack.metadata(0, "c").ino(), stack.metadata(0, "d").ino());
    assert!(stack.refusal(&archive(&["e => gone"])).contains("not in the image"));
}

#[test]
fn attributes_are_kept_and_an_implied_folder_inherits_them() {
    let mut builder = Builder::new(Vec::new());
    let kinds = [EntryType::Directory, EntryType::Regular, EntryType::Fifo, EntryType::Char];
    for (kind, (name, mode)) in
        kinds.into_iter().zip([("tmp", 0o1777), ("tmp/su", 0o4755), ("pipe", 0o640), ("dev", 0o600)])
    {
        let mut header = header(kind, name, "", 0);
        header.set_mode(mode);
        header.set_uid(12);
        header.set_gid(34);
        header.set_mtime(5678);
        header.set_cksum();
        let names =
            ["user.kept", "user.overlay.opaque", "trusted.overlay.redirect"].map(|n| format!("SCHILY.xattr.{n}"));
        builder.append_pax_extensions(names.iter().map(|name| (name.as_str(), b"y".as_slice()))).unwrap();
        builder.append(&header, io::empty()).unwrap();
    }
    let mut stack = Stack::of(&[]);
    stack.push(&builder.into_inner().unwrap()).unwrap();
    stack.push(&archive(&["tmp/other"])).unwrap();

    let own = stack.folder.path().metadata().unwrap();
    let owner = if own.uid() == 0 { (12, 34) } else { (own.uid(), own.gid()) };
    for (layer, path, mode) in [(0, "tmp", 0o1777), (1, "tmp", 0o1777), (1, "tmp/su", 0o4755), (1, "pipe", 0o640)] {
        let found = stack.metadata(layer, path);
        assert_eq!(((found.uid(), found.gid()), found.mode() & 0o7777, found.mtime()), (owner, mode, 5678), "{path}");
    }
    assert!(stack.metadata(1, "pipe").file_type().is_fifo() && stack.metadata(1, "dev").is_file());
    let has = |name| rustix::fs::getxattr(stack.layers[1].join("tmp"), name, &mut [0; 8]).is_ok();
    assert_eq!(["user.kept", "user.overlay.opaque", "trusted.overlay.redirect"].map(has), [true, false, false]);
}

#[test]
fn paths_that_climb_stay_inside() {
    let stack = Stack::of(&[&["../outside/a=1", "up -> ../..", "up/b", "c -> ../outside/a", "c=2"]]);
    assert_eq!(stack.top(), ["b", "c=2", "outside/", "outside/a=1", "up -> ../.."]);
    assert_eq!(listing(&stack.outside()), ["a=secret"]);
}

#[test]
fn malformed_archives_are_refused_with_the_reason() {
    let single = |kind, size| header(kind, "a", "", size).as_bytes().to_vec();
    let mut deep = Builder::new(Vec::new());
    deep.append_data(&mut header(EntryType::Regular, "", "", 0), "d/".repeat(300) + "a", io::empty()).unwrap();
    for (blob, reason) in [
        (archive(&["a => ../outside/a"]), "not in the image"),
        (archive(&["a -> b", "b -> a", "a/c"]), "too many symbolic links"),
        (archive(&["a", "a/b"]), "not a folder"),
        (archive(&["a/.wh..."]), "must name a file"),
        (archive(&[".. -> /"]), "no name"),
        (deep.into_inner().unwrap(), "deeper than"),
        (single(EntryType::Regular, 10), "ends within it"),
        (single(EntryType::Regular, 1 << 40), "more than 128 GiB"),
        (single(EntryType::new(b'Z'), 0), "unknown"),
        ([single(EntryType::GNULongName, 1 << 30), vec![b'a'; 3 << 20]].concat(), "header is longer"),
    ] {
        let refusal = Stack::of(&[]).refusal(&blob);
        assert!(refusal.contains(reason), "{refusal}");
    }
}

fn hostile_entry() -> impl Strategy<Value = String> {
    let name = prop::sample::select(vec!["a", "b", "..", "outside", "../outside", ".wh.a", ".wh..wh..opq"]);
    let path = prop::collection::vec(name, 1..3).prop_map(|names| names.join("/"));
    let target = prop_oneof![path.clone(), Just("OUTSIDE".into()), Just("OUTSIDE/a".into())];
    (path, target, 0..5usize).prop_map(|(path, target, kind)| match kind {
        0 => format!("{path}/"),
        1 => format!("{path}=written"),
        2 => format!("{path} => {target}"),
        _ => format!("{path} -> {target}"),
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_archive_reaches_outside(layers in prop::collection::vec(prop::collection::vec(hostile_entry(), 1..6), 1..4)) {
        let mut stack = Stack::of(&[]);
        let outside = stack.outside();
        let state = || [outside.clone(), outside.join("a")].map(|path| {
            path.metadata().map(|found| (found.mode(), found.nlink(), found.mtime(), found.len())).unwrap()
        });
        let before = state();
        for layer in &layers {
            let entries: Vec<_> = layer.iter().map(|entry| entry.replace("OUTSIDE", outside.to_str().unwrap())).collect();
            drop(stack.push(&archive(&entries.iter().map(String::as_str).collect::<Vec<_>>())));
        }
        prop_assert_eq!(state(), before);
        prop_assert_eq!(listing(&outside), ["a=secret"]);
        prop_assert_eq!(stack.folder.path().read_dir().unwrap().count(), layers.len() + 1);
    }
}

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tar::{Builder, EntryType, Header};
use tempfile::TempDir;
use tokio_util::sync::CancellationToken;

use super::Archive;
use crate::digest::Digest;
use crate::fixtures::{archive, header, listing};
use crate::unpack::{Owners, unpack};

/// Unpacks layers, bottom first, and returns the top one's root.
fn unpacked(layers: &[&[u8]]) -> anyhow::Result<(TempDir, PathBuf)> {
    let (folder, mut below) = (tempfile::tempdir()?, Vec::new());
    for layer in layers {
        let root = folder.path().join(below.len().to_string());
        let unpacked = unpack(*layer, &root, &below, Owners::AsArchived, &CancellationToken::new())?;
        assert_eq!(unpacked.diff_id, Digest::of(layer));
        below.insert(0, root);
    }
    Ok((folder, below.remove(0)))
}

/// A header of this user's, so that the tests need no root.
fn own(kind: EntryType, name: &str, size: usize) -> Header {
    let mut header = header(kind, name, "", size);
    header.set_uid(rustix::process::geteuid().as_raw().into());
    header.set_gid(rustix::process::getegid().as_raw().into());
    header.set_cksum();
    header
}

fn with_records(records: &[(&str, &[u8])], header: &Header, content: &[u8]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    builder.append_pax_extensions(records.iter().copied()).unwrap();
    builder.append(header, content).unwrap();
    builder.into_inner().unwrap()
}

/// Each entry's path and size.
fn entries(archive: &[u8]) -> anyhow::Result<Vec<String>> {
    let mut archive = Archive::new(archive);
    let entries = std::iter::from_fn(|| archive.next_entry().transpose());
    entries.map(|entry| entry.map(|entry| format!("{} {}", entry.path.display(), entry.size))).collect()
}

fn attribute(path: &Path, name: &str) -> Option<Vec<u8>> {
    let mut value = [0; 256];
    rustix::fs::getxattr(path, name, &mut value).ok().map(|length| value[..length].to_vec())
}

#[test]
fn gnu_tars_sparse_files_keep_their_names_content_and_holes_in_every_format() {
    let (source, name) = (tempfile::tempdir().unwrap(), "long".repeat(30));
    let file = fs::File::create(source.path().join(&name)).unwrap();
    // More parts than one block of any format's map holds.
    (1..60u8).for_each(|part| file.write_all_at(&[part; 10], u64::from(part) << 16).unwrap());
    file.set_len(8 << 20).unwrap();
    fs::write(source.path().join("after"), "1").unwrap();
    for format in ["-H gnu", "-H pax --sparse-version=0.0", "-H pax --sparse-version=0.1", "-H pax"] {
        let mut tar = Command::new("tar");
        let made = tar.current_dir(&source).args(format.split(' ')).args(["-cS", &name, "after"]).output().unwrap();
        let (_folder, root) = unpacked(&[&made.stdout]).expect(format);
        assert!(fs::read(root.join(&name)).unwrap() == fs::read(source.path().join(&name)).unwrap(), "{format}");
        assert!(root.join(&name).metadata().unwrap().blocks() * 512 < 1 << 20, "{format}");
        assert_eq!((root.read_dir().unwrap().count(), fs::read(root.join("after")).unwrap()), (2, b"1".to_vec()));
    }
}

#[test]
fn a_map_that_does_not_fit_its_file_is_refused() {
    for map in ["0,2,1,2", "0,3", "7,4", "0,4,5", "-1,4", "0,x"] {
        let records = [("GNU.sparse.numblocks", "2"), ("GNU.sparse.size", "10"), ("GNU.sparse.map", map)];
        let layer =
            with_records(&records.map(|(key, it)| (key, it.as_bytes())), &own(EntryType::Regular, "a", 4), b"data");
        assert!(entries(&layer).is_err(), "{map}");
    }
}

#[test]
fn a_pax_value_may_hold_any_byte_and_overrides_the_plain_header() {
    let records: [(&str, &[u8]); 6] = [
        ("SCHILY.xattr.user.lines", b"a\n9 path=x\n\0"),
        ("path", b"first"),
        ("path", b"two\nlines"),
        ("size", b"4"),
        ("mtime", b"-1.25"),
        ("uid", b""),
    ];
    let (_folder, root) = unpacked(&[&with_records(&records, &own(EntryType::Regular, "short", 0), b"data")]).unwrap();
    assert_eq!(listing(&root), ["two\nlines=data"]);
    let (path, found) = (root.join("two\nlines"), root.join("two\nlines").metadata().unwrap());
    assert_eq!((found.mtime(), found.mtime_nsec()), (-2, 750_000_000));
    assert_eq!(attribute(&path, "user.lines").unwrap(), records[0].1);
}

#[test]
fn access_lists_are_kept_and_reach_an_implied_folder() {
    let me = rustix::process::geteuid().as_raw();
    // The owner, a named user, the group, the mask and the others.
    let rules = [(1u16, 7u16, u32::MAX), (2, 5, me), (4, 0, u32::MAX), (16, 5, u32::MAX), (32, 5, u32::MAX)];
    let rules =
        rules.map(|(tag, rights, id)| [&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat());
    let list = [2u32.to_le_bytes().to_vec(), rules.concat()].concat();
    let names = ["system.posix_acl_access", "system.posix_acl_default"];
    let keys = names.map(|name| format!("SCHILY.xattr.{name}"));
    let mut lower = Builder::new(Vec::new());
    lower.append(&own(EntryType::Directory, ".", 0), &[][..]).unwrap();
    let folder = with_records(&[(&keys[0], &list), (&keys[1], &list)], &own(EntryType::Directory, "d", 0), b"");
    let lower = [lower.get_ref().as_slice(), &folder].concat();
    let (_folder, root) = unpacked(&[&lower, &with_records(&[], &own(EntryType::Regular, "d/f", 0), b"")]).unwrap();
    assert_eq!(names.map(|name| attribute(&root.join("d"), name)), [Some(list.clone()), Some(list)]);
}

#[test]
fn an_archive_may_end_anywhere_after_its_last_content() {
    let whole = with_records(&[], &own(EntryType::Regular, "a", 3), b"abc");
    let padded = [whole.clone(), vec![0; 3 << 20]].concat();
    for layer in [&whole[..515], &whole[..600], &whole[..1024], &whole[..1536], &padded] {
        assert_eq!(listing(&unpacked(&[layer]).unwrap().1), ["a=abc"], "{} bytes", layer.len());
    }
    assert_eq!(listing(&unpacked(&[b""]).unwrap().1), [""; 0]);
    for (length, reason) in [(100, "cut short"), (514, "ends within it")] {
        assert!(format!("{:#}", unpacked(&[&whole[..length]]).unwrap_err()).contains(reason));
    }
}

#[test]
fn the_habits_of_other_writers_are_understood() {
    let edited = |kind, name, size, edits: &[(usize, &[u8])]| {
        let mut header = header(kind, name, "", size);
        edits.iter().for_each(|(at, bytes)| header.as_mut_bytes()[*at..][..bytes.len()].copy_from_slice(bytes));
        header.set_cksum();
        [&header.as_bytes()[..], &archive(&["next"])].concat()
    };
    for (layer, first) in [
        (edited(EntryType::Directory, "sized", 4096, &[]), "sized 0"),
        (edited(EntryType::Link, "sized", 700, &[]), "sized 0"),
        (edited(EntryType::Regular, "blank", 0, &[(124, &[b' '; 12])]), "blank 0"),
        (edited(EntryType::Regular, "padded", 0, &[(100, b"\0\0 644 \0")]), "padded 0"),
        (
            edited(EntryType::Regular, "binary", 0, &[(108, &[0x80, 0, 0, 0, 1, 0, 0, 0]), (136, &[0xff; 12])]),
            "binary 0",
        ),
        (edited(EntryType::Regular, "name", 0, &[(263, b"  "), (345, b"prefix")]), "prefix/name 0"),
    ] {
        assert_eq!(entries(&layer).expect(first), [first, "next 0"]);
    }
    let mut damaged = archive(&["a"]);
    damaged[0] = b'b';
    assert!(entries(&damaged).unwrap_err().to_string().contains("checksum"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_header_makes_an_entry_larger_than_it_says(
        kind in prop::sample::select(b"0SxgLK5".to_vec()),
        edits in prop::collection::vec((100..512usize, prop::sample::select(b"\0 17\x80\xff".to_vec())), 0..12),
        content in "([0-9-]{1,19}[\n ,]|GNU.sparse.major=1\n){0,8}",
    ) {
        let mut header = header(EntryType::new(kind), "a", "", content.len());
        edits.into_iter().for_each(|(at, byte)| header.as_mut_bytes()[at] = byte);
        header.set_cksum();
        let layer = with_records(&[("GNU.sparse.major", &[b'0' + kind % 2])], &header, content.as_bytes());
        if let Ok(Some(entry)) = Archive::new(&layer[..]).next_entry() {
            prop_assert!(entry.stored_bytes() <= entry.size);
        }
    }
}

//! Nothing is lost, repeated or left behind.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use outrigger_contract::{
    Backend, ErrorKind, Exit, Mount, NodeIdentity, Runtime, Signal, Volume, VolumeFile, VolumeSource,
};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use serde_json::json;

use crate::fixture::{Fixture, is_root, processes_with, sh, unique_seconds, until};

pub(crate) async fn an_attempt_starts_once_and_its_end_outlives_the_node(root: PathBuf) {
    let mut fixture = Fixture::new(root, json!({})).await;
    let script = "trap 'printf bye >/end; exit 7' TERM; echo ran; while :; do sleep 1 & wait; done";
    let spec = sh("a", script, json!({"terminationMessagePath": "/end"}));
    let (first, second) = tokio::join!(fixture.sandbox.start(&spec), fixture.sandbox.start(&spec));
    assert_eq!(first.clone().unwrap(), second.unwrap());
    until(async || !fixture.log(&spec.attempt).await.is_empty()).await;
    fixture.reopen().await;
    assert_eq!(fixture.local.attempts(&fixture.uid).await.unwrap().unwrap()[0].exit, None);
    fixture.sandbox.signal(&spec.attempt, Signal::Stop).await.unwrap();
    until(async || fixture.path("a.0/exit.json").exists()).await;
    fixture.reopen().await;
    assert_eq!(fixture.sandbox.start(&spec).await, first);
    let exit = fixture.sandbox.wait(&spec.attempt).await.unwrap();
    assert_eq!((exit.code, &*exit.message), (7, "bye"));
    fixture.sandbox.destroy().await.unwrap();
    assert_eq!(fixture.local.attempts(&fixture.uid).await.unwrap().unwrap()[0].exit, Some(exit));
    assert_eq!(fixture.log(&spec.attempt).await, "ran\n");
}

pub(crate) async fn fs_group_spares_the_modes_in_a_claim_that_is_in_use(root: PathBuf) {
    let mut fixture = Fixture::new(root, json!({})).await;
    let folder = fixture.local.create_volume("v").await.unwrap();
    let mut claim = Volume::new("v", VolumeSource::Claim(folder.clone()));
    claim.group = Some(2000);
    let key = folder.join("key");
    fs::write(&key, "").unwrap();
    let mode_after_providing = async |fixture: &Fixture| {
        fs::set_permissions(&key, Permissions::from_mode(0o600)).unwrap();
        fixture.sandbox.provide(&claim).await.unwrap();
        key.metadata().unwrap().permissions().mode() & 0o777
    };
    assert_eq!(mode_after_providing(&fixture).await, 0o660);
    assert_eq!(mode_after_providing(&fixture).await, 0o600);
    fixture.start(sh("a", "true", json!({}))).await;
    fs::set_permissions(&folder, Permissions::from_mode(0o700)).unwrap();
    fixture.reopen().await;
    assert_eq!(mode_after_providing(&fixture).await, 0o600);
    fixture.remove().await;
    fixture.reopen().await;
    assert_eq!(mode_after_providing(&fixture).await, 0o660, "the next pod's turn");
}

pub(crate) async fn a_killed_shim_takes_its_containers_along(root: PathBuf) {
    let (mut fixture, seconds) = (Fixture::new(root, json!({})).await, unique_seconds());
    let spec = sh("a", &format!("exec sleep {seconds}"), json!({}));
    fixture.start(spec.clone()).await;
    until(async || processes_with(&seconds) == 1).await;
    fixture.kill_shim();
    assert_eq!(&*fixture.sandbox.wait(&spec.attempt).await.unwrap().reason, Exit::UNKNOWN);
    assert_eq!(processes_with(&seconds), 0);
    assert_eq!(fixture.sandbox.start(&sh("b", "true", json!({}))).await.unwrap_err().kind(), ErrorKind::NotFound);

    fixture.reopen().await;
    fixture.start(spec).await;
    assert_eq!(fixture.output(sh("b", "echo new", json!({}))).await, "new\n");
    assert_eq!(processes_with(&seconds), 0);
    let attempts = fixture.local.attempts(&fixture.uid).await.unwrap().unwrap();
    assert_eq!(attempts.iter().map(|attempt| attempt.sandbox_gone).collect::<Vec<_>>(), [true, false]);
}

pub(crate) async fn a_start_error_spends_the_attempt_and_a_bad_sub_path_does_not(root: PathBuf) {
    let fixture = Fixture::new(root, json!({})).await;
    let mut spec = sh("a", "true", json!({}));
    spec.argv[0] = "no-such-program".into();
    let error = fixture.sandbox.start(&spec).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Rejected && error.to_string().contains("no-such-program"), "{error}");
    assert_eq!(fixture.sandbox.start(&sh("a", "true", json!({}))).await, Err(error));

    let mut spec = sh("nul", "true", json!({}));
    spec.env.push(("TOKEN".into(), "hush\0".into()));
    let error = fixture.sandbox.start(&spec).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Rejected && !error.to_string().contains("hush"), "{error}");

    fixture
        .sandbox
        .provide(&Volume::new("v", VolumeSource::Scratch { memory: false, limit_bytes: None }))
        .await
        .unwrap();
    std::os::unix::fs::symlink(&fixture.root, fixture.path("volumes/v/link")).unwrap();
    let (mut spec, mut mount) = (sh("b", "echo ran", json!({})), Mount::default());
    (mount.volume, mount.sub_path, mount.path) = ("v".into(), "link".into(), "/v".into());
    spec.mounts.push(mount);
    assert_eq!(fixture.sandbox.start(&spec).await.unwrap_err().reason(), Some("CreateContainerConfigError"));
    fs::remove_file(fixture.path("volumes/v/link")).unwrap();
    assert_eq!(fixture.output(spec).await, "ran\n");
}

pub(crate) async fn torn_records_stop_neither_adoption_nor_removal(root: PathBuf) {
    let (mut fixture, seconds) = (Fixture::new(root, json!({})).await, unique_seconds());
    fixture.start(sh("a", &format!("exec sleep {seconds}"), json!({}))).await;
    until(async || processes_with(&seconds) == 1).await;
    for record in ["pod.json", "shim.json", "a.0/intent.json"] {
        fs::write(fixture.path(record), "{\"").unwrap();
    }
    fixture.reopen().await;
    assert_eq!(fixture.local.recover(&NodeIdentity::new("c", "n")).await.unwrap()[0].uid, fixture.uid);
    assert_eq!(fixture.local.attempts(&fixture.uid).await.unwrap().unwrap()[0].exit, None);
    fixture.remove().await;
    assert_eq!(processes_with(&seconds), 0);
}

pub(crate) async fn no_deleted_file_repeats_an_attempt_or_strands_a_process(root: PathBuf) {
    let mut fixture = Fixture::new(root, json!({})).await;
    // What is deleted, whether the shim can still be reached, and whether it can still start containers.
    let cases: [(&[&str], bool, bool); 6] = [
        (&["pods/u"], true, false),
        (&["backups/u"], true, true),
        (&["pods/u/a.0", "pods/u/shim.sock", "pods/u/shim.json", "pods/u/pod.json"], true, true),
        (&["pods/u/memory"], true, false),
        (&["pods/u/volumes"], true, false),
        (&["pods/u", "backups/u/shim.sock"], false, false),
    ];
    for (paths, is_reachable, can_start) in cases {
        let seconds = unique_seconds();
        let spec = sh("a", &format!("trap 'exit 7' TERM; sleep {seconds}& wait"), json!({}));
        let scratch = Volume::new("v", VolumeSource::Scratch { memory: false, limit_bytes: None });
        fixture.sandbox.provide(&scratch).await.unwrap();
        let started = fixture.sandbox.start(&spec).await.unwrap();
        until(async || processes_with(&seconds) == 1).await;
        for path in paths.iter().map(|path| fixture.root.join(path)) {
            if path.is_dir() { outrigger_fs::remove_tree(&path) } else { fs::remove_file(path) }.unwrap();
        }
        assert_eq!(fixture.local.recover(&NodeIdentity::new("c", "n")).await.unwrap()[0].name.to_string(), "p");
        assert_eq!(fixture.sandbox.start(&spec).await.unwrap(), started, "{paths:?}");
        fixture.sandbox.signal(&spec.attempt, Signal::Stop).await.unwrap();
        let exit = fixture.sandbox.wait(&spec.attempt).await.unwrap();
        assert_eq!(
            (exit.code, &*exit.reason),
            if is_reachable { (7, "Error") } else { (137, Exit::UNKNOWN) },
            "{paths:?}"
        );
        assert_eq!(processes_with(&seconds), 0);

        let next = sh("b", "echo ran", json!({}));
        if !can_start {
            assert_eq!(fixture.sandbox.start(&next).await.unwrap_err().kind(), ErrorKind::NotFound, "{paths:?}");
            fixture.reopen().await;
        }
        assert_eq!(fixture.output(next).await, "ran\n");
        fixture.remove().await;
        assert!(fixture.local.recover(&NodeIdentity::new("c", "n")).await.unwrap().is_empty());
        fixture.reopen().await;
    }
}

pub(crate) async fn no_secret_is_written_where_a_deleted_tmpfs_was(root: PathBuf) {
    let fixture = Fixture::new(root, json!({})).await;
    fs::remove_dir_all(fixture.path("")).unwrap();
    let secret = Volume::new("s", VolumeSource::Files(vec![VolumeFile::new("f", 0o644, "hush")]));
    assert_eq!(fixture.sandbox.provide(&secret).await.unwrap_err().kind(), ErrorKind::NotFound);
    assert!(Command::new("grep").args(["-rls", "hush"]).arg(&fixture.root).output().unwrap().stdout.is_empty());
}

pub(crate) async fn a_shim_that_alone_knows_an_exit_is_kept(root: PathBuf) {
    let mut fixture = Fixture::new(root, json!({})).await;
    let attempt = fixture.start(sh("a", "trap 'exit 7' TERM; echo up; sleep 600 & wait", json!({}))).await;
    until(async || !fixture.log(&attempt).await.is_empty()).await;
    // As with release 0.1 on a full disk, no room is reserved and the exit cannot be written.
    fs::write(fixture.root.join("backups/u/a.0"), "").unwrap();
    fs::rename(fixture.path("a.0"), fixture.path("away")).unwrap();
    fixture.sandbox.signal(&attempt, Signal::Stop).await.unwrap();
    assert_eq!(fixture.sandbox.wait(&attempt).await.unwrap().code, 7);
    assert!(fixture.sandbox.destroy().await.unwrap_err().to_string().contains("alone knows an exit"));

    fs::rename(fixture.path("away"), fixture.path("a.0")).unwrap();
    fixture.sandbox.destroy().await.unwrap();
    fixture.reopen().await;
    assert_eq!(fixture.sandbox.wait(&attempt).await.unwrap().code, 7);
}

pub(crate) async fn removal_leaves_nothing_and_secrets_never_reach_the_disk(root: PathBuf) {
    let (fixture, seconds) = (Fixture::new(root, json!({})).await, unique_seconds());
    fixture
        .sandbox
        .provide(&Volume::new("s", VolumeSource::Files(vec![VolumeFile::new("f", 0o644, "hush-1")])))
        .await
        .unwrap();
    let mut spec = sh("a", &format!("mkdir -p /shut/in; chmod 0 /shut; exec sleep {seconds}"), json!({}));
    spec.env.push(("TOKEN".into(), "hush-2".into()));
    fixture.start(spec).await;
    until(async || processes_with(&seconds) == 1).await;
    let holders = |text| Command::new("grep").args(["-rls", text]).arg(&fixture.root).output().unwrap().stdout;
    assert!(holders("hush").is_empty() && !holders("imageId").is_empty());
    let cgroups = fixture.record("pod.json")["cgroup"].as_array().cloned().unwrap_or_default();
    assert_eq!(cgroups.is_empty(), !is_root());

    fixture.remove().await;
    assert_eq!(processes_with(&seconds), 0);
    assert_eq!(fs::read_dir(fixture.root.join("pods")).unwrap().count(), 0);
    assert!(!fs::read_to_string("/proc/self/mountinfo").unwrap().contains("/pods/u/"));
    for branch in cgroups {
        assert!(!PathBuf::from(branch["dir"].as_str().unwrap()).parent().unwrap().exists());
    }
}

/// A small disk that is unmounted whatever happens.
struct Disk(PathBuf);

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = unmount(&self.0, UnmountFlags::DETACH);
    }
}

pub(crate) async fn a_full_disk_delays_starts_and_loses_no_exit(root: PathBuf) {
    fs::create_dir(&root).unwrap();
    mount("tmpfs", &root, "tmpfs", MountFlags::empty(), c"size=1m").unwrap();
    let _disk = Disk(root.clone());
    let mut fixture = Fixture::new(root, json!({})).await;
    let running = fixture.start(sh("a", "trap 'echo lost; exit 7' TERM; echo up; sleep 600 & wait", json!({}))).await;
    until(async || !fixture.log(&running).await.is_empty()).await;
    let filler = fixture.root.join("filler");
    assert!(fs::write(&filler, vec![1; 2 << 20]).is_err());

    let waiting = sh("b", "echo ran", json!({}));
    let error = fixture.sandbox.start(&waiting).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Retry && error.to_string().contains("No space left"), "{error}");
    fixture.sandbox.signal(&running, Signal::Stop).await.unwrap();
    assert_eq!(fixture.sandbox.wait(&running).await.unwrap().code, 7);
    fixture.reopen().await;
    assert!(!fixture.path("a.0/exit.json").exists());
    assert_eq!(fixture.sandbox.wait(&running).await.unwrap().code, 7);
    fixture.kill_shim();
    fixture.sandbox.destroy().await.unwrap();
    assert_eq!(fixture.sandbox.wait(&running).await.unwrap().code, 7);

    fs::remove_file(filler).unwrap();
    fixture.reopen().await;
    assert_eq!(fixture.output(waiting).await, "ran\n");
    fixture.remove().await;
}

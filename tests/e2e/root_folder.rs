//! A root folder that an earlier release wrote is still understood.
//!
//! With `FIXTURE_RECORD=NAME` the test first writes `tests/fixtures/root-folders/NAME` with this build.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::harness::*;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/root-folders");

/// Each pod's name, restart policy and script.
const PODS: [(&str, &str, &str); 3] = [
    ("failed", "Never", "echo out; echo -n why > /dev/termination-log; exit 42"),
    ("retried", "OnFailure", "[ -e /v/ran ] && echo second && exit; touch /v/ran; echo first; exit 7"),
    ("running", "Never", "echo up; sleep 3600"),
];

pub(crate) fn tests() -> Vec<Test> {
    vec![test!(every_kept_root_folder_opens)]
}

async fn every_kept_root_folder_opens() -> Result<()> {
    if let Some(name) = env::var_os("FIXTURE_RECORD") {
        record(&Path::new(FIXTURES).join(name)).await?;
    }
    let fixtures: Vec<_> = fs::read_dir(FIXTURES)?.collect::<Result<_, _>>()?;
    assert!(!fixtures.is_empty());
    for fixture in fixtures {
        open(&fixture.path()).await.with_context(|| fixture.path().display().to_string())?;
    }
    Ok(())
}

async fn own_node() -> Result<Node> {
    shared().await?.node(Backend::Local).setting("network", json!("none")).start().await
}

fn read_json(path: &Path) -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}

/// Copies the files that `keep` likes, with `words` replaced in their paths and texts.
fn copy(from: &Path, to: &Path, words: &[(String, String)], keep: impl Fn(&Path) -> bool) -> Result<()> {
    let translate = |text: &str| words.iter().fold(text.to_owned(), |text, (old, new)| text.replace(old, new));
    for file in residue::below(from).iter().filter(|path| path.is_file()) {
        let relative = file.strip_prefix(from)?;
        if keep(relative) {
            let copy: PathBuf = to.join(translate(&relative.to_string_lossy()));
            fs::create_dir_all(copy.parent().context("no folder")?)?;
            fs::write(copy, translate(&fs::read_to_string(file)?))?;
        }
    }
    Ok(())
}

/// What in a node's folder differs from run to run, each with the word that a fixture has in its place.
fn particulars(node: &Node, pods: &[Pod]) -> Result<Vec<(String, String)>> {
    let cluster = read_json(&node.root.join("owner.json"))?["cluster"].as_str().context("no cluster")?.to_owned();
    let mut words = vec![(cluster, "CLUSTER".to_owned()), (node.name.clone(), "NODE".to_owned())];
    words.extend(pods.iter().map(|pod| (pod.uid().to_owned(), format!("UID-OF-{}", pod.name()))));
    Ok(words)
}

/// Keeps a folder as a power cut would leave it, without images and containers' files.
async fn record(fixture: &Path) -> Result<()> {
    let node = own_node().await?;
    node.play(async |c, _| {
        let mut pods = Vec::new();
        for (name, policy, script) in PODS {
            pods.push(c.start(name, c.spec([c.sh(script).mounting()]).scratch().restarting(policy)).await?);
        }
        tokio::try_join!(c.ended("failed"), c.ended("retried"), c.logged("running", "main", "up"))?;
        node.program.kill().await;
        let is_record = |path: &Path| !path.iter().any(|part| part == "images" || part == "layer");
        let mut words = particulars(&node, &pods)?;
        // Pods' cgroups are below the node's, which is this machine's own.
        let own = fs::read_to_string("/proc/self/cgroup")?;
        let paths = own.lines().filter_map(|line| line.splitn(3, ':').nth(2)).filter(|path| *path != "/");
        words.extend(paths.map(|path| (format!("{path}/outrigger-"), "/outrigger-".to_owned())));
        copy(&node.root, fixture, &words, is_record)
    })
    .await
}

async fn open(fixture: &Path) -> Result<()> {
    let node = own_node().await?;
    node.play(async |c, _| {
        node.program.kill().await;
        let mut pods = Vec::new();
        for (name, policy, _) in PODS {
            // All that is checked below must come from the folder.
            let spec = c.spec([c.sh("echo ran again").mounting()]).scratch().restarting(policy);
            // Bound at once: the node removes a folder whose pod its first list lacks.
            pods.push(c.start(name, spec.with(json!({"nodeName": node.name}))).await?);
        }
        let words: Vec<_> = particulars(&node, &pods)?.into_iter().map(|(real, word)| (word, real)).collect();
        fs::remove_dir_all(&node.root)?;
        copy(fixture, &node.root, &words, |_| true)?;
        node.program.start().await?;

        let failed = c.ended("failed").await?;
        assert_eq!((&failed.end("main")["exitCode"], &failed.end("main")["message"]), (&json!(42), &json!("why")));
        assert_eq!(c.log("failed", "main").await?, "out\n");
        let retried = c.ended("retried").await?;
        assert_eq!((retried.phase(), retried.restarts("main")), ("Succeeded", 1));
        assert_eq!(retried.container("main")["lastState"]["terminated"]["exitCode"], 7);
        assert_eq!(
            [c.logs("retried", &["--previous"]).await?, c.log("retried", "main").await?],
            ["first\n", "second\n"]
        );
        assert_eq!(c.ended("running").await?.end("main")["reason"], "ContainerStatusUnknown");
        assert_eq!(c.log("running", "main").await?, "up\n");
        Ok(())
    })
    .await
}

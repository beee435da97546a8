//! The images that a release pulled and imported still run, with no registry.
//!
//! The fixture is an archive, since git keeps neither empty folders nor modes.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};

use super::{for_each_release, to_record};
use crate::harness::*;

const FIXTURE: &str = "image-store.tar.zst";

/// Each pod's name and image. Only the test that records them pushes these images.
const IMAGES: [(&str, &str); 2] = [("pulled", "localhost:5000/pulled:1"), ("imported", "localhost:5000/imported:1")];

pub(super) fn tests() -> Vec<Test> {
    vec![test!(stored_images_run_without_a_registry), test!(a_pod_on_a_stored_image_outlives_the_node)]
}

async fn stored_images_run_without_a_registry() -> Result<()> {
    if let Some(fixture) = to_record(FIXTURE)? {
        record(&fixture).await?;
    }
    for_each_release(FIXTURE, open).await
}

async fn node_on(store: &Path) -> Result<Node> {
    let node = shared().await?.node(Backend::Local).setting("network", json!("none"));
    node.setting("imageDir", json!(store)).setting("images", json!({"gcHighThresholdPercent": 100})).start().await
}

/// The images hold no program, which keeps them tiny, so the pod brings the machine's busybox.
async fn printing_pod(c: &Case, image: &str, pull_policy: &str) -> Result<Value> {
    let busybox = fs::canonicalize(output("sh", &["-c", "command -v busybox"]).await?.trim())?;
    let mounts = json!([{"name": "v", "mountPath": "/busybox"}]);
    let container = json!({"name": "main", "image": image, "imagePullPolicy": pull_policy, "volumeMounts": mounts});
    Ok(c.spec([container]).volume(json!({"hostPath": {"path": busybox}})))
}

/// Pushes an image of two layers, whose command prints a variable and a file of each.
async fn push(name: &str, image: &str) -> Result<()> {
    let folder = scratch("layers");
    let mut layers = Vec::new();
    for (layer, files) in
        [("lower", [("kept", "lower"), ("changed", "old")]), ("upper", [("changed", "upper"), ("name", name)])]
    {
        let mut archive = tar::Builder::new(File::create(folder.join(layer))?);
        for (path, text) in files {
            let mut header = tar::Header::new_gnu();
            header.set_size(text.len() as u64 + 1);
            header.set_mode(0o644);
            header.set_uid(0);
            header.set_gid(0);
            archive.append_data(&mut header, format!("data/{path}"), format!("{text}\n").as_bytes())?;
        }
        archive.finish()?;
        layers.push(folder.join(layer).display().to_string());
    }
    output("crane", &["append", "--oci-empty-base", "-f", &layers[0], "-f", &layers[1], "-t", image]).await?;
    let platform = if cfg!(target_arch = "aarch64") { "linux/arm64" } else { "linux/amd64" };
    let command = "--entrypoint=/busybox,sh,-c,echo $FROM_IMAGE; /busybox cat kept changed name";
    let settings = ["--set-platform", platform, command, "--env=FROM_IMAGE=variable", "--workdir=/data"];
    output("crane", &[&["mutate", image, "-t", image][..], &settings].concat()).await.map(drop)
}

async fn record(fixture: &Path) -> Result<()> {
    let (store, files) = (scratch("store"), scratch("import"));
    let node = node_on(&store).await?;
    for (name, image) in IMAGES {
        push(name, image).await?;
    }
    let [(_, pulled), (_, imported)] = IMAGES;
    node.case(async |c| c.output("p", printing_pod(c, pulled, "Always").await?).await).await?;
    node.emptied().await?;
    let [archive, settings] = ["image.tar", "settings.json"].map(|name| files.join(name).display().to_string());
    output("crane", &["pull", "--format=legacy", imported, &archive]).await?;
    fs::write(&settings, json!({"imageDir": store}).to_string())?;
    let root = format!("--root-dir={}", node.root.display());
    output(*BINARY, &["image", "import", &root, "--provider-config", &settings, &archive]).await?;
    node.program.kill().await;

    let mut packed = tar::Builder::new(Vec::new());
    packed.follow_symlinks(false);
    packed.append_dir_all("", &store)?;
    Ok(fs::write(fixture, zstd::encode_all(&*packed.into_inner()?, 19)?)?)
}

fn unpacked(fixture: &Path) -> Result<PathBuf> {
    let store = scratch("store");
    tar::Archive::new(zstd::Decoder::new(File::open(fixture)?)?).unpack(&store)?;
    Ok(store)
}

async fn a_pod_on_a_stored_image_outlives_the_node() -> Result<()> {
    for_each_release(FIXTURE, async |fixture| {
        let node = node_on(&unpacked(fixture)?).await?;
        let run = async |c: &Case| {
            let mut spec = printing_pod(c, IMAGES[0].1, "Never").await?.grace(1);
            spec["containers"][0]["command"] = json!(["/busybox", "sleep", "86400"]);
            c.start_ready("p", spec).await?;
            node.program.kill().await;
            node.program.start().await?;
            let read = async || Ok(c.kubectl(&["exec", "p", "--", "/busybox", "cat", "changed"]).await?.success().ok());
            until("its file", read, |text| text.as_deref() == Some("upper\n")).await?;
            assert_eq!(c.pod("p").await?.restarts("main"), 0);
            Ok(())
        };
        node.case(run).await
    })
    .await
}

async fn open(fixture: &Path) -> Result<()> {
    let store = unpacked(fixture)?;
    let run = async |c: &Case| {
        for (name, image) in IMAGES {
            c.start(name, printing_pod(c, image, "Never").await?).await?;
            let pod = c.wait(name, |pod| pod.has_ended() || pod.waiting("main") == "ErrImageNeverPull").await?;
            assert_eq!(pod.phase(), "Succeeded", "{pod:?}");
            assert_eq!(c.log(name, "main").await?, format!("variable\nlower\nupper\n{name}\n"));
        }
        Ok(())
    };
    node_on(&store).await?.case(run).await
}

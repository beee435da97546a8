use std::fs;

use outrigger_contract::ErrorKind;
use serde_json::json;

use crate::fixtures::{Blobs, Scratch, archive, config, gzip, pod, request};
use crate::{Settings, Store};

#[tokio::test]
async fn a_layout_with_an_index_and_a_repeated_layer_is_ready_to_run() {
    let (scratch, mut blobs) = (Scratch::new(), Blobs::default());
    let image = blobs.image(&["a=1", ".wh.a", "a=1"]);
    let index = blobs.index(&image);
    blobs.write_layout(&scratch.path("layout"), index.clone(), "r.example/app:1");
    assert_eq!(scratch.store.import(scratch.path("layout")).await.unwrap(), ["r.example/app:1"]);

    let found = scratch.store.find(&request("r.example/app:1")).await.unwrap().unwrap();
    assert_eq!(*found.id, format!("r.example/app@{}", index["digest"].as_str().unwrap()));
    assert_eq!(json!([found.entrypoint, found.cmd, found.env, found.user]), json!([[], ["sh"], [["A", "b=c"]], "7"]));
    assert_eq!(scratch.content(&found.id).await, ["a=1", "!a", "a=1"]);
    assert_eq!(scratch.store.checkout(&found.id, &pod()).unwrap().stop_signal.unwrap(), "SIGQUIT");
    assert_eq!((scratch.count("layers"), scratch.count("work")), (3, 0));
    assert_eq!(scratch.store.find(&request("r.example/app:2")).await.unwrap(), None);
    assert_eq!(scratch.store.find(&request("App")).await.unwrap_err().kind(), ErrorKind::Rejected);
}

#[tokio::test]
async fn an_image_without_a_repository_is_named_after_its_file() {
    let (scratch, mut blobs) = (Scratch::new(), Blobs::default());
    let image = blobs.image(&["a"]);
    for (reference, name) in [("", "localhost/tool:latest"), ("1.0", "localhost/tool:1.0")] {
        blobs.write_layout(&scratch.path("Tool.oci"), image.clone(), reference);
        assert_eq!(scratch.store.import(scratch.path("Tool.oci")).await.unwrap(), [name]);
    }
}

#[tokio::test]
async fn a_compressed_docker_save_file_may_link_its_layers_but_not_to_the_machine() {
    let (scratch, layer) = (Scratch::new(), archive(&["a=1"]));
    fs::write(scratch.path("outside.tar"), &layer).unwrap();
    let [layer_text, config] = [layer.clone(), config(&[layer.clone(), layer])].map(|b| String::from_utf8(b).unwrap());
    let manifest = json!([{"Config": "c.json", "RepoTags": ["app:1", "app:2"], "Layers": ["1/l.tar", "2/l.tar"]}]);
    let files = [format!("manifest.json={manifest}"), format!("c.json={config}"), format!("1/l.tar={layer_text}")];
    let import = async |target: &str| {
        let link = format!("2/l.tar -> {target}");
        fs::write(scratch.path("app.tgz"), gzip(&archive(&[&files[0], &files[1], &files[2], &link]))).unwrap();
        scratch.store.import(scratch.path("app.tgz")).await
    };
    let refusal = import(scratch.path("outside.tar").to_str().unwrap()).await.unwrap_err();
    assert!(refusal.to_string().contains("not a file inside it"), "{refusal}");
    assert_eq!(import("../1/l.tar").await.unwrap(), ["docker.io/library/app:1", "docker.io/library/app:2"]);
    assert_eq!(scratch.content("app:2").await, ["a=1", "a=1"]);
}

#[tokio::test]
async fn no_blob_can_be_swapped_for_another() {
    let mut blobs = Blobs::default();
    let image = blobs.image(&["a=1"]);
    let index = blobs.index(&image);
    for (digest, content) in &blobs.0 {
        let (scratch, mut tampered) = (Scratch::new(), blobs.clone());
        let other = if content[0] == b'{' { [content, b" ".as_slice()].concat() } else { archive(&["a=2"]) };
        tampered.0.insert(digest.clone(), other);
        tampered.write_layout(&scratch.path("layout"), index.clone(), "");
        let refusal = scratch.store.import(scratch.path("layout")).await.unwrap_err();
        assert!(refusal.to_string().contains("was expected"), "{refusal}");
        assert_eq!(["layers", "images", "tags", "work"].map(|folder| scratch.count(folder)), [0; 4]);
    }
}

#[tokio::test]
async fn stores_that_share_a_folder_can_unpack_the_same_deep_image_at_once() {
    let (scratch, mut blobs) = (Scratch::new(), Blobs::default());
    let image = blobs.image(&["a/b"; 20]);
    blobs.write_layout(&scratch.path("deep"), image, "");
    let other = Store::open(&scratch.path(""), Settings::default(), crate::Owners::for_this_process()).unwrap();
    let layout = scratch.path("deep");
    tokio::try_join!(scratch.store.import(&layout), other.import(&layout), other.collect()).unwrap();
    assert_eq!(scratch.content("localhost/deep").await, ["a/ a/b"; 20]);

    let image = blobs.image(&["a"; 201]);
    blobs.write_layout(&layout, image, "");
    assert!(other.import(&layout).await.unwrap_err().to_string().contains("must have 1 to 200"));
}

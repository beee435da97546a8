//! What a real registry cannot be made to do: stall, break off or lie. The end-to-end tests pull from a real one.

use std::sync::Arc;

use outrigger_contract::{ImageRequest, Sensitive};
use parking_lot::Mutex;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;

use crate::digest::Digest;
use crate::fixtures::{Blobs, Scratch, archive, gzip, request};

#[derive(Clone, Copy, Default, PartialEq)]
enum Fault {
    #[default]
    None,
    StallsLayers,
    BreaksLayersOff,
    /// Breaks the first transfer off, and knows no ranges.
    StartsOver,
    /// Serves the layer `first` only once another has been taken whole.
    HoldsFirstLayerBack,
    LacksLayerNamedLast,
    SwapsLayers,
    EndlessManifest,
}

/// Serves one image under every tag to `user:right`.
#[derive(Default)]
struct Server {
    fault: Mutex<Fault>,
    blobs: Blobs,
    manifest: String,
    requests: Mutex<Vec<String>>,
    stalled: Notify,
    hung_up: Notify,
    served: Notify,
}

impl Server {
    async fn start(fault: Fault) -> (Arc<Self>, String) {
        let mut blobs = Blobs::default();
        let manifest = blobs.image(&["a=1"]);
        Self::serve(fault, blobs, &manifest).await
    }

    /// The layers are not compressed, so each begins with its entry's name.
    async fn with_layers(fault: Fault, layers: &[&str]) -> (Arc<Self>, String) {
        let mut blobs = Blobs::default();
        let manifest = blobs.image_packed_by(<[u8]>::to_vec, layers);
        Self::serve(fault, blobs, &manifest).await
    }

    async fn serve(fault: Fault, blobs: Blobs, manifest: &serde_json::Value) -> (Arc<Self>, String) {
        let manifest = manifest["digest"].as_str().unwrap().to_owned();
        let server = Arc::new(Self { fault: Mutex::new(fault), blobs, manifest, ..Self::default() });
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (host, shared) = (listener.local_addr().unwrap().to_string(), server.clone());
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(shared.clone().answer(BufReader::new(stream)));
            }
        });
        (server, host)
    }

    async fn answer(self: Arc<Self>, mut stream: BufReader<TcpStream>) -> std::io::Result<()> {
        let mut head = String::new();
        if !stream.fill_buf().await?.first().is_some_and(u8::is_ascii_uppercase) {
            return Ok(());
        }
        while stream.read_line(&mut head).await? > 2 {}
        let start = |status, more: String| format!("HTTP/1.1 {status} X\r\nconnection: close\r\n{more}\r\n");
        if !head.contains("Basic dXNlcjpyaWdodA==") {
            return stream.write_all(start(401, String::new()).as_bytes()).await;
        }
        let asked = head.split(' ').nth(1).unwrap().rsplit('/').next().unwrap();
        let digest = if self.blobs.0.contains_key(asked) { asked } else { &self.manifest };
        let mut body = self.blobs.0[digest].clone();
        let is_layer = body[0] != b'{';
        self.requests.lock().push(if is_layer { "layer".into() } else { head[..4].trim().into() });
        let from = head.split_once("bytes=").map_or(0, |(_, rest)| rest.split('-').next().unwrap().parse().unwrap());
        let fault = *self.fault.lock();
        let (is_resumed, from) = (from > 0, if fault == Fault::StartsOver { 0 } else { from });
        let mut more = format!("docker-content-digest: {digest}\r\ncontent-length: {}\r\n", body.len() - from);
        match fault {
            Fault::StallsLayers if is_layer => {
                self.stalled.notify_one();
                let _ = stream.read_u8().await;
                self.hung_up.notify_one();
                return Ok(());
            }
            Fault::BreaksLayersOff if is_layer => body.truncate(from + body.len() / 3),
            Fault::StartsOver if is_layer && !is_resumed => body.truncate(body.len() / 3),
            Fault::HoldsFirstLayerBack if body.starts_with(b"first") => self.served.notified().await,
            Fault::LacksLayerNamedLast if body.starts_with(b"last") => {
                return stream.write_all(start(404, String::new()).as_bytes()).await;
            }
            Fault::SwapsLayers if is_layer => body[4] ^= 1,
            Fault::EndlessManifest => more.clear(),
            _ => {}
        }
        stream.write_all(start(if from > 0 { 206 } else { 200 }, more).as_bytes()).await?;
        if fault == Fault::EndlessManifest {
            tokio::io::copy(&mut tokio::io::repeat(b' '), &mut stream).await?;
        }
        stream.write_all(&body[from..]).await?;
        if is_layer {
            self.served.notify_one();
        }
        Ok(())
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock())
    }
}

fn with_passwords(host: &str, version: &str, passwords: &[&str]) -> ImageRequest {
    let mut request = request(&format!("{host}/app{version}"));
    let secret = |password| json!({host: {"username": "user", "password": password}}).to_string();
    request.credentials = passwords.iter().map(|password| Sensitive(secret(password).into())).collect();
    request
}

#[tokio::test]
async fn one_pull_serves_all_but_each_pod_is_admitted_on_its_own_credentials() {
    let (scratch, (server, host)) = (Scratch::new(), Server::start(Fault::None).await);
    let pull = async |passwords| scratch.store.pull(&with_passwords(&host, ":1", passwords)).await;
    let (first, same, other, wrong) =
        tokio::join!(pull(&["right"]), pull(&["right"]), pull(&["stale", "right"]), pull(&["wrong"]));
    assert_eq!([same.unwrap(), other.unwrap()], [first.clone().unwrap(), first.unwrap()]);
    assert_eq!(server.take_requests().iter().filter(|request| *request == "layer").count(), 1);
    let expected = format!("cannot pull {host}/app:1: http://{host}: 401 Unauthorized (check the image's name and");
    for refusal in [wrong.unwrap_err(), pull(&[]).await.unwrap_err()] {
        assert!(refusal.to_string().starts_with(&expected), "{refusal}");
    }
    let (again, joined) = tokio::join!(pull(&["right"]), pull(&["right"]));
    assert_eq!(again.unwrap(), joined.unwrap());
    assert_eq!(server.take_requests(), ["HEAD"]);
}

#[tokio::test]
async fn a_pull_ends_with_its_last_waiter_and_can_begin_again() {
    let (scratch, (server, host)) = (Scratch::new(), Server::start(Fault::StallsLayers).await);
    let request = with_passwords(&host, ":1", &["right"]);
    let (mut first, mut second) = (Box::pin(scratch.store.pull(&request)), Box::pin(scratch.store.pull(&request)));
    tokio::select! {
        ended = async { tokio::join!(&mut first, &mut second) } => panic!("{ended:?}"),
        () = server.stalled.notified() => drop(first),
    }
    assert!(futures::poll!(&mut second).is_pending() && scratch.count("work") == 1);
    drop(second);
    server.hung_up.notified().await;
    assert_eq!(scratch.count("work"), 0);
    *server.fault.lock() = Fault::None;
    scratch.store.pull(&request).await.unwrap();
}

#[tokio::test]
async fn a_transfer_that_breaks_off_is_resumed() {
    let (scratch, (server, host)) = (Scratch::new(), Server::start(Fault::BreaksLayersOff).await);
    let image = scratch.store.pull(&with_passwords(&host, ":1", &["right"])).await.unwrap();
    assert_eq!(scratch.content(&image.id).await, ["a=1"]);
    assert_eq!(server.take_requests()[2..5], ["layer"; 3]);
}

#[tokio::test]
async fn a_registry_that_knows_no_ranges_starts_over() {
    let (scratch, (_server, host)) = (Scratch::new(), Server::start(Fault::StartsOver).await);
    let image = scratch.store.pull(&with_passwords(&host, ":1", &["right"])).await.unwrap();
    assert_eq!(scratch.content(&image.id).await, ["a=1"]);
}

#[tokio::test]
async fn a_later_layer_downloads_whole_while_an_earlier_one_is_awaited() {
    // More than the queues and the sockets hold.
    let large = format!("large={}", "0123456789abcdefghijklm".repeat(1 << 20));
    let (_server, host) = Server::with_layers(Fault::HoldsFirstLayerBack, &["first=1", &large]).await;
    let scratch = Scratch::new();
    let image = scratch.store.pull(&with_passwords(&host, ":1", &["right"])).await.unwrap();
    assert!(scratch.content(&image.id).await == [&large, "first=1"]);
}

#[tokio::test]
async fn layers_build_on_those_still_being_synced_and_outlive_a_failed_pull() {
    let layers = ["d/a=1", "b => d/a", "d/.wh.a", "last"];
    let (scratch, (server, host)) = (Scratch::new(), Server::with_layers(Fault::LacksLayerNamedLast, &layers).await);
    let request = with_passwords(&host, ":1", &["right"]);
    assert!(scratch.store.pull(&request).await.unwrap_err().to_string().contains("404 Not Found"));
    assert_eq!(["layers", "images"].map(|folder| scratch.count(folder)), [3, 0]);
    *server.fault.lock() = Fault::None;
    server.take_requests();
    let image = scratch.store.pull(&request).await.unwrap();
    assert_eq!(scratch.content(&image.id).await, ["last", "!d/a d/", "b=1", "d/ d/a=1"]);
    assert_eq!(server.take_requests(), ["GET", "GET", "layer"]);
}

#[tokio::test]
async fn a_stored_image_is_found_only_with_a_login_that_has_pulled_it() {
    let (scratch, (server, host)) = (Scratch::new(), Server::start(Fault::None).await);
    let checking = scratch.reopen(json!({"pullCredentialsVerificationPolicy": "NeverVerifyPreloadedImages"})).unwrap();
    let with = |passwords| with_passwords(&host, ":1", passwords);
    let finds = async |passwords| checking.find(&with(passwords)).await.unwrap().is_some();
    // Pulled before the setting was made.
    scratch.store.pull(&with(&["right"])).await.unwrap();
    assert!(!finds(&["right"]).await);
    server.take_requests();
    checking.pull(&with(&["right"])).await.unwrap();
    assert_eq!(server.take_requests(), ["HEAD"]);
    checking.pull(&with(&["wrong"])).await.unwrap_err();
    assert_eq!([finds(&["wrong", "right"]).await, finds(&["wrong"]).await, finds(&[]).await], [true, false, false]);
    assert!(scratch.store.find(&with(&[])).await.unwrap().is_some());
    scratch.store.remove(&with(&[]).name).await.unwrap();
    assert_eq!(scratch.count("admitted-v1"), 0);
}

#[tokio::test]
async fn the_policy_decides_which_imported_images_are_open_to_all() {
    let (scratch, mut blobs) = (Scratch::new(), Blobs::default());
    let image = blobs.image(&["a"]);
    blobs.write_layout(&scratch.path("layout"), image, "r.example/team/app:1");
    scratch.store.import(scratch.path("layout")).await.unwrap();
    let open = |policy, list: &[&str]| {
        scratch
            .reopen(json!({"pullCredentialsVerificationPolicy": policy, "preloadedImagesVerificationAllowlist": list}))
    };
    for (policy, list, is_found) in [
        ("NeverVerifyPreloadedImages", &[][..], true),
        ("NeverVerifyAllowlistedImages", &["r.example/*"], true),
        ("NeverVerifyAllowlistedImages", &["r.example/team/app"], true),
        ("NeverVerifyAllowlistedImages", &["r.example/team", "r.example/tea/*"], false),
        ("AlwaysVerify", &[], false),
    ] {
        let found = open(policy, list).unwrap().find(&request("r.example/team/app:1")).await.unwrap();
        assert_eq!(found.is_some(), is_found, "{policy} {list:?}");
    }
    assert!(open("NeverVerifyAllowlistedImages", &["app:1"]).is_err() && open("AlwaysVerify", &["a.b/c"]).is_err());
}

#[tokio::test]
async fn a_lying_registry_gets_nothing_into_the_store() {
    let (layer, other) = (Digest::of(gzip(&archive(&["a=1"]))), Digest::of("another manifest"));
    for (fault, version, reason) in [
        (Fault::SwapsLayers, ":1".into(), format!("where {layer} was expected")),
        (Fault::None, format!("@{other}"), format!("where {other} was expected")),
        (Fault::EndlessManifest, ":1".into(), "longer than 4096 KiB".into()),
    ] {
        let (scratch, (_server, host)) = (Scratch::new(), Server::start(fault).await);
        let refusal = scratch.store.pull(&with_passwords(&host, &version, &["right"])).await.unwrap_err();
        assert!(refusal.to_string().contains(&reason), "{refusal}");
        assert_eq!(["layers", "images"].map(|folder| scratch.count(folder)), [0; 2]);
    }
}

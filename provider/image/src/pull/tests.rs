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
}

impl Server {
    async fn start(fault: Fault) -> (Arc<Self>, String) {
        let mut blobs = Blobs::default();
        let manifest = blobs.image(&["a=1"])["digest"].as_str().unwrap().to_owned();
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
        let mut more = format!("docker-content-digest: {digest}\r\ncontent-length: {}\r\n", body.len() - from);
        let fault = *self.fault.lock();
        match fault {
            Fault::StallsLayers if is_layer => {
                self.stalled.notify_one();
                let _ = stream.read_u8().await;
                self.hung_up.notify_one();
                return Ok(());
            }
            Fault::BreaksLayersOff if is_layer => body.truncate(from + body.len() / 3),
            Fault::SwapsLayers if is_layer => body[4] ^= 1,
            Fault::EndlessManifest => more.clear(),
            _ => {}
        }
        stream.write_all(start(if from > 0 { 206 } else { 200 }, more).as_bytes()).await?;
        if fault == Fault::EndlessManifest {
            tokio::io::copy(&mut tokio::io::repeat(b' '), &mut stream).await?;
        }
        stream.write_all(&body[from..]).await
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

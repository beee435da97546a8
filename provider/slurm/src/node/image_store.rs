//! The node's way to the shared image store, and the choice of the machine that downloads.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::BytesMut;
use futures::{SinkExt, StreamExt};
use outrigger_contract::{Error, ImageRequest, Result};
use outrigger_fs::blocking;
use outrigger_image::blobs::{self, Blob, Destination, Fetcher, PackedImage, UNREACHABLE};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::OnceCell;
use tokio::time::timeout;

use super::relay_client::{CALL_TIMEOUT, RelayClient, no_answer};
use crate::protocol::frames::{self, PIPE_BYTES, kind};
use crate::protocol::images::{Downloader, ImageCall};
use crate::protocol::job_settings::JobSettings;
use crate::protocol::requests::Request;

/// For a call that moves a whole image. A registry that falls silent ends it much sooner.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(6 * 3600);
/// Pods name any registry they like.
const MAX_REMEMBERED_REGISTRIES: usize = 1024;

/// The store behind the relay.
pub(super) struct RemoteStore {
    relay: RelayClient,
    settings: JobSettings,
}

impl RemoteStore {
    fn request(&self, call: ImageCall) -> Request {
        Request::Images(Box::new(self.settings.clone()), call)
    }

    /// The outer error is the connection's, and the inner one the store's or the registry's.
    pub(super) async fn call<T: DeserializeOwned>(&self, call: ImageCall) -> Result<Result<T>> {
        let is_long = matches!(call, ImageCall::Find(_) | ImageCall::FindLastResort(_) | ImageCall::Pull(..));
        let limit = if is_long { TRANSFER_TIMEOUT } else { CALL_TIMEOUT };
        let exchange = async { frames::receive_result(&mut self.relay.open(&self.request(call)).await?).await };
        timeout(limit, exchange).await.map_err(|_| no_answer())?
    }
}

#[async_trait]
impl Destination for RemoteStore {
    async fn find(&self, name: &str) -> Result<Option<PackedImage>> {
        self.call(ImageCall::FindPacked(name.into())).await?
    }

    async fn has(&self, blob: &Blob) -> Result<bool> {
        self.call(ImageCall::HasBlob(blob.clone())).await?
    }

    async fn put(&self, blob: &Blob, content: &mut (dyn AsyncRead + Send + Unpin)) -> Result<()> {
        let request = self.request(ImageCall::PutBlob(blob.clone()));
        let channel = timeout(CALL_TIMEOUT, self.relay.open(&request)).await.map_err(|_| no_answer())??;
        let (mut sink, mut incoming) = channel.split();
        let send = async {
            loop {
                let mut piece = BytesMut::with_capacity(PIPE_BYTES);
                let is_last = content.read_buf(&mut piece).await? == 0;
                let sent = timeout(CALL_TIMEOUT, sink.send((kind::STDIN, piece.freeze()))).await;
                sent.map_err(|_| no_answer())?.map_err(frames::connection_error)?;
                if is_last {
                    tokio::time::sleep(TRANSFER_TIMEOUT).await;
                    return Err(no_answer());
                }
            }
        };
        // The relay answers early if it cannot write.
        tokio::select! {
            answer = frames::next(&mut incoming) => frames::parse::<Result<Result<()>>>(&answer?.1)??,
            failure = send => failure,
        }
    }

    async fn publish(&self, name: &str, image: &PackedImage) -> Result<()> {
        self.call(ImageCall::Publish(name.into(), Box::new(image.clone()))).await?
    }
}

pub(super) struct ImageStore {
    pub(super) remote: Arc<RemoteStore>,
    /// On the node's machine, for blobs on their way to the relay.
    download_dir: PathBuf,
    architecture: OnceCell<String>,
    fetcher: OnceCell<Arc<Fetcher>>,
    /// The registries that the node has reached after the login host had not, which can take long to find out.
    reached_by_node: Mutex<HashSet<String>>,
}

impl ImageStore {
    pub(super) fn new(relay: RelayClient, settings: JobSettings, download_dir: PathBuf) -> Self {
        let remote = Arc::new(RemoteStore { relay, settings });
        let (architecture, fetcher, reached_by_node) = Default::default();
        Self { remote, download_dir, architecture, fetcher, reached_by_node }
    }

    pub(super) async fn import(&self, path: &Path) -> Result<Vec<String>> {
        blobs::import(path, &self.download_dir, self.architecture().await?, &*self.remote).await
    }

    /// The errors are as those of [`RemoteStore::call`]. The reason [`UNREACHABLE`] means that the job should try.
    pub(super) async fn pull(&self, request: &ImageRequest) -> Result<Result<PackedImage>> {
        let (settings, registry) = (&self.remote.settings, request.name.split('/').next().unwrap_or_default());
        let order: &[_] = match settings.downloader {
            Downloader::Node => &[Downloader::Node],
            Downloader::Auto if self.reached_by_node.lock().contains(registry) => {
                &[Downloader::Node, Downloader::LoginHost]
            }
            Downloader::Auto if settings.node_is_remote => &[Downloader::LoginHost, Downloader::Node],
            _ => &[Downloader::LoginHost],
        };
        let (mut failures, mut job_may_try) = (Vec::new(), settings.downloader == Downloader::Auto);
        for &downloader in order {
            let (place, pulled) = match downloader {
                Downloader::Node => ("node", self.pull_here(request).await?),
                _ => {
                    let call = ImageCall::Pull(request.name.clone(), request.credentials.clone());
                    ("login host", self.remote.call(call).await?)
                }
            };
            match pulled {
                Err(error) if error.reason() == Some(UNREACHABLE) => failures.push(format!("on the {place}: {error}")),
                Err(error) if !failures.is_empty() => {
                    failures.push(format!("on the {place}: {error}"));
                    job_may_try = false;
                }
                outcome => {
                    let mut reached = self.reached_by_node.lock();
                    reached.remove(registry);
                    if downloader == Downloader::Node && reached.len() < MAX_REMEMBERED_REGISTRIES {
                        reached.insert(registry.into());
                    }
                    return Ok(outcome.and_then(|image| settings.admit_pulled(image)));
                }
            }
        }
        let error = Error::retry(format!("{} (the setting pullImagesOn chooses who pulls)", failures.join("; ")));
        Ok(Err(if job_may_try { error.with_reason(UNREACHABLE) } else { error }))
    }

    /// The image, if any pod may use it without a pull. The errors are as those of [`RemoteStore::call`].
    pub(super) async fn find(&self, name: &str, last_resort: bool) -> Result<Result<Option<PackedImage>>> {
        let call = if last_resort { ImageCall::FindLastResort } else { ImageCall::Find };
        let found: Result<Option<PackedImage>> = self.remote.call(call(name.into())).await?;
        Ok(found.and_then(|found| self.remote.settings.admit_stored(found)))
    }

    async fn pull_here(&self, request: &ImageRequest) -> Result<Result<PackedImage>> {
        let architecture = self.architecture().await?;
        let (remote, folder) = (self.remote.clone(), self.download_dir.clone());
        let make =
            move || Fetcher::on_behalf(&remote.settings.images, folder, remote.clone(), architecture).map(Arc::new);
        Ok(match self.fetcher.get_or_try_init(|| blocking(make)).await {
            Ok(fetcher) => fetcher.pull(&request.name, &request.credentials).await,
            Err(error) => Err(error),
        })
    }

    async fn architecture(&self) -> Result<String> {
        self.architecture.get_or_try_init(async || self.remote.call(ImageCall::Architecture).await?).await.cloned()
    }
}

//! Supplies a pod with images: all that it starts from before its job is submitted, and later those that its agent asks for.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use outrigger_contract::{Cause, DesiredPod, Error, Event, Inputs, Manifest, Reporter, Result};
use outrigger_image::blobs::{PackedImage, UNREACHABLE};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::first_pull::{FirstPull, Waiting};
use super::{Cluster, PANICKED, PodTask};
use crate::protocol::images::{
    self, ImageAnswer, ImageCall, ImageOutcome, ImageQuery, PENDING_PERIOD, PodImages, PullPolicy,
};
use crate::protocol::pod_folder::PodFolder;

/// The pause after a failure of the connection or of the pod's folder.
pub(super) const RETRY: Duration = Duration::from_secs(2);

/// Each container whose first image the node has seen to, with its event `Pulled` if that has yet to be given.
type Announced = Arc<Mutex<Vec<(Arc<str>, Option<Event>)>>>;

pub(super) struct ImageSupplier {
    pub(super) cluster: Arc<Cluster>,
    pub(super) reporter: Arc<dyn Reporter>,
    pub(super) announced: Announced,
    folder: PodFolder,
    manifest: Manifest,
    inputs: Arc<dyn Inputs>,
}

impl ImageSupplier {
    /// The outer error is the connection's.
    pub(super) async fn find(&self, image: &str) -> Result<Result<Option<PackedImage>>> {
        let policy = images::policy(&self.manifest.parse(), image);
        self.cluster.images.find(image, policy == Some(PullPolicy::Never)).await
    }

    /// With the pod's own pull secrets. The outer error is the connection's.
    pub(super) async fn pull(&self, image: &str) -> Result<Result<PackedImage>> {
        let (uid, pod) = (&self.manifest.id().uid, self.manifest.parse());
        let request = outrigger_engine::image_request(uid, &pod, image, &*self.inputs, &*self.reporter).await;
        let pulled = self.cluster.images.pull(&request).await?;
        if pulled.is_err()
            && images::policy(&pod, image) != Some(PullPolicy::Always)
            && let Ok(Ok(Some(of_last_release))) = self.cluster.images.find(image, true).await
        {
            return Ok(Ok(of_last_release));
        }
        Ok(pulled)
    }

    pub(super) async fn answer(&self, image: &str, serial: u64, outcome: ImageOutcome) -> Result<()> {
        let call = ImageCall::Answer(self.folder.clone(), image.into(), ImageAnswer { serial, outcome });
        self.cluster.images.remote.call(call).await?
    }

    async fn serve(&self, image: &str, ImageQuery { serial, pull }: ImageQuery) -> Result<()> {
        self.answer(image, serial, ImageOutcome::Pending).await?;
        let mut work =
            pin!(async { if pull { Ok(self.pull(image).await?.map(Some)) } else { self.find(image).await } });
        let found = loop {
            match timeout(PENDING_PERIOD, &mut work).await {
                Ok(found) => break found?,
                // A failure is no reason to end the pull.
                Err(_) => drop(self.answer(image, serial, ImageOutcome::Pending).await),
            }
        };
        let outcome = match found {
            Ok(Some(image)) => ImageOutcome::Stored(Box::new(image)),
            Ok(None) => ImageOutcome::Absent,
            Err(error) if error.reason() == Some(UNREACHABLE) => ImageOutcome::Unreachable(error),
            Err(error) => ImageOutcome::Failed(error),
        };
        self.answer(image, serial, outcome).await
    }
}

struct FirstPulls {
    images: PodImages,
    waiting: watch::Receiver<Waiting>,
    _task: AbortOnDropHandle<()>,
}

/// What is under way for one pod.
#[derive(Default)]
pub(super) struct ImageWork {
    first: Option<FirstPulls>,
    /// By image.
    requests: BTreeMap<String, (ImageQuery, AbortOnDropHandle<()>)>,
    announced: Announced,
}

impl ImageWork {
    pub(super) fn has_begun(&self) -> bool {
        self.first.is_some()
    }

    /// Whether the job would find all its images.
    pub(super) fn is_ready(&self) -> bool {
        self.first.as_ref().is_some_and(|first| first.waiting.borrow().is_empty())
    }

    /// What a container shows while the job waits for one of its images.
    pub(super) fn cause(&self, container: &str) -> Option<Cause> {
        let FirstPulls { images, waiting, .. } = self.first.as_ref()?;
        let mut own = images.iter().filter(|(_, users)| users.iter().any(|(name, _)| name == container));
        own.find_map(|(image, _)| waiting.borrow().get(image)?.clone())
    }

    /// Resolves when one of the two answers above may have changed.
    pub(super) async fn changed(&mut self) -> Result<()> {
        let Some(first) = &mut self.first else { return std::future::pending().await };
        match first.waiting.changed().await {
            Ok(()) => Ok(()),
            Err(_) if first.waiting.borrow().is_empty() => std::future::pending().await,
            Err(_) => {
                self.first = None;
                Err(Error::retry(PANICKED))
            }
        }
    }

    /// The agent's engine tells of each container's first image too, of which the pod has heard by then.
    pub(super) fn unless_repeated(&self, event: Event) -> Option<Event> {
        let mut announced = self.announced.lock();
        match (announced.iter().position(|(name, _)| Some(name) == event.container.as_ref()), &*event.cause.reason) {
            (Some(at), "Pulled") => announced.swap_remove(at).1,
            (Some(_), "Pulling") => None,
            _ => Some(event),
        }
    }
}

impl PodTask {
    fn image_supplier(&self) -> ImageSupplier {
        let DesiredPod { manifest, inputs, .. } = self.desired.clone();
        let (cluster, reporter, announced) =
            (self.cluster.clone(), self.reporter.clone(), self.images.announced.clone());
        ImageSupplier { cluster, reporter, announced, folder: self.folder.clone(), manifest, inputs }
    }

    /// Begins the first pulls, or begins them again if an image has been edited.
    pub(super) fn prepare_images(&mut self) {
        let images = images::of_pod(&self.desired.manifest.parse());
        if self.images.first.as_ref().is_some_and(|first| first.images == images) {
            return;
        }
        self.images.announced.lock().clear();
        let (sender, waiting) = watch::channel(images.keys().map(|image| (image.clone(), None)).collect());
        let (supplier, wanted) = (self.image_supplier(), images.clone());
        let _task = AbortOnDropHandle::new(tokio::spawn(async move {
            let (supplier, waiting) = (&supplier, &sender);
            let pulls =
                wanted.iter().map(|(image, containers)| FirstPull { supplier, image, containers, waiting }.run());
            join_all(pulls.collect::<Vec<_>>()).await;
        }));
        self.images.first = Some(FirstPulls { images, waiting, _task });
    }

    /// Serves the agent's new requests, and gives up those that it has dropped.
    pub(super) fn answer_queries(&mut self, requests: &BTreeMap<String, ImageQuery>) {
        self.images.requests.retain(|image, (request, _)| requests.get(image) == Some(request));
        for (image, &request) in requests {
            if !self.images.requests.contains_key(image) {
                let (supplier, name) = (self.image_supplier(), image.clone());
                let task = tokio::spawn(async move {
                    while supplier.serve(&name, request).await.is_err() {
                        tokio::time::sleep(RETRY).await;
                    }
                });
                self.images.requests.insert(image.clone(), (request, AbortOnDropHandle::new(task)));
            }
        }
    }
}

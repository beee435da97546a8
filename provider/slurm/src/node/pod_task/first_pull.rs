//! Gets one of a pod's images into the shared store before its job is submitted, with a kubelet's events and back-off.

use std::collections::BTreeMap;
use std::time::Duration;

use outrigger_contract::{Cause, Error, ErrorKind, Event, PastSpan, Result};
use outrigger_image::blobs::{PackedImage, UNREACHABLE};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::images::{ImageSupplier, RETRY};
use crate::node::pod_state::NOT_SUBMITTED;
use crate::protocol::images::{self, Downloader, ImageCall, ImageOutcome, PullPolicy};

/// These four are the kubelet's.
const FIRST_BACKOFF: Duration = Duration::from_secs(10);
const MAX_BACKOFF: Duration = Duration::from_secs(300);
const ERROR_SHOWN_FOR: Duration = Duration::from_secs(5);
const RECHECK_PERIOD: Duration = Duration::from_secs(10);

/// By each image that is not ready, what its containers show.
pub(super) type Waiting = BTreeMap<String, Option<Cause>>;

enum Failure {
    Inspect(Error),
    NeverPull,
    Pull(Error),
}

pub(super) struct FirstPull<'a> {
    pub(super) supplier: &'a ImageSupplier,
    pub(super) image: &'a str,
    pub(super) containers: &'a [(String, PullPolicy)],
    pub(super) waiting: &'a watch::Sender<Waiting>,
}

impl FirstPull<'_> {
    /// Returns when the job can have the image.
    pub(super) async fn run(self) {
        let (image, mut backoff) = (self.image, FIRST_BACKOFF);
        loop {
            match self.attempt().await {
                Ok(Ok(())) => return self.waiting.send_modify(|waiting| drop(waiting.remove(image))),
                Err(error) => {
                    self.show(Cause::new("ContainerCreating", format!("{NOT_SUBMITTED}: {error}")));
                    sleep(RETRY).await;
                }
                Ok(Err(Failure::Inspect(error))) if error.kind() == ErrorKind::Rejected => {
                    let message = format!("Failed to apply default image tag {image:?}: {error}");
                    self.fail("InspectFailed", &message, "InvalidImageName", &message);
                    return std::future::pending().await;
                }
                Ok(Err(Failure::Inspect(error))) => {
                    let message = format!("Failed to inspect image {image:?}: {error}");
                    self.fail("InspectFailed", &message, "ImageInspectError", &message);
                    sleep(RECHECK_PERIOD).await;
                }
                Ok(Err(Failure::NeverPull)) => {
                    let message = format!("Container image {image:?} is not present with pull policy of Never");
                    self.fail("ErrImageNeverPull", &message, "ErrImageNeverPull", &message);
                    sleep(RECHECK_PERIOD).await;
                }
                Ok(Err(Failure::Pull(error))) => {
                    let (cause, message) = (error.to_string(), format!("Back-off pulling image {image:?}"));
                    self.fail("Failed", &format!("Failed to pull image {image:?}: {cause}"), "ErrImagePull", &cause);
                    sleep(ERROR_SHOWN_FOR).await;
                    self.event(Event::normal("BackOff", message.as_str()));
                    self.event(Event::warning("Failed", "Error: ImagePullBackOff"));
                    self.show(Cause::new("ImagePullBackOff", format!("{message}: ErrImagePull: {cause}")));
                    sleep(backoff - ERROR_SHOWN_FOR).await;
                    backoff = MAX_BACKOFF.min(backoff * 2);
                }
            }
        }
    }

    /// The outer error is that of the connection or of the pod's folder.
    async fn attempt(&self) -> Result<Result<(), Failure>> {
        let (cluster, image) = (&self.supplier.cluster, self.image);
        if let Some(path) = images::site_path(image) {
            if let Err(error) = cluster.for_jobs.admit_site_image(path, ToOwned::to_owned) {
                return Ok(Err(Failure::Inspect(error)));
            }
            let is_missing: bool = cluster.images.remote.call(ImageCall::IsMissing(path.into())).await??;
            return Ok(if is_missing { Err(Failure::Pull(Error::retry("no such file or folder"))) } else { Ok(()) });
        }
        let policy = self.containers.iter().map(|(_, policy)| *policy).max();
        let stored = match self.supplier.find(image).await? {
            Ok(stored) => stored,
            Err(error) => return Ok(Err(Failure::Inspect(error))),
        };
        let (stored, message) = match (stored, policy) {
            (stored, _) if cluster.for_jobs.downloader == Downloader::ComputeNode => (stored, None),
            (None, Some(PullPolicy::Never)) => return Ok(Err(Failure::NeverPull)),
            (Some(stored), Some(PullPolicy::Never | PullPolicy::IfNotPresent)) => {
                self.supplier.answer(image, 0, ImageOutcome::Stored(Box::new(stored))).await?;
                // A kubelet says this only as it starts the container, which a missing volume may prevent.
                let event = Event::normal("Pulled", format!("Container image {image:?} already present on machine"));
                let held = |(name, _): &(String, _)| (name.as_str().into(), Some(event.clone().of(name.as_str())));
                self.supplier.announced.lock().extend(self.containers.iter().map(held));
                return Ok(Ok(()));
            }
            _ => match self.pull().await? {
                Ok((stored, message)) => (Some(stored), Some(message)),
                // The site's proxy may be set only in `jobSetup`.
                Err(error) if error.reason() == Some(UNREACHABLE) => {
                    self.event(Event::warning("RegistryUnavailable", format!("The job will pull the image: {error}")));
                    return self.supplier.answer(image, 0, ImageOutcome::Unreachable(error)).await.map(Ok);
                }
                Err(error) => return Ok(Err(Failure::Pull(error))),
            },
        };
        let outcome = stored.map_or(ImageOutcome::Absent, |stored| ImageOutcome::Stored(Box::new(stored)));
        self.supplier.answer(image, 0, outcome).await?;
        message.into_iter().for_each(|message| self.event(Event::normal("Pulled", message)));
        Ok(Ok(()))
    }

    /// Also returns the message of the event `Pulled`.
    async fn pull(&self) -> Result<Result<(PackedImage, String)>> {
        let (ImageSupplier { cluster, reporter, .. }, image) = (self.supplier, self.image);
        let (since, start) = (Instant::now(), cluster.now());
        self.event(Event::normal("Pulling", format!("Pulling image {image:?}")));
        let has_failed = |cause: &Cause| &*cause.reason != "ContainerCreating";
        if !self.waiting.borrow().get(image).and_then(Option::as_ref).is_some_and(has_failed) {
            self.show(Cause::new("ContainerCreating", format!("{NOT_SUBMITTED}: pulling image {image:?}")));
        }
        let pulled = self.supplier.pull(image).await?;
        let mut span = PastSpan::new("image.pull", start, cluster.now().max(start));
        span.attributes.push(("container.image.name".into(), image.into()));
        span.error = pulled.as_ref().err().map(Error::to_string);
        reporter.trace_past(span);
        let took = Duration::from_millis(since.elapsed().as_millis().try_into().unwrap_or_default());
        Ok(pulled.map(|stored| {
            let (time, size) = (format!("{took:?} ({took:?} including waiting)"), stored.size());
            (stored, format!("Successfully pulled image {image:?} in {time}. Image size: {size} bytes."))
        }))
    }

    fn fail(&self, event: &str, event_message: &str, reason: &str, message: &str) {
        self.event(Event::warning(event, event_message));
        self.event(Event::warning("Failed", format!("Error: {reason}")));
        self.show(Cause::new(reason, message));
    }

    fn event(&self, event: Event) {
        for (container, _) in self.containers {
            if &*event.cause.reason == "Pulled" {
                self.supplier.announced.lock().push((container.as_str().into(), None));
            }
            self.supplier.reporter.event(event.clone().of(container.as_str()));
        }
    }

    fn show(&self, cause: Cause) {
        self.waiting.send_modify(|waiting| drop(waiting.insert(self.image.into(), Some(cause))));
    }
}

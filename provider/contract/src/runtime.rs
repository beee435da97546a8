//! The backend that starts containers and tells when they end.

use std::net::IpAddr;
use std::sync::Arc;

use async_trait::async_trait;
use jiff::Timestamp;

use crate::{
    Access, AttemptId, Backend, ContainerSpec, Exit, Image, ImageRequest, PodUid, Result, SandboxSpec, Volume,
};

/// Runs containers. The engine decides what starts and stops when, and may drop any call's future to cancel it, except
/// those of [`Runtime::sandbox`] and [`Sandbox::start`].
#[async_trait]
pub trait Runtime: Backend + Access {
    /// Creates a pod's sandbox, or takes over the one that stands. If it has been lost, makes another.
    ///
    /// A [rejection](crate::Error::rejected) fails the pod. Any other error is retried.
    async fn sandbox(&self, spec: &SandboxSpec) -> Result<Arc<dyn Sandbox>>;

    /// Every container's last two attempts that were ever begun for the pod, by any process of this node.
    ///
    /// Asked before anything else for a pod and again after taking over its sandbox, and creates nothing. A runtime that
    /// keeps no record returns `None`: the engine then believes the cluster's last status, and calls [`Sandbox::wait`]
    /// for what ran then.
    async fn attempts(&self, uid: &PodUid) -> Result<Option<Vec<Attempt>>> {
        let _ = uid;
        Ok(None)
    }

    /// The image, if it can be used without a pull.
    ///
    /// A name that cannot be an image's is [rejected](crate::Error::rejected).
    async fn image(&self, request: &ImageRequest) -> Result<Option<Image>> {
        Ok(Some(Image::new(request.name.as_str())))
    }

    /// Pulls the image, or checks that the copy at hand is current. Any error is retried with back-off.
    async fn pull(&self, request: &ImageRequest) -> Result<Image> {
        Ok(Image::new(request.name.as_str()))
    }

    /// Whether containers use their variables and volumes. If not, the node fetches no Secret, ConfigMap or token.
    fn needs_inputs(&self) -> bool {
        true
    }
}

/// What one pod's containers share. Dropping it leaves them running.
///
/// Once the sandbox has been lost, `provide` and `start` return [not found](crate::Error::not_found) having started
/// nothing, and the engine asks for another.
#[async_trait]
pub trait Sandbox: Send + Sync {
    /// The pod's own addresses. With none it has the node's.
    fn ips(&self) -> Vec<IpAddr> {
        Vec::new()
    }

    /// Makes a volume ready for mounting, or replaces its files atomically. Idempotent: scratch data stays.
    async fn provide(&self, volume: &Volume) -> Result<()> {
        let _ = volume;
        Ok(())
    }

    /// Starts an attempt, at most once ever: for one that was begun before, returns what the first call did.
    ///
    /// A [rejection](crate::Error::rejected) uses the attempt up, as a `StartError`. After any other error the call is
    /// repeated for the same attempt.
    async fn start(&self, spec: &ContainerSpec) -> Result<Started>;

    /// Waits until the attempt has ended. Returns at once if it has, and [`Exit::unknown`] if it was lost.
    ///
    /// [`Exit::message`] holds what the container wrote to its `terminationMessagePath`. An error is retried.
    async fn wait(&self, attempt: &AttemptId) -> Result<Exit>;

    /// Signals the attempt's main process. Succeeds if it has already ended.
    async fn signal(&self, attempt: &AttemptId, signal: Signal) -> Result<()>;

    /// Whether a probe or hook passes, for a runtime that has nothing real to ask. With `None` the engine runs it.
    fn verdict(&self, attempt: &AttemptId, check: Check) -> Option<bool> {
        let _ = (attempt, check);
        None
    }

    /// Kills what is left and frees the network, the volumes and all else but the logs and the record of attempts.
    async fn destroy(&self) -> Result<()> {
        Ok(())
    }
}

/// What the engine runs against a container, through [`Access::exec`] or [`Access::dial`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Check {
    /// The start-up probe.
    Startup,
    /// The liveness probe.
    Liveness,
    /// The readiness probe.
    Readiness,
    /// A postStart or preStop hook that is not a sleep.
    Hook,
}

/// How to end a container.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// Ask: the image's stop signal, or SIGTERM.
    Stop,
    /// Kill all its processes.
    Kill,
}

/// An attempt that has started.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Started {
    /// When.
    pub at: Timestamp,
}

impl Started {
    /// An attempt that started at `at`.
    pub fn at(at: Timestamp) -> Self {
        Self { at }
    }
}

/// A runtime's record of an attempt.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attempt {
    /// Which attempt.
    pub id: AttemptId,
    /// The image as the spec named it then.
    pub image: Arc<str>,
    /// The image's [id](Image::id).
    pub image_id: Arc<str>,
    /// When it was begun.
    pub started_at: Timestamp,
    /// Its end, [`Exit::unknown`] if it was lost, or `None` while it runs.
    pub exit: Option<Exit>,
    /// The sandbox that it ran in has been lost or destroyed, whether or not another stands now.
    ///
    /// From this the engine knows to run init containers again, and that an ended pod has no sandbox to destroy.
    pub sandbox_gone: bool,
}

impl Attempt {
    /// An attempt that runs.
    pub fn new(id: AttemptId, image: Arc<str>, image_id: Arc<str>, started_at: Timestamp) -> Self {
        Self { id, image, image_id, started_at, exit: None, sandbox_gone: false }
    }
}

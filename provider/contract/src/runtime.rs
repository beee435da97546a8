//! The backend that starts containers and reports their exits.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Container;

use crate::{
    Access, AttemptId, Backend, Cause, ContainerSpec, Error, Exit, Image, ImageRequest, Manifest, PodUid, Result,
    SandboxSpec, Volume,
};

/// Runs containers. The engine decides what starts and stops when, and may drop any call's future to cancel it, except
/// those of [`Runtime::sandbox`] and [`Sandbox::start`].
///
/// A panic counts as a temporary error. If one of those two calls hangs while its pod is removed, the engine calls
/// [`Backend::remove`] beside it, and once more after it has returned.
///
/// ```
/// # use std::{collections::HashMap, sync::{Arc, Mutex}};
/// # use outrigger_contract::*;
/// # fn boot(_: &str) -> Arc<dyn Sandbox> { unimplemented!() }
/// # impl Access for Vms {}
/// # #[async_trait]
/// # impl Backend for Vms {
/// #     fn name(&self) -> &str { "vms" }
/// #     async fn remove(&self, _: &PodUid) -> Result<()> { Ok(()) }
/// # }
/// struct Vms(Mutex<HashMap<PodUid, Arc<dyn Sandbox>>>);
///
/// #[async_trait]
/// impl Runtime for Vms {
///     async fn sandbox(&self, spec: &SandboxSpec) -> Result<Arc<dyn Sandbox>> {
///         let uid = spec.manifest.id().uid.clone();
///         Ok(self.0.lock().unwrap().entry(uid).or_insert_with(|| boot(&spec.hostname)).clone())
///     }
/// }
/// ```
#[async_trait]
pub trait Runtime: Backend + Access {
    /// Creates the pod's sandbox, or reuses it if one exists. If it has been lost, creates a new one.
    ///
    /// A [rejection](crate::Error::rejected) fails the pod. Any other error is retried.
    async fn sandbox(&self, spec: &SandboxSpec) -> Result<Arc<dyn Sandbox>>;

    /// The last two attempts of each container of the pod, whichever process of this node started them.
    ///
    /// Called first for each pod, and again after its sandbox has been reused. It must create nothing. A runtime that
    /// keeps no record returns `None`: the engine then trusts the pod's last status, and calls [`Sandbox::wait`] for
    /// each container that it shows as running.
    async fn attempts(&self, uid: &PodUid) -> Result<Option<Vec<Attempt>>> {
        let _ = uid;
        Ok(None)
    }

    /// Records that the pod is being evicted, where the record outlives this process and the sandbox. Idempotent.
    ///
    /// A runtime that implements [`Access::disk_usage`], and whose pods outlive the node's process, needs this and
    /// [`eviction`](Self::eviction). Without them, an evicted pod may run again if the node restarts before the cluster
    /// has heard of its end.
    async fn record_eviction(&self, uid: &PodUid, cause: &Cause) -> Result<()> {
        let _ = (uid, cause);
        Ok(())
    }

    /// What [`record_eviction`](Self::record_eviction) has recorded. Asked only for a pod that has a storage limit.
    async fn eviction(&self, uid: &PodUid) -> Result<Option<Cause>> {
        let _ = uid;
        Ok(None)
    }

    /// The image, if it can be used without a pull.
    ///
    /// An invalid image name is [rejected](crate::Error::rejected).
    async fn image(&self, request: &ImageRequest) -> Result<Option<Image>> {
        Ok(Some(Image::new(request.name.as_str())))
    }

    /// Pulls the image, or checks that the local copy is current. Any error is retried with back-off.
    async fn pull(&self, request: &ImageRequest) -> Result<Image> {
        Ok(Image::new(request.name.as_str()))
    }

    /// Whether containers use their variables and volumes. If not, the node fetches no Secret, ConfigMap or token.
    fn needs_inputs(&self) -> bool {
        true
    }

    /// Whether its sandboxes have [`Sandbox::read_file`]. If not, pods with a `fileKeyRef` are refused.
    fn reads_volumes(&self) -> bool {
        false
    }
}

/// What one pod's containers share. Dropping it leaves them running.
///
/// Once the sandbox has been lost, `provide` and `start` return [not found](crate::Error::not_found) having started
/// nothing, and the engine asks for another.
///
/// ```
/// # use std::{collections::HashMap, sync::Mutex};
/// # use outrigger_contract::*;
/// /// Its containers succeed as soon as they start.
/// struct Instant(Mutex<HashMap<AttemptId, Timestamp>>);
///
/// #[async_trait]
/// impl Sandbox for Instant {
///     async fn start(&self, spec: &ContainerSpec) -> Result<Started> {
///         Ok(Started::at(*self.0.lock().unwrap().entry(spec.attempt.clone()).or_insert_with(Timestamp::now)))
///     }
///
///     async fn wait(&self, attempt: &AttemptId) -> Result<Exit> {
///         let started = self.0.lock().unwrap().get(attempt).copied();
///         Ok(started.map_or_else(|| Exit::unknown("the node has restarted"), |at| Exit::new(0, at, at)))
///     }
///
///     async fn signal(&self, _: &AttemptId, _: Signal) -> Result<()> {
///         Ok(())
///     }
/// }
/// ```
#[async_trait]
pub trait Sandbox: Send + Sync {
    /// The pod's own addresses. If there are none, the pod uses the node's.
    fn ips(&self) -> Vec<IpAddr> {
        Vec::new()
    }

    /// The name server that answers for the cluster in this sandbox. It is used if the node has no `--cluster-dns`.
    fn name_server(&self) -> Option<IpAddr> {
        None
    }

    /// Makes a volume ready for mounting, or replaces its files atomically. Idempotent: an `emptyDir` keeps its data.
    async fn provide(&self, volume: &Volume) -> Result<()> {
        let _ = volume;
        Ok(())
    }

    /// The first `max_bytes` of a regular file in an `emptyDir` volume, or `None` if there is no such volume or file.
    ///
    /// The pod controls the links in a volume, so resolve `path` beneath the volume's root.
    async fn read_file(&self, volume: &str, path: &Path, max_bytes: u64) -> Result<Option<Vec<u8>>> {
        let _ = (volume, path, max_bytes);
        Err(Error::unsupported("reading a volume"))
    }

    /// Gives the pod, and each container that is `running`, its new CPU and memory. Idempotent. An error is retried.
    ///
    /// A runtime that has this declares [`Feature::Resize`](crate::Feature::Resize).
    async fn resize(&self, manifest: &Manifest, running: &[(AttemptId, Container)]) -> Result<()> {
        let _ = (manifest, running);
        Err(Error::unsupported("resizing a pod"))
    }

    /// Starts an attempt at most once. If it was started before, returns what the first call returned.
    ///
    /// A [rejection](crate::Error::rejected) ends the attempt with `StartError`. After any other error the call is
    /// repeated for the same attempt.
    async fn start(&self, spec: &ContainerSpec) -> Result<Started>;

    /// Waits until the attempt has ended. Returns at once if it has, and [`Exit::unknown`] if it was lost.
    ///
    /// [`Exit::message`] holds what the container wrote to its `terminationMessagePath`. An error is retried.
    async fn wait(&self, attempt: &AttemptId) -> Result<Exit>;

    /// Signals the attempt's main process. Succeeds if it has already ended.
    async fn signal(&self, attempt: &AttemptId, signal: Signal) -> Result<()>;

    /// Whether a probe or hook succeeds, for a runtime that only simulates containers. With `None` the engine runs it.
    fn verdict(&self, attempt: &AttemptId, check: Check) -> Option<bool> {
        let _ = (attempt, check);
        None
    }

    /// Kills any remaining containers and frees the network and the volumes. Only the logs and the record of attempts
    /// stay.
    async fn destroy(&self) -> Result<()> {
        Ok(())
    }
}

/// A probe or hook. The engine runs it through [`Access::exec`] or [`Access::dial`].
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
    /// Send the image's stop signal, or SIGTERM.
    Stop,
    /// Kill all its processes.
    Kill,
}

/// An attempt that has started.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Started {
    /// When it started.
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
    /// When it started.
    pub started_at: Timestamp,
    /// Its exit, [`Exit::unknown`] if it was lost, or `None` while it runs.
    pub exit: Option<Exit>,
    /// The sandbox that it ran in has been lost or destroyed, even if the pod has a new one now.
    ///
    /// This tells the engine to run init containers again, and that a pod that has ended has no sandbox to destroy.
    pub sandbox_gone: bool,
}

impl Attempt {
    /// An attempt that runs.
    pub fn new(id: AttemptId, image: Arc<str>, image_id: Arc<str>, started_at: Timestamp) -> Self {
        Self { id, image, image_id, started_at, exit: None, sandbox_gone: false }
    }
}

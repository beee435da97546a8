//! Brings a sandbox's volumes up to date.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::sync::{Arc, LazyLock};

use futures::future::join_all;
use outrigger_contract::k8s::Pod;
use outrigger_contract::{ErrorKind, Sandbox, Volume, VolumeSource};
use tokio::sync::oneshot;
use tracing::field::Empty;
use tracing::{Instrument, Span, info_span};

use super::PodHandle;
use super::pending_calls::CallResult;
use super::slow_calls::Call;
use crate::guard::catch_panic;
use crate::lifecycle::ProvidedVolumes;
use crate::resolve;

/// A hash of each volume as the sandbox has it, so that no pod keeps a copy of its files.
pub(super) type Digests = Box<[(Box<str>, u64)]>;

/// Resolves every volume, and hands the sandbox those that differ from what it has.
pub(super) async fn provide(
    handle: Arc<PodHandle>,
    pod: Arc<Pod>,
    sandbox: oneshot::Receiver<Arc<dyn Sandbox>>,
    digests: Digests,
) -> CallResult {
    // Only the first setup is traced, since updates go on for as long as the pod lives.
    let span = if digests.is_empty() {
        handle.reporter.trace(info_span!("inputs.resolve", otel.status_description = Empty))
    } else {
        Span::none()
    };
    let volumes = resolve::volumes(&pod, &*handle.inputs).instrument(span.clone()).await;
    if let Some(error) = volumes.iter().find_map(|(_, volume)| volume.as_ref().err()) {
        span.record("otel.status_description", error.to_string());
    }
    drop(span);
    let Ok(sandbox) = sandbox.await else { return CallResult::Nothing };
    let mut current: HashMap<_, _> = digests.into_iter().collect();
    let results = join_all(volumes.into_iter().map(async |(name, volume)| {
        let volume = match volume {
            Ok(volume) => volume,
            Err(error) => return (name, Err((error, false))),
        };
        let digest = digest(&volume);
        let result = if current.get(name.as_str()) == Some(&digest) {
            Ok(())
        } else if matches!(volume.source, VolumeSource::Claim(_)) {
            // Never dropped: a change of its files' group would go on while containers use them.
            handle.warn_if_slow(Call::of("provide", &name), catch_panic("provide", || sandbox.provide(&volume))).await
        } else {
            handle.call(Call::of("provide", &name), || sandbox.provide(&volume)).await
        };
        let with_loss = |error: outrigger_contract::Error| (error.clone(), error.kind() == ErrorKind::NotFound);
        (name, result.map(|()| digest).map_err(with_loss))
    }))
    .await;
    let mut provided = ProvidedVolumes::default();
    for (name, result) in results {
        match result {
            Ok(digest) => drop(current.insert(name.into(), digest)),
            Err((error, sandbox_lost)) => {
                provided.missing |= !current.contains_key(name.as_str());
                provided.sandbox_lost |= sandbox_lost;
                provided.failures.push((name, error));
            }
        }
    }
    CallResult::Volumes(provided, current.into_iter().collect())
}

/// Only files change during a pod's life. The hash is keyed, so that a collision cannot be crafted.
fn digest(volume: &Volume) -> u64 {
    static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    let mut hasher = KEY.build_hasher();
    if let VolumeSource::Files(files) = &volume.source {
        files.iter().for_each(|file| (&file.path, file.mode, file.owner, &file.content.0).hash(&mut hasher));
    }
    hasher.finish()
}

//! Keeps the remote pod's copies, images and ephemeral containers current.

use std::convert::Infallible;
use std::time::Duration;

use futures::{StreamExt, stream};
use kube::api::{Patch, PatchParams};
use outrigger_contract::k8s::{Container, EphemeralContainer, Pod};
use outrigger_contract::{Cause, Error, ErrorKind, Result, Timestamp};
use serde_json::{Value, json};
use tokio::time::sleep;
use tracing::field::Empty;
use tracing::info_span;

use super::PodTask;
use super::create::{Contents, prepend, refusal};
use crate::backend::support;
use crate::cluster::backoff;
use crate::copies::{self, AT_ONCE, Content, CopyName};
use crate::remote_pod::RemotePod;
use crate::translate::{self, IMAGES, Translation};

/// An annotation. Any change of a pod has its kubelet look at the volumes at once, and not within a minute.
const INPUTS_CHANGED: &str = "outrigger/inputs-changed";
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

impl PodTask {
    pub(super) async fn keep_current(&self, is_new: bool) -> Infallible {
        let (mut desired, mut inputs) = (self.desired.subscribe(), self.inputs.changes());
        let (mut pauses, mut last_error, mut knows_copies) = (backoff(LONGEST_PAUSE), None, is_new);
        let _ = self.observed.clone().wait_for(Option::is_some).await.map(drop);
        loop {
            desired.mark_unchanged();
            inputs.mark_unchanged();
            let error = Box::pin(self.update(knows_copies)).await.err();
            match &error {
                Some(error) if last_error.as_ref() != Some(error) => self.warn(error),
                Some(_) => {}
                None => (pauses, knows_copies) = (backoff(LONGEST_PAUSE), true),
            }
            last_error = error;
            tokio::select! {
                Ok(()) = desired.changed() => {}
                Ok(()) = inputs.changed() => {}
                () = sleep(pauses.next().unwrap_or_default()), if last_error.is_some() => {}
            }
        }
    }

    /// An adopted pod's copies are all written once. Until then `knows_copies` is false, and that is taken for no change.
    async fn update(&self, knows_copies: bool) -> Result<()> {
        let (pod, remote) = (self.desired.borrow().manifest.parse(), self.shared.pods.get(&self.id.uid));
        let Some(remote) = remote else { return Ok(()) };
        let Translation { spec, sources, ephemeral_containers } =
            translate::translate(&self.id.uid, &pod, &self.inputs.node(), &self.shared.cluster.settings)?;
        let digest = translate::images_digest(&spec);
        let mut images_are_current = Ok(());
        if digest != remote.images {
            let images =
                |all: &[Container]| Vec::from_iter(all.iter().map(|it| json!({"name": it.name, "image": it.image})));
            let init = images(spec.init_containers.as_deref().unwrap_or_default());
            let spec = json!({"containers": images(&spec.containers), "initContainers": init});
            // A refusal must not keep tokens from being renewed.
            images_are_current = self.patch(json!({"metadata": {"annotations": {IMAGES: digest}}, "spec": spec})).await;
        }
        let contents = copies::fetch(&self.id.uid, &pod, &sources, &*self.inputs).await?;
        if self.write_copies(&contents).await? && knows_copies {
            self.patch(json!({"metadata": {"annotations": {INPUTS_CHANGED: Timestamp::now()}}})).await?;
        }
        self.add_ephemeral_containers(&pod, &remote, ephemeral_containers, &contents).await.and(images_are_current)
    }

    pub(super) async fn patch(&self, patch: Value) -> Result<()> {
        let (cluster, options, patch) = (&self.shared.cluster, PatchParams::default(), Patch::Strategic(patch));
        let api = cluster.pods(&self.namespace);
        let send = async {
            cluster.call("update the pod", api.patch_metadata(&self.name, &options, &patch)).await.map_err(refusal)
        };
        self.traced(info_span!("remote.update", otel.status_description = Empty), send).await.map(drop)
    }

    /// Writes each copy that has changed, though another fails. Returns whether there was any.
    pub(super) async fn write_copies(&self, contents: &Contents) -> Result<bool> {
        let mut writes = Vec::new();
        contents.iter().for_each(|(name, content)| writes.push(self.write_copy(name, content)));
        let outcomes: Vec<_> = stream::iter(writes).buffered(AT_ONCE).collect().await;
        outcomes.into_iter().try_fold(false, |any, changed| Ok(any | changed?))
    }

    async fn write_copy(&self, name: &CopyName, content: &Result<Option<Content>>) -> Result<bool> {
        let (cluster, copies) = (&self.shared.cluster, &self.shared.copies);
        let Some(content) = content.as_ref().map_err(Error::clone)? else {
            copies.delete(cluster, &self.id.uid, name).await?;
            return Ok(self.written.lock().remove(name).is_some());
        };
        let fingerprint = content.fingerprint();
        if self.written.lock().get(name) == Some(&fingerprint) {
            return Ok(false);
        }
        // What the copy holds is unknown if this write fails.
        self.written.lock().remove(name);
        let write = copies.write(cluster, (&self.owner, &self.id, &self.namespace), name, content);
        self.counting_unanswered(write).await.map_err(refusal)?;
        self.written.lock().insert(name.clone(), fingerprint);
        Ok(true)
    }

    async fn add_ephemeral_containers(
        &self,
        pod: &Pod,
        remote: &RemotePod,
        mut wanted: Vec<EphemeralContainer>,
        contents: &Contents,
    ) -> Result<()> {
        let is_refused = |name: &String| self.at_home.borrow().refused.iter().any(|(refused, _)| refused == name);
        wanted
            .retain(|container| !remote.ephemeral_containers.contains(&container.name) && !is_refused(&container.name));
        let (cluster, options) = (&self.shared.cluster, PatchParams::default());
        let api = cluster.pods(&self.namespace);
        for mut container in wanted {
            prepend(&mut container.env, &container.env_from, &self.leading_variables(pod).await?, contents);
            let patch = Patch::Strategic(json!({"spec": {"ephemeralContainers": [container]}}));
            let add = async {
                pod.spec.iter().try_for_each(|spec| support().check_container(spec, &container.name))?;
                let add = api.patch_ephemeral_containers(&self.name, &options, &patch);
                cluster.call("add an ephemeral container", add).await.map_err(|failure| match failure.refusal {
                    Some(400 | 403 | 422) => Error::rejected(Error::from(failure).to_string()),
                    _ => failure.into(),
                })
            };
            match add.await {
                Err(error) if error.kind() == ErrorKind::Rejected => {
                    let cause = Cause::new("CreateContainerConfigError", self.cause(&error).message);
                    self.at_home.send_modify(|at_home| at_home.refused.push((container.name, cause)));
                }
                other => drop(other?),
            }
        }
        Ok(())
    }
}

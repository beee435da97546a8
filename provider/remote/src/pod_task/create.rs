//! Creating the remote pod.

use std::collections::HashSet;
use std::sync::atomic::Ordering;
use std::time::Duration;

use kube::api::PostParams;
use outrigger_contract::k8s::{EnvFromSource, EnvVar, Pod};
use outrigger_contract::{Error, ErrorKind, PodReport, Result};
use tokio::time::sleep;
use tracing::field::Empty;
use tracing::info_span;

use super::PodTask;
use crate::cluster::{Failure, backoff};
use crate::copies::{self, Content, CopyName, Kind};
use crate::names::FINALIZER;
use crate::remote_pod::cut_short;
use crate::translate::{self, IMAGES, Translation};

pub(super) const REFUSED: &str = "RemoteRefused";
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// A pod that is not valid there fails. One that is forbidden waits, since a quota or a right can change.
pub(super) fn refusal(failure: Failure) -> Error {
    let (code, error) = (failure.refusal, Error::from(failure));
    match code {
        Some(400 | 413 | 422) => Error::rejected(error.to_string()).with_reason(REFUSED),
        Some(_) => error.with_reason(REFUSED),
        None => error,
    }
}

pub(super) type Contents = [(CopyName, Result<Option<Content>>)];

/// Puts `leading` before a container's variables. On a kubelet `envFrom` overrides them, so its names are left out.
pub(super) fn prepend(
    env: &mut Option<Vec<EnvVar>>,
    from: &Option<Vec<EnvFromSource>>,
    leading: &[EnvVar],
    all: &Contents,
) {
    let mut defined = HashSet::new();
    for source in from.iter().flatten() {
        let map = source.config_map_ref.as_ref().map(|it| (Kind::ConfigMap, it.name.clone()));
        let name = map.or(source.secret_ref.as_ref().map(|it| (Kind::Secret, it.name.clone())));
        let content = all.iter().find(|(copy, _)| Some(copy) == name.as_ref());
        let keys = content.iter().flat_map(|(_, content)| content.iter().flatten()).flat_map(|it| it.entries.keys());
        defined.extend(keys.map(|key| format!("{}{key}", source.prefix.as_deref().unwrap_or_default())));
    }
    env.get_or_insert_default().splice(..0, leading.iter().filter(|it| !defined.contains(&it.name)).cloned());
}

impl PodTask {
    /// If the pod ends before it has been created, the error is its last report.
    pub(super) async fn create_unless_stopped(&self) -> Result<(), Box<PodReport>> {
        let created = tokio::select! {
            biased;
            stop = self.until_stop_is_due() => {
                let exists = self.was_created_unseen().await;
                if exists { Ok(()) } else { Err(Box::new(cut_short(PodReport::default(), Some(stop), None))) }
            }
            created = self.create() => created,
        };
        created.inspect(|()| self.has_existed.store(true, Ordering::Relaxed))
    }

    async fn create(&self) -> Result<(), Box<PodReport>> {
        let (mut pauses, mut last, mut desired) = (backoff(LONGEST_PAUSE), None, self.desired.subscribe());
        loop {
            let Err(error) = self.try_to_create().await else { return Ok(()) };
            // Admission refuses a second pod of the name, as for its quota, before the name is looked at.
            if self.was_created_unseen().await {
                return Ok(());
            }
            if last.as_ref() != Some(&error) {
                self.warn(&error);
            }
            let mut report = PodReport::default();
            (report.fault, report.finished) = (Some(self.cause(&error)), error.kind() == ErrorKind::Rejected);
            if report.finished {
                return Err(Box::new(report));
            }
            self.reporter.report(report);
            tokio::select! {
                () = sleep(pauses.next().unwrap_or_default()) => {}
                () = self.shared.quota_freed.notified(), if error.reason() == Some(REFUSED) => {}
                _ = desired.changed() => {}
            }
            last = Some(error);
        }
    }

    pub(super) async fn leading_variables(&self, pod: &Pod) -> Result<Vec<EnvVar>> {
        let links = pod.spec.as_ref().is_none_or(|spec| spec.enable_service_links != Some(false));
        let services = self.inputs.services(links).await?;
        Ok(translate::leading_variables(&services, self.desired.borrow().traceparent.as_deref()))
    }

    async fn try_to_create(&self) -> Result<()> {
        let (cluster, pod) = (&self.shared.cluster, self.desired.borrow().manifest.parse());
        translate::admit(&pod, &cluster.settings)?;
        let Translation { mut spec, sources, .. } =
            translate::translate(&self.id.uid, &pod, &self.inputs.node(), &cluster.settings)?;
        // The copies go first: a container would start without an optional one that is late. It cannot start without
        // the pod's own Secret, which so goes beside the pod, unless the pod would then wait there for a refused write.
        let is_beside =
            |name: &CopyName| *name == (Kind::Secret, self.name.clone()) && self.shared.copies.are_accepted();
        let copy = async {
            let contents = copies::fetch(&self.id.uid, &pod, &sources, &*self.inputs);
            let (contents, leading) = tokio::try_join!(contents, self.leading_variables(&pod))?;
            for container in spec.init_containers.iter_mut().flatten().chain(&mut spec.containers) {
                prepend(&mut container.env, &container.env_from, &leading, &contents);
            }
            let (beside, first): (Vec<_>, _) =
                contents.into_iter().partition(|(name, content)| content.is_ok() && is_beside(name));
            self.write_copies(&first).await.map(|_| beside)
        };
        let beside = self.traced(info_span!("remote.copy_inputs", otel.status_description = Empty), copy).await?;

        let mut metadata = self.owner.metadata(self.name.clone(), &self.id);
        metadata.finalizers = Some(vec![FINALIZER.into()]);
        metadata.annotations.get_or_insert_default().insert(IMAGES.into(), translate::images_digest(&spec));
        let (api, options) = (cluster.pods(&self.namespace), PostParams::default());
        let remote = Pod { metadata, spec: Some(spec), status: None };
        let create = async {
            match self.counting_unanswered(cluster.call("create the pod", api.create(&options, &remote))).await {
                // A quota that others update at the same moment gives this status too.
                Err(failure) if failure.refusal == Some(409) => self.exists().await.then_some(()).ok_or(failure.into()),
                created => created.map(drop).map_err(refusal),
            }
        };
        // A copy that fails now is written again, with a warning, once the pod has been seen.
        let both = async { futures::join!(self.write_copies(&beside), create).1 };
        self.traced(info_span!("remote.create", otel.status_description = Empty), both).await
    }
}

//! Resolves a PersistentVolumeClaim to the folder of its volume.

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::{Api, Client};
use outrigger_contract::{Error, Manifest, Result, VolumeSource};

pub(super) async fn volume_source(client: &Client, manifest: &Manifest, name: &str) -> Result<VolumeSource> {
    let pod = manifest.id();
    let claims = Api::<PersistentVolumeClaim>::namespaced(client.clone(), &pod.namespace);
    let what = format!("PersistentVolumeClaim {}/{name}", pod.namespace);
    let claim = super::fetch(&what, || claims.get(name)).await?;
    let is_ours = claim.metadata.owner_references.iter().flatten().any(|owner| owner.uid == pod.uid.as_str());
    if is_ephemeral(manifest, name) && !is_ours {
        return Err(Error::retry(format!("{what} was not created for pod {} (pod is not owner)", pod.name)));
    }
    let is_bound = claim.status.and_then(|status| status.phase).as_deref() == Some("Bound");
    let Some(volume_name) = claim.spec.and_then(|spec| spec.volume_name).filter(|_| is_bound) else {
        return Err(Error::retry(format!("{what} is not bound")));
    };

    let volumes = Api::<PersistentVolume>::all(client.clone());
    let what = format!("PersistentVolume {volume_name}");
    let spec = super::fetch(&what, || volumes.get(&volume_name)).await?.spec.unwrap_or_default();
    if spec.claim_ref.and_then(|reference| reference.uid) != claim.metadata.uid {
        return Err(Error::retry(format!("{what} is bound to another claim than {name}")));
    }
    let local = spec.local.map(|local| VolumeSource::Claim(local.path.into()));
    let host = spec
        .host_path
        .map(|host| VolumeSource::HostPath { path: host.path.into(), kind: host.type_.unwrap_or_default() });
    local.or(host).filter(|_| spec.volume_mode.as_deref() != Some("Block")).ok_or_else(|| {
        Error::rejected(format!("{what} cannot be mounted on this node: only local and hostPath folders can"))
    })
}

/// The claim of a generic ephemeral volume has a name that anyone could have taken first.
fn is_ephemeral(manifest: &Manifest, claim: &str) -> bool {
    let mut volumes = manifest.parse().spec.as_ref().and_then(|spec| spec.volumes.clone()).into_iter().flatten();
    volumes.any(|volume| volume.ephemeral.is_some() && claim == format!("{}-{}", manifest.id().name, volume.name))
}

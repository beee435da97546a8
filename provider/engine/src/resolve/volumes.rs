//! What a pod's volumes hold.

use std::collections::{BTreeMap, HashSet};
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;
use futures::future::{join, join_all};
use outrigger_contract::k8s::{self, DownwardAPIVolumeFile, KeyToPath, Pod, ServiceAccountTokenProjection};
use outrigger_contract::{
    Error, Inputs, Result, TokenRequest, Volume, VolumeFile, VolumeSource, downward_api, quantity,
};

use super::objects::{FetchBudget, Kind, Objects, Reference};
use super::volume_budget::{Cost, exceeded, max_volume_files_bytes};
use super::{init_and_regular_containers, name, resources, spec, text};
use crate::volume_files::check_path;

const DEFAULT_MODE: i32 = 0o644;
const PRIVATE_MODE: i32 = 0o600;
/// A Secret or ConfigMap holds 1 MiB, but `items` can repeat a key any number of times, and the files live in memory.
const MAX_VOLUME_MEBIBYTES: usize = 64;
const VOLUMES_AT_ONCE: usize = 16;

/// Each volume that some container mounts, by name, as it is now. Images are pulled for each start instead.
pub(crate) async fn volumes(pod: &Pod, inputs: &dyn Inputs) -> Vec<(String, Result<Volume>)> {
    let ephemeral = spec(pod).ephemeral_containers.iter().flatten().map(|container| &container.volume_mounts);
    let mounts = init_and_regular_containers(pod).map(|container| &container.volume_mounts).chain(ephemeral);
    let mounted: HashSet<_> = mounts.flatten().flatten().map(|mount| &mount.name).collect();
    let wanted = spec(pod).volumes.iter().flatten().filter(|it| mounted.contains(&it.name) && it.image.is_none());
    let mut wanted: Vec<_> = wanted.enumerate().collect();
    // Tokens count first, so that a ConfigMap that grows too large does not keep them from being renewed.
    wanted.sort_by_key(|(_, volume)| !has_token(volume));
    let (max_bytes, mut total, mut resolved) = (max_volume_files_bytes(pod), Cost::default(), Vec::new());
    let budget = &FetchBudget::of(pod);
    for some in wanted.chunks(VOLUMES_AT_ONCE) {
        let (mut fetches, is_spent) = (Vec::new(), total.check(max_bytes).is_err());
        for (_, volume) in some {
            fetches.push(async move {
                let mut cost = Cost::default();
                // The node would keep whatever it fetched.
                if is_spent && is_files(volume) {
                    return (Err(exceeded(max_bytes)), cost);
                }
                (resolve(pod, volume, inputs, &mut cost, budget).await, cost)
            });
        }
        for ((result, cost), (index, volume)) in join_all(fetches).await.into_iter().zip(some) {
            total.add(cost);
            let result =
                if is_files(volume) { result.and_then(|it| total.check(max_bytes).map(|()| it)) } else { result };
            resolved.push((*index, volume.name.clone(), result));
        }
    }
    resolved.sort_by_key(|(index, ..)| *index);
    resolved.into_iter().map(|(_, name, result)| (name, result)).collect()
}

/// Refuses a pod that mounts what [`volumes`] can never resolve.
pub(crate) fn check_volume_kinds(spec: &k8s::PodSpec) -> Result<()> {
    let containers = spec.init_containers.iter().flatten().chain(&spec.containers);
    let mounted: HashSet<_> = containers.flat_map(|it| it.volume_mounts.iter().flatten()).map(|it| &it.name).collect();
    let is_known = |volume: &k8s::Volume| {
        let mut sources = volume.projected.iter().flat_map(|projected| projected.sources.iter().flatten());
        let is_folder = volume.empty_dir.is_some() || volume.host_path.is_some() || volume.image.is_some();
        let is_claim = volume.persistent_volume_claim.is_some() || volume.ephemeral.is_some();
        (is_files(volume) || is_folder || is_claim)
            && sources.all(|source| source.cluster_trust_bundle.is_none() && source.pod_certificate.is_none())
    };
    match spec.volumes.iter().flatten().find(|volume| mounted.contains(&volume.name) && !is_known(volume)) {
        Some(volume) => Err(Error::rejected(format!(
            "spec.volumes[{}] is of a kind, or has a source, that this node cannot mount",
            volume.name
        ))),
        None => Ok(()),
    }
}

fn is_files(volume: &k8s::Volume) -> bool {
    projection(volume).is_some()
}

fn has_token(volume: &k8s::Volume) -> bool {
    let mut sources = volume.projected.iter().flat_map(|projected| projected.sources.iter().flatten());
    sources.any(|source| source.service_account_token.is_some())
}

/// Whether every mount of the volume is read-only, whatever the mount says.
pub(super) fn is_read_only(volume: &k8s::Volume) -> bool {
    is_files(volume) || is_read_only_claim(volume) || volume.image.is_some()
}

fn is_read_only_claim(volume: &k8s::Volume) -> bool {
    volume.persistent_volume_claim.as_ref().is_some_and(|claim| claim.read_only == Some(true))
}

async fn resolve<'a>(
    pod: &Pod,
    volume: &'a k8s::Volume,
    inputs: &dyn Inputs,
    cost: &mut Cost<'a>,
    budget: &FetchBudget<'a>,
) -> Result<Volume> {
    let source = if let Some((parts, mode)) = projection(volume) {
        let files = files(pod, &parts, mode.unwrap_or(DEFAULT_MODE), inputs, cost, budget).await?;
        files.iter().for_each(|file| cost.add_file(&file.path, file.content.0.len()));
        VolumeSource::Files(files)
    } else if let Some(folder) = &volume.empty_dir {
        let memory = text(&folder.medium) == "Memory";
        let own = folder.size_limit.as_ref().map(|size| quantity::units(&size.0)).transpose()?.filter(|size| *size > 0);
        let limit_bytes = if memory { resources::memory_volume_size(pod, own, &inputs.node()) } else { own };
        VolumeSource::Scratch { memory, limit_bytes }
    } else if let Some(host) = &volume.host_path {
        VolumeSource::HostPath { path: host.path.as_str().into(), kind: text(&host.type_).into() }
    } else if let Some(claim) = &volume.persistent_volume_claim {
        inputs.claim(&claim.claim_name).await?
    } else if volume.ephemeral.is_some() {
        inputs.claim(&format!("{}-{}", name(pod), volume.name)).await?
    } else {
        return Err(Error::rejected(format!("volume {} is of a kind that this node cannot mount", volume.name)));
    };
    let is_host_path = matches!(source, VolumeSource::HostPath { .. });
    let mut resolved = Volume::new(volume.name.as_str(), source);
    resolved.group = fs_group(pod).filter(|_| !is_host_path && !is_read_only_claim(volume));
    resolved.sticky = volume.secret.is_some() || volume.projected.is_some() || volume.downward_api.is_some();
    Ok(resolved)
}

/// A source of files. Every kind of volume that holds files is a projection of one or more.
enum Part<'a> {
    Object(Reference<'a>, &'a [KeyToPath]),
    Downward(&'a [DownwardAPIVolumeFile]),
    Token(&'a ServiceAccountTokenProjection),
}

impl<'a> Part<'a> {
    fn object(kind: Kind, name: &'a str, optional: Option<bool>, items: &'a Option<Vec<KeyToPath>>) -> Self {
        Self::Object(kind.named(name, optional), items.as_deref().unwrap_or_default())
    }

    fn downward(items: &'a Option<Vec<DownwardAPIVolumeFile>>) -> Self {
        Self::Downward(items.as_deref().unwrap_or_default())
    }
}

/// The parts and the default mode of a volume that holds files.
fn projection(volume: &k8s::Volume) -> Option<(Vec<Part<'_>>, Option<i32>)> {
    if let Some(map) = &volume.config_map {
        return Some((vec![Part::object(Kind::ConfigMap, &map.name, map.optional, &map.items)], map.default_mode));
    }
    if let Some(secret) = &volume.secret {
        let part = Part::object(Kind::Secret, text(&secret.secret_name), secret.optional, &secret.items);
        return Some((vec![part], secret.default_mode));
    }
    if let Some(downward) = &volume.downward_api {
        return Some((vec![Part::downward(&downward.items)], downward.default_mode));
    }
    let projected = volume.projected.as_ref()?;
    let mut parts = Vec::new();
    for source in projected.sources.iter().flatten() {
        parts.extend(source.config_map.iter().map(|m| Part::object(Kind::ConfigMap, &m.name, m.optional, &m.items)));
        parts.extend(source.secret.iter().map(|s| Part::object(Kind::Secret, &s.name, s.optional, &s.items)));
        parts.extend(source.downward_api.iter().map(|downward| Part::downward(&downward.items)));
        parts.extend(source.service_account_token.iter().map(Part::Token));
    }
    Some((parts, projected.default_mode))
}

async fn files<'a>(
    pod: &Pod,
    parts: &[Part<'a>],
    default_mode: i32,
    inputs: &dyn Inputs,
    cost: &mut Cost<'a>,
    budget: &FetchBudget<'a>,
) -> Result<Vec<VolumeFile>> {
    let (mut references, mut tokens) = (Vec::new(), Vec::new());
    for part in parts {
        match part {
            Part::Object(reference, _) => references.push(*reference),
            Part::Token(token) => tokens.push(async move {
                let mut request = TokenRequest::default();
                request.audience = token.audience.clone().filter(|audience| !audience.is_empty());
                request.expiration_seconds = token.expiration_seconds;
                inputs.token(&request).await
            }),
            Part::Downward(_) => {}
        }
    }
    let (objects, tokens) = join(Objects::fetch(references, inputs, budget), join_all(tokens)).await;
    objects.add_to(cost);
    let mut tokens = tokens.into_iter();
    let mut files = Files { default_mode, by_path: BTreeMap::new(), bytes: 0 };
    for part in parts {
        match part {
            Part::Object(reference, items) => files.add_object(&objects, *reference, items)?,
            Part::Downward(items) => {
                for item in *items {
                    let value = match (&item.field_ref, &item.resource_field_ref) {
                        (Some(field), _) => downward_api::metadata(pod, &field.field_path)?,
                        (_, Some(field)) => resources::field(pod, None, field, &inputs.node())?,
                        _ => String::new(),
                    };
                    files.add(&item.path, item.mode, None, value.into())?;
                }
            }
            Part::Token(token) => {
                // As on a kubelet, the token is private if the pod's user or `fsGroup` is known.
                let owner = common_user(pod);
                let mode = owner.or(fs_group(pod)).map(|_| PRIVATE_MODE);
                files.add(&token.path, mode, owner, tokens.next().transpose()?.unwrap_or_default().0)?;
            }
        }
    }
    Ok(files.by_path.into_values().collect())
}

/// A volume's files so far. Of two at one path, the later wins.
struct Files {
    default_mode: i32,
    by_path: BTreeMap<PathBuf, VolumeFile>,
    bytes: usize,
}

impl Files {
    fn add(&mut self, path: &str, mode: Option<i32>, owner: Option<u32>, content: Bytes) -> Result<()> {
        check_path(Path::new(path)).map_err(Error::retry)?;
        self.bytes += path.len() + content.len();
        if self.bytes > MAX_VOLUME_MEBIBYTES << 20 {
            return Err(Error::retry(format!("the volume's files come to more than {MAX_VOLUME_MEBIBYTES} MiB")));
        }
        let path: PathBuf = Path::new(path).components().filter(|part| *part != Component::CurDir).collect();
        let mut file = VolumeFile::new(&path, mode.unwrap_or(self.default_mode).cast_unsigned() & 0o777, content);
        file.owner = owner;
        self.by_path.insert(path, file);
        Ok(())
    }

    fn add_object<'a>(&mut self, objects: &Objects<'a>, reference: Reference<'a>, items: &[KeyToPath]) -> Result<()> {
        let Some(data) = objects.get(reference)? else { return Ok(()) };
        if items.is_empty() {
            let mut all = data.entries.iter().chain(&data.binary);
            return all.try_for_each(|(key, content)| self.add(key, None, None, content.0.clone()));
        }
        for KeyToPath { key, mode, path } in items {
            match (data.entries.get(key).or_else(|| data.binary.get(key)), reference.kind) {
                (Some(content), _) => self.add(path, *mode, None, content.0.clone())?,
                _ if reference.optional => {}
                (_, Kind::Secret) => return Err(Error::retry(format!("references non-existent secret key: {key}"))),
                _ => return Err(Error::retry(format!("configmap references non-existent config key: {key}"))),
            }
        }
        Ok(())
    }
}

fn fs_group(pod: &Pod) -> Option<u32> {
    spec(pod).security_context.as_ref()?.fs_group?.try_into().ok()
}

/// The user that every container is told to run as, if there is one.
fn common_user(pod: &Pod) -> Option<u32> {
    let shared = spec(pod).security_context.as_ref().and_then(|context| context.run_as_user);
    let own = |container: &k8s::Container| container.security_context.as_ref().and_then(|own| own.run_as_user);
    let mut users = init_and_regular_containers(pod).map(|container| own(container).or(shared));
    let first = users.next()??;
    users.all(|user| user == Some(first)).then_some(first)?.try_into().ok()
}

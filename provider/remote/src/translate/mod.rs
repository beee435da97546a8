//! Turns a pod's spec into that of its remote pod, and lists what must be copied for it.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashSet};

use outrigger_contract::k8s::{
    Container, DownwardAPIProjection, DownwardAPIVolumeFile, EnvVar, EphemeralContainer, KeyToPath, Pod, PodSpec,
    ProjectedVolumeSource, SecretProjection, Volume, VolumeProjection,
};
use outrigger_contract::{Error, NodeFacts, PodUid, Result, ServiceAddress, TokenRequest, downward_api};

use crate::copies::Kind;
use crate::{Settings, names};

/// An annotation with a digest of the images at home. A webhook may change those in the remote pod's spec.
pub(crate) const IMAGES: &str = "outrigger/images";
/// Every pod mounts one key of it, which goes into the pod's own Secret to save two requests.
pub(crate) const ROOT_CA: &str = "kube-root-ca.crt";
const MAX_HOSTNAME: usize = 63;
/// A kubelet sets these for its own cluster's API server, unless the pod does.
const API_SERVER_LINKS: &str = "SERVICE_HOST SERVICE_PORT SERVICE_PORT_HTTPS PORT PORT_443_TCP PORT_443_TCP_ADDR \
    PORT_443_TCP_PORT PORT_443_TCP_PROTO";

/// What a pod uses of a ConfigMap or Secret.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Use {
    pub(crate) is_whole: bool,
    pub(crate) keys: BTreeSet<String>,
    pub(crate) is_for_pulls: bool,
}

/// A value in the pod's own Secret.
#[derive(Debug, PartialEq)]
pub(crate) enum OwnValue {
    Token(TokenRequest),
    Field(String),
    RootCa(String),
}

/// What the remote pod needs beside it.
#[derive(Debug, Default)]
pub(crate) struct Sources {
    /// By their names at home.
    pub(crate) objects: BTreeMap<(Kind, String), Use>,
    /// By key.
    pub(crate) own: BTreeMap<String, OwnValue>,
}

pub(crate) struct Translation {
    /// Without ephemeral containers, which no new pod may have, and without service links.
    pub(crate) spec: PodSpec,
    pub(crate) ephemeral_containers: Vec<EphemeralContainer>,
    pub(crate) sources: Sources,
}

struct Translator<'a> {
    uid: &'a PodUid,
    pod: &'a Pod,
    node: &'a NodeFacts,
    sources: Sources,
}

fn unsupported(message: String) -> Error {
    Error::rejected(message).with_reason("Unsupported")
}

pub(crate) fn containers(spec: &PodSpec) -> impl Iterator<Item = &Container> {
    spec.init_containers.iter().flatten().chain(&spec.containers)
}

pub(crate) fn images_digest(spec: &PodSpec) -> String {
    names::digest(&containers(spec).filter_map(|it| it.image.as_deref()).collect::<Vec<_>>().join("\n"))
}

/// Refuses a pod that asks for what the settings do not give.
pub(crate) fn admit(pod: &Pod, settings: &Settings) -> Result<()> {
    let (Some(spec), Some(namespace)) = (&pod.spec, &pod.metadata.namespace) else { return Ok(()) };
    let remedy = "in the node's provider settings";
    for volume in spec.volumes.iter().flatten() {
        let field = format!("spec.volumes[{}]", volume.name);
        if volume.ephemeral.is_some() {
            return Err(unsupported(format!("{field}.ephemeral is not supported by this node's backend")));
        }
        let claim = volume.persistent_volume_claim.as_ref().map(|it| format!("{namespace}/{}", it.claim_name));
        if let Some(claim) = claim.filter(|claim| !settings.claims.contains_key(claim)) {
            return Err(unsupported(format!("{field}.persistentVolumeClaim: add {claim} to claims {remedy}")));
        }
    }
    match spec.runtime_class_name.as_ref().zip(settings.runtime_class_name.as_ref()) {
        Some((own, given)) if own != given => {
            Err(unsupported(format!("spec.runtimeClassName must be {given}, as it is {remedy}, or be left out")))
        }
        _ => Ok(()),
    }
}

pub(crate) fn translate(uid: &PodUid, pod: &Pod, node: &NodeFacts, settings: &Settings) -> Result<Translation> {
    let mut spec = pod.spec.clone().unwrap_or_default();
    let mut translator = Translator { uid, pod, node, sources: Sources::default() };
    let mut ephemeral_containers = spec.ephemeral_containers.take().unwrap_or_default();
    let mut mounted = HashSet::new();
    let regular = spec.init_containers.iter_mut().flatten().chain(&mut spec.containers);
    let regular = regular.map(|it| (&mut it.env, &mut it.env_from, &it.volume_mounts));
    let ephemeral = ephemeral_containers.iter_mut().map(|it| (&mut it.env, &mut it.env_from, &it.volume_mounts));
    for (env, env_from, mounts) in regular.chain(ephemeral) {
        mounted.extend(mounts.iter().flatten().map(|mount| mount.name.clone()));
        env.iter_mut().flatten().try_for_each(|variable| translator.variable(variable))?;
        for source in env_from.iter_mut().flatten() {
            source.config_map_ref.iter_mut().for_each(|it| translator.object(Kind::ConfigMap, &mut it.name, &None));
            source.secret_ref.iter_mut().for_each(|it| translator.object(Kind::Secret, &mut it.name, &None));
        }
    }
    for volume in spec.volumes.iter_mut().flatten() {
        if mounted.contains(&volume.name) {
            translator.volume(volume);
        } else {
            // An ephemeral container may mount it later. Nothing is copied until then.
            Translator { uid, pod, node, sources: Sources::default() }.volume(volume);
        }
        if let Some(claim) = &mut volume.persistent_volume_claim {
            let key = format!("{}/{}", pod.metadata.namespace.as_deref().unwrap_or_default(), claim.claim_name);
            claim.claim_name = settings.claims.get(&key).cloned().unwrap_or_default();
        }
    }
    for secret in spec.image_pull_secrets.iter_mut().flatten().filter(|secret| !secret.name.is_empty()) {
        translator.use_of(Kind::Secret, &mut secret.name).is_for_pulls = true;
    }

    let hostname = spec.hostname.filter(|name| !name.is_empty()).or(pod.metadata.name.clone()).unwrap_or_default();
    let hostname = hostname.get(..MAX_HOSTNAME).unwrap_or(&hostname).replace('.', "-");
    let spec = PodSpec {
        hostname: Some(hostname.trim_end_matches('-').into()),
        automount_service_account_token: Some(false),
        enable_service_links: Some(false),
        node_selector: Some(settings.node_selector.clone()),
        tolerations: Some(settings.tolerations.iter().cloned().map(Into::into).collect()),
        priority_class_name: settings.priority_class_name.clone(),
        runtime_class_name: settings.runtime_class_name.clone().or(spec.runtime_class_name),
        service_account_name: settings.service_account_name.clone(),
        // These name things of home, or are home's to act on.
        affinity: None,
        node_name: None,
        overhead: None,
        preemption_policy: None,
        priority: None,
        readiness_gates: None,
        scheduler_name: None,
        scheduling_gates: None,
        service_account: None,
        topology_spread_constraints: None,
        ..spec
    };
    Ok(Translation { spec, ephemeral_containers, sources: translator.sources })
}

/// A variable whose value no kubelet expands.
fn literal(name: String, value: &str) -> EnvVar {
    EnvVar { name, value: Some(value.replace('$', "$$")), value_from: None }
}

/// The variables that come before a container's own: the trace's, and the links of home's Services.
pub(crate) fn leading_variables(services: &[ServiceAddress], traceparent: Option<&str>) -> Vec<EnvVar> {
    let blank = API_SERVER_LINKS.split_whitespace().map(|name| (format!("KUBERNETES_{name}"), String::new()));
    let trace = traceparent.map(|value| ("TRACEPARENT".into(), value.into()));
    let all: BTreeMap<_, _> = blank.chain(trace).chain(services.iter().flat_map(ServiceAddress::links)).collect();
    all.into_iter().map(|(name, value)| literal(name, &value)).collect()
}

impl Translator<'_> {
    /// Replaces `name` with that of the copy.
    fn use_of(&mut self, kind: Kind, name: &mut String) -> &mut Use {
        let copy = names::copy(self.uid, name);
        self.sources.objects.entry((kind, std::mem::replace(name, copy))).or_default()
    }

    fn object(&mut self, kind: Kind, name: &mut String, items: &Option<Vec<KeyToPath>>) {
        let (used, items) = (self.use_of(kind, name), items.as_deref().unwrap_or_default());
        used.is_whole |= items.is_empty();
        used.keys.extend(items.iter().map(|item| item.key.clone()));
    }

    fn variable(&mut self, variable: &mut EnvVar) -> Result<()> {
        let Some(source) = &mut variable.value_from else { return Ok(()) };
        if let Some(map) = &mut source.config_map_key_ref {
            self.use_of(Kind::ConfigMap, &mut map.name).keys.insert(map.key.clone());
        }
        if let Some(secret) = &mut source.secret_key_ref {
            self.use_of(Kind::Secret, &mut secret.name).keys.insert(secret.key.clone());
        }
        if let Some(field) = source.field_ref.as_ref().filter(|it| !it.field_path.starts_with("status.podIP")) {
            let value = downward_api::variable(self.pod, &field.field_path, self.node, &[])?;
            *variable = literal(std::mem::take(&mut variable.name), &value);
        }
        Ok(())
    }

    fn volume(&mut self, volume: &mut Volume) {
        volume.config_map.iter_mut().for_each(|map| self.object(Kind::ConfigMap, &mut map.name, &map.items));
        if let Some(secret) = &mut volume.secret {
            self.object(Kind::Secret, secret.secret_name.get_or_insert_default(), &secret.items);
        }
        if let Some(projected) = &mut volume.projected {
            let sources = projected.sources.take().into_iter().flatten();
            projected.sources = Some(sources.flat_map(|source| self.projection(source)).collect());
        }
        if let Some(fields) = volume.downward_api.take() {
            let sources = Some(self.fields(fields.items));
            volume.projected = Some(ProjectedVolumeSource { default_mode: fields.default_mode, sources });
        }
    }

    fn projection(&mut self, mut source: VolumeProjection) -> Vec<VolumeProjection> {
        if let Some(token) = source.service_account_token {
            let mut request = TokenRequest::default();
            request.audience = token.audience.filter(|audience| !audience.is_empty());
            request.expiration_seconds = token.expiration_seconds;
            return vec![self.own_file(OwnValue::Token(request), token.path, None)];
        }
        if let Some(fields) = source.downward_api {
            return self.fields(fields.items);
        }
        let has_items = |items: &Option<Vec<KeyToPath>>| items.as_ref().is_some_and(|items| !items.is_empty());
        if let Some(map) =
            source.config_map.take_if(|map| map.name == ROOT_CA && has_items(&map.items) && map.optional != Some(true))
        {
            let items = map.items.into_iter().flatten();
            return items.map(|item| self.own_file(OwnValue::RootCa(item.key), item.path, item.mode)).collect();
        }
        source.config_map.iter_mut().for_each(|map| self.object(Kind::ConfigMap, &mut map.name, &map.items));
        source.secret.iter_mut().for_each(|secret| self.object(Kind::Secret, &mut secret.name, &secret.items));
        vec![source]
    }

    /// The pod's metadata is that of home. Its resources are the remote pod's.
    fn fields(&mut self, items: Option<Vec<DownwardAPIVolumeFile>>) -> Vec<VolumeProjection> {
        let source = |item: DownwardAPIVolumeFile| match item.field_ref {
            Some(field) => self.own_file(OwnValue::Field(field.field_path), item.path, item.mode),
            None => {
                let downward_api = Some(DownwardAPIProjection { items: Some(vec![item]) });
                VolumeProjection { downward_api, ..VolumeProjection::default() }
            }
        };
        items.into_iter().flatten().map(source).collect()
    }

    fn own_file(&mut self, value: OwnValue, path: String, mode: Option<i32>) -> VolumeProjection {
        let key = match &value {
            OwnValue::Token(request) => {
                let audience = names::digest(request.audience.as_deref().unwrap_or_default());
                format!("token-{audience}-{}", request.expiration_seconds.unwrap_or_default())
            }
            OwnValue::Field(path) => format!("field-{}", names::digest(path)),
            OwnValue::RootCa(key) => format!("root-{key}"),
        };
        self.sources.own.insert(key.clone(), value);
        let (name, items) = (names::pod(self.uid), Some(vec![KeyToPath { key, mode, path }]));
        VolumeProjection { secret: Some(SecretProjection { name, items, optional: None }), ..Default::default() }
    }
}

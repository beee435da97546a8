//! The variables that a kubelet gives a container: service links, then `envFrom`, then `env`.

use std::collections::BTreeMap;
use std::net::IpAddr;

use bytes::Bytes;
use futures::future::join;
use outrigger_contract::k8s::{Container, EnvFromSource, EnvVar, EnvVarSource, Pod};
use outrigger_contract::{Error, Inputs, NodeFacts, Result, Sandbox, Sensitive, ServiceAddress, downward_api};

use super::env_file::EnvFiles;
use super::expand::{SizeBudget, expand};
use super::objects::{FetchBudget, Kind, Objects, Reference};
use super::{namespace, resources, spec, text};

pub(super) type Variables = BTreeMap<String, String>;

pub(super) async fn variables(
    pod: &Pod,
    container: &Container,
    pod_ips: &[IpAddr],
    inputs: &dyn Inputs,
    sandbox: Option<&dyn Sandbox>,
    budget: &mut SizeBudget,
) -> Result<Variables> {
    let sources = container.env_from.as_deref().unwrap_or_default();
    let entries = container.env.as_deref().unwrap_or_default();
    let keyed = entries.iter().filter_map(source_of).filter_map(key_reference).map(|(reference, _)| reference);
    let references = sources.iter().filter_map(whole_reference).chain(keyed).collect();
    let links = spec(pod).enable_service_links != Some(false);
    let fetch_budget = FetchBudget::of(pod);
    let (services, objects) = join(inputs.services(links), Objects::fetch(references, inputs, &fetch_budget)).await;

    let mut variables: Variables = services?.iter().flat_map(ServiceAddress::links).collect();
    for source in sources {
        let Some(reference) = whole_reference(source) else { continue };
        for (key, content) in objects.get(reference)?.iter().flat_map(|data| &data.entries) {
            let name = format!("{}{key}", text(&source.prefix));
            budget.spend(name.len() + content.0.len())?;
            variables.insert(name, as_text(reference, key, content)?);
        }
    }
    let scope = Scope { pod, container, pod_ips, node: &inputs.node(), objects };
    let mut files = EnvFiles::new(sandbox);
    for entry in entries {
        let value = match source_of(entry) {
            None => expand(text(&entry.value), budget, |name| variables.get(name).map(String::as_str))?,
            Some(source) => {
                let value = match &source.file_key_ref {
                    Some(selector) => files.value(selector).await?,
                    None => scope.fetch(&entry.name, source)?,
                };
                let Some(value) = value else { continue };
                budget.spend(value.len())?;
                value
            }
        };
        variables.insert(entry.name.clone(), value);
    }
    Ok(variables)
}

/// All that `valueFrom` can refer to.
struct Scope<'a> {
    pod: &'a Pod,
    container: &'a Container,
    pod_ips: &'a [IpAddr],
    node: &'a NodeFacts,
    objects: Objects<'a>,
}

impl<'a> Scope<'a> {
    fn fetch(&self, variable: &str, source: &'a EnvVarSource) -> Result<Option<String>> {
        if let Some(field) = &source.field_ref {
            return downward_api::variable(self.pod, &field.field_path, self.node, self.pod_ips).map(Some);
        }
        if let Some(field) = &source.resource_field_ref {
            return resources::field(self.pod, Some(self.container), field, self.node).map(Some);
        }
        let Some((reference, key)) = key_reference(source) else {
            return Err(Error::retry(format!(
                "variable {variable} has a valueFrom that this node does not support: use fieldRef, resourceFieldRef, \
                 configMapKeyRef, secretKeyRef or fileKeyRef"
            )));
        };
        match self.objects.get(reference)?.and_then(|data| data.entries.get(key)) {
            Some(content) => as_text(reference, key, content).map(Some),
            None if reference.optional => Ok(None),
            None => {
                let (kind, namespace, name) = (reference.kind, namespace(self.pod), reference.name);
                Err(Error::retry(format!("couldn't find key {key} in {kind:?} {namespace}/{name}")))
            }
        }
    }
}

/// A file that an init container has written may hold secrets too.
pub(super) fn uses_secrets(container: &Container) -> bool {
    let may_be_secret = |source: &EnvVarSource| source.secret_key_ref.is_some() || source.file_key_ref.is_some();
    container.env_from.iter().flatten().any(|source| source.secret_ref.is_some())
        || container.env.iter().flatten().filter_map(source_of).any(may_be_secret)
}

fn source_of(entry: &EnvVar) -> Option<&EnvVarSource> {
    entry.value_from.as_ref().filter(|_| text(&entry.value).is_empty())
}

fn whole_reference(source: &EnvFromSource) -> Option<Reference<'_>> {
    let config_map = source.config_map_ref.as_ref().map(|map| Kind::ConfigMap.named(&map.name, map.optional));
    config_map.or(source.secret_ref.as_ref().map(|secret| Kind::Secret.named(&secret.name, secret.optional)))
}

fn key_reference(source: &EnvVarSource) -> Option<(Reference<'_>, &str)> {
    match (&source.config_map_key_ref, &source.secret_key_ref) {
        (Some(map), _) => Some((Kind::ConfigMap.named(&map.name, map.optional), &map.key)),
        (_, Some(secret)) => Some((Kind::Secret.named(&secret.name, secret.optional), &secret.key)),
        _ => None,
    }
}

fn as_text(Reference { kind, name, .. }: Reference, key: &str, content: &Sensitive<Bytes>) -> Result<String> {
    str::from_utf8(&content.0).map(String::from).map_err(|error| {
        Error::retry(format!(
            "key {key} of {kind:?} {name} is not UTF-8, so it cannot be a variable: mount it as a file"
        ))
        .with_reason("CreateContainerError")
        .with_source(error)
    })
}

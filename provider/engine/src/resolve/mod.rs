//! Turns a pod's references to the cluster into plain values, by the kubelet's rules and with its error texts.

mod container;
mod dns;
mod env;
mod env_file;
mod expand;
mod hosts;
mod objects;
mod resources;
#[cfg(test)]
mod tests;
mod volume_budget;
mod volumes;

use std::sync::LazyLock;

use futures::future::join_all;
use outrigger_contract::k8s::{Container, Pod, PodSpec};
use outrigger_contract::{Event, ImageRequest, Inputs, PodUid, Reporter};

pub(crate) use self::container::container;
pub(crate) use self::dns::resolv_conf;
pub(crate) use self::expand::probe_command;
pub(crate) use self::hosts::hostname;
pub(crate) use self::volumes::{check_volume_kinds, volumes};

/// The container `name`, be it a regular, an init or an ephemeral one.
pub(crate) fn find_container(pod: &Pod, name: &str) -> Option<Container> {
    init_and_regular_containers(pod).find(|container| container.name == name).cloned().or_else(|| {
        let ephemeral = spec(pod).ephemeral_containers.iter().flatten().find(|container| container.name == name)?;
        // Kubernetes keeps the fields of the two types the same.
        serde_json::to_value(ephemeral).and_then(serde_json::from_value).ok()
    })
}

/// The same, with the pod's own limits where it has none.
pub(crate) fn with_pod_limits(pod: &Pod, name: &str) -> Option<Container> {
    let mut container = find_container(pod, name)?;
    resources::inherit_limits(pod, &mut container);
    Some(container)
}

/// The request for `image`. A pull secret that cannot be read is left out, as the image may not need it.
pub async fn image_request(
    uid: &PodUid,
    pod: &Pod,
    image: &str,
    inputs: &dyn Inputs,
    reporter: &dyn Reporter,
) -> ImageRequest {
    let named = spec(pod).image_pull_secrets.iter().flatten().filter(|secret| !secret.name.is_empty());
    let mut request = ImageRequest::new(uid.clone(), image);
    let names: Vec<_> = named.map(|secret| secret.name.as_str()).collect();
    let fetched = join_all(names.iter().map(|name| inputs.secret(name))).await;
    let unread = names.iter().zip(&fetched).filter(|(_, secret)| !matches!(secret, Ok(Some(_))));
    let unread = unread.map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
    if !unread.is_empty() {
        let message = format!(
            "Unable to retrieve some image pull secrets ({unread}); attempting to pull the image may not succeed."
        );
        reporter.event(Event::warning("FailedToRetrieveImagePullSecret", message));
    }
    for secret in fetched.into_iter().flatten().flatten() {
        let content = secret.entries.get(".dockerconfigjson").or_else(|| secret.entries.get(".dockercfg"));
        request.credentials.extend(content.cloned());
    }
    request
}

/// Fetches everything from `inputs` that an engine would fetch for the pod, and discards it.
///
/// For a backend whose engine runs where the cluster cannot be reached. It records the values and sends them there.
pub async fn ask_for_inputs(pod: &Pod, inputs: &dyn Inputs) {
    let ephemeral = spec(pod).ephemeral_containers.iter().flatten().filter_map(|one| find_container(pod, &one.name));
    let variables = init_and_regular_containers(pod).cloned().chain(ephemeral).map(|container| async move {
        drop(env::variables(pod, &container, &[], inputs, None, &mut expand::SizeBudget::new()).await);
    });
    let variables: Vec<_> = variables.collect();
    let pull_secrets = spec(pod).image_pull_secrets.iter().flatten().filter(|secret| !secret.name.is_empty());
    let pull_secrets: Vec<_> = pull_secrets.map(|secret| inputs.secret(&secret.name)).collect();
    futures::future::join3(volumes(pod, inputs), join_all(variables), join_all(pull_secrets)).await;
}

fn spec(pod: &Pod) -> &PodSpec {
    static EMPTY: LazyLock<PodSpec> = LazyLock::new(PodSpec::default);
    pod.spec.as_ref().unwrap_or_else(|| &EMPTY)
}

fn name(pod: &Pod) -> &str {
    text(&pod.metadata.name)
}

fn namespace(pod: &Pod) -> &str {
    text(&pod.metadata.namespace)
}

/// To Kubernetes, an empty string and a missing one are the same.
fn text(field: &Option<String>) -> &str {
    field.as_deref().unwrap_or_default()
}

fn on_host_network(pod: &Pod) -> bool {
    spec(pod).host_network == Some(true)
}

/// The init containers, then the regular ones.
fn init_and_regular_containers(pod: &Pod) -> impl Iterator<Item = &Container> {
    spec(pod).init_containers.iter().flatten().chain(&spec(pod).containers)
}

//! The labels and the taint by which others know a virtual node.

use std::collections::BTreeMap;

use anyhow::ensure;
use k8s_openapi::api::core::v1::{Node, Taint};
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};

use super::NodeOptions;
use crate::client;

const EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];

pub(crate) type Labels = BTreeMap<String, String>;

/// The taint, unless it is disabled. Variables win over `--taint`, as they do for the Go virtual-kubelet.
pub(crate) fn taint(options: &NodeOptions, backend: &str) -> anyhow::Result<Option<Taint>> {
    let wanted = || taint_of(&options.taint, backend, |name| std::env::var(name).ok());
    (!options.disable_taint).then(wanted).transpose()
}

fn taint_of(key: &str, backend: &str, variable: impl Fn(&str) -> Option<String>) -> anyhow::Result<Taint> {
    let filled = |name| variable(name).filter(|value| !value.is_empty());
    let effect = filled("VKUBELET_TAINT_EFFECT").unwrap_or_else(|| EFFECTS[0].into());
    ensure!(EFFECTS.contains(&&*effect), "VKUBELET_TAINT_EFFECT is {effect:?}: use one of {}", EFFECTS.join(", "));
    Ok(Taint {
        key: filled("VKUBELET_TAINT_KEY").or_else(|| filled("VK_TAINT_KEY")).unwrap_or_else(|| key.into()),
        // A taint may have no value, so this one variable means something when it is empty.
        value: Some(variable("VKUBELET_TAINT_VALUE").unwrap_or_else(|| backend.into())),
        effect,
        time_added: None,
    })
}

/// The labels that follow from the flags, with those that a node's own identity may not set if this one may.
pub(super) async fn labels(client: &Client, options: &NodeOptions, backend: &str) -> kube::Result<Labels> {
    let pair = |key: &str, value: &str| (key.to_owned(), value.to_owned());
    let mut labels = Labels::from([pair("kubernetes.io/os", options.os.name())]);
    let mut restricted = Labels::from([pair("kubernetes.io/role", "agent")]);
    if backend == "mock" {
        labels.extend([pair("node.kubernetes.io/exclude-from-external-load-balancers", "true")]);
        restricted.extend([pair("alpha.service-controller.kubernetes.io/exclude-balancer", "true")]);
    }
    match rehearse(client, &options.nodename, restricted.clone(), None).await {
        Ok(()) => labels.extend(restricted),
        Err(error) if client::is_outage(&error) => return Err(error),
        Err(error) => tracing::debug!("the node leaves some labels out: {}", client::explain(&error)),
    }
    labels.extend(options.node_labels.iter().cloned());
    Ok(labels)
}

/// Asks whether such a Node could be created, and writes nothing. Admission decides that, so no access review can tell.
pub(crate) async fn rehearse(client: &Client, name: &str, labels: Labels, taint: Option<Taint>) -> kube::Result<()> {
    let metadata = ObjectMeta { name: Some(name.into()), labels: Some(labels), ..ObjectMeta::default() };
    let mut node = Node { metadata, ..Node::default() };
    node.spec.get_or_insert_default().taints = taint.map(|taint| vec![taint]);
    match Api::all(client.clone()).create(&PostParams { dry_run: true, field_manager: None }, &node).await {
        // Admission has had its say before the name is found to be taken.
        Err(error) if client::code(&error) == Some(409) => Ok(()),
        outcome => outcome.map(drop),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn taint_with(variables: &[(&str, &str)]) -> anyhow::Result<String> {
        let variable = |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string());
        let taint = taint_of("flag", "mock", variable)?;
        Ok(format!("{}={}:{}", taint.key, taint.value.unwrap(), taint.effect))
    }

    #[test]
    fn variables_shape_the_taint() {
        let cases: [(&[_], _); 5] = [
            (&[], "flag=mock:NoSchedule"),
            (&[("VK_TAINT_KEY", "old")], "old=mock:NoSchedule"),
            (&[("VK_TAINT_KEY", "old"), ("VKUBELET_TAINT_KEY", "new")], "new=mock:NoSchedule"),
            (&[("VKUBELET_TAINT_VALUE", "v"), ("VKUBELET_TAINT_EFFECT", "NoExecute")], "flag=v:NoExecute"),
            (
                &[("VKUBELET_TAINT_KEY", ""), ("VKUBELET_TAINT_VALUE", ""), ("VKUBELET_TAINT_EFFECT", "")],
                "flag=:NoSchedule",
            ),
        ];
        for (variables, expected) in cases {
            assert_eq!(taint_with(variables).unwrap(), expected);
        }
        assert!(taint_with(&[("VKUBELET_TAINT_EFFECT", "Never")]).unwrap_err().to_string().contains("NoExecute"));
    }
}

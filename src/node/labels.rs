//! The labels that say what kind of node this is.

use std::collections::BTreeMap;

use kube::Client;

use super::dry_run_create;
use crate::client;

pub(crate) type Labels = BTreeMap<String, String>;

/// The node's standard labels. NodeRestriction forbids some to a `system:node:` identity, which then goes without them.
pub(crate) async fn standard(client: &Client, node: &str, os: &str, is_simulated: bool) -> kube::Result<Labels> {
    let pair = |key: &str, value: &str| (key.to_owned(), value.to_owned());
    let mut labels = Labels::from([pair("kubernetes.io/os", os)]);
    let mut restricted = Labels::from([pair("kubernetes.io/role", "agent")]);
    if is_simulated {
        labels.extend([pair("node.kubernetes.io/exclude-from-external-load-balancers", "true")]);
        restricted.extend([pair("alpha.service-controller.kubernetes.io/exclude-balancer", "true")]);
    }
    match dry_run_create(client, node, restricted.clone(), None).await {
        Ok(()) => labels.extend(restricted),
        Err(error) if client::is_outage(&error) => return Err(error),
        Err(error) => tracing::debug!("the node leaves some labels out: {}", client::explain(&error)),
    }
    Ok(labels)
}

//! `outrigger status`: a node's pods as its backend has them. It needs neither the node's process nor the API server.

use std::process::ExitCode;

use anyhow::Result;
use outrigger_contract::{ContainerReport, ContainerState, PodRef};
use outrigger_fs::blocking;

use crate::cli::stored_node::StoredNode;
use crate::cli::table;
use crate::node::RootDir;

pub(crate) async fn run(node: StoredNode) -> Result<ExitCode> {
    let (setup, root) = (&node.setup, node.setup.root_dir.clone());
    let process =
        if blocking(move || anyhow::Ok(RootDir::is_in_use(&root))).await? { "running" } else { "not running" };
    let (name, backend) = (&setup.node_name, node.backend.name());
    println!("Node {name} is {process}, with the backend {backend} and the root folder {}.", setup.root_dir.display());
    print_pods(node.backend.list_pods(setup, node.identity.as_ref()).await?);
    Ok(ExitCode::SUCCESS)
}

pub(super) fn print_pods(mut pods: Vec<(PodRef, Vec<ContainerReport>)>) {
    if pods.is_empty() {
        return println!("It has no pods.");
    }
    pods.sort_by_key(|(pod, _)| (pod.namespace.clone(), pod.name.clone()));
    let rows = pods.iter().map(|(pod, containers)| {
        let running = containers.iter().filter(|it| matches!(it.state, ContainerState::Running { .. })).count();
        let restarts: u64 = containers.iter().map(|container| u64::from(container.attempt)).sum();
        let [namespace, name, uid] = [&*pod.namespace, &*pod.name, pod.uid.as_str()].map(String::from);
        [namespace, name, summary(containers).into(), running.to_string(), restarts.to_string(), uid]
    });
    table::print(["NAMESPACE", "NAME", "STATUS", "RUNNING", "RESTARTS", "UID"], rows);
}

/// The state of the container that says most about its pod.
fn summary(containers: &[ContainerReport]) -> &str {
    let ranked = containers.iter().map(|container| match &container.state {
        ContainerState::Running { .. } => (0, "Running"),
        ContainerState::Terminated(exit) => (if exit.code == 0 { 3 } else { 1 }, &*exit.reason),
        ContainerState::Waiting(cause) => (2, cause.as_ref().map_or("Pending", |cause| &cause.reason)),
    });
    ranked.min().map_or("Pending", |(_, status)| status)
}

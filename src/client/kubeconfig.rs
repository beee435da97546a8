//! Finds the node's credentials.

use std::path::{Path, PathBuf};

use anyhow::{anyhow, ensure};
use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};

use super::describe_as;

/// Reads `path`, else `$KUBECONFIG` or `~/.kube/config`. If no such file exists, it is the service account of the pod
/// that this runs in.
pub(crate) async fn load_config(path: Option<&Path>) -> anyhow::Result<Config> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    let paths: Vec<PathBuf> = match (path, variable("KUBECONFIG")) {
        (Some(path), _) => vec![path.into()],
        (None, Some(list)) => std::env::split_paths(&list).collect(),
        (None, None) => vec![std::env::home_dir().unwrap_or_default().join(".kube/config")],
    };
    let names = paths.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>().join(":");
    // A home folder that cannot be entered is usual in a pod. For a file that was named it is an error.
    let mut files = Vec::new();
    for file in paths {
        if tokio::fs::try_exists(&file).await.unwrap_or(path.is_some()) {
            files.push(file);
        }
    }
    if files.is_empty() {
        let is_in_pod = variable("KUBERNETES_SERVICE_HOST").is_some();
        ensure!(
            is_in_pod,
            "kubeconfig {names} does not exist, and this is no pod: pass --kubeconfig with one that does"
        );
        if path.is_some() {
            tracing::warn!("kubeconfig {names} does not exist, so the pod's service account is used");
        }
        let unusable = |error| {
            describe_as(
                format!("kubeconfig {names} does not exist, and the pod's service account fails: {error}"),
                error,
            )
        };
        return Config::incluster().map_err(unusable);
    }
    let merge = |all: Kubeconfig, file| all.merge(Kubeconfig::read_from(file)?);
    let merged = tokio::task::spawn_blocking(move || files.into_iter().try_fold(Kubeconfig::default(), merge)).await?;
    let read = async { Config::from_custom_kubeconfig(merged?, &KubeConfigOptions::default()).await };
    read.await.map_err(|error| match error {
        // The source is dropped, since its excerpt of the file could show a token or a key.
        KubeconfigError::Parse(error) => anyhow!("kubeconfig {names} cannot be read: {}", error.without_snippet()),
        KubeconfigError::CurrentContextNotSet => {
            anyhow!("kubeconfig {names} has no current-context: choose one with kubectl config use-context")
        }
        error => describe_as(format!("kubeconfig {names}: {error}"), error),
    })
}

//! Finds and reads the kubeconfig. Everything here blocks.

#![expect(clippy::disallowed_methods, reason = "called through `blocking`")]

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{anyhow, ensure};
use kube::Config;
use kube::config::{Cluster, Kubeconfig, KubeconfigError};
use serde_json::{Value, json};

use super::describe_as;

/// Where the API server's address and the credentials come from.
#[derive(Clone)]
pub(crate) enum Source {
    Files {
        paths: Vec<PathBuf>,
        context: Option<String>,
    },
    /// The service account of the pod that this runs in.
    Pod,
    Memory(Box<Kubeconfig>),
}

/// Files, each with what changes when it does.
#[derive(Default, PartialEq)]
pub(super) struct FileVersions(Vec<(PathBuf, Option<[i64; 3]>)>);

impl FileVersions {
    /// Call it before the file is read.
    pub(super) fn add(&mut self, path: impl Into<PathBuf>) {
        let path = path.into();
        let version = path.metadata().ok().map(|meta| [meta.ino().cast_signed(), meta.ctime(), meta.ctime_nsec()]);
        self.0.push((path, version));
    }

    pub(super) fn have_changed(&self) -> bool {
        let mut now = Self::default();
        self.0.iter().for_each(|(path, _)| now.add(path));
        now != *self
    }
}

/// A kubeconfig's current context.
pub(super) struct Loaded {
    pub(super) config: Config,
    /// As the kubeconfig has it. A pod has none.
    pub(super) cluster: Option<Cluster>,
    /// Whether the kubeconfig holds nothing else.
    pub(super) is_alone: bool,
}

/// A kubeconfig with one context.
pub(crate) fn with_one_context(cluster: &Cluster, user: Value) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "default",
        "clusters": [{"name": "default", "cluster": cluster}],
        "users": [{"name": "default", "user": user}],
        "contexts": [{"name": "default", "context": {"cluster": "default", "user": "default"}}],
    })
}

fn join(paths: &[PathBuf]) -> String {
    paths.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>().join(":")
}

impl Source {
    pub(crate) fn file(path: &Path) -> Self {
        Self::Files { paths: vec![std::path::absolute(path).unwrap_or_else(|_| path.into())], context: None }
    }

    /// `path`, else `$KUBECONFIG` or `~/.kube/config`. If no such file exists, the pod's service account.
    pub(super) fn find(path: Option<&Path>) -> anyhow::Result<Self> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let mut paths: Vec<PathBuf> = match (path, variable("KUBECONFIG")) {
            (Some(path), _) => vec![path.into()],
            (None, Some(list)) => std::env::split_paths(&list).collect(),
            (None, None) => vec![std::env::home_dir().unwrap_or_default().join(".kube/config")],
        };
        let names = join(&paths);
        // A home folder that cannot be entered is usual in a pod. For a file that was named it is an error.
        paths.retain(|file| file.try_exists().unwrap_or(path.is_some()));
        if !paths.is_empty() {
            return Ok(Self::Files { paths, context: None });
        }
        let is_in_pod = variable("KUBERNETES_SERVICE_HOST").is_some();
        ensure!(
            is_in_pod,
            "kubeconfig {names} does not exist, and this is no pod: pass --kubeconfig with one that does"
        );
        if let Err(error) = Config::incluster() {
            let message = format!("kubeconfig {names} does not exist, and the pod's service account fails: {error}");
            return Err(describe_as(message, error));
        }
        if path.is_some() {
            tracing::warn!("kubeconfig {names} does not exist, so the pod's service account is used");
        }
        Ok(Self::Pod)
    }

    /// For errors.
    pub(super) fn name(&self) -> String {
        match self {
            Self::Files { paths, .. } => format!("kubeconfig {}", join(paths)),
            Self::Pod => "the pod's service account".into(),
            Self::Memory(_) => "the command's flags".into(),
        }
    }

    /// The first read chooses the context for good: `kubectl config use-context` must not move a running node.
    pub(super) fn read(&mut self, versions: &mut FileVersions) -> anyhow::Result<Loaded> {
        let name = self.name();
        let kubeconfig = match self {
            Self::Pod => {
                let config = Config::incluster().map_err(|error| describe_as(format!("{name}: {error}"), error))?;
                config.root_cert_file.iter().for_each(|path| versions.add(path));
                return Ok(Loaded { config, cluster: None, is_alone: false });
            }
            Self::Memory(kubeconfig) => Ok((**kubeconfig).clone()),
            Self::Files { paths, context } => {
                paths.iter().for_each(|path| versions.add(path));
                let merge = |all: Kubeconfig, file| all.merge(Kubeconfig::read_from(file)?);
                paths.iter().try_fold(Kubeconfig::default(), merge).map(|mut all| {
                    all.current_context = context.clone().or(all.current_context);
                    context.clone_from(&all.current_context);
                    all
                })
            }
        };
        kubeconfig.and_then(|kubeconfig| load(kubeconfig, versions)).map_err(|error| match error {
            // The source is dropped, since its excerpt of the file could show a token or a key.
            KubeconfigError::Parse(error) => anyhow!("{name} cannot be read: {}", error.without_snippet()),
            KubeconfigError::CurrentContextNotSet => {
                anyhow!("{name} has no current-context: choose one with kubectl config use-context")
            }
            error => describe_as(format!("{name}: {error}"), error),
        })
    }
}

fn load(kubeconfig: Kubeconfig, versions: &mut FileVersions) -> Result<Loaded, KubeconfigError> {
    let current = kubeconfig.contexts.iter().find(|named| Some(&named.name) == kubeconfig.current_context.as_ref());
    let name = current.and_then(|named| named.context.as_ref()).map(|context| &context.cluster);
    let cluster = kubeconfig.clusters.iter().find(|named| Some(&named.name) == name).and_then(|it| it.cluster.clone());
    cluster.iter().flat_map(|cluster| &cluster.certificate_authority).for_each(|path| versions.add(path));
    let is_alone = kubeconfig.clusters.len() <= 1 && kubeconfig.auth_infos.len() <= 1;
    Ok(Loaded { config: kubeconfig.try_into()?, cluster, is_alone })
}

//! The built-in backends, and what any backend is opened with.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use outrigger_contract::{Error, Provider, Result};
use serde::de::DeserializeOwned;

/// What the command line says to a backend.
#[derive(Debug)]
pub struct Setup {
    pub(crate) node_name: String,
    pub(crate) root_dir: PathBuf,
    pub(crate) settings_file: Option<PathBuf>,
}

impl Setup {
    /// The node's name.
    pub fn node_name(&self) -> &str {
        &self.node_name
    }

    /// The node's folder, which no other process uses. Keep your state in a folder of your own inside it.
    pub fn root_dir(&self) -> &Path {
        &self.root_dir
    }

    /// The file given as `--provider-config`, in JSON or YAML, or the defaults if there is none.
    pub fn settings<T: DeserializeOwned + Default>(&self) -> Result<T> {
        let read = |path| crate::config::settings::read(path).map_err(|error| Error::rejected(format!("{error:#}")));
        self.settings_file.as_deref().map_or_else(|| Ok(T::default()), read)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum BackendName {
    /// Real OCI containers on this machine, with no daemon.
    Local,
    /// Runs nothing.
    Mock,
    /// A job of a Slurm cluster for each pod.
    Slurm,
}

/// `outrigger providers`.
pub(super) fn list(only: Option<&str>) -> anyhow::Result<ExitCode> {
    let all = [
        (BackendName::Local, cfg!(feature = "local")),
        (BackendName::Mock, cfg!(feature = "mock")),
        (BackendName::Slurm, cfg!(feature = "slurm")),
    ];
    let names: Vec<_> = all.iter().filter(|(_, is_built)| *is_built).map(|(backend, _)| backend.name()).collect();
    match only {
        None => println!("{}", names.join("\n")),
        Some(name) if names.contains(&name) => println!("{name}"),
        Some(name) => anyhow::bail!("no such provider {name}: this build has {}", names.join(", ")),
    }
    Ok(ExitCode::SUCCESS)
}

impl BackendName {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Local => "local",
            Self::Mock => "mock",
            Self::Slurm => "slurm",
        }
    }

    /// Whether it needs the root folder.
    pub(crate) fn keeps_state(self) -> bool {
        self != Self::Mock
    }

    pub(crate) fn open(self, setup: &Setup) -> anyhow::Result<Arc<dyn Provider>> {
        match self {
            #[cfg(feature = "local")]
            Self::Local => {
                let local = outrigger_local::Local::open(&setup.root_dir.join("local"), setup.settings()?)?;
                Ok(Arc::new(crate::Engine::new(local)))
            }
            #[cfg(feature = "mock")]
            Self::Mock => {
                let mock = outrigger_mock::Mock::new(&setup.settings()?, &setup.node_name)?;
                Ok(Arc::new(crate::Engine::new(mock)))
            }
            #[cfg(feature = "slurm")]
            Self::Slurm => Ok(Arc::new(outrigger_slurm::Slurm::open(setup.settings()?)?)),
            #[cfg(not(all(feature = "local", feature = "mock", feature = "slurm")))]
            _ => {
                anyhow::bail!("node {}: this build leaves that backend out; enable its cargo feature", setup.node_name)
            }
        }
    }
}

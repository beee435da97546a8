//! The built-in backends.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use outrigger_contract::{ContainerReport, NodeIdentity, PodRef, Provider};
#[cfg(feature = "local")]
use outrigger_local::Network;

use super::commands::node::NodeOptions;
use crate::config::Setup;
use crate::node::Fleet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum BackendName {
    /// Real OCI containers on this machine, with no daemon.
    Local,
    /// Runs nothing.
    Mock,
    /// A pod in a namespace of another cluster for each pod.
    Remote,
    /// A job of a Slurm cluster for each pod.
    Slurm,
}

/// `outrigger providers`.
pub(super) fn list(only: Option<&str>) -> anyhow::Result<ExitCode> {
    let all = [
        (BackendName::Local, cfg!(feature = "local")),
        (BackendName::Mock, cfg!(feature = "mock")),
        (BackendName::Remote, cfg!(feature = "remote")),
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

#[cfg(feature = "local")]
fn default_network(setup: &Setup) -> Option<Network> {
    setup.network.is_default.then_some(Network::Cluster)
}

#[cfg(feature = "local")]
fn take_cluster(setup: &Setup, network: Option<Network>) -> Option<Arc<dyn outrigger_tunnel::Cluster>> {
    network.filter(|network| *network == Network::Cluster).and_then(|_| setup.network.take())
}

#[cfg(feature = "local")]
pub(super) fn local_settings(setup: &Setup) -> anyhow::Result<outrigger_local::Settings> {
    let mut settings: outrigger_local::Settings = setup.settings()?;
    settings.network = settings.network.or(default_network(setup));
    Ok(settings)
}

#[cfg(feature = "remote")]
pub(super) fn open_remote(setup: &Setup) -> anyhow::Result<outrigger_remote::Remote> {
    use crate::client::{ApiServer, Source};

    let settings: outrigger_remote::Settings = setup.settings()?;
    let open = ApiServer::open(Source::file(settings.validate()?));
    // It reads files and may run a credential plugin, but sends nothing. No other work has begun.
    let server = tokio::task::block_in_place(|| tokio::runtime::Handle::current().block_on(open))?;
    let network = setup.network.is_default.then(|| setup.network.take()).flatten();
    Ok(outrigger_remote::Remote::new(server.client, settings, network))
}

impl BackendName {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Local => "local",
            Self::Mock => "mock",
            Self::Remote => "remote",
            Self::Slurm => "slurm",
        }
    }

    /// Whether it needs the root folder.
    pub(crate) fn keeps_state(self) -> bool {
        self != Self::Mock
    }

    /// What the backend will declare, for callers that must know before it is opened.
    pub(crate) fn is_simulated(self) -> bool {
        self == Self::Mock
    }

    /// What the backend will declare, for callers that must know before it is opened.
    pub(crate) fn is_linux_only(self) -> bool {
        matches!(self, Self::Local | Self::Slurm)
    }

    /// The settings that `outrigger dev` uses when it is given none.
    pub(crate) fn dev_settings(self) -> Option<&'static str> {
        (self == Self::Local).then_some("allowHostImage: true\n")
    }

    /// Takes on what the backend needs of the machine. Call it before threads start. `root` is the node's folder.
    #[cfg_attr(not(feature = "local"), expect(unused_variables))]
    pub(crate) fn prepare_process(self, root: Option<&Path>, starts_pods: bool) {
        #[cfg(feature = "local")]
        if self == Self::Local && !crate::config::account::is_root() {
            if starts_pods {
                outrigger_local::request_delegated_scope();
            }
            outrigger_local::enter_user_namespace(root.map(|root| root.join("local")).as_deref());
        }
    }

    /// The nodes to serve, if the flags go with the backend. The mock's settings name nodes, so it is opened too.
    pub(crate) fn fleet(self, options: &NodeOptions) -> anyhow::Result<(Fleet, Option<Arc<dyn Provider>>)> {
        let cause = "its pods run on the node's own machine, where a second replica could not reach them";
        let has_standby = options.leader_elect;
        anyhow::ensure!(
            !has_standby || self != Self::Local,
            "--leader-elect does not go with --provider local: {cause}"
        );
        let (fleet, opened): (_, Option<Arc<dyn Provider>>) = match self {
            #[cfg(feature = "mock")]
            Self::Mock => {
                let (fleet, mock) =
                    super::mock::open(&options.setup()?, options.numbered_members()?, &options.adoption)?;
                (fleet, Some(Arc::new(crate::Engine::new(mock))))
            }
            _ => (options.plain_fleet()?, None),
        };
        options.check_backend(&fleet, self.name(), self.is_simulated(), self.is_linux_only())?;
        Ok((fleet, opened))
    }

    /// Reads the settings, and changes nothing.
    pub(crate) fn check_settings(self, setup: &Setup) -> anyhow::Result<()> {
        match self {
            #[cfg(feature = "local")]
            Self::Local => local_settings(setup).map(drop),
            #[cfg(feature = "slurm")]
            Self::Slurm => Ok(setup.settings::<outrigger_slurm::Settings>().map(drop)?),
            _ => self.open(setup).map(drop),
        }
    }

    /// The pods that the backend holds, each with its containers. The node may be running.
    #[cfg_attr(not(feature = "local"), expect(unused_variables))]
    pub(crate) async fn list_pods(
        self,
        setup: &Setup,
        node: Option<&NodeIdentity>,
    ) -> anyhow::Result<Vec<(PodRef, Vec<ContainerReport>)>> {
        let root = setup.root_dir.join(self.name());
        Ok(match (self, node) {
            #[cfg(feature = "local")]
            (Self::Local, _) => outrigger_fs::blocking(move || outrigger_local::list_pods(&root)).await?,
            #[cfg(feature = "slurm")]
            (Self::Slurm, Some(node)) => {
                outrigger_slurm::Slurm::open(&root, setup.settings()?, None)?.list_pods(node).await?
            }
            #[cfg(feature = "remote")]
            (Self::Remote, Some(node)) => open_remote(setup)?.list_pods(node).await?,
            _ => Vec::new(),
        })
    }

    /// The folders of the volumes that the node has made.
    #[cfg_attr(not(feature = "local"), expect(unused_variables))]
    pub(crate) async fn list_volumes(self, setup: &Setup) -> anyhow::Result<Vec<PathBuf>> {
        let root = setup.root_dir.join(self.name());
        Ok(match self {
            #[cfg(feature = "local")]
            Self::Local => outrigger_fs::blocking(move || outrigger_local::list_volumes(&root)).await?,
            #[cfg(feature = "slurm")]
            Self::Slurm => outrigger_slurm::list_volumes(&root, &setup.settings()?).await?,
            _ => Vec::new(),
        })
    }

    /// Deletes the backend's part of the root folder but for its volumes, once its pods have been removed.
    #[cfg_attr(not(feature = "local"), expect(unused_variables))]
    pub(crate) async fn remove_folder(self, setup: &Setup) -> anyhow::Result<()> {
        let root = setup.root_dir.join(self.name());
        match self {
            #[cfg(feature = "local")]
            Self::Local => outrigger_fs::blocking(move || outrigger_local::remove_all_but_volumes(&root)).await?,
            #[cfg(feature = "slurm")]
            Self::Slurm => outrigger_fs::blocking(move || outrigger_fs::remove_all_but(&root, "volumes", &[])).await?,
            _ => {}
        }
        Ok(())
    }

    pub(crate) fn open(self, setup: &Setup) -> anyhow::Result<Arc<dyn Provider>> {
        match self {
            #[cfg(feature = "local")]
            Self::Local => {
                let settings = local_settings(setup)?;
                let cluster = take_cluster(setup, settings.network);
                let local = outrigger_local::Local::open(&setup.root_dir.join("local"), settings)?;
                cluster.into_iter().for_each(|cluster| local.set_cluster(cluster));
                Ok(Arc::new(crate::Engine::new(local)))
            }
            #[cfg(feature = "mock")]
            Self::Mock => {
                let (_, mock) = super::mock::open(setup, None, &Default::default())?;
                Ok(Arc::new(crate::Engine::new(mock)))
            }
            #[cfg(feature = "slurm")]
            Self::Slurm => {
                let mut settings: outrigger_slurm::Settings = setup.settings()?;
                settings.network = settings.network.or(default_network(setup));
                let cluster = take_cluster(setup, settings.network);
                let slurm = outrigger_slurm::Slurm::open(&setup.root_dir.join("slurm"), settings, cluster)?;
                Ok(Arc::new(slurm.with_standby(setup.has_standby)))
            }
            #[cfg(feature = "remote")]
            Self::Remote => Ok(Arc::new(open_remote(setup)?)),
            #[cfg(not(all(feature = "local", feature = "mock", feature = "remote", feature = "slurm")))]
            _ => {
                anyhow::bail!("node {}: this build leaves that backend out; enable its cargo feature", setup.node_name)
            }
        }
    }
}

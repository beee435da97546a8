//! `outrigger image`: a node's images.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, bail};
use jiff::Timestamp;
use outrigger_fs::blocking;
use outrigger_image::StoredImage;

use crate::cli::backends::BackendName;
use crate::cli::stored_node::{DEFAULT_NAME, NodeSelection, StoredNode, default_nodes};
use crate::cli::table;
use crate::node::RootDir;

#[derive(clap::Subcommand)]
pub(crate) enum ImageCommand {
    /// Adds images to a node, and prints their names.
    #[command(mut_arg("nodename", |flag| {
        flag.default_value(DEFAULT_NAME).help("The node's name, which gives its default root folder")
    }))]
    Import {
        /// A `docker save` file, an OCI layout as a folder or an archive, or for Slurm a SIF file.
        file: PathBuf,
        #[command(flatten)]
        node: NodeSelection,
    },
    /// Lists a node's images.
    List(NodeSelection),
    /// Removes images that no pod uses, each under all its names.
    Remove {
        /// A name by tag or by digest.
        #[arg(required = true)]
        images: Vec<String>,
        #[command(flatten)]
        node: NodeSelection,
    },
}

impl ImageCommand {
    /// Blocks.
    pub(crate) fn find_node(&self) -> Result<StoredNode> {
        match self {
            Self::Import { node, .. } => node.find().inspect(|found| {
                let others = default_nodes();
                if found.setup.root_dir == RootDir::default_path(DEFAULT_NAME)
                    && found.identity.is_none()
                    && !others.is_empty()
                {
                    eprintln!(
                        "This imports for the node {DEFAULT_NAME}. For {}, pass --nodename.",
                        others.join(" or ")
                    );
                }
            }),
            Self::List(node) | Self::Remove { node, .. } => {
                let found = node.find()?;
                // An import may come before the node's first start.
                if found.has_images() { Ok(found) } else { node.find_existing() }
            }
        }
    }
}

enum Store {
    Local(outrigger_image::Store),
    #[cfg(feature = "slurm")]
    Slurm(Box<outrigger_slurm::Slurm>),
}

impl Store {
    async fn open(node: &StoredNode) -> Result<Self> {
        let (setup, root) = (&node.setup, node.setup.root_dir.join(node.backend.name()));
        match node.backend {
            BackendName::Local => {
                let settings = setup.settings()?;
                Ok(Self::Local(blocking(move || outrigger_local::open_images(&root, &settings)).await?))
            }
            #[cfg(feature = "slurm")]
            BackendName::Slurm => Ok(Self::Slurm(outrigger_slurm::Slurm::open(&root, setup.settings()?, None)?.into())),
            other => bail!("the backend {} keeps no images", other.name()),
        }
    }

    async fn import(&self, file: &Path) -> outrigger_contract::Result<Vec<String>> {
        match self {
            Self::Local(store) => store.import(file).await,
            #[cfg(feature = "slurm")]
            Self::Slurm(slurm) => slurm.import_image(file).await,
        }
    }

    async fn list(&self) -> outrigger_contract::Result<Vec<StoredImage>> {
        match self {
            Self::Local(store) => store.list().await,
            #[cfg(feature = "slurm")]
            Self::Slurm(slurm) => slurm.list_images().await,
        }
    }

    async fn remove(&self, name: &str) -> outrigger_contract::Result<()> {
        match self {
            Self::Local(store) => store.remove(name).await,
            #[cfg(feature = "slurm")]
            Self::Slurm(slurm) => slurm.remove_image(name).await,
        }
    }
}

pub(crate) async fn run(command: ImageCommand, node: StoredNode) -> Result<ExitCode> {
    let store = Store::open(&node).await?;
    match command {
        ImageCommand::Import { file, .. } => store.import(&file).await?.iter().for_each(|name| println!("{name}")),
        ImageCommand::List(_) => {
            table::print(["TAGS", "SIZE", "PODS", "LAST USED", "ID"], store.list().await?.into_iter().map(row));
        }
        ImageCommand::Remove { images, .. } => {
            for name in images {
                store.remove(&name).await?;
                println!("removed {name}");
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn row(image: StoredImage) -> [String; 5] {
    let tags = if image.tags.is_empty() { "<none>".into() } else { image.tags.join(",") };
    let used = Timestamp::try_from(image.last_used).unwrap_or_default().strftime("%Y-%m-%dT%H:%MZ");
    [tags, format!("{}Mi", image.bytes.div_ceil(1 << 20)), image.pods.to_string(), used.to_string(), image.id]
}

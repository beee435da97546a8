//! `outrigger image`: a node's images.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use outrigger_fs::blocking;

use crate::cli::backends::BackendName;
use crate::cli::stored_node::{NodeSelection, StoredNode};
use crate::cli::table;

#[derive(clap::Subcommand)]
pub(crate) enum ImageCommand {
    /// Adds images to a node, and prints their names.
    Import {
        /// A `docker save` file, or an OCI layout as a folder or an archive.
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
            Self::Import { node, .. } => node.find(),
            Self::List(node) | Self::Remove { node, .. } => {
                let found = node.find()?;
                // An import may come before the node's first start.
                if found.has_images() { Ok(found) } else { node.find_existing() }
            }
        }
    }
}

pub(crate) async fn run(command: ImageCommand, node: StoredNode) -> Result<ExitCode> {
    ensure!(node.backend == BackendName::Local, "the backend {} keeps no images", node.backend.name());
    let (root, settings) = (node.setup.root_dir.join("local"), node.setup.settings()?);
    let images = blocking(move || outrigger_local::open_images(&root, &settings)).await?;
    match command {
        ImageCommand::Import { file, .. } => images.import(&file).await?.iter().for_each(|name| println!("{name}")),
        ImageCommand::List(_) => {
            let rows = images.list().await?.into_iter().map(|image| {
                let tags = if image.tags.is_empty() { "<none>".into() } else { image.tags.join(",") };
                let used = Timestamp::try_from(image.last_used).unwrap_or_default().strftime("%Y-%m-%dT%H:%MZ");
                [
                    tags,
                    format!("{}Mi", image.bytes.div_ceil(1 << 20)),
                    image.pods.to_string(),
                    used.to_string(),
                    image.id,
                ]
            });
            table::print(["TAGS", "SIZE", "PODS", "LAST USED", "ID"], rows);
        }
        ImageCommand::Remove { images: names, .. } => {
            for name in names {
                images.remove(&name).await?;
                println!("removed {name}");
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

//! `outrigger image`: the images of a `local` node.

use std::path::PathBuf;
use std::process::ExitCode;

use crate::config::Setup;
use crate::node::RootDir;

#[derive(clap::Subcommand)]
pub(crate) enum ImageCommand {
    /// Adds images to a node, which may be running, and prints their names. Run it as the node's user.
    Import {
        /// A `docker save` file, or an OCI layout as a folder or an archive.
        file: PathBuf,
        /// The node's name, which gives its default root folder.
        #[arg(long, value_name = "NAME", env = "DEFAULT_NODE_NAME", default_value = "virtual-kubelet")]
        nodename: String,
        /// The node's root folder.
        #[arg(long, value_name = "DIR")]
        root_dir: Option<PathBuf>,
        /// The node's settings, needed if they set `imageDir`.
        #[arg(long, value_name = "FILE")]
        provider_config: Option<PathBuf>,
        /// The node's backend.
        #[arg(long, value_name = "NAME", default_value = "local", value_parser = ["local", "slurm"])]
        provider: String,
    },
}

pub(crate) async fn run(command: ImageCommand) -> anyhow::Result<ExitCode> {
    let ImageCommand::Import { file, nodename, root_dir, provider_config, provider } = command;
    let root_dir = root_dir.unwrap_or_else(|| RootDir::default_path(&nodename));
    let setup = Setup::new(nodename, root_dir, provider_config);
    let names = match provider.as_str() {
        #[cfg(feature = "slurm")]
        "slurm" => {
            outrigger_slurm::Slurm::open(&setup.root_dir.join("slurm"), setup.settings()?, None)?
                .import_image(&file)
                .await?
        }
        _ => outrigger_local::open_images(&setup.root_dir.join("local"), &setup.settings()?)?.import(&file).await?,
    };
    for name in names {
        println!("{name}");
    }
    Ok(ExitCode::SUCCESS)
}

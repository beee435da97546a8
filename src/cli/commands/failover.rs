//! `outrigger failover`: runs the [failover controller](crate::controllers::failover) until SIGTERM or SIGINT.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use crate::cli::signals::interrupted;
use crate::client;
use crate::config::duration;
use crate::controllers::failover::{Controller, Policy};
use crate::telemetry::metrics::Metrics;

#[derive(clap::Args)]
pub(crate) struct FailoverOptions {
    /// The kubeconfig. Else $KUBECONFIG, ~/.kube/config, or the pod's service account.
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// How long a node must have been not Ready.
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = duration::parse)]
    after: Duration,
    /// Provisioners whose claims qualify a pod. Repeat it, or separate them by commas.
    #[arg(long, value_name = "NAME", default_value = "openebs.io/nfsrwx", value_delimiter = ',')]
    provisioner: Vec<String>,
    /// Only pods with these labels.
    #[arg(long, short = 'l', value_name = "SELECTOR")]
    selector: Option<String>,
    /// Log what would be deleted, and write nothing.
    #[arg(long)]
    dry_run: bool,
    /// The most pods to delete in any minute.
    #[arg(long, value_name = "N", default_value = "30", value_parser = clap::value_parser!(u16).range(1..))]
    max_per_minute: u16,
    /// Delete nothing while several nodes, and more than this share of all nodes, are not Ready.
    #[arg(long, value_name = "PERCENT", default_value = "50", value_parser = clap::value_parser!(u8).range(..=100))]
    max_unready_percent: u8,
}

pub(crate) async fn run(options: FailoverOptions) -> anyhow::Result<ExitCode> {
    let interrupted = interrupted()?;
    let metrics = Arc::new(Metrics::new()?);
    let client = client::ApiServer::find(options.kubeconfig.as_deref(), metrics.clone(), None).await?.client;
    let policy = Policy {
        after: options.after,
        provisioners: options.provisioner,
        selector: options.selector.unwrap_or_default(),
        dry_run: options.dry_run,
        max_per_minute: options.max_per_minute,
        max_unready_percent: options.max_unready_percent,
    };
    let controller = Controller::new(client, &metrics, policy).await?;
    tokio::select! {
        () = controller.run() => {}
        () = interrupted => {}
    }
    Ok(ExitCode::SUCCESS)
}

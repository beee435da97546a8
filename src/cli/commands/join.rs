//! `outrigger join`: makes this machine a node, with a token from `outrigger token create`.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, ensure};
use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::config::Cluster;
use outrigger_fs::blocking;
use serde_json::json;

use super::doctor::check_flags;
use super::node::{NodeOptions, dns_name};
use crate::cli::backends::BackendName;
use crate::cli::service::{Service, root_dir_flag};
use crate::client::{self, ApiServer, Source, with_one_context};
use crate::config::{Setup, account};
use crate::node::{ClientCertificate, NodeRecord, RootDir, facts};

const READY_TIMEOUT: Duration = Duration::from_secs(180);
/// This command works these out, and passes them to the node in full.
const DERIVED_FLAGS: [&str; 4] = ["nodename", "root-dir", "kubeconfig", "provider-config"];

#[derive(Args)]
#[command(args_override_self = true)]
pub(crate) struct JoinOptions {
    // First, since the other fields take their values out of what it reads.
    #[command(flatten)]
    given: GivenFlags,
    /// The API server's URL.
    server: http::Uri,
    /// A bootstrap token.
    #[arg(long, env = "OUTRIGGER_TOKEN", hide_env_values = true)]
    token: String,
    /// The only authority that may vouch for the API server, as in a kubeconfig [default: this machine's authorities]
    #[arg(long, value_name = "BASE64")]
    certificate_authority_data: Option<String>,
    /// The name in the API server's certificate, if the URL has another.
    #[arg(long, value_name = "NAME")]
    tls_server_name: Option<String>,
    /// Runs the node in this process, and installs no service.
    #[arg(long)]
    foreground: bool,
    /// The backend that runs the pods.
    #[arg(long, value_enum, default_value = "local")]
    provider: BackendName,
    #[command(flatten)]
    node: NodeOptions,
}

/// The node's flags that were given, by name.
struct GivenFlags(Vec<(String, OsString)>);

impl Args for GivenFlags {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}

impl FromArgMatches for GivenFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut given = Vec::new();
        for flag in NodeOptions::augment_args(Command::new("node")).get_arguments() {
            let id = flag.get_id().as_str();
            if let Some(name) = flag.get_long().filter(|_| matches.value_source(id) != Some(ValueSource::DefaultValue))
            {
                given
                    .extend(matches.get_raw(id).into_iter().flatten().map(|value| (name.to_owned(), value.to_owned())));
            }
        }
        Ok(Self(given))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|read| *self = read)
    }
}

fn flag(name: &str, value: impl AsRef<OsStr>) -> OsString {
    [OsStr::new(&format!("--{name}")), value.as_ref()].join(OsStr::new("="))
}

impl JoinOptions {
    /// The token stays in memory.
    fn bootstrap_source(&self) -> Result<Source> {
        ensure!(self.server.scheme_str() == Some("https"), "the API server's URL must begin with https://");
        let cluster = Cluster {
            server: Some(self.server.to_string().trim_end_matches('/').into()),
            certificate_authority_data: self.certificate_authority_data.clone(),
            tls_server_name: self.tls_server_name.clone(),
            ..Cluster::default()
        };
        Ok(Source::Memory(serde_json::from_value(with_one_context(&cluster, json!({"token": self.token})))?))
    }
}

pub(crate) async fn run(mut options: JoinOptions) -> Result<ExitCode> {
    if options.given.0.iter().all(|(name, _)| name != "nodename") {
        let host = crate::node::host_name().to_lowercase();
        options.node.nodename =
            dns_name(&host).map_err(|rule| anyhow!("pass --nodename for the host {host:?}: {rule}"))?;
    }
    let JoinOptions { given, provider, node, .. } = &options;
    let (name, root) = (&node.nodename, node.root_dir()?);
    let default_kubeconfig = || account::config_dir().join(format!("outrigger/{name}.kubeconfig"));
    let kubeconfig = std::path::absolute(node.kubeconfig.clone().unwrap_or_else(default_kubeconfig))?;
    let settings = node.provider_config.as_ref().map(std::path::absolute).transpose()?;
    ensure!(
        node.nodes.is_none() && node.bootstrap_kubeconfig.is_none(),
        "leave out --nodes and --bootstrap-kubeconfig"
    );
    ensure!(check_flags(node, *provider).await?.is_single(), "a machine joins as one node, not as a fleet");
    provider.check_settings(&Setup::new(name.clone(), root.clone(), settings.clone()))?;

    let certificate =
        ClientCertificate { node: name.clone(), kubeconfig, bootstrap: Some(options.bootstrap_source()?) };
    let server = get_certificate(&certificate, &options).await?;
    tokio::fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&root)
        .await
        .with_context(|| root.display().to_string())?;
    NodeRecord::new(name, provider.name(), settings.as_deref(), Some(certificate.kubeconfig.clone()))
        .write(&root)
        .await;

    let mut command = vec![std::env::current_exe()?.into(), flag("provider", provider.name()), flag("nodename", name)];
    command.extend([root_dir_flag(&root), flag("kubeconfig", &certificate.kubeconfig), "--rotate-certificates".into()]);
    command.extend(settings.map(|path| flag("provider-config", path)));
    command.extend(
        given.0.iter().filter(|(name, _)| !DERIVED_FLAGS.contains(&&**name)).map(|(name, value)| flag(name, value)),
    );
    if options.foreground || Service::check_systemd().await.is_err() {
        eprintln!(
            "Node {name} has its certificate, and runs here until Ctrl-C. This starts it again:\n  {}",
            shell_words(&command)
        );
        // The token leaves the list of processes with this program.
        let failure = std::process::Command::new(&command[0]).args(&command[1..]).env_remove("OUTRIGGER_TOKEN").exec();
        return Err(failure).context("cannot start the node");
    }
    let service = Service::new(name);
    service.install(&command).await?;
    let ready = tokio::time::timeout(READY_TIMEOUT, wait_until_ready(&server, name)).await;
    ready
        .context("time is up")
        .flatten()
        .with_context(|| format!("node {name} is not Ready; see `{}`", service.log_command()))?;
    println!(
        "Node {name} has joined, and is Ready. `{}` shows its log, and `outrigger reset` removes it.",
        service.log_command()
    );
    Ok(ExitCode::SUCCESS)
}

/// Writes the node's kubeconfig, and returns the server as the node reaches it.
async fn get_certificate(certificate: &ClientCertificate, options: &JoinOptions) -> Result<ApiServer> {
    let ClientCertificate { node, kubeconfig, .. } = certificate;
    let (open, root) = (async || ApiServer::open(Source::file(kubeconfig)).await, options.node.root_dir()?);
    RootDir::check_owner(&root, node, None).await.with_context(|| format!("root folder {}", root.display()))?;
    let has_joined = tokio::fs::try_exists(kubeconfig).await.unwrap_or(false);
    if has_joined {
        let (old, remedy) = (open().await?, "run `outrigger reset` first, or pass another --kubeconfig");
        let taken = || format!("kubeconfig {} is not this node's in this cluster: {remedy}", kubeconfig.display());
        certificate.validity(&old).with_context(taken)?;
        ensure!(old.url().authority() == options.server.authority(), taken());
    }
    certificate.bootstrap(options.node.startup_timeout).await?;
    let server = open().await?;
    let checked = check_name_is_free(&server, node, root).await;
    if checked.is_err() && !has_joined {
        let _ = tokio::fs::remove_file(kubeconfig).await;
    }
    checked.map(|()| server)
}

/// Two machines under one name would both run its pods.
async fn check_name_is_free(server: &ApiServer, name: &str, root: std::path::PathBuf) -> Result<()> {
    let refused =
        |error| client::describe_as(format!("cannot look for a Node {name}: {}", client::explain(&error)), error);
    let cluster = client::with_deadline(facts::cluster_id(&server.client)).await.map_err(refused)?;
    RootDir::check_owner(&root, name, Some(&cluster))
        .await
        .with_context(|| format!("root folder {}", root.display()))?;
    let found = client::with_deadline(Api::<Node>::all(server.client.clone()).get_opt(name)).await.map_err(refused)?;
    let is_own = blocking(move || anyhow::Ok(RootDir::owner(&root).is_some())).await?;
    ensure!(
        found.is_none() || is_own,
        "the cluster has a Node {name}: pass another --nodename, or delete it if its machine has left"
    );
    Ok(())
}

async fn wait_until_ready(server: &ApiServer, name: &str) -> Result<()> {
    let is_ready = |node: Node| {
        let mut conditions = node.status.and_then(|status| status.conditions).into_iter().flatten();
        conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
    };
    let versions =
        client::watch_one(Api::<Node>::all(server.client.clone()), name).filter(|it| std::future::ready(it.is_ok()));
    versions.try_any(|node| std::future::ready(node.is_some_and(is_ready))).await?;
    Ok(())
}

/// A command as a POSIX shell takes it.
pub(super) fn shell_words(words: &[impl AsRef<OsStr>]) -> String {
    let quote = |word: &OsStr| match word.to_string_lossy() {
        plain if plain.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:=+,@".contains(c)) => plain.into_owned(),
        other => format!("'{}'", other.replace('\'', r"'\''")),
    };
    words.iter().map(|word| quote(word.as_ref())).collect::<Vec<_>>().join(" ")
}

//! `outrigger token create`: makes a bootstrap token and its bindings, and prints the command that joins a machine.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::api::rbac::v1::{ClusterRoleBinding, RoleBinding};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::config::Cluster;
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::join::shell_words;
use crate::client::{self, ApiServer, Source, with_deadline, with_one_context};
use crate::config::duration;
use crate::network::protocol::{GATEWAY_POD, new_secret};
use crate::node::facts;
use crate::telemetry::metrics::Metrics;

const NAMESPACE: &str = "kube-system";
const GROUP: &str = "system:bootstrappers:outrigger";
const NODES: &str = "system:nodes";
/// Each binding's name, its ClusterRole and its group.
const CLUSTER_BINDINGS: [(&str, &str, &str); 3] = [
    ("outrigger:request-certificates", "system:node-bootstrapper", GROUP),
    ("outrigger:approve-certificates", "system:certificates.k8s.io:certificatesigningrequests:nodeclient", GROUP),
    ("outrigger:approve-renewals", "system:certificates.k8s.io:certificatesigningrequests:selfnodeclient", NODES),
];
/// The same for a Role.
const CLIENT_CA_BINDING: (&str, &str, &str) =
    ("outrigger:read-client-ca", "extension-apiserver-authentication-reader", NODES);
/// The API server learns of a new token through a watch.
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(clap::Subcommand)]
pub(crate) enum TokenCommand {
    /// Makes a token with which machines join the cluster, and prints the command for them. It needs an administrator.
    Create(CreateOptions),
}

#[derive(clap::Args)]
pub(crate) struct CreateOptions {
    /// An administrator's credentials [default: $KUBECONFIG or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// How long the token is valid.
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = duration::parse)]
    ttl: Duration,
    /// The API server's URL as the machines reach it [default: the kubeconfig's]
    #[arg(long, value_name = "URL")]
    server: Option<http::Uri>,
}

pub(crate) async fn run(TokenCommand::Create(options): TokenCommand) -> Result<ExitCode> {
    ensure!(!options.ttl.is_zero(), "--ttl must be above 0");
    let server = ApiServer::find(options.kubeconfig.as_deref(), Arc::new(Metrics::new()?), None).await?;
    let (current, client) = (server.transport.current(), &server.client);
    let cluster = current.cluster.as_ref().context("this needs a kubeconfig: pass --kubeconfig")?;
    let remedy = "give it the cluster's certificate-authority, which machines must be told";
    ensure!(cluster.insecure_skip_tls_verify != Some(true), "the kubeconfig has insecure-skip-tls-verify: {remedy}");

    let expires = Timestamp::from_second(Timestamp::now().checked_add(options.ttl)?.as_second())?;
    let token = create_token(client, cluster, expires).await?;
    bind_roles(client).await?;
    let url = options.server.unwrap_or_else(|| current.url.clone()).to_string();
    let mut command: Vec<String> =
        ["outrigger", "join", url.trim_end_matches('/'), "--token", &token].map(Into::into).into();
    if !current.authorities.is_empty() {
        let pem =
            |der: &[u8]| format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", STANDARD.encode(der));
        let bundle: String = current.authorities.iter().map(|der| pem(der)).collect();
        command.push(format!("--certificate-authority-data={}", STANDARD.encode(bundle)));
    }
    command.extend(cluster.tls_server_name.iter().map(|name| format!("--tls-server-name={name}")));
    command.extend(find_gateway(client).await.map(|namespace| format!("--gateway={namespace}")));
    eprintln!("Run this on each machine before {expires}. Until then, whoever has it can act as any node.");
    println!("{}", shell_words(&command));
    Ok(ExitCode::SUCCESS)
}

async fn apply<K>(api: Api<K>, name: &str, mut object: Value) -> Result<()>
where
    K: kube::Resource<DynamicType = ()> + Clone + serde::de::DeserializeOwned + std::fmt::Debug,
{
    (object["apiVersion"], object["kind"]) = (K::api_version(&()).into(), K::kind(&()).into());
    object["metadata"] = json!({"name": name, "labels": {"app.kubernetes.io/managed-by": "outrigger"}});
    let applied = with_deadline(api.patch(name, &PatchParams::apply("outrigger").force(), &Patch::Apply(object))).await;
    applied.map(drop).map_err(|error| {
        let message = format!("cannot make the {} {name}: {}", K::kind(&()), client::explain(&error));
        let remedy =
            if client::status_code(&error) == Some(403) { "; use an administrator's --kubeconfig" } else { "" };
        client::describe_as(message + remedy, error)
    })
}

/// Returns the token once the API server takes it.
async fn create_token(client: &Client, cluster: &Cluster, expires: Timestamp) -> Result<String> {
    let random = new_secret()?;
    let (id, secret) = random.get(..6).zip(random.get(6..22)).context("too few random bytes")?;
    let data = json!({
        "description": "Made by outrigger token create", "token-id": id, "token-secret": secret, "expiration": expires,
        "usage-bootstrap-authentication": "true", "auth-extra-groups": GROUP,
    });
    let (secrets, name) = (Api::<Secret>::namespaced(client.clone(), NAMESPACE), format!("bootstrap-token-{id}"));
    apply(secrets.clone(), &name, json!({"type": "bootstrap.kubernetes.io/token", "stringData": data})).await?;

    let token = format!("{id}.{secret}");
    let kubeconfig = serde_json::from_value(with_one_context(cluster, json!({"token": token})))?;
    let (machine, began) = (ApiServer::open(Source::Memory(kubeconfig)).await?, Instant::now());
    while let Err(error) = with_deadline(facts::user_name(&machine.client)).await {
        if began.elapsed() > ACCEPT_TIMEOUT {
            let _ = with_deadline(secrets.delete(&name, &DeleteParams::default())).await;
            return Err(anyhow!(
                "the API server does not take the token ({}): it needs --enable-bootstrap-token-auth. Without that, give \
                 the node other credentials that may request a certificate, as --bootstrap-kubeconfig",
                client::explain(&error)
            ));
        }
        sleep(Duration::from_millis(200)).await;
    }
    Ok(token)
}

async fn bind_roles(client: &Client) -> Result<()> {
    let binding = |kind: &str, role: &str, group: &str| {
        let reference =
            |kind: &str, name: &str| json!({"apiGroup": "rbac.authorization.k8s.io", "kind": kind, "name": name});
        json!({"roleRef": reference(kind, role), "subjects": [reference("Group", group)]})
    };
    for (name, role, group) in CLUSTER_BINDINGS {
        apply(Api::<ClusterRoleBinding>::all(client.clone()), name, binding("ClusterRole", role, group)).await?;
    }
    let (name, role, group) = CLIENT_CA_BINDING;
    apply(Api::<RoleBinding>::namespaced(client.clone(), NAMESPACE), name, binding("Role", role, group)).await
}

/// The namespace of the cluster's gateway, if it has exactly one.
async fn find_gateway(client: &Client) -> Option<String> {
    let only = ListParams::default().fields(&format!("metadata.name={}", GATEWAY_POD.trim_end_matches("-0")));
    let found = with_deadline(Api::<StatefulSet>::all(client.clone()).list_metadata(&only)).await.ok()?.items;
    let namespaces: Vec<_> = found.iter().filter_map(ResourceExt::namespace).collect();
    match &namespaces[..] {
        [namespace] => return Some(namespace.clone()),
        [] => {
            eprintln!("The cluster has no gateway, so `kubectl logs` works only if the API server reaches the machine.")
        }
        _ => eprintln!("To use a gateway, add --gateway with one of {}.", namespaces.join(", ")),
    }
    None
}

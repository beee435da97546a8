//! The two ways to the gateway.
//!
//! Through the API server, the gateway is whatever runs in its pod. By TLS, it must hold the key of the certificate that
//! it has shown that way.

use std::sync::Arc;

use anyhow::{Context, Result};
use kube::Client;
use outrigger_contract::Connection;
use outrigger_tunnel::message;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::port_forward;
use super::protocol::{FORWARDED_PORT, GATEWAY_POD, HELLO_TIMEOUT, Hello, Status, TLS_NAME};
use crate::client;

pub(crate) struct Connector {
    pub(crate) client: Client,
    pub(crate) namespace: String,
}

/// What the gateway has said against a [`Hello`].
#[derive(Debug, thiserror::Error)]
#[error("the gateway refuses: {0}")]
pub(super) struct Refusal(String);

async fn greet<T: DeserializeOwned>(
    mut connection: Box<dyn Connection>,
    hello: &Hello,
) -> Result<(T, Box<dyn Connection>)> {
    let exchange = async {
        message::send(&mut connection, hello).await?;
        message::receive::<Result<T, String>>(&mut connection).await
    };
    let answer = timeout(HELLO_TIMEOUT, exchange).await.map_err(std::io::Error::from).flatten();
    let answer = answer.context("the gateway does not answer; see the log of its pod")?;
    Ok((answer.map_err(Refusal)?, connection))
}

impl Connector {
    pub(crate) async fn status(&self) -> Result<Status> {
        Ok(self.through_api_server(&Hello::Status).await?.0)
    }

    pub(super) async fn through_api_server<T: DeserializeOwned>(
        &self,
        hello: &Hello,
    ) -> Result<(T, Box<dyn Connection>)> {
        let namespace = &self.namespace;
        let forward = port_forward::connect(&self.client, namespace, GATEWAY_POD, FORWARDED_PORT);
        let connection = client::with_deadline(forward).await.map_err(|error| {
            let remedy = match client::status_code(&error) {
                Some(403) => "; install the chart there with gateway.enabled, and name this identity in gateway.nodes",
                Some(404) => "; install the chart there with gateway.enabled",
                _ => "",
            };
            let cause = client::explain(&error);
            client::describe_as(
                format!("cannot forward a port to pod {namespace}/{GATEWAY_POD}: {cause}{remedy}"),
                error,
            )
        })?;
        greet(connection, hello).await
    }

    pub(crate) async fn by_tls<T: DeserializeOwned>(
        &self,
        address: &str,
        hello: &Hello,
    ) -> Result<(T, Box<dyn Connection>)> {
        let mut roots = RootCertStore::empty();
        roots.add(self.status().await?.certificate.0.into()).context("the gateway's certificate")?;
        let config = ClientConfig::builder_with_provider(outrigger_api::crypto())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let connect = async {
            let socket = TcpStream::connect(address).await?;
            socket.set_nodelay(true)?;
            anyhow::Ok(TlsConnector::from(Arc::new(config)).connect(ServerName::try_from(TLS_NAME)?, socket).await?)
        };
        let connection = timeout(HELLO_TIMEOUT / 3, connect).await.context("no answer").flatten();
        greet(
            Box::new(connection.with_context(|| format!("cannot reach the gateway at --gateway-address {address}"))?),
            hello,
        )
        .await
    }
}

//! The two ports that nodes dial, and the first words on each connection.

use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::ByteString;
use outrigger_api::{Unauthenticated, UnauthenticatedConnection};
use outrigger_contract::Connection;
use outrigger_tunnel::message;
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::Gateway;
use crate::network::protocol::{FORWARDED_PORT, HELLO_TIMEOUT, Hello, Status, TLS_NAME, VERSION, Welcome};
use crate::server::listen;

pub(crate) struct Listeners {
    forwarded: TcpListener,
    direct: TcpListener,
    tls: TlsAcceptor,
    certificate: Vec<u8>,
}

/// The next connection, with Nagle's algorithm off.
pub(super) async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok((socket, peer)) if socket.set_nodelay(true).is_ok() => {
                return (socket, SocketAddr::new(peer.ip().to_canonical(), peer.port()));
            }
            Ok(_) => {}
            // No file descriptor is left, most likely.
            Err(_) => sleep(Duration::from_millis(250)).await,
        }
    }
}

/// The outcome of `greeting`, unless it takes too long or its connection must make room for another.
pub(super) async fn unless_late<T>(
    share: UnauthenticatedConnection,
    greeting: impl Future<Output = io::Result<T>>,
) -> Option<T> {
    tokio::select! {
        outcome = timeout(HELLO_TIMEOUT, greeting) => outcome.ok()?.ok(),
        () = share.must_close() => None,
    }
}

impl Listeners {
    /// The key lives only in this process. Nodes learn the certificate through the API server.
    pub(crate) fn bind(tls_port: u16) -> Result<Self> {
        let own = rcgen::generate_simple_self_signed([TLS_NAME.to_owned()])?;
        let key = PrivatePkcs8KeyDer::from(own.signing_key.serialize_der()).into();
        let config = ServerConfig::builder_with_provider(outrigger_api::crypto())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![own.cert.der().clone()], key)?;
        let bind =
            |ip: Ipv4Addr, port| listen((ip, port).into()).with_context(|| format!("cannot listen on port {port}"));
        Ok(Self {
            forwarded: bind(Ipv4Addr::LOCALHOST, FORWARDED_PORT)?,
            direct: bind(Ipv4Addr::UNSPECIFIED, tls_port)?,
            tls: TlsAcceptor::from(Arc::new(config)),
            certificate: own.cert.der().to_vec(),
        })
    }

    pub(crate) async fn serve(self, gateway: Arc<Gateway>) -> Infallible {
        let this = Arc::new(self);
        let serve = async |listener: &TcpListener, is_direct: bool| {
            let unauthenticated = Arc::new(Unauthenticated::default());
            loop {
                let (socket, peer) = accept(listener).await;
                let share = unauthenticated.add(peer.ip()).await;
                tokio::spawn(this.clone().serve_connection(gateway.clone(), socket, share, is_direct));
            }
        };
        tokio::select! {
            never = serve(&this.forwarded, false) => never,
            never = serve(&this.direct, true) => never,
        }
    }

    async fn serve_connection(
        self: Arc<Self>,
        gateway: Arc<Gateway>,
        socket: TcpStream,
        share: UnauthenticatedConnection,
        is_direct: bool,
    ) {
        let greeting = async {
            let mut connection: Box<dyn Connection> =
                if is_direct { Box::new(self.tls.accept(socket).await?) } else { Box::new(socket) };
            let refusal = match message::receive(&mut connection).await? {
                Hello::Status => {
                    // Anyone may reach the TLS port, and learns only that it works.
                    let status = (!is_direct).then(|| self.status(&gateway));
                    message::send(&mut connection, &Ok::<_, String>(status)).await?;
                    return connection.shutdown().await.map(|()| None);
                }
                Hello::Node { version: VERSION, name, secret } => match gateway.nodes.admit(&name, &secret).await {
                    Ok(node) => {
                        let welcome = Welcome { kubelet: node.kubelet, ranges: gateway.ranges.clone() };
                        message::send(&mut connection, &Ok::<_, String>(welcome)).await?;
                        return Ok(Some((node, connection)));
                    }
                    Err(refusal) => refusal,
                },
                Hello::Node { version, .. } => {
                    format!("it speaks version {VERSION}, and the node {version}: upgrade the older")
                }
            };
            message::send(&mut connection, &Err::<(), _>(refusal)).await?;
            connection.shutdown().await.map(|()| None)
        };
        if let Some(Some((node, connection))) = unless_late(share, greeting).await {
            gateway.serve_node(node, connection).await;
        }
    }

    fn status(&self, gateway: &Gateway) -> Status {
        let (certificate, ranges) = (ByteString(self.certificate.clone()), gateway.ranges.clone());
        let (free_stand_ins, shortage) = gateway.pool.status();
        Status { version: VERSION, certificate, ranges, free_stand_ins, shortage }
    }
}

//! A TCP proxy between one node and the real API server, which a test can cut.

use anyhow::Result;
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::{Backend, Cluster, HOST, Node, free_port};

/// Passes bytes on while it is open. While it is cut it closes every connection, old or new.
pub(crate) struct Proxy {
    pub(super) port: u16,
    is_open: watch::Sender<bool>,
    _relay: AbortOnDropHandle<()>,
}

impl Proxy {
    pub(crate) fn cut(&self) {
        self.is_open.send_replace(false);
    }

    pub(crate) fn restore(&self) {
        self.is_open.send_replace(true);
    }
}

impl Cluster {
    /// A `local` node that reaches the API server through a proxy of its own.
    pub(crate) async fn proxied_node(&self) -> Result<(Node, Proxy)> {
        let (node, proxy) = self.proxied().await?;
        Ok((node.start().await?, proxy))
    }

    /// The same, not started yet.
    pub(crate) async fn proxied(&self) -> Result<(super::NodeBuilder<'_>, Proxy)> {
        let proxy = self.proxy().await?;
        Ok((self.node(Backend::Local).name(&format!("proxied-{}", proxy.port)).through(&proxy), proxy))
    }

    pub(crate) async fn proxy(&self) -> Result<Proxy> {
        let (port, is_open) = (free_port(), watch::Sender::new(true));
        let relay = relay(TcpListener::bind((HOST, port)).await?, self.port, is_open.subscribe());
        Ok(Proxy { port, is_open, _relay: AbortOnDropHandle::new(tokio::spawn(relay)) })
    }
}

async fn relay(listener: TcpListener, server_port: u16, is_open: watch::Receiver<bool>) {
    while let Ok((mut near, _)) = listener.accept().await {
        let mut is_open = is_open.clone();
        tokio::spawn(async move {
            let pass =
                async { copy_bidirectional(&mut near, &mut TcpStream::connect((HOST, server_port)).await?).await };
            tokio::select! {
                biased;
                _ = is_open.wait_for(|is_open| !is_open) => {}
                _ = pass => {}
            }
        });
    }
}

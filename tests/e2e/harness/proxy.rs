//! A TCP proxy between one node and the real API server, which a test can cut.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::{Backend, Cluster, HOST, Node, free_port};

/// Passes bytes on while it is open. While it is cut it closes every connection, old or new.
pub(crate) struct Proxy {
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
        let port = free_port();
        let name = format!("proxied-{port}");
        let is_open = watch::Sender::new(true);
        let relay = relay(TcpListener::bind((HOST, port)).await?, self.port, is_open.subscribe());
        let proxy = Proxy { is_open, _relay: AbortOnDropHandle::new(tokio::spawn(relay)) };
        let kubeconfig: PathBuf = self.user(&format!("system:node:{name}"), "system:nodes")?.kubeconfig;
        let direct = fs::read_to_string(&kubeconfig)?;
        fs::write(&kubeconfig, direct.replace(&format!("{HOST}:{}", self.port), &format!("{HOST}:{port}")))?;
        let node = self.node(Backend::Local).name(&name).flag(format!("--kubeconfig={}", kubeconfig.display()));
        Ok((node, proxy))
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

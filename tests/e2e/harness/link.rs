//! A node's own way to the real API server, which a test can cut.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::{Backend, Cluster, HOST, Node, free_port};

/// Passes bytes on while it is whole. While it is cut it closes every connection, old or new.
pub(crate) struct Link {
    whole: watch::Sender<bool>,
    _relay: AbortOnDropHandle<()>,
}

impl Link {
    pub(crate) fn cut(&self) {
        self.whole.send_replace(false);
    }

    pub(crate) fn mend(&self) {
        self.whole.send_replace(true);
    }
}

impl Cluster {
    /// A `local` node that reaches the API server through a link of its own.
    pub(crate) async fn linked_node(&self) -> Result<(Node, Link)> {
        let port = free_port();
        let name = format!("linked-{port}");
        let whole = watch::Sender::new(true);
        let relay = relay(TcpListener::bind((HOST, port)).await?, self.port, whole.subscribe());
        let link = Link { whole, _relay: AbortOnDropHandle::new(tokio::spawn(relay)) };
        let kubeconfig: PathBuf = self.user(&format!("system:node:{name}"), "system:nodes")?.kubeconfig;
        let direct = fs::read_to_string(&kubeconfig)?;
        fs::write(&kubeconfig, direct.replace(&format!("{HOST}:{}", self.port), &format!("{HOST}:{port}")))?;
        let node = self.node(Backend::Local).name(&name).flag(format!("--kubeconfig={}", kubeconfig.display()));
        Ok((node.start().await?, link))
    }
}

async fn relay(listener: TcpListener, server_port: u16, whole: watch::Receiver<bool>) {
    while let Ok((mut near, _)) = listener.accept().await {
        let mut whole = whole.clone();
        tokio::spawn(async move {
            let pass =
                async { copy_bidirectional(&mut near, &mut TcpStream::connect((HOST, server_port)).await?).await };
            tokio::select! {
                biased;
                _ = whole.wait_for(|whole| !whole) => {}
                _ = pass => {}
            }
        });
    }
}

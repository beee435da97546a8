//! A real HTTP proxy, which asks for a password.

use std::fs;

use anyhow::Result;
use tokio::net::TcpStream;

use super::{Cluster, HOST, Launch, Program, free_port, is_root, log_file, scratch};

pub(crate) struct HttpProxy {
    pub(crate) url: String,
    pub(crate) program: Program,
}

impl HttpProxy {
    pub(crate) const PASSWORD: &str = "open-sesame";

    pub(crate) async fn start() -> Result<Self> {
        let (folder, port, password) = (scratch("tinyproxy"), free_port(), Self::PASSWORD);
        fs::write(folder.join("settings"), format!("Port {port}\nListen {HOST}\nBasicAuth node {password}\n"))?;
        fs::write(folder.join("hosts"), format!("{HOST} kubernetes.default.svc\n"))?;
        let script = r#"mount --bind "$0/hosts" /etc/hosts; exec tinyproxy -d -c "$0/settings""#;
        let namespaces = if is_root() { "-m" } else { "-mr" };
        let launch =
            Launch::new("unshare", log_file("tinyproxy")).args([namespaces, "sh", "-ec", script]).args([folder]);
        let program = launch.start().await?;
        Program::wait_until(&[&program], async || TcpStream::connect((HOST, port)).await.is_ok()).await?;
        Ok(Self { url: format!("http://node:{password}@{HOST}:{port}"), program })
    }

    /// A URL of the API server whose name only the proxy can resolve.
    pub(crate) fn server(cluster: &Cluster) -> String {
        format!("https://kubernetes.default.svc:{}", cluster.port)
    }
}

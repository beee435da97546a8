//! Control planes: one that all tests share, and private ones for tests that break or reconfigure theirs.

use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::Result;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::namespaces::{HOST, free_port, log_folder, scratch};
use super::node::{Backend, NodeBuilder};
use super::{Shared, output, queued, until, within};
use outrigger_control_plane::{ControlPlane, Options, Program, answers};

/// A start takes seconds of CPU, which the other tests' deadlines would pay for.
static PRIVATE_CLUSTERS: Semaphore = Semaphore::const_new(3);

/// Hold it while a control plane of the test's own runs.
pub(crate) async fn cluster_permit() -> Result<SemaphorePermit<'static>> {
    Ok(queued(PRIVATE_CLUSTERS.acquire()).await?)
}

pub(crate) async fn two_cluster_permits() -> Result<SemaphorePermit<'static>> {
    Ok(queued(PRIVATE_CLUSTERS.acquire_many(2)).await?)
}

/// The control plane that all tests share.
pub(crate) async fn shared() -> Result<&'static Cluster> {
    static CLUSTER: Shared<Cluster> = Shared::new();
    // Off by default in 1.34, and unknown before.
    let gates: &[&str] =
        if kubernetes_minor() >= 34 { &["--feature-gates=ContainerRestartRules=true,EnvFiles=true"] } else { &[] };
    CLUSTER.get(Cluster::start("shared-cluster", 6443, [gates, &[]], None)).await
}

/// The 34 of the tests' Kubernetes 1.34.3.
pub(super) fn kubernetes_minor() -> u32 {
    static MINOR: LazyLock<u32> = LazyLock::new(|| {
        let ran = std::process::Command::new("kube-apiserver").arg("--version").output().expect("kube-apiserver");
        String::from_utf8_lossy(&ran.stdout).split('.').nth(1).and_then(|it| it.parse().ok()).expect("a version")
    });
    *MINOR
}

/// A client certificate, and a kubeconfig with it.
#[derive(Clone, Debug)]
pub(crate) struct Identity {
    pub(crate) kubeconfig: PathBuf,
    pub(crate) certificate: PathBuf,
    pub(crate) key: PathBuf,
}

impl Identity {
    /// The text of a kubeconfig that needs no other file.
    pub(crate) async fn flattened(&self) -> Result<String> {
        let kubeconfig = format!("--kubeconfig={}", self.kubeconfig.display());
        output("kubectl", &[&kubeconfig, "config", "view", "--flatten", "--output=json"]).await
    }
}

/// Whether the API server lets `client` read `path`.
pub(crate) async fn may_get(client: &kube::Client, path: &str) -> Result<bool> {
    match within(path, client.request_text(http::Request::get(path).body(Vec::new())?)).await? {
        Ok(_) => Ok(true),
        Err(kube::Error::Api(status)) if status.code == 403 => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// A control plane, which ends when it is dropped.
pub(crate) struct Cluster {
    /// Has full rights.
    pub(crate) client: kube::Client,
    /// Has full rights.
    pub(crate) kubeconfig: PathBuf,
    /// The CA of the API server, of its clients, and of approved signing requests.
    pub(crate) ca_file: PathBuf,
    /// The API server's port on [`HOST`].
    pub(crate) port: u16,
    plane: ControlPlane,
    _permit: Option<SemaphorePermit<'static>>,
}

impl Cluster {
    /// A control plane of the test's own. `{ca}` in a flag for its API server stands for [`Self::ca_file`].
    pub(crate) async fn private(api_server_flags: &[&str]) -> Result<Self> {
        Self::private_with(api_server_flags, &[]).await
    }

    pub(crate) async fn private_with(api_server_flags: &[&str], controller_manager_flags: &[&str]) -> Result<Self> {
        let permit = cluster_permit().await?;
        Self::start("cluster", free_port(), [api_server_flags, controller_manager_flags], Some(permit)).await
    }

    /// Two of them. A test that waited for each in turn could hold one for ever.
    pub(crate) async fn pair() -> Result<[Self; 2]> {
        let mut permits = two_cluster_permits().await?;
        let start = |permit| Self::start("cluster", free_port(), [&[], &[]], permit);
        Ok([start(permits.split(1)).await?, start(Some(permits)).await?])
    }

    async fn start(
        name: &str,
        port: u16,
        flags: [&[&str]; 2],
        permit: Option<SemaphorePermit<'static>>,
    ) -> Result<Self> {
        let [api_server_flags, controller_manager_flags] =
            flags.map(|flags| flags.iter().map(|&flag| flag.to_owned()).collect());
        let plane = ControlPlane::start(&Options {
            state: scratch(name),
            logs: log_folder(name)?,
            address: (HOST, port).into(),
            etcd_ports: [free_port(), free_port()],
            api_server_flags,
            controller_manager_flags,
        })
        .await?;
        let ca_file = plane.issuer.authority.pair.certificate.clone();
        Ok(Self {
            client: plane.client.clone(),
            kubeconfig: plane.kubeconfig.clone(),
            ca_file,
            port,
            plane,
            _permit: permit,
        })
    }

    /// Credentials for any user. The group `system:masters` has full rights.
    pub(crate) fn user(&self, name: &str, group: &str) -> Result<Identity> {
        let pair = self.plane.issuer.client(name, group)?;
        Ok(Identity { kubeconfig: self.plane.issuer.kubeconfig(&pair)?, certificate: pair.certificate, key: pair.key })
    }

    /// The files of a certificate and key for a server on [`HOST`], from the cluster's CA.
    pub(crate) fn serving_certificate(&self, name: &str) -> Result<(PathBuf, PathBuf)> {
        let pair = self.plane.issuer.authority.issue(name, None, &[HOST.to_string()])?;
        Ok((pair.certificate, pair.key))
    }

    pub(crate) fn api_server(&self) -> &Program {
        &self.plane.api_server
    }

    /// Starts the API server anew, and then the scheduler and the controllers, which might else back off for minutes.
    pub(crate) async fn restart_api_server(&self) -> Result<()> {
        let [etcd, scheduler, manager] = &self.plane.others;
        scheduler.kill().await;
        manager.kill().await;
        // On a busy machine it may miss a deadline of its own start, and exit.
        for tries_left in (0..3).rev() {
            self.api_server().start().await?;
            match Program::wait_until(&[etcd, self.api_server()], async || answers(&self.client, "/readyz").await).await
            {
                Err(_) if tries_left > 0 => {}
                Err(error) => return Err(error),
                Ok(()) => break,
            }
        }

        scheduler.start().await?;
        manager.start().await
    }

    /// Waits until the API server is ready.
    pub(crate) async fn ready(&self) -> Result<()> {
        Program::wait_until(&self.plane.programs(), async || answers(&self.client, "/readyz").await).await
    }

    /// Runs kubectl with full rights. It must succeed.
    pub(crate) async fn kubectl(&self, args: &[&str]) -> Result<String> {
        let kubeconfig = format!("--kubeconfig={}", self.kubeconfig.display());
        output("kubectl", &[&[kubeconfig.as_str()], args].concat()).await
    }

    /// Waits until a right that has just been granted has taken effect. `question` is for `kubectl auth can-i`.
    pub(crate) async fn granted(&self, namespace: &str, account: &str, question: &[&str]) -> Result<()> {
        let account = format!("--as=system:serviceaccount:{namespace}:{account}");
        let ask = async || self.kubectl(&[&["auth", "can-i", &account], question].concat()).await;
        until(&format!("the right to {question:?}"), ask, |_| true).await.map(drop)
    }

    /// A node of the test's own.
    pub(crate) fn node(&self, backend: Backend) -> NodeBuilder<'_> {
        NodeBuilder::new(self, backend)
    }
}

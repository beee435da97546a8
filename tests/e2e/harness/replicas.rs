//! Two processes that share a node under `--leader-elect`.

use anyhow::{Context, Result};
use outrigger_control_plane::ControlPlane;
use serde_json::Value;

use super::{Node, NodeBuilder, free_port, until};

pub(crate) struct Replicas(pub(crate) [Node; 2]);

impl Replicas {
    pub(crate) async fn start<'a>(builder: impl Fn(usize) -> NodeBuilder<'a>) -> Result<Self> {
        let name = format!("replicated-{}", free_port());
        let spawn = |index| builder(index).name(&name).flag("--leader-elect").spawn();
        let first = spawn(0).await?;
        ControlPlane::node_ready(&first.client, &name, &first.program).await?;
        let second = spawn(1).await?;
        until("a standby", async || Ok(second.program.log()), |log| log.contains("this replica")).await?;
        Ok(Self([first, second]))
    }

    /// Starts each that has ended, as its service manager would. A stall of the machine may end a leader at any time.
    pub(crate) async fn supervise(&self) -> Result<()> {
        for replica in self.0.iter().filter(|replica| replica.program.ensure_running().is_err()) {
            replica.program.start().await?;
        }
        Ok(())
    }

    pub(crate) async fn node(&self) -> Result<Value> {
        let request = http::Request::get(format!("/api/v1/nodes/{}", self.0[0].name)).body(Vec::new())?;
        Ok(super::within("the Node", self.0[0].client.request(request)).await??)
    }

    /// The one whose port the Node has, and then the other.
    pub(crate) async fn by_role(&self) -> Result<[&Node; 2]> {
        let port = self.node().await?["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"].take();
        let leader = self.0.iter().position(|replica| port == replica.port).context("the Node has neither's port")?;
        Ok([&self.0[leader], &self.0[1 - leader]])
    }

    pub(crate) async fn led_by(&self, replica: &Node) -> Result<()> {
        let leader = async || Ok(self.by_role().await?[0].port);
        until("the standby to take over", leader, |port| *port == replica.port).await.map(drop)
    }
}

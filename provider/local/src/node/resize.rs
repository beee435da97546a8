//! Changing the CPU and memory of a running pod.

use std::io;

use outrigger_contract::k8s::{Container, PodSpec};
use outrigger_contract::{AttemptId, Result};
use outrigger_fs::{Context, unless_missing};

use crate::node::container_config::{self, pod_wide};
use crate::node::pod::Pod;
use crate::protocol::Request;
use crate::protocol::records::{PodDir, attempt_name};

impl Pod {
    /// The node writes the cgroups itself, so this works with a shim of any release.
    pub(super) async fn resize(&self, spec: &PodSpec, running: &[(AttemptId, Container)]) -> Result<()> {
        self.update_cgroups(spec, running).await?;
        // A shim of release 0.1 refuses this, and has no use for it.
        self.ask(Request::Resized, &[]).await.map(drop)
    }

    pub(super) async fn update_cgroups(&self, spec: &PodSpec, running: &[(AttemptId, Container)]) -> Result<()> {
        let of_pod = pod_wide::limits(spec);
        let limits = |(id, container): &(AttemptId, Container)| {
            (id.clone(), container_config::limits(container.resources.as_ref()))
        };
        let running: Vec<_> = running.iter().map(limits).collect();
        let resize = move |dir: &PodDir| -> io::Result<()> {
            let record = dir.read_record()?.ok_or_else(|| io::Error::other("the pod's folder was deleted"))?;
            let Some(pod) = record.cgroup else { return Ok(()) };
            let of_container = |(id, limits): (AttemptId, _)| {
                (pod.child(&attempt_name(&id)), limits, format!("container {}", id.container))
            };
            let all: Vec<_> =
                running.into_iter().map(of_container).chain([(pod.clone(), of_pod, "the pod".into())]).collect();
            // A container that has just ended has no cgroup.
            for (cgroup, limits, name) in &all {
                unless_missing(cgroup.check_memory_use(*limits)).context(format_args!("cannot resize {name}"))?;
            }
            for (cgroup, limits, name) in &all {
                unless_missing(cgroup.update(*limits)).context(format_args!("cannot resize {name}"))?;
            }
            Ok(())
        };
        Ok(self.with_dir(resize).await?)
    }
}

//! Making or adopting a pod's sandbox, and starting containers in it.

use std::collections::HashMap;
use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use outrigger_contract::k8s::PodSpec;
use outrigger_contract::{
    AttemptId, ContainerSpec, Error, Event, Exit, Image, Manifest, Reporter, Result, Sandbox, SandboxSpec, Signal,
    Started, Volume, VolumeSource,
};
use outrigger_fs::Context;
use outrigger_fs::blocking;
use parking_lot::Mutex;

use crate::linux::paths;
use crate::node::container_config::{self, pod_wide};
use crate::node::pod::{self, Pod, sandbox_not_running, unexpected};
use crate::node::policy;
use crate::node::settings::Network;
use crate::node::shared_network::SharedNetwork;
use crate::node::stop_signal::stop_signal;
use crate::node::volumes;
use crate::node::volumes::ChangePolicy;
use crate::protocol::records::{self, PodRecord};
use crate::protocol::wire;
use crate::protocol::{Bind, ContainerConfig, PidNamespace, Reply, Request, SandboxConfig};

pub(crate) struct LocalSandbox {
    pod: Arc<Pod>,
    manifest: Manifest,
    reporter: Arc<dyn Reporter>,
    ips: Vec<IpAddr>,
    /// Where the shim finds each volume that has been provided.
    volumes: Mutex<HashMap<String, PathBuf>>,
    claims: Mutex<Vec<Arc<Path>>>,
}

fn spec_of(manifest: &Manifest) -> Box<PodSpec> {
    Box::new(manifest.parse().spec.clone().unwrap_or_default())
}

/// Names become parts of paths. The API server checks them too, but a manifest may come from a file.
pub(crate) fn check_name(name: &str) -> Result<()> {
    if (1..=63).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
        return Ok(());
    }
    Err(Error::rejected(format!("{name:?} cannot name a container or volume: use 1 to 63 letters, digits and dashes")))
}

impl LocalSandbox {
    pub(crate) async fn open(pod: Arc<Pod>, spec: &SandboxSpec) -> Result<Self> {
        if pod.node.settings.network == Network::Host {
            pod.shared_network.get_or_init(|| SharedNetwork::new(spec));
        }
        let ips = {
            let _guard = pod.shim_lock.lock().await;
            match pod.hello().await?.and_then(|hello| hello.ips) {
                Some(ips) => ips,
                None => create(&pod, spec).await?,
            }
        };
        let (manifest, reporter) = (spec.manifest.clone(), spec.reporter.clone());
        Ok(Self { pod, manifest, reporter, ips, volumes: Mutex::default(), claims: Mutex::default() })
    }

    /// Gives a claim's folder to `group`. Once containers have run, the modes that they have set stay.
    async fn prepare_claim(&self, path: &Path, group: Option<u32>) -> Result<()> {
        let policy = spec_of(&self.manifest).security_context.and_then(|context| context.fs_group_change_policy);
        let has_begun = group.is_some() && self.pod.attempts().await?.iter().any(|attempt| !attempt.sandbox_gone);
        let group = group.filter(|_| !has_begun);
        let (hold, was_in_use) = self.pod.node.claims.hold(path);
        let only_on_mismatch = was_in_use || policy.as_deref() == Some("OnRootMismatch");
        let walk = if only_on_mismatch { ChangePolicy::OnMismatch } else { ChangePolicy::Always };
        let hold = blocking(move || volumes::share(&hold, group, walk).map(|()| hold)).await?;
        self.claims.lock().push(hold);
        Ok(())
    }

    /// The container's config and the stop signal.
    async fn config(&self, spec: &ContainerSpec) -> Result<(ContainerConfig, i32)> {
        let (node, pod) = (self.pod.node.clone(), spec_of(&self.manifest));
        let mut config = container_config::build(&node.host, &pod, spec);
        for mount in &spec.mounts {
            let missing = || container_config::config_error(format!("the volume {:?} is not ready", mount.volume));
            let source = self.volumes.lock().get(&mount.volume).cloned().ok_or_else(missing)?;
            let (sub_path, target) = (mount.sub_path.clone(), container_config::absolute(&mount.path));
            let device = node.settings.devices.contains(&source);
            config.binds.push(Bind { source, sub_path, target, read_only: mount.read_only, device });
        }
        if spec.attempt.number == 0 {
            for note in policy::unenforced(&node.host, &pod, &spec.container, &config) {
                self.reporter.event(Event::warning("NotEnforced", note).of(spec.attempt.container.clone()));
            }
        }
        if &*spec.image.id == Image::HOST {
            config.hidden = node.private.clone();
            return Ok((config, stop_signal(None)));
        }
        let (image, uid) = (spec.image.id.clone(), self.pod.uid.clone());
        let checkout = blocking(move || node.images.checkout(&image, &uid)).await;
        // "Not found" would be taken to be about the sandbox.
        let checkout = checkout
            .map_err(|error| Error::retry(error.to_string()).with_reason("CreateContainerError").with_source(error))?;
        (config.layers, config.image_volumes) = (Some(checkout.layers), checkout.volumes);
        Ok((config, stop_signal(checkout.stop_signal.as_deref())))
    }
}

/// Makes a sandbox, in place of whatever is left of an earlier one, and returns its addresses.
async fn create(pod: &Arc<Pod>, sandbox: &SandboxSpec) -> Result<Vec<IpAddr>> {
    let (node, spec) = (&pod.node, spec_of(&sandbox.manifest));
    let network = if spec.host_network == Some(true) { Network::Host } else { node.settings.network };
    if network == Network::Host {
        policy::check_shared_ports(&spec)?;
    }
    let sandbox_config = SandboxConfig {
        id: RandomState::new().hash_one(jiff::Timestamp::now()),
        dir: pod.dir.0.clone(),
        hostname: sandbox.hostname.clone(),
        rootless: node.host.rootless,
        own_network: network != Network::Host,
        own_ipc: spec.host_ipc != Some(true),
        processes: match (spec.host_pid, spec.share_process_namespace) {
            (Some(true), _) => PidNamespace::Machine,
            (_, Some(true)) => PidNamespace::Pod,
            _ => PidNamespace::Container,
        },
        sysctls: policy::sysctls(&spec, network != Network::Host)?,
        cgroup: node.cgroup_of(&pod.uid),
        runtime: node.host.runtime.clone(),
        rotation: node.settings.rotation()?,
    };
    pod.tear_down_sandbox().await?;
    let record = PodRecord { pod: sandbox.manifest.id().clone(), cgroup: sandbox_config.cgroup.clone() };
    let (owner, limits) = (pod.clone(), pod_wide::limits(&spec));
    #[expect(clippy::disallowed_methods, reason = "`with_dir` runs it on a blocking thread")]
    let listener = pod
        .with_dir(move |dir| {
            fs::create_dir_all(&dir.0).context(dir.0.display())?;
            records::write(&dir.record(), &record)?;
            record.cgroup.map_or(Ok(()), |cgroup| cgroup.create_pod(limits))?;
            owner.listen()
        })
        .await?;

    // Connected first, so that a shim that fails has someone to tell.
    let channel = pod.connect()?.ok_or_else(sandbox_not_running)?;
    node.spawner.spawn(&sandbox_config, listener.as_fd()).await?;
    drop(listener);
    let shim = match pod::round_trip(channel, Request::Hello, &[]).await?.map(|answer| answer.reply) {
        Some(Reply::Hello(hello)) => hello,
        Some(other) => return Err(unexpected(&other)),
        None => return Err(Error::retry("the pod's shim ended as it started")),
    };
    let mut ips = Vec::new();
    if network == Network::Cni {
        let ports: Vec<_> =
            spec.containers.into_iter().flat_map(|container| container.ports.unwrap_or_default()).collect();
        let namespace = crate::linux::procfs::network_namespace(shim.pid).context("the pod's network namespace")?;
        let path = paths::public_path_of(&namespace);
        ips = node.cni()?.add(sandbox.manifest.id(), &path, &ports, &pod.dir.network()).await?;
    }
    pod.ask(Request::Ready { ips: ips.clone() }, &[]).await?.ok_or_else(sandbox_not_running)?;
    Ok(ips)
}

#[async_trait]
impl Sandbox for LocalSandbox {
    fn ips(&self) -> Vec<IpAddr> {
        self.ips.clone()
    }

    async fn provide(&self, volume: &Volume) -> Result<()> {
        check_name(&volume.name)?;
        let rootless = self.pod.node.host.rootless;
        let (name, group, sticky) = (&volume.name, volume.group.filter(|_| !rootless), volume.sticky);
        let in_memory = |own, bytes| self.pod.fetch(Request::Volume { name: name.clone(), own, bytes });
        let path = match volume.source.clone() {
            VolumeSource::Files(mut files) => {
                files.iter_mut().for_each(|file| file.owner = file.owner.filter(|_| !rootless));
                let folder = in_memory(false, None).await?;
                blocking(move || volumes::files(&paths::path_of(&folder), &files, group, sticky)).await?;
                self.pod.dir.memory_volume(name)
            }
            VolumeSource::Scratch { memory: true, limit_bytes } => {
                let folder = in_memory(true, limit_bytes).await?;
                blocking(move || volumes::share(&paths::path_of(&folder), group, ChangePolicy::OnMismatch)).await?;
                self.pod.dir.memory_volume(name)
            }
            VolumeSource::Scratch { .. } => {
                let path = self.pod.dir.scratch().join(name);
                blocking(move || volumes::scratch(&path, group).map(|()| path)).await?
            }
            VolumeSource::HostPath { path, kind } => {
                blocking(move || outrigger_fs::prepare_host_path(&path, &kind).map(|()| path)).await?
            }
            VolumeSource::Claim(path) => self.prepare_claim(&path, group).await.map(|()| path)?,
            _ => return Err(Error::unsupported("this kind of volume")),
        };
        self.volumes.lock().insert(name.clone(), path);
        Ok(())
    }

    async fn start(&self, spec: &ContainerSpec) -> Result<Started> {
        let (id, dir) = (&spec.attempt, &self.pod.dir);
        check_name(&id.container)?;
        let reply = if self.pod.spent(id).await? {
            self.pod.ask(Request::Inspect { attempt: id.clone() }, &[]).await?
        } else {
            let (config, stop) = self.config(spec).await?;
            let request = Request::Start { attempt: id.clone(), target: spec.target.clone(), stop };
            self.pod.ask(request, &[wire::pack(&config)?.as_fd()]).await?
        };
        let exit = match reply.map(|answer| answer.reply) {
            Some(Reply::Running) => None,
            Some(Reply::Ended(exit)) => Some(exit),
            Some(Reply::Failed(why)) if why.misconfigured => return Err(container_config::config_error(why.message)),
            Some(Reply::Failed(why)) => return Err(Error::retry(why.message).with_reason("CreateContainerError")),
            _ => {
                // If the shim has died, this waits until its helper has too, and can write no intent any more.
                let exit = self.pod.exit(id, false).await?;
                if !self.pod.spent(id).await? {
                    return Err(sandbox_not_running());
                }
                exit
            }
        };
        if id.number > 0 {
            let (dir, id) = (dir.clone(), id.clone());
            // What this fails to delete goes with the pod.
            tokio::task::spawn_blocking(move || dir.prune(&id));
        }
        match exit {
            Some(exit) if &*exit.reason == "StartError" => Err(Error::rejected(exit.message)),
            _ => Ok(Started::at(self.pod.intent(id).await?.at)),
        }
    }

    async fn wait(&self, attempt: &AttemptId) -> Result<Exit> {
        check_name(&attempt.container)?;
        self.pod.wait(attempt).await
    }

    async fn signal(&self, attempt: &AttemptId, signal: Signal) -> Result<()> {
        let request = Request::Signal { attempt: attempt.clone(), kill: signal == Signal::Kill };
        match self.pod.ask(request, &[]).await?.map(|answer| answer.reply) {
            None | Some(Reply::Done) => Ok(()),
            Some(other) => Err(unexpected(&other)),
        }
    }

    async fn destroy(&self) -> Result<()> {
        self.pod.destroy(false).await
    }
}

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
use parking_lot::Mutex;

use crate::files::blocking;
use crate::plan::{self, pod_wide};
use crate::pod::{self, Pod, lost, unexpected};
use crate::protocol::{Bind, Plan, Processes, Reply, Request, Setup};
use crate::settings::Network;
use crate::state::{self, PodRecord};
use crate::sys::Context;
use crate::volumes::Walk;
use crate::{policy, tree, volumes, wire};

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
        let ips = {
            let _turn = pod.turn.lock().await;
            match pod.hello().await?.and_then(|hello| hello.ips) {
                Some(ips) => ips,
                None => create(&pod, spec).await?,
            }
        };
        let (manifest, reporter) = (spec.manifest.clone(), spec.reporter.clone());
        Ok(Self { pod, manifest, reporter, ips, volumes: Mutex::default(), claims: Mutex::default() })
    }

    /// Gives a claim's folder to `group`. Once containers have run, the modes that they have set stay.
    async fn take_claim(&self, path: &Path, group: Option<u32>) -> Result<()> {
        let policy = spec_of(&self.manifest).security_context.and_then(|context| context.fs_group_change_policy);
        let has_begun = group.is_some() && self.pod.attempts().await?.iter().any(|attempt| !attempt.sandbox_gone);
        let group = group.filter(|_| !has_begun);
        let (hold, was_in_use) = self.pod.node.claims.hold(path);
        let is_spared = was_in_use || policy.as_deref() == Some("OnRootMismatch");
        let walk = if is_spared { Walk::OnMismatch } else { Walk::Always };
        let hold = blocking(move || Ok(volumes::share(&hold, group, walk).map(|()| hold)?)).await?;
        self.claims.lock().push(hold);
        Ok(())
    }

    /// The plan and the stop signal.
    async fn plan(&self, spec: &ContainerSpec) -> Result<(Plan, i32)> {
        let (node, pod) = (self.pod.node.clone(), spec_of(&self.manifest));
        let mut plan = plan::plan(&node.machine, &pod, spec);
        for mount in &spec.mounts {
            let missing = || plan::config_error(format!("the volume {:?} is not ready", mount.volume));
            let source = self.volumes.lock().get(&mount.volume).cloned().ok_or_else(missing)?;
            let (sub_path, target) = (mount.sub_path.clone(), plan::absolute(&mount.path));
            let device = node.settings.devices.contains(&source);
            plan.binds.push(Bind { source, sub_path, target, read_only: mount.read_only, device });
        }
        if spec.attempt.number == 0 {
            for note in policy::unenforced(&node.machine, &pod, &spec.container, &plan) {
                self.reporter.event(Event::warning("NotEnforced", note).of(spec.attempt.container.clone()));
            }
        }
        if &*spec.image.id == Image::HOST {
            plan.hidden = node.private.clone();
            return Ok((plan, plan::stop_signal(None)));
        }
        let (image, uid) = (spec.image.id.clone(), self.pod.uid.clone());
        let checkout = blocking(move || node.images.checkout(&image, &uid)).await;
        // "Not found" would be taken to be about the sandbox.
        let checkout = checkout.map_err(|error| Error::retry(error.to_string()).with_reason("CreateContainerError"))?;
        (plan.layers, plan.image_volumes) = (Some(checkout.layers), checkout.volumes);
        Ok((plan, plan::stop_signal(checkout.stop_signal.as_deref())))
    }
}

/// Makes a sandbox, in place of whatever is left of an earlier one, and returns its addresses.
async fn create(pod: &Pod, sandbox: &SandboxSpec) -> Result<Vec<IpAddr>> {
    let (node, spec) = (&pod.node, spec_of(&sandbox.manifest));
    let network = if spec.host_network == Some(true) { Network::Host } else { node.settings.network };
    if network == Network::Host {
        policy::check_shared_ports(&spec)?;
    }
    let setup = Setup {
        id: RandomState::new().hash_one(jiff::Timestamp::now()),
        dir: pod.dir.0.clone(),
        hostname: sandbox.hostname.clone(),
        rootless: node.machine.rootless,
        own_network: network != Network::Host,
        own_ipc: spec.host_ipc != Some(true),
        processes: match (spec.host_pid, spec.share_process_namespace) {
            (Some(true), _) => Processes::Machine,
            (_, Some(true)) => Processes::Pod,
            _ => Processes::Container,
        },
        sysctls: policy::sysctls(&spec, network != Network::Host)?,
        cgroup: node.cgroup_of(&pod.uid),
        runtime: node.machine.runtime.clone(),
        rotation: node.settings.rotation()?,
    };
    pod.demolish().await?;
    let record = PodRecord { pod: sandbox.manifest.id().clone(), cgroup: setup.cgroup.clone() };
    let (dir, limits) = (pod.dir.clone(), pod_wide::limits(&spec));
    blocking(move || {
        fs::create_dir_all(&dir.0).context(dir.0.display())?;
        state::write(&dir.record(), &record)?;
        Ok(record.cgroup.map_or(Ok(()), |cgroup| cgroup.create_pod(limits))?)
    })
    .await?;

    let listener = pod.listen()?;
    // Connected first, so that a shim that fails has someone to tell.
    let channel = pod.connect()?.ok_or_else(lost)?;
    node.spawner.spawn(&setup, listener.as_fd()).await?;
    drop(listener);
    let shim = match pod::converse(channel, Request::Hello, &[]).await?.map(|answer| answer.reply) {
        Some(Reply::Hello(hello)) => hello,
        Some(other) => return Err(unexpected(&other)),
        None => return Err(Error::retry("the pod's shim ended as it started")),
    };
    let mut ips = Vec::new();
    if network == Network::Cni {
        let ports: Vec<_> =
            spec.containers.into_iter().flat_map(|container| container.ports.unwrap_or_default()).collect();
        let namespace = fs::File::open(format!("/proc/{}/ns/net", shim.pid)).context("the pod's network namespace")?;
        let path = tree::public_path_of(&namespace);
        ips = node.cni()?.add(sandbox.manifest.id(), &path, &ports, &pod.dir.network()).await?;
    }
    pod.ask(Request::Ready { ips: ips.clone() }, &[]).await?.ok_or_else(lost)?;
    Ok(ips)
}

#[async_trait]
impl Sandbox for LocalSandbox {
    fn ips(&self) -> Vec<IpAddr> {
        self.ips.clone()
    }

    async fn provide(&self, volume: &Volume) -> Result<()> {
        check_name(&volume.name)?;
        let rootless = self.pod.node.machine.rootless;
        let (name, group, sticky) = (&volume.name, volume.group.filter(|_| !rootless), volume.sticky);
        let in_memory = |own, bytes| self.pod.fetch(Request::Volume { name: name.clone(), own, bytes });
        let path = match volume.source.clone() {
            VolumeSource::Files(mut files) => {
                files.iter_mut().for_each(|file| file.owner = file.owner.filter(|_| !rootless));
                let folder = in_memory(false, None).await?;
                blocking(move || Ok(volumes::files(&tree::path_of(&folder), &files, group, sticky)?)).await?;
                self.pod.dir.memory_volume(name)
            }
            VolumeSource::Scratch { memory: true, limit_bytes } => {
                let folder = in_memory(true, limit_bytes).await?;
                blocking(move || Ok(volumes::share(&tree::path_of(&folder), group, Walk::OnMismatch)?)).await?;
                self.pod.dir.memory_volume(name)
            }
            VolumeSource::Scratch { .. } => {
                let path = self.pod.dir.scratch().join(name);
                blocking(move || Ok(volumes::scratch(&path, group).map(|()| path)?)).await?
            }
            VolumeSource::HostPath { path, kind } => {
                blocking(move || Ok(volumes::host_path(&path, &kind).map(|()| path)?)).await?
            }
            VolumeSource::Claim(path) => self.take_claim(&path, group).await.map(|()| path)?,
            _ => return Err(Error::unsupported("this kind of volume")),
        };
        self.volumes.lock().insert(name.clone(), path);
        Ok(())
    }

    async fn start(&self, spec: &ContainerSpec) -> Result<Started> {
        let (id, dir) = (&spec.attempt, &self.pod.dir);
        check_name(&id.container)?;
        let reply = if dir.spent(id)? {
            self.pod.ask(Request::Inspect { attempt: id.clone() }, &[]).await?
        } else {
            let (plan, stop) = self.plan(spec).await?;
            let request = Request::Start { attempt: id.clone(), target: spec.target.clone(), stop };
            self.pod.ask(request, &[wire::pack(&plan)?.as_fd()]).await?
        };
        let exit = match reply.map(|answer| answer.reply) {
            Some(Reply::Running) => None,
            Some(Reply::Ended(exit)) => Some(exit),
            Some(Reply::Failed(why)) if why.misconfigured => return Err(plan::config_error(why.message)),
            Some(Reply::Failed(why)) => return Err(Error::retry(why.message).with_reason("CreateContainerError")),
            _ => {
                // If the shim has died, this waits until its helper has too, and can write no intent any more.
                let exit = self.pod.exit(id, false).await?;
                if !dir.spent(id)? {
                    return Err(lost());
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
            _ => Ok(Started::at(dir.attempt(id).intent()?.at)),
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

//! Making or adopting a pod's sandbox, and starting containers in it.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::pin::{Pin, pin};
use std::sync::Arc;

use async_trait::async_trait;
use futures::future::Either;
use outrigger_contract::k8s::{Container, PodSpec};
use outrigger_contract::{
    AttemptId, ContainerSpec, Error, Event, Exit, Image, Manifest, Reporter, Result, Sandbox, SandboxSpec, Signal,
    Started, Volume, VolumeSource,
};
use outrigger_fs::Context;
use outrigger_fs::blocking;
use outrigger_image::{Checkout, Store};
use parking_lot::Mutex;
use tokio::sync::futures::Notified;

use crate::linux::cgroup::Cgroup;
use crate::linux::ids::IdRange;
use crate::linux::{paths, pids};
use crate::node::backend::Node;
use crate::node::cluster_network::ClusterNetwork;
use crate::node::container_config::{self, pod_wide};
use crate::node::folders::Migration;
use crate::node::pod::{Pod, sandbox_not_running, unexpected};
use crate::node::settings::{HandlerRuntime, Network, runtime_of_handler};
use crate::node::shared_network::SharedNetwork;
use crate::node::stop_signal::stop_signal;
use crate::node::teardown::Shutdown;
use crate::node::volumes;
use crate::node::volumes::ChangePolicy;
use crate::node::{devices, logs, policy, seccomp_profile, second_user};
use crate::protocol::records::{PodDir, PodRecord};
use crate::protocol::wire;
use crate::protocol::{Bind, ContainerConfig, Hello, PidNamespace, Reply, Request, SandboxConfig};

pub(crate) struct LocalSandbox {
    pod: Arc<Pod>,
    manifest: Manifest,
    reporter: Arc<dyn Reporter>,
    ips: Vec<IpAddr>,
    ids: IdRange,
    /// By name, the volumes that have been provided.
    volumes: Mutex<HashMap<String, ProvidedVolume>>,
    claims: Mutex<Vec<Arc<Path>>>,
}

#[derive(Clone, Default)]
struct ProvidedVolume {
    /// Where the shim finds it.
    path: PathBuf,
    is_host_path: bool,
    migration: Option<Migration>,
}

/// Whether an attempt can be started.
enum Preparation {
    /// With the image, unless it is the host's.
    Ready(Option<Checkout>),
    Spent,
    /// The sandbox has lost a volume or its tmpfs.
    FilesDeleted,
}

/// Drops `work` as soon as the pod is being destroyed.
async fn unless_destroyed<T>(
    destroying: &mut Pin<&mut Notified<'_>>,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::select! {
        biased;
        () = destroying => Err(Error::retry("the pod is being removed")),
        result = work => result,
    }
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
        if let Some(handler) = &spec.runtime_handler {
            runtime_of_handler(&pod.node.settings.runtime_handlers, handler, HandlerRuntime::Local)?;
        }
        if pod.node.settings.network() == Network::Host {
            pod.shared_network.get_or_init(|| SharedNetwork::new(spec));
        }
        let mut ids = pod.node.host.ids;
        let ips = {
            let mut destroying = pin!(pod.destroying.notified());
            let _guard = pod.shim_lock.lock().await;
            match unless_destroyed(&mut destroying, pod.hello()).await? {
                Some(Hello { ips: Some(ips), has_router, has_subordinate_ids, .. }) => {
                    if ids.is_subordinate() && !has_subordinate_ids {
                        ids = IdRange::SINGLE;
                    }
                    // After a change of the setting, the pod keeps running without its network.
                    if let ([IpAddr::V4(address)], true, Ok(cluster)) = (&ips[..], has_router, pod.node.cluster()) {
                        unless_destroyed(&mut destroying, cluster.address(&pod.uid, Some(*address))).await?;
                        unless_destroyed(&mut destroying, join_cluster(&pod, *address)).await?;
                    }
                    // No status shows the resize of a container that has not started. The engine repeats any other.
                    if spec.manifest.generation() > 1 {
                        let _ = pod.update_cgroups(&spec_of(&spec.manifest), &[]).await;
                    }
                    ips
                }
                _ => create(&pod, spec, &mut destroying).await?,
            }
        };
        let (manifest, reporter) = (spec.manifest.clone(), spec.reporter.clone());
        Ok(Self { pod, manifest, reporter, ips, ids, volumes: Mutex::default(), claims: Mutex::default() })
    }

    /// Gives a claim's folder to `group`. Once containers have run, the modes that they have set stay.
    async fn prepare_claim(&self, path: &Path, group: Option<u32>) -> Result<Option<Migration>> {
        let policy = spec_of(&self.manifest).security_context.and_then(|context| context.fs_group_change_policy);
        let has_begun = group.is_some() && self.pod.attempts().await?.iter().any(|attempt| !attempt.sandbox_gone);
        let group = group.filter(|_| !has_begun);
        let (hold, was_in_use) = self.pod.node.claims.hold(path);
        let only_on_mismatch = was_in_use || policy.as_deref() == Some("OnRootMismatch");
        let walk = if only_on_mismatch { ChangePolicy::OnMismatch } else { ChangePolicy::Always };
        let node = self.pod.node.clone();
        let share = move || volumes::share(&hold, group, walk).map(|()| (node.folders.migration(&hold), hold));
        let (migration, hold) = blocking(share).await?;
        self.claims.lock().push(hold);
        Ok(migration)
    }

    /// Does all the file work that comes before a start, in one go.
    #[expect(clippy::disallowed_methods, reason = "inside `blocking`")]
    async fn prepare_start(&self, spec: &ContainerSpec) -> Result<Preparation> {
        let (pod, id, image) = (self.pod.clone(), spec.attempt.clone(), spec.image.id.clone());
        let scratch = pod.dir.scratch();
        let mut on_disk: Vec<_> = self.volumes.lock().values().map(|volume| volume.path.clone()).collect();
        on_disk.retain(|path| path.starts_with(&scratch));
        let wants_owners = self.ids != IdRange::SINGLE;
        blocking(move || {
            if pod.dir.spent(&id)? {
                return Ok(Preparation::Spent);
            }
            if !pod.dir.has_memory()? || on_disk.iter().any(|path| path.try_exists().is_ok_and(|exists| !exists)) {
                return Ok(Preparation::FilesDeleted);
            }
            (&*image != Image::HOST).then(|| check_out(&pod, &image, wants_owners)).transpose().map(Preparation::Ready)
        })
        .await
    }

    async fn volume_layers(&self, image: Arc<str>) -> Result<Vec<PathBuf>> {
        if &*image == Image::HOST {
            return Err(container_config::config_error(format!(
                "the image {image:?} cannot be a volume: use hostPath"
            )));
        }
        let (pod, wants_owners) = (self.pod.clone(), self.ids != IdRange::SINGLE);
        Ok(blocking(move || check_out(&pod, &image, wants_owners)).await?.layers)
    }

    /// The container's config and the stop signal.
    async fn config(&self, spec: &ContainerSpec, checkout: Option<Checkout>) -> Result<(ContainerConfig, i32)> {
        let (node, pod) = (&self.pod.node, spec_of(&self.manifest));
        let (mut config, mut uses_machine) = (container_config::build(&node.host, &pod, spec), false);
        for mount in &spec.mounts {
            let (sub_path, target) = (mount.sub_path.clone(), container_config::absolute(&mount.path));
            let bind = Bind { sub_path, target, read_only: mount.read_only, ..Bind::default() };
            if let Some(image) = &mount.image {
                config.binds.push(Bind { layers: self.volume_layers(image.clone()).await?, ..bind });
                continue;
            }
            let missing = || container_config::config_error(format!("the volume {:?} is not ready", mount.volume));
            let volume = self.volumes.lock().get(&mount.volume).cloned().ok_or_else(missing)?;
            let ProvidedVolume { path: source, is_host_path, migration } = volume;
            config.program.as_account |= !mount.read_only && matches!(migration, Some(Migration::RunAsAccount));
            let chown_records = if let Some(Migration::Chown(records)) = migration { Some(records) } else { None };
            let device = node.settings.devices.contains(&source);
            config.binds.push(Bind { source, device, chown_records, ..bind });
            uses_machine |= is_host_path;
        }
        if devices::has_extended_resources(&spec.container) {
            let (owner, pod, container) = (self.pod.clone(), pod.clone(), spec.container.clone());
            config = blocking(move || {
                let Node { devices, host, .. } = &*owner.node;
                devices.apply(&owner.uid, &pod, &container, &mut config, host.rootless).map(|()| config)
            })
            .await?;
            uses_machine |= config.binds.iter().any(|bind| bind.device);
        }
        config.program.seccomp_filter = seccomp_profile::load(&node.settings, &spec.container).await?;
        if !config.program.seccomp_filter.is_empty() && self.pod.hello().await?.is_some_and(|it| !it.has_seccomp_filter)
        {
            let cause = "the pod was started by release 0.1, which cannot apply a Localhost seccomp profile";
            return Err(container_config::config_error(format!("{cause}: create the pod anew")));
        }
        // The machine may grant its files and devices to a group of the account, such as `render`.
        config.program.keeps_groups = uses_machine && config.user.groups.is_empty() && node.host.has_unmapped_groups();
        let stop = stop_signal(checkout.as_ref().and_then(|checkout| checkout.stop_signal.as_deref()));
        match checkout {
            None => config.hidden = node.private.clone(),
            Some(checkout) => {
                config.program.owns_all_files = self.ids.is_subordinate() && !checkout.has_subordinate_ids;
                (config.layers, config.image_volumes) = (Some(checkout.layers), checkout.volumes);
            }
        }
        if spec.attempt.number == 0 {
            for note in policy::unenforced(&node.host, self.ids, &pod, &spec.container, &config) {
                self.reporter.event(Event::warning("NotEnforced", note).of(spec.attempt.container.clone()));
            }
        }
        Ok((config, stop))
    }

    async fn warn_of_second_user(&self, attempt: &AttemptId) {
        let path = self.pod.dir.attempt(attempt).log();
        let log = blocking(move || logs::read(path, second_user::last_lines(), Box::pin(async {}))).await;
        if let Ok(log) = log
            && let Some(event) = second_user::second_user_event(log).await
        {
            self.reporter.event(event.of(attempt.container.clone()));
        }
    }
}

/// Blocks.
fn check_out(pod: &Pod, image: &str, wants_owners: bool) -> Result<Checkout> {
    let checkout = if wants_owners { Store::checkout } else { Store::checkout_without_owners };
    // "Not found" would be taken to be about the sandbox.
    checkout(&pod.node.images, image, &pod.uid)
        .map_err(|error| Error::retry(error.to_string()).with_reason("CreateContainerError").with_source(error))
}

async fn join_cluster(pod: &Arc<Pod>, address: Ipv4Addr) -> Result<()> {
    if pod.cluster_network.lock().is_none() {
        let network = ClusterNetwork::start(pod, address, pod.node.cluster()?).await?;
        *pod.cluster_network.lock() = Some(Arc::new(network));
    }
    Ok(())
}

/// Makes a sandbox, in place of whatever is left of an earlier one, and returns its addresses.
async fn create(pod: &Arc<Pod>, sandbox: &SandboxSpec, destroying: &mut Pin<&mut Notified<'_>>) -> Result<Vec<IpAddr>> {
    let (node, spec) = (&pod.node, spec_of(&sandbox.manifest));
    let network = if spec.host_network == Some(true) { Network::Host } else { node.settings.network() };
    if network == Network::Host {
        policy::check_shared_ports(&spec)?;
    }
    // First, so that a pod that waits for an address holds nothing.
    let address = match network {
        Network::Cluster => Some(unless_destroyed(destroying, node.cluster()?.address(&pod.uid, None)).await?),
        _ => None,
    };
    let sandbox_config = SandboxConfig {
        id: RandomState::new().hash_one(jiff::Timestamp::now()),
        dir: pod.dir.0.clone(),
        hostname: sandbox.hostname.clone(),
        rootless: node.host.rootless,
        ids: node.host.ids,
        own_network: network != Network::Host,
        own_ipc: spec.host_ipc != Some(true),
        own_users: spec.host_users == Some(false) && !node.host.rootless,
        users: None,
        processes: match (spec.host_pid, spec.share_process_namespace) {
            (Some(true), _) => PidNamespace::Machine,
            (_, Some(true)) => PidNamespace::Pod,
            _ => PidNamespace::Container,
        },
        sysctls: policy::sysctls(&spec, network != Network::Host)?,
        cgroup: node.cgroup_of(&pod.uid),
        rotation: node.settings.rotation()?,
    };
    let record = PodRecord { pod: sandbox.manifest.id().clone(), cgroup: sandbox_config.cgroup.clone() };
    let (owner, limits) = (pod.clone(), pod_wide::limits(&spec));
    let (max_pids, reporter) = (sandbox.max_pids, sandbox.reporter.clone());
    let prepare = move || {
        owner.dir.create(&record)?;
        let limit = |cgroup: &Cgroup| cgroup.create_pod(limits).and_then(|()| pids::limit(cgroup, max_pids));
        if !record.cgroup.as_ref().map_or(Ok(false), limit)? && max_pids.is_some_and(|max| max != u64::MAX) {
            let note = "--pod-max-pids is not enforced: the node cannot write a pids cgroup";
            reporter.event(Event::warning("NotEnforced", note));
        }
        owner.listen()
    };
    // A new pod has nothing to clear away, and so needs a blocking thread only once.
    let owner = pod.clone();
    let prepare_if_new =
        move || if owner.has_traces()? { Ok(Either::Right(prepare)) } else { prepare().map(Either::Left) };
    let listener = match blocking(prepare_if_new).await? {
        Either::Left(listener) => listener,
        Either::Right(prepare) => {
            let network = pod.shut_down(Shutdown::Orderly).await?;
            unless_destroyed(destroying, pod.release_address(network)).await?;
            pod.with_dir(move |dir| outrigger_fs::remove_tree(&dir.memory()).and_then(|()| prepare())).await?
        }
    };

    if spec.init_containers.iter().flatten().chain(&spec.containers).any(devices::has_extended_resources) {
        let (pod, spec) = (pod.clone(), spec.clone());
        blocking(move || pod.node.devices.assign(&pod.uid, &spec)).await?;
    }

    // Connected first, so that a shim that fails has someone to tell.
    let channel = pod.connect()?.ok_or_else(sandbox_not_running)?;
    let shim = node.spawner.spawn(&sandbox_config, listener, channel).await?;
    let mut ips = Vec::new();
    if network == Network::Cni {
        let ports: Vec<_> =
            spec.containers.into_iter().flat_map(|container| container.ports.unwrap_or_default()).collect();
        let namespace = crate::linux::procfs::network_namespace(shim.pid).context("the pod's network namespace")?;
        let path = paths::public_path_of(&namespace);
        let (cni, record) = (node.cni()?, pod.dir.network());
        ips = unless_destroyed(destroying, cni.add(sandbox.manifest.id(), &path, &ports, &record)).await?;
    }
    if let Some(address) = address {
        let added = unless_destroyed(destroying, pod.ask(Request::AddRouter { address }, &[])).await?;
        match added.ok_or_else(sandbox_not_running)?.reply {
            Reply::Done => unless_destroyed(destroying, join_cluster(pod, address)).await?,
            other => return Err(unexpected(&other)),
        }
        ips.push(address.into());
    }
    let ready = unless_destroyed(destroying, pod.ask(Request::Ready { ips: ips.clone() }, &[]));
    let link = async {
        if network == Network::Cni {
            let _ = pod.with_dir(PodDir::link_network).await;
        }
    };
    tokio::join!(ready, link).0?.ok_or_else(sandbox_not_running)?;
    Ok(ips)
}

#[async_trait]
impl Sandbox for LocalSandbox {
    fn ips(&self) -> Vec<IpAddr> {
        self.ips.clone()
    }

    fn name_server(&self) -> Option<IpAddr> {
        self.pod.cluster_network.lock().is_some().then_some(outrigger_tunnel::ROUTER.into())
    }

    async fn provide(&self, volume: &Volume) -> Result<()> {
        check_name(&volume.name)?;
        let has_ids = self.ids != IdRange::SINGLE;
        let group = volume.group.filter(|group| has_ids && self.ids.has_group(*group));
        let (name, sticky, mut provided) = (&volume.name, volume.sticky, ProvidedVolume::default());
        let in_memory = |own, bytes| self.pod.fetch(Request::Volume { name: name.clone(), own, bytes });
        provided.path = match volume.source.clone() {
            VolumeSource::Files(mut files) => {
                files.iter_mut().for_each(|file| _ = file.owner.take_if(|user| !(has_ids && self.ids.has_user(*user))));
                let folder = in_memory(false, None).await?;
                // Without the tmpfs the folder is on the disk, where no Secret may go.
                let write = move || volumes::files(&paths::path_of(&folder), &files, group, sticky);
                if self.pod.with_dir(|dir| dir.has_memory()?.then(write).transpose()).await?.is_none() {
                    // A pod that runs to its end keeps the files that it has. Its next start gives the sandbox up.
                    if spec_of(&self.manifest).restart_policy.is_none_or(|policy| policy == "Always") {
                        return Err(self.pod.abandon_sandbox().await);
                    }
                    let message = format!("volume {name:?} is no longer updated: the pod's folder was deleted");
                    self.reporter.event(Event::warning("FailedMount", message));
                }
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
                provided.is_host_path = true;
                blocking(move || outrigger_fs::prepare_host_path(&path, &kind).map(|()| path)).await?
            }
            VolumeSource::Claim(path) => {
                provided.migration = self.prepare_claim(&path, group).await?;
                path
            }
            _ => return Err(Error::unsupported("this kind of volume")),
        };
        self.volumes.lock().insert(name.clone(), provided);
        Ok(())
    }

    async fn read_file(&self, volume: &str, path: &Path, max_bytes: u64) -> Result<Option<Vec<u8>>> {
        let Some(folder) = self.volumes.lock().get(volume).map(|it| it.path.clone()) else { return Ok(None) };
        let in_memory = Request::Volume { name: volume.into(), own: true, bytes: None };
        let of_shim =
            if folder.starts_with(self.pod.dir.memory()) { Some(self.pod.fetch(in_memory).await?) } else { None };
        let path = path.to_owned();
        blocking(move || {
            let folder = of_shim.map_or_else(|| paths::handle(&folder), Ok)?;
            let file = outrigger_fs::unless_missing(paths::in_root(folder.as_fd(), &path))?;
            Ok(file.map(|file| paths::read_if_regular(&file, max_bytes)).transpose()?.flatten())
        })
        .await
    }

    async fn resize(&self, manifest: &Manifest, running: &[(AttemptId, Container)]) -> Result<()> {
        let pod = spec_of(manifest);
        self.pod.resize(&pod, running).await?;
        for (attempt, container) in running {
            for note in policy::unenforced_limits(&self.pod.node.host, &pod, container) {
                self.reporter.event(Event::warning("NotEnforced", note).of(attempt.container.clone()));
            }
        }
        Ok(())
    }

    async fn start(&self, spec: &ContainerSpec) -> Result<Started> {
        let (id, dir) = (&spec.attempt, &self.pod.dir);
        check_name(&id.container)?;
        let reply = match self.prepare_start(spec).await? {
            Preparation::Spent => self.pod.ask(Request::Inspect { attempt: id.clone() }, &[]).await?,
            Preparation::FilesDeleted => return Err(self.pod.abandon_sandbox().await),
            Preparation::Ready(checkout) => {
                let (config, stop) = self.config(spec, checkout).await?;
                let request = Request::Start { attempt: id.clone(), target: spec.target.clone(), stop };
                self.pod.ask(request, &[wire::pack(&config)?.as_fd()]).await?
            }
        };
        self.pod.expect_listeners();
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
            _ => {
                let attempt = dir.attempt(id);
                blocking(move || {
                    // The attempt runs whether or not its backup can be made.
                    let _ = attempt.back_up();
                    Ok(Started::at(attempt.intent()?.at))
                })
                .await
            }
        }
    }

    async fn wait(&self, attempt: &AttemptId) -> Result<Exit> {
        check_name(&attempt.container)?;
        let exit = self.pod.wait(attempt).await?;
        if exit.code != 0 && self.ids == IdRange::SINGLE {
            // Boxed, so that it takes no room while the container runs.
            Box::pin(self.warn_of_second_user(attempt)).await;
        }
        Ok(exit)
    }

    async fn signal(&self, attempt: &AttemptId, signal: Signal) -> Result<()> {
        let request = Request::Signal { attempt: attempt.clone(), kill: signal == Signal::Kill };
        match self.pod.ask(request, &[]).await?.map(|answer| answer.reply) {
            Some(Reply::Done) => Ok(()),
            // A shim that has lost its socket still runs the container. This kills both.
            None => self.pod.exit(attempt, false).await.map(drop),
            Some(other) => Err(unexpected(&other)),
        }
    }

    async fn destroy(&self) -> Result<()> {
        self.pod.destroy(false).await
    }
}

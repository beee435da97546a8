//! What the chaos test does to a node, its backend and its cluster.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;
use rustix::process::{Pid, kill_process};
use tokio::sync::Mutex;
use tokio::time::sleep;

use crate::harness::hpc::Site;
use crate::harness::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fault {
    Kill(Process),
    Pause(Process),
    /// The root folder's disk, or on Slurm the work folder's.
    FillDisk,
    /// One pod's folder, as a purge of scratch space would.
    DeleteFolder,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Process {
    Node,
    ApiServer,
    /// What holds one pod: its shim, or on Slurm its agent.
    ShimOrAgent,
    /// The node's way to start pods: the spawner, or on Slurm its ssh connection.
    SpawnerOrSsh,
    SlurmController,
}

/// How often each fault comes, relative to the others. The API server takes longest to come back.
const WEIGHTS: [(Fault, usize); 11] = [
    (Fault::Kill(Process::Node), 9),
    (Fault::Pause(Process::Node), 4),
    (Fault::Kill(Process::ApiServer), 1),
    (Fault::Pause(Process::ApiServer), 4),
    (Fault::Kill(Process::ShimOrAgent), 5),
    (Fault::Pause(Process::ShimOrAgent), 4),
    (Fault::Kill(Process::SpawnerOrSsh), 2),
    (Fault::Pause(Process::SpawnerOrSsh), 3),
    (Fault::Pause(Process::SlurmController), 2),
    (Fault::FillDisk, 4),
    (Fault::DeleteFolder, 4),
];

/// The UIDs of the pods that a fault has taken something from, which the audit then does not ask for.
#[derive(Default)]
pub(super) struct Damage {
    /// Their shim or agent was killed, or their folder deleted.
    pub(super) lost: BTreeSet<String>,
    /// They had a folder while the disk was full.
    pub(super) without_space: BTreeSet<String>,
}

pub(super) struct Injector<'a> {
    cluster: &'a Cluster,
    pub(super) node: &'a Node,
    site: Option<&'a Site>,
    /// `None` without root.
    disk: Option<&'a Disk>,
    pub(super) damage: RefCell<Damage>,
    /// Faults overlap, but not two on the node, the API server or the disk.
    busy: [Mutex<()>; 3],
}

impl<'a> Injector<'a> {
    pub(super) fn new(cluster: &'a Cluster, node: &'a Node, site: Option<&'a Site>, disk: Option<&'a Disk>) -> Self {
        Self { cluster, node, site, disk, damage: RefCell::default(), busy: Default::default() }
    }

    /// The faults that can happen here, with their weights.
    pub(super) fn faults(&self) -> impl Iterator<Item = (Fault, usize)> {
        WEIGHTS.into_iter().filter(|(fault, _)| match fault {
            Fault::Pause(Process::SlurmController) => self.site.is_some(),
            Fault::FillDisk => self.disk.is_some(),
            _ => true,
        })
    }

    /// Injects a fault at a random moment, and ends it. Returns false if there was nothing for it to hit.
    pub(super) async fn inject(&self, fault: Fault, mut rng: Rng) -> Result<bool> {
        sleep(Duration::from_millis(rng.u64(..1500))).await;
        let longest = if rng.u8(..20) == 0 { 15_000 } else { 2000 };
        let duration = Duration::from_millis(rng.u64(..longest));
        let _busy = match fault {
            Fault::Kill(Process::Node) | Fault::Pause(Process::Node) => Some(self.busy[0].lock().await),
            Fault::Kill(Process::ApiServer) | Fault::Pause(Process::ApiServer) => Some(self.busy[1].lock().await),
            Fault::FillDisk => Some(self.busy[2].lock().await),
            _ => None,
        };
        match fault {
            Fault::Kill(Process::Node) => {
                self.node.program.ensure_running()?;
                self.node.program.kill().await;
                sleep(duration).await;
                self.node.program.start().await?;
            }
            Fault::Kill(Process::ApiServer) => {
                self.cluster.api_server().kill().await;
                sleep(duration).await;
                self.cluster.restart_api_server().await?;
            }
            Fault::Kill(process) => {
                let Some((pid, uid)) = self.find(process, &mut rng) else { return Ok(false) };
                self.damage.borrow_mut().lost.extend(uid);
                return Ok(kill_process(pid, Signal::KILL).is_ok());
            }
            Fault::Pause(process) => {
                let Some((pid, _)) = self.find(process, &mut rng) else { return Ok(false) };
                let is_paused = kill_process(pid, Signal::STOP).is_ok();
                sleep(duration).await;
                // Another fault, or the node, may have killed it meanwhile.
                let _ = kill_process(pid, Signal::CONT);
                return Ok(is_paused);
            }
            Fault::FillDisk => self.fill_disk(duration).await?,
            Fault::DeleteFolder => {
                let Some((uid, folder)) = self.undamaged_pods(&mut rng).pop() else { return Ok(false) };
                self.damage.borrow_mut().lost.insert(uid);
                // Like a purge, it leaves what is being written at that moment.
                let _ = fs::remove_dir_all(folder);
            }
        }
        Ok(true)
    }

    async fn fill_disk(&self, duration: Duration) -> Result<()> {
        let (disk, end) = (self.disk.expect("a disk"), Instant::now() + duration);
        let note_pods = || self.damage.borrow_mut().without_space.extend(self.pods().into_iter().map(|(uid, _)| uid));
        loop {
            // Again and again, since pods that go make room.
            disk.fill()?;
            note_pods();
            if Instant::now() >= end {
                disk.free()?;
                note_pods();
                return Ok(());
            }
            sleep(Duration::from_millis(50)).await;
        }
    }

    /// The UID and folder of each pod that the backend holds. The API server may be away.
    fn pods(&self) -> Vec<(String, PathBuf)> {
        let folders =
            self.site.map_or_else(|| leftovers::entries(&self.node.pod_folder("")).collect(), Site::pod_folders);
        folders.into_iter().filter_map(|folder| Some((folder.file_name()?.to_str()?.to_owned(), folder))).collect()
    }

    /// Those pods in random order, less those that have lost their shim, agent or folder before.
    fn undamaged_pods(&self, rng: &mut Rng) -> Vec<(String, PathBuf)> {
        let mut pods = self.pods();
        pods.retain(|(uid, _)| !self.damage.borrow().lost.contains(uid));
        rng.shuffle(&mut pods);
        pods
    }

    /// A process of that kind, and the UID of its pod if it has one.
    fn find(&self, process: Process, rng: &mut Rng) -> Option<(Pid, Option<String>)> {
        let of = |program: &Program| Pid::from_raw(program.pid()?.cast_signed());
        let pid = match process {
            Process::Node => of(&self.node.program),
            Process::ApiServer => of(self.cluster.api_server()),
            Process::SlurmController => of(&self.site?.controller),
            Process::SpawnerOrSsh => self.node.child(if self.site.is_some() { "ssh" } else { "outrigger-shim" }).ok(),
            Process::ShimOrAgent => {
                return self.undamaged_pods(rng).into_iter().find_map(|(uid, folder)| {
                    let pid = match self.site {
                        Some(_) => {
                            leftovers::processes_with("cmdline", &format!("slurm-agent\0{}", folder.display())).pop()
                        }
                        None => self.node.shim(&uid).ok(),
                    };
                    Some((pid?, Some(uid)))
                });
            }
        };
        Some((pid?, None))
    }
}

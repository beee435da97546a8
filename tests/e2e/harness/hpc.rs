//! An HPC site: Slurm with two compute nodes, an sshd, and an ordinary account that exists only there.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde_json::json;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::leftovers::entries;
use super::namespaces::tools;
use super::node::NodeBuilder;
use super::shared_fs::SharedFs;
use super::{Backend, Cluster, Disk, Launch, Program, accounting, free_port, log_file, output, scratch, shared, until};

/// The account's user and group id.
pub(crate) const ACCOUNT: u32 = 54321;
/// The nodes' `pollSeconds`.
pub(crate) const POLL_SECONDS: f64 = 0.5;

/// Gives a daemon its own view of the accounts, of sshd's empty folder, and of the way to the tools.
const ENTER: &str = r#"set -e
site=$1 tools=$2 closed=$3; shift 3
mount --bind "$site/passwd" /etc/passwd
mount --bind "$site/group" /etc/group
mount --rbind "$tools" "$site/tools"
[ -d /var/empty ] || { mount -t tmpfs -o mode=755 none /var; mkdir /var/empty; }
[ -z "$closed" ] || mount -t tmpfs -o mode=755 none "$closed"
mkdir -p "$tools"
mount --rbind "$site/tools" "$tools"
exec "$@""#;

/// Counts its calls, and runs the script `NAME.instead` if there is one, with the real command as `$real`.
const WRAPPER: &str = r#"#!/bin/sh
name=${0##*/} site=${0%/bin/*}
real=$(readlink "$site/bin/$name.real")
echo >>"$site/home/$name.calls"
[ ! -e "$site/$name.instead" ] || . "$site/$name.instead"
exec "$real" "$@"
"#;

pub(crate) struct Site {
    folder: PathBuf,
    _shared_fs: Option<SharedFs>,
    /// Holds `workDir`.
    pub(crate) disk: Disk,
    pub(crate) ssh_port: u16,
    pub(crate) controller: Program,
    /// sshd is the first.
    daemons: Vec<Program>,
    _permit: SemaphorePermit<'static>,
}

pub(crate) fn tool(name: &str) -> String {
    tools().join("hpc").join(name).display().to_string()
}

fn configuration(folder: &Path) -> String {
    let (dir, [controller, first, second]) = (folder.display(), [(); 3].map(|()| free_port()));
    let options = format!(
        "ClusterName=test SlurmctldHost=localhost SlurmctldPort={controller} SlurmUser=root MailProg=/bin/true
        AuthInfo=socket={dir}/munge.sock StateSaveLocation={dir}/state SlurmdSpoolDir={dir}/spool-%n
        SlurmctldPidFile={dir}/controller.pid SlurmdPidFile={dir}/%n.pid ProctrackType=proctrack/linuxproc
        TaskPlugin=task/none MpiDefault=none SelectType=select/cons_tres SelectTypeParameters=CR_CPU_Memory
        DefMemPerCPU=100 SlurmdParameters=config_overrides SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
        ReturnToService=2 GresTypes=gpu PreemptType=preempt/partition_prio PreemptMode=CANCEL MinJobAge=600
        TmpFS={dir}/spool-%n"
    );
    let node = |name, port| {
        format!(
            "NodeName={name} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} CPUs=8 RealMemory=8000 Gres=gpu:2"
        )
    };
    let mut lines: Vec<_> = options.split_whitespace().map(String::from).collect();
    lines.extend([node("n1", first), node("n2", second)]);
    for partition in ["main Default=YES", "closed State=DOWN", "urgent PriorityTier=2"] {
        lines.push(format!("PartitionName={partition} Nodes=ALL MaxTime=INFINITE"));
    }
    lines.join("\n") + "\n"
}

fn write_files(folder: &Path, ssh_port: u16) -> Result<()> {
    let dir = folder.display();
    let path = format!("{dir}/bin:{}:{}:/usr/bin:/bin", tool(""), tools().join("bin").display());
    let sshd = format!(
        "ListenAddress 127.0.0.1:{ssh_port}\nHostKey {dir}/host\nPidFile none\nAuthorizedKeysFile {dir}/id.pub\n\
        StrictModes no\nPerSourcePenalties no\nSetEnv SLURM_CONF={dir}/slurm.conf PATH={path}\n"
    );
    let accounts =
        format!("root:*:0:0::/:/bin/sh\nsshd:*:99:99::/:/bin/false\nuser:*:{ACCOUNT}:{ACCOUNT}::{dir}/home:/bin/sh\n");
    for name in ["bin", "state", "tools", "home", "home/work", "home/scratch", "home/data", "home/software"] {
        fs::create_dir(folder.join(name))?;
        chown(folder.join(name), name.starts_with("home").then_some(ACCOUNT), None)?;
    }
    for (name, mode, text) in [
        ("slurm.conf", 0o644, configuration(folder)),
        ("gres.conf", 0o644, format!("Name=gpu File={dir}/gpu[0-1]\n")),
        ("sshd_config", 0o644, sshd),
        ("passwd", 0o644, accounts),
        ("group", 0o644, format!("root:*:0:\nuser:*:{ACCOUNT}:\n")),
        ("munge.key", 0o600, std::iter::repeat_with(fastrand::alphanumeric).take(128).collect()),
    ] {
        fs::write(folder.join(name), text)?;
        fs::set_permissions(folder.join(name), Permissions::from_mode(mode))?;
    }
    for name in ["sbatch", "squeue"] {
        std::os::unix::fs::symlink(tool(name), folder.join(format!("bin/{name}.real")))?;
        fs::write(folder.join("bin").join(name), WRAPPER)?;
        fs::set_permissions(folder.join("bin").join(name), Permissions::from_mode(0o755))?;
    }
    Ok(())
}

impl Site {
    pub(crate) async fn start() -> Result<Self> {
        Self::start_with(false, false).await
    }

    /// With `workDir` on a [`SharedFs`].
    pub(crate) async fn start_on_fuse() -> Result<Self> {
        Self::start_with(true, false).await
    }

    /// With accounting, a limit of two jobs for the account, and a submit filter that refuses `--mem`.
    pub(crate) async fn start_with_rules() -> Result<Self> {
        Self::start_with(false, true).await
    }

    async fn start_with(is_on_fuse: bool, has_rules: bool) -> Result<Self> {
        static SITES: Semaphore = Semaphore::const_new(3);
        let (_permit, folder, ssh_port) = (super::queued(SITES.acquire()).await?, scratch("hpc"), free_port());
        for open in folder.ancestors().take(2) {
            fs::set_permissions(open, Permissions::from_mode(0o755))?;
        }
        write_files(&folder, ssh_port)?;
        // Before the daemons start, since each has mounts of its own.
        let disk = Disk::mount(&folder.join("home/work"), 768).await?;
        let _shared_fs = if is_on_fuse { Some(SharedFs::mount(&disk.path).await?) } else { None };
        let at = |name: &str| folder.join(name).display().to_string();
        for (key, gpu) in [("host", "gpu0"), ("id", "gpu1")] {
            output(&tool("ssh-keygen"), &["-q", "-t", "ed25519", "-N", "", "-f", &at(key)]).await?;
            // A GPU is a device that reads as zeros.
            output("mknod", &["-m", "666", &at(gpu), "c", "1", "5"]).await?;
        }
        let tools = fs::canonicalize(tools())?;
        let closed = tools.ancestors().filter(|above| above.metadata().is_ok_and(|meta| meta.mode() & 1 == 0)).last();
        let daemon = async |name: &str, args: &[&str]| {
            let mut launch = Launch::new("unshare", log_file(name)).args(["--mount", "sh", "-c", ENTER, "enter"]);
            launch.env.push(("SLURM_CONF".into(), at("slurm.conf").into()));
            launch.args([&folder, &tools, closed.unwrap_or(Path::new(""))]).args([tool(name)]).args(args).start().await
        };
        let files = [("key-file", "key"), ("socket", "sock"), ("pid-file", "pid"), ("seed-file", "seed")];
        let [key, socket, pid, seed] = files.map(|(flag, end)| format!("--{flag}={}.{end}", at("munge")));
        let munge = daemon("munged", &["--foreground", "--force", &key, &socket, &pid, &seed]).await?;
        Program::wait_until(&[&munge], async || folder.join("munge.sock").exists()).await?;
        let mut daemons = vec![daemon("sshd", &["-D", "-e", "-f", &at("sshd_config")]).await?, munge];
        if has_rules {
            let (database, port) = accounting::prepare(&folder).await?;
            let slurmdbd = daemon("slurmdbd", &["-D"]).await?;
            accounting::listens(&slurmdbd, port).await?;
            daemons.extend([database, slurmdbd]);
            for words in ["cluster test", "account project", "user user account=project MaxSubmitJobs=2"] {
                let added = daemon("sacctmgr", &[vec!["-i", "add"], words.split(' ').collect()].concat()).await?;
                ensure!(added.ended().await.success(), "sacctmgr: {}", added.log());
            }
        }
        let controller = daemon("slurmctld", &["-D"]).await?;
        for name in ["n1", "n2"] {
            daemons.push(daemon("slurmd", &["-D", "-N", name]).await?);
        }
        let site = Self { folder, _shared_fs, disk, ssh_port, controller, daemons, _permit };
        let ready = async || {
            let idle = site.slurm("sinfo", &["-h", "-p", "main", "-t", "idle", "-o", "%D"]).await;
            idle.is_ok_and(|count| count == "2") && TcpStream::connect(("127.0.0.1", ssh_port)).await.is_ok()
        };
        Program::wait_until(&site.daemons.iter().chain([&site.controller]).collect::<Vec<_>>(), ready).await?;
        Ok(site)
    }

    /// A path of the site. The account owns `home`, with `work`, `scratch`, `data` and `software` in it.
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// Runs one of Slurm's commands as the administrator.
    pub(crate) async fn slurm(&self, command: &str, args: &[&str]) -> Result<String> {
        let configuration = format!("SLURM_CONF={}", self.path("slurm.conf").display());
        Ok(output("env", &[&[&*configuration, &tool(command)], args].concat()).await?.trim().into())
    }

    /// Runs a command as the account, through ssh.
    pub(crate) async fn as_account(&self, words: &[&str]) -> Result<String> {
        let quoted: Vec<_> = words.iter().map(|word| format!("'{}'", word.replace('\'', r"'\''"))).collect();
        let args = [self.ssh_args(), vec!["user@127.0.0.1".into(), quoted.join(" ")]].concat();
        output(&tool("ssh"), &args.iter().map(String::as_str).collect::<Vec<_>>()).await
    }

    pub(crate) fn ssh_args(&self) -> Vec<String> {
        let fixed = "-Fnone -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null -oLogLevel=ERROR -i".split(' ');
        let own = [self.path("id").display().to_string(), "-p".into(), self.ssh_port.to_string()];
        fixed.map(String::from).chain(own).collect()
    }

    pub(crate) fn refused_logins(&self) -> usize {
        self.daemons[0].log().matches("by authenticating user").count()
    }

    /// Cancels a job, waits until accounting knows that, and starts the controller again without its jobs.
    pub(crate) async fn cancel_and_forget(&self, id: &str) -> Result<()> {
        self.slurm("scancel", &[id]).await?;
        let state = async || self.slurm("sacct", &["-nX", "-j", id, "-o", "State"]).await;
        until("accounting", state, |state| state.contains("CANCELLED")).await?;
        self.controller.terminate().await;
        entries(&self.path("state"))
            .filter(|path| path.to_string_lossy().contains("/job_state"))
            .try_for_each(fs::remove_file)?;
        self.controller.start().await?;
        until("the controller", async || self.slurm("squeue", &["-h", "-t", "all"]).await, String::is_empty)
            .await
            .map(drop)
    }

    /// The pods' folders in `workDir`.
    pub(crate) fn pod_folders(&self) -> Vec<PathBuf> {
        entries(&self.path("home/work/v1")).flat_map(|node| entries(&node)).collect()
    }

    /// What jobs have left in `scratchDir`, apart from the images that they share.
    pub(crate) fn job_scratch(&self) -> Vec<PathBuf> {
        let cache = format!("outrigger-images-{ACCOUNT}-{ACCOUNT}-");
        entries(&self.path("home/scratch")).filter(|path| !path.to_string_lossy().contains(&cache)).collect()
    }

    /// Waits until the site has no pod's folder and no job.
    pub(crate) async fn emptied(&self) -> Result<()> {
        until("the pods' folders to go", async || Ok(self.pod_folders()), Vec::is_empty).await?;
        until("the queue to empty", async || self.slurm("squeue", &["-h"]).await, String::is_empty).await.map(drop)
    }

    /// How often the account has run `sbatch` or `squeue`.
    pub(crate) fn calls(&self, command: &str) -> u64 {
        self.path(&format!("home/{command}.calls")).metadata().map_or(0, |meta| meta.len())
    }

    /// Runs `script` ahead of the account's every `sbatch`, which it knows as `$real`.
    pub(crate) fn before_sbatch(&self, script: &str) -> Result<()> {
        Ok(fs::write(self.path("sbatch.instead"), script)?)
    }

    /// A node that reaches the site by ssh.
    pub(crate) async fn node(&self) -> Result<NodeBuilder<'static>> {
        Ok(self.node_in(shared().await?))
    }

    /// The same in a cluster of the test's own.
    pub(crate) fn node_in<'a>(&self, cluster: &'a Cluster) -> NodeBuilder<'a> {
        let gpu = json!({
            "name": "gpu", "variables": ["CUDA_VISIBLE_DEVICES"], "devices": [self.path("gpu*")], "libraries": ["libm.so"],
        });
        let folders = json!([{"path": self.path("home/data")}, {"path": self.path("home/software"), "readOnly": true}]);
        let node = cluster.node(Backend::Slurm).env("PATH", format!("{}:/usr/bin:/bin", tool("")));
        node.setting("ssh", json!({"destination": "user@127.0.0.1", "args": self.ssh_args()}))
            .setting("workDir", json!(self.path("home/work")))
            .setting("scratchDir", json!(self.path("home/scratch")))
            .setting("siteFolders", folders)
            .setting("gres", json!({"nvidia.com/gpu": gpu}))
            .setting("allowHostImage", json!(true))
            .setting("allowedAnnotations", json!(["partition"]))
            .setting("pollSeconds", json!(POLL_SECONDS))
    }
}

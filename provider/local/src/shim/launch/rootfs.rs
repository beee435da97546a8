//! A container's root file system and the sources of its mounts, staged in a tmpfs that only its launch sees.
//!
//! Every source is opened once, restricted and pinned here, so libcontainer never follows a path that a pod controls.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use outrigger_fs::Context;
use rustix::fs::{CWD, FileType};
use rustix::mount::{self, MountFlags, MoveMountFlags, OpenTreeFlags};

use super::Launch;
use super::user::Accounts;
use crate::linux::cgroup::{self, Cgroup};
use crate::linux::paths;
use crate::linux::pod_users::PodUsers;
use crate::linux::sys;
use crate::protocol::{Bind, ContainerConfig, Failure, SandboxConfig};
use crate::shim::namespaces::tmpfs;

/// What `image: host` shows of the machine: programs, libraries, and the public part of `/etc` that they need.
const HOST_PATHS: &str = "/usr /bin /sbin /lib /lib32 /lib64 /libx32 /etc/alternatives /etc/ld.so.cache /etc/passwd \
    /etc/group /etc/nsswitch.conf /etc/protocols /etc/services /etc/localtime /etc/os-release /etc/ssl/certs \
    /etc/pki/ca-trust /etc/pki/tls/certs /etc/ca-certificates/extracted";
const ACCOUNTS_BYTES: u64 = 16 << 20;
pub(super) const ROOT: &str = "rootfs";

/// A staged source and where the container sees it.
pub(super) struct Staged {
    pub(super) source: PathBuf,
    pub(super) target: PathBuf,
}

impl Staged {
    fn depth(&self) -> usize {
        self.target.components().count()
    }
}

/// The launch's working folder, which is also the OCI bundle.
pub(super) struct Stage {
    dir: PathBuf,
    /// The root that holds `/etc/passwd`.
    accounts: OwnedFd,
    pub(super) mounts: Vec<Staged>,
}

/// A copy of a mount that is not attached anywhere yet.
pub(super) fn detached(source: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    Ok(mount::open_tree(source, "", flags | OpenTreeFlags::AT_EMPTY_PATH | OpenTreeFlags::AT_RECURSIVE)?)
}

fn attach(tree: &OwnedFd, at: &Path) -> io::Result<()> {
    if paths::kind(tree)? == FileType::Directory { fs::create_dir_all(at) } else { File::create(at).map(drop) }?;
    mount::move_mount(tree, "", CWD, at, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH).context(at.display())
}

fn make_dir(path: &Path, mode: u32) -> io::Result<()> {
    fs::create_dir_all(path)
        .and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
        .context(path.display())
}

/// A container that has the file mounted never sees it empty.
fn overwrite(path: &Path, text: &str) -> io::Result<()> {
    let mut file = File::options().create(true).write(true).truncate(false).open(path)?;
    file.write_all(text.as_bytes()).and_then(|()| file.set_len(text.len() as u64))
}

/// Where the stage has a path of the container.
fn inside(path: &Path) -> PathBuf {
    Path::new(ROOT).join(path.strip_prefix("/").unwrap_or(path))
}

/// Whether one of `mounts`, or one of the kernel's, hides what the image has at `path`.
fn is_covered<'a>(mounts: impl IntoIterator<Item = &'a Staged>, path: &Path) -> bool {
    let kernel = ["/proc", "/sys", "/dev"].map(Path::new);
    mounts.into_iter().map(|mount| mount.target.as_path()).chain(kernel).any(|target| path.starts_with(target))
}

impl Stage {
    /// Mounts the root file system.
    pub(super) fn new(launch: &Launch<'_>, container: &ContainerConfig) -> io::Result<Self> {
        let dir = launch.pod.memory().join("stage");
        tmpfs(&dir, "mode=700,size=64m")?;
        std::env::set_current_dir(&dir)?;
        let (layer, root) = (launch.dir.layer(), Path::new(ROOT));
        let upper = layer.join("upper");
        make_upper(&upper, launch.sandbox)?;
        match &container.layers {
            Some(layers) if !layers.is_empty() => overlay(layers, &layer, root, launch.sandbox)?,
            _ => attach(&detached(paths::handle(&upper)?.as_fd())?, root)?,
        }
        if !container.privileged {
            sys::restrict_mount(paths::handle(root)?.as_fd(), libc::MOUNT_ATTR_NODEV, false)?;
        }
        let accounts = paths::handle(if container.layers.is_some() { root } else { Path::new("/") })?;
        Ok(Self { dir, accounts, mounts: Vec::new() })
    }

    pub(super) fn accounts(&self) -> io::Result<Accounts> {
        let read = |path: &str| -> io::Result<String> {
            let file = paths::in_root(self.accounts.as_fd(), Path::new(path)).ok();
            let text = file.map(|file| paths::read_if_regular(&file, ACCOUNTS_BYTES)).transpose().context(path)?;
            Ok(String::from_utf8_lossy(&text.flatten().unwrap_or_default()).into())
        };
        Ok(Accounts { passwd: read("etc/passwd")?, group: read("etc/group")? })
    }

    /// Stages the `/proc` of a PID namespace that the container joins.
    pub(super) fn add_procfs(&mut self, procfs: &OwnedFd) -> io::Result<()> {
        let (source, target) = (self.dir.join("proc"), PathBuf::from("/proc"));
        // A link could lead the mount away from where its files are masked.
        if inside(&target).symlink_metadata().is_ok_and(|found| !found.is_dir()) {
            return Err(io::Error::other("the image's /proc is not a folder"));
        }
        attach(procfs, &source)?;
        self.mounts.push(Staged { source, target });
        Ok(())
    }

    /// Stages every mount, outer ones first.
    pub(super) fn stage_mounts(&mut self, launch: &Launch<'_>, container: &ContainerConfig) -> io::Result<()> {
        let users = launch.sandbox.users.as_ref();
        if container.layers.is_none() {
            PodUsers::owning_new_files(users, || self.add_machine(&container.hidden))?;
        }
        // No device cgroup guards version 2 or a launch without cgroups, so device files are made useless instead.
        let devices = if container.privileged { 0 } else { libc::MOUNT_ATTR_NODEV };
        let flags = |read_only| devices | if read_only { libc::MOUNT_ATTR_RDONLY } else { 0 };
        for bind in self.own_binds(launch, container)? {
            if !container.binds.iter().any(|volume| volume.target == bind.target) {
                let users = users.filter(|_| !bind.target.starts_with("/sys"));
                self.add_idmapped(paths::handle(&bind.source)?.as_fd(), &bind.target, flags(bind.read_only), users)?;
            }
        }
        let open = |(index, bind): (usize, &Bind)| {
            if bind.layers.is_empty() { open_source(bind) } else { open_image(launch, index, bind) }
        };
        let sources = container.binds.iter().enumerate().map(open).collect::<io::Result<Vec<_>>>()?;
        let first_volume = self.mounts.len();
        for (bind, source) in container.binds.iter().zip(&sources) {
            if !(bind.read_only || container.program.as_account || container.program.uid == 0) {
                chown_once(bind, source, container.program.uid)
                    .context(format_args!("cannot give the claim at {} to its user", bind.target.display()))?;
            }
            let is_standard = cgroup::is_standard_device(&rustix::fs::fstat(source)?);
            let flags = flags(bind.read_only) & !if is_standard { libc::MOUNT_ATTR_NODEV } else { 0 };
            let is_device = matches!(paths::kind(source)?, FileType::CharacterDevice | FileType::BlockDevice);
            let users = users.filter(|_| bind.layers.is_empty() && !is_device);
            self.add_idmapped(source.as_fd(), &bind.target, if bind.device { 0 } else { flags }, users)?;
        }
        self.follow_links()?;
        make_mount_points(&container.binds, &sources, &self.mounts[first_volume..])?;
        for path in &container.image_volumes {
            PodUsers::owning_new_files(users, || self.add_image_volume(path, container.read_only))
                .context(format_args!("the image's volume {}", path.display()))?;
        }
        self.mounts.sort_by_key(Staged::depth);
        Ok(())
    }

    /// Moves each mount to where the image's links lead. libcontainer fails on a link whose target is missing.
    fn follow_links(&mut self) -> io::Result<()> {
        let (mut inner, mut outer): (Vec<_>, Vec<&Staged>) = (self.mounts.iter_mut().collect(), Vec::new());
        inner.sort_by_key(|mount| mount.depth());
        for mount in inner {
            let real = paths::follow(Path::new(ROOT), &mount.target, |path| is_covered(outer.iter().copied(), path));
            mount.target = real.context(format_args!("cannot mount {}", mount.target.display()))?;
            outer.push(mount);
        }
        Ok(())
    }

    /// The folder stays a part of the container's own layer, and is mounted on itself if the rest will be read-only.
    fn add_image_volume(&mut self, path: &Path, root_is_read_only: bool) -> io::Result<()> {
        let target = paths::follow(Path::new(ROOT), path, |path| is_covered(&self.mounts, path))?;
        if is_covered(&self.mounts, &target) || target.parent().is_none() {
            return Ok(());
        }
        if !inside(&target).try_exists()? {
            make_dir(&inside(&target), 0o755)?;
        }
        if root_is_read_only { self.add(paths::handle(&inside(&target))?.as_fd(), &target, 0) } else { Ok(()) }
    }

    /// What every container gets, unless a volume takes its place.
    fn own_binds(&self, launch: &Launch<'_>, container: &ContainerConfig) -> io::Result<Vec<Bind>> {
        let bind =
            |source, target: &Path, read_only| Bind { source, target: target.into(), read_only, ..Bind::default() };
        let shm = if launch.sandbox.own_ipc { launch.pod.memory().join("shm") } else { "/dev/shm".into() };
        let mut binds = vec![bind(shm, Path::new("/dev/shm"), false)];
        let hostname = format!("{}\n", launch.sandbox.hostname);
        for (name, text) in
            [("hosts", &container.hosts), ("resolv.conf", &container.resolv_conf), ("hostname", &hostname)]
        {
            // As on a kubelet, the pod's containers share these, and each start writes only the hosts file anew.
            let path = launch.pod.memory().join("etc").join(name);
            if name == "hosts" || !path.try_exists()? {
                overwrite(&path, text).context(name)?;
            }
            binds.push(bind(path, &Path::new("/etc").join(name), container.read_only && name != "hosts"));
        }
        if let Some(target) = &container.termination_log {
            let path = launch.dir.termination_log();
            File::create(&path).context(path.display())?.set_permissions(Permissions::from_mode(0o666))?;
            binds.push(bind(path, target, false));
        }
        if launch.sandbox.rootless && !launch.sandbox.own_network {
            // Only the owner of a network namespace may mount a sysfs.
            binds.push(bind("/sys".into(), Path::new("/sys"), true));
        }
        if let Some(cgroup) = launch.cgroup {
            binds.push(bind(self.cgroup_view(cgroup, container)?, Path::new(cgroup::MOUNT), !container.privileged));
        }
        Ok(binds)
    }

    /// A folder that holds the container's cgroup as the top of each hierarchy.
    fn cgroup_view(&self, cgroup: &Cgroup, container: &ContainerConfig) -> io::Result<PathBuf> {
        let view = self.dir.join("cgroup");
        for branch in &cgroup.0 {
            for name in branch.controllers.split(',') {
                attach(&detached(paths::handle(&branch.dir)?.as_fd())?, &view.join(name))?;
            }
        }
        if let Some(cpuset) = &container.cpuset {
            let tree = detached(paths::handle(cpuset)?.as_fd())?;
            sys::restrict_mount(tree.as_fd(), libc::MOUNT_ATTR_RDONLY, true)?;
            attach(&tree, &view.join("cpuset"))?;
        }
        Ok(view)
    }

    fn add_machine(&mut self, hidden: &[PathBuf]) -> io::Result<()> {
        for (name, mode) in [("/tmp", 0o1777), ("/var/tmp", 0o1777), ("/root", 0o700)] {
            make_dir(&inside(Path::new(name)), mode)?;
        }
        let flags = libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV;
        for path in HOST_PATHS.split_whitespace().map(Path::new) {
            let Ok(real) = fs::canonicalize(path) else { continue };
            if path.parent() == Some(Path::new("/")) && real != path && real.starts_with("/usr") {
                symlink(real, inside(path))?;
                continue;
            }
            self.add(paths::handle(&real)?.as_fd(), path, flags)?;
            for rest in hidden.iter().filter_map(|hidden| hidden.strip_prefix(&real).ok()) {
                make_dir(Path::new("nothing"), 0o555)?;
                self.add(paths::handle(Path::new("nothing"))?.as_fd(), &path.join(rest), flags)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, source: BorrowedFd<'_>, target: &Path, flags: u64) -> io::Result<()> {
        self.add_idmapped(source, target, flags, None)
    }

    fn add_idmapped(
        &mut self,
        source: BorrowedFd<'_>,
        target: &Path,
        flags: u64,
        users: Option<&PodUsers>,
    ) -> io::Result<()> {
        let at = self.dir.join(self.mounts.len().to_string());
        let stage = || {
            let tree = detached(source)?;
            sys::restrict_mount(tree.as_fd(), flags, true)?;
            users.map_or(Ok(()), |users| users.idmap(tree.as_fd()))?;
            attach(&tree, &at)
        };
        stage().context(format_args!("cannot mount {}", target.display()))?;
        self.mounts.push(Staged { source: at, target: target.into() });
        Ok(())
    }
}

/// libcontainer cannot make a mount point in a volume that is read-only by then. The three lists run in step.
fn make_mount_points(binds: &[Bind], sources: &[OwnedFd], mounts: &[Staged]) -> io::Result<()> {
    for (mount, source) in mounts.iter().zip(sources) {
        let around = mounts.iter().enumerate().filter(|(_, outer)| outer.depth() < mount.depth());
        let around = around.filter_map(|(index, outer)| Some((index, mount.target.strip_prefix(&outer.target).ok()?)));
        if let Some((outer, inner)) = around.max_by_key(|(index, _)| mounts[*index].depth())
            && binds[outer].read_only
        {
            let _ = paths::make_beneath(sources[outer].as_fd(), inner, paths::kind(source)? != FileType::Directory);
        }
    }
    Ok(())
}

/// Without subordinate ids every container wrote as the node's account, which is now root.
fn chown_once(bind: &Bind, source: &OwnedFd, user: u32) -> io::Result<()> {
    let Some(records) = &bind.chown_records else { return Ok(()) };
    let record = records.join(rustix::fs::fstat(source)?.st_ino.to_string());
    if !record.try_exists()? {
        paths::chown_from_root(source.as_fd(), user)?;
        File::create(record)?;
    }
    Ok(())
}

fn open_source(bind: &Bind) -> io::Result<OwnedFd> {
    let volume = paths::handle(&bind.source)?;
    paths::make_beneath(volume.as_fd(), &bind.sub_path, false)
        // Without the path: an expanded `subPathExpr` may hold a Secret.
        .context(format_args!("failed to prepare subPath for the mount at {:?}", bind.target))
        .map_err(|error| io::Error::other(Failure { misconfigured: true, ..Failure::new(error) }))
}

/// The container sees it read-only. It has a writable layer for the mount points of volumes that are nested in it.
fn open_image(launch: &Launch<'_>, index: usize, bind: &Bind) -> io::Result<OwnedFd> {
    let at = PathBuf::from(format!("image-{index}"));
    let writable = launch.dir.layer().join(&at);
    make_upper(&writable.join("upper"), launch.sandbox)?;
    overlay(&bind.layers, &writable, &at, launch.sandbox)?;
    paths::in_root(paths::handle(&at)?.as_fd(), &Path::new(".").join(&bind.sub_path))
        .context(format_args!("cannot find the subPath of the mount at {:?} in its image", bind.target))
}

/// The top of a root file system. It alone is not idmapped, so it holds the machine's numbers for the pod's users.
fn make_upper(path: &Path, sandbox: &SandboxConfig) -> io::Result<()> {
    make_dir(path, 0o755)?;
    sandbox.users.iter().try_for_each(|users| chown(path, Some(users.root), Some(users.root)))
}

fn overlay(layers: &[PathBuf], writable: &Path, at: &Path, sandbox: &SandboxConfig) -> io::Result<()> {
    make_dir(&writable.join("work"), 0o700)?;
    fs::create_dir(at)?;
    // By descriptor: the options must fit in a page, and a path may hold a comma or a colon.
    let own = [writable.join("upper"), writable.join("work")];
    let lower = |(index, path): (usize, &PathBuf)| {
        let Some(users) = &sandbox.users else { return paths::handle(path) };
        let tree = detached(paths::handle(path)?.as_fd())?;
        users.idmap(tree.as_fd())?;
        attach(&tree, &at.with_extension(index.to_string())).map(|()| tree)
    };
    let handles = own.iter().map(|path| paths::handle(path)).chain(layers.iter().enumerate().map(lower));
    let handles = handles.collect::<io::Result<Vec<_>>>()?;
    let paths: Vec<String> = handles.iter().map(|handle| paths::path_of(handle).display().to_string()).collect();
    // No attempt's layer is ever used again, so `volatile` may spare each exit a sync of the whole disk.
    let extra = if sandbox.rootless { ",userxattr" } else { ",index=off" };
    let options =
        format!("upperdir={},workdir={},lowerdir={},volatile{extra}", paths[0], paths[1], paths[2..].join(":"));
    mount::mount("overlay", at, "overlay", MountFlags::empty(), CString::new(options)?.as_c_str())
        .context("cannot mount the image (--root-dir must be on a local file system that overlayfs can write to)")
}

//! From a container's spec to the command line of `apptainer exec`, and its process.

use std::collections::HashMap;
use std::ffi::{CString, OsString};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use outrigger_contract::{ContainerSpec, Error, Process, Reader, Result, Streams, TerminalSize, Writer};
use outrigger_fs::{TreeSize, tree_size};
use rustix::process::{Pid, Signal, kill_process_group};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::net::unix::pipe;
use tokio::process::Child;
use tokio_util::io::{ReaderStream, StreamReader};

use super::namespaces::{Joined, Namespaces};
use super::program::{self, HOST_PATHS};
use super::root::{self, Base, Root};
use crate::paths::AtPath;

/// How long after a command's exit its output is still waited for.
const LINGER: Duration = Duration::from_secs(1);

/// How to run any command in one container.
pub(super) struct Invocation {
    options: Vec<OsString>,
    env: Vec<(String, String)>,
    home: String,
    working_dir: PathBuf,
    pub(super) root: Root,
    first_size: TreeSize,
}

struct Bind {
    source: PathBuf,
    target: PathBuf,
    read_only: bool,
}

fn misconfigured(message: String) -> Error {
    Error::retry(message).with_reason("CreateContainerConfigError")
}

/// Apptainer hands variables to its built-in shell. That keeps a few names for itself, and one name that it cannot read
/// would cost the container all the others.
pub(super) fn can_set(name: &str) -> bool {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let reserved = ["UID", "EUID", "GID", "IFS", "OPTIND"].contains(&name);
    plain && !reserved && name.starts_with(|first: char| !first.is_ascii_digit())
}

impl Bind {
    /// Apptainer reads it as CSV.
    fn option(&self) -> Result<String> {
        let field = |key: &str, path: &Path| match path.to_str().filter(|path| !path.contains(char::is_control)) {
            Some(path) => Ok(format!("\"{key}={}\"", path.replace('"', "\"\""))),
            None => {
                Err(misconfigured(format!("Apptainer cannot mount {path:?}: use a path with no control character")))
            }
        };
        let (source, target) = (field("source", &self.source)?, field("destination", &self.target)?);
        Ok(format!("--mount=type=bind,{source},{target}{}", if self.read_only { ",ro" } else { "" }))
    }
}

impl Invocation {
    /// Fills `folder` with the container's root and its own files. Blocks.
    #[expect(clippy::disallowed_methods, reason = "callers run this on a blocking thread")]
    pub(super) fn prepare(
        folder: &Path,
        spec: &ContainerSpec,
        hostname: &str,
        base: &Base,
        may_overlay: bool,
        volumes: &HashMap<String, PathBuf>,
    ) -> Result<Self> {
        let (root, is_host) = (Root::create(folder, base, may_overlay)?, matches!(base, Base::Host));
        let mut binds = Vec::new();
        for path in HOST_PATHS.split(' ').map(PathBuf::from).filter(|path| is_host && path.exists()) {
            binds.push(Bind { source: path.clone(), target: path, read_only: true });
        }
        // Apptainer's own overlay cannot write to another user's folders.
        for (name, target) in [("tmp", "/tmp"), ("var-tmp", "/var/tmp")].iter().filter(|_| root.writable().is_none()) {
            fs::create_dir_all(folder.join(name)).at(folder)?;
            binds.push(Bind { source: folder.join(name), target: target.into(), read_only: false });
        }
        let termination_log = spec.container.termination_message_path.as_deref().filter(|path| !path.is_empty());
        // `/dev` is the compute node's, where no file can be added.
        let termination_log =
            termination_log.filter(|path| !path.starts_with("/dev/")).map(|path| (super::MESSAGE, path, ""));
        let own =
            [("hosts", "/etc/hosts", spec.hosts.as_str()), ("resolv.conf", "/etc/resolv.conf", &spec.resolv_conf)];
        for (name, target, text) in own.into_iter().chain(termination_log) {
            fs::write(folder.join(name), text).at(folder)?;
            binds.push(Bind { source: folder.join(name), target: Path::new("/").join(target), read_only: false });
        }
        // Other pods share an image's folder, so nothing is ever added to it.
        let make_within = |volume: &Path, at: &Path, source: &Path| {
            let mut images =
                spec.mounts.iter().filter(|it| it.image.is_some()).filter_map(|it| volumes.get(&it.volume));
            match images.find(|image| volume.starts_with(image)).and_then(|image| at.strip_prefix(image).ok()) {
                Some(path) if !at.exists() => {
                    Err(misconfigured(format!("an image volume has no {path:?}, to use as a subPath or to mount on")))
                }
                _ => root::make_mount_point(at, source),
            }
        };
        for mount in &spec.mounts {
            let volume = volumes.get(&mount.volume);
            let volume = volume.ok_or_else(|| misconfigured(format!("the volume {:?} is not ready", mount.volume)))?;
            let mut source = volume.clone();
            if !mount.sub_path.as_os_str().is_empty() {
                source = root::locate(volume, &mount.sub_path)?;
                make_within(volume, &source, volume)?;
            }
            binds.retain(|own| own.target != mount.path);
            binds.push(Bind { source, target: mount.path.clone(), read_only: mount.read_only });
        }
        binds.sort_by_key(|bind| bind.target.components().count());
        let working_dir = Path::new("/").join(&spec.working_dir);
        for path in ["/proc", "/sys", "/dev", "/tmp", "/var/tmp"].map(Path::new).into_iter().chain([&*working_dir]) {
            root.make_mount_point(path, folder)?;
        }
        for path in ["/etc/passwd", "/etc/group", "/etc/hostname"] {
            root.make_mount_point(Path::new(path), Path::new("/dev/null"))?;
        }
        for (index, bind) in binds.iter().enumerate() {
            match binds[..index]
                .iter()
                .rev()
                .find_map(|outer| Some((outer, bind.target.strip_prefix(&outer.target).ok()?)))
            {
                Some((outer, inside)) => {
                    make_within(&outer.source, &root::locate(&outer.source, inside)?, &bind.source)?
                }
                None => root.make_mount_point(&bind.target, &bind.source)?,
            }
        }

        let mut env: Vec<_> = spec.env.iter().filter(|(name, _)| can_set(name)).cloned().collect();
        let home = env.extract_if(.., |(name, _)| name == "HOME").last().map_or("/".into(), |(_, home)| home);
        let mut options: Vec<String> = program::ISOLATION.map(Into::into).into();
        options.extend(matches!(root, Root::Overlay { .. }).then(|| "--userns".into()));
        options.extend([format!("--hostname={hostname}"), format!("--home={home}")]);
        options.push(format!("--pwd={}", working_dir.display()));
        let security = spec.container.security_context.as_ref();
        if security.is_none_or(|security| security.read_only_root_filesystem != Some(true)) {
            options.push(if root.writable().is_some() { "--writable" } else { "--writable-tmpfs" }.into());
        }
        options.extend(binds.iter().map(Bind::option).collect::<Result<Vec<_>>>()?);
        let options = options.into_iter().map(Into::into).collect();
        Ok(Self { options, env, home, working_dir, first_size: writable_size(&root)?, root })
    }

    /// What the container has written to its root. Blocks.
    pub(super) fn written(&self) -> io::Result<TreeSize> {
        let (now, first) = (writable_size(&self.root)?, self.first_size);
        Ok(TreeSize { bytes: now.bytes.saturating_sub(first.bytes), inodes: now.inodes.saturating_sub(first.inodes) })
    }

    /// Starts `argv` in a new container, with a PID namespace of its own.
    pub(super) fn spawn(&self, argv: &[String], streams: Streams) -> io::Result<(Pid, Process)> {
        let mut command = program::command("exec");
        command.arg("--pid").args(&self.options).arg(self.root.path()).args(argv);
        if let Root::Overlay { overlay, .. } = &self.root {
            overlay.show_to(&mut command);
        }
        command.envs(self.env.iter().map(|(name, value)| (format!("APPTAINERENV_{name}"), value)));
        let terminal = set_streams(&mut command, streams)?;
        #[expect(unsafe_code)]
        // SAFETY: between fork and exec the closure makes two system calls and allocates nothing.
        unsafe {
            command.pre_exec(move || become_session_leader(streams.tty));
        }
        let mut child = tokio::process::Command::from(command).spawn()?;
        let pid = child.id().and_then(|pid| Pid::from_raw(pid.cast_signed())).ok_or(io::ErrorKind::NotFound)?;
        let (pipes, group) = (take_pipes(&mut child), Group(pid));
        let process = Process::new(async move {
            let (status, _group) = (child.wait().await?, group);
            Ok(status.code().unwrap_or(128 + status.signal().unwrap_or_default()))
        });
        Ok((pid, with_streams(process, pipes, terminal, streams)?))
    }

    /// Starts `argv` in the running container.
    pub(super) fn join(&self, namespaces: Arc<Namespaces>, argv: &[String], streams: Streams) -> io::Result<Process> {
        let (program, arguments) = argv.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let mut command = Command::new(program);
        command.args(arguments).env_clear().envs(streams.tty.then_some(("TERM", "xterm")));
        command.envs(self.env.iter().cloned()).env("HOME", &self.home);
        let terminal = set_streams(&mut command, streams)?;
        let working_dir = CString::new(self.working_dir.as_os_str().as_encoded_bytes())?;
        let Joined { mut launcher, pid, exit } = namespaces.spawn(command, working_dir, streams.tty)?;
        let (pipes, group) = (take_pipes(&mut launcher), Group(pid));
        let process = Process::new(async move {
            let _ = launcher.wait().await;
            let code = exit.await.map_err(io::Error::other)?;
            // What the command has left in the background lives on in the container, as on a kubelet.
            std::mem::forget(group);
            Ok(code?)
        });
        with_streams(process, pipes, terminal, streams).map(end_output_after_exit)
    }
}

fn writable_size(root: &Root) -> io::Result<TreeSize> {
    root.writable().map_or(Ok(TreeSize::default()), |folder| tree_size(&folder))
}

/// A process that the command has left in the background may hold its pipes open for ever.
fn end_output_after_exit(mut process: Process) -> Process {
    let exit = std::mem::replace(&mut process.exit, std::future::pending().boxed()).shared();
    for output in [&mut process.stdout, &mut process.stderr] {
        let Some(reader) = output.take() else { continue };
        let lingered = exit.clone().then(|_| tokio::time::sleep(LINGER)).boxed();
        let chunks =
            futures::stream::unfold((ReaderStream::new(reader), lingered), async |(mut chunks, mut lingered)| {
                let chunk = tokio::select! {
                    biased;
                    chunk = chunks.next() => chunk?,
                    () = &mut lingered => return None,
                };
                Some((chunk, (chunks, lingered)))
            });
        *output = Some(Box::new(StreamReader::new(chunks.fuse().boxed())));
    }
    process.exit = exit.boxed();
    process
}

/// Runs between fork and exec.
pub(super) fn become_session_leader(tty: bool) -> io::Result<()> {
    rustix::process::setsid()?;
    if tty {
        rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
    }
    Ok(())
}

/// Returns our end of the terminal, if there is one.
fn set_streams(command: &mut Command, streams: Streams) -> io::Result<Option<OwnedFd>> {
    let terminal = streams.tty.then(open_terminal).transpose()?;
    let stream = |wanted: bool| match &terminal {
        Some((_, theirs)) => theirs.try_clone().map(Stdio::from),
        None => Ok(if wanted { Stdio::piped() } else { Stdio::null() }),
    };
    command.stdin(stream(streams.stdin)?).stdout(stream(streams.stdout)?).stderr(stream(streams.stderr)?);
    Ok(terminal.map(|(ours, _)| ours))
}

type Pipes = (Option<Writer>, Option<Reader>, Option<Reader>);

fn take_pipes(child: &mut Child) -> Pipes {
    (
        child.stdin.take().map(|pipe| Box::new(pipe) as _),
        child.stdout.take().map(|pipe| Box::new(pipe) as _),
        child.stderr.take().map(|pipe| Box::new(pipe) as _),
    )
}

fn with_streams(
    mut process: Process,
    pipes: Pipes,
    terminal: Option<OwnedFd>,
    streams: Streams,
) -> io::Result<Process> {
    (process.stdin, process.stdout, process.stderr) = pipes;
    if let Some(ours) = terminal {
        let input = pipe::Sender::from_file_unchecked(File::from(ours.try_clone()?))?;
        process.stdin = streams.stdin.then(|| Box::new(input) as _);
        process.stdout = Some(Box::new(pipe::Receiver::from_file_unchecked(File::from(ours.try_clone()?))?));
        process.resize = Some(Box::new(move |TerminalSize { width, height }| {
            let _ = tcsetwinsize(&ours, Winsize { ws_row: height, ws_col: width, ws_xpixel: 0, ws_ypixel: 0 });
        }));
    }
    Ok(process)
}

/// Kills a session leader's process group when it is dropped.
struct Group(Pid);

impl Drop for Group {
    fn drop(&mut self) {
        let _ = kill_process_group(self.0, Signal::KILL);
    }
}

/// Our end, which does not block, and the process's.
fn open_terminal() -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = pty::openpt(flags)?;
    pty::unlockpt(&ours)?;
    rustix::io::ioctl_fionbio(ours.as_fd(), true)?;
    let theirs = pty::ioctl_tiocgptpeer(&ours, flags)?;
    Ok((ours, theirs))
}

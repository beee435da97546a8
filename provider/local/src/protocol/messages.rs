//! What the node and a pod's shim say to each other: one request to a connection.
//!
//! A shim outlives upgrades of the node. Add only fields with defaults, or raise [`VERSION`] and keep speaking the old.

use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use outrigger_contract::{AttemptId, ContainerUsage, Exit, Streams};
use serde::{Deserialize, Serialize};

use crate::linux::cgroup::{Cgroup, Limits};
use crate::linux::ids::IdRange;
use crate::linux::pod_users::PodUsers;
use crate::protocol::log_files::Rotation;

pub(crate) const VERSION: u32 = 1;

/// The program name that makes a process the spawner, and that `ps` shows for shims.
pub(crate) const SPAWNER_NAME: &str = "outrigger-shim";

pub(crate) const OWN_PROGRAM: &str = "/proc/self/exe";

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Envelope {
    pub(crate) version: u32,
    pub(crate) request: Request,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Request {
    /// Answered by [`Reply::Hello`].
    Hello,
    /// The network is set up, so the sandbox is complete.
    Ready {
        ips: Vec<IpAddr>,
    },
    /// Answered with a descriptor of the volume's folder in memory. With `own`, that is a file system of its own.
    Volume {
        name: String,
        own: bool,
        bytes: Option<u64>,
    },
    /// Comes with a packed [`ContainerConfig`]. Answered as `Inspect` is, or by [`Reply::Failed`] if nothing was begun.
    Start {
        attempt: AttemptId,
        target: Option<AttemptId>,
        stop: i32,
    },
    /// Answered by `Running`, `Ended` or `Absent`.
    Inspect {
        attempt: AttemptId,
    },
    /// Answered by `Ended` or `Absent`.
    Wait {
        attempt: AttemptId,
    },
    Signal {
        attempt: AttemptId,
        kill: bool,
    },
    /// Comes with the packed command. Answered by `Joined`, then `Exited`. Hanging up kills the command.
    Exec {
        attempt: AttemptId,
        streams: Streams,
    },
    /// Answered by `Joined`, then `Ended`.
    Attach {
        attempt: AttemptId,
        streams: Streams,
    },
    /// Answered with a TCP socket of the pod's network.
    Socket {
        v6: bool,
    },
    /// Gives the pod its link and this address, under `network: cluster`.
    AddRouter {
        address: Ipv4Addr,
    },
    /// Answered with the router's packet socket and the pod's tables of sockets.
    Router,
    /// Answered with a TCP socket of the router.
    RouterSocket,
    Usage,
    /// The node has changed the limits of the containers' cgroups.
    Resized,
    /// Kills the containers, records their ends and ends the shim, which closes the connection.
    Shutdown,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Reply {
    Hello(Hello),
    Done,
    Running,
    Ended(Exit),
    /// The shim holds nothing of the attempt. Its records tell the rest.
    Absent,
    /// Comes with the [`StdioFds`] that are `true` here: stdin, stdout, stderr, terminal.
    Joined([bool; 4]),
    Exited(i32),
    Usage(Vec<ContainerUsage>),
    Failed(Failure),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Failure {
    pub(crate) message: String,
    /// Whether the cause is in the pod's spec.
    pub(crate) misconfigured: bool,
}

impl Failure {
    /// A message may quote a user's argument, and has to fit in a packet and in a pod's status.
    const MAX_CHARS: usize = 2048;

    pub(crate) fn new(message: impl ToString) -> Self {
        Self { message: message.to_string().chars().take(Self::MAX_CHARS).collect(), misconfigured: false }
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        error.downcast().unwrap_or_else(Self::new)
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Hello {
    /// The [`SandboxConfig::id`].
    pub(crate) id: u64,
    /// As the node sees it.
    pub(crate) pid: i32,
    /// Missing until the sandbox is complete.
    pub(crate) ips: Option<Vec<IpAddr>>,
    /// Whether it serves [`Request::Router`].
    #[serde(default)]
    pub(crate) has_router: bool,
    #[serde(default)]
    pub(crate) has_subordinate_ids: bool,
    /// Whether it applies [`Program::seccomp_filter`].
    #[serde(default)]
    pub(crate) has_seccomp_filter: bool,
}

/// The descriptors through which others write a process's input and read its output.
#[derive(Default)]
pub(crate) struct StdioFds {
    pub(crate) stdin: Option<OwnedFd>,
    pub(crate) stdout: Option<OwnedFd>,
    pub(crate) stderr: Option<OwnedFd>,
    pub(crate) terminal: Option<OwnedFd>,
}

impl StdioFds {
    /// Which are there, and their descriptors.
    pub(crate) fn to_message(&self) -> ([bool; 4], Vec<BorrowedFd<'_>>) {
        let all = [&self.stdin, &self.stdout, &self.stderr, &self.terminal];
        (all.map(Option::is_some), all.into_iter().flatten().map(AsFd::as_fd).collect())
    }

    pub(crate) fn take(present: [bool; 4], fds: &mut impl Iterator<Item = OwnedFd>) -> Self {
        let [stdin, stdout, stderr, terminal] = present.map(|present| present.then(|| fds.next()).flatten());
        Self { stdin, stdout, stderr, terminal }
    }
}

/// What a shim is started with.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SandboxConfig {
    /// Tells a pod's sandboxes apart.
    pub(crate) id: u64,
    pub(crate) dir: PathBuf,
    pub(crate) hostname: String,
    pub(crate) rootless: bool,
    /// With a single id, the shim makes a user namespace. Otherwise it stays in the node's.
    pub(crate) ids: IdRange,
    pub(crate) own_network: bool,
    pub(crate) own_ipc: bool,
    /// `hostUsers: false`, on a node with root.
    pub(crate) own_users: bool,
    /// Set by the shim, with `own_users`.
    #[serde(skip)]
    pub(crate) users: Option<PodUsers>,
    pub(crate) processes: PidNamespace,
    /// Paths beneath `/proc/sys`, and their values.
    pub(crate) sysctls: Vec<(String, String)>,
    pub(crate) cgroup: Option<Cgroup>,
    pub(crate) rotation: Rotation,
}

/// Whose processes a container sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum PidNamespace {
    Container,
    Pod,
    Machine,
}

/// One attempt, with nothing of Kubernetes left in it. It holds secrets, so it is never written to a disk.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ContainerConfig {
    pub(crate) image: String,
    pub(crate) image_id: String,
    /// Top first. `None` stands for the machine's own programs.
    pub(crate) layers: Option<Vec<PathBuf>>,
    /// Folders that the machine's own programs must not bring along.
    pub(crate) hidden: Vec<PathBuf>,
    /// The node's own cpuset of version 1, which the container stays in. Java ignores all limits unless it sees one.
    #[serde(default)]
    pub(crate) cpuset: Option<PathBuf>,
    pub(crate) read_only: bool,
    pub(crate) privileged: bool,
    pub(crate) unmasked: bool,
    pub(crate) user: UserRequest,
    pub(crate) program: Program,
    pub(crate) binds: Vec<Bind>,
    pub(crate) hooks: Vec<Hook>,
    /// The folders that the image declares as volumes.
    pub(crate) image_volumes: Vec<PathBuf>,
    pub(crate) hosts: String,
    pub(crate) resolv_conf: String,
    pub(crate) termination_log: Option<PathBuf>,
    pub(crate) limits: Limits,
    pub(crate) stdin: bool,
    pub(crate) stdin_once: bool,
    pub(crate) tty: bool,
}

/// Who a container should run as, before its image's `/etc/passwd` is read.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct UserRequest {
    /// A name or a number. Empty means root.
    pub(crate) user: String,
    /// A name or a number. Empty means the user's own.
    pub(crate) group: String,
    pub(crate) groups: Vec<u32>,
    /// Whether the image's `/etc/group` adds no groups.
    pub(crate) strict: bool,
}

/// A process of a container. The shim keeps the first one's, as the model for commands.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Program {
    pub(crate) argv: Vec<String>,
    pub(crate) env: Vec<(String, String)>,
    pub(crate) cwd: PathBuf,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) groups: Vec<u32>,
    /// It stays the node's account, which a user namespace shows as `uid` and `gid`.
    pub(crate) as_account: bool,
    /// It has the supplementary groups of the node's account in place of `groups`.
    pub(crate) keeps_groups: bool,
    /// Its image was unpacked without owners, so it may treat every file as its own.
    pub(crate) owns_all_files: bool,
    /// With the `CAP_` prefix.
    pub(crate) capabilities: Vec<String>,
    pub(crate) no_new_privileges: bool,
    pub(crate) seccomp: bool,
    /// A seccomp profile of type `Localhost`, as the fields of its BPF instructions. Empty without one.
    #[serde(default)]
    pub(crate) seccomp_filter: Vec<(u16, u8, u8, u32)>,
    pub(crate) oom_score: i32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Bind {
    pub(crate) source: PathBuf,
    pub(crate) sub_path: PathBuf,
    pub(crate) target: PathBuf,
    pub(crate) read_only: bool,
    /// A device file that must work.
    #[serde(default)]
    pub(crate) device: bool,
    /// Set for a claim from before the node had subordinate ids: the folder that records which have been given to a user.
    #[serde(default)]
    pub(crate) chown_records: Option<PathBuf>,
    /// For an `image` volume, its layers in the place of `source`, top first.
    #[serde(default)]
    pub(crate) layers: Vec<PathBuf>,
}

/// A program of the machine that runs once the container's mounts are made, as OCI's `createContainer` hooks do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Hook {
    pub(crate) path: PathBuf,
    /// The first is the program's name.
    pub(crate) args: Vec<String>,
    /// Each as `NAME=VALUE`.
    pub(crate) env: Vec<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_keeps_its_spelling() {
        let attempt = AttemptId { container: "main".into(), number: 2 };
        let envelope = Envelope { version: VERSION, request: Request::Signal { attempt, kill: true } };
        let text = r#"{"version":1,"request":{"signal":{"attempt":{"container":"main","number":2},"kill":true}}}"#;
        assert_eq!(serde_json::to_string(&envelope).unwrap(), text);
        let hello: Reply = serde_json::from_str(r#"{"hello":{"id":3,"pid":7,"ips":["10.0.0.2"],"later":1}}"#).unwrap();
        let ips = Some(vec![[10, 0, 0, 2].into()]);
        let (has_router, has_subordinate_ids, has_seccomp_filter) = (false, false, false);
        assert_eq!(
            hello,
            Reply::Hello(Hello { id: 3, pid: 7, ips, has_router, has_subordinate_ids, has_seccomp_filter })
        );
    }

    #[test]
    fn ends_arrive_in_their_places() {
        let (stderr, terminal) = rustix::pipe::pipe().unwrap();
        let sent = StdioFds { stderr: Some(stderr), terminal: Some(terminal), ..StdioFds::default() };
        let (present, fds) = sent.to_message();
        let ends = StdioFds::take(present, &mut fds.iter().map(|fd| fd.try_clone_to_owned().unwrap()));
        assert!(ends.stdin.is_none() && ends.stdout.is_none());
        assert_eq!(rustix::io::write(ends.terminal.unwrap(), b"x"), Ok(1));
        assert_eq!(rustix::io::read(ends.stderr.unwrap(), &mut [0u8; 4]), Ok(1));
    }
}

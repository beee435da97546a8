//! Which sockets listen, and whether a tree of processes holds them.

use std::collections::{HashSet, VecDeque};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use outrigger_fs::unless_missing;

/// `TCP_LISTEN`, as `/proc/net/tcp` writes it.
const LISTEN: &str = "0A";
const ESTABLISHED: &str = "01";
/// `TCP_CLOSE`, which for a UDP socket means that it is not connected.
const UNCONNECTED: &str = "07";

/// Files of `/proc/net`. A kernel without IPv6 lacks the last three.
pub(crate) const SOCKET_TABLES: [&str; 6] = ["sockstat", "tcp", "udp", "sockstat6", "tcp6", "udp6"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Listener {
    pub(crate) address: IpAddr,
    pub(crate) port: u16,
    pub(crate) inode: u64,
}

/// The TCP listeners in the network namespace of the process `pid`.
pub(crate) fn all(pid: i32) -> io::Result<Vec<Listener>> {
    let mut found = Vec::new();
    for table in ["tcp", "tcp6"] {
        // A kernel without IPv6 has no second table.
        let Some(file) = unless_missing(File::open(format!("/proc/{pid}/net/{table}")))? else { continue };
        found.extend(in_tcp_table(file)?);
    }
    Ok(found)
}

/// Those on `port`.
pub(crate) fn on_port(pid: i32, port: u16) -> io::Result<Vec<Listener>> {
    all(pid).map(|all| all.into_iter().filter(|listener| listener.port == port).collect())
}

pub(crate) fn in_tcp_table(table: impl Read) -> io::Result<Vec<Listener>> {
    // Listeners come first. The kernel takes milliseconds to go through the rest, so little is asked for at a time.
    let lines = BufReader::with_capacity(256, table).lines().skip(1);
    lines.map_while(|line| line.map(|line| parse(&line, LISTEN)).transpose()).collect()
}

pub(crate) fn in_udp_table(table: impl Read) -> io::Result<Vec<Listener>> {
    BufReader::new(table).lines().filter_map(|line| line.map(|line| parse(&line, UNCONNECTED)).transpose()).collect()
}

/// The connected TCP socket of this process's network namespace whose own end is `local`.
pub(crate) fn connected_at(local: SocketAddr) -> io::Result<Option<Listener>> {
    for table in ["tcp", "tcp6"] {
        let text = unless_missing(fs::read_to_string(format!("/proc/self/net/{table}")))?.unwrap_or_default();
        let mut all = text.lines().filter_map(|line| parse(line, ESTABLISHED));
        if let Some(found) = all.find(|socket| SocketAddr::new(socket.address, socket.port) == local) {
            return Ok(Some(found));
        }
    }
    Ok(None)
}

/// A line of a table, if its socket is in `state`. Addresses are written as 32-bit words in the machine's byte order.
fn parse(line: &str, state: &str) -> Option<Listener> {
    let fields: Vec<_> = line.split_whitespace().collect();
    let (address, port) = fields.get(1).filter(|_| fields.get(3) == Some(&state))?.split_once(':')?;
    let word = |at: usize| Some(u32::from_str_radix(address.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..address.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let address =
        <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from).or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from));
    let (port, inode) = (u16::from_str_radix(port, 16).ok()?, fields.get(9)?.parse().ok()?);
    Some(Listener { address: address.ok()?.to_canonical(), port, inode })
}

/// Those of `listeners` that the kernel would give a connection to `address` to: the most specific ones.
pub(crate) fn accepting(listeners: &[Listener], address: IpAddr) -> Vec<Listener> {
    let any_v4 = address.is_ipv4().then_some(Ipv4Addr::UNSPECIFIED.into());
    let bound_to = |bound: IpAddr| listeners.iter().copied().filter(|one| one.address == bound).collect::<Vec<_>>();
    let candidates = [Some(address), any_v4, Some(Ipv6Addr::UNSPECIFIED.into())];
    candidates.into_iter().flatten().map(bound_to).find(|found| !found.is_empty()).unwrap_or_default()
}

/// The inodes of those `listeners` that neither the process `root` nor any of its descendants holds.
pub(crate) fn not_held(listeners: &[Listener], root: i32) -> io::Result<HashSet<u64>> {
    search(listeners, root, Err)
}

/// As [`not_held`], but passes over processes whose files are hidden, such as zombies and setuid programs.
pub(crate) fn not_seen_held(listeners: &[Listener], root: i32) -> io::Result<HashSet<u64>> {
    search(listeners, root, |_| Ok(()))
}

fn search(listeners: &[Listener], root: i32, on_error: fn(io::Error) -> io::Result<()>) -> io::Result<HashSet<u64>> {
    let mut inodes: HashSet<_> = listeners.iter().map(|listener| listener.inode).collect();
    // Fails on a kernel that lists no children, where every listener would pass for a stranger's.
    fs::metadata("/proc/thread-self/children")?;
    let mut processes = VecDeque::from([root.to_string()]);
    // Any process may end at any moment, and its files with it.
    let entries = |path: String| {
        let entries = unless_missing(fs::read_dir(path)).or_else(|error| on_error(error).map(|()| None));
        entries.map(|entries| entries.into_iter().flatten().flatten())
    };
    while let Some(pid) = processes.pop_front().filter(|_| !inodes.is_empty()) {
        for descriptor in entries(format!("/proc/{pid}/fd"))? {
            let target =
                unless_missing(fs::read_link(descriptor.path())).or_else(|error| on_error(error).map(|()| None));
            let target = target?.unwrap_or_default();
            let inode = target.to_str().and_then(|text| text.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok());
            if inode.is_some_and(|inode| inodes.remove(&inode)) && inodes.is_empty() {
                return Ok(inodes);
            }
        }
        for thread in entries(format!("/proc/{pid}/task"))? {
            let children = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
            processes.extend(children.split_whitespace().map(String::from));
        }
    }
    Ok(inodes)
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_listener_belongs_to_the_tree_that_holds_it() {
        let (own, socket) = (std::process::id().cast_signed(), TcpListener::bind("127.0.0.1:0").unwrap());
        let found = on_port(own, socket.local_addr().unwrap().port()).unwrap();
        assert_eq!(found.iter().map(|one| one.address).collect::<Vec<_>>(), [Ipv4Addr::LOCALHOST]);
        let mut other = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let mut holder = Command::new("sleep").arg("600").stdin(std::os::fd::OwnedFd::from(socket)).spawn().unwrap();
        let is_held = |root: u32| not_held(&found, root.cast_signed()).unwrap().is_empty();
        let held = [std::process::id(), holder.id(), other.id()].map(is_held);
        for child in [&mut other, &mut holder] {
            child.kill().and_then(|()| child.wait()).unwrap();
        }
        assert_eq!(held, [true, true, false]);
    }

    #[test]
    fn the_most_specific_listener_takes_a_connection() {
        let listener = |address: &str| Listener { address: address.parse().unwrap(), port: 80, inode: 1 };
        let all = ["127.0.0.1", "0.0.0.0", "::", "10.0.0.1"].map(listener);
        let v4 = Ipv4Addr::LOCALHOST.into();
        assert_eq!([0, 1, 2].map(|from| accepting(&all[from..], v4)), [[all[0]], [all[1]], [all[2]]]);
        assert_eq!(accepting(&all[3..], v4), []);
        assert_eq!(accepting(&all, Ipv6Addr::LOCALHOST.into()), [all[2]]);
    }

    #[test]
    #[cfg(target_endian = "little")]
    fn both_tables_are_read() {
        let line =
            |address: &str, state: &str| parse(&format!("0: {address}:0050 0:0 {state} 0:0 0:0 0 0 0 77 1"), LISTEN);
        let listener = |address: &str| Some(Listener { address: address.parse().unwrap(), port: 80, inode: 77 });
        assert_eq!(line("00000000000000000000000001000000", "0A"), listener("::1"));
        assert_eq!(line("0000000000000000FFFF00000100007F", "0A"), listener("127.0.0.1"));
        assert_eq!(line("0100007F", "01"), None);
    }
}

//! Keeps callers who have not proved their rights to a small share of the node's connections and memory.
//!
//! Refusing new connections at a limit would let anyone lock the API server out. So when the share is used up, an old
//! connection is closed: the oldest of the largest group. A group is one address's connections that have sent nothing,
//! or those that have sent something.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::limits::{SILENT_GRACE, UNAUTHENTICATED_BYTES, UNAUTHENTICATED_CONNECTIONS, UNAUTHENTICATED_GRACE};

/// The connections of one listener on which no request has been authorized yet.
#[derive(Default)]
pub struct Unauthenticated {
    table: Mutex<Table>,
    removed: Notify,
}

#[derive(Default)]
struct Table {
    entries: HashMap<u64, Entry>,
    /// Kept up to date, so that a flood costs no pass over all connections for each new one.
    groups: HashMap<GroupKey, Group>,
    next_id: u64,
    received_bytes: usize,
}

/// An address, and whether its connections have sent nothing.
type GroupKey = (IpAddr, bool);

#[derive(Default)]
struct Group {
    /// Oldest first.
    ids: BTreeSet<u64>,
    received_bytes: usize,
}

struct Entry {
    address: IpAddr,
    accepted: Instant,
    received_bytes: usize,
    must_close: CancellationToken,
}

impl Entry {
    fn group(&self) -> GroupKey {
        (self.address, self.received_bytes == 0)
    }

    fn grace_ends(&self) -> Instant {
        self.accepted + if self.received_bytes == 0 { SILENT_GRACE } else { UNAUTHENTICATED_GRACE }
    }
}

impl Table {
    /// Of the groups that weigh most, the connection whose grace ends first, and that time.
    fn next_to_close(&self, weight: impl Fn(&Group) -> usize) -> Option<(u64, Instant)> {
        let most = self.groups.values().map(&weight).max()?;
        let oldest = self.groups.values().filter(|group| weight(group) == most).filter_map(|group| group.ids.first());
        oldest.filter_map(|id| Some((*id, self.entries.get(id)?.grace_ends()))).min_by_key(|&(id, ends)| (ends, id))
    }

    fn insert(&mut self, id: u64, entry: Entry) {
        let group = self.groups.entry(entry.group()).or_default();
        group.ids.insert(id);
        group.received_bytes += entry.received_bytes;
        self.received_bytes += entry.received_bytes;
        self.entries.insert(id, entry);
    }

    fn remove(&mut self, id: u64) -> Option<Entry> {
        let entry = self.entries.remove(&id)?;
        self.received_bytes -= entry.received_bytes;
        let group = self.groups.get_mut(&entry.group())?;
        group.ids.remove(&id);
        group.received_bytes -= entry.received_bytes;
        if group.ids.is_empty() {
            self.groups.remove(&entry.group());
        }
        Some(entry)
    }

    fn close(&mut self, id: u64) {
        if let Some(entry) = self.remove(id) {
            entry.must_close.cancel();
        }
    }
}

impl Unauthenticated {
    /// Counts a new connection, once there is room for it.
    ///
    /// A connection is not closed for another in its first moments, so a burst of honest callers only waits.
    pub async fn add(self: &Arc<Self>, address: IpAddr) -> UnauthenticatedConnection {
        loop {
            let removed = self.removed.notified();
            let grace_ends = {
                let mut table = self.table.lock();
                let is_full = table.entries.len() >= UNAUTHENTICATED_CONNECTIONS;
                match is_full.then(|| table.next_to_close(|group| group.ids.len())).flatten() {
                    Some((_, grace_ends)) if Instant::now() < grace_ends => grace_ends,
                    oldest => {
                        oldest.into_iter().for_each(|(id, _)| table.close(id));
                        return self.insert(&mut table, address);
                    }
                }
            };
            let _ = timeout_at(grace_ends, removed).await;
        }
    }

    fn insert(self: &Arc<Self>, table: &mut Table, address: IpAddr) -> UnauthenticatedConnection {
        let (id, must_close) = (table.next_id, CancellationToken::new());
        table.next_id += 1;
        let entry = Entry { address, accepted: Instant::now(), received_bytes: 0, must_close: must_close.clone() };
        table.insert(id, entry);
        UnauthenticatedConnection { all: Arc::clone(self), id, must_close }
    }
}

/// One connection's part of the share, which it has until this is dropped.
pub struct UnauthenticatedConnection {
    all: Arc<Unauthenticated>,
    id: u64,
    must_close: CancellationToken,
}

impl UnauthenticatedConnection {
    /// Resolves if the connection must be closed to make room.
    pub fn must_close(&self) -> impl Future<Output = ()> + use<> {
        self.must_close.clone().cancelled_owned()
    }

    /// Counts bytes that the caller has sent, which the node may have to hold until the request is whole.
    pub(crate) fn count_received(&self, bytes: usize) {
        let mut table = self.all.table.lock();
        let Some(entry) = table.remove(self.id) else { return };
        table.insert(self.id, Entry { received_bytes: entry.received_bytes + bytes, ..entry });
        while table.received_bytes > UNAUTHENTICATED_BYTES
            && let Some((id, _)) = table.next_to_close(|group| group.received_bytes)
        {
            table.close(id);
            self.all.removed.notify_waiters();
        }
    }
}

impl Drop for UnauthenticatedConnection {
    fn drop(&mut self) {
        if self.all.table.lock().remove(self.id).is_some() {
            self.all.removed.notify_waiters();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use futures::FutureExt;

    use super::*;

    const HONEST: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
    const GREEDY: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2));

    async fn add_many(all: &Arc<Unauthenticated>, address: IpAddr, count: usize) -> Vec<UnauthenticatedConnection> {
        let mut connections = Vec::new();
        for _ in 0..count {
            connections.push(all.add(address).await);
        }
        connections
    }

    fn closed(connections: &[UnauthenticatedConnection]) -> Vec<usize> {
        (0..connections.len()).filter(|index| connections[*index].must_close().now_or_never().is_some()).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn the_oldest_of_the_busiest_address_makes_room_after_its_grace() {
        let (all, start) = (Arc::default(), Instant::now());
        let honest = add_many(&all, HONEST, 1).await;
        let greedy = add_many(&all, GREEDY, UNAUTHENTICATED_CONNECTIONS + 1).await;
        assert_eq!((closed(&honest), closed(&greedy)), (vec![], vec![0, 1]));
        assert_eq!(start.elapsed(), SILENT_GRACE);
    }

    #[tokio::test(start_paused = true)]
    async fn silent_connections_never_close_a_slow_caller_of_their_own_address() {
        let (all, start) = (Arc::default(), Instant::now());
        let slow = add_many(&all, HONEST, 1).await;
        slow[0].count_received(1);
        let _silent = add_many(&all, HONEST, UNAUTHENTICATED_CONNECTIONS * 12).await;
        assert!(start.elapsed() > UNAUTHENTICATED_GRACE && closed(&slow).is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn a_burst_of_honest_callers_waits_and_loses_nothing() {
        let (all, start) = (Arc::default(), Instant::now());
        let mut burst = add_many(&all, HONEST, UNAUTHENTICATED_CONNECTIONS).await;
        burst.iter().for_each(|connection| connection.count_received(1));
        let authorize_one = async {
            tokio::time::sleep(UNAUTHENTICATED_GRACE / 4).await;
            burst.pop();
        };
        tokio::join!(all.add(HONEST), authorize_one);
        assert_eq!((closed(&burst), start.elapsed()), (vec![], UNAUTHENTICATED_GRACE / 4));
    }

    #[tokio::test(start_paused = true)]
    async fn too_many_bytes_close_the_address_that_has_sent_most() {
        let all = Arc::default();
        let (honest, greedy) = (add_many(&all, HONEST, 9).await, add_many(&all, GREEDY, 4).await);
        honest[0].count_received(UNAUTHENTICATED_BYTES / 8);
        greedy[1..].iter().for_each(|connection| connection.count_received(UNAUTHENTICATED_BYTES / 3));
        assert_eq!((closed(&honest), closed(&greedy)), (vec![], vec![1]));
        drop((honest, greedy));
        let table = all.table.lock();
        assert_eq!((table.received_bytes, table.entries.len(), table.groups.len()), (0, 0, 0));
    }
}

//! The node's pods that have not ended, by UID and by address.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::Ipv4Addr;
use std::sync::Arc;

use ipnet::Ipv4Net;
use outrigger_contract::PodUid;

use super::member::Member;

#[derive(Default)]
pub(super) struct Table {
    pub(super) members: HashMap<PodUid, Arc<Member>>,
    pub(super) by_address: HashMap<Ipv4Addr, PodUid>,
}

impl Table {
    pub(super) fn at(&self, address: &Ipv4Addr) -> Option<Arc<Member>> {
        self.members.get(self.by_address.get(address)?).cloned()
    }

    pub(super) fn in_namespace(&self, namespace: &str) -> Vec<Arc<Member>> {
        self.members.values().filter(|member| &*member.handle.id().namespace == namespace).cloned().collect()
    }

    pub(super) fn forget_address(&mut self, address: Option<Ipv4Addr>, uid: &PodUid) {
        if let Some(address) = address.filter(|address| self.by_address.get(address) == Some(uid)) {
            self.by_address.remove(&address);
        }
    }

    /// The search starts at a place that follows from the UID, so an address is seldom used again soon.
    pub(super) fn free_address(&self, range: Ipv4Net, uid: &PodUid) -> Option<Ipv4Addr> {
        let (first, mut hasher) = (range.network().to_bits() + 1, DefaultHasher::new());
        uid.hash(&mut hasher);
        let count = range.broadcast().to_bits() - first;
        let start = hasher.finish() as u32 % count;
        let mut all = (0..count).map(|step| Ipv4Addr::from_bits(first + (start + step) % count));
        all.find(|address| !self.by_address.contains_key(address))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_address_of_the_range_is_given_out_once() {
        let (range, uid, mut table) = ("10.0.0.0/24".parse().unwrap(), PodUid::new("u").unwrap(), Table::default());
        while let Some(address) = table.free_address(range, &uid) {
            table.by_address.insert(address, uid.clone());
        }
        let mut last_bytes: Vec<_> = table.by_address.keys().map(|address| address.octets()[3]).collect();
        last_bytes.sort_unstable();
        assert_eq!(last_bytes, (1..255).collect::<Vec<_>>());
    }
}

//! Pod addresses.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::{IpAddr, Ipv4Addr};

use ipnet::Ipv4Net;
use outrigger_contract::PodUid;
use parking_lot::Mutex;

/// It is reserved, so a Service that selects mock pods sends nothing to anyone's machine.
const RESERVED: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(240, 0, 0, 0), 5);
/// How many addresses in a row are tried before a given range counts as full.
const MAX_TRIES: usize = 256;

/// Shared by all mock nodes of the process.
static TAKEN: Mutex<BTreeSet<Ipv4Addr>> = Mutex::new(BTreeSet::new());

/// An address that no other pod of this process gets until it is dropped.
pub(crate) struct Address {
    pub(crate) ip: IpAddr,
    reserved: bool,
}

impl Address {
    /// Starts from the UID, so that separate processes rarely pick the same one.
    pub(crate) fn allocate(uid: &PodUid, range: Option<Ipv4Net>) -> Self {
        let first = BuildHasherDefault::<DefaultHasher>::new().hash_one(uid) as u32;
        let hosts = |range: Ipv4Net| {
            let at = move |step| range.network() | (range.hostmask() & Ipv4Addr::from(first.wrapping_add(step)));
            (0..=u32::MAX).map(at).map(move |ip| (ip != range.network() && ip != range.broadcast()).then_some(ip))
        };
        let candidates = range.into_iter().flat_map(|range| hosts(range).take(MAX_TRIES)).chain(hosts(RESERVED));
        let free = candidates.flatten().map(|ip| Self::reserve(ip.into())).find(|address| address.reserved);
        free.unwrap_or(Self { ip: RESERVED.network().into(), reserved: false })
    }

    /// Reserves the address that an adopted pod already has.
    pub(crate) fn reserve(ip: IpAddr) -> Self {
        Self { ip, reserved: matches!(ip, IpAddr::V4(ip) if TAKEN.lock().insert(ip)) }
    }
}

impl Drop for Address {
    fn drop(&mut self) {
        if let (IpAddr::V4(ip), true) = (self.ip, self.reserved) {
            TAKEN.lock().remove(&ip);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_taken_until_it_is_dropped() {
        let uid = PodUid::new("collides-with-itself").unwrap();
        let held: Vec<_> = (0..100).map(|_| Address::allocate(&uid, None)).collect();
        assert_eq!(held.iter().map(|address| address.ip).collect::<BTreeSet<_>>().len(), 100);
        let first = held[0].ip;
        drop(Address::reserve(first));
        assert_ne!(Address::allocate(&uid, None).ip, first);
        drop(held);
        assert_eq!(Address::allocate(&uid, None).ip, first);
    }

    #[test]
    fn a_given_range_is_used_up_first() {
        let (uid, range) = (PodUid::new("in-a-range").unwrap(), "10.0.0.1/24".parse().ok());
        let held: Vec<_> = (0..255).map(|_| Address::allocate(&uid, range)).collect();
        let is_in_range = |address: &Address| address.ip.to_string().starts_with("10.0.0.");
        assert!(held[..254].iter().all(is_in_range) && !is_in_range(&held[254]));
    }
}

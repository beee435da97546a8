//! Pod addresses.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::{IpAddr, Ipv4Addr};

use outrigger_contract::PodUid;
use parking_lot::Mutex;

/// 240.0.0.0/5 is reserved, so a Service that selects mock pods sends nothing to anyone's machine.
const NETWORK: u32 = 240 << 24;
const HOST_MASK: u32 = u32::MAX >> 5;

/// Shared by all mock nodes of the process.
static TAKEN: Mutex<BTreeSet<Ipv4Addr>> = Mutex::new(BTreeSet::new());

/// An address that no other pod of this process gets until it is dropped.
pub(crate) struct Address {
    pub(crate) ip: IpAddr,
    reserved: bool,
}

impl Address {
    /// Starts from the UID, so that separate processes rarely pick the same one.
    pub(crate) fn allocate(uid: &PodUid) -> Self {
        let mut host = BuildHasherDefault::<DefaultHasher>::new().hash_one(uid) as u32;
        loop {
            let address = Self::reserve(Ipv4Addr::from(NETWORK | host & HOST_MASK).into());
            if address.reserved {
                return address;
            }
            host = host.wrapping_add(1);
        }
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
        let held: Vec<_> = (0..100).map(|_| Address::allocate(&uid)).collect();
        assert_eq!(held.iter().map(|address| address.ip).collect::<BTreeSet<_>>().len(), 100);
        let first = held[0].ip;
        drop(Address::reserve(first));
        assert_ne!(Address::allocate(&uid).ip, first);
        drop(held);
        assert_eq!(Address::allocate(&uid).ip, first);
    }
}

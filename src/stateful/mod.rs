//! What stateful workloads need of a node: volumes on demand, a hold on readiness, and ordered groups.

mod groups;
mod hold;
mod volumes;

pub(crate) use self::groups::Groups;
pub(crate) use self::hold::Hold;
pub(crate) use self::volumes::Provisioner;

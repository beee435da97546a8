//! Features that work beside the pod synchronizer.

pub(crate) mod eviction;
pub(crate) mod failover;
mod groups;
mod hold;
mod provisioner;
pub(crate) mod reports;

pub(crate) use self::groups::Groups;
pub(crate) use self::hold::Hold;
pub(crate) use self::provisioner::Provisioner;

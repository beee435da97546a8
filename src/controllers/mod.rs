//! Features that work beside the pod synchronizer.

pub(crate) mod eviction;
pub(crate) mod failover;
mod groups;
mod provisioner;
mod readiness_hold;
pub(crate) mod reports;

pub(crate) use self::groups::Groups;
pub(crate) use self::provisioner::Provisioner;
pub(crate) use self::readiness_hold::Hold;

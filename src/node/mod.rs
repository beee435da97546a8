//! The Node object, its registration and lease, and the node's root folder.

mod adoption;
mod allocatable;
mod backend_health;
mod client_certificate;
pub(crate) mod facts;
mod fleet;
mod guarded_provider;
mod handle;
mod kill_timer;
pub(crate) mod labels;
mod leader_election;
mod lease;
mod object;
mod reconciler;
mod record;
mod registration;
mod resolver_files;
mod root_dir;
mod startup_retry;
pub(crate) mod taint;

pub(crate) use self::allocatable::Reservation;
pub(crate) use self::backend_health::{BackendHealth, ThresholdPressure};
pub(crate) use self::client_certificate::{ClientCertificate, pending_key};
#[cfg(feature = "mock")]
pub(crate) use self::fleet::Selection;
pub(crate) use self::fleet::{Fleet, Member, Simulated};
pub(crate) use self::guarded_provider::GuardedProvider;
pub(crate) use self::handle::{NodeHandle, NodeSet, NodeSnapshot, Served};
pub(crate) use self::leader_election::Leadership;
pub(crate) use self::lease::{DEFAULT_DURATION as DEFAULT_LEASE_DURATION, LeaseGate};
pub(crate) use self::object::{Endpoint, NodeTemplate, declared_features};
pub(crate) use self::record::{NodeRecord, host_name};
pub(crate) use self::registration::{Registration, dry_run_create};
pub(crate) use self::resolver_files::ResolverFiles;
pub(crate) use self::root_dir::RootDir;
pub(crate) use self::startup_retry::StartupRetry;

/// The node's background tasks. The first to end stops the node, with its error if it has one.
pub(crate) type Tasks = tokio::task::JoinSet<anyhow::Result<()>>;

/// Adapts a task that cannot fail for [`Tasks`].
pub(crate) async fn infallible(task: impl Future<Output = ()>) -> anyhow::Result<()> {
    task.await;
    Ok(())
}

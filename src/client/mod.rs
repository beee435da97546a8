//! The connection to the API server: every request has a deadline and is counted.

mod connection;
mod errors;
mod kubeconfig;
pub(crate) mod retry;
pub(crate) mod throttle;
mod watches;

pub(crate) use self::connection::{connect, with_deadline, without_nagle};
pub(crate) use self::errors::{describe_as, explain, is_outage, status_code};
pub(crate) use self::kubeconfig::load_config;
pub(crate) use self::watches::{watch, watch_logging_errors, watch_one};

//! The connection to the API server: every request has a deadline and is counted.

mod connection;
mod credentials;
mod errors;
mod kubeconfig;
mod proxy;
pub(crate) mod retry;
pub(crate) mod signing_request;
pub(crate) mod throttle;
mod tls;
mod transport;
mod watches;

pub(crate) use self::connection::{ApiServer, with_deadline};
pub(crate) use self::errors::{describe_as, explain, is_outage, is_unauthorized, status_code};
pub(crate) use self::kubeconfig::{Source, with_one_context};
pub(crate) use self::watches::{watch, watch_logging_errors, watch_one};

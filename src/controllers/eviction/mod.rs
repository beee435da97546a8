//! Node-pressure eviction, by a kubelet's rules. The [`Monitor`] measures and decides, and the [`Evictor`] acts.
//!
//! A pod that is over its own storage limits is evicted by the engine instead.

mod evictor;
mod message;
mod monitor;
mod options;
mod pressure;
mod ranking;
mod records;
mod thresholds;

pub(crate) use self::evictor::Evictor;
pub(crate) use self::monitor::Monitor;
pub(crate) use self::options::EvictionOptions;

/// The reason of a pod that is evicted or kept out, and of its event.
const EVICTED: &str = "Evicted";

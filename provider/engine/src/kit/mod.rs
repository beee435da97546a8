//! Checks a backend against the contract, with no cluster.

mod inputs;

pub use inputs::MemoryInputs;

//! The part that runs in the node. `backend` implements the contract, and starts one `pod_task` for each pod.

mod backend;
mod connection;
mod doctor;
mod image_store;
mod inspect;
mod install;
mod job_end;
mod job_tunnel;
mod pod_state;
mod pod_task;
mod relay_client;
mod sbatch_options;
mod settings;
mod squeue;
mod ssh;
mod submit_limit;
mod submitted;

pub use self::backend::Slurm;
pub use self::doctor::diagnose;
pub use self::inspect::list_volumes;
pub use self::settings::Settings;

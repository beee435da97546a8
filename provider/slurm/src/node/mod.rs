//! The part that runs in the node. `backend` implements the contract, and starts one `pod_task` for each pod.

mod backend;
mod batch_script;
mod connection;
mod doctor;
mod gang_records;
mod gangs;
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
mod site_options;
mod squeue;
mod ssh;
mod submit_limit;
mod submitted;
mod trial_job;
mod usage;

pub use self::backend::Slurm;
pub use self::doctor::{diagnose, diagnose_with_job};
pub use self::inspect::list_volumes;
pub use self::settings::Settings;

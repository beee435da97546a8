//! Real containers, without a cluster. Run as root, the whole suite runs once more as an ordinary user.

#![expect(clippy::disallowed_methods, reason = "tests may block")]
#![allow(clippy::unwrap_used)]

mod durability;
mod fixture;
mod isolation;
mod process_limit;
mod shared_pids;
mod streams;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use futures::FutureExt;
use libtest_mimic::{Arguments, Trial};
use outrigger_contract::{Backend, PodUid};

const NOBODY: u32 = 65534;
const TIMEOUT: Duration = Duration::from_secs(120);

macro_rules! trials {
    ($($module:ident::$name:ident),* $(,)?) => {
        vec![$(trial(concat!(stringify!($module), "::", stringify!($name)), $module::$name)),*]
    };
}

/// A test gets a root folder whose path is too long for a socket's address, and its pod is removed whatever happens.
fn trial(name: &str, test: impl AsyncFnOnce(PathBuf) + Send + 'static) -> Trial {
    Trial::test(name, || {
        let folder = tempfile::tempdir()?;
        let root = folder.path().join("long, with: marks ".repeat(7));
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let outcome = tokio::time::timeout(TIMEOUT, AssertUnwindSafe(test(root.clone())).catch_unwind()).await;
            fixture::open(&root).remove(&PodUid::new("u")?).await?;
            outcome?.map_err(|panic| std::panic::resume_unwind(panic))
        })
    })
}

fn as_an_ordinary_user() -> Result<(), libtest_mimic::Failed> {
    let folder = tempfile::tempdir()?;
    fs::set_permissions(folder.path(), Permissions::from_mode(0o777))?;
    let copy = folder.path().join("containers");
    // Copied by another process: one forked here meanwhile would hold the file open for writing, and make it busy.
    Command::new("cp").arg(std::env::current_exe()?).arg(&copy).status()?;
    let output = Command::new(copy).uid(NOBODY).gid(NOBODY).current_dir("/").env("TMPDIR", folder.path()).output()?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if output.status.success() { Ok(()) } else { Err(text.into()) }
}

fn main() -> ExitCode {
    if let Some(code) = outrigger_local::dispatch() {
        return code;
    }
    let mut all = trials![
        durability::an_attempt_starts_once_and_its_end_outlives_the_node,
        durability::a_killed_shim_takes_its_containers_along,
        durability::a_start_error_spends_the_attempt_and_a_bad_sub_path_does_not,
        durability::torn_records_stop_neither_adoption_nor_removal,
        durability::no_deleted_file_repeats_an_attempt_or_strands_a_process,
        durability::no_secret_is_written_where_a_deleted_tmpfs_was,
        durability::a_shim_that_alone_knows_an_exit_is_kept,
        durability::removal_leaves_nothing_and_secrets_never_reach_the_disk,
        isolation::the_host_image_shows_programs_and_little_else,
        isolation::a_command_is_confined_as_its_container_is,
        isolation::a_containers_processes_end_with_it_where_pids_are_shared,
        isolation::containers_of_one_user_can_inspect_each_other_where_pids_are_shared,
        isolation::a_second_user_works_or_is_said_to_be_needed,
        isolation::the_nodes_program_cannot_be_changed_through_proc,
        isolation::the_kernels_files_and_the_machines_null_device_are_out_of_reach,
        isolation::a_debugger_sees_its_targets_processes,
        isolation::volumes_nest_and_stay_read_only,
        isolation::a_mount_that_fails_is_a_start_error,
        isolation::sysctls_are_set_in_the_pod,
        isolation::a_memory_limit_is_enforced_or_said_not_to_be,
        process_limit::a_process_limit_is_enforced_or_said_not_to_be,
        shared_pids::nothing_of_the_machines_enters_a_pods_pid_namespace,
        shared_pids::nothing_of_the_machines_enters_a_targets_pid_namespace,
        shared_pids::the_pause_process_has_no_descriptors_and_is_in_the_pods_cgroup,
        shared_pids::a_container_that_joins_has_a_guarded_proc_devices_and_a_terminal,
        streams::a_command_ends_when_its_client_goes,
        streams::a_commands_output_ends_though_a_daemon_holds_it,
        streams::terminals_carry_input_and_their_size,
        streams::stdin_stays_open_unless_it_is_for_once,
        streams::connections_and_usage_are_the_pods_own,
    ];
    if fixture::is_root() {
        all.extend(trials![
            durability::fs_group_spares_the_modes_in_a_claim_that_is_in_use,
            durability::a_full_disk_delays_starts_and_loses_no_exit,
            isolation::a_container_is_alone_in_its_cgroups,
            isolation::a_device_that_a_container_makes_does_not_open,
            isolation::a_pod_on_the_machines_pids_is_still_killed_with_its_shim
        ]);
        all.push(Trial::test("as_an_ordinary_user", as_an_ordinary_user));
    }
    libtest_mimic::run(&Arguments::from_args(), all).exit_code()
}

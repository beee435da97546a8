//! What the machine gives a `local` node: cgroups, users and devices.

use outrigger_local::HostInfo;

use super::Report;

const APPARMOR_RESTRICTION: &str = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns";
/// As many as `useradd` gives, and images expect.
const USUAL_USERS: u32 = 65536;

pub(super) fn check(host: &HostInfo, report: &Report) {
    match host.cgroup_version {
        Some(_) if host.lacks_cpu_controller => report.warn(
            "cgroups",
            "CPU limits are not enforced: as root, run `systemctl edit user@.service` and add `Delegate=cpu memory pids`",
        ),
        Some(version) => report.ok("cgroups", format!("pods get their own, of version {version}")),
        None if host.rootless => report.warn(
            "cgroups",
            "pods' limits are not enforced: for that, run the node on cgroup v2, from a login session or a user service \
             of systemd",
        ),
        None => report.warn("cgroups", "pods' limits are not enforced: for that, make /sys/fs/cgroup writable"),
    }
    let single = "each container has a single user, so images that chown or switch user fail";
    match (host.users, host.subordinate_ids_refusal) {
        _ if !host.rootless => {}
        (1, Some(refusal)) => report.warn("users", format!("{single}: {refusal}")),
        (1, None) => report.warn("users", single),
        (users @ ..USUAL_USERS, _) => report
            .warn("users", format!("containers have only {users}: give the account {USUAL_USERS} subordinate ids")),
        (users, _) => report.ok("users", format!("containers have {users}, from the account's subordinate ids")),
    }
    for (resource, count) in &host.devices {
        report.ok("devices", format!("CDI files offer {count} of {resource}"));
    }
    host.device_problems.iter().for_each(|problem| report.warn("devices", problem));
}

/// What to do when a pod cannot get a user namespace.
pub(super) async fn user_namespace_remedy() -> String {
    if !tokio::fs::read_to_string(APPARMOR_RESTRICTION).await.is_ok_and(|value| value.trim() == "1") {
        return "as root, raise the sysctl user.max_user_namespaces, and set kernel.unprivileged_userns_clone=1 if it exists"
            .into();
    }
    let program = std::env::current_exe().unwrap_or_else(|_| "/usr/local/bin/outrigger".into());
    format!(
        "AppArmor restricts user namespaces here (kernel.apparmor_restrict_unprivileged_userns=1, Ubuntu's default): as \
         root, write `abi <abi/4.0>, profile outrigger {program:?} flags=(unconfined) {{ userns, }}` to \
         /etc/apparmor.d/outrigger, and run `systemctl reload apparmor`"
    )
}

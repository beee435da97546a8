//! What a member's containers get of their gang: the other members' names, and the place of MPI ranks.

use std::net::IpAddr;
use std::path::PathBuf;

use outrigger_contract::ContainerSpec;
use outrigger_contract::k8s::Pod;
use rustix::process::{getegid, geteuid};

use super::{GangState, Member};
use crate::agent::gpus::BindMount;

/// Runs its arguments `$0` times in one container, so that the ranks can share memory. The first failure ends it.
const RUN_RANKS: &str = r#"exec 3>&1
{
    rank=0
    while [ $rank -lt "$0" ]; do
        {
            trap : TERM
            PMIX_RANK=$((PMIX_RANK + rank)) SLURM_PROCID=$((SLURM_PROCID + rank)) SLURM_LOCALID=$rank "$@" >&3 3>&-
            echo $?
        } &
        rank=$((rank + 1))
    done
} | { trap '' TERM; while read -r code; do [ "$code" = 0 ] || exit "$code"; done; } &
trap 'trap "" TERM; kill -TERM 0; wait $!; exit $?' TERM
wait $!"#;

pub(in crate::agent) struct MemberEdits {
    pub(in crate::agent) address: Option<IpAddr>,
    hosts: String,
    /// The container that holds the pod's ranks, and how many.
    mpi: Option<(String, u32)>,
}

/// The names that cluster DNS gives a pod behind a headless Service, and a Service that is named after the pod.
fn hosts_line(Member { pod, hostname, subdomain, address }: &Member, namespace: &str, domain: &str) -> String {
    let hostname = hostname.as_ref().unwrap_or(pod);
    let suffixes =
        [format!(".{namespace}.svc.{domain}"), format!(".{namespace}.svc"), format!(".{namespace}"), "".into()];
    let stems = subdomain.iter().map(|subdomain| format!("{hostname}.{subdomain}")).chain([pod.clone()]);
    let names = stems.flat_map(|stem| suffixes.iter().map(move |suffix| format!("\t{stem}{suffix}")));
    let short = (hostname != pod).then(|| format!("\t{hostname}"));
    format!("{address}{}\n", names.chain(short).collect::<String>())
}

impl MemberEdits {
    pub(in crate::agent) fn new(gang: &GangState, pod: &Pod, cluster_domain: &str) -> Self {
        let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
        let first = pod.spec.as_ref().and_then(|spec| spec.containers.first());
        Self {
            address: gang.members.get(gang.index).map(|own| own.address),
            hosts: gang.members.iter().map(|member| hosts_line(member, namespace, cluster_domain)).collect(),
            mpi: first.filter(|_| gang.mpi_ranks > 0).map(|container| (container.name.clone(), gang.mpi_ranks)),
        }
    }

    /// Returns what must be mounted for the container.
    pub(in crate::agent) fn apply(&self, spec: &mut ContainerSpec) -> Option<BindMount> {
        spec.hosts = format!("{}\n# The pods of this gang.\n{}", spec.hosts, self.hosts);
        let (_, ranks) = self.mpi.as_ref().filter(|(name, _)| *name == spec.container.name)?;
        let of_step = |name: &str| name.starts_with("PMIX_") || (name.starts_with("SLURM_") && name != "SLURM_JWT");
        let all = std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        // The other stores are shared memory, whose layout depends on the version of PMIx.
        let step = all.filter(|(name, _)| of_step(name)).chain([("PMIX_MCA_gds".into(), "hash".into())]);
        spec.env = std::collections::BTreeMap::from_iter(step.chain(spec.env.drain(..))).into_iter().collect();
        // Slurm's PMIx server takes only clients with the account's ids.
        let security = spec.container.security_context.get_or_insert_default();
        (security.run_as_user, security.run_as_group) =
            (Some(geteuid().as_raw().into()), Some(getegid().as_raw().into()));
        if *ranks > 1 {
            spec.argv.splice(..0, ["/bin/sh".into(), "-c".into(), RUN_RANKS.into(), ranks.to_string()]);
        }
        let folder = PathBuf::from(std::env::var_os("PMIX_SERVER_TMPDIR")?);
        Some(BindMount { source: folder.clone(), target: folder, read_only: false })
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::CommandExt;

    use super::*;

    #[test]
    fn a_member_has_every_form_of_its_names() {
        let (hostname, subdomain) = (Some("job-0".into()), Some("s".into()));
        let member = Member { pod: "job-0-x".into(), hostname, subdomain, address: [10, 0, 0, 1].into() };
        let expected = "10.0.0.1 job-0.s.n.svc.d job-0.s.n.svc job-0.s.n job-0.s \
            job-0-x.n.svc.d job-0-x.n.svc job-0-x.n job-0-x job-0\n";
        assert_eq!(hosts_line(&member, "n", "d").replace('\t', " "), expected);
    }

    #[test]
    fn each_rank_has_its_number_and_a_failure_gives_the_exit_code() {
        let run = |script: &str| {
            let mut shell = std::process::Command::new("/bin/sh");
            shell.args(["-c", RUN_RANKS, "3", "sh", "-c", script, "$(not run)"]).env("PMIX_RANK", "6").process_group(0);
            let output = shell.output().unwrap();
            let mut lines = Vec::from_iter(String::from_utf8(output.stdout).unwrap().lines().map(String::from));
            lines.sort();
            (output.status.code(), lines.join(","))
        };
        let numbered = "6 0 $(not run),7 1 $(not run),8 2 $(not run)";
        assert_eq!(run(r#"echo "$PMIX_RANK $SLURM_LOCALID $0""#), (Some(0), numbered.into()));
        assert_eq!(run("exit $((SLURM_LOCALID == 1 ? 7 : 0))").0, Some(7));
    }
}

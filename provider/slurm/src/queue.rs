//! Reads what Slurm's commands print.
//!
//! Only explicit text formats are asked for. Their letters have kept their meaning, while the JSON changes by release.

use std::collections::{BTreeMap, HashSet};

use outrigger_contract::{Cause, Timestamp};
use serde::{Deserialize, Serialize};

/// Id, state, start, nodes, name and reason. The reason is last because it is free text.
pub(crate) const JOB_FORMAT: &str = "%i|%T|%S|%N|%j|%r";
/// Name, CPUs, MiB, state and GRES.
pub(crate) const NODE_FORMAT: &str = "%N|%c|%m|%T|%G";

/// A line of `squeue`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Job {
    pub(crate) id: u64,
    pub(crate) name: String,
    pub(crate) state: String,
    /// For a queued job, Slurm's estimate.
    pub(crate) start: Option<Timestamp>,
    pub(crate) nodes: String,
    pub(crate) reason: String,
}

/// The account's other jobs may have any name, so a line that cannot be read is passed over.
pub(crate) fn jobs(text: &str) -> Vec<Job> {
    let job = |line: &str| {
        let mut fields = line.splitn(6, '|').map(str::trim);
        Some(Job {
            id: fields.next()?.parse().ok()?,
            state: fields.next()?.into(),
            start: fields.next()?.parse().ok().and_then(|seconds| Timestamp::from_second(seconds).ok()),
            nodes: fields.next()?.into(),
            name: fields.next().filter(|name| name.starts_with("outrigger-"))?.into(),
            reason: fields.next()?.into(),
        })
    };
    text.lines().filter_map(job).collect()
}

/// How a job has ended.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum End {
    /// Its script returned or was killed. What that means is for the agent to say.
    ByItself,
    /// Slurm ended it, for the pod's reason.
    Imposed(Cause),
}

impl Job {
    /// `None` for a job that may still run, as any does whose state is not known here.
    pub(crate) fn end(&self) -> Option<End> {
        // sacct says "CANCELLED by 1000".
        let (reason, what) = match self.state.split(' ').next()? {
            "COMPLETED" | "FAILED" => return Some(End::ByItself),
            "TIMEOUT" => ("SlurmTimeLimit", "reached its time limit: raise activeDeadlineSeconds or the option time"),
            "OUT_OF_MEMORY" => ("SlurmOutOfMemory", "ran out of memory: raise the pod's memory limit"),
            "NODE_FAIL" => ("SlurmNodeFailure", "lost its compute node"),
            "BOOT_FAIL" => ("SlurmBootFailure", "was given a compute node that did not boot"),
            "PREEMPTED" => ("SlurmPreempted", "was preempted"),
            "CANCELLED" => ("SlurmCancelled", "was cancelled from outside Kubernetes"),
            "DEADLINE" => ("SlurmDeadline", "could not be run before its deadline"),
            _ => return None,
        };
        Some(End::Imposed(Cause::new(reason, format!("Slurm job {} {what}", self.id))))
    }

    pub(crate) fn is_queued(&self) -> bool {
        matches!(self.state.as_str(), "PENDING" | "REQUEUED" | "REQUEUE_HOLD" | "SPECIAL_EXIT")
    }

    /// What a pod that waits for this job is told.
    pub(crate) fn describe(&self) -> String {
        let Self { id, state, reason, nodes, .. } = self;
        if !self.is_queued() {
            return format!("Slurm job {id} is {state} on {nodes}");
        }
        // To the minute: each change of the text is a write to the API server.
        let start = self.start.map_or("unknown".into(), |start| start.strftime("%Y-%m-%d %H:%M UTC").to_string());
        format!("Slurm job {id} is {state}, reason: {reason}, expected start: {start}")
    }
}

/// What came of `sbatch`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Submitted {
    Job(u64),
    /// There is no job, and a later try may be accepted.
    Later(String),
    /// There is no job, and there will be none.
    Refused(String),
    /// There may be a job.
    Unsure(String),
}

/// `sbatch` has one exit code for all failures, so only its words tell them apart. `code` is `None` if it was killed.
pub(crate) fn submitted(code: Option<i32>, output: &str, errors: &str) -> Submitted {
    const LIMITS: &str = "MaxSubmit,SubmitJobs,sleeping and retrying,temporarily un,inactive or drain";
    const OUTAGES: &str = "Unable to contact,timed out,Zero Bytes,Communication,Connection,authentication,standby,\
        Transport endpoint,failure in message,receive failure,send failure,configuration source,Unexpected m";
    const POLICY: &str = "violates accounting/QOS policy";
    // With --parsable: "ID" or "ID;CLUSTER", after whatever a site's filter prints.
    let id = output.lines().rev().find_map(|line| line.split(';').next()?.trim().parse().ok());
    let lines = errors.lines().map(|line| line.trim_start_matches("sbatch: ").trim_start_matches("error: ").trim());
    let message = lines.filter(|line| !line.is_empty()).collect::<Vec<_>>().join("; ");
    let says = |phrases: &str| phrases.split(',').any(|phrase| message.contains(phrase));
    // The line about policy is the same for a job that is too large, but then the line before it names that limit.
    let is_bare_policy = says(POLICY) && !says("Limit,PerJob,PerNode,PerUser,PerAccount,Grp,Min,Max");
    match (code, id) {
        (Some(0), Some(id)) => Submitted::Job(id),
        _ if says(LIMITS) || is_bare_policy => Submitted::Later(message),
        (Some(1..), _) if !says(OUTAGES) => Submitted::Refused(message),
        _ if message.is_empty() => Submitted::Unsure("sbatch gave no answer".into()),
        _ => Submitted::Unsure(message),
    }
}

/// What the compute nodes that take jobs have, together.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Capacity {
    pub(crate) cpus: u64,
    pub(crate) mebibytes: u64,
    /// Under `gpu` and, where it has a type, under `gpu:a100` too.
    pub(crate) gres: BTreeMap<String, u64>,
}

/// `sinfo` lists a node once for each of its partitions.
pub(crate) fn capacity(text: &str) -> Capacity {
    const OUT_OF_SERVICE: [&str; 6] = ["down", "drain", "fail", "future", "inval", "unknown"];
    let (mut total, mut seen) = (Capacity::default(), HashSet::new());
    for line in text.lines() {
        let fields: Vec<_> = line.split('|').map(str::trim).collect();
        let &[name, cpus, memory, state, gres] = fields.as_slice() else { continue };
        if OUT_OF_SERVICE.iter().any(|out| state.starts_with(out)) || !seen.insert(name) {
            continue;
        }
        total.cpus = total.cpus.saturating_add(count(cpus).unwrap_or_default());
        total.mebibytes = total.mebibytes.saturating_add(count(memory).unwrap_or_default());
        // Without the sockets, as in "gpu:a100:4(S:0,1)".
        let gres: String = gres.split(['(', ')']).step_by(2).collect();
        for entry in gres.replace(":no_consume", "").split(',').filter(|entry| !entry.is_empty()) {
            let counted = entry.rsplit_once(':').and_then(|(name, number)| Some((name, count(number)?)));
            let (name, number) = counted.unwrap_or((entry, 1));
            for name in name.split_once(':').map(|(kind, _)| kind).into_iter().chain([name]) {
                let sum = total.gres.entry(name.into()).or_default();
                *sum = sum.saturating_add(number);
            }
        }
    }
    total
}

fn count(text: &str) -> Option<u64> {
    let text = text.trim_end_matches('+');
    let scaled = |(index, suffix)| Some((text.strip_suffix(suffix)?, 1u64 << (10 * (index + 1))));
    let (digits, scale) = "KMGT".chars().enumerate().find_map(scaled).unwrap_or((text, 1));
    digits.parse::<u64>().ok()?.checked_mul(scale)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_jobs_are_read_from_the_queue() {
        let text = "7|PENDING|1800000000||outrigger-a|ReqNodeNotAvail, UnavailableNodes:n[1-2]|x\n\
            8_[1-4]|PENDING|N/A||outrigger-b|None\n9|RUNNING|5|n1|thesis\n2|None\n10|RUNNING|N/A|n2|outrigger-c|None\n";
        let described: Vec<_> = jobs(text).iter().map(Job::describe).collect();
        let queued = "Slurm job 7 is PENDING, reason: ReqNodeNotAvail, UnavailableNodes:n[1-2]|x, \
            expected start: 2027-01-15 08:00 UTC";
        assert_eq!(described, [queued, "Slurm job 10 is RUNNING on n2"]);
    }

    #[test]
    fn each_end_has_its_own_reason_and_no_other_state_is_an_end() {
        let end = |state: &str| Job { state: state.into(), ..Job::default() }.end();
        let imposed = ["TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL", "BOOT_FAIL", "PREEMPTED", "CANCELLED by 5", "DEADLINE"];
        let reason = |state| if let Some(End::Imposed(cause)) = end(state) { cause.reason } else { panic!("{state}") };
        assert_eq!(HashSet::from(imposed.map(reason)).len(), imposed.len());
        assert_eq!([end("COMPLETED"), end("FAILED")], [Some(End::ByItself), Some(End::ByItself)]);
        let others = "PENDING RUNNING SUSPENDED COMPLETING CONFIGURING RESIZING SIGNALING STAGE_OUT STOPPED REQUEUED \
            REQUEUE_FED REQUEUE_HOLD RESV_DEL_HOLD REVOKED SPECIAL_EXIT SOMETHING_NEW ";
        others.split(' ').for_each(|state| assert_eq!(end(state), None, "{state}"));
    }

    #[test]
    fn a_limit_is_a_wait_and_an_outage_is_no_answer() {
        assert_eq!(submitted(Some(0), "Welcome\n42;east\n", "sbatch: note"), Submitted::Job(42));
        let policy = "sbatch: error: Batch job submission failed: Job violates accounting/QOS policy \
            (job submit limit, user's size and/or time limits)";
        let failed = |errors: &str| submitted(Some(1), "", errors);
        for limit in ["", "QOSMaxSubmitJobPerUserLimit", "AssocGrpSubmitJobsLimit", "MaxSubmitJobsPerAccount"] {
            assert!(matches!(failed(&format!("sbatch: error: {limit}\n{policy}")), Submitted::Later(_)), "{limit}");
        }
        for size in ["QOSMaxWallDurationPerJobLimit", "QOSMinGRES", "AssocMaxCpuPerJobLimit"] {
            assert!(matches!(failed(&format!("sbatch: error: {size}\n{policy}")), Submitted::Refused(_)), "{size}");
        }
        assert_eq!(failed("sbatch: error: invalid partition\n"), Submitted::Refused("invalid partition".into()));
        for outage in ["Socket timed out on send/recv operation", "Unable to contact slurm controller"] {
            assert!(matches!(failed(outage), Submitted::Unsure(_)));
        }
        assert!(matches!(submitted(None, "", ""), Submitted::Unsure(_)));
        assert!(matches!(submitted(Some(0), "", ""), Submitted::Unsure(_)));
    }

    #[test]
    fn capacity_counts_each_working_node_once() {
        let text = "a|8|1000|mixed|gpu:a100:4(S:0,1),shard:1K\na|8|1000|mixed|gpu:a100:4(S:0,1),shard:1K\n\
            b|4|500|idle~|gpu:2\nc|64|9|drained*|gpu:8\nd|2|1|allocated|(null)\n";
        let gres = [("gpu".into(), 6), ("gpu:a100".into(), 4), ("shard".into(), 1024)].into();
        assert_eq!(capacity(text), Capacity { cpus: 14, mebibytes: 1501, gres });
    }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..Default::default()
        })]

        #[test]
        fn a_reason_is_kept_whatever_it_holds(reason in "[!-~]([ -~é]{0,30}[!-~])?") {
            assert_eq!(jobs(&format!("1|PENDING|N/A||outrigger-a|{reason}\n"))[0].reason, reason);
        }
    }
}

//! Turns what Slurm's commands print into types. No other code looks at the wording of their errors.
//!
//! The commands are asked for explicit text formats, whose letters are stable. Their JSON changes between releases.

use std::collections::HashSet;

use outrigger_contract::{Error, Result, Timestamp};

use crate::protocol::job::{self, Job};
use crate::protocol::requests::{Capacity, SbatchOutcome};

/// Id, state, start, nodes, name and reason. The reason is last because it is free text.
pub(super) const SQUEUE_FORMAT: &str = "%i|%T|%S|%N|%j|%r";
/// Name, CPUs, MiB, state and GRES.
pub(super) const SINFO_FORMAT: &str = "%N|%c|%m|%T|%G";

/// The account's other jobs may have any name, so a line that cannot be read is skipped.
pub(super) fn parse_squeue(text: &str) -> Vec<Job> {
    let job = |line: &str| {
        let mut fields = line.splitn(6, '|').map(str::trim);
        Some(Job {
            id: fields.next()?.parse().ok()?,
            state: fields.next()?.into(),
            start: fields.next()?.parse().ok().and_then(|seconds| Timestamp::from_second(seconds).ok()),
            nodes: fields.next()?.into(),
            name: fields.next().filter(|name| name.starts_with(job::NAME_PREFIX))?.into(),
            reason: fields.next()?.into(),
        })
    };
    text.lines().filter_map(job).collect()
}

/// The last job that is listed under `name`, without its id. `None` too where the site has no accounting.
pub(super) fn parse_sacct(name: String, code: Option<i32>, output: &str, errors: &str) -> Result<Option<Job>> {
    if code != Some(0) && !errors.contains("disabled") {
        return Err(Error::retry(format!("sacct failed: {}", errors.trim())));
    }
    let state = output.lines().rev().find_map(|line| line.strip_prefix(&name)?.strip_prefix('|'));
    Ok(state.map(|state| Job { state: state.into(), name, ..Job::default() }))
}

/// Whether `sbatch` says that the queue is full. It has made no job then, and would go on trying for minutes.
pub(super) fn is_retry_notice(error_line: &str) -> bool {
    error_line.contains("sleeping and retrying")
}

/// `sbatch` has one exit code for all failures, so only its words tell them apart. `code` is `None` if it was killed.
///
/// The words are those of `slurm_errno.c` and of the C library. Only the last line has them: a site's filter may say
/// anything before it.
pub(super) fn classify_sbatch(code: Option<i32>, output: &str, errors: &str) -> SbatchOutcome {
    const NOT_NOW: &str = "sleeping and retrying,temporarily un,inactive or drain,Rate limit exceeded,MaxJobCount,\
        submissions disabled,presently disabled,I/O error,Input/output error,No space left,quota exceeded,\
        Cannot allocate memory,Too many open files,try again,Database is down,in standby mode,shutting down";
    const NO_ANSWER: &str = "Unable to contact,timed out,Zero Bytes,Communication,Connection,authentication error,\
        Transport endpoint,failure in message,receive failure,send failure,configuration source,Unexpected m,\
        Broken pipe,socket error";
    const POLICY: &str = "violates accounting/QOS policy";
    // With --parsable: "ID" or "ID;CLUSTER", after whatever a site's filter prints.
    let id = output.lines().rev().find_map(|line| line.split(';').next()?.trim().parse().ok());
    let lines = errors.lines().map(|line| line.trim_start_matches("sbatch: ").trim_start_matches("error: ").trim());
    let lines: Vec<_> = lines.filter(|line| !line.is_empty()).collect();
    let says = |from_end: usize, phrases: &str| {
        lines.iter().rev().nth(from_end).is_some_and(|line| phrases.split(',').any(|phrase| line.contains(phrase)))
    };
    // The line about policy is the same for a job that is too large, but the line before it names the limit.
    let is_too_large = says(1, "Limit,PerJob,PerNode,PerUser,PerAccount,Grp,Min,Max");
    let is_at_job_limit = (0..2).any(|line| says(line, "MaxSubmit,SubmitJobs")) || (says(0, POLICY) && !is_too_large);
    let message = lines.join("; ");
    match (code, id) {
        (Some(0), Some(id)) => SbatchOutcome::Job(id),
        _ if says(0, NO_ANSWER) => SbatchOutcome::Unsure(message),
        _ if says(0, NOT_NOW) || is_at_job_limit => SbatchOutcome::Later(message),
        (Some(1..), _) => SbatchOutcome::Refused(message),
        _ if message.is_empty() => SbatchOutcome::Unsure("sbatch gave no answer".into()),
        _ => SbatchOutcome::Unsure(message),
    }
}

/// `sinfo` lists a node once for each of its partitions.
pub(super) fn parse_sinfo(text: &str) -> Capacity {
    const OUT_OF_SERVICE: [&str; 6] = ["down", "drain", "fail", "future", "inval", "unknown"];
    let (mut total, mut seen) = (Capacity::default(), HashSet::new());
    for line in text.lines() {
        let fields: Vec<_> = line.split('|').map(str::trim).collect();
        let &[name, cpus, memory, state, gres] = fields.as_slice() else { continue };
        if OUT_OF_SERVICE.iter().any(|out| state.starts_with(out)) || !seen.insert(name) {
            continue;
        }
        total.cpus = total.cpus.saturating_add(parse_count(cpus).unwrap_or_default());
        total.mebibytes = total.mebibytes.saturating_add(parse_count(memory).unwrap_or_default());
        // Without the sockets, as in "gpu:a100:4(S:0,1)".
        let gres: String = gres.split(['(', ')']).step_by(2).collect();
        for entry in gres.replace(":no_consume", "").split(',').filter(|entry| !entry.is_empty()) {
            let counted = entry.rsplit_once(':').and_then(|(name, number)| Some((name, parse_count(number)?)));
            let (name, number) = counted.unwrap_or((entry, 1));
            for name in name.split_once(':').map(|(kind, _)| kind).into_iter().chain([name]) {
                let sum = total.gres.entry(name.into()).or_default();
                *sum = sum.saturating_add(number);
            }
        }
    }
    total
}

fn parse_count(text: &str) -> Option<u64> {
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
        let described: Vec<_> = parse_squeue(text).iter().map(Job::describe).collect();
        let queued = "Slurm job 7 is PENDING, reason: ReqNodeNotAvail, UnavailableNodes:n[1-2]|x, \
            expected start: 2027-01-15 08:00 UTC";
        assert_eq!(described, [queued, "Slurm job 10 is RUNNING on n2"]);
    }

    #[test]
    fn sacct_tells_no_accounting_from_an_outage() {
        let job = |code, output, errors| parse_sacct("outrigger-a".into(), Some(code), output, errors);
        assert_eq!(job(0, "other|FAILED\noutrigger-a|TIMEOUT\n", "").unwrap().unwrap().state, "TIMEOUT");
        assert_eq!(job(1, "", "Slurm accounting storage is disabled\n"), Ok(None));
        assert!(job(1, "", "sacct: error: Connection refused\n").is_err());
    }

    #[test]
    fn a_limit_means_later_and_an_outage_means_unsure() {
        assert_eq!(classify_sbatch(Some(0), "Welcome\n42;east\n", "sbatch: note"), SbatchOutcome::Job(42));
        let policy = "sbatch: error: Batch job submission failed: Job violates accounting/QOS policy \
            (job submit limit, user's size and/or time limits)";
        let failed = |errors: &str| classify_sbatch(Some(1), "", errors);
        for limit in ["", "QOSMaxSubmitJobPerUserLimit", "AssocGrpSubmitJobsLimit", "MaxSubmitJobsPerAccount"] {
            assert!(matches!(failed(&format!("sbatch: error: {limit}\n{policy}")), SbatchOutcome::Later(_)), "{limit}");
        }
        for size in ["QOSMaxWallDurationPerJobLimit", "QOSMinGRES", "AssocMaxCpuPerJobLimit"] {
            assert!(matches!(failed(&format!("sbatch: error: {size}\n{policy}")), SbatchOutcome::Refused(_)), "{size}");
        }
        assert_eq!(failed("sbatch: error: invalid partition\n"), SbatchOutcome::Refused("invalid partition".into()));
        for outage in ["Socket timed out on send/recv operation", "Unable to contact slurm controller"] {
            assert!(matches!(failed(outage), SbatchOutcome::Unsure(_)));
        }
        let with_cause = |cause| failed(&format!("sbatch: error: Batch job submission failed: {cause}"));
        for passing in [
            "Rate limit exceeded, please retry momentarily",
            "System submissions disabled",
            "I/O error writing script/environment to file",
            "Slurm backup controller in standby mode",
        ] {
            assert!(matches!(with_cause(passing), SbatchOutcome::Later(_)), "{passing}");
        }
        for filter in ["Use the QOS standby", "Connection to a project is required", "Do not try again"] {
            let errors = format!("sbatch: error: {filter}\nsbatch: error: Batch job submission failed: Invalid qos");
            assert!(matches!(failed(&errors), SbatchOutcome::Refused(_)), "{filter}");
        }
        assert!(matches!(classify_sbatch(None, "", ""), SbatchOutcome::Unsure(_)));
        assert!(matches!(classify_sbatch(Some(0), "", ""), SbatchOutcome::Unsure(_)));
    }

    #[test]
    fn capacity_counts_each_working_node_once() {
        let text = "a|8|1000|mixed|gpu:a100:4(S:0,1),shard:1K\na|8|1000|mixed|gpu:a100:4(S:0,1),shard:1K\n\
            b|4|500|idle~|gpu:2\nc|64|9|drained*|gpu:8\nd|2|1|allocated|(null)\n";
        let gres = [("gpu".into(), 6), ("gpu:a100".into(), 4), ("shard".into(), 1024)].into();
        assert_eq!(parse_sinfo(text), Capacity { cpus: 14, mebibytes: 1501, gres });
    }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..Default::default()
        })]

        #[test]
        fn a_reason_is_kept_whatever_it_holds(reason in "[!-~]([ -~é]{0,30}[!-~])?") {
            assert_eq!(parse_squeue(&format!("1|PENDING|N/A||outrigger-a|{reason}\n"))[0].reason, reason);
        }
    }
}

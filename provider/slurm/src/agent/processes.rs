//! The descendants of a process, from `/proc`. A job has no cgroup of its own to list them.

#![expect(clippy::disallowed_methods, reason = "callers run this on a blocking thread")]

use std::collections::HashMap;
use std::fs;
use std::time::Duration;

use outrigger_contract::Usage;
use rustix::process::Pid;

/// The processes beneath `root`, and what each uses with the children that it has reaped. Blocks.
pub(crate) fn descendants(root: Pid) -> Vec<(Pid, Usage)> {
    let mut children: HashMap<Pid, Vec<(Pid, Usage)>> = HashMap::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Some(pid) = entry.file_name().to_str().and_then(|name| Pid::from_raw(name.parse().ok()?))
            && let Some((parent, usage)) = fs::read_to_string(entry.path().join("stat")).ok().and_then(|it| parse(&it))
        {
            children.entry(parent).or_default().push((pid, usage));
        }
    }
    let (mut found, mut next) = (children.remove(&root).unwrap_or_default(), 0);
    while let Some(&(pid, _)) = found.get(next) {
        found.extend(children.remove(&pid).unwrap_or_default());
        next += 1;
    }
    found
}

fn parse(stat: &str) -> Option<(Pid, Usage)> {
    // The name may hold spaces and brackets. After it comes field 3 of proc(5).
    let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
    let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
    let ticks: u64 = (14..=17).filter_map(field).sum();
    let cpu = Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second());
    Some((Pid::from_raw(field(4)?.try_into().ok()?)?, Usage::new(cpu, field(24)? * rustix::param::page_size() as u64)))
}

//! Tells a container that has failed for want of a second user what to do about it.

use futures::TryStreamExt;
use outrigger_contract::{Event, LogBatches, LogRequest};

/// How many of the last lines are looked at.
const LINES: u64 = 40;
/// How programs name a change of owner or user. Only their own output shows that the kernel has refused one.
const CALLS: &str = "chown,ownership,setuid,seteuid,setresuid,setgid,setegid,setresgid,setgroups,initgroups,\
    set groups,set group id,set user id,switching to";
/// For an id that the namespace lacks, and for `setgroups`.
const ERRORS: [&str; 2] = ["invalid argument", "operation not permitted"];

/// The part of the log that [`second_user_event`] needs.
pub fn last_lines() -> LogRequest {
    let mut request = LogRequest::default();
    request.tail = Some(LINES);
    request
}

/// For a failed container that had a single user: a warning, if its [`last_lines`] show that it needed another.
pub async fn second_user_event(log: LogBatches) -> Option<Event> {
    let records = log.try_concat().await.ok()?;
    records.iter().any(|record| is_refusal(&record.text)).then(|| {
        Event::warning(
            "SecondUserNeeded",
            "The container has failed to switch user or change a file's owner, because it has only one user here. Set \
             runAsUser and runAsGroup to the user that the image switches to. Or, on the backend local, give the node's \
             account subordinate ids, as `outrigger doctor` shows",
        )
    })
}

fn is_refusal(line: &[u8]) -> bool {
    let line = String::from_utf8_lossy(line).to_lowercase();
    CALLS.split(',').any(|call| line.contains(call)) && ERRORS.iter().any(|error| line.contains(error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_programs_refusals_are_known() {
        for line in [
            "chown: changing ownership of '/var/lib/postgresql/data': Invalid argument",
            "nginx: [emerg] chown(\"/var/cache/nginx/client_temp\", 101) failed (22: Invalid argument)",
            "E: setgroups 65534 failed - setgroups (1: Operation not permitted)",
            "error: failed switching to \"redis\": operation not permitted",
            "su: can't set groups: Operation not permitted",
        ] {
            assert!(is_refusal(line.as_bytes()), "{line}");
        }
        assert!(!is_refusal(b"bind: Invalid argument") && !is_refusal(b"running chown"));
    }
}

//! The signal that stops a container.

/// The number of an image's `StopSignal`. One that is unknown here is SIGTERM.
pub(crate) fn stop_signal(name: Option<&str>) -> i32 {
    use libc::{
        SIGABRT, SIGALRM, SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGPIPE, SIGPWR, SIGQUIT, SIGUSR1, SIGUSR2, SIGWINCH,
    };
    let names = "ABRT ALRM CONT HUP INT KILL PIPE PWR QUIT USR1 USR2 WINCH".split(' ');
    let numbers =
        [SIGABRT, SIGALRM, SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGPIPE, SIGPWR, SIGQUIT, SIGUSR1, SIGUSR2, SIGWINCH];
    let name = name.unwrap_or_default().to_ascii_uppercase();
    let name = name.trim_start_matches("SIG");
    // Real-time signals count from where glibc has them, whatever this program's own C library does.
    let real_time = |(prefix, base): (&str, i32)| match name.strip_prefix(prefix)? {
        "" => Some(base),
        offset => base.checked_add(offset.parse().ok()?),
    };
    let known = names.zip(numbers).find(|(known, _)| *known == name).map(|(_, number)| number);
    let number = known.or_else(|| [("RTMIN", 34), ("RTMAX", 64), ("", 0)].into_iter().find_map(real_time));
    number.filter(|number| (1..=64).contains(number)).unwrap_or(libc::SIGTERM)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stop_signals_are_read_by_name_or_number() {
        let names = [None, Some("SIGQUIT"), Some("int"), Some("9"), Some("SIGRTMIN+3"), Some("SIGTERM"), Some("-1")];
        assert_eq!(names.map(stop_signal), [15, 3, 2, 9, 37, 15, 15]);
    }
}

//! Durations as Go programs take them.

use std::time::Duration;

const MAX: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// Reads `90s`, `1h30m`, `1.5h`, `250ms` or `0`, up to ten years.
pub(crate) fn parse(text: &str) -> Result<Duration, String> {
    // Unlike Go, kube takes an empty text, and a last `0` with no unit.
    let is_complete = text.ends_with(char::is_alphabetic) || matches!(text, "0" | "+0");
    let parsed = text.parse::<kube::core::Duration>().ok().filter(|parsed| is_complete && !parsed.is_negative());
    let duration = parsed.map(Duration::from).filter(|duration| *duration <= MAX);
    duration.ok_or_else(|| "write a duration such as 30s or 1h30m".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_go_reads() {
        let usual = [("0", 0), ("250ms", 250), ("90s", 90_000), ("1h30m", 5_400_000), ("1m0s", 60_000)];
        let rare = [("1.5h30m", 7_200_000), ("1s1m1s", 62_000), (".5s", 500), ("+2.s", 2000), ("3000µs", 3)];
        for (text, millis) in usual.into_iter().chain(rare) {
            assert_eq!(parse(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "+", "5", "1m5", "1m0", "-1s", "s", ".s", "1.2.3s", "1d", "1 s", "soon", "999999999h"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}

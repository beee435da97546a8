//! Durations as Go programs take them.

use std::time::Duration;

use jiff::SignedDuration;

const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// Reads `90s`, `1h30m`, `1.5h`, `250ms` or `0`.
pub(crate) fn parse(text: &str) -> Result<Duration, String> {
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    let duration = text.parse::<SignedDuration>().ok().and_then(|signed| Duration::try_from(signed).ok());
    duration.filter(|duration| *duration <= LONGEST).ok_or_else(|| "write a duration such as 30s or 1h30m".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_go_reads() {
        for (text, millis) in [("0", 0), ("250ms", 250), ("90s", 90_000), ("1h30m", 5_400_000), ("1.5h", 5_400_000)] {
            assert_eq!(parse(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "5", "-1s", "soon", "999999999h"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}

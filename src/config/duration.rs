//! Durations as Go programs take them.

use std::time::Duration;

const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// Reads `90s`, `1h30m`, `1.5h`, `250ms` or `0`.
pub(crate) fn parse(text: &str) -> Result<Duration, String> {
    let duration = sum(text.strip_prefix('+').unwrap_or(text)).filter(|duration| *duration <= LONGEST);
    duration.ok_or_else(|| "write a duration such as 30s or 1h30m".into())
}

/// Go allows a fraction on every term, and units in any order, which jiff does not.
fn sum(mut rest: &str) -> Option<Duration> {
    if rest == "0" {
        return Some(Duration::ZERO);
    }
    let is_numeral = |c: char| c.is_ascii_digit() || c == '.';
    let mut total = None;
    while !rest.is_empty() {
        let (number, after) = rest.split_at(rest.find(|c| !is_numeral(c))?);
        let unit;
        (unit, rest) = after.split_at(after.find(is_numeral).unwrap_or(after.len()));
        let seconds = match unit {
            "h" => 3600.0,
            "m" => 60.0,
            "s" => 1.0,
            "ms" => 1e-3,
            "us" | "\u{b5}s" | "\u{3bc}s" => 1e-6,
            "ns" => 1e-9,
            _ => return None,
        };
        let term = Duration::try_from_secs_f64(number.parse::<f64>().ok()? * seconds).ok()?;
        total = Some(term.checked_add(total.unwrap_or_default())?);
    }
    total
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
        for text in ["", "+", "5", "1m5", "-1s", "s", ".s", "1.2.3s", "1d", "1 s", "soon", "999999999h"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}

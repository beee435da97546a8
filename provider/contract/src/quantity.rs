//! Kubernetes quantities, such as `250m`, `0.5Gi` and `12e6`, as exact integers.

use crate::{Error, Result};

/// The quantity in whole units, rounded up.
pub fn units(text: &str) -> Result<u64> {
    let whole = nanos(text)?.div_ceil(1_000_000_000);
    u64::try_from(whole).map_err(|_| invalid(text))
}

/// The quantity in thousandths, rounded up. Wider than [`units`], so that sums of bytes do not overflow.
pub fn millis(text: &str) -> Result<u128> {
    Ok(nanos(text)?.div_ceil(1_000_000))
}

fn invalid(text: &str) -> Error {
    Error::rejected(format!("{text:?} is not a quantity: write a number that is not negative, such as 2, 250m or 1Gi"))
}

fn nanos(text: &str) -> Result<u128> {
    parse(text.strip_prefix('+').unwrap_or(text)).ok_or_else(|| invalid(text))
}

fn parse(text: &str) -> Option<u128> {
    let (number, suffix) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let position = |list: &[&str]| list.iter().position(|known| *known == suffix).map(|index| index as i32);
    let (twos, tens) = if let Some(index) = position(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]) {
        (10 * (index + 1), 0)
    } else if let Some(index) = position(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]) {
        (0, 3 * (index - 3))
    } else {
        (0, i32::from(suffix.strip_prefix(['e', 'E'])?.parse::<i8>().ok()?))
    };
    let value = digits.checked_mul(1 << twos)?;
    let exponent = 9 + tens - i32::try_from(fraction.len()).ok()?;
    let scale = 10u128.checked_pow(exponent.unsigned_abs())?;
    if exponent >= 0 { value.checked_mul(scale) } else { Some(value.div_ceil(scale)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_notation_reads_exactly() {
        let cases =
            [("1", 1000), ("250m", 250), ("0.01", 10), (".5", 500), ("1k", 1_000_000), ("100u", 1), ("+2.", 2000)];
        for (text, expected) in cases {
            assert_eq!(millis(text), Ok(expected), "{text}");
        }
        let cases = [("0.125Gi", 1 << 27), ("12e6", 12_000_000), ("1E", 10u64.pow(18)), ("1250m", 2), ("5e-1", 1)];
        for (text, expected) in cases {
            assert_eq!(units(text), Ok(expected), "{text}");
        }
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["", "-1", "1GB", "1.2.3", "Mi", "1e999", "99999999999Ei", "1 Gi"] {
            assert!(units(text).is_err(), "{text}");
        }
    }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..Default::default()
        })]

        #[test]
        fn a_binary_suffix_multiplies(number: u32) {
            assert_eq!(units(&format!("{number}Mi")), Ok(u64::from(number) << 20));
        }
    }
}

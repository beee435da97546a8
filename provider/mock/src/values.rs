//! The values in scripts, and the seeded choice among those of a range.

use std::time::Duration;

use jiff::SignedDuration;
use outrigger_contract::{Check, quantity};
use serde::Deserialize;

const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);

/// Each choice depends only on the seed and on what it is for, so neither the order of events nor a restart changes it.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub(crate) struct Seed(u64);

impl Seed {
    pub(crate) fn with(self, part: impl AsRef<[u8]>) -> Self {
        let mix = |state: u64, byte: &u8| fastrand::Rng::with_seed(state ^ u64::from(*byte)).u64(..);
        Self(part.as_ref().iter().chain(b"/").fold(self.0, mix))
    }

    /// From 0 up to 1.
    pub(crate) fn fraction(self) -> f64 {
        fastrand::Rng::with_seed(self.0).f64()
    }
}

/// Reads `A` or `A..B`.
fn range<T: PartialOrd>(text: &str, parse: impl Fn(&str) -> Option<T>) -> Option<(T, T)> {
    let (from, to) = text.split_once("..").unwrap_or((text, text));
    parse(from.trim()).zip(parse(to.trim())).filter(|(from, to)| from <= to)
}

/// A duration, or a range of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Delay(pub(crate) Duration, pub(crate) Duration);

pub(crate) fn parse_duration(text: &str) -> Option<Duration> {
    let parsed = if text == "0" { Some(SignedDuration::ZERO) } else { text.parse().ok() };
    parsed.and_then(|parsed| Duration::try_from(parsed).ok()).filter(|duration| *duration <= MAX_DURATION)
}

impl Delay {
    pub(crate) const fn exactly(duration: Duration) -> Self {
        Self(duration, duration)
    }

    pub(crate) fn choose(self, seed: Seed) -> Duration {
        self.0 + self.1.saturating_sub(self.0).mul_f64(seed.fraction())
    }
}

impl TryFrom<String> for Delay {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let remedy =
            "write a duration of up to a year with its unit, such as 500ms or 1h30m, or a range such as 5s..1m";
        range(&text, parse_duration).map(|(from, to)| Self(from, to)).ok_or(remedy)
    }
}

/// A probability.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Rate(f32);

impl Rate {
    pub(crate) fn hits(self, seed: Seed) -> bool {
        seed.fraction() < self.0.into()
    }
}

impl TryFrom<String> for Rate {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let (number, whole) = text.strip_suffix('%').map_or((&*text, 1.0), |number| (number, 100.0));
        let rate = number.trim().parse().ok().map(|number: f32| number / whole);
        rate.filter(|rate| (0.0..=1.0).contains(rate)).map(Self).ok_or("write a number from 0 to 1, or 0% to 100%")
    }
}

/// What a container uses of a resource: a quantity or a share of its request, or a range of either.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Load {
    units: (f64, f64),
    is_of_request: bool,
}

pub(crate) fn parse_quantity(text: &str) -> Option<f64> {
    quantity::millis(text).ok().map(|millis| millis as f64 / 1000.0)
}

impl Load {
    /// `None` for a share of a request that the container does not make.
    pub(crate) fn choose(self, seed: Seed, request: Option<f64>) -> Option<f64> {
        let chosen = self.units.0 + (self.units.1 - self.units.0) * seed.fraction();
        if self.is_of_request { request.map(|request| request * chosen / 100.0) } else { Some(chosen) }
    }
}

impl TryFrom<String> for Load {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_of_request = text.ends_with('%');
        let units = range(&text, |end| parse_quantity(if is_of_request { end.strip_suffix('%')? } else { end }));
        let remedy =
            "write a quantity such as 250m or 1Gi, a share of the request such as 80%, or a range such as 1..2";
        units.map(|units| Self { units, is_of_request }).ok_or(remedy)
    }
}

/// Some of a container's probes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Probes([bool; 3]);

impl Probes {
    const ALL: [(&str, Check); 3] =
        [("startup", Check::Startup), ("liveness", Check::Liveness), ("readiness", Check::Readiness)];
    pub(crate) const READINESS: Self = Self([false, false, true]);

    pub(crate) fn contains(self, check: Check) -> bool {
        Self::ALL.iter().zip(self.0).any(|((_, own), is_in)| is_in && *own == check)
    }
}

impl TryFrom<String> for Probes {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let mut probes = Self::default();
        for name in text.split(',') {
            let index = Self::ALL.iter().position(|(known, _)| *known == name.trim());
            probes.0[index.ok_or("write startup, liveness or readiness, or several with commas")?] = true;
        }
        Ok(probes)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn choices_spread_evenly_and_follow_the_seed() {
        let (rate, delay) = (Rate::try_from("20%".to_owned()).unwrap(), Delay::try_from("1s..3s".to_owned()).unwrap());
        let seeds = |seed| (0..10_000).map(move |number| Seed(seed).with(format!("pod-{number}")));
        assert!((1900..2100).contains(&seeds(0).filter(|seed| rate.hits(*seed)).count()));
        let total: Duration = seeds(0).map(|seed| delay.choose(seed)).sum();
        assert!((19_800..20_200).contains(&total.as_secs()), "{total:?}");
        assert!(seeds(0).zip(seeds(1)).all(|(one, other)| delay.choose(one) != delay.choose(other)));
    }

    #[test]
    fn a_load_is_a_quantity_or_a_share_of_the_request() {
        let load = |text: &str, request| Load::try_from(text.to_owned()).map(|load| load.choose(Seed(0), request));
        assert_eq!([load("250m", None), load("50%", Some(3.0))], [Ok(Some(0.25)), Ok(Some(1.5))]);
        assert_eq!(load("50%", None), Ok(None));
        for text in ["", "1..50%", "50%..1", "2..1", "-1", "1GB"] {
            assert!(load(text, None).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_parts_of_a_duration_add_up(hours in 0..999u64, minutes in 0..999u64, millis in 0..99_999u64) {
            let expected = Duration::from_millis((hours * 60 + minutes) * 60_000 + millis);
            prop_assert_eq!(parse_duration(&format!("{hours}h{minutes}m{millis}ms")), Some(expected));
        }

        #[test]
        fn a_choice_lies_in_its_range(from in 0..99_999u64, more in 0..99_999u64, seed: u64) {
            let chosen = Delay::try_from(format!("{from}ms..{}ms", from + more)).unwrap().choose(Seed(seed));
            prop_assert!((Duration::from_millis(from)..=Duration::from_millis(from + more)).contains(&chosen));
        }
    }
}

//! `$(VAR)` references.

use std::collections::HashMap;

use outrigger_contract::k8s::Container;
use outrigger_contract::{Error, Result};

use super::text;

/// The bytes that one container's variables, arguments and paths may still take.
///
/// Variables that each repeat the one before grow exponentially, so a small spec could fill the node's memory.
pub(super) struct SizeBudget(usize);

impl SizeBudget {
    /// Linux starts no program with more than 6 MiB of arguments and variables.
    const MEBIBYTES: usize = 8;

    pub(super) fn new() -> Self {
        Self(Self::MEBIBYTES << 20)
    }

    pub(super) fn spend(&mut self, bytes: usize) -> Result<()> {
        self.0 = self.0.checked_sub(bytes).ok_or_else(|| {
            let limit = Self::MEBIBYTES;
            Error::retry(format!("variables and arguments come to more than {limit} MiB: put large values in a volume"))
        })?;
        Ok(())
    }
}

/// Replaces each `$(NAME)` that `lookup` knows and each `$$`, in one pass. All else stays as it is.
pub(super) fn expand<'a>(
    input: &str,
    budget: &mut SizeBudget,
    mut lookup: impl FnMut(&str) -> Option<&'a str>,
) -> Result<String> {
    let mut output = String::new();
    let mut rest = input;
    // Looking for a closing bracket that is not there, once per opening one, would take quadratic time.
    let after_last_close = input.len() - input.rfind(')').map_or(0, |index| index + 1);
    while !rest.is_empty() {
        let close = (rest.starts_with("$(") && rest.len() > after_last_close).then(|| rest.find(')')).flatten();
        let (piece, read) = if let Some(close) = close {
            (lookup(&rest[2..close]).unwrap_or(&rest[..=close]), close + 1)
        } else if rest.starts_with('$') {
            ("$", if rest.starts_with("$$") { 2 } else { 1 })
        } else {
            let plain = rest.find('$').unwrap_or(rest.len());
            (&rest[..plain], plain)
        };
        budget.spend(piece.len())?;
        output.push_str(piece);
        rest = &rest[read..];
    }
    Ok(output)
}

/// An exec probe's command. A kubelet expands it with the `value`s as the spec has them, and nothing else.
pub(crate) fn probe_command(container: &Container, command: &[String]) -> Vec<String> {
    let variables = container.env.iter().flatten();
    let values: HashMap<_, _> = variables.map(|variable| (variable.name.as_str(), text(&variable.value))).collect();
    let mut budget = SizeBudget::new();
    let expanded = command.iter().map(|word| expand(word, &mut budget, |name| values.get(name).copied()));
    expanded.collect::<Result<_>>().unwrap_or_else(|_| command.to_vec())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn expanded(input: &str) -> String {
        let lookup = |name: &str| [("A", "1"), ("REF", "$(A)"), ("E", "")].into_iter().find(|(key, _)| *key == name);
        expand(input, &mut SizeBudget::new(), |name| lookup(name).map(|(_, value)| value)).unwrap()
    }

    #[test]
    fn references_follow_the_kubelet() {
        let cases = [
            ("$(A)-$(A)$(E)", "1-1"),
            ("$(REF)", "$(A)"),
            ("$$(A) $$$(A) $$$$", "$(A) $1 $$"),
            ("$(NONE) $() $A $é $", "$(NONE) $() $A $é $"),
            ("$(A$$) $($(A))", "$(A$$) $($(A))"),
            ("$(A) $(A $$", "1 $(A $"),
        ];
        for (input, expected) in cases {
            assert_eq!(expanded(input), expected);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn doubling_each_dollar_keeps_any_text(input in "[$()Aé ]{0,24}") {
            prop_assert_eq!(expanded(&input.replace('$', "$$")), input);
        }
    }
}

//! The options of `sbatch` that the operator sets for every job, and the rules for any option's name and value.

use std::collections::BTreeMap;

use outrigger_contract::{Error, Result};

use super::Settings;

/// By name, without the dashes. `true` stands for an option with no value, and `false` for leaving one out.
pub(super) type Options = BTreeMap<String, String>;

/// The value that stands for what the pod needs.
pub(super) const AUTO: &str = "auto";
pub(super) const CLUSTERS: &str = "clusters";
/// The node sets these, or could not follow a job that has them.
const RESERVED: &str = "array chdir error gid help input job-name no-requeue nodes ntasks ntasks-per-node open-mode \
    output parsable quiet requeue test-only uid usage version wait wrap";
const SHORT_NAMES: &str = "A=account b=begin C=constraint c=cpus-per-task d=dependency G=gpus H=hold L=licenses \
    M=clusters m=distribution O=overcommit p=partition q=qos S=core-spec s=oversubscribe t=time w=nodelist x=exclude";
const MAX_VALUE_BYTES: usize = 256;

fn check_name(name: &str) -> Result<()> {
    let is_plain = name.len() > 1
        && name.starts_with(|c: char| c.is_ascii_lowercase())
        && name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
    // sbatch takes the beginning of a name for the whole.
    let mut reserved = RESERVED.split(' ').chain((name != CLUSTERS).then_some(CLUSTERS));
    match reserved.find(|reserved| reserved.starts_with(name)) {
        _ if !is_plain => Err(Error::rejected(format!("{name:?} is not the long name of an option, without dashes"))),
        Some(CLUSTERS) => Err(Error::rejected(format!("write the option {name} as {CLUSTERS}"))),
        Some(reserved) => Err(Error::rejected(format!("the option {reserved} is the node's own, and cannot be set"))),
        None => Ok(()),
    }
}

/// Allows only plain characters. A value is always one argument of `sbatch`, but a site's own scripts may be careless.
pub(super) fn check_value(what: &str, value: &str) -> Result<()> {
    const PUNCTUATION: &str = "_-.,:+@/&|*[]()";
    let plain = value.chars().all(|c| c.is_ascii_alphanumeric() || PUNCTUATION.contains(c));
    if plain && (1..=MAX_VALUE_BYTES).contains(&value.len()) {
        return Ok(());
    }
    Err(Error::rejected(format!("{what} must be 1 to {MAX_VALUE_BYTES} letters, digits or any of {PUNCTUATION}")))
}

/// Each option of the `#SBATCH` lines in `setup`. A short name that has no long one here stays as it is.
fn directives(setup: &str) -> Vec<(String, String)> {
    let mut found = Vec::new();
    for line in setup.lines().filter_map(|line| line.trim_start().strip_prefix("#SBATCH")) {
        let mut words = shlex::Shlex::new(line).peekable();
        while let Some(word) = words.next() {
            let (name, joined) = match word.strip_prefix("--") {
                Some(long) => long.split_once('=').unwrap_or((long, "")),
                None => {
                    let (letter, rest) = word.trim_start_matches('-').split_at_checked(1).unwrap_or_default();
                    let long = SHORT_NAMES.split(' ').find_map(|pair| pair.strip_prefix(letter)?.strip_prefix('='));
                    (long.unwrap_or(letter), rest)
                }
            };
            let value = Some(joined.to_owned()).filter(|joined| !joined.is_empty());
            let value = value.or_else(|| words.next_if(|next| !next.starts_with('-')));
            found.push((name.into(), value.unwrap_or("true".into())));
        }
    }
    found
}

impl Settings {
    /// Those of `sbatch`, over those of `jobSetup`.
    pub(super) fn site_options(&self) -> Options {
        let of_setup = directives(&self.job_setup).into_iter().filter(|(name, _)| check_name(name).is_ok());
        of_setup.chain(self.sbatch.clone()).collect()
    }

    pub(super) fn site_option(&self, name: &str) -> Option<String> {
        self.site_options().remove(name).filter(|value| !value.eq_ignore_ascii_case("false"))
    }

    pub(super) fn check_site_options(&self) -> Result<()> {
        // Release 0.1 ignored every such line, so none is refused for its name.
        for error in directives(&self.job_setup).iter().filter_map(|(name, _)| check_name(name).err()) {
            tracing::warn!("a #SBATCH line of jobSetup is ignored: {error}");
        }
        self.sbatch.keys().chain(&self.allowed_annotations).try_for_each(|name| check_name(name))?;
        if self.allowed_annotations.iter().any(|name| name == CLUSTERS) {
            return Err(Error::rejected("allowedAnnotations cannot have clusters: run one node for each cluster"));
        }
        for (name, value) in self.site_options() {
            let rule = match (&*name, &*value) {
                _ if value.is_empty() || value.contains(char::is_control) => "must be one line of text",
                ("mem" | "mem-per-gpu" | "gres" | "gpus-per-task" | "cpus-per-task", AUTO) => {
                    "cannot be auto: only mem-per-cpu, gpus and gpus-per-node can"
                }
                (CLUSTERS, _) if value == "all" || value.contains(',') => "must name one cluster",
                _ => continue,
            };
            return Err(Error::rejected(format!("sbatch.{name} {rule}")));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn directives_are_read_in_every_form_and_the_setting_wins() {
        let setup = "#SBATCH -p gpu -Aproject --exclusive # why\r\n  #SBATCH --comment \"a b\" --qos=low\n\
            #SBATCH -J name --array=1-9 -N 4\n# SBATCH --hold\nmodule load x";
        let settings = Settings::for_test(json!({"jobSetup": setup, "sbatch": {"qos": "high"}}));
        let expected =
            json!({"partition": "gpu", "account": "project", "exclusive": "true", "comment": "a b", "qos": "high"});
        assert_eq!((json!(settings.site_options()), settings.check_site_options()), (expected, Ok(())));
    }

    #[test]
    fn a_reserved_name_is_refused_in_short_too() {
        for name in ["wrap", "arr", "cluster", "job-n", "--qos", "a b", "k", ""] {
            assert!(check_name(name).is_err(), "{name}");
        }
        for name in ["time", "nodelist", "wait-all-nodes", "cluster-constraint", "clusters", "gpus", "qos"] {
            assert_eq!(check_name(name), Ok(()), "{name}");
        }
    }
}

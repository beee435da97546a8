//! The flags for runs.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use kube::core::{Expression, Selector};

use crate::config::duration;

#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Runs")]
pub(crate) struct ReportOptions {
    /// Where each change of a run is posted, as a CloudEvent.
    #[arg(long, value_name = "URL")]
    pub(super) report_url: Option<String>,
    /// The label selector of the pods that are runs [default: all]
    #[arg(long, value_name = "SELECTOR", value_parser = selector)]
    pub(super) report_selector: Option<Selector>,
    /// Holds a bearer token for the receiver. Read for each report.
    #[arg(long, value_name = "FILE", requires = "report_url")]
    pub(super) report_token_file: Option<PathBuf>,
    /// Holds a key with which each report is signed. Read for each report.
    #[arg(long, value_name = "FILE", requires = "report_url")]
    pub(super) report_hmac_key_file: Option<PathBuf>,
    /// How long the receiver may take to answer.
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = duration::parse)]
    pub(super) report_timeout: Duration,
    /// After how many failed pulls of one image a reported run fails.
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..=20))]
    pub(super) report_pull_tries: u8,
    /// Ends a run that takes longer, and caps the annotation outrigger/timeout.
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    pub(super) max_pod_lifetime: Option<Duration>,
    /// Deletes a finished run after this long.
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    pub(super) cleanup_after: Option<Duration>,
}

impl ReportOptions {
    /// Reports wait in the root folder.
    pub(crate) fn keeps_state(&self) -> bool {
        self.report_url.is_some()
    }
}

/// Reads a selector as kubectl's `-l` does.
fn selector(text: &str) -> Result<Selector, String> {
    let mut in_set = false;
    let rules = text.split(|c| {
        in_set = (in_set || c == '(') && c != ')';
        c == ',' && !in_set
    });
    let read = |rule: &str| {
        expression(rule.trim()).ok_or_else(|| format!("{rule:?} is not like a=b, a!=b, a, !a or a in (b,c)"))
    };
    rules.filter(|_| !text.trim().is_empty()).map(read).collect()
}

fn expression(rule: &str) -> Option<Expression> {
    let value = |text: &str| {
        let text = text.trim();
        text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte)).then(|| text.to_owned())
    };
    let key = |text: &str| value(text).filter(|key| !key.is_empty());
    if let Some((head, values)) = rule.strip_suffix(')').and_then(|rule| rule.split_once('(')) {
        let values: BTreeSet<String> = values.split(',').map(value).collect::<Option<_>>()?;
        return match head.trim().rsplit_once(' ')? {
            (name, "in") => Some(Expression::In(key(name)?, values)),
            (name, "notin") => Some(Expression::NotIn(key(name)?, values)),
            _ => None,
        };
    }
    Some(if let Some((name, wanted)) = rule.split_once("!=") {
        Expression::NotEqual(key(name)?, value(wanted)?)
    } else if let Some((name, wanted)) = rule.split_once("==").or_else(|| rule.split_once('=')) {
        Expression::Equal(key(name)?, value(wanted)?)
    } else if let Some(name) = rule.strip_prefix('!') {
        Expression::DoesNotExist(key(name)?)
    } else {
        Expression::Exists(key(rule)?)
    })
}

#[cfg(test)]
mod tests {
    use kube::core::SelectorExt;

    use super::*;

    #[test]
    fn every_form_of_selector_is_read() {
        let labels = [("app", "ci"), ("a.b/tier", "1")].map(|(key, value)| (key.to_owned(), value.to_owned())).into();
        let cases = [
            ("", true),
            ("app=ci, a.b/tier in (1, 2),!x", true),
            ("app==ci,x", false),
            ("app notin (ci)", false),
            ("x!=y", true),
        ];
        for (text, expected) in cases {
            assert_eq!(selector(text).unwrap().matches(&labels), expected, "{text}");
        }
        for text in ["=a", "a b", "a in (b", "a,,b", "a>1"] {
            assert!(selector(text).is_err(), "{text}");
        }
    }
}

//! Flags of the Go virtual-kubelet that have no effect here. They are taken, so that its command lines work.

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};

#[derive(Clone, Copy)]
enum Takes {
    Boolean,
    Duration,
    Text,
}

const LOGS: &str = "use --log-level and --log-format; messages go to standard error";

/// Each with what replaces it.
const FLAGS: [(&str, Takes, &str); 17] = [
    ("enable-node-lease", Takes::Boolean, "the node always keeps a lease"),
    ("full-resync-period", Takes::Duration, "pods are watched, and a step that fails is repeated until it succeeds"),
    ("klog.add_dir_header", Takes::Boolean, LOGS),
    ("klog.alsologtostderr", Takes::Boolean, LOGS),
    ("klog.alsologtostderrthreshold", Takes::Text, LOGS),
    ("klog.legacy_stderr_threshold_behavior", Takes::Boolean, LOGS),
    ("klog.log_backtrace_at", Takes::Text, LOGS),
    ("klog.log_dir", Takes::Text, LOGS),
    ("klog.log_file", Takes::Text, LOGS),
    ("klog.log_file_max_size", Takes::Text, LOGS),
    ("klog.logtostderr", Takes::Boolean, LOGS),
    ("klog.one_output", Takes::Boolean, LOGS),
    ("klog.skip_headers", Takes::Boolean, LOGS),
    ("klog.skip_log_headers", Takes::Boolean, LOGS),
    ("klog.stderrthreshold", Takes::Text, LOGS),
    ("klog.v", Takes::Text, LOGS),
    ("klog.vmodule", Takes::Text, LOGS),
];

/// A notice for each such flag that was given.
#[derive(Clone, Debug)]
pub(crate) struct RetiredFlags(pub(super) Vec<String>);

impl clap::Args for RetiredFlags {
    fn augment_args(command: Command) -> Command {
        command.args(FLAGS.map(|(name, takes, _)| {
            let flag = Arg::new(name).long(name).hide(true);
            match takes {
                Takes::Boolean => flag.action(ArgAction::SetTrue),
                Takes::Duration => flag.value_parser(crate::config::duration::parse),
                Takes::Text => flag,
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for RetiredFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = FLAGS.iter().filter(|(name, ..)| matches.value_source(name) == Some(ValueSource::CommandLine));
        Ok(Self(given.map(|(name, _, instead)| format!("--{name} has no effect: {instead}")).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|read| *self = read)
    }
}

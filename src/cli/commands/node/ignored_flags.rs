//! Flags of the Go virtual-kubelet and of kwok that have no effect here. They are taken, so that their command lines work.

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};

#[derive(Clone, Copy)]
enum ValueKind {
    Boolean,
    Duration,
    Text,
}

const LOGS: &str = "use --log-level and --log-format; messages go to standard error";

/// Each with what replaces it.
const FLAGS: [(&str, ValueKind, &str); 18] = [
    ("enable-node-lease", ValueKind::Boolean, "the node always keeps a lease"),
    (
        "full-resync-period",
        ValueKind::Duration,
        "pods are watched, and a step that fails is repeated until it succeeds",
    ),
    ("klog.add_dir_header", ValueKind::Boolean, LOGS),
    ("klog.alsologtostderr", ValueKind::Boolean, LOGS),
    ("klog.alsologtostderrthreshold", ValueKind::Text, LOGS),
    ("klog.legacy_stderr_threshold_behavior", ValueKind::Boolean, LOGS),
    ("klog.log_backtrace_at", ValueKind::Text, LOGS),
    ("klog.log_dir", ValueKind::Text, LOGS),
    ("klog.log_file", ValueKind::Text, LOGS),
    ("klog.log_file_max_size", ValueKind::Text, LOGS),
    ("klog.logtostderr", ValueKind::Boolean, LOGS),
    ("klog.one_output", ValueKind::Boolean, LOGS),
    ("klog.skip_headers", ValueKind::Boolean, LOGS),
    ("klog.skip_log_headers", ValueKind::Boolean, LOGS),
    ("klog.stderrthreshold", ValueKind::Text, LOGS),
    ("klog.v", ValueKind::Text, LOGS),
    ("klog.vmodule", ValueKind::Text, LOGS),
    ("node-name", ValueKind::Text, "Nodes get no Hostname address; the node's own name is --nodename"),
];

/// A warning for each such flag that was given.
#[derive(Clone, Debug)]
pub(crate) struct IgnoredFlags(pub(super) Vec<String>);

impl clap::Args for IgnoredFlags {
    fn augment_args(command: Command) -> Command {
        command.args(FLAGS.map(|(name, kind, _)| {
            let flag = Arg::new(name).long(name).hide(true);
            match kind {
                ValueKind::Boolean => flag.action(ArgAction::SetTrue),
                ValueKind::Duration => flag.value_parser(crate::config::duration::parse),
                ValueKind::Text => flag,
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for IgnoredFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = FLAGS.iter().filter(|(name, ..)| matches.value_source(name) == Some(ValueSource::CommandLine));
        Ok(Self(given.map(|(name, _, instead)| format!("--{name} has no effect: {instead}")).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|read| *self = read)
    }
}

//! Reads a command line as Go programs do, and says in one line what is wrong with it.

use std::ffi::OsString;

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command, CommandFactory, Parser};

/// Charts for the Go virtual-kubelet pass these with an empty value to mean the default.
const MAY_BE_EMPTY: [&str; 8] = [
    "--kubeconfig",
    "--log-level",
    "--namespace",
    "--provider-config",
    "--taint",
    "--trace-exporter",
    "--trace-sample-rate",
    "--trace-service-name",
];

/// The process's arguments. Ends the process if they are wrong, or ask for help.
pub(super) fn parse<T: Parser>() -> T {
    parse_from(std::env::args_os()).unwrap_or_else(|error| {
        if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
            error.exit();
        }
        let text = error.render().to_string();
        let cause = text.split("\nUsage:").next().and_then(|text| text.split("\nFor more information").next());
        eprintln!("{} (see --help)", crate::telemetry::one_line(cause.unwrap_or(&text)));
        std::process::exit(error.exit_code())
    })
}

pub(crate) fn parse_from<T: Parser>(words: impl IntoIterator<Item: Into<OsString>>) -> Result<T, clap::Error> {
    let mut command = command::<T>();
    let matches = command.try_get_matches_from_mut(without_empty_flags(words.into_iter().map(Into::into)))?;
    refuse_misplaced_flags(&command, &matches)?;
    T::from_arg_matches(&matches)
}

/// The flags of `T`, where a switch also takes `=BOOL` and an empty variable counts as unset.
pub(super) fn command<T: CommandFactory>() -> Command {
    fn adapt(command: Command) -> Command {
        command.mut_args(adapt_flag).mut_subcommands(adapt)
    }
    adapt(T::command())
}

fn adapt_flag(flag: Arg) -> Arg {
    let is_empty = flag.get_env().and_then(std::env::var_os).is_some_and(|value| value.is_empty());
    let flag = if is_empty { flag.env(None) } else { flag };
    if !matches!(flag.get_action(), ArgAction::SetTrue) {
        return flag;
    }
    let flag = flag.action(ArgAction::Set).num_args(0..=1).require_equals(true).value_name("BOOL");
    flag.value_parser(boolean).default_value("false").default_missing_value("true").hide_default_value(true)
}

fn boolean(text: &str) -> Result<bool, &'static str> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false),
        _ => Err("write true or false"),
    }
}

fn without_empty_flags(words: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let (mut words, mut kept) = (words.peekable(), Vec::new());
    while let Some(word) = words.next_if(|word| word != "--") {
        let text = word.to_str().unwrap_or_default();
        let is_empty = match text.strip_suffix('=') {
            Some(flag) => MAY_BE_EMPTY.contains(&flag),
            None => MAY_BE_EMPTY.contains(&text) && words.next_if(|value| value.is_empty()).is_some(),
        };
        kept.extend((!is_empty).then_some(word));
    }
    kept.extend(words);
    kept
}

/// A node's flag before a command would have no effect on that command.
fn refuse_misplaced_flags(command: &Command, matches: &ArgMatches) -> Result<(), clap::Error> {
    let Some(name) = matches.subcommand_name() else { return Ok(()) };
    let given = matches.ids().filter(|id| matches.value_source(id.as_str()) == Some(ValueSource::CommandLine));
    let mut flags = given.filter_map(|id| command.get_arguments().find(|flag| flag.get_id() == id));
    match flags.find(|flag| !flag.is_global_set()).and_then(Arg::get_long) {
        Some(flag) => Err(clap::Error::raw(ErrorKind::ArgumentConflict, format!("write --{flag} after `{name}`"))),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, Parser)]
    struct Sample {
        #[arg(long)]
        switch: bool,
        #[arg(long, default_value = "all")]
        namespace: String,
        #[arg(last = true)]
        rest: Vec<String>,
    }

    fn sample(words: &[&str]) -> Result<Sample, clap::Error> {
        parse_from([&["sample"], words].concat())
    }

    #[test]
    fn a_switch_takes_gos_booleans() {
        assert!(!sample(&[]).unwrap().switch);
        for (ends, expected) in [(["", "=true", "=1", "=T"], true), (["=false", "=0", "=f", "=FALSE"], false)] {
            for end in ends {
                assert_eq!(sample(&[&format!("--switch{end}")]).unwrap().switch, expected, "{end}");
            }
        }
        assert!(sample(&["--switch=maybe"]).is_err() && sample(&["--switch", "false"]).is_err());
    }

    #[test]
    fn an_empty_value_is_the_default_but_not_in_another_programs_words() {
        assert_eq!(sample(&["--namespace="]).unwrap().namespace, "all");
        assert!(sample(&["--namespace", "", "--switch"]).is_ok_and(|read| read.switch && read.namespace == "all"));
        assert_eq!(sample(&["--namespace", "a"]).unwrap().namespace, "a");
        assert_eq!(sample(&["--", "--namespace=", ""]).unwrap().rest, ["--namespace=", ""]);
    }
}

//! Keeps `docs/settings.md` true to `--help`.

use std::collections::BTreeMap;

use clap::{Arg, Command};

use super::{Arguments, VARIABLES, parsing};

const PAGE: &str = include_str!("../../docs/settings.md");

/// By flag, the cells of its row under the heading of the command `name`.
fn rows(name: &str) -> BTreeMap<&'static str, Vec<&'static str>> {
    let heading = format!("`{name}`\n");
    let section = PAGE.split("\n## ").find(|section| section.starts_with(&heading));
    let section = section.unwrap_or_else(|| panic!("docs/settings.md has no heading for `{name}`"));
    let mut rows = BTreeMap::new();
    for row in section.lines().filter_map(|line| line.strip_prefix("| `--")) {
        let flag = row.split(['`', ' ']).next().unwrap();
        assert!(rows.insert(flag, row.split('|').collect()).is_none(), "--{flag} has two rows");
    }
    rows
}

/// klog's flags share one row.
fn row_name(flag: &Arg) -> Option<&str> {
    flag.get_long().map(|name| if name.starts_with("klog.") { "klog.*" } else { name })
}

/// `inherited` has the flags that the page lists for the node.
fn check(name: &str, command: &Command, inherited: &[&str]) {
    let rows = rows(name);
    let flags = command.get_arguments().filter_map(|flag| Some((row_name(flag)?, flag)));
    let flags: BTreeMap<_, _> = flags.filter(|(flag, _)| !inherited.contains(flag)).collect();
    assert_eq!(Vec::from_iter(rows.keys()), Vec::from_iter(flags.keys()), "the rows of `{name}` in docs/settings.md");
    for (flag, row) in flags.values().zip(rows.values()).filter(|(flag, _)| !flag.is_hide_set()) {
        let variable = flag.get_env().map(|name| format!("`${}`", name.display()));
        let default = flag.get_default_values().first().map(|value| format!("`{}`", value.display()));
        for expected in variable.iter().chain(&default) {
            assert!(row[1].contains(expected), "the default of --{} should name {expected}", row[0]);
        }
    }
    for inner in command.get_subcommands().filter(|inner| !inner.is_hide_set()) {
        let name = format!("{name} {}", inner.get_name());
        match inner.get_name() {
            "doctor" | "join" => check(&name, inner, &Vec::from_iter(rows.keys().copied())),
            "dev" => check(
                &name,
                inner,
                &Vec::from_iter(rows.keys().copied().filter(|it| it.starts_with("manage-") || *it == "cidr")),
            ),
            "reset" => check(&name, inner, &Vec::from_iter(self::rows("outrigger status").into_keys())),
            "image" => inner.get_subcommands().for_each(|leaf| check("outrigger status", leaf, &[])),
            "token" => {
                inner.get_subcommands().for_each(|leaf| check(&format!("{name} {}", leaf.get_name()), leaf, &[]))
            }
            _ if inner.get_arguments().any(|flag| flag.get_long().is_some()) => check(&name, inner, &[]),
            _ => {}
        }
        assert!(PAGE.contains(&format!("`{name}")), "docs/settings.md lacks `{name}`");
    }
}

#[test]
fn every_flag_has_one_row_with_its_default_and_its_variable() {
    check("outrigger", &parsing::command::<Arguments>(), &[]);
    let variables = VARIABLES.split([' ', ',']).filter(|word| word.contains('_'));
    variables.for_each(|name| assert!(PAGE.contains(&format!("`{name}`")), "docs/settings.md lacks {name}"));
}

#[test]
#[expect(clippy::disallowed_methods, reason = "a test")]
fn no_other_page_has_a_table_of_flags() {
    for page in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/docs")).unwrap() {
        let path = page.unwrap().path();
        let has_table = std::fs::read_to_string(&path).is_ok_and(|text| text.contains("\n| Flag |"));
        assert_eq!(has_table, path.ends_with("settings.md"), "{}", path.display());
    }
}

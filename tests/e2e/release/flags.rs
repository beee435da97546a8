//! Every released command, flag and variable is still taken, and has the same default.

use std::collections::BTreeMap;
use std::fs;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tokio::process::Command;

use super::for_each_release;
use crate::harness::*;

pub(super) fn tests() -> Vec<Test> {
    vec![
        test!(every_flag_is_taken_with_its_variable_and_default),
        test!(the_variables_that_have_no_flag_set_the_taint),
        test!(the_modes_that_a_queued_or_running_slurm_job_uses_exist),
    ]
}

async fn run(words: &[&str]) -> Result<Finished> {
    let mut command = Command::new(*BINARY);
    command.args(words).env_clear().kill_on_drop(true);
    Finished::of(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()), b"").await
}

/// The command's help. The program checks `words` before it prints that, and does nothing else.
async fn help(command: &str, words: &[&str]) -> Result<String> {
    let all: Vec<_> = command.split(' ').filter(|word| *word != "outrigger").chain(words.iter().copied()).collect();
    run(&[&all[..], &["-h"]].concat()).await?.success().with_context(|| format!("outrigger {}", all.join(" ")))
}

/// The lines that a help text has about a flag.
fn entry(help: &str, flag: &str) -> String {
    let starts_entry = |line: &str| line.trim_start().starts_with('-') && !line.starts_with("        ");
    let names_flag = |line: &str| {
        line.split([' ', ',', '['])
            .filter(|word| !word.is_empty())
            .take_while(|word| word.starts_with('-'))
            .any(|word| word == flag)
    };
    let mut lines = help.lines().skip_while(|line| !(starts_entry(line) && names_flag(line)));
    lines.next().into_iter().chain(lines.take_while(|line| !starts_entry(line))).collect()
}

async fn every_flag_is_taken_with_its_variable_and_default() -> Result<()> {
    ensure!(help("outrigger", &["--no-such-flag"]).await.is_err(), "-h hides wrong flags, so this test proves nothing");
    for_each_release("flags.txt", async |file| {
        let (list, mut helps) = (fs::read_to_string(file)?, BTreeMap::new());
        for line in list.lines().filter(|line| !line.starts_with('#')) {
            let mut cells = line.split('|').map(str::trim);
            let [commands, flag, values, variable, default] = [(); 5].map(|()| cells.next().unwrap_or_default());
            for command in commands.split(", ") {
                for value in values.split(' ') {
                    let given = match (flag, value) {
                        (word, "" | "(none)") | ("", word) => word.to_owned(),
                        _ => format!("{flag}={value}"),
                    };
                    help(command, &[&given]).await?;
                }
                if !helps.contains_key(command) {
                    helps.insert(command, help(command, &[]).await?);
                }
                // The parser writes these from the very values that it uses.
                let entry = entry(&helps[command], flag);
                for (value, shown) in
                    [(variable, format!("[env: {variable}=")), (default, format!("[default: {default}]"))]
                {
                    ensure!(
                        value.is_empty() || entry.contains(&shown),
                        "{command} {flag} had {shown}, and now: {entry}"
                    );
                }
            }
        }
        Ok(())
    })
    .await
}

async fn the_variables_that_have_no_flag_set_the_taint() -> Result<()> {
    for variable in ["VKUBELET_TAINT_KEY", "VK_TAINT_KEY"] {
        let node = shared().await?.node(Backend::Mock).env(variable, "example.com/key");
        let node = node.env("VKUBELET_TAINT_VALUE", "value").env("VKUBELET_TAINT_EFFECT", "NoExecute").start().await?;
        let taints = node.case(async |c| Ok(c.get(&c.node_path()).await?["spec"]["taints"].take())).await?;
        let wanted = json!({"key": "example.com/key", "value": "value", "effect": "NoExecute"});
        ensure!(taints.as_array().is_some_and(|all| all.contains(&wanted)), "with {variable} the taints are {taints}");
    }
    Ok(())
}

async fn the_modes_that_a_queued_or_running_slurm_job_uses_exist() -> Result<()> {
    let folder = scratch("no-job").display().to_string();
    let refusal = "unrecognized subcommand";
    assert!(run(&["slurm-nothing", &folder]).await?.err.contains(refusal));
    for words in [&["slurm-relay"][..], &["slurm-job", &folder], &["slurm-agent", &folder], &["slurm-bridge", &folder]]
    {
        // Each ends at once, as it has no job and no input.
        let finished = run(words).await?;
        ensure!(!finished.err.contains(refusal), "{}", finished.err);
    }
    Ok(())
}

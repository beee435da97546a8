//! The job in which `outrigger doctor` finds out what a compute node allows, and the settings that follow.

use std::path::Path;

use outrigger_contract::{Error, Result};

use super::Settings;
use crate::paths::quoted;
use crate::protocol::job_settings::ContainerRuntime;
use crate::protocol::mode;
use crate::protocol::requests::GREETING;

const MARKER: &str = "outrigger-found ";

/// They print the compute node's name, and a word for each thing that works.
pub(super) fn commands(settings: &Settings) -> String {
    let programs = quoted(&settings.work_dir.join("bin"));
    let scratch = settings.scratch_dir.as_deref().map_or(r#""${TMPDIR:-/tmp}""#.into(), |path: &Path| quoted(path));
    let relay = mode::RELAY;
    format!(
        r#"set +e; found=$SLURMD_NODENAME; PATH=$PATH:/usr/sbin:/sbin
works() {{ word=$1; shift; timeout 60 "$@" >/dev/null 2>&1 </dev/null && found="$found $word"; }}
works agent sh -c '"$0" {relay} | grep -q {GREETING}' "$(find {programs} -type f -perm -u+x | head -n 1)"
works kernel sh -c 'printf "5.12\n%s\n" "$(uname -r)" | sort -CV'
works apptainer apptainer --version
works namespace unshare -Urn true
if folder=$(mktemp -d -p {scratch}) && cd "$folder" && mkdir lower upper work root; then
    found="$found scratch"
    works overlay unshare -Urmpf --mount-proc mount -t overlay -o userxattr,lowerdir=lower,upperdir=upper,workdir=work none root
    cd /; chmod -R u+rwx "$folder"; rm -rf "$folder"
fi
echo "{MARKER}$found""#
    )
}

/// `output` is the end of the job's.
pub(super) fn judge(settings: &Settings, output: &str) -> Result<String> {
    let fail = |message: String| Err(Error::retry(message));
    let Some((_, found)) = output.rsplit_once(MARKER) else {
        return match output.trim() {
            "" => fail("the job has printed nothing: workDir must be a folder that the compute nodes share".into()),
            output => fail(format!("the job has ended early: {output}; mend jobSetup")),
        };
    };
    let mut words = found.split_whitespace();
    let node = words.next().unwrap_or_default();
    let works = |word: &str| words.clone().any(|found| found == word);
    let (has_local, is_local) = (works("overlay") && works("kernel"), settings.runtime == ContainerRuntime::Local);
    let network = if has_local && works("namespace") { "host, or cluster with --gateway" } else { "host" };
    let advice = format!("runtime: {}, network: {network}", if has_local { "local" } else { "apptainer" });
    match () {
        () if !works("agent") => fail(format!("the agent does not run on {node}: set agentBinary to a build for it")),
        () if !works("scratch") => fail(format!("{node} cannot make a folder in scratchDir: set it to a local disk")),
        () if !has_local && !works("apptainer") => fail(format!(
            "{node} has no apptainer on PATH, and no overlay in a user namespace: load apptainer in jobSetup"
        )),
        () if is_local && !has_local => fail(format!("{node} cannot run runtime: local; set {advice}")),
        () if !is_local && !works("apptainer") => fail(format!("{node} has no apptainer on PATH; set {advice}")),
        () => Ok(format!("works on {node}, whose best settings are {advice}")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_finding_has_its_settings() {
        for (runtime, found, expected) in [
            ("local", "agent scratch kernel overlay namespace", Ok("runtime: local, network: host, or cluster")),
            ("apptainer", "agent scratch apptainer", Ok("runtime: apptainer, network: host")),
            ("local", "agent scratch overlay apptainer", Err("set runtime: apptainer")),
            ("apptainer", "agent scratch kernel overlay", Err("set runtime: local")),
            ("local", "agent scratch", Err("jobSetup")),
            ("local", "scratch kernel overlay", Err("agentBinary")),
        ] {
            let verdict = judge(&Settings::for_test(json!({"runtime": runtime})), &format!("Hello {MARKER}n1 {found}"));
            let text = verdict.clone().unwrap_or_else(|error| error.to_string());
            assert!(verdict.is_ok() == expected.is_ok() && text.contains(expected.unwrap_or_else(|it| it)), "{text}");
        }
    }
}

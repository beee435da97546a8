//! From a pod, or the pods of a gang, to the options of `sbatch`.

use outrigger_contract::k8s::{Pod, PodSpec};
use outrigger_contract::{Error, Gang, Result, resources};

use super::Settings;
use super::site_options::{AUTO, Options, check_value};
use crate::protocol::job::amount;

const ANNOTATION_PREFIX: &str = "slurm.outrigger/";
const MPI_RANKS: &str = "outrigger/mpi-ranks";
const MAX_MPI_RANKS: u32 = 512;
/// Added to a pod's memory for the agent, which unpacks images inside the job.
const AGENT_MEBIBYTES: u128 = 128;

fn may_restart(spec: &outrigger_contract::k8s::PodSpec) -> bool {
    spec.containers.iter().any(|container| {
        let policy = container.restart_policy.as_deref().or(spec.restart_policy.as_deref());
        policy != Some("Never") || container.restart_policy_rules.iter().flatten().next().is_some()
    })
}

/// How many MPI ranks the pod runs, or 0.
pub(super) fn mpi_ranks(pod: &Pod) -> Result<u32> {
    let Some(ranks) = pod.metadata.annotations.as_ref().and_then(|all| all.get(MPI_RANKS)) else { return Ok(0) };
    let rule = match ranks.parse() {
        _ if Gang::of(pod)?.is_none() => "needs outrigger/gang-size".into(),
        _ if pod.spec.as_ref().is_none_or(may_restart) => {
            "needs restartPolicy: Never and no restart rules, since a rank cannot join its peers again".into()
        }
        Ok(ranks @ 1..=MAX_MPI_RANKS) => return Ok(ranks),
        _ => format!("must be from 1 to {MAX_MPI_RANKS}"),
    };
    Err(Error::rejected(format!("the annotation {MPI_RANKS} {rule}")))
}

fn of_annotations(pod: &Pod, settings: &Settings) -> Result<Options> {
    let mut options = Options::new();
    for (key, value) in pod.metadata.annotations.iter().flatten() {
        let Some(name) = key.strip_prefix(ANNOTATION_PREFIX) else { continue };
        if !settings.allowed_annotations.iter().any(|allowed| allowed == name) {
            let allowed = settings.allowed_annotations.join(", ");
            let message = format!("the annotation {key} is not among this node's allowedAnnotations: [{allowed}]");
            return Err(Error::rejected(message));
        }
        check_value(&format!("the annotation {key}"), value)?;
        options.insert(name.into(), value.clone());
    }
    Ok(options)
}

/// What all pods of one job must agree on: their own options, their MPI ranks and their gang's size.
fn shared_choices(pod: &Pod, settings: &Settings) -> Result<(Options, u32, Option<u32>)> {
    let size = Gang::of(pod)?.map(|gang| gang.size);
    if size.is_some()
        && settings.network.unwrap_or_default() != outrigger_local::Network::Host
        && !settings.allow_host_network
    {
        return Err(Error::rejected("a gang uses the compute nodes' network: set allowHostNetwork on the node"));
    }
    Ok((of_annotations(pod, settings)?, mpi_ranks(pod)?, size))
}

/// The options that follow from the pods of one job, each as one argument. Every compute node has room for the largest.
pub(super) fn for_pods(pods: &[&Pod], settings: &Settings) -> Result<Vec<String>> {
    let specs = pods.iter().map(|pod| pod.spec.as_ref()).collect::<Option<Vec<_>>>();
    let (first, specs) = pods.first().zip(specs).ok_or_else(|| Error::rejected("the pod has no spec"))?;
    let agreed = shared_choices(first, settings)?;
    if pods.iter().any(|pod| shared_choices(pod, settings).as_ref() != Ok(&agreed)) {
        let annotations = format!("outrigger/gang-size, {MPI_RANKS} and {ANNOTATION_PREFIX}*");
        return Err(Error::rejected(format!("the pods of a gang must have the same annotations {annotations}")));
    }
    let (mut options, tasks) = (settings.site_options(), u128::from(agreed.1.max(1)));
    options.extend(agreed.0);
    let most = |resource: &str| specs.iter().map(|spec| peak(spec, resource)).max().unwrap_or_default();
    let cpus_per_task = most("cpu").div_ceil(1000 * tasks).max(1);
    let cpus_per_task = options.entry("cpus-per-task".into()).or_insert(cpus_per_task.to_string());
    let cpus = cpus_per_task.parse::<u128>().unwrap_or(1).max(1).saturating_mul(tasks);
    add_memory(&mut options, most("memory").div_ceil(1000 << 20), cpus);
    let counts = settings.gres.iter().map(|(resource, gres)| (&*gres.name, most(resource).div_ceil(1000)));
    add_gres(&mut options, counts.filter(|(_, count)| *count > 0), pods.len() as u128);
    let deadlines = specs.iter().map(|spec| spec.active_deadline_seconds).collect::<Option<Vec<_>>>();
    if let Some(seconds) = deadlines.into_iter().flatten().max() {
        // The engine enforces the deadline in any case, so it need not lift a limit that has been set.
        options.entry("time".into()).or_insert(seconds.unsigned_abs().div_ceil(60).to_string());
    }
    let name = Gang::of(first)?.map(|gang| gang.name).or(first.metadata.name.clone());
    if let Some(label) = first.metadata.namespace.as_ref().zip(name).map(|(space, name)| format!("{space}/{name}")) {
        let plain = label.replace(|c: char| !c.is_ascii_alphanumeric() && !"-./".contains(c), "_");
        options.entry("comment".into()).or_insert(plain);
    }
    let argument = |(name, value): (String, String)| match &*value.to_lowercase() {
        "false" => None,
        "true" => Some(format!("--{name}")),
        _ => Some(format!("--{name}={value}")),
    };
    Ok(options.into_iter().filter_map(argument).collect())
}

fn take_auto(options: &mut Options, name: &str) -> bool {
    options.get(name).is_some_and(|value| value == AUTO) && options.remove(name).is_some()
}

fn add_memory(options: &mut Options, mebibytes: u128, cpus: u128) {
    let (name, share) = if take_auto(options, "mem-per-cpu") { ("mem-per-cpu", cpus) } else { ("mem", 1) };
    // Slurm takes only one of these. It would multiply the share of one CPU by all CPUs of an exclusive node.
    let is_set = |name: &&str| options.get(*name).is_some_and(|value| !value.eq_ignore_ascii_case("false"));
    let is_whole_node =
        name == "mem-per-cpu" && options.get("exclusive").is_some_and(|it| it.eq_ignore_ascii_case("true"));
    if mebibytes > 0 && !is_whole_node && !["mem", "mem-per-cpu", "mem-per-gpu"].iter().any(is_set) {
        options.entry(name.into()).or_insert(format!("{}M", (mebibytes + AGENT_MEBIBYTES).div_ceil(share)));
    }
}

fn add_gres<'a>(options: &mut Options, counts: impl Iterator<Item = (&'a str, u128)>, nodes: u128) {
    let (in_all, per_node) = (take_auto(options, "gpus"), take_auto(options, "gpus-per-node"));
    let mut add = |name: &str, value: String| match options.get_mut(name) {
        Some(given) if given.eq_ignore_ascii_case("false") => {}
        Some(given) => *given = format!("{given},{value}"),
        None => drop(options.insert(name.into(), value)),
    };
    for (name, count) in counts {
        match format!("{name}:").strip_prefix("gpu:").filter(|_| in_all || per_node) {
            None => add("gres", format!("{name}:{count}")),
            Some(kind) => {
                if in_all {
                    add("gpus", format!("{kind}{}", count.saturating_mul(nodes)));
                }
                // A total alone may be spread unevenly.
                if per_node || nodes > 1 {
                    add("gpus-per-node", format!("{kind}{count}"));
                }
            }
        }
    }
}

/// The most of a resource that the pod needs at once, unless the pod as a whole names an amount.
fn peak(spec: &PodSpec, name: &str) -> u128 {
    amount(spec.resources.as_ref(), name).unwrap_or_else(|| {
        resources::peak(spec, |container| amount(container.resources.as_ref(), name).unwrap_or_default())
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn options_of(annotations: Value, spec: Value) -> Result<String> {
        let settings =
            Settings::for_test(json!({"sbatch": {"partition": "cpu"}, "allowedAnnotations": ["partition", "time"]}));
        let pod = from_value(json!({"metadata": {"annotations": annotations}, "spec": spec})).unwrap();
        for_pods(&[&pod], &settings).map(|options| options.join(" "))
    }

    #[test]
    fn a_pod_that_asks_for_nothing_gets_one_cpu_and_the_sites_memory() {
        let options = options_of(json!({}), json!({"containers": [{"name": "a"}]}));
        assert_eq!(options.unwrap(), "--cpus-per-task=1 --partition=cpu");
    }

    #[test]
    fn the_job_holds_the_pods_peak() {
        let needs = |requests: Value, limits: Value| json!({"requests": requests, "limits": limits});
        let spec = json!({
            "activeDeadlineSeconds": 61,
            "initContainers": [
                {"name": "s", "restartPolicy": "Always", "resources": needs(json!({"cpu": "1", "memory": "1Mi"}), json!({}))},
                {"name": "i", "resources": needs(json!({"memory": "1Gi"}), json!({}))},
            ],
            "containers": [
                {"name": "a", "resources": needs(json!({"cpu": "1"}), json!({"cpu": "1500m", "nvidia.com/gpu": "1"}))},
                {"name": "b", "resources": needs(json!({"memory": "5Mi"}), json!({"nvidia.com/gpu": "1"}))},
            ],
        });
        let options = options_of(json!({"slurm.outrigger/partition": "big"}), spec);
        assert_eq!(options.unwrap(), "--cpus-per-task=3 --gres=gpu:2 --mem=1153M --partition=big --time=2");
    }

    #[test]
    fn a_deadline_does_not_lift_a_time_limit() {
        let options =
            options_of(json!({"slurm.outrigger/time": "5"}), json!({"containers": [], "activeDeadlineSeconds": 6000}));
        assert!(options.unwrap().ends_with("--time=5"));
    }

    fn member(cpu: &str, ranks: &str) -> Pod {
        let annotations = json!({"outrigger/gang-size": "2", "outrigger/gang-name": "a b", MPI_RANKS: ranks});
        let resources = json!({"limits": {"cpu": cpu, "memory": "872Mi", "nvidia.com/gpu": "3"}});
        let spec = json!({"restartPolicy": "Never", "containers": [{"name": "a", "resources": resources}]});
        from_value(json!({"metadata": {"namespace": "n", "annotations": annotations}, "spec": spec})).unwrap()
    }

    #[test]
    fn a_gang_gets_its_largest_pod_on_each_compute_node_in_the_sites_own_options() {
        for (sbatch, expected) in [
            (json!({}), "--gres=gpu:3 --mem=1000M"),
            (json!({"mem": "false", "exclusive": "True"}), "--exclusive --gres=gpu:3"),
            (json!({"mem-per-cpu": AUTO, "exclusive": "true"}), "--exclusive --gres=gpu:3"),
            (json!({"mem-per-gpu": "1G", "gres": "tmp:1"}), "--gres=tmp:1,gpu:3 --mem-per-gpu=1G"),
            (json!({"mem-per-cpu": AUTO, "gpus": AUTO}), "--gpus=6 --gpus-per-node=3 --mem-per-cpu=250M"),
        ] {
            let settings = Settings::for_test(json!({"sbatch": sbatch}));
            let options = for_pods(&[&member("1", "2"), &member("3", "2")], &settings).unwrap().join(" ");
            assert_eq!(options, format!("--comment=n/a_b --cpus-per-task=2 {expected}"));
        }
        let isolated = Settings::for_test(json!({"network": "cluster"}));
        assert!(for_pods(&[&member("1", "2")], &isolated).unwrap_err().to_string().contains("allowHostNetwork"));
        let settings = Settings::for_test(json!({}));
        for pods in [[&member("1", "2"), &member("1", "3")], [&member("1", "0"); 2]] {
            assert!(for_pods(&pods, &settings).unwrap_err().to_string().contains(MPI_RANKS));
        }
    }

    #[test]
    fn an_annotation_must_be_allowed_and_plain() {
        let cases = [("account", "a"), ("partition", "a\n#SBATCH --uid=0"), ("partition", "$(id)"), ("partition", "")];
        for (name, value) in cases {
            let key = format!("{ANNOTATION_PREFIX}{name}");
            assert!(
                options_of(json!({&key: value}), json!({"containers": []})).unwrap_err().to_string().contains(&key)
            );
        }
    }
}

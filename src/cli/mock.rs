//! Makes the mock's fleet from its settings and flags.

use std::sync::Arc;

use anyhow::{anyhow, ensure};
use outrigger_mock::{GroupMember, Mock, Readiness, Selector, Settings};

use super::commands::node::AdoptionOptions;
use crate::config::Setup;
use crate::node::{Fleet, Member, Selection, Simulated};

/// `members` are those of `--nodes`. The settings are read once, since they may come through a pipe.
pub(super) fn open(
    setup: &Setup,
    members: Option<Vec<Member>>,
    adoption: &AdoptionOptions,
) -> anyhow::Result<(Fleet, Mock)> {
    let (settings, adopts): (Settings, _) = (setup.settings()?, selection(adoption)?);
    let mock = Mock::new(&settings, &setup.node_name)?.finishing_jobs(adopts.is_some()).with_pod_range(adoption.cidr);
    let member = |GroupMember { name, number, template }| Member { name, number: Some(number), group: Some(template) };
    let members = match (members, settings.group_members()?) {
        (Some(_), Some(_)) => anyhow::bail!("give --nodes or the setting nodeGroups, not both"),
        (Some(members), None) => members,
        (None, Some(members)) => members.into_iter().map(member).collect(),
        (None, None) if adopts.is_some() => Vec::new(),
        (None, None) => vec![Member { name: setup.node_name.clone(), ..Member::default() }],
    };
    let scripts = settings.node_scripts()?;
    let script = move |node: &_, now| match scripts.readiness(node, now) {
        Readiness { is_status_frozen: true, .. } => (Simulated::Frozen, None),
        Readiness { not_ready, until, .. } => (not_ready.map_or(Simulated::Ready, Simulated::NotReady), until),
    };
    Ok((Fleet { members, adopts, script: Some(Arc::new(script)) }, mock))
}

fn selection(options: &AdoptionOptions) -> anyhow::Result<Option<Selection>> {
    let filters @ [annotations, labels, (_, name)] = options.filters();
    match filters.iter().find(|(_, value)| !value.is_empty()) {
        Some((flag, _)) => ensure!(!options.manage_all_nodes, "give --manage-all-nodes or {flag}, not both"),
        None if options.manage_all_nodes => {}
        None => return Ok(None),
    }
    let parse = |(flag, text): (&str, &str)| text.parse::<Selector>().map_err(|cause| anyhow!("{flag}: {cause}"));
    let (annotations, labels, name) = (parse(annotations)?, parse(labels)?, name.to_owned());
    Ok(Some(Box::new(move |node| {
        annotations.matches(node.annotations.as_ref())
            && labels.matches(node.labels.as_ref())
            && (name.is_empty() || node.name.as_ref() == Some(&name))
    })))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[expect(clippy::disallowed_methods, reason = "a test")]
    fn fleet(file: &str, adoption: &AdoptionOptions) -> Result<Fleet, String> {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        std::fs::write(&path, file).unwrap();
        let opened = open(&Setup::new("own".into(), "/".into(), Some(path.to_path_buf())), None, adoption);
        opened.map(|(fleet, _)| fleet).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn the_example_is_a_thousand_mixed_nodes_however_it_is_saved() {
        let text = include_str!("../../examples/fleet.yaml");
        let describe = |text: &str| {
            let members = fleet(text, &AdoptionOptions::default()).unwrap().members;
            Vec::from_iter(members.into_iter().map(|member| (member.name, json!(member.group))))
        };
        let members = describe(text);
        let zone = |index: usize| &members[index].1["metadata"]["labels"]["topology.kubernetes.io/zone"];
        assert_eq!((members.len(), &*members[1].0), (1000, "small-1"));
        assert_eq!([zone(0), zone(1), zone(3)], ["zone-a", "zone-b", "zone-a"]);
        assert_eq!(members[999].1["status"]["capacity"]["nvidia.com/gpu"], "8");
        let windows =
            text.replace("count: 600", "count: '600'").replace("Seed: 1", "Seed: \"1\"").replace('\n', "\r\n");
        assert_eq!(describe(&format!("\u{feff}{windows}")), members);
    }

    #[test]
    fn a_mistake_names_its_key() {
        let group = |keys: &str| format!("nodeGroups: [{{name: a, count: 9000}}, {{{keys}}}]");
        for (file, key) in [
            (group("name: b"), "nodeGroups[1]: missing field `count`"),
            (group("name: a, count: 1"), "nodeGroups[1].name"),
            (group("name: B, count: 1"), "nodeGroups[1].name"),
            (group("name: b, count: -1"), "nodeGroups[1].count"),
            (group("name: b, count: 1001"), "nodeGroups[1].count"),
            (group("name: b, count: 1, memory: 8GB"), "nodeGroups[1].memory"),
            (group("name: b, count: 1, zone: a"), "nodeGroups[1].zone"),
            (group("name: b, count: 1, zones: [a b]"), "nodeGroups[1].zones[0]"),
            (group("name: b, count: 1, labels: {k: a b}"), "nodeGroups[1].labels.k"),
            (group("name: b, count: 1, taints: [{key: k, effect: Never}]"), "nodeGroups[1].taints[0].effect"),
            ("nodegroups: [{name: a}]".into(), "nodegroups"),
            ("podScripts: [{runFor: 30}]".into(), "podScripts[0].runFor"),
            ("podScripts: [{failureRate: 2}]".into(), "podScripts[0].failureRate"),
            ("podScripts: [{selector: {app: x}}]".into(), "podScripts[0].selector"),
            ("nodeScripts: [{bootTime: 1s}]".into(), "nodeScripts[0].bootTime"),
            ("nodeScripts: [{notReadyFor: 1s}]".into(), "nodeScripts[0]"),
            ("randomSeed: x".into(), "randomSeed"),
        ] {
            let error = fleet(&file, &AdoptionOptions::default()).err().unwrap_or_default();
            assert!(error.contains(key), "{file}: {error}");
        }
    }

    #[test]
    fn both_selectors_must_match_and_the_process_then_registers_no_node() {
        let mut options = AdoptionOptions::default();
        assert!(fleet("", &options).unwrap().is_single());
        (options.manage_nodes_with_annotation_selector, options.manage_nodes_with_label_selector) =
            (Some("a".into()), Some("b".into()));
        let Fleet { members, adopts, .. } = fleet("", &options).unwrap();
        let adopts = |labels| {
            adopts.as_ref().unwrap()(
                &serde_json::from_value(json!({"annotations": {"a": ""}, "labels": labels})).unwrap(),
            )
        };
        assert!(members.is_empty() && adopts(json!({"b": ""})) && !adopts(json!({"a": ""})));
        options.manage_all_nodes = true;
        assert!(fleet("", &options).err().unwrap().contains("not both"));
    }
}

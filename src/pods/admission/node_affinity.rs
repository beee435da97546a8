//! `nodeSelector` and required node affinity.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm, PodSpec};

pub(super) fn matches_node(spec: &PodSpec, name: &str, labels: &BTreeMap<String, String>) -> bool {
    let term_matches = |term: &NodeSelectorTerm| {
        let on_labels =
            term.match_expressions.iter().flatten().map(|rule| rule_matches(rule, labels.get(&rule.key).map(|v| &**v)));
        let on_name = term.match_fields.iter().flatten().map(|rule| rule_matches(rule, Some(name)));
        let mut results = on_labels.chain(on_name).peekable();
        results.peek().is_some() && results.all(|matches| matches)
    };
    let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
    let required = affinity.and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution.as_ref());
    spec.node_selector.iter().flatten().all(|(key, value)| labels.get(key) == Some(value))
        && required.is_none_or(|required| required.node_selector_terms.iter().any(term_matches))
}

fn rule_matches(rule: &NodeSelectorRequirement, value: Option<&str>) -> bool {
    let values = rule.values.as_deref().unwrap_or_default();
    let is_among_values = values.iter().any(|candidate| Some(candidate.as_str()) == value);
    let order = || Some(value?.parse::<i64>().ok()?.cmp(&values.first()?.parse().ok()?));
    match rule.operator.as_str() {
        "In" => is_among_values,
        "NotIn" => !is_among_values,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => order().is_some_and(|order| order.is_gt()),
        "Lt" => order().is_some_and(|order| order.is_lt()),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn any_term_may_match_and_all_of_its_rules_must() {
        let labels = BTreeMap::from([("size".to_owned(), "10".to_owned())]);
        let rule =
            |key: &str, operator: &str, value: &str| json!({"key": key, "operator": operator, "values": [value]});
        let cases = [
            (json!([{"matchExpressions": [rule("size", "Gt", "9"), rule("zone", "NotIn", "a")]}]), true),
            (json!([{"matchExpressions": [rule("size", "Gt", "9"), rule("zone", "Exists", "")]}]), false),
            (
                json!([{"matchExpressions": [rule("size", "Lt", "9")]}, {"matchFields": [rule("metadata.name", "In", "n")]}]),
                true,
            ),
            (json!([{}]), false),
        ];
        for (terms, expected) in cases {
            let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
            let spec = serde_json::from_value(json!({"containers": [], "affinity": affinity})).unwrap();
            assert_eq!(matches_node(&spec, "n", &labels), expected, "{terms}");
        }
    }
}

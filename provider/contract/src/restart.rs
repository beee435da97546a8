//! A container's own rules for restarts.

use k8s_openapi::api::core::v1::ContainerRestartRule;

/// Whether one of a container's `restartPolicyRules` has it start again after this exit code, whatever its policy.
pub fn rule_matches(rules: &[ContainerRestartRule], code: i32) -> bool {
    rules.iter().filter_map(|rule| rule.exit_codes.as_ref()).any(|codes| {
        let is_listed = codes.values.iter().flatten().any(|value| *value == code);
        codes.operator == if is_listed { "In" } else { "NotIn" }
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn any_rule_may_match() {
        let rule =
            |operator, values| json!({"action": "Restart", "exitCodes": {"operator": operator, "values": values}});
        let rules: Vec<_> = serde_json::from_value(json!([rule("In", [0, 42]), rule("NotIn", [0, 1])])).unwrap();
        assert_eq!([0, 1, 2, 42].map(|code| rule_matches(&rules, code)), [true, false, true, true]);
        assert_eq!([0, 2].map(|code| rule_matches(&rules[..1], code)), [true, false]);
    }
}

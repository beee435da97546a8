//! The taint that keeps ordinary pods off a virtual node.

use anyhow::ensure;
use k8s_openapi::api::core::v1::Taint;

const EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];

/// Environment variables win over `key`, which is `--taint`, as they do for the Go virtual-kubelet.
pub(crate) fn from_env(key: &str, backend: &str) -> anyhow::Result<Taint> {
    taint_of(key, backend, |name| std::env::var(name).ok())
}

fn taint_of(key: &str, backend: &str, variable: impl Fn(&str) -> Option<String>) -> anyhow::Result<Taint> {
    let filled = |name| variable(name).filter(|value| !value.is_empty());
    let effect = filled("VKUBELET_TAINT_EFFECT").unwrap_or_else(|| EFFECTS[0].into());
    ensure!(EFFECTS.contains(&&*effect), "VKUBELET_TAINT_EFFECT is {effect:?}: use one of {}", EFFECTS.join(", "));
    Ok(Taint {
        key: filled("VKUBELET_TAINT_KEY").or_else(|| filled("VK_TAINT_KEY")).unwrap_or_else(|| key.into()),
        // A taint may have no value, so this one variable means something when it is empty.
        value: Some(variable("VKUBELET_TAINT_VALUE").unwrap_or_else(|| backend.into())),
        effect,
        time_added: None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn taint_with(variables: &[(&str, &str)]) -> anyhow::Result<String> {
        let variable = |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string());
        let taint = taint_of("flag", "mock", variable)?;
        Ok(format!("{}={}:{}", taint.key, taint.value.unwrap(), taint.effect))
    }

    #[test]
    fn variables_shape_the_taint() {
        let cases: [(&[_], _); 5] = [
            (&[], "flag=mock:NoSchedule"),
            (&[("VK_TAINT_KEY", "old")], "old=mock:NoSchedule"),
            (&[("VK_TAINT_KEY", "old"), ("VKUBELET_TAINT_KEY", "new")], "new=mock:NoSchedule"),
            (&[("VKUBELET_TAINT_VALUE", "v"), ("VKUBELET_TAINT_EFFECT", "NoExecute")], "flag=v:NoExecute"),
            (
                &[("VKUBELET_TAINT_KEY", ""), ("VKUBELET_TAINT_VALUE", ""), ("VKUBELET_TAINT_EFFECT", "")],
                "flag=:NoSchedule",
            ),
        ];
        for (variables, expected) in cases {
            assert_eq!(taint_with(variables).unwrap(), expected);
        }
        assert!(taint_with(&[("VKUBELET_TAINT_EFFECT", "Never")]).unwrap_err().to_string().contains("NoExecute"));
    }
}

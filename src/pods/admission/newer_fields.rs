//! What becomes of a field that a newer Kubernetes has and this build does not know.
//!
//! Most get only a warning: a release may add a field with a default to every pod.

use outrigger_contract::{Cause, Event, Feature, Support};

/// These concern only the control plane.
const FOR_CONTROL_PLANE: [&str; 3] = ["spec.evictionResponders", "spec.schedulingGroup", "spec.workloadRef"];
/// Without a field directly in one of these, a container would lack a restriction, a volume or a variable.
const ESSENTIAL: [&str; 5] = ["envFrom", "sources", "valueFrom", "volumeMounts", "volumes"];
const MAX_NAMED: usize = 8;

fn is_essential(path: &str) -> bool {
    let parent = path.rsplit('.').nth(1).and_then(|part| part.split('[').next()).unwrap_or_default();
    ESSENTIAL.contains(&parent) || path.contains(".securityContext.")
}

/// Names those of `paths` that the backend would drop, if there are any that `wanted` picks.
fn dropped(support: &Support, paths: &[String], wanted: fn(&str) -> bool) -> Option<String> {
    let paths = paths.iter().map(String::as_str).filter(|path| wanted(path) && !FOR_CONTROL_PLANE.contains(path));
    let named: Vec<_> = paths.take(MAX_NAMED).collect();
    (!named.is_empty() && !support.allows(Feature::NewerFields)).then(|| named.join(", "))
}

pub(super) fn check(support: &Support, paths: &[String]) -> Result<(), Cause> {
    let refusal =
        |fields| format!("this version of the node does not know {fields}: leave that out, or upgrade the node");
    dropped(support, paths, is_essential).map_or(Ok(()), |fields| Err(Cause::new("Unsupported", refusal(fields))))
}

pub(in crate::pods) fn newer_fields_warning(support: &Support, paths: &[String]) -> Option<Event> {
    let fields = dropped(support, paths, |_| true)?;
    Some(Event::warning("NotEnforced", format!("this version of the node does not know {fields}, and ignores that")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(support: &Support, path: &str) -> (bool, bool) {
        let paths = [path.to_owned()];
        let (refusal, warning) = (check(support, &paths).err(), newer_fields_warning(support, &paths));
        let mut texts = refusal.iter().chain(warning.iter().map(|event| &event.cause));
        assert!(texts.all(|cause| cause.message.contains(path)));
        (refusal.is_some(), warning.is_some())
    }

    #[test]
    fn what_a_container_cannot_do_without_is_refused_and_the_rest_is_named() {
        for (path, expected) in [
            ("spec.securityContext.newer", (true, true)),
            ("spec.initContainers[0].securityContext.capabilities.ambient", (true, true)),
            ("spec.containers[1].volumeMounts[0].bindMountOptions", (true, true)),
            ("spec.containers[0].env[2].valueFrom.newerRef", (true, true)),
            ("spec.volumes[0].newerKind", (true, true)),
            ("spec.volumes[0].projected.sources[0].newerSource", (true, true)),
            ("spec.volumes[0].emptyDir.mode", (false, true)),
            ("spec.containers[0].readinessProbe.httpGet.protocol", (false, true)),
            ("spec.schedulingGroup", (false, false)),
        ] {
            assert_eq!(outcome(&Support::none(), path), expected, "{path}");
            assert_eq!(outcome(&Support::all(), path), expected, "{path}");
            assert_eq!(outcome(&Support::none().allow(Feature::NewerFields), path), (false, false), "{path}");
        }
    }
}

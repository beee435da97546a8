//! An annotation that keeps a running pod unready, and so pauses a rollout at it.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use outrigger_contract::{Cause, Event};

use crate::pods::{Extension, PodHandle};
use crate::telemetry::pod_span;

const ANNOTATION: &str = "pod.alpha.kubernetes.io/initialized";

pub(crate) struct Hold;

impl Extension for Hold {
    fn observe(self: Arc<Self>, handle: &PodHandle, pod: &Pod) {
        let is_held = match pod.annotations().get(ANNOTATION).map(|value| parse_bool(value).ok_or(value)) {
            None => false,
            Some(Ok(initialized)) => !initialized,
            Some(Err(value)) => {
                let message =
                    format!("The annotation {ANNOTATION} is ignored: \"{value:.64}\" is neither true nor false");
                handle.event(Event::warning("InvalidAnnotation", message));
                false
            }
        };
        let why = format!("The pod is not Ready while its annotation {ANNOTATION} is false");
        if !handle.set_overrides(|overrides| overrides.not_ready = is_held.then(|| Cause::new("Held", why.as_str()))) {
            return;
        }
        let _span = handle.start_span(if is_held { pod_span!("pod.hold") } else { pod_span!("pod.release") });
        handle.event(if is_held {
            Event::normal("Held", why)
        } else {
            Event::normal("Released", "The hold has ended")
        });
    }
}

/// As Go's `strconv.ParseBool`, which Kubernetes uses for such annotations.
fn parse_bool(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}

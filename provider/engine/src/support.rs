//! What pods may ask of a runtime behind the engine, which adds some features and cannot provide others.

use outrigger_contract::{Feature, Runtime, Support};

use crate::resolve;

pub(crate) fn support_of(runtime: &dyn Runtime) -> Support {
    let support = runtime.support().allow(Feature::Lifecycle).allow(Feature::RestartRules);
    let support = support.allow_if(false, Feature::RestartAllContainers, "use the action Restart");
    if !runtime.needs_inputs() {
        return support;
    }
    // Whatever the runtime declares, it gets only the volumes and variables that the engine resolves.
    support
        .allow_if(runtime.reads_volumes(), Feature::VariableFiles, "its backend cannot read a pod's volumes")
        .allow_if(false, Feature::NewerFields, "the engine does not know it")
        .require(resolve::check_volume_kinds)
}

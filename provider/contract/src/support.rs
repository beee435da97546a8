//! What a backend lets pods ask for.

mod required_features;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use k8s_openapi::api::core::v1::PodSpec;

use crate::{Error, Result};

const UNSUPPORTED: &str = "Unsupported";

/// Something in a pod's spec that a backend must declare before pods may use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Feature {
    /// Init containers, sidecars, ephemeral containers, probes and hooks. The engine declares it for its runtime.
    Lifecycle,
    /// `securityContext.privileged`, `procMount: Unmasked`, and added capabilities that give power over the machine.
    Privileged,
    /// `hostPath` volumes.
    HostPath,
    /// `hostPID`.
    HostPid,
    /// `hostIPC`.
    HostIpc,
    /// `hostNetwork`.
    HostNetwork,
    /// The added capability `NET_ADMIN`, which is power over the machine where pods share its network.
    NetworkAdmin,
    /// `hostPort`, for a pod with a network of its own.
    HostPort,
    /// The image [`host`](crate::Image::HOST).
    HostImage,
    /// `shareProcessNamespace`, and an ephemeral container's `targetContainerName`.
    SharedProcesses,
    /// `hostUsers: false`.
    UserNamespace,
    /// `securityContext.sysctls`.
    Sysctls,
    /// The seccomp profile `RuntimeDefault`.
    Seccomp,
    /// Seccomp and AppArmor profiles of type `Localhost`, and SELinux options.
    SecurityProfiles,
    /// `persistentVolumeClaim` and `ephemeral` volumes.
    Claims,
    /// Every other kind of volume (`nfs`, `csi` and so on), block devices and mount propagation.
    OtherVolumes,
    /// `resourceClaims`.
    ResourceClaims,
    /// `runtimeClassName`.
    RuntimeClass,
    /// A container's `restartPolicyRules`, and any `restartPolicy` of its own but a sidecar's. The engine declares it.
    RestartRules,
    /// `lifecycle.stopSignal`.
    StopSignal,
    /// `valueFrom.fileKeyRef`. The engine declares it for a runtime that [reads volumes](crate::Runtime::reads_volumes).
    VariableFiles,
    /// `image` volumes: see [`Mount::image`](crate::Mount::image). A backend that does not mention them has them with
    /// [`OtherVolumes`](Self::OtherVolumes).
    ImageVolumes,
    /// `seLinuxOptions`. A backend that does not mention it has it with [`SecurityProfiles`](Self::SecurityProfiles).
    SeLinux,
    /// An AppArmor profile other than `Unconfined`, likewise.
    AppArmor,
    /// A change of a container's CPU or memory. Without it a resize is `Infeasible`, and the manifest keeps the old.
    Resize,
    /// A restart rule with any action but `Restart`.
    RestartAllContainers,
    /// Fields that Kubernetes 1.34 does not have: see [`Manifest::to_json`](crate::Manifest::to_json). Without it, the
    /// node refuses those that concern security, volumes or variables, and warns of the rest.
    NewerFields,
}

/// The [`Feature`]s that a backend offers. Any other is refused, so that nothing in a spec is dropped silently.
#[derive(Clone, Default)]
pub struct Support {
    everything: bool,
    /// `None` allows the feature. A text refuses it, and is the remedy.
    features: BTreeMap<Feature, Option<Box<str>>>,
    rules: Vec<Arc<Rule>>,
}

type Rule = dyn Fn(&PodSpec) -> Result<()> + Send + Sync;

impl fmt::Debug for Support {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { everything, features, .. } = self;
        f.debug_struct("Support").field("everything", everything).field("verdicts", features).finish_non_exhaustive()
    }
}

impl Support {
    /// No feature.
    pub fn none() -> Self {
        Self::default()
    }

    /// Every field of a pod, future features too. For a backend that runs nothing, or hands pods to another kubelet.
    ///
    /// [`Feature::Resize`] and [`Feature::NewerFields`] need code in the backend, so they must be allowed by name.
    pub fn all() -> Self {
        Self { everything: true, ..Self::default() }
    }

    /// Offers `feature`.
    #[must_use]
    pub fn allow(mut self, feature: Feature) -> Self {
        self.features.insert(feature, None);
        self
    }

    /// Offers `feature` if `allowed`, and else refuses it with `remedy`, such as `"set allowHostPath: true"`.
    #[must_use]
    pub fn allow_if(mut self, allowed: bool, feature: Feature, remedy: &str) -> Self {
        self.features.insert(feature, (!allowed).then(|| remedy.into()));
        self
    }

    /// Also refuses pods for which `rule` fails. The reason is the error's [own](Error::with_reason), or `Unsupported`.
    #[must_use]
    pub fn require(mut self, rule: impl Fn(&PodSpec) -> Result<()> + Send + Sync + 'static) -> Self {
        self.rules.push(Arc::new(rule));
        self
    }

    /// Rejects a pod that asks for more than this, naming the fields. Ephemeral containers are not looked at.
    pub fn check(&self, spec: &PodSpec) -> Result<()> {
        self.check_needs(required_features::of_pod(spec))?;
        let with_a_reason =
            |error: Error| if error.reason().is_some() { error } else { error.with_reason(UNSUPPORTED) };
        self.rules.iter().try_for_each(|rule| rule(spec)).map_err(with_a_reason)
    }

    /// The same for the container `name` alone, of any kind: images and ephemeral containers change after admission.
    pub fn check_container(&self, spec: &PodSpec, name: &str) -> Result<()> {
        self.check_needs(required_features::of_named_container(spec, name))
    }

    /// Whether `feature` is offered.
    pub fn allows(&self, feature: Feature) -> bool {
        let by_default = self.everything && !matches!(feature, Feature::Resize | Feature::NewerFields);
        self.verdict(feature).map_or(by_default, Option::is_none)
    }

    fn verdict(&self, feature: Feature) -> Option<&Option<Box<str>>> {
        let wider = match feature {
            Feature::ImageVolumes => Some(Feature::OtherVolumes),
            Feature::SeLinux | Feature::AppArmor => Some(Feature::SecurityProfiles),
            _ => None,
        };
        self.features.get(&feature).or_else(|| self.features.get(&wider?))
    }

    fn check_needs(&self, needs: Vec<required_features::Need>) -> Result<()> {
        const MAX_FIELDS_NAMED: usize = 8;
        let refusal = |(feature, field): required_features::Need| match self.verdict(feature) {
            Some(Some(remedy)) => Some(format!("{field} is not allowed on this node: {remedy}")),
            None if !self.everything => Some(format!("{field} is not supported by this node's backend")),
            _ => None,
        };
        let refusals: Vec<String> = needs.into_iter().filter_map(refusal).take(MAX_FIELDS_NAMED).collect();
        if refusals.is_empty() { Ok(()) } else { Err(Error::rejected(refusals.join("; ")).with_reason(UNSUPPORTED)) }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn spec(mut fields: Value, mut container: Value) -> PodSpec {
        container["name"] = "main".into();
        fields["containers"] = json!([container]);
        serde_json::from_value(fields).unwrap()
    }

    #[test]
    fn an_ordinary_pod_needs_nothing() {
        let volumes = json!({"volumes": [{"name": "t", "projected": {"sources": [{"configMap": {"name": "a"}}]}}]});
        let strict = json!({"securityContext": {"capabilities": {"drop": ["ALL"], "add": ["NET_BIND_SERVICE"]}}});
        assert_eq!(Support::none().check(&spec(volumes, strict)), Ok(()));
    }

    #[test]
    fn a_refusal_names_the_field() {
        let cases = [
            (json!({"hostPID": true}), json!({}), "spec.hostPID"),
            (
                json!({"volumes": [{"name": "v", "nfs": {"server": "a", "path": "/"}}]}),
                json!({}),
                "spec.volumes[v].nfs",
            ),
            (json!({}), json!({"image": "host"}), "spec.containers[main].image"),
            (json!({}), json!({"securityContext": {"privileged": true}}), "securityContext.privileged"),
            (json!({}), json!({"securityContext": {"capabilities": {"add": ["cap_sys_admin"]}}}), "capabilities.add"),
            (json!({}), json!({"ports": [{"containerPort": 1, "hostPort": 1}]}), "hostPort"),
            (json!({}), json!({"livenessProbe": {}}), "livenessProbe"),
            (json!({}), json!({"restartPolicy": "Always"}), "[main].restartPolicy"),
            (json!({}), json!({"restartPolicyRules": [{"action": "Restart"}]}), "restartPolicyRules"),
            (json!({}), json!({"restartPolicyRules": [{"action": "Other"}]}), "restartPolicyRules[Other]"),
            (json!({}), json!({"lifecycle": {"stopSignal": "SIGINT"}}), "lifecycle.stopSignal"),
            (json!({}), json!({"env": [{"name": "A", "valueFrom": {"fileKeyRef": {}}}]}), "fileKeyRef"),
        ];
        for (fields, container, field) in cases {
            let spec = spec(fields, container);
            let error = Support::none().check(&spec).unwrap_err();
            assert!(error.to_string().contains(field), "{error}");
            assert_eq!(Support::all().check(&spec), Ok(()));
        }
    }

    #[test]
    fn a_backends_own_rule_refuses_with_a_reason() {
        let error = Support::all().require(|_| Err(Error::rejected("no"))).check(&PodSpec::default()).unwrap_err();
        assert_eq!((error.reason(), error.to_string().as_str()), (Some("Unsupported"), "no"));
    }

    #[test]
    fn only_a_volume_that_others_mount_into_needs_propagation() {
        let check = |mut volume: Value, mode: &str| {
            volume["name"] = "v".into();
            let mount = json!({"volumeMounts": [{"name": "v", "mountPath": "/v", "mountPropagation": mode}]});
            Support::none().allow(Feature::HostPath).check(&spec(json!({"volumes": [volume]}), mount)).is_ok()
        };
        assert!(check(json!({"emptyDir": {}}), "HostToContainer"));
        assert!(!check(json!({"emptyDir": {}}), "Bidirectional"));
        assert!(!check(json!({"hostPath": {"path": "/"}}), "HostToContainer"));
    }

    #[test]
    fn image_volumes_come_alone_or_with_the_other_kinds() {
        let spec = spec(json!({"volumes": [{"name": "v", "image": {"reference": "a"}}]}), json!({}));
        let (none, others) = (Support::none(), Support::none().allow(Feature::OtherVolumes));
        assert!(none.check(&spec).unwrap_err().to_string().contains("spec.volumes[v].image"));
        assert_eq!((none.allow(Feature::ImageVolumes).check(&spec), others.check(&spec)), (Ok(()), Ok(())));
        assert!(others.allow_if(false, Feature::ImageVolumes, "no").check(&spec).is_err());
    }

    #[test]
    fn a_security_module_comes_alone_or_with_all_profiles() {
        let contexts = [
            (Feature::SeLinux, json!({"seLinuxOptions": {"level": "s0"}})),
            (Feature::AppArmor, json!({"appArmorProfile": {"type": "RuntimeDefault"}})),
        ];
        for (feature, context) in contexts {
            let spec = spec(json!({"securityContext": context}), json!({}));
            let allows = |feature| Support::none().allow(feature).check(&spec).is_ok();
            assert_eq!([feature, Feature::SecurityProfiles, Feature::Seccomp].map(allows), [true, true, false]);
        }
    }

    #[test]
    fn a_refusal_gives_the_remedy() {
        let support = Support::none().allow_if(false, Feature::HostIpc, "set allowHostIPC");
        let error = support.check(&spec(json!({"hostIPC": true}), json!({}))).unwrap_err();
        assert_eq!(error.to_string(), "spec.hostIPC is not allowed on this node: set allowHostIPC");
    }

    #[test]
    fn a_privileged_ephemeral_container_is_refused_alone() {
        let debug = json!({"ephemeralContainers": [{"name": "debug", "securityContext": {"privileged": true}}]});
        let (spec, support) = (spec(debug, json!({})), Support::none().allow(Feature::Lifecycle));
        assert_eq!(support.check(&spec), Ok(()));
        assert_eq!(support.check_container(&spec, "main"), Ok(()));
        assert!(support.check_container(&spec, "debug").is_err());
    }
}

//! Which field of a pod's spec needs which feature.

use k8s_openapi::api::core::v1::{
    AppArmorProfile, Container, PodSpec, SELinuxOptions, SeccompProfile, SecurityContext, Volume,
};

use super::Feature;
use crate::{Image, resources};

/// A feature, and the field that asks for it.
pub(super) type Need = (Feature, String);

/// Each of these lets a container leave its isolation, so asking for one is asking for `privileged`.
const ESCAPING_CAPABILITIES: [&str; 11] = [
    "ALL",
    "BPF",
    "DAC_READ_SEARCH",
    "MAC_ADMIN",
    "MAC_OVERRIDE",
    "PERFMON",
    "SYS_ADMIN",
    "SYS_BOOT",
    "SYS_MODULE",
    "SYS_RAWIO",
    "SYS_TIME",
];

/// The needs of the fields beneath one path.
struct Fields<'a> {
    path: &'a str,
    needs: &'a mut Vec<Need>,
}

impl Fields<'_> {
    fn need(&mut self, asked: bool, feature: Feature, field: &str) {
        if asked {
            self.needs.push((feature, format!("{}.{field}", self.path)));
        }
    }

    fn profiles(
        &mut self,
        seccomp: Option<&SeccompProfile>,
        armor: Option<&AppArmorProfile>,
        se: Option<&SELinuxOptions>,
    ) {
        let seccomp = seccomp.map(|profile| profile.type_.as_str());
        self.need(seccomp == Some("RuntimeDefault"), Feature::Seccomp, "securityContext.seccompProfile");
        self.need(seccomp == Some("Localhost"), Feature::SecurityProfiles, "securityContext.seccompProfile");
        let confined = armor.is_some_and(|profile| profile.type_ != "Unconfined");
        self.need(confined, Feature::AppArmor, "securityContext.appArmorProfile");
        let labelled = se.is_some_and(|options| *options != SELinuxOptions::default());
        self.need(labelled, Feature::SeLinux, "securityContext.seLinuxOptions");
    }

    fn security(&mut self, context: &SecurityContext) {
        self.need(context.privileged == Some(true), Feature::Privileged, "securityContext.privileged");
        self.need(context.proc_mount.as_deref() == Some("Unmasked"), Feature::Privileged, "securityContext.procMount");
        for added in context.capabilities.iter().flat_map(|capabilities| capabilities.add.iter().flatten()) {
            let name = added.to_ascii_uppercase();
            let (name, field) = (name.trim_start_matches("CAP_"), format!("securityContext.capabilities.add[{added}]"));
            self.need(ESCAPING_CAPABILITIES.contains(&name), Feature::Privileged, &field);
            self.need(name == "NET_ADMIN", Feature::NetworkAdmin, &field);
        }
        self.profiles(
            context.seccomp_profile.as_ref(),
            context.app_armor_profile.as_ref(),
            context.se_linux_options.as_ref(),
        );
    }

    fn container(&mut self, spec: &PodSpec, container: &Container) {
        self.need(container.image.as_deref() == Some(Image::HOST), Feature::HostImage, "image \"host\"");
        self.need(container.startup_probe.is_some(), Feature::Lifecycle, "startupProbe");
        self.need(container.liveness_probe.is_some(), Feature::Lifecycle, "livenessProbe");
        self.need(container.readiness_probe.is_some(), Feature::Lifecycle, "readinessProbe");
        self.need(container.lifecycle.is_some(), Feature::Lifecycle, "lifecycle");
        let signal = container.lifecycle.as_ref().and_then(|lifecycle| lifecycle.stop_signal.as_ref());
        self.need(signal.is_some(), Feature::StopSignal, "lifecycle.stopSignal");
        self.need(any(&container.restart_policy_rules), Feature::RestartRules, "restartPolicyRules");
        for rule in container.restart_policy_rules.iter().flatten().filter(|rule| rule.action != "Restart") {
            self.need(true, Feature::RestartAllContainers, &format!("restartPolicyRules[{}]", rule.action));
        }
        let mut sources = container.env.iter().flatten().flat_map(|variable| &variable.value_from);
        self.need(sources.any(|from| from.file_key_ref.is_some()), Feature::VariableFiles, "env.valueFrom.fileKeyRef");
        let mapped = container.ports.iter().flatten().any(|port| port.host_port.is_some_and(|port| port != 0));
        self.need(mapped && spec.host_network != Some(true), Feature::HostPort, "ports.hostPort");
        self.need(any(&container.volume_devices), Feature::OtherVolumes, "volumeDevices");
        let mut mounts = container.volume_mounts.iter().flatten();
        let propagates = mounts.any(|mount| match mount.mount_propagation.as_deref() {
            None | Some("None") => false,
            // Without `Bidirectional`, nothing is ever mounted into a volume that the pod has to itself.
            Some("HostToContainer") => {
                spec.volumes.iter().flatten().any(|one| one.name == mount.name && is_shared(one))
            }
            Some(_) => true,
        });
        self.need(propagates, Feature::OtherVolumes, "volumeMounts.mountPropagation");
        if let Some(context) = &container.security_context {
            self.security(context);
        }
    }

    fn volume(&mut self, volume: &Volume) {
        // By key, so that a kind that is new to Kubernetes is refused too.
        let Ok(serde_json::Value::Object(fields)) = serde_json::to_value(volume) else { return };
        for kind in fields.keys() {
            match kind.as_str() {
                "name" | "configMap" | "secret" | "downwardAPI" | "projected" | "emptyDir" => {}
                "hostPath" => self.need(true, Feature::HostPath, kind),
                "image" => self.need(true, Feature::ImageVolumes, kind),
                "persistentVolumeClaim" | "ephemeral" => self.need(true, Feature::Claims, kind),
                _ => self.need(true, Feature::OtherVolumes, kind),
            }
        }
        let medium = volume.empty_dir.as_ref().and_then(|folder| folder.medium.as_deref());
        self.need(!matches!(medium, None | Some("" | "Memory")), Feature::OtherVolumes, "emptyDir.medium");
        for source in volume.projected.iter().flat_map(|projected| projected.sources.iter().flatten()) {
            self.need(source.cluster_trust_bundle.is_some(), Feature::OtherVolumes, "projected.clusterTrustBundle");
            self.need(source.pod_certificate.is_some(), Feature::OtherVolumes, "projected.podCertificate");
        }
    }
}

fn is_shared(volume: &Volume) -> bool {
    volume.host_path.is_some() || volume.persistent_volume_claim.is_some() || volume.ephemeral.is_some()
}

fn any<T>(list: &Option<Vec<T>>) -> bool {
    list.as_ref().is_some_and(|list| !list.is_empty())
}

fn add_containers(spec: &PodSpec, wanted: impl Fn(&str) -> bool, needs: &mut Vec<Need>) {
    let init = spec.init_containers.iter().flatten().map(|container| ("initContainers", container));
    for (list, container) in init.chain(spec.containers.iter().map(|container| ("containers", container))) {
        if wanted(&container.name) {
            let mut fields = Fields { path: &format!("spec.{list}[{}]", container.name), needs };
            let is_sidecar = list == "initContainers" && resources::is_sidecar(container);
            fields.need(container.restart_policy.is_some() && !is_sidecar, Feature::RestartRules, "restartPolicy");
            fields.container(spec, container);
        }
    }
}

pub(super) fn of_pod(spec: &PodSpec) -> Vec<Need> {
    let mut needs = Vec::new();
    let mut fields = Fields { path: "spec", needs: &mut needs };
    fields.need(any(&spec.init_containers), Feature::Lifecycle, "initContainers");
    fields.need(spec.host_pid == Some(true), Feature::HostPid, "hostPID");
    fields.need(spec.host_ipc == Some(true), Feature::HostIpc, "hostIPC");
    fields.need(spec.host_network == Some(true), Feature::HostNetwork, "hostNetwork");
    fields.need(spec.host_users == Some(false), Feature::UserNamespace, "hostUsers");
    fields.need(spec.share_process_namespace == Some(true), Feature::SharedProcesses, "shareProcessNamespace");
    fields.need(any(&spec.resource_claims), Feature::ResourceClaims, "resourceClaims");
    fields.need(spec.runtime_class_name.is_some(), Feature::RuntimeClass, "runtimeClassName");
    if let Some(context) = &spec.security_context {
        fields.need(any(&context.sysctls), Feature::Sysctls, "securityContext.sysctls");
        fields.profiles(
            context.seccomp_profile.as_ref(),
            context.app_armor_profile.as_ref(),
            context.se_linux_options.as_ref(),
        );
    }
    for volume in spec.volumes.iter().flatten() {
        Fields { path: &format!("spec.volumes[{}]", volume.name), needs: &mut needs }.volume(volume);
    }
    add_containers(spec, |_| true, &mut needs);
    needs
}

pub(super) fn of_named_container(spec: &PodSpec, name: &str) -> Vec<Need> {
    let mut needs = Vec::new();
    add_containers(spec, |candidate| candidate == name, &mut needs);
    for ephemeral in spec.ephemeral_containers.iter().flatten().filter(|container| container.name == name) {
        let mut fields = Fields { path: &format!("spec.ephemeralContainers[{name}]"), needs: &mut needs };
        fields.need(true, Feature::Lifecycle, "name");
        fields.need(ephemeral.target_container_name.is_some(), Feature::SharedProcesses, "targetContainerName");
        let container = Container {
            env: ephemeral.env.clone(),
            image: ephemeral.image.clone(),
            security_context: ephemeral.security_context.clone(),
            volume_devices: ephemeral.volume_devices.clone(),
            volume_mounts: ephemeral.volume_mounts.clone(),
            ..Container::default()
        };
        fields.container(spec, &container);
    }
    needs
}

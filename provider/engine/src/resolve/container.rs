//! Everything that one attempt of a container starts with.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::{Component, Path, PathBuf};

use outrigger_contract::k8s::{Container, Pod, VolumeMount};
use outrigger_contract::{AttemptId, ContainerSpec, Error, Image, Inputs, Mount, Result, Sandbox};

use super::env::{self, Variables};
use super::expand::{SizeBudget, expand};
use super::{find_container, hosts, name, namespace, on_host_network, resources, spec, text, volumes};

/// Resolves an attempt, except for `target` and `resolv_conf`, which the caller sets. An error with no reason of its own
/// is a `CreateContainerConfigError`.
///
/// With no `pod_ips` the pod has the node's. With no `inputs` nothing will run, so nothing is resolved and nothing fails.
pub(crate) async fn container(
    pod: &Pod,
    attempt: AttemptId,
    image: Image,
    pod_ips: &[IpAddr],
    traceparent: Option<&str>,
    inputs: Option<&dyn Inputs>,
    sandbox: Option<&dyn Sandbox>,
) -> Result<ContainerSpec> {
    let found = find_container(pod, &attempt.container).map(Box::new);
    let Some(inputs) = inputs else { return Ok(ContainerSpec::new(attempt, found.unwrap_or_default(), image)) };
    let found = found.ok_or_else(|| Error::retry(format!("container {} not found", attempt.container)))?;
    let mut resolved = ContainerSpec::new(attempt, found, image);
    inherit_security(pod, &mut resolved.container);
    resources::inherit_limits(pod, &mut resolved.container);

    let (container, image, node) = (&*resolved.container, &resolved.image, inputs.node());
    let pod_ips = if pod_ips.is_empty() { &node.ips } else { pod_ips };
    let mut budget = SizeBudget::new();
    let variables = env::variables(pod, container, pod_ips, inputs, sandbox, &mut budget).await?;
    for mount in container.volume_mounts.iter().flatten() {
        resolved.mounts.push(resolve_mount(pod, container, mount, &variables, &mut budget)?);
    }
    resolved.mounts.sort_by_key(|mount| mount.path.components().count());
    check_non_root(pod, container, image)?;
    resolved.argv = argv(container, image, &variables, &mut budget)?;

    // On a kubelet's node the runtime adds these, so `$(VAR)` does not see them.
    let mut all = Variables::from([("HOSTNAME".into(), hosts::hostname(pod, &node, !on_host_network(pod))?)]);
    all.extend(image.env.iter().cloned());
    all.extend(traceparent.map(|parent| ("TRACEPARENT".into(), parent.into())));
    all.extend(variables);
    resolved.env = all.into_iter().collect();

    if let Some(folder) = [text(&container.working_dir), &image.working_dir].into_iter().find(|dir| !dir.is_empty()) {
        resolved.working_dir = folder.into();
    }
    resolved.hosts = hosts::hosts_file(pod, &node, pod_ips);
    Ok(resolved)
}

fn inherit_security(pod: &Pod, container: &mut Container) {
    fn inherit<T: Clone>(own: &mut Option<T>, pods: &Option<T>) {
        if own.is_none() {
            own.clone_from(pods);
        }
    }
    let Some(pods) = &spec(pod).security_context else { return };
    let own = container.security_context.get_or_insert_default();
    inherit(&mut own.run_as_user, &pods.run_as_user);
    inherit(&mut own.run_as_group, &pods.run_as_group);
    inherit(&mut own.run_as_non_root, &pods.run_as_non_root);
    inherit(&mut own.seccomp_profile, &pods.seccomp_profile);
    inherit(&mut own.app_armor_profile, &pods.app_armor_profile);
    inherit(&mut own.se_linux_options, &pods.se_linux_options);
}

fn check_non_root(pod: &Pod, container: &Container, image: &Image) -> Result<()> {
    let Some(context) = container.security_context.as_ref().filter(|own| own.run_as_non_root == Some(true)) else {
        return Ok(());
    };
    let user = image.user.split(':').next().filter(|user| !user.is_empty()).unwrap_or("0");
    // Wider ids are not taken as numbers: cut to the kernel's 32 bits, one could be root's.
    let problem = match (context.run_as_user, user.parse::<u32>()) {
        (Some(0), _) => "container's runAsUser breaks non-root policy".into(),
        (None, Ok(0)) => "container has runAsNonRoot and image will run as root".into(),
        (None, Err(_)) => {
            format!(
                "container has runAsNonRoot and image has non-numeric user ({user}), cannot verify user is non-root"
            )
        }
        _ => return Ok(()),
    };
    let (name, namespace, uid) = (name(pod), namespace(pod), text(&pod.metadata.uid));
    Err(Error::retry(format!("{problem} (pod: \"{name}_{namespace}({uid})\", container: {})", container.name)))
}

fn argv(container: &Container, image: &Image, variables: &Variables, budget: &mut SizeBudget) -> Result<Vec<String>> {
    let mut expanded = |words: &Option<Vec<String>>| -> Result<Vec<String>> {
        let lookup = |name: &str| variables.get(name).map(String::as_str);
        words.iter().flatten().map(|word| expand(word, budget, lookup)).collect()
    };
    let (mut argv, mut args) = (expanded(&container.command)?, expanded(&container.args)?);
    if argv.is_empty() {
        // `[""]` is how an image clears the entry point of its base.
        if image.entrypoint != [""] {
            argv.clone_from(&image.entrypoint);
        }
        if args.is_empty() {
            args.clone_from(&image.cmd);
        }
    }
    argv.append(&mut args);
    if argv.is_empty() {
        let message = "no command specified: the image has none, so set the container's command";
        return Err(Error::retry(message).with_reason("CreateContainerError"));
    }
    Ok(argv)
}

fn resolve_mount(
    pod: &Pod,
    container: &Container,
    mount: &VolumeMount,
    variables: &Variables,
    budget: &mut SizeBudget,
) -> Result<Mount> {
    let volume = spec(pod).volumes.iter().flatten().find(|volume| volume.name == mount.name).ok_or_else(|| {
        Error::retry(format!("cannot find volume {:?} to mount into container {:?}", mount.name, container.name))
    })?;
    let mut resolved = Mount::default();
    resolved.volume.clone_from(&mount.name);
    resolved.sub_path = sub_path(container, mount, variables, budget)?;
    resolved.read_only = mount.read_only == Some(true) || volumes::is_read_only(volume);
    resolved.path = PathBuf::from("/");
    for part in Path::new(&mount.mount_path).components() {
        match part {
            Component::Normal(name) => resolved.path.push(name),
            Component::ParentDir => drop(resolved.path.pop()),
            _ => {}
        }
    }
    Ok(resolved)
}

fn sub_path(
    container: &Container,
    mount: &VolumeMount,
    variables: &Variables,
    budget: &mut SizeBudget,
) -> Result<PathBuf> {
    let mut missing = BTreeSet::new();
    let (written, path) = match text(&mount.sub_path_expr) {
        "" => (text(&mount.sub_path), text(&mount.sub_path).to_owned()),
        expression => {
            let lookup = |name: &str| {
                let value = variables.get(name).map(String::as_str).filter(|value| !value.is_empty());
                missing.extend(value.is_none().then(|| name.to_owned()));
                value
            };
            (expression, expand(expression, budget, lookup)?)
        }
    };
    // The messages become events, so they show the path as it was written wherever a Secret may be part of it.
    let shown = if env::uses_secrets(container) { written } else { &path };
    let path = Path::new(&path);
    if !missing.is_empty() {
        Err(Error::retry(format!("missing value for {}", Vec::from_iter(missing).join(", "))))
    } else if path.is_absolute() {
        Err(Error::retry(format!("error SubPath `{shown}` must not be an absolute path")))
    } else if path.components().any(|part| part == Component::ParentDir) {
        Err(Error::retry(format!("unable to provision SubPath `{shown}`: must not contain '..'")))
    } else {
        Ok(path.components().filter(|part| *part != Component::CurDir).collect())
    }
}

//! Reads the files of the Container Device Interface, which say what a container needs for a GPU or another device.

#![expect(clippy::disallowed_methods, reason = "called through `blocking`, or once as the node starts")]

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use serde::Deserialize;

use crate::node::container_config::absolute;
use crate::protocol::{Bind, ContainerConfig, Hook};

const MAX_FILE_BYTES: u64 = 4 << 20;
/// All of them run once the container's mounts are made.
const HOOK_NAMES: [&str; 3] = ["prestart", "createRuntime", "createContainer"];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    kind: String,
    devices: Vec<NamedEdits>,
    #[serde(default)]
    container_edits: Edits,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NamedEdits {
    name: String,
    #[serde(default)]
    container_edits: Edits,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Edits {
    env: Option<Vec<String>>,
    device_nodes: Option<Vec<DeviceNode>>,
    mounts: Option<Vec<Mount>>,
    hooks: Option<Vec<NamedHook>>,
    additional_gids: Option<Vec<u32>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct DeviceNode {
    path: PathBuf,
    host_path: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Mount {
    host_path: PathBuf,
    container_path: PathBuf,
    options: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NamedHook {
    hook_name: String,
    path: PathBuf,
    args: Option<Vec<String>>,
    env: Option<Vec<String>>,
}

impl Edits {
    fn device_files(&self) -> impl Iterator<Item = (&Path, &Path)> {
        self.device_nodes.iter().flatten().map(|node| (node.host_path.as_deref().unwrap_or(&node.path), &*node.path))
    }

    /// What two devices share is added once. A volume of the pod at the same path stays.
    fn apply(&self, config: &mut ContainerConfig, rootless: bool) {
        for (name, value) in self.env.iter().flatten().filter_map(|variable| variable.split_once('=')) {
            config.program.env.retain(|(other, _)| other != name);
            config.program.env.push((name.into(), value.into()));
        }
        let bind = |source: &Path, target| Bind { source: source.into(), target: absolute(target), ..Bind::default() };
        let devices = self.device_files().map(|(source, target)| Bind { device: true, ..bind(source, target) });
        let mounts = self.mounts.iter().flatten().map(|mount| Bind {
            read_only: mount.options.iter().flatten().any(|option| option == "ro"),
            ..bind(&mount.host_path, &mount.container_path)
        });
        for bind in devices.chain(mounts) {
            if config.binds.iter().all(|other| other.target != bind.target) {
                config.binds.push(bind);
            }
        }
        for NamedHook { path, args, env, .. } in self.hooks.iter().flatten() {
            let hook = Hook {
                path: path.clone(),
                args: args.clone().unwrap_or_default(),
                env: env.clone().unwrap_or_default(),
            };
            if !config.hooks.contains(&hook) {
                config.hooks.push(hook);
            }
        }
        // They are the machine's groups, which a user namespace lacks.
        config.user.groups.extend(self.additional_gids.iter().flatten().filter(|gid| !rootless && **gid != 0));
    }
}

/// One unit of a resource.
pub(crate) struct Device {
    /// Its device files on the machine, or else its name. A file lists one device under several names.
    pub(crate) id: String,
    name: String,
    own: Edits,
    /// What any device of its file needs.
    common: Arc<Edits>,
}

impl Device {
    fn files(&self) -> BTreeSet<&Path> {
        self.own.device_files().map(|(source, _)| source).collect()
    }

    /// Whether `id` is this device's, or was before its file was written with more or fewer device files.
    pub(crate) fn is(&self, id: &str, is_same_resource: bool) -> bool {
        let [own, other] = [&*self.id, id].map(|id| id.split(' ').collect::<BTreeSet<_>>());
        (is_same_resource || id.starts_with('/')) && (own.is_subset(&other) || other.is_subset(&own))
    }

    fn missing_file(&self) -> Option<&Path> {
        self.common.device_files().chain(self.own.device_files()).map(|(source, _)| source).find(|path| !path.exists())
    }

    pub(crate) fn is_present(&self) -> bool {
        self.missing_file().is_none()
    }

    pub(crate) fn apply(&self, config: &mut ContainerConfig, rootless: bool) {
        self.common.apply(config, rootless);
        self.own.apply(config, rootless);
    }
}

/// The CDI files in some folders, each with what changes when it does.
pub(crate) type Files = Vec<(PathBuf, Option<(u64, SystemTime)>)>;

pub(crate) fn files(folders: &[PathBuf]) -> Files {
    let mut all = Files::new();
    for folder in folders {
        let paths = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let is_spec = |path: &PathBuf| path.extension().is_some_and(|end| end == "json" || end == "yaml");
        for path in paths.filter(is_spec).collect::<BTreeSet<_>>() {
            let version = path.metadata().and_then(|meta| Ok((meta.len(), meta.modified()?))).ok();
            all.push((path, version));
        }
    }
    all
}

/// The machine's devices.
#[derive(Default)]
pub(crate) struct Catalog {
    /// By the name of the resource, which is a file's `kind`.
    pub(crate) resources: BTreeMap<String, Vec<Device>>,
    /// Each names a file that was left out, and says why.
    pub(crate) problems: Vec<String>,
}

impl Catalog {
    pub(crate) fn read(files: &Files) -> Self {
        let mut catalog = Self::default();
        for (path, _) in files {
            match read_spec(path) {
                Ok(spec) => catalog.add(spec),
                Err(error) => catalog.problems.push(format!("the CDI file {} is left out: {error}", path.display())),
            }
        }
        catalog.resources.values_mut().for_each(keep_distinct);
        catalog
    }

    fn add(&mut self, spec: Spec) {
        let (devices, common) = (self.resources.entry(spec.kind).or_default(), Arc::new(spec.container_edits));
        for NamedEdits { name, container_edits: own } in spec.devices {
            let mut device = Device { id: name.clone(), name, own, common: common.clone() };
            let files: Vec<_> = device.files().iter().map(|path| path.to_string_lossy()).collect();
            if !files.is_empty() {
                device.id = files.join(" ");
            }
            devices.retain(|earlier| earlier.name != device.name && earlier.id != device.id);
            devices.push(device);
        }
    }

    /// Each resource, and how many of its devices have their files.
    pub(crate) fn counts(&self) -> impl Iterator<Item = (String, usize)> {
        self.resources.iter().map(|(name, all)| (name.clone(), all.iter().filter(|it| it.is_present()).count()))
    }

    /// A sentence for each device that is not offered because a device file is missing.
    pub(crate) fn missing_files(&self) -> Vec<String> {
        let all = self.resources.iter().flat_map(|(kind, devices)| devices.iter().map(move |device| (kind, device)));
        let describe = |(kind, device): (_, &Device)| {
            let path = device.missing_file()?.display();
            Some(format!("{kind}={} is not offered: {path} is missing; load its driver", device.name))
        };
        all.filter_map(describe).collect()
    }
}

/// Drops the names that stand for several devices together, such as `all`.
fn keep_distinct(devices: &mut Vec<Device>) {
    let contains_other = |device: &Device| {
        let is_part = |other: &Device| !other.files().is_empty() && other.files().is_subset(&device.files());
        devices.iter().any(|other| other.id != device.id && (device.name == "all" || is_part(other)))
    };
    let mut dropped = devices.iter().map(contains_other).collect::<Vec<_>>().into_iter();
    devices.retain(|_| dropped.next() == Some(false));
}

fn read_spec(path: &Path) -> io::Result<Spec> {
    let mut text = Vec::new();
    if File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut text)? as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("it is larger than {} MiB", MAX_FILE_BYTES >> 20)));
    }
    let spec: Spec =
        serde_saphyr::from_slice(&text).map_err(|error| io::Error::other(error.without_snippet().to_string()))?;
    if !is_resource_name(&spec.kind) {
        return Err(io::Error::other(format!("its kind {:?} is not a name such as example.com/gpu", spec.kind)));
    }
    let edits = spec.devices.iter().map(|device| &device.container_edits).chain([&spec.container_edits]);
    if let Some(hook) = edits.flat_map(|it| it.hooks.iter().flatten()).find(|it| !HOOK_NAMES.contains(&&*it.hook_name))
    {
        return Err(io::Error::other(format!("{:?} hooks are not supported", hook.hook_name)));
    }
    Ok(spec)
}

/// Whether Kubernetes takes it for an extended resource.
fn is_resource_name(kind: &str) -> bool {
    let is_plain = |part: &str| {
        let is_inner = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        part.len() <= 63 && part.chars().all(is_inner) && part.trim_matches(['-', '_', '.']) == part && !part.is_empty()
    };
    let is_domain = |vendor: &str| {
        vendor.split('.').all(is_plain) && !vendor.contains(|c: char| c == '_' || c.is_ascii_uppercase())
    };
    kind.split_once('/')
        .is_some_and(|(vendor, class)| is_domain(vendor) && is_plain(class) && !vendor.ends_with("kubernetes.io"))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn catalog(files: &[&str]) -> Catalog {
        let top = tempfile::tempdir().unwrap();
        files
            .iter()
            .enumerate()
            .for_each(|(n, text)| std::fs::write(top.path().join(format!("{n}.yaml")), text).unwrap());
        Catalog::read(&super::files(&[top.path().into(), "/absent".into()]))
    }

    fn device(name: Value, files: &[&str]) -> Value {
        let nodes: Vec<_> = files.iter().map(|path| json!({"path": path})).collect();
        json!({"name": name, "containerEdits": {"deviceNodes": nodes}})
    }

    fn ids(devices: &[Value]) -> Vec<String> {
        let catalog = catalog(&[&json!({"kind": "example.com/gpu", "devices": devices}).to_string()]);
        catalog.resources["example.com/gpu"].iter().map(|device| device.id.clone()).collect()
    }

    #[test]
    fn a_device_counts_once_under_all_its_names() {
        let named = |name: &str, files| device(name.into(), files);
        let nvidia =
            [named("0", &["/a"]), device(1.into(), &["/b"]), named("GPU-a", &["/a"]), named("all", &["/a", "/b"])];
        assert_eq!(ids(&nvidia), ["/b", "/a"]);
        let amd = [named("0", &["/a", "/kfd"]), named("1", &["/b", "/kfd"]), named("both", &["/a", "/b", "/kfd"])];
        assert_eq!(ids(&amd), ["/a /kfd", "/b /kfd"]);
        assert_eq!(ids(&[named("0", &["/a"]), named("all", &["/a"])]), ["/a"]);
        assert_eq!(ids(&[named("x", &[]), named("y", &[]), named("all", &[])]), ["x", "y"]);
    }

    #[test]
    fn a_bad_file_is_named_and_costs_no_other() {
        let good = "\u{feff}kind: example.com/gpu\r\ndevices:\r\n- {name: 0, containerEdits: {deviceNodes: [{path: /dev/null}]}}\r\n\
            - {name: 1, containerEdits: {deviceNodes: [{path: /dev/absent}]}}\r\n";
        let late = "{kind: a.b/c, devices: [], containerEdits: {hooks: [{hookName: poststop, path: /x}]}}";
        let catalog = catalog(&[good, "kind: [", "{kind: cpu, devices: []}", late]);
        assert_eq!(Vec::from_iter(catalog.counts()), [("example.com/gpu".into(), 1)]);
        assert!(catalog.missing_files()[0].contains("/dev/absent"));
        assert_eq!(catalog.problems.len(), 3);
        for (problem, words) in catalog.problems.iter().zip(["1.yaml", "\"cpu\"", "poststop"]) {
            assert!(problem.contains(words), "{problem}");
        }
    }
}

//! GPUs, from CDI files in the forms that NVIDIA's and AMD's tools write, over stand-in device files.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    let tests = [test!(as_root_a_gpu_has_one_pod), test!(without_root_a_gpu_has_one_pod)];
    tests.map(|test| test.needs_root("only root can make device files")).into()
}

const NVIDIA: &str = r#"---
cdiVersion: 0.5.0
containerEdits:
  deviceNodes:
  - {path: /dev/nvidiactl, hostPath: TOP/dev/nvidiactl}
  env:
  - NVIDIA_VISIBLE_DEVICES=void
  hooks:
  - args: [nvidia-cdi-hook, create-symlinks, --link, "libcuda.so.550.54.15::/usr/lib/libcuda.so.1"]
    hookName: createContainer
    path: TOP/nvidia-cdi-hook
  mounts:
  - containerPath: /usr/lib/libcuda.so.550.54.15
    hostPath: TOP/libcuda
    options: [ro, nosuid, nodev, bind]
devices:
- {name: "0", containerEdits: {deviceNodes: [&a {path: /dev/nvidia0, hostPath: TOP/dev/nvidia0}]}}
- {name: "1", containerEdits: {deviceNodes: [&b {path: /dev/nvidia1, hostPath: TOP/dev/nvidia1}]}}
- {name: GPU-4cf8db2d-06c0-7d70-1a51-e59b25b2c16c, containerEdits: {deviceNodes: [*a]}}
- {name: all, containerEdits: {deviceNodes: [*a, *b]}}
kind: nvidia.com/gpu
"#;
const AMD: &str = r#"{"cdiVersion": "0.6.0", "kind": "amd.com/gpu", "devices": [{"name": "0", "containerEdits": {"deviceNodes": [
    {"path": "/dev/dri/renderD128", "hostPath": "TOP/dev/renderD128", "type": "c", "major": 1, "minor": 5, "permissions": "rwm"},
    {"path": "/dev/kfd", "hostPath": "TOP/dev/kfd", "type": "c", "major": 1, "minor": 5, "permissions": "rwm"}]}}]}"#;
/// As NVIDIA's does, it finds the container's root through the state on its standard input.
const HOOK: &str = r#"#!/usr/bin/python3
import json, os, sys
bundle = json.load(sys.stdin)["bundle"]
root = os.path.join(bundle, json.load(open(f"{bundle}/config.json"))["root"]["path"])
target, link = sys.argv[3].split("::")
os.symlink(target, root + link)
"#;
const SEEN: &str = "for f in /dev/nvidia* /dev/kfd /dev/dri/*; do head -c1 $f >/dev/null 2>&1 && echo $f; done
    cat /usr/lib/libcuda.so.1 2>/dev/null; env | sed -n s/^NVIDIA_VISIBLE_DEVICES=//p";

async fn as_root_a_gpu_has_one_pod() -> Result<()> {
    a_gpu_has_one_pod(shared().await?.node(Backend::Local)).await
}

async fn without_root_a_gpu_has_one_pod() -> Result<()> {
    a_gpu_has_one_pod(Account::new().await?.node(shared().await?, "gpus").await?).await
}

async fn install_drivers(top: &Path) -> Result<()> {
    let name = top.display().to_string();
    for (file, text) in [("nvidia.yaml", NVIDIA), ("amd.json", AMD), ("nvidia-cdi-hook", HOOK), ("libcuda", "cuda\n")] {
        fs::write(top.join(file), text.replace("TOP", &name))?;
        fs::set_permissions(top.join(file), Permissions::from_mode(0o755))?;
    }
    // They are /dev/zero under other names.
    let script = r#"cd "$0"; mkdir dev; mount -t tmpfs dev dev
        for name in nvidiactl nvidia0 nvidia1 kfd renderD128; do mknod -m 666 dev/$name c 1 5; done"#;
    output("sh", &["-ec", script, &name]).await.map(drop)
}

async fn a_gpu_has_one_pod(node: NodeBuilder<'_>) -> Result<()> {
    let top = scratch("cdi");
    install_drivers(&top).await?;
    let node = node.setting("cdiSpecDirs", json!([top])).start().await?;
    node.case(async |c| {
        let capacity = c.get(&c.node_path()).await?["status"]["allocatable"].take();
        assert_eq!([&capacity["nvidia.com/gpu"], &capacity["amd.com/gpu"]], ["2", "1"]);
        let asking = |resource: &str| c.sh(IDLE).with(json!({"resources": {"limits": {resource: 1}}}));
        let spec = || c.spec([asking("nvidia.com/gpu"), c.sh(IDLE).named("plain")]).restarting("Always");
        let seen = async |pod: &str| until("a command", async || c.exec_in(pod, "main", SEEN).await, |_| true).await;
        let both = ["0", "1"].map(|number| format!("/dev/nvidia{number}\n/dev/nvidiactl\ncuda\nvoid\n"));

        c.start_ready("first", spec()).await?;
        let first = seen("first").await?;
        assert!(both.contains(&first), "{first}");
        assert_eq!(c.exec_in("first", "plain", SEEN).await?, "");
        c.start_ready("amd", c.spec([asking("amd.com/gpu")])).await?;
        assert_eq!(seen("amd").await?, "/dev/kfd\n/dev/dri/renderD128\n");

        node.program.kill().await;
        node.program.start().await?;
        c.start_ready("second", spec()).await?;
        let second = seen("second").await?;
        assert!(both.contains(&second) && second != first, "{second}");
        // The command may end with its container.
        let _ = c.exec_in("first", "main", "kill 1").await;
        c.wait("first", |pod| pod.restarts("main") == 1 && pod.is_running("main")).await?;
        assert_eq!(seen("first").await?, first);

        c.start("forced", spec().with(json!({"nodeName": node.name}))).await?;
        assert_eq!(c.ended("forced").await?["status"]["reason"], Value::from("OutOfnvidia.com/gpu"));
        c.start("third", spec()).await?;
        c.delete("pods/first").await?;
        c.ready("third").await?;
        assert_eq!(seen("third").await?, first);
        Ok(())
    })
    .await
}

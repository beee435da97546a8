//! What the kubelet that the parity cases were recorded on cannot show: user namespaces, and the node's own profiles.

use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use serde_json::{Value, json};

use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    vec![
        test!(a_pod_without_the_hosts_users_has_ids_of_its_own).needs_root("it maps ranges of the machine's ids"),
        test!(seccomp_profiles_and_runtime_handlers_come_from_the_settings),
    ]
}

async fn a_pod_without_the_hosts_users_has_ids_of_its_own() -> Result<()> {
    let (node, folder) = (local().await?, scratch("host-path"));
    node.case(async |c| {
        c.create("secrets", "s", json!({"stringData": {"key": "secret"}})).await?;
        let sources = [
            ("disk", json!({"emptyDir": {}})),
            ("memory", json!({"emptyDir": {"medium": "Memory"}})),
            ("secret", json!({"secret": {"secretName": "s", "defaultMode": 0o400}})),
            ("host", json!({"hostPath": {"path": folder}})),
        ];
        let mounts = sources.each_ref().map(|(name, _)| json!({"name": name, "mountPath": format!("/mnt/{name}")}));
        let volumes = sources.map(|(name, source)| source.named(name));
        let main = c.sh(&format!("echo page > index.html; httpd -p 80 && echo up > /dev/stdout; {IDLE}"));
        let main = main.with(json!({"workingDir": "/new", "volumeMounts": mounts}));
        let user = json!({"securityContext": {"runAsUser": 1234}, "volumeMounts": mounts});
        let other = c.sh(&format!("touch /mnt/host/by-user; echo up > /dev/stdout; {IDLE}")).named("other").with(user);
        let ping = json!({"name": "net.ipv4.ping_group_range", "value": "0 2147483647"});
        let sysctls = json!({"sysctls": [{"name": "kernel.shm_rmid_forced", "value": "1"}, ping]});
        let own_users = json!({"hostUsers": false, "volumes": volumes, "securityContext": sysctls});
        fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o777))?;
        let sharing = c.spec([c.sh(IDLE)]).with(json!({"hostUsers": false, "shareProcessNamespace": true}));
        tokio::try_join!(c.start_ready("p", c.spec([main, other]).with(own_users)), c.start_ready("q", sharing))?;
        tokio::try_join!(c.logged("p", "main", "up"), c.logged("p", "other", "up"))?;

        let map = "xargs < /proc/self/uid_map";
        let (first, second) = (c.exec("p", map).await?, c.exec("q", map).await?);
        assert!(first.ends_with(" 65536\n") && !first.starts_with("0 0 ") && first != second, "{first} {second}");
        assert_eq!(c.exec_in("p", "other", map).await?, first);

        let script = "set -e; id -u; wget -qO- localhost; cat /mnt/secret/key /proc/sys/kernel/shm_rmid_forced
            for at in /bin /dev /dev/shm /mnt/disk /mnt/memory /mnt/host; do touch $at/by-root; done
            echo >> /etc/passwd; echo >> /etc/hosts; chown 7:8 /bin/by-root
            stat -c %u:%g / /new /bin/busybox /etc/passwd /etc/hosts /dev/null /mnt/disk/by-root /bin/by-root | xargs";
        assert_eq!(c.exec("p", script).await?, "0\npage\nsecret1\n0:0 0:0 0:0 0:0 0:0 0:0 0:0 7:8\n");
        let owners = ["by-root", "by-user"].map(|name| folder.join(name).metadata().map(|file| file.uid()).ok());
        assert_eq!(owners, [Some(0), Some(1234)], "a volume's files keep their owners on disk");
        let as_user = c.kubectl(&["exec", "p", "-c", "other", "--", "sh", "-c", "echo out > /dev/stdout"]).await?;
        assert_eq!(as_user.success()?, "out\n");
        assert_eq!(c.exec("p", "xargs < /proc/sys/net/ipv4/ping_group_range").await?, "0 65535\n");
        let debug =
            c.sh("pidof httpd > /dev/null && id -u").named("debug").with(json!({"targetContainerName": "main"}));
        c.patch("pods/p/ephemeralcontainers", json!({"spec": {"ephemeralContainers": [debug]}})).await?;
        assert_eq!(c.wait("p", |pod| pod.is_terminated("debug")).await?.end("debug")["exitCode"], 0);
        let terminal = c.sh("stat -c %u:%g $(tty)").with(json!({"tty": true, "securityContext": {"runAsUser": 9}}));
        assert_eq!(c.output("t", c.spec([terminal]).with(json!({"hostUsers": false}))).await?, ["9:5"]);
        Ok(())
    })
    .await
}

fn with_profile(name: &str, allows_escalation: bool) -> Value {
    let profile = json!({"type": "Localhost", "localhostProfile": name});
    json!({"securityContext": {"seccompProfile": profile, "allowPrivilegeEscalation": allows_escalation}})
}

async fn seccomp_profiles_and_runtime_handlers_come_from_the_settings() -> Result<()> {
    let folder = scratch("seccomp");
    let forbidding = |names: &str| {
        let entry = json!({"names": Vec::from_iter(names.split(' ')), "action": "SCMP_ACT_ERRNO"});
        json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [entry]}).to_string()
    };
    fs::write(folder.join("no-mkdir.json"), forbidding("mkdir mkdirat madvise"))?;
    // All but `mkdir` are calls that the node makes as it starts a container.
    fs::write(folder.join("strict.json"), forbidding("mkdir mkdirat capset setsid setresuid setgroups statx"))?;
    let node = shared().await?.node(Backend::Local).setting("seccompProfileDir", json!(folder));
    let node = node.setting("runtimeHandlers", json!({"nvidia": "local"})).start().await?;
    node.case(async |c| {
        let script =
            "mkdir /tmp/a 2>&1 | grep -o 'not permitted'; awk '/^(CapPrm|NoNewPrivs)/ {print $2}' /proc/self/status";
        for (name, profile, allows_escalation) in [("a", "no-mkdir.json", true), ("b", "strict.json", false)] {
            let main = c.sh(&format!("{script}; echo done; {IDLE}")).with(with_profile(profile, allows_escalation));
            c.start_ready(name, c.spec([main])).await?;
            let expected = format!("not permitted\n00000000a80425fb\n{}\n", u8::from(!allows_escalation));
            assert_eq!(c.logged(name, "main", "done").await?, format!("{expected}done\n"));
            assert_eq!(c.exec(name, script).await?, expected);
        }

        let handler = json!({"metadata": {"name": c.namespace}, "handler": "nvidia"});
        c.post("/apis/node.k8s.io/v1/runtimeclasses", handler).await?;
        let main = c.sh(script).with(with_profile("strict.json", true));
        let printed = c.output("c", c.spec([main]).with(json!({"runtimeClassName": c.namespace}))).await?;
        assert_eq!(printed, ["not permitted", "00000000a80425fb", "0"]);
        Ok(())
    })
    .await
}

//! Users, privileges, limits, process trees and what a container sees of the machine.

use super::*;

cases!(root_is_refused_where_asked, a_named_user_is_not_known_to_be_no_root, read_only_root, capabilities,
    own_process_tree, shared_process_tree, host_path, seccomp, shared_memory, shared_memory_runs_nothing, devices, masked_and_read_only_paths,
    working_folder_is_created, a_process_starts_clean, an_empty_home_is_filled_in, namespaces_shared_in_a_pod,
    a_32_bit_program_under_seccomp, selinux_options_without_selinux, one_device_in_place_of_another;
    root: user_and_groups, container_s_user_overrides_the_pod_s, a_user_has_no_capabilities, memory_limit,
    a_child_s_death_for_memory_shows, limits_reach_the_cgroup, a_cpuset_is_shown, safe_sysctl);

fn secured(container: Value, context: Value) -> Value {
    container.with(json!({"securityContext": context}))
}

async fn user_and_groups(c: &Case) -> Result<Value> {
    let main = c.sh("id -u; id -g; id -G | tr ' ' '\\n' | sort -u | xargs; touch /v/f; stat -c %u:%g /v/f").mounting();
    let context = json!({"runAsUser": 1000, "runAsGroup": 2000, "fsGroup": 3000, "supplementalGroups": [4000]});
    Ok(json!(c.output("p", secured(c.spec([main]).scratch(), context)).await?))
}

async fn container_s_user_overrides_the_pod_s(c: &Case) -> Result<Value> {
    let script = "id -u; id -g; id -G; echo $HOME; echo reopened > /dev/stdout; echo -n bye > /dev/termination-log";
    let containers = [secured(c.sh(script), json!({"runAsUser": 1234})), c.sh(script).named("unknown")];
    let known = c.output("p", secured(c.spec(containers), json!({"runAsUser": 777}))).await?;
    Ok(json!([known, c.log("p", "unknown").await?, c.pod("p").await?.end("unknown")["message"]]))
}

async fn a_user_has_no_capabilities(c: &Case) -> Result<Value> {
    let context = json!({"runAsUser": 1000, "capabilities": {"add": ["NET_ADMIN"], "drop": ["CHOWN"]}});
    printed(c, secured(c.sh("grep ^Cap /proc/self/status"), context)).await
}

async fn root_is_refused_where_asked(c: &Case) -> Result<Value> {
    Ok(shape(&stuck(c, secured(c.sh("true"), json!({"runAsNonRoot": true})), "CreateContainerConfigError").await?))
}

async fn a_named_user_is_not_known_to_be_no_root(c: &Case) -> Result<Value> {
    let main = secured(c.sh("true"), json!({"runAsNonRoot": true})).with(json!({"image": c.image("configured:1")}));
    Ok(json!(waiting_message(&stuck(c, main, "CreateContainerConfigError").await?, "main")))
}

async fn read_only_root(c: &Case) -> Result<Value> {
    let main = c.sh("touch /tmp/f 2>/dev/null || echo read-only; touch /v/f && echo volume").mounting();
    Ok(json!(c.output("p", c.spec([secured(main, json!({"readOnlyRootFilesystem": true}))]).scratch()).await?))
}

async fn capabilities(c: &Case) -> Result<Value> {
    let main = c.sh("grep -E '^(CapEff|NoNewPrivs)' /proc/self/status");
    let strict =
        json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"], "add": ["NET_BIND_SERVICE"]}});
    Ok(json!([printed(c, main.clone()).await?, c.output("q", c.spec([secured(main, strict)])).await?]))
}

async fn seccomp(c: &Case) -> Result<Value> {
    let script = "grep -E '^(Seccomp|NoNewPrivs):' /proc/self/status; unshare -U true 2>/dev/null || echo refused";
    let main = secured(c.sh(&format!("{script}; {IDLE}")), json!({"seccompProfile": {"type": "RuntimeDefault"}}));
    c.start_ready("p", c.spec([main])).await?;
    Ok(json!({"container": c.logged("p", "main", "refused").await?, "exec": c.exec("p", script).await?}))
}

async fn memory_limit(c: &Case) -> Result<Value> {
    // containerd misses a kill that comes before it has begun to listen.
    let main = c.sh("sleep 2; exec dd if=/dev/zero of=/dev/null bs=200M count=1");
    final_shape(c, c.spec([main.with(json!({"resources": {"limits": {"memory": "32Mi"}}}))])).await
}

async fn a_child_s_death_for_memory_shows(c: &Case) -> Result<Value> {
    let main = c.sh("sleep 2; dd if=/dev/zero of=/dev/null bs=200M count=1; sleep 2");
    c.start("p", c.spec([main.with(json!({"resources": {"limits": {"memory": "32Mi"}}}))])).await?;
    // The exit code depends on the version of cgroups: the second kills the whole container.
    Ok(c.ended("p").await?.end("main")["reason"].clone())
}

async fn shared_memory_runs_nothing(c: &Case) -> Result<Value> {
    printed(c, c.sh("grep ' /dev/shm ' /proc/mounts | grep -oE 'no(suid|dev|exec)'")).await
}

async fn an_empty_home_is_filled_in(c: &Case) -> Result<Value> {
    printed(c, c.sh("echo $HOME").with(json!({"env": [{"name": "HOME", "value": ""}]}))).await
}

async fn limits_reach_the_cgroup(c: &Case) -> Result<Value> {
    // Language runtimes size their heaps and thread pools from these files, of cgroup v2 or else v1.
    let script = "cd /sys/fs/cgroup; cat memory.max 2>/dev/null || cat memory/memory.limit_in_bytes
        cat cpu.max 2>/dev/null || cat cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us | xargs";
    let resources = json!({"limits": {"cpu": "250m", "memory": "64Mi"}, "requests": {"cpu": "10m"}});
    printed(c, c.sh(script).with(json!({"resources": resources}))).await
}

async fn safe_sysctl(c: &Case) -> Result<Value> {
    let context = json!({"sysctls": [{"name": "net.ipv4.ip_unprivileged_port_start", "value": "81"}]});
    let spec = c.spec([c.sh("cat /proc/sys/net/ipv4/ip_unprivileged_port_start")]);
    Ok(json!(c.output("p", secured(spec, context)).await?))
}

async fn own_process_tree(c: &Case) -> Result<Value> {
    printed(c, c.sh("echo $$$$; ps -o comm | grep -c kube")).await
}

async fn shared_process_tree(c: &Case) -> Result<Value> {
    let spec = c.spec([c.sh(IDLE), c.sh("exec sleep 3599").named("other")]);
    c.start_ready("p", spec.with(json!({"shareProcessNamespace": true}))).await?;
    let count = async || c.exec("p", "ps -o args | grep -c '^sleep 3599'").await;
    Ok(json!(until("the other container's process", count, |_| true).await?))
}

async fn namespaces_shared_in_a_pod(c: &Case) -> Result<Value> {
    c.start_ready("p", c.spec([c.sh(IDLE), c.sh(IDLE).named("other")])).await?;
    let script = "for kind in ipc mnt net pid uts; do readlink /proc/self/ns/$kind; done";
    let (main, other) = (c.exec("p", script).await?, c.exec_in("p", "other", script).await?);
    Ok(main.lines().zip(other.lines()).map(|(main, other)| (&main[..3], main == other)).collect())
}

async fn shared_memory(c: &Case) -> Result<Value> {
    let main = c.sh("cat /dev/shm/f; stat -c %a /dev/shm; df -k /dev/shm | awk 'NR==2 {print $2}'");
    Ok(json!(c.output("p", c.spec([main]).after([c.sh("echo shared > /dev/shm/f").named("first")])).await?))
}

async fn devices(c: &Case) -> Result<Value> {
    printed(c, c.sh("ls /dev | grep -vx core | xargs; head -c 3 /dev/urandom | wc -c; echo gone > /dev/null")).await
}

async fn masked_and_read_only_paths(c: &Case) -> Result<Value> {
    let script = "cat /proc/keys /proc/timer_list 2>/dev/null | wc -c; ls /sys/firmware 2>/dev/null | wc -l
        for path in /proc /proc/sys /sys; do awk -v p=$path '$2 == p {o = substr($4, 1, 2)} END {print p, o}' /proc/mounts; done";
    printed(c, c.sh(script)).await
}

async fn working_folder_is_created(c: &Case) -> Result<Value> {
    printed(c, c.sh("pwd; stat -c '%a %u' . /").with(json!({"workingDir": "/not/in/the/image"}))).await
}

async fn a_process_starts_clean(c: &Case) -> Result<Value> {
    let script = "umask; grep -E '^Sig(Blk|Ign)' /proc/1/status; ls /proc/1/fd; cat; [ -t 1 ] || echo no terminal";
    printed(c, c.sh(script)).await
}

async fn host_path(c: &Case) -> Result<Value> {
    let reading = |path: &str, kind: &str| {
        let main = c
            .sh("[ -s /v ] && echo present")
            .with(json!({"volumeMounts": [{"name": "v", "mountPath": "/v", "readOnly": true}]}));
        c.spec([main]).volume(json!({"hostPath": {"path": path, "type": kind}}))
    };
    c.start("q", reading("/no/such/folder", "Directory")).await?;
    Ok(json!([c.output("p", reading("/etc/passwd", "File")).await?, event_kinds(c, "q", "FailedMount").await?]))
}

async fn a_32_bit_program_under_seccomp(c: &Case) -> Result<Value> {
    // An ELF header, one segment, and the call `exit(7)`.
    let words: [u32; 24] = [
        0x464c_457f,
        0x0001_0101,
        0,
        0,
        0x0003_0002,
        1,
        0x0001_0054,
        52,
        0,
        0,
        0x0020_0034,
        1,
        0,
        1,
        0,
        0x0001_0000,
        0,
        96,
        96,
        5,
        4096,
        0x0000_01b8,
        0x0007_bb00,
        0x80cd_0000,
    ];
    let bytes: String = words.iter().flat_map(|word| word.to_le_bytes()).map(|byte| format!("\\{byte:03o}")).collect();
    let main = c.sh(&format!("printf '{bytes}' >/tmp/old; chmod +x /tmp/old; /tmp/old; echo $?"));
    printed(c, secured(main, json!({"seccompProfile": {"type": "RuntimeDefault"}}))).await
}

async fn selinux_options_without_selinux(c: &Case) -> Result<Value> {
    final_shape(c, secured(c.spec([c.sh("true")]), json!({"seLinuxOptions": {"level": "s0:c0,c1"}}))).await
}

async fn one_device_in_place_of_another(c: &Case) -> Result<Value> {
    let mounts = ["/dev/random", "/noise"].map(|path| json!({"name": "v", "mountPath": path}));
    let main = c.sh("for f in /dev/random /noise; do stat -c %t:%T $f; head -c 8 $f | wc -c; done");
    let spec =
        c.spec([main.with(json!({"volumeMounts": mounts}))]).volume(json!({"hostPath": {"path": "/dev/urandom"}}));
    Ok(json!(c.output("p", spec).await?))
}

/// On version 1, Java ignores every limit unless there is one.
async fn a_cpuset_is_shown(c: &Case) -> Result<Value> {
    let script = "cd /sys/fs/cgroup; [ -e cgroup.controllers ] || grep -q . cpuset/cpuset.cpus; echo $?";
    printed(c, c.sh(script)).await
}

//! The release archive. The image is tested as the chart's pod.

use std::fs;

use anyhow::Result;

use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    vec![
        test!(the_archive_runs_the_hello_pod_outside_the_checkout),
        test!(cargo_install_finds_one_program),
        test!(the_program_runs_pods_on_the_c_library_of_rhel_8).needs_root("it mounts over the machine's C library"),
    ]
}

/// Packs the program under test with `make TARGET`, and returns the archive's path.
pub(crate) async fn make(target: &str, variables: &[&str]) -> Result<String> {
    let (binary, folder) = (format!("BINARY={}", *BINARY), format!("DIST={}", scratch(target).display()));
    let fixed = ["--no-print-directory", "-C", env!("CARGO_MANIFEST_DIR"), target, &binary, &folder];
    Ok(output("make", &[&fixed, variables].concat()).await?.trim().to_owned())
}

/// `cargo install --git` reads every manifest that is in no hidden folder, and wants one package with programs.
async fn cargo_install_finds_one_program() -> Result<()> {
    let top = env!("CARGO_MANIFEST_DIR");
    let skipped = ["-mindepth", "1", "(", "-name", ".*", "-o", "-name", "target", ")", "-prune", "-o"];
    let manifests = output("find", &[&[top], &skipped[..], &["-name", "Cargo.toml", "-print"]].concat()).await?;
    let mut with_programs = std::collections::BTreeSet::new();
    for manifest in manifests.lines() {
        let ask = ["metadata", "--no-deps", "--offline", "--format-version=1", "--manifest-path", manifest];
        let metadata: serde_json::Value = serde_json::from_str(&output(env!("CARGO"), &ask).await?)?;
        for package in metadata["packages"].as_array().unwrap() {
            if package["targets"].as_array().unwrap().iter().any(|target| target["kind"][0] == "bin") {
                with_programs.insert(package["name"].as_str().unwrap().to_owned());
            }
        }
    }
    assert_eq!(Vec::from_iter(with_programs), ["outrigger"]);
    Ok(())
}

/// `make` links the program for it. The node, the shim and the Slurm agent are one program.
async fn the_program_runs_pods_on_the_c_library_of_rhel_8() -> Result<()> {
    let script = r#"cp -aL "$0"/sysroot/lib64/*.so.? "$0/libgcc_s.so.1" "$1"
        busybox mount --bind /dev/null /etc/ld.so.cache; busybox mount --bind "$1" /lib64; shift; exec "$@""#;
    let [libc, folder] = [tools().join("libc"), scratch("lib64")].map(|path| path.display().to_string());
    let node = shared().await?.node(Backend::Local).program("unshare".as_ref()).setting("network", "none".into());
    let node = node.leading(&["--mount", "sh", "-ec", script, &libc, &folder, *BINARY]).start().await?;
    node.case(async |c| {
        let pod = c.start_ready("p", c.spec([c.sh(IDLE)])).await?;
        assert_eq!(c.exec("p", "echo runs").await?, "runs\n");
        let maps = fs::read_to_string(format!("/proc/{}/maps", node.shim(pod.uid())?.as_raw_pid()))?;
        assert!(maps.contains("lib64/libc.so.6") && !maps.contains("-linux-gnu/"), "{maps}");
        let library = fs::read(format!("{folder}/libc.so.6"))?;
        assert!(String::from_utf8_lossy(&library).contains("release version 2.28"));
        Ok(())
    })
    .await
}

async fn the_archive_runs_the_hello_pod_outside_the_checkout() -> Result<()> {
    let (archive, prefix) = (make("dist", &[]).await?, scratch("prefix"));
    let top = prefix.display().to_string();
    output("tar", &["-xf", &archive, "-C", &top, "--strip-components=1", "--no-same-owner"]).await?;
    for (file, text) in [
        ("share/outrigger/LICENSE", "Apache License"),
        ("share/bash-completion/completions/outrigger", "--nodename"),
        ("share/zsh/site-functions/_outrigger", "--nodename"),
        ("share/fish/vendor_completions.d/outrigger.fish", "-l nodename"),
        ("share/man/man1/outrigger.1", r"\-\-nodename"),
        ("share/man/man1/outrigger-failover.1", r"\-\-dry\-run"),
        ("lib/systemd/system/outrigger@.service", "\nKillMode=process\n"),
        ("share/systemd/user/outrigger@.service", "\nDelegate=yes\n"),
    ] {
        assert!(fs::read_to_string(prefix.join(file))?.contains(text), "{file}");
    }
    output(&format!("{top}/share/outrigger/tests/tools/install"), &["--help"]).await?;

    let _permit = cluster_permit().await?;
    let script = "kubectl apply -f examples/hello.yaml
        kubectl wait --for=jsonpath={.status.phase}=Succeeded pod/hello --timeout=5m
        kubectl logs hello";
    let (folder, program) = (format!("--chdir={top}/share/outrigger"), format!("{top}/bin/outrigger"));
    let temporary = format!("TMPDIR={}", scratch("tmp").display());
    let printed = output("env", &[&folder, &temporary, &program, "dev", "--", "sh", "-ec", script]).await?;
    assert!(printed.contains("Hello from pod hello on node outrigger."), "{printed}");
    Ok(())
}

//! Images: one download for the cluster, a shared file system that refuses what layers need, and Apptainer's own kinds.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use futures::future::try_join_all;
use rustix::fs::{CWD, FileType, Mode};

use super::registry_front::{Front, Refuse};
use super::*;
use crate::harness::hpc::tool;

const SWEEP: usize = 30;
/// Prints the facts of `rocky:1` that a copy would lose, and then changes the image's files.
const INSPECT: &str = "stat -c '%a %Y' /etc/shadow /opt/old /opt; [ /opt/old -ef /opt/link ] && cat /opt/link; \
    ls /data; echo more >> /opt/old; rm -r /data && mkdir /data && ls -A /data; awk '$2 == \"/\" {print $3}' /proc/mounts";
const FACTS: [&str; 6] = ["0 1000000", "644 1000000", "755 1000000", "text", "kept", "opaque"];

pub(super) fn tests() -> Vec<Test> {
    let on = |runtime| {
        let name = format!("slurm::images::a_purged_store_on_a_shared_file_system_is_mended_on_{runtime}");
        Test::new(name, async move || a_purged_store_is_mended(runtime).await)
    };
    vec![
        test!(a_sweep_downloads_each_blob_once_and_holds_no_allocation),
        test!(the_node_downloads_what_the_login_host_cannot_reach),
        test!(the_job_pulls_what_no_other_machine_reaches_as_the_setting_allows),
        test!(sif_files_and_unpacked_images_run),
        test!(two_nodes_share_a_store_and_mount_its_images_as_volumes),
        on("local"),
        on("apptainer"),
    ]
}

fn running(c: &Case, image: &str, script: &str) -> Value {
    c.spec([c.sh(script).with(json!({"image": image}))])
}

/// The reasons of a pod's events about images, each as often as it was given.
async fn image_events(c: &Case, pod: &str) -> Result<Vec<String>> {
    c.event(pod, "Started").await?;
    let reasons = c.events(pod).await?.into_iter().flat_map(|event| {
        vec![event["reason"].as_str().unwrap_or_default().to_owned(); event["count"].as_u64().unwrap_or(1) as usize]
    });
    let mut reasons: Vec<_> =
        reasons.filter(|it| it.contains("Pull") || it.contains("Unpack") || it.contains("Image")).collect();
    reasons.sort();
    Ok(reasons)
}

async fn a_sweep_downloads_each_blob_once_and_holds_no_allocation() -> Result<()> {
    let (site, front) = (Site::start().await?, Front::start(Refuse::Jobs, None).await?);
    let node = site.node().await?.start().await?;
    on(&site, &node, async |c| {
        let (image, names) = (front.image("layered:1"), Vec::from_iter((0..SWEEP).map(|number| format!("p{number}"))));
        front.hold_blobs(true);
        for (name, policy) in names.iter().zip(["Always", "IfNotPresent"].into_iter().cycle()) {
            let main = c.sh("cat /data/kept").with(json!({"image": image, "imagePullPolicy": policy}));
            c.start(name, c.spec([main])).await?;
        }
        try_join_all(names.iter().map(|name| c.wait(name, |pod| message(pod).contains("pulling image")))).await?;
        assert_eq!((site.calls("sbatch"), site.slurm("squeue", &["-h"]).await?.as_str()), (0, ""));

        front.hold_blobs(false);
        let mut unpacked = 0;
        for name in &names {
            assert_eq!((c.ended(name).await?.phase(), &*c.log(name, "main").await?), ("Succeeded", "kept\n"));
            let events = image_events(c, name).await?;
            assert!(
                events[..2] == ["Pulled", "Pulling"] && events[2..].iter().all(|it| it == "Unpacked"),
                "{events:?}"
            );
            unpacked += events.len() - 2;
        }
        assert_eq!(front.downloads(), [1; 4], "the configuration and three layers");
        // The two compute nodes have one disk here, and jobs that start together may share the layers out.
        assert!((1..=3).contains(&unpacked), "{unpacked}");
        let files = leftovers::below(&site.path("home/work/images")).into_iter().filter(|path| path.is_file());
        assert_eq!(files.count(), 5, "three layers, a record and a tag");
        Ok(())
    })
    .await
}

async fn the_node_downloads_what_the_login_host_cannot_reach() -> Result<()> {
    let (site, front) = (Site::start().await?, Front::start(Refuse::Site, Some("pods:right")).await?);
    let verifying = json!({"pullCredentialsVerificationPolicy": "AlwaysVerify"});
    let node = site.node().await?.setting("images", verifying).start().await?;
    on(&site, &node, async |c| {
        let server = format!("--docker-server={}", front.address);
        let create = ["create", "secret", "docker-registry", "s", &server, "--docker-username=pods"];
        c.kubectl(&[&create[..], &["--docker-password=right"]].concat()).await?.success()?;
        let main = |image: &str, policy| c.sh(IDLE).with(json!({"image": image, "imagePullPolicy": policy}));
        let (busybox, secrets) = (front.image("busybox:1"), json!({"imagePullSecrets": [{"name": "s"}]}));
        c.start_ready("p", c.spec([main(&busybox, "Always")]).with(secrets).restarting("Always")).await?;

        for (name, image, policy, reason, words) in [
            ("no-secret", &*busybox, "IfNotPresent", "ErrImagePull", "401"),
            ("never", &c.image("pause:1"), "Never", "ErrImageNeverPull", "not present"),
            ("invalid", "Upper", "Always", "InvalidImageName", "lower-case"),
            ("sif", &site.path("home/software/a.sif").to_string_lossy(), "Always", "InvalidImageName", "apptainer"),
        ] {
            c.start(name, c.spec([main(image, policy)])).await?;
            let pod = c.wait(name, |pod| pod.waiting("main") == reason || message(pod).contains(reason)).await?;
            assert!(message(&pod).contains(words), "{}", message(&pod));
        }
        assert_eq!(site.calls("sbatch"), 1);
        let edit = async |pod: &str, image: &str| {
            c.kubectl(&["set", "image", &format!("pod/{pod}"), &format!("main={image}")]).await?.success()
        };
        edit("invalid", &c.image("busybox:1")).await?;
        c.ready("invalid").await?;

        // A running job gets further images through the node too.
        let debug = format!("--image={}", front.image("configured:1"));
        c.kubectl(&["debug", "p", &debug, "--profile=general", "-c", "d", "--", "env"]).await?.success()?;
        c.logged("p", "d", "FROM_IMAGE=image").await?;
        edit("p", &front.image("layered:1")).await?;
        c.wait("p", |pod| pod.restarts("main") == 1 && pod.is_running("main")).await?;
        assert_eq!(c.exec("p", "cat /data/kept").await?, "kept\n");
        assert_eq!(front.downloads(), [1; 6], "three configurations and three layers");
        Ok(())
    })
    .await
}

async fn the_job_pulls_what_no_other_machine_reaches_as_the_setting_allows() -> Result<()> {
    let (site, front) = (Site::start().await?, Front::start(Refuse::AllButJobs, None).await?);
    let node = async |place: &str| site.node().await?.setting("pullImagesOn", json!(place)).start().await;
    let image = front.image("layered:1");
    for (place, words) in [("loginHost", "on the login host"), ("node", "on the node")] {
        let fails = async |c: &Case| {
            c.start("p", running(c, &image, "true")).await?;
            let pod = c.wait("p", |pod| message(pod).contains("pullImagesOn")).await?;
            assert!(message(&pod).contains(words) && site.calls("sbatch") == 0, "{}", message(&pod));
            Ok(())
        };
        on(&site, &node(place).await?, fails).await?;
    }
    for (place, policy) in [("auto", "IfNotPresent"), ("computeNode", "Always")] {
        let runs = async |c: &Case| {
            let main = c.sh("cat /data/kept").with(json!({"image": image, "imagePullPolicy": policy}));
            assert_eq!(c.output("p", c.spec([main])).await?, ["kept"], "{place}");
            Ok(())
        };
        on(&site, &node(place).await?, runs).await?;
        // The next job has to mend it.
        let cached = leftovers::below(&site.path("home/scratch")).into_iter();
        cached.filter(|path| path.ends_with("data/kept")).try_for_each(fs::remove_file)?;
    }
    assert_eq!(front.downloads(), [1; 4]);
    Ok(())
}

async fn two_nodes_share_a_store_and_mount_its_images_as_volumes() -> Result<()> {
    let (site, front) = (Site::start().await?, Front::start(Refuse::Jobs, None).await?);
    // The feature is off by default in Kubernetes 1.34.
    let cluster = Cluster::private(&["--feature-gates=ImageVolume=true"]).await?;
    for runtime in ["local", "apptainer"] {
        let node = site.node_in(&cluster).setting("runtime", json!(runtime)).start().await?;
        let mounted = async |c: &Case| {
            let mounts = json!([{"name": "v", "mountPath": "/v", "subPath": "data"}]);
            let main =
                c.sh("cat /v/kept; touch /v/new 2>/dev/null || echo read-only").with(json!({"volumeMounts": mounts}));
            let spec = c.spec([main]).volume(json!({"image": {"reference": front.image("layered:1")}}));
            assert_eq!(c.output("p", spec).await?, ["kept", "read-only"], "{runtime}");
            Ok(())
        };
        on(&site, &node, mounted).await?;
    }
    assert!(front.downloads().iter().all(|count| *count == 1));
    Ok(())
}

/// Pushes `layered:1` with a file of mode 000, as RHEL has, a hard link and old times, as `NAME:1`.
async fn push_rocky(name: &str) -> Result<()> {
    let folder = scratch("rocky");
    let script = format!(
        "cd \"$0\"; mkdir etc opt; echo secret > etc/shadow; chmod 0 etc/shadow; echo text > opt/old; ln opt/old opt/link
        chmod 755 etc opt; chmod 644 opt/old; tar --mtime=@1000000 -cf layer.tar etc opt
        crane append -b {REGISTRY}/layered:1 -f layer.tar -t {REGISTRY}/{name}:1"
    );
    output("sh", &["-ec", &script, &folder.to_string_lossy()]).await.map(drop)
}

async fn assert_refuses_what_layers_need(folder: &Path) -> Result<()> {
    let trial = folder.join("trial");
    fs::create_dir(&trial)?;
    assert!(File::create(trial.join("lock"))?.lock_shared().is_err());
    assert!(rustix::fs::mknodat(CWD, trial.join("whiteout"), FileType::CharacterDevice, Mode::empty(), 0).is_err());
    let mount = async |lower: &Path| {
        let (other, target) = (scratch("lower"), scratch("merged").display().to_string());
        let options = format!("lowerdir={}:{}", lower.display(), other.display());
        output("unshare", &["--mount", "mount", "-t", "overlay", "-o", &options, "overlay", &target]).await
    };
    assert!(mount(&trial).await.is_err() && mount(&scratch("lower")).await.is_ok());
    Ok(())
}

async fn a_purged_store_is_mended(runtime: &str) -> Result<()> {
    let (site, front) = (Site::start_on_fuse().await?, Front::start(Refuse::Jobs, None).await?);
    assert_refuses_what_layers_need(&site.path("home/work")).await?;
    push_rocky(runtime).await?;
    let node = site.node().await?.setting("runtime", json!(runtime)).start().await?;
    on(&site, &node, async |c| {
        let run = async |name: &str| {
            let lines = c.output(name, running(c, &front.image(&format!("{runtime}:1")), INSPECT)).await?;
            assert_eq!(lines, [&FACTS[..], &["overlay"]].concat(), "{name}");
            image_events(c, name).await
        };
        let blobs = || leftovers::entries(&site.path("home/work/images/v2/blobs"));
        let cached = || leftovers::below(&site.path("home/scratch")).into_iter();
        assert_eq!(run("first").await?, ["Pulled", "Pulling", "Unpacked"]);
        assert_eq!(run("second").await?, ["Pulled"]);

        blobs().step_by(2).try_for_each(fs::remove_file)?;
        cached().filter(|path| path.ends_with("data/kept")).try_for_each(fs::remove_file)?;
        assert_eq!(run("purged").await?, ["Pulled", "Pulling", "Unpacked"]);

        // Only its digest shows this, on a compute node that has to unpack it.
        let largest = blobs().max_by_key(|path| path.metadata().map_or(0, |meta| meta.len())).context("no blob")?;
        fs::write(&largest, vec![0; largest.metadata()?.len() as usize])?;
        cached().filter(|path| path.ends_with("bin/busybox")).try_for_each(fs::remove_file)?;
        assert_eq!(run("damaged").await?, ["ImageDamaged", "Pulled", "Unpacked"]);

        fs::remove_dir_all(site.path("home/work/images"))?;
        assert_eq!(run("emptied").await?, ["Pulled", "Pulling"]);
        Ok(())
    })
    .await
}

/// Writes `app.sif`, and its content as the folder `app`, which belongs to root as CVMFS's do to another user.
async fn build_sif(folder: &Path) -> Result<()> {
    let script = format!(
        r#"cd "$0"; PATH="$1:$PATH"; export HOME="$2" APPTAINER_TMPDIR="$2"; mkdir "$2/plain"
        crane export {REGISTRY}/busybox:1 - | tar -x -C "$2/plain"
        apptainer -s build --sandbox app "$2/plain"; chmod 1777 app/tmp; mknod app/null c 1 3
        echo 'export PATH=/opt:$PATH FROM_SIF=sif OTHER=sif' > app/.singularity.d/env/90-environment.sh
        printf '#!/bin/sh\necho run "$@" $FROM_SIF $OTHER ${{PATH%%%%:*}} > /tmp/out; cat /tmp/out' > app/.singularity.d/runscript
        apptainer -s build app.sif app; chmod -R a+rX .
        apptainer -s push --no-https app.sif oras://{REGISTRY}/sif:1"#
    );
    output("sh", &["-ec", &script, &folder.to_string_lossy(), &tool(""), &scratch("sif").to_string_lossy()])
        .await
        .map(drop)
}

async fn sif_files_and_unpacked_images_run() -> Result<()> {
    let site = Site::start().await?;
    // As on a site where only setuid Apptainer works, once the file `setuid` is there.
    let (software, wrapper) = (site.path("home/software"), site.path("bin/apptainer"));
    let refusal = format!("[ ! -e {}/setuid ] || case \"$*\" in *--userns*) exit 255;; esac", software.display());
    fs::write(&wrapper, format!("#!/bin/sh\n{refusal}\nexec {} \"$@\"\n", tool("apptainer")))?;
    fs::set_permissions(&wrapper, Permissions::from_mode(0o755))?;
    let node = site.node().await?.setting("runtime", json!("apptainer")).start().await?;
    tokio::try_join!(build_sif(&software), push_rocky("copied"))?;
    let [file, folder] = ["app.sif", "app"].map(|name| software.join(name).display().to_string());

    let settings = node.root.with_file_name("settings.json");
    let (path, root) = (format!("PATH={}:/usr/bin:/bin", tool("")), format!("--root-dir={}", node.root.display()));
    let import = [&*path, *BINARY, "image", "import", "--provider=slurm", &root, "--provider-config"];
    let imported = output("env", &[&import[..], &[&settings.to_string_lossy(), &file]].concat()).await?;
    assert_eq!(imported, "localhost/app:latest\n");
    let direct = json!({"workDir": site.path("home/work"), "agentBinary": *BINARY});
    let store = outrigger_slurm::Slurm::open(&scratch("root"), serde_json::from_value(direct)?, None)?;

    on(&site, &node, async |c| {
        let run = async |name: &str, image: &str, policy: &str| {
            let env = json!([{"name": "OTHER", "value": "pod"}]);
            let main =
                json!({"name": "main", "image": image, "imagePullPolicy": policy, "args": ["$HOME"], "env": env});
            assert_eq!(c.output(name, c.spec([main])).await?, ["run $HOME sif pod /opt"], "{name}");
            image_events(c, name).await.map(|events| events.contains(&"Unpacked".into()))
        };
        let oras = format!("oras://{REGISTRY}/sif:1");
        let unpacked = tokio::try_join!(
            run("file", &file, "Always"),
            run("folder", &folder, "Always"),
            run("imported", "localhost/app", "Never"),
        )?;
        assert_eq!(unpacked, (true, false, true));
        let again = tokio::try_join!(run("again", &file, "IfNotPresent"), run("pulled", &oras, "Always"))?;
        assert_eq!(again, (false, false), "the registry's file is the imported one");

        for (name, image, reason) in
            [("outside", "/etc", "InvalidImageName"), ("absent", &format!("{file}2"), "ErrImagePull")]
        {
            c.start(name, running(c, image, "true")).await?;
            let pod = c.wait(name, |pod| pod.waiting("main") == reason || message(pod).contains(reason)).await?;
            assert_eq!(jobs(&site, &pod, "%i").await?, "");
        }
        let listed = store.list_images().await?.into_iter().map(|image| (image.tags.concat(), image.pods));
        assert_eq!(Vec::from_iter(listed), [("localhost/app:latest".into(), 1), (format!("{REGISTRY}/sif:1"), 1)]);
        assert!(store.remove_image("localhost/app").await.is_err_and(|error| error.to_string().contains("in use")));

        fs::write(software.join("setuid"), "")?;
        let copied = c.output("copied", running(c, &c.image("copied:1"), INSPECT));
        let (lines, _) = tokio::try_join!(copied, run("in-place", &folder, "Always"))?;
        assert_eq!(lines[..FACTS.len()], FACTS);
        tokio::try_join!(c.event("copied", "NoOverlay"), c.event("in-place", "NoOverlay")).map(drop)
    })
    .await?;
    store.remove_image("localhost/app").await?;
    assert!(store.list_images().await?.iter().all(|image| !image.id.starts_with("localhost/app")));
    Ok(())
}

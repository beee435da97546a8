//! A real registry with the test images, all made of one static busybox.
//!
//! | Image | What is in it |
//! |---|---|
//! | `busybox:1` | The applets, the user `app` (1234:4321, also in group 5555) and the command `sh` |
//! | `pause:1` | The same, with an entry point that waits for SIGTERM |
//! | `configured:1` | The same, with an entry point, a command, a variable, a working folder and a user |
//! | `layered:1` | The same, with two more layers whose whiteouts shape `/data` |
//! | `linked:1` | The same, with links that lead nowhere, and the volumes `/data` and `/absent` |

use std::path::Path;
use std::{fs, io};

use anyhow::Result;
use serde_json::{Value, json};
use tar::EntryType;
use tokio::net::TcpStream;

use super::namespaces::{log_file, scratch, tools};
use super::{Fields, Launch, Program, Shared, output};

pub(crate) const REGISTRY: &str = "localhost:5000";
const PLATFORM: &str = if cfg!(target_arch = "aarch64") { "linux/arm64" } else { "linux/amd64" };
const ADDRESS: &str = "127.0.0.1:5000";

/// Waits until the registry serves the images. A `local` node does so before it starts.
pub(crate) async fn registry() -> Result<()> {
    static SERVER: Shared<Program> = Shared::new();
    SERVER.get(start()).await.map(drop)
}

async fn start() -> Result<Program> {
    let server = Launch::new("crane", log_file("registry")).args(["registry", "serve"]).flag("address", ADDRESS);
    let server = server.start().await?;
    Program::wait_until(&[&server], async || TcpStream::connect(ADDRESS).await.is_ok()).await?;
    push_images(REGISTRY).await?;
    Ok(server)
}

/// Builds the test images and pushes them to `registry`.
pub(crate) async fn push_images(registry: &str) -> Result<()> {
    let push = async |name: &str, crane_args: &[&str]| {
        output("crane", &[crane_args, &["-t", &format!("{registry}/{name}:1")]].concat()).await.map(drop)
    };
    let folder = scratch("layers");
    let busybox = fs::read(tools().join("bin/busybox"))?;
    let applets = output("busybox", &["--list"]).await?;
    let applets: Vec<_> = applets.lines().filter(|&name| name != "busybox").map(|name| format!("bin/{name}")).collect();
    let mut base = vec![
        Entry::File("bin/busybox", &busybox),
        Entry::File("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:1234:4321::/home/app:/bin/sh\n"),
        Entry::File("etc/group", b"root:x:0:\napp:x:4321:\nextra:x:5555:app\n"),
    ];
    base.extend(applets.iter().map(|path| Entry::Link(path, "busybox")));
    let base = layer(&folder.join("base"), &["bin", "etc", "tmp", "root", "var", "home", "home/app"], &base)?;
    let data = |name, files: [(&str, &[u8]); 3]| {
        layer(&folder.join(name), &["data", "data/opaque"], &files.map(|(path, content)| Entry::File(path, content)))
    };
    let lower = data("lower", [("data/kept", b"kept\n"), ("data/gone", b"gone\n"), ("data/opaque/old", b"old\n")])?;
    let upper =
        data("upper", [("data/.wh.gone", b""), ("data/opaque/.wh..wh..opq", b""), ("data/opaque/new", b"new\n")])?;

    let (plain, busybox) = (format!("{registry}/base:1"), format!("{registry}/busybox:1"));
    let pause = "--entrypoint=sh,-c,trap 'exit 0' TERM INT; sleep 2147483647 & wait";
    let configured =
        ["--entrypoint=echo,entry", "--cmd=default", "--env=FROM_IMAGE=image", "--workdir=/home/app", "--user=app"];
    push("base", &["append", "--oci-empty-base", "-f", &base]).await?;
    push("busybox", &["mutate", &plain, "--set-platform", PLATFORM, "--env=PATH=/bin", "--cmd=sh"]).await?;
    push("pause", &["mutate", &busybox, pause]).await?;
    push("configured", &[&["mutate", &busybox][..], &configured].concat()).await?;
    push("layered", &["append", "-b", &busybox, "-f", &lower, "-f", &upper]).await?;

    let links = [("logs", "/var/log/app"), ("etc/localtime", "/usr/share/UTC"), ("etc/resolv.conf", "../run/stub")];
    let links = layer(&folder.join("links"), &[], &links.map(|(path, to)| Entry::Link(path, to)))?;
    push("linked", &["append", "-b", &busybox, "-f", &lower, "-f", &links]).await?;
    declare_volumes(&format!("{registry}/linked:1"), json!({"/data": {}, "/absent": {}})).await
}

/// Pushes `nginx:1` and `postgres:1`, and returns the uid and gid of the user `postgres`. Only root has their layer.
pub(crate) async fn server_images() -> Result<[u32; 2]> {
    static IDS: Shared<[u32; 2]> = Shared::new();
    let push = async {
        registry().await?;
        let (folder, base) = (tools().join("users/servers"), format!("{REGISTRY}/servers:1"));
        let layer = folder.join("layer.tar.gz").display().to_string();
        output("crane", &["append", "--oci-empty-base", "-f", &layer, "-t", &base]).await?;
        for name in ["nginx", "postgres"] {
            let (start, tag) = (format!("--entrypoint=start-{name}"), format!("{REGISTRY}/{name}:1"));
            let path = "--env=PATH=/usr/sbin:/usr/bin:/sbin:/bin";
            output("crane", &["mutate", &base, "--set-platform", PLATFORM, path, &start, "-t", &tag]).await?;
        }
        let ids = fs::read_to_string(folder.join("postgres"))?;
        let (uid, gid) = ids.trim().split_once('\n').expect("two lines");
        Ok([uid.parse()?, gid.parse()?])
    };
    IDS.get(push).await.copied()
}

/// Pushes an image with Open MPI and mpi4py, and returns its name. Only root has its layer.
pub(crate) async fn mpi_image() -> Result<&'static str> {
    static NAME: Shared<String> = Shared::new();
    let push = async {
        registry().await?;
        let (layer, name) = (tools().join("hpc/mpi/layer.tar.gz").display().to_string(), format!("{REGISTRY}/mpi:1"));
        output("crane", &["append", "--oci-empty-base", "-f", &layer, "-t", &name]).await?;
        output("crane", &["mutate", &name, "--set-platform", PLATFORM]).await?;
        Ok(name)
    };
    NAME.get(push).await.map(String::as_str)
}

async fn declare_volumes(image: &str, volumes: Value) -> Result<()> {
    let config: Value = serde_json::from_str(&output("crane", &["config", image]).await?)?;
    let config = config.with(json!({"config": {"Volumes": volumes}})).to_string();
    output("sh", &["-c", r#"printf %s "$1" | crane edit config "$0""#, image, &config]).await.map(drop)
}

enum Entry<'a> {
    File(&'a str, &'a [u8]),
    Link(&'a str, &'a str),
}

/// Writes a layer and returns its path.
fn layer(path: &Path, folders: &[&str], entries: &[Entry]) -> io::Result<String> {
    let header = |kind, mode, size: usize| {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(size as u64);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        header
    };
    let mut archive = tar::Builder::new(fs::File::create(path)?);
    for &folder in folders {
        let mode = if folder == "tmp" { 0o1777 } else { 0o755 };
        archive.append_data(&mut header(EntryType::Directory, mode, 0), folder, io::empty())?;
    }
    for entry in entries {
        match *entry {
            Entry::File(path, data) => {
                archive.append_data(&mut header(EntryType::Regular, 0o755, data.len()), path, data)
            }
            Entry::Link(path, to) => archive.append_link(&mut header(EntryType::Symlink, 0o755, 0), path, to),
        }?;
    }
    archive.finish()?;
    Ok(path.display().to_string())
}

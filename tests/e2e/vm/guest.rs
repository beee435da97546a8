//! A virtual machine with systemd and cgroup v2, and a root shell in it. `tests/tools/guest.py` builds its disk.
//!
//! Through QEMU's user networking it reaches [`HOST`], and the tests' loopback as [`HOST_LOOPBACK`].

use std::fmt::Debug;
use std::fs::{self, File};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::harness::{HOST, Launch, Program, log_file, poll, scratch, tools};

pub(super) const HOST_LOOPBACK: &str = "10.0.2.2";

/// How long one step may take. An emulated machine that shares its core is a hundred times slower than a real one.
const STEP_TIMEOUT: Duration = Duration::from_secs(420);
const POLL_PERIOD: Duration = Duration::from_secs(1);
/// Starts the line that follows a command's output, and is followed by its exit code.
const END: &str = "--- exit code ";

const KERNEL_ARGUMENTS: [&str; 4] = [
    "rdinit=/scripts/mount-root net.ifnames=0 panic=-1",
    // The journal, with the node's log, goes to the test's log.
    "console=ttyS0 quiet systemd.journald.forward_to_console=yes",
    // Nothing may take a stall of the whole machine for a fault.
    "no_timer_check nowatchdog rcupdate.rcu_cpu_stall_suppress=1 tsc=reliable systemd.service_watchdogs=no \
     systemd.default_timeout_start_sec=900 systemd.setenv=SYSTEMD_BUS_TIMEOUT=900",
    // These spare the emulator work.
    "mitigations=off norandmaps cryptomgr.notests audit=0 init_on_alloc=0",
];
const SET_UP: &str = "busybox ip link set lo up
    tar -xmf /dev/vdb -C /
    busybox ip link set eth0 up
    busybox ip address add 10.0.2.15/24 dev eth0
    busybox ip route add default via 10.0.2.2";

/// A running machine. Dropping it kills it, and its disk is then as before.
pub(super) struct Guest {
    qemu: Program,
    shell: Mutex<BufReader<UnixStream>>,
}

impl Guest {
    /// Boots a machine that has `files`, each a path and its content. Its `port` is also that port of [`HOST`].
    pub(super) async fn boot(files: &[(&str, &[u8])], port: u16) -> Result<Self> {
        let (vm, folder) = (tools().join("vm"), scratch("vm"));
        let (image, archive, socket) = (vm.join("guest"), folder.join("files.tar"), folder.join("shell"));
        ensure!(image.exists(), "{} is missing; `make tools` builds it", image.display());
        write_archive(File::create(&archive)?, files)?;
        let listener = UnixListener::bind(&socket)?;
        let qemu = Launch::new(vm.join("qemu-system-x86_64"), log_file("vm"))
            .args(if has_kvm() { ["-accel", "kvm", "-cpu", "host"] } else { ["-accel", "tcg", "-cpu", "qemu64"] })
            .args(["-m", "1024", "-nodefaults", "-display", "none", "-no-reboot", "-device", "virtio-rng-pci"])
            .args(["-serial", "stdio", "-serial", &format!("unix:{}", socket.display())])
            .args(["-kernel".into(), image.join("kernel"), "-initrd".into(), image.join("initrd")])
            .args(["-append", &KERNEL_ARGUMENTS.join(" ")])
            .args(["-drive", &format!("file={},format=raw,if=virtio,snapshot=on", image.join("disk").display())])
            .args(["-drive", &format!("file={},format=raw,if=virtio,readonly=on", archive.display())])
            .args(["-netdev", &format!("user,id=net,ipv6=off,hostfwd=tcp:{HOST}:{port}-:{port}")])
            .args(["-device", "virtio-net-pci,netdev=net,romfile="])
            .start()
            .await?;
        let greeted = async {
            let mut shell = BufReader::new(listener.accept().await?.0);
            read_line(&mut shell).await?;
            Ok(shell)
        };
        let shell = Mutex::new(step(&qemu, "the boot", greeted).await?);
        let guest = Self { qemu, shell };
        guest.run(SET_UP).await?;
        Ok(guest)
    }

    /// Runs a script as root, and returns what it printed. Each command must succeed.
    pub(super) async fn run(&self, script: &str) -> Result<String> {
        let mut shell = self.shell.lock().await;
        let running = async {
            shell
                .write_all(format!("(set -e\n{script}\n) </dev/null; printf '\\n%s\\n' \"{END}$?\"\n").as_bytes())
                .await?;
            let mut printed = String::new();
            loop {
                let line = read_line(&mut shell).await?;
                match line.strip_prefix(END).map(str::trim) {
                    None => printed.push_str(&line),
                    Some("0") => return Ok(printed.trim().to_owned()),
                    Some(code) => bail!("it ended with {code}: {printed}"),
                }
            }
        };
        step(&self.qemu, &format!("{script:?} in the guest"), running).await
    }

    /// As the harness's `until`, at the pace of an emulated machine.
    pub(super) async fn until<T: Debug>(
        &self,
        what: &str,
        look: impl AsyncFnMut() -> Result<T>,
        accept: impl Fn(&T) -> bool,
    ) -> Result<T> {
        let mut last = String::from("nothing");
        let looking = async { Ok(poll(POLL_PERIOD, look, accept, &mut last).await) };
        let outcome = step(&self.qemu, what, looking).await;
        outcome.with_context(|| format!("last seen: {last:.2000}"))
    }
}

/// The result of `work`, unless it takes too long or the machine ends.
async fn step<T>(qemu: &Program, what: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
    let outcome = tokio::select! {
        outcome = timeout(STEP_TIMEOUT, work) => outcome.context("gave up waiting").flatten(),
        status = qemu.ended() => Err(anyhow::anyhow!("QEMU ended ({status})")),
    };
    outcome.with_context(|| {
        let log = qemu.log();
        let lines: Vec<_> = log.lines().collect();
        format!("the console ends with:\n{}\n{what}", lines[lines.len().saturating_sub(15)..].join("\n"))
    })
}

async fn read_line(shell: &mut BufReader<UnixStream>) -> Result<String> {
    let mut line = String::new();
    ensure!(shell.read_line(&mut line).await? > 0, "the guest's shell has gone");
    Ok(line)
}

/// Some machines have the device, and no processor that could serve it.
fn has_kvm() -> bool {
    let processors = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    processors.split_whitespace().any(|flag| matches!(flag, "vmx" | "svm"))
        && File::options().read(true).write(true).open("/dev/kvm").is_ok()
}

fn write_archive(archive: File, files: &[(&str, &[u8])]) -> Result<()> {
    let mut archive = tar::Builder::new(archive);
    for &(path, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_mode(if path.contains("/bin/") { 0o755 } else { 0o644 });
        header.set_size(content.len() as u64);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        archive.append_data(&mut header, path.trim_start_matches('/'), content)?;
    }
    Ok(archive.finish()?)
}

"""Builds the guest of tests/e2e/vm.rs: `guest.py FOLDER` leaves `kernel`, `initrd` and `disk` there. It needs root.

The guest is this machine's own release of Debian or Ubuntu, so a program that is built here runs there. It has nothing
of the program under test: a test brings that in through a root shell on the second serial port.
"""

from __future__ import annotations

import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

KERNELS = {"Debian": "linux-image-cloud-amd64", "Ubuntu": "linux-image-virtual"}
PACKAGES = ["systemd", "systemd-sysv", "dbus", "udev", "kmod", "initramfs-tools", "busybox-static"]
# What a node needs to run as an ordinary user, in a session of its own.
PACKAGES += ["dbus-user-session", "libpam-systemd", "passwd", "uidmap"]

# The pipe keeps the shell from taking the port for a person's terminal.
SHELL_UNIT = """\
[Service]
ExecStart=/bin/sh -c 'exec </dev/ttyS1 >/dev/ttyS1 2>&1; stty raw -echo; echo ready; cat | sh'
"""
# It stands in for the initrd's own first process, which runs udev.
MOUNT_ROOT = """\
#!/bin/sh -e
export PATH=/sbin:/bin
mount -t devtmpfs devtmpfs /dev
modprobe -a virtio_pci virtio_blk virtio_net
mkdir -p /root
mount -t ext4 /dev/vda /root
mount -t devtmpfs devtmpfs /root/dev
exec run-init /root /sbin/init
"""
FILES = {
    "etc/initramfs-tools/conf.d/guest": "MODULES=list\nRESUME=none\n",
    "etc/initramfs-tools/scripts/mount-root": MOUNT_ROOT,
    "usr/share/initramfs-tools/modules.d/guest": "virtio_pci\nvirtio_blk\nvirtio_net\next4\n",
    "etc/systemd/system/shell.service": SHELL_UNIT,
    "etc/systemd/system/multi-user.target.d/guest.conf": "[Unit]\nWants=shell.service systemd-journald.service\n",
}
# Under emulation every program's start counts. So a boot starts only the two units above, and a reload no generator.
REMOVED = ["usr/lib/systemd/system-generators", "usr/lib/systemd/system/*.wants", "etc/systemd/system/*.wants"]


def lines(*command: str) -> list[str]:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()


def apt_sources(release: str) -> tuple[str, list[str]]:
    """The distribution's name, and those of this machine's APT sources that are the distribution's own."""
    fields = "$(ORIGIN)\t$(RELEASE)\t$(REPO_URI)\t$(COMPONENT)"
    suites = {release, f"{release}-updates", f"{release}-security"}
    listed = lines("apt-get", "indextargets", "--format", fields, "Created-By: Packages")
    targets = [line.split("\t") for line in listed]
    targets = [target for target in targets if target[0] in KERNELS and target[1] in suites]
    if not targets:
        sys.exit(f"tools: APT has no package lists of Debian or Ubuntu for {release}; see `apt-get update`")
    return targets[0][0], sorted({f"deb {uri} {suite} {component}" for _, suite, uri, component in targets})


def apt_settings() -> list[str]:
    """How this machine reaches its sources. mmdebstrap reads none of the machine's settings."""
    wanted = ("acquire::http", "acquire::check-", "acquire::retries")
    return [line for line in lines("apt-config", "dump", "--no-empty") if line.lower().startswith(wanted)]


def build(folder: Path, work: Path) -> None:
    [release] = lines("sh", "-c", ". /etc/os-release; echo $VERSION_CODENAME")
    distribution, sources = apt_sources(release)
    root, files, settings = work / "root", work / "files", work / "apt.conf"
    settings.write_text("".join(f"{line}\n" for line in apt_settings()))
    for name, text in FILES.items():
        (files / name).parent.mkdir(parents=True, exist_ok=True)
        (files / name).write_text(text)
        (files / name).chmod(0o755 if text.startswith("#!") else 0o644)
    options = [
        "--quiet",
        "--variant=essential",
        f"--include={','.join([*PACKAGES, KERNELS[distribution]])}",
        f"--aptopt={settings}",
        "--dpkgopt=force-unsafe-io",
        f'--essential-hook=cp -r {shlex.quote(str(files))}/. "$1"',
        # A proxy's address may hold a password.
        '--customize-hook=rm "$1/etc/apt/apt.conf.d/99mmdebstrap"',
    ]
    subprocess.run(["mmdebstrap", *options, release, root, *sources], stdin=subprocess.DEVNULL, check=True)
    for unwanted in [path for pattern in REMOVED for path in root.glob(pattern)]:
        shutil.rmtree(unwanted)
    # mmdebstrap has copied this machine's.
    (root / "etc/hostname").write_text("guest\n")
    (root / "etc/resolv.conf").unlink(missing_ok=True)
    (root / "etc/resolv.conf").write_text("nameserver 127.0.0.53\n")
    for name, pattern in (("kernel", "vmlinuz-*"), ("initrd", "initrd.img-*")):
        shutil.move(max((root / "boot").glob(pattern)), folder / name)
    subprocess.run(["/sbin/mkfs.ext4", "-q", "-d", root, folder / "disk", "2G"], check=True)


if __name__ == "__main__":
    destination = Path(sys.argv[1]).resolve()
    destination.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination) as temporary:
        build(destination, Path(temporary))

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

from debian import apt_sources, bootstrap, release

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


def build(folder: Path, work: Path) -> None:
    root, files = work / "root", work / "files"
    for name, text in FILES.items():
        (files / name).parent.mkdir(parents=True, exist_ok=True)
        (files / name).write_text(text)
        (files / name).chmod(0o755 if text.startswith("#!") else 0o644)
    kernel = KERNELS[apt_sources(release())[0]]
    bootstrap(root, [*PACKAGES, kernel], [f'--essential-hook=cp -r {shlex.quote(str(files))}/. "$1"'])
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
    with tempfile.TemporaryDirectory() as temporary:
        build(destination, Path(temporary))

"""Installs this machine's own release of Debian or Ubuntu in a folder. It needs root."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

DISTRIBUTIONS = ("Debian", "Ubuntu")
# Large, and used by no test.
LEFT_OUT = [f"./usr/share/{name}" for name in ("doc", "man", "locale", "i18n", "perl")]
LEFT_OUT += ["./dev/*", "libLLVM*", "libz3*", "libperl*", "bitcode", "gconv", "./usr/lib/*/perl", "./var/cache/*"]


def lines(*command: str) -> list[str]:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()


def release() -> str:
    return lines("sh", "-c", ". /etc/os-release; echo $VERSION_CODENAME")[0]


def apt_sources(release: str) -> tuple[str, list[str]]:
    """The distribution's name, and those of this machine's APT sources that are the distribution's own."""
    fields = "$(ORIGIN)\t$(RELEASE)\t$(REPO_URI)\t$(COMPONENT)"
    suites = {release, f"{release}-updates", f"{release}-security"}
    listed = lines("apt-get", "indextargets", "--format", fields, "Created-By: Packages")
    targets = [line.split("\t") for line in listed]
    targets = [target for target in targets if target[0] in DISTRIBUTIONS and target[1] in suites]
    if not targets:
        sys.exit(f"tools: APT has no package lists of Debian or Ubuntu for {release}; see `apt-get update`")
    return targets[0][0], sorted({f"deb {uri} {suite} {component}" for _, suite, uri, component in targets})


def apt_settings() -> list[str]:
    """How this machine reaches its sources. mmdebstrap reads none of the machine's settings."""
    wanted = ("acquire::http", "acquire::check-", "acquire::retries")
    return [line for line in lines("apt-config", "dump", "--no-empty") if line.lower().startswith(wanted)]


def bootstrap(root: Path, packages: list[str], options: list[str]) -> None:
    """`options` are mmdebstrap's."""
    with tempfile.NamedTemporaryFile("w") as settings:
        print(*apt_settings(), sep="\n", file=settings, flush=True)
        fixed = [
            "--quiet",
            "--variant=essential",
            f"--include={','.join(packages)}",
            f"--aptopt={settings.name}",
            "--dpkgopt=force-unsafe-io",
            # A proxy's address may hold a password.
            '--customize-hook=rm "$1/etc/apt/apt.conf.d/99mmdebstrap"',
        ]
        command = ["mmdebstrap", *fixed, *options, release(), root, *apt_sources(release())[1]]
        subprocess.run(command, stdin=subprocess.DEVNULL, check=True)


def build_layer(folder: Path, build: Callable[[Path, Path], None]) -> None:
    """Calls `build` with `folder` and a root folder to make, and packs that into `folder/layer.tar.gz`."""
    folder = folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary) / "root"
        build(folder, root)
        excluded = [f"--exclude={pattern}" for pattern in LEFT_OUT]
        packed = ["--use-compress-program=gzip -1", "--numeric-owner", "-cf", folder / "layer.tar.gz"]
        subprocess.run(["tar", "-C", root, *excluded, *packed, "."], check=True)

"""What the checks share: the repository's files and crates, and the way to report faults."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[3]
CARGO = os.environ.get("CARGO", "cargo")

Json = dict[str, Any]


def files(top: Path, suffix: str) -> Iterator[Path]:
    """Leaves out hidden folders and build output. It does not ask git, which a source archive lacks."""
    for folder, folders, names in os.walk(top):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "target")
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(suffix))


def packages() -> dict[str, Json]:
    """The workspace's crates by name, as `cargo metadata` describes them."""
    command = [CARGO, "metadata", "--no-deps", "--format-version=1"]
    metadata = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
    return {package["name"]: package for package in metadata["packages"]}


def report(faults: Iterable[str], remedy: str) -> None:
    """Ends the process with a failure if there is any fault."""
    lines = list(dict.fromkeys(faults))
    if lines:
        sys.exit("\n".join([*lines, f"error: {remedy}"]))

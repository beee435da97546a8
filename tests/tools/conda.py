"""Installs conda-forge packages with py-rattler: conda.py CACHE PREFIX SPEC..."""

import asyncio
import os
import sys
from pathlib import Path

from rattler import Gateway, VirtualPackage, install, solve


async def create(cache: Path, prefix: Path, specs: list[str]) -> None:
    gateway = Gateway(cache_dir=cache / "repodata")
    records = await solve(["conda-forge"], specs, gateway=gateway, virtual_packages=VirtualPackage.detect())
    megabytes = sum(record.size or 0 for record in records) / 1e6
    print(f"tools: downloading {len(records)} packages, {megabytes:.0f} MB", flush=True)
    await install(records, prefix, cache_dir=cache / "rattler", show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    asyncio.run(create(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
    # rattler's threads can crash the interpreter while it shuts down.
    os._exit(0)

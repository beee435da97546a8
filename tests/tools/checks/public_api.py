#!/usr/bin/env python3
"""Fails if the public crates break a program that was written against a release.

Each release has a list of facts about its API in tests/fixtures/releases/NAME/api.txt.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from api_facts import Api, breaks
from layout import PUBLIC_CRATES
from repository import CARGO, ROOT, Json, packages, report

RELEASES = ROOT / "tests/fixtures/releases"

# rustdoc's JSON is unstable, so it needs RUSTC_BOOTSTRAP. In cargo's own environment that would rebuild dependencies.
RUSTDOC = """#!/usr/bin/env bash
arguments=()
while (($#)); do
    case $1 in
        -o | --out-dir) arguments+=(-o "${0%/*}"); shift ;;
        *) arguments+=("$1") ;;
    esac
    shift
done
case " ${arguments[*]} " in
    PUBLIC) RUSTC_BOOTSTRAP=1 exec rustdoc "${arguments[@]}" -Z unstable-options --output-format json ;;
    *" --crate-name "*) ;;
    *) exec rustdoc "${arguments[@]}" ;;
esac
"""


def documents() -> list[Json]:
    names = [name.replace("-", "_") for name in PUBLIC_CRATES]
    with tempfile.TemporaryDirectory() as folder:
        wrapper = Path(folder, "rustdoc")
        wrapper.write_text(RUSTDOC.replace("PUBLIC", " | ".join(f'*" --crate-name {name} "*' for name in names)))
        wrapper.chmod(0o700)
        # Flags that differ each time keep cargo from taking an earlier run's output as fresh.
        environment = {**os.environ, "RUSTDOC": str(wrapper), "RUSTDOCFLAGS": f"--cap-lints allow -L {folder}"}
        # With the examples, dependencies get the features that they have for clippy, and are not checked again.
        command = [CARGO, "doc", "--quiet", "--workspace", "--locked", "--no-deps", "--lib", "--examples"]
        subprocess.run(command, cwd=ROOT, env=environment, check=True)
        return [json.loads(Path(folder, f"{name}.json").read_bytes()) for name in names]


def manifest_facts(package: Json, libraries: set[str]) -> Iterator[str]:
    """The crate's cargo features, and the versions of the libraries whose types a program shares with it."""
    name = package["name"]
    for feature, enabled in package["features"].items():
        yield f"feature {name}/{feature}"
        yield from (f"feature {name}/{feature} enables {other}" for other in enabled if other in package["features"])
    for dependency in package["dependencies"]:
        if dependency["kind"] is None and dependency["name"].replace("-", "_") in libraries:
            # Cargo takes versions as compatible if they agree up to the first number that is not 0.
            yield f"library {dependency['name']} {re.findall(r'(?:0[.])*[0-9]+', dependency['req'])[0]}"
            if dependency["name"] == "k8s-openapi":
                # A program can have only one of its version features.
                yield from (f"library k8s-openapi with {feature}" for feature in dependency["features"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--record", metavar="NAME", help="first write the list of this release from the working tree")
    record = parser.parse_args().record
    rustdoc, workspace = documents(), packages()

    def facts(released: frozenset[str]) -> set[str]:
        api = Api(rustdoc, released)
        found = api.facts()
        return found.union(*(manifest_facts(workspace[name], api.libraries) for name in PUBLIC_CRATES))

    if record:
        (RELEASES / record).mkdir(parents=True, exist_ok=True)
        (RELEASES / record / "api.txt").write_text("".join(f"{fact}\n" for fact in sorted(facts(frozenset()))))
    faults = []
    for release in sorted(RELEASES.iterdir()):
        released = frozenset((release / "api.txt").read_text().splitlines())
        faults += [f"release {release.name}: {fault}" for fault in breaks(released, facts(released))]
    report(faults, "this breaks programs written against a release; see docs/compatibility.md")


if __name__ == "__main__":
    main()

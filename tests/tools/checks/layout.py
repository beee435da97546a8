#!/usr/bin/env python3
"""Fails if a module imports one above it, or a crate depends on one above it. See docs/architecture.md."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from repository import ROOT, Json, files, packages, report

# Each crate's top-level modules, lowest first. A module may import only from lower layers, so two modules of one layer
# never import each other. The crate's root is above them all.
LAYERS = {
    "src": "heap < config < telemetry < client < events < inputs < node < pods < network < server"
    " < controllers gateway < cli",
    "provider/local/src": "linux < protocol < node shim < fuzzing log_tests",
    "provider/slurm/src": "paths < protocol < node relay agent",
}

# Each of the product's crates, and those of the others that it may depend on. `outrigger` may depend on all.
CRATES = {
    "fs": "",
    "contract": "",
    "control-plane": "fs",
    "api": "fs contract",
    "engine": "fs contract",
    "image": "fs contract",
    "mock": "fs contract",
    "tunnel": "contract",
    "remote": "contract api tunnel",
    "local": "fs contract engine image tunnel",
    "slurm": "fs contract engine image local tunnel",
}
PUBLIC_CRATES = ("outrigger", "outrigger-contract", "outrigger-engine")

# By the start of their names, the libraries that only some of the product's crates may depend on.
RESTRICTED_LIBRARIES = {
    "kube": ("outrigger", "outrigger-control-plane", "outrigger-remote"),
    "opentelemetry": ("outrigger",),
}

PRODUCT_FOLDERS = ("src", "api", "provider")

TOKEN = re.compile(
    r"""(?P<comment>//[^\n]*|/\*.*?\*/)
      | [bc]?r(?P<hashes>\#*)"(?P<raw>.*?)"(?P=hashes)
      | [bc]?"(?P<string>(?:\\.|[^"\\])*)"
      | '(?:\\.[^']*|[^'\\])'
      | \w+ | :: | \S""",
    re.VERBOSE | re.DOTALL,
)


class Token(NamedTuple):
    text: str
    line: int


class Reference(NamedTuple):
    """A path in the source, the line that it is on, and the name that a `use` gives to it."""

    path: list[str]
    line: int
    name: str


def tokens(source: str) -> list[Token]:
    """Leaves out comments. A string is one token that starts with a quote."""
    found, line, counted = [], 1, 0
    for match in TOKEN.finditer(source):
        line, counted = line + source.count("\n", counted, match.start()), match.start()
        string = match["string"] if match["raw"] is None else match["raw"]
        if string is None:
            found += [] if match["comment"] else [Token(match[0], line)]
        elif re.fullmatch(r"(crate|super)(::\w+)+", string):
            # As in `#[serde(with = "crate::a::b")]`.
            found += [Token(text, line) for text in re.findall(r"\w+|::", string)]
        else:
            found.append(Token(f'"{string}', line))
    return [*found, Token("", line), Token("", line)]


def read_tree(source: list[Token], at: int, path: list[str], found: list[Reference]) -> int:
    """Adds each path of a tree such as `a::{b, c::d}` to `found`, and returns the position after the tree."""
    text, line = source[at]
    if text == "{":
        at += 1
        while source[at].text not in ("}", ""):
            at = at + 1 if source[at].text == "," else read_tree(source, at, path, found)
        return at + 1
    if source[at + 1].text == "::" and source[at + 2].text != "<":
        return read_tree(source, at + 2, [*path, text], found)
    is_renamed = source[at + 1].text == "as"
    found.append(Reference([*path, text], line, source[at + 2].text if is_renamed else text))
    return at + (3 if is_renamed else 1)


def absolute(path: list[str], module: list[str]) -> list[str]:
    """The path from the crate's root, for one that is written in `module`."""
    resolved = list(module)
    for part in path:
        if part == "crate":
            resolved = []
        elif part == "super":
            resolved = resolved[:-1]
        elif part != "self":
            resolved.append(part)
    return resolved


def references(file: Path, module: list[str]) -> Iterator[tuple[list[str], Reference]]:
    """Each path that may leave a module of the file, with the module that it is written in.

    Outside the crate's root such a path starts with `crate`, `super` or `self`. In the root, any `use` may be one.
    """
    source = tokens(file.read_text(encoding="utf-8"))
    blocks: list[str | None] = []
    at = 0
    while text := source[at].text:
        inside = [*module, *filter(None, blocks)]
        follows_use = source[at - 1].text == "use"
        starts_path = text in ("crate", "super", "self") and (follows_use or source[at + 1].text == "::")
        if starts_path or (follows_use and not inside):
            found: list[Reference] = []
            at = read_tree(source, at, [], found)
            yield from ((inside, one._replace(path=absolute(one.path, inside))) for one in found)
            continue
        if text == "{":
            blocks.append(source[at - 1].text if source[at - 2].text == "mod" else None)
        elif text == "}":
            blocks.pop()
        at += 1


def module_faults(root: Path, folder: str, layers: str) -> Iterator[str]:
    top = root / folder
    height = {name: number for number, layer in enumerate(layers.split("<")) for name in layer.split()}
    library = tokens((top / "lib.rs").read_text(encoding="utf-8"))
    declared = {name.text for keyword, name in zip(library, library[1:]) if keyword.text == "mod"} - {"tests"}
    for name in sorted(declared - height.keys()):
        yield f"{folder}/lib.rs: the module `{name}` has no layer"
    for name in sorted(height.keys() - declared):
        yield f"{folder}/lib.rs: there is no module `{name}`, which has a layer"

    # `crate::Name` stands for what the root has imported under that name.
    imported = {one.name: one.path[0] for inside, one in references(top / "lib.rs", []) if not inside and one.path}
    for file in files(top, ".rs"):
        module = [part for part in file.relative_to(top).with_suffix("").parts if part != "mod"]
        for inside, (path, line, _) in references(file, [] if module == ["lib"] else module):
            if not inside or inside[0] not in height:
                continue
            first = path[0] if path else "*"
            used = first if first in declared else imported.get(first)
            where = f"{file.relative_to(root)}:{line}: `{inside[0]}` imports `{'::'.join(['crate', *path])}`"
            if used is None or first == "*":
                yield f"{where}, from the crate's root, which is above it"
            elif used != inside[0] and height.get(used, -1) >= height[inside[0]]:
                yield f"{where}, but `{used}` is not below it"


def inclusion_faults(root: Path) -> Iterator[str]:
    """`#[path = "..."]` and `include!("...")` would take the product's source past every other check."""
    for file in files(root, ".rs"):
        source = tokens(file.read_text(encoding="utf-8"))
        for at, (text, line) in enumerate(source):
            before = "".join(token.text for token in source[max(at - 3, 0) : at]) if text.startswith('"') else ""
            if before in ("[path=", ",path=", "include!(") and text.endswith(".rs"):
                target = (file.parent / text[1:]).resolve()
                if any(target.is_relative_to(root / folder) for folder in PRODUCT_FOLDERS):
                    yield f"{file.relative_to(root)}:{line}: includes {target.relative_to(root)}; depend on its crate"


def crate_faults(root: Path, workspace: dict[str, Json]) -> Iterator[str]:
    allowed = {f"outrigger-{name}": [f"outrigger-{low}" for low in lower.split()] for name, lower in CRATES.items()}
    allowed["outrigger"] = list(allowed)
    for name, package in workspace.items():
        manifest = Path(package["manifest_path"]).relative_to(root)
        if manifest.parts[0] == "tests":
            continue
        if name not in allowed:
            yield f"{manifest}: the crate {name} has no place among the crates"
            continue
        for dependency in (one for one in package["dependencies"] if one["kind"] != "dev"):
            used = dependency["name"]
            if used in workspace and used not in allowed[name]:
                yield f"{manifest}: {name} depends on {used}, which is not below it"
            if used in workspace and used not in PUBLIC_CRATES and not dependency["req"].startswith("="):
                yield f"{manifest}: {used} is private, so its version must be pinned with `=`"
            for prefix, users in RESTRICTED_LIBRARIES.items():
                if used.startswith(prefix) and name not in users:
                    yield f"{manifest}: only {' and '.join(users)} may depend on {used}"


if __name__ == "__main__":
    modules = chain.from_iterable(module_faults(ROOT, folder, layers) for folder, layers in LAYERS.items())
    report(
        chain(modules, inclusion_faults(ROOT), crate_faults(ROOT, packages())),
        "move what is shared to a lower layer; tests/tools/checks/layout.py lists the layers",
    )

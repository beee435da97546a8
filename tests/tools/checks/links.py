#!/usr/bin/env python3
"""Fails if a Markdown file has a relative link to a file or a heading that does not exist."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from repository import ROOT, files, report

FENCED_CODE = re.compile(r"^ *(`{3,}|~{3,}).*?^ *\1", re.MULTILINE | re.DOTALL)
INLINE_CODE = re.compile(r"(`+)[^\n]*?\1")
# `[text](target)`, `[label]: target`, and HTML's `href` and `src`.
LINK = re.compile(r"""(?:\]\(<?|^ *\[[^\]^]+\]: +<?|\b(?:href|src)=")([^\s)>"]+)""", re.MULTILINE)
HAS_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*:|//", re.IGNORECASE)


def without_code_blocks(page: Path) -> str:
    return FENCED_CODE.sub(lambda block: "\n" * block[0].count("\n"), page.read_text(encoding="utf-8"))


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub gives to the page's headings, and those written in HTML."""
    text = without_code_blocks(page)
    found = set(re.findall(r'<\w+ (?:id|name)="([^"]+)"', text))
    seen: Counter[str] = Counter()
    for heading in re.findall(r"^#{1,6} +(.*?)[ #]*$", text, re.MULTILINE):
        anchor = re.sub(r"\]\([^)]*\)|[^\w -]", "", heading).lower().replace(" ", "-")
        found.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
        seen[anchor] += 1
    return found


def faults(root: Path) -> Iterator[str]:
    for page in files(root, ".md"):
        text = INLINE_CODE.sub("", without_code_blocks(page))
        for link in LINK.finditer(text):
            if HAS_SCHEME.match(link[1]):
                continue
            path, _, anchor = unquote(link[1]).partition("#")
            target = (root if path.startswith("/") else page.parent) / path.lstrip("/") if path else page
            line = text.count("\n", 0, link.end()) + 1
            if not target.exists():
                yield f"{page.relative_to(root)}:{line}: {link[1]}: no such file"
            elif anchor and target.suffix == ".md" and anchor not in anchors(target):
                yield f"{page.relative_to(root)}:{line}: {link[1]}: no such heading"


if __name__ == "__main__":
    report(faults(ROOT), "these links lead nowhere")

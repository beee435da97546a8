"""Each check fails on what it is there to catch, and passes what is harmless."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
import unittest
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import layout
import links
from api_facts import Api, breaks
from public_api import manifest_facts
from repository import Json


@contextmanager
def tree(texts: dict[str, str]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in texts.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(text)
        yield Path(folder).resolve()


LIBRARY = """
mod private {
    #[derive(Clone)]
    pub struct Opaque { hidden: u8, pub shown: u8 }
    impl Opaque {
        pub const fn new(size: u8) -> Self { loop {} }
        pub fn take<T: Clone>(&self, value: T) -> Open { loop {} }
    }
    pub struct Open { pub first: u8 }
    pub enum Closed { One, Two(u8) }
    #[non_exhaustive] pub enum Growing { Old }
    pub trait Backend { fn needed(&self); fn optional(&self) {} }
}
pub use private::{Backend, Closed, Growing, Opaque, Open};
pub mod inner { pub fn deep() {} pub struct Nested; pub use std::time::Duration; }
"""


class PublicApi(unittest.TestCase):
    @staticmethod
    def facts(source: str, released: frozenset[str] = frozenset()) -> set[str]:
        with tree({"sample.rs": source}) as folder:
            command = "rustdoc sample.rs --edition=2024 --cap-lints=allow -Zunstable-options --output-format=json -o."
            subprocess.run(command.split(), cwd=folder, env={**os.environ, "RUSTC_BOOTSTRAP": "1"}, check=True)
            return Api([json.loads((folder / "sample.json").read_bytes())], released).facts()

    @classmethod
    def setUpClass(cls) -> None:
        cls.released = frozenset(cls.facts(LIBRARY))

    def breaks_after(self, *changes: tuple[str, str]) -> list[str]:
        source = LIBRARY
        for old, new in changes:
            self.assertIn(old, source)
            source = source.replace(old, new)
        return list(breaks(self.released, self.facts(source, self.released)))

    def test_each_break_is_named(self) -> None:
        for old, new, named in [
            ("pub fn deep() {}", "", "fn sample::inner::deep()"),
            ("pub fn take", "fn take", "fn sample::Opaque::take"),
            ("size: u8", "size: u16", "fn sample::Opaque::new(u8)"),
            ("const fn", "fn", "const fn sample::Opaque::new"),
            ("T: Clone", "T: Clone + Send", "fn sample::Opaque::take"),
            ("pub shown", "shown", "field sample::Opaque.shown"),
            ("pub use std::time::Duration;", "", "path sample::inner::Duration"),
            ("#[derive(Clone)]", "", "impl Clone for sample::Opaque"),
            ("hidden: u8", "hidden: std::rc::Rc<u8>", "impl Send for sample::Opaque"),
            ("fn needed(&self);", "fn needed(&self); fn more(&self);", "needs a default: sample::Backend::more"),
            ("fn optional(&self) {}", "fn optional(&self);", "needs a default: sample::Backend::optional"),
            ("fn needed(&self);", "fn needed(&self); fn generic<T>(&self) {}", "dyn sample::Backend"),
            ("trait Backend", "trait Backend: Send", "trait sample::Backend"),
            ("Two(u8)", "Two(u8), Three", "exhaustive sample::Closed "),
            ("Two(u8)", "Two(u8, u8)", "exhaustive sample::Closed::Two(0)"),
            ("pub first: u8", "pub first: u8, second: u8", "exhaustive sample::Open "),
            ("pub struct Open", "#[non_exhaustive] pub struct Open", "exhaustive sample::Open "),
            ("pub enum Closed", "#[non_exhaustive] pub enum Closed", "exhaustive sample::Closed "),
        ]:
            with self.subTest(named):
                self.assertIn(named, "\n".join(self.breaks_after((old, new))))

    def test_private_changes_and_additions_pass(self) -> None:
        changes = [
            ("private", "renamed"),
            ("size: u8", "length: u8"),
            ("hidden: u8", "other: String, pub added: u8"),
            ("<T: Clone>(&self, value: T) -> Open", "<T>(&self, value: T) -> Open where T: Clone"),
            ("derive(Clone)", "derive(Clone, Debug)"),
            ("{ Old }", "{ Old, New }"),
            ("fn needed(&self);", "fn needed(&self) {} fn more(&self) {}"),
            ("pub mod inner", "pub use inner::Nested; pub trait New { fn needed(); } pub mod inner"),
        ]
        self.assertEqual(self.breaks_after(*changes), [])

    def test_features_and_shared_libraries_are_facts(self) -> None:
        dependencies = [{"name": name, "kind": None, "req": "^0.29.1"} for name in ("shared", "unseen")]
        package = {"name": "a", "features": {"default": ["b"], "b": ["dep:c"]}, "dependencies": dependencies}
        self.assertCountEqual(
            manifest_facts(package, {"shared"}),
            ["feature a/default", "feature a/default enables b", "feature a/b", "library shared 0.29"],
        )


class Layout(unittest.TestCase):
    LIB = "mod low; mod left; mod right; pub use right::Thing; pub use other_crate::Foreign; fn helper() {}"

    def faults(self, file: str, source: str) -> list[str]:
        with tree({"src/lib.rs": self.LIB, f"src/{file}": source}) as root:
            return list(layout.module_faults(root, "src", "low < left right"))

    def test_each_way_upward_fails(self) -> None:
        for file, source in [
            ("low.rs", "use crate::left::A;"),
            ("left.rs", "use crate::{low::A, right::{self as b}};"),
            ("low/mod.rs", "use super::left;"),
            ("low/deep.rs", "use super::{a, super::left};"),
            ("low.rs", "fn f() { let c = '\"'; crate::left::g::<u8>(); }"),
            ("low.rs", "mod tests { fn f() {} } use super::left;"),
            ("low.rs", "macro_rules! m { () => { $crate::left::f() } }"),
            ("low.rs", '#[serde(with = "crate::left::f")] struct A;'),
            ("left.rs", "use crate::Thing;"),
            ("low.rs", "use crate::helper;"),
            ("low.rs", "use crate::*;"),
            ("low.rs", "use crate as top;"),
            ("lib.rs", self.LIB + " mod stray;"),
        ]:
            with self.subTest(source):
                self.assertEqual(len(self.faults(file, source)), 1)

    def test_what_stays_below_passes(self) -> None:
        source = """use crate::{Foreign, left::a, low}; use super::right; // crate::right
            pub(crate) fn f<'a>(a: &'a str) { r#"see " crate::right"#; } mod tests { use super::super::right; }"""
        self.assertEqual(self.faults("left/deep.rs", source), [])

    def test_only_the_products_source_may_not_be_included(self) -> None:
        with tree({"tests/a.rs": '#[path = "../examples/a.rs"] mod a;\n#[path = "../api/src/b.rs"] mod b;'}) as root:
            faults = list(layout.inclusion_faults(root))
        self.assertEqual(faults, ["tests/a.rs:2: includes api/src/b.rs; depend on its crate"])

    def test_crates_depend_downward(self) -> None:
        def faults(name: str, used: str, req: str = "=1", kind: str | None = None) -> int:
            workspace: dict[str, Json] = {
                other: {"manifest_path": f"/{other}/Cargo.toml", "dependencies": []}
                for other in ("outrigger-fs", "outrigger-local", name)
            }
            workspace[name]["dependencies"] = [{"name": used, "req": req, "kind": kind}]
            return len(list(layout.crate_faults(Path("/"), workspace)))

        self.assertEqual(faults("outrigger-local", "outrigger-fs"), 0)
        self.assertEqual(faults("outrigger-local", "outrigger-fs", req="^1"), 1)
        self.assertEqual(faults("outrigger-fs", "outrigger-local"), 1)
        self.assertEqual(faults("outrigger-fs", "outrigger-local", kind="dev"), 0)
        self.assertEqual([faults(name, "kube") for name in ("outrigger", "outrigger-local")], [0, 1])
        self.assertEqual(faults("outrigger-new", "serde"), 1)


class Links(unittest.TestCase):
    def test_only_broken_links_fail(self) -> None:
        page = "# Top\n[a](docs/b.md#a-pods-way) [b](#top) [c](https://a.example/x) `[d](code.md)` [e](docs/b.md#top-1)"
        broken = "\n```\n# Comment\n[f](code.md)\n```\n[g](gone.md) [h](#comment)"
        with tree({"a.md": page + broken, "docs/b.md": "# Top\n## A `pod`'s way\n## Top"}) as root:
            faults = list(links.faults(root))
        self.assertEqual(faults, ["a.md:7: gone.md: no such file", "a.md:7: #comment: no such heading"])

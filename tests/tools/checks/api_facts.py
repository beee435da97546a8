"""Turns rustdoc's JSON into facts that a program may rely on, one to a line.

A fact that stops being true breaks some program, and a new fact breaks none. The exception is a line that starts with
`required`: a trait that requires one more item breaks its implementations.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from repository import Json
from rustdoc_types import Printer, variant

# Programs cannot name these on stable Rust.
UNSTABLE_TRAITS = ("Freeze", "UnsafeUnpin", "TrivialClone")
KEYWORDS = {"module": "mod", "function": "fn", "type_alias": "type", "constant": "const"}


class Api:
    """The API of several crates. `released` holds the facts of a release, whose names for items are preferred."""

    def __init__(self, documents: list[Json], released: frozenset[str] = frozenset()) -> None:
        self.exports = [export for document in documents for export in exports(document)]
        self.crates = {root_of(document)["name"] for document in documents}
        # Other crates whose items the API has in it.
        self.libraries: set[str] = set()
        paths = defaultdict(list)
        for path, document, item_id in self.exports:
            if item_of(document, item_id):
                paths[definition(document, item_id)].append(path)
        # An item goes by one of its public paths. A new, shorter path to it must not change that.
        known = {fact.split()[1] for fact in released if fact.startswith("path ") and " = " not in fact}
        self.names = {
            item: min(all_paths, key=lambda path: (path not in known, path.count("::"), path))
            for item, all_paths in paths.items()
        }

    def name_of(self, document: Json, item_id: int) -> str:
        kind, *path = item = definition(document, item_id)
        if item in self.names:
            return self.names[item]
        if path[0] in self.crates:
            return f"(unnameable {kind})"
        if path[0] in ("core", "alloc", "std"):
            return path[-1] if path[-1] not in ("Error", "Result", "Write") else f"std::{path[1]}::{path[-1]}"
        self.libraries.add(path[0])
        # A library may move an item between its private modules too.
        return "::".join([*path[:-1][:2], path[-1]])

    def facts(self) -> set[str]:
        found = set()
        for path, document, item_id in self.exports:
            name = self.name_of(document, item_id)
            found.add(f"path {path}" if name == path else f"path {path} = {name}")
            if name == path:
                printer = Printer(lambda item_id, document=document: self.name_of(document, item_id))
                found.update(Describer(document, printer).item(path, item_of(document, item_id)))
        return found


def root_of(document: Json) -> Json:
    return document["index"][str(document["root"])]


def item_of(document: Json, item_id: int) -> Json | None:
    """The item, if the document's own crate defines it."""
    item = document["index"].get(str(item_id))
    return item if item and item["crate_id"] == 0 else None


def definition(document: Json, item_id: int) -> tuple[str, ...]:
    """The item's kind and where it is defined, private modules included. It is the same in every crate's document."""
    summary = document["paths"][str(item_id)]
    return (summary["kind"], *summary["path"])


def exports(document: Json) -> Iterator[tuple[str, Json, int]]:
    """Each public path of a crate, with the id of the item that it leads to."""

    def members(path: str, module: Json, around: tuple[int, ...]) -> Iterator[tuple[str, Json, int]]:
        inner = variant(module["inner"])[1]
        for member_id in inner["items"] if "items" in inner else inner["variants"]:
            member = document["index"][str(member_id)]
            use = member["inner"].get("use", {"name": member["name"], "id": member_id, "is_glob": False})
            target = item_of(document, use["id"])
            if use["is_glob"] and not target:
                yield f"{path}::*", document, use["id"]
            elif use["is_glob"]:
                yield from members(path, target, (*around, use["id"])) if use["id"] not in around else ()
            else:
                yield f"{path}::{use['name']}", document, use["id"]
                if target and "module" in target["inner"] and use["id"] not in around:
                    yield from members(f"{path}::{use['name']}", target, (*around, use["id"]))

    yield root_of(document)["name"], document, document["root"]
    yield from members(root_of(document)["name"], root_of(document), (document["root"],))


class Describer:
    """Gives the facts about the items of one crate."""

    def __init__(self, document: Json, printer: Printer) -> None:
        self.document, self.printer = document, printer

    def all(self, ids: list[int | None]) -> list[Json]:
        return [self.document["index"][str(one)] for one in ids if one is not None]

    def item(self, path: str, item: Json, context: str = "") -> Iterator[str]:
        kind, inner = variant(item["inner"])
        has_generics = isinstance(inner, dict) and "generics" in inner
        parameters, where = self.printer.generics(inner["generics"]) if has_generics else ("", "")
        head = f"{KEYWORDS.get(kind, kind)} {path}{parameters}"
        if kind == "function":
            qualifiers = "".join(f"{word} " for word in ("async", "unsafe") if inner["header"][f"is_{word}"])
            yield f"{qualifiers}{head}{self.printer.signature(inner['sig'])}{where}{context}"
            if inner["header"]["is_const"]:
                yield f"const fn {path}"
        elif kind in ("type_alias", "assoc_type", "constant", "assoc_const", "static"):
            bounds = f": {self.printer.bounds(inner['bounds'])}" if inner.get("bounds") else ""
            value = f" = {self.printer.type(inner['type'])}" if inner["type"] else ""
            yield f"{head}{bounds}{value}{where}{context}"
        elif kind == "trait":
            bounds = f": {self.printer.bounds(inner['bounds'])}" if inner["bounds"] else ""
            yield f"{'unsafe ' * inner['is_unsafe']}{head}{bounds}{where}"
            yield from self.trait(path, inner)
        elif kind == "struct":
            yield head + where
            yield from self.fields(path, item, inner["kind"])
            yield from self.implementations(path, inner["impls"])
        elif kind == "enum":
            yield head + where
            yield from self.enum(path, item)
            yield from self.implementations(path, inner["impls"])
        elif kind in ("module", "macro", "variant"):
            yield head
        else:
            raise ValueError(f"{path} is a kind of item that this check does not know: {kind}")

    def trait(self, path: str, trait: Json) -> Iterator[str]:
        if trait["is_dyn_compatible"]:
            yield f"dyn {path}"
        for member in self.all(trait["items"]):
            yield from self.item(f"{path}::{member['name']}", member)
            kind, inner = variant(member["inner"])
            if not inner[{"function": "has_body", "assoc_type": "type", "assoc_const": "value"}[kind]]:
                yield f"required {path}::{member['name']}"
        yield from self.implementations(path, trait["implementations"])

    def enum(self, path: str, item: Json) -> Iterator[str]:
        enum = item["inner"]["enum"]
        variants = self.all(enum["variants"])
        if "non_exhaustive" not in item["attrs"] and not enum["has_stripped_variants"]:
            # In their order, on which casts and a derived `Ord` depend.
            yield f"exhaustive {path} {{{', '.join(one['name'] for one in variants)}}}"
        for one in variants:
            name, inner = f"{path}::{one['name']}", one["inner"]["variant"]
            yield f"variant {name}" + (f" = {inner['discriminant']['value']}" if inner["discriminant"] else "")
            yield from self.fields(name, one, inner["kind"])

    def fields(self, path: str, item: Json, shape: Json | str) -> Iterator[str]:
        kind, inner = variant(shape)
        ids = inner["fields"] if isinstance(inner, dict) else inner or []
        has_private = inner["has_stripped_fields"] if isinstance(inner, dict) else None in ids
        fields = self.all(ids)
        for field in fields:
            yield f"field {path}.{field['name']}: {self.printer.type(field['inner']['struct_field'])}"
        if "non_exhaustive" not in item["attrs"] and not has_private:
            names = ", ".join(sorted(field["name"] for field in fields))
            yield f"exhaustive {path}" + ("" if inner is None else f"({names})" if kind == "tuple" else f" {{{names}}}")

    def implementations(self, path: str, ids: list[int | None]) -> Iterator[str]:
        for block in (item["inner"]["impl"] for item in self.all(ids)):
            trait = block["trait"]
            # A copy of a blanket implementation follows from the other facts.
            if block["blanket_impl"] or block["is_negative"] or (trait and trait["path"].endswith(UNSTABLE_TRAITS)):
                continue
            parameters, where = self.printer.generics(block["generics"])
            subject = self.printer.type(block["for"])
            if not trait:
                context = f" in impl{parameters} {subject}{where}" if subject != path else ""
                for member in self.all(block["items"]):
                    yield from self.item(f"{path}::{member['name']}", member, context)
                continue
            types = [member for member in self.all(block["items"]) if "assoc_type" in member["inner"]]
            body = "".join(sorted(f"; {fact}" for member in types for fact in self.item(member["name"], member)))
            fact = f"impl{parameters} {self.printer.path(trait)} for {subject}{where}{body}"
            if "(unnameable" not in self.printer.path(trait) + subject:
                yield fact


def breaks(released: frozenset[str], current: set[str]) -> Iterator[str]:
    """How `current` breaks a program that was written against `released`."""
    for fact in sorted(released - current):
        if not fact.startswith("required "):
            yield f"no longer true: {fact}"
    for fact in sorted(current - released):
        if fact.startswith("required ") and f"path {fact.split()[1].rpartition('::')[0]}" in released:
            yield f"needs a default: {fact.split()[1]}"

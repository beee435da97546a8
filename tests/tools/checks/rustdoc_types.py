"""Writes the types and signatures of rustdoc's JSON as text that does not depend on private names."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from repository import Json


def variant(value: Json | str) -> tuple[str, Any]:
    """The name and content of an enum's variant, as serde writes it."""
    return (value, None) if isinstance(value, str) else next(iter(value.items()))


def angled(parts: Iterable[str]) -> str:
    text = ", ".join(parts)
    return f"<{text}>" if text else ""


class Printer:
    """`name_of` gives the name of the item with an id. A function's parameters are written without their names."""

    def __init__(self, name_of: Callable[[int], str]) -> None:
        self.name_of = name_of

    def type(self, value: Json | str) -> str:
        kind, inner = variant(value)
        if kind in ("generic", "primitive"):
            return inner
        if kind == "resolved_path":
            return self.path(inner)
        if kind == "borrowed_ref":
            lifetime = f"{inner['lifetime']} " if inner["lifetime"] not in (None, "'_") else ""
            return f"&{lifetime}{'mut ' * inner['is_mutable']}{self.type(inner['type'])}"
        if kind == "raw_pointer":
            return f"*{'mut' if inner['is_mutable'] else 'const'} {self.type(inner['type'])}"
        if kind == "tuple":
            return f"({', '.join(map(self.type, inner))})"
        if kind == "slice":
            return f"[{self.type(inner)}]"
        if kind == "array":
            return f"[{self.type(inner['type'])}; {inner['len']}]"
        if kind == "impl_trait":
            return f"impl {self.bounds(inner)}"
        if kind == "dyn_trait":
            traits = sorted(self.path(one["trait"]) for one in inner["traits"])
            return f"dyn {' + '.join(filter(None, [*traits, inner['lifetime']]))}"
        if kind == "function_pointer":
            return f"fn{self.signature(inner['sig'])}"
        if kind == "qualified_path":
            return f"{self.type(inner['self_type'])}::{inner['name']}{self.arguments(inner['args'])}"
        raise ValueError(f"rustdoc wrote a kind of type that this check does not know: {kind}")

    def path(self, path: Json) -> str:
        return self.name_of(path["id"]) + self.arguments(path["args"])

    def arguments(self, arguments: Json | None) -> str:
        if arguments is None:
            return ""
        kind, inner = variant(arguments)
        if kind == "parenthesized":
            return self.call(map(self.type, inner["inputs"]), inner["output"])
        constraints = (one["name"] + self.binding(one["binding"]) for one in inner["constraints"])
        return angled([*map(self.term, inner["args"]), *constraints])

    def term(self, term: Json) -> str:
        kind, inner = variant(term)
        if kind == "type":
            return self.type(inner)
        return inner if kind == "lifetime" else inner["expr"]

    def binding(self, binding: Json) -> str:
        kind, inner = variant(binding)
        return f" = {self.term(inner)}" if kind == "equality" else f": {self.bounds(inner)}"

    def bounds(self, bounds: list[Json]) -> str:
        return " + ".join(sorted(map(self.bound, bounds)))

    def bound(self, bound: Json) -> str:
        kind, inner = variant(bound)
        if kind == "trait_bound":
            return "?" * (inner["modifier"] == "maybe") + self.path(inner["trait"])
        return inner if kind == "outlives" else f"use<{', '.join(variant(one)[1] for one in inner)}>"

    def call(self, inputs: Iterable[str], output: Json | None) -> str:
        return f"({', '.join(inputs)})" + (f" -> {self.type(output)}" if output else "")

    def signature(self, signature: Json) -> str:
        inputs = (("self: " if name == "self" else "") + self.type(one) for name, one in signature["inputs"])
        return self.call(inputs, signature["output"])

    def generics(self, generics: Json) -> tuple[str, str]:
        """The parameters, and a `where` clause with all bounds, wherever the source has them."""
        parameters, bounds = [], []
        for parameter in generics["params"]:
            name, (kind, inner) = parameter["name"], variant(parameter["kind"])
            if kind == "lifetime":
                parameters.append(name)
                bounds += [f"{name}: {other}" for other in inner["outlives"]]
            elif kind == "const":
                parameters.append(f"const {name}: {self.type(inner['type'])}")
            elif not inner["is_synthetic"]:
                parameters.append(f"{name} = {self.type(inner['default'])}" if inner["default"] else name)
                bounds += [f"{name}: {self.bound(bound)}" for bound in inner["bounds"]]
        for kind, inner in map(variant, generics["where_predicates"]):
            if kind == "bound_predicate":
                bounds += [f"{self.type(inner['type'])}: {self.bound(bound)}" for bound in inner["bounds"]]
            else:
                bounds += [f"{inner['lifetime']}: {other}" for other in inner["outlives"]]
        return angled(parameters), f" where {', '.join(sorted(set(bounds)))}" if bounds else ""

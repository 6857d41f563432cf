"""Keeps a reply that follows one branch of a `oneOf` from matching another as well."""

from dataclasses import dataclass
from itertools import permutations
from typing import Any

from puna.engine.grammar import UnenforceableError
from puna.engine.grammar.references import Schema, of_type, subschemas_of

ADVICE = "use anyOf, or give the branches a required key that tells them apart"
_UNIONS = ("oneOf", "anyOf")
_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}


def partings(root: Schema, branches: list[Any]) -> list[Schema]:
    """The keys that each branch must require or forbid to match no other.

    llguidance cannot judge this: it sees objects closed, which parts branches that overlap.
    """
    shapes = [_shape(root, each, set()) for each in branches]
    demands: list[Schema] = [{} for _ in shapes]
    for (i, one), (j, other) in permutations(enumerate(shapes), 2):
        if not (one.values.excludes(other.values) or one.part_from(other, demands[i])):
            raise UnenforceableError(
                f"oneOf: a value of branch {i + 1} could also match branch {j + 1}; {ADVICE}"
            )
    return demands


@dataclass(frozen=True, slots=True)
class _Values:
    """Each is empty if the schema does not say."""

    types: set[str]
    listed: list[Any]

    def excludes(self, other: "_Values") -> bool:
        if self.listed and other.listed:
            return not any(value in other.listed for value in self.listed)
        return bool(self.types and other.types and self.types.isdisjoint(other.types))


@dataclass(frozen=True, slots=True)
class _Shape:
    values: _Values
    keys: dict[str, _Values]
    required: set[str]
    is_closed: bool  # by its author

    @property
    def is_object(self) -> bool:
        return self.values.types <= {"object"}

    def part_from(self, other: "_Shape", demand: Schema) -> bool:
        """Add to `demand` what keeps an object of this shape from being one of the other."""
        if not self.is_object:
            return False
        if not self.values.types:
            demand["type"] = "object"
        shared = (key for key in self.keys if key in other.keys)
        telling = [key for key in shared if self.keys[key].excludes(other.keys[key])]
        if other.is_closed:
            telling += sorted(self.required - other.keys.keys())
        if (self.required | other.required).intersection(telling):
            return True
        if foreign := other.required - self.required - self.keys.keys():
            demand.setdefault("properties", {})[min(foreign)] = False
        elif telling:  # pydantic does not require a discriminator that has a default
            demand["required"] = sorted({*demand.get("required", ()), telling[0]})
        return bool(foreign or telling)


def _shape(root: Schema, schema: Any, seen: set[int]) -> _Shape:
    parts = subschemas_of(root, schema, ("allOf",))
    unions = [union for part in parts for key in _UNIONS if (union := of_type(part, key, list))]
    if unions and id(unions[0]) not in seen and not any("properties" in part for part in parts):
        seen.add(id(unions[0]))
        inner = [_shape(root, each, seen) for each in unions[0]]
        if all(each.keys and each.is_object for each in inner):
            return _common_shape(inner)
    properties = (pair for part in parts for pair in of_type(part, "properties", dict).items())
    keys = {key: _values(root, value) for key, value in properties}
    named = (key for part in parts for key in of_type(part, "required", list))
    required = {key for key in named if isinstance(key, str)}
    is_closed = any(
        part.get("additionalProperties") is False and "patternProperties" not in part
        for part in parts
    )
    return _Shape(_values(root, schema), keys, required, is_closed)


def _common_shape(shapes: list[_Shape]) -> _Shape:
    """Of a union of objects, which is itself a branch."""

    def values(key: str) -> _Values:
        lists = [shape.keys[key].listed if key in shape.keys else [] for shape in shapes]
        return _Values(set(), [each for listed in lists for each in listed] if all(lists) else [])

    names = dict.fromkeys(key for shape in shapes for key in shape.keys)
    return _Shape(
        _Values({"object"} if all(shape.values.types for shape in shapes) else set(), []),
        {key: values(key) for key in names},
        set.intersection(*(shape.required for shape in shapes)),
        all(shape.is_closed for shape in shapes),
    )


def _values(root: Schema, schema: Any) -> _Values:
    parts = subschemas_of(root, schema, ("allOf",))
    named = (of_type(part, "type", list) or [part["type"]] for part in parts if part.get("type"))
    types = {"number" if each == "integer" else str(each) for names in named for each in names}
    listed = [part["const"] for part in parts if "const" in part]
    listed += [each for part in parts for each in of_type(part, "enum", list)]
    return _Values(types or {_TYPES.get(type(each), "number") for each in listed}, listed)

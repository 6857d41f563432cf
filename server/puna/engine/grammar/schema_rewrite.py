"""Rewrites a JSON Schema to what its author expects of a reply: closed objects, and a `oneOf` whose
branches cannot overlap, where a key can tell them apart.
"""

import json
from dataclasses import dataclass
from itertools import permutations
from typing import Any

from puna.engine.grammar.json_schema import (
    BRANCHES,
    Schema,
    UnenforceableError,
    of_type,
    resolve,
    restated,
    subschemas_of,
)
from puna.limits import MAX_OPTIONAL_PROPERTIES

_UNIONS = ("oneOf", "anyOf")
_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}

_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties")
# Up to this many `oneOf` branches are compared in pairs. A larger one is read as `anyOf`.
_MAX_BRANCHES = 256
_KEY_COUNTS = ("minProperties", "maxProperties")
_COPY = "puna-copy-"


def discriminators(root: Schema, branches: list[Any]) -> list[Schema]:
    """The keys that each branch must require or forbid, so that it matches no other branch.

    llguidance cannot judge this: it sees the objects after they are closed, which hides overlaps.
    If no keys can do it, none are demanded, and the check of the finished value finds an overlap.
    """
    demands: list[Schema] = [{} for _ in branches]
    shapes = [_shape(root, each, set()) for each in branches if len(branches) <= _MAX_BRANCHES]
    for (i, one), (_, other) in permutations(enumerate(shapes), 2):
        if not (one.values.excludes(other.values) or one.discriminate_from(other, demands[i])):
            return [{} for _ in branches]
    return demands


@dataclass(frozen=True, slots=True)
class _Values:
    """The types and the listed values that a schema allows. Each is empty if it does not say."""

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
    is_closed: bool  # This is true only if the schema's author closed it.

    @property
    def is_object(self) -> bool:
        return self.values.types <= {"object"}

    def discriminate_from(self, other: "_Shape", demand: Schema) -> bool:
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
        elif telling:  # pydantic does not require a discriminator that has a default.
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
    """The shape of a union of objects that is itself a branch."""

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


def tightened(schema: Schema) -> Schema:
    """Rewrite a schema so that an object with `properties` takes no other keys by default."""
    rewriter = _Rewriter(schema)
    result: Schema = rewriter.rewrite(schema)
    if rewriter.copies:
        result["$defs"] = result.get("$defs", {}) | rewriter.copies
    return result


class _Rewriter:
    def __init__(self, root: Schema) -> None:
        self.copies: Schema = {}
        self._root = root
        self._copy_names: dict[str, str] = {}

    def rewrite(self, schema: Any, *, is_branch: bool = False) -> Any:
        """A branch lists only some of an object's keys, so it stays open and its parent closes."""
        if isinstance(schema, list):
            return [self.rewrite(each, is_branch=is_branch) for each in schema]
        if not isinstance(schema, dict):
            return schema
        is_joined = is_branch or _sources_of_keys(schema) > 1
        result = restated(self._root, schema)
        if of_type(result, "oneOf", list) and "anyOf" not in result:
            result["anyOf"] = self._discriminated(result.pop("oneOf"), is_joined)
        for key, value in result.items():
            if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
                result[key] = {name: self.rewrite(each) for name, each in value.items()}
            # An `anyOf` that was made above is already rewritten.
            elif key in _SCHEMAS or (key in BRANCHES and key in schema):
                result[key] = self.rewrite(value, is_branch=is_joined and key in BRANCHES)
            elif key == "$ref" and is_joined and resolve(self._root, value) is not None:
                result[key] = self._copy({"$ref": value}, {}, is_branch=True)
        if not is_branch and (is_joined or "properties" in schema):
            _close(result, subschemas_of(self._root, schema))
        if of_type(result, "properties", dict).keys() - _required(result) or is_branch:
            # A grammar cannot count optional keys.
            result = {key: value for key, value in result.items() if key not in _KEY_COUNTS}
        _check_width(result)
        return result

    def _discriminated(self, branches: list[Any], is_joined: bool) -> list[Any]:
        return [
            {"$ref": self._copy(branch, demand, is_branch=is_joined)}
            if demand
            else self.rewrite(branch, is_branch=is_joined)
            for branch, demand in zip(branches, discriminators(self._root, branches), strict=True)
        ]

    def _copy(self, schema: Schema, demand: Schema, *, is_branch: bool) -> str:
        """A reference to the schema with a further demand. It is made once, as it may recur."""
        key = json.dumps([schema, demand, is_branch])
        if key not in self._copy_names:
            name = self._copy_names[key] = f"{_COPY}{len(self._copy_names)}"
            target = resolve(self._root, schema["$ref"]) if schema.keys() == {"$ref"} else None
            own = self.rewrite(schema if target is None else target, is_branch=is_branch)
            self.copies[name] = _with_demand(own, demand) if demand else own
        return f"#/$defs/{self._copy_names[key]}"


def _with_demand(schema: Schema, demand: Schema) -> Schema:
    """Merge the demand in directly, as llguidance rejects `allOf` on a recursive schema."""
    result = schema | demand
    if "properties" in demand:
        result["properties"] = of_type(schema, "properties", dict) | demand["properties"]
    if "required" in demand:
        result["required"] = [*of_type(schema, "required", list), *demand["required"]]
    return result


def _required(schema: Schema) -> set[str]:
    return {name for name in of_type(schema, "required", list) if isinstance(name, str)}


def _check_width(schema: Schema) -> None:
    """Refuse too many optional properties, as compile time grows with their square."""
    count = len(of_type(schema, "properties", dict).keys() - _required(schema))
    if count > MAX_OPTIONAL_PROPERTIES:
        raise UnenforceableError(
            f"properties: an object has {count} optional ones, which is over the limit of "
            f"{MAX_OPTIONAL_PROPERTIES}"
        )


def _sources_of_keys(schema: Schema) -> int:
    own = sum(key in schema for key in ("properties", "$ref", "anyOf", "oneOf"))
    return own + len(of_type(schema, "allOf", list))


def _close(schema: Schema, parts: list[Schema]) -> None:
    if not isinstance(schema.get("properties", {}), dict):
        return  # llguidance reports it.
    if not any("properties" in part for part in parts):
        return
    if not any("type" in part for part in parts):
        schema["type"] = "object"
    names = [name for part in parts for name in of_type(part, "properties", dict)]
    names += [name for part in parts for name in of_type(part, "required", list)]
    keys = dict.fromkeys((name for name in names if isinstance(name, str)), True)
    if any(_wants_other_keys(part, len(keys)) for part in parts):
        return
    # Otherwise it is false, and applies to the schema's own `properties`.
    if "additionalProperties" not in schema:
        schema["properties"] = keys | schema.get("properties", {})
        schema["additionalProperties"] = False
    if of_type(schema, "maxProperties", int) >= len(keys):
        schema.pop("maxProperties", None)


def _wants_other_keys(schema: Schema, named: int) -> bool:
    return (
        schema.get("additionalProperties", False) is not False
        or schema.get("unevaluatedProperties") is True
        or "patternProperties" in schema
        or of_type(schema, "minProperties", int) > named
    )

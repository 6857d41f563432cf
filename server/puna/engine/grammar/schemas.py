"""Rewrites a JSON Schema to what its author expects of a reply. Whatever matches stays valid."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_BRANCHES = ("allOf", "anyOf", "oneOf")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties")
# Any other format is an annotation, as JSON Schema makes them all by default.
_ENFORCED_FORMATS = (
    "date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid",
)  # fmt: skip
# Generators write these, and they rule nothing out.
_IDLE: dict[str, tuple[object, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    "unevaluatedProperties": (True, False),  # an object with properties is closed anyway
}
_OPEN_COPY = "puna-open-"


class OverlapError(Exception):
    """A reply that keeps to one branch of a `oneOf` could match another as well."""


def tightened(schema: Schema) -> Schema:
    """An object with `properties` takes no other keys, unless its schema speaks of them."""
    rewriter = _Rewriter(schema)
    result: Schema = rewriter.rewrite(schema)
    if rewriter.open_copies:
        result["$defs"] = result.get("$defs", {}) | rewriter.open_copies
    return result


class _Rewriter:
    def __init__(self, root: Schema) -> None:
        self.open_copies: Schema = {}
        self._root = root
        self._copy_names: dict[str, str] = {}

    def rewrite(self, schema: Any, *, is_branch: bool = False) -> Any:
        """A branch gives only some of an object's keys, so the whole is closed and it is not."""
        if isinstance(schema, list):
            return [self.rewrite(each, is_branch=is_branch) for each in schema]
        if not isinstance(schema, dict):
            return schema
        if not is_branch:
            self._refuse_overlap(schema)
        is_joined = is_branch or _sources_of_keys(schema) > 1
        result = {key: value for key, value in schema.items() if _matters(schema, key)}
        for key, value in result.items():
            if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
                result[key] = {name: self.rewrite(each) for name, each in value.items()}
            elif key in _SCHEMAS or key in _BRANCHES:
                result[key] = self.rewrite(value, is_branch=is_joined and key in _BRANCHES)
            elif key == "$ref" and is_joined:
                result[key] = self._open_copy(value)
        if not is_branch and (is_joined or "properties" in schema):
            _close(result, list(self._parts(schema, set())))
        return result

    def _refuse_overlap(self, schema: Schema) -> None:
        """llguidance sees the branches closed, which can part two that their author did not."""
        if _sources_of_keys(schema) > 1:  # they stay open
            return
        branches = [list(self._parts(each, set())) for each in _of_type(schema, "oneOf", list)]
        shapes = [self._shape(parts) for parts in branches]
        for (one, own), (two, other) in permutations(enumerate(shapes, 1), 2):
            if own.kinds and other.kinds and own.may_pass_for(other):
                raise OverlapError(
                    f"oneOf: an object of branch {one} could also match branch {two}; "
                    "use anyOf, or give the branches a required key that tells them apart"
                )

    def _shape(self, parts: list[Schema]) -> "_Shape":
        if any("anyOf" in part or "oneOf" in part for part in parts):
            return _Shape({}, set(), is_open=False)
        kinds = {
            key: self._possible(value)
            for part in parts
            for key, value in _of_type(part, "properties", dict).items()
        }
        required = (key for part in parts for key in _of_type(part, "required", list))
        is_open = all(part.get("additionalProperties") is not False for part in parts)
        return _Shape(kinds, {key for key in required if isinstance(key, str)}, is_open)

    def _possible(self, schema: Any) -> "_Possible":
        parts = list(self._parts(schema, set()))
        named = (part["type"] for part in parts if "type" in part)
        types = {str(each) for one in named for each in (one if isinstance(one, list) else [one])}
        values = [part["const"] for part in parts if "const" in part]
        values += [each for part in parts for each in _of_type(part, "enum", list)]
        return _Possible({"number" if each == "integer" else each for each in types}, values)

    def _open_copy(self, reference: Any) -> Any:
        if (target := self._resolve(reference)) is None:
            return reference
        if reference not in self._copy_names:
            name = self._copy_names[reference] = f"{_OPEN_COPY}{len(self._copy_names)}"
            self.open_copies[name] = self.rewrite(target, is_branch=True)
        return f"#/$defs/{self._copy_names[reference]}"

    def _parts(self, schema: Any, seen: set[int]) -> Iterator[Schema]:
        """All the schemas that may describe the same value as this one."""
        if not isinstance(schema, dict) or id(schema) in seen:
            return
        seen.add(id(schema))
        yield from self._parts(self._resolve(schema.get("$ref")), seen)
        yield schema
        for key in _BRANCHES:
            for branch in _of_type(schema, key, list):
                yield from self._parts(branch, seen)

    def _resolve(self, reference: Any) -> Any:
        if not (isinstance(reference, str) and (reference + "/").startswith("#/")):
            return None
        target: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            try:
                target = target[int(key) if isinstance(target, list) else key]
            except (LookupError, TypeError, ValueError):
                return None  # llguidance names it
        return target


@dataclass(frozen=True, slots=True)
class _Possible:
    """The types and the values that a schema lists. Either is empty if it does not say."""

    types: set[str]
    values: list[Any]

    def excludes(self, other: "_Possible") -> bool:
        if self.values and other.values:
            return not any(value in other.values for value in self.values)
        return bool(self.types and other.types and self.types.isdisjoint(other.types))


@dataclass(frozen=True, slots=True)
class _Shape:
    kinds: dict[str, _Possible]
    required: set[str]
    is_open: bool

    def may_pass_for(self, other: "_Shape") -> bool:
        if not other.is_open or not other.required <= self.required | self.kinds.keys():
            return False
        telling = (self.required | other.required) & self.kinds.keys() & other.kinds.keys()
        return not any(self.kinds[key].excludes(other.kinds[key]) for key in telling)


def _matters(schema: Schema, key: str) -> bool:
    value = schema[key]
    if key == "format":
        return value in _ENFORCED_FORMATS
    if key == "unevaluatedProperties" and value is False and "properties" not in schema:
        return True
    return key != "x-guidance" and value not in _IDLE.get(key, ())


def _sources_of_keys(schema: Schema) -> int:
    own = sum(key in schema for key in ("properties", "$ref", "anyOf", "oneOf"))
    return own + len(_of_type(schema, "allOf", list))


def _close(schema: Schema, parts: list[Schema]) -> None:
    if not isinstance(schema.get("properties", {}), dict):
        return  # llguidance names it
    if not any("properties" in part for part in parts):
        return
    if not any("type" in part for part in parts):
        schema["type"] = "object"
    names = [name for part in parts for name in _of_type(part, "properties", dict)]
    names += [name for part in parts for name in _of_type(part, "required", list)]
    keys = dict.fromkeys((name for name in names if isinstance(name, str)), True)
    if any(_wants_other_keys(part, len(keys)) for part in parts):
        return
    if "additionalProperties" in schema:  # false, and then only about its own `properties`
        return
    schema["properties"] = keys | schema.get("properties", {})
    schema["additionalProperties"] = False


def _wants_other_keys(schema: Schema, named: int) -> bool:
    return (
        schema.get("additionalProperties", False) is not False
        or schema.get("unevaluatedProperties") is True
        or "patternProperties" in schema
        or _of_type(schema, "minProperties", int) > named
    )


def _of_type(schema: Schema, key: str, kind: type) -> Any:
    """The keyword's value, or an empty one if it is absent or malformed."""
    value = schema.get(key)
    return value if isinstance(value, kind) else kind()

"""Whether a reply that keeps to one branch of a `oneOf` can match another as well."""

from dataclasses import dataclass
from itertools import combinations, permutations
from typing import Any

from puna.engine.grammar import UnenforceableError
from puna.engine.grammar.references import Schema, of_type, parts_of

ADVICE = "use anyOf, or give the branches a required key that tells them apart"
_MOST_BRANCHES = 256  # that are compared here, pair by pair


def are_exclusive(root: Schema, schema: Schema) -> bool:
    """By their types or values, or by those of a key that they require."""
    shapes = _shapes(root, schema)
    is_object = _values(root, schema).types <= {"object"}
    return bool(shapes) and all(
        one.values.excludes(other.values)
        or (is_object and one.is_object and other.is_object and one.differs_in_a_key(other))
        for one, other in combinations(shapes, 2)
    )


def refuse_overlap(root: Schema, schema: Schema) -> None:
    """llguidance sees objects closed, which can part two branches that their author did not."""
    for (i, one), (j, other) in permutations(enumerate(_shapes(root, schema), 1), 2):
        has_keys = other.required <= one.required | one.keys.keys()
        if one.keys and other.is_open and has_keys and not one.differs_in_a_key(other):
            raise UnenforceableError(
                f"oneOf: an object of branch {i} could also match branch {j}; {ADVICE}"
            )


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
    is_open: bool  # it has properties, and its author allows other keys

    @property
    def is_object(self) -> bool:
        return self.values.types <= {"object"}

    def differs_in_a_key(self, other: "_Shape") -> bool:
        telling = (self.required | other.required) & self.keys.keys() & other.keys.keys()
        return any(self.keys[key].excludes(other.keys[key]) for key in telling)


def _shapes(root: Schema, schema: Schema) -> list[_Shape]:
    branches = of_type(schema, "oneOf", list)
    return [_shape(root, each) for each in branches] if len(branches) <= _MOST_BRANCHES else []


def _shape(root: Schema, schema: Any) -> _Shape:
    parts = parts_of(root, schema, ("allOf",))
    properties = (pair for part in parts for pair in of_type(part, "properties", dict).items())
    keys = {key: _values(root, value) for key, value in properties}
    named = (key for part in parts for key in of_type(part, "required", list))
    required = {key for key in named if isinstance(key, str)}
    is_open = bool(keys) and all(part.get("additionalProperties") is not False for part in parts)
    return _Shape(_values(root, schema), keys, required, is_open)


def _values(root: Schema, schema: Any) -> _Values:
    parts = parts_of(root, schema, ("allOf",))
    named = (of_type(part, "type", list) or [part["type"]] for part in parts if "type" in part)
    types = {"number" if each == "integer" else str(each) for names in named for each in names}
    listed = [part["const"] for part in parts if "const" in part]
    return _Values(types, listed + [each for part in parts for each in of_type(part, "enum", list)])

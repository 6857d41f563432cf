"""Rewrites a JSON Schema to what its author expects of a reply. Whatever matches stays valid."""

import json
from typing import Any

from puna.engine.grammar import UnenforceableError
from puna.engine.grammar.idioms import restated
from puna.engine.grammar.one_of import partings
from puna.engine.grammar.references import BRANCHES, Schema, of_type, resolve, subschemas_of
from puna.limits import MOST_OPTIONAL_PROPERTIES

_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties")
_MOST_BRANCHES = 256  # of a `oneOf`, that are compared pair by pair; llguidance judges more
_COPY = "puna-copy-"


def tightened(schema: Schema) -> Schema:
    """An object with `properties` takes no other keys, unless its schema speaks of them."""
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
        """A branch gives only some of an object's keys, so the whole is closed and it is not."""
        if isinstance(schema, list):
            return [self.rewrite(each, is_branch=is_branch) for each in schema]
        if not isinstance(schema, dict):
            return schema
        is_joined = is_branch or _sources_of_keys(schema) > 1
        result = restated(self._root, schema)
        if 0 < len(of_type(result, "oneOf", list)) <= _MOST_BRANCHES and "anyOf" not in result:
            result["anyOf"] = self._parted(result.pop("oneOf"), is_joined)
        for key, value in result.items():
            if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
                result[key] = {name: self.rewrite(each) for name, each in value.items()}
            elif key in _SCHEMAS or (key in BRANCHES and key in schema):  # not made above
                result[key] = self.rewrite(value, is_branch=is_joined and key in BRANCHES)
            elif key == "$ref" and is_joined and resolve(self._root, value) is not None:
                result[key] = self._copy({"$ref": value}, {}, is_branch=True)
        if not is_branch and (is_joined or "properties" in schema):
            _close(result, subschemas_of(self._root, schema))
        _check_width(result)
        return result

    def _parted(self, branches: list[Any], is_joined: bool) -> list[Any]:
        return [
            {"$ref": self._copy(branch, demand, is_branch=is_joined)}
            if demand
            else self.rewrite(branch, is_branch=is_joined)
            for branch, demand in zip(branches, partings(self._root, branches), strict=True)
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
    """Not by `allOf`, which llguidance cannot take of a schema that recurs."""
    result = schema | demand
    if "properties" in demand:
        result["properties"] = of_type(schema, "properties", dict) | demand["properties"]
    if "required" in demand:
        result["required"] = [*of_type(schema, "required", list), *demand["required"]]
    return result


def _check_width(schema: Schema) -> None:
    """Compiling takes time by the square of their number."""
    required = {name for name in of_type(schema, "required", list) if isinstance(name, str)}
    count = len(of_type(schema, "properties", dict).keys() - required)
    if count > MOST_OPTIONAL_PROPERTIES:
        raise UnenforceableError(
            f"properties: an object has {count} optional ones, which is over the limit of "
            f"{MOST_OPTIONAL_PROPERTIES}"
        )


def _sources_of_keys(schema: Schema) -> int:
    own = sum(key in schema for key in ("properties", "$ref", "anyOf", "oneOf"))
    return own + len(of_type(schema, "allOf", list))


def _close(schema: Schema, parts: list[Schema]) -> None:
    if not isinstance(schema.get("properties", {}), dict):
        return  # llguidance names it
    if not any("properties" in part for part in parts):
        return
    if not any("type" in part for part in parts):
        schema["type"] = "object"
    names = [name for part in parts for name in of_type(part, "properties", dict)]
    names += [name for part in parts for name in of_type(part, "required", list)]
    keys = dict.fromkeys((name for name in names if isinstance(name, str)), True)
    if any(_wants_other_keys(part, len(keys)) for part in parts):
        return
    if "additionalProperties" not in schema:  # else it is false, and about its own `properties`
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

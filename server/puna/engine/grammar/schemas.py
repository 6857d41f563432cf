"""Rewrites a JSON Schema to what its author expects of a reply. Whatever matches stays valid."""

from typing import Any

from puna.engine.grammar import UnenforceableError
from puna.engine.grammar.one_of import are_exclusive, refuse_overlap
from puna.engine.grammar.references import BRANCHES, Schema, of_type, parts_of, resolve
from puna.limits import MOST_OPTIONAL_PROPERTIES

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
        is_joined = is_branch or _sources_of_keys(schema) > 1
        result = {key: value for key, value in schema.items() if _matters(schema, key)}
        for key, value in result.items():
            if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
                result[key] = {name: self.rewrite(each) for name, each in value.items()}
            elif key in _SCHEMAS or key in BRANCHES:
                result[key] = self.rewrite(value, is_branch=is_joined and key in BRANCHES)
            elif key == "$ref" and is_joined:
                result[key] = self._open_copy(value)
        if "oneOf" in result and "anyOf" not in result:
            if are_exclusive(self._root, schema):  # which llguidance often cannot see
                result["anyOf"] = result.pop("oneOf")
            elif not is_joined:
                refuse_overlap(self._root, schema)
        if not is_branch and (is_joined or "properties" in schema):
            _close(result, parts_of(self._root, schema))
        _check_width(result)
        return result

    def _open_copy(self, reference: Any) -> Any:
        if (target := resolve(self._root, reference)) is None:
            return reference
        if reference not in self._copy_names:
            name = self._copy_names[reference] = f"{_OPEN_COPY}{len(self._copy_names)}"
            self.open_copies[name] = self.rewrite(target, is_branch=True)
        return f"#/$defs/{self._copy_names[reference]}"


def _check_width(schema: Schema) -> None:
    """Compiling takes time by the square of their number."""
    required = {name for name in of_type(schema, "required", list) if isinstance(name, str)}
    count = len(of_type(schema, "properties", dict).keys() - required)
    if count > MOST_OPTIONAL_PROPERTIES:
        raise UnenforceableError(
            f"properties: an object has {count} optional ones, which is over the limit of "
            f"{MOST_OPTIONAL_PROPERTIES}"
        )


def _matters(schema: Schema, key: str) -> bool:
    value = schema[key]
    if key == "format":
        return value in _ENFORCED_FORMATS
    if key == "unevaluatedProperties" and value is False and "properties" not in schema:
        return True
    return key != "x-guidance" and value not in _IDLE.get(key, ())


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
    if "additionalProperties" in schema:  # false, and then only about its own `properties`
        return
    schema["properties"] = keys | schema.get("properties", {})
    schema["additionalProperties"] = False


def _wants_other_keys(schema: Schema, named: int) -> bool:
    return (
        schema.get("additionalProperties", False) is not False
        or schema.get("unevaluatedProperties") is True
        or "patternProperties" in schema
        or of_type(schema, "minProperties", int) > named
    )

"""Reads a JSON Schema, which may be malformed anywhere, and restates the idioms of pydantic, zod
and their like in terms that llguidance can enforce. What no grammar can hold is left out, since the
front checks the finished value against the whole schema.
"""

import math
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher

Schema = dict[str, Any]

BRANCHES = ("allOf", "anyOf", "oneOf")

# Any other format is an annotation, as JSON Schema makes them all by default.
_ENFORCED_FORMATS = (
    "date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid",
)  # fmt: skip
# llguidance's date and time formats allow a 60th second in every minute, and 29 February in every
# year.
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_DATE = (
    r"(([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-"
    r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    rf"|(\d\d{_FOURS}|{_FOURS}00)-02-29)"
)
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d+)?(Z|[+-]{_MINUTE})"
_DATE_PATTERNS = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}T{_TIME}$"}
_UNENFORCEABLE = frozenset({
    "$dynamicAnchor", "$dynamicRef",
    "contains", "dependencies", "dependentRequired", "dependentSchemas", "else", "if",
    "maxContains", "minContains", "not", "then", "unevaluatedItems", "unevaluatedProperties",
    "uniqueItems", "x-guidance",
})  # fmt: skip
# These are look-around, boundaries and back-references, each after whole escapes and classes.
_IRREGULAR = re.compile(r"(?s)(?:\\.|\[(?:\\.|[^\\\]])*+\]|[^\\\[])*?(?:\(\?<?[=!]|\\[bBkZ1-9])")
_OPENAPI_NOTES = ("discriminator", "deprecated", "nullable", "x-")
_FARTHEST_BOUND = 9 * 10**18  # llguidance works in 64 bits.
_LARGEST_EXACT = 2**53 - 1  # It reads numbers as doubles, which round integers beyond this.
_BOUNDS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}
_DOMAIN = r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
# These are zod's email and pydantic's Decimal, each with an equivalent that has no look-around.
_SAME_PATTERNS = {
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]" + _DOMAIN: (
        r"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*[A-Za-z0-9_+-]" + _DOMAIN
    ),
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(\d+\.?\d*|\.\d+)$",
}
_ESCAPE_OR_CLASS = re.compile(r"(?s)\\.|\[(\^?(?:\\.|[^\\\]])*+)(\]?)")
_ESCAPE_OR_OPERATOR = re.compile(r"(?s)\\.|(\[(?!:)|[&~])")
_UUID = "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
_NO_EFFECT_ON_NAMES = frozenset({"type", "$ref", "title", "description"})


class UnenforceableError(Exception):
    """Its message begins with the schema's keyword."""


def subschemas_of(root: Schema, schema: Any, branches: tuple[str, ...] = BRANCHES) -> list[Schema]:
    """All the schemas that may describe the same value as this one."""
    seen: set[int] = set()

    def walk(part: Any) -> Iterator[Schema]:
        if not isinstance(part, dict) or id(part) in seen:
            return
        seen.add(id(part))
        yield from walk(resolve(root, part.get("$ref")))
        yield part
        for key in branches:
            for branch in of_type(part, key, list):
                yield from walk(branch)

    return list(walk(schema))


def resolve(root: Schema, reference: Any) -> Any:
    if not (isinstance(reference, str) and (reference + "/").startswith("#/")):
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            return None  # llguidance reports the bad reference.
    return target


def of_type(schema: Schema, key: str, kind: type) -> Any:
    """The keyword's value, or an empty one if it is absent or malformed."""
    value = schema.get(key)
    return value if isinstance(value, kind) else kind()


def restated(root: Schema, schema: Schema) -> Schema:
    """A copy with only keywords that a grammar can hold. Its subschemas are left as they are."""
    if schema.get("not") in ({}, True):
        return {"allOf": [False]}
    result = {key: value for key, value in schema.items() if _matters(schema, key)}
    # llguidance rejects a recursive reference that has other keywords beside it.
    if schema.keys() & {"$ref", *BRANCHES}:
        result = {key: value for key, value in result.items() if not key.startswith(_OPENAPI_NOTES)}
        target = resolve(root, schema.get("$ref"))
        if isinstance(target, dict) and target.get("type") == result.get("type"):
            result.pop("type", None)
    if "pattern" not in result and result.get("format") in _DATE_PATTERNS:
        result["pattern"] = _DATE_PATTERNS[result.pop("format")]
    for key, sign in _BOUNDS.items():
        if isinstance(bound := result.get(key), int | float):
            result[key] = _tightened_bound(bound, sign)
    for key in ("const", "enum"):
        _require_exact(key, result.get(key))
    if isinstance(pattern := result.get("pattern"), str):
        result["pattern"] = _ESCAPE_OR_CLASS.sub(_rust_class, _SAME_PATTERNS.get(pattern, pattern))
        if _IRREGULAR.match(result["pattern"]):
            del result["pattern"]
    return _with_keys_restated(root, schema, result)


def _with_keys_restated(root: Schema, schema: Schema, result: Schema) -> Schema:
    if isinstance(names := result.pop("propertyNames", None), dict):
        result |= _keys_by_name(subschemas_of(root, names, ()), result) or {}
    if not _can_hold_keys(list(of_type(result, "patternProperties", dict))):
        del result["patternProperties"]
        result["additionalProperties"] = True
    if later := _conditional_keys(root, schema):
        own = of_type(result, "properties", dict)
        result["properties"] = own | {key: later[key] for key in later if key not in own}
    return result


def _can_hold_keys(patterns: list[str]) -> bool:
    """A grammar needs each key to match one pattern at most, which only llguidance can tell."""
    if any(map(_IRREGULAR.match, patterns)):
        return False
    if len(patterns) < 2:
        return True
    sample = {"type": "object", "patternProperties": dict.fromkeys(patterns, True)}
    return "not disjoint" not in LLMatcher.validate_grammar(
        LLMatcher.grammar_from_json_schema(sample)
    )


def _conditional_keys(root: Schema, schema: Schema) -> Schema:
    """The keys that a condition may call for, which a closed object must leave room for."""
    if not of_type(schema, "properties", dict) or "additionalProperties" in schema:
        return {}
    demands = [schema.get("then"), schema.get("else")]
    for keyword in ("dependentSchemas", "dependentRequired", "dependencies"):
        values = of_type(schema, keyword, dict).values()
        demands += [{"required": each} if isinstance(each, list) else each for each in values]
    keys: Schema = {}
    for part in (part for demand in demands for part in subschemas_of(root, demand)):
        names = [*of_type(part, "properties", dict), *of_type(part, "required", list)]
        keys |= {name: True for name in names if isinstance(name, str)}
    return keys


def _tightened_bound(bound: float, sign: int) -> float:
    """A bound that no rounding can carry past `bound`, which is an upper one if `sign` is 1."""
    if bound * sign > _FARTHEST_BOUND:
        return _FARTHEST_BOUND * sign
    if _LARGEST_EXACT < abs(bound) < 2**63:
        return math.nextafter(bound, -sign * math.inf)
    return bound


def _require_exact(keyword: str, value: object) -> None:
    """Refuse an integer that a double would round, as it would be written with other digits."""
    if isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            _require_exact(keyword, each)
    elif isinstance(value, int) and abs(value) > _LARGEST_EXACT:
        rounded = float(Decimal(value))
        if not rounded == value == Decimal(repr(rounded)):
            raise UnenforceableError(
                f"{keyword}: {Decimal(value):.40g} has more digits than a grammar keeps; "
                "give it as a string"
            )


def _matters(schema: Schema, key: str) -> bool:
    value = schema[key]
    if value is None:  # Some clients write null for a keyword that they have not set.
        return key == "const"
    if key == "format":
        return value in _ENFORCED_FORMATS
    return key not in _UNENFORCEABLE


def _rust_class(found: re.Match[str]) -> str:
    """Escape what Rust's regexes read as nested classes or operators, but JSON Schema does not."""
    if not found[2]:
        return found[0]
    members = _ESCAPE_OR_OPERATOR.sub(lambda each: "\\" * bool(each[1]) + each[0], found[1])
    return f"[{members}]"


def _keys_by_name(parts: list[Schema], schema: Schema) -> Schema | None:
    """Keywords that do the work of a `propertyNames` with these parts, if any can."""
    pairs = [pair for part in parts for pair in part.items() if pair[0] not in _NO_EFFECT_ON_NAMES]
    rules = dict(pairs)
    if len(rules) < len(pairs) or any(part.get("type", "string") != "string" for part in parts):
        return None
    if not rules:
        return {}
    if "patternProperties" in schema:
        return None
    own, other = of_type(schema, "properties", dict), schema.get("additionalProperties", True)
    if rules.keys() in ({"enum"}, {"const"}):
        names = of_type(rules, "enum", list) if "enum" in rules else [rules["const"]]
        named = {name: own.get(name, other) for name in names if isinstance(name, str)}
        return {"properties": named, "additionalProperties": False}
    if own or not (pattern := _name_pattern(rules)):
        return None
    return {"patternProperties": {pattern: other}, "additionalProperties": False}


def _name_pattern(rules: dict[str, Any]) -> str:
    if rules.keys() <= {"minLength", "maxLength"}:
        return f"^.{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    if rules.keys() <= {"pattern", "format"}:
        return of_type(rules, "pattern", str) or _UUID * (rules.get("format") == "uuid")
    return ""

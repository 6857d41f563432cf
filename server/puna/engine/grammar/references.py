"""Finds the way through a JSON Schema, which may be malformed anywhere."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

BRANCHES = ("allOf", "anyOf", "oneOf")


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
            return None  # llguidance names it
    return target


def of_type(schema: Schema, key: str, kind: type) -> Any:
    """The keyword's value, or an empty one if it is absent or malformed."""
    value = schema.get(key)
    return value if isinstance(value, kind) else kind()

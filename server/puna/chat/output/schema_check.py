"""Checks a finished value against the whole of its JSON Schema, which a grammar cannot always hold.

It runs in the sandbox, as a client's pattern may take for ever. jsonschema is slow to import,
so that waits for the first check.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, time
from fractions import Fraction
from functools import cache
from typing import Any

# A grammar holds a value to every other keyword.
_UNHELD = re.compile(
    r'"(?:contains|dependen\w+|if|m..Properties|not|oneOf|pattern\w*|propertyNames|unevaluated\w+'
    r'|uniqueItems|\$dynamicRef)"\s*:'
)
_URI = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*:\S*")
_MAX_PLACE_LENGTH = 200


class UncheckedError(Exception):
    """The schema is malformed, or refers to another, so a value's validity is not known."""


def needs_check(schema_text: str) -> bool:
    """Whether a value that a grammar has constrained to this schema could still break it."""
    return bool(_UNHELD.search(schema_text))


def find_fault(schema_text: str, value_text: str) -> str:
    """Return the keyword that the value breaks and its place, or "". Neither quotes the value."""
    from referencing import Registry

    validator, formats = _validator()
    try:
        # With a registry of its own, the validator fetches no schema.
        checker = validator(json.loads(schema_text), registry=Registry(), format_checker=formats)
        error = next(checker.iter_errors(json.loads(value_text)), None)
    except Exception as failure:  # A malformed keyword can raise anything.
        raise UncheckedError(type(failure).__name__) from None
    if error is None:
        return ""
    # In a union, the fault lies in the branch that has the value's type.
    while inner := [each for each in error.context or () if each.validator != "type" or each.path]:
        if len({each.relative_schema_path[0] for each in inner}) > 1:
            break
        error = inner[0]
    steps = list(map(str, error.absolute_schema_path))
    keyword = "propertyNames" if "propertyNames" in steps else error.validator or "false"
    return f"{keyword} (at #/{'/'.join(steps)[-_MAX_PLACE_LENGTH:]})"


@cache
def _validator() -> tuple[Any, Any]:
    """Return a validator for the keywords of all drafts, as schemas rarely say which they use."""
    from jsonschema import Draft7Validator, Draft202012Validator, FormatChecker, ValidationError
    from jsonschema.validators import extend

    old, new = Draft7Validator.VALIDATORS, Draft202012Validator.VALIDATORS

    def items(checker: Any, rule: Any, *rest: Any) -> Any:
        return (old if isinstance(rule, list) else new)["items"](checker, rule, *rest)

    def pattern(*arguments: Any) -> Iterator[Any]:
        with suppress(re.error):  # The grammar holds what only Python cannot read, such as \p{L}.
            yield from new["pattern"](*arguments)

    def multiple_of(checker: Any, step: Any, value: Any, _: Any) -> Iterator[Any]:
        # In floating point, 0.3 is no multiple of 0.1.
        if checker.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
            yield ValidationError("")

    def unless_null(check: Any) -> Any:
        """Some clients write null for a keyword that they have not set."""
        return lambda checker, rule, *rest: () if rule is None else check(checker, rule, *rest)

    own = {"items": items, "pattern": pattern, "multipleOf": multiple_of}
    checks = new | {"dependencies": old["dependencies"]} | own
    checks = {key: each if key == "const" else unless_null(each) for key, each in checks.items()}
    formats = FormatChecker(("date", "email", "ipv4", "ipv6", "uuid"))
    for name, parse in (("date-time", datetime.fromisoformat), ("time", time.fromisoformat)):
        formats.checks(name, ValueError)(
            lambda text, parse=parse: not isinstance(text, str) or bool(parse(text.upper()))
        )
    formats.checks("uri")(lambda text: not isinstance(text, str) or bool(_URI.fullmatch(text)))
    return extend(Draft202012Validator, checks), formats

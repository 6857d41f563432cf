"""Durations as Ollama takes them: seconds, or Go's `1h30m`. A negative one means for ever."""

import math
import re

_SECONDS_IN = {
    "ns": 1e-9,
    "us": 1e-6,
    "µs": 1e-6,
    "μs": 1e-6,
    "ms": 1e-3,
    "s": 1,
    "m": 60,
    "h": 3600,
}
_NUMBER = r"(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})"
_TERM = re.compile(rf"({_NUMBER})({'|'.join(_SECONDS_IN)})")
_DURATION = re.compile(rf"[-+]?(?:{_NUMBER}|(?:{_TERM.pattern}){{1,8}})")
# Anything longer is for ever too, which keeps every expiry a date that clients can parse.
MAX_DURATION_SECONDS = 200 * 365 * 86400


def parse_duration(value: object) -> float:
    """Returns seconds, or infinity."""
    if isinstance(value, str) and _DURATION.fullmatch(text := value.strip()):
        terms = _TERM.findall(text) or [(text.lstrip("+-"), "s")]
        seconds = sum(float(number) * _SECONDS_IN[unit] for number, unit in terms)
        value = -seconds if text.startswith("-") else seconds
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError('must be seconds or a duration such as "5m" or "1h30m"')
    return float(value) if 0 <= value <= MAX_DURATION_SECONDS else math.inf

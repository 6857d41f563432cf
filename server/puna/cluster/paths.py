"""A message names files by the front's paths, and a node has them elsewhere."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

MessageT = TypeVar("MessageT")


def with_paths(message: MessageT, move: Callable[[Path], Path]) -> MessageT:
    """With every path in its fields and tuples moved. Lists hold tokens, and are not searched."""
    value: Any = message
    if isinstance(value, Path):
        value = move(value)
    elif type(value) is tuple:
        moved = tuple(with_paths(item, move) for item in value)
        value = value if moved == value else moved
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        own = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        changed = {
            name: new for name, old in own.items() if (new := with_paths(old, move)) is not old
        }
        value = dataclasses.replace(value, **changed) if changed else value
    result: MessageT = value
    return result

"""Lists and objects written as nested elements, as in XML."""

import re
from dataclasses import dataclass, field
from typing import Any

from puna.chat.replies.schemas import ToolSchema
from puna.chat.replies.tape import MismatchError

_TAG = re.compile(r"<(/?)([\w.:$@-]{1,128})>")
_DEEPEST = 64


@dataclass(slots=True)
class _Element:
    name: str
    start: int
    text: str = ""
    children: list["_Element"] = field(default_factory=list)


def read_elements(text: str, tool: ToolSchema, schema: object) -> Any:
    """Raises MismatchError unless `text` is a row of elements, which may be empty."""
    first = _TAG.search(text)
    # Some templates put a prefix before every tag.
    prefix = text[: first.start()].strip() if first else text.strip()
    if prefix and text.count(prefix + "<") < 2:
        raise MismatchError
    text = text.replace(prefix + "<", "<")
    path = [_Element("", 0)]
    for tag in _TAG.finditer(text):
        if not tag[1] and len(path) < _DEEPEST:
            path.append(_Element(tag[2], tag.end()))
        elif tag[1] and tag[2] == path[-1].name:
            closed = path.pop()
            closed.text = "" if closed.children else text[closed.start : tag.start()]
            path[-1].children.append(closed)
        else:
            raise MismatchError
    if len(path) > 1:
        raise MismatchError
    return _value(path[0], tool, schema)


def _value(element: _Element, tool: ToolSchema, schema: object) -> Any:
    kinds, children = tool.kinds(schema), element.children
    if not children and (element.text.strip() or not kinds & {"array", "object"}):
        return tool.from_text(schema, element.text)
    if "array" in kinds or (not kinds and all(child.name == "item" for child in children)):
        items = next((part["items"] for part in tool.parts(schema) if "items" in part), None)
        return [_value(child, tool, items) for child in children]
    properties = tool.properties_of(schema)
    return {child.name: _value(child, tool, properties.get(child.name)) for child in children}

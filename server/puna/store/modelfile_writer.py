"""Writes a Modelfile that both Puna and Ollama read.

The format has no escapes, so it cannot hold a carriage return, nor three quotes at the end of a
line within a value. Such a text is changed as little as possible, and such a parameter is left
out, since a changed stop string would cut replies in the wrong place. A comment says so.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from puna.store.modelfile import BLANKS, ROLES, Modelfile
from puna.util.text import with_plain_newlines

_NAME_COLUMN = 30
_NAME = re.compile(r"\w+", re.ASCII)
_GO_ESCAPES = dict(zip('\a\b\f\n\r\t\v"\\', 'abfnrtv"\\', strict=True))


def write_modelfile(modelfile: Modelfile) -> str:
    return "".join(f"{line}\n" for line in _lines(modelfile))


def format_parameters(parameters: Mapping[str, Any]) -> str:
    """The `parameters` text of /api/show."""
    return "\n".join(
        f"{name:<{_NAME_COLUMN}} {_go_quoted(value) if isinstance(value, str) else _as_text(value)}"
        for name, value in _flattened(parameters)
    )


def _lines(modelfile: Modelfile) -> Iterator[str]:
    opening = [
        *(("FROM", source) for source in modelfile.sources),
        *(("ADAPTER", adapter) for adapter in modelfile.adapters),
        *(("DRAFT", draft) for draft in modelfile.drafts),
        ("REQUIRES", modelfile.requires),
        ("TEMPLATE", modelfile.template),
        ("SYSTEM", modelfile.system),
        ("RENDERER", modelfile.renderer),
        ("PARSER", modelfile.parser),
    ]
    for keyword, text in opening:
        if text is not None:
            yield from _instruction(keyword, text)
    for name, value in _flattened(modelfile.parameters):
        text = _as_text(value)
        if _NAME.fullmatch(name) and _nearest_writable(text) == text:
            yield f"PARAMETER {name} {_quoted(text)}"
        else:
            yield f"# Left out, as a Modelfile cannot hold it: {json.dumps({name: value})}"
    for text in modelfile.licenses:
        yield from _instruction("LICENSE", text)
    for message in modelfile.messages:
        if message.role not in ROLES:
            yield f"# Left out, as a Modelfile cannot hold it: a {message.role!a} message"
            continue
        if message.thinking or message.tool_calls:
            yield "# The next message is without its thinking and its tool calls."
        yield from _instruction(f"MESSAGE {message.role}", message.content)


def _instruction(opening: str, text: str) -> Iterator[str]:
    writable = _nearest_writable(text)
    if writable != text:
        yield '# In the next value, any CR became LF, and any """ that ended a line became "" ".'
    yield f"{opening} {_quoted(writable)}"


def _nearest_writable(text: str) -> str:
    *lines, last = with_plain_newlines(text).split("\n")
    for index, line in enumerate(lines):
        if line.rstrip(BLANKS).endswith('"""'):
            lines[index] = ' "'.join(line.rsplit('"', 1))
    return "\n".join([*lines, last])


def _quoted(text: str) -> str:
    if text and text == text.strip(BLANKS) and "\n" not in text and not text.startswith('"'):
        return text
    return f'"""{text}"""' if '"' in text else f'"{text}"'


def _flattened(parameters: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in parameters.items():
        for item in value if isinstance(value, list | tuple) else [value]:
            if item is not None:
                yield name, item


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    # Without the ".0", since JSON may have made a float of a parameter that must be whole.
    return json.dumps(value).removesuffix(".0")


def _go_quoted(text: str) -> str:
    def escape(character: str) -> str:
        code = ord(character)
        if character in _GO_ESCAPES:
            return "\\" + _GO_ESCAPES[character]
        if character.isprintable():
            return character
        if character.isascii():
            return f"\\x{code:02x}"
        return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"

    return '"' + "".join(map(escape, text)) + '"'

"""Reads a Modelfile's text. Every error names its line, and nothing here opens a file."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, NamedTuple

from puna.errors import BadRequestError
from puna.messages.conversation import Message
from puna.options import RETIRED_OPTIONS
from puna.util.text import decode_text, with_plain_newlines

ROLES = ("system", "user", "assistant")
NO_BREAK_SPACES = "\u00a0\u2007\u202f"
# These are invisible around a word. Pasting from a web page brings many of them along.
BLANKS = (
    " \t\v\f\x85\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2008\u2009\u200a"
    "\u200b\u2028\u2029\u205f\u2060\u3000\ufeff" + NO_BREAK_SPACES
)

# Unlike a request, a Modelfile ignores mirostat and refuses embedding_only.
RETIRED = (RETIRED_OPTIONS - {"embedding_only"}) | {"mirostat", "mirostat_eta", "mirostat_tau"}

_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")
# `ollama show --modelfile` writes an integer of a million or more in this form.
_INTEGER_WITH_EXPONENT = re.compile(r"-?[1-9](\.[0-9]+)?e\+(0[6-9]|1[0-8])")
_DECIMAL = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_MAX_FLOAT32 = 3.4028235e38
_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}

_KEYWORDS = (
    "FROM",
    "PARAMETER",
    "TEMPLATE",
    "SYSTEM",
    "MESSAGE",
    "ADAPTER",
    "LICENSE",
    "RENDERER",
    "PARSER",
    "REQUIRES",
    "DRAFT",
)
_FIRST_WORD = re.compile(f"([^{BLANKS}]*)([{BLANKS}]*)(.*)")
_TO_PLAIN_SPACES = str.maketrans(dict.fromkeys(NO_BREAK_SPACES, " "))
_CURLY_QUOTES = ("\u201c", "\u201d", "\u201e")
_NUMBER = "(0|[1-9][0-9]*)"
_LABELS = r"[0-9A-Za-z-]+(\.[0-9A-Za-z-]+)*"
_VERSION = re.compile(rf"v?{_NUMBER}(\.{_NUMBER}(\.{_NUMBER}(-{_LABELS})?(\+{_LABELS})?)?)?")


@dataclass
class Modelfile:
    sources: list[str] = field(default_factory=list)  # FROM names the model, then any projector.
    adapters: list[str] = field(default_factory=list)
    drafts: list[str] = field(default_factory=list)  # A split GGUF may take several lines.
    template: str | None = None
    system: str | None = None
    licenses: list[str] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    parameters: dict[str, Any] = field(default_factory=dict)
    renderer: str | None = None
    parser: str | None = None
    requires: str | None = None
    warnings: list[str] = field(default_factory=list, compare=False)
    # Where each "FROM", "TEMPLATE", "PARAMETER stop" and so on begins, for errors found later.
    lines: dict[str, list[int]] = field(default_factory=dict, compare=False)


def _integer(text: str) -> int:
    if _INTEGER.fullmatch(text) and -(2**63) <= int(text) < 2**63:
        return int(text)
    if _INTEGER_WITH_EXPONENT.fullmatch(text) and float(text).is_integer():
        return int(float(text))
    raise ValueError("a whole number, such as 40")


def _decimal(text: str) -> float:
    if _DECIMAL.fullmatch(text) and abs(float(text)) <= _MAX_FLOAT32:
        return float(text)
    raise ValueError("a number, such as 0.7")


def _boolean(text: str) -> bool:
    if text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    raise ValueError("true or false")


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text, parse_float=_decimal, parse_constant=_decimal)
    except (ValueError, RecursionError):
        value = None
    if isinstance(value, dict):
        return value
    raise ValueError('a JSON object on one line, such as {"42": -1.5}')


# Each reader's ValueError says what the value must be.
READERS: dict[type, Callable[[str], Any]] = {
    int: _integer,
    float: _decimal,
    bool: _boolean,
    dict: _json_object,
    str: str,
    list: str,
}


class _Instruction(NamedTuple):
    line: int
    keyword: str
    subject: str  # This is a parameter's name or a message's role.
    value: str


def parse_modelfile(data: bytes | str, parameter_types: Mapping[str, type]) -> Modelfile:
    """`parameter_types` maps names to int, float, bool, str, list (it may repeat) or dict."""
    if isinstance(data, bytes) and data.startswith(b"GGUF"):
        raise _error(
            1, "this is a GGUF file, not a Modelfile; write one that says FROM and its path"
        )
    text = data if isinstance(data, str) else decode_text(data)
    modelfile = Modelfile()
    for instruction in _instructions(text, parameter_types):
        line, keyword, subject, value = instruction
        if keyword == "PARAMETER":
            _set_parameter(modelfile, instruction, parameter_types)
        else:
            _apply(modelfile, instruction)
        label = f"{keyword} {subject}" if keyword == "PARAMETER" else keyword
        modelfile.lines.setdefault(label, []).append(line)
        if value.startswith(_CURLY_QUOTES) and keyword not in ("MESSAGE", "LICENSE"):
            modelfile.warnings.append(
                f'line {line}: curly quotes are kept as part of the value; to quote it, use "'
            )
    if not modelfile.sources:
        raise _error(1, "no FROM line; begin with FROM and a model's name or a GGUF file's path")
    return modelfile


def _instructions(text: str, parameter_names: Collection[str]) -> Iterator[_Instruction]:
    lines = enumerate(with_plain_newlines(text).split("\n"), start=1)
    for number, line in lines:
        word, gap, rest = _split_word(line.lstrip(BLANKS))
        if not word or word.startswith("#"):
            continue
        keyword, subject = word.upper(), ""
        if keyword not in _KEYWORDS:
            raise _error(number, _unknown_instruction(word, parameter_names))
        if keyword in ("PARAMETER", "MESSAGE"):
            subject, gap, rest = _split_word(rest)
            _check_subject(number, keyword, subject, parameter_names)
        if not gap:
            raise _error(number, f"{keyword} {subject}".rstrip() + " needs a value on its line")
        value = _read_value(number, rest, (following for _, following in lines))
        # Where pasting has replaced the space before a value, it has replaced those within it.
        if gap[0] in NO_BREAK_SPACES:
            value = value.translate(_TO_PLAIN_SPACES)
        yield _Instruction(number, keyword, subject, value)


def _split_word(text: str) -> tuple[str, str, str]:
    match = _FIRST_WORD.match(text)
    assert match
    return match[1], match[2], match[3]


def _read_value(number: int, first_line: str, following: Iterator[str]) -> str:
    """A quoted value runs to the first line that ends with its quotes. There are no escapes."""
    if not first_line.startswith('"'):
        return first_line.rstrip(BLANKS)
    quotes = '"""' if first_line.startswith('"""') else '"'
    lines = [first_line.removeprefix(quotes)]
    while not lines[-1].rstrip(BLANKS).endswith(quotes):
        line = next(following, None)
        if line is None:
            raise _error(number, f"this {quotes} is never closed by a {quotes} at a line's end")
        lines.append(line)
    return "\n".join(lines).rstrip(BLANKS).removesuffix(quotes)


def _apply(modelfile: Modelfile, instruction: _Instruction) -> None:
    line, keyword, subject, value = instruction
    match keyword:
        case "FROM" | "ADAPTER" | "DRAFT":
            if not value:
                raise _error(line, f"{keyword} needs a value on its line")
            lists = {"FROM": modelfile.sources, "ADAPTER": modelfile.adapters}
            lists.get(keyword, modelfile.drafts).append(value)
        case "LICENSE":
            modelfile.licenses.append(value)
        case "MESSAGE":
            modelfile.messages.append(Message(subject, value))
        case "REQUIRES":
            if not _VERSION.fullmatch(value):
                raise _error(
                    line, f"REQUIRES needs a version, such as 0.14.0, not {_excerpt(value)}"
                )
            modelfile.requires = value.removeprefix("v")
        case "TEMPLATE" | "SYSTEM" | "RENDERER" | "PARSER":
            setattr(modelfile, keyword.lower(), value)


def _set_parameter(
    modelfile: Modelfile, instruction: _Instruction, types: Mapping[str, type]
) -> None:
    line, _, name, text = instruction
    if name in RETIRED:
        # Old Modelfiles still have these, and must sample as they do in Ollama, which drops them.
        hint = "; it still works in a request's options" if name in types else ""
        modelfile.warnings.append(f"line {line}: parameter {name} is retired, and is ignored{hint}")
        return
    try:
        value = READERS[types[name]](text)
    except ValueError as wanted:
        hint = "; a comment needs a line of its own" if "#" in text else ""
        raise _error(line, f"{name} must be {wanted}, not {_excerpt(text)}{hint}") from None
    if types[name] is list:
        modelfile.parameters.setdefault(name, []).append(value)
    else:
        modelfile.parameters[name] = value


def _check_subject(line: int, keyword: str, subject: str, parameters: Collection[str]) -> None:
    if not subject:
        what = "a role" if keyword == "MESSAGE" else "a name"
        raise _error(line, f"{keyword} needs {what} and a value on its line")
    if keyword == "MESSAGE" and subject not in ROLES:
        hint = _suggestion(subject.lower(), ROLES) or "; use system, user or assistant"
        raise _error(line, f"unknown role {_excerpt(subject)}{hint}")
    if keyword == "PARAMETER" and subject not in parameters and subject not in RETIRED:
        name = re.split("[=:]", subject)[0]
        if name in parameters:
            raise _error(line, f"only a space goes between {name} and its value")
        hint = _suggestion(name.lower(), parameters)
        raise _error(line, f"unknown parameter {_excerpt(subject)}{hint}")


def _unknown_instruction(word: str, parameters: Collection[str]) -> str:
    if word.lower() in parameters:
        hint = f"; did you mean PARAMETER {word.lower()}?"
    else:
        hint = _suggestion(word.upper(), _KEYWORDS) or (
            f"; a line begins with # or one of {', '.join(_KEYWORDS)}, "
            'and a value of several lines goes between """ and """'
        )
    return f"unknown instruction {_excerpt(word)}{hint}"


def _suggestion(word: str, valid: Collection[str]) -> str:
    nearest = get_close_matches(word[:100], valid, n=1, cutoff=0.65)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def _excerpt(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:40] + "...")


def _error(line: int, message: str) -> BadRequestError:
    return BadRequestError(f"line {line}: {message}")

"""Renders sample turns through a template, and finds how it lays out a call's arguments."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from puna.chat.output import patterns
from puna.chat.output.cursor import Cursor, MismatchError, parse_closed
from puna.chat.output.literals import LiteralReader, read_literal
from puna.chat.output.patterns import ARGUMENTS, ID, KEY, NAME, TEXT, THOUGHT, atoms, is_marker
from puna.chat.output.reply_format import Envelope, KeyValuePairs, ValueStyle
from puna.chat.rendering import SpecialTexts, render_as_is
from puna.chat.templates import Template
from puna.errors import TemplateError
from puna.messages.conversation import Conversation, Message, ToolCall

# The samples start with "Zq" or "zq", which no real template has, so they are easy to find.
TOOL = "zq_lookup"
# The keys are in alphabetical order, because some templates sort them.
STRINGS = {"zq_a": "Zq one", "zq_b": "Zq two"}
MIXED = {
    "zq_a": 7001,
    "zq_b": 'Zq<&"\nqZ',
    "zq_c": False,
    "zq_d": [7002],
    "zq_e": {"zq_inner": 7003},
    "zq_f": "Zq last",
}

_QUESTION, _ANSWER, _THOUGHT = "Zq question", "Zq answer", "Zq thought"
_MAX_ENDING_LENGTH = 256
_CALL_ID = re.compile(r"Zq0call0\d")
_PROPERTIES = {key: {"type": "string", "description": "A key"} for key in MIXED}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["zq_a"]}
_FUNCTION = {"name": TOOL, "description": "Looks keys up", "parameters": _PARAMETERS}

_FIRST_KEY, _SECOND_KEY = STRINGS
_FIRST_VALUE, _SECOND_VALUE = STRINGS.values()
_MAX_BRACES = 4  # This many braces before a key are tried as the start of its object.
# A template may print the values of MIXED in these ways.
_VALUE_REGEXES = (
    ("number", r"7001(?:\.0)?"),
    ("string", r"(?s)Zq.*qZ"),
    ("boolean", r"(?i)false"),
    ("array", r"\[\s*7002\s*\]"),
    ("object", r"\{\W*zq_inner\W*7003\s*\}"),
)


@dataclass(frozen=True)
class Prober:
    """Renders sample replies to one question. All results start right after the question."""

    template: Template
    markers: SpecialTexts
    end_texts: frozenset[str]  # These special tokens end a reply.
    has_tools: bool
    think: bool | None

    @cached_property
    def prompt(self) -> str:
        """The generation prompt, which opens the model's reply."""
        return self._render(open_reply=True)

    def turn(self, *calls: dict[str, Any], text: bool = False, thought: bool = False) -> str:
        """Render a finished reply, with placeholders. Return "" if the template refuses it."""
        made = (ToolCall(TOOL, each, f"Zq0call0{i}", i) for i, each in enumerate(calls))
        answer = Message("assistant", _ANSWER * text, _THOUGHT * thought, tuple(made))
        turn = self._render(answer, open_reply=False)
        return _CALL_ID.sub(ID, turn.replace(_ANSWER, TEXT).replace(_THOUGHT, THOUGHT))

    def around_result(self) -> str:
        """Render a call and its result, and return what follows the tool's name."""
        call = Message("assistant", tool_calls=(ToolCall(TOOL, STRINGS),))
        return self._render(call, Message("tool", _ANSWER), open_reply=False).partition(TOOL)[2]

    def after_prompt(self, start: str) -> str:
        """Return the part of a turn's start that the model writes."""
        prompt = self.prompt
        shared, own = patterns.shared_start(prompt, start)
        if not prompt[shared:].strip():
            return start[own:].removeprefix(prompt[shared:])
        # Some templates add text to the last question only, ahead of the reply's header.
        rest, start = prompt[shared:], start[own:]
        tails = (rest[atom.start() :] for atom in atoms(rest))
        headers = (each for each in tails if is_marker(each) or len(atoms(each)) > 1)
        header = next((each for each in headers if each in start), None)
        return start.partition(header)[2] if header else start

    def before_end(self, ending: str) -> str:
        """Return the part of a turn's end that the model writes as text."""
        prompt = self.prompt
        # Some templates always open the next reply. If their own prose comes before that, it may
        # end with an example call, which would look like the end of this one.
        has_prose = len(prompt) > _MAX_ENDING_LENGTH
        starts = (atom.start() for atom in atoms(prompt) if not has_prose or is_marker(atom[0]))
        reopening = next((prompt[i:] for i in starts if ending.endswith(prompt[i:])), "")
        cuts = [ending.index(end_text) for end_text in self.end_texts if end_text in ending]
        if not cuts:
            ending = ending.removesuffix(reopening)
        if min(cuts, default=len(ending)) > _MAX_ENDING_LENGTH:
            # The template has added a turn of its own, which starts with a marker from the prompt.
            markers = (atom for atom in atoms(ending) if is_marker(atom[0]))
            cuts += [marker.start() for marker in markers if marker[0] in prompt]
        return ending[: min(cuts, default=len(ending))].rstrip()

    def _render(self, *answers: Message, open_reply: bool) -> str:
        tools = ({"type": "function", "function": _FUNCTION},) if self.has_tools else ()
        conversation = Conversation((Message("user", _QUESTION), *answers), tools, self.think)
        try:
            text = render_as_is(
                self.template, conversation, self.markers, open_reply=open_reply, is_probe=True
            )
        except TemplateError:
            return ""
        return text.partition(_QUESTION)[2]


@dataclass(frozen=True, slots=True)
class ArgumentLayout:
    shape: Envelope | KeyValuePairs | None
    opening: str = ""  # With pairs, this precedes the first key.
    closing: str = ""  # With pairs, this follows the last value.

    def with_placeholders(self, turn: str) -> str:
        """Put placeholders in place of every call's arguments, name and index."""
        if isinstance(self.shape, KeyValuePairs):
            start = re.escape(self.opening.lstrip() + _FIRST_KEY)
            space = r"\s*" if self.opening[:1].isspace() else ""
            end = re.escape(_SECOND_VALUE + self.closing.replace(KEY, _SECOND_KEY))
            turn = re.sub(f"(?s){space}{start}.*?{end}", ARGUMENTS, turn)
        else:
            while span := _outermost(turn):
                turn = turn[: span[0]] + ARGUMENTS + turn[span[1] :]
        return _with_placeholders(turn)


def learn_layout(turn: str, mixed_turn: str) -> ArgumentLayout | None:
    """`turn` has one call with the arguments STRINGS, and `mixed_turn` one with MIXED."""
    if not (span := _outermost(turn)):
        return _learn_pairs(turn, mixed_turn)
    start, end, value = span
    if value == STRINGS:
        return ArgumentLayout(None)
    text = turn[start:end]
    inner = next(_objects(text), None)
    if inner and inner[2] == STRINGS:
        text = text[: inner[0]] + ARGUMENTS + text[inner[1] :]
    else:  # The arguments are JSON inside a string.
        text = re.sub(rf'"\{{.*{_SECOND_VALUE}\W*?\}}"', ARGUMENTS, text, flags=re.DOTALL)
    members = dict(_members(value))
    name_key = next((key for key, each in members.items() if each == TOOL), "")
    arguments_key = next((key for key, each in members.items() if _is_arguments(each)), "")
    envelope = Envelope(_with_placeholders(text), name_key, arguments_key, frozenset(members))
    return ArgumentLayout(envelope)


def _with_placeholders(text: str) -> str:
    text = text.replace(TOOL, NAME)
    for atom in reversed(atoms(text)):
        if not is_marker(atom[0]) and re.fullmatch(r"(?:\w*_)?[012]", atom[0]):
            text = text[: atom.end() - 1] + patterns.INDEX + text[atom.end() :]
    return text


def _objects(turn: str) -> Iterator[tuple[int, int, Any]]:
    """Yield the start, end and value of each object around the first key, innermost first."""
    start = position = turn.find(_FIRST_KEY)
    for _ in range(_MAX_BRACES):
        if (start := turn.rfind("{", 0, max(0, start))) < 0:
            return
        cursor = Cursor(turn[start:], is_closed=True)
        try:
            value = parse_closed(LiteralReader(cursor).value())
        except MismatchError:
            continue
        if (end := start + cursor.offset) > position:
            yield start, end, value


def _outermost(turn: str) -> tuple[int, int, Any] | None:
    """Find the first call's envelope, or else its arguments if they are an object."""
    plain = None
    for start, end, value in _objects(turn):
        members = list(_members(value))
        if value == STRINGS:
            plain = (start, end, value)
        elif any(TOOL in each for each in members) and any(_is_arguments(v) for _, v in members):
            # OpenAI's form has one more object around it.
            wider = (each for each in _objects(turn) if each[2].get("function") == value)
            return next(wider, (start, end, value))
    return plain


def _members(value: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, member in value.items():
        yield key, member
        if isinstance(member, dict) and member != STRINGS:
            yield from _members(member)


def _is_arguments(value: object) -> bool:
    try:
        return bool((read_literal(value) if isinstance(value, str) else value) == STRINGS)
    except MismatchError:
        return False


def _learn_pairs(turn: str, mixed_turn: str) -> ArgumentLayout | None:
    sentinels = (TOOL, _FIRST_KEY, _FIRST_VALUE, _SECOND_KEY, _SECOND_VALUE)
    found = re.search("(?s).*" + "(.*?)".join(sentinels) + "(.*)", turn)
    if not found:
        return None
    head, before, between, _, rest = found.groups()
    between, rest = between.replace(_FIRST_KEY, KEY), rest.replace(_SECOND_KEY, KEY)
    after = between[: patterns.shared_start(between, rest)[0]]
    joint = between.removeprefix(after)
    cut = patterns.shared_end(head, joint)[1]
    separator, opening = joint[:cut], joint[cut:]
    if not opening.strip():
        separator, opening = joint, ""
    string = ValueStyle("string", before, after)
    others = list(_other_styles(mixed_turn, joint))
    if not any(style.json_type == "number" for style in others):
        others.append(ValueStyle("number", before, after))
    number = next(style for style in others if style.json_type == "number")
    if number.quote and number.after == number.quote:
        # The template quotes numbers, but its model does not.
        number = ValueStyle("number", number.before[:-1], "")
    usual = {(style.before, style.after) for style in (string, number)}
    rare = [style for style in others if (style.before, style.after) not in usual]
    pairs = KeyValuePairs(
        opening + KEY, separator, (string, number, *rare), "&lt;&amp;" in mixed_turn
    )
    return ArgumentLayout(pairs, opening, after)


def _other_styles(turn: str, joint: str) -> Iterator[ValueStyle]:
    keys = list(MIXED)
    for (json_type, regex), key, following in zip(_VALUE_REGEXES, keys, keys[1:], strict=False):
        pair = re.search(f"(?s){key}(.*?){re.escape(joint)}{following}", turn)
        if pair and (values := list(re.finditer(regex, pair[1]))):
            before, after = pair[1][: values[-1].start()], pair[1][values[-1].end() :]
            yield ValueStyle(json_type, before, after.replace(key, KEY))

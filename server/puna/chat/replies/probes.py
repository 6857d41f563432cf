"""Known turns, and what a template makes of them."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from puna.chat.rendering import Markers, render_as_is
from puna.chat.replies.patterns import ID, TEXT, THOUGHT, atoms, is_marker, shared_start
from puna.chat.templates import Template
from puna.errors import TemplateError
from puna.types import Conversation, Message, ToolCall

TOOL = "zq_lookup"
# In alphabetical order, as some templates sort keys.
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
_LONGEST_ENDING = 256
_CALL_ID = re.compile(r"Zq0call0\d")
_PROPERTIES = {key: {"type": "string", "description": "A key"} for key in MIXED}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["zq_a"]}
_FUNCTION = {"name": TOOL, "description": "Looks keys up", "parameters": _PARAMETERS}


@dataclass(frozen=True)
class Prober:
    template: Template
    markers: Markers
    enders: frozenset[str]  # the tokens that end a reply
    has_tools: bool
    think: bool | None

    @cached_property
    def prompt(self) -> str:
        """What follows the question when the model is to answer it."""
        return self._render(open_reply=True)

    def turn(self, *calls: dict[str, Any], text: bool = False, thought: bool = False) -> str:
        """What follows the question when it has been answered, with holes; nothing if refused."""
        made = (ToolCall(TOOL, each, f"Zq0call0{i}", i) for i, each in enumerate(calls))
        answer = Message("assistant", _ANSWER * text, _THOUGHT * thought, tuple(made))
        turn = self._render(answer, open_reply=False)
        return _CALL_ID.sub(ID, turn.replace(_ANSWER, TEXT).replace(_THOUGHT, THOUGHT))

    def around_result(self) -> str:
        """What follows a call when it has had its result."""
        call = Message("assistant", tool_calls=(ToolCall(TOOL, STRINGS),))
        return self._render(call, Message("tool", _ANSWER), open_reply=False).partition(TOOL)[2]

    def after_prompt(self, start: str) -> str:
        """The part of a turn's start that the model writes."""
        prompt = self.prompt
        shared, own = shared_start(prompt, start)
        if not prompt[shared:].strip():
            return start[own:].removeprefix(prompt[shared:])
        # Something that only the last question gets may come before the header of the reply.
        rest, start = prompt[shared:], start[own:]
        tails = (rest[atom.start() :] for atom in atoms(rest))
        headers = (each for each in tails if is_marker(each) or len(atoms(each)) > 1)
        header = next((each for each in headers if each in start), None)
        return start.partition(header)[2] if header else start

    def before_end(self, ending: str) -> str:
        """The part of a turn's end that the model writes as text."""
        prompt = self.prompt
        # Some templates open the next reply whatever they are told. If their own prose comes
        # before that, it may end with a sample call, and so look like the end of this one.
        has_prose = len(prompt) > _LONGEST_ENDING
        starts = (atom.start() for atom in atoms(prompt) if not has_prose or is_marker(atom[0]))
        reopening = next((prompt[i:] for i in starts if ending.endswith(prompt[i:])), "")
        cuts = [ending.index(ender) for ender in self.enders if ender in ending]
        if not cuts:
            ending = ending.removesuffix(reopening)
        if min(cuts, default=len(ending)) > _LONGEST_ENDING:  # a turn of the template's own follows
            cuts += [
                each.start() for each in atoms(ending) if is_marker(each[0]) and each[0] in prompt
            ]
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

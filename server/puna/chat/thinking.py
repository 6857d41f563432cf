"""The values of `think` that a template tells apart, learned by rendering it with each."""

import re
from contextlib import suppress
from dataclasses import dataclass

from puna.chat.rendering import SpecialTexts, render
from puna.chat.templates import Template
from puna.errors import BadRequestError, TemplateError
from puna.messages.conversation import THINK_LEVELS, Conversation, Message

_QUESTION = (Message("user", "Zq question"),)
_UNKNOWN_LEVEL = "zqlevel"
_ABOUT_LEVELS = re.compile(r"effort|ThinkLevel")
_QUOTED_WORD = re.compile(r"""['"]([a-z_]{2,24})['"]""")
_MAX_CANDIDATES = 24
_MIDDLE = THINK_LEVELS.index("medium")
# A template that prints any level does not show which ones its model knows. Ollama has these four,
# and a model that speaks Harmony was trained on only the first three.
_OLLAMA_LEVELS = ("low", "medium", "high", "max")
_HARMONY_CHANNEL = "<|channel|>"


@dataclass(frozen=True, slots=True)
class ThinkingControls:
    """`default` is the value that a request without `think` amounts to."""

    values: tuple[bool | str, ...] = (False,)
    default: bool | str = False

    @property
    def levels(self) -> list[str]:
        return [value for value in self.values if isinstance(value, str)]

    def nearest(self, level: str) -> bool | str:
        """Return the model's closest level, and of two that are as close, the higher."""
        if level in self.levels:
            return level
        if level not in THINK_LEVELS:
            known = ", ".join(f'"{each}"' for each in self.levels or _OLLAMA_LEVELS)
            raise BadRequestError(f"think: must be true, false, or for this model one of {known}")
        # A plain `true` stands in the middle of the scale, unless a level does.
        ranked: dict[int, bool | str] = {_MIDDLE: True} if self.default is True else {}
        for each in self.levels or _OLLAMA_LEVELS:
            if each in THINK_LEVELS:
                ranked[THINK_LEVELS.index(each)] = each
        wanted = THINK_LEVELS.index(level)
        closest = min(ranked, key=lambda rank: (abs(rank - wanted), -rank), default=None)
        return self.default if closest is None else ranked[closest]


def learn_controls(template: Template) -> ThinkingControls:
    """The template must be one that can think."""

    def prompt(think: bool | str) -> str:
        conversation = Conversation(_QUESTION, think=think)
        with suppress(TemplateError):
            return render(template, conversation, SpecialTexts()).prompt.text
        return ""

    lines = filter(_ABOUT_LEVELS.search, template.source.splitlines())
    quoted = _QUOTED_WORD.findall("\n".join(lines))
    on, off, unknown = prompt(True), prompt(False), prompt(_UNKNOWN_LEVEL)
    candidates = list(dict.fromkeys([*THINK_LEVELS, *quoted]))[:_MAX_CANDIDATES]
    prompts = {level: text for level in candidates if (text := prompt(level))}
    if _UNKNOWN_LEVEL in unknown.lower():
        usual = _OLLAMA_LEVELS[:3] if _HARMONY_CHANNEL in template.source else _OLLAMA_LEVELS
        levels = [level for level in THINK_LEVELS if level in (*usual, *quoted)]
    elif any(text != unknown for text in prompts.values()):
        # The level that a template falls back on renders as an unknown one does, but it is named.
        named = set(THINK_LEVELS).intersection(quoted)
        levels = [level for level, text in prompts.items() if text != unknown or level in named]
    else:
        levels = []
    defaults = [level for level in levels if prompts.get(level) == on]
    default = max(defaults, key=lambda level: (level in on, len(level))) if defaults else True
    switches = [False] if off and off != on else []
    return ThinkingControls((*switches, *([] if defaults else [True]), *levels), default)

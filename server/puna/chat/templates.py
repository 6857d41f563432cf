"""A template as data, and which one a model uses. Only the sandbox ever runs one."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

from puna.messages.conversation import PromptText

Origin = Literal["request", "modelfile", "gguf", "chatml"]


@dataclass(frozen=True, slots=True)
class Template:
    source: str
    origin: Origin

    @property
    def is_jinja(self) -> bool:
        return self.origin == "gguf" or "{%" in self.source


@dataclass(frozen=True, slots=True)
class TemplateTraits:
    """What sample conversations showed."""

    fault: str = ""  # why no conversation can be trusted to it
    capabilities: frozenset[str] = frozenset()  # of "tools", "thinking" and "insert"
    drops_system: bool = False
    drops_some_systems: bool = False  # it takes one, but not several or a late one
    drops_history: bool = False
    drops_calls: bool = False  # of earlier turns, in a chat that offers no tools
    drops_results: bool = False  # likewise
    reads_go_messages: bool = False  # It is a Go template that goes through `.Messages` itself.
    is_provisional: bool = False  # The samples ran out of time or memory, and may not next time.


CHATML_END = "<|im_end|>"
CHATML = Template(
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}",
    "chatml",
)


@dataclass(frozen=True, slots=True)
class TemplateChoice:
    template: Template
    traits: TemplateTraits
    reason: str  # why this one
    is_base_model: bool = False

    @property
    def fallback(self) -> str:
        """What is wrong whatever the conversation, or nothing."""
        if self.template.origin == "chatml":
            return f"Puna falls back to the ChatML template, because {self.reason}."
        if self.traits.fault:
            return f"The TEMPLATE is used as written, but {self.traits.fault}."
        return ""

    def warnings(self, *, has_system: bool) -> list[str]:
        warnings = [self.fallback] if self.fallback else []
        if has_system and self.traits.drops_system and not self.template.is_jinja:
            warnings.append("The template has no place for a system prompt, so it is left out.")
        return warnings

    def lost_systems(self, systems: list[str], prompt: PromptText) -> list[str]:
        """A warning if a Go template that keeps only some system messages left out one of these."""
        if self.template.is_jinja or not self.traits.drops_some_systems:
            return []
        text = str(prompt)
        if all(system.strip() in text for system in dict.fromkeys(systems)):
            return []
        return [
            "The template left out a system message; it takes only one, at the start of the chat."
        ]


@dataclass(frozen=True, slots=True)
class TemplateChoices:
    usual: TemplateChoice
    more_capable: TemplateChoice | None = None  # the GGUF's, for what the Modelfile's cannot do

    @property
    def capabilities(self) -> frozenset[str]:
        more_capable = self.more_capable.traits.capabilities if self.more_capable else frozenset()
        return self.usual.traits.capabilities | more_capable

    def for_needs(self, *preferred: set[str]) -> TemplateChoice:
        """The template for the first set of capabilities that either has."""
        choices = [self.usual, self.more_capable] if self.more_capable else [self.usual]
        able = (
            each for needs in preferred for each in choices if needs <= each.traits.capabilities
        )
        return next(able, self.usual)


async def choose_template(
    *,
    written: str,
    built_in: str,
    renderer: str,
    inspect: Callable[[Template], Awaitable[TemplateTraits]],
) -> TemplateChoices:
    """Choose between a Modelfile's `written` template, the GGUF's `built_in` one, and ChatML.

    `renderer` names code in Ollama that replaces the written template, which is then a stand-in.
    """
    gguf = Template(built_in, "gguf")
    traits = await inspect(gguf) if built_in.strip() else None
    usable = traits if traits and not traits.fault else None
    if usable and renderer:
        return TemplateChoices(
            TemplateChoice(gguf, usable, f"it stands in for Ollama's {renderer} renderer")
        )
    if written:
        own = Template(written, "modelfile")
        usual = TemplateChoice(own, await inspect(own), "the Modelfile has a TEMPLATE")
        reason = "the Modelfile's TEMPLATE cannot do what the request needs"
        return TemplateChoices(usual, TemplateChoice(gguf, usable, reason) if usable else None)
    if usable:
        return TemplateChoices(
            TemplateChoice(gguf, usable, "the Modelfile has no TEMPLATE, and the GGUF's works")
        )
    chatml = TemplateTraits(drops_calls=True)
    if traits:
        return TemplateChoices(
            TemplateChoice(CHATML, chatml, f"the GGUF's is broken ({traits.fault})")
        )
    return TemplateChoices(
        TemplateChoice(CHATML, chatml, "the model has no chat template", is_base_model=True)
    )

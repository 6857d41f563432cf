"""Templates as plain data, and the choice of one for a model. Only the sandbox runs templates."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import product
from typing import Literal

from puna.chat import renderers
from puna.messages.conversation import PromptText

Origin = Literal["request", "modelfile", "gguf", "renderer", "chatml"]


@dataclass(frozen=True, slots=True)
class Template:
    source: str
    origin: Origin
    # These are a request's own variables, in JSON. What is learned may depend on them.
    switches: str = ""

    @property
    def is_jinja(self) -> bool:
        return self.origin == "gguf" or "{%" in self.source


@dataclass(frozen=True, slots=True)
class TemplateTraits:
    """What rendering sample conversations showed about a template."""

    error: str = ""  # If set, this says why the template is unusable.
    capabilities: frozenset[str] = frozenset()  # It may have "tools", "thinking" and "insert".
    drops_system: bool = False
    drops_some_systems: bool = False  # It keeps one system message, but not several or a late one.
    drops_system_in_loop: bool = False  # It shows the system prompt only if the user spoke last.
    drops_lone_results: bool = False  # It shows a result only after its call.
    drops_later_calls: bool = False  # It shows only the first call of a turn.
    drops_text_or_calls: bool = False  # It shows only one of them, if a turn has both.
    drops_history: bool = False
    drops_developer: bool = False
    drops_other_roles: bool = False  # It skips or refuses a message whose role it does not name.
    # These two are about the earlier calls and results in a chat that offers no tools.
    drops_calls: bool = False
    drops_results: bool = False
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
# Ollama shows this for a model without a template, and its renderers' models often store it.
_BARE_PROMPT = Template("{{ .Prompt }}", "modelfile")


@dataclass(frozen=True, slots=True)
class TemplateChoice:
    template: Template
    traits: TemplateTraits
    reason: str  # This says why the template was chosen.
    is_base_model: bool = False
    refusal: str = ""  # If set, the model has no usable template, and only a raw prompt works.

    @property
    def fallback_warning(self) -> str:
        """The warning that applies to every conversation, or "" if there is none."""
        if self.refusal:
            return f"Only raw prompts work, because {self.refusal}."
        if self.template.origin == "chatml":
            return f"Puna falls back to the ChatML template, because {self.reason}."
        if self.traits.error:
            return f"The TEMPLATE is used as written, but {self.traits.error}."
        return ""

    def warnings(self, *, has_system: bool) -> list[str]:
        warnings = [self.fallback_warning] if self.fallback_warning else []
        if has_system and self.traits.drops_system and not self.template.is_jinja:
            warnings.append("The template has no place for a system prompt, so it is left out.")
        return warnings

    def lost_systems(self, systems: list[str], prompt: PromptText) -> list[str]:
        """Warn if a Go template that keeps only some system messages left out one of these."""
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
    more_capable: TemplateChoice | None = None  # The GGUF's does what the Modelfile's cannot.

    @property
    def capabilities(self) -> frozenset[str]:
        more_capable = self.more_capable.traits.capabilities if self.more_capable else frozenset()
        return self.usual.traits.capabilities | more_capable

    def for_needs(self, *preferred: set[str]) -> TemplateChoice:
        """Return a template that has the first set of capabilities that either one has."""
        choices = [self.usual, self.more_capable] if self.more_capable else [self.usual]
        for needs, choice in product(preferred, choices):
            if needs <= choice.traits.capabilities:
                return choice
        return self.usual


async def choose_template(
    *,
    written: str,
    built_in: str,
    renderer: str,
    switches: str = "",
    inspect: Callable[[Template], Awaitable[TemplateTraits]],
) -> TemplateChoices:
    """Choose between a Modelfile's `written` template, the GGUF's `built_in` one, and ChatML.

    If the model names a `renderer`, Ollama uses built-in code and ignores `written`. The GGUF's
    template stands in for that code, or else the one that Puna has for it.
    """
    gguf = Template(built_in, "gguf", switches)
    traits = await inspect(gguf) if built_in.strip() else None
    usable = traits if traits and not traits.error else None
    if usable and renderer:
        reason = f"it stands in for Ollama's {renderer} renderer"
        return TemplateChoices(TemplateChoice(gguf, usable, reason))
    if source := renderers.find(renderer):
        own = Template(source, "renderer")
        reason = f"it is Puna's own for Ollama's {renderer} renderer"
        return TemplateChoices(TemplateChoice(own, await inspect(own), reason))
    if renderer and "".join(written.split()) in ("", "{{.Prompt}}"):
        refusal = (
            f"Puna has no template for the renderer {renderer[:128]!r}, and the model has no "
            "working one of its own; upgrade Puna, or create the model with a TEMPLATE"
        )
        choice = TemplateChoice(_BARE_PROMPT, TemplateTraits(), refusal, refusal=refusal)
        return TemplateChoices(choice)
    if written:
        own = Template(written, "modelfile", switches)
        usual = TemplateChoice(own, await inspect(own), "the Modelfile has a TEMPLATE")
        reason = "the Modelfile's TEMPLATE cannot do what the request needs"
        return TemplateChoices(usual, TemplateChoice(gguf, usable, reason) if usable else None)
    if usable:
        reason = "the Modelfile has no TEMPLATE, and the GGUF's works"
        return TemplateChoices(TemplateChoice(gguf, usable, reason))
    reason = "the model has no chat template"
    if traits:
        reason = f"the GGUF's is broken ({traits.error})"
    chatml = TemplateTraits(drops_calls=True)
    return TemplateChoices(TemplateChoice(CHATML, chatml, reason, is_base_model=not traits))

"""A template as data, and what is known of it. Only the sandbox ever runs one."""

from dataclasses import dataclass
from typing import Literal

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

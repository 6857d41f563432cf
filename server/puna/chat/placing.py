"""Moves text that a template has no place for into turns that it does write."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile

from puna.chat.replies.described import calls_as_text, result_as_text, with_tools_described
from puna.chat.templates import Template, TemplateTraits
from puna.types import Conversation, Message


@dataclass(frozen=True, slots=True)
class MessageRewrite:
    """What has to move in one conversation."""

    tools: bool
    systems: bool
    takes_system: bool
    calls: bool
    results: bool
    loses_results: bool

    @classmethod
    def of(
        cls,
        conversation: Conversation,
        template: Template,
        traits: TemplateTraits,
        describes_tools: bool,
    ) -> "MessageRewrite":
        messages = conversation.messages
        homeless = messages if traits.drops_system else messages[1:]
        # What a Go template itself leaves out stays out, so that its prompt is Ollama's.
        may_drop = template.is_jinja and (traits.drops_system or traits.drops_some_systems)
        # Beside tools, a call in plain JSON would teach the model a syntax that is not read back.
        plain = () if conversation.tools else messages
        calls = traits.drops_calls and any(each.tool_calls for each in plain)
        results = traits.drops_results and any(each.role == "tool" for each in plain)
        return cls(
            tools=describes_tools,
            systems=may_drop and any(each.role == "system" for each in homeless),
            takes_system=not traits.drops_system,
            calls=calls and not traits.reads_go_messages,
            results=results and not traits.reads_go_messages,
            loses_results=results and traits.reads_go_messages,
        )

    @property
    def warnings(self) -> list[str]:
        if self.loses_results:
            return ["The TEMPLATE has no place for tool results, so they are left out."]
        kinds = {
            "some system messages": self.systems,
            "tool calls": self.calls,
            "tool results": self.results,
        }
        moved = " or ".join(kind for kind, is_moved in kinds.items() if is_moved)
        return [f"The template has no place for {moved}, so they joined other turns."] * bool(moved)

    def __call__(self, conversation: Conversation) -> Conversation:
        if self.tools:
            conversation = with_tools_described(conversation, takes_system=self.takes_system)
        messages = conversation.messages
        if self.calls:
            messages = tuple(map(calls_as_text, messages))
        if self.results:
            messages = tuple(map(result_as_text, messages))
        if self.systems:
            messages = tuple(self._with_systems_moved(messages))
        return replace(conversation, messages=messages)

    def _with_systems_moved(self, messages: tuple[Message, ...]) -> Iterator[Message]:
        """A late one stays at its point of the chat, so that the turns before it stay cached."""
        leading = tuple(takewhile(lambda each: each.role == "system", messages))
        if leading and self.takes_system:
            yield replace(leading[0], content="\n\n".join(each.content for each in leading))
            messages = messages[len(leading) :]
        waiting: list[str] = []
        for message in messages:
            if message.role == "system":
                waiting.append(message.content)
                continue
            if waiting and message.role == "user":
                message = replace(message, content="\n\n".join([*waiting, message.content]))
            elif waiting:
                yield Message("user", "\n\n".join(waiting))
            waiting = []
            yield message
        if waiting:
            yield Message("user", "\n\n".join(waiting))

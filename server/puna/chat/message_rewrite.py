"""Moves what a template would drop, such as tools or a system prompt, into turns that it keeps."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Self

from puna.chat.templates import Template, TemplateTraits
from puna.chat.tool_results import one_call_a_turn
from puna.messages.conversation import Conversation, Message

_INSTRUCTION = (
    "You can call these tools:\n{tools}\n\n"
    'To call one, reply with only a JSON object: {{"name": <its name>, "arguments": <an object>}}'
)


@dataclass(frozen=True, slots=True)
class MessageRewrite:
    """The rewrites that one conversation needs. Calling the object applies them."""

    describes_tools: bool
    moves_systems: bool
    takes_system: bool
    moves_calls: bool
    moves_results: bool
    loses_results: bool
    moves_lone_results: bool
    splits_calls: bool
    loses_later_calls: bool
    loses_text_or_calls: bool
    new_roles: dict[
        str, str
    ]  # The template would skip a message with one of these keys as its role.

    @classmethod
    def of(
        cls,
        conversation: Conversation,
        template: Template,
        traits: TemplateTraits,
        describes_tools: bool,
    ) -> Self:
        messages = conversation.messages
        new_roles = _new_roles(messages, template, traits)
        roles = [new_roles.get(each.role, each.role) for each in messages]
        drops_system = traits.drops_system or (traits.drops_system_in_loop and roles[-1] == "tool")
        at_risk = roles if drops_system else roles[1:]
        # What a Go template itself leaves out stays out, so that its prompt is Ollama's.
        may_drop = template.is_jinja and (drops_system or traits.drops_some_systems)
        # If tools are offered, a call in plain JSON would teach a syntax that is not parsed.
        plain = () if conversation.tools else messages
        calls = traits.drops_calls and any(each.tool_calls for each in plain)
        results = traits.drops_results and any(each.role == "tool" for each in plain)
        callers = [] if describes_tools or calls else [m for m in messages if m.tool_calls]
        later = [
            call for each in callers for call in each.tool_calls[1:]
        ] * traits.drops_later_calls
        # An id binds a result to its call. Without ids, the prompt stays the template's own.
        splits_calls = template.is_jinja and any(call.id for call in later)
        return cls(
            describes_tools=describes_tools,
            moves_systems=(may_drop or "system" in new_roles.values()) and "system" in at_risk,
            takes_system=not drops_system,
            moves_calls=calls and not traits.reads_go_messages,
            moves_results=results and not traits.reads_go_messages,
            loses_results=results and traits.reads_go_messages,
            moves_lone_results=traits.drops_lone_results
            and tuple(lone_results_as_text(messages)) != messages,
            splits_calls=splits_calls,
            loses_later_calls=bool(later) and not splits_calls,
            loses_text_or_calls=traits.drops_text_or_calls
            and any(each.content.strip() for each in callers),
            new_roles=new_roles,
        )

    @property
    def warnings(self) -> list[str]:
        if self.loses_results:
            return ["The TEMPLATE has no place for tool results, so they are left out."]
        kinds = {
            "some system messages": self.moves_systems,
            "some roles": "user" in self.new_roles.values(),
            "tool calls": self.moves_calls,
            "tool results": self.moves_results or self.moves_lone_results,
        }
        moved = " or ".join(kind for kind, is_moved in kinds.items() if is_moved)
        one_call = "The template shows one call a turn, so"
        said = {
            f"The template has no place for {moved}, so they joined other turns.": moved,
            f"{one_call} parallel calls got a turn each.": self.splits_calls,
            f"{one_call} the others are left out.": self.loses_later_calls,
            "The template shows a turn's text or its calls, so one of them is left out.": (
                self.loses_text_or_calls
            ),
        }
        return [warning for warning, applies in said.items() if applies]

    def __call__(self, conversation: Conversation) -> Conversation:
        if self.new_roles:
            known = (
                replace(m, role=self.new_roles.get(m.role, m.role)) for m in conversation.messages
            )
            conversation = replace(conversation, messages=tuple(known))
        if self.describes_tools:
            conversation = _with_tools_described(conversation, takes_system=self.takes_system)
        messages = conversation.messages
        if self.moves_lone_results:
            messages = tuple(lone_results_as_text(messages))
        if self.splits_calls:
            messages = tuple(one_call_a_turn(messages))
        if self.moves_calls:
            messages = tuple(map(calls_as_text, messages))
        if self.moves_results:
            messages = tuple(map(result_as_text, messages))
        if self.moves_systems:
            messages = tuple(self._with_systems_moved(messages))
        return replace(conversation, messages=messages)

    def _with_systems_moved(self, messages: tuple[Message, ...]) -> Iterator[Message]:
        """A late system message keeps its position, so that the turns before it stay cached."""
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


def _new_roles(
    messages: tuple[Message, ...], template: Template, traits: TemplateTraits
) -> dict[str, str]:
    """A Go template is given every role but `developer` as Ollama gives it."""
    roles = {each.role for each in messages} - {"system", "user", "assistant", "tool"}
    found = {"developer": "system"} if "developer" in roles and traits.drops_developer else {}
    if template.is_jinja and traits.drops_other_roles:
        others = roles - {"developer"}
        named = {role for role in others for q in "'\"" if f"{q}{role}{q}" in template.source}
        found |= dict.fromkeys(others - named, "user")
    return found


def _with_tools_described(conversation: Conversation, *, takes_system: bool) -> Conversation:
    tools = "\n".join(_json(tool.get("function", tool)) for tool in conversation.tools)
    instruction = _INSTRUCTION.format(tools=tools)
    messages = list(conversation.messages)
    role = "system" if takes_system else "user"
    places = [index for index, message in enumerate(messages) if message.role == role]
    if places:
        place = places[0 if takes_system else -1]
        content = f"{messages[place].content}\n\n{instruction}"
        messages[place] = replace(messages[place], content=content)
    else:
        messages.insert(0, Message(role, instruction))
    plain = (calls_as_text(result_as_text(message)) for message in messages)
    return replace(conversation, messages=tuple(plain), tools=())


def lone_results_as_text(messages: tuple[Message, ...]) -> Iterator[Message]:
    unanswered = 0
    for each in messages:
        unanswered = unanswered - 1 if each.role == "tool" else len(each.tool_calls)
        yield result_as_text(each) if unanswered < 0 else each


def result_as_text(message: Message) -> Message:
    if message.role != "tool":
        return message
    content = f"Result of {message.tool_name or 'the call'}:\n{message.content}"
    return Message("user", content, images=message.images)


def calls_as_text(message: Message) -> Message:
    calls = (_json({"name": call.name, "arguments": call.arguments}) for call in message.tool_calls)
    content = "\n".join(filter(None, (message.content, *calls)))
    return replace(message, content=content, tool_calls=())


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)

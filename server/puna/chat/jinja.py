"""Renders Jinja chat templates as transformers does, with a limit on their loop iterations."""

import json
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import cached_property
from itertools import chain, repeat
from operator import itemgetter
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment

from puna.chat.render_limits import MIN_STEPS, RenderLimits, RunawayError
from puna.chat.renderers.context import go_json, renderer_variables
from puna.errors import TemplateError
from puna.messages.conversation import Conversation, Message

# This names a filter and a variable. It has a space in it, so no template can refer to either.
_STEPS = "steps left"
_MAX_PROMPT_LENGTH = 2**26
CALL_ID_LENGTH = 9  # Mistral's templates refuse a call id of any other length.
_MAX_POWER_BITS = 2**16  # A larger power takes too long, in a call that cannot be interrupted.
_PROBE = "Zq question"
_THINKING_KEYS = ("reasoning_content", "thinking")
_PROBED_KEYS = (*_THINKING_KEYS, "reasoning", "thought", "tool_plan")


class JinjaTemplate:
    """Raises TemplateError if `source` is not a valid template."""

    def __init__(self, source: str) -> None:
        self._mentions_parts = "image" in source
        try:
            self._template = _ENVIRONMENT.from_string(_rewrite_loops(_ENVIRONMENT.parse(source)))
        except jinja2.TemplateSyntaxError as error:
            message = f"invalid template at line {error.lineno}: {error.message}"
            raise TemplateError(message) from None
        except (RecursionError, SyntaxError, ValueError) as error:  # It hit one of Python's limits.
            raise TemplateError(f"invalid template: {error}") from None

    def render(
        self, conversation: Conversation, *, bos: str, eos: str, open_reply: bool, is_probe: bool
    ) -> str:
        variables = {
            "documents": None,
            **conversation.switches,
            "add_generation_prompt": open_reply,
            "bos_token": bos,
            "eos_token": eos,
        }
        if conversation.think is not None:
            variables["enable_thinking"] = bool(conversation.think)
        if isinstance(conversation.think, str):
            variables["reasoning_effort"] = conversation.think
        errors, steps = [], RenderLimits.of(conversation).steps
        for shape in _shapes(conversation, _PROBED_KEYS if is_probe else _THINKING_KEYS):
            try:
                data = _in_parts(shape) if self._wants_parts else shape
                return self._render(variables | data, steps)
            except RunawayError:
                raise
            except TemplateError as error:
                errors.append(str(error))
        raise TemplateError(errors[0])

    @cached_property
    def _wants_parts(self) -> bool:
        """Some vision models' templates show a message only if its content is a list of parts."""

        def shows(shape: dict[str, Any]) -> bool:
            try:
                return _PROBE in self._render({"bos_token": "", "eos_token": ""} | shape)
            except TemplateError:
                return False

        plain = {"messages": [{"role": "user", "content": _PROBE}]}
        return self._mentions_parts and not shows(plain) and shows(_in_parts(plain))

    def _render(self, variables: dict[str, Any], steps: int = MIN_STEPS) -> str:
        parts, length = [], 0
        try:
            for part in self._template.generate(variables | {_STEPS: _steps_left(steps)}):
                parts.append(part)
                length += len(part)
                if length > _MAX_PROMPT_LENGTH:
                    raise RunawayError("the template was cut off, as its output has no end")
        except (TemplateError, MemoryError):
            raise
        except Exception as error:  # A template can raise any exception that Python has.
            reason = f"{type(error).__name__}: {str(error)[:1000]}"
            raise TemplateError(f"the template failed: {reason}") from None
        # A template can spell half a surrogate pair, which no tokenizer takes.
        return "".join(parts).encode(errors="replace").decode()


class RendererTemplate(JinjaTemplate):
    """One of Puna's own templates for Ollama's renderers, which have variables of their own."""

    def render(
        self, conversation: Conversation, *, bos: str, eos: str, open_reply: bool, is_probe: bool
    ) -> str:
        variables = renderer_variables(conversation) | {"add_generation_prompt": open_reply}
        return self._render(variables, RenderLimits.of(conversation).steps)


def _in_parts(shape: dict[str, Any]) -> dict[str, Any]:
    messages = [
        entry | {"content": [{"type": "text", "text": entry["content"]}]}
        for entry in shape["messages"]
    ]
    return shape | {"messages": messages}


def _copy(value: object) -> Any:
    return json.loads(json.dumps(value))


def _shapes(conversation: Conversation, thinking_keys: tuple[str, ...]) -> Iterator[dict[str, Any]]:
    """Yield messages and tools in the usual shape, and then in those that some templates need."""

    def usual() -> dict[str, Any]:
        messages = _messages(conversation.messages, thinking_keys)
        return {"messages": messages, "tools": _copy(conversation.tools) or None}

    yield usual()
    if not conversation.tools:  # Some templates loop over the tools without a check for None.
        yield usual() | {"tools": []}
    if any(each.role == "assistant" and not each.thinking for each in conversation.messages):
        shape = usual()
        for entry in shape["messages"]:
            if entry["role"] == "assistant":
                # Some templates fail unless every reply has this key.
                entry.setdefault("reasoning_content", "")
        yield shape
    if any(each.tool_calls for each in conversation.messages):
        shape = usual()
        for entry in shape["messages"]:
            for call in entry.get("tool_calls", ()):  # Some want OpenAI's form, a JSON string.
                call["function"]["arguments"] = _to_json(call["function"]["arguments"])
        yield shape
    if any(each.tool_calls and not each.content for each in conversation.messages):
        shape = usual()
        for entry in shape["messages"]:
            if "tool_calls" in entry:  # Some templates index into even an empty content.
                entry["content"] = entry["content"] or " "
        yield shape


def _messages(messages: Iterable[Message], thinking_keys: tuple[str, ...]) -> list[dict[str, Any]]:
    """Convert to transformers' shape. Results are matched to calls by id, or else in order."""
    entries = []
    # This maps a call's id in the request to the id that the template sees, and the tool's name.
    unanswered: dict[str, tuple[str, str]] = {}
    call_count = 0
    for message in messages:
        entry: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.thinking:
            entry |= dict.fromkeys(thinking_keys, message.thinking)
        if message.tool_calls:
            entry["tool_calls"], unanswered = [], {}
        for call in message.tool_calls:
            call_count += 1
            is_usable = len(call.id) == CALL_ID_LENGTH and call.id.isalnum()
            call_id = call.id if is_usable else f"call{call_count:05d}"
            unanswered[call.id or call_id] = (call_id, call.name)
            function = {"name": call.name, "arguments": _copy(call.arguments)}
            entry["tool_calls"].append({"id": call_id, "type": "function", "function": function})
        if message.role == "tool":
            key = message.tool_call_id
            key = key if key in unanswered else next(iter(unanswered), key)
            call_id, name = unanswered.pop(key, (key, ""))
            entry |= {"name": message.tool_name or name, "tool_call_id": call_id}
        entries.append(entry)
    return entries


def _steps_left(count: int) -> Iterator[None]:
    """Yield `count` steps and then raise. It is built from itertools, so a step runs no Python."""

    def refuse() -> NoReturn:
        raise RunawayError

    return chain(repeat(None, count), iter(refuse, None))


@pass_context
def _counted(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    return map(itemgetter(0), zip(items, context.parent[_STEPS], strict=False))


def _rewrite_loops(template: nodes.Template) -> nodes.Template:
    for loop in list(template.find_all(nodes.For)):
        _break_when_idle(loop)
        loop.iter = nodes.Filter(loop.iter, _STEPS, [], [], None, None, lineno=loop.lineno)
    return template


def _break_when_idle(loop: nodes.For) -> None:
    """Add a `break` to a search loop that only sets a flag, and so is quadratic in a chat's length.

    Once the flag makes one iteration do nothing, no later iteration can change the flag.
    """
    match loop:
        case nodes.For(
            target=nodes.Name(name=counter),
            iter=nodes.Call(node=nodes.Name(name="range")),
            body=[nodes.If() as branch],
            else_=[],
            test=None,
            recursive=False,
        ):
            test = branch.test.node if isinstance(branch.test, nodes.Not) else branch.test
        case _:
            return
    match test:
        case nodes.Getattr(node=nodes.Name(name=name)) if name not in (counter, "loop"):
            if not branch.body:
                branch.body = [nodes.Break(lineno=loop.lineno)]
            elif not (branch.elif_ or branch.else_):
                branch.else_ = [nodes.Break(lineno=loop.lineno)]


class _Generation(Extension):
    """`{% generation %}` marks text for training masks, and changes nothing in a prompt."""

    tags: ClassVar = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Environment(SandboxedEnvironment):
    """Unlike transformers' sandbox, this lets a template change lists: each render gets copies."""

    intercepted_binops = frozenset(["**"])

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        are_integers = isinstance(left, int) and isinstance(right, int)
        if are_integers and (left.bit_length() - 1) * right > _MAX_POWER_BITS:
            raise RunawayError("the template was cut off, as it computes too large a number")
        return super().call_binop(context, operator, left, right)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        """Jinja would print nothing for it, and so hide what the template tried."""
        raise jinja2.exceptions.SecurityError(f"the sandbox forbids the attribute {attribute!r}")


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: object) -> NoReturn:
    raise TemplateError(f"the template refused the conversation: {str(message)[:1000]}")


_ENVIRONMENT = _Environment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols], optimized=False
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.filters["json"] = go_json
_ENVIRONMENT.filters[_STEPS] = _counted
_ENVIRONMENT.globals["raise_exception"] = _refuse
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)

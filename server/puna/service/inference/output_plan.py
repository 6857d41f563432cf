"""How a request's reply is parsed, which grammar constrains it, and how long it may think."""

from collections.abc import Container
from dataclasses import dataclass, field, replace

from puna.chat.output.expected import ExpectedOutput
from puna.chat.output.output_parser import OutputParser
from puna.chat.output.reply_format import BARE_JSON, ReplyFormat, ThinkingTags
from puna.chat.output.reply_grammar import reply_grammar
from puna.chat.output.tool_schemas import ToolSchema, tools_by_name
from puna.messages.generate import AnswerStops, Grammar, ThinkingBudget
from puna.service.inference.prompt import ChatInput, Prompt
from puna.service.inference.request import GenerateRequest


@dataclass(slots=True)
class OutputPlan:
    output_parser: OutputParser | None = None  # A reply that can only be plain text needs none.
    grammar: Grammar | None = None
    thinking_budget: ThinkingBudget | None = None
    warnings: list[str] = field(default_factory=list)
    expected: ExpectedOutput = field(default_factory=lambda: ExpectedOutput(ReplyFormat()))

    def answer_stops(self, stops: tuple[str, ...], control: Container[str]) -> AnswerStops | None:
        """Return the stop strings that must not end the thinking. A turn's markers still may."""
        form = self.expected.format
        if not (thinking := form.thinking):
            return None
        closer = thinking.closer.strip()
        own = tuple(s for s in stops if s and s.strip() not in control and closer not in s)
        headers = tuple(each.strip() for each in form.openers)
        rule = AnswerStops(own, thinking.opener, closer, self.expected.is_thinking, headers)
        return rule if own else None

    def ending_warnings(self) -> list[str]:
        if not (self.output_parser and (names := self.output_parser.extra_calls)):
            return []
        return [
            f"Parallel tool calls are off, so the model's further calls were left out: "
            f"{', '.join(dict.fromkeys(names))}."
        ]


def plan_output(request: GenerateRequest, chat_input: ChatInput, prompt: Prompt) -> OutputPlan:
    choice, form = request.tool_choice, _format(request, chat_input, prompt)
    is_required = choice.mode == "required"
    tools = _callable_tools(request) if form.calls else {}
    messages = chat_input.conversation.messages
    expected = ExpectedOutput(
        form,
        tools,
        is_thinking=_is_thinking(chat_input, prompt, form.thinking),
        may_think=chat_input.conversation.think is not False,
        is_constrained=is_required or bool(request.grammar),
        is_parallel=choice.is_parallel and not choice.name,
        takes_other_tools=request.takes_other_tools,
        used_ids=frozenset(call.id for message in messages for call in message.tool_calls),
    )
    grammar = None
    if expected.is_constrained:
        grammar = reply_grammar(expected, None if is_required else request.grammar)
    has_parts = tools or form.thinking or form.openers
    plan = OutputPlan(
        OutputParser(expected) if has_parts else None,
        grammar,
        _budget(request, expected),
        [],
        expected,
    )
    if grammar and any(key.lower() == "stop" and stop for key, stop in request.options.items()):
        plan.warnings.append("The stop strings were ignored, because a grammar ends the reply.")
    if request.thinking_budget is not None and chat_input.conversation.think and not form.thinking:
        plan.warnings.append(
            "The thinking budget was ignored, because the template does not show how thinking ends."
        )
    if tools and form.loses_calls and any(message.tool_calls for message in messages):
        plan.warnings.append(
            "The template has no place for earlier tool calls, so they are left out."
        )
    return plan


def _format(request: GenerateRequest, chat_input: ChatInput, prompt: Prompt) -> ReplyFormat:
    form, think = prompt.reply_format, chat_input.conversation.think
    if chat_input.conversation.suffix or (chat_input.is_verbatim and not request.splits_raw):
        form = ReplyFormat()
    # As in Ollama, tags are only text to a client that has turned a Go template's thinking off.
    is_off = think is False and not chat_input.choice.template.is_jinja and not form.openers
    if is_off and not _is_thinking(chat_input, prompt, form.thinking):
        form = replace(form, thinking=None)
    if _written_start(chat_input):
        form = replace(form, text_opener="")
    return replace(form, calls=BARE_JSON) if chat_input.describes_tools else form


def _callable_tools(request: GenerateRequest) -> dict[str, ToolSchema]:
    choice, tools = request.tool_choice, tools_by_name(request.conversation.tools)
    if choice.mode == "none":
        return {}
    return {choice.name: tools[choice.name]} if choice.name else tools


def _written_start(chat_input: ChatInput) -> str:
    """Return the start of the reply, if the client has written one for the model to continue."""
    last = chat_input.conversation.messages[-1]
    return last.content if last.role == "assistant" and not last.tool_calls else ""


def _is_thinking(chat_input: ChatInput, prompt: Prompt, thinking: ThinkingTags | None) -> bool:
    if not thinking:
        return False
    # A template may end the prompt with the opener, or with the last message's unfinished thinking.
    thought = chat_input.conversation.messages[-1].thinking.strip()
    if prompt.text.text.rstrip().removesuffix(thought).rstrip().endswith(thinking.opener):
        return True
    start = _written_start(chat_input).lstrip()
    return start.startswith(thinking.opener) and thinking.closer.strip() not in start


def _budget(request: GenerateRequest, expected: ExpectedOutput) -> ThinkingBudget | None:
    form, thinking = expected.format, expected.format.thinking
    if request.thinking_budget is None or not thinking:
        return None
    # Unless a tool call may come next, the answer is opened too, so the model cannot think again.
    answer = form.text_opener_after_thinking
    closing = thinking.closer + (answer if answer.strip() and not expected.tools else "")
    # If every part of a reply has a header, then further thinking would begin with one too.
    has_header = form.text_opener.strip() and answer.endswith(form.text_opener)
    header = answer.removesuffix(form.text_opener) if has_header else ""
    return ThinkingBudget(
        request.thinking_budget,
        opener="" if expected.is_thinking else thinking.opener,
        closer=thinking.closer.strip(),
        closing=closing,
        reopener=header + thinking.opener,
    )

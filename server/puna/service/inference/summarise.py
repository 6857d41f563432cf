"""Has a model summarise a conversation, so that an agent can go on with a shorter history."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace
from itertools import takewhile

from puna.errors import PromptTooLongError, PunaError
from puna.messages.conversation import Message
from puna.messages.generate import Delta, TokenCounts
from puna.service.inference.generate import Generator
from puna.service.inference.request import Done, GenerateRequest, Started, ToolChoice

Messages = tuple[Message, ...]

_MAX_SUMMARY_TOKENS = 4096
_INSTRUCTION = Message(
    "user",
    "The conversation above is about to be deleted. Write the notes that you will need to carry on "
    "without it: what the user wants, the instructions that still apply, what has been found, "
    "decided and changed, and what is left to do. Include what any earlier notes say. Keep names, "
    "paths and numbers exact. Be brief, call no tool, and reply with only the notes.",
)


@dataclass(frozen=True, slots=True)
class Summary:
    text: str
    kept: Messages = ()  # These calls still await a result, so they stay as they are.

    def as_messages(self) -> Messages:
        notes = f"These notes replace the earlier part of our conversation:\n\n{self.text}"
        return (Message("user", notes), *self.kept)


async def summarise(
    request: GenerateRequest, generator: Generator
) -> AsyncGenerator[Started | Summary | Done]:
    """Yield `Started`, the `Summary` and `Done`.

    The prompt begins as the conversation's own did, so the cache has most of it. A history that
    leaves no room for the notes is read in pieces, each after the notes on those before it.
    """
    messages = request.conversation.messages
    system = tuple(takewhile(lambda message: message.role == "system", messages))
    unread, kept = _split_off_open_calls(messages[len(system) :])
    notes: Messages = ()
    count, total = len(unread), TokenCounts()
    has_started = must_truncate = False
    while True:
        history, texts, done = (*notes, *unread[:count], _INSTRUCTION), [], None
        if must_truncate:
            # Truncation drops old messages whole, but of a single message it keeps the end.
            history = (_as_one_message((*unread[:count], *notes, _INSTRUCTION)),)
        piece = _request_for(request, (*system, *history), truncate=must_truncate)
        try:
            async with aclosing(generator.generate(piece)) as events:
                async for event in events:
                    if isinstance(event, Delta):
                        texts.append(event.text)
                    elif isinstance(event, Done):
                        done, total = event, _sum(total, event.counts)
                    elif not has_started:
                        has_started = True
                        yield event
        except PromptTooLongError:
            if must_truncate:
                raise
        if not done or (_was_crowded_out(done, piece) and not must_truncate):
            half = _halfway(unread[:count])
            count, must_truncate = half or count, not half
            continue
        if not (text := "".join(texts).strip()):
            raise PunaError(f"{request.model} wrote an empty summary, so nothing was compacted")
        notes, unread = Summary(text).as_messages(), unread[count:]
        count, must_truncate = len(unread), False
        if not unread:
            yield Summary(text, kept)
            yield replace(done, counts=total)
            return


def _request_for(request: GenerateRequest, messages: Messages, truncate: bool) -> GenerateRequest:
    # Turning `think` off could change the prompt's start, whereas a budget of 0 does not.
    return replace(
        request,
        conversation=replace(request.conversation, messages=messages),
        options={"num_predict": _MAX_SUMMARY_TOKENS} | request.options,
        truncate=truncate,
        grammar=None,
        tool_choice=ToolChoice("none"),
        thinking_budget=0,
        top_logprobs=None,
    )


def _as_one_message(messages: Messages) -> Message:
    lines = []
    for message in messages:
        lines += [f"{message.role}: {message.content}"] if message.content else []
        lines += (f"call of {call.name}: {call.arguments}" for call in message.tool_calls)
    return Message("user", "\n\n".join(lines))


def _was_crowded_out(done: Done, request: GenerateRequest) -> bool:
    """Whether the notes were cut by a context that was more than half full of the prompt."""
    generated = done.counts.generated
    is_context_full = done.reason == "length" and generated != request.options["num_predict"]
    return is_context_full and generated < done.counts.prompt


def _halfway(messages: Messages) -> int:
    """Return the cut nearest the middle that parts no call from its result, or 0 if none does."""
    cuts = [index for index, each in enumerate(messages) if index and each.role != "tool"]
    return min(cuts, key=lambda index: abs(2 * index - len(messages)), default=0)


def _split_off_open_calls(messages: Messages) -> tuple[Messages, Messages]:
    results = len(list(takewhile(lambda message: message.role == "tool", reversed(messages))))
    caller = len(messages) - results - 1
    if caller >= 0 and len(messages[caller].tool_calls) > results:
        return messages[:caller], messages[caller:]
    return messages, ()


def _sum(first: TokenCounts, second: TokenCounts) -> TokenCounts:
    return TokenCounts(
        prefilled=first.prefilled + second.prefilled,
        cached=first.cached + second.cached,
        generated=first.generated + second.generated,
    )

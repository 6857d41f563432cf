"""Renders sample conversations to learn what a template supports and which tokens frame a turn."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from typing import Any

from puna.chat.escaping import Guard
from puna.chat.go.template import GoTemplate
from puna.chat.output.patterns import ARGUMENTS, ID, INDEX, NAME
from puna.chat.output.reply_format import ReplyFormat
from puna.chat.render_limits import RunawayError
from puna.chat.rendering import SpecialTexts, compiled, render, render_as_is
from puna.chat.templates import Template, TemplateTraits
from puna.errors import TemplateError
from puna.messages.conversation import Conversation, Message, SpecialTokens, ToolCall
from puna.util.marker_search import MarkerSearch

Messages = tuple[Message, ...]
Tools = tuple[dict[str, Any], ...]

# The samples start with "Zq" or "zq", which no real template has, so they are easy to find.
_SYSTEM = Message("system", "Zq system rule")
_SECOND_SYSTEM = Message("system", "Zq second rule")
_LATE_SYSTEM = Message("system", "Zq late rule")
_QUESTION = Message("user", "Zq first question")
_ANSWER = Message("assistant", "Zq answer")
_FOLLOW_UP = Message("user", "Zq second question")
_CHAT = (_QUESTION, _ANSWER, _FOLLOW_UP, Message("assistant", "Zq more"), Message("user", "Zq end"))
_THOUGHT, _KEY, _SECOND_KEY, _CALL_ID = "Zq thought", "Zq one", "Zq two", "Zq0call00"
_CALL = ToolCall("zq_lookup", {"key": _KEY}, _CALL_ID)
_CALLS = (_CALL, ToolCall("zq_lookup", {"key": _SECOND_KEY}))
_CALLER = Message("assistant", tool_calls=(_CALL,))
_RESULT = Message("tool", "Zq result", tool_name="zq_lookup", tool_call_id=_CALL_ID)
_PROPERTIES = {"key": {"type": "string", "description": "The key"}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["key"]}
_FUNCTION = {"name": "zq_lookup", "description": "Looks a key up", "parameters": _PARAMETERS}
_TOOLS = ({"type": "function", "function": _FUNCTION},)

_THINKING_WORDS = re.compile(
    r"enable_thinking|reasoning_content|reasoning_effort|\bthinking\b|think>|\[/?THINK\]"
)
# A renderer's template has this if it shares its source, or its tags, with a model that thinks.
_NEVER_THINKS = "set never_thinks = true"
_NAMED_ROLE = re.compile(r"""(?i)role['"\]]*\s*(?:==)?\s*['"](\w+)['"]""")
_MAX_ROLES = 12
_WORD = re.compile(r"[\w-]+")
_REMOVAL = re.compile(r"""\bsplit\(\s*(['"])(.+?)\1|\breplace\(\s*(['"])(.+?)\3\s*,\s*(?:''|"")""")
# A template may open the model's thinking for it, and yet show no other sign of thinking.
_THINKING_TAG = re.compile(r"(?i)think|thought")
# llama.cpp also ends a reply at these, but they separate the files of a fill-in-the-middle prompt.
_INFILL_SEPARATOR = re.compile(r"(?i)fim|repo|file")


def inspect(template: Template) -> TemplateTraits:
    def sample(*messages: Message, tools: bool = False) -> str:
        conversation = Conversation(messages, _TOOLS if tools else ())
        try:
            return render(template, conversation, SpecialTexts()).prompt.text
        except TemplateError as error:
            if isinstance(error, RunawayError) and messages == (_QUESTION,) and not tools:
                raise  # The other samples would each take as long.
            errors.append(str(error))
            return ""

    errors: list[str] = []
    try:
        program = compiled(template)
        plain = sample(_QUESTION)
    except TemplateError as error:
        return TemplateTraits(error=str(error))
    with_tools = sample(_QUESTION, tools=True)
    chat = sample(_SYSTEM, _QUESTION, _ANSWER, _FOLLOW_UP)
    if isinstance(program, GoTemplate):
        capabilities = program.capabilities
    else:
        can_call = {"tools"} if "zq_lookup" in with_tools else set()
        thinks = _THINKING_WORDS.search(template.source) and _NEVER_THINKS not in template.source
        can_think = {"thinking"} if thinks else set()
        capabilities = frozenset(can_call | can_think)
    if _QUESTION.content not in plain + with_tools + chat and _FOLLOW_UP.content not in chat:
        reason = errors[0] if errors else "the template drops the user's text"
        return TemplateTraits(reason, capabilities)
    crowded = sample(_SYSTEM, _SECOND_SYSTEM, _QUESTION, _ANSWER, _LATE_SYSTEM, _FOLLOW_UP)
    keeps_all = all(rule.content in crowded for rule in (_SYSTEM, _SECOND_SYSTEM, _LATE_SYSTEM))
    tool_turn = sample(_QUESTION, _CALLER, _RESULT)
    loop = lone = ""
    if template.is_jinja and _RESULT.content in tool_turn:
        loop, lone = sample(_SYSTEM, _QUESTION, _CALLER, _RESULT), sample(_QUESTION, _RESULT)

    parallel = wordy = ""
    if _KEY in tool_turn or (_KEY in sample(_QUESTION, _CALLER, _RESULT, tools=True)):
        second = replace(_RESULT, tool_call_id="")
        parallel = sample(
            _QUESTION, replace(_CALLER, tool_calls=_CALLS), _RESULT, second, tools=True
        )
        wordy = sample(_QUESTION, replace(_ANSWER, tool_calls=(_CALL,)), _RESULT, tools=True)

    def drops(role: str) -> bool:
        early, late = (replace(each, role=role) for each in (_SECOND_SYSTEM, _LATE_SYSTEM))
        text = sample(_SYSTEM, early, _QUESTION, _ANSWER, late, _FOLLOW_UP)
        return not (early.content in text and late.content in text)

    return TemplateTraits(
        capabilities=capabilities,
        drops_developer=drops("developer"),
        drops_other_roles=drops("zqrole"),
        drops_system=bool(chat) and _SYSTEM.content not in chat,
        drops_some_systems=_SYSTEM.content in chat and not keeps_all,
        drops_system_in_loop=bool(loop) and _SYSTEM.content not in loop,
        drops_lone_results=bool(lone) and _RESULT.content not in lone,
        drops_later_calls=bool(parallel) and _SECOND_KEY not in parallel,
        drops_text_or_calls=bool(wordy) and not (_ANSWER.content in wordy and _KEY in wordy),
        drops_history=bool(chat) and _ANSWER.content not in chat,
        drops_calls=bool(tool_turn) and _KEY not in tool_turn,
        drops_results=bool(tool_turn) and _RESULT.content not in tool_turn,
        reads_go_messages=isinstance(program, GoTemplate) and "messages" in program.names,
    )


def find_end_of_turn(template: Template, special: SpecialTokens) -> str | None:
    """Find the special token that closes a final assistant turn and never occurs inside one."""
    tokens = sorted(special.control | special.added, key=len, reverse=True)
    markers = SpecialTexts(special.bos, special.eos)
    inside = "\n".join(_insides_of_turns(template, markers))
    # Many Go templates leave a closing assistant message open, so try an earlier one as well.
    for messages in ((_QUESTION, _ANSWER), (_QUESTION, _ANSWER, _FOLLOW_UP)):
        for text in _renderings(template, Conversation(messages), markers):
            tail = text.partition(_ANSWER.content)[2].lstrip()
            while closer := next((token for token in tokens if tail.startswith(token)), None):
                if closer not in inside:
                    return closer
                tail = tail.removeprefix(closer).lstrip()
    return next((t for t in _last_tokens(template, markers, tokens) if t not in inside), None)


def _last_tokens(template: Template, markers: SpecialTexts, tokens: list[str]) -> Iterator[str]:
    """Yield the token that ends a finished chat, even if words separate it from the answer."""
    for closed in _renderings(template, Conversation((_QUESTION, _ANSWER)), markers):
        for opened in _renderings(template, Conversation((_QUESTION,)), markers, open_reply=True):
            tail = closed.partition(_ANSWER.content)[2].rstrip()
            # A template that always opens the next reply does not show how one ends.
            yield from (t for t in tokens if tail.endswith(t) and not opened.rstrip().endswith(t))


def _insides_of_turns(template: Template, markers: SpecialTexts) -> Iterator[str]:
    """Yield what the template puts between the thinking, the text and the calls of one turn."""
    thoughtful = replace(_ANSWER, thinking=_THOUGHT)
    caller = replace(thoughtful, content="", tool_calls=_CALLS)
    for turn in (thoughtful, caller, replace(_ANSWER, tool_calls=_CALLS)):
        conversation = Conversation((_QUESTION, turn), _TOOLS, think=True)
        for text in _renderings(template, conversation, markers):
            parts = (_THOUGHT, _ANSWER.content, _KEY, _SECOND_KEY)
            if found := [text.rindex(part) for part in parts if part in text]:
                yield text[min(found) : max(found)]


def _renderings(
    template: Template,
    conversation: Conversation,
    markers: SpecialTexts,
    *,
    open_reply: bool = False,
) -> Iterator[str]:
    """Yield at most one rendering. If the template refuses, try with tools added or removed."""
    for tools in (conversation.tools, () if conversation.tools else _TOOLS):
        try:
            sample = replace(conversation, tools=tools)
            yield render_as_is(template, sample, markers, open_reply=open_reply, is_probe=True)
        except TemplateError:
            continue
        return


def learn_guard(
    template: Template, special: SpecialTokens, end_of_turn: str | None, form: ReplyFormat
) -> Guard:
    """Learn which tokens to escape. Raise RunawayError if a plain question never renders."""
    tokens = special.control | special.added
    sampler = _Sampler(template, SpecialTexts(special.bos, special.eos), MarkerSearch(tokens))
    lone = sampler.lone_prompt()
    turn_tokens = sampler.turn_tokens(form)
    ends = {text for text, token in tokens.items() if token in special.ending}
    ends = {text for text in ends if not _INFILL_SEPARATOR.search(text)}
    ends |= {special.eos, end_of_turn or ""} & tokens.keys()
    removals = _REMOVAL.findall(template.source) if template.is_jinja else []
    words = {word for token in turn_tokens | ends for word in _WORD.findall(token)}
    phrases = _own_phrases(form, lone, MarkerSearch(turn_tokens), MarkerSearch(ends))
    is_unchanged = lone.removeprefix(special.bos).strip() == _QUESTION.content
    return Guard(
        control="\0".join(special.control),
        turns="\0".join(sorted(turn_tokens | ends)),
        added="\0".join(special.added) if removals else "",
        removed="\0".join(sorted({each[1] or each[3] for each in removals})),
        forged_roles="\0".join(sorted(words - _roles(template))),
        own_phrases="|".join(phrases),
        is_bare=is_unchanged and turn_tokens <= {special.bos},
    )


@dataclass(frozen=True, slots=True)
class _Sampler:
    template: Template
    markers: SpecialTexts
    search: MarkerSearch

    def lone_prompt(self) -> str:
        try:
            conversation = Conversation((_QUESTION,), is_chat=False)
            return render_as_is(self.template, conversation, self.markers)
        except RunawayError:
            raise
        except TemplateError:
            return ""

    def turn_tokens(self, form: ReplyFormat) -> set[str]:
        """Return the tokens around turns, except those that a model writes inside its own turn."""
        # Some templates work only with tools. The others would add their prose about calls.
        tools = () if self._opened(_CHAT) else _TOOLS
        chat = self._opened(_CHAT, tools)
        between = chat.partition(_ANSWER.content)[2].partition(_FOLLOW_UP.content)[0]
        before_reply = self._stable_tokens((_QUESTION,), tools, after=_QUESTION.content)
        adds_nothing = self._opened((_QUESTION,), tools) == self._closed((_QUESTION,), tools)
        if adds_nothing and len(before_reply) <= 1:  # The model opens its own turn.
            before_reply |= set(self.search.split(form.text_opener)[1:2])
        if form.thinking:
            opener, closer = map(self.search.split, (form.thinking.opener, form.thinking.closer))
            before_reply -= {*opener[-2:-1], *closer[1:2]}
        others = self._stable_tokens((_SYSTEM, *_CHAT), tools) | self._around_result()
        for role in sorted(_roles(self.template) - {"tool"}):
            messages = (_QUESTION, _ANSWER, Message(role, _RESULT.content))
            others |= self._tokens_in(self._closed(messages, tools).partition(_ANSWER.content)[2])
        others -= self._tokens_in(" ".join(_strings(astuple(form))))
        others = {token for token in before_reply | others if not _THINKING_TAG.search(token)}
        return self._tokens_in(between) | others

    def _around_result(self) -> set[str]:
        """Return the tokens that a tool's result adds to a chat."""

        def after_call(*results: Message) -> set[str]:
            text = self._closed((_QUESTION, _CALLER, *results), _TOOLS)
            # Some templates leave the call out, and still write its result.
            return self._tokens_in(text.partition(_KEY if _KEY in text else _QUESTION.content)[2])

        return after_call(_RESULT) - after_call()

    def _stable_tokens(self, messages: Messages, tools: Tools, after: str = "") -> set[str]:
        """Return the tokens that do not depend on `think`. The others are only switches."""
        texts = [self._opened(messages, tools, think) for think in (None, True, False)]
        tails = (text.partition(after)[2] if after else text for text in texts if text)
        found = list(map(self._tokens_in, tails))
        return set.intersection(*found) if found else set()

    def _closed(self, messages: Messages, tools: Tools) -> str:
        with suppress(TemplateError):
            conversation = Conversation(messages, tools)
            return render_as_is(self.template, conversation, self.markers, open_reply=False)
        return ""

    def _opened(self, messages: Messages, tools: Tools = (), think: bool | None = None) -> str:
        with suppress(TemplateError):
            conversation = Conversation(messages, tools, think)
            return render(self.template, conversation, self.markers).prompt.text
        return ""

    def _tokens_in(self, text: str) -> set[str]:
        return set(self.search.split(text)[1::2])


def _roles(template: Template) -> set[str]:
    """Return the usual roles, and those that the template has a branch for."""
    named = list(dict.fromkeys(_NAMED_ROLE.findall(template.source)))
    return {"system", "user", "assistant", "tool", *named[:_MAX_ROLES]}


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        for member in value:
            yield from _strings(member)


def _own_phrases(
    form: ReplyFormat, prompt: str, turn_tokens: MarkerSearch, ends: MarkerSearch
) -> Iterator[str]:
    """Yield regexes for the headers that a model builds from turn tokens mid-reply, as in Harmony.

    A header is let through only as a whole, so it cannot be turned into that of another role.
    Headers that occur in `prompt` are left out, because only the template may write those.
    """
    openers = {form.text_opener, form.text_opener_after_thinking}
    closers = {form.text_closer}
    if form.thinking:
        openers.add(form.thinking.opener)
        closers.add(form.thinking.closer)
    if calls := form.calls:
        openers |= {calls.prefix, calls.prefix_after_thinking, *calls.other_prefixes}
        openers |= {calls.prefix_after_text or "", calls.next or ""}
    headers = {opener.partition(ARGUMENTS)[0].strip() for opener in openers} - {""}
    phrases = {(closer.strip(), header) for closer in ("", *closers) for header in headers}
    for closer, header in sorted(phrases, key=lambda pair: (-len("".join(pair)), pair)):
        parts = turn_tokens.split(header)
        is_lone_token = len(parts) == 3 and not "".join(parts[::2])
        is_own = len(parts) > 1 and not is_lone_token and header not in prompt
        if is_own and not any(ends.find(closer + header)):
            pattern = re.escape(closer) + r"\s{0,4}" * bool(closer) + re.escape(header)
            yield re.sub(f"[{NAME}{ID}{INDEX}]", lambda _: r"[\w.:-]{0,128}", pattern)

"""Where a prompt parted from an earlier one, on prompts that a real template renders."""

import random
from dataclasses import replace
from pathlib import Path

import pytest

from puna.chat.rendering import SpecialTexts, render
from puna.chat.templates import Template
from puna.messages.conversation import Conversation, Message, PromptText, ToolCall
from puna.messages.generate import ImageLayout, PlacedImage, TokenCounts
from puna.messages.worker import Weights
from puna.service.inference.cache_misses import PromptHistory, Scope, SentPrompt, explain_miss
from puna.service.inference.prompt import Prompt

TOOLS = "{% if tools %}<tools>{% for t in tools %}{{ t | tojson }}\n{% endfor %}</tools>{% endif %}"
TURN = (
    "<|{{ m.role }}|>{% if m.role == 'tool' %}{{ m.content | tojson }}{% else %}"
    "{{ m.content | trim }}{% endif %}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}<|end|>\n"
)
OPENER = "<|assistant|><think>"
TOOLS_FIRST = TOOLS + "{% for m in messages %}" + TURN + "{% endfor %}" + OPENER
SYSTEM_FIRST = (
    "{% for m in messages %}" + TURN + "{% if loop.first %}" + TOOLS + "{% endif %}{% endfor %}"
) + OPENER


def tool(name, description="Reads a file."):
    return {"type": "function", "function": {"name": name, "description": description}}


CHAT = Conversation(
    (
        Message("system", "Use read and write. It is 09:14."),
        Message("user", "Fix the bug.\n"),
        Message("assistant", "I will look.", tool_calls=(ToolCall("read", {"path": "a.py"}),)),
        Message("tool", 'print("a")\nok'),
        Message("assistant", "", tool_calls=(ToolCall("read", {"path": "b.py"}),)),
        Message("tool", "ok"),
        Message("user", "ok"),
    ),
    (tool("read"), tool("write"), tool("run")),
)


def sent(conversation, template=SYSTEM_FIRST, dropped=0, images=()):
    first, *rest = conversation.messages
    shown = replace(conversation, messages=(first, *rest[dropped:]))
    text = render(Template(template, "gguf"), shown, SpecialTexts()).prompt
    placed = tuple(PlacedImage(0, ImageLayout(digest, (1, 1), []), b"") for digest in images)
    prompt = Prompt(text, [0] * 10 * len(text.text), images=placed, dropped_messages=dropped)
    return SentPrompt.of(prompt, conversation)


def why(conversation, *earlier, cached=0, **how):
    counts = TokenCounts(2000, cached)
    return explain_miss(sent(conversation, **how), conversation, earlier, counts).summary


def edited(index, chat=CHAT, **changes):
    messages = list(chat.messages)
    messages[index] = replace(messages[index], **changes)
    return replace(chat, messages=tuple(messages))


@pytest.mark.parametrize("template", [TOOLS_FIRST, SYSTEM_FIRST])
def test_any_edit_of_a_text_is_put_down_to_its_message(template):
    choose, earlier = random.Random(0), sent(CHAT, template)
    for index, message in enumerate(CHAT.messages):
        text = message.content.strip()
        place = f"message {index + 1} of 7 ({message.role})" if index else "the system prompt"
        for at in (0, len(text), choose.randint(0, len(text))):
            for content in {text[:at] + "#" + text[at:], text[: max(1, at - 1)]} - {text}:
                chat = edited(index, content=content)
                assert why(chat, earlier, template=template) == f"parted at {place}"


@pytest.mark.parametrize("template", [TOOLS_FIRST, SYSTEM_FIRST])
@pytest.mark.parametrize(
    ("tools", "place"),
    [
        ((tool("read"), tool("write", "New."), tool("run")), "tool 2 of 3"),
        ((tool("write"), tool("read"), tool("run")), "tool 1 of 3"),
        ((*CHAT.tools, tool("more")), "tool 4 of 4"),
        (CHAT.tools[:2], "a tool that was removed"),
    ],
)
def test_a_changed_tool_is_named_by_its_number(template, tools, place):
    chat = replace(CHAT, tools=tools)
    assert why(chat, sent(CHAT, template), template=template) == f"parted at {place}"


def test_of_two_changes_the_first_in_the_prompt_is_named():
    chat = replace(edited(0, content="It is 09:15."), tools=CHAT.tools[1:])
    assert why(chat, sent(CHAT)) == "parted at the system prompt"
    assert why(chat, sent(CHAT, TOOLS_FIRST), template=TOOLS_FIRST) == "parted at tool 1 of 2"


@pytest.mark.parametrize("index", [2, 4])
def test_a_changed_call_is_put_down_to_its_message(index):
    chat = edited(index, tool_calls=(ToolCall("read", {"path": "c.py"}),))
    assert why(chat, sent(CHAT)) == f"parted at message {index + 1} of 7 (assistant)"


def test_the_nearest_earlier_prompt_counts_and_not_the_latest():
    other = Conversation((Message("system", "Write a title."), Message("user", "Hi")))
    chat = edited(5, content="failed")
    assert why(chat, sent(CHAT), sent(other)) == "parted at message 6 of 7 (tool)"


def test_a_chat_that_only_grew_did_not_part():
    more = (Message("assistant", "Done."), Message("user", "Next."))
    longer, earlier = replace(CHAT, messages=CHAT.messages + more), sent(CHAT)
    assert why(longer, earlier, cached=earlier.tokens - 20) == "new from message 8 on"
    assert why(longer, earlier) == why(CHAT, earlier) == "no longer cached"
    assert why(longer, earlier, dropped=5) == "truncated to num_ctx"
    assert why(longer) == "first prompt"


def test_a_date_that_the_template_writes_is_not_blamed_on_the_client():
    def dated(day):
        return f"{day} March" + SYSTEM_FIRST

    assert why(CHAT, sent(CHAT, dated(1)), template=dated(2)) == "parted at the template's own text"


def test_another_image_under_the_same_text_is_named():
    chat = edited(1, images=(b"",))
    cause = why(chat, sent(chat, images=[b"cat"]), images=[b"dog"])
    assert cause == "parted at an image of message 2 of 7 (user)"


def test_a_role_of_the_clients_own_is_not_repeated():
    chat = edited(5, role="secret")
    assert why(chat, sent(CHAT)) == "parted at message 6 of 7"


def test_the_history_keeps_a_chat_once_and_stays_within_its_bounds():
    def add(owner, text):
        scope = Scope(owner, Weights(Path(), "weights"), ())
        history.add(scope, SentPrompt.of(Prompt(PromptText(text), []), Conversation(())))
        return scope

    history = PromptHistory()
    chat = [add("", "turn " * turns) for turns in range(1, 100)][-1]
    assert len(history.of(chat)) == 1
    for length in (10, 2**20):
        scopes = {
            add(str(n % 300), f"{n}:" + "x" * length) for n in range(2000 if length < 99 else 50)
        }
        kept = [prompt for scope in scopes for prompt in history.of(scope)]
        assert 0 < len(kept) <= 256
        assert sum(len(prompt.text) for prompt in kept) <= 2**25
    history.clear("weights")
    assert not any(map(history.of, scopes))

import asyncio

from hypothesis import given
from hypothesis import strategies as st

from puna.chat.truncation import drop_old_messages, fit_messages
from puna.messages.conversation import Message, ToolCall


def size(messages):
    return sum(5 + len(message.content) for message in messages)


def fit(messages, budget, limit=None, measured=None):
    async def count(candidate):
        if measured is not None:
            measured.append(len(candidate))
        return size(candidate)

    return asyncio.run(fit_messages(tuple(messages), count, budget=budget, limit=limit or budget))


def drop(messages, budget, reply_length=0):
    async def count(candidate):
        return size(candidate)

    return asyncio.run(
        drop_old_messages(tuple(messages), count, budget=budget, reply_length=reply_length)
    )


def chat(turns):
    return [
        Message(role, f"{role} {turn}") for turn in range(turns) for role in ("user", "assistant")
    ]


def test_an_agent_keeps_its_task_and_loses_whole_rounds_of_calls():
    task = Message("user", "Task")
    rounds = [
        message
        for number in range(30)
        for message in (
            Message("assistant", tool_calls=(ToolCall("f", {}, str(number)),)),
            Message("tool", "x" * 20, tool_call_id=str(number)),
        )
    ]
    first, call, result, *_, last = fit([*chat(3), task, *rounds], 200).messages
    assert (first, last) == (task, rounds[-1])
    assert call.tool_calls[0].id == result.tool_call_id != "0"


def test_a_long_result_before_the_last_one_is_cut_and_the_system_prompt_is_not():
    start = [Message("system", "Rule" * 20), Message("user", "Task"), Message("assistant")]
    fitted = fit([*start, Message("tool", "x" * 999 + "END"), Message("tool", "Short")], 150)
    assert fitted.messages == (*start, Message("tool", "x" * 33 + "END"), Message("tool", "Short"))
    assert (fitted.dropped_characters, fitted.shortened_roles) == (966, ("tool",))


def test_a_last_message_that_fits_alone_stays_whole_beside_a_long_system_prompt():
    question = Message("user", "q" * 40)
    fitted = fit([Message("system", "START" + "s" * 60), question], 75, limit=100)
    assert fitted.messages == (Message("system", "START" + "s" * 20), question)


def test_what_cannot_fit_is_never_measured():
    few, many = [], []
    fit(chat(500), 2000, measured=few)
    fit(chat(50_000), 2000, measured=many)
    assert sum(many) < 2 * sum(few)


def test_a_growing_chat_is_cut_in_few_places():
    starts = {fit(chat(turns), 3000).messages[0] for turns in range(100, 300)}
    assert len(starts) <= 12


def test_a_reply_that_fills_the_context_is_mostly_cut_where_its_next_turn_is():
    agreed = 0
    for turns in range(100, 140):
        asked = [*chat(turns), Message("user", "Go on")]
        reply = Message("assistant", "x" * (4000 - size(asked)))
        shifted = drop(asked, 3000, len(reply.content))
        next_turn = fit([*asked, reply, Message("user", "More")], 3000, 4000)
        agreed += shifted.messages[0] == next_turn.messages[0]
    assert agreed >= 38


roles = st.sampled_from(["system", "user", "user", "assistant", "assistant", "tool"])
messages = st.lists(st.builds(Message, roles, st.text("ab", max_size=60)), min_size=1, max_size=30)


@given(messages, st.integers(10, 300))
def test_system_messages_and_the_last_stay_in_order_and_the_counts_add_up(messages, budget):
    fitted = fit(messages, budget, limit=budget + 20)
    whole = tuple(messages) if size(messages) <= budget + 20 else drop(messages, budget).messages
    *kept, last = whole
    remaining = iter(messages[:-1])
    assert all(any(message is other for other in remaining) for message in kept)
    assert [m for m in kept if m.role == "system"] == [
        m for m in messages[:-1] if m.role == "system"
    ]
    assert last is messages[-1]
    assert size(whole) - size(fitted.messages) == fitted.dropped_characters
    for cut, original in zip(fitted.messages, whole, strict=True):
        has_part = str.startswith if cut.role == "system" else str.endswith
        assert has_part(original.content, cut.content)
    if fitted.dropped_characters:
        assert size(fitted.messages) <= budget + 20 < size(whole)
    if 5 * len(whole) + len(last.content) <= budget + 20:
        assert fitted.messages[-1] == last
    assert fitted.dropped_messages == len(messages) - len(fitted.messages)
    if size(messages) <= budget + 20:
        assert list(fitted.messages) == messages
    elif size(fitted.messages) > budget:
        assert sum(message.role == "user" for message in fitted.messages) <= 1

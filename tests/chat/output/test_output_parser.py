import random

import pytest

from puna.chat.output.output_parser import OutputParser
from puna.messages.conversation import Message, ToolCall
from puna.messages.generate import Delta, Logprob
from tests.chat.output.families import (
    ALL_QUOTED,
    HARMONY,
    OBJECT,
    SOURCES,
    UNQUOTED,
    deltas,
    expecting,
    jinja,
    split,
    tool,
    written,
)

EVERY_TYPE = {
    "code": "1234",
    "extras": ["cot", "a, b"],
    "guest": {"age": 41, "name": "Zoë"},
    "nights": 3,
    "note": None,
    "pets": False,
    "price": -12.5,
}
CODE = {"code": "if a < b && c {\n    say(\"}\", '\\d');\n} 🙂", "note": "  indented "}
CALLS = [("book", EVERY_TYPE), ("book.list-all", {}), ("book", CODE)]
JSON, BARE, TAGGED = SOURCES["json"], SOURCES["bare"], SOURCES["tagged"]
BOOK = '{"name": "book", "arguments": {"code": "A"}}'
BOOKED = [("book", {"code": "A"})]
families = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)


def answer(content="", thinking="", calls=()):
    return Message("assistant", content, thinking, tuple(ToolCall(*call) for call in calls))


@families
def test_calls_come_back_as_the_template_wrote_them(source):
    text = written(source, answer(calls=CALLS))
    assert repr(split(expecting(source), text)) == repr(("", "", CALLS))


@families
def test_prose_is_content_and_so_is_text_before_a_call(source):
    prose = 'Use {"name": "demo"} or [1, 2] if a < b, and book(it).'
    assert split(expecting(source), written(source, answer(prose))) == ("", prose, [])
    text = written(source, answer("Looking.", calls=BOOKED))
    assert split(expecting(source), text) == ("", "" if source == BARE else "Looking.", BOOKED)


@families
def test_an_unknown_tool_and_a_call_cut_short_are_content(source):
    unknown = written(source, answer(calls=[("books", {"code": "A"})]))
    cut = written(source, answer(calls=[("book", {"code": "Abc"})])).partition("bc")[0]
    for text in (unknown, cut):
        assert split(expecting(source), text) == ("", text, [])


@families
def test_any_scramble_of_a_reply_splits_the_same_wherever_it_is_cut(source):
    chance, expected = random.Random(1), expecting(source)
    text = written(source, answer("Hi", "Hm" * ("muse" in source), CALLS))
    for _ in range(8):
        starts = (chance.randrange(len(text)) for _ in range(4))
        split(expected, text[:40] + "".join(text[start : start + 40] for start in starts))


@pytest.mark.parametrize("name", ["json", "tagged", "go"])
def test_thinking_is_kept_apart_whoever_opens_it(name):
    source = SOURCES[name]
    text = written(source, answer("Yes", "Is 1 </ 2?", BOOKED))
    assert split(expecting(source, think=True), text) == ("Is 1 </ 2?", "Yes", BOOKED)


def test_tags_after_the_start_of_a_reply_are_content():
    assert split(expecting(JSON), "Say <muse>a</muse>") == ("", "Say <muse>a</muse>", [])


def test_a_call_in_thinking_counts_only_if_the_reply_ends_with_it():
    drafted = f"Maybe <use>{BOOK}</use>"
    assert split(expecting(JSON), f"<muse>{drafted}</muse>No") == (drafted, "No", [])
    assert split(expecting(JSON), f"<muse>{drafted} or") == (drafted + " or", "", [])
    assert split(expecting(JSON), f"<muse>{drafted}\n") == ("Maybe ", "", BOOKED)


def test_thinking_tags_are_found_in_a_template_that_only_strips_them():
    source = jinja("", text="{{ m.content.split('</x:think>')[-1] }}")
    assert split(expecting(source, ()), "<x:think>Hm</x:think>Yes") == ("Hm", "Yes", [])


def test_thinking_may_be_opened_by_words_that_only_the_prompt_has():
    thought = "{% if m.thinking %}{{ m.thinking }}[ANSWER]{% endif %}"
    source = jinja("", thought=thought, prompt="My steps:")
    assert split(expecting(source, ()), "Hm[ANSWER]Yes") == ("Hm", "Yes", [])


def test_a_closer_alone_says_that_the_model_chose_not_to_think():
    assert split(expecting(JSON), "</muse>\n\nYes") == ("", "Yes", [])


def test_text_before_a_call_may_have_an_opener_of_its_own():
    text = "{{ '<aside>' if m.tool_calls else '<say>' }}{{ m.content }}"
    source = jinja("<use>{{ c.function | tojson }}</use>", text=text)
    assert split(expecting(source), f"<aside>Wait<use>{BOOK}</use>") == ("", "Wait", BOOKED)


def test_nested_elements_make_lists_and_objects():
    rooms = {"type": "array", "items": {"properties": {"no": {"type": "string"}}}}
    expected = expecting(SOURCES["elements"], [tool("f", rooms=rooms, none={"type": "array"})])
    items = "<item><no>1</no><beds><item>2</item></beds></item>" * 2
    [(_, arguments)] = split(expected, f"<use>f<rooms>{items}</rooms><none></none></use>")[2]
    assert arguments == {"rooms": [{"no": "1", "beds": [2]}] * 2, "none": []}


def test_a_template_that_writes_no_calls_is_read_by_the_tag_that_it_tells_of():
    source = "Call in <tool_call> tags. " + jinja("")
    assert split(expecting(source), f"<tool_call>{BOOK}</tool_call>") == ("", "", BOOKED)
    assert split(expecting(jinja("")), BOOK) == ("", "", BOOKED)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("json", '<use>{"arguments":{"code":"A",},"name":"book"}'),
        ("json", "<use>\n\n{'name': 'book', 'parameters': {'code': 'A'}} </use>\n"),
        ("json", '<use>{"name": "book", "arguments": "{\\"code\\": \\"A\\"}"}</use>'),
        ("headed", '[RUN]book[WITH]{"code": "A"}'),
        ("tagged", "<use><fn=book><in=code>A</in></fn>"),
        ("tagged", "<use>\n<fn=book>\n<in=code>\nA\n</fn>\n</use>"),
        ("python", "<py>[book(code = 'A',)]</py>"),
    ],
)
def test_a_model_may_be_looser_than_its_template(name, text):
    assert split(expecting(SOURCES[name]), text) == ("", "", BOOKED)


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (JSON, f"<use>[{BOOK}, {BOOK}]</use>"),
        (JSON, f"<use>{BOOK}\n{BOOK}</use>"),
        (jinja(OBJECT, before="<do>[", after="]</do>"), f"<do>[{BOOK}, {BOOK}]</do>"),
        (jinja(OBJECT, before="<do>[", after="]</do>"), f"<do>{BOOK}</do><do>{BOOK}</do>"),
        (jinja(OBJECT[:-1], before="<do>[", after="]</do>"), f"<do>[{BOOK}, {BOOK}]</do>"),
    ],
    ids=range(5),
)
def test_calls_may_be_listed_otherwise_than_in_the_template(source, text):
    assert split(expecting(source), text) == ("", "", BOOKED * 2)


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (UNQUOTED, "[book(code=f(x), nights=3)]"),
        (UNQUOTED, '[book(nights=3, code="f(x)")]'),
        (ALL_QUOTED, '[book(code="f(x)", nights=3)]'),
        (ALL_QUOTED, '[book(code="f(x)", nights="3")]'),
    ],
    ids=range(4),
)
def test_python_values_are_read_however_the_template_quotes_them(source, text):
    assert split(expecting(source), text) == ("", "", [("book", {"code": "f(x)", "nights": 3})])


def test_a_template_that_refuses_not_to_think_still_shows_its_calls():
    source = "{{ raise_exception('No') if enable_thinking is false }}" + SOURCES["headed"]
    assert split(expecting(source, think=None), '[RUN]book[WITH]{"code": "A"}')[2] == BOOKED


def test_a_template_that_trips_on_empty_content_still_shows_its_calls():
    source = jinja("[RUN]" + OBJECT, thought="{{ m.content[0].thought }}")
    assert split(expecting(source), "[RUN]" + BOOK)[2] == BOOKED


def test_a_sample_call_in_the_prompt_is_not_taken_for_the_end_of_a_real_one():
    sample = "Write calls so. " * 20 + '<do>[{"name": "f"}]</do><over><turn>assistant:'
    source = jinja(OBJECT, before="<do>[", after="]</do>").partition("{% if add_gen")[0]
    source += f"{{{{ {sample!r} if add_generation_prompt else '<turn>assistant:' }}}}"
    assert split(expecting(source), f"<do>[{BOOK}]</do>") == ("", "", BOOKED)


def test_a_constrained_answer_may_hold_the_marker_that_closes_it():
    text = '[SAY]{"a": "[/SAY]"}[/SAY]'
    assert split(expecting(SOURCES["list"], is_constrained=True), text)[1] == '{"a": "[/SAY]"}'


def test_a_broken_call_takes_neither_its_neighbours_nor_the_text_after_them():
    broken = '<use>{"name": "book", "arguments": {"code" "A"}}</use>'
    text = f"<use>{BOOK}</use>{broken}<use>{BOOK}</use> Done."
    assert split(expecting(JSON), text) == ("", broken + " Done.", BOOKED * 2)


@pytest.mark.parametrize("value", ["NaN", "1e999", "[" * 5000, "9" * 5000], ids=range(4))
def test_a_value_that_json_cannot_carry_makes_no_call(value):
    text = '<use>{"name": "book", "arguments": {"price": ' + value + "}}</use>"
    assert "".join(part.text for part in deltas(expecting(JSON), [text])) == text


def test_values_take_the_type_that_the_schema_gives():
    arguments = '{"code": 12, "nights": "3", "pets": "no", "extras": "[1]", "x": "\\ud83d"}'
    [(_, typed)] = split(expecting(JSON), f'<use>{{"name": "book", "arguments": {arguments}}}')[2]
    assert typed == {"code": "12", "nights": 3, "pets": "no", "extras": [1], "x": "\ufffd"}
    tools = [tool("f", **{"a b": {"$ref": "#/properties/c"}, "c": {"enum": ["1"]}, "d": True})]
    text = "<use><fn=f><in=a b>1</in><in=d>1</in></fn></use>"
    assert split(expecting(TAGGED, tools), text)[2] == [("f", {"a b": "1", "d": 1})]


def test_a_value_may_hold_the_tag_that_closes_it():
    text = written(TAGGED, answer(calls=[("book", {"code": "End with </in>.\n"})]))
    assert split(expecting(TAGGED), text)[2] == [("book", {"code": "End with </in>.\n"})]


def test_an_unmarked_call_that_is_only_talked_about_is_content():
    source = jinja('{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}')
    assert split(expecting(source), f"Send {BOOK} to it.") == ("", f"Send {BOOK} to it.", [])
    assert split(expecting(source), f"Now: {BOOK}") == ("", "Now: ", BOOKED)
    assert split(expecting(BARE), f"{BOOK}; {BOOK}") == ("", "", BOOKED * 2)


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.book<|channel|>commentary json",
        "<|channel|>commentary to=functions.book <|constrain|>json",
        "<|channel|>analysis to=book",
    ],
)
def test_harmony_has_its_recipient_on_either_side_of_the_channel(header):
    start = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
    preamble = "<|channel|>commentary<|message|>Wait<|end|><|start|>assistant"
    text = start + preamble + header + '<|message|>{"code": "A"}'
    assert split(expecting(HARMONY), text) == ("Hm", "Wait", BOOKED)
    assert split(expecting(HARMONY), start + "<|channel|>final<|message|>Hi") == ("Hm", "Hi", [])


def test_text_is_held_only_while_it_may_be_a_marker():
    parser = OutputParser(expecting(JSON))
    texts = [[part.text for part in parser.feed(Delta(each))] for each in ("a <", "u", "p", " b")]
    assert texts == [["a "], [], ["<up"], [" b"]]
    [early] = OutputParser(expecting(BARE)).feed(Delta('{"answer": '))
    assert early.text == '{"answer": '


def test_calls_are_numbered_and_keep_an_id_of_the_models_own_unless_it_is_taken():
    text = "".join(f"[RUN]book[REF]{ref}[WITH]{{}}" for ref in ("abcDEF123", "abcDEF123", "x" * 9))
    parts = deltas(expecting(SOURCES["headed"], used_ids=frozenset(["x" * 9])), [text])
    calls = [call for part in parts for call in part.tool_calls]
    assert [(call.index, call.id[:5]) for call in calls] == [
        (0, "abcDE"),
        (1, "call_"),
        (2, "call_"),
    ]
    assert calls[1].id != calls[2].id


def test_every_logprob_comes_out_once_and_in_order():
    parser, text = OutputParser(expecting(JSON)), f"<muse>a</muse>b<use>{BOOK}</use>"
    fed = [Delta(each, (Logprob(each.encode(), -1),)) for each in text]
    parts = [part for delta in fed for part in parser.feed(delta)] + parser.close()
    assert b"".join(entry.piece for part in parts for entry in part.logprobs) == text.encode()


def test_tags_that_a_template_puts_around_results_are_text_in_an_answer():
    text, asking = "<response>Hi</response>", "{# Answer in <response></response> #}" + JSON
    assert split(expecting(asking), text) == ("", "Hi", [])
    result = "{% if m.role == 'tool' %}<response></response>{% endif %}"
    wrapping = JSON.replace("{{ m.role }}:", "{{ m.role }}:" + result)
    assert split(expecting(wrapping), text) == ("", text, [])


def test_a_plan_that_the_template_writes_before_every_call_is_thinking():
    plan = "{# thinking #}<plan>{{ m.tool_plan }}</plan>"
    source = jinja(f"<use>{OBJECT}</use>", before=plan)
    assert split(expecting(source), f"<plan>Hm</plan><use>{BOOK}</use>") == ("Hm", "", BOOKED)

"""Grammars on a random-weight model, which wants to say anything but what they allow."""

import json
import re
import threading

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from puna.chat.output.schema_check import find_fault, needs_check
from puna.engine.constraints import ThinkingMeter
from puna.engine.grammar import compiler
from puna.errors import BadRequestError
from puna.limits import MAX_GRAMMAR_LENGTH, MAX_OPTIONAL_PROPERTIES
from puna.llama.spelling import spell
from puna.messages.generate import Grammar, ThinkingBudget
from tests.engine.conftest import grammars_of

PROMPT = [1, 40, 41, 42]
FLAG = {"type": "boolean"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def optional_flags(count):
    return {"properties": {f"k{number}": FLAG for number in range(count)}}


def schema_grammar(schema):
    return Grammar("json", json.dumps(schema), "format")


def bound(grammar, **request):
    return {"grammar": grammar, "top_logprobs": None, **request}


@pytest.fixture
def vocabulary(random_model):
    return random_model("llama", False).vocabulary


@pytest.fixture
def allows(vocabulary):
    def check(schema, value):
        matcher = grammars_of(vocabulary).matcher(schema_grammar(schema))
        tokens = spell(vocabulary, value if isinstance(value, str) else json.dumps(value))
        if matcher.allowed_part(tokens) != tokens:
            return False
        for token in tokens:
            matcher.accept(token)
        return matcher.is_satisfied

    return check


leaves = st.sampled_from([
    FLAG,
    {"enum": ["é", "a\"b", None, 3]},
    {"type": "integer", "minimum": -5, "maximum": 300},
    {"type": "string", "maxLength": 4},
    {"type": "string", "pattern": "^[a-c]{2}$"},
    {"$ref": "#/$defs/named"},
    {"allOf": [{"$ref": "#/$defs/named"}, record(extra=FLAG)]},
    {"oneOf": [{"const": 1, "title": "One"}, {"const": 2, "title": "Two"}]},
    record(id=FLAG) | {"oneOf": [record(kind={"const": 1}), record(kind={"const": 2})]},
    record(id=FLAG) | {"oneOf": [{"required": ["left"]}, {"required": ["right"]}]},
    {"oneOf": [{"properties": {"kind": {"const": kind}}} for kind in (1, 2)]},
    {"oneOf": [record(left=FLAG), record(right=FLAG)]},
    {"oneOf": [record(kind={"const": 1}), record(kind={"const": 2}, more=FLAG)]},
])  # fmt: skip
schemas = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.builds(record, first=inner, second=inner),
        st.builds(lambda item: {"type": "array", "items": item, "maxItems": 2}, inner),
        st.builds(lambda *options: {"anyOf": list(options)}, inner, inner),
    ),
    max_leaves=4,
)


def test_every_reply_that_stops_is_valid_under_its_schema(new_engine):
    bench = new_engine()

    @settings(max_examples=25)
    @given(st.lists(schemas, min_size=1, max_size=4), st.integers(0, 99))
    def check(chosen, seed):
        chosen = [each | {"$defs": {"named": record(name=FLAG)}} for each in chosen]
        requests = [bound(schema_grammar(each), draft_limit=None, stop=('"',)) for each in chosen]
        outcomes = [
            bench.submit(PROMPT, 900, request=request, temperature=1, seed=seed)
            for request in requests
        ]
        bench.drain()
        for schema, outcome in zip(chosen, outcomes, strict=True):
            assert outcome.error is None
            assert outcome.finish.reason == "stop"
            jsonschema.validate(json.loads(outcome.text), schema)

    check()


@pytest.mark.parametrize("architecture", ["llama", "mamba"])
def test_forced_tokens_take_no_step_and_change_no_pick(new_engine, architecture):
    grammar = schema_grammar(record(a_rather_long_key=FLAG, another_rather_long_key=FLAG))
    quick, slow = new_engine(architecture), new_engine(architecture)
    forced = quick.run(PROMPT, 200, request=bound(grammar))
    scored = slow.run(PROMPT, 200, request={"grammar": grammar})
    assert forced.text == scored.text
    assert quick.steps == 3
    assert slow.steps == len(scored.logprobs) == forced.finish.counts.generated > 40
    assert max(scored.scores) < -0.01, "log-probabilities are the model's, not the grammar's"


def test_the_limit_on_tokens_holds_inside_a_forced_run(new_engine):
    outcome = new_engine().run(PROMPT, 5, request=bound(schema_grammar(record(long_key=FLAG))))
    assert (outcome.finish.reason, outcome.finish.counts.generated) == ("length", 5)


@pytest.mark.parametrize(
    ("syntax", "source"),
    [
        ("regex", r"(yes|no)/\d{2}"),
        ("lark", 'start: ("yes" | "no") "/" /[0-9]{2}/'),
        ("lark", '\ufeffroot ::= ("yes" | "no") "/" digit digit\r\ndigit ::= [0-9]\r\n'),
    ],
)
def test_patterns_lark_and_gbnf_bind_the_reply(new_engine, syntax, source):
    outcome = new_engine().run(PROMPT, 50, request=bound(Grammar(syntax, source, "grammar")))
    assert re.fullmatch(r"(yes|no)/\d{2}", outcome.text)


def test_objects_are_closed_unless_their_schema_says_otherwise(allows):
    both = {"a": True, "b": True}
    assert not allows(record(a=FLAG), both)
    assert not allows({"properties": {"a": FLAG}}, 3)
    assert allows(record(a=FLAG) | {"additionalProperties": True}, both)
    assert allows(record(a=FLAG) | {"required": ["a", "b"]}, both)
    assert allows({"type": "object"}, both)
    joined = {"allOf": [{"$ref": "#/$defs/a"}, record(b=FLAG)], "$defs": {"a": record(a=FLAG)}}
    assert allows(joined, both)
    assert not allows(joined, both | {"c": True})
    assert allows(record(format=FLAG, uniqueItems=FLAG), {"format": True, "uniqueItems": False})


def test_keywords_that_rule_nothing_out_are_no_obstacle(allows):
    tags = {"type": "array", "uniqueItems": False, "items": {"type": "string", "format": "path"}}
    assert allows(record(tags=tags), {"tags": ["x", "x"]})
    assert allows({"type": "object", "propertyNames": {"type": "string"}}, {"a": 1})


def nodes(*kinds):
    """As pydantic writes a union of models that recur, whose discriminator has a default."""
    union = {"oneOf": [{"$ref": f"#/$defs/{kind}"} for kind in kinds], "discriminator": {}}
    models = {kind: {"properties": {"op": {"const": kind}, "of": union}} for kind in kinds}
    return union | {"$defs": models}


def keyed(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": FLAG}


def string(**keywords):
    return {"type": "string", **keywords}


EITHER = optional_flags(2) | {"oneOf": [{"required": ["k0"]}, {"required": ["k1"]}]}
PAIRS = [record(a={"const": a}, b={"const": b}) for a, b in ((1, 1), (1, 2), (2, 1))]
NESTED = {"oneOf": [{"$ref": "#/$defs/a"}, PAIRS[2]], "$defs": {"a": {"oneOf": PAIRS[:2]}}}
LINKED = {"type": "object", "properties": {"a": {"$ref": "#", "type": "object", "x-note": 1}}}
EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (nodes("a", "b"), {"op": "a", "of": {"op": "b"}}, {"op": "a", "of": {}}),
        (EITHER, {"k1": True}, {"k0": True, "k1": True}),
        (NESTED, {"a": 1, "b": 2}, {"a": 2, "b": 2}),
        (LINKED, {"a": {"a": {}}}, {"a": 1}),
        (keyed({"enum": ["a", "b"]}), {"b": True}, {"c": True}),
        (keyed({"$ref": "#/$defs/a"}) | {"$defs": {"a": {"const": "a"}}}, {"a": True}, {"a": 1}),
        (keyed(string(pattern="^a+$")), {"aa": True}, {"ab": True}),
        (keyed({"minLength": 1}), {"a": True}, {"": True}),
        (optional_flags(2) | {"maxProperties": 2}, {"k1": True}, {"k2": True}),
        ({"anyOf": [{"not": {}}, FLAG]}, True, 1),
        (FLAG | {"enum": None}, True, 1),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 2**62, 2**63),
        ({"type": "integer", "minimum": 2**60 + 1, "maximum": 2**62}, 2**61, 2**60),
        ({"type": "integer", "exclusiveMinimum": 2**60, "maximum": 2**62}, 2**61, 2**60),
        ({"type": "integer", "maximum": 2**60 - 1}, 2**59, 2**60),
        ({"type": "integer", "minimum": -(2**62), "maximum": -(2**60) - 1}, -(2**61), -(2**60)),
        ({"type": "integer", "maximum": 2**53 - 1}, 2**53 - 1, 2**53),
        ({"const": 10**18}, 10**18, 10**18 + 1),
        ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, -0.5, 10**39),
        (string(pattern=r"^[^[\]]\[[a&&b]$"), '"a[&"', '"[[a"'),
        (string(pattern=EMAIL, format="email"), '"a.b@c.de"', '"a..b@c.de"'),
        (string(pattern=r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), '"-.5"', '"-."'),
        (string(format="date"), '"2000-02-29"', '"1900-02-29"'),
        (string(format="date-time"), '"2023-12-31T10:10:59.5+01:00"', '"2023-12-31T10:10:60Z"'),
    ],
)
def test_what_generators_write_is_enforced(allows, schema, valid, invalid):
    assert allows(schema, valid)
    assert not allows(schema, invalid)


PAIR = optional_flags(2)
ONLY_FIRST, BOTH = {"k0": True}, {"k0": True, "k1": True}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "keyword"),
    [
        ({"type": "array", "uniqueItems": True}, [1, 2], [1, 1], "uniqueItems"),
        ({"anyOf": [{"type": "array", "uniqueItems": True}, FLAG]}, [1], [1, 1], "uniqueItems"),
        ({"type": "array", "contains": FLAG}, [True], [1], "contains"),
        (PAIR | {"dependentRequired": {"k0": ["z"]}}, ONLY_FIRST | {"z": 1}, BOTH, "dependentR"),
        (PAIR | {"dependencies": {"k0": ["k1"]}}, BOTH, ONLY_FIRST, "dependencies"),
        (
            PAIR | {"if": record(k0=FLAG), "then": {"required": ["k1"]}},
            BOTH,
            ONLY_FIRST,
            "required",
        ),
        (PAIR | {"minProperties": 2}, BOTH, ONLY_FIRST, "minProperties"),
        (optional_flags(3) | {"maxProperties": 1}, ONLY_FIRST, BOTH, "maxProperties"),
        (keyed({"format": "date"}), {"2020-01-02": True}, ONLY_FIRST, "propertyNames"),
        (keyed({"format": "date-time"}), {"2020-01-02T03:04:05Z": True}, BOTH, "propertyNames"),
        (keyed({"pattern": "k", "minLength": 3}), {"k00": True}, BOTH, "propertyNames"),
        ({"type": "integer", "not": {"const": 1}, "x-guidance": 1}, 2, 1, "not"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, 1.5, 1, "oneOf"),
        (
            {"oneOf": [record(a=FLAG), record(a=FLAG, b=FLAG)]},
            {"a": True},
            {"a": True, "b": True},
            "oneOf",
        ),
        (
            {"type": "object", "patternProperties": {"^k": FLAG, "0$": {"const": True}}},
            BOTH,
            {"k0": False},
            "const",
        ),
        (string(pattern="^(?!x)"), '"y"', '"x"', "pattern"),
        (string(pattern=r"a\b"), '"a"', '"ab"', "pattern"),
    ],
)
def test_what_no_grammar_can_hold_is_found_in_the_finished_value(
    allows, schema, valid, invalid, keyword
):
    texts = [each if isinstance(each, str) else json.dumps(each) for each in (valid, invalid)]
    assert all(allows(schema, text) for text in texts)
    assert not allows(schema, "null"), "the other keywords still hold"
    assert needs_check(json.dumps(schema))
    assert find_fault(json.dumps(schema), texts[0]) == ""
    assert find_fault(json.dumps(schema), texts[1]).startswith(keyword)


def test_any_json_may_be_laid_out_freely_but_not_without_end(allows):
    for text in ('{"a":1}', '{"a": [1, 2]}', '{\n    "a": 1\n}'):
        assert allows({"type": "object"}, text)
    assert not allows({"type": "object"}, "{" + "\n" * 10 + "}")
    assert not allows({"type": "object"}, "{" + " " * 30 + "}")


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        (schema_grammar({"$ref": "#/$defs/absent"}), "absent"),
        (schema_grammar({"$ref": "other.json"}), r"\$ref.*other.json"),
        (schema_grammar({"type": "no-such-type"}), "no-such-type"),
        (schema_grammar({"properties": 3}), "properties"),
        (schema_grammar(optional_flags(MAX_OPTIONAL_PROPERTIES + 1)), "properties.*2049"),
        (schema_grammar(string(pattern="(")), "pattern"),
        (schema_grammar({"$ref": "#"}), "no text can match"),
        (Grammar("regex", "(", "format"), "unclosed"),
        (Grammar("lark", "root ::= absent", "format"), "absent"),
        (Grammar("lark", " " * (MAX_GRAMMAR_LENGTH + 1), "format"), "limit"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(vocabulary, grammar, cause):
    with pytest.raises(BadRequestError, match=f"^format: .*{cause}"):
        grammars_of(vocabulary).matcher(grammar)


@pytest.mark.parametrize(
    "schema",
    [{"const": 2**53 + 1}, {"enum": [1, 1234567890123456789]}, {"const": {"ids": [-(10**30) - 1]}}],
)
def test_a_long_id_is_never_written_with_other_digits(vocabulary, schema):
    with pytest.raises(BadRequestError, match=r"(const|enum): -?\d+ has more digits"):
        grammars_of(vocabulary).matcher(schema_grammar(record(id=schema)))


def test_an_object_may_have_hundreds_of_optional_properties(allows):
    assert allows(optional_flags(700), {"k0": True, "k699": False})


def test_a_grammar_that_is_too_long_in_compiling_is_refused_and_not_begun_again(
    vocabulary, monkeypatch
):
    release, begun, define = threading.Event(), [], compiler._definition

    def slowly(grammar):
        begun.append(grammar)
        release.wait()
        return define(grammar)

    monkeypatch.setattr(compiler, "_definition", slowly)
    grammars, grammar = compiler.GrammarCompiler(vocabulary), schema_grammar(FLAG)
    with monkeypatch.context() as hurried:
        hurried.setattr(compiler, "COMPILING_SECONDS", 0)
        try:
            with pytest.raises(BadRequestError, match=r"^format: it is too complex"):
                grammars.matcher(grammar)
        finally:
            release.set()
    assert not grammars.matcher(grammar).is_satisfied
    assert begun == [grammar]


def test_a_long_chain_of_references_does_not_overflow_the_stack(allows):
    chain = {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(10_000)}
    assert allows({"$ref": "#/$defs/0", "$defs": chain | {"10000": FLAG}}, True)


def test_a_budget_closes_the_thinking_and_the_grammar_binds_the_answer(new_engine):
    source = r'start: thought "\n" @answer' + "\n" + r"thought[lazy]: /(.|\n)*<\/think>/"
    grammar = Grammar("lark", source, "format", (("answer", schema_grammar(record(a=FLAG))),))
    budget = ThinkingBudget(6, "", "</think>", "\n</think>\n")
    outcome = new_engine().run(PROMPT, 99, request=bound(grammar, thinking_budget=budget))
    thought, answer = outcome.text.split("\n</think>\n")
    assert 0 < len(thought.encode()) <= 12
    assert json.loads(answer).keys() == {"a"}


@pytest.mark.parametrize(
    ("pieces", "is_spent"),
    [
        ([b"\n<th", b"ink>", b"a", b"b"], True),
        ([b"<think>", b"a"], False),
        ([b"<think>", b"a", b"\xc3"], False),
        ([b"<think>", b"a", b"</"], False),
        ([b"<think>", b"</th", b"ink>", b"a", b"b"], False),
        ([b"No ", b"<think>", b"a", b"b"], False),
        ([b"<think>", *[b"<"] * 10], True),
        ([b"<think>", b"a", b"</think>\n<th", b"ink>"], True),
        ([b"<think>", b"a", b"</think>", b"Say <think>"], False),
    ],
)
def test_only_open_thinking_spends_the_budget(pieces, is_spent):
    meter = ThinkingMeter(ThinkingBudget(2, "<think>\n", "</think>", "</think>", "<think>"))
    for piece in pieces:
        meter.observe(piece)
    assert meter.is_spent == is_spent


def test_a_prompt_is_scored_as_if_it_had_been_the_reply(new_engine):
    bench = new_engine()
    written = bench.run(PROMPT, 70)
    prompt = PROMPT + written.tokens
    first, second = (bench.submit(prompt, 1, request={"scores_prompt": True}) for _ in range(2))
    bench.drain()
    for outcome in (first, second):
        scores = [entry.logprob for entry in outcome.finish.prompt_logprobs]
        assert len(scores) == len(prompt) - 1
        assert scores[len(PROMPT) - 1 :] == pytest.approx(written.scores, abs=0.01)

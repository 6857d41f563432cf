from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from puna.errors import BadRequestError
from puna.messages.conversation import Message
from puna.store.modelfile import Modelfile, parse_modelfile
from puna.store.modelfile_writer import format_parameters, write_modelfile

TYPES = {
    "temperature": float,
    "num_ctx": int,
    "mirostat": int,
    "use_mmap": bool,
    "stop": list,
    "logit_bias": dict,
    "grammar": str,
}
CLEAN = '''# A comment
FROM base
FROM ./projector.gguf
ADAPTER ./lora.gguf
REQUIRES v0.14.0
TEMPLATE """{{ .Prompt }}
"""
SYSTEM Réponds "vite" # et bien
RENDERER r
PARSER p
PARAMETER temperature .5
PARAMETER num_ctx "2048"
PARAMETER use_mmap False
PARAMETER stop <end>
PARAMETER stop " Q: "
PARAMETER logit_bias {"7": -1.5}
LICENSE MIT
MESSAGE user Hi there
'''
MEANING = Modelfile(
    sources=["base", "./projector.gguf"],
    adapters=["./lora.gguf"],
    requires="0.14.0",
    template="{{ .Prompt }}\n",
    system='Réponds "vite" # et bien',
    renderer="r",
    parser="p",
    parameters={
        "temperature": 0.5,
        "num_ctx": 2048,
        "use_mmap": False,
        "stop": ["<end>", " Q: "],
        "logit_bias": {"7": -1.5},
    },
    licenses=["MIT"],
    messages=[Message("user", "Hi there")],
)

seeded = settings(max_examples=150)


def parse(data):
    return parse_modelfile(data, TYPES)


SAVED_AS = {
    "text": CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "no last newline": CLEAN.rstrip().encode(),
    "lower case": CLEAN.replace("FROM", "from").replace("PARAMETER", "Parameter"),
    "tabs": CLEAN.replace("PARAMETER ", "\tPARAMETER\t\t"),
    "no-break spaces": CLEAN.replace(" ", "\xa0").encode(),
    **{
        f"{name}{' with a BOM' if mark else ''}": (mark + CLEAN).encode(name)
        for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
        for mark in ("", "\ufeff")
    },
}


@pytest.mark.parametrize("data", SAVED_AS.values(), ids=SAVED_AS)
def test_a_file_means_the_same_however_it_was_saved(data):
    assert parse(data) == MEANING


VALUES = {
    "quotes keep space": ('" a "  ', " a "),
    "quotes close only at a line's end": ('"a "b" c\nd"', 'a "b" c\nd'),
    "triple quotes hold instructions": ('"""\n# a\nFROM "b"\n"""', '\n# a\nFROM "b"\n'),
    "backslashes are not escapes": (r'"a\n\"', "a\\n\\"),
    "single quotes are text": ("'a'", "'a'"),
    "a value may be empty": ('""', ""),
    "a no-break space in a typed line stays": ("a\xa0!", "a\xa0!"),
    "the last one wins": ("a\nSYSTEM b", "b"),
}


@pytest.mark.parametrize(("written", "expected"), VALUES.values(), ids=VALUES)
def test_a_value_is_the_rest_of_the_line_or_is_quoted(written, expected):
    assert parse(f"FROM base\nSYSTEM {written}\n").system == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (b"PARAMTER num_ctx 1", "did you mean PARAMETER?"),
        (b"temperature 1", "did you mean PARAMETER temperature?"),
        (b"Always be brief.", 'goes between """ and """'),
        (b"PARAMETER temprature 1", "did you mean temperature?"),
        (b"MESSAGE asistant Hi", "did you mean assistant?"),
        (b"PARAMETER temperature=1", "only a space"),
        (b"PARAMETER temperature", "needs a value"),
        (b"PARAMETER", "needs a name"),
        (b"PARAMETER temperature nan", "must be a number"),
        (b"PARAMETER temperature 1 # warm", "a line of its own"),
        (b"PARAMETER num_ctx 1.5", "must be a whole number"),
        (b"PARAMETER use_mmap maybe", "true or false"),
        (b"PARAMETER logit_bias [1]", "a JSON object"),
        (b"REQUIRES latest", "needs a version"),
        (b'FROM ""', "needs a value"),
        (b'SYSTEM """open\nstill open', "never closed"),
        (b"SYSTEM \xc3\xa9 \xe9", "not valid UTF-8"),
    ],
)
def test_a_fault_names_its_line_and_its_remedy(line, expected):
    with pytest.raises(BadRequestError, match=r"^line 4: ") as raised:
        parse(b'FROM base\r\nLICENSE "a\r\nb"\r\n' + line)
    assert expected in str(raised.value)


@pytest.mark.parametrize(("data", "expected"), [(b"", "no FROM"), (b"GGUF\3\0", "a GGUF file")])
def test_a_file_that_names_no_model_is_refused(data, expected):
    with pytest.raises(BadRequestError, match=expected):
        parse(data)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (b"PARAMETER tfs_z 1", "retired"),
        (b"PARAMETER mirostat 2", "works in a request's options"),
        ("SYSTEM \u201cHi\u201d".encode(), "curly quotes"),
    ],
)
def test_what_is_dropped_or_guessed_is_a_warning(line, expected):
    modelfile = parse(b"FROM base\n" + line)
    [warning] = modelfile.warnings
    assert warning.startswith("line 2: ")
    assert expected in warning
    assert not modelfile.parameters


def test_a_file_in_a_legacy_encoding_is_refused_with_its_line():
    with pytest.raises(BadRequestError, match="line 2: the text is not valid UTF-8; save"):
        parse("FROM base\nSYSTEM caf\xe9".encode("cp1252"))


def test_a_large_integer_is_read_as_ollama_shows_it():
    assert parse("FROM base\nPARAMETER num_ctx 1.048576e+06").parameters == {"num_ctx": 1048576}


def test_the_line_of_each_instruction_is_kept_for_later_faults():
    lines = parse(CLEAN).lines
    assert (lines["TEMPLATE"], lines["PARAMETER stop"]) == ([6], [14, 15])


def test_every_instruction_survives_being_written():
    assert parse(write_modelfile(MEANING)) == MEANING


def test_a_text_that_would_close_its_quotes_is_changed_by_one_space():
    written = write_modelfile(Modelfile(["base"], system='a"""\nFROM other\n'))
    assert parse(written) == Modelfile(["base"], system='a"" "\nFROM other\n')
    assert "\n# " in written


def test_what_cannot_be_written_faithfully_is_left_out_with_a_comment():
    modelfile = Modelfile(["base"], parameters={"stop": ["\r", "a"]}, messages=[Message("tool")])
    written = write_modelfile(modelfile)
    assert parse(written) == Modelfile(["base"], parameters={"stop": ["a"]})
    assert written.count("# Left out") == 2


def test_parameters_are_shown_in_two_columns():
    shown = format_parameters({"stop": ["<é>", '"\n'], "temperature": 1.0, "use_mmap": False})
    assert shown.split("\n") == [
        'stop                           "<é>"',
        'stop                           "\\"\\n"',
        "temperature                    1",
        "use_mmap                       false",
    ]


AWKWARD = st.sampled_from(['"', '"""', "\n", " ", "\t", "\xa0", "\ufeff", "#", "\\", "FROM ", "a"])
TEXTS = st.lists(AWKWARD | st.text(max_size=2), max_size=8).map("".join)
WORDS = st.sampled_from([*CLEAN.split(), " ", "\n", "\r"])


@seeded
@given(TEXTS)
def test_a_value_round_trips_or_its_change_is_noted(text):
    modelfile = Modelfile(["base"], system=text, parameters={"stop": [text], "grammar": text})
    written = write_modelfile(modelfile)
    read = parse(written.encode())
    if "\r" in text or any(
        line.rstrip(" \t\xa0\ufeff").endswith('"""') for line in text.split("\n")[:-1]
    ):
        assert read.sources == ["base"]
        assert "# Left out" in written
    else:
        assert read == modelfile


@seeded
@given(st.binary() | st.lists(WORDS | AWKWARD).map(" ".join))
def test_any_input_is_a_modelfile_or_is_refused(data):
    with suppress(BadRequestError):
        parse(data)

"""`puna run` with a prompt."""

import base64
import re

import pytest

from tests.cli.stand_in import DROP
from tests.cli.terminal import CTRL_C, on_terminal
from tests.support.harness import environment, eventually

DONE = {"done": True}
THOUGHTFUL = ({"thinking": "Hmm"}, {"thinking": " so"}, {"response": "Yes"}, DONE)


def test_the_reply_goes_to_stdout_and_its_warnings_and_timings_to_stderr(real, puna):
    model = real.create(["[/red]", " :smile:"], parameters={"num_ctx": 9999})
    result = puna("run", model, "Hi", "--verbose")
    assert (result.code, result.out) == (0, "[/red] :smile:\n\n")
    assert re.match(r"Warning: .*2048.*\ntotal duration: +[\d.]+[µm]?s\n", result.err)
    assert re.search(
        r"^eval count: +3 token\(s\)\n.*\neval rate: +[\d.]+ tokens/s", result.err, re.M
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_piped_input_goes_before_the_prompt_however_it_was_saved(stand_in, puna, encoding):
    assert puna("run", "m", "Sum", "up", piped="A café\r\nB\r\n".encode(encoding)).err == ""
    assert stand_in.sent("/api/generate") == [{"model": "m", "prompt": "A café\nB\n Sum up"}]


def test_piped_bytes_that_are_no_text_are_named(stand_in, puna):
    assert "not valid UTF-8 (first at byte 3)" in puna("run", "m", piped=b"caf\xe9!").err
    assert stand_in.sent("/api/generate")[0]["prompt"] == "caf\ufffd!"


def test_piped_input_past_the_limit_is_not_sent(stand_in, puna):
    assert "64 MiB" in puna("run", "m", piped=b"x" * (2**26 + 1)).err
    assert stand_in.requests == []


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        (["--think"], {"think": True}),
        (["--think=false"], {"think": False}),
        (["--think=high", "--verbose=false"], {"think": "high"}),
        (["--format", "json"], {"format": "json"}),
        (['--format={"type":"object"}'], {"format": {"type": "object"}}),
        (["--keepalive", "1h30m"], {"keep_alive": 5400}),
        (["--keepalive=0"], {"keep_alive": 0}),
        (["--", "--think"], {"prompt": "--think Hi"}),
    ],
)
def test_flags_reach_the_server(stand_in, puna, flags, fields):
    assert puna("run", "m", *flags, "Hi") == (0, "Fine\n\n", "")
    assert stand_in.sent("/api/generate") == [{"model": "m", "prompt": "Hi", **fields}]


@pytest.mark.parametrize("flag", ["--think=hard", "--format=yaml", "--keepalive=soon"])
def test_a_bad_flag_is_named_before_any_request(stand_in, puna, flag):
    result = puna("run", "m", flag, "Hi")
    assert (result.code, stand_in.requests) == (1, [])
    assert all(part in result.err for part in flag.lstrip("-").split("="))


def test_thinking_is_set_apart_or_hidden(stand_in, puna):
    stand_in.answer("/api/generate", *THOUGHTFUL)
    assert puna("run", "m", "Hi").out == "Thinking...\nHmm so\n...done thinking.\n\nYes\n\n"
    assert puna("run", "m", "Hi", "--hidethinking").out == "Yes\n\n"


def test_a_pipe_gets_the_text_unchanged(stand_in, puna):
    text = "word " * 100 + "\x85\u2028\x1b[2J"
    stand_in.answer("/api/generate", {"response": text}, DONE)
    assert puna("run", "m", "Hi").out == text + "\n\n"


@pytest.mark.parametrize(
    ("ending", "named"),
    [([{"error": "the worker died"}], "the worker died"), ([DROP], "broke"), ([], "ended before")],
)
def test_a_reply_that_breaks_off_keeps_its_text_and_is_an_error(stand_in, puna, ending, named):
    stand_in.answer("/api/generate", {"response": "So far"}, *ending)
    result = puna("run", "m", "Hi")
    assert (result.code, result.out) == (1, "So far\n")
    assert named in result.err


def test_a_missing_model_is_pulled_first(stand_in, puna):
    stand_in.answer_first("/api/show", {"error": "not found"}, status=404)
    stand_in.answer("/api/pull", {"status": "success"})
    assert puna("run", "m", "Hi", "--insecure") == (0, "Fine\n\n", "success\n")
    assert stand_in.sent("/api/pull") == [{"model": "m", "insecure": True}]


def test_an_embedding_model_prints_its_vector(stand_in, puna):
    stand_in.answer("/api/show", {"capabilities": ["embedding"]})
    stand_in.answer("/api/embed", {"embeddings": [[0.6, -0.8]]})
    assert puna("run", "m", "Hi", "--truncate=false", "--dimensions", 2).out == "[0.6,-0.8]\n"
    sent = {"model": "m", "input": "Hi", "truncate": False, "dimensions": 2}
    assert stand_in.sent("/api/embed") == [sent]
    assert "needs a text" in puna("run", "m").err


def test_a_reranker_sorts_the_piped_lines(stand_in, puna):
    stand_in.answer("/api/show", {"capabilities": ["rerank"]})
    results = [{"index": 1, "relevance_score": 2.5}, {"index": 0, "relevance_score": -1}]
    stand_in.answer("/api/rerank", {"results": results})
    ranking = puna("run", "m", "pets", piped=b"a bank\r\n\r\na cat\r\n")
    assert ranking.out == "2.5000\ta cat\n-1.0000\ta bank\n"
    sent = {"model": "m", "query": "pets", "documents": ["a bank", "a cat"]}
    assert stand_in.sent("/api/rerank") == [sent]
    assert "one a line" in puna("run", "m", "pets").err


@pytest.mark.parametrize("spelling", ["{}/my cat.PNG", "{}/my\\ cat.PNG", "'{}/my cat.PNG'"])
def test_a_pictures_path_attaches_it_for_a_model_that_sees(stand_in, puna, tmp_path, spelling):
    (tmp_path / "my cat.PNG").write_bytes(b"\x89PNG...")
    prompt = f"Cat and/or /no/dog.png? {spelling.format(tmp_path)}"
    assert "was not attached" in puna("run", "m", prompt).err
    stand_in.answer("/api/show", {"capabilities": ["completion", "vision"]})
    assert "Added image" in puna("run", "m", prompt).err
    image = base64.b64encode(b"\x89PNG...").decode()
    assert stand_in.sent("/api/generate") == [
        {"model": "m", "prompt": prompt},
        {"model": "m", "prompt": "Cat and/or /no/dog.png?", "images": [image]},
    ]


def test_a_terminal_gets_wrapped_words_and_no_control_characters_of_the_models(stand_in, tmp_path):
    stand_in.answer("/api/generate", {"response": "aaaa bbbb cccccccc \x1b[2J"}, DONE)
    settings = environment(tmp_path, OLLAMA_HOST=stand_in.host)
    with on_terminal(["run", "m", "Hi"], settings, columns=20) as terminal:
        assert terminal.exit_code() == 0
    assert "aaaa bbbb ccccc\x1b[5D\x1b[K\r\ncccccccc " in terminal.raw
    assert "\\x1b[2J" in terminal.raw
    assert "\x1b[2J" not in terminal.raw


def test_ctrl_c_ends_a_reply_and_is_not_an_error(server, tmp_path):
    settings = environment(tmp_path, OLLAMA_HOST=f"127.0.0.1:{server.port}")
    with on_terminal(["run", server.create_endless(), "Hi"], settings) as terminal:
        terminal.expect("tock")
        terminal.press(CTRL_C)
        assert terminal.exit_code() == 0
    assert "Traceback" not in terminal.text
    assert eventually(lambda: not server.busy_slots())

"""Filling in the middle from a GGUF's own tokens, as editors ask for it."""

import json

import gguf
import pytest

from puna.engine.line_limits import LineLimiter
from puna.messages.generate import LineLimits
from tests.support import scripted_gguf

PRE, SUF, MID = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"
REPO, FILE = "<|repo_name|>", "<|file_sep|>"
MARKERS = ("<|im_start|>", "<|im_end|>", PRE, SUF, MID, REPO, FILE)
CODE = ("one", "\n    two", "\n  three", "\nfour")
WHOLE = "".join(CODE)
FIRST_BYTE = 3 + len(MARKERS)  # Each other character of a prompt is one token.


@pytest.fixture(scope="module")
def coder(server):
    return server.create(CODE, gguf={"control_tokens": MARKERS})


def token(marker):
    return 3 + MARKERS.index(marker)


def spelt(text):
    return [FIRST_BYTE + byte for byte in text.encode()]


def infill(server, **fields):
    return server.call("/infill", **{"input_prefix": "a=", "input_suffix": ";"} | fields)


def test_a_model_with_the_tokens_fills_a_gap_on_every_route(server, coder, hello):
    reply = server.generate(coder, "a=", suffix=";")
    prompt = [token(PRE), *spelt("a="), token(SUF), *spelt(";"), token(MID)]
    assert (reply["response"], reply["context"][: len(prompt)]) == (WHOLE, prompt)
    completion = server.call("/v1/completions", model=coder, prompt="a=", suffix=";")
    assert completion["choices"][0]["text"] == WHOLE
    assert completion["usage"]["prompt_tokens"] == 1 + len(prompt)
    assert infill(server, model=coder)["content"] == WHOLE
    assert "insert" in server.call("/api/show", model=coder)["capabilities"]
    assert "insert" not in server.call("/api/show", model=hello)["capabilities"]
    refusal = server.error(400, "/infill", model=hello, input_prefix="", input_suffix="")
    assert "no fill-in-the-middle tokens" in refusal


def test_what_a_gap_has_no_place_for_is_not_dropped_silently(server, coder):
    reply = server.generate(coder, "a=", suffix=";", system="Be brief.", think=True)
    system, thinking = reply["warnings"]
    assert (reply["response"], "`system`" in system, "thinking" in thinking) == (WHOLE, True, True)


def test_a_file_that_quotes_the_markers_stays_text(server, coder):
    before, after = f"x='{MID}'", f"{PRE}<|im_end|></s>"
    prompt = [token(PRE), *spelt(before), token(SUF), *spelt(after), token(MID)]
    assert server.generate(coder, before, suffix=after)["context"][: len(prompt)] == prompt
    files = [{"filename": FILE, "text": SUF}]
    reply = infill(server, model=coder, input_extra=files, prompt=MID)
    text = f"myproject\n{FILE}\n{SUF}filename\na={MID};"
    assert reply["tokens_evaluated"] == len(text) + len(("<s>", REPO, FILE, FILE, PRE, SUF, MID))


def test_a_template_with_a_suffix_still_comes_first(server, coder):
    server.call(
        "/api/create", model="own", template="{{ .Suffix }}|{{ .Prompt }}", **{"from": coder}
    )
    reply = server.generate("own", "a=", suffix=";", _debug_render_only=True)
    assert reply["_debug_info"]["rendered_template"] == ";|a="
    server.delete("own")


def test_tokens_that_only_the_metadata_names_are_used(server, monkeypatch):
    finish = scripted_gguf.finish_gguf

    def finish_with_ids(writer: gguf.GGUFWriter):
        for key, id_ in (("prefix", 3), ("fim_suf", 4), ("middle", 5)):
            writer.add_uint32(f"tokenizer.ggml.{key}_token_id", id_)
        return finish(writer)

    monkeypatch.setattr(scripted_gguf, "finish_gguf", finish_with_ids)
    model = server.create(gguf={"control_tokens": (), "added_tokens": ("[P]", "[S]", "[M]")})
    context = server.generate(model, "[M]", suffix="x")["context"]
    assert context[:7] == [3, *(6 + byte for byte in b"[M]"), 4, 6 + ord("x"), 5]
    server.delete(model)


def test_too_long_a_file_keeps_the_text_nearest_to_the_gap(server, coder):
    request = {"prompt": "x" * 200 + "a=", "suffix": ";" + "y" * 200, "options": {"num_ctx": 64}}
    reply = server.generate(coder, **request)
    kept = [token(PRE), *spelt("x" * 31 + "a="), token(SUF), *spelt(";" + "y" * 10), token(MID)]
    assert reply["context"][: len(kept)] == kept
    assert "truncated from 407 to 48 tokens" in reply["warnings"][0]
    error = server.error(400, "/v1/completions", model=coder, **request)
    assert error["code"] == "context_length_exceeded"
    files = [{"text": "z" * 200}]
    assert infill(server, model=coder, input_extra=files, num_ctx=64)["truncated"]


def test_llama_vim_warms_its_files_and_gets_the_fields_that_it_names(server, coder):
    common = {
        "model": "",
        "id_slot": 0,
        "input_extra": [{"text": "b" * 300, "time": [1, 2], "filename": "b.py"}],
        "cache_prompt": True,
        "t_max_prompt_ms": 500,
    }
    warming = {"input_prefix": "", "input_suffix": "", "n_predict": 0, "samplers": []}
    assert infill(server, **common, **warming, response_fields=[""]) == {}
    fields = ["content", "timings/prompt_n", "truncated", "tokens_cached"]
    reply = infill(server, **common, n_predict=128, stop=[], n_indent=4, response_fields=fields)
    assert list(reply) == fields
    assert (reply["content"], reply["truncated"]) == ("one\n    two\n  ", False)
    assert reply["timings/prompt_n"] < 32


def test_a_stream_has_the_same_text_and_says_why_it_ended(server, coder):
    def streamed(**fields):
        body = {"model": coder, "input_prefix": "", "input_suffix": "", "stream": True, **fields}
        events = server.http.post("/infill", json=body).text.strip().split("\n\n")
        parts = [json.loads(event.removeprefix("data: ")) for event in events]
        assert [part["stop"] for part in parts] == [False] * (len(parts) - 1) + [True]
        return "".join(part["content"] for part in parts), parts[-1]["stop_type"]

    assert streamed() == (WHOLE, "eos")
    assert streamed(n_predict=1) == ("one", "limit")
    assert streamed(stop=["two"]) == ("one\n    ", "word")
    assert streamed(n_indent=1) == ("one\n    two\n  three\n", "limit")
    assert streamed(t_max_predict_ms=1e-6) == ("one\n    two", "limit")


def test_an_indent_is_counted_wherever_the_tokens_are_cut():
    text = "a\n \t b\n  c\nd"
    for cut in range(len(text)):
        limiter = LineLimiter(LineLimits(indent=3))
        end = limiter.find_end(text[:cut])
        assert (cut + limiter.find_end(text[cut:]) if end is None else end) == text.index("c")

"""`puna perplexity`, `puna check --long` and the RoPE options, against a real server."""

import json
import math
import random
import string
import sys

import pytest

from tests.support.attachments import write_adapter
from tests.support.harness import FOR_EVER, eventually, running
from tests.support.random_gguf import write_random_model

CTX = 64
GREEDY = {"temperature": 0, "num_predict": 1}


def letters(count):
    """The tiny models have one token for each, and a BOS before them."""
    return "".join(random.Random(0).choices(string.ascii_letters, k=count))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One of its own, with room for only two models, so that those compared must take turns."""
    with running(tmp_path_factory.mktemp("server"), OLLAMA_MAX_LOADED_MODELS="2") as server:
        yield server
        assert "Traceback" not in server.log, server.log


@pytest.fixture(scope="module")
def llama(server, tmp_path_factory):
    path = tmp_path_factory.mktemp("llama") / "llama.gguf"
    return server.create_from(write_random_model(path, context_length=2048))


@pytest.fixture(scope="module")
def stretched(server, llama):
    parameters = {"rope_frequency_scale": 0.25, "rope_scaling": "yarn"}
    server.call("/api/create", model="stretched", parameters=parameters, **{"from": llama})
    return "stretched"


@pytest.fixture(scope="module")
def brittle(server):
    """It expects "x" after any token, but has NaN logits after "r"."""
    return server.create(("x", "r"), gguf={"then": "nan", "context_length": 512})


@pytest.fixture
def measure(real, puna, tmp_path):
    def run(*arguments, text=None):
        (tmp_path / "text").write_bytes(text or letters(5 * CTX).encode())
        return puna("perplexity", *arguments, "-f", tmp_path / "text", "--ctx", CTX)

    return run


def figures(result):
    assert result.code == 0, result.err
    return [json.loads(line) for line in result.out.splitlines()]


def test_the_figure_is_what_the_servers_own_log_probabilities_give(real, measure, llama):
    text = letters(2 * CTX)
    [line] = figures(measure(llama, "--json", "--chunks", 1, text=text.encode()))
    loss = 0
    for position in range(CTX // 2, CTX - 1):
        [token] = real.call("/tokenize", model=llama, content=text[position])["tokens"]
        options = GREEDY | {"logit_bias": {token: 1000}}
        reply = real.generate(llama, text[:position], raw=True, logprobs=True, options=options)
        loss -= reply["logprobs"][0]["logprob"]
    assert line["perplexity"] == pytest.approx(math.exp(loss / (CTX // 2 - 1)), rel=0.005)
    assert (line["model"], line["chunks"], line["warnings"]) == (llama, 1, [])
    assert 0 < line["error"] < line["perplexity"]


def test_a_text_gives_one_figure_however_it_was_saved(measure, llama):
    text = "\n".join([letters(70), "Grüße", letters(90)])
    saved = [text.encode(), f"{text}\n".encode("utf-8-sig")]
    saved.append(text.replace("\n", "\r\n").encode("utf-16"))
    found = {figures(measure(llama, "--json", text=data))[0]["perplexity"] for data in saved}
    assert len(found) == 1


def test_models_are_compared_with_the_first_if_they_share_its_tokens(
    measure, llama, stretched, brittle, tmp_path
):
    text, plot = letters(6 * CTX).replace("r", "R").encode(), tmp_path / "curves.svg"
    lines = figures(measure(llama, llama, stretched, brittle, "--json", text=text))
    first, same, other, foreign = lines
    assert same["perplexity"] == first["perplexity"] != other["perplexity"]
    assert (same["kl_divergence"], same["top_token_agreement"]) == (pytest.approx(0, abs=1e-6), 1)
    assert other["kl_divergence"] > 0.001
    assert 0 < other["top_token_agreement"] < 1
    assert first["kl_divergence"] is foreign["kl_divergence"] is None
    assert "no KL divergence" in foreign["warnings"][0]

    head, *rows = measure(llama, stretched, "--plot", plot, text=text).out.splitlines()
    assert "KL DIVERGENCE" in head
    assert f"{other['perplexity']:.4f} ± {other['error']:.4f}" in rows[1]
    assert f"{other['kl_divergence']:.5f}" in rows[1]
    assert stretched in plot.read_text()


def test_an_adapter_is_measured_with_its_model(real, measure, llama, tmp_path):
    adapters = {"lora.gguf": real.upload(write_adapter(tmp_path / "lora.gguf").read_bytes())}
    real.call("/api/create", model="adapted", adapters=adapters, **{"from": llama})
    _, adapted, base = figures(measure(llama, "adapted", llama, "--json"))
    assert adapted["kl_divergence"] > 0.001
    assert base["kl_divergence"] == pytest.approx(0, abs=1e-6)


def test_chunks_that_jump_or_are_not_finite_are_pointed_out(measure, brittle):
    usual, hard, broken = "ax" * 32, "ab" * 32, "ax" * 20 + "r" * 24
    text = "".join([usual, usual, hard, usual, broken, usual])[1:].encode()
    result = measure(brittle, text=text)
    assert "5 of 6" in result.out
    assert "jumps in chunk 3 (" in result.err
    assert "not finite in 1 of 6 chunks, which its figures leave out: chunk 5 (" in result.err
    result = measure(brittle, "--json", text=b"r" * 200)
    assert (result.code, json.loads(result.out)["perplexity"]) == (1, None)


def test_an_interrupted_comparison_resumes_with_the_same_figures(real, llama, stretched):
    body = {"models": [llama, stretched], "text": letters(400 * CTX), "ctx": CTX}
    whole = real.call("/api/perplexity", **body)["results"]
    with real.http.stream("POST", "/api/perplexity", json=body) as response:
        lines = map(json.loads, response.iter_lines())
        line = next(each for each in lines if each["model"] != llama and each["perplexity"])
    assert line["seconds_left"] is not None
    assert eventually(lambda: not list(real.folder.glob("home/perplexity/.*")))
    resumed = real.call("/api/perplexity", **body)["results"]
    assert 0 < resumed[1]["resumed_chunks"] < resumed[0]["resumed_chunks"] == 400
    for key in ("perplexity", "standard_error", "kl_divergence", "chunk_perplexities"):
        assert [each[key] for each in resumed] == [each[key] for each in whole]
    assert not list(real.folder.glob("home/perplexity/v1/*"))


def test_a_run_ends_with_its_worker_and_resumes_in_the_next(real, llama):
    body = {"model": llama, "text": letters(2000 * CTX), "ctx": CTX}
    with real.http.stream("POST", "/api/perplexity", json=body) as response:
        lines = map(json.loads, response.iter_lines())
        next(each for each in lines if each["perplexity"])
        for worker in real.children():
            worker.kill()
        *_, last = lines
    assert "died (signal 9" in last["error"]
    [result] = real.call("/api/perplexity", **body, chunks=4)["results"]
    assert result["resumed_chunks"] == 4
    [again] = real.call("/api/perplexity", **body, chunks=4, resume=False)["results"]
    assert (again["perplexity"], again["resumed_chunks"]) == (result["perplexity"], 0)


def test_a_run_is_counted_in_memory_and_ends_beside_a_reply_that_never_does(real, llama):
    def size():
        return next(each["size"] for each in real.get("/api/ps")["models"] if each["name"] == llama)

    endless = real.create_endless()
    alone = real.call("/api/perplexity", model=llama, text=letters(2000))["results"][0]
    at_rest = real.generate(llama, options=GREEDY) and size()
    with real.silent_client(model=endless, options=FOR_EVER, stream=False):
        assert eventually(real.busy_slots)
        body = {"model": llama, "text": letters(2000)}
        with real.http.stream("POST", "/api/perplexity", json=body) as response:
            lines = response.iter_lines()
            next(lines), next(lines)
            assert size() > at_rest
            *_, last = lines
        assert real.busy_slots()
    assert json.loads(last)["results"][0]["perplexity"] == alone["perplexity"]
    assert eventually(lambda: size() == at_rest)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((), "the text has 11 tokens"),
        ((), "needs at least 128"),
        (("absent",), "model 'absent:latest' not found"),
        (("--chunks", 0), "chunks: must be"),
        (("--plot", "curves.txt"), "must end in one of"),
        (("--plot", "absent/curves.svg"), "cannot be written"),
        (("-o", "rope_scaling=ntk"), "options.rope_scaling: must be"),
        (("-o", "rope_frequency_scale=half"), "must be a number"),
    ],
)
def test_an_error_is_named_before_the_run(measure, llama, arguments, words):
    result = measure(llama, *arguments, text=b"0123456789\n")
    assert (result.code, result.out) == (1, "")
    assert words in result.err


def test_a_plot_without_matplotlib_says_what_to_install(measure, monkeypatch):
    monkeypatch.delitem(sys.modules, "puna.cli.plot", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in measure("any", "--plot", "curves.svg").err


def test_a_scale_makes_room_for_a_prompt_beyond_the_trained_length(real, llama):
    options = GREEDY | {"num_ctx": 8192, "num_batch": 256}
    asked = {"prompt": letters(2800), "raw": True, "logprobs": True}
    cut = real.generate(llama, **asked, options=options)
    assert "clamped to 2048" in cut["warnings"][0]
    whole = real.generate(llama, **asked, options=options | {"rope_frequency_scale": 0.25})
    assert (whole["prompt_eval_count"], whole.get("warnings")) == (2801, None)
    assert math.isfinite(whole["logprobs"][0]["logprob"])
    [loaded] = [each for each in real.get("/api/ps")["models"] if each["name"] == llama]
    assert loaded["context_length"] == 8192
    real.call("/api/generate", model=llama, keep_alive=0)
    assert llama not in real.names("/api/ps")


def test_each_rope_setting_has_logits_and_snapshots_of_its_own(real, llama, stretched):
    def ask(model, **options):
        prompt = letters(600)[::-1]
        reply = real.generate(model, prompt, raw=True, logprobs=True, options=GREEDY | options)
        return reply["logprobs"][0]["logprob"], reply.get("prompt_eval_cached_count", 0)

    replies = [ask(llama), ask(llama, rope_frequency_scale=0.25), ask(stretched)]
    assert len({round(logprob, 3) for logprob, _ in replies}) == 3
    assert [cached for _, cached in replies] == [0, 0, 0]
    logprob, cached = ask(llama, rope_frequency_scale=1, rope_frequency_base=0)
    assert (logprob, cached >= 512) == (pytest.approx(replies[0][0], abs=0.01), True)


def test_the_long_check_runs_to_the_stretched_context(real, puna, stretched):
    result = puna("check", "--long", stretched, "-o", "rope_frequency_scale=0.8")
    assert "2560 tokens usable, 2048 trained" in result.out
    assert "sound to the end, at 2560 tokens" in result.out
    assert "2400-2559" in result.out


def test_the_long_check_says_where_logits_stop_being_finite(real, puna, brittle):
    result = puna("check", "--long", brittle)
    assert result.code == 1
    assert "breaks down at position" in result.out
    assert "FAULT  The logits are not finite at position" in result.out

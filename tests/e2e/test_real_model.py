"""SmolLM2, pulled and converted by the server, against transformers' float32 run of it."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.llama.graphs import needs_our_kernels
from tests.support.harness import running, user

REFERENCE = json.loads((Path(__file__).parent.parent / "data/smollm2_reference.json").read_bytes())
GREEDY = {"temperature": 0, "repeat_penalty": 1, "num_predict": 12}
# F16 was within 0.003 of the reference when measured, and Q8_0 within 0.19.
TOLERANCES = {"F16": 0.02, "latest": 0.4}
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a list.",
    "Name three rivers.",
    "Translate 'good morning' into French, and say when people use it.",
    "What is 12 times 12?",
    "Tell me about llamas. " * 20,
]


@pytest.fixture(scope="module")
def models(server):
    names = {tag: f"hf.co/HuggingFaceTB/SmolLM2-135M-Instruct:{tag}" for tag in TOLERANCES}
    for name in names.values():
        server.call("/api/pull", model=name)
    return names


def steps(server, model, messages):
    reply = server.chat(model, *messages, options=GREEDY, logprobs=True, top_logprobs=10)
    return reply, reply["logprobs"]


def assert_agrees(entries, expected, tolerance):
    """Compares up to the first different pick, which must be a near tie. Gives the steps seen."""
    for index, (entry, (token, logprob)) in enumerate(zip(entries, expected, strict=False)):
        ours = {rival["token"]: rival["logprob"] for rival in entry["top_logprobs"]}
        assert ours[token] == pytest.approx(logprob, abs=tolerance)
        if entry["token"] != token:
            assert entry["logprob"] - ours[token] < tolerance
            return index + 1
    return min(len(entries), len(expected))


def test_text_becomes_the_tokens_that_transformers_gives(server, models):
    for case in REFERENCE["tokenized"]:
        reply = server.call("/tokenize", model=models["latest"], content=case["text"])
        assert reply["tokens"] == case["tokens"], case["text"]


@pytest.mark.parametrize("tag", TOLERANCES)
def test_chats_get_the_log_probabilities_that_transformers_gives(server, models, tag):
    compared = 0
    for case in REFERENCE["chats"]:
        reply, entries = steps(server, models[tag], case["messages"])
        prompt = server.rendered(models[tag], *case["messages"])
        tokens = server.call("/tokenize", model=models[tag], content=prompt)["tokens"]
        assert (tokens, reply["prompt_eval_count"]) == (case["prompt_tokens"], len(tokens))
        expected = [(step["token"], step["logprob"]) for step in case["steps"]]
        compared += assert_agrees(entries, expected, TOLERANCES[tag])
    assert compared >= 24


def test_six_prompts_run_together_get_the_log_probabilities_that_each_gets_alone(server, models):
    def ask(question):
        return steps(server, models["F16"], [user(question)])[1]

    def unload():
        server.call("/api/generate", model=models["F16"], keep_alive=0)

    alone = []
    for question in QUESTIONS:
        unload()
        alone.append([(entry["token"], entry["logprob"]) for entry in ask(question)])
    unload()
    with ThreadPoolExecutor(len(QUESTIONS)) as clients:
        together = list(clients.map(ask, QUESTIONS))
    compared = [
        assert_agrees(*pair, TOLERANCES["F16"]) for pair in zip(together, alone, strict=True)
    ]
    assert sum(compared) >= 48


def seeded_replies(server, model, clients, **options):
    """What was said, with its log-probabilities; and how many tokens of each prompt were cached."""
    questions = [*QUESTIONS[:-1], QUESTIONS[-1] * 3]  # Only a long prompt goes to the disk.

    def ask(seed, question):
        sampling = {"seed": seed, "temperature": 0.8, "num_predict": 60, **options}
        return server.chat(model, user(question), options=sampling, logprobs=True, top_logprobs=3)

    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(ask, range(len(questions)), questions))
    said = [(reply["message"]["content"], reply["logprobs"]) for reply in replies]
    return said, [reply.get("prompt_eval_cached_count", 0) for reply in replies]


@needs_our_kernels
def test_seeded_replies_repeat_cached_restarted_drafted_and_together(server, models, tmp_path):
    model, store = models["latest"], str(server.folder / "models")
    with running(tmp_path, OLLAMA_MODELS=store) as first:
        alone, cached = seeded_replies(first, model, 1, draft_num_predict=0)
        assert cached[0] == 0
        again, cached = seeded_replies(first, model, 1)
        assert again == alone
        assert cached[-1] > 300
        drafted = re.search(
            r"(?m)^puna_draft_tokens_total.* (\S+)$", first.http.get("/metrics").text
        )
        assert float(drafted[1]) > 0
    with running(tmp_path, OLLAMA_MODELS=store) as second:
        restored, cached = seeded_replies(second, model, len(QUESTIONS))
        assert restored == alone
        assert cached[-1] > 300
        second.call("/api/cache/clear")
        together, cached = seeded_replies(second, model, len(QUESTIONS))
        assert together == alone
        assert cached[-1] < 50


def test_the_front_process_stays_under_100_mb(server, models):
    assert (
        "Paris"
        in server.generate(models["latest"], "What is the capital of France?", options=GREEDY)[
            "response"
        ]
    )
    assert server.process.memory_info().rss < 100e6

"""Weights that are loaded again under a running engine. On a CPU, only paging can differ."""

import pytest

from puna.llama.log import start_backend
from puna.llama.model import LlamaModel
from puna.messages.generate import Adapter
from puna.messages.sizes import Layout
from tests.engine.conftest import Bench
from tests.support.attachments import write_adapter
from tests.support.random_gguf import ARCHITECTURES, prompt, write_random_model


def movable_model(folder, architecture="llama"):
    start_backend()
    return LlamaModel(write_random_model(folder / "model.gguf", architecture), is_movable=True)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_running_replies_are_unchanged_by_a_move(new_engine, tmp_path, architecture):
    adapter = Adapter(write_adapter(tmp_path / "lora.gguf"), "sha256:0")
    requests = [{}, {"adapters": (adapter,)} if architecture == "llama" else {}]
    model = movable_model(tmp_path, architecture)
    bench = Bench(model, tmp_path, cells=512)
    outcomes = [bench.submit(prompt(n, 90), 20, request=each) for n, each in enumerate(requests)]
    while not all(outcome.logprobs for outcome in outcomes):
        bench.engine.step()
    assert not all(outcome.finish for outcome in outcomes)
    bench.context.grow(1024, Layout(is_paged=True))
    bench.drain()
    bench.close()
    assert (model.has_moved, bench.context.capacity) == (True, 1024)
    for n, (outcome, request) in enumerate(zip(outcomes, requests, strict=True)):
        expected = new_engine(architecture).run(prompt(n, 90), 20, request=request)
        assert outcome.tokens == expected.tokens


def test_a_move_that_fails_leaves_the_model_and_its_reply_as_they_were(new_engine, tmp_path):
    model = movable_model(tmp_path)
    bench = Bench(model, tmp_path, cells=512)
    outcome = bench.submit(prompt(0, 90), 20)
    bench.engine.step()
    bench.context.grow(1024, Layout((("a GPU that has gone", 1),)))
    bench.drain()
    bench.close()
    assert (model.has_moved, bench.context.capacity) == (False, 512)
    assert outcome.tokens == new_engine().run(prompt(0, 90), 20).tokens


def test_a_model_whose_file_was_replaced_does_not_move(tmp_path):
    model = movable_model(tmp_path)
    assert model.can_move
    write_random_model(tmp_path / "other.gguf").replace(tmp_path / "model.gguf")
    assert not model.can_move

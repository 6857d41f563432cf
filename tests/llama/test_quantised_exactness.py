"""Whole models with the types that people run, dense or with experts, repeat bit for bit."""

import itertools
import random
from contextlib import closing

import numpy as np
import pytest
from gguf import GGMLQuantizationType

from puna.llama.context import Context
from puna.llama.log import start_backend
from puna.llama.model import LlamaModel
from tests.llama.graphs import needs_our_kernels, quantised
from tests.llama.test_exactness import Run, logits_after
from tests.support.random_gguf import prompt
from tests.support.scripted_gguf import finish_gguf, start_gguf, vocabulary

pytestmark = needs_our_kernels

TEXT, OTHER = prompt(0, 60), prompt(1, 60)
WIDTH, HEAD, EXPERTS = 256, 128, 4  # A row must be whole blocks of 256.
# The matrices take these in turn. The output, and the first layer's experts, get Q4_K_M's types.
KINDS = "Q4_K Q6_K Q5_K Q3_K Q2_K IQ4_XS Q4_K Q4_K Q6_K BF16 Q5_0 IQ4_NL Q8_0 MXFP4 Q4_0 Q5_K"


def shapes_of(family, tokens):
    layer = {"attn_norm": (WIDTH,), "attn_q_norm": (HEAD,), "attn_k_norm": (HEAD,)}
    layer |= {"attn_q": (WIDTH, WIDTH), "attn_k": (HEAD, WIDTH), "attn_v": (HEAD, WIDTH)}
    layer |= {"attn_output": (WIDTH, WIDTH), "ffn_norm": (WIDTH,)}
    if family == "qwen3moe":
        layer |= {f"ffn_{name}_exps": (EXPERTS, WIDTH, WIDTH) for name in ("gate", "up", "down")}
        layer["ffn_gate_inp"] = EXPERTS, WIDTH
    else:
        layer |= {f"ffn_{name}": (WIDTH, WIDTH) for name in ("gate", "up", "down")}
    shapes = {"token_embd": (tokens, WIDTH), "output": (tokens, WIDTH), "output_norm": (WIDTH,)}
    return shapes | {f"blk.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}


def write_model(path, family):
    dice, tokens = np.random.default_rng(0), vocabulary()
    writer = start_gguf(path, family, tokens)
    writer.add_block_count(2)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(WIDTH // HEAD)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-6)
    if family == "qwen3moe":
        writer.add_expert_count(EXPERTS)
        writer.add_expert_used_count(2)
        writer.add_expert_feed_forward_length(WIDTH)
    kinds = itertools.cycle(KINDS.split())
    for name, shape in shapes_of(family, len(tokens)).items():
        weights = dice.standard_normal(shape, np.float32) / shape[-1] ** 0.5 + ("norm" in name)
        if name.endswith(("norm", "gate_inp")):
            writer.add_tensor(f"{name}.weight", weights)
        else:
            kind = GGMLQuantizationType[next(kinds)]
            writer.add_tensor(f"{name}.weight", quantised(weights, kind), raw_dtype=kind)
    return finish_gguf(writer)


@pytest.fixture(params=["qwen3", "qwen3moe"])
def context(request, tmp_path):
    start_backend()
    with (
        closing(LlamaModel(write_model(tmp_path / "model.gguf", request.param))) as model,
        closing(Context(model, cells=256, slots=2, batch_size=128, threads=2, outputs=64)) as made,
    ):
        made.use_threads([1])
        yield made


def test_no_chunking_company_or_count_of_threads_changes_a_bit(context):
    expected = [logits_after(context, Run(0, at, [token]))[0] for at, token in enumerate(TEXT)]
    assert np.isfinite(np.frombuffer(b"".join(expected), np.float32)).all()
    assert len(set(expected)) == len(TEXT)
    dice = random.Random(0)
    for widths in ([len(TEXT)], [1, 2, 3, 4, 5, 8], [1, 13, 24, 33]):
        context.wipe()
        start = company = 0
        while start < len(TEXT):
            tokens = TEXT[start : start + dice.choice(widths)]
            others = OTHER[company : company + dice.choice([0, 1, len(tokens)])]
            runs = [Run(1, company, others)] if others else []
            context.use_threads([dice.choice([1, 2])])
            *_, last = context.compute([*runs, Run(0, start, tokens, len(tokens))])
            found = [context.logits(last - i).tobytes() for i in reversed(range(len(tokens)))]
            assert found == expected[start : start + len(tokens)]
            start, company = start + len(tokens), company + len(others)

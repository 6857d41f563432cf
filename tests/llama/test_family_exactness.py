"""In the graphs of the popular families, too, nothing but the text decides a token's logits."""

import random
from contextlib import closing
from functools import cache

import numpy as np
import pytest
from llama_cpp import llama_cpp

from puna.llama.context import Context
from puna.llama.log import start_backend
from puna.llama.model import LlamaModel
from tests.llama.graphs import needs_our_kernels
from tests.llama.test_exactness import Run, logits_after
from tests.support.random_gguf import prompt
from tests.support.scripted_gguf import finish_gguf, start_gguf, vocabulary

pytestmark = needs_our_kernels

TEXT, OTHER = prompt(0, 90), prompt(1, 90)
WIDTH, HEAD, HIDDEN, EXPERTS, STATE = 64, 64, 40, 6, 128

ATTENTION = {
    "attn_norm.weight": (WIDTH,),
    "attn_q.weight": (2 * HEAD, WIDTH),
    "attn_k.weight": (HEAD, WIDTH),
    "attn_v.weight": (HEAD, WIDTH),
    "attn_output.weight": (WIDTH, 2 * HEAD),
}
HEAD_NORMS = {"attn_q_norm.weight": (HEAD,), "attn_k_norm.weight": (HEAD,)}
DELTA_RULE = {
    "attn_norm.weight": (WIDTH,),
    "attn_qkv.weight": (4 * STATE, WIDTH),
    "attn_gate.weight": (2 * STATE, WIDTH),
    "ssm_alpha.weight": (2, WIDTH),
    "ssm_beta.weight": (2, WIDTH),
    "ssm_conv1d.weight": (4 * STATE, 4),
    "ssm_dt.bias": (2,),
    "ssm_a": (2,),
    "ssm_norm.weight": (STATE,),
    "ssm_out.weight": (WIDTH, 2 * STATE),
}
MATRICES = {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
DENSE = {f"ffn_{name}.weight": shape for name, shape in MATRICES.items()}
ROUTED = {f"ffn_{name}_exps.weight": (EXPERTS, *shape) for name, shape in MATRICES.items()}
ROUTED["ffn_gate_inp.weight"] = EXPERTS, WIDTH
BIASES = {name.replace(".weight", ".bias"): shape[:-1] for name, shape in ROUTED.items()}
BIASES |= {"attn_output.bias": (WIDTH,), "attn_sinks.weight": (2,)}
FFN_NORM, POST_NORM = {"ffn_norm.weight": (WIDTH,)}, {"post_attention_norm.weight": (WIDTH,)}
GATED_ATTENTION = ATTENTION | HEAD_NORMS | {"attn_q.weight": (4 * HEAD, WIDTH)}
GEMMA = ATTENTION | HEAD_NORMS | DENSE | FFN_NORM | POST_NORM | {"post_ffw_norm.weight": (WIDTH,)}

LAYERS = {
    "qwen35": [each | DENSE | POST_NORM for each in (DELTA_RULE, GATED_ATTENTION) * 2],
    "qwen3moe": [ATTENTION | HEAD_NORMS | ROUTED | FFN_NORM] * 2,
    "gpt-oss": [ATTENTION | ROUTED | BIASES | POST_NORM] * 2,
    "gemma3": [GEMMA] * 2,
}
ROUTING = {"expert_count": EXPERTS, "expert_used_count": 3, "expert_feed_forward_length": HIDDEN}
KEYS = {
    "qwen35": {
        "full_attention_interval": 2,
        "ssm.conv_kernel": 4,
        "ssm.inner_size": 2 * STATE,
        "ssm.state_size": STATE,
        "ssm.time_step_rank": 2,
        "ssm.group_count": 1,
    },
    "qwen3moe": ROUTING,
    "gpt-oss": ROUTING | {"attention.sliding_window": 20},
    "gemma3": {"attention.sliding_window": 20},
}


def write_model(path, family):
    dice, kinds = np.random.default_rng(0), vocabulary()
    writer = start_gguf(path, family, kinds)
    writer.add_block_count(len(LAYERS[family]))
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(2)
    writer.add_head_count_kv(1)
    writer.add_key_length(HEAD)
    writer.add_value_length(HEAD)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_final_logit_softcapping(30)
    for key, value in KEYS[family].items():
        writer.add_uint32(f"{family}.{key}", value)
    shapes = {f"{name}.weight": (len(kinds), WIDTH) for name in ("token_embd", "output")}
    shapes["output_norm.weight"] = (WIDTH,)
    for index, layer in enumerate(LAYERS[family]):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    for name, shape in shapes.items():
        weights = dice.standard_normal(shape, np.float32) / shape[-1] ** 0.5
        writer.add_tensor(
            name, -abs(weights) / 10 if name.endswith("ssm_a") else weights + ("norm" in name)
        )
    return finish_gguf(writer)


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    start_backend()
    folder = tmp_path_factory.mktemp("families")
    return cache(lambda family: LlamaModel(write_model(folder / f"{family}.gguf", family)))


@pytest.fixture
def context(model_of, family, cache_type):
    sizes = {"cells": 256, "slots": 3, "batch_size": 256}
    made = Context(model_of(family), **sizes, threads=2, cache_type=cache_type)
    made.use_threads([1])
    yield made
    made.close()


def one_by_one(context):
    rows = [logits_after(context, Run(0, index, [token]))[0] for index, token in enumerate(TEXT)]
    context.wipe()
    assert np.isfinite(np.frombuffer(rows[-1], np.float32)).all()
    return rows


@pytest.mark.parametrize("family", LAYERS)
@pytest.mark.parametrize("cache_type", ["f16", "q8_0", "q4_0"])
def test_no_chunking_company_or_count_of_threads_changes_a_bit(context):
    expected, dice = one_by_one(context), random.Random(0)
    for widths in ([len(TEXT)], [1, 2, 3, 4, 5, 8], [1, 13, 24, 33]):
        lengths = [0, 0, 0]
        while (start := lengths[0]) < len(TEXT):
            width = min(dice.choice(widths), len(TEXT) - start)
            runs = [Run(0, start, TEXT[start : start + width])]
            runs += [
                Run(slot, lengths[slot], OTHER[:width])
                for slot in dice.sample([1, 2], dice.randrange(3))
            ]
            dice.shuffle(runs)
            context.use_threads([dice.choice([1, 1, 1, 2])])
            for run, logits in zip(runs, logits_after(context, *runs), strict=True):
                lengths[run.slot] += width
                assert run.slot or logits == expected[start + width - 1]
        context.wipe()


@pytest.mark.parametrize("family", LAYERS)
@pytest.mark.parametrize("cache_type", ["f16"])
def test_nodes_that_are_fused_give_what_they_give_one_by_one(context):
    def compute():
        steps = [(0, 40), (40, 41), (41, 44)]
        runs = [
            [Run(slot, a, text[a:b]) for slot, text in enumerate((TEXT, OTHER))] for a, b in steps
        ]
        rows = [logits_after(context, *each) for each in runs]
        context.wipe()
        return np.frombuffer(b"".join(row for each in rows for row in each), np.float32)

    fused = compute()
    # To show every node to this callback, ggml runs each as a graph of its own.
    callback = llama_cpp.ggml_backend_sched_eval_callback(lambda *_: True)
    context._params.cb_eval = callback
    context.grow(512)
    np.testing.assert_allclose(compute(), fused, atol=1e-3)


@pytest.mark.parametrize("family", ["qwen35"])
@pytest.mark.parametrize("cache_type", ["f16"])
def test_a_hybrid_takes_wrong_guesses_back_without_changing_a_bit(context):
    expected, dice, lengths = one_by_one(context), random.Random(0), [0, 0, 0]
    sizes = {"cells": 512, "slots": 3, "batch_size": 256}
    with closing(Context(context.model, **sizes, threads=1, kept_states=4)) as drafting:
        while max(lengths) < len(TEXT) - 5:
            width, slots = dice.randint(1, 5), dice.sample(range(3), dice.randint(1, 3))
            ends = [lengths[slot] + dice.randint(1, width) for slot in slots]
            runs = [
                Run(slot, lengths[slot], (TEXT[lengths[slot] : end] + OTHER)[:width], width)
                for slot, end in zip(slots, ends, strict=True)
            ]
            for run, end, last in zip(runs, ends, drafting.compute(runs), strict=True):
                wrong = run.position + width - end
                assert drafting.logits(last - wrong).tobytes() == expected[end - 1]
                drafting.kv.trim(run.slot, end)
                lengths[run.slot] = end

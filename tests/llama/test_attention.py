"""ggml's flash attention, with our kernels in front of it, against plain numpy."""

from ctypes import c_float

import numpy as np
import pytest
from gguf import GGMLQuantizationType, dequantize
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.llama.graphs import Graph, ggml, needs_our_kernels, quantised

ROWS = 200


def stored(cache, kind):
    return quantised(cache, GGMLQuantizationType[kind.upper()])


def flash_attention(q, k, v, mask, rows, sinks, scale, cap, threads, kind="f16"):
    """Arrays are [slice, token, head, size], and the caches [1, row, head, size], as in a model."""
    graph = Graph()
    caches = [graph.tensor(x if kind == "f16" else stored(x, kind), kind, x.shape) for x in (k, v)]
    inputs = [graph.apply("permute", tensor, 0, 2, 1, 3) for tensor in (graph.tensor(q), *caches)]
    inputs.append(None if mask is None else graph.tensor(mask[:, None]))
    inputs += [] if rows is None else [graph.tensor(rows)]
    name = "flash_attn_ext" if rows is None else "flash_attn_ext_rows"
    result = graph.apply(name, *inputs, *map(c_float, (scale, 0, cap)))
    if sinks is not None:
        ggml("flash_attn_ext_add_sinks", result, graph.tensor(sinks))
    return graph.compute(result, (*q.shape[:3], v.shape[-1]), threads)


def plain_attention(q, k, v, mask, rows, sinks, scale, cap):
    chosen = np.tile(np.arange(k.shape[1]), (len(q), 1)) if rows is None else rows
    k, v = (np.nan_to_num(x[0][chosen]).repeat(q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = np.einsum("sthd,srhd->sthr", q.astype(float), k) * scale
    weights = np.exp((cap * np.tanh(scores / cap) if cap else scores) + mask[:, :, None])
    total = weights.sum(-1) + (0 if sinks is None else np.exp(sinks))
    return np.einsum("sthr,srhd->sthd", weights, v) / np.maximum(total, 1e-300)[..., None]


@settings(max_examples=200)
@given(
    seed=st.integers(0, 2**32),
    slices=st.integers(1, 3),
    tokens=st.sampled_from([1, 1, 2, 7, 9, 17, 33, 64, 130]),
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 4),
    sizes=st.sampled_from([(64, 64), (128, 128), (80, 80), (96, 32), (16, 256), (24, 72)]),
    seen=st.sampled_from([0, 1, 31, 32, 33, 64, 150, ROWS]),
    has_rows=st.booleans(),
    has_sinks=st.booleans(),
    cap=st.sampled_from([0, 0, 5, 50]),
    threads=st.integers(1, 2),
)
def test_it_agrees_with_numpy_and_reads_no_hidden_row(
    seed, slices, tokens, kv_heads, group, sizes, seen, has_rows, has_sinks, cap, threads
):
    dice = np.random.default_rng(seed)
    slices = slices if has_rows else 1
    q = 2 * dice.standard_normal((slices, tokens, kv_heads * group, sizes[0]), np.float32)
    k, v = (dice.standard_normal((1, ROWS, kv_heads, size)).astype(np.float16) for size in sizes)
    is_seen = (np.arange(ROWS) < seen) & (
        dice.random((slices, tokens, ROWS)) < dice.choice([0.7, 1])
    )
    hidden = dice.random(ROWS) < dice.choice([0, 0.1])
    k[0, hidden] = v[0, hidden] = np.nan
    order = np.array([dice.permutation(ROWS) if has_rows else range(ROWS) for _ in range(slices)])
    is_seen &= ~hidden[order][:, None]
    mask = np.where(is_seen, 0, -np.inf).astype(np.float16)
    rows = np.where(is_seen.any(1), order, -1).astype(np.int32) if has_rows else None
    sinks = dice.standard_normal(q.shape[2], np.float32) * 4 if has_sinks else None
    arguments = (q, k, v, mask, rows, sinks, sizes[0] ** -0.5, cap)
    error = flash_attention(*arguments, threads) - plain_attention(*arguments)
    assert abs(error).max() < 0.01


def random_operands(tokens, size):
    dice = np.random.default_rng(tokens)
    caches = dice.standard_normal((2, 1, ROWS, 2, size)).astype(np.float16)
    return dice.standard_normal((1, tokens, 4, size), np.float32), *caches


@pytest.mark.parametrize("tokens", [1, 9, 70])
@pytest.mark.parametrize("size", [20, 72])  # the first is left to ggml
@pytest.mark.parametrize("kind", ["absent", "causal", "biased"])
def test_it_agrees_with_numpy_under_each_kind_of_mask(tokens, size, kind):
    ages = np.arange(ROWS - tokens, ROWS)[:, None] - np.arange(ROWS)
    masks = {"absent": 0 * ages, "causal": np.where(ages < 0, -np.inf, 0), "biased": ages % 5 - 3}
    mask = masks[kind][None].astype(np.float16)
    operands, rest = random_operands(tokens, size), (None, None, size**-0.5, 0)
    result = flash_attention(*operands, None if kind == "absent" else mask, *rest, 2)
    assert abs(result - plain_attention(*operands, mask, *rest)).max() < 0.01


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("cache", [1, 2])
@pytest.mark.parametrize("row", [0, 70, ROWS - 1])
def test_nan_in_a_row_that_is_seen_is_not_hidden(tokens, cache, row):
    operands = random_operands(tokens, 64)
    operands[cache][0, row, 0, 0] = np.nan
    mask = np.zeros((1, tokens, ROWS), np.float16)
    assert np.isnan(flash_attention(*operands, mask, None, None, 1, 0, 2)[0, :, 0, 0]).all()


@needs_our_kernels
@settings(max_examples=150)
@given(
    seed=st.integers(0, 2**32),
    tokens=st.sampled_from([1, 2, 5, 11, 13, 23, 24, 33, 70]),
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 4),
    sizes=st.sampled_from([(64, 64), (128, 128), (80, 80), (192, 128), (256, 256), (24, 72)]),
    window=st.sampled_from([1, 17, 32, 100, ROWS]),
    strangers=st.sampled_from([0, 0.3]),
    spread=st.sampled_from([1, 6, 40]),
    has_sinks=st.booleans(),
    cap=st.sampled_from([0, 0, 5, 50]),
    threads=st.integers(1, 3),
    kind=st.sampled_from(["f16", "f16", "q8_0", "q4_0"]),
)
def test_a_token_has_the_same_bits_in_any_batch_and_any_cells(
    seed, tokens, kv_heads, group, sizes, window, strangers, spread, has_sinks, cap, threads, kind
):
    dice, kind = np.random.default_rng(seed), "f16" if sizes[0] % 32 else kind
    q = spread * dice.standard_normal((1, tokens, kv_heads * group, sizes[0]), np.float32)
    k, v = (dice.standard_normal((1, ROWS, kv_heads, size)).astype(np.float16) for size in sizes)
    sinks = dice.standard_normal(q.shape[2], np.float32) * 4 if has_sinks else None
    rest = (sinks, sizes[0] ** -0.5, cap)
    # In a batch of mixed widths, the rows of several sequences are listed together.
    ages = np.arange(ROWS - tokens, ROWS)[:, None] - np.arange(ROWS)
    is_stranger = dice.random(ROWS) < strangers
    is_seen = (ages >= 0) & (ages < window) & (is_stranger == is_stranger[-tokens:, None])
    mask = np.where(is_seen, 0, -np.inf).astype(np.float16)[None]
    cells = dice.permutation(ROWS).astype(np.int32)
    scattered = k[:, cells.argsort()], v[:, cells.argsort()]
    together = flash_attention(q, *scattered, mask, cells[None], *rest, threads, kind)
    for token in {0, dice.integers(tokens), tokens - 1}:
        own = np.flatnonzero(is_seen[token]).astype(np.int32)[None]
        all_seen = np.zeros((1, *own.shape), np.float16)
        alone = flash_attention(q[:, [token]], k, v, all_seen, own, *rest, 1, kind)
        assert together[:, token].tobytes() == alone.tobytes()


@needs_our_kernels
@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("spread", [1e-3, 1, 10])
def test_it_is_nearly_as_precise_as_a_float(tokens, spread):
    q, k, v = random_operands(tokens, 64)
    arguments = (q * spread, k, v, np.zeros((1, tokens, ROWS), np.float16), None, None, 0.125, 0)
    assert abs(flash_attention(*arguments, 2) - plain_attention(*arguments)).max() < 1e-4


@needs_our_kernels
@pytest.mark.parametrize("tokens", [1, 5, 40])
@pytest.mark.parametrize("size", [32, 160])
@pytest.mark.parametrize("kind", ["q8_0", "q4_0"])
def test_a_quantised_cache_loses_nothing_more_than_it_did_when_it_was_stored(tokens, size, kind):
    q, k, v = random_operands(tokens, size)
    v = v.astype(np.float32) * 1e5  # That is more than a 16-bit float holds.
    held = (dequantize(stored(x, kind), GGMLQuantizationType[kind.upper()]) for x in (k, v))
    rest = (np.zeros((1, tokens, ROWS), np.float16), None, None, size**-0.5, 0)
    assert (
        abs(flash_attention(q, k, v, *rest, 2, kind) - plain_attention(q, *held, *rest)).max() < 1
    )


@needs_our_kernels
@pytest.mark.parametrize(
    ("slices", "tokens", "kv_heads", "group", "size", "kind"),
    [(1, 1, 2, 4, 256, "f16"), (1, 1, 3, 7, 72, "f16"), (3, 11, 2, 8, 32, "q8_0")],
)
def test_threads_share_a_long_context_without_changing_a_bit(
    slices, tokens, kv_heads, group, size, kind
):
    dice, length = np.random.default_rng(0), 1100
    q = 4 * dice.standard_normal((slices, tokens, kv_heads * group, size), np.float32)
    k, v = dice.standard_normal((2, 1, length, kv_heads, size), np.float32).astype(np.float16)
    rows = np.array([dice.permutation(length) for _ in range(slices)], np.int32)
    lasts = np.array([length - 5, 20, 600])[:slices, None] - np.arange(tokens)
    mask = np.where(np.arange(length) <= lasts[..., None], 0, -np.inf).astype(np.float16)
    rest = (rows, dice.standard_normal(q.shape[2], np.float32), size**-0.5, 0)
    wide_q, wide_mask = (x.repeat(24, axis=1) for x in (q, mask))
    in_a_prompt = flash_attention(wide_q, k, v, wide_mask, *rest, 1, kind)[:, ::24]
    for threads in (1, 2, 16):
        assert (
            flash_attention(q, k, v, mask, *rest, threads, kind).tobytes() == in_a_prompt.tobytes()
        )

"""ggml's matrix products, with native/matmul.cpp in front of them, against plain numpy."""

import ctypes
import mmap
from ctypes import c_int64, c_size_t, c_void_p

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize, quantize
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.llama.graphs import TYPES, Graph, ggml, needs_our_kernels

# Where each type has its scales of 16 bits. MXFP4 starts with an exponent instead.
SCALES = {
    **dict.fromkeys(["Q8_0", "Q5_0", "Q4_0", "IQ4_NL", "IQ4_XS"], (0,)),
    **dict.fromkeys(["Q4_K", "Q5_K"], (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "MXFP4": (),
}
QUANTISED = list(SCALES)
FLOATS = ["F16", "BF16", "F32"]
seeds = st.integers(0, 2**32)
threads = st.integers(1, 3)


def block_of(kind):
    return GGML_QUANT_SIZES[GGMLQuantizationType[kind]][0]


def with_scales(kind, blocks, scales):
    for offset in SCALES[kind]:
        blocks[..., offset : offset + 2] = scales.astype(np.float16)[..., None].view(np.uint8)
    if kind == "MXFP4":
        blocks[..., 0] = np.log2(abs(scales)) + 128
    return blocks.reshape(*blocks.shape[:-2], -1)


def random_weights(dice, kind, *shape):
    """Any bytes at all, but for the scales."""
    if kind in FLOATS:
        values = dice.standard_normal(shape, np.float32)
        return quantize(values, GGMLQuantizationType[kind]).view(np.uint8)
    block, size = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    blocks = dice.integers(0, 256, (*shape[:-1], shape[-1] // block, size), np.uint8)
    return with_scales(kind, blocks, dice.standard_normal(blocks.shape[:-1]) / 100)


def whole_inputs(dice, kind, *shape):
    """Blocks that reach 127 times a power of two lose nothing when they are quantised."""
    blocks = dice.integers(-127, 128, (*shape[:-1], shape[-1] // block_of(kind), block_of(kind)))
    if kind in QUANTISED:
        blocks[..., 0] = 127
    inputs = blocks * 2.0 ** dice.integers(-9, -5, (*blocks.shape[:-1], 1))
    return inputs.reshape(shape).astype(np.float32)


def product(kind, weights, inputs, threads=1, experts=None):
    graph = Graph()
    rows = weights.shape[-2]
    matrices = graph.tensor(weights, kind.lower(), (*weights.shape[:-1], inputs.shape[-1]))
    if experts is None:
        result = graph.apply("mul_mat", matrices, graph.tensor(inputs))
        return graph.compute(result, (*inputs.shape[:-1], rows), threads)
    result = graph.apply("mul_mat_id", matrices, graph.tensor(inputs), graph.tensor(experts))
    return graph.compute(result, (*experts.shape, rows), threads)


def as_floats(kind, weights):
    return dequantize(weights, GGMLQuantizationType[kind]).astype(np.float64)


def assert_close(found, weights, inputs):
    """To the rounding of 32-bit sums, beside the size of their terms."""
    expected = inputs @ weights.swapaxes(-1, -2)
    terms = abs(inputs) @ abs(weights).swapaxes(-1, -2)
    assert (abs(found - expected) <= 1e-5 * terms + 1e-7).all()


@pytest.mark.parametrize("kind", QUANTISED + FLOATS)
@settings(max_examples=20)
@given(
    seed=seeds,
    rows=st.sampled_from([1, 20, 32, 37, 48, 160]),
    columns=st.sampled_from([8, 12, 128, 264, 520, 1100]),
    tokens=st.sampled_from([1, 2, 3, 4, 5, 6, 7, 33, 129, 263]),
    slices=st.integers(1, 2),
    threads=threads,
)
def test_it_agrees_with_numpy_at_every_shape(kind, seed, rows, columns, tokens, slices, threads):
    dice = np.random.default_rng(seed)
    columns += -columns % block_of(kind)
    weights = random_weights(dice, kind, rows, columns)
    inputs = whole_inputs(dice, kind, slices, tokens, columns)
    assert_close(product(kind, weights, inputs, threads), as_floats(kind, weights), inputs)


@pytest.mark.parametrize("kind", QUANTISED)
def test_the_largest_weights_and_inputs_overflow_nothing(kind):
    # Each row repeats one byte, so among them are all the extremes of values and of scales.
    block, size = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    blocks = np.arange(256, dtype=np.uint8)[:, None, None].repeat(2, axis=1).repeat(size, axis=2)
    weights = with_scales(kind, blocks, np.full((256, 2), 65504.0))
    inputs = np.outer([1, -1, 2.0**40, 2.0**-60, 0], np.full(2 * block, 127)).astype(np.float32)
    for batch in (inputs, *inputs[:, None]):
        assert_close(product(kind, weights, batch), as_floats(kind, weights), batch)


@pytest.mark.parametrize("kind", [kind for kind in QUANTISED if SCALES[kind]])
def test_a_scale_that_is_nan_is_not_hidden(kind):
    block, size = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    scales = np.ones((32, 2))
    scales[5, 1] = np.nan
    weights = with_scales(kind, np.zeros((32, 2, size), np.uint8), scales)
    for tokens in (1, 9):
        result = product(kind, weights, np.ones((tokens, 2 * block), np.float32))
        assert (np.isnan(result) == (np.arange(32) == 5)).all()


@needs_our_kernels
@pytest.mark.parametrize("kind", QUANTISED + FLOATS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_input_that_is_not_finite_shows_in_its_own_token_alone(kind, value):
    dice = np.random.default_rng(0)
    inputs = dice.standard_normal((6, 512), np.float32)
    inputs[2, 300] = value
    result = product(kind, random_weights(dice, kind, 32, 512), inputs)
    assert ((np.arange(6) != 2) == np.isfinite(result).T).all()


def product_of_a_view(kind, weights, inputs, threads):
    """Its inputs have gaps between them, as a part of a wider layer's outputs has."""
    graph, (tokens, width) = Graph(), inputs.shape
    matrix = graph.tensor(weights, kind.lower(), (len(weights), width))
    wider, stride = graph.tensor(np.pad(inputs, ((0, 0), (0, 3)))), c_size_t(4 * (width + 3))
    view = graph.apply("view_2d", wider, c_int64(width), c_int64(tokens), stride, c_size_t(0))
    return graph.compute(graph.apply("mul_mat", matrix, view), (tokens, len(weights)), threads)


@needs_our_kernels
@pytest.mark.parametrize("kind", QUANTISED + FLOATS)
@settings(max_examples=15)
@given(
    seed=seeds,
    rows=st.sampled_from([1, 20, 32, 33, 63, 96, 167]),
    columns=st.sampled_from([4, 12, 40, 264, 1100]),
    tokens=st.sampled_from([2, 3, 4, 5, 9, 31, 70, 259]),
    is_view=st.booleans(),
    threads=threads,
)
def test_a_token_has_the_same_bits_in_any_batch(
    kind, seed, rows, columns, tokens, is_view, threads
):
    dice = np.random.default_rng(seed)
    columns += -columns % block_of(kind)
    weights = random_weights(dice, kind, rows, columns)
    inputs = dice.standard_normal((tokens, columns), np.float32)
    together = (product_of_a_view if is_view else product)(kind, weights, inputs, threads)
    for token in {0, dice.integers(tokens), tokens - 1}:
        assert together[token].tobytes() == product(kind, weights, inputs[[token]]).tobytes()


@needs_our_kernels
@pytest.mark.parametrize("kind", QUANTISED)
def test_a_few_tokens_have_the_same_bits_wherever_rows_end_in_a_vector_of_blocks(kind):
    dice = np.random.default_rng(0)
    for blocks in (*range(1, 19), 31, 32, 33, 38, 49):
        columns = blocks * block_of(kind)
        weights = random_weights(dice, kind, 40, columns)
        inputs = dice.standard_normal((9, columns), np.float32)
        together = product(kind, weights, inputs)
        for few in (1, 2, 3):
            assert product(kind, weights, inputs[:few]).tobytes() == together[:few].tobytes()


@needs_our_kernels
@pytest.mark.parametrize("tokens", [1, 5])
@settings(max_examples=10)
@given(seed=seeds, bands=st.integers(1, 400), threads=st.integers(2, 9))
def test_threads_that_steal_from_each_other_leave_out_no_band(tokens, seed, bands, threads):
    dice = np.random.default_rng(seed)
    weights = random_weights(dice, "Q4_K", 32 * bands, 512)
    inputs = whole_inputs(dice, "Q4_K", tokens, 512)
    assert_close(product("Q4_K", weights, inputs, threads), as_floats("Q4_K", weights), inputs)


@needs_our_kernels
@pytest.mark.parametrize("kind", QUANTISED + FLOATS)
@settings(max_examples=10)
@given(
    seed=seeds,
    rows=st.sampled_from([7, 32, 45, 96]),
    columns=st.sampled_from([12, 40, 520]),
    tokens=st.sampled_from([1, 2, 9, 300]),
    used=st.integers(1, 4),
    is_input_shared=st.booleans(),
    threads=threads,
)
def test_experts_agree_with_numpy_and_give_a_token_the_same_bits_in_any_batch(
    kind, seed, rows, columns, tokens, used, is_input_shared, threads
):
    dice = np.random.default_rng(seed)
    columns += -columns % block_of(kind)
    weights = random_weights(dice, kind, 4, rows, columns)
    inputs = whole_inputs(dice, kind, tokens, 1 if is_input_shared else used, columns)
    experts = dice.random((tokens, 4)).argsort()[:, :used].astype(np.int32)
    together = product(kind, weights, inputs, threads, experts)
    each_input = np.broadcast_to(inputs, (tokens, used, columns))
    for expert, matrix in enumerate(as_floats(kind, weights)):
        assert_close(together[experts == expert], matrix, each_input[experts == expert])
    for token in {0, tokens - 1}:
        alone = product(kind, weights, inputs[[token]], 1, experts[[token]])
        assert together[token].tobytes() == alone.tobytes()


def test_an_expert_that_is_skipped_gives_zeros():
    dice = np.random.default_rng(0)
    weights, inputs = random_weights(dice, "Q4_K", 2, 40, 256), np.ones((2, 1, 256), np.float32)
    experts = np.array([[1, -1], [-1, 0]], np.int32)
    assert (product("Q4_K", weights, inputs, 2, experts).any(axis=2) == (experts >= 0)).all()


@pytest.mark.parametrize("tokens", [1, 9])
def test_each_slice_of_the_weights_serves_its_group_of_slices(tokens):
    dice, graph = np.random.default_rng(tokens), Graph()
    weights = dice.integers(-8, 9, (2, 2, 40, 16)).astype(np.float16)
    inputs = dice.integers(-8, 9, (2, 6, tokens, 16)).astype(np.float32)
    result = graph.apply("mul_mat", graph.tensor(weights), graph.tensor(inputs))
    expected = inputs @ weights.repeat(3, axis=1).swapaxes(2, 3)
    assert (graph.compute(result, expected.shape, 2) == expected).all()


@needs_our_kernels
@pytest.mark.parametrize("kind", ["Q4_K", "Q8_0", "F16"])
@pytest.mark.parametrize("rows", [33, 8200])
def test_64_threads_give_the_bits_of_one_with_few_tasks_or_many(kind, rows):
    dice = np.random.default_rng(0)
    weights = random_weights(dice, kind, rows, 256)
    inputs = dice.standard_normal((5, 256), np.float32)
    assert product(kind, weights, inputs, 64).tobytes() == product(kind, weights, inputs).tobytes()


@needs_our_kernels
@pytest.mark.parametrize("kind", QUANTISED + FLOATS)
@pytest.mark.parametrize("rows", [32, 33])
@pytest.mark.parametrize("tokens", [1, 5])
def test_a_matrix_may_end_where_its_mapping_does(kind, rows, tokens):
    dice, graph, size = np.random.default_rng(0), Graph(), 2**16
    columns = max(block_of(kind), 40 if kind in FLOATS else 96)
    weights, inputs = (
        random_weights(dice, kind, rows, columns),
        whole_inputs(dice, kind, tokens, columns),
    )
    memory = np.frombuffer(mmap.mmap(-1, 2 * size), np.uint8)
    memory[size - weights.size : size] = weights.ravel()
    start = memory.ctypes.data
    assert ctypes.CDLL(None).mprotect(c_void_p(start + size), c_size_t(size), 0) == 0
    graph.apply("set_no_alloc", True)
    matrix = graph.apply("new_tensor_2d", TYPES[kind.lower()], c_int64(columns), c_int64(rows))
    graph.apply("set_no_alloc", False)
    buffer = ggml("backend_cpu_buffer_from_ptr", c_void_p(start), c_size_t(size))
    ggml("backend_tensor_alloc", buffer, matrix, c_void_p(start + size - weights.size))
    found = graph.compute(graph.apply("mul_mat", matrix, graph.tensor(inputs)), (tokens, rows), 1)
    ggml("backend_buffer_free", buffer)
    assert_close(found, as_floats(kind, weights), inputs)


@pytest.mark.parametrize("kind", ["Q8_0", "F16", "F32"])
@pytest.mark.parametrize("tokens", [1, 9])
def test_weights_may_be_the_heads_of_a_cache_whose_rows_lie_apart(kind, tokens):
    dice, graph = np.random.default_rng(0), Graph()
    cache, inputs = random_weights(dice, kind, 70, 2, 64), whole_inputs(dice, kind, 4, tokens, 64)
    heads = graph.apply("permute", graph.tensor(cache, kind.lower(), (70, 2, 64)), 0, 2, 1, 3)
    found = graph.compute(graph.apply("mul_mat", heads, graph.tensor(inputs)), (4, tokens, 70), 2)
    assert_close(found, as_floats(kind, cache).swapaxes(0, 1).repeat(2, axis=0), inputs)

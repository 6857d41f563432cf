"""ggml's matrix product, with native/matmul.cpp in front of it, against plain numpy."""

from ctypes import c_int64, c_size_t

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize, quantize
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.llama.graphs import Graph, needs_our_kernels

KINDS = [GGMLQuantizationType.Q8_0, GGMLQuantizationType.Q5_0]
FLOATS = [GGMLQuantizationType.F16, GGMLQuantizationType.F32]


def empty_blocks(kind, rows, width):
    _, size = GGML_QUANT_SIZES[kind]
    return np.zeros((rows, width), [("scale", "<f2"), ("values", "u1", size - 2)])


def product(kind, blocks, inputs, threads):
    graph = Graph()
    weights = graph.tensor(blocks, kind.name.lower(), (len(blocks), inputs.shape[-1]))
    result = graph.apply("mul_mat", weights, graph.tensor(inputs))
    return graph.compute(result, (*inputs.shape[:-1], len(blocks)), threads)


@settings(max_examples=200)
@given(
    seed=st.integers(0, 2**32),
    kind=st.sampled_from(KINDS),
    rows=st.sampled_from([20, 32, 37, 48, 96, 160]),
    width=st.sampled_from([1, 15, 16, 17, 35]),
    tokens=st.sampled_from([1, 2, 3, 4, 5, 6, 7, 64, 65, 131]),
    slices=st.integers(1, 2),
    threads=st.integers(1, 3),
)
def test_it_agrees_with_numpy_at_every_shape(seed, kind, rows, width, tokens, slices, threads):
    dice = np.random.default_rng(seed)
    blocks = empty_blocks(kind, rows, width)
    blocks["scale"] = dice.standard_normal((rows, width)) / 100
    blocks["values"] = dice.integers(0, 256, blocks["values"].shape)
    # Blocks that reach 127 times a power of two lose nothing when ggml quantises them.
    inputs = dice.integers(-127, 128, (slices, tokens, width, 32))
    inputs[..., 0] = 127
    inputs = inputs * 2.0 ** dice.integers(-9, -5, (slices, tokens, width, 1))
    inputs = inputs.reshape(slices, tokens, -1)
    weights = dequantize(blocks.view(np.uint8), kind)
    error = product(kind, blocks, inputs.astype(np.float32), threads) - inputs @ weights.T
    assert abs(error).max() < 1e-3


@settings(max_examples=80)
@given(
    seed=st.integers(0, 2**32),
    kind=st.sampled_from(FLOATS),
    rows=st.sampled_from([20, 32, 37, 48, 96]),
    width=st.sampled_from([8, 12, 128, 264, 520]),
    tokens=st.sampled_from([1, 2, 3, 4, 5, 31, 32, 33, 39, 128, 129, 263]),
    slices=st.integers(1, 3),
    threads=st.integers(1, 3),
)
def test_floats_agree_with_numpy_at_every_shape(seed, kind, rows, width, tokens, slices, threads):
    dice = np.random.default_rng(seed)
    # Small whole numbers, so that no order or width of the sums can round them.
    weights = quantize(dice.integers(-8, 9, (rows, width)).astype(np.float32), kind)
    inputs = dice.integers(-8, 9, (slices, tokens, width)).astype(np.float32)
    assert (product(kind, weights, inputs, threads) == inputs @ weights.T).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokens", [1, 9])
def test_a_scale_that_is_nan_is_not_hidden(kind, tokens):
    blocks = empty_blocks(kind, 32, 2)
    blocks["scale"][5, 1] = np.nan
    result = product(kind, blocks, np.ones((tokens, 64), np.float32), 1)
    assert (np.isnan(result) == (np.arange(32) == 5)).all()


def product_of_a_view(kind, blocks, inputs, threads):
    """Its inputs have gaps between them, as a part of a wider layer's outputs has."""
    graph, (tokens, width) = Graph(), inputs.shape
    weights = graph.tensor(blocks, kind.name.lower(), (len(blocks), width))
    wider, stride = graph.tensor(np.pad(inputs, ((0, 0), (0, 3)))), c_size_t(4 * (width + 3))
    view = graph.apply("view_2d", wider, c_int64(width), c_int64(tokens), stride, c_size_t(0))
    return graph.compute(graph.apply("mul_mat", weights, view), (tokens, len(blocks)), threads)


@needs_our_kernels
@settings(max_examples=150)
@given(
    seed=st.integers(0, 2**32),
    kind=st.sampled_from(KINDS + FLOATS),
    rows=st.sampled_from([1, 20, 32, 33, 63, 96, 167]),
    width=st.sampled_from([4, 12, 40, 264, 1100]),
    tokens=st.sampled_from([1, 2, 3, 4, 5, 9, 31, 32, 70, 131]),
    is_view=st.booleans(),
    threads=st.integers(1, 3),
)
def test_a_token_has_the_same_bits_in_any_batch(seed, kind, rows, width, tokens, is_view, threads):
    dice = np.random.default_rng(seed)
    width += -width % GGML_QUANT_SIZES[kind][0]
    weights = quantize(dice.standard_normal((rows, width), np.float32), kind)
    inputs = dice.standard_normal((tokens, width), np.float32)
    together = (product_of_a_view if is_view else product)(kind, weights, inputs, threads)
    for token in {0, dice.integers(tokens), tokens - 1}:
        assert together[token].tobytes() == product(kind, weights, inputs[[token]], 1).tobytes()


@pytest.mark.parametrize("tokens", [1, 9])
def test_each_slice_of_the_weights_serves_its_group_of_slices(tokens):
    dice, graph = np.random.default_rng(tokens), Graph()
    weights = dice.integers(-8, 9, (2, 2, 40, 16)).astype(np.float16)
    inputs = dice.integers(-8, 9, (2, 6, tokens, 16)).astype(np.float32)
    result = graph.apply("mul_mat", graph.tensor(weights), graph.tensor(inputs))
    expected = inputs @ weights.repeat(3, axis=1).swapaxes(2, 3)
    assert (graph.compute(result, expected.shape, 2) == expected).all()

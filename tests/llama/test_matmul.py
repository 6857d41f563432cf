"""ggml's matrix product, with native/matmul.cpp in front of it, against plain numpy."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.llama.graphs import Graph

BLOCK = np.dtype([("scale", "<f2"), ("values", "i1", 32)])


def product(blocks, inputs, threads):
    graph = Graph()
    weights = graph.tensor(blocks, "q8_0", (len(blocks), inputs.shape[-1]))
    result = graph.apply("mul_mat", weights, graph.tensor(inputs))
    return graph.compute(result, (*inputs.shape[:-1], len(blocks)), threads)


@settings(max_examples=120)
@given(
    seed=st.integers(0, 2**32),
    rows=st.sampled_from([16, 20, 48, 80]),
    width=st.sampled_from([1, 15, 16, 17, 35]),
    tokens=st.sampled_from([1, 2, 3, 4, 5, 6, 7, 64, 65, 131]),
    slices=st.integers(1, 2),
    threads=st.integers(1, 3),
)
def test_it_agrees_with_numpy_at_every_shape(seed, rows, width, tokens, slices, threads):
    dice = np.random.default_rng(seed)
    blocks = np.empty((rows, width), BLOCK)
    blocks["scale"] = dice.standard_normal((rows, width)) / 100
    blocks["values"] = dice.integers(-128, 128, (rows, width, 32))
    # Blocks that reach 127 times a power of two lose nothing when ggml quantises them.
    inputs = dice.integers(-127, 128, (slices, tokens, width, 32))
    inputs[..., 0] = 127
    inputs = inputs * 2.0 ** dice.integers(-9, -5, (slices, tokens, width, 1))
    inputs = inputs.reshape(slices, tokens, -1)
    weights = (blocks["values"] * blocks["scale"][..., None].astype(float)).reshape(rows, -1)
    error = product(blocks, inputs.astype(np.float32), threads) - inputs @ weights.T
    assert abs(error).max() < 1e-3


def test_a_scale_that_is_nan_is_not_hidden():
    blocks = np.zeros((16, 2), BLOCK)
    blocks["scale"][5, 1] = np.nan
    for tokens in (1, 9):
        result = product(blocks, np.ones((tokens, 64), np.float32), 1)
        assert (np.isnan(result) == (np.arange(16) == 5)).all()

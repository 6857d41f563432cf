"""The gated delta rule and the convolution, in graphs like llama.cpp's, against plain numpy."""

from ctypes import c_int64

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.llama.graphs import Graph, needs_our_kernels

SIZE, CELLS = 128, 4


def delta_rule(inputs, cache, sources, first_cell, threads):
    """Inputs are [sequence, token, head, size], and the cache [snapshot, cell, head, size, size].

    It gives the outputs, the cache afterwards, and the memory into which states are gathered.
    """
    graph, values = Graph(), inputs[2]
    sequences, tokens, heads, _ = values.shape
    state, written = heads * SIZE * SIZE, min(tokens, len(cache))
    cells = graph.tensor(cache.reshape(-1, state))
    gathered = graph.apply("get_rows", cells, graph.tensor(np.array(sources, np.int32)))
    graph.fill(gathered, np.full(sequences * state, 7, np.float32))
    before = graph.apply("reshape_4d", gathered, *map(c_int64, (SIZE, SIZE, heads, sequences)))
    result = graph.apply("gated_delta_net", *map(graph.tensor, inputs), before, c_int64(len(cache)))
    sizes = (state, sequences, written)
    after = graph.view(result, sizes, (state, state * sequences), values.size)
    graph.add(
        graph.apply(
            "cpy", after, graph.view(cells, sizes, (state, state * CELLS), first_cell * state)
        )
    )
    wanted = [(result, values.shape), (cells, cache.shape), (gathered, sequences * state)]
    return graph.compute_all(wanted, threads)


def plain_delta_rule(inputs, cache, sources, first_cell):
    q, k, v, gates, betas = (x.astype(float) for x in inputs)
    q, k = (np.tile(x, (v.shape[2] // x.shape[2], 1)) for x in (q, k))
    states, cache, outputs = cache.reshape(-1, *cache.shape[2:])[sources], cache.copy(), []
    for token, age in enumerate(reversed(range(v.shape[1]))):
        states = states * np.exp(gates[:, token, :, None])
        deltas = (v[:, token, ..., None] - states @ k[:, token, ..., None]) * betas[
            :, token, :, None
        ]
        states = states + deltas * k[:, token, :, None]
        outputs.append((states @ q[:, token, ..., None])[..., 0] / SIZE**0.5)
        if age < len(cache):
            cache[age, first_cell : first_cell + len(v)] = states
    return np.stack(outputs, 1), cache


def delta_operands(dice, sequences, tokens, *, snapshots=1, heads=(1, 1), gate_size=1, decay=0.1):
    def normal(*shape):
        return dice.standard_normal(shape, np.float32)

    q, k = normal(2, sequences, tokens, heads[0], SIZE) / SIZE**0.5
    each = (sequences, tokens, heads[1])
    gates, betas = -decay * abs(normal(*each, gate_size)), dice.random((*each, 1), np.float32)
    cache = dice.random((snapshots, CELLS, heads[1], SIZE, SIZE), np.float32) - 0.5
    return [q, k, normal(*each, SIZE), gates, betas], cache


@settings(max_examples=30)
@given(
    seed=st.integers(0, 2**32),
    sequences=st.integers(1, 3),
    tokens=st.sampled_from([1, 2, 3, 9, 17]),
    snapshots=st.sampled_from([1, 3]),
    heads=st.sampled_from([(1, 1), (1, 2), (2, 4)]),
    gate_size=st.sampled_from([1, SIZE]),
    decay=st.sampled_from([0, 0.1, 200, np.inf]),
    stay=st.booleans(),
    threads=st.integers(1, 2),
)
def test_the_delta_rule_agrees_with_numpy_wherever_the_states_lie(
    seed, sequences, tokens, snapshots, heads, gate_size, decay, stay, threads
):
    dice = np.random.default_rng(seed)
    shapes = {"snapshots": snapshots, "heads": heads, "gate_size": gate_size}
    operands = delta_operands(dice, sequences, tokens, decay=decay, **shapes)
    first_cell = int(dice.integers(CELLS - sequences + 1))
    cells = first_cell + np.arange(sequences) if stay else dice.integers(CELLS, size=sequences)
    sources = cells + CELLS * dice.integers(snapshots, size=sequences)
    outputs, cache, _ = delta_rule(*operands, sources, first_cell, threads)
    expected_outputs, expected_cache = plain_delta_rule(*operands, sources, first_cell)
    assert abs(outputs - expected_outputs).max() < 1e-5
    assert abs(cache - expected_cache).max() < 1e-5


@needs_our_kernels
def test_a_draft_and_its_snapshots_have_the_bits_of_one_token_at_a_time():
    inputs, cache = delta_operands(np.random.default_rng(0), 2, 11, snapshots=4, heads=(1, 2))
    together, snapshots, _ = delta_rule(inputs, cache, [2, 1], 1, 3)
    cache = cache[:1]
    for token, age in enumerate(reversed(range(11))):
        alone, cache, _ = delta_rule([x[:1, [token]] for x in inputs], cache, [2], 2, 1)
        assert alone.tobytes() == together[0, token].tobytes()
        assert age >= 4 or cache[0, 2].tobytes() == snapshots[age, 1].tobytes()


@needs_our_kernels
def test_states_that_stay_in_their_cells_are_not_copied():
    operands = delta_operands(np.random.default_rng(0), 2, 1, snapshots=2)
    *_, gathered = delta_rule(*operands, [1, CELLS + 2], 1, 1)
    assert (gathered == 7).all()


def convolution(inputs, weights, cache, threads):
    """Inputs are [sequence, token, channel], and the cache [snapshot, sequence, channel, time]."""
    graph, (sequences, tokens, channels), past = Graph(), inputs.shape, cache.shape[-1]
    cells, cell, row = graph.tensor(cache), channels * past, past + tokens
    transposed = graph.apply("transpose", graph.tensor(inputs))
    joined = graph.apply("concat", graph.tensor(cache[0]), transposed, 0)
    if len(cache) == 1:
        last = graph.view(joined, (past, channels, sequences), (row, row * channels), tokens)
        graph.add(graph.apply("cpy", last, graph.view(cells, (cell, sequences), (cell,))))
    else:
        count = min(tokens, len(cache))
        sizes, strides = (past, count, channels, sequences), (1, row, row * channels)
        windows = graph.view(joined, sizes, strides, tokens - count + 1)
        slots = graph.view(cells, (past, len(cache), *sizes[2:]), (cell * sequences, past, cell))
        ages = graph.tensor(np.arange(count, dtype=np.int32)[::-1])
        graph.add(graph.apply("set_rows", slots, windows, ages))
    result = graph.add(graph.apply("ssm_conv", joined, graph.tensor(weights)))
    return graph.compute_all([(result, inputs.shape), (cells, cache.shape)], threads)


@pytest.mark.parametrize("taps", [3, 4, 5])  # The last is left to ggml.
@pytest.mark.parametrize("snapshots", [1, 3])
@pytest.mark.parametrize("shape", [(1, 1, 7), (3, 2, 531), (2, 19, 1024)])
def test_the_convolution_agrees_with_numpy_and_keeps_the_last_inputs(taps, snapshots, shape):
    dice, (sequences, tokens, channels) = np.random.default_rng(0), shape
    shapes = shape, (channels, taps), (snapshots, sequences, channels, taps - 1)
    inputs, weights, cache = (dice.standard_normal(each, np.float32) for each in shapes)
    outputs, after = convolution(inputs, weights, cache, 2)
    joined = np.concatenate([cache[0], inputs.transpose(0, 2, 1)], -1)
    windows = np.lib.stride_tricks.sliding_window_view(joined.astype(float), taps, -1)
    assert abs(outputs - np.einsum("sctk,ck->stc", windows, weights)).max() < 1e-5
    for age in range(min(tokens, snapshots)):
        cache[age] = windows[:, :, tokens - 1 - age, 1:]
    assert after.tobytes() == cache.tobytes()

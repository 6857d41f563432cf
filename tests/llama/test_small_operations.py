"""Norms, activations and the sum of experts, against plain numpy."""

from ctypes import c_float

import numpy as np
import pytest

from tests.llama.graphs import Graph, needs_our_kernels

pytestmark = needs_our_kernels

SHAPES = [(1, 1, 1), (3, 5, 37), (2, 9, 2880), (1, 1, 20001)]
EXTREMES = [0, 1e-30, 1e-4, 0.249, 0.251, 7, 79, 81, 90, 200, 1e10, 1e30]


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def gelu(x):
    return x * sigmoid(2 * (2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))


def clamped_swiglu(gate, value):
    gate = np.minimum(gate, 7)
    return gate * sigmoid(1.702 * gate) * (value.clip(-7, 7) + 1)


# ggml's name, how many tensors and which numbers it takes, and the same function for numpy.
ACTIVATIONS = {
    "sigmoid": (1, (), sigmoid),
    "tanh": (1, (), np.tanh),
    "gelu": (1, (), gelu),
    "geglu_split": (2, (), lambda gate, value: gelu(gate) * value),
    "swiglu_oai": (2, (1.702, 7), clamped_swiglu),
}


def activate(name, operands, threads):
    graph, (count, numbers, _) = Graph(), ACTIVATIONS[name]
    result = graph.apply(name, *map(graph.tensor, operands[:count]), *map(c_float, numbers))
    return graph.compute(result, operands[0].shape, threads)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("shape", SHAPES)
def test_an_activation_agrees_with_numpy_wherever_a_number_stands(name, shape):
    dice, (count, _, plain) = np.random.default_rng(0), ACTIVATIONS[name]
    operands = 4 * dice.standard_normal((2, *shape), np.float32)
    extremes = dice.choice(EXTREMES, shape) * dice.choice([-1, 1], shape)
    operands[0] = np.where(dice.random(shape) < 0.2, extremes, operands[0])
    found = activate(name, operands, 2)
    np.testing.assert_allclose(found, plain(*operands[:count].astype(float)), 5e-5, 1e-20)
    assert activate(name, operands.reshape(2, -1, 1), 1).tobytes() == found.tobytes()


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_does_not_hide_nan(name):
    for operand in range(ACTIVATIONS[name][0]):
        operands = np.ones((2, 3), np.float32)
        operands[operand, 1] = np.nan
        assert np.isnan(activate(name, operands, 1)).tolist() == [False, True, False]


@pytest.mark.parametrize(("name", "order"), [("geglu", 1), ("geglu_swapped", -1)])
def test_a_gate_and_its_values_may_be_the_halves_of_a_row(name, order):
    graph, operands = Graph(), np.random.default_rng(0).standard_normal((2, 3, 37), np.float32)
    result = graph.apply(name, graph.tensor(np.concatenate(operands[::order], -1)))
    assert (graph.compute(result, (3, 37), 1) == activate("geglu_split", operands, 1)).all()


def normalise(inputs, weights, product, threads):
    graph = Graph()
    normal = graph.apply("rms_norm", graph.tensor(inputs), c_float(1e-6))
    return graph.compute(graph.apply(product, normal, graph.tensor(weights)), inputs.shape, threads)


@pytest.mark.parametrize("shape", [*SHAPES, (2, 3, 5, 128)])
@pytest.mark.parametrize("spread", [0, 1e-20, 1e-3, 1, 1e15])
def test_the_norm_agrees_with_numpy_and_has_the_same_bits_with_its_weights_fused(shape, spread):
    dice = np.random.default_rng(0)
    inputs, weights = (dice.standard_normal(each, np.float32) for each in (shape, shape[-1]))
    inputs *= spread
    found = normalise(inputs, weights, "mul_inplace", 2)
    expected = inputs / np.sqrt((inputs.astype(float) ** 2).mean(-1, keepdims=True) + 1e-6)
    np.testing.assert_allclose(found, expected * weights, 1e-6)
    assert normalise(inputs, weights, "mul", 1).tobytes() == found.tobytes()


@pytest.mark.parametrize("shape", [(1, 2, 16), (1, 8, 2048), (40, 4, 2880), (3, 3, 37)])
@pytest.mark.parametrize("skipped", [0, 1])
def test_experts_are_added_in_order_with_each_product_rounded(shape, skipped):
    graph, dice, (tokens, experts, size) = Graph(), np.random.default_rng(0), shape
    outputs = dice.standard_normal(shape, np.float32)
    weights = dice.random((tokens, experts, 1), np.float32)
    products = graph.apply("mul", graph.tensor(outputs), graph.tensor(weights))
    used = range(experts - (skipped if experts > 2 else 0))
    total, *rest = (graph.view(products, (size, tokens), (size * experts,), i * size) for i in used)
    for expert in rest:
        total = graph.apply("add", total, expert)
    expected = sum(outputs[:, i] * weights[:, i] for i in used)
    assert (graph.compute(total, (tokens, size), 2) == expected).all()

from dataclasses import fields
from pathlib import Path

import pytest

from puna.catalog.model import Model
from puna.errors import BadRequestError
from puna.gguf.header import Header
from puna.messages.worker import Weights
from puna.options import PARAMETER_TYPES, merge_options
from puna.service.inference.rope_scaling import (
    ineffective_rope_options,
    longest_context,
    with_rope_options,
)
from puna.store.modelfile import parse_modelfile

PLAIN = {"context_length": 2048}
YARN = {
    "context_length": 8192,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 2048,
}
LINEAR = {"context_length": 8192, "rope.scale_linear": 4.0}
SCALE, BASE, SCALING = "rope_frequency_scale", "rope_frequency_base", "rope_scaling"


def model_with(keys, architecture="llama"):
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    header = Header(metadata | {"general.architecture": architecture}, [], Path(), 0, {})
    unused = dict.fromkeys(field.name for field in fields(Model))
    return Model(**unused | {"header": header, "weights": Weights(Path(), "weights")})


def effect(model, options, parameters=None):
    merged = merge_options(parameters or {}, options)
    overrides = with_rope_options(model, merged).weights.overrides
    changes = {key.removeprefix("llama.rope."): value for key, value in overrides}
    return changes, longest_context(model.header, merged)


@pytest.mark.parametrize(
    ("keys", "options", "changes", "longest"),
    [
        (PLAIN, {SCALE: 0.25}, {"scaling.factor": 4}, 8192),
        (PLAIN, {SCALE: 0.5, SCALING: "YaRN"}, {"scaling.factor": 2, "scaling.type": "yarn"}, 4096),
        (PLAIN, {SCALE: 2}, {"scaling.factor": 0.5}, 1024),
        (PLAIN, {BASE: 40_000}, {"freq_base": 40_000}, 8192),
        (PLAIN, {BASE: 5000}, {"freq_base": 5000}, 2048),
        (YARN, {SCALE: 0.125}, {"scaling.factor": 8}, 16384),
        (YARN, {SCALING: "linear"}, {"scaling.type": "linear"}, 8192),
        (YARN, {SCALING: "none"}, {"scaling.factor": 1, "scaling.type": "none"}, 2048),
        (YARN | PLAIN, {SCALE: 0.25}, {}, 8192),
        (LINEAR, {SCALE: 0.5}, {"scaling.factor": 2}, 4096),
        (
            PLAIN | {"rope.scaling.type": "none"},
            {SCALE: 0.5},
            {"scaling.factor": 2, "scaling.type": "linear"},
            4096,
        ),
        ({}, {SCALE: 0.5}, {"scaling.factor": 2}, 0),
    ],
)
def test_options_change_the_header_and_move_the_ceiling(keys, options, changes, longest):
    assert effect(model_with(keys), options) == (changes, longest)


@pytest.mark.parametrize("keys", [PLAIN, YARN, LINEAR])
@pytest.mark.parametrize("options", [{}, {SCALE: 0, BASE: 0, SCALING: ""}, {SCALE: 1, BASE: 1e4}])
def test_what_clients_send_as_defaults_keeps_the_worker_and_the_snapshots(keys, options):
    model = model_with(keys)
    assert with_rope_options(model, merge_options({}, options)).weights == model.weights
    assert effect(model, options)[1] == keys["context_length"]
    assert ineffective_rope_options(model.header, merge_options({}, options)) == []


def test_a_scale_of_zero_leaves_a_modelfiles_scale_and_one_undoes_it():
    stored = parse_modelfile(f"FROM a\nPARAMETER {SCALE} 0.25", PARAMETER_TYPES).parameters
    assert effect(model_with(PLAIN), {SCALE: 0}, stored) == ({"scaling.factor": 4}, 8192)
    assert effect(model_with(PLAIN), {SCALE: 1}, stored) == ({}, 2048)


@pytest.mark.parametrize(
    ("architecture", "options", "words"),
    [
        ("gpt2", {SCALE: 0.25}, "do not use RoPE"),
        ("llama", {SCALING: "yarn"}, "no effect without a rope_frequency_scale"),
        ("llama", {SCALING: "none", SCALE: 0.5}, "rope_frequency_scale was ignored"),
    ],
)
def test_options_that_can_do_nothing_are_named_and_raise_no_ceiling(architecture, options, words):
    model = model_with(PLAIN, architecture)
    assert effect(model, options) == ({}, 2048)
    [warning] = ineffective_rope_options(model.header, merge_options({}, options))
    assert words in warning


@pytest.mark.parametrize(
    "options", [{SCALE: -1}, {SCALE: 1e-30}, {SCALE: "half"}, {BASE: 1}, {SCALING: "ntk"}]
)
def test_an_impossible_value_is_refused_by_name(options):
    with pytest.raises(BadRequestError, match=f"options.{next(iter(options))}: must be"):
        merge_options({}, options)

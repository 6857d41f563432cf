import numpy as np
import pytest

from puna.errors import ModelFileError
from puna.gguf.checks import check_adapter
from puna.gguf.header import read_header
from tests.support.attachments import write_adapter
from tests.support.random_gguf import WIDTH, write_random_model
from tests.support.scripted_gguf import vocabulary

A, B = "blk.0.attn_k.weight.lora_a", "blk.0.attn_k.weight.lora_b"


def zeros(*shape, kind=np.float32):
    return np.zeros(shape, kind)


def adding(tensors):
    return lambda _, own: own.update(tensors)


@pytest.fixture
def check(tmp_path):
    model = read_header(write_random_model(tmp_path / "model.gguf"))
    return lambda edit: check_adapter(read_header(write_adapter(tmp_path / "a", edit=edit)), model)


def test_what_converters_write_is_accepted(check):
    def edit(writer, tensors):
        writer.add_float32("adapter.lora.alpha", 16)
        tensors["token_embd.weight.lora_a"] = zeros(len(vocabulary()), 2, kind=np.float16)
        tensors["token_embd.weight.lora_b"] = zeros(WIDTH, 2, kind=np.float16)
        tensors["blk.0.attn_norm.weight"] = zeros(WIDTH)

    assert check(edit) is None


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda _, tensors: tensors.clear(), "no LoRA tensors"),
        (lambda _, tensors: tensors.pop(B), "not of a LoRA pair"),
        (adding({"output.weight": zeros(4)}), "not of a LoRA pair"),
        (adding({"x.lora_a": zeros(4, 4), "x.lora_b": zeros(4, 4)}), "has no tensor x"),
        (adding({A: zeros(4, 2 * WIDTH)}), "for another model"),
        (adding({A: zeros(8, WIDTH)}), "for another model"),
        (adding({A: zeros(3, 4, WIDTH)}), "for another model"),
        (adding({A: zeros(4, WIDTH, kind=np.int32)}), "type I32"),
        (lambda writer, _: writer.add_uint32("adapter.lora.alpha", 16), "32-bit float"),
        (lambda writer, _: writer.add_float64("adapter.lora.alpha", 16), "32-bit float"),
        (lambda writer, _: writer.add_array("adapter.alora.invocation_tokens", [1]), "aLoRA"),
        (lambda writer, _: writer.kv_data[0].pop("adapter.type"), "not a LoRA"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_with_the_cause(check, edit, named):
    with pytest.raises(ModelFileError, match=named):
        check(edit)

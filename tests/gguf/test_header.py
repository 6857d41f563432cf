import contextlib
import random
import struct

import gguf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from puna.errors import ModelFileError
from puna.gguf.checks import find_repairs
from puna.gguf.header import ARRAY, STRING, TENSOR_TYPES, read_header
from tests.support.odd_headers import UINT32, array, examine, header, number, seeds, tensor, text
from tests.support.scripted_gguf import finish_gguf, write_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("gguf") / "m.gguf", ["Hello"], context_length=512)


def test_the_header_is_what_the_gguf_package_reads(model):
    header, reference = read_header(model), gguf.GGUFReader(model)
    assert (header.architecture, header.context_length, header.file_type) == ("llama", 512, "F32")
    assert [(t.name, list(t.shape), t.size) for t in header.tensors] == [
        (t.name, list(t.shape), t.n_bytes) for t in reference.tensors
    ]
    for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type"):
        assert header.items(key) == reference.fields[key].contents()
        assert header.items(key, 3, 5) == reference.fields[key].contents()[3:5]


def test_a_long_vocabulary_is_read_at_any_place(tmp_path):
    tokens = [f"{index}" * (index % 9) for index in range(40_000)] + ["x" * 300_000, "last"]
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_token_list(tokens)
    writer.add_context_length(7)
    header = read_header(finish_gguf(writer))
    assert header.context_length == 7
    for start in (0, 20_000, 39_999):
        assert header.items("tokenizer.ggml.tokens", start, start + 3) == tokens[start : start + 3]


def test_block_sizes_are_those_of_the_gguf_package():
    for kind in gguf.GGMLQuantizationType:
        if kind in TENSOR_TYPES and kind.name != "Q8_1":  # never stored; its size has changed
            assert TENSOR_TYPES[kind] == (kind.name, *gguf.GGML_QUANT_SIZES[kind])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a GGUF"),
        (b"<html>Not found</html>", "not a GGUF"),
        (b"tjgg\3\0\0\0", "old GGML"),
        (b"GGUF\0\0\0\3", "version"),
        (b"GGUF\3\0\0\0\0", "truncated"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), f"{2**60} tensors"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60), f"{2**60} metadata keys"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**60), f"{2**60} bytes in a string"),
        (header({"a": array(UINT32, 2**60)}), f"{2**60} array items"),
        (header({"a": array(STRING, 2, b"\xff" * 16)}), "runs past its end"),
        (header({"a": array(ARRAY, 1, array(ARRAY, 1)[4:] * 9)}), "array of arrays"),
        (header({"a": struct.pack("<I", 99)}), "unknown type 99"),
        (header({"general.alignment": number(0)}), "alignment of 0"),
        (header({"general.alignment": number(24)}), "alignment of 24"),
        (header({"general.alignment": number(2**31)}, [tensor("t", [1])]), "truncated"),
        (header({}, [tensor("t", [1] * 5)]), "5 dimensions"),
        (header({}, [tensor("t", [2**40, 0, 2**40], kind=99)]), "claims the shape"),
        (header({}, [tensor("t", [1], offset=2**64 - 1)]), "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, data, cause):
    (tmp_path / "bad").write_bytes(data)
    with pytest.raises(ModelFileError, match=cause):
        read_header(tmp_path / "bad")


@pytest.mark.parametrize(
    ("value", "size", "cause"),
    [
        (array(0, 2**23), 2**23, "array items"),
        (array(STRING, 1, struct.pack("<Q", 2**27)), 2**27, "header is over 256 MiB"),
    ],
    ids=["items", "bytes"],
)
def test_values_that_are_too_large_only_together_are_refused(tmp_path, value, size, cause):
    with (tmp_path / "sparse").open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", 3, 0, 2))
        for key in "ab":
            file.write(text(key) + value)
            file.truncate(file.seek(size, 1))
    with pytest.raises(ModelFileError, match=cause):
        read_header(tmp_path / "sparse")


def test_absurd_numbers_and_cuts_anywhere_give_a_header_or_our_own_error(tmp_path):
    dice, path, accepted = random.Random(0), tmp_path / "m.gguf", 0
    numbers = [0, 1, 8, 9, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
    for seed in seeds():
        path.write_bytes(seed)
        assert examine(path)
        for _ in range(200):
            start, junk = dice.randrange(len(seed)), struct.pack("<Q", dice.choice(numbers))
            junk = junk[: dice.choice([1, 4, 8])]
            rest = seed[start + len(junk) :] if dice.random() < 0.9 else b""
            path.write_bytes(seed[:start] + junk + rest)
            accepted += examine(path)
    assert 100 < accepted < 900


@settings(max_examples=100)
@given(st.integers(0, 8000), st.binary(min_size=1, max_size=8))
def test_any_damage_gives_a_header_or_our_own_error(model, offset, junk):
    data, damaged = model.read_bytes(), model.with_name("damaged")
    damaged.write_bytes(data[:offset] + junk + data[offset + len(junk) :])
    with contextlib.suppress(ModelFileError):
        header = read_header(damaged)
        assert sum(tensor.size for tensor in header.tensors) < 2 * len(data)
        assert isinstance(header.items("tokenizer.ggml.tokens"), list)


@pytest.mark.parametrize(
    ("pre", "eos", "repaired"),
    [
        (
            None,
            128_001,
            {"tokenizer.ggml.pre": "llama-bpe", "tokenizer.ggml.eos_token_id": 128_009},
        ),
        ("default", 128_009, {"tokenizer.ggml.pre": "llama-bpe"}),
        ("llama-bpe", 128_009, {}),
    ],
)
def test_only_what_is_wrong_in_a_llama3_file_is_repaired(tmp_path, pre, eos, repaired):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(["x"] * 128_009 + ["<|eot_id|>"])
    writer.add_eos_token_id(eos)
    if pre:
        writer.add_tokenizer_pre(pre)
    repairs = find_repairs(read_header(finish_gguf(writer)))
    assert {repair.key: repair.value for repair in repairs} == repaired

"""A token's logits have the same bits however it is computed, and wherever its past is kept."""

import random
from dataclasses import dataclass
from functools import cache

import pytest
from gguf import GGMLQuantizationType, GGUFReader, GGUFWriter, quantize

from puna.llama.context import Context
from puna.llama.devices import describe_backends, kernels_version
from puna.llama.log import start_backend
from puna.llama.model import LlamaModel
from tests.llama.graphs import needs_our_kernels
from tests.support.random_gguf import prompt, write_random_model
from tests.support.scripted_gguf import finish_gguf

pytestmark = needs_our_kernels

TEXT, OTHER = prompt(0, 300), prompt(1, 300)
ATTENDING = ["llama", "gemma2", "qwen2vl"]


@dataclass
class Run:
    slot: int
    position: int
    tokens: list
    outputs: int = 1


def convert(source, path, kind):
    reader = GGUFReader(source)
    writer = GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        is_matrix = tensor.data.ndim == 2 and tensor.data.shape[1] % 32 == 0
        its_kind = kind if is_matrix else GGMLQuantizationType.F32
        writer.add_tensor(tensor.name, quantize(tensor.data, its_kind), raw_dtype=its_kind)
    return finish_gguf(writer)


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    start_backend()

    @cache
    def load(architecture, kind):
        folder = tmp_path_factory.mktemp("model")
        floats = write_random_model(folder / "floats.gguf", architecture)
        return LlamaModel(convert(floats, folder / "model.gguf", GGMLQuantizationType[kind]))

    return load


@pytest.fixture(params=["Q8_0", "F16", "F32"])
def context(request, model_of, architecture):
    made = Context(
        model_of(architecture, request.param), cells=768, slots=3, batch_size=512, threads=2
    )
    made.use_threads([1])
    yield made
    made.close()


def logits_after(context, *runs):
    return [context.logits(entry).tobytes() for entry in context.compute(runs)]


def one_by_one(context):
    """The logits after each token of the text, computed alone. It leaves the cache empty."""
    rows = [logits_after(context, Run(0, index, [token]))[0] for index, token in enumerate(TEXT)]
    context.wipe()
    return rows


def assert_goes_on_alike(context, slot, start, expected):
    for end in (start + 1, start + 4, len(TEXT)):
        assert logits_after(context, Run(slot, start, TEXT[start:end])) == [expected[end - 1]]
        start = end


def fragment(context, length):
    """Puts the start of the text in slot 0, with later tokens in earlier cells."""
    context.compute([Run(1, 0, OTHER[:45])])
    context.compute([Run(0, 0, TEXT[:21]), Run(2, 0, OTHER[:21])])
    context.compute([Run(2, 21, OTHER[21:70])])
    context.compute([Run(0, 21, TEXT[21:50])])
    context.kv.trim(2, 0)
    context.compute([Run(0, 50, TEXT[50:110])])
    context.kv.trim(1, 0)
    context.compute([Run(0, 110, TEXT[110:length])])


@pytest.mark.parametrize("architecture", [*ATTENDING, "mamba", "jamba"])
def test_no_chunking_company_or_count_of_threads_changes_a_bit(context):
    expected, dice = one_by_one(context), random.Random(0)
    for widths in ([len(TEXT)], [1, 2, 3, 4, 5, 8], [1, 13, 24, 33, 70]):
        start = company = 0
        while start < len(TEXT):
            run = Run(0, start, TEXT[start : start + dice.choice(widths)])
            others = OTHER[company : company + dice.choice([0, 1, min(len(run.tokens), 70)])]
            runs = [Run(1, company, others), run] if others else [run]
            start, company = start + len(run.tokens), company + len(others)
            context.use_threads([dice.choice([1, 1, 1, 2])])
            assert logits_after(context, *runs)[-1] == expected[start - 1]
        context.wipe()


@pytest.mark.parametrize("architecture", ATTENDING)
def test_a_draft_gets_the_logits_that_its_tokens_get_alone(context):
    expected, start = one_by_one(context), 60
    context.compute([Run(0, 0, TEXT[:start])])
    for right, wrong in [(1, 1), (2, 1), (1, 6), (8, 0), (5, 25), (32, 0)]:
        tokens = TEXT[start : start + right] + OTHER[:wrong]
        (last,) = context.compute([Run(0, start, tokens, len(tokens))])
        found = [context.logits(last - len(tokens) + 1 + i).tobytes() for i in range(right)]
        assert found == expected[start : start + right]
        start += right
        context.kv.trim(0, start)


@pytest.mark.parametrize("architecture", [*ATTENDING, "jamba"])
@pytest.mark.parametrize("is_grown", [False, True])
def test_a_fragmented_cache_changes_no_bit_before_or_after_it_grows(context, is_grown):
    expected = one_by_one(context)
    fragment(context, 140)
    context.kv.share(0, 2, 140)
    if is_grown:
        context.grow(2048)
    assert_goes_on_alike(context, 0, 140, expected)
    assert_goes_on_alike(context, 2, 140, expected)


@pytest.mark.parametrize("architecture", [*ATTENDING, "jamba"])
def test_a_restored_sequence_goes_on_with_the_same_bits(context):
    expected, ranges = one_by_one(context), [(0, 64), (64, 128), (128, 140)]
    fragment(context, 140)
    blocks = [context.kv.copy_cells(0, *each) for each in ranges]
    state = context.kv.copy_state(0) if context.model.needs_checkpoints else None
    context.wipe()
    context.compute([Run(1, 0, OTHER[:90])])
    for cells, each in zip(blocks, ranges, strict=True):
        assert context.kv.load_cells(2, cells, *each)
        context.kv.trim(1, 0)  # The later blocks then go to earlier cells.
    assert state is None or context.kv.load_state(2, state)
    assert_goes_on_alike(context, 2, 140, expected)


@pytest.mark.parametrize("architecture", ["llama"])
def test_the_key_of_snapshots_names_our_kernels_and_the_backend(context):
    (backends,) = describe_backends([])
    assert "CPU" in backends
    assert backends in context.describe()
    assert kernels_version() in context.describe()

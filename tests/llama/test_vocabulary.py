import pytest

from puna.llama.log import start_backend
from puna.llama.model import Model
from puna.types import PromptText
from tests.scripted_gguf import BOS, finish_gguf, start_gguf, vocabulary

ESCAPE = "\U000f0000"
TURN, MARKER, THINK = 3, 4, 5


def load(path, *, space_prefix=False):
    start_backend()
    kinds = vocabulary(control_tokens=["<turn>"], added_tokens=["<|marker|>", "<think>"])
    finish_gguf(start_gguf(path / "v.gguf", "llama", kinds, space_prefix=space_prefix))
    return Model(path / "v.gguf", vocabulary_only=True).vocabulary


@pytest.mark.parametrize("text", ["a", "<s>a", "<s><s>a"])
def test_a_prompt_starts_with_exactly_one_bos(tmp_path, text):
    words = load(tmp_path)
    assert words.detokenize(words.encode_prompt(PromptText(text), [])) == "<s>a"
    assert words.detokenize(words.encode_prompt(PromptText(text), [BOS, TURN])) == "<s><turn>a"


def test_markers_count_as_control_tokens_and_other_added_tokens_do_not(tmp_path):
    special = load(tmp_path).special
    assert {"<turn>", "<|marker|>", "</s>"} <= special.control.keys()
    assert special.added == {"<think>": THINK}


def test_escaped_special_tokens_stay_text_beside_real_ones(tmp_path):
    words = load(tmp_path)
    prompt = PromptText(f"<turn><{ESCAPE}turn><{ESCAPE}|marker|><think><|marker|>", ESCAPE)
    tokens = words.encode_prompt(prompt, [])
    assert [token for token in tokens if token <= THINK] == [BOS, TURN, THINK, MARKER]
    assert words.detokenize(tokens) == f"<s>{prompt}"


@pytest.mark.parametrize("space_prefix", [False, True])
def test_a_long_prompt_read_in_parts_gives_the_tokens_of_one_call(tmp_path, space_prefix):
    words = load(tmp_path, space_prefix=space_prefix)
    text = "start <turn>user\n é <think> x<turn><|marker|> " * 500
    whole = words.tokenize(text, add_special=True, parse_special=True)
    assert words.encode_prompt(PromptText(text), []) == whole

import random
import time

import gguf
import pytest

from puna.llama.log import start_backend
from puna.llama.model import LlamaModel
from puna.llama.vocabulary import WINDOW_CHARACTERS
from puna.messages.conversation import PromptText
from tests.support.scripted_gguf import BOS, finish_gguf, start_gguf, vocabulary

ESCAPE = "\U000f0000"
TURN, MARKER, THINK = 3, 4, 5


def load(path, *, space_prefix=False):
    start_backend()
    kinds = vocabulary(["ab", " ab", "aa"], ["<turn>"], ["<|marker|>", "<think>"])
    finish_gguf(start_gguf(path / "v.gguf", "llama", kinds, space_prefix=space_prefix))
    return LlamaModel(path / "v.gguf", vocabulary_only=True).vocabulary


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
def test_a_long_text_read_in_parts_gives_the_tokens_of_one_call(
    tmp_path, monkeypatch, space_prefix
):
    words = load(tmp_path, space_prefix=space_prefix)
    pieces = ["ab", "a", " ", "\n", "é", "<turn>", "<think>", "<|marker|>"]
    text = "".join(random.Random(1).choices(pieces, k=2 * WINDOW_CHARACTERS))
    in_windows = words.tokenize(text, add_special=True, parse_special=True)
    between_markers = words.encode_prompt(PromptText(text, ESCAPE), [])
    monkeypatch.setattr("puna.llama.vocabulary.WINDOW_CHARACTERS", len(text))
    whole = words.tokenize(text, add_special=True, parse_special=True)
    assert in_windows == between_markers == whole


@pytest.mark.parametrize("unit", ["\n", "<turn>", "<think>"])
def test_a_repetitive_text_takes_time_in_proportion_to_its_length(tmp_path, unit):
    words = load(tmp_path)

    def seconds(count):
        started = time.process_time()
        assert len(words.tokenize(unit * count, add_special=False, parse_special=True)) == count
        return time.process_time() - started

    assert seconds(100_000) < 30 * seconds(10_000)


@pytest.mark.parametrize("character", ["a", "1", "!"])
def test_a_long_run_of_one_character_does_not_crash_a_regex_tokenizer(tmp_path, character):
    start_backend()
    writer = gguf.GGUFWriter(tmp_path / "v.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("deepseek-llm")  # one that llama.cpp leaves to std::regex
    writer.add_token_list([character, character * 2, *(f"<{number}>" for number in range(10))])
    writer.add_token_merges([f"{character} {character}"])
    words = LlamaModel(finish_gguf(writer), vocabulary_only=True).vocabulary
    assert (
        words.tokenize(character * 200_000, add_special=False, parse_special=True) == [1] * 100_000
    )

import json
from contextlib import closing

import pytest
from gguf import TokenType

from puna.errors import ModelFileError
from puna.llama.model import LlamaModel
from tests.support.checkpoints import (
    CHAT_TEMPLATE,
    SPACE,
    TEKKEN,
    edit_json,
    write_checkpoint,
    write_json,
    write_sentencepiece_model,
)
from tests.support.results import convert

BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def split_by(regex):
    split = {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, BYTES]}


def edit_tokenizer(folder, model=None, **changes):
    path = folder / "tokenizer.json"
    edit_json(path, model=json.loads(path.read_text())["model"] | (model or {}), **changes)


@pytest.fixture
def folder(tmp_path):
    write_checkpoint(tmp_path)
    return tmp_path


def test_byte_level_text_is_merged_and_special_tokens_stay_whole(folder):
    tokens = convert(folder).tokenize("hello the wor é<|im_end|>", add_bos=True)
    assert tokens == ["hello", "Ġthe", "Ġwor", "Ġ", "Ã", "©", "<|im_end|>"]


@pytest.mark.parametrize(
    ("pre_tokenizer", "ignore_merges", "name", "twelve"),
    [
        (None, False, "smollm", ["1", "2"]),
        (BYTES | {"use_regex": True}, False, "gpt-2", ["12"]),
        (split_by(LLAMA3), True, "llama-bpe", ["12"]),
        (split_by(LLAMA3), False, "smaug-bpe", ["12"]),
        (split_by(LLAMA3.replace("{1,3}", "")), False, "qwen2", ["1", "2"]),
        (split_by(TEKKEN), True, "tekken", ["1", "2"]),
    ],
)
def test_the_pre_tokenizer_is_known_by_its_patterns(
    folder, pre_tokenizer, ignore_merges, name, twelve
):
    if pre_tokenizer:
        edit_tokenizer(folder, {"ignore_merges": ignore_merges}, pre_tokenizer=pre_tokenizer)
    model = convert(folder)
    assert model.metadata["tokenizer.ggml.pre"] == name
    assert model.tokenize("12", add_bos=True) == twelve


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"pre_tokenizer": split_by("[a-f]+")}, r"unknown pre-tokenizer \(it splits by \[a-f\]\+"),
        ({"pre_tokenizer": BYTES | {"add_prefix_space": True}}, "add_prefix_space"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "pre-tokenizer Whitespace"),
        ({"normalizer": {"type": "Lowercase"}}, "normalizer Lowercase"),
        ({"model": {"type": "Unigram", "vocab": [["a", -1.0]]}}, "a Unigram model"),
        ({"added_tokens": [{"id": 280, "content": "hello"}]}, "two ids to the token 'hello'"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_get_wrong_is_refused(folder, change, complaint):
    edit_tokenizer(folder, **change)
    with pytest.raises(ModelFileError, match=complaint):
        convert(folder)


@pytest.mark.parametrize("composes", [True, False])
def test_accents_are_composed_where_the_tokenizer_says_so(folder, composes):
    edit_tokenizer(folder, normalizer={"type": "NFC"} if composes else None)
    converted = convert(folder)
    acute, stroke = "\N{COMBINING ACUTE ACCENT}", "\N{COMBINING LONG SOLIDUS OVERLAY}"
    with closing(LlamaModel(converted.path, vocabulary_only=True)) as model:
        text = f"cafe{acute}<|im_end|>{stroke}"  # the stroke would compose with the marker's ">"
        tokens = model.vocabulary.tokenize(text, add_special=False, parse_special=True)
    word = "café" if composes else f"cafe{acute}"
    expected = converted.tokenize(f"{word}<|im_end|>{stroke}")
    assert [converted.metadata["tokenizer.ggml.tokens"][token] for token in tokens] == expected


def test_added_tokens_are_typed_and_spare_rows_are_padded(folder):
    added = {269: {"content": "<think>"}, 271: {"content": "<|tool|>"}, 288: {"content": "<pad>"}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    metadata = convert(folder).metadata
    texts, types = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]
    assert list(zip(texts, types, strict=True))[268:272] == [
        ("12", TokenType.NORMAL),
        ("<think>", TokenType.USER_DEFINED),
        ("[PAD270]", TokenType.UNUSED),
        ("<|tool|>", TokenType.CONTROL),
    ]
    assert (len(texts), texts[-1]) == (288, "[PAD287]")


@pytest.mark.parametrize("tokenizer", ["sentencepiece", "sentencepiece-json"])
def test_sentencepiece_merges_in_order_and_spells_the_rest_in_bytes(tmp_path, tokenizer):
    write_checkpoint(tmp_path, tokenizer=tokenizer)
    tokens = convert(tmp_path).tokenize("abc abé</s>", add_bos=True)
    assert tokens == ["<s>", f"{SPACE}a", "bc", SPACE, "ab", "<0xC3>", "<0xA9>", "</s>"]


def test_sentencepiece_adds_no_space_when_told_not_to(tmp_path):
    write_checkpoint(tmp_path, tokenizer="sentencepiece")
    edit_json(tmp_path / "tokenizer_config.json", add_prefix_space=False, add_bos_token=False)
    assert convert(tmp_path).tokenize("ab", add_bos=True) == ["ab"]


def test_a_unigram_sentencepiece_model_is_refused(tmp_path):
    write_checkpoint(tmp_path, tokenizer="sentencepiece")
    write_sentencepiece_model(tmp_path, algorithm=1)
    with pytest.raises(ModelFileError, match=r"tokenizer\.model uses a Unigram model"):
        convert(tmp_path)


@pytest.mark.parametrize("kept", [0, 16, 1000, -1])
def test_a_truncated_sentencepiece_model_is_named(tmp_path, kept):
    write_checkpoint(tmp_path, tokenizer="sentencepiece")
    path = tmp_path / "tokenizer.model"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ModelFileError, match=r"tokenizer\.model is damaged"):
        convert(tmp_path)


def test_tekken_joins_the_lowest_rank_first_and_knows_its_special_tokens(tmp_path):
    write_checkpoint(tmp_path, tokenizer="tekken")
    model = convert(tmp_path)
    tokens = model.tokenize("[INST]cabc abé</s>", add_bos=True)
    assert tokens == ["<s>", "[INST]", "c", "abc", "Ġ", "ab", "Ã", "©", "</s>"]
    assert model.metadata["tokenizer.ggml.eos_token_id"] == 2
    assert model.metadata["tokenizer.ggml.tokens"][279:281] == ["abc", "[PAD280]"]


def test_a_tekken_file_may_list_its_own_special_tokens(tmp_path):
    write_checkpoint(tmp_path, tokenizer="tekken")
    names = ["<unk>", "<s>", "</s>", "[THINK]"]
    listed = [{"rank": rank, "token_str": name} for rank, name in enumerate(names)]
    edit_json(tmp_path / "tekken.json", special_tokens=listed)
    assert convert(tmp_path).metadata["tokenizer.ggml.tokens"][:5] == [*names, "<SPECIAL_4>"]


def test_a_text_begins_with_the_token_that_the_post_processor_adds(folder):
    single = [{"SpecialToken": {"id": "<|endoftext|>"}}, {"Sequence": {"id": "A"}}]
    template = {"type": "TemplateProcessing", "single": single}
    edit_tokenizer(folder, post_processor={"type": "Sequence", "processors": [BYTES, template]})
    assert convert(folder).tokenize("hello", add_bos=True) == ["<|endoftext|>", "hello"]


def test_every_end_token_of_the_generation_config_is_kept(folder):
    write_json(folder / "generation_config.json", {"eos_token_id": [0, 2, 265, 266, 9999]})
    metadata = convert(folder).metadata
    ends = [metadata[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eot", "eom")]
    assert ends == [2, 0, 265]
    assert metadata["tokenizer.ggml.eos_token_ids"] == [2, 0, 265, 266]


def test_a_stale_end_token_in_the_config_does_not_end_replies(folder):
    edit_json(folder / "config.json", eos_token_id=40, pad_token_id=-1)
    metadata = convert(folder).metadata
    ids = {key: value for key, value in metadata.items() if "_token_id" in key}
    assert ids == {"tokenizer.ggml.bos_token_id": 1, "tokenizer.ggml.eos_token_id": 2}


def test_a_template_file_wins_over_the_tokenizer_config(folder):
    assert convert(folder).metadata["tokenizer.chat_template"] == CHAT_TEMPLATE
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert convert(folder).metadata["tokenizer.chat_template"] == "{{ messages }}"


def test_named_templates_are_all_kept(folder):
    named = [{"name": name, "template": name.upper()} for name in ("tool_use", "default", "rag")]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    metadata = convert(folder).metadata
    assert metadata["tokenizer.chat_template"] == "DEFAULT"
    assert metadata["tokenizer.chat_template.tool_use"] == "TOOL_USE"
    assert metadata["tokenizer.chat_templates"] == ["rag", "tool_use"]

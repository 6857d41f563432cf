"""Reads Mistral's tekken.json, which some checkpoints have in place of tokenizer.json."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import Base64Bytes, BaseModel, Field

from puna.importing.files import damaged, read_json
from puna.importing.tokenizer_files import (
    NumberedToken,
    Stage,
    TokenizerConfig,
    TokenizerFile,
    TokenizerModel,
)

TEKKEN_FILE = "tekken.json"
TEKKEN_SETTINGS = TokenizerConfig(
    bos_token="<s>", eos_token="</s>", unk_token="<unk>", pad_token="<pad>", add_bos_token=True
)

# Early files do not list their special tokens.
_EARLY_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)
# Byte-level BPE spells the bytes that do not print with the characters from U+0100 on.
_UNPRINTABLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_SPELLING = {byte: 0x100 + index for index, byte in enumerate(_UNPRINTABLE)}

_Count = Annotated[int, Field(ge=0, le=2**22)]


class _Config(BaseModel):
    pattern: str
    default_vocab_size: _Count
    default_num_special_tokens: _Count


class _Piece(BaseModel):
    rank: _Count
    token_bytes: Base64Bytes


class _SpecialToken(BaseModel):
    rank: _Count
    token_str: str


class _Tekken(BaseModel):
    config: _Config
    vocab: list[_Piece]
    special_tokens: list[_SpecialToken] | None = None


def read_tekken(path: Path) -> TokenizerFile:
    """The tokenizer.json that would split text the same way."""
    tekken = read_json(path, _Tekken)
    special_count = tekken.config.default_num_special_tokens
    ids = {
        piece.token_bytes.decode("latin-1").translate(_SPELLING): special_count + piece.rank
        for piece in sorted(tekken.vocab, key=lambda piece: piece.rank)
        if special_count + piece.rank < tekken.config.default_vocab_size
    }
    if not (merges := list(_merges(ids))):
        raise damaged(path, "none of its tokens is made of two others")
    names = {token.rank: token.token_str for token in tekken.special_tokens or ()}
    names = names or dict(enumerate(_EARLY_SPECIAL_TOKENS))
    steps = [
        Stage(type="Split", behavior="Isolated", pattern={"Regex": tekken.config.pattern}),
        Stage(type="ByteLevel", use_regex=False),
    ]
    return TokenizerFile(
        model=TokenizerModel(vocab=ids, merges=merges, ignore_merges=True),
        added_tokens=[
            NumberedToken(id=rank, content=names.get(rank, f"<SPECIAL_{rank}>"), special=True)
            for rank in range(special_count)
        ],
        pre_tokenizer=Stage(type="Sequence", pretokenizers=steps),
    )


def _merges(ids: dict[str, int]) -> Iterator[str]:
    """Tekken joins any two neighbours that make a token, the token of the lowest rank first."""
    for text in ids:
        cuts = ((text[:cut], text[cut:]) for cut in range(1, len(text)))
        pairs = [pair for pair in cuts if pair[0] in ids and pair[1] in ids]
        yield from map(" ".join, sorted(pairs, key=lambda pair: ids[pair[0]]))

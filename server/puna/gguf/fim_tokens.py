"""Finds a vocabulary's tokens for filling in the middle, as llama.cpp does when it loads one."""

import struct
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from puna.gguf.header import Header

Marker = int | str  # This is a token's id, or the text of one that llama.cpp makes a control token.

_VOCABULARY = "tokenizer.ggml.tokens"
# Each role has the keys that may give its id, and else the spellings that it is known by.
_ROLES = {
    "prefix": (
        ("fim_pre", "prefix"),
        "<|fim_prefix|> <fim-prefix> <fim_prefix> <\uff5cfim▁begin\uff5c> <PRE> ▁<PRE> "
        "<|code_prefix|> <|prefix|> <|plamo:fim_prefix|>",
    ),
    "suffix": (
        ("fim_suf", "suffix"),
        "<|fim_suffix|> <fim-suffix> <fim_suffix> <\uff5cfim▁hole\uff5c> <SUF> ▁<SUF> "
        "<|code_suffix|> <|suffix|> <|plamo:fim_suffix|>",
    ),
    "middle": (
        ("fim_mid", "middle"),
        "<|fim_middle|> <fim-middle> <fim_middle> <\uff5cfim▁end\uff5c> <MID> ▁<MID> "
        "<|code_middle|> <|middle|> <|plamo:fim_middle|>",
    ),
    "repository": (("fim_rep",), "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>"),
    "file": (("fim_sep",), "<|file_sep|> <|plamo:file_separator|>"),
}


@dataclass(frozen=True, slots=True)
class FimTokens:
    prefix: Marker
    suffix: Marker
    middle: Marker
    repository: Marker | None
    file: Marker | None


def find_fim_tokens(header: Header) -> FimTokens | None:
    """The first call for a file reads its vocabulary, which takes some milliseconds."""
    if not (size := header.length(_VOCABULARY)):
        return None
    spelt = _spelt_in(header.path, header.spans[_VOCABULARY], header.path.stat().st_mtime_ns)

    def find(role: str) -> Marker | None:
        ids = (header.integer(f"tokenizer.ggml.{key}_token_id", -1) for key in _ROLES[role][0])
        return next((id_ for id_ in ids if 0 <= id_ < size), spelt.get(role))

    prefix, suffix, middle, repository, file = map(find, _ROLES)
    if prefix is None or suffix is None or middle is None:
        return None
    return FimTokens(prefix, suffix, middle, repository, file)


@lru_cache(maxsize=256)
def _spelt_in(path: Path, span: range, _modified_ns: int) -> dict[str, str]:
    """Searching the bytes is far faster than decoding every token. Each has its length first."""
    with path.open("rb") as file:
        file.seek(span.start)
        vocabulary = file.read(len(span))

    def is_token(text: str) -> bool:
        return struct.pack("<Q", len(data := text.encode())) + data in vocabulary

    found = {role: next(filter(is_token, texts.split()), "") for role, (_, texts) in _ROLES.items()}
    return {role: text for role, text in found.items() if text}

"""Finds the BOS, EOS, unknown and padding tokens, on which up to five files often disagree."""

from dataclasses import dataclass

from gguf import GGUFWriter, Keys
from pydantic import BaseModel

from puna.convert.checkpoint import read_optional_json
from puna.convert.model_config import CONFIG_FILE
from puna.convert.tokenizer import GgufVocabulary
from puna.convert.tokenizer_files import (
    GENERATION_CONFIG_FILE,
    SPECIAL_TOKENS_FILE,
    TokenizerConfig,
    TokenizerFile,
    TokenizerFiles,
    steps_of,
)

# llama.cpp ends a reply at any of these three. Only Ollama's key holds a longer list.
_EOS_KEYS = (Keys.Tokenizer.EOS_ID, Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID)
_EOS_LIST_KEY = "tokenizer.ggml.eos_token_ids"


class _TokenIds(BaseModel):
    bos_token_id: int | list[int] | None = None
    eos_token_id: int | list[int] | None = None
    unk_token_id: int | list[int] | None = None
    pad_token_id: int | list[int] | None = None


@dataclass(frozen=True, slots=True)
class SpecialTokenIds:
    """Each list starts with the id from the most reliable source, and may be empty."""

    bos: list[int]
    eos: list[int]
    unknown: list[int]
    padding: list[int]
    adds_bos: bool
    adds_eos: bool

    def write(self, writer: GGUFWriter) -> None:
        for keys, token_ids in (
            ([Keys.Tokenizer.BOS_ID], self.bos),
            (_EOS_KEYS, self.eos),
            ([Keys.Tokenizer.UNK_ID], self.unknown),
            ([Keys.Tokenizer.PAD_ID], self.padding),
        ):
            for key, token_id in zip(keys, token_ids, strict=False):
                writer.add_uint32(key, token_id)
        if len(self.eos) > 1:
            writer.add_array(_EOS_LIST_KEY, self.eos)
        writer.add_add_bos_token(self.adds_bos and bool(self.bos))
        writer.add_add_eos_token(self.adds_eos and bool(self.eos))


def read_special_tokens(files: TokenizerFiles, vocabulary: GgufVocabulary) -> SpecialTokenIds:
    ids_by_text = {token.text: token_id for token_id, token in vocabulary.tokens.items()}
    tokens_map = read_optional_json(files.folder / SPECIAL_TOKENS_FILE, TokenizerConfig)
    generation = read_optional_json(files.folder / GENERATION_CONFIG_FILE, _TokenIds)
    model_config = read_optional_json(files.folder / CONFIG_FILE, _TokenIds)

    def ids_for(role: str, preferred: str | None = None) -> list[int]:
        text = files.config.text_of(role) or tokens_map.text_of(role)
        found = [ids_by_text[name] for name in (preferred, text) if name in ids_by_text]
        found += _as_list(getattr(generation, f"{role}_token_id"))
        # config.json often keeps its class's default ids, which mean something else here.
        listed = getattr(model_config, f"{role}_token_id")
        if not found or isinstance(listed, list):
            found += _as_list(listed)
        return [token_id for token_id in dict.fromkeys(found) if token_id in vocabulary.tokens]

    if surrounding := _surrounding_tokens(files.tokenizer):
        first, last = surrounding
        adds_bos, adds_eos = first is not None, last is not None
    else:
        first = last = None
        adds_eos = bool(files.config.add_eos_token)
        configured = files.config.add_bos_token
        adds_bos = vocabulary.is_sentencepiece if configured is None else configured
    return SpecialTokenIds(
        bos=ids_for("bos", first),
        eos=ids_for("eos", last),
        unknown=ids_for("unk"),
        padding=ids_for("pad"),
        adds_bos=adds_bos,
        adds_eos=adds_eos,
    )


def _surrounding_tokens(tokenizer: TokenizerFile | None) -> tuple[str | None, str | None] | None:
    """Returns the tokens that the post-processor's template puts before and after a text."""
    for step in steps_of(tokenizer.post_processor if tokenizer else None):
        if step.type == "TemplateProcessing" and step.single:
            texts = [piece.get("SpecialToken", {}).get("id") for piece in step.single]
            return texts[0], texts[-1]
    return None


def _as_list(token_ids: int | list[int] | None) -> list[int]:
    return [token_ids] if isinstance(token_ids, int) else token_ids or []

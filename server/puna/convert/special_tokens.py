"""Which tokens begin and end a text. Up to five files have a say, and they often disagree."""

from dataclasses import dataclass
from pathlib import Path

from gguf import GGUFWriter, Keys
from pydantic import BaseModel

from puna.convert.checkpoint import read_optional_json
from puna.convert.model_config import CONFIG_FILE
from puna.convert.tokenizer import GgufVocabulary
from puna.convert.tokenizer_files import TokenizerConfig, TokenizerFile, steps_of

GENERATION_CONFIG_FILE = "generation_config.json"
SPECIAL_TOKENS_FILE = "special_tokens_map.json"

# llama.cpp ends a reply at any of these three. Only Ollama's key holds a longer list.
_END_KEYS = (Keys.Tokenizer.EOS_ID, Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID)
_ALL_ENDS_KEY = "tokenizer.ggml.eos_token_ids"


class _TokenIds(BaseModel):
    bos_token_id: int | list[int] | None = None
    eos_token_id: int | list[int] | None = None
    unk_token_id: int | list[int] | None = None
    pad_token_id: int | list[int] | None = None


@dataclass(frozen=True, slots=True)
class SpecialTokenIds:
    """Each list of ids has the most trusted first, and may be empty."""

    begin: list[int]
    end: list[int]
    unknown: list[int]
    padding: list[int]
    adds_begin: bool
    adds_end: bool

    def write(self, writer: GGUFWriter) -> None:
        for keys, token_ids in (
            ([Keys.Tokenizer.BOS_ID], self.begin),
            (_END_KEYS, self.end),
            ([Keys.Tokenizer.UNK_ID], self.unknown),
            ([Keys.Tokenizer.PAD_ID], self.padding),
        ):
            for key, token_id in zip(keys, token_ids, strict=False):
                writer.add_uint32(key, token_id)
        if len(self.end) > 1:
            writer.add_array(_ALL_ENDS_KEY, self.end)
        writer.add_add_bos_token(self.adds_begin and bool(self.begin))
        writer.add_add_eos_token(self.adds_end and bool(self.end))


def read_special_tokens(
    folder: Path,
    tokenizer: TokenizerFile | None,
    settings: TokenizerConfig,
    vocabulary: GgufVocabulary,
) -> SpecialTokenIds:
    ids_by_text = {token.text: token_id for token_id, token in vocabulary.tokens.items()}
    older_settings = read_optional_json(folder / SPECIAL_TOKENS_FILE, TokenizerConfig)
    generation = read_optional_json(folder / GENERATION_CONFIG_FILE, _TokenIds)
    config = read_optional_json(folder / CONFIG_FILE, _TokenIds)

    def ids_for(role: str, preferred: str | None = None) -> list[int]:
        text = settings.text_of(role) or older_settings.text_of(role)
        found = [ids_by_text[each] for each in (preferred, text) if each in ids_by_text]
        found += _as_list(getattr(generation, f"{role}_token_id"))
        # config.json often keeps its class's default ids, which mean something else here.
        listed = getattr(config, f"{role}_token_id")
        if not found or isinstance(listed, list):
            found += _as_list(listed)
        return [token_id for token_id in dict.fromkeys(found) if token_id in vocabulary.tokens]

    if wrapping := _wrapping(tokenizer):
        first, last = wrapping
        adds_begin, adds_end = first is not None, last is not None
    else:
        first = last = None
        adds_end = bool(settings.add_eos_token)
        said = settings.add_bos_token
        adds_begin = vocabulary.is_sentencepiece if said is None else said
    return SpecialTokenIds(
        begin=ids_for("bos", first),
        end=ids_for("eos", last),
        unknown=ids_for("unk"),
        padding=ids_for("pad"),
        adds_begin=adds_begin,
        adds_end=adds_end,
    )


def _wrapping(tokenizer: TokenizerFile | None) -> tuple[str | None, str | None] | None:
    """The tokens that the post-processor puts before and after a text, if it has a template."""
    for step in steps_of(tokenizer.post_processor if tokenizer else None):
        if step.type == "TemplateProcessing" and step.single:
            texts = [piece.get("SpecialToken", {}).get("id") for piece in step.single]
            return texts[0], texts[-1]
    return None


def _as_list(token_ids: int | list[int] | None) -> list[int]:
    return [token_ids] if isinstance(token_ids, int) else token_ids or []

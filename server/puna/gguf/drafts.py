"""Tells the kinds of draft apart, and checks that one can guess a model's tokens."""

import re
from contextlib import suppress
from dataclasses import replace

from puna.errors import ModelFileError
from puna.gguf.checks import is_projector
from puna.gguf.header import Array, Header, HeaderContents
from puna.gguf.ollama_layouts import find_ollama_layout
from puna.messages.worker import ARCHITECTURES_WITH_HEADS

_MAX_PADDING = 128
_TOKENS = "tokenizer.ggml.tokens"
# Converters give these names to the rows of an embedding that no text maps to.
_PADDING = re.compile(r"\[PAD\d+\]|<dummy\d+>|<unused\d+>")
_ASSISTANT = "-assistant"  # Gemma's heads have the model's architecture with this ending.
_UNSUPPORTED = {"eagle3": "EAGLE-3", "dflash": "DFlash"}
_BLOCK = re.compile(r"blk\.(\d{1,6})\.")


def has_usable_heads(header: Header) -> bool:
    """A translation may rename the architecture, so the worker judges such a file."""
    may_run = header.architecture in ARCHITECTURES_WITH_HEADS or find_ollama_layout(header)
    return bool(may_run) and _has_heads(header)


def _has_heads(header: Header) -> bool:
    """Whether llama.cpp finds MTP heads in this file, after any translation."""
    names = [tensor.name for tensor in header.tensors]
    if not any("nextn." in name or name.startswith("mtp.") for name in names):
        return False
    if (layout := find_ollama_layout(header)) and layout.translation:
        with suppress(ModelFileError):
            names = [tensor.name for tensor in layout.translation.plan(header).tensors]
    return any(".nextn." in name for name in names)


def is_only_heads(header: HeaderContents) -> bool:
    """Whether this file has MTP heads without the model that they belong to."""
    names = [tensor.name for tensor in header.tensors]
    has_trunk = any(name.startswith("blk.0.") for name in names)
    is_nextn = any(".nextn." in name for name in names) and not has_trunk
    return is_nextn or header.architecture.endswith(_ASSISTANT)


def is_heads_for(draft: Header, model: Header) -> bool:
    """Ollama stores heads that it converts in a second copy of the whole model."""
    return is_only_heads(draft) or (_shape(draft) == _shape(model) and _has_heads(draft))


def without_heads(header: Header) -> Header:
    """Leave out the layers that llama.cpp loads only to draft."""
    if not header.integer(f"{header.architecture}.nextn_predict_layers", 0):
        return header
    _, _, blocks = _shape(header)
    kept = [t for t in header.tensors if not (m := _BLOCK.match(t.name)) or int(m[1]) < blocks]
    return replace(header, tensors=kept)


def unsupported_kind(draft: HeaderContents) -> str:
    """Return the name of a kind of draft that Ollama can run and Puna cannot, or ""."""
    return _UNSUPPORTED.get(draft.architecture, "")


def check_draft(draft: Header, model: Header) -> None:
    """Errors read like "has another vocabulary", so the caller must put a name in front."""
    if model.is_embedder:
        raise ModelFileError("is of no use to an embedding model")
    if unsupported_kind(draft):
        return
    is_adapter = draft.text("general.type") == "adapter"
    if is_adapter or is_projector(draft) or draft.is_embedder or not draft.tensors:
        raise ModelFileError("is not a model that generates text")
    if is_only_heads(draft):
        _check_heads(draft, model)
    _check_vocabulary(draft, model)


def _shape(header: HeaderContents) -> tuple[str, int, int]:
    """The architecture, the width, and the number of blocks before any heads."""

    def number(key: str) -> int:
        return header.integer(f"{header.architecture}.{key}", 0)

    blocks = number("block_count") - number("nextn_predict_layers")
    return header.architecture, number("embedding_length"), blocks


def _check_heads(heads: Header, model: Header) -> None:
    if heads.architecture == model.architecture + _ASSISTANT or _shape(heads) == _shape(model):
        return
    words = "{:.100} with a width of {} and {} blocks"
    raise ModelFileError(
        f"has MTP heads for {words.format(*_shape(heads))}, "
        f"and the model is {words.format(*_shape(model))}"
    )


def _check_vocabulary(draft: Header, model: Header) -> None:
    sizes = draft.length(_TOKENS), model.length(_TOKENS)
    padding = max(sizes) - min(sizes)
    too_different = ModelFileError(
        f"has another vocabulary: it has {sizes[0]} tokens and the model has {sizes[1]}, "
        f"and at most {_MAX_PADDING} entries of padding may differ"
    )
    if padding > _MAX_PADDING:
        raise too_different
    # Parsing takes half a second for a large vocabulary, and most pairs agree byte for byte.
    shorter, longer = sorted(map(_token_bytes, (draft, model)), key=len)
    if longer.startswith(shorter):
        return
    for index, pair in enumerate(zip(draft.items(_TOKENS), model.items(_TOKENS), strict=False)):
        if pair[0] == pair[1]:
            continue
        pads = sum(bool(_PADDING.fullmatch(str(token))) for token in pair)
        if not pads:
            raise ModelFileError(
                f"has another vocabulary: its token {index} is {str(pair[0])[:40]!r}, "
                f"and the model's is {str(pair[1])[:40]!r}"
            )
        padding += pads == 1
    if padding > _MAX_PADDING:
        raise too_different


def _token_bytes(header: Header) -> bytes:
    if not isinstance(array := header.metadata.get(_TOKENS), Array):
        return b""
    with header.path.open("rb") as file:
        file.seek(array.offset)
        return file.read(header.spans[_TOKENS].stop - array.offset)

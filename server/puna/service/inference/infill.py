"""The prompt for filling in the middle, made from the vocabulary's own tokens and no template.

    [repository] myproject  [file] name text ...  [file] filename    (only for /infill)
    [prefix] the text before the gap  [suffix] the text after it  [middle]

This is llama-server's layout, down to the two placeholder names.
"""

import asyncio
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, pairwise
from typing import NamedTuple

from puna.catalog.model import Model
from puna.chat.templates import TemplateChoice
from puna.errors import BadRequestError, PromptTooLongError
from puna.gguf.fim_tokens import FimTokens, Marker, find_fim_tokens
from puna.messages.conversation import PromptText
from puna.messages.worker import EncodePieces
from puna.pool.worker_client import WorkerClient
from puna.service.inference.request import EditorContext, GenerateRequest
from puna.util.marker_search import MarkerSearch

_ESCAPE = "\ud801"  # It is half of a surrogate pair, which no request can contain.
_SNIPPET = "\n\n--- snippet ---\n\n"  # It separates files if the vocabulary has no token for that.
_SUFFIX_SHARE = 4  # When both are too long, the suffix gets a quarter of the room.

_search_for = lru_cache(maxsize=8)(MarkerSearch)


class InfillPrompt(NamedTuple):
    text: PromptText
    tokens: list[int]
    warnings: list[str]
    is_cut: bool


async def own_fim_tokens(
    request: GenerateRequest, model: Model, choice: TemplateChoice
) -> FimTokens | None:
    """Return the tokens to frame this request with, or None if that is a template's job."""
    has_template = request.template or "insert" in choice.traits.capabilities
    if not request.editor and (has_template or not request.conversation.suffix):
        return None
    tokens = await asyncio.to_thread(find_fim_tokens, model.header)
    if request.editor and not tokens:
        raise BadRequestError(
            f"{model.name} does not support /infill, as it has no fill-in-the-middle tokens"
        )
    if tokens and request.conversation.messages[-1].images:
        raise BadRequestError("images: cannot be used with a suffix")
    return tokens


@dataclass(frozen=True, slots=True)
class InfillBuilder:
    request: GenerateRequest
    fim: FimTokens
    worker: WorkerClient

    @property
    def end_tokens(self) -> frozenset[int]:
        """Code has no control tokens, and models end a gap with various ones."""
        own = (self.fim.prefix, self.fim.suffix, self.fim.middle)
        return frozenset([*self.worker.loaded.special.control.values(), *map(self._id, own)])

    async def build(self, limit: int, budget: int) -> InfillPrompt:
        """A prompt of over `limit` tokens is cut to `budget`, keeping what is nearest the gap."""
        conversation, fim = self.request.conversation, self.fim
        editor = self.request.editor or EditorContext()
        groups: list[list[Marker | PromptText]] = [
            self._other_files(editor) if self.request.editor else [],
            [fim.prefix],
            [PromptText(conversation.messages[-1].content), PromptText(editor.line_start)],
            [fim.suffix],
            [PromptText(conversation.suffix)],
            [fim.middle],
        ]
        texts = [part.text for part in chain(*groups) if isinstance(part, PromptText)]
        pieces = await asyncio.to_thread(self._as_plain_text, ["", *texts])
        encoded = iter(await self.worker.call(EncodePieces(pieces, self.request.context)))

        def tokens_of(part: Marker | PromptText) -> list[int]:
            return next(encoded) if isinstance(part, PromptText) else [self._id(part)]

        opening = next(encoded)
        files, first, prefix, second, suffix, last = (
            list(chain(*map(tokens_of, group))) for group in groups
        )
        warnings = []
        if conversation.messages[0].role == "system":
            warnings.append("A prompt with a suffix has no place for `system`, so it is left out.")
        if conversation.think:
            warnings.append("A prompt with a suffix has no place for thinking, so it is left out.")
        fixed = len(opening + first + second + last)
        length = fixed + len(files) + len(prefix) + len(suffix)
        if is_cut := length > limit:
            if not self.request.truncate or fixed >= budget:
                raise PromptTooLongError(length, limit)
            files, prefix, suffix = _nearest(files, prefix, suffix, budget - fixed)
            warnings.append(
                f"The prompt was truncated from {length} to {budget} tokens, to fit num_ctx "
                f"{limit} with room for the reply: the text nearest to the gap was kept."
            )
        tokens = opening + files + first + prefix + second + suffix + last
        text = "".join([await self._text(part) for part in chain(*groups)])
        return InfillPrompt(PromptText(text), tokens, warnings, is_cut)

    def _other_files(self, editor: EditorContext) -> list[Marker | PromptText]:
        repository, file = self.fim.repository, self.fim.file
        parts: list[Marker | PromptText] = []
        if repository is not None:
            parts += [repository, PromptText("myproject\n")]
        for name, text in editor.files:
            parts += [PromptText(_SNIPPET)] if file is None else [file, PromptText(f"{name}\n")]
            parts.append(PromptText(text))
        return parts if file is None else [*parts, file, PromptText("filename\n")]

    def _as_plain_text(self, texts: list[str]) -> list[PromptText]:
        """A source file may quote any marker, so each is broken by an escape and stays text."""
        special = self.worker.loaded.special
        own = (
            self.fim.prefix,
            self.fim.suffix,
            self.fim.middle,
            self.fim.repository,
            self.fim.file,
        )
        added = (text for text, token in special.added.items() if token in own)
        search = _search_for((*special.control, *added))

        def broken(text: str) -> PromptText:
            cuts = [0, *(start + 1 for start, _ in search.find(text)), len(text)]
            return PromptText(_ESCAPE.join(text[a:b] for a, b in pairwise(cuts)), _ESCAPE)

        return list(map(broken, texts))

    def _id(self, marker: Marker) -> int:
        if isinstance(marker, int):
            return marker
        special = self.worker.loaded.special
        if (token := special.control.get(marker, special.added.get(marker))) is None:
            raise BadRequestError(f"the model's {marker} is not a special token in llama.cpp")
        return token

    async def _text(self, part: Marker | PromptText) -> str:
        if isinstance(part, int):  # Only a rendered prompt needs the token's true spelling.
            return await self.worker.detokenize([part]) if self.request.render_only else "\0"
        return str(part)


def _nearest(
    files: list[int], prefix: list[int], suffix: list[int], room: int
) -> tuple[list[int], list[int], list[int]]:
    """Other files get only the room that the prefix and the suffix leave."""
    suffix = suffix[: max(room // _SUFFIX_SHARE, room - len(prefix))]
    prefix = _last(prefix, room - len(suffix))
    return _last(files, room - len(prefix) - len(suffix)), prefix, suffix


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[max(0, len(tokens) - count) :]

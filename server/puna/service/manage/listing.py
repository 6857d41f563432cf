"""What a list of models says about each, beyond what its manifest has."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from puna.catalog.catalog import Catalog
from puna.catalog.model import Model
from puna.chat.templates import TemplateChoices
from puna.errors import PunaError
from puna.gguf.fim_tokens import find_fim_tokens
from puna.service.inference.templating import Templating
from puna.store.manifests import StoredModel

_TIMEOUT_SECONDS = 10


@dataclass(frozen=True, slots=True)
class ModelFacts:
    """The defaults stand for a model whose weights cannot be read."""

    capabilities: tuple[str, ...] = ()
    context_length: int = 0
    embedding_length: int = 0


def facts_of(model: Model, choices: TemplateChoices) -> ModelFacts:
    header = model.header
    fills = {"insert"} if find_fim_tokens(header) else set()
    capabilities = ["completion", *sorted(choices.capabilities | fills)]
    capabilities += ["vision"] if model.vision.projector else []
    if header.is_embedder:
        capabilities = ["rerank" if header.is_reranker else "embedding"]
    width = header.integer(f"{header.architecture}.embedding_length", 0)
    return ModelFacts(tuple(capabilities), header.context_length, width)


class Lister:
    """Frontends poll the list, so a model's header and template are read for it only once."""

    def __init__(self, catalog: Catalog, templating: Templating) -> None:
        self._catalog = catalog
        self._templating = templating
        self._facts: dict[tuple[str, float], ModelFacts] = {}

    async def can(self, model: Model, capability: str) -> bool:
        if not (facts := self._facts.get(key := (model.stored.digest, model.stored.modified_at))):
            facts = self._facts[key] = await self._read(model)
        return capability in facts.capabilities

    async def _read(self, model: Model) -> ModelFacts:
        return await asyncio.to_thread(facts_of, model, await self._templating.choices(model))

    async def facts(self, models: list[StoredModel]) -> list[ModelFacts]:
        """On a slow disk some facts are left out, and the next call goes on from there."""
        keys = [(model.digest, model.modified_at) for model in models]
        for gone in self._facts.keys() - keys:
            del self._facts[gone]
        with suppress(TimeoutError):
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                for key, stored in zip(keys, models, strict=True):
                    if key not in self._facts:
                        with suppress(PunaError, OSError):  # One bad model must not fail the list.
                            model = await self._catalog.describe(str(stored.name))
                            self._facts[key] = await self._read(model)
        return [self._facts.get(key, ModelFacts()) for key in keys]

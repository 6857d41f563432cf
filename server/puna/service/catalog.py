"""From a name to all that is known of a model without loading it."""

import asyncio
import logging
from dataclasses import dataclass

from puna.config import Settings
from puna.errors import ModelFileError, PunaError
from puna.store.gguf_header import Header, read_header
from puna.store.manifests import WEIGHTS, Recipe
from puna.store.models import Store, StoredModel
from puna.store.names import ModelName
from puna.store.repairs import find_repairs
from puna.worker.messages import Weights

log = logging.getLogger(__name__)

_REMEMBERED_MODELS = 32


@dataclass(frozen=True, slots=True)
class Model:
    stored: StoredModel
    header: Header
    weights: Weights
    repairs: list[str]  # a warning for each
    end_tokens: frozenset[int]  # that the file lists, and llama.cpp does not read

    @property
    def name(self) -> str:
        return str(self.stored.name)

    @property
    def recipe(self) -> Recipe:
        return self.stored.recipe


class Catalog:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings
        self._known: dict[str, Model] = {}

    async def get(self, name: str) -> Model:
        model = self._known.get(name)
        if not (model and model.stored.is_current()):
            model = await asyncio.to_thread(self._read, ModelName.parse(name))
            self._known[name] = model
            if len(self._known) > _REMEMBERED_MODELS:
                del self._known[next(iter(self._known))]
        return model

    def _read(self, name: ModelName) -> Model:
        stored = self._store.read(name)
        layer = stored.recipe.file(WEIGHTS)
        if not layer:
            raise ModelFileError(
                f"model '{name}' has no GGUF weights, the only kind that Puna runs"
            )
        path = self._store.blobs.path(layer.digest)
        try:
            header = read_header(path)
        except (ModelFileError, OSError) as error:
            fault = f"cannot be read ({error})" if isinstance(error, OSError) else error
            raise PunaError(
                f"the weights file of '{name}' {fault}; pull or create it again"
            ) from None
        repairs = find_repairs(header)
        for repair in repairs:
            log.warning("%s: %s", stored.name, repair.warning)
        listed = header.items("tokenizer.ggml.eos_token_ids")
        return Model(
            stored,
            header,
            Weights(path, layer.digest, tuple((repair.key, repair.value) for repair in repairs)),
            [repair.warning for repair in repairs],
            frozenset(token for token in listed if isinstance(token, int)),
        )

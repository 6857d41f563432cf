"""Resolves a name to its `Model`, which is cached for as long as its files do not change."""

import asyncio
import logging
from dataclasses import replace
from pathlib import Path
from weakref import WeakValueDictionary

from puna.catalog.model import Draft, Model, adapters_of, find_adapter_error, find_vision_support
from puna.catalog.translations import Translator
from puna.config import Settings
from puna.errors import ModelFileError, PunaError
from puna.gguf.checks import find_repairs
from puna.gguf.drafts import check_draft, has_usable_heads, is_heads_for, unsupported_kind
from puna.gguf.header import Header
from puna.gguf.ollama_layouts import find_ollama_layout
from puna.gguf.splits import as_one, parts_of, read_stored_parts, read_whole_header
from puna.messages.worker import DraftFile, Weights
from puna.store.blobs import parse_digest
from puna.store.manifests import StoredModel
from puna.store.names import ModelName
from puna.store.store import Store
from puna.util.stamps import Stamp, fingerprint, revision

log = logging.getLogger(__name__)

_MAX_CACHED_MODELS = 32
_TIDY_SECONDS = 300


class Catalog:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._translator = Translator(settings.home / "translations")
        self._models: dict[str, Model] = {}
        self._failed_drafts: set[DraftFile] = set()  # They are tried again at the next tidying.
        self._read_locks = WeakValueDictionary[str, asyncio.Lock]()
        self._housekeeping: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._housekeeping = asyncio.create_task(self._tidy_periodically())

    async def close(self) -> None:
        if self._housekeeping:
            self._housekeeping.cancel()
        await self._translator.close()

    async def get(self, name: str) -> Model:
        """Return the model, ready for a worker to load."""
        model = await self.describe(name)
        await self.prepare(model)
        return model

    async def describe(self, name: str) -> Model:
        """Return the model, whose `weights` may not exist until `prepare` has run."""
        if model := self._cached(name):
            return model
        # Without the lock, a burst of requests would fill every thread with reads of one header.
        async with self._read_locks.setdefault(name, asyncio.Lock()):
            if not (model := self._cached(name)):
                model = await asyncio.to_thread(self._read, ModelName.parse(name))
                self._models[name] = model
                if len(self._models) > _MAX_CACHED_MODELS:
                    del self._models[next(iter(self._models))]
        return model

    async def prepare(self, model: Model) -> None:
        """Make the files that llama.cpp needs: links to a split GGUF's parts, or a translation."""
        if model.adapter_error:
            raise ModelFileError(f"{model.name} cannot run: its adapter {model.adapter_error}")
        await self._prepare_file(model.name, model, model.weights.path)
        if (draft := model.draft) and draft.file not in self._failed_drafts:
            try:
                await self._prepare_file(f"the draft of {model.name}", draft, draft.file.path)
            except PunaError:
                # The cause is in the log, and the load then warns that the draft is missing.
                self._failed_drafts.add(draft.file)
        if (projector := model.vision.projector) and model.vision.source:
            await self._translator.ensure(model.name, model.vision.source, projector.path)

    async def delete(self, name: str) -> None:
        await asyncio.to_thread(self._store.delete, ModelName.parse(name))
        await self._tidy()

    async def _prepare_file(self, name: str, source: Model | Draft, path: Path) -> None:
        if source.split_blobs:
            await self._translator.link_parts(source.split_blobs, path)
        if layout := source.ollama_layout:
            if not layout.translation:
                raise ModelFileError(f"{name} cannot run in Puna. {layout.refusal}")
            await self._translator.ensure(name, source.header.path, path)

    def _cached(self, name: str) -> Model | None:
        model = self._models.get(name)
        return model if model and model.stored.is_current() else None

    async def _tidy_periodically(self) -> None:
        """A translation's source can go at any time, because Ollama shares the store."""
        await asyncio.to_thread(self._translator.remove_old_copies)
        while True:
            await self._tidy()
            await asyncio.sleep(_TIDY_SECONDS)

    async def _tidy(self) -> None:
        self._failed_drafts.clear()
        for tidy in (self._store.tidy, self._translator.tidy):
            try:
                await asyncio.to_thread(tidy)
            except OSError as error:
                log.warning("unused files could not be removed: %s", error)

    def _read(self, name: ModelName) -> Model:
        while True:
            stored = self._store.read(name)
            try:
                return self._examine(stored)
            except (PunaError, OSError):
                if stored.is_current():  # Otherwise it was replaced or deleted during the read.
                    raise

    def _examine(self, stored: StoredModel) -> Model:
        split_blobs, suffix = tuple[Path, ...](), ""
        if in_place := stored.recipe.in_place:
            stamps = list(map(Stamp.of, parts_of(in_place)))
            header = read_whole_header(in_place)
            identity, suffix = f"files:{fingerprint(stamps)}", f"#{revision(stamps)[:32]}"
        else:
            parts = self._read_blobs(stored)
            header = as_one(parts)
            identity = ",".join(parse_digest(part.path.name) for part in parts)
            split_blobs = tuple(part.path for part in parts) if len(parts) > 1 else ()
        repairs = find_repairs(header)
        for repair in repairs:
            log.warning("%s: %s", stored.name, repair.warning)
        path, ollama_layout = header.path, find_ollama_layout(header)
        if ollama_layout and ollama_layout.translation:
            if split_blobs:
                raise ModelFileError(
                    f"{stored.name} cannot run in Puna: it is a split GGUF in Ollama's own layout"
                )
            identity += f"+{ollama_layout.family}.v{ollama_layout.translation.version}"
            path = self._translator.place_for_weights(header.path, identity + suffix)
        elif split_blobs:
            path = self._translator.place_for_parts(split_blobs)
        overrides = tuple((each.key, each.value) for each in repairs)
        weights = Weights(path, identity + suffix, overrides)
        vision = find_vision_support(
            stored.recipe, header, weights, self._store.blobs, self._translator.place_for
        )
        adapters = adapters_of(stored.recipe, self._store.blobs)
        listed = header.items("tokenizer.ggml.eos_token_ids")
        warnings = [repair.warning for repair in repairs]
        draft = None
        try:
            draft = self._find_draft(stored, header)
        except (ModelFileError, OSError) as error:
            cause = f"cannot be read ({error.strerror})" if isinstance(error, OSError) else error
            warnings.append(f"This model's draft is not used, as it {cause}.")
            log.warning("%s: %s", stored.name, warnings[-1])
        draft_file = draft.file if draft else None
        weights = replace(weights, draft=draft_file, has_heads=has_usable_heads(header))
        messages = stored.recipe.messages
        if any(each.images for each in messages) and (
            not vision.projector or vision.takes_one_image
        ):
            reason = vision.lack or "its projector takes only one"
            warnings.append(f"The images in the model's own messages are left out, as {reason}.")
            texts = [replace(each, images=()) for each in messages]
            stored = replace(stored, recipe=replace(stored.recipe, messages=texts))
        return Model(
            stored,
            header,
            replace(weights, projector=vision.projector),
            warnings,
            frozenset(token for token in listed if isinstance(token, int)),
            ollama_layout,
            vision,
            adapters,
            find_adapter_error(adapters, header),
            split_blobs,
            draft,
        )

    def _find_draft(self, stored: StoredModel, model: Header) -> Draft | None:
        if not (layers := stored.recipe.drafts):
            return None
        # Ollama adds a new draft after an inherited one, and uses the last.
        parts = read_stored_parts([self._store.blobs.path(each.digest) for each in layers[::-1]])
        header = as_one(parts)
        if kind := unsupported_kind(header):
            raise ModelFileError(f"is for {kind}, which Puna does not run")
        check_draft(header, model)
        path, identity = header.path, ",".join(parse_digest(part.path.name) for part in parts)
        split_blobs = tuple(part.path for part in parts) if len(parts) > 1 else ()
        if layout := find_ollama_layout(header):
            if split_blobs or not layout.translation:
                raise ModelFileError("is in a layout of Ollama's that Puna cannot translate")
            identity += f"+{layout.family}.v{layout.translation.version}"
            path = self._translator.place_for_weights(header.path, identity)
        elif split_blobs:
            path = self._translator.place_for_parts(split_blobs)
        file = DraftFile(path, identity, is_heads_for(header, model))
        return Draft(header, file, layout, split_blobs)

    def _read_blobs(self, stored: StoredModel) -> list[Header]:
        paths = [self._store.blobs.path(layer.digest) for layer in stored.recipe.weights]
        if not paths:
            raise ModelFileError(
                f"model '{stored.name}' has no GGUF weights, the only kind that Puna runs"
            )
        try:
            return read_stored_parts(paths)
        except (ModelFileError, OSError) as error:
            cause = f"cannot be read ({error})" if isinstance(error, OSError) else error
            raise PunaError(
                f"the weights file of '{stored.name}' {cause}; "
                "remove the model, and pull or create it again"
            ) from None

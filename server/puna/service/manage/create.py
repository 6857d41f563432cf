"""Takes a client's uploads, and makes a model from them or from another model."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import AsyncExitStack, aclosing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from puna.catalog.translations import temporary_translation
from puna.chat.templates import Template
from puna.config import Settings
from puna.errors import BadRequestError, NotFoundError, PunaError, UpstreamError
from puna.gguf.header import Header, read_header
from puna.gguf.ollama_layouts import PROJECTOR_SUFFIX
from puna.gguf.splits import as_one, parts_of
from puna.ipc.link import Inbox
from puna.messages.conversation import Message
from puna.messages.convert import MadeWeights, RawWeights
from puna.messages.progress import Progress
from puna.options import merge_options, unknown_options
from puna.registry.retries import RefusalError, UnreachableError
from puna.service.inference.templating import Templating
from puna.service.manage.converter_client import conversion_in
from puna.service.manage.create_draft import (
    draft_source,
    draft_to_convert,
    draft_warnings,
    with_draft,
)
from puna.service.manage.create_sources import (
    ModelSource,
    check_adapters,
    stored_source,
    uploaded_source,
    whole_header,
    with_adapters,
    with_projector,
)
from puna.service.manage.transfers import Puller
from puna.store.blobs import parse_digest
from puna.store.manifests import DRAFT, PROJECTOR, WEIGHTS, Layer, Recipe, describe_weights
from puna.store.names import ModelName
from puna.store.store import Store
from puna.util.disk import digest_of_file, relative_path
from puna.util.images import check_images

_NO_TEMPLATE = (
    "no chat template came with the checkpoint, so chats will use ChatML. If the folder has a "
    "chat_template.jinja, which `ollama create` may leave out, use `puna create` or add a TEMPLATE"
)
_TRANSLATED = (
    "these weights are in Ollama's layout for {}, so they were translated to llama.cpp's before "
    "quantising"
)


@dataclass(frozen=True, slots=True)
class CreateRequest:
    name: str
    base: str = ""
    files: dict[str, str] = field(default_factory=dict)  # It maps file names to digests.
    adapters: dict[str, str] = field(default_factory=dict)  # It maps file names to digests.
    draft: str = ""  # It names a model in the store.
    draft_files: dict[str, str] = field(default_factory=dict)  # It maps file names to digests.
    quantize: str = ""
    draft_quantize: str = ""
    template: str = ""
    system: str = ""
    licenses: list[str] = field(default_factory=list)
    parameters: dict[str, Any] = field(default_factory=dict)
    messages: list[Message] = field(default_factory=list)
    config: dict[str, str] = field(default_factory=dict)  # It holds renderer, parser and requires.

    @property
    def draft_field(self) -> str:
        return "draft" if self.draft else "draft_files"


@dataclass(slots=True)
class _Work:
    """A model that is being made. Its new files are removed when `stack` closes."""

    name: ModelName
    recipe: Recipe
    warnings: list[str]
    stack: AsyncExitStack
    made: list[MadeWeights] = field(default_factory=list)
    header: Header | None = None  # This describes the weights, if they have been converted.
    projector: Path | None = None


@dataclass(frozen=True, slots=True)
class Creator:
    _store: Store
    _templating: Templating
    _settings: Settings
    _puller: Puller

    async def create(self, request: CreateRequest) -> AsyncGenerator[Progress]:
        """Closing the generator stops the work.

        Unless the base must be pulled, everything is checked before the first line, so that an
        error gets its HTTP status.
        """
        name = ModelName.parse(request.name)
        async with aclosing(self._pull_if_absent(request.base)) as pulling:
            async for line in pulling:
                yield line
        source = await asyncio.to_thread(self._source, request)
        quantize = source.quantization_left(request.quantize)
        draft = await asyncio.to_thread(self._draft, request, source)
        recipe = await self._amended(source.recipe, request)
        warnings = [*source.warnings, *unknown_options(request.parameters)]
        if images := [image for message in request.messages for image in message.images]:
            with _about_field("messages"):
                await asyncio.to_thread(check_images, images)
        async with AsyncExitStack() as stack:
            if request.base:
                stack.enter_context(self._explaining_loss_of(request.base, recipe.files))
            work = _Work(name, recipe, warnings, stack)
            async with aclosing(self._add_weights(work, source, quantize)) as lines:
                async for line in lines:
                    yield line
            if draft:
                adding = self._add_draft(work, source, draft, request.draft_quantize)
                with _about_field(request.draft_field):
                    async with aclosing(adding) as lines:
                        async for line in lines:
                            yield line
            for warning in work.warnings:
                yield Progress(f"warning: {warning}")
            yield Progress("writing manifest")
            await asyncio.to_thread(self._write, work)
            if work.made:
                uploads = [*request.files.values(), *request.draft_files.values()]
                await asyncio.to_thread(self._store.prune_uploads, uploads)
        yield Progress("success")

    async def _add_weights(
        self, work: _Work, source: ModelSource, quantize: str
    ) -> AsyncGenerator[Progress]:
        if quantize and (ollama_layout := source.layout_to_translate()):
            if source.has_tower_to_translate(ollama_layout):
                path, root = source.parts[0].path, self._settings.models
                work.projector = await work.stack.enter_async_context(
                    temporary_translation(str(work.name), path, root, PROJECTOR_SUFFIX)
                )
            source = await self._translated(work, source)
            work.warnings.append(_TRANSLATED.format(ollama_layout.family))
        if not (weights := source.to_convert(quantize)):
            if not source.is_stored:
                config = work.recipe.config | describe_weights(source.parts[0])
                work.recipe = replace(work.recipe, config=config)
            return
        events = await self._convert(work, weights, quantize)
        while isinstance(event := await events.next(), Progress):
            yield _with_bar(event)
        work.made.append(event)
        work.header = header = await asyncio.to_thread(read_header, event.path)
        with _about_field("adapters"):
            await asyncio.to_thread(check_adapters, source, self._store.blobs, header)
        work.recipe = _with_weights(work.recipe, event, header)
        has_template = work.recipe.template or header.chat_template
        if source.checkpoint and not (has_template or header.is_embedder):
            work.warnings.append(_NO_TEMPLATE)

    async def _add_draft(
        self, work: _Work, source: ModelSource, draft: ModelSource, asked: str
    ) -> AsyncGenerator[Progress]:
        quantize = draft.quantization_left(asked)
        if weights := draft_to_convert(draft, quantize):
            if draft.layout_to_translate():
                weights = (await self._translated(work, draft)).gguf_parts()
            events = await self._convert(work, weights, quantize)
            while isinstance(event := await events.next(), Progress):
                yield _with_bar(replace(event, status=f"{event.status} (the draft)"))
            work.made.append(event)
            layer = Layer(DRAFT, event.digest, event.size)
            header = await asyncio.to_thread(read_header, event.path)
        else:
            layer, header = draft.recipe.weights[0], draft.parts[0]
        model = work.header or await asyncio.to_thread(whole_header, source, self._store.blobs)
        work.warnings += draft.warnings + await asyncio.to_thread(draft_warnings, header, model)
        work.recipe = with_draft(work.recipe, layer, header)

    async def _translated(self, work: _Work, source: ModelSource) -> ModelSource:
        path = await work.stack.enter_async_context(
            temporary_translation(str(work.name), source.parts[0].path, self._settings.models)
        )
        parts = [await asyncio.to_thread(read_header, each) for each in parts_of(path)]
        return replace(source, parts=parts)

    async def _convert(
        self, work: _Work, weights: RawWeights, quantize: str
    ) -> Inbox[Progress | MadeWeights]:
        conversion = await work.stack.enter_async_context(
            conversion_in(self._settings.models, f"the creation of {work.name}")
        )
        return work.stack.enter_context(conversion.make(weights, quantize))

    async def _pull_if_absent(self, base: str) -> AsyncGenerator[Progress]:
        if not base:
            return
        with _about_field("from"), suppress(NotFoundError):
            await asyncio.to_thread(self._store.read, ModelName.parse(base))
            return
        try:
            # A create has no `insecure`, so the name itself asks for plain http.
            pulling = self._puller.pull(base, insecure=base.startswith("http://"))
            async with aclosing(pulling) as lines:
                async for line in lines:
                    if line.status != "success":  # The client would take the create for finished.
                        yield line
        except PunaError as error:
            raise _pull_error(base, error) from None

    def _source(self, request: CreateRequest) -> ModelSource:
        source = self._weights(request)
        with _about_field("adapters"):
            source = with_adapters(source, self._store.blobs, request.adapters)
            check_adapters(source, self._store.blobs)
        for field_name, files in (("files", request.files), ("adapters", request.adapters)):
            with _about_field(field_name):
                for name in files:
                    relative_path(name)  # Ollama checks every name, even if it is never a path.
        return source

    def _draft(self, request: CreateRequest, source: ModelSource) -> ModelSource | None:
        """Find and check the draft. MTP heads that came among the model's files count as one."""
        files, heads = request.draft_files, source.recipe.file(DRAFT)
        if heads and not (request.base or request.draft or files):
            files = {"heads.gguf": heads.digest}
        with _about_field(request.draft_field):
            for name in files:
                relative_path(name)
            draft = draft_source(self._store, request.draft, files)
            if draft and draft.parts:
                draft.quantization_left(request.draft_quantize)
                draft_warnings(as_one(draft.parts), whole_header(source, self._store.blobs))
        if request.draft_quantize and not draft:
            raise BadRequestError("--draft-quantize requires a DRAFT model")
        return draft

    def _weights(self, request: CreateRequest) -> ModelSource:
        if request.base:
            with _about_field("from"):
                base = ModelName.parse(request.base)
                source = stored_source(self._store, base, with_header=bool(request.quantize))
            with _about_field("files"):
                return with_projector(source, self._store.blobs, request.files)
        if not request.files:
            raise BadRequestError("neither 'from' nor 'files' was given")
        with _about_field("files"):
            return uploaded_source(self._store.blobs, request.files)

    async def _amended(self, recipe: Recipe, request: CreateRequest) -> Recipe:
        if request.template:
            with _about_field("template"):
                await self._templating.check_syntax(Template(request.template, "modelfile"))
        return replace(
            recipe,
            config=recipe.config | {key: text for key, text in request.config.items() if text},
            template=request.template or recipe.template,
            system=request.system or recipe.system,
            licenses=recipe.licenses + request.licenses,
            parameters=recipe.parameters | _checked(request.parameters),
            messages=request.messages or recipe.messages,
        )

    @contextmanager
    def _explaining_loss_of(self, base: str, layers: list[Layer]) -> Iterator[None]:
        try:
            yield
        except (PunaError, OSError):
            if all(self._store.blobs.has(layer.digest) for layer in layers):
                raise
            raise NotFoundError(
                f"from: the files of '{base}' are gone, as when it is deleted or replaced "
                "meanwhile; pull or create it again"
            ) from None

    def _write(self, work: _Work) -> None:
        # This is one uncancellable step, so a client that leaves cannot orphan a blob.
        recipe = work.recipe
        for weights in work.made:
            self._store.adopt(weights.path, weights.digest)
        if projector := work.projector:
            layer = Layer(PROJECTOR, digest_of_file(projector), projector.stat().st_size)
            self._store.adopt(projector, layer.digest)
            recipe = replace(recipe, files=[*recipe.files, layer])
        self._store.write(work.name, recipe)


def _with_weights(recipe: Recipe, made: MadeWeights, header: Header) -> Recipe:
    others = [layer for layer in recipe.files if layer.media_type != WEIGHTS]
    config = describe_weights(header) | recipe.config | {"file_type": header.file_type}
    files = [Layer(WEIGHTS, made.digest, made.size), *others]
    return replace(recipe, files=files, config=config, in_place=None)


def _pull_error(base: str, error: PunaError) -> PunaError:
    """The status is 404, unless the registry may have the model and something else went wrong."""
    message = f"from: model '{base}' not found here, and it could not be pulled: {error}"
    if isinstance(error, NotFoundError | UnreachableError | RefusalError):
        return NotFoundError(message)
    return UpstreamError(message) if isinstance(error, UpstreamError) else type(error)(message)


@contextmanager
def _about_field(field_name: str) -> Iterator[None]:
    try:
        yield
    except PunaError as error:
        raise type(error)(f"{field_name}: {error}") from None


def _checked(parameters: dict[str, Any]) -> dict[str, Any]:
    """Return the known parameters, in types that Ollama can also read."""
    options = merge_options({}, parameters, within="parameters")
    return options.model_dump(mode="json", exclude_unset=True)


def _with_bar(progress: Progress) -> Progress:
    """Clients draw a bar for each digest. The output has none yet, so the status is hashed."""
    if progress.total is None:
        return progress
    digest = hashlib.sha256(progress.status.encode()).hexdigest()
    return replace(progress, digest=f"sha256:{digest}")


async def receive_blob(store: Store, digest: str, chunks: AsyncIterator[bytes], size: int) -> bool:
    """Return False if the store already had the blob. `size` is 0 if the client did not send it."""
    digest = parse_digest(digest)
    try:
        if is_new := not await asyncio.to_thread(store.claim, digest):
            await asyncio.to_thread(store.blobs.require_room, size, "the upload")
            await _write_blob(store, digest, chunks)
    except PunaError:
        await _drain(chunks)
        raise
    await _drain(chunks)
    return is_new


async def _write_blob(store: Store, digest: str, chunks: AsyncIterator[bytes]) -> None:
    with store.blobs.atomic_file() as atomic_file:
        async for chunk in chunks:
            await asyncio.to_thread(atomic_file.write, chunk)
        if atomic_file.digest != digest:
            raise BadRequestError(f"digest mismatch: expected {digest}, got {atomic_file.digest}")
        await asyncio.to_thread(store.publish, atomic_file)


async def _drain(chunks: AsyncIterator[bytes]) -> None:
    """Read the rest of an upload, or its client would see a reset in place of the response."""
    async for _ in chunks:
        pass

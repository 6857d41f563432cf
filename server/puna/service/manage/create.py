"""Takes a client's uploads, and makes a model from them or from another model."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import AsyncExitStack, aclosing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from puna.catalog.translations import temporary_translation
from puna.chat.templates import Template
from puna.config import Settings
from puna.errors import BadRequestError, NotFoundError, PunaError, UpstreamError
from puna.gguf.header import Header, read_header
from puna.gguf.ollama_layouts import PROJECTOR_SUFFIX
from puna.messages.conversation import Message
from puna.messages.convert import MadeWeights
from puna.messages.progress import Progress
from puna.options import merge_options, unknown_options
from puna.registry.retries import RefusalError, UnreachableError
from puna.service.inference.templating import Templating
from puna.service.manage.converter_client import conversion_in
from puna.service.manage.create_sources import (
    ModelSource,
    check_adapters,
    stored_source,
    uploaded_source,
    with_adapters,
    with_projector,
)
from puna.store.blobs import parse_digest
from puna.store.manifests import PROJECTOR, WEIGHTS, Layer, Recipe, describe_weights
from puna.store.names import ModelName
from puna.store.store import Store
from puna.util.disk import digest_of_file, relative_path
from puna.util.images import check_images
from puna.util.scratch import sweep_scratch

_NO_TEMPLATE = (
    "no chat template came with the checkpoint, so chats will use ChatML. If the folder has a "
    "chat_template.jinja, which `ollama create` may leave out, use `puna create` or add a TEMPLATE"
)
_TRANSLATED = (
    "these weights are in Ollama's layout for {}, so they were translated to llama.cpp's before "
    "quantising"
)


class Pull(Protocol):
    def __call__(self, text: str, *, insecure: bool) -> AsyncGenerator[Progress]: ...


@dataclass(frozen=True, slots=True)
class CreateRequest:
    name: str
    base: str = ""
    files: dict[str, str] = field(default_factory=dict)  # a digest for each file name
    adapters: dict[str, str] = field(default_factory=dict)  # likewise
    quantize: str = ""
    template: str = ""
    system: str = ""
    licenses: list[str] = field(default_factory=list)
    parameters: dict[str, Any] = field(default_factory=dict)
    messages: list[Message] = field(default_factory=list)
    config: dict[str, str] = field(default_factory=dict)  # renderer, parser, requires


class Creator:
    def __init__(
        self, store: Store, templating: Templating, settings: Settings, pull: Pull
    ) -> None:
        self._pull = pull
        self._store = store
        self._settings = settings
        self._templating = templating
        sweep_scratch(settings.models)

    async def create(self, creation: CreateRequest) -> AsyncGenerator[Progress]:
        """Closing the generator stops the work.

        Unless the base must be pulled, all is checked before the first line, so that a fault gets
        its status code.
        """
        name = ModelName.parse(creation.name)
        async with aclosing(self._pull_if_absent(creation.base)) as pulling:
            async for line in pulling:
                yield line
        source = await asyncio.to_thread(self._source, creation)
        quantize = source.quantization_left(creation.quantize)
        recipe = await self._amended(source.recipe, creation)
        warnings = [*source.warnings, *unknown_options(creation.parameters)]
        if images := [image for message in creation.messages for image in message.images]:
            with _blaming("messages"):
                await asyncio.to_thread(check_images, images)
        async with AsyncExitStack() as stack:
            if creation.base:
                stack.enter_context(self._blaming_loss_of(creation.base, recipe.files))
            made, projector = None, None
            if quantize and (ollama_layout := source.layout_to_translate()):
                translation = partial(
                    temporary_translation, str(name), source.parts[0].path, self._settings.models
                )
                if source.has_tower_to_translate(ollama_layout):
                    projector = await stack.enter_async_context(translation(PROJECTOR_SUFFIX))
                path = await stack.enter_async_context(translation())
                source = replace(source, parts=[await asyncio.to_thread(read_header, path)])
                warnings.append(_TRANSLATED.format(ollama_layout.family))
            if weights := source.to_convert(quantize):
                conversion = await stack.enter_async_context(
                    conversion_in(self._settings.models, f"the creation of {name}")
                )
                news = stack.enter_context(conversion.make(weights, quantize))
                while isinstance(made := await news.next(), Progress):
                    yield _with_bar(made)
                header = await asyncio.to_thread(read_header, made.path)
                with _blaming("adapters"):
                    await asyncio.to_thread(check_adapters, source, self._store.blobs, header)
                recipe = _with_weights(recipe, made, header)
                has_template = recipe.template or header.chat_template
                if source.checkpoint and not (has_template or header.is_embedder):
                    warnings.append(_NO_TEMPLATE)
            elif not creation.base:
                recipe = replace(recipe, config=recipe.config | describe_weights(source.parts[0]))
            for warning in warnings:
                yield Progress(f"warning: {warning}")
            yield Progress("writing manifest")
            await asyncio.to_thread(self._write, name, recipe, made, projector)
            if made:
                await asyncio.to_thread(self._store.retire, creation.files.values())
        yield Progress("success")

    async def _pull_if_absent(self, base: str) -> AsyncGenerator[Progress]:
        if not base:
            return
        with _blaming("from"), suppress(NotFoundError):
            await asyncio.to_thread(self._store.read, ModelName.parse(base))
            return
        try:
            # A create has no `insecure`, so the name itself asks for plain http.
            async with aclosing(self._pull(base, insecure=base.startswith("http://"))) as lines:
                async for line in lines:
                    if line.status != "success":  # which would tell the client that all is done
                        yield line
        except PunaError as error:
            raise _pull_fault(base, error) from None

    def _source(self, creation: CreateRequest) -> ModelSource:
        source = self._weights(creation)
        with _blaming("adapters"):
            source = with_adapters(source, self._store.blobs, creation.adapters)
            check_adapters(source, self._store.blobs)
        for field_name, files in (("files", creation.files), ("adapters", creation.adapters)):
            with _blaming(field_name):
                for name in files:
                    relative_path(name)  # as in Ollama, even where it never becomes a path
        return source

    def _weights(self, creation: CreateRequest) -> ModelSource:
        if creation.base:
            with _blaming("from"):
                base = ModelName.parse(creation.base)
                source = stored_source(self._store, base, with_header=bool(creation.quantize))
            with _blaming("files"):
                return with_projector(source, self._store.blobs, creation.files)
        if not creation.files:
            raise BadRequestError("neither 'from' nor 'files' was given")
        with _blaming("files"):
            return uploaded_source(self._store.blobs, creation.files)

    async def _amended(self, recipe: Recipe, creation: CreateRequest) -> Recipe:
        if creation.template:
            with _blaming("template"):
                await self._templating.check_syntax(Template(creation.template, "modelfile"))
        return replace(
            recipe,
            config=recipe.config | {key: text for key, text in creation.config.items() if text},
            template=creation.template or recipe.template,
            system=creation.system or recipe.system,
            licenses=recipe.licenses + creation.licenses,
            parameters=recipe.parameters | _checked(creation.parameters),
            messages=creation.messages or recipe.messages,
        )

    @contextmanager
    def _blaming_loss_of(self, base: str, layers: list[Layer]) -> Iterator[None]:
        try:
            yield
        except (PunaError, OSError):
            if all(self._store.blobs.has(layer.digest) for layer in layers):
                raise
            raise NotFoundError(
                f"from: the files of '{base}' are gone, as when it is deleted or replaced "
                "meanwhile; pull or create it again"
            ) from None

    def _write(
        self, name: ModelName, recipe: Recipe, made: MadeWeights | None, projector: Path | None
    ) -> None:
        # One step, so that a client that leaves now cannot leave a blob without its manifest.
        if made:
            self._store.adopt(made.path, made.digest)
        if projector:
            layer = Layer(PROJECTOR, digest_of_file(projector), projector.stat().st_size)
            self._store.adopt(projector, layer.digest)
            recipe = replace(recipe, files=[*recipe.files, layer])
        self._store.write(name, recipe)


def _with_weights(recipe: Recipe, made: MadeWeights, header: Header) -> Recipe:
    others = [layer for layer in recipe.files if layer.media_type != WEIGHTS]
    config = describe_weights(header) | recipe.config | {"file_type": header.file_type}
    files = [Layer(WEIGHTS, made.digest, made.size), *others]
    return replace(recipe, files=files, config=config, in_place=None)


def _pull_fault(base: str, error: PunaError) -> PunaError:
    """A 404 unless a registry may have the model, and something else went wrong."""
    message = f"from: model '{base}' not found here, and it could not be pulled: {error}"
    if isinstance(error, NotFoundError | UnreachableError | RefusalError):
        return NotFoundError(message)
    return UpstreamError(message) if isinstance(error, UpstreamError) else type(error)(message)


@contextmanager
def _blaming(field_name: str) -> Iterator[None]:
    try:
        yield
    except PunaError as error:
        raise type(error)(f"{field_name}: {error}") from None


def _checked(parameters: dict[str, Any]) -> dict[str, Any]:
    """The known parameters, in the types that Ollama also reads."""
    options = merge_options({}, parameters, within="parameters")
    return options.model_dump(mode="json", exclude_unset=True)


def _with_bar(progress: Progress) -> Progress:
    """Clients draw a bar for each digest. A result has none yet, so its step stands in."""
    if progress.total is None:
        return progress
    digest = hashlib.sha256(progress.status.encode()).hexdigest()
    return replace(progress, digest=f"sha256:{digest}")


async def receive_blob(store: Store, digest: str, chunks: AsyncIterator[bytes], size: int) -> bool:
    """False if the store had it already. `size` is 0 if the client has not said."""
    digest = parse_digest(digest)
    try:
        if is_new := not await asyncio.to_thread(store.claim, digest):
            await asyncio.to_thread(store.blobs.require_room, size, "the upload")
            await _write(store, digest, chunks)
    except PunaError:
        await _drain(chunks)
        raise
    await _drain(chunks)
    return is_new


async def _write(store: Store, digest: str, chunks: AsyncIterator[bytes]) -> None:
    with store.blobs.atomic_file() as atomic_file:
        async for chunk in chunks:
            await asyncio.to_thread(atomic_file.write, chunk)
        if atomic_file.digest != digest:
            raise BadRequestError(f"digest mismatch: expected {digest}, got {atomic_file.digest}")
        await asyncio.to_thread(store.publish, atomic_file)


async def _drain(chunks: AsyncIterator[bytes]) -> None:
    """A client that is still sending would see a reset, and not the answer."""
    async for _ in chunks:
        pass

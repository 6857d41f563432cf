"""Makes a model from an uploaded GGUF, or from another model."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from puna.chat.templates import Template
from puna.config import Settings
from puna.errors import BadRequestError, ModelFileError, NotFoundError, PunaError
from puna.options import merge_options, unknown_options
from puna.service.templating import Templating
from puna.store.blobs import parse_digest
from puna.store.gguf_header import Header, read_header
from puna.store.manifests import PROJECTOR, WEIGHTS, Layer, Recipe
from puna.store.models import Store
from puna.store.names import ModelName
from puna.types import Message, Progress


@dataclass(frozen=True, slots=True)
class Creation:
    name: str
    base: str = ""
    files: dict[str, str] = field(default_factory=dict)  # a digest for each file name
    template: str = ""
    system: str = ""
    licenses: list[str] = field(default_factory=list)
    parameters: dict[str, Any] = field(default_factory=dict)
    messages: list[Message] = field(default_factory=list)
    config: dict[str, str] = field(default_factory=dict)  # renderer, parser, requires


class Creator:
    def __init__(self, store: Store, templating: Templating, settings: Settings) -> None:
        self._store = store
        self._settings = settings
        self._templating = templating

    async def create(self, creation: Creation) -> AsyncGenerator[Progress]:
        """Everything is checked before the first line, so that a fault gets its status code."""
        name = ModelName.parse(creation.name)
        recipe = await asyncio.to_thread(self._base_recipe, creation)
        if creation.template:
            with _blaming("template"):
                await self._templating.check_syntax(Template(creation.template, "modelfile"))
        parameters = recipe.parameters | _checked(creation.parameters)
        recipe = replace(
            recipe,
            config=recipe.config | {key: text for key, text in creation.config.items() if text},
            template=creation.template or recipe.template,
            system=creation.system or recipe.system,
            licenses=recipe.licenses + creation.licenses,
            parameters=parameters,
            messages=creation.messages or recipe.messages,
        )
        for warning in unknown_options(creation.parameters):
            yield Progress(f"warning: {warning}")
        yield Progress("writing manifest")
        await asyncio.to_thread(self._store.write, name, recipe)
        yield Progress("success")

    def _base_recipe(self, creation: Creation) -> Recipe:
        if creation.base:
            with _blaming("from"):
                base = self._store.read(ModelName.parse(creation.base))
            files = [replace(layer, parent=str(base.name)) for layer in base.recipe.files]
            return replace(base.recipe, files=files)
        if not creation.files:
            raise BadRequestError("neither 'from' nor 'files' was given")
        read = [self._read_upload(name, digest) for name, digest in creation.files.items()]
        headers = [header for layer, header in read if layer.media_type == WEIGHTS]
        if len(headers) != 1:
            raise BadRequestError(f"files: one GGUF must be the model, but {len(headers)} are")
        return Recipe([layer for layer, _ in read], describe_weights(headers[0]))

    def _read_upload(self, file_name: str, digest: str) -> tuple[Layer, Header]:
        path = self._store.blobs.path(digest)
        try:
            header, size = read_header(path), path.stat().st_size
        except FileNotFoundError:
            raise NotFoundError(
                f"files: {digest} not found; upload it to /api/blobs first"
            ) from None
        except ModelFileError as error:
            raise ModelFileError(f"files: {file_name[:200]!r} {error}") from None
        kind = header.text("general.type")
        if kind == "adapter" or header.integer("split.count", 1) > 1:
            raise ModelFileError(
                f"files: {file_name[:200]!r} is an adapter or part of a split GGUF, "
                "which Puna cannot use yet"
            )
        is_projector = header.architecture == "clip" or kind in ("mmproj", "projector")
        return Layer(PROJECTOR if is_projector else WEIGHTS, parse_digest(digest), size), header


@contextmanager
def _blaming(field_name: str) -> Iterator[None]:
    try:
        yield
    except PunaError as error:
        raise type(error)(f"{field_name}: {error}") from None


def _checked(parameters: dict[str, Any]) -> dict[str, Any]:
    """The known parameters, in the types that Ollama also reads."""
    return merge_options({}, parameters).model_dump(mode="json", exclude_unset=True)


def describe_weights(header: Header) -> dict[str, Any]:
    """The config of a model with these weights."""
    return {
        "model_format": "gguf",
        "model_family": header.architecture,
        "model_families": [header.architecture],
        "model_type": _rounded_count(header.parameter_count),
        "file_type": header.file_type,
    }


def _rounded_count(count: int) -> str:
    for unit, size, digits in (("B", 10**9, 1), ("M", 10**6, 2), ("K", 10**3, 0)):
        if count >= size:
            return f"{count / size:.{digits if count % size else 0}f}{unit}"
    return str(count)

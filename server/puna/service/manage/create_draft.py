"""A new model's draft: uploaded files, or the weights of a model in the store."""

from collections.abc import Mapping
from dataclasses import replace

from puna.errors import BadRequestError, ModelFileError
from puna.gguf.drafts import check_draft, unsupported_kind
from puna.gguf.header import Header
from puna.messages.convert import GgufParts, UploadedCheckpoint
from puna.service.manage.create_sources import ModelSource, stored_source, uploaded_source
from puna.store.manifests import DRAFT, Layer, Recipe
from puna.store.names import ModelName
from puna.store.store import Store


def draft_source(store: Store, name: str, files: Mapping[str, str]) -> ModelSource | None:
    if name and files:
        raise BadRequestError("give either 'draft' or 'draft_files', not both")
    if name:
        return stored_source(store, ModelName.parse(name), with_header=True)
    return uploaded_source(store.blobs, files, is_draft=True) if files else None


def draft_to_convert(draft: ModelSource, quantize: str) -> UploadedCheckpoint | GgufParts | None:
    """Ollama reads a draft from one blob, so weights that are served in place are copied too."""
    return draft.gguf_parts() if draft.recipe.in_place else draft.to_convert(quantize)


def draft_warnings(draft: Header, model: Header | None) -> list[str]:
    """Raise if the draft cannot serve this model. A model that is yet to be converted is None."""
    try:
        if model:
            check_draft(draft, model)
    except ModelFileError as error:
        raise ModelFileError(f"the draft {error}") from None
    if kind := unsupported_kind(draft):
        return [f"the draft is stored for Ollama, but Puna does not run {kind} drafts"]
    return []


def with_draft(recipe: Recipe, layer: Layer, header: Header) -> Recipe:
    """The draft replaces any that the recipe has inherited."""
    files = [each for each in recipe.files if each.media_type != DRAFT]
    config = {"draft": {"model_format": "gguf", "architecture": header.architecture}}
    files.append(replace(layer, media_type=DRAFT))
    return replace(recipe, files=files, config=recipe.config | config)

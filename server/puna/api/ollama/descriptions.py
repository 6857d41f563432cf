"""A model as /api/tags, /api/ps and /api/show describe it."""

import logging
import math
from typing import Any

from puna.api.encoding import JsonObject
from puna.api.responses import timestamp, without_empty
from puna.chat.choice import TemplateChoices
from puna.errors import ModelFileError
from puna.service.catalog import Model
from puna.service.pooling import find_pooling
from puna.store.blobs import Blobs
from puna.store.gguf_header import Array, Header, read_header
from puna.store.manifests import PROJECTOR, WEIGHTS, StoredModel
from puna.store.messages import message_to_json
from puna.store.modelfile.contents import Modelfile
from puna.store.modelfile.writer import format_parameters, write_modelfile

log = logging.getLogger(__name__)

_LEFT_OUT_KEYS = ("general.name", "tokenizer.chat_template")


def describe(model: StoredModel) -> JsonObject:
    name = str(model.name)
    return {"name": name, "model": name, "digest": model.digest, "details": _details(model)}


def show_model(model: Model, choices: TemplateChoices, blobs: Blobs, verbose: bool) -> JsonObject:
    """With `verbose`, the GGUF's arrays are iterators."""
    recipe, header, choice = model.recipe, model.header, choices.usual
    warnings = choice.warnings(has_system=bool(recipe.system))
    template, origin = choice.template.source, str(choice.template.origin)
    capabilities = ["completion", *sorted(choices.capabilities)]
    capabilities += ["vision"] if model.vision.projector else []
    if header.is_embedder:
        _, warnings = find_pooling(header)
        template, origin = "{{ .Prompt }}", "none"  # Ollama's words for a text that stays as it is
        capabilities = ["rerank" if header.is_reranker else "embedding"]
    optional = {
        "system": recipe.system,
        "license": "\n".join(recipe.licenses),
        "messages": list(map(message_to_json, recipe.messages)),
        "parameters": format_parameters(recipe.parameters),
        **{key: recipe.config.get(key) for key in ("renderer", "parser", "requires")},
        "warnings": _file_warnings(model) + warnings,
        "projector_info": _projector_info(model, blobs, verbose),
    }
    weights = recipe.file(WEIGHTS)
    return without_empty(optional) | {
        "modelfile": _modelfile(model, blobs),
        "template": template,
        "template_source": origin,
        "details": _details(model.stored) | {"parent_model": weights.parent if weights else ""},
        "model_info": _model_info(header, verbose),
        "tensors": [
            {"name": tensor.name, "type": tensor.type_name, "shape": tensor.shape}
            for tensor in header.tensors
        ],
        "capabilities": capabilities,
        "modified_at": timestamp(model.stored.modified_at),
    }


def _file_warnings(model: Model) -> list[str]:
    if not model.ollama_layout:
        return model.repairs
    if not model.ollama_layout.translation:
        return [model.ollama_layout.refusal]
    return [
        f"This GGUF is in Ollama's own layout for {model.ollama_layout.family}, so Puna runs a "
        f"translated copy of its text model, which it keeps as {model.weights.path}."
    ]


def _details(model: StoredModel) -> JsonObject:
    """A value of another type would make a typed client refuse the whole list."""
    config = model.recipe.config
    families = config.get("model_families")

    def text(key: str) -> str:
        value = config.get(key)
        return value if isinstance(value, str) else ""

    return {
        "parent_model": "",  # as in Ollama, only /api/show names it
        "format": text("model_format"),
        "family": text("model_family"),
        "families": list(map(str, families)) if isinstance(families, list) else [],
        "parameter_size": text("model_type"),
        "quantization_level": text("file_type"),
    }


def _projector_info(model: Model, blobs: Blobs, verbose: bool) -> JsonObject:
    layer = model.recipe.file(PROJECTOR)
    try:
        return _model_info(read_header(blobs.path(layer.digest)), verbose) if layer else {}
    except (ModelFileError, OSError) as error:
        log.warning("%s: its projector cannot be read (%s)", model.name, error)
        return {}


def _modelfile(model: Model, blobs: Blobs) -> str:
    recipe = model.recipe
    projectors = (blobs.path(each.digest) for each in recipe.files if each.media_type == PROJECTOR)
    weights = model.split_blobs or [model.header.path]
    modelfile = Modelfile(
        sources=[str(path) for path in (*weights, *projectors)],
        adapters=[str(adapter.path) for adapter in model.adapters],
        template=recipe.template or None,
        system=recipe.system or None,
        licenses=recipe.licenses,
        messages=recipe.messages,
        parameters=recipe.parameters,
        renderer=recipe.config.get("renderer"),
        parser=recipe.config.get("parser"),
        requires=recipe.config.get("requires"),
    )
    return f"# To build on this model, replace FROM with: FROM {model.name}\n\n" + write_modelfile(
        modelfile
    )


def _model_info(header: Header, verbose: bool) -> JsonObject:
    def shown(key: str, value: Any) -> Any:
        if isinstance(value, Array):
            return map(shown_item, header.each_item(key)) if verbose else None
        # Seven digits is all that a float32 has, and JSON has no NaN.
        if isinstance(value, float):
            return float(f"{value:.7g}") if math.isfinite(value) else None
        return value

    def shown_item(item: Any) -> Any:
        return [] if isinstance(item, Array) else shown("", item)

    info = {
        key: shown(key, value)
        for key, value in header.metadata.items()
        if key not in _LEFT_OUT_KEYS
    }
    return info | {"general.parameter_count": header.parameter_count}

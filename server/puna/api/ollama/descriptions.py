"""A model as /api/tags, /api/ps and /api/show describe it."""

import math
from typing import Any

from puna.api.responses import Line, timestamp, without_empty
from puna.chat.choice import Choices
from puna.service.catalog import Model
from puna.store.gguf_header import Array, Header
from puna.store.manifests import PROJECTOR, WEIGHTS
from puna.store.modelfile import Modelfile, format_parameters, write_modelfile
from puna.store.models import StoredModel

_LEFT_OUT_KEYS = ("general.name", "tokenizer.chat_template")


def describe(model: StoredModel) -> Line:
    name = str(model.name)
    return {"name": name, "model": name, "digest": model.digest, "details": _details(model)}


def show_model(model: Model, choices: Choices, verbose: bool) -> Line:
    recipe, header, choice = model.recipe, model.header, choices.usual
    template_warnings = choice.warnings(has_system=bool(recipe.system))
    optional = {
        "system": recipe.system,
        "license": "\n".join(recipe.licenses),
        "messages": [{"role": each.role, "content": each.content} for each in recipe.messages],
        "parameters": format_parameters(recipe.parameters),
        **{key: recipe.config.get(key) for key in ("renderer", "parser", "requires")},
        "warnings": model.repairs + ([] if header.is_embedder else template_warnings),
    }
    capabilities = ["completion", *sorted(choices.capabilities)]
    return without_empty(optional) | {
        "modelfile": _modelfile(model),
        "template": choice.template.source,
        "template_source": choice.template.origin,
        "details": _details(model.stored),
        "model_info": _model_info(header, verbose),
        "tensors": [
            {"name": tensor.name, "type": tensor.type_name, "shape": tensor.shape}
            for tensor in header.tensors
        ],
        "capabilities": ["embedding"] if header.is_embedder else capabilities,
        "modified_at": timestamp(model.stored.stat.st_mtime),
    }


def _details(model: StoredModel) -> Line:
    config, weights = model.recipe.config, model.recipe.file(WEIGHTS)
    return {
        "parent_model": weights.parent if weights else "",
        "format": config.get("model_format") or "",
        "family": config.get("model_family") or "",
        "families": config.get("model_families") or [],
        "parameter_size": config.get("model_type") or "",
        "quantization_level": config.get("file_type") or "",
    }


def _modelfile(model: Model) -> str:
    recipe = model.recipe
    blobs = model.weights.path.parent
    files = (layer for layer in recipe.files if layer.media_type in (WEIGHTS, PROJECTOR))
    modelfile = Modelfile(
        sources=[str(blobs / layer.digest.replace(":", "-")) for layer in files],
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


def _model_info(header: Header, verbose: bool) -> Line:
    def shown(key: str, value: Any) -> Any:
        if isinstance(value, Array):
            return [shown("", item) for item in header.items(key)] if verbose else None
        # Seven digits is all that a float32 has, and JSON has no NaN.
        if isinstance(value, float):
            return float(f"{value:.7g}") if math.isfinite(value) else None
        return value

    info = {
        key: shown(key, value)
        for key, value in header.metadata.items()
        if key not in _LEFT_OUT_KEYS
    }
    return info | {"general.parameter_count": header.parameter_count}

"""What a model's config says of its weights."""

from typing import Any

from puna.store.gguf_header import Header


def describe_weights(header: Header) -> dict[str, Any]:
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

"""Values that llama.cpp takes in place of a file's own metadata."""

from collections.abc import Mapping
from typing import Any

from llama_cpp import llama_cpp as lib


def override_array(overrides: Mapping[str, float | str]) -> Any:
    array = (lib.llama_model_kv_override * (len(overrides) + 1))()  # ends with an empty key
    for entry, (key, value) in zip(array, overrides.items(), strict=False):
        entry.key = key.encode()
        if isinstance(value, str):
            entry.tag, entry.value.val_str = lib.LLAMA_KV_OVERRIDE_TYPE_STR, value.encode()
        elif isinstance(value, int):
            entry.tag, entry.value.val_i64 = lib.LLAMA_KV_OVERRIDE_TYPE_INT, value
        else:
            entry.tag, entry.value.val_f64 = lib.LLAMA_KV_OVERRIDE_TYPE_FLOAT, value
    return array

"""A vision projector: it splits an image into tiles, and encodes each tile to embeddings."""

from __future__ import annotations  # The bindings define pointer types only for type checkers.

import ctypes
import os
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from llama_cpp import llama_cpp as lib
from llama_cpp import mtmd_cpp as mtmd
from numpy.typing import NDArray

from puna.errors import BadRequestError, PunaError
from puna.llama.devices import device_array
from puna.llama.log import Buffer, capture_log, log_callback
from puna.llama.model import LlamaModel

Rows = NDArray[np.float32]

_LARGE_SIZE = (4096, 4096)
# Qwen-VL locates and counts objects badly in fewer tokens, so small images are scaled up.
_MIN_IMAGE_TOKENS = {"qwen2vl": 1024, "qwen3vl": 1024, "qwen3vlmoe": 1024}


class _Owner:
    """Frees the chunks of one image once none of them is referred to."""

    def __init__(self) -> None:
        pointer = mtmd.mtmd_input_chunks_init()
        assert pointer
        self.pointer = pointer
        weakref.finalize(self, mtmd.mtmd_input_chunks_free, pointer)


@dataclass(frozen=True, slots=True)
class Tile:
    """A part of an image that is encoded at once. Many projectors use one tile for the image."""

    pointer: mtmd.mtmd_input_chunk_p
    length: int  # This counts tokens.
    positions: int  # With M-RoPE, these are fewer than its tokens.
    is_causal: bool  # Otherwise all its tokens see each other, and need one batch.
    owner: _Owner

    def grid_position(self, first: int, index: int) -> tuple[int, int, int, int]:
        """The M-RoPE position of one of its tokens, if the tile starts at `first`."""
        tokens = mtmd.mtmd_input_chunk_get_tokens_image(self.pointer)
        assert tokens
        place = mtmd.mtmd_image_tokens_get_decoder_pos(tokens, first, index)
        return place.t, place.y, place.x, place.z


class Projector:
    """It is thread-safe, and never touches a llama context."""

    def __init__(self, path: Path, model: LlamaModel, *, threads: int, batch_size: int) -> None:
        mtmd.mtmd_helper_log_set(log_callback(), ctypes.c_void_p())
        self._model = model
        self._encoding = threading.Lock()  # mtmd has one buffer for the result.
        params = mtmd.mtmd_context_params_default()
        gpu = model.layout.projector_gpu
        params.use_gpu, params.device = bool(gpu), device_array([gpu] if gpu else [])[0]
        params.n_threads, params.print_timings = threads, False
        params.image_min_tokens = _MIN_IMAGE_TOKENS.get(model.architecture(), -1)
        self._open(path, params)
        if not mtmd.mtmd_support_vision(self.pointer) or (model.has_grid and model.window):
            mtmd.mtmd_free(self.pointer)
            raise PunaError("it reads no images, or its model has both M-RoPE and a sliding window")
        tiles = [part for part in self.cut(_LARGE_SIZE) if isinstance(part, Tile)]
        if any(tile.length > batch_size and not tile.is_causal for tile in tiles):
            mtmd.mtmd_free(self.pointer)
            params.image_max_tokens = batch_size
            self._open(path, params)
        self.token_limit: int | None = batch_size if params.image_max_tokens > 0 else None

    def cut(self, size: tuple[int, int], pixels: bytes | None = None) -> list[Tile | list[int]]:
        """An image's tiles and the tokens that frame them. Encoding them needs RGB `pixels`."""
        data = ctypes.cast(pixels, ctypes.POINTER(ctypes.c_uint8))  # type: ignore[arg-type]
        bitmap = mtmd.mtmd_bitmap_init(*size, data)
        assert bitmap
        owner = _Owner()
        part = ctypes.pointer(mtmd.mtmd_input_part(None, bitmap))
        parts = (ctypes.POINTER(mtmd.mtmd_input_part) * 1)(part)
        with capture_log() as captured_log:
            result = mtmd.mtmd_tokenize_from_parts(self.pointer, owner.pointer, parts, 1, False)
        mtmd.mtmd_bitmap_free(bitmap)
        if result != 0:
            raise BadRequestError(f"was refused by the projector: {captured_log.cause}")
        count = mtmd.mtmd_input_chunks_size(owner.pointer)
        return [self._part(owner, index) for index in range(count)]

    def encode(self, tile: Tile) -> Rows:
        """Returns one embedding for each of the tile's tokens."""
        shape = tile.length, lib.llama_model_n_embd_inp(self._model.lasting_pointer)
        with self._encoding, capture_log() as captured_log:
            if mtmd.mtmd_encode_chunk(self.pointer, tile.pointer) != 0:
                raise PunaError(f"llama.cpp says: {captured_log.cause}")
            output = np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self.pointer), shape)
            rows = np.array(output, np.float32)
        if not np.isfinite(rows).all():
            raise PunaError("the projector gave NaN or infinite values; its file may be damaged")
        return rows

    def _open(self, path: Path, params: mtmd.mtmd_context_params) -> None:
        with capture_log() as captured_log:
            pointer = mtmd.mtmd_init_from_file(
                os.fsencode(path), self._model.lasting_pointer, params
            )
        if not pointer and params.image_min_tokens > 0 and "min_pixels" in captured_log.cause:
            params.image_min_tokens = -1  # The projector's own maximum is below our minimum.
            self._open(path, params)
            return
        if not pointer:
            raise PunaError(f"llama.cpp says: {captured_log.cause}")
        self.pointer = pointer
        weights = Buffer(self._model.layout.projector_gpu or "CPU", "model", path.stat().st_size)
        self.buffers = [weights, *captured_log.buffers()]

    def _part(self, owner: _Owner, index: int) -> Tile | list[int]:
        chunk = mtmd.mtmd_input_chunks_get(owner.pointer, index)
        assert chunk
        length = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        if mtmd.mtmd_input_chunk_get_type(chunk) != mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
            is_causal = not mtmd.mtmd_decode_use_non_causal(self.pointer, chunk)
            return Tile(chunk, length, mtmd.mtmd_input_chunk_get_n_pos(chunk), is_causal, owner)
        array = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.pointer(ctypes.c_size_t()))
        tokens: list[int] = array[:length] if array else []
        if min(tokens, default=0) < 0:
            raise BadRequestError(
                "cannot be framed: the model's vocabulary lacks a token that the projector needs"
            )
        return tokens

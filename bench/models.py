"""The benchmark's GGUFs, which are pulled or made at their first use."""

import os
import sys
import tempfile
from pathlib import Path

from bench.contestants import PUNA, SERVE_PUNA, Contestant
from bench.files import cache_folder
from bench.servers import started
from bench.shapes import SHAPES, write_shaped
from puna.gguf.header import read_header

_HUB_MODELS = {
    "small": "hf.co/HuggingFaceTB/SmolLM2-360M-Instruct",
    "embedder": "hf.co/sentence-transformers/all-MiniLM-L6-v2:f16",
    "1.7B": "hf.co/HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M",
    "draft": "hf.co/HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0",
}
_SETTINGS = {"small": "BENCH_MODEL", "embedder": "BENCH_EMBEDDER"}


def find_model(name: str = "small") -> Path:
    if name in _SETTINGS and (path := os.environ.get(_SETTINGS[name])):
        return Path(path).absolute()
    if folder := os.environ.get("BENCH_MODELS"):
        if not Path(folder).is_dir():
            sys.exit(f"BENCH_MODELS is not a folder: {folder}")
        if (ready := Path(folder, f"{name}.gguf")).exists():
            return ready.absolute()
    cached = cache_folder() / f"{name}.gguf"
    if not cached.exists():
        print(f"Making {cached}", flush=True)
        with tempfile.TemporaryDirectory(dir=cached.parent) as scratch:
            (_generate if name in SHAPES else _pull)(name, Path(scratch)).rename(cached)
    return cached


def _generate(name: str, scratch: Path) -> Path:
    write_shaped(SHAPES[name], read_header(find_model("draft")), scratch / name)
    return scratch / name


def _pull(name: str, store: Path) -> Path:
    command = (*SERVE_PUNA, "--pull", _HUB_MODELS[name])
    with started(Contestant(PUNA, command, {"OLLAMA_MODELS": str(store)})):
        return max((store / "blobs").iterdir(), key=lambda blob: blob.stat().st_size)

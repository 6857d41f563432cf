"""Servers on described machines, and models large enough to tell sizes apart."""

import json
import os
from pathlib import Path
from unittest.mock import patch

from tests.support import random_gguf

GREEDY = {"temperature": 0, "num_predict": 6}


def describe(folder, **machine):
    """The settings for a server on this machine, whose `ram` may be described again later."""
    path = folder / "machine.json"
    path.with_suffix(".new").write_text(json.dumps(machine))
    path.with_suffix(".new").replace(path)
    paths = [str(Path(__file__).with_name("described")), os.environ.get("PYTHONPATH")]
    return {"DESCRIBED_MACHINE": str(path), "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def create_deep(server, blocks, **model):
    """Each block takes 1.2 MiB, nearly all of it for the first KV cache, and 48 KiB an expert."""
    with patch.object(random_gguf, "LAYERS", blocks):
        path = random_gguf.write_random_model(server.folder / "deep.gguf", **model)
        return server.create_from(path)


def loaded(server):
    return {entry["name"]: entry for entry in server.get("/api/ps")["models"]}

"""Writes `0.1.tar.xz`: a store and a PUNA_HOME as that release left them.

Run it from a checkout of the release (967f217), with that checkout's Python:

    PYTHONPATH=. .venv/bin/python PATH/TO/write.py PATH/TO/0.1.tar.xz

The archive stands for users' data, so it is never written again by later code.
"""

import sys
import tarfile
import tempfile
from pathlib import Path

import gguf

DOCUMENT = " ".join(f"note {number}," for number in range(30))
PINS = (
    ("guide", "system", f"Caf\u00e9 rules: {DOCUMENT}\n"),
    ("guide", "raw", f"Raw {DOCUMENT}"),
    ("briefed", "user", f"User {DOCUMENT}"),
    ("tuned", "system", f"Tuned {DOCUMENT}"),
    ("windowed", "system", f"Windowed {DOCUMENT}\n"),
)


def zeroed(path):
    """Random weights and their snapshots would not compress."""
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        tensor.data[:] = 0
    return path


def fill(server):
    # These are the release's helpers, at the paths that they had then.
    from tests.attachments import write_adapter
    from tests.e2e.harness import user
    from tests.random_gguf import write_random_model

    for name, architecture in (("guide", "llama"), ("windowed", "gemma2")):
        server.create_from(
            zeroed(write_random_model(server.folder / "new.gguf", architecture)), name
        )
    adapter = server.upload(zeroed(write_adapter(server.folder / "lora.gguf")).read_bytes())
    base = {"from": "guide"}
    server.call("/api/create", model="tuned", adapters={"lora.gguf": adapter}, **base)
    server.call(
        "/api/create",
        model="briefed",
        template="{{ range .Messages }}[{{ .Role }}]{{ .Content }}{{ end }}[assistant]",
        system="Be brief.",
        parameters={"temperature": 0.5},
        **base,
    )
    for name, role, text in PINS:  # The first three names share a worker, loaded as `guide`.
        server.call("/api/cache/warm", model=name, text=text, role=role, pin=True)
    server.chat("guide", user(f"Not pinned: {DOCUMENT}"), options={"num_predict": 1})


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    from tests.e2e.harness import running

    with tempfile.TemporaryDirectory() as scratch:
        with running(Path(scratch)) as server:
            fill(server)
        with tarfile.open(sys.argv[1], "w:xz") as archive:
            for name in ("models", "home"):
                archive.add(Path(scratch, name), name, filter=without_owner)

"""Fuzzes the GGUF header reader, and all that the front does with a header.

python -m tests.fuzz.gguf_header [libFuzzer's flags]
"""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["puna"]):
    from tests.support.odd_headers import examine, seeds

# A flag that is given again later wins.
DEFAULTS = ["-max_total_time=60", "-max_len=4096", "-timeout=10", "-rss_limit_mb=512"]


def fuzz(folder):
    path, corpus = folder / "model.gguf", folder / "corpus"
    corpus.mkdir()
    for index, seed in enumerate(seeds()):
        (corpus / str(index)).write_bytes(seed)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT)

    def examine_bytes(data):
        os.ftruncate(descriptor, os.pwrite(descriptor, data, 0))
        examine(path)

    atheris.Setup([sys.argv[0], *DEFAULTS, *sys.argv[1:], str(corpus)], examine_bytes)
    atheris.Fuzz()


def main():
    # In a child, as libFuzzer ends its process without clearing up.
    with tempfile.TemporaryDirectory() as folder:
        child = multiprocessing.get_context("fork").Process(target=fuzz, args=(Path(folder),))
        child.start()
        child.join()
    sys.exit(child.exitcode)


if __name__ == "__main__":
    main()

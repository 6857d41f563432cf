"""Fuzzes the GGUF header reader, and all that the front does with a header.

python -m tests.fuzz.gguf_header [libFuzzer's flags]
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["puna"]):
    from tests.store.odd_headers import examine, seeds

# A flag that is given again later wins.
DEFAULTS = ["-max_total_time=60", "-max_len=4096", "-timeout=10", "-rss_limit_mb=512"]


def main():
    with tempfile.TemporaryDirectory() as folder:
        path, corpus = Path(folder, "model.gguf"), Path(folder, "corpus")
        corpus.mkdir()
        for index, seed in enumerate(seeds()):
            (corpus / str(index)).write_bytes(seed)

        def examine_bytes(data):
            path.write_bytes(data)
            examine(path)

        atheris.Setup([sys.argv[0], *DEFAULTS, *sys.argv[1:], str(corpus)], examine_bytes)
        atheris.Fuzz()


if __name__ == "__main__":
    main()

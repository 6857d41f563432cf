"""The GGUFs in PUNA_MODEL_DIRS, which are served where they lie and never changed."""

import hashlib
import logging
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from puna.errors import ModelFileError
from puna.gguf.drafts import is_only_heads
from puna.gguf.splits import parts_of, read_whole_header, stem_of
from puna.store.manifests import Recipe, StoredModel, describe_weights
from puna.store.names import DEFAULT_TAG, ModelName
from puna.util.stamps import Stamp, digest_in_place

log = logging.getLogger(__name__)

Config = dict[str, Any]


class ModelDirs:
    def __init__(self, roots: Sequence[Path]) -> None:
        self._roots = roots
        # This caches each file's digest, with its config or the reason why it cannot be served.
        self._known: dict[Path, tuple[str, Config | str]] = {}
        self._warnings: set[str] = set()

    def find(self, name: ModelName) -> StoredModel | None:
        """Raises ModelFileError if the name is that of a file that cannot be served."""
        entry = self._files().get(name.folded)
        return self._read(*entry) if entry else None

    def list(self, taken: set[ModelName]) -> Iterator[StoredModel]:
        """Yields the models that can be served, except those whose folded name is `taken`."""
        for key, (name, path) in self._files().items():
            if key in taken:
                self._warn_once(f"{path} is not served, as the store has a model named {name}")
                continue
            try:
                yield self._read(name, path)
            except ModelFileError as error:
                self._warn_once(f"{error}, so it is not served")

    def can_be_listed(self) -> bool:
        errors: set[OSError] = set()
        self._files(errors.add)
        return not errors

    def holds(self, path: Path) -> bool:
        return ".." not in path.parts and any(map(path.is_relative_to, self._roots))

    def _read(self, name: ModelName, path: Path) -> StoredModel:
        stamps = tuple(map(Stamp.of, parts_of(path)))
        digest = digest_in_place(stamps)
        known = self._known.get(path)
        if not known or known[0] != digest:
            known = self._known[path] = (digest, self._config_or_error(path))
        if isinstance(known[1], str):
            raise ModelFileError(known[1])
        recipe = Recipe(config=dict(known[1]), in_place=path)
        return StoredModel(name, path, stamps, digest, sum(s.size for s in stamps), recipe)

    def _config_or_error(self, path: Path) -> Config | str:
        try:
            header = read_whole_header(path)
        except ModelFileError as error:
            return str(error)
        kind = header.text("general.type") or "model"
        if header.architecture == "clip" or kind != "model" or not header.tensors:
            return f"{path} is a projector, an adapter or a vocabulary, and no whole model"
        if is_only_heads(header):
            return f"{path} has only MTP heads; name it in a Modelfile's DRAFT"
        return describe_weights(header)

    def _files(
        self, on_error: Callable[[OSError], None] | None = None
    ) -> dict[ModelName, tuple[ModelName, Path]]:
        """Keyed by folded name. The first file of a name is `latest`, and others get other tags."""
        files: dict[ModelName, tuple[ModelName, Path]] = {}
        visited: set[str] = set()
        for root in self._roots:
            for path in self._walk(root, visited, on_error or self._report):
                path_hash = hashlib.sha256(os.fsencode(path)).hexdigest()[:12]
                model = _name_part(stem_of(path)) or path_hash
                tags = filter(None, (DEFAULT_TAG, _name_part(path.parent.name), path_hash))
                names = (ModelName.parse(f"{model}:{tag}") for tag in tags)
                if name := next((name for name in names if name.folded not in files), None):
                    files[name.folded] = (name, path)
        return files

    def _walk(
        self, root: Path, visited: set[str], report: Callable[[OSError], None]
    ) -> Iterator[Path]:
        """Yields the first part of each model, in a fixed order."""
        for folder, subfolders, names in os.walk(root, onerror=report, followlinks=True):
            if (real := os.path.realpath(folder)) in visited:
                subfolders.clear()
                continue
            visited.add(real)
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            ggufs = (name for name in names if name.lower().endswith(".gguf") and name[0] != ".")
            yield from sorted({parts_of(Path(folder, name))[0] for name in ggufs})

    def _report(self, error: OSError) -> None:
        self._warn_once(f"PUNA_MODEL_DIRS: {error.filename} cannot be read ({error.strerror})")

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            log.warning("%s", text)


def _name_part(text: str) -> str:
    """Reduces `text` to the characters and the length that a part of a model name allows."""
    letters = unicodedata.normalize("NFKD", text)
    plain = "".join(letter for letter in letters if not unicodedata.combining(letter))
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", plain).strip("-.")[:80]

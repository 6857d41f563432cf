"""The store: models by name. Every method may block on the disk."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from puna.errors import BadRequestError, NotFoundError, PunaError
from puna.store.blobs import Blobs
from puna.store.manifests import Manifest, Recipe, read_recipe, write_recipe
from puna.store.names import ModelName

log = logging.getLogger(__name__)

_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError, PunaError)


@dataclass(frozen=True, slots=True)
class StoredModel:
    name: ModelName  # as it is spelt on disk
    path: Path  # of the manifest
    stat: os.stat_result
    digest: str  # of the manifest, in bare hex
    size: int
    recipe: Recipe

    def is_current(self) -> bool:
        """Whether the manifest is still the one that was read. Quick enough for every request."""
        try:
            now = self.path.stat()
        except OSError:
            return False
        return (now.st_ino, now.st_mtime_ns) == (self.stat.st_ino, self.stat.st_mtime_ns)


class Store:
    def __init__(self, root: Path) -> None:
        self.blobs = Blobs(root / "blobs")
        self._manifests = root / "manifests"
        self._lock_path = root / ".puna.lock"

    def read(self, name: ModelName) -> StoredModel:
        return self._read(self._existing(name))

    def list(self) -> list[StoredModel]:
        """Newest first. An unreadable model hides only itself."""
        models = []
        for path in self._manifest_paths():
            try:
                models.append(self._read(path))
            except PunaError as error:
                log.warning("%s", error)
        return sorted(models, key=lambda model: -model.stat.st_mtime_ns)

    def write(self, name: ModelName, recipe: Recipe) -> None:
        with self._locked():
            self._require((layer.digest for layer in recipe.files), "upload it again")
            self._replace(name, write_recipe(recipe, self.blobs).serialize())

    def read_manifest(self, name: ModelName) -> bytes:
        with self._locked():
            return self._existing(name).read_bytes()

    def write_manifest(self, name: ModelName, manifest_bytes: bytes) -> None:
        """Install a manifest byte for byte. Every blob that it names must be here."""
        try:
            manifest = Manifest.parse(manifest_bytes)
        except _UNREADABLE as error:
            raise BadRequestError(f"the manifest of '{name}' is invalid ({error!r})") from error
        with self._locked():
            self._require(sorted(manifest.digests), "pull the model again")
            self._replace(name, manifest_bytes)

    def copy(self, source: ModelName, destination: ModelName) -> None:
        with self._locked():
            self._replace(destination, self._existing(source).read_bytes())

    def delete(self, name: ModelName) -> None:
        with self._locked():
            path = self._existing(name)
            digests = _digests(path)
            path.unlink()
            with contextlib.suppress(OSError):  # stops at the first folder that is not empty
                for folder in path.parents[:3]:
                    folder.rmdir()
            self._prune(digests or set())

    def _read(self, path: Path) -> StoredModel:
        name = ModelName(*path.parts[-4:])
        try:
            stat, data = path.stat(), path.read_bytes()
            manifest = Manifest.parse(data)
            recipe = read_recipe(manifest, self.blobs)
        except _UNREADABLE as error:
            raise PunaError(
                f"model '{name}' cannot be read ({type(error).__name__}: {error}); "
                "pull or create it again"
            ) from error
        digest = hashlib.sha256(data).hexdigest()
        return StoredModel(name, path, stat, digest, manifest.size, recipe)

    def _require(self, digests: Iterable[str], remedy: str) -> None:
        for digest in digests:
            if not self.blobs.has(digest):
                raise NotFoundError(f"blob {digest} not found; {remedy}")

    def _replace(self, name: ModelName, manifest: bytes) -> None:
        path = self._find(name) or self._manifests.joinpath(*name.parts)
        replaced = _digests(path)
        with self.blobs.draft() as draft:
            draft.write(manifest)
            draft.publish(path)
        self._prune(replaced or set())

    def _prune(self, digests: set[str]) -> None:
        """Remove those of these blobs that are provably unused."""
        for path in self._manifest_paths() if digests else ():
            used = _digests(path)
            if used is None:
                log.warning("no blob was removed, as %s cannot be read and may need one", path)
                return
            digests -= used
        for digest in digests:
            self.blobs.path(digest).unlink(missing_ok=True)

    def _existing(self, name: ModelName) -> Path:
        if path := self._find(name):
            return path
        raise NotFoundError(f"model '{name}' not found")

    def _find(self, name: ModelName) -> Path | None:
        """Names match in any case; the exact spelling wins."""

        def matches(folder: Path, parts: tuple[str, ...]) -> Iterator[Path]:
            if not parts:
                yield folder
                return
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                found = [path for path in folder.iterdir() if path.name.lower() == parts[0].lower()]
                for path in sorted(found, key=lambda path: path.name != parts[0]):
                    yield from matches(path, parts[1:])

        return next(filter(Path.is_file, matches(self._manifests, name.parts)), None)

    def _manifest_paths(self) -> Iterator[Path]:
        # No name starts with a dot; file managers leave such files behind.
        return filter(Path.is_file, self._manifests.glob("*/*/*/[!.]*"))

    def _locked(self) -> FileLock:
        self._lock_path.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(self._lock_path)


def _digests(manifest_path: Path) -> set[str] | None:
    try:
        return Manifest.parse(manifest_path.read_bytes()).digests
    except _UNREADABLE:
        return None

"""The store: models by name. Every method may block on the disk."""

import hashlib
import logging
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from puna.disk.drafts import Draft
from puna.disk.space import writing_in
from puna.errors import BadRequestError, NotFoundError, PunaError
from puna.store.blobs import Blobs, parse_digest
from puna.store.claims import Claims
from puna.store.folders import Folders
from puna.store.manifests import (
    UNREADABLE,
    WEIGHTS_PATH,
    Manifest,
    Recipe,
    StoredModel,
    read_recipe,
    read_small,
    write_recipe,
)
from puna.store.names import ModelName
from puna.store.shelf import Shelf
from puna.store.splits import parts_of
from puna.store.stamps import Stamp, Stamped, fingerprint

__all__ = ["Store", "StoredModel"]

log = logging.getLogger(__name__)


class Store:
    """A name that no manifest has may be that of a file in `folders`."""

    def __init__(self, root: Path, folders: Folders | None = None) -> None:
        self.blobs = Blobs(root / "blobs")
        self._shelf = Shelf(root / "manifests")
        self._folders = folders
        self._root = root
        self._claims = Claims()
        self._listed: dict[Path, Stamped[StoredModel]] = {}

    def read(self, name: ModelName) -> StoredModel:
        shelf = self._shelf.stamp()
        if path := self._shelf.find(name):
            return self._read(path)
        if self._folders and (model := self._folders.find(name)):
            return replace(model, stamps=(*model.stamps, shelf))  # a manifest may take its name
        raise _not_found(name)

    def list(self) -> list[StoredModel]:
        """Newest first. An unreadable model hides only itself."""
        listed, names = {}, self._shelf.names()
        for path in names.values():
            try:
                listed[path] = self._read_unless_listed(path)
            except NotFoundError:
                pass  # deleted a moment ago
            except PunaError as error:
                log.warning("%s", error)
        self._listed = listed
        models = [each.value for each in listed.values()]
        if self._folders:
            models += self._folders.list(taken={name.folded for name in names})
        return sorted(models, key=lambda model: -model.modified_at)

    def write(self, name: ModelName, recipe: Recipe) -> None:
        with self._locked():
            self._require((layer.digest for layer in recipe.files), "upload it again")
            manifest = write_recipe(recipe, self.blobs)
            self._replace(name, manifest.serialize(), settles=manifest.digests)

    def read_manifest(self, name: ModelName) -> bytes:
        """Raises NotFoundError, too, for a model whose weights are not in the store."""
        path = self._shelf.find(name)
        if path and WEIGHTS_PATH.encode() not in (data := read_small(path)):
            return data
        raise NotFoundError(
            f"the weights of '{name}' were not found in the store: they are served in place, from "
            f"{self.read(name).recipe.in_place}. Create a model FROM that file to bring them in"
        )

    def write_manifest(self, name: ModelName, manifest_bytes: bytes) -> None:
        """Install a manifest byte for byte. Every blob that it names must be here."""
        try:
            manifest = Manifest.parse(manifest_bytes)
        except UNREADABLE as error:
            raise BadRequestError(f"the manifest of '{name}' is invalid ({error!r})") from error
        with self._locked():
            self._require(sorted(manifest.digests), "pull the model again")
            self._replace(name, manifest_bytes, settles=manifest.digests)

    def copy(self, source: ModelName, destination: ModelName) -> None:
        with self._locked():
            model = self.read(source)
            if model.path == model.recipe.in_place:
                manifest = write_recipe(model.recipe, self.blobs)
                self._replace(destination, manifest.serialize(), settles=manifest.digests)
            else:
                self._replace(destination, read_small(model.path))

    def delete(self, name: ModelName) -> None:
        if not self._shelf.find(name):
            raise BadRequestError(
                f"'{name}' is the file {self.read(name).path} in PUNA_MODEL_DIRS, where Puna "
                "deletes nothing; remove the file yourself"
            )
        with self._locked():
            if not (path := self._shelf.find(name)):
                raise _not_found(name)
            with self._pruning_after(path):
                self._shelf.remove(path)

    def claim(self, digest: str) -> bool:
        """Keep a blob from deletes until a model is written with it. False if it is not here."""
        with self._locked():
            if is_here := self.blobs.has(digest):
                self._claims.add(digest)
                self.blobs.strays.postpone(digest)
            return is_here

    def publish(self, draft: Draft) -> None:
        """Make a blob of an upload, and claim it."""
        with self._locked():
            self._claims.add(draft.digest)
        self.blobs.publish(draft)

    def adopt(self, path: Path, digest: str) -> None:
        """Make a blob of a file by moving it, and claim it."""
        with self._locked():
            self._claims.add(digest)
        self.blobs.adopt(path, digest)

    def retire(self, digests: Iterable[str]) -> None:
        """Remove uploads that have been converted, once a second create can no longer want them."""
        with self._locked():
            self._prune(set(map(parse_digest, digests)))

    def tidy(self) -> None:
        """Remove what killed writers left, and the blobs that no model came for."""
        self.blobs.remove_abandoned_drafts()
        self._shelf.remove_abandoned_drafts()
        if self.blobs.strays.overdue():
            with self._locked():
                self._prune(self.blobs.strays.overdue())

    def _read_unless_listed(self, path: Path) -> Stamped[StoredModel]:
        if (known := self._listed.get(path)) and known.is_current():
            return known
        read_at = time.time()
        model = self._read(path)
        small_layers = _digests(path) - {layer.digest for layer in model.recipe.files}
        stamps = (*model.stamps, *(Stamp.of(self.blobs.path(each)) for each in small_layers))
        return Stamped(model, stamps, read_at)

    def _read(self, path: Path) -> StoredModel:
        name = ModelName(*path.parts[-4:])
        while True:
            stamp = Stamp.of(path)
            try:
                data = read_small(path)
                manifest = Manifest.parse(data)
                recipe = read_recipe(manifest, self.blobs)
                break
            except UNREADABLE as error:
                if isinstance(error, FileNotFoundError) and not path.exists():
                    raise _not_found(name) from None
                if stamp.is_current():  # else it was replaced meanwhile, and its layers went
                    raise PunaError(
                        f"model '{name}' cannot be read ({type(error).__name__}: {error}); "
                        "pull or create it again"
                    ) from error
        digest = hashlib.sha256(data).hexdigest()
        model = StoredModel(name, path, (stamp,), digest, manifest.size, recipe)
        return self._with_files_in_place(model, recipe.in_place) if recipe.in_place else model

    def _with_files_in_place(self, model: StoredModel, first: Path) -> StoredModel:
        # A manifest may come from a registry, and must not open just any file of this machine.
        if not (self._folders and self._folders.holds(first)):
            raise PunaError(
                f"model '{model.name}' is made of {first}, which is outside PUNA_MODEL_DIRS; "
                "add its folder there"
            )
        parts = tuple(map(Stamp.of, parts_of(first)))
        stamps = model.stamps + parts
        size = model.size + sum(part.size for part in parts)
        return replace(model, stamps=stamps, digest=fingerprint(stamps), size=size)

    def _require(self, digests: Iterable[str], remedy: str) -> None:
        for digest in digests:
            if not self.blobs.has(digest):
                raise NotFoundError(f"blob {digest} not found; {remedy}")

    def _replace(self, name: ModelName, manifest: bytes, settles: Collection[str] = ()) -> None:
        path = self._shelf.place_for(name)
        with self._pruning_after(path):
            self._shelf.put(path, manifest)
            self._claims.settle(settles)
            self.blobs.strays.forget(settles)

    @contextmanager
    def _pruning_after(self, manifest_path: Path) -> Iterator[None]:
        """For a block that removes or replaces this manifest."""
        digests = _digests(manifest_path)
        for digest in digests:
            self.blobs.strays.note(digest, 0)  # in case of a kill
        try:
            yield
        finally:
            self._prune(digests)

    def _prune(self, digests: set[str]) -> None:
        """Remove those of these blobs that are provably unused, or set the time if claimed."""
        unused = set(digests)
        if not unused:
            return
        path = None
        try:
            for path in self._shelf.every_file():
                unused -= Manifest.parse(read_small(path)).digests
        except UNREADABLE as error:
            culprit = getattr(error, "filename", None) or path
            log.warning("no blob was removed, as %s cannot be read and may need one", culprit)
            return
        claimed = self._claims.standing()
        for digest in unused:
            if digest in claimed:
                self.blobs.strays.note(digest, claimed[digest])
            else:
                self.blobs.path(digest).unlink(missing_ok=True)
        self.blobs.strays.forget(digests - (unused & claimed.keys()))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with writing_in(self._root):
            self._root.mkdir(parents=True, exist_ok=True)
            with FileLock(self._root / ".puna.lock"):
                yield


def _not_found(name: ModelName) -> NotFoundError:
    return NotFoundError(f"model '{name}' not found")


def _digests(manifest_path: Path) -> set[str]:
    try:
        return Manifest.parse(read_small(manifest_path)).digests
    except UNREADABLE:
        return set()

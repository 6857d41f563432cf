"""Removes blobs, and only those that no manifest can need. Its caller holds the store's lock."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from puna.errors import PunaError
from puna.store.blobs import Blobs
from puna.store.claims import Claims
from puna.store.manifest_lists import needed_by
from puna.store.manifests import UNREADABLE, read_small
from puna.store.shelf import remove_entry
from puna.store.trees import ManifestDirs

log = logging.getLogger(__name__)


class Pruner:
    def __init__(self, trees: ManifestDirs, blobs: Blobs, claims: Claims) -> None:
        self._trees = trees
        self._blobs = blobs
        self._claims = claims

    def needs(self) -> dict[Path, set[str]]:
        """The blobs of every manifest. Raises PunaError unless those are certainly all."""
        needs = {}
        path = None
        try:
            for path in self._trees.every_file():
                try:
                    needs[path] = needed_by(read_small(path), self._blobs)
                except FileNotFoundError:
                    if path.is_symlink():  # else another program has just deleted it
                        raise
        except UNREADABLE as error:
            culprit = getattr(error, "filename", None) or path
            reason = getattr(error, "strerror", None) or error
            raise PunaError(f"{culprit} cannot be read and may need one ({reason})") from None
        return needs

    def needs_of(self, paths: Iterable[Path]) -> set[str]:
        """Less those of manifests that cannot be read."""
        digests = set()
        for path in paths:
            with suppress(*UNREADABLE):
                digests |= needed_by(read_small(path), self._blobs)
        return digests

    @contextmanager
    def pruning_after(self, paths: Iterable[Path]) -> Iterator[None]:
        """For a block that removes or replaces these manifests."""
        digests = set(filter(self._blobs.has, self.needs_of(paths)))
        for digest in digests:
            self._blobs.strays.note(digest, 0)  # in case of a kill
        try:
            yield
        finally:
            self.prune(digests)

    def prune(self, digests: set[str]) -> None:
        """Remove those of these blobs that are provably unused, or set the time if claimed."""
        if not digests:
            return
        try:
            needs = self.needs()
        except PunaError as error:
            log.warning("no blob was removed, as %s", error)
            return
        for path in self._orphaned_conversions(needs, digests):
            remove_entry(path)
            digests = digests | needs.pop(path)
        unused = digests.difference(*needs.values())
        claimed = self._claims.standing()
        for digest in unused:
            if digest in claimed:
                self._blobs.strays.note(digest, claimed[digest])
            else:
                self._blobs.path(digest).unlink(missing_ok=True)
        self._blobs.strays.forget(digests - (unused & claimed.keys()))

    def _orphaned_conversions(self, needs: dict[Path, set[str]], freed: set[str]) -> list[Path]:
        """A hidden name only keeps a list's variant from Ollama 0.24, and so goes with the list."""
        names = {path: self._trees.name_of(path) for path in needs}
        hidden = {path: f"sha256:{name.tag}" for path, name in names.items() if name.is_hidden}
        orphans = freed.difference(*(needs[path] for path in needs.keys() - hidden.keys()))
        return [path for path, digest in hidden.items() if digest in orphans]
